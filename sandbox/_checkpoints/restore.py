"""Undo differences. Each step is safe to repeat, and none follows a link."""

import errno
import os
import stat
from collections.abc import Callable
from contextlib import suppress

from .._base.errors import FileError
from .._workspace import operations
from .._workspace.resolver import PASS, Location, Root, change_mode
from .compare import Difference, same_type
from .store import Entry, Store

_SET_ID = stat.S_ISUID | stat.S_ISGID


def obstacles(root: Root, differences: list[Difference]) -> list[str]:
    """What stands where something must be put back, and was not recorded in full. It must be saved first."""
    going = {each.path for each in differences if each.old is None}
    found = []
    for path, old, new in differences:
        if old and new is None and path not in going:
            try:
                with root.reached(path) as location:
                    status = location.status()
            except FileError as error:
                if error.errno in operations.NO_DESCRIPTORS:
                    raise
                continue
            if status and not (old.is_directory and stat.S_ISDIR(status.st_mode)):
                found.append(path)
    return found


def restore(
    root: Root, store: Store, differences: list[Difference], is_as_seen: Callable[[Location], bool] = lambda _: True
) -> dict[str, str]:
    """Do all that can be done. Returns the paths that could not be put back, each with the reason."""
    failed = {each.path: "It is too large, too deep or unreadable to be saved." for each in differences if each.unsaved}

    def attempt(path: str, step: Callable[[Location, Entry], None], entry: Entry) -> None:
        if path not in failed:
            try:
                with root.reached(path) as location:
                    if not is_as_seen(location):
                        raise FileError("It was changed on the host meanwhile.", errno.EBUSY)
                    step(location, entry)
            except FileError as error:
                failed[path] = str(error).removeprefix(f"{path[:300]!r}: ")

    def create(location: Location, entry: Entry) -> None:
        if entry.is_directory:
            with suppress(FileExistsError):
                root.make_directory(location.require_parent(), location.name, 0o700)
        elif stat.S_ISREG(entry.mode):
            _write(root, store, location, entry)
        elif stat.S_ISLNK(entry.mode):
            operations.make_link(root, location, os.fsdecode(store.get(entry.digest)))
        elif stat.S_ISFIFO(entry.mode) or stat.S_ISSOCK(entry.mode):
            os.mknod(location.name, entry.mode, dir_fd=location.require_parent())
            _set_mode(location, entry)
        else:
            raise OSError(errno.EPERM, "")  # a device

    for path, old, new in reversed(differences):
        replaced_in_one_step = old and new and same_type(old, new) and (new.is_directory or stat.S_ISREG(new.mode))
        if new and not replaced_in_one_step:
            attempt(path, _remove, new)
    for path, old, new in differences:
        if old and not (old.is_directory and new):
            attempt(path, create, old)
    for path, old, _ in reversed(differences):
        if old and old.is_directory:
            if path:
                attempt(path, _set_mode, old)
            else:
                os.fchmod(root.fd, stat.S_IMODE(old.mode))
    return failed


def _remove(location: Location, entry: Entry) -> None:
    with suppress(FileNotFoundError):
        (os.rmdir if entry.is_directory else os.unlink)(location.name, dir_fd=location.require_parent())


def _set_mode(location: Location, entry: Entry) -> None:
    with location.opened(PASS) as fd:
        if stat.S_IFMT(os.fstat(fd).st_mode) != stat.S_IFMT(entry.mode):
            raise OSError(errno.EEXIST, "")
        change_mode(fd, stat.S_IMODE(entry.mode))


def _write(root: Root, store: Store, location: Location, entry: Entry) -> None:
    """A new file even if only the mode differs: the one that is there may be hard-linked from outside."""
    mode, fd = stat.S_IMODE(entry.mode), -1
    try:
        with operations.replacing(root, location, mode & ~_SET_ID) as file:
            fd = os.dup(file.fileno())
            for offset, digest in store.chunks(entry):
                file.seek(offset)
                file.write(store.get(digest))
            file.truncate(entry.size)
        # A set-id bit must never pass to another owner than the one it was saved with.
        with suppress(OSError):
            os.fchown(fd, entry.uid, entry.gid)
            os.fchmod(fd, mode)
    finally:
        if fd >= 0:
            os.close(fd)
