"""What can be done at a resolved location. No policy is applied here, and no link is followed."""

import errno
import io
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import BinaryIO, NamedTuple

from .._base.durable import flush
from .._base.errors import FileError
from .paths import join, parent_of
from .resolver import ENTER, LIST, READ, Location, Root, change_mode, opened
from .writing import Output, copy_metadata, overwrite

TEMPORARY_PREFIX = ".sandbox-write-"
# git ignores this file, and `git clean` then does not try to remove the mounted folder that holds it.
KEEP_FILE = f"{TEMPORARY_PREFIX}keep"
# These errors say nothing about the file. A caller that skips unreadable files must not skip it for one of them.
NO_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)


def require_regular(location: Location, status: os.stat_result) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise OSError(errno.EISDIR, "")
    if not stat.S_ISREG(status.st_mode):
        raise FileError(f"{location.path!r} is a FIFO, socket, device or link. Name a regular file.", errno.ENXIO)


def open_regular(location: Location) -> BinaryIO:
    # Merely opening a device can act on it, so check before. A command may swap the file, so check again after.
    status = location.status()
    if status is not None:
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
        # Asking for `limit` bytes would allocate them all. One byte more than the size shows whether it has grown.
        data = file.read(size + 1)
        if len(data) > size:
            data += file.read(limit - size)
        if len(data) <= limit:
            return data
    raise FileError(f"{path!r} is over the limit of {limit:,} bytes. Work on it in parts.", errno.EFBIG)


@contextmanager
def replacing(
    root: Root, location: Location, mode: int | None = None, before_rename: Callable[[int], None] | None = None
) -> Iterator[BinaryIO]:
    """A temporary file that is renamed to `location` when the block ends without an error.

    It gets the old file's owner, mode and extended attributes. With `mode`, it gets only the old file's owner.
    `before_rename` is called with its descriptor at the last moment.

    Writing in place would also change a file outside the workspace that has a hard link inside. It is the last resort,
    for an old file whose owner or attributes we may not give to a new one.
    """
    if location.wants_directory:
        raise OSError(errno.EISDIR, "")
    root.make_parents(location)
    old = location.status()
    if old is not None and not stat.S_ISREG(old.st_mode):
        old = None
    # Until it has its final mode, nobody else may open it. A wholly new file gets what the umask allows.
    initial_mode = 0o666 if old is None and mode is None else 0o600
    temporary = TEMPORARY_PREFIX + os.urandom(8).hex()
    fd = os.open(temporary, os.O_RDWR | os.O_CREAT | os.O_EXCL, initial_mode, dir_fd=location.parent)
    try:
        with io.BufferedWriter(Output(fd, location.path)) as file:
            yield file
            file.flush()
            if old is None or mode is not None:
                _set_owner_and_mode(fd, root, old, mode)
            elif not copy_metadata(fd, location, old):
                overwrite(location, old, fd)
                os.unlink(temporary, dir_fd=location.parent)
                return
            if old is not None:
                # A crash after the rename must not leave an empty file in the place of a good one.
                flush(fd)
            if before_rename is not None:
                before_rename(fd)
        os.rename(temporary, location.name, src_dir_fd=location.parent, dst_dir_fd=location.parent)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary, dir_fd=location.parent)
        raise


def _set_owner_and_mode(fd: int, root: Root, old: os.stat_result | None, mode: int | None) -> None:
    # Only root can give a file away. For anyone else, it stays their own.
    with suppress(PermissionError):
        if old is not None:
            os.fchown(fd, old.st_uid, old.st_gid)
        elif os.geteuid() == 0:
            os.fchown(fd, *root.owner)
    # The mode comes second, because a change of owner clears the set-user-ID bit.
    if mode is not None:
        os.fchmod(fd, mode)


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


class _OpenDirectory(NamedTuple):
    """A directory that `tree` has entered and not yet left."""

    name: str
    status: os.stat_result
    remaining: list[str]  # the names in it that are still to be visited


def tree(
    parent: int, name: str, path: str, *, unlock: bool = False, without: str = ""
) -> Iterator[tuple[int, str, str, os.stat_result]]:
    """The parent, name, path and status of an entry and of all below it, each directory after its contents.

    `unlock` gives the owner full access to each directory. Entries named `without` are left out.

    A command can make a tree deeper than our stack or our supply of descriptors. So this does not recurse, and it
    holds only the descriptor of the directory that it is in.
    """
    stack: list[_OpenDirectory] = []
    fd = os.dup(parent)
    try:
        while True:
            # Visit one entry: go into a directory, or yield anything else.
            try:
                status = os.stat(name, dir_fd=fd, follow_symlinks=False)
                if stat.S_ISDIR(status.st_mode):
                    inner_fd, names = _enter(fd, name, status, unlock)
                    os.close(fd)
                    fd = inner_fd
                    remaining = [each for each in names if each != without]
                    stack.append(_OpenDirectory(name, status, remaining))
                else:
                    yield fd, name, path, status
                    path = parent_of(path)
            except FileNotFoundError:
                # An entry may vanish after it was listed. Only the one that the caller named must exist.
                if not stack:
                    raise
                path = parent_of(path)

            # Leave and yield each directory that has nothing more to visit.
            while stack and not stack[-1].remaining:
                finished = stack.pop()
                outer_fd = _open_same(fd, "..", stack[-1].status) if stack else os.dup(parent)
                os.close(fd)
                fd = outer_fd
                yield fd, finished.name, path, finished.status
                path = parent_of(path)

            if not stack:
                return
            name = stack[-1].remaining.pop()
            path = join(path, name)
    finally:
        os.close(fd)


def _enter(parent: int, name: str, status: os.stat_result, unlock: bool) -> tuple[int, list[str]]:
    """A directory's descriptor, which the caller must close, and the names in it."""
    fd = _open_same(parent, name, status)
    try:
        if unlock and status.st_mode & stat.S_IRWXU != stat.S_IRWXU:
            change_mode(fd, stat.S_IRWXU)
        with listing(fd, ".") as (_, entries):
            return fd, [entry.name for entry in entries]
    except BaseException:
        os.close(fd)
        raise


def _open_same(parent: int, name: str, expected: os.stat_result) -> int:
    """Open a directory, and fail unless it is the one expected.

    A command may move a directory while we are in it. Its `..` is then another directory, and enough steps up from
    there would lead outside the workspace.
    """
    fd = os.open(name, ENTER, dir_fd=parent)
    if not os.path.samestat(os.fstat(fd), expected):
        os.close(fd)
        raise OSError(errno.EBUSY, "")
    return fd


def remove_tree(location: Location, *, unlock: bool = False) -> None:
    entries = tree(location.require_parent(), location.name, location.path, unlock=unlock)
    for parent, name, _, status in entries:
        if stat.S_ISDIR(status.st_mode):
            os.rmdir(name, dir_fd=parent)
        else:
            os.unlink(name, dir_fd=parent)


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
    """Whether this is an empty file or directory that a sandbox made as a mount point.

    Such an entry is given a modification time of zero, which tells it from the user's own.
    """
    return status.st_mtime_ns == 0 and (stat.S_ISDIR(status.st_mode) or status.st_size == 0)
