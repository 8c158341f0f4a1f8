"""The mounts of one running sandbox in one tree, and what becomes of them as the host changes the tree."""

import os
import stat
import threading
from collections.abc import Callable
from contextlib import suppress

from .._base.errors import FileError
from .._workspace.mounts import Mount
from .._workspace.paths import ancestors, is_below
from .._workspace.resolver import PASS, Root
from .folder_shadow import FolderShadow


def is_mask(mount: Mount) -> bool:
    return mount.kind in ("masked_file", "masked_directory")


def is_pin(mount: Mount) -> bool:
    """Whether it shows the host's own folder, and only keeps commands from renaming it."""
    return mount.kind == "writable" and mount.shadow is None


class MountTable:
    def __init__(self, root: Root) -> None:
        self._root = root
        self.by_path: dict[str, Mount] = {}
        self.folder_shadows: dict[str, FolderShadow] = {}
        self._inodes: dict[str, int] = {}  # What each mount lies on.
        # Each inode is kept open so that its number is not used again. A file replaced twice could get its old one.
        self._descriptors: dict[str, int] = {}
        self.lock = threading.RLock()  # `renew` is called from another thread than the rest.

    def add(self, mount: Mount) -> int:
        """Returns the inode that it lies on."""
        with self.lock:
            self.forget(mount.path)
            fd = self._open(mount.path)
            self._inodes[mount.path] = os.fstat(fd).st_ino
            self.by_path[mount.path] = mount
            if is_pin(mount):  # There can be too many to keep open, and they cover nothing.
                os.close(fd)
            else:
                self._descriptors[mount.path] = fd
            return self._inodes[mount.path]

    def _open(self, path: str) -> int:
        with self._root.locate_listed(path) as location:
            return location.open(PASS | os.O_NONBLOCK)

    def renew(self, path: str, mount_over: Callable[[int], bool]) -> bool:
        """Have the same mount put on the file that is there now. Returns whether that has one."""
        try:
            fd = self._open(path)
        except FileError:
            return False
        status = os.fstat(fd)
        is_same_file = status.st_ino == self._inodes[path]
        if is_same_file or not (stat.S_ISREG(status.st_mode) and mount_over(status.st_ino)):
            os.close(fd)
            return is_same_file
        self._inodes[path] = status.st_ino
        os.close(self._descriptors[path])
        self._descriptors[path] = fd
        return True

    def forget(self, path: str) -> None:
        with self.lock:
            self._inodes.pop(path, None)
            if path in self._descriptors:
                os.close(self._descriptors.pop(path))
            self.by_path.pop(path, None)

    def covers(self, path: str) -> bool:
        """Whether commands cannot write the host's entry. The innermost mount decides."""
        for top in (path, *reversed(ancestors(path))):
            if mount := self.by_path.get(top):
                return not is_pin(mount)
        return False

    def move(self, old_top: str, new_top: str) -> None:
        """Mounts go with a directory that the host renames."""
        for path in [path for path in self.by_path if is_below(path, old_top)]:
            moved = new_top + path.removeprefix(old_top)
            self.by_path[moved] = self.by_path.pop(path)._replace(path=moved)
            self._inodes[moved] = self._inodes.pop(path)
            if path in self._descriptors:
                self._descriptors[moved] = self._descriptors.pop(path)
            if path in self.folder_shadows:
                self.folder_shadows[moved] = self.folder_shadows.pop(path)
                self.folder_shadows[moved].path = moved

    def is_replaced(self, path: str) -> bool:
        """Whether the host has removed or replaced what a mount lay on. The kernel then drops the mount."""
        if path not in self._inodes:
            return False
        try:
            status = os.stat(path, dir_fd=self._root.fd, follow_symlinks=False)
        except PermissionError:
            return False  # A command has closed a parent, which moves no mount.
        except OSError:
            return True
        return status.st_ino != self._inodes[path]

    def take_lost(self) -> list[Mount]:
        """Forget and return the mounts that the kernel has dropped."""
        with self.lock:
            lost = [mount for path, mount in self.by_path.items() if self.is_replaced(path)]
            for mount in lost:
                self.forget(mount.path)
        return lost

    def clear(self) -> None:
        for path in list(self.by_path):
            self.forget(path)
        while self.folder_shadows:
            _, shadow = self.folder_shadows.popitem()
            with suppress(FileError):
                shadow.close()
