"""What the file tools of one sandbox share."""

import hashlib
from collections import OrderedDict

from ..._guardrails.redaction import Redactor
from ..._workspace.files import Access

MAX_EDIT_BYTES = 10 << 20
TEXT_BUDGET = 29_000  # leaves room for the notes on what was cut
_REMEMBERED_FILES = 10_000


class Files:
    def __init__(self, access: Access, redactor: Redactor) -> None:
        self.access, self.redactor = access, redactor
        self._seen: OrderedDict[str, bytes] = OrderedDict()

    def remember(self, path: str, content: bytes) -> None:
        """By content, since a command can put a modification time back."""
        self._seen.pop(path, None)
        self._seen[path] = hashlib.sha256(content).digest()
        if len(self._seen) > _REMEMBERED_FILES:
            self._seen.popitem(last=False)

    def is_as_seen(self, path: str, content: bytes) -> bool | None:
        """None if the model has not seen the file at all."""
        seen = self._seen.get(path)
        return None if seen is None else seen == hashlib.sha256(content).digest()

    def clip(self, line: str, limit: int, start: int = 0) -> str:
        """At most `limit` characters of a line from about `start`. Redacted first: half a secret would not be found."""
        if len(line) <= limit:
            return line
        line = self.redactor.text(line)
        return f"{'[…] ' * bool(start)}{line[start : start + limit]}{' [line cut]' * (start + limit < len(line))}"
