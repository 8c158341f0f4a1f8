"""One sandbox's folder in the state directory: its shadows, and what another would need to finish its check."""

import base64
import fcntl
import json
import os
import struct
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from .._base.durable import replace_file
from .._base.errors import BackendError, SandboxError
from .._base.places import state_directory
from .._workspace import operations
from .copies import Copy, is_below

VERSION = 2
_PULSE = struct.Struct("!?q")  # whether a command may have run since the last look, and when that look began
_WAIT_SECONDS = _LOCK_SECONDS = 20
_swept: set[Path] = set()  # once for each process, what idle sandboxes on other trees have left goes too


class Record(NamedTuple):
    exact: list[str]
    git_directories: list[str]
    originals: dict[str, Copy]
    covered: list[str]  # where mounts kept commands out

    def encoded(self) -> bytes:
        fields = self._asdict() | {
            "originals": {path: [mode, _text(content)] for path, (mode, content) in self.originals.items()},
        }
        return json.dumps({"version": VERSION, **fields}).encode()

    @classmethod
    def read(cls, file: Path) -> "Record":
        try:
            fields = json.loads(file.read_bytes())
            if (version := fields.pop("version")) > VERSION:
                raise BackendError(f"{file} has format {version}. Upgrade sandbox, which has a check to finish there.")
            fields["originals"] = {path: Copy(mode, _bytes(text)) for path, (mode, text) in fields["originals"].items()}
            fields.pop("tips", None)  # Version 1 had the references of each repository here.
            return cls(**fields)
        except (ValueError, KeyError, TypeError, AttributeError):
            raise BackendError(
                f"{file} is damaged, so an earlier sandbox's check cannot be finished. "
                "Look at the workspace's protected files yourself, and then delete that folder."
            ) from None


def _text(content: bytes | None) -> str | None:
    return None if content is None else base64.b64encode(content).decode()


def _bytes(text: str | None) -> bytes | None:
    return None if text is None else base64.b64decode(text)


class Unfinished(NamedTuple):
    record: Record
    last_look: int


class Session:
    def __init__(self, top: str, inode: int) -> None:
        """Sandboxes on the same `top` know of each other."""
        self._all = state_directory("sessions")
        self._prefix = f"{inode:x}.{zlib.crc32(os.fsencode(top)):x}-"
        self.directory = self._all / (self._prefix + os.urandom(6).hex())
        self._saved = b""
        self._finishing: Path | None = None  # We hold the lock of this dead sandbox, which does not make it alive.
        self.directory.mkdir()
        self._pulse = os.open(self.directory / "pulse", os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(self._pulse, fcntl.LOCK_EX)
        self.beat(False, time.time_ns())

    def beat(self, is_busy: bool, looked: int) -> None:
        os.pwrite(self._pulse, _PULSE.pack(is_busy, looked), 0)

    def save(self, record: Record) -> None:
        if (content := record.encoded()) != self._saved:
            replace_file(self.directory / "record.json", content)
            self._saved = content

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
                        yield folder, not _try_to_lock(file.fileno()), is_busy, looked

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
                record = folder / "record.json"
                covered = Record.read(record).covered if record.exists() else []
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
            if not lives and is_busy and is_ours and (folder / "record.json").exists():
                self._finishing = folder
                yield Unfinished(Record.read(folder / "record.json"), looked)
            if not lives and (is_ours or not is_busy):
                remove(folder)

    @contextmanager
    def alone(self) -> Iterator[None]:
        """While no other sandbox changes the protected files of this tree."""
        deadline = time.monotonic() + _LOCK_SECONDS
        with open(self._all / f"lock-{self._prefix[-2]}", "ab") as file:
            while not _try_to_lock(file.fileno()):
                if time.monotonic() > deadline:
                    raise BackendError(
                        f"Another sandbox has been changing protected paths for over {_LOCK_SECONDS} s. "
                        "Resume or end the program that owns it."
                    )
                time.sleep(0.002)
            yield

    def close(self, *, is_finished: bool = True) -> None:
        if is_finished:
            remove(self.directory)
        os.close(self._pulse)


def _try_to_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def remove(directory: Path) -> None:
    with suppress(SandboxError):
        operations.remove_workspace(directory)
