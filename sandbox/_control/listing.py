"""The records of running sandboxes: how an owner keeps them, and how others read them. Everything here blocks.

An owner holds the lock of its folder. So a folder that can be locked is one that a killed owner has left.
"""

import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .._base.errors import BackendError, RequestError
from .._base.places import state_directory
from .._state.formats import RUNNING_SANDBOX
from .._state.locks import locked, try_lock
from .._state.records import Fields
from .._state.sweeps import sweep_now_and_then
from . import folders
from .folders import Address
from .listener import Handler, Listener

_LOCK_SECONDS = 5  # The lock of names is held for a listing of one directory.
_FOLDER_ATTEMPTS = 5


class _OwnFolder:
    """This process's folder in one state directory. It lasts for as long as it lists a sandbox."""

    def __init__(self, top: Path) -> None:
        self.path, self._fd = _new_locked_folder(top)
        self.listener: Listener | None = None
        self.users = 0

    def remove(self) -> None:
        if self.listener:
            self.listener.close()
        shutil.rmtree(self.path, ignore_errors=True)
        os.close(self._fd)

    def disown(self) -> None:
        """In a forked child, whose copies would keep a killed owner looking alive."""
        if self.listener:
            self.listener.socket.close()
        os.close(self._fd)


_own_folders: dict[Path, _OwnFolder] = {}
_lock = threading.Lock()


def _forget_after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    while _own_folders:
        _own_folders.popitem()[1].disown()


os.register_at_fork(after_in_child=_forget_after_fork)


def _new_locked_folder(top: Path) -> tuple[Path, int]:
    """A sweep may take a new folder for a killed owner's, in the moment before it is locked."""
    for _ in range(_FOLDER_ATTEMPTS):
        path = top / folders.new_id()
        path.mkdir(mode=0o700)
        with suppress(FileNotFoundError):
            fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            if try_lock(fd) and path.exists():
                return path, fd
            os.close(fd)
    raise BackendError(f"Cannot lock a folder in {top}. Set SANDBOX_STATE_DIR to a directory on a local disk.")


class Listing:
    """One sandbox's place in the list."""

    def __init__(self, name: str | None) -> None:
        """Takes the name, if there is one. Nothing is shown until `publish`."""
        self._top = state_directory(folders.KIND)
        sweep_now_and_then(sweep_running)
        with _lock:
            if self._top not in _own_folders:
                _own_folders[self._top] = _OwnFolder(self._top)
            self._folder = _own_folders[self._top]
            self._folder.users += 1
        self.address = Address(self._folder.path, folders.new_id(), name)
        try:
            if name:
                self._take_name()
        except BaseException:
            self.close()
            raise

    def _take_name(self) -> None:
        name = self.address.name
        busy = BackendError(f"Another program has {self._top} locked. End it, or start the sandbox without a name.")
        with locked(self._top, busy, wait=_LOCK_SECONDS):
            if any(each.name == name for each in live_addresses()):
                raise RequestError(
                    f"A sandbox named {name} is running. Join it with --id {name}, or choose another name.",
                    code="name_taken",
                )
            self.address.record.touch(mode=0o600)

    def listen(self, handler: Handler) -> None:
        with _lock:
            if self._folder.listener is None:
                self._folder.listener = Listener(self._folder.path)
            self._folder.listener.handlers[self.address.id] = handler

    def publish(self, fields: Fields) -> None:
        """It is not flushed to the disk, since no record outlives a crash."""
        scratch = self._folder.path / f".{self.address.id}"
        scratch.write_bytes(RUNNING_SANDBOX.encode(fields))
        os.rename(scratch, self.address.record)

    def close(self) -> None:
        with _lock:
            if _own_folders.get(self._top) is not self._folder:  # This is a forked child.
                return
            with suppress(OSError):
                self.address.record.unlink()
            if self._folder.listener:
                self._folder.listener.handlers.pop(self.address.id, None)
            self._folder.users -= 1
            if not self._folder.users:
                del _own_folders[self._top]
                self._folder.remove()


@contextmanager
def _abandoned(folder: Path) -> Iterator[bool]:
    """Whether its owner has gone. The lock is shared, so that two who ask do not take each other for the owner."""
    try:
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except OSError:  # It has just been removed, or is no folder of ours.
        yield False
        return
    try:
        yield try_lock(fd, shared=True)
    finally:
        os.close(fd)


def live_addresses() -> list[Address]:
    found = []
    for folder in folders.owners_folders():
        with _abandoned(folder) as is_abandoned:
            if not is_abandoned:
                found += folders.addresses_in(folder)
    return found


def read_record(address: Address) -> Fields | None:
    """None if the sandbox is still opening, or has just closed."""
    return RUNNING_SANDBOX.read_if_whole(address.record)


def sweep_running() -> list[str]:
    """Remove the records and sockets of killed owners."""
    removed = []
    for folder in folders.owners_folders():
        with _abandoned(folder) as is_abandoned:
            if is_abandoned:
                shutil.rmtree(folder, ignore_errors=True)
                removed.append(folder.name)
    return removed
