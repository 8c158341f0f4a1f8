"""A `grep` pattern, and a quick way to rule out a text that cannot match it.

RE2 stops at each occurrence of a pattern's first byte. The C library finds a whole string several times faster, so it
goes first, with the string that every match starts with. RE2 alone decides what matches.
"""

import ctypes
import re
from typing import Any

import re2

from ..._base.errors import RequestError
from ..._base.text import shared_length

# Some versions of `strstr` may compare the whole string at each position, so its length is bounded.
_MAX_PREFIX = 32
_ESCAPE = re.compile(r"\\.", re.DOTALL)

_strstr = ctypes.CDLL(None).strstr
_strstr.restype = ctypes.c_void_p


class Expression:
    """A regular expression that matches within one line."""

    def __init__(self, pattern: str, *, case_insensitive: bool) -> None:
        try:
            self._compiled = _compile(pattern, case_insensitive)
        except re2.error as error:
            problem = error.args[0].decode(errors="replace").replace("(?m)", "")
            raise RequestError(
                f"The pattern is not valid RE2: {problem}. Escape special characters with a backslash; "
                "look-around and back-references are not supported.",
                code="invalid_pattern",
            ) from None
        self._prefix = _prefix_of_matches(pattern, case_insensitive)

    def may_match(self, text: bytes) -> bool:
        """False only if nothing matches. `text` must have no NUL byte, since the C library would stop there."""
        return _strstr(text, self._prefix) is not None

    def find(self, text: bytes, position: int) -> int | None:
        """Where the first match at or after `position` starts."""
        found = self._compiled.search(text, position)
        if found is None:
            return None
        return int(found.start())


def _compile(pattern: str, case_insensitive: bool) -> Any:
    options = re2.Options()
    options.log_errors = False
    options.never_nl = True
    options.never_capture = True
    options.case_sensitive = not case_insensitive
    return re2.compile(b"(?m)" + pattern.encode(), options)


def _prefix_of_matches(pattern: str, case_insensitive: bool) -> bytes:
    """What every match starts with, which may be nothing."""
    # After `\Q` a backslash stands for itself, and the next step would take it for the start of an escape.
    if r"\Q" in pattern:
        return b""
    # RE2 reasons about a match with nothing on either side of it, and would overlook one that needs a letter there.
    # Without its word boundaries, a pattern still matches all that it did.
    widened = _ESCAPE.sub(_without_word_boundary, pattern)
    try:
        lowest, highest = _compile(widened, case_insensitive).possiblematchrange(_MAX_PREFIX)
    except re2.error:
        return b""
    # Every match sorts between these two, so it starts with whatever they both start with.
    return bytes(lowest[: shared_length(lowest, highest)])


def _without_word_boundary(escape: re.Match[str]) -> str:
    if escape[0] in (r"\b", r"\B"):
        return "(?:)"
    return escape[0]
