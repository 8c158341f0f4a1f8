"""The mounts and shadows of one running sandbox in one tree, and what becomes of them as the host changes it."""

import os
import stat
import threading
from collections.abc import Callable
from contextlib import suppress

from .._base.errors import FileError
from .._workspace.mounts import Mount
from .._workspace.paths import ancestors, is_below
from .._workspace.resolver import PASS, Root
from .shadow import Shadow


class Cover:
    def __init__(self, root: Root) -> None:
        self._root = root
        self.mounts: dict[str, Mount] = {}
        self.shadows: dict[str, Shadow] = {}  # of folders
        self._inodes: dict[str, int] = {}
        # Each is held open so that its number is not used again: a file replaced twice would get its old one back.
        self._held: dict[str, int] = {}
        self.lock = threading.RLock()  # `renew` is called from another thread than the rest.

    def add(self, mount: Mount) -> int:
        """Returns the inode that it covers."""
        with self.lock:
            self.forget(mount.path)
            fd = self._open(mount.path)
            self.mounts[mount.path], self._inodes[mount.path] = mount, os.fstat(fd).st_ino
            if mount == Mount(mount.path, "writable"):  # It only keeps a folder in its place, and there can be many.
                os.close(fd)
            else:
                self._held[mount.path] = fd
            return self._inodes[mount.path]

    def _open(self, path: str) -> int:
        with self._root.reached(path) as location:
            return location.open(PASS | os.O_NONBLOCK)

    def renew(self, path: str, mount_over: Callable[[int], bool]) -> bool:
        """Have the same mount put on the file that is there now. Returns whether it has one."""
        try:
            fd = self._open(path)
        except FileError:
            return False
        status = os.fstat(fd)
        is_covered = status.st_ino == self._inodes[path]
        if not is_covered and stat.S_ISREG(status.st_mode) and mount_over(status.st_ino):
            self._inodes[path], is_covered = status.st_ino, True
            self._held[path], fd = fd, self._held[path]
        os.close(fd)
        return is_covered

    def forget(self, path: str) -> Mount | None:
        with self.lock:
            self._inodes.pop(path, None)
            if path in self._held:
                os.close(self._held.pop(path))
            return self.mounts.pop(path, None)

    def covers(self, path: str) -> bool:
        """Whether commands cannot reach the host's entry."""
        for above in reversed(ancestors(f"{path}/")):
            if mount := self.mounts.get(above):
                return mount.kind != "writable" or mount.shadow is not None
        return False

    def move(self, old: str, new: str) -> None:
        """Mounts go with a directory that the host renames."""
        for path in [path for path in self.mounts if is_below(path, old)]:
            moved = new + path[len(old) :]
            self.mounts[moved] = self.mounts.pop(path)._replace(path=moved)
            self._inodes[moved] = self._inodes.pop(path)
            if path in self._held:
                self._held[moved] = self._held.pop(path)
            if path in self.shadows:
                self.shadows[moved] = self.shadows.pop(path)
                self.shadows[moved].path = moved

    def is_replaced(self, path: str) -> bool:
        return path in self._inodes and self._inode(path) != self._inodes[path]

    def lost(self) -> list[Mount]:
        """Forget the mounts whose paths the host has replaced, since the kernel then drops them."""
        with self.lock:
            gone = [mount for path, mount in self.mounts.items() if self.is_replaced(path)]
            for mount in gone:
                self.forget(mount.path)
        return gone

    def _inode(self, path: str) -> int:
        try:
            return os.stat(path, dir_fd=self._root.fd, follow_symlinks=False).st_ino
        except PermissionError:
            return self._inodes[path]  # a command has closed a parent, which moves no mount
        except OSError:
            return 0

    def lift(self) -> None:
        for path in list(self.mounts):
            self.forget(path)
        while self.shadows:
            with suppress(FileError):
                self.shadows.popitem()[1].close()
