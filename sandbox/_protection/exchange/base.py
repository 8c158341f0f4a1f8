"""What both sides last agreed on, and the folder that keeps it with the inner repository between sandboxes.

The state directory has `repositories/GROUP/N`. A group belongs to one repository of one workspace, and its file `path`
names the host's git directory. Each open sandbox locks one of the numbered folders.
"""

import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ..._base.birth import birth_time
from ..._base.errors import BackendError, SandboxError
from ..._base.places import state_directory, state_root
from ..._state.formats import EXCHANGE_BASE
from ..._state.locks import try_lock
from ..._state.sweeps import sweep_now_and_then
from ..._workspace.operations import remove_workspace

_REPOSITORIES = "repositories"
_UNSENT = "unsent"  # This file marks a folder with work that has not reached the host.
_MAX_FOLDERS = 10_000
# A group that was used lately is kept, since its repository may only have been moved for a moment.
_MIN_AGE_SECONDS = 3600


@dataclass
class Base:
    """The merge base of the exchange: the value that each part had when the two sides last agreed on it."""

    references: dict[str, str] = field(default_factory=dict)
    stash: list[str] = field(default_factory=list)
    worktrees: list[str] = field(default_factory=list)
    settings: dict[str, str] = field(default_factory=dict)  # the text of each configuration file
    files: dict[str, str] = field(default_factory=dict)  # the digest of each file that `hooks.py` copies in
    unfinished: dict[str, list[str]] = field(default_factory=dict)  # for each checkout, the digests of both sides
    skip_worktree: dict[str, list[str]] = field(default_factory=dict)  # for each checkout, the files with that bit
    held: dict[str, list[str]] = field(default_factory=dict)  # the label, the path and the value of each

    def encoded(self) -> bytes:
        fields = dict(vars(self))
        fields["fences"] = fields.pop("skip_worktree")  # This is its name in the stored format.
        return EXCHANGE_BASE.encode(fields)

    @classmethod
    def read(cls, file: Path) -> "Base | None":
        """Returns None if the file is missing or damaged. That loses nothing: without a base, nothing looks deleted."""
        fields = EXCHANGE_BASE.read_if_whole(file)
        if fields is None:
            return None
        fields["skip_worktree"] = fields.pop("fences", {})
        try:
            return cls(**fields)
        except TypeError:
            return None

    def reset(self) -> None:
        """Forget what was agreed. What is held stays, since it still waits for the person."""
        vars(self).update(vars(Base(held=self.held)))


class LockedFolder:
    """The folder of one inner repository or mirror. One sandbox has it at a time, and it outlives that sandbox."""

    def __init__(self, folder: Path, lock: int) -> None:
        self.folder = folder
        self._lock = lock

    @classmethod
    def take(cls, folder: Path) -> "LockedFolder | None":
        """Returns None if another sandbox has it."""
        folder.mkdir(exist_ok=True)
        lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        if not try_lock(lock):
            os.close(lock)
            return None
        return cls(folder, lock)

    def note_work(self, has_work: bool) -> None:
        """Record whether the next opening has something to finish here."""
        if has_work:
            (self.folder / _UNSENT).touch()
        else:
            (self.folder / _UNSENT).unlink(missing_ok=True)

    def close(self) -> None:
        os.close(self._lock)


def take_free_folder(workspace: str, git_directory: str, kind: str) -> LockedFolder:
    """The first that no other sandbox has, so that each sandbox goes on where the one before stopped."""
    group = _group(workspace, git_directory, kind)
    sweep_now_and_then(sweep_repositories)
    group.mkdir(exist_ok=True)
    (group / "path").write_bytes(os.fsencode(git_directory))
    for number in range(_MAX_FOLDERS):
        if taken := LockedFolder.take(group / str(number)):
            return taken
    raise BackendError(f"Over {_MAX_FOLDERS:,} sandboxes are open on {git_directory}. Close some.")


def take_folders_with_work(workspace: str, git_directory: str, kind: str) -> Iterator[LockedFolder]:
    """Those whose last sandbox was killed, or closed with something that could not come out yet."""
    for marker in _group(workspace, git_directory, kind).glob(f"*/{_UNSENT}"):
        if taken := LockedFolder.take(marker.parent):
            yield taken


def sweep_repositories() -> list[str]:
    """Remove the inner repositories whose host repository is gone, unless they hold work that never came out.

    Returns the names of the folders that were removed.
    """
    removed = []
    for group in sorted(state_root().glob(f"{_REPOSITORIES}/*")):
        with suppress(OSError, SandboxError):  # Another process may be making or removing it.
            if _is_abandoned(group):
                remove_workspace(group)
                removed.append(group.name)
    return removed


def _is_abandoned(group: Path) -> bool:
    record = group / "path"
    if time.time() - record.stat().st_mtime <= _MIN_AGE_SECONDS:
        return False
    git_directory = os.fsdecode(record.read_bytes())
    if os.path.exists(git_directory) and group.name.endswith(_birth_suffix(git_directory)):
        return False
    return not any(group.glob(f"*/{_UNSENT}"))


def _group(workspace: str, git_directory: str, kind: str) -> Path:
    key = hashlib.sha256(os.fsencode(f"{workspace}\0{git_directory}\0{kind}")).hexdigest()[:24]
    return state_directory(_REPOSITORIES) / f"{key}{_birth_suffix(git_directory)}"


def _birth_suffix(git_directory: str) -> str:
    """A new clone at the same path must not get the settings or the commits that were held for the old one."""
    return f"-{birth_time(git_directory) or 0:x}"
