"""One command that the supervisor has been asked to start."""

import errno
import os
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import anyio

from .._backends.link import Channel
from .._base.errors import BackendError, DeniedError, RequestError, SandboxError
from .._guardrails.redaction import Redactor
from .._supervisor import frames
from .lifecycle import Lifecycle
from .output import Stream

OnOutput = Callable[[Stream, bytes], Awaitable[None]]
_STREAMS: dict[int, Stream] = {frames.DATA: "stdout", frames.STDERR: "stderr"}
_KILLED_EXIT_CODE = 137  # 128 plus SIGKILL, as a shell reports it.
_MAX_TERMINAL_SIDE = 65535  # The kernel keeps each in 16 bits.
_CUT_SHORT = "The command was cut short, and may have done part of its work. The next call gets a fresh sandbox."


class Exit(NamedTuple):
    code: int
    flags: int  # Those of `frames`.


class Process:
    """Whoever starts a process must call `pump`, which owns its end."""

    def __init__(self, channel: Channel, lifecycle: Lifecycle, redactor: Redactor, *, terminal: bool) -> None:
        self._channel = channel
        self._lifecycle = lifecycle
        self._redactor = redactor
        self.terminal = terminal
        # As the supervisor reports them at the exit: seconds, and bytes.
        self.cpu_time = 0.0
        self.peak_memory = 0

    @property
    def channel(self) -> Channel:
        return self._channel

    @property
    def has_processes(self) -> bool:
        """Whether the command, or anything that it started, still runs."""
        link = self._channel.link
        return link.failure is None and self._channel.number in link.alive

    async def pump(self, on_output: OnOutput) -> Exit:
        """Pass on redacted output until the command exits. If this is interrupted, all it started is killed first."""
        link = self._channel.link
        try:
            return await self._run_to_end(on_output)
        except BackendError:
            if link.ending.out_of_memory:
                # The kernel ended the whole sandbox. To the caller, that is this command's result.
                return Exit(_KILLED_EXIT_CODE, frames.KILLED | frames.OUT_OF_MEMORY)
            if link.failure is None or link.failure.code in ("closed", "detached", "taken_over"):
                raise
            raise BackendError(f"{link.failure} {_CUT_SHORT}", code=link.failure.code) from None

    async def _run_to_end(self, on_output: OnOutput) -> Exit:
        """However this ends, protected paths are checked before the caller goes on."""
        try:
            ended = await self._forward_output(on_output)
            if ended.flags & frames.NOT_STARTED:
                raise _start_error(ended.code)
            return ended
        except BaseException:
            await self.kill()
            raise
        finally:
            self._channel.release()
            await self._lifecycle.settle(self._channel.link)

    async def _forward_output(self, on_output: OnOutput) -> Exit:
        # A secret may be split between frames, so each stream has a filter that holds back a possible start.
        filters = {}
        if self._redactor:
            filters = {kind: self._redactor.stream(interactive=self.terminal) for kind in _STREAMS}
        while True:
            kind, payload = await self._channel.receive()
            if kind == frames.EXIT:
                break
            if kind == frames.USAGE:
                microseconds, kibibytes = frames.USED.unpack(payload)
                self.cpu_time = microseconds / 1e6
                self.peak_memory = kibibytes << 10
            if kind not in _STREAMS:
                continue
            data = filters[kind].feed(payload) if filters else payload
            if data:
                await on_output(_STREAMS[kind], data)
        for kind, stream_filter in filters.items():
            if held_back := stream_filter.flush():
                await on_output(_STREAMS[kind], held_back)
        return Exit(*frames.PAIR.unpack(payload))

    async def kill(self) -> None:
        """Returns when all that the command started is dead, or the link has failed for taking too long."""
        link = self._channel.link
        if self.has_processes:
            # The host's own deadline for it is now, so a supervisor that ignores the kill is replaced.
            link.alive[self._channel.number] = time.monotonic()
            self._channel.send(frames.KILL)
        with anyio.CancelScope(shield=True):
            while self.has_processes:
                await link.changed.wait()

    async def write(self, data: bytes) -> bool:
        return await self._channel.write(data)

    def end_input(self) -> None:
        self._channel.send(frames.END)

    def signal(self, number: int) -> None:
        self._channel.send(frames.SIGNAL, frames.NUMBER.pack(number))

    def resize(self, rows: int, columns: int) -> None:
        self._channel.send(frames.RESIZE, frames.PAIR.pack(*terminal_size(rows, columns)))


def _start_error(error_number: int) -> SandboxError:
    if error_number == frames.NO_SUCH_USER:
        message = "The sandbox's /etc/passwd or /etc/group lacks that user or group. Add it, or give its number."
        return RequestError(message, code="no_such_user")
    if error_number == frames.CANNOT_CHANGE_USER:
        return DeniedError(
            "Commands cannot be another user here. Use the preset `machine` with no directory of the host, or set "
            'container.user = "root", with SETUID, SETGID and KILL in container.capabilities. '
            "With no daemon, other users also need subordinate ids.",
            code="cannot_change_user",
        )
    if error_number == errno.E2BIG:
        return RequestError("The command is too long: Linux takes 128 KiB an argument. Use stdin or a file.")
    return BackendError(
        f"The sandbox has no room for another process ({os.strerror(error_number)}). "
        "Try again, run fewer commands at once, or raise limits.processes.",
        code="out_of_resources",
    )


def terminal_size(rows: int, columns: int) -> tuple[int, int]:
    """Returns the size if a terminal can have it."""
    if not (0 < rows <= _MAX_TERMINAL_SIDE and 0 < columns <= _MAX_TERMINAL_SIDE):
        raise RequestError(f"A terminal cannot have {rows} rows and {columns} columns. Use 1 to 65535 of each.")
    return rows, columns
