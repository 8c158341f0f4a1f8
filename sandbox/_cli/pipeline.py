"""Whether what is written to a pipe ends up on the person's terminal, as far as /proc tells. It blocks."""

import os
import re
from enum import Enum

_MAX_STAGES = 16
_TERMINAL = re.compile(r"/dev/(?:pts/\d+|tty\w*|console)")
# These print their input, or parts of it, with its control sequences.
_COPIERS = frozenset(
    """
    awk bat batcat cat column cut egrep expand fgrep fmt fold gawk grep head less mawk more nl paste pv rg sed sort
    sponge tac tail tee tr ts uniq
    """.split()  # noqa: SIM905 - a list of quoted words would take a line for each
)


class Fate(Enum):
    SHOWN = "every program on the way passes it on"
    UNKNOWN = "it may be shown, or may be some program's data"
    NOT_SHOWN = "it ends in a file, or there is no terminal"


def has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return os.isatty(2)
    return True


def is_in_background(fd: int) -> bool:
    """There, reading the terminal would stop this process."""
    try:
        return os.tcgetpgrp(fd) != os.getpgrp()
    except OSError:
        return False


def fate_of(fd: int) -> Fate:
    """`fd` is a pipe, and this process has a terminal."""
    readers: dict[str, list[str]] = {}
    for pid in filter(str.isdigit, os.listdir("/proc") if os.path.isdir("/proc") else ()):
        readers.setdefault(_target(f"/proc/{pid}/fd/0"), []).append(pid)
    return _follow(_target(f"/proc/self/fd/{fd}"), readers, _MAX_STAGES)


def _follow(place: str, readers: dict[str, list[str]], stages: int) -> Fate:
    if _TERMINAL.fullmatch(place):
        return Fate.SHOWN
    if place.startswith("/"):
        return Fate.NOT_SHOWN
    if not (place and stages and place in readers):
        return Fate.UNKNOWN
    fates = set()
    for pid in readers[place]:
        onward = _follow(_target(f"/proc/{pid}/fd/1"), readers, stages - 1)
        if onward is Fate.SHOWN and _name(pid) not in _COPIERS:
            onward = Fate.UNKNOWN
        fates.add(onward)
    return next(fate for fate in Fate if fate in fates)


def _target(link: str) -> str:
    try:
        return os.readlink(link)
    except OSError:
        return ""


def _name(pid: str) -> str:
    try:
        with open(f"/proc/{pid}/comm", "rb") as file:
            return os.fsdecode(file.read().strip())
    except OSError:
        return ""
