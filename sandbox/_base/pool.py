"""Things that are slow to start, started before they are needed. Each is handed out once."""

from collections import deque
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

import anyio

from .concurrency import Signal

_T = TypeVar("_T")
_FIRST_PAUSE = 0.2


class Pool(Generic[_T]):
    def __init__(self, start: Callable[[], Awaitable[_T]], size: int, *, head_start: float, longest_pause: float):
        """`head_start` is the seconds in which whoever took one has the processor before its successor does.

        A start that fails is tried again, after a pause that doubles up to `longest_pause`.
        """
        self._start = start
        self._size = size
        self._head_start = head_start
        self._longest_pause = longest_pause
        self._ready: deque[_T] = deque()
        self._starting = 0
        self._takers = 0  # who wait for one
        self._changed = Signal()
        self.is_closed = False
        self.failure: Exception | None = None  # of the latest start

    def __len__(self) -> int:
        return len(self._ready)

    async def keep_full(self, at_once: int) -> None:
        """Returns after `close`, once the starts that were under way have ended. None is abandoned halfway."""
        async with anyio.create_task_group() as tasks:
            for _ in range(at_once):
                tasks.start_soon(self._fill)

    async def wait_until_full(self) -> None:
        """Also returns when a start fails, or the pool is closed."""
        while len(self._ready) < self._size and self.failure is None and not self.is_closed:
            await self._changed.wait()

    async def wait_for_one(self) -> None:
        """Also returns when a further start fails, or the pool is closed."""
        known = self.failure
        self._takers += 1
        self._changed.notify()
        try:
            while not self._ready and self.failure in (None, known) and not self.is_closed:
                await self._changed.wait()
        finally:
            self._takers -= 1

    def take(self) -> _T | None:
        """The one that has waited longest, if any is ready."""
        self._changed.notify()
        return self._ready.popleft() if self._ready else None

    def take_all(self) -> list[_T]:
        taken = list(self._ready)
        self._ready.clear()
        self._changed.notify()
        return taken

    def close(self) -> None:
        """Start no more. Those that are ready stay, for `take_all`."""
        self.is_closed = True
        self._changed.notify()

    async def _fill(self) -> None:
        import tenacity

        backoff = tenacity.wait_exponential(multiplier=_FIRST_PAUSE, max=self._longest_pause)
        while not self.is_closed:
            if len(self._ready) + self._starting >= self._size:
                await self._changed.wait()
                await anyio.sleep(0 if self._takers else self._head_start)
                continue
            self._starting += 1
            try:
                await tenacity.AsyncRetrying(wait=backoff, sleep=self._pause)(self._add_one)
            finally:
                self._starting -= 1

    async def _add_one(self) -> None:
        if self.is_closed:
            return
        try:
            self._ready.append(await self._start())
            self.failure = None
        except Exception as error:
            self.failure = error
            raise
        finally:
            self._changed.notify()

    async def _pause(self, seconds: float) -> None:
        """Closing the pool cuts it short."""
        with anyio.move_on_after(seconds):
            while not self.is_closed:
                await self._changed.wait()
