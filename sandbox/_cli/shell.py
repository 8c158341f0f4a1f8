"""`sandbox shell`."""

import os
import signal
import termios
import tty
from contextlib import suppress

import anyio

from .. import RequestError, Sandbox
from .options import SANDBOX, Choices, opened, run_and_exit, takes
from .terminal import SCREEN_ONLY, Output, TerminalUI, read_input

# Undoes what a program that was killed leaves on: the other screen (with the cursor kept where it is), a scroll
# region, mouse and focus reports, bracketed paste, the keypad's mode, a hidden cursor, colours.
# It starts with the two ways of reporting modified keys.
_RESET = (
    b"\x1b[<99u\x1b[>4m\x1b7\x1b[?1047l\x1b[r\x1b8\x1b[?1000;1002;1003;1004;1006;2004;1l\x1b>\x1b[?7;25h\x1b(B\x1b[0m"
)


@takes(*SANDBOX)
def shell(
    chosen: Choices,
) -> None:
    """Open an interactive shell under the policy, to see what the agent sees."""

    async def work() -> int:
        require_terminal("`sandbox shell` needs a terminal. In a script, use `sandbox run`.")
        box = chosen.sandbox()
        box.set_ui(TerminalUI.if_present())
        async with opened(box):
            return await converse(box, None, {"PS1": r"(sandbox) \w \$ "})

    run_and_exit(work)


def require_terminal(otherwise: str) -> None:
    if not (os.isatty(0) and os.isatty(1)):
        raise RequestError(otherwise)


def _size() -> tuple[int, int]:
    columns, rows = os.get_terminal_size(1)
    return rows or 24, columns or 80


async def converse(box: Sandbox, command: str | list[str] | None, env: dict[str, str]) -> int:
    """Lend this terminal's keys and screen to a terminal of the sandbox's own."""
    screen, settings = Output(1, SCREEN_ONLY), termios.tcgetattr(0)
    try:
        tty.setraw(0, termios.TCSANOW)
        with anyio.open_signal_receiver(signal.SIGWINCH) as signals:
            return await box.run_in_terminal(
                command,
                stdin=read_input(),
                on_output=lambda stream, data: screen.write(data),
                size=_size(),
                resizes=(_size() async for _ in signals),
                env=env,
            )
    finally:
        screen.reset(_RESET)
        with suppress(termios.error):  # the terminal may have gone
            # TCSAFLUSH drops unread input, such as the answer to a query that would land at the user's own prompt.
            termios.tcsetattr(0, termios.TCSAFLUSH, settings)
