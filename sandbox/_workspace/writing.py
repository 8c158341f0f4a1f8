"""The parts of replacing a file other than its content: the lock, and its owner, mode and extended attributes."""

import errno
import io
import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from .._base.durable import flush
from .._base.errors import FileError, file_error
from .._state.locks import try_lock, unlock
from .resolver import LIST, PASS, Location

# A command can take a directory's lock too, and keep it, so the wait for one is bounded.
LOCK_SECONDS = 30.0
_CHUNK = 1 << 20
# These attributes grant rights to the old content, or certify it. They must not pass to what the agent wrote.
_CONTENT_ATTRIBUTES = {"security.capability", "security.ima", "security.evm"}
# The errors by which the kernel or a file system refuses an owner or an attribute.
_NOT_ALLOWED = (errno.EPERM, errno.EACCES, errno.EINVAL, errno.ENOTSUP)


class Output(io.FileIO):
    """A file whose write errors name its path, so that they can be told from those of the code that feeds it."""

    def __init__(self, fd: int, path: str) -> None:
        super().__init__(fd, "wb")
        self._path = path

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            raise file_error(self._path, error.errno) from None


@contextmanager
def exclusive(location: Location) -> Iterator[None]:
    """Keep other processes from editing this file during the block.

    The lock is on the file's directory. That outlasts the rename which replaces the file, and is the same for every
    user and every workspace root. Where the directory cannot be locked, the block runs without a lock.
    """
    with ExitStack() as undo:
        # A directory that may be entered but not listed cannot be opened for a lock.
        with suppress(PermissionError):
            fd = os.open(".", LIST, dir_fd=location.parent)
            undo.callback(os.close, fd)
            if _lock_if_supported(fd, location.path):
                undo.callback(unlock, fd)
        yield


def _lock_if_supported(fd: int, path: str) -> bool:
    """Returns False on a file system that cannot lock directories, such as NFS."""
    try:
        is_locked = try_lock(fd, wait=LOCK_SECONDS)
    except OSError:
        return False
    if not is_locked:
        message = f"Another process keeps the directory of {path!r} locked. Try again when it has finished."
        raise FileError(message, errno.EBUSY)
    return True


def copy_metadata(fd: int, location: Location, old: os.stat_result) -> bool:
    """Give a new file the old one's owner, group, extended attributes, ACL and mode. Returns False if we may not."""
    try:
        with location.opened(PASS) as original:
            _require_same(original, old)
            # An O_PATH descriptor needs no right to read, and its name in /proc stands for that very inode.
            wanted = _attributes(f"/proc/self/fd/{original}")
        present = _attributes(fd)
        new = os.fstat(fd)
        if (new.st_uid, new.st_gid) != (old.st_uid, old.st_gid):
            os.fchown(fd, old.st_uid, old.st_gid)
        # The new file may have inherited what the old one lacks, such as the directory's default ACL.
        for name in present.keys() - wanted.keys():
            os.removexattr(fd, name)
        for name, value in wanted.items() - present.items():
            os.setxattr(fd, name, value)
        # The mode comes last, because a new owner or ACL changes it.
        os.fchmod(fd, stat.S_IMODE(old.st_mode))
    except OSError as error:
        if error.errno in _NOT_ALLOWED:
            return False
        raise
    return True


def _attributes(file: int | str) -> dict[str, bytes]:
    if not hasattr(os, "listxattr"):
        return {}
    try:
        names = os.listxattr(file)
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        return {}
    return {name: os.getxattr(file, name) for name in names if name not in _CONTENT_ATTRIBUTES}


def overwrite(location: Location, old: os.stat_result, source: int) -> None:
    """Copy `source` into the old file, as an editor does with one that belongs to someone else."""
    size = os.fstat(source).st_size
    fd = location.open(os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY)
    with open(fd, "wb") as file:
        status = _require_same(fd, old)
        # Another name of this file may be outside the workspace, or protected.
        if status.st_nlink > 1:
            raise FileError(
                f"{location.path!r} has other hard links, and a new file cannot be given its owner and attributes. "
                "Change it with a command.",
                errno.EPERM,
            )
        if size > old.st_size:
            _reserve_space(fd, old.st_size, size)
        for offset in range(0, size, _CHUNK):
            file.write(os.pread(source, _CHUNK, offset))
        file.truncate(size)
        flush(fd)


def _reserve_space(fd: int, old_size: int, new_size: int) -> None:
    """If the disk is full, fail now, before any of the old content has been overwritten."""
    try:
        os.posix_fallocate(fd, old_size, new_size - old_size)
    except OSError:
        os.ftruncate(fd, old_size)
        raise


def _require_same(fd: int, old: os.stat_result) -> os.stat_result:
    """Fail if a command has put another file in the place of the one that was checked."""
    status = os.fstat(fd)
    if not os.path.samestat(status, old):
        raise OSError(errno.EBUSY, "")
    return status
