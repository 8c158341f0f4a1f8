"""Decides how much of a command's change to a protected path may reach the host. Paths are absolute here."""

import os
import posixpath
import re
import stat
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from .._base.places import is_within
from .._git.config import Setting
from .._git.layout import Layout, Repository
from .._git.program import GitError
from .._trees.entry import Entry
from .._workspace.paths import ancestors
from .._workspace.rules import PathRules
from . import inert
from .exchange.gate import Gate, Standing, blobs_of
from .exchange.unfinished import without_programs
from .ledger import Ledger, scope_of
from .look import Look

# A branch of a submodule may be named `config` or `hooks/x`. With such content, that file does nothing.
_REFERENCE = re.compile(rb"[0-9a-f]{40,64}\n|(?:[0-9a-f]{40,64} [0-9a-f]{40,64} [^\n]*\n)*+")
_POINTER = re.compile(rb"gitdir: ((?:\.\./)*|/)((?:(?!\.\./)[^\0\r\n/]+/)*[^\0\r\n/]+)\n?")


class Place(NamedTuple):
    """A guarded tree."""

    root: str
    top: str
    rules: PathRules
    originals: Mapping[str, Entry]  # by the path from `root`
    shadowed: Callable[[], Collection[str]] = tuple  # the files that have a shadow of their own, or a mask
    write: Callable[[str, Entry | None, Look], None] = lambda path, copy, look: None  # for git, which cannot


class Judge:
    def __init__(self, workspace: str, writable: list[str], unprotected: tuple[str, ...] = ()) -> None:
        self.workspace, self._writable, self.unprotected = workspace, writable, unprotected
        self.ledger = Ledger()
        self.places: list[Place] = []
        self.gates: dict[str, Gate] = {}  # by common directory
        self.obeyed: list[str] = []  # the common directories of the work trees that hold protected paths
        self._work_trees: dict[str, Repository] = {}
        self._born: set[str] = set()  # the configuration files of repositories that commands are making
        self._adopted: dict[str, Entry | None] = {}  # the last version that a command has brought to each path
        self._indexes: dict[str, set[str] | None] = {}

    def locate(self, path: str) -> tuple[Place, str] | None:
        for place in sorted(self.places, key=lambda place: -len(place.top)):
            if is_within(path, place.top):
                return place, path[len(place.root) :].lstrip("/")
        return None

    def guards(self, git_directory: str) -> bool:
        found = self.locate(f"{git_directory}/config")
        return bool(found and found[0].rules.is_git_control(found[1]))

    def meet(self, repositories: list[Repository]) -> None:
        self._work_trees = {
            each.work_tree: each for each in repositories if each.work_tree and os.path.isdir(each.git_directory)
        }
        folders = {folder for place in self.places for folder in self._protected_folders(place)}
        commons = (each.common_directory for top, each in self._work_trees.items() if top.lower() in folders)
        self.obeyed = [common for common in dict.fromkeys(commons) if self.guards(common)]

    @staticmethod
    def _protected_folders(place: Place) -> set[str]:
        """Each folder that has a protected path of a work tree below it, in small letters."""
        paths = (f"{place.root.lower()}/{path}" for path in place.rules.exact if place.rules.inside_git(path) is None)
        return {folder for path in paths if is_within(path, place.top.lower()) for folder in ancestors(path)}

    def work_tree_of(self, git_directory: str) -> str | None:
        return next((top for top, each in self._work_trees.items() if each.git_directory == git_directory), None)

    def _repository_of(self, path: str) -> tuple[Repository, str] | None:
        """The one whose work tree holds `path`, and the path from its top."""
        top = path
        while (top := posixpath.dirname(top)) != "/":
            if repository := self._work_trees.get(top):
                return repository, path[len(top) + 1 :]
        return None

    def _gate_of(self, path: str) -> tuple[Gate, str] | None:
        found = self._repository_of(path)
        gate = found and self.gates.get(found[0].common_directory)
        return (gate, found[1]) if found and gate else None

    def forget_indexes(self) -> None:
        self._indexes.clear()

    def is_tracked(self, path: str) -> bool | None:
        """None if that cannot be told."""
        top = path
        while (top := posixpath.dirname(top)) not in self._work_trees:
            if top == "/":
                return None
        if top not in self._indexes:
            self._indexes[top] = None
            with suppress(ValueError):
                self._indexes[top] = {entry.path for entry in Layout().tracked(self._work_trees[top])}
        return None if (paths := self._indexes[top]) is None else path[len(top) + 1 :] in paths

    def is_tainted(self, path: str, copy: Entry) -> bool:
        if not self.ledger.exists or (found := self._repository_of(path)) is None:
            return False
        repository, name = found
        scope = scope_of(repository.common_directory)
        return any(self.ledger.is_tainted(scope, blob.key(name)) for blob in blobs_of(copy, repository.object_format))

    def admit(self, path: str, before: Entry | None, now: Entry | None) -> Entry | None:
        """What may stand at `path`: `now`, or `before`, or git's configuration with only the harmless changes."""
        if (found := self.locate(path)) is None:
            return before
        rules, name = found[0].rules, found[1]
        if now and now.is_directory and (before is None or before.is_directory):
            return before or now  # what it holds is judged in turn
        if now is None and (before is None or before.is_directory):
            return None
        if any(each and (each.content is None or rules.is_fixed(name, each.is_directory)) for each in (before, now)):
            return before
        if rules.is_git_control(name):
            return self._admit_git_control(path, before, now)
        if rules.inside_git(name) == "":
            return now if self._is_harmless_pointer(path, before, now) else before
        work_tree = rules.sole_work_tree(name)
        if now is None and work_tree and not os.path.lexists(f"{found[0].root}/{work_tree}/.git"):
            return None  # with its whole work tree
        if rules.inside_git(name) is None and self._is_persons(path, before, now):
            return now
        return before

    def _admit_git_control(self, path: str, before: Entry | None, now: Entry | None) -> Entry | None:
        directory, _, name = path.rpartition("/")
        if name in ("git-rebase-todo", "alternates"):
            return (
                self._admit_steps(before, now) if name == "git-rebase-todo" else self._admit_stores(path, before, now)
            )
        if now is None and not os.path.lexists(f"{directory.partition('/hooks/')[0].removesuffix('/hooks')}/HEAD"):
            return None  # with the whole repository, of which the caller keeps a copy
        if before and before.text is None:
            return before
        if re.search("/(refs|logs)/", path) and all(_is_reference(each) for each in (before, now) if each):
            return now
        if now is None or now.text is None or now.mode & 0o002 > (before.mode if before else 0) & 0o002:
            return before
        if name == "commondir":
            is_usual = now.text == b"../..\n" and posixpath.dirname(directory).endswith("/worktrees")
            return now if is_usual and not before and self.guards(posixpath.normpath(f"{directory}/../..")) else before
        if name not in ("config", "config.worktree") or now.mode & 0o111 > (before.mode if before else 0) & 0o111:
            return before
        if before is None and name == "config":
            self._born.add(path)
        is_sandboxs = path in self._born or self.ledger.was_made(directory.partition("/modules/")[0])
        is_safe = partial(self.is_safe_place, directory)
        content = inert.harmless_part(before and before.content, now.text, is_sandboxs, is_safe)
        return now if content == now.text else before if content is None else Entry.of((before or now).mode, content)

    @staticmethod
    def _admit_steps(before: Entry | None, now: Entry | None) -> Entry | None:
        """Of a rebase that has stopped. The person's `git rebase --continue` would run its `exec` lines."""
        if now is None or now.text is None:
            return now and before
        persons = os.fsdecode((before and before.text) or b"")
        return Entry.of(now.mode, os.fsencode(without_programs(os.fsdecode(now.text), persons)))

    def _admit_stores(self, path: str, before: Entry | None, now: Entry | None) -> Entry | None:
        """The further places in which git looks for objects. Those of the host's other repositories stay closed."""
        if now is None or now.text is None:
            return now and before
        known = os.fsdecode((before and before.text) or b"").splitlines()
        added = [line for line in os.fsdecode(now.text).split("\n") if line and line not in known]
        stores = (os.path.realpath(posixpath.join(posixpath.dirname(path), "..", line)) for line in added)
        is_plain = all(line.isprintable() and not line.startswith('"') for line in added)
        is_inside = is_plain and all(store.endswith("/objects") and self.guards(store[:-8]) for store in stores)
        return now if is_inside else before

    def is_inert(self, path: str, copy: Entry) -> bool:
        """Whether a command could have made this file of a git directory."""
        was_born = path in self._born
        is_inert = copy.is_directory or self.admit(path, None, copy) == copy
        if not was_born:
            self._born.discard(path)
        return is_inert

    def is_inert_configuration(self, directory: str, content: bytes) -> bool:
        return inert.harmless_part(None, content, True, partial(self.is_safe_place, directory)) == content

    def is_safe_place(self, git_directory: str, setting: Setting, value: str) -> bool:
        if setting.kind == "core.worktree":  # a submodule's, whose files git would write there
            found = self.locate(os.path.realpath(posixpath.join(git_directory, value)))
            if found is None or "/modules/" not in git_directory or not found[1]:
                return False
            rules, name = found[0].rules, found[1]
            return not (rules.is_protected(name, True) or rules.inside_git(name) is not None or name.startswith("."))
        # Every repository in the workspace is guarded, but not every one in a granted path.
        target = os.path.realpath(posixpath.join(posixpath.dirname(git_directory), value))
        if is_within(target, self.workspace) or not any(is_within(target, each) for each in self._writable):
            return True
        return os.path.isdir(target) and (self.guards(target) or os.path.isdir(f"{target}/.git"))

    def _is_harmless_pointer(self, path: str, before: Entry | None, now: Entry | None) -> bool:
        """A `.git` file must name a directory whose own configuration is guarded."""
        if any(each and each.text is None for each in (before, now)):
            return False
        if posixpath.dirname(path) == self.workspace and before:
            return False
        if now is None or not now.text:
            return True
        found = _POINTER.fullmatch(now.text)
        target = found and posixpath.join(posixpath.dirname(path), os.fsdecode(found[1] + found[2]))
        return bool(target and self.guards(posixpath.normpath(target)) and self.guards(os.path.realpath(target)))

    def _is_persons(self, path: str, before: Entry | None, now: Entry | None) -> bool:
        if (found := self._gate_of(path)) is None:
            return False
        gate, name = found
        try:
            if now is None or now.is_directory:
                if before is None or not gate.is_stored(before):
                    return False
                is_dropped = self.is_tracked(path) is False and gate.standing(name, None) is not Standing.NEW
                return is_dropped or gate.was_brought(name, before)
            return self._is_plain(path, now) and gate.standing_of_file(name, now) is not Standing.NEW
        except GitError:
            return False

    def _is_plain(self, path: str, copy: Entry) -> bool:
        """A regular file, or a link to something that a command cannot have written."""
        if not stat.S_ISLNK(copy.mode):
            return stat.S_ISREG(copy.mode)
        target = os.path.realpath(posixpath.join(posixpath.dirname(path), os.fsdecode(copy.content or b"")))
        found = self.locate(target)
        return found is None or found[0].rules.is_protected(found[1], os.path.isdir(target))

    def would_lose(self, path: str, before: Entry | None) -> bool:
        """Whether git has no copy of the person's version of a file of a work tree."""
        found = self._gate_of(path)
        try:
            return bool(before and before.text is not None and found and not found[0].is_stored(before))
        except GitError:
            return True

    def is_old(self, path: str, copy: Entry | None) -> bool:
        """Whether this version is only further back in the person's history."""
        found = self._gate_of(path) if copy and copy.text is not None else None
        with suppress(GitError):
            return bool(found and found[0].standing_of_file(found[1], copy) is Standing.OLD)
        return False

    def give_way(self, path: str, before: Entry | None, now: Entry | None) -> bool:
        """The person's version is about to be replaced. Returns whether it needs a copy, being nowhere else."""
        try:
            needs_copy = self._needs_copy(path, before, now)
        except GitError:
            needs_copy = True
        self._adopted[path] = now
        return needs_copy

    def _needs_copy(self, path: str, before: Entry | None, now: Entry | None) -> bool:
        found = self.locate(path)
        if found and found[0].rules.inside_git(found[1]) is not None:
            return bool(before and not os.path.lexists(path) and not self.is_inert(path, before))
        history = self._gate_of(path)
        if before is None and now and history:
            history[0].note_brought(history[1], now)
        if before is None or before.is_directory:
            return False
        if history is None:
            return True
        gate, name = history
        # An object alone is no copy: `git add` makes one, and nothing leads to it once the index has moved on.
        is_committed = any(gate.is_committed(name, blob) for blob in gate.blobs_of(before))
        if not self.is_tainted(path, before):
            for blob in gate.blobs_of(before):
                gate.approve(name, blob)  # `git stash pop` may bring it back
        return not is_committed and before != self._adopted.get(path)

    def git_is_at_work(self) -> bool:
        return any(os.path.lexists(f"{each.git_directory}/index.lock") for each in self._work_trees.values())


def _is_reference(copy: Entry) -> bool:
    return copy.text is not None and not copy.mode & 0o111 and bool(_REFERENCE.fullmatch(copy.text))
