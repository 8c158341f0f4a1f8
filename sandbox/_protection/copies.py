"""Copies of protected entries: reading one, putting it back, and setting aside what took its place."""

import errno
import os
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from .._errors import FileError, SandboxError
from .._places import state_directory
from .._workspace import operations
from .._workspace.resolver import READ, Root

MAX_COPY_BYTES = 64 << 20


class Copy(NamedTuple):
    mode: int  # with the kind of file
    content: bytes | None = b""  # a link's target; None for a file too large or closed to read


def read_copy(root: Root, path: str) -> Copy | None:
    try:
        with root.locate(path, links=False) as location:
            if (status := location.status()) is None:
                return None
            if stat.S_ISLNK(status.st_mode):
                return Copy(status.st_mode, os.fsencode(os.readlink(location.name, dir_fd=location.parent)))
            if not stat.S_ISREG(status.st_mode):
                return Copy(status.st_mode)
            try:
                with operations.open_regular(location) as file:
                    return Copy(status.st_mode, operations.read_bounded(file, path, MAX_COPY_BYTES))
            except (OSError, FileError):
                return Copy(status.st_mode, None)
    except FileError as error:
        if error.errno in (errno.ELOOP, errno.ENOTDIR, errno.EACCES):
            return None
        raise


def names_in(root: Root, directory: str) -> list[str]:
    try:
        with (
            root.locate(directory, links=False) as location,
            operations.listing(location.require_parent(), location.name) as (_, entries),
        ):
            return [entry.name for entry in entries]
    except FileError:
        return []


def statuses(root: Root, top: str) -> Iterator[tuple[str, os.stat_result]]:
    """Of an entry and all below it."""
    with suppress(FileError), root.locate(top or ".", links=False) as location:
        for _, _, path, status in operations.tree(location.require_parent(), location.name, top):
            yield path, status


def put_back(root: Root, path: str, copy: Copy) -> None:
    with root.locate(path, links=False) as location:
        if stat.S_ISDIR(copy.mode):
            root.make_parents(location)
            if location.status() is None:
                root.make_directory(location.parent, location.name)
            operations.set_directory_mode(location, stat.S_IMODE(copy.mode))
        elif stat.S_ISLNK(copy.mode):
            operations.make_link(root, location, os.fsdecode(copy.content or b""))
        elif stat.S_ISREG(copy.mode):
            with operations.replacing(root, location, stat.S_IMODE(copy.mode)) as file:
                file.write(copy.content or b"")


def set_aside(root: Root, path: str, room: int) -> tuple[str, int]:
    """Take an entry out of its place and keep it. Returns where it now is, and how many bytes of `room` are left."""
    label = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(4).hex()}"
    # First a rename, which is quick and needs no space. If the copy then fails, the entry is harmless and whole.
    harmless = f".sandbox-set-aside-{label}"
    with root.unlocked(path), root.locate(path, links=False) as location:
        os.rename(location.name, harmless, src_dir_fd=location.require_parent(), dst_dir_fd=root.fd)
    try:
        kept = str(state_directory("set-aside") / label / path)
        with root.locate(harmless, links=False) as location:
            for parent, name, below, status in operations.tree(root.fd, harmless, harmless):
                if (room := room - status.st_size - 4096) < 0:
                    raise OSError(errno.EFBIG, "")
                _copy_out(parent, name, status, kept + below.removeprefix(harmless))
            operations.remove_tree(location)
    except SandboxError:
        return f"{root.path}/{harmless}", room
    return kept, room


def _copy_out(parent: int, name: str, status: os.stat_result, destination: str) -> None:
    """Nothing that is kept can be run or followed: a link becomes a file that names its target."""
    if stat.S_ISDIR(status.st_mode):
        os.makedirs(destination, exist_ok=True)
        return
    os.makedirs(os.path.dirname(destination), exist_ok=True)
    with open(destination, "xb") as copy:
        if stat.S_ISLNK(status.st_mode):
            copy.write(b"link to " + os.fsencode(os.readlink(name, dir_fd=parent)))
        elif stat.S_ISREG(status.st_mode):
            with open(os.open(name, READ, dir_fd=parent), "rb") as original:
                copy.write(original.read(status.st_size) or b"")
