"""What both sides last agreed on, and where it is kept with the inner repository between one sandbox and the next."""

import fcntl
import hashlib
import json
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ..._base.birth import birth_time
from ..._base.errors import BackendError
from ..._base.places import state_directory
from ..session import remove

VERSION = 1
_MAX_SLOTS = 10_000
_SWEEP_SECONDS = 3600
_last_sweeps: dict[Path, float] = {}


@dataclass
class Base:
    references: dict[str, str] = field(default_factory=dict)
    stash: list[str] = field(default_factory=list)
    worktrees: list[str] = field(default_factory=list)
    settings: dict[str, str] = field(default_factory=dict)  # the text of each configuration file
    files: dict[str, str] = field(default_factory=dict)  # the digest of each hook, and of its like
    unfinished: dict[str, list[str]] = field(default_factory=dict)  # for each checkout, the digests of both sides
    fences: dict[str, list[str]] = field(default_factory=dict)  # for each checkout, the files that git leaves alone
    held: dict[str, list[str]] = field(default_factory=dict)  # the label, the path and the value of each

    def encoded(self) -> bytes:
        return json.dumps({"version": VERSION, **vars(self)}).encode()

    @classmethod
    def read(cls, file: Path) -> "Base | None":
        """None if it is missing or damaged. Nothing is lost then, since without a base nothing counts as deleted."""
        try:
            fields = json.loads(file.read_bytes())
            if fields.pop("version") > VERSION:
                raise BackendError(f"{file} is from a later release. Upgrade sandbox to read it.")
            return cls(**fields)
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
            return None


class Slot:
    """A folder for one inner repository, which one sandbox has at a time. It outlives the sandbox."""

    def __init__(self, folder: Path, lock: int) -> None:
        self.folder, self._lock = folder, lock

    @classmethod
    def take(cls, folder: Path) -> "Slot | None":
        """None if another sandbox has it."""
        folder.mkdir(exist_ok=True)
        lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(lock)
            return None
        return cls(folder, lock)

    def note_work(self, has_work: bool) -> None:
        if has_work:
            (self.folder / "unsent").touch()
        else:
            (self.folder / "unsent").unlink(missing_ok=True)

    def close(self) -> None:
        os.close(self._lock)


def _group(workspace: str, git_directory: str, kind: str) -> Path:
    """A new clone at the same path must not get the settings or the commits that were held for the old one."""
    key = hashlib.sha256(os.fsencode(f"{workspace}\0{git_directory}\0{kind}")).hexdigest()[:24]
    return state_directory("repositories") / f"{key}{_birth(git_directory)}"


def _birth(git_directory: str) -> str:
    return f"-{birth_time(git_directory) or 0:x}"


def free_slot(workspace: str, git_directory: str, kind: str) -> Slot:
    """The first that no other sandbox has, so that one sandbox after another goes on in the same."""
    group = _group(workspace, git_directory, kind)
    _sweep(group.parent)
    group.mkdir(exist_ok=True)
    (group / "path").write_bytes(os.fsencode(git_directory))
    for number in range(_MAX_SLOTS):
        if slot := Slot.take(group / str(number)):
            return slot
    raise BackendError(f"Over {_MAX_SLOTS:,} sandboxes are open on {git_directory}. Close some.")


def slots_with_work(workspace: str, git_directory: str, kind: str) -> Iterator[Slot]:
    """Those whose last sandbox was killed, or closed with something that could not come out yet."""
    for marker in _group(workspace, git_directory, kind).glob("*/unsent"):
        if slot := Slot.take(marker.parent):
            yield slot


def _sweep(everything: Path) -> None:
    """Remove the inner repositories whose host's is gone, unless they hold work that never came out."""
    now = time.monotonic()
    if now < _last_sweeps.get(everything, -_SWEEP_SECONDS) + _SWEEP_SECONDS:
        return
    _last_sweeps[everything] = now
    for group in everything.iterdir():
        with suppress(OSError):
            is_old = time.time() - (group / "path").stat().st_mtime > _SWEEP_SECONDS
            path = os.fsdecode((group / "path").read_bytes())
            is_gone = not (os.path.exists(path) and group.name.endswith(_birth(path)))
            if is_old and is_gone and not any(group.glob("*/unsent")):
                remove(group)
