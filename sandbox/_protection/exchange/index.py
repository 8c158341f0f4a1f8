"""One checkout's index. What comes out is a path's mode and object, and never a file's times or git's flags.

git lists the entries, from copies of ours. What goes in is the host's own index, with a command's pending entries on
top.
"""

import os
import re
import shutil
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..._git.program import Git, GitError
from ..._trees.watch import Stamp, settled_stamp, stamp
from .changes import SUBMODULE, Blob
from .directory import GitDirectory, LockedError

_MAX_BYTES = 1 << 30
_MODES = (0o100644, 0o100755, 0o120000, SUBMODULE)
_SHARED = re.compile(r"sharedindex\.[0-9a-f]{40,64}")
_EMPTY_BLOBS = (
    "e69de29bb2d1d6434b8b29ae775ad8c2e48c5391",
    "473a0f4c3be8a93681a267e3b1e9a7dcda1185436fe141f7749120a303721813",
)
_BLOCK = 1 << 16
_MAX_NAMED_PATHS = 100
_ALONE = {"core.splitIndex": "false", "index.sparse": "false"}  # A copy must not depend on files beside it.

Stages = dict[int, Blob]  # Empty for a path that is not in the index. A conflict has the stages 1 to 3.
Entries = dict[str, Stages]


class Fence(NamedTuple):
    """The tracked files that git inside must leave alone, since it could not replace them. The host does that."""

    files: frozenset[str] = frozenset()  # each has a mount
    subfolder: str | None = None  # if the workspace is one, all the rest of the checkout

    def covers(self, path: str) -> bool:
        return path in self.files or (self.subfolder is not None and not path.startswith(f"{self.subfolder}/"))


class _Copy:
    """An index as it was when it was last read."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self.listing: bytes | None = None
        self._stamp: Stamp | None = None
        self._time = 0

    def differs(self, directory: GitDirectory) -> bytes | None:
        """The index's content, unless this is a copy of it. A missing one is empty."""
        status = directory.status("index")
        if status and stamp(status) == self._stamp:
            return None
        self._stamp = status and settled_stamp(status)
        self._time = status.st_mtime_ns if status else 0
        content = directory.read("index", _MAX_BYTES) or b""
        return None if content == (self.file.read_bytes() if self.file.exists() else b"") else content

    def replace(self, content: bytes) -> None:
        self.listing = None
        self.file.unlink(missing_ok=True)  # It may have a second name.
        if content:
            self.file.write_bytes(content)
            # git distrusts the entries that are as new as their index, so a copy must not look newer.
            os.utime(self.file, ns=(self._time, self._time))

    def become(self, other: "_Copy") -> None:
        if self.is_same(other):
            self.listing = other.listing = self.listing or other.listing
            return
        self.listing, self._stamp = other.listing, None
        if other.file.exists():
            (scratch := self.file.with_suffix(".new")).unlink(missing_ok=True)
            os.link(other.file, scratch)
            scratch.replace(self.file)
        else:
            self.file.unlink(missing_ok=True)

    def is_same(self, other: "_Copy") -> bool:
        if self.file.exists() and other.file.exists():
            return self.file.samefile(other.file)
        return self.file.exists() == other.file.exists()


class IndexExchange:
    def __init__(self, host: GitDirectory, inner: GitDirectory, folder: Path, git: Git) -> None:
        self._host_directory, self._inner_directory, self._folder = host, inner, folder
        self.git = git  # of the host's checkout
        self.quarantine: Mapping[str, str] = {}  # the variables with which git sees a command's trees
        folder.mkdir(parents=True, exist_ok=True)
        self._base, self._host, self._inner = (_Copy(folder / name) for name in ("base", "host", "inner"))
        self._marker = folder / "settled"
        self.is_settled = self._marker.exists()  # Both sides have the same entries, as of the last reading.
        self._is_unreadable = False
        self._sent: Entries = {}

    def read_inner(self) -> None:
        self._read(self._inner, self._inner_directory)

    def read_host(self) -> None:
        self._read(self._host, self._host_directory)

    def _read(self, copy: _Copy, directory: GitDirectory) -> None:
        if (content := copy.differs(directory)) is None:
            return
        self.unsettle()
        copy.replace(content)
        for name in self._shared_files(directory):
            if not (self._folder / name).exists():
                (self._folder / name).write_bytes(directory.read(name, _MAX_BYTES) or b"")

    @staticmethod
    def _shared_files(directory: GitDirectory) -> list[str]:
        """The other part of a split index."""
        return [name for name in directory.entries() if _SHARED.fullmatch(name)]

    def unsettle(self) -> None:
        self.is_settled = False
        self._marker.unlink(missing_ok=True)

    def forget_base(self) -> None:
        self.unsettle()
        self._base.replace(b"")

    def _on(self, file: Path, *arguments: str, stdin: bytes = b"") -> bytes:
        git = Git(self.git.program, self.git.directory, self.git.work_tree, self.git.settings | _ALONE)
        return git.read(*arguments, stdin=stdin, env={"GIT_INDEX_FILE": str(file), **self.quarantine})

    def _listing(self, copy: _Copy) -> bytes:
        if copy.listing is None:
            copy.listing = self._on(copy.file, "ls-files", "--stage", "-z") if copy.file.exists() else b""
        return copy.listing

    def _changes(self, old: _Copy, new: _Copy) -> Entries:
        return {} if old.is_same(new) else changes(self._listing(old), self._listing(new))

    def _commands_changes(self) -> Entries:
        """An index that is missing or unreadable is replaced by the host's, and does not pass for an empty one."""
        self._is_unreadable = not self._inner.file.exists()
        try:
            return {} if self._is_unreadable else self._changes(self._base, self._inner)
        except GitError:
            self._is_unreadable = True
            return {}

    def outgoing(self) -> Entries:
        """What commands have changed, and the person has not."""
        if self.is_settled or not (ours := self._commands_changes()):
            return {}
        theirs = self._changes(self._base, self._host)
        announced = self._announced(ours)
        return {
            path: stages
            for path, stages in ours.items()
            if path not in theirs and path not in announced and all(blob.mode in _MODES for blob in stages.values())
        }

    def _announced(self, entries: Entries) -> set[str]:
        """`git add -N` makes an entry that looks like an empty file, and must not be committed as one."""
        if not any(blob.id in _EMPTY_BLOBS for stages in entries.values() for blob in stages.values()):
            return set()
        tree = self.git.read("hash-object", "-t", "tree", "--stdin").decode().strip()
        staged = self._on(
            self._inner.file, "diff-index", "--cached", "--ita-invisible-in-index", "--name-only", "-z", tree
        )
        return {path for path, stages in entries.items() if 0 in stages} - set(os.fsdecode(staged).split("\0"))

    def on_host(self, paths: Collection[str]) -> Entries:
        return entries_of(self._listing(self._host).split(b"\0"), paths)

    def send(self, entries: Entries, no_object: str) -> None:
        """Raises GitError if the host's index is locked."""
        self.git.write("update-index", "-z", "--index-info", stdin=index_info(entries, no_object))
        self._sent |= entries

    def refresh(self, entries: Entries) -> None:
        """Have git note the files' times. Without them it takes each for changed, and refuses to abort a merge."""
        paths = [path for path, stages in entries.items() if 0 in stages and stages[0].mode != SUBMODULE]
        with suppress(GitError):  # The person's next `git status` does it too.
            if len(paths) > _MAX_NAMED_PATHS:
                self.git.write("update-index", "-q", "--ignore-submodules", "--unmerged", "--refresh")
            elif paths:
                self.git.write("add", "--refresh", "--", *paths)

    def bring_in(self, fence: Fence, dropped: Collection[str], no_object: str, *, may_repair: bool) -> None:
        """Raises LockedError if a command's git has the index. `dropped` are entries that the host's replace."""
        if self.is_settled:
            return
        try:
            differing, pending = self._differences(dropped)
            if self._is_unreadable and not may_repair:
                raise LockedError("index")
            if differing or self._is_unreadable or not self._is_fenced(fence):
                pending = self._replace_inner(fence, dropped, no_object)
        except LockedError:
            # The base cannot become the host's index yet, but it must know what was sent.
            if self._sent:
                self._on(self._base.file, "update-index", "-z", "--index-info", stdin=index_info(self._sent, no_object))
                self._base.listing = None
            raise
        finally:
            self._sent = {}
        self._base.become(self._host)
        if not pending:
            self.is_settled = True
            self._marker.touch()

    def _differences(self, dropped: Collection[str]) -> tuple[bool, Entries]:
        """Whether the inner index lacks a change of the host's, and which of its own entries are still to come out."""
        with suppress(GitError):
            if self._inner.file.exists() and self._listing(self._inner) == self._listing(self._host):
                self._is_unreadable = False
                return False, {}
        ours = self._commands_changes()
        if self._is_unreadable:
            self._is_unreadable = self._host.file.exists() or self._inner.file.exists()
            return False, {}
        theirs = self._changes(self._base, self._host)
        # What a command changed again after it was sent is no conflict.
        persons = {path for path, stages in theirs.items() if self._sent.get(path) != stages}
        different = self._changes(self._host, self._inner)
        pending = {
            path: stages
            for path, stages in different.items()
            if (path in ours or path in self._sent) and path not in persons and path not in dropped
        }
        return len(pending) < len(different), pending

    def _replace_inner(self, fence: Fence, dropped: Collection[str], no_object: str) -> Entries:
        # The lock comes first, or a command that uses git without a pause would never let the host's changes in.
        with self._inner_directory.locked("index") as file:
            self.read_inner()
            pending = self._differences(dropped)[1]
            (scratch := self._folder / "next").unlink(missing_ok=True)
            if self._host.file.exists():
                shutil.copy2(self._host.file, scratch)
            announced = self._announced(pending)
            if pending or self._shared_files(self._host_directory) or not scratch.exists():
                staged = {path: stages for path, stages in pending.items() if path not in announced}
                options = ("--force-write-index", "-z", "--index-info")
                self._on(scratch, "update-index", *options, stdin=index_info(staged, no_object))
            for path in sorted(announced)[:_MAX_NAMED_PATHS]:
                with suppress(GitError):  # Its file has gone.
                    self._on(scratch, "add", "--intent-to-add", "--force", "--", path)
            if unfenced := self._unfenced(scratch, fence):
                self._on(
                    scratch, "update-index", "--skip-worktree", "-z", "--stdin", stdin=b"\0".join([*unfenced, b""])
                )
            with open(scratch, "rb") as source:
                shutil.copyfileobj(source, file)
            file.flush()
            modified = scratch.stat().st_mtime_ns
            os.utime(file.fileno(), ns=(modified, modified))
        scratch.replace(self._inner.file)
        self._inner.listing = None if pending else self._host.listing
        return pending

    def _is_fenced(self, fence: Fence) -> bool:
        return not self._unfenced(self._inner.file, fence)

    def _unfenced(self, file: Path, fence: Fence) -> list[bytes]:
        """The tracked files within the fence that git has not been told to leave alone."""
        if fence == Fence():
            return []
        paths = sorted(fence.files) if fence.subfolder is None else []
        rows = self._on(file, "ls-files", "-t", "-z", "--", *paths).split(b"\0")
        return [row[2:] for row in rows if row.startswith(b"H ") and fence.covers(os.fsdecode(row[2:]))]

    def tracked(self, paths: Collection[str]) -> set[str]:
        """Those of them that either side's index has."""
        found: set[str] = set()
        for copy in (self._host, self._inner):
            if paths and copy.file.exists():
                with suppress(GitError):
                    found.update(os.fsdecode(self._on(copy.file, "ls-files", "-z", "--", *paths)).split("\0"))
        return found.intersection(paths)


def changes(old: bytes, new: bytes) -> Entries:
    """The new entries of each path that differs between two listings."""
    if old == new:
        return {}
    old, new = _without_common_ends(old, new)
    new_rows = new.split(b"\0")
    rows = set(old.split(b"\0")).symmetric_difference(new_rows)
    return entries_of(new_rows, {os.fsdecode(row.partition(b"\t")[2]) for row in rows if row})


def _without_common_ends(old: bytes, new: bytes) -> tuple[bytes, bytes]:
    """Most commits change a few neighbouring files, and comparing blocks is far quicker than comparing rows."""
    shorter = min(len(old), len(new))
    start = 0
    while start + _BLOCK <= shorter and old[start : start + _BLOCK] == new[start : start + _BLOCK]:
        start += _BLOCK
    tail = 0
    while (
        start + tail + _BLOCK <= shorter and old[-tail - _BLOCK : -tail or None] == new[-tail - _BLOCK : -tail or None]
    ):
        tail += _BLOCK
    # One block more is kept at each end, so that all the stages of a conflict stay together.
    start = old.rfind(b"\0", 0, max(start - _BLOCK, 0)) + 1
    tail = max(tail - _BLOCK, 0)
    tail = len(old) - old.find(b"\0", len(old) - tail) - 1 if tail else 0
    return old[start : len(old) - tail], new[start : len(new) - tail]


def entries_of(rows: list[bytes], paths: Collection[str]) -> Entries:
    wanted = {os.fsencode(path): path for path in paths}
    found: Entries = {path: {} for path in paths}
    for row in rows:
        head, _, path = row.partition(b"\t")
        if path in wanted:
            mode, name, stage = head.split()
            found[wanted[path]][int(stage)] = Blob(int(mode, 8), name.decode())
    return found


def index_info(entries: Entries, no_object: str) -> bytes:
    rows = []
    for path, stages in entries.items():
        if 0 not in stages:  # An entry of stage 0 replaces all the others by itself.
            rows.append(f"0 {no_object}\t{path}\0")
        rows += [f"{blob.mode:o} {blob.id} {stage}\t{path}\0" for stage, blob in stages.items()]
    return os.fsencode("".join(rows))
