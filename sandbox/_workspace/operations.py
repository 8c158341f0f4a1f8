"""What can be done at a resolved location. No policy is applied here, and no link is followed."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from .._errors import FileError
from .resolver import ENTER, LIST, MAX_DEPTH, READ, Location, Root, change_mode

TEMPORARY_PREFIX = ".sandbox-write-"


def require_regular(location: Location, status: os.stat_result) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise OSError(errno.EISDIR, "")
    if not stat.S_ISREG(status.st_mode):
        raise FileError(f"{location.path!r} is a FIFO, socket, device or link. Name a regular file.", errno.ENXIO)


def open_regular(location: Location) -> BinaryIO:
    # Checked before as well as after: merely opening a device can act on it.
    if status := location.status():
        require_regular(location, status)
    fd = location.open(READ)
    try:
        require_regular(location, os.fstat(fd))
    except BaseException:
        os.close(fd)
        raise
    return open(fd, "rb")


def read_bounded(file: BinaryIO, path: str, limit: int) -> bytes:
    size = os.fstat(file.fileno()).st_size
    if size <= limit:
        data = file.read(size + 1)
        if len(data) > size:  # it is growing
            data += file.read(limit - size)
        if len(data) <= limit:
            return data
    raise FileError(f"{path!r} is over the limit of {limit:,} bytes. Work on it in parts.", errno.EFBIG)


@contextmanager
def replacing(root: Root, location: Location, mode: int | None = None) -> Iterator[BinaryIO]:
    """A new file that takes the name in one step when the block ends well, with the old one's mode and owner.

    Never writing in place is also what keeps a file that is hard-linked from outside unchanged.
    """
    if location.wants_directory:
        raise OSError(errno.EISDIR, "")
    root.make_parents(location)
    old = location.status()
    if old and not stat.S_ISREG(old.st_mode):
        old = None
    temporary = TEMPORARY_PREFIX + os.urandom(8).hex()
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    fd = os.open(temporary, flags, 0o666 if old is None and mode is None else 0o600, dir_fd=location.parent)
    try:
        with open(fd, "wb") as file:
            yield file
            file.flush()
            if old or os.geteuid() == 0:
                with suppress(PermissionError):  # only root can give a file away
                    os.fchown(fd, *((old.st_uid, old.st_gid) if old else root.owner))
            if mode is not None:
                os.fchmod(fd, mode)
            elif old:
                os.fchmod(fd, stat.S_IMODE(old.st_mode))
        os.rename(temporary, location.name, src_dir_fd=location.parent, dst_dir_fd=location.parent)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary, dir_fd=location.parent)
        raise


def make_link(root: Root, location: Location, target: str) -> None:
    root.make_parents(location)
    os.symlink(target, location.name, dir_fd=location.parent)
    if os.geteuid() == 0:
        os.chown(location.name, *root.owner, dir_fd=location.parent, follow_symlinks=False)


def set_directory_mode(location: Location, mode: int) -> None:
    fd = location.open(ENTER)
    try:
        change_mode(fd, mode)
    finally:
        os.close(fd)


@contextmanager
def listing(parent: int, name: str) -> Iterator[tuple[int, list[os.DirEntry[str]]]]:
    """A directory's descriptor and its entries. The entries are good only inside the block."""
    fd = os.open(name, LIST, dir_fd=parent)
    try:
        yield fd, list(os.scandir(fd))
    finally:
        os.close(fd)


def tree(parent: int, name: str, path: str, depth: int = 0) -> Iterator[tuple[int, str, str, os.stat_result]]:
    """The parent, name, path and status of an entry and of all below it, each directory after its contents."""
    status = os.stat(name, dir_fd=parent, follow_symlinks=False)
    if stat.S_ISDIR(status.st_mode):
        if depth > MAX_DEPTH:
            raise OSError(errno.ENAMETOOLONG, "")
        with listing(parent, name) as (fd, entries):
            for entry in entries:
                with suppress(FileNotFoundError):
                    yield from tree(fd, entry.name, join(path, entry.name), depth + 1)
    yield parent, name, path, status


def remove_tree(location: Location) -> None:
    for parent, name, _, status in tree(location.require_parent(), location.name, location.path):
        (os.rmdir if stat.S_ISDIR(status.st_mode) else os.unlink)(name, dir_fd=parent)


def join(directory: str, name: str) -> str:
    return f"{directory}/{name}" if directory else name


def ancestors(path: str) -> list[str]:
    """The directories above a workspace path, outermost first, without the root."""
    return [path[:index] for index, character in enumerate(path) if character == "/"]
