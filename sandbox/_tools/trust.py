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

from pydantic import BaseModel, ValidationError

from .._backends.plan import crosses_link_in
from .._base.durable import replace_file
from .._base.errors import BackendError, PolicyError, RequestError
from .._base.places import is_within, state_directory, state_root
from .._policy.model import SandboxPolicy
from .._state import formats
from .._workspace.operations import read_entry, remove_workspace, tree
from .._workspace.resolver import LIST, opened

# A folder is held in memory, and is read before anybody has approved it.
_MAX_FILES = 2000
_MAX_BYTES = 64 << 20
_MAX_DEPTH = 32
_TOO_LARGE_REMEDY = "Keep the tool in a folder of its own."
_MAX_NAMED_CHANGES = 5
_APPROVAL_FILE = "approval.json"


class WritablePlaces:
    """The workspace and the policy's writable paths. A tool that lies in one of them needs approval.

    With `confine = false` commands can write everywhere, approvals included, so a longer list would catch nothing.
    """

    def __init__(self, workspace: str, policy: SandboxPolicy) -> None:
        paths = [workspace, *policy.filesystem.writable]
        self._places = [os.path.realpath(os.path.expanduser(path)) for path in paths]

    def contain(self, real_path: str) -> bool:
        return any(is_within(real_path, place) for place in self._places)

    def affect(self, path: str) -> bool:
        """Whether `path` leads into such a place, or through a link in one, which the agent could redirect."""
        return self.contain(os.path.realpath(path)) or crosses_link_in(path, self._places)

    def require_approvals_out_of_reach(self) -> None:
        if self.affect(str(state_root())):
            raise PolicyError(
                f"Approvals are kept in {state_root()}, which the agent could write. Set SANDBOX_STATE_DIR to a place "
                "outside the workspace and filesystem.writable."
            )


@dataclass
class FolderContents:
    """What a folder held when it was read. Paths are relative to `folder`."""

    folder: str
    only: str | None  # The one name in it that was read, for a package that lies among other programs.
    files: dict[str, bytes] = field(default_factory=dict)
    # A description of each link and special file. A change to one withdraws the approval, but none is copied.
    others: dict[str, str] = field(default_factory=dict)

    @property
    def place(self) -> str:
        """The path that the user approves."""
        if self.only:
            return os.path.join(self.folder, self.only)
        return self.folder

    @cached_property
    def digests(self) -> dict[str, str]:
        digests = {path: hashlib.sha256(content).hexdigest() for path, content in self.files.items()}
        return digests | self.others


class FolderReader:
    """Reads each folder once. The limit on bytes is for all of them together, since a repository can ship many."""

    def __init__(self) -> None:
        self._results: dict[tuple[str, str | None], FolderContents | OSError | RequestError] = {}
        self._bytes_left = _MAX_BYTES

    def read(self, folder: str, only: str | None = None) -> FolderContents:
        key = (folder, only)
        if key not in self._results:
            try:
                self._results[key] = self._read_from_disk(folder, only)
            except (OSError, RequestError) as error:
                # A failure is kept too, or a folder that is too large would be read again for each of its modules.
                self._results[key] = error
        result = self._results[key]
        if isinstance(result, Exception):
            raise result.with_traceback(None)
        return result

    def _read_from_disk(self, folder: str, only: str | None) -> FolderContents:
        contents = FolderContents(folder, only)
        with opened(folder, LIST, None) as folder_fd:
            # Cached bytecode is left out of the copy, so nothing is run that the user could not read.
            entries = tree(folder_fd, only or ".", only or "", without="__pycache__")
            for count, (parent_fd, name, path, status) in enumerate(entries):
                if count >= _MAX_FILES or path.count("/") > _MAX_DEPTH:
                    raise RequestError(
                        f"{contents.place} has over {_MAX_FILES:,} files or {_MAX_DEPTH} levels. {_TOO_LARGE_REMEDY}"
                    )
                if stat.S_ISREG(status.st_mode):
                    self._reserve(status.st_size, contents.place)
                    contents.files[path] = read_entry(parent_fd, name, status)
                elif stat.S_ISLNK(status.st_mode):
                    contents.others[path] = f"link to {os.readlink(name, dir_fd=parent_fd)}"
                elif not stat.S_ISDIR(status.st_mode):
                    contents.others[path] = "special file"
        return contents

    def _reserve(self, size: int, place: str) -> None:
        if size > self._bytes_left:
            raise RequestError(f"With {place}, tools hold over {_MAX_BYTES >> 20} MiB. {_TOO_LARGE_REMEDY}")
        self._bytes_left -= size


class _Approval(BaseModel):
    """The fields of `formats.TOOL_APPROVAL`."""

    place: str
    files: dict[str, str]  # As `FolderContents.digests`.


def _approval_directory(place: str) -> Path:
    """It holds the approval of `place`, and the copies that are imported."""
    return state_root() / "trust" / hashlib.sha256(os.fsencode(place)).hexdigest()


def why_unapproved(contents: FolderContents) -> str | None:
    """None if exactly these bytes have been approved."""
    try:
        fields = formats.TOOL_APPROVAL.read(_approval_directory(contents.place) / _APPROVAL_FILE)
        approved = _Approval.model_validate(fields).files
    except FileNotFoundError:
        return "It has not been approved."
    except (BackendError, ValidationError):
        return "Its approval is damaged, or from a newer version."

    current = contents.digests
    paths = approved.keys() | current.keys()
    changed = sorted(path for path in paths if approved.get(path) != current.get(path))
    if not changed:
        return None
    named = changed[:_MAX_NAMED_CHANGES]
    if len(changed) > len(named):
        named.append("…")
    return f"Changed since it was approved: {', '.join(named)}."


def approve(contents: FolderContents) -> None:
    state_directory("trust")
    revoke(contents.place)  # This removes the copies of what was approved before.
    directory = _approval_directory(contents.place)
    directory.mkdir()
    approval = _Approval(place=contents.place, files=dict(sorted(contents.digests.items())))
    formats.TOOL_APPROVAL.write(directory / _APPROVAL_FILE, approval.model_dump())


def revoke(place: str) -> bool:
    """Returns whether there was an approval."""
    directory = _approval_directory(place)
    if not directory.exists():
        return False
    remove_workspace(directory)
    return True


def approved_copy(contents: FolderContents) -> str:
    """A folder with exactly these files. It appears in one step, so one that exists is whole."""
    directory = _approval_directory(contents.place)
    listing = json.dumps(contents.digests, sort_keys=True)
    copy = directory / hashlib.sha256(listing.encode()).hexdigest()
    if copy.exists():
        return str(copy)
    with tempfile.TemporaryDirectory(dir=directory) as scratch:
        draft = Path(scratch, "copy")
        for path, content in contents.files.items():
            file = draft / path
            file.parent.mkdir(parents=True, exist_ok=True)
            replace_file(file, content, 0o666)
        try:
            draft.rename(copy)
        except OSError:
            if not copy.exists():  # Otherwise another sandbox was quicker.
                raise
    return str(copy)
