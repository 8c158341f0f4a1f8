"""The mounts and shadows of one running sandbox in one tree, and what becomes of them as the host changes it."""

import os
from contextlib import suppress

from .._base.errors import FileError
from .._workspace.operations import ancestors
from .._workspace.resolver import PASS, Root
from .copies import is_below
from .mounts import Mount
from .shadow import Shadow


class Cover:
    def __init__(self, root: Root) -> None:
        self._root = root
        self.mounts: dict[str, Mount] = {}
        self.shadows: dict[str, Shadow] = {}  # of folders
        self._inodes: dict[str, int] = {}
        # Each is held open so that its number is not used again: a file replaced twice would get its old one back.
        self._held: dict[str, int] = {}

    def add(self, mount: Mount) -> int:
        """Returns the inode that it covers."""
        self.forget(mount.path)
        with self._root.reached(mount.path) as location:
            fd = location.open(PASS | os.O_NONBLOCK)
        self.mounts[mount.path], self._inodes[mount.path] = mount, os.fstat(fd).st_ino
        if mount == Mount(mount.path, "writable"):  # It only keeps a folder in its place, and there can be many.
            os.close(fd)
        else:
            self._held[mount.path] = fd
        return self._inodes[mount.path]

    def forget(self, path: str) -> Mount | None:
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

    def lost(self) -> list[Mount]:
        """Forget the mounts whose paths the host has replaced, since the kernel then drops them."""
        gone = [self.mounts[path] for path, inode in self._inodes.items() if self._inode(path) != inode]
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
