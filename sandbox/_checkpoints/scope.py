"""Which paths a checkpoint covers. It is saved with the checkpoint, so nothing done later can narrow or widen it."""

from collections.abc import Collection
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property

from .._workspace.operations import TEMPORARY_PREFIX
from .._workspace.patterns import Patterns
from .._workspace.rules import is_git_control

_BARE_CONTROL = {"head", "config", "config.worktree", "commondir", "hooks"}


class Reach(Enum):
    """How much of a directory is recorded."""

    UNIGNORED = 1  # what the ignore rules leave, and what is watched
    WATCHED = 2  # only what the host may run: the directory is ignored
    REPOSITORY = 3  # only hooks, configuration and links: the rest is the user's history
    ALL = 4


@dataclass
class Scope:
    include_ignored: bool
    protected_paths: list[str]
    protected_patterns: list[str]
    ignore_files: dict[str, str] = field(default_factory=dict)  # directory: the digest of its .gitignore
    repositories: dict[str, int] = field(default_factory=dict)  # the path and inode of each .git directory
    obstacles: list[str] = field(default_factory=list)  # otherwise left out, but in the way of a rollback
    left_out: dict[str, int] = field(default_factory=dict)  # what was there but not saved: a stamp of each
    small_ignored: list[str] = field(default_factory=list)  # files that are saved although they are ignored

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
    def _small_ignored(self) -> dict[str, set[str]]:
        by_directory: dict[str, set[str]] = {}
        for path in self.small_ignored:
            directory, _, name = path.rpartition("/")
            by_directory.setdefault(directory, set()).add(name)
        return by_directory

    def small_ignored_in(self, directory: str) -> Collection[str]:
        return self._small_ignored.get(directory, ())

    def watches(self, path: str, name: str, is_directory: bool, reach: Reach, in_bare_repository: bool) -> bool:
        """Whether this entry, with all below it, is recorded whatever the ignore rules say."""
        path, name = path.lower(), name.lower()
        if path in self._exact or name.startswith(TEMPORARY_PREFIX):  # a rollback that was killed leaves one
            return True
        if reach is Reach.REPOSITORY:
            return is_git_control(path)
        return (
            name == ".git"
            or (name == ".gitignore" and reach is Reach.UNIGNORED)
            or (in_bare_repository and name in _BARE_CONTROL)
            or bool(self._patterns.verdict(path, is_directory))
        )

    def is_users_repository(self, path: str, inode: int) -> bool:
        """A repository that appeared below the root since the checkpoint is a change like any other."""
        return path == ".git" or path in self.repositories or inode in self._inodes
