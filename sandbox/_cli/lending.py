"""Lends the person's terminal to a program inside, for `sandbox shell` and `sandbox run --tty`."""

import os
import signal
import termios
import tty
from collections.abc import AsyncIterator
from contextlib import suppress

import anyio

from .. import RequestError, Sandbox
from .._base import stop_mark
from .._base.concurrency import owned_tasks
from .output import Output
from .sequences import SCREEN
from .terminal import read_input

# Undoes what a program that was killed leaves on: the other screen (with the cursor kept where it is), a scroll
# region, mouse and focus reports, bracketed paste, the keypad's mode, a hidden cursor, colours.
# It starts with the two ways of reporting modified keys.
_RESET = (
    b"\x1b[<99u\x1b[>4m\x1b7\x1b[?1047l\x1b[r\x1b8\x1b[?1000;1002;1003;1004;1006;2004;1l\x1b>\x1b[?7;25h\x1b(B\x1b[0m"
)


def require_terminal(otherwise: str) -> None:
    if not (os.isatty(0) and os.isatty(1)):
        raise RequestError(otherwise)


def _size() -> tuple[int, int]:
    columns, rows = os.get_terminal_size(1)
    return rows or 24, columns or 80


class _LentTerminal:
    """The person's terminal, which is raw while the program inside has it."""

    def __init__(self) -> None:
        self.screen = Output(1, SCREEN)
        self._settings = termios.tcgetattr(0)

    def take(self) -> None:
        """In the background this stops the process, until it is in the foreground again."""
        tty.setraw(0, termios.TCSANOW)

    def give_back(self) -> None:
        with suppress(termios.error):  # the terminal may have gone
            # TCSAFLUSH drops unread input, such as the answer to a query that would land at the user's own prompt.
            termios.tcsetattr(0, termios.TCSAFLUSH, self._settings)

    def suspend(self) -> None:
        """Stop our whole job, as Ctrl-Z would have. With no shell to resume it, the kernel lets it go on at once."""
        self.give_back()
        os.killpg(0, signal.SIGTSTP)
        self.take()

    async def sizes(self, signals: AsyncIterator[signal.Signals]) -> AsyncIterator[tuple[int, int]]:
        async for number in signals:
            if number == signal.SIGCONT:  # whatever stopped us, the shell has put its own settings back
                self.take()
            yield _size()


async def converse(box: Sandbox, command: str | list[str] | None, env: dict[str, str], user: str | None) -> int:
    """Lend this terminal's keys and screen to a terminal of the sandbox's own."""
    terminal, mark = _LentTerminal(), stop_mark.new_mark()
    stops = stop_mark.MarkFinder(mark)
    to_program, program_input = anyio.create_memory_object_stream[bytes]()

    async def pass_keys_on() -> None:
        async for keys in read_input():
            await to_program.send(keys)

    async def show(stream: str, data: bytes) -> None:
        await terminal.screen.write(data)
        if stops.ends_in(data):
            terminal.suspend()
            tasks.start_soon(to_program.send, mark.encode())

    try:
        terminal.take()
        with to_program, program_input, anyio.open_signal_receiver(signal.SIGWINCH, signal.SIGCONT) as signals:
            async with owned_tasks() as tasks:
                tasks.start_soon(pass_keys_on)
                return await box.run_in_terminal(
                    command,
                    stdin=program_input,
                    on_output=show,
                    size=_size(),
                    resizes=terminal.sizes(signals),
                    env={**env, stop_mark.VARIABLE: mark},
                    user=user,
                )
    finally:
        terminal.screen.reset(_RESET)
        terminal.give_back()
