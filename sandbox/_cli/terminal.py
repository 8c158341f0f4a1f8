"""The user's terminal: reading from it, and asking a person on it."""

import os
import select
import sys
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager, suppress

import anyio
import anyio.lowlevel

from .._base.text import printable
from .pipeline import is_in_background

# One event for each question that is open on the terminal. What is typed meanwhile is its answer.
_open_questions: list[anyio.Event] = []


async def read_input(fd: int = 0) -> AsyncIterator[bytes]:
    """Never blocks in a read, so nothing that is typed later is taken."""
    with suppress(OSError):
        if os.isatty(fd) and is_in_background(fd):
            return
        while True:
            try:
                await anyio.wait_readable(fd)
            except PermissionError:  # a regular file or /dev/null, which is always ready
                await anyio.lowlevel.checkpoint()
            if os.isatty(fd):
                if _open_questions:
                    await _open_questions[0].wait()
                    continue
                readable, _, _ = select.select([fd], [], [], 0)
                if not readable:  # A question has just taken it.
                    continue
            if not (data := os.read(fd, 1 << 16)):
                return
            yield data


@contextmanager
def _borrowed_for_a_line(terminal: int) -> Iterator[None]:
    """A running command may have made the terminal raw, where a single stray `y` would be an answer."""
    import termios

    before = termios.tcgetattr(terminal)
    input_modes, output_modes, control_modes, local_modes, *rest = before
    input_modes |= termios.ICRNL
    output_modes |= termios.OPOST
    local_modes |= termios.ICANON | termios.ECHO
    termios.tcsetattr(terminal, termios.TCSANOW, [input_modes, output_modes, control_modes, local_modes, *rest])
    closed = anyio.Event()
    _open_questions.append(closed)
    try:
        yield
    finally:
        _open_questions.remove(closed)
        closed.set()
        termios.tcsetattr(terminal, termios.TCSANOW, before)


class TerminalUI:
    """Asks on the controlling terminal, which a command's stdin and output are not."""

    # A program that is run on a terminal takes this one. The engine then puts its questions to `sandbox approve`.
    shares_terminal = True

    def __init__(self) -> None:
        self._one_at_a_time = anyio.Lock()

    @classmethod
    def if_present(cls) -> "TerminalUI | None":
        try:
            with open("/dev/tty", "rb", buffering=0) as terminal:
                return None if is_in_background(terminal.fileno()) else cls()
        except OSError:
            return None

    async def _ask(self, prompt: str) -> str | None:
        import termios

        async with self._one_at_a_time:
            with open("/dev/tty", "r+b", buffering=0) as terminal, _borrowed_for_a_line(terminal.fileno()):
                termios.tcflush(terminal, termios.TCIFLUSH)  # what was typed before the question is no answer to it
                terminal.write(printable(prompt).encode())
                await anyio.wait_readable(terminal.fileno())
                line = terminal.read(4096)
        return line.decode(errors="replace").strip() if line else None

    async def confirm(self, title: str, message: str = "") -> bool:
        return (await self._ask(f"{message}\n{title} [y/N] ".lstrip("\n")) or "").lower() in ("y", "yes")

    async def select(self, title: str, options: Sequence[str]) -> str | None:
        numbered = {str(number): option for number, option in enumerate(options, 1)}
        menu = "".join(f"  {number}. {option}\n" for number, option in numbered.items())
        return numbered.get(await self._ask(f"{title}\n{menu}Number: ") or "")

    async def input(self, title: str, placeholder: str = "") -> str | None:
        return await self._ask(f"{title} ({placeholder}): " if placeholder else f"{title}: ")

    async def notify(self, message: str, level: str = "info") -> None:
        with open("/dev/tty", "wb", buffering=0) as terminal:
            terminal.write(printable(f"{level}: {message}\n").encode())


def claim_stdout() -> int:
    """A descriptor of stdout for our own use. What tools print, and programs that they start, goes to stderr.

    It is never given back: a tool's thread or exit handler may print later.
    """
    sys.stdout.flush()
    ours = os.dup(1)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return ours
