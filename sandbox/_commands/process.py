"""One command that the supervisor has been asked to start."""

import errno
import os
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import anyio

from .._backends.link import Channel
from .._base.errors import BackendError, RequestError
from .._guardrails.redaction import Redactor
from .._supervisor import frames
from .enclosure import Enclosure
from .output import Stream

OnOutput = Callable[[Stream, bytes], Awaitable[None]]
_STREAMS: dict[int, Stream] = {frames.DATA: "stdout", frames.STDERR: "stderr"}
_SIGKILLED = 137


class Exit(NamedTuple):
    code: int
    flags: int


class Process:
    def __init__(self, channel: Channel, enclosure: Enclosure, redactor: Redactor, *, terminal: bool) -> None:
        self._channel, self._enclosure, self._redactor, self.terminal = channel, enclosure, redactor, terminal

    @property
    def has_survivors(self) -> bool:
        return self._channel.link.failure is None and self._channel.number in self._channel.link.alive

    async def pump(self, on_output: OnOutput) -> Exit:
        """Pass on redacted output until the command exits. If this is interrupted, all it started is killed first."""
        link = self._channel.link
        try:
            try:
                return await self._carry(on_output)
            except BaseException:
                await self.kill()
                raise
            finally:
                self._channel.release()
                await self._enclosure.settle(link)
        except BackendError:
            if link.ending.out_of_memory:
                return Exit(_SIGKILLED, frames.KILLED | frames.OUT_OF_MEMORY)
            if link.failure is None or link.failure.code == "closed":
                raise
            advice = (
                "The command was cut short, and may have done part of its work. The next call gets a fresh sandbox."
            )
            raise BackendError(f"{link.failure} {advice}", code=link.failure.code) from None

    async def _carry(self, on_output: OnOutput) -> Exit:
        filters = (
            {kind: self._redactor.stream(interactive=self.terminal) for kind in _STREAMS} if self._redactor else {}
        )
        while (frame := await self._channel.receive())[0] != frames.EXIT:
            kind, data = frame
            if kind in _STREAMS and (data := filters[kind].feed(data) if filters else data):
                await on_output(_STREAMS[kind], data)
        for kind, held in filters.items():
            if data := held.flush():
                await on_output(_STREAMS[kind], data)
        ended = Exit(*frames.PAIR.unpack(frame[1]))
        if ended.flags & frames.NOT_STARTED:
            if ended.code == errno.E2BIG:
                raise RequestError("The command is too long: Linux takes 128 KiB an argument. Use stdin or a file.")
            raise BackendError(
                f"The sandbox has no room for another process ({os.strerror(ended.code)}). "
                "Try again, run fewer commands at once, or raise limits.processes.",
                code="out_of_resources",
            )
        return ended

    async def kill(self) -> None:
        """Returns when all that the command started is dead, or the link has failed for taking too long."""
        link, number = self._channel.link, self._channel.number
        if self.has_survivors:
            link.alive[number] = time.monotonic()
            self._channel.send(frames.KILL)
        with anyio.CancelScope(shield=True):
            while self.has_survivors:
                await link.changed.wait()

    async def write(self, data: bytes) -> bool:
        return await self._channel.write(data)

    def end_input(self) -> None:
        self._channel.send(frames.END)

    def signal(self, number: int) -> None:
        self._channel.send(frames.SIGNAL, frames.NUMBER.pack(number))

    def resize(self, rows: int, columns: int) -> None:
        self._channel.send(frames.RESIZE, frames.PAIR.pack(*terminal_size(rows, columns)))


def terminal_size(rows: int, columns: int) -> tuple[int, int]:
    if not (0 < rows < 1 << 16 and 0 < columns < 1 << 16):
        raise RequestError(f"A terminal cannot have {rows} rows and {columns} columns. Use 1 to 65535 of each.")
    return rows, columns
