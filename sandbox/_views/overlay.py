"""An overlay that exists only in namespaces which this process holds open, and so cannot be left mounted."""

import os
import re
import socket
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .._base.errors import BackendError
from .._base.places import is_within
from .._programs import forking, starting
from .._trees.read import opened_directory
from .._trees.walk import entries
from .._workspace.resolver import Location, Root

_MOUNT_SECONDS = 30


class Overlay(NamedTuple):
    fd: int  # of its top directory
    namespaces: tuple[int, ...]
    home_fd: int | None = None  # of the overlay of a persistent home, in the same namespaces


def mount(lower: str, folder: Path, home: str | None = None, *, renames: bool = True) -> Overlay:
    """At `files` in the folder, with the changes in `upper`. That of `home` lies likewise in the subfolder `home`.

    With `renames`, root can rename a directory of the host's without copying it. Other users never can.
    """
    if os.geteuid():
        options = "userxattr"
    elif renames:
        options = "redirect_dir=on"
    else:
        options = "redirect_dir=follow"
    lowers = [lower, home] if home else [lower]
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            done = starting.run(["overlay", "mount", folder, options, *lowers], _MOUNT_SECONDS, theirs.fileno())
        _, fds = forking.receive(ours, 4)
    if not fds:
        why = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise BackendError(f"No overlay can be mounted on {lower} ({why}). Check that user namespaces are allowed.")
    return Overlay(fds[0], tuple(fds[len(lowers) :]), fds[1] if home else None)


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


def is_whiteout(status: os.stat_result) -> bool:
    """Whether this entry among the changes records a deletion."""
    return stat.S_ISCHR(status.st_mode) and status.st_rdev == 0


def make_whiteout(location: Location) -> None:
    os.mknod(location.name, stat.S_IFCHR, 0, dir_fd=location.require_parent())


def is_opaque(upper: Root, directory: str) -> bool:
    """Whether nothing shows through from the host's directory of that name."""
    return "opaque" in _marks(upper, directory)


def make_opaque(upper: Root, directory: str) -> None:
    with opened_directory(upper, directory) as fd:
        os.setxattr(fd, "user.overlay.opaque" if os.geteuid() else "trusted.overlay.opaque", b"y")


def _marks(upper: Root, path: str) -> set[str]:
    with suppress(OSError), opened_directory(upper, path) as fd:
        return {name.rpartition(".overlay.")[2] for name in os.listxattr(fd)}
    return set()
