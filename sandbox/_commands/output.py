"""Keeping a bounded part of a command's output, and passing it on to a listener that may be slow."""

import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Literal

import anyio
import anyio.lowlevel

from .._base.concurrency import Signal, owned_tasks, resolved
from .._base.results import ToolUpdate
from .._base.text import whole_characters
from .journal import Journal

Stream = Literal["stdout", "stderr"]
OnUpdate = Callable[[ToolUpdate], object]
_CONTINUATION = bytes(range(0x80, 0xC0))
_MAX_BACKLOG = 1 << 20  # characters that a listener may fall behind by
_MAX_LINE = 8192
_CATCH_UP_SECONDS = 1.0


class Capture:
    """The head and the tail of a stream, and a count of the rest."""

    def __init__(self, limit: int) -> None:
        self._limit, self._head = limit, limit - limit // 2
        self._kept = bytearray()
        self._total = 0

    def add(self, data: bytes) -> None:
        self._total += len(data)
        self._kept += data
        if len(self._kept) > 2 * self._limit + 65536:  # with slack, so that each byte is moved about once
            del self._kept[self._head : len(self._kept) - self._limit // 2]

    @property
    def truncated(self) -> bool:
        return self._total > self._limit

    def data(self) -> bytes:
        if not self.truncated:
            return bytes(self._kept)
        _, used = whole_characters(self._kept[: self._head])
        tail = self._kept[len(self._kept) - self._limit // 2 :]
        tail = tail[:3].lstrip(_CONTINUATION) + tail[3:]
        cut = self._total - used - len(tail)
        return b"".join((self._kept[:used], f"\n[{cut:,} bytes cut; the limit is max_output_bytes]\n".encode(), tail))


class Updates:
    """A bounded queue before `on_update`. Whatever the listener does, the command is not held up."""

    def __init__(self, listener: OnUpdate, call_id: str, journal: Journal) -> None:
        self._listener, self._call_id, self._journal = listener, call_id, journal
        self._queue: deque[tuple[Stream, str] | ToolUpdate] = deque()
        self._backlog = self._dropped = 0
        self._unfinished: dict[Stream, bytes] = {"stdout": b"", "stderr": b""}
        self._more = Signal()
        self._line_by_line_until: float | None = None  # set when the call has ended
        self._last_pause = 0.0
        self._has_failed = False

    def add_output(self, stream: Stream, data: bytes) -> None:
        data = self._unfinished[stream] + data
        end = data.rfind(b"\n") + 1
        if self._backlog > _MAX_BACKLOG:
            self._dropped, self._unfinished[stream] = self._dropped + len(data), b""
            return
        text, used = whole_characters(data if len(data) - end > _MAX_LINE else data[:end])
        self._unfinished[stream] = data[used:]
        if text:
            self._put((stream, text), len(text))

    def add(self, update: ToolUpdate) -> None:
        if self._backlog > _MAX_BACKLOG:
            self._dropped += len(update.text)
        else:
            self._put(update, _cost(update))

    def _put(self, item: tuple[Stream, str] | ToolUpdate, cost: int) -> None:
        self._announce_drop()
        self._queue.append(item)
        self._backlog += cost
        self._more.notify()

    def _announce_drop(self) -> None:
        if dropped := self._dropped:
            self._dropped = 0
            text = f"[{dropped:,} bytes of updates were skipped, since the listener fell behind]\n"
            update = ToolUpdate.of(text, details={"dropped": dropped})
            self._put(update, _cost(update))

    @asynccontextmanager
    async def delivering(self) -> AsyncIterator[None]:
        async with owned_tasks() as tasks:
            done = anyio.Event()
            tasks.start_soon(self._deliver, done)
            yield
            self._announce_drop()
            for stream, rest in self._unfinished.items():
                if rest:
                    self._put((stream, rest.decode(errors="replace")), 0)
            self._line_by_line_until = time.monotonic() + _CATCH_UP_SECONDS
            self._more.notify()
            with anyio.move_on_after(2 * _CATCH_UP_SECONDS):
                await done.wait()

    async def _deliver(self, done: anyio.Event) -> None:
        while self._queue or self._line_by_line_until is None:
            if not self._queue:
                await self._more.wait()
            elif isinstance(item := self._queue.popleft(), ToolUpdate):
                await self._tell(item.model_copy(update={"call_id": self._call_id}))
                self._backlog -= _cost(item)
            else:
                (stream, text), start = item, 0
                while start < len(text):
                    is_late = self._line_by_line_until is not None and time.monotonic() > self._line_by_line_until
                    end = len(text) if is_late else text.find("\n", start) + 1 or len(text)
                    await self._tell(ToolUpdate.of(text[start:end], call_id=self._call_id, stream=stream))
                    start = end
                self._backlog -= len(text)
        done.set()

    async def _tell(self, update: ToolUpdate) -> None:
        try:
            await resolved(self._listener(update))
        except Exception as error:
            if not self._has_failed:
                self._journal.warn(f"on_update failed: {error!r}")
            self._has_failed = True
        if time.monotonic() - self._last_pause > 0.002:  # a plain listener would never let the event loop turn
            await anyio.lowlevel.checkpoint()
            self._last_pause = time.monotonic()


def _cost(update: ToolUpdate) -> int:
    return 100 + len(update.text)
