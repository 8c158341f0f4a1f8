"""Noticing a server that has frozen.

Its kernel still accepts connections, so a request just waits. Time alone does not tell that from a slow answer: a
command's deadline starts only once its container has, and pulling an image takes minutes. So once an answer is overdue,
the server is asked something cheap, again and again. The call goes on for as long as anything comes back.
"""

import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, wait
from contextlib import asynccontextmanager
from typing import TypeVar

import anyio
import httpx

from .._base.concurrency import owned_tasks
from .._base.errors import BackendError

_T = TypeVar("_T")
PROBE_SECONDS = 5.0  # how long a probe may take, and the pause before the next


class SilenceWatch:
    def __init__(
        self, host: str, waiting: httpx.AsyncClient, blocking: httpx.Client, address: Callable[[], str]
    ) -> None:
        self._host, self._waiting, self._blocking, self._address = host, waiting, blocking, address
        self.is_silent = False  # at the last probe; later calls are then overdue from their start

    @asynccontextmanager
    async def due_in(self, seconds: float) -> AsyncIterator[None]:
        """Ends the block with `BackendError` if the server is silent after this time."""

        async def watch() -> None:
            await anyio.sleep(0 if self.is_silent else seconds)
            while await self._answers():
                await anyio.sleep(PROBE_SECONDS)
            call.cancel()

        async with owned_tasks() as tasks:
            with anyio.CancelScope() as call:
                tasks.start_soon(watch)
                yield
        if call.cancelled_caught:
            raise self._failure()

    def call_due_in(self, seconds: float, work: Callable[[], _T]) -> _T:
        """The same for work that blocks. A thread does it, and is left to its own timeout if the server is silent."""
        outcome: Future[_T] = Future()

        def do() -> None:
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=do, daemon=True).start()
        wait([outcome], 0 if self.is_silent else seconds)
        while not outcome.done():
            if not self._answers_blocking() and not outcome.done():
                raise self._failure()
            wait([outcome], PROBE_SECONDS)
        return outcome.result()

    async def _answers(self) -> bool:
        try:
            async with self._waiting.stream("GET", self._address(), timeout=PROBE_SECONDS):
                return self._note(None)
        except httpx.TransportError as error:
            return self._note(error)

    def _answers_blocking(self) -> bool:
        try:
            with self._blocking.stream("GET", self._address(), timeout=PROBE_SECONDS):
                return self._note(None)
        except httpx.TransportError as error:
            return self._note(error)

    def _note(self, error: httpx.TransportError | None) -> bool:
        """Even a refused connection is an answer: the call's own connection will then say what has happened."""
        self.is_silent = isinstance(error, httpx.TimeoutException)
        return not self.is_silent

    def _failure(self) -> BackendError:
        return BackendError(
            f"{self._host} has stopped answering. The call may have done all or part of its work, and was not "
            "repeated. Check the server.",
            code="connection_lost",
        )
