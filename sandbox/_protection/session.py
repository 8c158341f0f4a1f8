"""One sandbox's folder in the state directory: its shadows, and what another would need to finish its check."""

import os
import struct
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from .._base.errors import BackendError, SandboxError
from .._base.places import state_directory
from .._state.locks import locked, try_lock
from .._workspace import operations
from .._workspace.paths import is_below
from .recovery_record import RecoveryRecord

_PULSE = struct.Struct("!?q")  # whether a command may have run since the last look, and when that look began
_WAIT_SECONDS = _LOCK_SECONDS = 20
_swept: set[Path] = set()  # once for each process, what idle sandboxes on other trees have left goes too


class Unfinished(NamedTuple):
    record: RecoveryRecord
    last_look: int


class Session:
    def __init__(self, top: str, inode: int) -> None:
        """Sandboxes on the same `top` know of each other."""
        self._all = state_directory("sessions")
        self._prefix = f"{inode:x}.{zlib.crc32(os.fsencode(top)):x}-"
        self.directory = self._all / (self._prefix + os.urandom(6).hex())
        self._saved: RecoveryRecord | None = None
        self._finishing: Path | None = None  # We hold the lock of this dead sandbox, which does not make it alive.
        self.directory.mkdir()
        self._pulse = os.open(self.directory / "pulse", os.O_RDWR | os.O_CREAT, 0o600)
        try_lock(self._pulse, wait=_LOCK_SECONDS)  # Another sandbox may be looking at it, for a moment.
        self.beat(False, time.time_ns())

    def beat(self, is_busy: bool, looked: int) -> None:
        os.pwrite(self._pulse, _PULSE.pack(is_busy, looked), 0)

    def save(self, record: RecoveryRecord) -> None:
        if record != self._saved:
            record.write(self.directory)
            self._saved = record

    def _others(self, prefix: str) -> Iterator[tuple[Path, bool, bool, int]]:
        """Each one's folder, whether its owner lives, and its pulse. A dead one is locked while it is looked at."""
        for name in os.listdir(self._all):
            if name.startswith(prefix) and (folder := self._all / name) not in (self.directory, self._finishing):
                try:
                    file = open(folder / "pulse", "rb", buffering=0)  # noqa: SIM115
                except (FileNotFoundError, NotADirectoryError):
                    continue
                with file:
                    if len(pulse := file.read(_PULSE.size)) == _PULSE.size:
                        is_busy, looked = _PULSE.unpack(pulse)
                        yield folder, not try_lock(file.fileno()), is_busy, looked

    def busy_since(self) -> int | None:
        """The time up to which every other live sandbox here has answered for its commands; None if all are idle."""
        times = [looked for _, lives, is_busy, looked in self._others(self._prefix) if lives and is_busy]
        return min(times, default=None)

    @property
    def is_alone(self) -> bool:
        """Whether no other sandbox is open on this tree."""
        return not any(lives for _, lives, _, _ in self._others(self._prefix))

    def is_in_reach_of_others(self, path: str) -> bool:
        """Whether a command that is running in another sandbox could write the host's file."""
        for folder, lives, is_busy, _ in self._others(self._prefix):
            if lives and is_busy:
                record = RecoveryRecord.read(folder, with_originals=False)
                covered = record.covered if record else []
                if not any(is_below(path, top) for top in covered):
                    return True
        return False

    def wait_for_others(self, until: int) -> bool:
        deadline = time.monotonic() + _WAIT_SECONDS
        while (looked := self.busy_since()) is not None and looked < until:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
        return True

    def unfinished(self) -> Iterator[Unfinished]:
        """What killed sandboxes left here. Each is removed once the caller comes back for the next."""
        for folder, lives, is_busy, looked in self._others(self._prefix if self._all in _swept else ""):
            _swept.add(self._all)
            is_ours = folder.name.startswith(self._prefix)
            if not lives and is_busy and is_ours and (record := RecoveryRecord.read(folder)):
                self._finishing = folder
                yield Unfinished(record, looked)
            if not lives and (is_ours or not is_busy):
                remove(folder)

    @contextmanager
    def alone(self) -> Iterator[None]:
        """While no other sandbox changes the protected files of this tree."""
        if_taken = BackendError(
            f"Another sandbox has been changing protected paths for over {_LOCK_SECONDS} s. "
            "Resume or end the program that owns it."
        )
        with locked(self._all / f"lock-{self._prefix[-2]}", if_taken, wait=_LOCK_SECONDS):
            yield

    def close(self, *, is_finished: bool = True) -> None:
        if is_finished:
            remove(self.directory)
        os.close(self._pulse)


def remove(directory: Path) -> None:
    with suppress(SandboxError):
        operations.remove_workspace(directory)
