"""Which paths a scan covers: those that git would see, and those that the host may run.

A checkpoint saves its scope. Later scans are compared under the same one, so a command that edits a `.gitignore`
can neither hide a change nor have a rollback delete files that were ignored.
"""

from collections.abc import Collection
from dataclasses import dataclass, field, fields
from enum import Enum
from functools import cached_property

from .._workspace.operations import TEMPORARY_PREFIX
from .._workspace.patterns import Patterns
from .._workspace.rules import is_git_control

_BARE_CONTROL = {"head", "config", "config.worktree", "commondir", "hooks"}


class Coverage(Enum):
    """How much of a directory is recorded."""

    UNIGNORED = 1  # what the ignore rules leave, and what the host may run
    IGNORED = 2  # only what the host may run, since the directory is ignored
    REPOSITORY = 3  # only hooks, configuration and links, since the rest is the person's history
    ALL = 4


@dataclass
class Scope:
    include_ignored: bool
    protected_paths: list[str]
    protected_patterns: list[str]
    excludes: list[str] = field(default_factory=list)  # the digests of the global ignore file and of `info/exclude`
    ignore_files: dict[str, str] = field(default_factory=dict)  # for each directory, the digest of its .gitignore
    repositories: dict[str, int] = field(default_factory=dict)  # the path and inode of each .git directory
    obstacles: list[str] = field(default_factory=list)  # otherwise left out, but in the way of a rollback
    left_out: dict[str, int] = field(default_factory=dict)  # what was there but not saved, with a stamp of each
    tracked_ignored: list[str] = field(default_factory=list)  # files that git tracks although they are ignored
    small_ignored: list[str] = field(default_factory=list)  # other ignored files that are saved

    def stored(self) -> dict[str, object]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @cached_property
    def _exact(self) -> set[str]:
        return {*self.protected_paths, *(path.lower() for path in self.obstacles)}

    @cached_property
    def _patterns(self) -> Patterns:
        return Patterns(self.protected_patterns, fold=True)

    @cached_property
    def _inodes(self) -> set[int]:
        return set(self.repositories.values())

    @cached_property
    def _exceptions(self) -> dict[str, set[str]]:
        by_directory: dict[str, set[str]] = {}
        for path in (*self.tracked_ignored, *self.small_ignored):
            directory, _, name = path.rpartition("/")
            by_directory.setdefault(directory, set()).add(name)
        return by_directory

    def saved_though_ignored(self, directory: str) -> Collection[str]:
        """The names of such files in one directory."""
        return self._exceptions.get(directory, ())

    def always_covers(self, path: str, is_directory: bool, coverage: Coverage, in_bare_repository: bool) -> bool:
        """Whether this entry, with all below it, is recorded whatever the ignore rules say."""
        path = path.lower()
        name = path.rpartition("/")[2]
        # A rollback that was killed leaves a temporary file, which the next one must find in order to remove it.
        if path in self._exact or name.startswith(TEMPORARY_PREFIX):
            return True
        if coverage is Coverage.REPOSITORY:
            return is_git_control(path)
        if name == ".git" or (name == ".gitignore" and coverage is Coverage.UNIGNORED):
            return True
        if in_bare_repository and name in _BARE_CONTROL:
            return True
        return bool(self._patterns.verdict(path, is_directory))

    def is_persons_repository(self, path: str, inode: int) -> bool:
        """A repository that appeared below the root since the checkpoint is a change like any other."""
        return path == ".git" or path in self.repositories or inode in self._inodes
