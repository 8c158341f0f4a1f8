"""Approval of tool code that lies where a repository's authors, or the agent, decide what is there.

A folder is read once. Those bytes are compared with the approval, and a copy of them in the state directory is what
gets imported. So the folder may change at any moment, and not even a file opened through `__file__` comes from it.
"""

import hashlib
import json
import os
import stat
import tempfile
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from .._backends.plan import crosses_link_in
from .._base.durable import replace_file
from .._base.errors import PolicyError, RequestError
from .._base.places import is_within, state_directory, state_root
from .._policy.model import SandboxPolicy
from .._workspace.operations import read_entry, remove_workspace, tree
from .._workspace.resolver import LIST, opened

_MAX_FILES, _MAX_BYTES, _MAX_DEPTH = 2000, 64 << 20, 32
_TOO_MUCH = "Keep the tool in a folder of its own."


class Exposure:
    """The workspace and the policy's writable paths.

    With `confine = false` commands can write everywhere, approvals included, so a wider net would catch nothing.
    """

    def __init__(self, workspace: str, policy: SandboxPolicy) -> None:
        self._places = [os.path.realpath(os.path.expanduser(path)) for path in (workspace, *policy.filesystem.writable)]

    def covers(self, path: str) -> bool:
        """Whether `path` leads into such a place, or through one."""
        return self.holds(os.path.realpath(path)) or crosses_link_in(path, self._places)

    def holds(self, real_path: str) -> bool:
        return any(is_within(real_path, place) for place in self._places)

    def require_safe_records(self) -> None:
        if self.covers(str(state_root())):
            raise PolicyError(
                f"Approvals are kept in {state_root()}, which the agent could write. Set SANDBOX_STATE_DIR to a place "
                "outside the workspace and filesystem.writable."
            )


@dataclass
class Snapshot:
    folder: str
    only: str | None  # one entry of the folder, for a package that lies among other programs
    files: dict[str, bytes] = field(default_factory=dict)
    others: dict[str, str] = field(default_factory=dict)  # links and special files: noticed, and never copied

    @property
    def place(self) -> str:
        return os.path.join(self.folder, self.only) if self.only else self.folder

    @cached_property
    def digests(self) -> dict[str, str]:
        return {name: hashlib.sha256(data).hexdigest() for name, data in self.files.items()} | self.others


class Snapshots:
    """Reads each place once. The limit on bytes is for all of them, since a repository can ship many."""

    def __init__(self) -> None:
        self._taken: dict[tuple[str, str | None], Snapshot | OSError | RequestError] = {}
        self._bytes_left = _MAX_BYTES

    def of(self, folder: str, only: str | None) -> Snapshot:
        if (folder, only) not in self._taken:
            self._taken[folder, only] = snapshot = Snapshot(folder, only)
            try:
                with opened(folder, LIST, None) as fd:
                    self._read(snapshot, fd, only or "")
            except (OSError, RequestError) as error:
                self._taken[folder, only] = error
        if isinstance(taken := self._taken[folder, only], Exception):
            raise taken.with_traceback(None)
        return taken

    def _read(self, snapshot: Snapshot, top: int, only: str) -> None:
        for count, (parent, name, path, status) in enumerate(tree(top, only or ".", only, without="__pycache__")):
            if count >= _MAX_FILES or path.count("/") > _MAX_DEPTH:
                raise RequestError(
                    f"{snapshot.place} has over {_MAX_FILES:,} files or {_MAX_DEPTH} levels. {_TOO_MUCH}"
                )
            if stat.S_ISREG(status.st_mode):
                if status.st_size > self._bytes_left:
                    raise RequestError(f"With {snapshot.place}, tools hold over {_MAX_BYTES >> 20} MiB. {_TOO_MUCH}")
                self._bytes_left -= status.st_size
                snapshot.files[path] = read_entry(parent, name, status)
            elif stat.S_ISLNK(status.st_mode):
                snapshot.others[path] = f"link to {os.readlink(name, dir_fd=parent)}"
            elif not stat.S_ISDIR(status.st_mode):
                snapshot.others[path] = "special file"


class _Approval(BaseModel):
    version: Literal[1]
    place: str
    files: dict[str, str]


def _home(place: str) -> Path:
    return state_root() / "trust" / hashlib.sha256(os.fsencode(place)).hexdigest()


def objection(snapshot: Snapshot) -> str | None:
    """Why these bytes are not approved."""
    try:
        approved = _Approval.model_validate(json.loads((_home(snapshot.place) / "approval.json").read_bytes())).files
    except FileNotFoundError:
        return "It has not been approved."
    except ValueError:
        return "Its approval is damaged, or from a newer version."
    now = snapshot.digests
    if changed := sorted(name for name in approved.keys() | now.keys() if approved.get(name) != now.get(name)):
        return f"Changed since it was approved: {', '.join(changed[:5])}{', …' * (len(changed) > 5)}."
    return None


def approve(snapshot: Snapshot) -> None:
    state_directory("trust")
    revoke(snapshot.place)
    (home := _home(snapshot.place)).mkdir()
    record = _Approval(version=1, place=snapshot.place, files=dict(sorted(snapshot.digests.items())))
    replace_file(home / "approval.json", (json.dumps(record.model_dump(), indent=2) + "\n").encode())


def revoke(place: str) -> bool:
    if existed := (home := _home(place)).exists():
        remove_workspace(home)
    return existed


def approved_copy(snapshot: Snapshot) -> str:
    """A folder with exactly the snapshot's files. It appears in one step, so one that exists is whole."""
    home = _home(snapshot.place)
    copy = home / hashlib.sha256(json.dumps(snapshot.digests, sort_keys=True).encode()).hexdigest()
    if not copy.exists():
        with tempfile.TemporaryDirectory(dir=home) as scratch:
            for name, data in snapshot.files.items():
                (path := Path(scratch, "copy", name)).parent.mkdir(parents=True, exist_ok=True)
                replace_file(path, data, 0o666)
            try:
                Path(scratch, "copy").rename(copy)
            except OSError:
                if not copy.exists():  # otherwise another sandbox was quicker
                    raise
    return str(copy)
