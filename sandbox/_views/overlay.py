"""An overlay that exists only in namespaces which this process holds open, and so cannot be left mounted."""

import os
import re
import socket
import stat
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .._base.errors import BackendError
from .._base.places import is_within
from .._protection.copies import opened_directory
from .._supervisor import FLAGS
from .._workspace.resolver import Root
from .trees import entries

_PROGRAM = [os.path.realpath(sys.executable), *FLAGS, str(Path(__file__).with_name("namespace.py"))]
_MOUNT_SECONDS = 30


class Overlay(NamedTuple):
    fd: int  # of its top directory
    namespaces: tuple[int, ...]

    @property
    def entrance(self) -> list[str]:
        """The words before a program that is to see it. The program must inherit `namespaces`."""
        return [*_PROGRAM, "enter", ",".join(map(str, self.namespaces))]


def mount(lower: str, folder: Path) -> Overlay:
    """At `files` in the folder, with the changes in `upper`."""
    ours, theirs = socket.socketpair()
    needed = {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"}
    with ours:
        with theirs:
            done = subprocess.run(
                [*_PROGRAM, "mount", lower],
                cwd=folder,
                env=needed,
                stdin=subprocess.DEVNULL,
                stdout=theirs.fileno(),
                stderr=subprocess.PIPE,
                timeout=_MOUNT_SECONDS,
            )
        fds = socket.recv_fds(ours, 1, 3)[1]
    for fd in fds:
        os.set_inheritable(fd, False)
    if not fds:
        why = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise BackendError(f"No overlay can be mounted on {lower} ({why}). Check that user namespaces are allowed.")
    return Overlay(fds[0], tuple(fds[1:]))


def would_show_all(lower: Root) -> bool:
    """An overlay leaves out what is mounted below, and an ordinary user's cannot change the files of others."""
    if os.geteuid() and lower.owner != (os.geteuid(), os.getegid()):
        return False
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        point = os.fsdecode(re.sub(rb"\\(\d{3})", lambda digits: bytes([int(digits[1], 8)]), line.split()[4]))
        if point != lower.path and is_within(point, lower.path):
            return False
    return True


def written(upper: Root) -> Iterator[tuple[str, bool]]:
    """Each path that was written, and whether nothing below it is any longer where it was."""
    for path, status in entries(upper, unlock=True):
        yield path, not stat.S_ISDIR(status.st_mode) or bool(_marks(upper, path) & {"opaque", "redirect"})


def renamed_directories(upper: Root) -> list[str]:
    """Their content is still read from its old place in the lower directory."""
    directories = (path for path, status in entries(upper, unlock=True) if stat.S_ISDIR(status.st_mode))
    return [path for path in directories if "redirect" in _marks(upper, path)]


def _marks(upper: Root, path: str) -> set[str]:
    with suppress(OSError), opened_directory(upper, path) as fd:
        return {name.rpartition(".overlay.")[2] for name in os.listxattr(fd)}
    return set()
