"""One checkout's index, compared entry by entry.

We keep three copies: the host's index, the inner one, and the base. git lists the entries of those copies, so it never
reads a file that a command can change under it. A small, plain one is read here instead, which saves starting git.

What comes out is only a path's mode and object. A file's times and git's flags never do, since with them a command
could hide a change from the person's `git status`. What goes in is the host's whole index, with the command's entries
that are still pending on top.
"""

import os
import re
import shutil
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..._git.index import plain_entries
from ..._git.program import Git, GitError
from ..._trees.watch import Stamp, settled_stamp, stamp
from .changes import SUBMODULE
from .directory import GitDirectory, LockedError
from .listings import Entries, changed_entries, entries_of, index_info, listing_of, nul_terminated

MAX_INDEX_BYTES = 1 << 30
_SMALL_INDEX_BYTES = 64 << 10  # Beyond about 700 entries, it is quicker to start git than to read them in Python.
_ALLOWED_MODES = (0o100644, 0o100755, 0o120000, SUBMODULE)
_SHARED_INDEX = re.compile(r"sharedindex\.[0-9a-f]{40,64}")
_EMPTY_BLOBS = (
    "e69de29bb2d1d6434b8b29ae775ad8c2e48c5391",
    "473a0f4c3be8a93681a267e3b1e9a7dcda1185436fe141f7749120a303721813",
)
_MAX_NAMED_PATHS = 100  # This bounds a command line, and the number of gits that one round starts.
# A copy that git writes must not depend on files beside it.
_SELF_CONTAINED = {"core.splitIndex": "false", "index.sparse": "false"}


class SkippedFiles(NamedTuple):
    """The files that git inside must skip, since it could not replace them. The host writes them instead."""

    files: frozenset[str] = frozenset()  # Each has a mount.
    subfolder: str | None = None  # If the workspace is a subfolder, all the rest of the checkout is skipped.

    @property
    def is_empty(self) -> bool:
        return not self.files and self.subfolder is None

    def covers(self, path: str) -> bool:
        if path in self.files:
            return True
        return self.subfolder is not None and not path.startswith(f"{self.subfolder}/")


class _Comparison(NamedTuple):
    inner_is_behind: bool  # The inner index lacks a change of the host's.
    pending: Entries  # the inner entries that have yet to come out


class _IndexCopy:
    """An index as it was when it was last read. If the index was missing, so is `file`."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self.listing: bytes | None = None  # git's list of the entries, once it has been asked for
        self._stamp: Stamp | None = None
        self._modified_ns = 0

    def read_if_changed(self, directory: GitDirectory) -> bytes | None:
        """The content of the directory's index, or None if this is a copy of it. A missing index is empty."""
        status = directory.status("index")
        if status is None:
            self._stamp = None
            self._modified_ns = 0
        elif stamp(status) == self._stamp:
            return None
        else:
            self._stamp = settled_stamp(status)
            self._modified_ns = status.st_mtime_ns
        content = directory.read("index", MAX_INDEX_BYTES) or b""
        copied = self.file.read_bytes() if self.file.exists() else b""
        return None if content == copied else content

    def replace(self, content: bytes) -> None:
        self.listing = None
        self.file.unlink(missing_ok=True)  # Another copy may be a hard link to it.
        if content:
            self.file.write_bytes(content)
            # git distrusts the entries that are as new as their index, so a copy must not look newer.
            os.utime(self.file, ns=(self._modified_ns, self._modified_ns))

    def link_to(self, other: "_IndexCopy") -> None:
        """Become the same as `other`. A hard link costs nothing, and later shows the sameness without a reading."""
        if self.is_same(other):
            self.listing = self.listing or other.listing
            other.listing = self.listing
            return
        self.listing = other.listing
        self._stamp = None
        if other.file.exists():
            scratch = self.file.with_suffix(".new")
            scratch.unlink(missing_ok=True)
            os.link(other.file, scratch)
            scratch.replace(self.file)
        else:
            self.file.unlink(missing_ok=True)

    def is_same(self, other: "_IndexCopy") -> bool:
        if self.file.exists() and other.file.exists():
            return self.file.samefile(other.file)
        return not self.file.exists() and not other.file.exists()


class IndexExchange:
    def __init__(
        self, host: GitDirectory, inner: GitDirectory, folder: Path, git: Git, empty_tree: str, object_format: str
    ) -> None:
        """`folder` is for the copies. `git` runs in the host's checkout, and the last two are that repository's."""
        self._host_directory = host
        self._inner_directory = inner
        self._folder = folder
        self._empty_tree = empty_tree
        self._object_format = object_format
        self.git = git
        self.quarantine: Mapping[str, str] = {}  # the variables with which git sees a command's trees
        folder.mkdir(parents=True, exist_ok=True)
        self._base = _IndexCopy(folder / "base")
        self._host = _IndexCopy(folder / "host")
        self._inner = _IndexCopy(folder / "inner")
        # Both sides had the same entries at the last reading. The marker saves the next opening from asking git.
        self._in_sync_marker = folder / "settled"
        self.is_in_sync = self._in_sync_marker.exists()
        self._inner_is_unreadable = False
        self._sent: Entries = {}  # since the base was last written

    def read_inner(self) -> None:
        self._read(self._inner, self._inner_directory)

    def read_host(self) -> None:
        self._read(self._host, self._host_directory)

    def _read(self, index: _IndexCopy, directory: GitDirectory) -> None:
        content = index.read_if_changed(directory)
        if content is None:
            return
        self.mark_out_of_sync()
        index.replace(content)
        for name in _shared_indexes(directory):
            if not (self._folder / name).exists():
                (self._folder / name).write_bytes(directory.read(name, MAX_INDEX_BYTES) or b"")

    def mark_out_of_sync(self) -> None:
        self.is_in_sync = False
        self._in_sync_marker.unlink(missing_ok=True)

    def forget_base(self) -> None:
        self.mark_out_of_sync()
        self._base.replace(b"")

    def _git_on(self, file: Path, *arguments: str, stdin: bytes = b"") -> bytes:
        """Run git with one of our copies as its index."""
        git = Git(self.git.program, self.git.directory, self.git.work_tree, self.git.settings | _SELF_CONTAINED)
        return git.read(*arguments, stdin=stdin, env={"GIT_INDEX_FILE": str(file), **self.quarantine})

    def _listing(self, index: _IndexCopy) -> bytes:
        if index.listing is None:
            index.listing = self._listing_without_git(index.file)
        if index.listing is None:
            index.listing = self._git_on(index.file, "ls-files", "--stage", "-z")
        return index.listing

    def _listing_without_git(self, file: Path) -> bytes | None:
        if not file.exists():
            return b""
        if file.stat().st_size > _SMALL_INDEX_BYTES:
            return None
        entries = plain_entries(file.read_bytes(), self._object_format)
        return None if entries is None else listing_of(entries)

    def _changes(self, old: _IndexCopy, new: _IndexCopy) -> Entries:
        if old.is_same(new):
            return {}
        return changed_entries(self._listing(old), self._listing(new))

    def _changes_by_commands(self) -> Entries:
        """An index that is missing or unreadable must not pass for an empty one, which would unstage every file."""
        self._inner_is_unreadable = not self._inner.file.exists()
        if self._inner_is_unreadable:
            return {}
        try:
            return self._changes(self._base, self._inner)
        except GitError:
            self._inner_is_unreadable = True
            return {}

    def outgoing(self) -> Entries:
        """What commands have changed, and the person has not."""
        if self.is_in_sync:
            return {}
        by_commands = self._changes_by_commands()
        if not by_commands:
            return {}
        by_person = self._changes(self._base, self._host)
        intended = self._intent_to_add(by_commands)
        outgoing = {}
        for path, stages in by_commands.items():
            if path in by_person or path in intended:
                continue
            if all(blob.mode in _ALLOWED_MODES for blob in stages.values()):
                outgoing[path] = stages
        return outgoing

    def _intent_to_add(self, entries: Entries) -> set[str]:
        """The paths that `git add -N` made. They are listed like empty files, and must not be committed as such."""
        if not any(blob.id in _EMPTY_BLOBS for stages in entries.values() for blob in stages.values()):
            return set()
        options = ("--cached", "--ita-invisible-in-index", "--name-only", "-z")
        listing = self._git_on(self._inner.file, "diff-index", *options, self._empty_tree)
        really_staged = set(os.fsdecode(listing).split("\0"))
        return {path for path, stages in entries.items() if 0 in stages and path not in really_staged}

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

    def bring_in(self, skipped: SkippedFiles, dropped: Collection[str], no_object: str, *, may_repair: bool) -> None:
        """Give the inner index the host's changes. At the `dropped` paths, the host's entries replace a command's.

        Raises LockedError if a command's git has the index, or if it is unreadable and may not be repaired yet.
        """
        if self.is_in_sync:
            return
        try:
            inner_is_behind, pending = self._compare(dropped)
            if self._inner_is_unreadable and not may_repair:
                raise LockedError("index")
            if inner_is_behind or self._inner_is_unreadable or self._not_yet_skipped(self._inner.file, skipped):
                pending = self._replace_inner(skipped, dropped, no_object)
        except LockedError:
            self._add_sent_to_base(no_object)
            raise
        finally:
            self._sent = {}
        self._base.link_to(self._host)
        if not pending:
            self.is_in_sync = True
            self._in_sync_marker.touch()

    def _add_sent_to_base(self, no_object: str) -> None:
        """The base cannot become the host's index yet. But what was sent must not later look like the person's."""
        if self._sent:
            self._git_on(self._base.file, "update-index", "-z", "--index-info", stdin=index_info(self._sent, no_object))
            self._base.listing = None

    def _compare(self, dropped: Collection[str]) -> _Comparison:
        with suppress(GitError):  # The next step finds out whether the inner index is the unreadable one.
            if self._inner.file.exists() and self._listing(self._inner) == self._listing(self._host):
                self._inner_is_unreadable = False
                return _Comparison(inner_is_behind=False, pending={})
        by_commands = self._changes_by_commands()
        if self._inner_is_unreadable:
            # A new repository has no index on either side, and needs no repair.
            self._inner_is_unreadable = self._host.file.exists() or self._inner.file.exists()
            return _Comparison(inner_is_behind=False, pending={})

        # What we sent is no change of the person's, so a command may have changed it again without a conflict.
        on_host = self._changes(self._base, self._host)
        by_person = {path for path, stages in on_host.items() if self._sent.get(path) != stages}
        differing = self._changes(self._host, self._inner)
        pending = {}
        for path, stages in differing.items():
            command_changed_it = path in by_commands or path in self._sent
            if command_changed_it and path not in by_person and path not in dropped:
                pending[path] = stages
        return _Comparison(inner_is_behind=len(pending) < len(differing), pending=pending)

    def _replace_inner(self, skipped: SkippedFiles, dropped: Collection[str], no_object: str) -> Entries:
        """Returns the entries that are still pending."""
        # The lock comes first, or a command that uses git without a pause would never let the host's changes in.
        with self._inner_directory.locked("index") as file:
            self.read_inner()
            pending = self._compare(dropped).pending
            built = self._build_index(pending, skipped, no_object)
            with open(built, "rb") as source:
                shutil.copyfileobj(source, file)
            file.flush()
            modified = built.stat().st_mtime_ns
            os.utime(file.fileno(), ns=(modified, modified))
        built.replace(self._inner.file)
        self._inner.listing = None if pending else self._host.listing
        return pending

    def _build_index(self, pending: Entries, skipped: SkippedFiles, no_object: str) -> Path:
        """A new file with the host's index, the pending entries on top, and the skip-worktree bits."""
        built = self._folder / "next"
        built.unlink(missing_ok=True)
        if self._host.file.exists():
            shutil.copy2(self._host.file, built)

        intended = self._intent_to_add(pending)
        # Even with no entries to add, this joins a split index into one file, or makes an empty one.
        if pending or _shared_indexes(self._host_directory) or not built.exists():
            staged = {path: stages for path, stages in pending.items() if path not in intended}
            options = ("--force-write-index", "-z", "--index-info")
            self._git_on(built, "update-index", *options, stdin=index_info(staged, no_object))
        for path in sorted(intended)[:_MAX_NAMED_PATHS]:
            with suppress(GitError):  # Its file has gone.
                self._git_on(built, "add", "--intent-to-add", "--force", "--", path)

        if paths := self._not_yet_skipped(built, skipped):
            self._git_on(built, "update-index", "--skip-worktree", "-z", "--stdin", stdin=nul_terminated(paths))
        return built

    def _not_yet_skipped(self, file: Path, skipped: SkippedFiles) -> list[str]:
        """The paths in an index that should have the skip-worktree bit, and lack it."""
        if skipped.is_empty:
            return []
        pathspec = sorted(skipped.files) if skipped.subfolder is None else []
        rows = os.fsdecode(self._git_on(file, "ls-files", "-t", "-z", "--", *pathspec)).split("\0")
        without_bit = (row.removeprefix("H ") for row in rows if row.startswith("H "))  # One with the bit has "S".
        return [path for path in without_bit if skipped.covers(path)]

    def tracked(self, paths: Collection[str]) -> set[str]:
        """Those of the paths that either side's index has."""
        found: set[str] = set()
        for index in (self._host, self._inner):
            if paths and index.file.exists():
                with suppress(GitError):  # An unreadable index is replaced in the next step.
                    found |= self._tracked_in(index.file, paths)
        return found

    def _tracked_in(self, file: Path, paths: Collection[str]) -> set[str]:
        listing = self._listing_without_git(file)
        if listing is None:
            listing = self._git_on(file, "ls-files", "--stage", "-z", "--", *paths)
        return {path for path, stages in entries_of(listing.split(b"\0"), paths).items() if stages}


def _shared_indexes(directory: GitDirectory) -> list[str]:
    """The files that hold the other part of a split index."""
    return [name for name in directory.entries() if _SHARED_INDEX.fullmatch(name)]
