"""Keeps up to date the secrets that come from a file or a command.

A source is read when a request is about to need it, and after a 401. An idle sandbox reads nothing.
"""

import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping
from http import HTTPStatus
from typing import Protocol

import anyio

from .redaction import ChangingSecrets

_READ_SECONDS = 35  # A command ends itself sooner. This is for a file system that hangs.


class Source(Protocol):
    """See `_backends/secret_sources.py`. Only `read` blocks."""

    @property
    def value(self) -> str | None: ...

    def is_due(self, *, was_refused: bool) -> bool: ...

    def read(self, abandoned: threading.Event) -> None: ...

    def problem(self, *, was_refused: bool) -> str | None: ...


class Renewer:
    """Copies the values of `sources` into `values`, which the proxy sends and the redactors follow."""

    def __init__(self, values: Mapping[str, str], sources: Mapping[str, Source]) -> None:
        self._values = values
        self._sources = sources
        self._locks = {name: anyio.Lock(fast_acquire=True) for name in sources}
        for name in sources:
            self._publish(name)

    def renews(self, name: str) -> bool:
        return name in self._sources

    async def renew(self, name: str, refused_value: str | None = None) -> str | None:
        """Read a source if it is due. Returns a notice, if the operator has something to do."""
        source = self._sources[name]

        def was_refused() -> bool:
            # Of many requests that fail together, the first gets a new value for all.
            return refused_value is not None and source.value == refused_value

        async with self._locks[name]:
            if source.is_due(was_refused=was_refused()):
                await _read_in_a_thread(source)
            self._publish(name)
            return source.problem(was_refused=was_refused())

    def _publish(self, name: str) -> None:
        assert isinstance(self._values, ChangingSecrets)  # `load_secrets` gives these if there is a source.
        self._values.set(name, self._sources[name].value)


async def _read_in_a_thread(source: Source) -> None:
    abandoned = threading.Event()
    try:
        with anyio.move_on_after(_READ_SECONDS):
            await anyio.to_thread.run_sync(source.read, abandoned, abandon_on_cancel=True)
    finally:
        abandoned.set()  # If the connection or the sandbox has closed, this kills the command.


class Renewal:
    """What one connection asks of the renewer, for the secrets of its host."""

    def __init__(self, renewer: Renewer, names: Iterable[str], notify: Callable[[str], Awaitable[None]]) -> None:
        self._renewer = renewer
        self._names = [name for name in names if renewer.renews(name)]
        self._notify = notify

    async def before_request(self) -> list[str]:
        """Returns notices. The caller reports them, once the connection has its record."""
        notices = []
        for name in self._names:
            notice = await self._renewer.renew(name)
            if notice is not None:
                notices.append(notice)
        return notices

    async def after_response(self, status: int, sent: Mapping[str, str]) -> None:
        """Call it before the client hears of the response, so that its next try gets the new value."""
        if status != HTTPStatus.UNAUTHORIZED:
            return
        for name in self._names:
            if name not in sent:
                continue
            notice = await self._renewer.renew(name, refused_value=sent[name])
            if notice is not None:
                await self._notify(notice)
