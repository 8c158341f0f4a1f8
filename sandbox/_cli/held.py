"""Tells the person at once of what is denied or set aside, and asks about the latter afterwards."""

import logging
import os
import re
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from .. import Sandbox
from .._base.results import notices_with
from .._base.text import printable
from .choices import Choices
from .endings import complain

_WARNINGS = logging.getLogger("sandbox")
_URGENT = (_WARNINGS.getChild("held"), _WARNINGS.getChild("denied"))
# A command can cause any number of denials, and must not be able to flood the desktop or the screen with them.
_MAX_A_MINUTE = 20
_MAX_NOTIFICATION = 300  # characters


class Telling(logging.Handler):
    def __init__(self, *, is_screen_lent: bool) -> None:
        super().__init__()
        self._is_screen_lent = is_screen_lent
        self._denials: deque[tuple[float, str]] = deque(maxlen=_MAX_A_MINUTE)  # the latest told, with their times
        self.printed: set[str] = set()

    def is_news(self, record: logging.LogRecord) -> bool:
        """For the warnings that are printed anyway. A closing sandbox repeats the notices that no result carried."""
        message = record.getMessage()
        was_printed = message in self.printed
        self.printed.add(message)
        return not was_printed

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if record.levelno < logging.WARNING and not self._admits_denial(message):
            return
        if self._is_screen_lent:
            # The text itself is printed when the full-screen program has ended.
            with suppress(OSError):
                os.write(1, _notification(message))
        else:
            complain(message)
            self.printed.add(message)

    def _admits_denial(self, message: str) -> bool:
        """A program that tries again is told of once a minute. What is left out here still comes at the end."""
        if not (self._is_screen_lent or os.isatty(2)):  # Nobody is watching.
            return False
        now = time.monotonic()
        recent = [text for when, text in self._denials if now - when < 60]
        if message in recent or len(recent) == _MAX_A_MINUTE:
            return False
        self._denials.append((now, message))
        return True


def _notification(message: str) -> bytes:
    """It draws nothing. The bell is for terminals that have no notifications, and for tmux, which marks the window."""
    text = re.sub(r"\s", " ", printable(message))[:_MAX_NOTIFICATION]
    if "VTE_VERSION" in os.environ or os.environ.get("TERM", "").startswith("rxvt"):
        request = f"777;notify;sandbox;{text}"
    else:
        request = f"9;sandbox: {text}"
    return f"\x1b]{request}\x1b\\\a".encode(errors="replace")


@contextmanager
def told_and_asked(chosen: Choices, boxes: list[Sandbox], *, is_screen_lent: bool) -> Iterator[Telling]:
    """Around the life of the sandbox that the block adds to `boxes`, once it is open."""
    began = time.time()
    telling = Telling(is_screen_lent=is_screen_lent)
    for logger in _URGENT:
        logger.addHandler(telling)
        logger.setLevel(logging.INFO)
        logger.propagate = False
    _WARNINGS.addFilter(telling.is_news)
    try:
        yield telling
    finally:
        for logger in _URGENT:
            logger.removeHandler(telling)
            logger.setLevel(logging.NOTSET)
            logger.propagate = True
        _WARNINGS.removeFilter(telling.is_news)
    has_held = any(notices_with("held", box.notices) for box in boxes)
    if has_held and not chosen.server and os.isatty(0) and os.isatty(1) and os.tcgetpgrp(0) == os.getpgrp():
        from .upkeep.asking import ask_about_held

        ask_about_held(chosen.directory, began)
