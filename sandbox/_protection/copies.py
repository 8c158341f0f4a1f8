"""Single entries of a tree that commands can change: reading one whole, and writing one. No link is followed."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from .._base.errors import FileError
from .._workspace import operations
from .._workspace.resolver import LIST, PASS, Root, change_mode

MAX_COPY_BYTES = 64 << 20
# git ignores this file, and `git clean` then does not try to remove the mounted folder that holds it.
KEEP_FILE = f"{operations.TEMPORARY_PREFIX}keep"
_ABSENT = (errno.ENOENT, errno.ELOOP, errno.ENOTDIR, errno.EACCES, errno.ENAMETOOLONG)


class Copy(NamedTuple):
    mode: int  # with the kind of file
    content: bytes | None = b""  # a link's target; None for a file too large or closed to read

    @property
    def is_directory(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def text(self) -> bytes | None:
        """The content of a regular file."""
        return self.content if stat.S_ISREG(self.mode) else None


@contextmanager
def unless_absent() -> Iterator[None]:
    """Leaves the block if the entry that it works on has gone, or has become something else."""
    try:
        yield
    except (OSError, FileError) as error:
        if error.errno not in _ABSENT:
            raise


@contextmanager
def opened_directory(root: Root, path: str) -> Iterator[int]:
    """git needs no listing to find a hook, so a directory that a command has closed is opened all the same."""
    with root.unlocked(path), root.locate(path or ".", links=False) as location, location.opened(LIST) as fd:
        yield fd


def status_of(root: Root, path: str) -> os.stat_result | None:
    with unless_absent(), root.reached(path) as location:
        return location.status()
    return None


def read_copy(root: Root, path: str) -> Copy | None:
    with unless_absent(), root.reached(path) as location:
        if (status := location.status()) is None:
            return None
        if not stat.S_ISREG(status.st_mode):
            return Copy(status.st_mode, operations.read_entry(location.parent, location.name, status))
        try:
            with operations.open_regular(location) as file:
                return Copy(status.st_mode, operations.read_bounded(file, path, MAX_COPY_BYTES))
        except (OSError, FileError) as error:
            if error.errno in (errno.ENOENT, *operations.NO_DESCRIPTORS):
                raise
            return Copy(status.st_mode, None)
    return None


def statuses(root: Root, top: str) -> Iterator[tuple[str, os.stat_result]]:
    """Of an entry and all below it."""
    with suppress(FileError), root.locate(top or ".", links=False) as location:
        for _, _, path, status in operations.tree(location.require_parent(), location.name, top):
            yield path, status


def is_larger(root: Root, top: str, entries: int, size: int) -> bool:
    for count, (_, status) in enumerate(statuses(root, top)):
        size -= status.st_size
        if count > entries or size < 0:
            return True
    return False


def put(root: Root, path: str, copy: Copy) -> None:
    """Where nothing is, or one of the same kind."""
    with root.reached(path) as location:
        if copy.is_directory:
            root.make_parents(location)
            if location.status() is None:
                root.make_directory(location.parent, location.name)
            operations.set_directory_mode(location, stat.S_IMODE(copy.mode))
        elif stat.S_ISLNK(copy.mode):
            operations.make_link(root, location, os.fsdecode(copy.content or b""))
        elif stat.S_ISREG(copy.mode):
            with operations.replacing(root, location, stat.S_IMODE(copy.mode)) as file:
                file.write(copy.content or b"")


def replace(root: Root, path: str, copy: Copy | None) -> None:
    """Put a file or a link in the place of another, or of nothing. None removes it."""
    if status_of(root, path) and not (copy and stat.S_ISREG(copy.mode)):
        with unless_absent(), root.reached(path) as location:
            location.unlink()
    if copy:
        put(root, path, copy)


def overwrite(root: Root, path: str, copy: Copy) -> None:
    """Write a regular file in place, which keeps a mount on it."""
    with root.reached(path) as location:
        with location.opened(PASS) as fd:
            operations.require_regular(location, os.fstat(fd))
            change_mode(fd, 0o600)
        with open(location.open(os.O_WRONLY | os.O_NONBLOCK), "wb") as file:
            file.write(copy.content or b"")
            file.truncate()
            os.fchmod(file.fileno(), stat.S_IMODE(copy.mode))


def parent_of(path: str) -> str:
    return path.rpartition("/")[0]


def is_below(path: str, top: str) -> bool:
    """Or `top` itself. "" is the root."""
    return not top or path == top or path.startswith(f"{top}/")
