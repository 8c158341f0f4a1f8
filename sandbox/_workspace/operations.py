"""What can be done at a resolved location. No policy is applied here, and no link is followed."""

import errno
import io
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import BinaryIO

from .._base.durable import flush
from .._base.errors import FileError
from .paths import join
from .resolver import ENTER, LIST, READ, Location, Root, change_mode, opened
from .writing import Output, overwrite, take_after

TEMPORARY_PREFIX = ".sandbox-write-"
# git ignores this file, and `git clean` then does not try to remove the mounted folder that holds it.
KEEP_FILE = f"{TEMPORARY_PREFIX}keep"
NO_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)  # says nothing about the file, so it must not pass for unreadable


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


def read_entry(parent: int, name: str, status: os.stat_result) -> bytes:
    """A file's content, no longer than `status` says, or a link's target."""
    if stat.S_ISLNK(status.st_mode):
        return os.fsencode(os.readlink(name, dir_fd=parent))
    if not stat.S_ISREG(status.st_mode):
        return b""
    with open(os.open(name, READ, dir_fd=parent), "rb") as file:
        return file.read(status.st_size) or b""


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
def replacing(
    root: Root, location: Location, mode: int | None = None, before_rename: Callable[[int], None] | None = None
) -> Iterator[BinaryIO]:
    """A new file that takes the name in one step when the block ends well, with all that the old one carried.

    With `mode`, it takes only the old one's owner. `before_rename` is given its descriptor at the last moment.
    Not writing in place keeps a file that is hard-linked from outside unchanged.
    """
    if location.wants_directory:
        raise OSError(errno.EISDIR, "")
    root.make_parents(location)
    old = location.status()
    if old and not stat.S_ISREG(old.st_mode):
        old = None
    temporary = TEMPORARY_PREFIX + os.urandom(8).hex()
    flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
    fd = os.open(temporary, flags, 0o666 if old is None and mode is None else 0o600, dir_fd=location.parent)
    try:
        with io.BufferedWriter(Output(fd, location.path)) as file:
            yield file
            file.flush()
            if old and mode is None:
                if not take_after(fd, location, old):
                    overwrite(location, old, fd)
                    os.unlink(temporary, dir_fd=location.parent)
                    return
            elif old or os.geteuid() == 0:
                with suppress(PermissionError):  # only root can give a file away
                    os.fchown(fd, *((old.st_uid, old.st_gid) if old else root.owner))
            if mode is not None:
                os.fchmod(fd, mode)
            if old:  # A crash after the rename must not leave an empty file in the place of a good one.
                flush(fd)
            if before_rename:
                before_rename(fd)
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
    with location.opened(ENTER) as fd:
        change_mode(fd, mode)


@contextmanager
def listing(parent: int, name: str) -> Iterator[tuple[int, list[os.DirEntry[str]]]]:
    """A directory's descriptor and its entries. The entries are good only inside the block."""
    with opened(name, LIST, parent) as fd:
        yield fd, list(os.scandir(fd))


def tree(
    parent: int, name: str, path: str, *, unlock: bool = False, without: str = ""
) -> Iterator[tuple[int, str, str, os.stat_result]]:
    """The parent, name, path and status of an entry and of all below it, each directory after its contents.

    One descriptor is held, however deep the tree. `unlock` gives the owner full access to each directory.
    Entries named `without` are left out.
    """
    entered: list[tuple[str, os.stat_result, list[str]]] = []  # with the names that are left in each
    fd = os.dup(parent)
    try:
        while True:
            try:
                status = os.stat(name, dir_fd=fd, follow_symlinks=False)
                if stat.S_ISDIR(status.st_mode):
                    inner, names = _enter(fd, name, status, unlock)
                    entered.append((name, status, [each for each in names if each != without]))
                    os.close(fd)
                    fd = inner
                else:
                    yield fd, name, path, status
                    path = path.rpartition("/")[0]
            except FileNotFoundError:
                if not entered:
                    raise
                path = path.rpartition("/")[0]
            while entered and not entered[-1][2]:
                name, status, _ = entered.pop()
                outer = _open_same(fd, "..", entered[-1][1]) if entered else os.dup(parent)
                os.close(fd)
                fd = outer
                yield fd, name, path, status
                path = path.rpartition("/")[0]
            if not entered:
                return
            name = entered[-1][2].pop()
            path = join(path, name)
    finally:
        os.close(fd)


def _enter(parent: int, name: str, status: os.stat_result, unlock: bool) -> tuple[int, list[str]]:
    fd = _open_same(parent, name, status)
    try:
        if unlock and status.st_mode & 0o700 != 0o700:
            change_mode(fd, 0o700)
        with listing(fd, ".") as (_, entries):
            return fd, [entry.name for entry in entries]
    except BaseException:
        os.close(fd)
        raise


def _open_same(parent: int, name: str, expected: os.stat_result) -> int:
    """A command may move a directory while we are in it, after which `..` is another one, perhaps outside."""
    fd = os.open(name, ENTER, dir_fd=parent)
    if not os.path.samestat(os.fstat(fd), expected):
        os.close(fd)
        raise OSError(errno.EBUSY, "")
    return fd


def remove_tree(location: Location, *, unlock: bool = False) -> None:
    for parent, name, _, status in tree(location.require_parent(), location.name, location.path, unlock=unlock):
        (os.rmdir if stat.S_ISDIR(status.st_mode) else os.unlink)(name, dir_fd=parent)


def remove_workspace(directory: str | os.PathLike[str]) -> None:
    """Remove a directory in which commands ran, however deep or closed they left it. No link is followed.

    One that does not exist is fine. Close its sandbox first.

    Raises:
        FileError: Something in it cannot be removed, such as another user's directory.
    """
    above, name = os.path.split(os.path.abspath(directory))
    if os.path.lexists(directory):
        with closing(Root(above)) as root, root.locate(name, follow=False) as location:
            remove_tree(location, unlock=True)


def is_placeholder(status: os.stat_result) -> bool:
    """An empty file or folder that a sandbox made, to mount a shadow on. Its time of zero tells it from any other."""
    return status.st_mtime_ns == 0 and (stat.S_ISDIR(status.st_mode) or status.st_size == 0)
