"""Reading one entry of a tree that commands may be changing. No link is followed.

There are three depths. `identify` only names the content, `load` also brings it into memory, and `save` puts it in a
store. All three give equal entries for the same file.
"""

import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from .._base.errors import FileError, file_error
from .._workspace.operations import NO_DESCRIPTORS, open_regular, read_bounded
from .._workspace.resolver import LIST, PASS, Location, Root, change_mode
from .entry import CHUNK, Entry, Pieces, content_digest

MAX_LOADED_BYTES = 64 << 20
MAX_SAVED_BYTES = 4 << 30  # of data: holes do not count
_MAX_IDENTIFIED_BYTES = 256 << 20  # Protection identifies files between two commands, so this bounds a delay.
_ABSENT = (errno.ENOENT, errno.ELOOP, errno.ENOTDIR, errno.EACCES, errno.ENAMETOOLONG)


@contextmanager
def unless_absent() -> Iterator[None]:
    """Leave the block if the entry that it works on has gone, or has become something else."""
    try:
        yield
    except (OSError, FileError) as error:
        if error.errno not in _ABSENT:
            raise


@contextmanager
def opened_directory(root: Root, path: str) -> Iterator[int]:
    """git needs no listing to find a hook, so a directory that a command has closed is opened all the same."""
    fd = _open_if_accessible(root, path)
    if fd is None:
        with root.unlocked(path), root.locate(path or ".", links=False) as location, location.opened(LIST) as fd:
            yield fd
        return
    try:
        yield fd
    except OSError as error:
        raise file_error(path or ".", error.errno) from None
    finally:
        os.close(fd)


def _open_if_accessible(root: Root, path: str) -> int | None:
    """None if the directory, or one on the way to it, must be unlocked first. That takes a second walk, and is rare."""
    try:
        with root.locate(path or ".", links=False) as location:
            fd = location.open(LIST)
    except FileError as error:
        if error.errno == errno.EACCES:
            return None
        raise
    if os.fstat(fd).st_mode & stat.S_IRWXU == stat.S_IRWXU:
        return fd
    os.close(fd)
    return None


@contextmanager
def granted(location: Location, permissions: int) -> Iterator[None]:
    """Give the owner permissions during the block, so that a command cannot hide a change by taking them away."""
    with ExitStack() as undo:
        fd = undo.enter_context(location.opened(PASS))
        mode = stat.S_IMODE(os.fstat(fd).st_mode)
        with suppress(OSError):  # It is someone else's, and what it allows to others may be enough.
            change_mode(fd, mode | permissions)
            undo.callback(change_mode, fd, mode)
        yield


def status_at(root: Root, path: str) -> os.stat_result | None:
    """None if nothing is there. Directories on the way are opened up only if one is closed."""
    with unless_absent(), root.locate(path or ".", links=False) as location:
        return location.status()
    with unless_absent(), root.locate_listed(path) as location:
        return location.status()
    return None


def identify(location: Location, status: os.stat_result, on_open: Callable[[int], None] | None = None) -> Entry:
    """The entry without its content. `on_open` is given a regular file's descriptor before it is read."""
    if not stat.S_ISREG(status.st_mode):
        return _read_other(location, status)
    if status.st_size > _MAX_IDENTIFIED_BYTES:
        # A copy is given the same size and time, so the two are equal and are not copied back and forth.
        return Entry(status.st_mode, status.st_size, unsaved=f"{status.st_size} {status.st_mtime_ns}")
    try:
        with open_regular(location) as file:
            if on_open:
                on_open(file.fileno())
            return _file_entry(status, content_digest(pieces_of(file.fileno(), status.st_size), status.st_size))
    except (OSError, FileError) as error:
        if error.errno in (errno.ENOENT, *NO_DESCRIPTORS):
            raise
        return unsaved_entry(status)


def load(root: Root, path: str) -> Entry | None:
    """The entry with its content, unless that is too large or closed to us. None if nothing is there."""
    with unless_absent(), root.locate_listed(path) as location:
        status = location.status()
        if status is None:
            return None
        if not stat.S_ISREG(status.st_mode):
            return _read_other(location, status)
        try:
            with open_regular(location) as file:
                content = read_bounded(file, path, MAX_LOADED_BYTES)
        except (OSError, FileError):
            return identify(location, status)
        return Entry.of(status.st_mode, content)._replace(uid=status.st_uid, gid=status.st_gid)
    return None


def save(location: Location, status: os.stat_result, put: Callable[[bytes], str]) -> Entry:
    """The entry, whose content is handed to a store's `put`. Raises OSError or FileError if that cannot be done."""
    if not stat.S_ISREG(status.st_mode):
        entry = _read_other(location, status)
        if entry.content:
            put(entry.content)
        return entry
    try:
        file = open_regular(location)
    except PermissionError:
        with granted(location, stat.S_IRUSR):
            file = open_regular(location)
    with file:
        pieces = pieces_of(file.fileno(), status.st_size, limit=MAX_SAVED_BYTES)
        return _file_entry(status, content_digest(pieces, status.st_size, put))


def unsaved_entry(status: os.stat_result) -> Entry:
    """For what cannot be read. No command can put back a change time, so any change to it still shows."""
    return Entry(status.st_mode, status.st_size, unsaved=f"{status.st_ino} {status.st_ctime_ns}")


def _file_entry(status: os.stat_result, digest: str) -> Entry:
    return Entry(status.st_mode, status.st_size, digest, status.st_uid, status.st_gid)


def _read_other(location: Location, status: os.stat_result) -> Entry:
    if not stat.S_ISLNK(status.st_mode):
        return Entry.of(status.st_mode)
    try:
        target = os.readlink(location.name, dir_fd=location.parent)
    except OSError as error:
        if error.errno == errno.EINVAL:  # It is a link no longer. Callers know this error for the opposite swap.
            raise OSError(errno.ELOOP, "") from None
        raise
    return Entry.of(status.st_mode, os.fsencode(target))


def pieces_of(fd: int, size: int, limit: int | None = None) -> Pieces:
    """The first `size` bytes of a file, without its holes. Raises EFBIG at once if there is more data than `limit`."""
    if size <= CHUNK:
        return [(0, os.pread(fd, size, 0))]
    offsets: list[int] = []
    for start, end in extents(fd, size):
        for offset in range(start // CHUNK * CHUNK, end, CHUNK):
            if offsets and offsets[-1] == offset:  # Two extents lie in one chunk.
                continue
            if limit is not None and len(offsets) * CHUNK >= limit:
                raise OSError(errno.EFBIG, "")
            offsets.append(offset)
    return ((offset, os.pread(fd, min(CHUNK, size - offset), offset)) for offset in offsets)


def extents(fd: int, size: int) -> Iterator[tuple[int, int]]:
    """The start and end of each part that is no hole. A terabyte of holes costs a command nothing, nor must it us."""
    end = 0
    while end < size:
        try:
            start = os.lseek(fd, end, os.SEEK_DATA)
            hole = os.lseek(fd, start, os.SEEK_HOLE)
        except OSError as error:
            if error.errno == errno.ENXIO:  # Only a hole is left, or the file has shrunk.
                return
            raise
        if start >= size:
            return
        # A hole may be punched between the two calls. Each round still moves on by a byte.
        end = min(max(hole, start + 1), size)
        yield start, end
