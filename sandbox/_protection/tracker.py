"""Knows the present version of every entry below some paths, and reads again only those that may have changed."""

import hashlib
import os
import stat
from collections.abc import Callable
from typing import NamedTuple

from .._workspace.operations import join, read_entry
from .._workspace.resolver import MAX_DEPTH, READ, Location, Root
from .copies import Copy, opened_directory, parent_of, unless_absent
from .watch import Stamp, Watch, settled_stamp, stamp

_MAX_HASHED_BYTES = 256 << 20  # a larger file is known by its times


class Version(NamedTuple):
    mode: int
    digest: bytes = b""

    @classmethod
    def of(cls, copy: Copy) -> "Version":
        return cls(copy.mode) if copy.is_directory else cls(copy.mode, hashlib.sha256(copy.content or b"").digest())

    @property
    def is_directory(self) -> bool:
        return stat.S_ISDIR(self.mode)


class Tracker:
    def __init__(self, root: Root, skips: Callable[[str], bool], *, use_kernel: bool, by_inode: bool = False) -> None:
        """`by_inode` also notices a write through a hard link, for a watch on each file."""
        self.root, self._skips, self._by_inode = root, skips, by_inode
        self.watch = Watch(root, content=True, use_kernel=use_kernel)
        self.versions: dict[str, Version] = {}
        self._stamps: dict[str, Stamp | None] = {}
        self._names: dict[str, set[str]] = {}  # of the directories that are followed whole
        self._tops: dict[str, set[str]] = {}  # of those in which only some names are
        self._changed: set[str] = set()

    def follow(self, top: str) -> None:
        directory, _, name = top.rpartition("/")
        if top:
            self._tops.setdefault(directory, set()).add(name)
        else:
            self._names.setdefault("", set())
        self.watch.again(directory, name)

    def unfollow(self, top: str) -> None:
        directory, _, name = top.rpartition("/")
        self._tops.get(directory, set()).discard(name)
        if directory not in self._names:
            self._drop(top)
            if not self._tops.get(directory):
                self._tops.pop(directory, None)
                self.watch.forget(directory)

    def distrust(self) -> None:
        """A write through a shared mapping need not move any time, nor raise an event."""
        self._stamps.clear()
        self.watch.overflowed = True

    def is_current(self, location: Location, path: str, status: os.stat_result) -> bool:
        """Whether the entry is still the version that is known."""
        if self._stamps.get(path) == stamp(status):
            return True
        return self.versions.get(path) == self._read(location.parent, location.name, path, status)

    def wrote(self, path: str, version: Version | None) -> None:
        """The caller's own change, so that a return to the earlier version is noticed too."""
        if version is None:
            self.versions.pop(path, None)
        else:
            self.versions[path] = version
            self._names.get(parent_of(path), set()).add(path.rpartition("/")[2])
        self.again(path)

    def again(self, path: str) -> None:
        self._stamps.pop(path, None)
        self.watch.again(*path.rpartition("/")[::2])

    def refresh(self, *, poll: bool = True) -> set[str]:
        """The paths that are not as they were at the last call."""
        pending = sorted(self.watch.take(poll=poll).items(), key=lambda change: change[0], reverse=True)
        try:
            while pending:
                directory, names = pending.pop()
                if directory in self._names or directory in self._tops:
                    pending += [(below, None) for below in self._visit(directory, names)]
        except BaseException:
            for each in (*self._names, *self._tops):
                self.watch.again(each)
            raise
        changed, self._changed = self._changed, set()
        return changed

    def _visit(self, directory: str, names: set[str] | None) -> list[str]:
        """Returns the directories in it that have yet to be listed."""
        is_whole = directory in self._names
        known = self._names[directory] if is_whole else self._tops[directory]
        with unless_absent(), opened_directory(self.root, directory) as fd:
            self.watch.add(fd, os.fstat(fd), directory)
            if not is_whole:
                names = set(known) if names is None else names & known
            elif names is None:
                names = {*os.listdir(fd), *known}
            return [join(directory, name) for name in names if self._examine(fd, directory, name)]
        for name in list(known):
            self._drop(join(directory, name))
        return []

    def _examine(self, fd: int, directory: str, name: str) -> bool:
        if self._skips(path := join(directory, name)):
            return False
        with unless_absent():
            status = os.stat(name, dir_fd=fd, follow_symlinks=False)
            if self._stamps.get(path) == stamp(status):
                return False
            version = self._read(fd, name, path, status)
            if not version.is_directory and path in self._names:
                self._drop(path)
            if self.versions.get(path) != version:
                self.versions[path] = version
                self._changed.add(path)
            self._stamps[path] = settled_stamp(status)
            self._names.get(directory, set()).add(name)
            if version.is_directory and path.count("/") < MAX_DEPTH - 2:
                self._names.setdefault(path, set())
            return path in self._names
        self._drop(path)
        return False

    def _read(self, parent: int, name: str, path: str, status: os.stat_result) -> Version:
        if stat.S_ISDIR(status.st_mode):
            return Version(status.st_mode)
        if stat.S_ISLNK(status.st_mode):
            return Version.of(Copy(status.st_mode, read_entry(parent, name, status)))
        if stat.S_ISREG(status.st_mode) and status.st_size <= _MAX_HASHED_BYTES:
            with unless_absent(), open(os.open(name, READ, dir_fd=parent), "rb", buffering=0) as file:
                if self._by_inode:
                    self.watch.add(file.fileno(), status, path, is_directory=False)
                digest, left = hashlib.sha256(), status.st_size  # it may grow for ever
                while left > 0 and (piece := file.read(min(left, 1 << 20))):
                    digest.update(piece)
                    left -= len(piece)
                return Version(status.st_mode, digest.digest())
        if stat.S_ISREG(status.st_mode) and status.st_size > _MAX_HASHED_BYTES:
            return Version(status.st_mode, repr((status.st_size, status.st_mtime_ns)).encode())
        return Version(status.st_mode, repr(stamp(status)).encode())

    def _drop(self, top: str) -> None:
        self._names.get(parent_of(top), set()).discard(top.rpartition("/")[2])
        pending = [top]
        while pending:
            path = pending.pop()
            pending += [join(path, name) for name in self._names.pop(path, ())]
            self._stamps.pop(path, None)
            self.watch.forget(path)
            if self.versions.pop(path, None):
                self._changed.add(path)
