"""Tells the caller and the audit log what the proxy decided about a connection."""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from http import HTTPStatus
from typing import NamedTuple

from .._base.concurrency import resolved
from .._base.results import Notice
from .._base.text import printable
from .targets import Address, Refusal, Target

# A client chooses both its method and how many placeholders it misplaces. Neither may fill the log.
_MAX_METHOD_BYTES = 20
_MAX_NOTICES = 20


class Decision(NamedTuple):
    """The fields of the audit log's `connection` record.

    A connection that is allowed and then fails, or is cut off, is reported a second time.
    """

    host: str = ""
    port: int = 0
    allowed: bool = False
    notice: str | None = None
    method: str = ""
    addresses: tuple[str, ...] = ()
    secrets: tuple[str, ...] = ()  # Their names, never their values.


OnDecision = Callable[[Decision], Awaitable[None] | None]


class Reporter:
    """Collects what becomes known about one connection, so that a refusal at any step can name it."""

    def __init__(self, on_decision: OnDecision) -> None:
        self._on_decision = on_decision
        self._known = Decision()
        self._destination = "a destination"  # as notices call it
        self._notices: set[str] = set()

    @property
    def method(self) -> str:
        return self._known.method

    def begin_request(self, method: bytes) -> None:
        self._known = Decision(method=method[:_MAX_METHOD_BYTES].decode())

    def set_target(self, target: Target) -> None:
        self._destination = target.authority()
        self._known = self._known._replace(host=str(target.host), port=target.port)

    def set_host(self, host: str) -> None:
        """For a name lookup, which has no port."""
        self._destination = host
        self._known = self._known._replace(host=host)

    def set_secrets(self, names: Iterable[str]) -> None:
        self._known = self._known._replace(secrets=tuple(names))

    async def report_allowed(self, addresses: Iterable[Address], notice: str | None) -> None:
        """Raises `Refusal` if it cannot be recorded, so call it before dialling."""
        self._known = self._known._replace(addresses=tuple(map(str, addresses)))
        await self._report(allowed=True, notice=notice)

    async def report_notice(self, notice: str) -> None:
        """Say something, once, about a connection that goes on."""
        if notice in self._notices or len(self._notices) >= _MAX_NOTICES:
            return
        self._notices.add(notice)
        await self._report(allowed=True, notice=printable(f"{self._destination}: {notice}"))

    async def report_refusal(self, refusal: Refusal) -> str:
        """Returns the notice, for the client to get too."""
        was_allowed = refusal.status == HTTPStatus.BAD_GATEWAY
        outcome = "failed" if was_allowed else "was denied"
        notice = printable(f"Network access to {self._destination} {outcome}: {refusal}")
        if refusal.entry is not None:
            notice = Notice(notice, "host_denied", destination=refusal.entry)
        with suppress(Refusal):  # The refusal stands even if it cannot be recorded.
            await self._report(allowed=was_allowed, notice=notice)
        return notice

    async def _report(self, *, allowed: bool, notice: str | None) -> None:
        try:
            await resolved(self._on_decision(self._known._replace(allowed=allowed, notice=notice)))
        except Exception as error:
            reason = "it could not be recorded in the audit log. Tell the operator."
            raise Refusal(reason, 503) from error
