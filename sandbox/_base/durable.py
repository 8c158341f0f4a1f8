"""Replacing a file so that a crash leaves its old content or its new, and never an empty or partial file.

A rename is atomic, but the kernel may write it to disk before the data that it names. So the data is flushed
first. The directory is flushed afterwards, so that the change has happened for good when the call returns.
"""

import errno
import os
from pathlib import Path

# Some file systems, such as a virtual machine's shared folders, have no way to flush. They still get the rename.
_CANNOT_FLUSH = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS)


def replace_file(path: Path, content: bytes, mode: int = 0o600) -> None:
    """Write a file of our own, in a directory that no command can reach. A failure names `path` as its file."""
    scratch = path.with_name(f".new-{os.urandom(6).hex()}")
    try:
        with open(os.open(scratch, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(content)
            file.flush()
            flush(file.fileno())
        os.rename(scratch, path)
        flush_directory(path.parent)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        scratch.unlink(missing_ok=True)


def flush(fd: int) -> None:
    """Wait until an open file or directory is on disk. Call it before the rename that puts a file in place."""
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in _CANNOT_FLUSH:
            raise


def flush_directory(path: Path) -> None:
    """Wait until the names in a directory are on disk."""
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        flush(fd)
    finally:
        os.close(fd)


def flush_tree(top: Path) -> None:
    """Wait until a folder of our own is on disk, with all that it holds. Call it before the folder's rename."""
    for directory, _, names, directory_fd in os.fwalk(top):
        for name in names:
            with open(Path(directory, name), "rb") as file:
                flush(file.fileno())
        flush(directory_fd)
