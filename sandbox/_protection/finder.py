"""Finds the protected and hidden paths that exist, listing again only the directories that have changed."""

import errno
import os
import re
import time
from collections.abc import Container
from typing import NamedTuple

from .._errors import FileError
from .._workspace.operations import ancestors, join, listing
from .._workspace.resolver import MAX_DEPTH, Root
from .._workspace.rules import PathRules, is_inside_git

Stamp = tuple[int, int] | None
# File times advance in ticks, so a second change within one tick of a look would go unseen.
_TICK_NANOSECONDS = 20_000_000
_FEW = 100  # directories, which take less time to look at than a thread takes to wake
_UNSETTLED = (0, 0)
# A repository, and its submodules' and worktrees' directories, without the many that hold data.
_GIT_DIRECTORY = re.compile(r"(?:^|/)\.git(?:/(?:modules|worktrees)(?:/(?!(?:objects|refs|logs|lfs)\b)[^/]+)*)?\Z")
_GIT_CONTROL_NAMES = {"config", "config.worktree", "commondir", "hooks"}


def stamp(root: Root, path: str) -> Stamp:
    """Differs after any change to the entry. Only a hint: it may follow links above the last name."""
    try:
        status = os.stat(path or ".", dir_fd=root.fd, follow_symlinks=False)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError:
        return 0, time.monotonic_ns()
    return status.st_ino, status.st_ctime_ns


def settled_stamp(root: Root, path: str) -> Stamp:
    """A stamp to compare with later. It equals no other while the entry's last change is too recent to trust."""
    found = stamp(root, path)
    if found is None:
        return None
    tick = _TICK_NANOSECONDS if found[1] % 1_000_000_000 else 2_000_000_000  # some file systems keep whole seconds
    return found if found[0] and time.time_ns() - found[1] > tick else _UNSETTLED


class _Listing(NamedTuple):
    stamp: Stamp
    directories: list[str]
    protected: list[str]
    hidden: list[str]


class Found(NamedTuple):
    protected: set[str]  # outermost only: what is inside a protected directory is not listed
    hidden: set[str]
    near: dict[str, Stamp]  # the directories where a protected path is likely to appear


class Finder:
    def __init__(self, root: Root, rules: PathRules, top: str) -> None:
        self._root, self._rules, self._top = root, rules, top
        self._listings: dict[str, _Listing] = {}
        self._above_matches: set[str] = set()
        self.masked: Container[str] | None = None  # the hidden paths that commands cannot enter; None is all of them

    def forget(self, *, everything: bool) -> None:
        """The rules have grown, so what was learnt of the directories they concern is out of date."""
        for directory, known in self._listings.items():
            if everything or self._is_near(directory):
                self._listings[directory] = known._replace(stamp=_UNSETTLED)

    def is_small_and_unchanged(self) -> bool:
        listings = self._listings
        return len(listings) <= _FEW and all(stamp(self._root, path) == each.stamp for path, each in listings.items())

    def find(self, *, everywhere: bool, new_directories: bool = True) -> Found:
        """Look in the likely directories, in those never seen before if `new_directories`, or `everywhere`."""
        found = Found(set(), set(), {})
        visited = {}
        pending = [(self._top, False, False)]
        while pending:
            directory, in_protected, in_hidden = pending.pop()
            known = self._listings.get(directory)
            if known is None or known.stamp != stamp(self._root, directory):
                known = self._list(directory, in_protected, in_hidden)
            visited[directory] = known
            found.protected.update(known.protected)
            found.hidden.update(known.hidden)
            for path in known.directories:
                is_hidden = path in found.hidden
                if is_hidden and (self.masked is None or path in self.masked):
                    continue
                if everywhere or self._is_near(path) or (new_directories and path not in self._listings):
                    pending.append((path, in_protected or path in found.protected, in_hidden or is_hidden))
        self._listings = visited if everywhere else self._listings
        self._listings.update(visited)
        self._above_matches = {above for path in found.protected | found.hidden for above in ancestors(path)}
        found.near.update((path, each.stamp) for path, each in visited.items() if self._is_near(path))
        return found

    def _is_near(self, directory: str) -> bool:
        return (
            directory == self._top
            or directory in self._above_matches
            or directory.lower() in self._rules.on_the_way
            or bool(_GIT_DIRECTORY.search(directory.lower()))
        )

    def _list(self, directory: str, in_protected: bool, in_hidden: bool) -> _Listing:
        result = _Listing(settled_stamp(self._root, directory), [], [], [])
        entries = self._entries(directory)
        rules, prefix = self._rules, join(directory, "")
        is_suspect, is_deepest = self._may_hold_match(directory, entries), directory.count("/") >= MAX_DEPTH - 2
        for name, is_directory, is_link in entries:
            if is_suspect or is_deepest or (len(name) == 4 and name.lower() == ".git"):
                path = prefix + name
                if not in_hidden and rules.is_hidden(path, is_directory):
                    result.hidden.append(path)
                # What is too deep to look into could hold a repository that the index names as a submodule.
                is_unseen = is_directory and is_deepest
                if not in_protected and (is_unseen or rules.is_protected(path, is_directory, is_link=is_link)):
                    result.protected.append(path)
                    if not rules.hides:
                        continue
            if is_directory and not is_deepest:
                result.directories.append(prefix + name)
        return result

    def _may_hold_match(self, directory: str, entries: list[tuple[str, bool, bool]]) -> bool:
        """Asking the rules about each of 100,000 files would take seconds, so most directories are cleared at once."""
        rules, prefix = self._rules, join(directory, "")
        if not directory or directory.lower() in rules.on_the_way or rules.hidden_aliases:
            return True
        if is_inside_git(directory) and any(link or name.lower() in _GIT_CONTROL_NAMES for name, _, link in entries):
            return True
        return rules.has_patterns and rules.patterns_may_match(
            "\n".join([f"{prefix}{name}/" if is_directory else prefix + name for name, is_directory, _ in entries])
        )

    def _entries(self, directory: str, unlocked: bool = False) -> list[tuple[str, bool, bool]]:
        if len(directory) > 4096:
            return []  # no program on the host can name a path this long
        try:
            with (
                self._root.locate(directory or ".", links=False) as location,
                listing(location.require_parent(), location.name) as (_, entries),
            ):
                return [(each.name, each.is_dir(follow_symlinks=False), each.is_symlink()) for each in entries]
        except FileError as error:
            if error.errno == errno.EACCES and not unlocked:  # git needs no listing to find a hook
                with self._root.unlocked(directory):
                    return self._entries(directory, True)
            if error.errno in (errno.EACCES, errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                return []
            raise
