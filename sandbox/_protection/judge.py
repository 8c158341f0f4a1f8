"""Decides how much of a command's change to a protected path may reach the host. Paths are absolute here."""

import os
import posixpath
import re
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from .._base.places import is_within
from .._git.config import Setting
from .._git.layout import Layout, Repository
from .._policy.sections import Filesystem
from .._workspace.rules import PathRules, names_commits
from . import inert
from .authorship import Authorship, scope_of
from .copies import Copy
from .ledger import Ledger

# A branch of a submodule may be named `config` or `hooks/x`. With such content, that file does nothing.
_REFERENCE = re.compile(rb"[0-9a-f]{40,64}\n|(?:[0-9a-f]{40,64} [0-9a-f]{40,64} [^\n]*\n)*+")
_POINTER = re.compile(rb"gitdir: ((?:\.\./)*|/)((?:(?!\.\./)[^\0\r\n/]+/)*[^\0\r\n/]+)\n?")


class Place(NamedTuple):
    """A guarded tree."""

    root: str
    top: str
    rules: PathRules
    originals: Mapping[str, Copy]  # by the path from `root`


class Judge:
    def __init__(self, workspace: str, writable: list[str]) -> None:
        self.workspace, self._writable = workspace, writable
        self.ledger = Ledger()
        self.places: list[Place] = []
        self.authorships: dict[str, Authorship] = {}  # by common directory
        self._work_trees: dict[str, Repository] = {}
        self._scopes: dict[str, str] = {}
        self._born: set[str] = set()  # the configuration files of repositories that commands are making
        self._indexes: dict[str, set[str] | None] = {}

    def _locate(self, path: str) -> tuple[Place, str] | None:
        for place in sorted(self.places, key=lambda place: -len(place.top)):
            if is_within(path, place.top):
                return place, path[len(place.root) :].lstrip("/")
        return None

    def guards(self, git_directory: str) -> bool:
        found = self._locate(f"{git_directory}/config")
        return bool(found and found[0].rules.is_git_control(found[1]))

    def meet(self, repositories: list[Repository]) -> list[Authorship]:
        """Returns the repositories whose history now matters, and did not before. Tell them their references."""
        self._work_trees = {
            each.work_tree: each for each in repositories if each.work_tree and os.path.isdir(each.git_directory)
        }
        fresh, paths = [], self._obeyed_paths()
        for top, repository in self._work_trees.items():
            common = repository.common_directory
            below = [path[len(top.lower()) + 1 :] for path in paths if path.startswith(f"{top.lower()}/")]
            if not below or not self.guards(common):
                continue
            if self._scopes.get(common) != scope_of(common):
                self._scopes[common] = scope_of(common)
                on_host = partial(self._on_host, common)
                fresh.append(Authorship(Layout(), repository, self.ledger, PathRules(Filesystem()), on_host))
                self.authorships[common] = fresh[-1]
            for path in below:
                self.authorships[common].rules.protect(path)
        return fresh

    def _obeyed_paths(self) -> list[str]:
        return [
            f"{place.root.lower()}/{path}"
            for place in self.places
            for path in place.rules.exact
            if place.rules.inside_git(path) is None and is_within(f"{place.root.lower()}/{path}", place.top.lower())
        ]

    def _on_host(self, common: str, path: str) -> Iterator[Copy]:
        for top, repository in self._work_trees.items():
            found = self._locate(f"{top}/{path}") if repository.common_directory == common else None
            if found and (copy := found[0].originals.get(found[1])):
                yield copy

    def history_of(self, path: str) -> tuple[Authorship, str, Repository] | None:
        """The repository whose work tree holds `path`, and the path from its top."""
        top = path
        while (top := posixpath.dirname(top)) != "/":
            if repository := self._work_trees.get(top):
                authorship = self.authorships.get(repository.common_directory)
                return (authorship, path[len(top) + 1 :], repository) if authorship else None
        return None

    def listener(self, path: str) -> Callable[..., None] | None:
        """What must be told the content of this file of a git directory, if it is a reference or an index."""
        for common, authorship in self.authorships.items():
            rest = path[len(common) + 1 :]
            is_history = names_commits(rest) or re.fullmatch(r"(worktrees/[^/]+/)?(index|sharedindex\.\w+)", rest)
            if path.startswith(f"{common}/") and is_history and not rest.startswith(("modules/", "objects/")):
                return partial(authorship.saw, rest)
        return None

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

    def is_gits(self, path: str, copy: Copy | None) -> bool:
        """Whether git tracks it, or has this very version in a commit of the person's."""
        if self.is_tracked(path):
            return True
        found = self.history_of(path)
        return bool(found and copy and copy.text and found[0].is_stored(copy) and found[0].trusts(found[1], copy))

    def is_tainted(self, path: str, copy: Copy) -> bool:
        found = self.history_of(path) if not copy.is_directory else None
        return bool(found and found[0].is_tainted(found[1], copy))

    def admit(self, path: str, before: Copy | None, now: Copy | None) -> Copy | None:
        """What may stand at `path`: `now`, or `before`, or git's configuration with only the harmless changes."""
        if (found := self._locate(path)) is None:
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

    def _admit_git_control(self, path: str, before: Copy | None, now: Copy | None) -> Copy | None:
        directory, _, name = path.rpartition("/")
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
        is_safe = partial(self._is_safe_place, directory)
        content = inert.harmless_part(before and before.content, now.text, path in self._born, is_safe)
        return now if content == now.text else before if content is None else Copy((before or now).mode, content)

    def is_inert(self, path: str, copy: Copy) -> bool:
        """Whether a command could have made this file of a git directory."""
        was_born = path in self._born
        is_inert = copy.is_directory or self.admit(path, None, copy) == copy
        if not was_born:
            self._born.discard(path)
        return is_inert

    def is_inert_configuration(self, directory: str, content: bytes) -> bool:
        return inert.harmless_part(None, content, True, partial(self._is_safe_place, directory)) == content

    def _is_safe_place(self, git_directory: str, setting: Setting, value: str) -> bool:
        if setting.kind == "core.worktree":  # a submodule's, whose files git would write there
            found = self._locate(os.path.realpath(posixpath.join(git_directory, value)))
            if found is None or "/modules/" not in git_directory or not found[1]:
                return False
            rules, name = found[0].rules, found[1]
            return not (rules.is_protected(name, True) or rules.inside_git(name) is not None or name.startswith("."))
        # Every repository in the workspace is guarded, but not every one in a granted path.
        target = os.path.realpath(posixpath.join(posixpath.dirname(git_directory), value))
        if is_within(target, self.workspace) or not any(is_within(target, each) for each in self._writable):
            return True
        return os.path.isdir(target) and (self.guards(target) or os.path.isdir(f"{target}/.git"))

    def _is_harmless_pointer(self, path: str, before: Copy | None, now: Copy | None) -> bool:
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

    def _is_persons(self, path: str, before: Copy | None, now: Copy | None) -> bool:
        if (found := self.history_of(path)) is None:
            return False
        authorship, name, _ = found
        if now is None or now.is_directory:
            if before is None or not authorship.is_stored(before):
                return False
            is_dropped = self.is_tracked(path) is False and authorship.comes_and_goes(name)
            return is_dropped or authorship.was_brought(name, before)
        if stat.S_ISLNK(now.mode):  # or else the command would have written what it leads to
            target = os.path.realpath(posixpath.join(posixpath.dirname(path), os.fsdecode(now.content or b"")))
            if (place := self._locate(target)) and not place[0].rules.is_protected(place[1], os.path.isdir(target)):
                return False
        elif not stat.S_ISREG(now.mode):
            return False
        return authorship.trusts(name, now)

    def give_way(self, path: str, before: Copy | None, now: Copy | None) -> bool:
        """The person's version is about to be replaced. Returns whether it needs a copy, being nowhere else."""
        if before is None and now and not now.is_directory and (history := self.history_of(path)):
            history[0].note_brought(history[1], now)
        if before is None or before.is_directory:
            return False
        found = self._locate(path)
        if found and found[0].rules.inside_git(found[1]) is not None:
            return not os.path.lexists(path) and not self.is_inert(path, before)
        if (history := self.history_of(path)) is None:
            return True
        authorship, name, _ = history
        if not authorship.is_tainted(name, before):
            authorship.approve(name, before)  # `git stash pop` may bring it back
        return not authorship.is_stored(before)

    def git_is_at_work(self) -> bool:
        return any(os.path.lexists(f"{each.git_directory}/index.lock") for each in self._work_trees.values())


def _is_reference(copy: Copy) -> bool:
    return copy.text is not None and not copy.mode & 0o111 and bool(_REFERENCE.fullmatch(copy.text))
