"""The mounts and shadows of one running sandbox in one tree, and what becomes of them as the host changes it."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from .._base.errors import FileError
from .._workspace.operations import ancestors
from .._workspace.resolver import PASS, Root
from .copies import is_below
from .mounts import Mount, pinned
from .placement import Placement
from .shadow import Shadow


class Cover:
    def __init__(self, root: Root) -> None:
        self._root = root
        self.mounts: dict[str, Mount] = {}
        self.shadows: dict[str, Shadow] = {}
        self._inodes: dict[str, int] = {}
        self._held: list[int] = []

    def lay(
        self, placement: Placement, folder: Path, make: Callable[[str, Path, dict[str, bool]], Shadow], *, pin: bool
    ) -> list[Mount]:
        """Returns what the backend must mount."""
        self.mounts = dict(placement.mounts)
        for path, mount in placement.mounts.items():
            with self._root.reached(path) as location:
                fd = location.open(PASS | os.O_NONBLOCK)
            self._inodes[path] = os.fstat(fd).st_ino
            # Held open so that the number is not used again: a file replaced twice would get its old one back.
            os.close(fd) if mount.kind == "writable" else self._held.append(fd)
        for path in placement.shadows:
            inside = (each for each in placement.mounts if is_below(each, path))
            mounted = {each[len(path) + 1 :]: each in placement.directories for each in inside}
            shadow = self.shadows[path] = make(path, folder / f"shadow-{os.urandom(4).hex()}", mounted)
            self.mounts[path], self._inodes[path] = Mount(path, "writable", str(shadow.directory)), shadow.inode
            shadow.fill()
        chosen = pinned(self.mounts) if pin else sorted(self.mounts.values())
        return [mount._replace(path=f"{self._root.path}/{mount.path}") for mount in chosen]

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
            self.mounts[moved], self._inodes[moved] = self.mounts.pop(path)._replace(path=moved), self._inodes.pop(path)
            if path in self.shadows:
                self.shadows[moved] = self.shadows.pop(path)
                self.shadows[moved].path = moved

    def lost(self) -> list[Mount]:
        """Forget the mounts whose paths the host has replaced, since the kernel then drops them."""
        gone = [path for path, inode in self._inodes.items() if self._inode(path) != inode]
        for path in gone:
            del self._inodes[path]
        return [self.mounts.pop(path) for path in gone]

    def _inode(self, path: str) -> int:
        try:
            return os.stat(path, dir_fd=self._root.fd, follow_symlinks=False).st_ino
        except PermissionError:
            return self._inodes[path]  # a command has closed a parent, which moves no mount
        except OSError:
            return 0

    def lift(self) -> None:
        self.mounts, self._inodes = {}, {}
        while self._held:
            os.close(self._held.pop())
        while self.shadows:
            with suppress(FileError):
                self.shadows.popitem()[1].close()
