"""Writes untrusted output to our own stdout or stderr, filtered wherever that leads to a terminal."""

import codecs
import os
import select
import stat
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from .pipeline import Fate, fate_of, has_terminal
from .sequences import ALL_BUT_STRINGS, STYLES, STYLES_AND_SEPARATORS, Filter

_PLAIN_STYLE = b"\x1b[0m"
_END_OF_LINK = b"\x1b]8;;\x1b\\"
_T = TypeVar("_T")


async def _in_a_thread(work: Callable[[], _T]) -> _T:
    """A reader that has paused must not hold up a signal."""
    import anyio.to_thread  # Only here, since `quick.py` does without it.

    return await anyio.to_thread.run_sync(work, abandon_on_cancel=True)


class Output:
    """Writes to a descriptor: unchanged to a file or pipe, and with only the `allowed` sequences to a terminal."""

    def __init__(self, fd: int, allowed: str) -> None:
        self._fd = fd
        self._screen = Filter(allowed) if os.isatty(fd) else None
        self._has_linked = False

    async def write(self, data: bytes) -> None:
        await _in_a_thread(lambda: self.write_blocking(data))

    def write_blocking(self, data: bytes) -> None:
        self._write_all(self._filtered(data))

    async def finish(self) -> str | None:
        """After the last output. Returns what the person should be told, if anything."""
        return None

    def finish_blocking(self) -> str | None:
        return None

    def reset(self, sequence: bytes = _PLAIN_STYLE) -> None:
        """Undo what the output may have left on."""
        if self._screen and self._screen.has_passed:
            with suppress(OSError):
                self._write_all(_END_OF_LINK + sequence if self._has_linked else sequence)

    def _filtered(self, data: bytes) -> bytes:
        if self._screen:
            data = self._screen.feed(data)
            self._has_linked |= b"\x1b]8;" in data
        return data

    def _write_all(self, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(self._fd, data) :]
            except BlockingIOError:  # another program sharing the descriptor has made it non-blocking
                select.select([], [self._fd], [], 1)


class PipeOutput(Output):
    """A pipe beside a terminal.

    What is sure to be shown is filtered, whatever it holds, so a command gains nothing by looking binary. What is sure
    not to be shown is exact. Where that is unknown, binary data is exact, and text loses only the strings that reach
    the clipboard and the window.
    """

    def __init__(self, fd: int) -> None:
        super().__init__(fd, STYLES)
        self._fate: Fate | None = None  # found out at the first output, by when the whole pipeline has started
        self._filter: Filter | None = None
        self._text = codecs.getincrementaldecoder("utf-8")()
        self._has_changed_data = False

    async def finish(self) -> str | None:
        return await _in_a_thread(self.finish_blocking)

    def finish_blocking(self) -> str | None:
        if self._filter and self._fate is Fate.UNKNOWN:
            self._write_all(self._last_of(self._filter))
        if self._has_changed_data:
            return (
                "Control sequences were taken out of the output, since the pipe may lead to your terminal. "
                "For the exact bytes, redirect the output, or that of the pipeline, to a file."
            )
        return None

    def _last_of(self, text_filter: Filter) -> bytes:
        held = text_filter.take_held()
        if held.startswith(b"\x1b"):  # stderr, or whatever is printed next, could complete it
            self._has_changed_data = True
            return b""
        return held

    def _filtered(self, data: bytes) -> bytes:
        if self._fate is None:
            self._fate = fate_of(self._fd)
            if self._fate is not Fate.NOT_SHOWN:
                allowed = STYLES_AND_SEPARATORS if self._fate is Fate.SHOWN else ALL_BUT_STRINGS
                self._filter = Filter(allowed, keeps_invalid_bytes=True)
        if self._filter is None:
            return data
        if self._fate is Fate.SHOWN:
            return self._filter.feed(data)
        if self._is_binary(data):
            held, self._filter = self._filter.take_held(), None
            return held + data
        data = self._filter.feed(data)
        self._has_changed_data |= self._filter.has_removed
        return data

    def _is_binary(self, data: bytes) -> bool:
        try:
            return "\0" in self._text.decode(data)
        except UnicodeDecodeError:
            return True


def command_output(fd: int) -> Output:
    """For what a command without a terminal of its own prints."""
    try:
        is_pipe = stat.S_ISFIFO(os.fstat(fd).st_mode)
    except OSError:  # it is closed, which the first write will report
        is_pipe = False
    return PipeOutput(fd) if is_pipe and has_terminal() else Output(fd, STYLES)
