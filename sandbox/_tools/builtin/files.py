"""What the file tools of one sandbox share."""

import hashlib
from collections import OrderedDict
from typing import Annotated, NamedTuple

from pydantic import AfterValidator

from ..._base.text import Decoded, decode, text_encoding, valid_text
from ..._guardrails.redaction import Redactor
from ..._workspace.files import Access

MAX_EDIT_BYTES = 10 << 20
TEXT_BUDGET = 29_000  # leaves room for the notes on what was cut
_REMEMBERED_FILES = 10_000
_IF_WRONG = "If the text looks wrong, pass `encoding`; UTF-8 with a damaged byte needs 'utf-8'."

Encoding = Annotated[str, AfterValidator(text_encoding)]


class _Seen(NamedTuple):
    digest: bytes
    encoding: str | None
    is_guess: bool
    as_cells: bool  # a notebook, shown without its JSON


class Files:
    def __init__(self, access: Access, redactor: Redactor) -> None:
        self.access, self.redactor = access, redactor
        self._seen: OrderedDict[str, _Seen] = OrderedDict()

    def remember(self, path: str, content: bytes, shown: Decoded | None, *, as_cells: bool = False) -> None:
        """By content, since a command can put a modification time back."""
        self.forget(path)
        encoding, is_guess = (shown.encoding, shown.is_guess) if shown else (None, False)
        self._seen[path] = _Seen(hashlib.sha256(content).digest(), encoding, is_guess, as_cells)
        if len(self._seen) > _REMEMBERED_FILES:
            self._seen.popitem(last=False)

    def forget(self, path: str) -> None:
        self._seen.pop(path, None)

    def is_as_seen(self, path: str, content: bytes | None) -> bool | None:
        """None if the model has not seen the file at all."""
        seen = self._seen.get(path)
        return None if seen is None else content is not None and seen.digest == hashlib.sha256(content).digest()

    def was_shown_as_cells(self, path: str) -> bool:
        seen = self._seen.get(path)
        return seen is not None and seen.as_cells

    def decode(self, path: str, content: bytes, encoding: str | None) -> Decoded | None:
        """Unless an encoding is named, a file that has not changed reads as the model last saw it."""
        seen = self._seen.get(path)
        if encoding or seen is None or seen.encoding is None or not self.is_as_seen(path, content):
            return decode(content, encoding)
        decoded = decode(content, seen.encoding)
        return decoded and decoded._replace(is_guess=seen.is_guess)

    def clip(self, line: str, limit: int, start: int = 0) -> str:
        """At most `limit` characters of a line from about `start`. Redacted first: half a secret would not be found."""
        if len(line) <= limit:
            return valid_text(line)
        line = self.redactor.text(valid_text(line))
        return f"{'[…] ' * bool(start)}{line[start : start + limit]}{' [line cut]' * (start + limit < len(line))}"


def how_saved(saved: Decoded, ends: str) -> tuple[list[str], dict[str, str]]:
    """Notes for the model, and details, on all that sets a file apart from UTF-8 with LF line ends."""
    notes, details = [], {}
    if saved.is_guess and saved.encoding == "utf-8":
        notes.append("[Some bytes are not valid UTF-8; edits keep them. Pass `encoding` if it is another encoding.]")
    elif saved.is_guess:
        notes.append(f"[Encoding: {saved.encoding}, which is a guess. {_IF_WRONG}]")
    elif saved.encoding != "utf-8":
        notes.append(f"[Encoding: {saved.encoding}.]")
    if notes:
        details["encoding"] = saved.encoding
    if ends != "lf":
        shown = "both CRLF and LF" if ends == "mixed" else ends.upper()
        notes.append(f"[Line ends: {shown}. To change them, pass `line_ends` to write_file.]")
        details["line_ends"] = ends
    return notes, details
