"""An open sandbox's folder in the state directory, by which the sandboxes on one tree know of each other.

It holds the sandbox's shadows, its `RecoveryRecord`, and a heartbeat file. The owner keeps that file locked, so a lock
that can be taken shows that the owner is dead. A dead sandbox whose last heartbeat was busy has an unfinished check.
"""

import os
import struct
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from .._base.errors import BackendError, SandboxError
from .._base.places import state_directory, state_root
from .._state.locks import locked, try_lock
from .._workspace import operations
from .._workspace.paths import is_below
from .recovery_record import RecoveryRecord

_FOLDERS = "sessions"
_HEARTBEAT_FILE = "pulse"
_HEARTBEAT = struct.Struct("!?q")  # The last two fields of `_Heartbeat`.
# Another sandbox's owner may be suspended for good, so neither wait is endless.
_WAIT_SECONDS = 20
_LOCK_SECONDS = 20


class _Heartbeat(NamedTuple):
    folder: Path
    is_alive: bool
    is_busy: bool  # A command may have run since the last check.
    checked_at: int  # When that check began, in nanoseconds.


class UnfinishedCheck(NamedTuple):
    record: RecoveryRecord
    checked_at: int


class OpenSandbox:
    def __init__(self, top: str, inode: int) -> None:
        """`top` is the tree's path, and `inode` its number."""
        self._folders = state_directory(_FOLDERS)
        tree_id = f"{inode:x}.{zlib.crc32(os.fsencode(top)):x}"
        self._prefix = f"{tree_id}-"
        # A lock file is never removed, so all trees share sixteen of them.
        self._lock_file = self._folders / f"lock-{tree_id[-1]}"
        self.directory = self._folders / (self._prefix + os.urandom(6).hex())
        self._saved: RecoveryRecord | None = None
        self._recovering: Path | None = None  # We hold the lock of this dead sandbox, which does not make it alive.
        self.directory.mkdir()
        self._heartbeat = os.open(self.directory / _HEARTBEAT_FILE, os.O_RDWR | os.O_CREAT, 0o600)
        try_lock(self._heartbeat, wait=_LOCK_SECONDS)  # Another sandbox may be looking at it, for a moment.
        self.beat(False, time.time_ns())

    def beat(self, is_busy: bool, checked_at: int) -> None:
        os.pwrite(self._heartbeat, _HEARTBEAT.pack(is_busy, checked_at), 0)

    def save(self, record: RecoveryRecord) -> None:
        if record != self._saved:
            record.write(self.directory)
            self._saved = record

    def _others(self) -> Iterator[_Heartbeat]:
        """The other sandboxes on this tree. A dead one stays locked until the caller asks for the next."""
        for name in os.listdir(self._folders):
            if not name.startswith(self._prefix):
                continue
            folder = self._folders / name
            if folder not in (self.directory, self._recovering):
                with _heartbeat_of(folder) as heartbeat:
                    if heartbeat:
                        yield heartbeat

    def others_checked_until(self) -> int | None:
        """The time up to which every other live sandbox here has checked its commands. None if all are idle."""
        return min((other.checked_at for other in self._others() if other.is_alive and other.is_busy), default=None)

    @property
    def is_alone(self) -> bool:
        """Whether no other sandbox is open on this tree."""
        return not any(other.is_alive for other in self._others())

    def is_in_reach_of_others(self, path: str) -> bool:
        """Whether a command that is running in another sandbox could write the host's file."""
        for other in self._others():
            if other.is_alive and other.is_busy:
                record = RecoveryRecord.read(other.folder, with_originals=False)
                if record is None or not any(is_below(path, top) for top in record.covered):
                    return True
        return False

    def wait_for_others(self, until: int) -> bool:
        """Returns whether they have all checked their commands up to that time."""
        deadline = time.monotonic() + _WAIT_SECONDS
        while True:
            checked_until = self.others_checked_until()
            if checked_until is None or checked_until >= until:
                return True
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)

    def unfinished_checks(self) -> Iterator[UnfinishedCheck]:
        """What killed sandboxes left on this tree. Each is removed once the caller comes back for the next."""
        for other in self._others():
            if other.is_alive:
                continue
            if other.is_busy and (record := RecoveryRecord.read(other.folder)):
                self._recovering = other.folder
                yield UnfinishedCheck(record, other.checked_at)
            remove(other.folder)

    @contextmanager
    def writing_lock(self) -> Iterator[None]:
        """Keep other sandboxes from undoing changes in this tree.

        Undoing takes a file away and then writes the original. A second sandbox that did the same meanwhile would set
        aside the gap as a command's deletion, or the original as a command's file.
        """
        if_taken = BackendError(
            f"Another sandbox has been changing protected paths for over {_LOCK_SECONDS} s. "
            "Resume or end the program that owns it."
        )
        with locked(self._lock_file, if_taken, wait=_LOCK_SECONDS):
            yield

    def close(self, *, is_finished: bool = True) -> None:
        if is_finished:
            remove(self.directory)
        os.close(self._heartbeat)


@contextmanager
def _heartbeat_of(folder: Path, *, only_if_idle: bool = False) -> Iterator[_Heartbeat | None]:
    """None if there is none, or none yet. If the owner is dead, its lock is ours during the block."""
    try:
        fd = os.open(folder / _HEARTBEAT_FILE, os.O_RDONLY)
    except (FileNotFoundError, NotADirectoryError):
        yield None
        return
    try:
        yield _read_heartbeat(folder, fd, only_if_idle=only_if_idle)
    finally:
        os.close(fd)


def _read_heartbeat(folder: Path, fd: int, *, only_if_idle: bool) -> _Heartbeat | None:
    content = os.pread(fd, _HEARTBEAT.size, 0)
    if len(content) != _HEARTBEAT.size:
        return None
    is_busy, _ = _HEARTBEAT.unpack(content)
    if only_if_idle and is_busy:
        return None
    is_alive = not try_lock(fd)
    # It is read again, since the owner may have started a command and died just before the lock was tried.
    is_busy, checked_at = _HEARTBEAT.unpack(os.pread(fd, _HEARTBEAT.size, 0))
    return _Heartbeat(folder, is_alive, is_busy, checked_at)


def sweep_open_sandboxes() -> list[str]:
    """Remove the folders of sandboxes whose owner died between commands, and return their names.

    A folder whose check is unfinished stays for the next sandbox on its tree, since it may have the only originals.
    """
    removed = []
    for folder in sorted((state_root() / _FOLDERS).glob("*")):
        # A busy one is not even locked. A sandbox that opened just then would take it for alive, and not recover it.
        with _heartbeat_of(folder, only_if_idle=True) as heartbeat:
            if heartbeat and not heartbeat.is_alive and not heartbeat.is_busy:
                remove(folder)
                if not folder.exists():
                    removed.append(folder.name)
    return removed


def remove(directory: Path) -> None:
    """Remove a folder of ours if that can be done. What is left takes only room."""
    with suppress(SandboxError):
        operations.remove_workspace(directory)
