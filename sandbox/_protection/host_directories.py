"""What git's exchange learns about the host's directories, and does in them.

A work tree or git directory is an absolute path here, and a file's `path` is from the top of its work tree.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

from .._base.places import is_within
from .._git.config import Setting
from .._git.layout import Layout
from .._git.obeyed import obeyed_paths
from .._policy.sections import Filesystem
from .._trees.entry import Entry
from .._trees.read import load
from .._trees.write import write_path
from .._workspace.resolver import Root
from .._workspace.rules import BUILT_IN, PathRules
from .change_filter import ChangeFilter
from .check import Check, Finding
from .exchange.changes import SUBMODULE, Blob
from .exchange.directory import GitDirectory
from .exchange.gate import Gate, as_a_file
from .exchange.host import HostRepository
from .exchange.index import SkippedFiles
from .exchange.objects import copy_missing
from .exchange.repository import Exchange
from .exchange.skeleton import ALTERNATES, BORROWED
from .ledger import scope_of

_WorkTrees = Callable[[], Iterable[str]]  # One repository's work trees, which can come and go.


class HostDirectories:
    def __init__(
        self, change_filter: ChangeFilter, writable: list[str], exchanges: Callable[[], Iterable[Exchange]]
    ) -> None:
        """`writable` are the directories that commands can change."""
        self._filter = change_filter
        self._registry = change_filter.registry
        self._workspace = self._registry.workspace
        self._writable = writable
        self._exchanges = exchanges
        self.view: Path | None = None  # The folder of a private view, if the workspace is one.
        self.alias: str | None = None  # Another path at which commands see the workspace.
        self._checkout: str | None = None  # The work tree that the workspace is, or is a part of.
        if self._workspace != os.devnull and (repository := Layout().around(self._workspace)):
            self._checkout = repository.work_tree
        self._rules_by_work_tree: dict[str, PathRules] = {}

    @property
    def sends(self) -> bool:
        """False for a private view, whose commits come out only when they are applied."""
        return self.view is None

    def shares(self, work_tree: str) -> bool:
        """Whether commands work in this directory of the host."""
        return work_tree == self._checkout or self._is_writable(work_tree)

    def _is_writable(self, work_tree: str) -> bool:
        return any(is_within(work_tree, directory) for directory in self._writable)

    def seen_at(self, path: str) -> str:
        """Where commands see this absolute path of the host."""
        if self.alias and is_within(path, self._workspace):
            return self.alias + path.removeprefix(self._workspace)
        return path

    def _on_host(self, path: str) -> str:
        """The reverse of `seen_at`."""
        if self.alias and is_within(path, self.alias):
            return self._workspace + path.removeprefix(self.alias)
        return path

    def work_tree_of(self, git_directory: str) -> str | None:
        if work_tree := self._registry.work_tree_of(git_directory):
            return work_tree
        repository = Layout().of(git_directory)
        if repository.work_tree or repository.configuration.last("core.bare") == "true":
            return repository.work_tree
        return os.path.dirname(git_directory) if git_directory.endswith("/.git") else None

    def is_safe_place(self, git_directory: str, setting: Setting, value: str) -> bool:
        return self._filter.is_safe_place(git_directory, setting, value)

    def gate_for(self, host: HostRepository, git_directory: str, work_trees: Callable[[], Iterable[str]]) -> Gate:
        """Make the gate of the repository at `git_directory`, whose history `host` has."""
        protects = partial(self._is_protected_in_any, work_trees)
        on_host = partial(self._persons_versions, work_trees)
        names = partial(self._protected_prefixes, work_trees)
        gate = Gate(host, self._registry.ledger, protects, on_host, scope_of(git_directory), names)
        self._registry.gates[git_directory] = gate
        return gate

    def _protected_prefixes(self, work_trees: _WorkTrees) -> set[str]:
        """Only the first two levels are named, so that a large folder does not make a long command line."""
        protected: list[str] = []
        for tree in self._registry.trees:
            protected += [f"{tree.root}/{name}" for name in (*tree.rules.exact, *tree.originals)]
        paths = list(BUILT_IN)
        for work_tree in work_trees():
            prefix = f"{work_tree}/"
            paths += [absolute.removeprefix(prefix) for absolute in protected if absolute.startswith(prefix)]
        return {"/".join(path.split("/")[:2]) for path in paths}

    def _is_protected_in_any(self, work_trees: _WorkTrees, path: str) -> bool:
        return any(self._is_protected(work_tree, path) for work_tree in work_trees())

    def _is_protected(self, work_tree: str, path: str) -> bool:
        if found := self._registry.locate(f"{work_tree}/{path}"):
            tree, name = found
            # A hidden file counts too, since a command could uncover it by getting git to track it.
            return tree.rules.is_protected(name, False) or tree.rules.is_hidden(name, False)
        if work_tree == self._checkout:  # The rest of a checkout was granted only for reading.
            return True
        return self._rules_of(work_tree).is_protected(path, False)

    def _rules_of(self, work_tree: str) -> PathRules:
        """For a work tree that commands do not see. Their commits can still be checked out there."""
        if work_tree not in self._rules_by_work_tree:
            rules = PathRules(Filesystem(unprotect=self._registry.unprotected))
            self._rules_by_work_tree[work_tree] = rules
            layout = Layout()
            if repository := layout.at(work_tree):
                for obeyed in map(os.path.normpath, obeyed_paths(layout, repository)):
                    if obeyed.startswith(f"{work_tree}/"):
                        rules.protect(obeyed.removeprefix(f"{work_tree}/"))
        return self._rules_by_work_tree[work_tree]

    def _persons_versions(self, work_trees: _WorkTrees, path: str) -> Iterator[Entry | None]:
        """One for each work tree in which the path is protected or hidden. A hidden file counts as absent."""
        for work_tree in work_trees():
            if found := self._registry.locate(f"{work_tree}/{path}"):
                tree, name = found
                if tree.rules.is_protected(name, False):
                    yield tree.originals.get(name)
                elif tree.rules.is_hidden(name, False):
                    yield None

    def mounted_files(self, work_tree: str) -> SkippedFiles:
        """What git inside cannot write there: the files that have a mount, and all outside a granted subfolder."""
        mounted = (f"{tree.root}/{name}" for tree in self._registry.trees for name in tree.mounted_files())
        files = frozenset(file.removeprefix(f"{work_tree}/") for file in mounted if is_within(file, work_tree))
        if work_tree == self._checkout and not self._is_writable(work_tree):
            return SkippedFiles(files, os.path.relpath(self._workspace, work_tree))
        return SkippedFiles(files, None)

    def follow(
        self, work_tree: str, path: str, before: Blob | None, after: Blob | None, gate: Gate, check: Check
    ) -> None:
        """git inside has changed the index entry of a file that it cannot write. Write the file for it."""
        if any(blob and blob.mode == SUBMODULE for blob in (before, after)):
            return
        with closing(Root(work_tree)) as root:
            present = load(root, path)
            # A file may stand for two blobs: its exact content, and then that with other line ends.
            blobs = gate.blobs_of(present) if present else [None]
            if after in blobs:
                return
            if before not in blobs or not _can_be_brought_back(gate, path, present, before):
                result = "so it stays as it is, though git's index now has another version"
                check.findings.append(Finding(path, "kept", f"has changes of the person's, {result}"))
                return
            entry = as_a_file(gate.host, after, has_crlf=before != blobs[0]) if after else None
            if entry and entry.content is None:
                check.findings.append(Finding(path, "kept", "is too large to be written for git, and stays as it is"))
                return
            if found := self._registry.locate(f"{work_tree}/{path}"):
                tree, name = found
                tree.write_for_git(name, entry, check)
            else:
                write_path(root, path, entry)
            if entry:
                gate.note_brought(path, entry)

    def return_borrowed(self, repository: GitDirectory) -> None:
        """Give a clone its own copy of the objects that the repository it came from had only borrowed."""
        lines = os.fsdecode(repository.read(ALTERNATES) or b"").splitlines()
        lenders = {f"{each.host.files.path}/{BORROWED}/objects": each.host.files for each in self._exchanges()}
        kept = []
        for line in lines:
            store = self._on_host(os.path.normpath(line))
            if store in lenders:
                copy_missing(lenders[store], repository)
            else:
                kept.append(line)
        if kept != lines:
            content = os.fsencode("".join(f"{line}\n" for line in kept))
            repository.write(ALTERNATES, content or None)


def _can_be_brought_back(gate: Gate, path: str, present: Entry | None, blob: Blob | None) -> bool:
    """Only such a version is replaced. `blob` is what the index had for it."""
    if present is None or gate.was_brought(path, present):
        return True
    return blob is not None and gate.is_committed(path, blob)
