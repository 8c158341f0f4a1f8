"""What a sandbox has to tell: notices for the caller, and records for the audit log and `sandbox logs`.

Secrets reach neither.
"""

import logging
import threading
import time
from collections import deque
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import anyio

from .._base.concurrency import Signal
from .._base.errors import SandboxError
from .._base.results import Notice
from .._base.text import printable, shorten
from .._guardrails.redaction import Redactor
from .recent import Recent

if TYPE_CHECKING:
    from .._guardrails.audit import AuditLog

_KEPT_NOTICES = 200
_NOTICES_A_RESULT = 20
log = logging.getLogger("sandbox")
# True in a call that came from another terminal. Its result has only the notices of its own time, and takes none
# from the owner's next result.
on_behalf_of_another: ContextVar[bool] = ContextVar("on_behalf_of_another", default=False)


class Journal:
    def __init__(self, redactor: Redactor, audit_path: str | None) -> None:
        self.redactor = redactor
        self._audit: AuditLog | None = None
        if audit_path is not None:
            from .._guardrails import audit

            self._audit = audit.AuditLog(audit_path, redactor)
        self.notices: deque[str] = deque(maxlen=_KEPT_NOTICES)
        self._posted = 0
        self._told = 0
        self.recent = Recent(redactor)
        self._lock = threading.Lock()
        self._fell_behind = Signal()

    @property
    def told(self) -> int:
        """How many notices a result has carried."""
        return self._posted if on_behalf_of_another.get() else self._told

    def record(self, event: str, **fields: Any) -> None:
        """For worker threads: it blocks while another process has the log locked."""
        self.recent.add(event, fields)
        if self._audit is not None:
            self._audit.record(event, **fields)

    async def record_before(self, event: str, **fields: Any) -> None:
        """For what must not happen unrecorded. Returns only once the kernel has the record."""
        self.recent.add(event, fields)
        if self._audit is not None:
            for pause in self._audit.attempts(self._audit.encoded(event, fields)):
                await anyio.sleep(pause)

    def record_after(self, event: str, **fields: Any) -> None:
        """Never waits. What is done stays done if this cannot be recorded; the next call is refused."""
        self.recent.add(event, fields)
        if self._audit is not None:
            record = self._audit.encoded(event, fields)
            try:
                if not self._audit.try_to_write(record):
                    self._audit.postpone(record)
                    self._fell_behind.notify()
            except SandboxError as error:
                self.warn(str(error))

    def record_ending(self, event: str, began: float, **fields: Any) -> None:
        self.record_after(event, duration=time.monotonic() - began, **fields)

    async def catch_up(self) -> None:
        """Write the records that found the log locked."""
        try:
            for pause in self._audit.attempts() if self._audit else ():
                await anyio.sleep(pause)
        except SandboxError as error:
            self.warn(str(error))

    async def keep_up(self) -> None:
        while True:
            await self.catch_up()
            await self._fell_behind.wait()

    def notify(self, notice: str) -> None:
        """A `Notice` keeps its code and details. A command may have put a secret in those too, as a host's name."""
        shown = self._fit_to_show(notice)
        if isinstance(notice, Notice):
            details = {name: self._fit_to_show(value) for name, value in notice.details.items()}
            shown = Notice(shown, notice.code, **details)
        with self._lock:
            self.notices.append(shown)
            self._posted += 1
        self.recent.add("notice", {"text": str(shown), "code": getattr(shown, "code", "")})
        if isinstance(notice, Notice) and notice.code.endswith("_denied"):
            # A denial is routine for a program that runs sandboxes, so only a front that asks for it hears of it.
            log.getChild("denied").info("%s", shown)

    def alert(self, notice: str) -> None:
        """For the person, at once: something has been set aside, or waits for them."""
        log.getChild("held").warning("%s", self._fit_to_show(notice))

    def _fit_to_show(self, text: str) -> str:
        return printable(shorten(self.redactor.text(text), 2000))

    def warn(self, message: str) -> None:
        log.warning("%s", printable(self.redactor.text(message)))

    def notices_since(self, told: int) -> tuple[str, ...]:
        """`told` is the count at a call's start, so that overlapping calls each hear what happened meanwhile."""
        if told == self._posted:
            return ()
        with self._lock:
            fresh = list(dict.fromkeys(list(self.notices)[told - self._posted :]))
            if not on_behalf_of_another.get():
                self._told = self._posted
        if len(fresh) > _NOTICES_A_RESULT:
            fresh[_NOTICES_A_RESULT:] = [f"{len(fresh) - _NOTICES_A_RESULT} more notices are left out."]
        return tuple(fresh)

    def close(self) -> None:
        if self._audit is not None:
            self._audit.close()
