"""The latest records of a journal, kept in memory for `sandbox logs`."""

import threading
import time
from collections import deque
from collections.abc import Mapping
from itertools import islice
from typing import Any

from .._base.text import shorten
from .._guardrails.redaction import Redactor

_KEPT = 500
# These have room of their own, or a build's thousands of programs would push a denial out within a second.
_NOTABLE = frozenset({"notice", "protected", "question"})
# An agent chooses what is recorded, and an argument can be a whole file. These bound the size of a record.
_MAX_CHARACTERS = 4000
_MAX_FIELDS = 16
_MAX_NAME = 100

Record = dict[str, Any]


class Recent:
    """Any thread may add. Adding never waits for a reader: the oldest record goes."""

    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor
        self._routine: deque[tuple[int, Record]] = deque(maxlen=_KEPT)
        self._notable: deque[tuple[int, Record]] = deque(maxlen=_KEPT)
        self._count = 0
        self._lock = threading.Lock()

    def add(self, event: str, fields: Mapping[str, Any]) -> None:
        record = {"time": time.time(), "event": event}
        for name, value in fields.items():
            if type(value) is dict or (name == "arguments" and isinstance(value, Mapping)):
                record[name] = self._table(value)
            else:
                record[name] = self._brief(name, value)
        kept = self._notable if event in _NOTABLE else self._routine
        with self._lock:
            self._count += 1
            kept.append((self._count, record))

    def since(self, seen: int) -> tuple[list[Record], int]:
        """The records after the first `seen`, and the count to pass next time."""
        with self._lock:
            count = self._count
            numbered = [each for each in (*self._routine, *self._notable) if each[0] > seen]
        records = [record for _, record in sorted(numbered)]  # No two have the same number.
        missed = count - seen - len(records)
        if missed > 0:
            records.insert(0, {"time": records[0]["time"], "event": "skipped", "count": missed})
        return records, count

    def _table(self, values: Mapping[Any, Any]) -> Record:
        table = {}
        for key, value in islice(values.items(), _MAX_FIELDS):
            name = self._redactor.text(str(key))[:_MAX_NAME]
            table[name] = self._brief(name, value)
        return table

    def _brief(self, name: str, value: Any) -> Any:
        if value is None or isinstance(value, int | float):
            return value
        if isinstance(value, str):
            return self._text(name, value)
        if isinstance(value, list | tuple):
            words = [self._redactor.text(str(word)) for word in value[:_MAX_CHARACTERS]]
            joined = " ".join(words)
            return words if len(joined) <= _MAX_CHARACTERS else shorten(joined, _MAX_CHARACTERS)
        return f"[{type(value).__name__}]"

    def _text(self, name: str, text: str) -> str:
        """Text is redacted before it is cut, or half of a secret could stay. Only a long command is worth that."""
        if len(text) > _MAX_CHARACTERS and name != "command":
            return f"[{len(text):,} characters]"
        return shorten(self._redactor.text(text), _MAX_CHARACTERS)
