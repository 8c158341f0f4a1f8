"""Knows where the protected paths, the hidden ones and the repositories of a tree are, as it changes."""

import os
import stat
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from .._base.places import state_root
from .._workspace.paths import join, parent_of
from .._workspace.resolver import LIST, MAX_DEPTH, Root, opened
from .._workspace.rules import REPOSITORY_NAMES, PathRules, is_repository
from .read import opened_directory, unless_absent
from .watch import Watch

_TELLING_NAMES = frozenset((".git", *REPOSITORY_NAMES))


class _Named(NamedTuple):
    """An entry that an event has named, as `os.scandir` would give it."""

    name: str
    mode: int

    def is_dir(self, *, follow_symlinks: bool) -> bool:
        return stat.S_ISDIR(self.mode)

    def is_symlink(self) -> bool:
        return stat.S_ISLNK(self.mode)


_Entry = os.DirEntry[str] | _Named
Listing = Sequence[_Entry]
Visitor = Callable[[int, str, Listing], None]  # is shown a directory's descriptor, its path, and entries that are new


class _Directory(NamedTuple):
    inode: int
    below: set[str]  # the names of the directories in it that are looked into
    found: set[str]  # the names in it that are in one of the tree's sets


class PathIndex:
    def __init__(self, root: Root, rules: PathRules, top: str, *, depth: int | None, use_kernel: bool) -> None:
        """More than `depth` levels below `top`, only the places that the rules name are looked into."""
        self._root, self._rules, self.top, self._depth = root, rules, top, depth
        self._above_state, _, self._state_name = os.path.relpath(state_root(), root.path).rpartition("/")
        self.watch = Watch(root, content=False, use_kernel=use_kernel)
        self._directories: dict[str, _Directory] = {}
        self.protected: set[str] = set()  # outermost only
        self.hidden: set[str] = set()  # likewise
        self.dot_gits: set[str] = set()
        self.heads: set[str] = set()  # each HEAD that makes a git directory of one that the rules do not know
        self.too_deep: set[str] = set()
        self.touched: set[str] = set()  # the members of those sets that were looked at; for the caller to clear
        self.visitor: Visitor | None = None
        self.watch.again(top)

    def reconsider(self, *, everywhere: bool) -> None:
        """The rules have grown."""
        for directory in self._directories:
            if everywhere or self._is_near(directory):
                self.watch.again(directory)

    def update(self, *, poll: bool = True) -> bool:
        """Returns whether any name may have come or gone."""
        changes = self.watch.take(poll=poll)
        try:
            for directory, names in sorted(changes.items(), key=lambda change: change[0]):
                if directory in self._directories or directory == self.top:
                    with unless_absent(), opened_directory(self._root, directory) as fd:
                        self._visit(fd, directory, names)
                        continue
                    self._drop(directory)
        except BaseException:
            for directory in (self.top, *self._directories):
                self.watch.again(directory)
            raise
        return bool(changes)

    def _is_near(self, directory: str) -> bool:
        rules = self._rules
        return directory == self.top or rules.is_on_the_way(directory) or rules.may_hold_git_control(directory)

    def _visit(self, fd: int, directory: str, names: set[str] | None) -> None:
        status = os.fstat(fd)
        known = self._directories.get(directory)
        if known is None or known.inode != status.st_ino:
            if known:
                self._drop(directory)
            known, names = _Directory(status.st_ino, set(), set()), None
            self._directories[directory] = known
            if directory != self.top:
                self._directories[parent_of(directory)].below.add(directory.rpartition("/")[2])
        if names is None:
            self.watch.add(fd, status, directory)
            entries: Sequence[_Entry] = list(os.scandir(fd))
        else:
            entries = [entry for name in names if (entry := _entry(fd, name))]
        if self.visitor:
            self.visitor(fd, directory, entries)
        for name in list(known.found if names is None else known.found & names):
            self._unmark(directory, name, known)
        directories = self._classify(fd, directory, entries, known)
        for name in (known.below if names is None else known.below & names) - directories:
            self._drop(join(directory, name))
        for name in directories:
            # One that an event names may be another by now, even with the same inode number.
            if names is not None and name in known.below:
                self._drop(join(directory, name))
            if name not in known.below or not self._is_same(fd, directory, name):
                self._enter(fd, name, join(directory, name))

    def _is_same(self, fd: int, directory: str, name: str) -> bool:
        with suppress(OSError):
            known = self._directories[join(directory, name)]
            return known.inode == os.stat(name, dir_fd=fd, follow_symlinks=False).st_ino
        return False

    def _enter(self, parent: int, name: str, path: str) -> None:
        with unless_absent():
            if not os.access(name, os.R_OK | os.X_OK, dir_fd=parent):
                with opened_directory(self._root, path) as fd:
                    self._visit(fd, path, None)
                return
            with opened(name, LIST, parent) as fd:
                self._visit(fd, path, None)

    def _classify(self, fd: int, directory: str, entries: Sequence[_Entry], known: _Directory) -> set[str]:
        """Fills the sets, and returns the names of the directories to look into."""
        rules, prefix = self._rules, join(directory, "")
        directories = {each.name for each in entries if each.is_dir(follow_symlinks=False)}

        def mark(found: set[str], name: str) -> None:
            found.add(prefix + name)
            self.touched.add(prefix + name)
            known.found.add(name)

        names = [each.name for each in entries]
        if telling := not _TELLING_NAMES.isdisjoint("/".join(names).lower().split("/")):
            for name in names:
                if name.lower() == ".git":
                    mark(self.dot_gits, name)
            if directory and _is_git_directory(fd) and not rules.is_git_control(f"{prefix}config"):
                mark(self.heads, "HEAD")
        if telling or self._may_hold_match(directory, entries):
            in_protected = bool(directory) and rules.is_protected(directory, True)
            in_hidden = bool(directory) and rules.hides_whole(directory, True)
            for entry in entries:
                name, is_directory, is_link = entry.name, entry.name in directories, entry.is_symlink()
                if not in_hidden and rules.hides_whole(prefix + name, is_directory):
                    mark(self.hidden, name)
                is_protected = rules.is_protected(prefix + name, is_directory, is_link=is_link)
                if is_protected and (directory == self.top or not in_protected):
                    mark(self.protected, name)
        # No program on the host can name a path of over 4,096 bytes.
        if directory.count("/") >= MAX_DEPTH - 4 or len(directory) > 3800:
            for name in directories:
                mark(self.too_deep, name)
            return set()
        if directory == self._above_state:
            directories.discard(self._state_name)
        if self._depth is not None and prefix.count("/") - join(self.top, "").count("/") >= self._depth:
            return {name for name in directories if self._is_near(prefix + name)}
        return directories

    def _may_hold_match(self, directory: str, entries: Sequence[_Entry]) -> bool:
        """Asking the rules about each of 100,000 files would take seconds, so most directories are cleared at once."""
        rules, prefix = self._rules, join(directory, "")
        if self._is_near(directory) or rules.hidden_aliases:
            return True
        if rules.inside_git(directory) is not None and any(each.is_symlink() for each in entries):
            return True
        if not rules.has_patterns:
            return False
        folders = [f"{prefix}{each.name}/" for each in entries if each.is_dir(follow_symlinks=False)]
        lines = (*(prefix + each.name for each in entries), *folders, *(f"{folder}\1" for folder in folders))
        return rules.patterns_may_match("\n".join(lines))

    def _unmark(self, directory: str, name: str, known: _Directory) -> None:
        known.found.discard(name)
        self.touched.add(path := join(directory, name))
        for found in (self.protected, self.hidden, self.dot_gits, self.heads, self.too_deep):
            found.discard(path)

    def _drop(self, top: str) -> None:
        if above := self._directories.get(parent_of(top)):
            above.below.discard(top.rpartition("/")[2])
        pending = [top]
        while pending:
            if known := self._directories.pop(directory := pending.pop(), None):
                self.watch.forget(directory)
                pending += [join(directory, name) for name in known.below]
                for name in list(known.found):
                    self._unmark(directory, name, known)


def _entry(parent: int, name: str) -> _Entry | None:
    with unless_absent():
        return _Named(name, os.stat(name, dir_fd=parent, follow_symlinks=False).st_mode)
    return None


def _is_git_directory(fd: int) -> bool:
    return is_repository({name for name, spelling in REPOSITORY_NAMES.items() if _entry(fd, spelling)})
