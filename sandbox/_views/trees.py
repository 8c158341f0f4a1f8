"""Listing, copying and searching a whole tree that commands may be changing. No link is followed."""

import errno
import fcntl
import os
import stat
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from contextlib import ExitStack, nullcontext, suppress

from .._base.errors import FileError, RequestError
from .._guardrails.redaction import Redactor
from .._workspace.operations import NO_DESCRIPTORS, join, listing
from .._workspace.resolver import LIST, READ, Root, opened

MAX_ENTRIES = 5_000_000
_CLONE = 0x40049409  # FICLONE
_CHUNK = 1 << 20

Skips = Callable[[str, os.stat_result], bool]
Listing = list[tuple[str, os.stat_result]]


def _never(path: str, status: os.stat_result) -> bool:
    return False


def directories(
    root: Root, top: str = "", skips: Skips = _never, *, unlock: bool = False, unread: list[str] | None = None
) -> Generator[tuple[str, int, Listing], None, None]:
    """Each directory's path, descriptor and entries, before those below it. `unread` gets the ones that are closed."""
    pending, count = [top], 0
    while pending:
        directory = pending.pop()
        with ExitStack() as held:
            try:
                fd, found = _opened(root, directory, held, unlock)
            except FileError as error:
                if error.errno in NO_DESCRIPTORS:
                    raise
                if unread is not None and error.errno not in (errno.ENOENT, errno.ENOTDIR):
                    unread.append(directory)
                continue
            if (count := count + len(found)) > MAX_ENTRIES:
                raise RequestError(f"{root.path} has over {MAX_ENTRIES:,} entries. Name a smaller directory.")
            found = [(name, status) for name, status in found if not skips(join(directory, name), status)]
            yield directory, fd, found
        pending += [join(directory, name) for name, status in found if stat.S_ISDIR(status.st_mode)]


def _opened(root: Root, directory: str, held: ExitStack, unlock: bool) -> tuple[int, Listing]:
    for unlocking in (nullcontext(), root.unlocked(directory)):
        held.enter_context(unlocking)
        try:
            with root.locate(directory or ".", links=False) as location:
                fd, names = held.enter_context(listing(location.require_parent(), location.name))
                found = []
                for entry in names:
                    with suppress(FileNotFoundError):
                        found.append((entry.name, entry.stat(follow_symlinks=False)))
                return fd, found
        except FileError as error:
            if error.errno != errno.EACCES or not unlock:
                raise
    raise FileError(f"{directory!r} cannot be listed. Check its owner.", errno.EACCES)


def entries(
    root: Root, top: str = "", skips: Skips = _never, *, unlock: bool = False, unread: list[str] | None = None
) -> Iterator[tuple[str, os.stat_result]]:
    for directory, _, found in directories(root, top, skips, unlock=unlock, unread=unread):
        for name, status in found:
            yield join(directory, name), status


def copy_tree(
    source: Root, target: Root, skips: Skips, unread: list[str]
) -> Iterator[tuple[str, os.stat_result, os.stat_result]]:
    """Into a directory that nothing else uses. Gives each path with its status on both sides. Sockets are left out."""
    closed = []
    for directory, fd, found in directories(source, "", skips, unread=unread):
        with target.locate(directory or ".", links=False) as location, location.opened(LIST) as into:
            for name, status in found:
                path = join(directory, name)
                try:
                    if _copy_entry(fd, into, name, status):
                        is_directory = stat.S_ISDIR(status.st_mode)
                        closed += [(path, status)] * is_directory
                        yield (
                            path,
                            status,
                            status if is_directory else os.stat(name, dir_fd=into, follow_symlinks=False),
                        )
                except (PermissionError, FileNotFoundError) as error:
                    unread += [path] * isinstance(error, PermissionError)
    for path, status in reversed([("", os.fstat(source.fd)), *closed]):
        with target.locate(path or ".", links=False) as location, location.opened(LIST) as fd:
            _take_after(fd, status)


def _copy_entry(parent: int, into: int, name: str, status: os.stat_result) -> bool:
    if stat.S_ISDIR(status.st_mode):
        os.mkdir(name, 0o700, dir_fd=into)
    elif stat.S_ISLNK(status.st_mode):
        os.symlink(os.readlink(name, dir_fd=parent), name, dir_fd=into)
        if os.geteuid() == 0:
            os.chown(name, status.st_uid, status.st_gid, dir_fd=into, follow_symlinks=False)
    elif stat.S_ISREG(status.st_mode):
        with opened(name, READ, parent) as original:
            if not stat.S_ISREG(os.fstat(original).st_mode):
                return False
            with open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=into), "wb", 0) as copy:
                _copy_content(original, copy.fileno(), status.st_size)
                _take_after(copy.fileno(), status)
    else:
        return False
    return True


def _copy_content(original: int, copy: int, size: int) -> None:
    with suppress(OSError):
        fcntl.ioctl(copy, _CLONE, original)
        return
    for start, end in _extents(original, size):
        os.lseek(copy, start, os.SEEK_SET)
        while start < end and (sent := os.sendfile(copy, original, start, end - start)):
            start += sent
    os.ftruncate(copy, size)


def _extents(fd: int, size: int) -> Iterator[tuple[int, int]]:
    """What is not a hole. A terabyte of holes costs a command nothing."""
    end = 0
    while end < size:
        try:
            start = os.lseek(fd, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        end = max(min(os.lseek(fd, start, os.SEEK_HOLE), size), start)
        yield start, end


def _take_after(fd: int, status: os.stat_result) -> None:
    if os.geteuid() == 0:
        os.fchown(fd, status.st_uid, status.st_gid)
    is_file = stat.S_ISREG(status.st_mode)
    os.fchmod(fd, status.st_mode & (0o777 if is_file else 0o7777))
    os.utime(fd, ns=(status.st_atime_ns, status.st_mtime_ns))  # or every build would start afresh


def file_holding(root: Root, secrets: Collection[str], skips: Skips = _never, since: int = 0) -> str | None:
    """The first file, of those changed since that time, that holds a secret in any form that redaction knows."""
    if not secrets:
        return None
    redactor = Redactor({str(number): secret for number, secret in enumerate(secrets)})
    for directory, parent, found in directories(root, "", skips):
        for name, status in found:
            if status.st_ctime_ns >= since and _would_be_redacted(redactor, _content(parent, name, status)):
                return join(directory, name)
    return None


def _content(parent: int, name: str, status: os.stat_result) -> Iterator[bytes]:
    """A link's target, or a file in pieces and without its holes."""
    with suppress(PermissionError, FileNotFoundError):
        if stat.S_ISLNK(status.st_mode):
            yield os.fsencode(os.readlink(name, dir_fd=parent))
        elif stat.S_ISREG(status.st_mode):
            with opened(name, READ, parent) as fd:
                for start, end in _extents(fd, status.st_size):
                    for offset in range(start, end, _CHUNK):
                        yield os.pread(fd, min(_CHUNK, end - offset), offset)


def _would_be_redacted(redactor: Redactor, pieces: Iterable[bytes]) -> bool:
    """Asking the redactor itself means that a form which it learns is also found here."""
    stream, held_back = redactor.stream(), b""
    for piece in pieces:
        held_back += piece
        passed = stream.feed(piece)
        if not held_back.startswith(passed):
            return True
        held_back = held_back[len(passed) :]
    return stream.flush() != held_back
