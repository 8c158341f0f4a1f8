"""Knows the present entry at every path below some tops, and reads again only those that may have changed.

This is `scan` for a few small files that must be followed all the time: it keeps no content and needs no store.
"""

import os
from collections.abc import Callable

from .._workspace.paths import join, name_of, parent_of
from .._workspace.resolver import MAX_DEPTH, READ, Location, Root
from .entry import CHUNK, Entry
from .read import identify, opened_directory, unless_absent
from .watch import Stamp, Watch, settled_stamp, stamp


class Tracker:
    def __init__(self, root: Root, skips: Callable[[str], bool], *, use_kernel: bool, by_inode: bool = False) -> None:
        """With `by_inode`, each file gets a watch of its own, which also reports a write through a hard link."""
        self.root = root
        self.watch = Watch(root, content=True, use_kernel=use_kernel)
        self.entries: dict[str, Entry] = {}
        self._skips = skips
        self._by_inode = by_inode
        self._stamps: dict[str, Stamp | None] = {}
        self._names: dict[str, set[str]] = {}  # the names in each directory that is followed whole
        self._tops: dict[str, set[str]] = {}  # the followed names in each directory that is not
        self._changed: set[str] = set()
        self._hard_linked: dict[Stamp, Entry] = {}  # the large files with several names, read since the last refresh

    def follow(self, top: str) -> None:
        if top:
            self._tops.setdefault(parent_of(top), set()).add(name_of(top))
        else:
            self._names.setdefault("", set())
        self.watch.recheck(parent_of(top), name_of(top))

    def unfollow(self, top: str) -> None:
        directory = parent_of(top)
        self._tops.get(directory, set()).discard(name_of(top))
        if directory in self._names:
            return
        self._drop(top)
        if not self._tops.get(directory):
            self._tops.pop(directory, None)
            self.watch.forget(directory)

    def distrust(self) -> None:
        """Read everything again at the next refresh. A write through a memory map moves no time and raises no event."""
        self._stamps.clear()
        self.watch.overflowed = True

    def is_current(self, location: Location, status: os.stat_result) -> bool:
        """Whether what is there is still the entry that is known."""
        if self._stamps.get(location.path) == stamp(status):
            return True
        return self.entries.get(location.path) == self._identify(location, status)

    def wrote(self, path: str, entry: Entry | None) -> None:
        """Note the caller's own change, so that a return to the earlier entry is noticed too."""
        if entry is None:
            self.entries.pop(path, None)
        else:
            self.entries[path] = entry
            self._names.get(parent_of(path), set()).add(name_of(path))
        self.recheck(path)

    def recheck(self, path: str) -> None:
        """Read this path again at the next refresh."""
        self._stamps.pop(path, None)
        self.watch.recheck(parent_of(path), name_of(path))

    def refresh(self, *, poll: bool = True) -> set[str]:
        """Returns the paths that are not as they were at the last call."""
        self._hard_linked.clear()
        changes = self.watch.take(poll=poll)
        # It is a stack, so the outermost directory goes last in order to come first.
        pending = [(directory, changes[directory]) for directory in sorted(changes, reverse=True)]
        try:
            while pending:
                directory, names = pending.pop()
                if directory in self._names or directory in self._tops:
                    pending += [(below, None) for below in self._visit(directory, names)]
        except BaseException:
            # The events have been taken, and what they told of must not be lost.
            for each in (*self._names, *self._tops):
                self.watch.recheck(each)
            raise
        changed = self._changed
        self._changed = set()
        return changed

    def _visit(self, directory: str, names: set[str] | None) -> list[str]:
        """Look at these names, or at all. Returns the directories among them that have yet to be listed."""
        is_whole = directory in self._names
        known = self._names[directory] if is_whole else self._tops[directory]
        with unless_absent(), opened_directory(self.root, directory) as fd:
            self.watch.add(fd, os.fstat(fd), directory)
            if not is_whole:
                names = set(known) if names is None else names & known
            elif names is None:
                names = {*os.listdir(fd), *known}
            locations = [Location(fd, name, join(directory, name)) for name in names]
            return [location.path for location in locations if self._examine(location)]
        # The directory has gone.
        for name in list(known):
            self._drop(join(directory, name))
        return []

    def _examine(self, location: Location) -> bool:
        """Returns whether it is a directory that has changed."""
        path = location.path
        if self._skips(path):
            return False
        with unless_absent():
            status = os.stat(location.name, dir_fd=location.parent, follow_symlinks=False)
            if self._stamps.get(path) == stamp(status):
                return False
            entry = self._identify(location, status)
            if not entry.is_directory and path in self._names:
                self._drop(path)
            if self.entries.get(path) != entry:
                self.entries[path] = entry
                self._changed.add(path)
            self._stamps[path] = settled_stamp(status)
            self._names.get(parent_of(path), set()).add(location.name)
            if entry.is_directory and path.count("/") < MAX_DEPTH - 2:
                self._names.setdefault(path, set())
            return path in self._names
        self._drop(path)
        return False

    def _identify(self, location: Location, status: os.stat_result) -> Entry:
        def watch_file(fd: int) -> None:
            self.watch.add(fd, status, location.path, is_directory=False)

        # Hard links cost a command nothing, so each must not cost us a reading.
        if known := self._hard_linked.get(stamp(status)):
            if self._by_inode:
                with location.opened(READ) as fd:
                    watch_file(fd)
            return known
        entry = identify(location, status, watch_file if self._by_inode else None)
        if entry.size > CHUNK and status.st_nlink > 1 and not entry.unsaved:
            self._hard_linked[stamp(status)] = entry
        return entry

    def _drop(self, top: str) -> None:
        self._names.get(parent_of(top), set()).discard(name_of(top))
        pending = [top]
        while pending:
            path = pending.pop()
            pending += [join(path, name) for name in self._names.pop(path, ())]
            self._stamps.pop(path, None)
            self.watch.forget(path)
            if self.entries.pop(path, None):
                self._changed.add(path)
