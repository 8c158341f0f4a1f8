"""What replacing a file takes besides its content: a lock, and all that decides who may use it."""

import errno
import fcntl
import io
import os
import stat
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from .._base.durable import flush
from .._base.errors import FileError, file_error
from .resolver import LIST, PASS, Location

LOCK_SECONDS = 30.0
_RETRY_SECONDS = 0.002
_CHUNK = 1 << 20
# These vouch for the old content, and any write voids them.
_VOIDED_BY_WRITING = {"security.capability", "security.ima", "security.evm"}


class Output(io.FileIO):
    """Names its file when it fails, so that its errors can be told from those of the code that feeds it."""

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
    """Lock the file's directory, which outlasts the file and is the same for every user and every workspace root."""
    with ExitStack() as held:
        with suppress(PermissionError):  # it may be entered but not listed
            fd = os.open(".", LIST, dir_fd=location.parent)
            held.callback(os.close, fd)
            if _lock(fd, location.path):
                held.callback(fcntl.flock, fd, fcntl.LOCK_UN)  # a forked child may have the descriptor too
        yield


def _lock(fd: int, path: str) -> bool:
    """False where directories cannot be locked, as on NFS. A command can take the lock too, so the wait is bounded."""
    deadline = time.monotonic() + LOCK_SECONDS
    while True:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            if time.monotonic() > deadline:
                message = f"Another process keeps the directory of {path!r} locked. Try again when it has finished."
                raise FileError(message, errno.EBUSY) from None
            time.sleep(_RETRY_SECONDS)
        except OSError:
            return False


def take_after(fd: int, location: Location, old: os.stat_result) -> bool:
    """Give a new file the old one's owner, group, extended attributes, ACL and mode. False if we may not."""
    try:
        with location.opened(PASS) as original:
            _require_same(original, old)
            # An O_PATH descriptor needs no right to read, and its name in /proc stands for that very inode.
            wanted, present = _attributes(f"/proc/self/fd/{original}"), _attributes(fd)
        if ((new := os.fstat(fd)).st_uid, new.st_gid) != (old.st_uid, old.st_gid):
            os.fchown(fd, old.st_uid, old.st_gid)
        for name in present.keys() - wanted.keys():  # such as the directory's default ACL
            os.removexattr(fd, name)
        for name, value in wanted.items() - present.items():
            os.setxattr(fd, name, value)
        os.fchmod(fd, stat.S_IMODE(old.st_mode))
    except OSError as error:
        if error.errno in (errno.EPERM, errno.EACCES, errno.EINVAL, errno.ENOTSUP):
            return False
        raise
    return True


def _attributes(file: int | str) -> dict[str, bytes]:
    try:
        names = os.listxattr(file) if hasattr(os, "listxattr") else []
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        return {}
    return {name: os.getxattr(file, name) for name in names if name not in _VOIDED_BY_WRITING}


def overwrite(location: Location, old: os.stat_result, source: int) -> None:
    """Copy `source` into the old file, as an editor does with one that belongs to someone else."""
    size = os.fstat(source).st_size
    with open(location.open(os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY), "wb") as file:
        if _require_same(file.fileno(), old).st_nlink > 1:  # another name may be outside, or protected
            raise FileError(
                f"{location.path!r} has other hard links, and a new file cannot be given its owner and attributes. "
                "Change it with a command.",
                errno.EPERM,
            )
        if size > old.st_size:  # a full disk must show before the first byte is lost
            try:
                os.posix_fallocate(file.fileno(), old.st_size, size - old.st_size)
            except OSError:
                file.truncate(old.st_size)
                raise
        for offset in range(0, size, _CHUNK):
            file.write(os.pread(source, _CHUNK, offset))
        file.truncate(size)
        flush(file.fileno())


def _require_same(fd: int, old: os.stat_result) -> os.stat_result:
    if not os.path.samestat(status := os.fstat(fd), old):
        raise OSError(errno.EBUSY, "")
    return status
