"""How a front that holds a real terminal learns that the program inside has stopped, as at Ctrl-Z.

The front makes up a mark and passes it in `VARIABLE`, which the program does not get. The mark then appears in the
terminal's output whenever the program stops, and the program goes on when the front sends the mark as input. Since it
travels with the output, it keeps its place there, and it crosses a server as any output does.
"""

import os
import re
from collections.abc import Mapping

VARIABLE = "SANDBOX_STOP_MARK"
_FORM = re.compile(r"\x1b_stopped-[0-9a-f]{24}\x1b\\")


def new_mark() -> str:
    """An application's private string, which no terminal shows."""
    return f"\x1b_stopped-{os.urandom(12).hex()}\x1b\\"


def mark_in(env: Mapping[str, str]) -> str:
    """Empty if there is none. Any other value is an ordinary variable."""
    value = env.get(VARIABLE)
    return value if isinstance(value, str) and _FORM.fullmatch(value) else ""


class MarkFinder:
    """Finds a mark in a stream, whatever pieces that arrives in."""

    def __init__(self, mark: str) -> None:
        self._mark = mark.encode()
        self._tail = b""

    def ends_in(self, piece: bytes) -> bool:
        """Whether this next piece completes a mark."""
        data = self._tail + piece
        self._tail = data[max(len(data) - len(self._mark) + 1, 0) :]
        return self._mark in data
