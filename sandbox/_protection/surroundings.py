"""What git's exchange learns about the host's directories, and does in them. Paths are absolute here."""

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
from .exchange.changes import SUBMODULE, Blob
from .exchange.directory import GitDirectory
from .exchange.gate import Gate, as_a_file
from .exchange.host import HostRepository
from .exchange.index import Fence
from .exchange.objects import copy_missing
from .exchange.repository import ALTERNATES, BORROWED, Exchange
from .judge import Judge
from .ledger import scope_of
from .look import Finding, Look


class HostSurroundings:
    def __init__(self, judge: Judge, writable: list[str], exchanges: Callable[[], Iterable[Exchange]]) -> None:
        """`writable` are the places that commands can change."""
        self._judge, self._writable, self._exchanges = judge, writable, exchanges
        self.view: Path | None = None  # the folder of a private view, if the workspace is one
        self.alias: str | None = None  # another path at which commands see the workspace
        around = Layout().around(judge.workspace) if judge.workspace != os.devnull else None
        self._top = around and around.work_tree  # of the checkout that the workspace is, or is a part of
        self._outside: dict[str, PathRules] = {}

    @property
    def sends(self) -> bool:
        return self.view is None

    def shares(self, work_tree: str) -> bool:
        return work_tree == self._top or any(is_within(work_tree, place) for place in self._writable)

    def seen_at(self, path: str) -> str:
        if self.alias and is_within(path, self._judge.workspace):
            return self.alias + path.removeprefix(self._judge.workspace)
        return path

    def work_tree_of(self, git_directory: str) -> str | None:
        if found := self._judge.work_tree_of(git_directory):
            return found
        repository = Layout().of(git_directory)
        if repository.work_tree or repository.configuration.last("core.bare") == "true":
            return repository.work_tree
        return os.path.dirname(git_directory) if git_directory.endswith("/.git") else None

    def is_safe_place(self, git_directory: str, setting: Setting, value: str) -> bool:
        return self._judge.is_safe_place(git_directory, setting, value)

    def gate_for(self, host: HostRepository, git_directory: str, work_trees: Callable[[], Iterable[str]]) -> Gate:
        """Of the repository at `git_directory`, whose history `host` has."""
        protects, on_host = partial(self._protects, work_trees), partial(self._on_host, work_trees)
        names = partial(self._names, work_trees)
        gate = Gate(host, self._judge.ledger, protects, on_host, scope_of(git_directory), names)
        self._judge.gates[git_directory] = gate
        return gate

    def _names(self, work_trees: Callable[[], Iterable[str]]) -> set[str]:
        paths: list[str] = []
        for place in self._judge.places:
            paths += [f"{place.root}/{path}" for path in (*place.rules.exact, *place.originals)]
        tops = [f"{work_tree}/" for work_tree in work_trees()]
        below = (path.removeprefix(top) for top in tops for path in paths if path.startswith(top))
        # Only the first two levels are named, so that a large folder does not make a long command line.
        return {"/".join(path.split("/")[:2]) for path in (*BUILT_IN, *below)}

    def _protects(self, work_trees: Callable[[], Iterable[str]], path: str) -> bool:
        return any(self._is_protected(work_tree, path) for work_tree in work_trees())

    def _is_protected(self, work_tree: str, path: str) -> bool:
        if found := self._judge.locate(f"{work_tree}/{path}"):
            # Once git tracks a hidden file, it is no longer hidden.
            return found[0].rules.is_protected(found[1], False) or found[0].rules.is_hidden(found[1], False)
        if work_tree == self._top:  # The rest of a checkout was granted only for reading.
            return True
        return self._rules_outside(work_tree).is_protected(path, False)

    def _rules_outside(self, work_tree: str) -> PathRules:
        if work_tree not in self._outside:
            layout = Layout()
            self._outside[work_tree] = rules = PathRules(Filesystem(unprotect=self._judge.unprotected))
            repository = layout.at(work_tree)
            for path in map(os.path.normpath, obeyed_paths(layout, repository) if repository else ()):
                if path.startswith(f"{work_tree}/"):
                    rules.protect(path.removeprefix(f"{work_tree}/"))
        return self._outside[work_tree]

    def _on_host(self, work_trees: Callable[[], Iterable[str]], path: str) -> Iterator[Entry | None]:
        for work_tree in work_trees():
            found = self._judge.locate(f"{work_tree}/{path}")
            if found and found[0].rules.is_protected(found[1], False):
                yield found[0].originals.get(found[1])
            elif found and found[0].rules.is_hidden(found[1], False):
                yield None

    def fence(self, work_tree: str) -> Fence:
        shadowed = (f"{place.root}/{path}" for place in self._judge.places for path in place.shadowed())
        files = frozenset(path.removeprefix(f"{work_tree}/") for path in shadowed if is_within(path, work_tree))
        is_part = work_tree == self._top and not any(is_within(work_tree, place) for place in self._writable)
        return Fence(files, os.path.relpath(self._judge.workspace, work_tree) if is_part else None)

    def follow(
        self, work_tree: str, path: str, before: Blob | None, after: Blob | None, gate: Gate, look: Look
    ) -> None:
        if any(blob and blob.mode == SUBMODULE for blob in (before, after)):
            return
        with closing(Root(work_tree)) as root:
            present = load(root, path)
            blobs = gate.blobs_of(present) if present else [None]
            if after in blobs:
                return
            # Only a version that git can bring back is replaced.
            is_kept = present is None or gate.was_brought(path, present) or (before and gate.is_committed(path, before))
            if before not in blobs or not is_kept:
                message = (
                    "has changes of the person's, so it stays as it is, though git's index now has another version"
                )
                look.findings.append(Finding(path, "kept", message))
                return
            copy = after and as_a_file(gate.host, after, has_crlf=before != blobs[0])
            if copy and copy.content is None:
                look.findings.append(Finding(path, "kept", "is too large to be written for git, and stays as it is"))
                return
            if found := self._judge.locate(f"{work_tree}/{path}"):
                found[0].write(found[1], copy, look)
            else:
                write_path(root, path, copy)
            if copy:
                gate.note_brought(path, copy)

    def return_borrowed(self, repository: GitDirectory) -> None:
        lines = os.fsdecode(repository.read(ALTERNATES) or b"").splitlines()
        lenders = {f"{each.host.files.path}/{BORROWED}/objects": each.host.files for each in self._exchanges()}
        kept = []
        for line in lines:
            path = os.path.normpath(line)
            if self.alias and is_within(path, self.alias):
                path = self._judge.workspace + path.removeprefix(self.alias)
            if path in lenders:
                copy_missing(lenders[path], repository)
            else:
                kept.append(line)
        if kept != lines:
            repository.write(ALTERNATES, os.fsencode("".join(f"{line}\n" for line in kept)) or None)
