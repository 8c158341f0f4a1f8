"""Collects denials and failures in memory, until the next round stores them."""

import logging
import threading
import time
from collections import defaultdict

from ..._base.text import printable
from ..problems import Refusal
from ..store.events import Event, Kind

_DENIED = (401, 403, 413, 429)
_A_ROUND = 20  # different events of one kind and tenant; further ones are dropped
_MAX_TEXT = 500


class Collector(logging.Handler):
    """As a handler of the server's log, it takes each warning and error for a failure."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._waiting: dict[tuple[str, Kind], dict[tuple[str | None, str, str], Event]] = defaultdict(dict)
        self._adding = threading.Lock()  # The log is also written from threads.

    def add(self, kind: Kind, tenant: str, sandbox: str | None, code: str, message: str, **more: str | None) -> None:
        fields = {"time": time.time(), "kind": kind, "tenant": tenant, "sandbox": sandbox, "code": code}
        self.put_back([Event.model_validate(fields | more | {"message": _short(message)})])

    def refused(self, refusal: Refusal, tenant: str, sandbox: str | None, request: str) -> None:
        if refusal.status_code in _DENIED:
            self.add("denial", tenant, sandbox, refusal.code, refusal.detail, request=request)
        elif refusal.status_code >= 500:
            self.add("failure", tenant, sandbox, refusal.code, refusal.detail, request=request)

    def emit(self, record: logging.LogRecord) -> None:
        reason = getattr(record, "reason", None)
        if reason is None and record.exc_info:
            reason = repr(record.exc_info[1])
        message, sandbox = record.getMessage(), getattr(record, "sandbox", None)
        self.add("failure", "", sandbox, record.levelname.lower(), message, detail=reason and _short(str(reason)))

    def take(self) -> list[Event]:
        with self._adding:
            taken, self._waiting = self._waiting, defaultdict(dict)
        return [event for alike in taken.values() for event in alike.values()]

    def put_back(self, events: list[Event]) -> None:
        with self._adding:
            for event in events:
                alike = self._waiting[event.tenant, event.kind]
                key = event.sandbox, event.code, event.message
                if key in alike:
                    alike[key].count += event.count
                elif len(alike) < _A_ROUND:
                    alike[key] = event


def _short(text: str) -> str:
    return printable(text[:_MAX_TEXT])
