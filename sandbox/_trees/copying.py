"""Copying a whole tree into a directory that nothing else uses yet.

Nothing is replaced there and nothing is hashed, so the kernel can copy the data, or share it where the file system
can. That is why this does not go through `write.py`.
"""

import fcntl
import os
import stat
from collections.abc import Callable
from contextlib import suppress

from .._workspace.paths import join
from .._workspace.resolver import LIST, READ, Root, opened
from .read import extents
from .walk import Skips, directories, skip_nothing

_CLONE = 0x40049409  # FICLONE

OnCopied = Callable[[str, os.stat_result, os.stat_result], None]


def copy_tree(source: Root, target: Root, skips: Skips = skip_nothing, on_copied: OnCopied | None = None) -> list[str]:
    """Copy directories, files and links. Returns the paths that could not be read.

    `on_copied` is given each path, with its status in the source and in the target.
    """
    unread: list[str] = []
    made = [("", os.fstat(source.fd))]
    for directory, fd, found in directories(source, "", skips, unread=unread):
        with target.locate(directory or ".", links=False) as location, location.opened(LIST) as into:
            for name, status in found:
                path = join(directory, name)
                try:
                    copied = _copy_entry(fd, into, name, status)
                except FileNotFoundError:
                    continue
                except PermissionError:
                    unread.append(path)
                    continue
                if stat.S_ISDIR(status.st_mode):
                    made.append((path, status))
                if copied and on_copied:
                    on_copied(path, status, copied)
    # A directory gets its mode and times last, since the one may forbid writing in it and writing moves the other.
    for path, status in reversed(made):
        with target.locate(path or ".", links=False) as location, location.opened(LIST) as fd:
            _copy_metadata(fd, status)
    return unread


def _copy_entry(parent: int, into: int, name: str, status: os.stat_result) -> os.stat_result | None:
    """Returns the status that the copy has in the end, or None for a kind that is left out."""
    if stat.S_ISDIR(status.st_mode):
        os.mkdir(name, 0o700, dir_fd=into)
        return status
    if stat.S_ISLNK(status.st_mode):
        os.symlink(os.readlink(name, dir_fd=parent), name, dir_fd=into)
        if os.geteuid() == 0:
            os.chown(name, status.st_uid, status.st_gid, dir_fd=into, follow_symlinks=False)
        return os.stat(name, dir_fd=into, follow_symlinks=False)
    if not stat.S_ISREG(status.st_mode):
        return None
    with opened(name, READ, parent) as original:
        # A command may have put a FIFO or a device here since the listing.
        if not stat.S_ISREG(os.fstat(original).st_mode):
            return None
        copy = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=into)
        try:
            _copy_content(original, copy, status.st_size)
            _copy_metadata(copy, status)
            return os.fstat(copy)
        finally:
            os.close(copy)


def _copy_content(original: int, copy: int, size: int) -> None:
    with suppress(OSError):
        fcntl.ioctl(copy, _CLONE, original)
        return
    for start, end in extents(original, size):
        os.lseek(copy, start, os.SEEK_SET)
        while start < end:
            sent = os.sendfile(copy, original, start, end - start)
            if not sent:  # The file has shrunk.
                break
            start += sent
    os.ftruncate(copy, size)


def _copy_metadata(fd: int, status: os.stat_result) -> None:
    if os.geteuid() == 0:
        os.fchown(fd, status.st_uid, status.st_gid)
    # A file loses its set-id bits. On a directory they only decide the group of new files.
    kept_bits = 0o777 if stat.S_ISREG(status.st_mode) else 0o7777
    os.fchmod(fd, status.st_mode & kept_bits)
    os.utime(fd, ns=(status.st_atime_ns, status.st_mtime_ns))  # With new times, every build would start afresh.
