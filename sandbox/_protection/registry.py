"""What is known of all of one sandbox's protected trees, and of their repositories. Paths are absolute here."""

import os
import posixpath
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from .._base.places import is_within
from .._git.layout import Layout, Repository
from .._git.program import GitError
from .._trees.entry import Entry
from .._workspace.paths import ancestors_and_self, parent_of
from .._workspace.rules import PathRules
from .check import Check
from .exchange.gate import Gate, Provenance, blobs_of
from .ledger import Ledger, scope_of


class RegisteredTree(NamedTuple):
    """What other trees and git's exchange may use of a `ProtectedTree`."""

    root: str
    top: str
    rules: PathRules
    originals: Mapping[str, Entry]  # The paths are from `root`, here and in the two functions.
    mounted_files: Callable[[], Collection[str]]  # Those that have a shadow of their own, or a mask.
    write_for_git: Callable[[str, Entry | None, Check], None]


class Registry:
    def __init__(self, workspace: str, unprotected: tuple[str, ...] = ()) -> None:
        self.workspace = workspace
        self.unprotected = unprotected
        self.ledger = Ledger()
        self.trees: list[RegisteredTree] = []
        # A repository goes by its common directory, which its worktrees share.
        self.gates: dict[str, Gate] = {}
        self.repositories_with_protected_files: list[str] = []
        self._by_work_tree: dict[str, Repository] = {}
        self._tracked: dict[str, set[str] | None] = {}  # A work tree whose index cannot be read has None.

    def locate(self, path: str) -> tuple[RegisteredTree, str] | None:
        """The innermost tree that holds the path, and the path from that tree's root."""
        for tree in sorted(self.trees, key=lambda tree: -len(tree.top)):
            if is_within(path, tree.top):
                return tree, path.removeprefix(tree.root).lstrip("/")
        return None

    def protects_repository(self, git_directory: str) -> bool:
        """Whether a change to its settings and hooks would be noticed."""
        found = self.locate(f"{git_directory}/config")
        if found is None:
            return False
        tree, name = found
        return tree.rules.is_git_control(name)

    def set_repositories(self, repositories: list[Repository]) -> None:
        self._by_work_tree = {
            repository.work_tree: repository
            for repository in repositories
            if repository.work_tree and os.path.isdir(repository.git_directory)
        }
        folders = {folder for tree in self.trees for folder in _folders_above_protected_files(tree)}
        common_directories = dict.fromkeys(
            repository.common_directory
            for work_tree, repository in self._by_work_tree.items()
            if work_tree.lower() in folders
        )
        self.repositories_with_protected_files = list(filter(self.protects_repository, common_directories))

    def work_tree_of(self, git_directory: str) -> str | None:
        for work_tree, repository in self._by_work_tree.items():
            if repository.git_directory == git_directory:
                return work_tree
        return None

    def _work_tree_around(self, path: str) -> str | None:
        directory = posixpath.dirname(path)
        while directory != "/":
            if directory in self._by_work_tree:
                return directory
            directory = posixpath.dirname(directory)
        return None

    def gate_of(self, path: str) -> tuple[Gate, str] | None:
        """The gate that knows this file's history, and the file's path in its repository."""
        work_tree = self._work_tree_around(path)
        if work_tree is None:
            return None
        gate = self.gates.get(self._by_work_tree[work_tree].common_directory)
        if gate is None:
            return None
        return gate, path.removeprefix(f"{work_tree}/")

    def forget_indexes(self) -> None:
        """Have `is_tracked` read git's indexes again."""
        self._tracked.clear()

    def is_tracked(self, path: str) -> bool | None:
        """None if that cannot be told."""
        work_tree = self._work_tree_around(path)
        if work_tree is None:
            return None
        if work_tree not in self._tracked:
            self._tracked[work_tree] = _tracked_paths(self._by_work_tree[work_tree])
        tracked = self._tracked[work_tree]
        if tracked is None:
            return None
        return path.removeprefix(f"{work_tree}/") in tracked

    def is_tainted(self, path: str, entry: Entry) -> bool:
        """Whether a sandbox committed this version, and the person has not approved it."""
        if not self.ledger.exists:
            return False
        work_tree = self._work_tree_around(path)
        if work_tree is None:
            return False
        repository = self._by_work_tree[work_tree]
        scope = scope_of(repository.common_directory)
        name = path.removeprefix(f"{work_tree}/")
        return any(self.ledger.is_tainted(scope, blob.key(name)) for blob in blobs_of(entry, repository.object_format))

    def is_unknown_to_git(self, path: str, entry: Entry | None) -> bool:
        """Whether this is a file of a work tree whose content git does not have. If git fails, assume so."""
        found = self.gate_of(path)
        if found is None or entry is None or entry.text is None:
            return False
        gate, _ = found
        try:
            return not gate.is_stored(entry)
        except GitError:
            return True

    def is_old_version(self, path: str, entry: Entry | None) -> bool:
        """Whether this version is only further back in the person's history."""
        if entry is None or entry.text is None:
            return False
        found = self.gate_of(path)
        if found is None:
            return False
        gate, name = found
        try:
            return gate.provenance_of_file(name, entry) is Provenance.OLD
        except GitError:
            return False

    def is_git_running(self) -> bool:
        """Whether a git has locked one of the host's indexes."""
        return any(os.path.lexists(f"{each.git_directory}/index.lock") for each in self._by_work_tree.values())


def _tracked_paths(repository: Repository) -> set[str] | None:
    try:
        return {entry.path for entry in Layout().tracked(repository)}
    except ValueError:
        return None


def _folders_above_protected_files(tree: RegisteredTree) -> set[str]:
    """In small letters, as the rules keep their paths. git's own files do not count."""
    root = tree.root.lower()
    top = tree.top.lower()
    paths = (f"{root}/{name}" for name in tree.rules.exact if tree.rules.inside_git(name) is None)
    parents = {parent_of(path) for path in paths if is_within(path, top)}
    return {folder for parent in parents for folder in ancestors_and_self(parent)}
