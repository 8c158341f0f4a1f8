"""Tells the person of what is set aside while a command runs, and asks about it afterwards."""

import logging
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from .. import Sandbox
from .._base.results import notices_with
from .._base.text import printable
from .options import Choices, complain

_WARNINGS = logging.getLogger("sandbox")
_LOG = _WARNINGS.getChild("held")


class Telling(logging.Handler):
    def __init__(self, *, is_screen_lent: bool) -> None:
        super().__init__()
        self._is_screen_lent = is_screen_lent
        self.printed: set[str] = set()

    def is_news(self, record: logging.LogRecord) -> bool:
        """For the warnings that are printed anyway. A closing sandbox repeats the notices that no result carried."""
        message = record.getMessage()
        was_printed = message in self.printed
        self.printed.add(message)
        return not was_printed

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if not self._is_screen_lent:
            complain(message)
            self.printed.add(message)
            return
        # A notification and the bell draw nothing over a full-screen program. The text is printed when that has ended.
        text = re.sub(r"\s", " ", printable(message))
        with suppress(OSError):
            os.write(1, f"\x1b]9;sandbox: {text}\x1b\\\a".encode(errors="replace"))


@contextmanager
def told_and_asked(chosen: Choices, boxes: list[Sandbox], *, is_screen_lent: bool) -> Iterator[Telling]:
    """Around the life of the sandbox that the block adds to `boxes`, once it is open."""
    began, telling = time.time(), Telling(is_screen_lent=is_screen_lent)
    _LOG.addHandler(telling)
    _LOG.propagate = False
    _WARNINGS.addFilter(telling.is_news)
    try:
        yield telling
    finally:
        _LOG.removeHandler(telling)
        _LOG.propagate = True
        _WARNINGS.removeFilter(telling.is_news)
    has_held = any(notices_with("held", box.notices) for box in boxes)
    if has_held and not chosen.server and os.isatty(0) and os.isatty(1) and os.tcgetpgrp(0) == os.getpgrp():
        from .upkeep.asking import ask_about_held

        ask_about_held(chosen.workspace, began)
