"""Where the protected paths, the hidden ones and the repositories of a tree are, kept up to date as it changes.

The first update reads every directory. Later ones look only at the entries that the `Watch` reports, so the cost of
checking a command grows with what it changed, and not with the size of the tree.
"""

import os
import stat
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from .._base.places import state_root
from .._workspace.paths import join, name_of, parent_of
from .._workspace.resolver import LIST, MAX_DEPTH, Root, opened
from .._workspace.rules import REPOSITORY_NAMES, PathRules, is_repository
from .read import opened_directory, unless_absent
from .watch import Watch

_GIT_NAMES = frozenset((".git", *REPOSITORY_NAMES))
# Both bounds leave room for the few names that protection opens below a directory, such as `.git/hooks/pre-commit`.
# The resolver goes no deeper than MAX_DEPTH, and no program on the host can name a path of over 4,096 bytes.
_MAX_SLASHES = MAX_DEPTH - 4
_MAX_PATH = 3800


class _ChangedEntry(NamedTuple):
    """An entry that an event has named, as `os.scandir` would give it."""

    name: str
    mode: int

    def is_dir(self, *, follow_symlinks: bool) -> bool:
        return stat.S_ISDIR(self.mode)

    def is_symlink(self) -> bool:
        return stat.S_ISLNK(self.mode)


_Entry = os.DirEntry[str] | _ChangedEntry
Listing = Sequence[_Entry]
# It is called with a directory's descriptor, its path, and the entries in it that may be new.
Visitor = Callable[[int, str, Listing], None]


class _Directory(NamedTuple):
    inode: int
    subdirectories: set[str]  # the names of those that are indexed
    marked: set[str]  # the names in it that are in one of the index's sets


class PathIndex:
    def __init__(self, root: Root, rules: PathRules, top: str, *, depth: int | None, use_kernel: bool) -> None:
        """More than `depth` levels below `top`, only the directories that the rules name are indexed."""
        self._root = root
        self._rules = rules
        self.top = top
        self._depth = depth
        # Our state directory may lie inside the tree. Its copies of repositories are not part of the project.
        state_directory = os.path.relpath(state_root(), root.path)
        self._state_parent = parent_of(state_directory)
        self._state_name = name_of(state_directory)
        self._directories: dict[str, _Directory] = {}

        # These two hold only the outermost paths, and not what lies below them.
        self.protected: set[str] = set()
        self.hidden: set[str] = set()
        self.dot_gits: set[str] = set()
        self.heads: set[str] = set()  # the HEAD of each git directory that the rules do not know as one
        self.too_deep: set[str] = set()
        # The paths that have entered or left one of those sets, or were checked again. The caller clears it.
        self.touched: set[str] = set()

        self.visitor: Visitor | None = None
        self.watch = Watch(root, content=False, use_kernel=use_kernel)
        self.watch.recheck(top)

    def reconsider(self, *, everywhere: bool) -> None:
        """Call this when the rules have grown. The next update reads the directories that they name, or all."""
        for directory in self._directories:
            if everywhere or self._is_named_by_rules(directory):
                self.watch.recheck(directory)

    def update(self, *, poll: bool = True) -> bool:
        """Bring the sets up to date. Returns whether any name may have come or gone."""
        changes = self.watch.take(poll=poll)
        try:
            # Parents come first, so that a directory which went away with its parent is not visited.
            for directory in sorted(changes):
                if directory in self._directories or directory == self.top:
                    self._visit_or_drop(directory, changes[directory])
        except BaseException:
            # The watch has forgotten these changes, so the next update must read everything.
            for directory in (self.top, *self._directories):
                self.watch.recheck(directory)
            raise
        return bool(changes)

    def _is_named_by_rules(self, directory: str) -> bool:
        """Whether a path that is protected without a pattern could lie directly in this directory, or lead from it."""
        if directory == self.top:
            return True
        return self._rules.leads_to_protected_path(directory) or self._rules.may_hold_git_control(directory)

    def _visit_or_drop(self, directory: str, names: set[str] | None) -> None:
        with unless_absent(), opened_directory(self._root, directory) as fd:
            self._visit(fd, directory, names)
            return
        self._drop(directory)

    def _visit(self, fd: int, directory: str, names: set[str] | None) -> None:
        """Index these entries of an open directory afresh. None stands for all of them."""
        status = os.fstat(fd)
        known = self._directories.get(directory)
        if known is None or known.inode != status.st_ino:
            known = self._add_directory(directory, status.st_ino)
            names = None

        entries: Listing
        if names is None:
            self.watch.add(fd, status, directory)
            entries = list(os.scandir(fd))
            old_marks = set(known.marked)
        else:
            entries = _existing_entries(fd, names)
            old_marks = known.marked & names
        if self.visitor is not None:
            self.visitor(fd, directory, entries)

        for name in old_marks:
            self._unmark(directory, name)
        subdirectories = {entry.name for entry in entries if entry.is_dir(follow_symlinks=False)}
        if self._root.foreign:
            subdirectories = {name for name in subdirectories if join(directory, name) not in self._root.foreign}
        has_git_names = _has_git_names(entries)
        if has_git_names:
            self._mark_repositories(fd, directory, entries)
        if has_git_names or self._may_hold_match(directory, entries):
            self._mark_protected_and_hidden(directory, entries, subdirectories)
        self._update_subdirectories(fd, directory, names, self._worth_indexing(directory, subdirectories))

    def _add_directory(self, directory: str, inode: int) -> _Directory:
        if directory in self._directories:
            self._drop(directory)
        known = _Directory(inode, set(), set())
        self._directories[directory] = known
        if directory != self.top:
            self._directories[parent_of(directory)].subdirectories.add(name_of(directory))
        return known

    def _mark_repositories(self, fd: int, directory: str, entries: Listing) -> None:
        for entry in entries:
            if entry.name.lower() == ".git":
                self._mark(self.dot_gits, directory, entry.name)
        if directory and _is_git_directory(fd) and not self._rules.is_git_control(f"{directory}/config"):
            self._mark(self.heads, directory, "HEAD")

    def _mark_protected_and_hidden(self, directory: str, entries: Listing, subdirectories: set[str]) -> None:
        rules = self._rules
        # What lies in a protected or hidden directory is not outermost. But nothing at or above `top` is in the sets.
        in_protected = bool(directory) and directory != self.top and rules.is_protected(directory, True)
        in_hidden = bool(directory) and rules.hides_whole(directory, True)
        for entry in entries:
            path = join(directory, entry.name)
            is_directory = entry.name in subdirectories
            if not in_hidden and rules.hides_whole(path, is_directory):
                self._mark(self.hidden, directory, entry.name)
            if not in_protected and rules.is_protected(path, is_directory, is_link=entry.is_symlink()):
                self._mark(self.protected, directory, entry.name)

    def _may_hold_match(self, directory: str, entries: Listing) -> bool:
        """Asking the rules about each of 100,000 files would take seconds, so most directories are cleared at once."""
        rules = self._rules
        if self._is_named_by_rules(directory) or rules.hidden_aliases:
            return True
        if rules.inside_git(directory) is not None and any(entry.is_symlink() for entry in entries):
            return True
        if not rules.has_patterns:
            return False
        prefix = join(directory, "")
        paths = [prefix + entry.name for entry in entries]
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                # The second is an arbitrary name in the directory, which a pattern such as `vault/**` matches.
                paths += [f"{prefix}{entry.name}/", f"{prefix}{entry.name}/\1"]
        return rules.patterns_may_match("\n".join(paths))

    def _worth_indexing(self, directory: str, subdirectories: set[str]) -> set[str]:
        """Which of these subdirectories to index. Those that are too deep to check are marked instead."""
        if directory.count("/") >= _MAX_SLASHES or len(directory) > _MAX_PATH:
            for name in subdirectories:
                self._mark(self.too_deep, directory, name)
            return set()
        if directory == self._state_parent:
            subdirectories = subdirectories - {self._state_name}
        if self._depth is not None and _levels(directory) - _levels(self.top) >= self._depth:
            return {name for name in subdirectories if self._is_named_by_rules(join(directory, name))}
        return subdirectories

    def _update_subdirectories(self, fd: int, directory: str, names: set[str] | None, wanted: set[str]) -> None:
        """Among the entries `names`, or among all if that is None, have exactly the `wanted` ones indexed."""
        indexed = self._directories[directory].subdirectories
        # A directory that an event names may be a new one, even if it has the old one's inode number.
        outdated = indexed - wanted if names is None else indexed & names
        for name in outdated:
            self._drop(join(directory, name))
        for name in wanted:
            path = join(directory, name)
            if name not in indexed or not self._has_same_inode(fd, name, path):
                self._enter(fd, name, path)

    def _has_same_inode(self, parent: int, name: str, path: str) -> bool:
        try:
            status = os.stat(name, dir_fd=parent, follow_symlinks=False)
        except OSError:
            return False
        return status.st_ino == self._directories[path].inode

    def _enter(self, parent: int, name: str, path: str) -> None:
        with unless_absent():
            if os.access(name, os.R_OK | os.X_OK, dir_fd=parent):
                with opened(name, LIST, parent) as fd:
                    self._visit(fd, path, None)
            else:
                # A command may have taken our access away to hide a repository. This slower way restores it meanwhile.
                with opened_directory(self._root, path) as fd:
                    self._visit(fd, path, None)

    def _mark(self, paths: set[str], directory: str, name: str) -> None:
        path = join(directory, name)
        paths.add(path)
        self.touched.add(path)
        self._directories[directory].marked.add(name)

    def _unmark(self, directory: str, name: str) -> None:
        path = join(directory, name)
        for paths in (self.protected, self.hidden, self.dot_gits, self.heads, self.too_deep):
            paths.discard(path)
        self.touched.add(path)
        self._directories[directory].marked.discard(name)

    def _drop(self, top: str) -> None:
        """Forget a directory, and all that is below it."""
        parent = self._directories.get(parent_of(top))
        if parent is not None:
            parent.subdirectories.discard(name_of(top))
        pending = [top]
        while pending:
            directory = pending.pop()
            known = self._directories.get(directory)
            if known is None:
                continue
            for name in list(known.marked):
                self._unmark(directory, name)
            del self._directories[directory]
            self.watch.forget(directory)
            pending += [join(directory, name) for name in known.subdirectories]


def _levels(directory: str) -> int:
    """How far below the root a directory is."""
    return join(directory, "").count("/")


def _has_git_names(entries: Listing) -> bool:
    # One call of `lower` for the whole listing is much faster than one for each name.
    names = "/".join([entry.name for entry in entries]).lower().split("/")
    return not _GIT_NAMES.isdisjoint(names)


def _existing_entries(parent: int, names: Iterable[str]) -> list[_ChangedEntry]:
    entries = []
    for name in names:
        with unless_absent():
            status = os.stat(name, dir_fd=parent, follow_symlinks=False)
            entries.append(_ChangedEntry(name, status.st_mode))
    return entries


def _is_git_directory(fd: int) -> bool:
    entries = _existing_entries(fd, REPOSITORY_NAMES.values())
    return is_repository({entry.name.lower() for entry in entries})
