"""Noticing a server that has frozen.

Its kernel still accepts connections, so a request just waits. Time alone does not tell that from a slow answer: a
command's deadline starts only once its container has, and pulling an image takes minutes. So once an answer is overdue,
the server is asked something cheap, again and again. The call goes on for as long as anything comes back.
"""

import math
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import asynccontextmanager, contextmanager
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
        self._due: dict[anyio.CancelScope, float] = {}  # each call that is waiting, and when to probe for it
        self._pause: anyio.CancelScope | None = None

    @asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        """One task watches over all calls, since a task for each would make every quick command slower."""
        async with owned_tasks() as tasks:
            tasks.start_soon(self._watch)
            yield

    @contextmanager
    def due_in(self, seconds: float) -> Iterator[None]:
        """Ends the block with `BackendError` if the server is silent after this time."""
        due = anyio.current_time() + (0 if self.is_silent else seconds)
        if self._pause is not None and due < self._pause.deadline:
            self._pause.deadline = due
        with anyio.CancelScope() as call:
            self._due[call] = due
            try:
                yield
            finally:
                del self._due[call]
        if call.cancelled_caught:
            raise self._failure()

    async def _watch(self) -> None:
        while True:
            with anyio.CancelScope(deadline=min(self._due.values(), default=math.inf)) as self._pause:
                await anyio.sleep_forever()
            self._pause = None
            overdue = {call for call, due in self._due.items() if due <= anyio.current_time()}
            if not overdue:
                continue
            is_alive = await self._answers()
            for call in overdue & self._due.keys():
                self._due[call] = anyio.current_time() + PROBE_SECONDS
                if not is_alive:
                    call.cancel()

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
