"""The one writer: it makes a path hold an entry. No link is followed, and each step is safe to repeat.

A rollback, an apply, a shadow's copying and the undoing of a planted file all end in `write_entry`.
"""

import errno
import os
import stat
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from .._base.errors import FileError
from .._workspace import operations
from .._workspace.resolver import PASS, Location, Root, change_mode
from .compare import Difference
from .entry import UNKNOWN_OWNER, Entry, Pieces, split
from .read import status_at, unless_absent

if TYPE_CHECKING:
    from .store import Store

_SET_ID = stat.S_ISUID | stat.S_ISGID
CHANGED_MEANWHILE = "It was changed on the host meanwhile."


def write_entry(
    root: Root,
    location: Location,
    entry: Entry,
    pieces: Pieces | None = None,
    before_rename: Callable[[int], None] | None = None,
) -> None:
    """Make the entry where nothing is. A file also replaces a file or a link, and a directory may exist already.

    `pieces` is the content, if the entry does not have it in memory. `before_rename` is given a new file's descriptor
    at the last moment, and may raise to leave the old file in place.
    """
    if entry.is_directory:
        root.make_parents(location)
        with suppress(FileExistsError):
            root.make_directory(location.parent, location.name, 0o700)
        _set_mode(location, entry)
    elif entry.is_file:
        _write_file(root, location, entry, _content(entry, pieces), before_rename)
    elif entry.is_link:
        target = b"".join(data for _, data in _content(entry, pieces))
        operations.make_link(root, location, os.fsdecode(target))
    elif stat.S_ISFIFO(entry.mode) or stat.S_ISSOCK(entry.mode):
        os.mknod(location.name, entry.mode, dir_fd=location.require_parent())
        _set_mode(location, entry)
    else:
        raise OSError(errno.EPERM, "")  # A device is never made.


def write_path(root: Root, path: str, entry: Entry | None) -> None:
    """Write an entry whose content is in memory. A link replaces a file or a link, and None removes one."""
    needs_free_name = entry is None or entry.is_link
    if needs_free_name and status_at(root, path):
        with unless_absent(), root.locate_listed(path) as location:
            location.unlink()
    if entry:
        with root.locate_listed(path) as location:
            write_entry(root, location, entry)


def remove_entry(location: Location, *, is_directory: bool) -> None:
    """A directory must be empty, so nothing goes that the caller has not seen."""
    with suppress(FileNotFoundError):
        if is_directory:
            os.rmdir(location.name, dir_fd=location.require_parent())
        else:
            location.unlink()


def overwrite(root: Root, path: str, entry: Entry) -> None:
    """Write into a regular file that has a mount on it, which a new file would lose."""
    with root.locate_listed(path) as location:
        with location.opened(PASS) as fd:
            operations.require_regular(location, os.fstat(fd))
            change_mode(fd, 0o600)
        with open(location.open(os.O_WRONLY | os.O_NONBLOCK), "wb") as file:
            file.write(entry.content or b"")
            file.truncate()
            os.fchmod(file.fileno(), stat.S_IMODE(entry.mode))


def _content(entry: Entry, pieces: Pieces | None) -> Pieces:
    if pieces is not None:
        return pieces
    if entry.content is None:
        raise OSError(errno.EFBIG, "it was too large or unreadable, so its content was not kept")
    return split(entry.content)


def _write_file(
    root: Root, location: Location, entry: Entry, pieces: Pieces, before_rename: Callable[[int], None] | None
) -> None:
    """Make a new file even if only the mode differs. The old one may be hard-linked from outside."""
    mode = stat.S_IMODE(entry.mode)

    def finish(fd: int) -> None:
        # A set-id bit must never pass to another owner than the one that it was saved with.
        if entry.uid != UNKNOWN_OWNER:
            with suppress(OSError):
                os.fchown(fd, entry.uid, entry.gid)
                os.fchmod(fd, mode)
        if before_rename:
            before_rename(fd)

    with operations.replacing(root, location, mode & ~_SET_ID, finish) as file:
        for offset, data in pieces:
            file.seek(offset)
            file.write(data)
        file.truncate(entry.size)


def _set_mode(location: Location, entry: Entry) -> None:
    with location.opened(PASS) as fd:
        # A command may have put a link here, and the mode of what that leads to is not ours to change.
        if stat.S_IFMT(os.fstat(fd).st_mode) != stat.S_IFMT(entry.mode):
            raise OSError(errno.EEXIST, "")
        change_mode(fd, stat.S_IMODE(entry.mode))


def write_differences(
    root: Root, store: "Store", differences: Iterable[Difference], is_as_seen: Callable[[Location], bool]
) -> dict[str, str]:
    """Take each path from its old entry to its new one. Returns the paths that failed, each with the reason.

    An editor takes no lock. So `is_as_seen` is asked before each step, and a path that it denies is left alone.
    """
    steps = [step for difference in differences for step in difference.steps()]
    steps.sort(key=lambda step: step.path)
    writer = _Writer(root, store, is_as_seen)
    for step in steps:
        if step.is_unsaved:
            writer.failed[step.path] = "It is too large, too deep or unreadable to be saved."

    # Removals go from the inside out, since a directory must be empty.
    for path, old, new in reversed(steps):
        if old and not _is_replaced_in_one_step(old, new):
            writer.attempt(path, writer.remove, old)
    # Additions go from the outside in.
    for path, old, new in steps:
        if new and not (new.is_directory and old):
            writer.attempt(path, writer.create, new)
    # A directory gets its mode last, since that may forbid writing in it.
    for path, _, new in reversed(steps):
        if new and new.is_directory:
            writer.set_directory_mode(path, new)
    return writer.failed


def _is_replaced_in_one_step(old: Entry, new: Entry | None) -> bool:
    return new is not None and old.is_same_kind(new) and (old.is_directory or old.is_file)


class _Writer:
    """Goes on after a failure, so that one path in the way does not hold up the others."""

    def __init__(self, root: Root, store: "Store", is_as_seen: Callable[[Location], bool]) -> None:
        self._root = root
        self._store = store
        self._is_as_seen = is_as_seen
        self.failed: dict[str, str] = {}

    def attempt(self, path: str, step: Callable[[Location, Entry], None], entry: Entry) -> None:
        if path in self.failed:
            return
        try:
            with self._root.locate_listed(path) as location:
                self._require_as_seen(location)
                step(location, entry)
        except FileError as error:
            self.failed[path] = str(error).removeprefix(f"{path[:300]!r}: ")

    def _require_as_seen(self, location: Location) -> None:
        if not self._is_as_seen(location):
            raise FileError(CHANGED_MEANWHILE, errno.EBUSY)

    def remove(self, location: Location, entry: Entry) -> None:
        remove_entry(location, is_directory=entry.is_directory)

    def create(self, location: Location, entry: Entry) -> None:
        if entry.is_directory:
            write_entry(self._root, location, Entry(stat.S_IFDIR | 0o700))
        else:
            # Writing a large file takes a while, so the question is asked again before the rename.
            pieces = self._store.pieces(entry)
            write_entry(self._root, location, entry, pieces, lambda fd: self._require_as_seen(location))

    def set_directory_mode(self, path: str, entry: Entry) -> None:
        if path:
            self.attempt(path, _set_mode, entry)
        else:  # `locate_listed` would put back the root's old mode afterwards.
            os.fchmod(self._root.fd, stat.S_IMODE(entry.mode))
