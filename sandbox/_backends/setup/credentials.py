"""Finds what is recognisably a credential. No I/O.

`screening` lets only harmless words pass, which suits a server's arguments. Prose, scripts and rules that deny cannot
be treated so: they are full of hashes and odd names, and would stop working. Here a word must give itself away, by
its issuer's prefix or by what stands before it. In a rule, it is also enough that it looks generated.
"""

import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from ..addresses import WITHHELD
from .screening import PASSWORD_FLAGS, reads_as_language

Span = tuple[int, int]
Finder = Callable[[str], list[Span]]

# Each of these patterns has the credential as its one group.
_ISSUED = (
    r"\b((?:sk|gh[pousr]|github_pat|gl(?:pat|dt|rt|sa)|xox[abeprs]|xapp|npm|pypi|hf|[sr]k_(?:live|test)|whsec|lin_api"
    r"|ntn|dop_v1|shp(?:at|ss)|sntry[su]|tskey|gsk|xai|pplx|sbp|figd|dckr_pat|GOCSPX)[-_][\w-]{16,}"
    r"|(?:AKIA|ASIA)[A-Z0-9]{16}\b|AIza[\w-]{35}|(?:ya29|hvs|SG)\.[\w.-]{20,}|ATATT[\w=-]{20,}"
    r"|eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]{8,})"
)
_WEBHOOK = r"(?:hooks\.slack\.com/\w+/|discord(?:app)?\.com/api/webhooks/|api\.telegram\.org/bot)([\w/:-]{20,})"
_PASSWORD = r"(?:pass|passwd|password|passphrase|pwd)"
_NAME = rf"(?:{_PASSWORD}|token|secret|key|[\W_]pat|auth|authorization|cookie|credentials?|[?&]sig|signature)"
_SPACES = r" \t\xc2\xa0"  # Text that was pasted from a web page has no-break spaces.
_SCHEME = rf"(?:(?:bearer|basic|token)[{_SPACES}]+)?"
_QUOTE = r"""\\?["'`]?"""
_VALUE = r"""([^\s"'`\\,;&)]+)"""
_NAMED = rf"""(?i)(?:{_NAME}|bearer)(?:[ \t]+is)?[{_SPACES}"'`*\\:=>,]{{1,12}}{_SCHEME}([\w+/.~=:%-]{{16,}})"""
_IN_ADDRESS = r"://(?:[^\s/:@]*:)?([^\s/@]+)@"
_OF_USER = rf"\s(?:-u|--(?:proxy-)?user)[ =]?{_QUOTE}[^\s:]+:{_VALUE}"
_AFTER_FLAG = [
    rf"\b(?:{'|'.join(name for name, each in PASSWORD_FLAGS.items() if each == flag)})"
    rf"(?: [^\n|;&]*?)? {flag} ?{_QUOTE}{_VALUE}"
    for flag in dict.fromkeys(PASSWORD_FLAGS.values())
]
_OF_PASSWORD = rf"(?i)(?:--[\w-]*{_PASSWORD}[ =]|{_PASSWORD}{_QUOTE}[ \t]*[:=][ \t]*){_QUOTE}{_VALUE}"
_ANNOUNCED = rf"(?i)(?:(?:^|\s)-[\w-]*{_NAME} |{_NAME}{_QUOTE}[ \t]*[:=][ \t]*|bearer ){_QUOTE}{_SCHEME}{_VALUE}"
_IN_PASSWORDS_PLACE = (_IN_ADDRESS, _OF_USER, _OF_PASSWORD, *_AFTER_FLAG)

_UUID = r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
_LONG_RUN = re.compile(rf"{_UUID}|[A-Za-z0-9]{{12,}}")
_HOST = re.compile(r"(?:://|domain:)[\w.*-]+")
_PIECE = re.compile(r"[A-Za-z0-9][\w!#$%&^?~@+-]*")
_ODD_SIGN = re.compile(r"[!#$%&^?~@]")
_STANDS_FOR_ANOTHER = re.compile(r"[$%<{\[*.-]|.*[({\[]")  # A variable, a placeholder, a wildcard, a flag or a call.


def in_text(text: str) -> list[Span]:
    """For prose and scripts."""
    spans = [*_found(_ISSUED, text, _is_issued), *_found(_WEBHOOK, text, looks_generated)]
    spans += _found(_NAMED, text, looks_generated)
    for pattern in _IN_PASSWORDS_PLACE:
        spans += _found(pattern, text, _looks_like_password)
    return sorted(spans)


def in_command(line: str) -> list[Span]:
    """For a rule, which is a command that somebody once ran. There a password may be any word."""
    spans = in_text(line)
    for pattern in (_ANNOUNCED, _OF_USER, *_AFTER_FLAG):
        spans += _found(pattern, line, _is_literal)
    # A host is no secret however it reads.
    without_hosts = _HOST.sub(lambda host: " " * len(host[0]), line)
    for piece in _PIECE.finditer(without_hosts):
        is_cut_up_by_signs = _ODD_SIGN.search(piece[0]) and not reads_as_language(piece[0])
        if is_cut_up_by_signs or looks_generated(piece[0]):
            spans.append(piece.span())
    return sorted(spans)


def replaced(text: str, find: Finder = in_text) -> str:
    parts = []
    position = 0
    for start, end in find(text):
        if start >= position:
            parts += [text[position:start], WITHHELD]
        position = max(position, end)
    return "".join(parts) + text[position:]


def replaced_within(value: Any, find: Finder = in_text) -> Any:
    """In each string of a setting's value."""
    if isinstance(value, dict):
        return {key: replaced_within(each, find) for key, each in value.items()}
    if isinstance(value, list):
        return [replaced_within(each, find) for each in value]
    return replaced(value, find) if isinstance(value, str) else value


def _found(pattern: str, text: str, is_credential: Callable[[str], bool]) -> Iterator[Span]:
    # With one byte for each character, the positions in both are the same.
    for match in _compiled(pattern).finditer(text.encode("latin-1", "replace")):
        start, end = match.span(1)
        if is_credential(text[start:end]):
            yield start, end


@cache
def _compiled(pattern: str) -> Any:
    """A skill may have megabytes of text, and RE2 reads those in linear time."""
    import re2

    options = re2.Options()
    options.encoding = re2.Options.Encoding.LATIN1
    return re2.compile(pattern.encode(), options)


def _is_issued(value: str) -> bool:
    """An example such as `sk-your-key-goes-here` or `ghp_xxxxxxxxxxxxxxxxxxxx` is none."""
    is_example = "EXAMPLE" in value or len(set(value[-12:])) < 3
    return not is_example and not reads_as_language(value)


def looks_generated(value: str) -> bool:
    for run in _LONG_RUN.findall(value):
        if reads_as_language(run) and "-" not in run:
            continue
        # A long name, such as `s3BucketName`, is mostly words and has few numbers.
        in_words = sum(map(len, re.findall(r"[A-Z][a-z]{2,}|[a-z]{4,}", run)))
        if in_words < 0.75 * len(run) or len(re.findall(r"[0-9]+", run)) > 2:
            return True
    return False


def _looks_like_password(value: str) -> bool:
    if not _is_literal(value) or len(value) < 6 or not value.isascii():
        return False
    is_a_name = re.search(r"(?i)passw|^[a-z_]+\.[a-z_]", value) is not None
    is_mixed = re.search(r"[0-9]", value) is not None and re.search(r"[A-Za-z]", value) is not None
    return (is_mixed and not is_a_name) or looks_generated(value)


def _is_literal(value: str) -> bool:
    return _STANDS_FOR_ANOTHER.match(value.removeprefix(":")) is None and value.lower() not in ("bearer", "basic")
