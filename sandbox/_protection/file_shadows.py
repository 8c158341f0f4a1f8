"""Private copies of single protected files, each mounted over the host's.

Commands cannot reach the host's file, so a change there is the person's, and it flows in. Nothing flows out: a
command's change waits for review, and where git would replace the file, the host writes the version that the index
names.
"""

import os
import time
from dataclasses import dataclass
from pathlib import Path

from .._trees.entry import Entry
from .._trees.read import load, opened_directory
from .._trees.watch import Watch
from .._trees.write import overwrite
from .._workspace.resolver import Root
from .look import WAITS, Look
from .originals import Originals
from .pending import Pending

_WAITING_SECONDS = 1.0
_NOT_STAGED = ", and `git add` leaves it out"


@dataclass
class _File:
    name: str  # of the private copy
    base: Entry  # the host's version, as the copy last had it
    told: Entry | None = None  # the command's version that is on the list


class FileShadows:
    def __init__(self, folder: Path, owner: tuple[int, int], originals: Originals, pending: Pending) -> None:
        folder.mkdir()
        self._root, self._owner, self._originals, self._pending = Root(folder), owner, originals, pending
        self.watch = Watch(self._root, content=True, use_kernel=True)
        self._files: dict[str, _File] = {}
        self._waiting_since: float | None = None

    @property
    def paths(self) -> set[str]:
        return set(self._files)

    def is_due(self, *, is_boundary: bool) -> bool:
        if self._waiting_since is None:
            return False
        return is_boundary or time.monotonic() - self._waiting_since > _WAITING_SECONDS

    def add(self, path: str, original: Entry, shown: Entry | None = None) -> str:
        """Returns the file to mount. `shown` is a version of a command's that is on the list."""
        if not self._files:
            with opened_directory(self._root, "") as fd:
                self.watch.add(fd, os.fstat(fd), "")
        self._files[path] = file = _File(os.urandom(6).hex(), original, shown)
        private = Path(self._root.path, file.name)
        private.touch()
        if os.geteuid() == 0:
            os.chown(private, *self._owner)
        self._write(file, shown or original)
        return str(private)

    def rebase(self, path: str) -> None:
        """The host's version has changed for the mount's sake, and the command's stays in view."""
        self._files[path].base = self._originals.copies[path]

    def show(self, path: str, copy: Entry) -> None:
        """A version that is on the list."""
        self._files[path].told = copy
        self._write(self._files[path], copy)

    def remove(self, path: str, look: Look) -> None:
        if file := self._files.pop(path, None):
            self._hold(path, file, look)
            os.unlink(file.name, dir_fd=self._root.fd)

    def _write(self, file: _File, copy: Entry) -> None:
        """In place, since the mount is of this very inode."""
        overwrite(self._root, file.name, copy)

    def reset(self, path: str) -> None:
        if file := self._files.get(path):
            file.told = None
            self._write(file, file.base)

    def reconcile(self, look: Look, *, poll: bool) -> None:
        is_due = self.is_due(is_boundary=look.is_boundary) or look.is_boundary
        has_news = bool(self.watch.take(poll=poll)) or look.is_final or self._waiting_since is not None
        is_waiting = False
        for path, file in self._files.items():
            original = self._originals.copies.get(path)
            if original and original.text is not None and original != file.base:
                self._hold(path, file, look, original)
                self._pending.leave(path)
                file.base = original
                self.reset(path)
            elif has_news and is_due:
                self._hold(path, file, look)
            elif has_news:
                is_waiting |= load(self._root, file.name) != (file.told or file.base)
        if not is_waiting:
            self._waiting_since = None
        elif self._waiting_since is None:
            self._waiting_since = time.monotonic()

    def _hold(self, path: str, file: _File, look: Look, original: Entry | None = None) -> None:
        ours = load(self._root, file.name)
        if ours in (file.base, original):
            self._pending.settle(path)
            file.told = None
        elif ours != file.told:
            self._pending.hold(path, ours, WAITS.format("the change") + _NOT_STAGED, look)
            file.told = ours

    def close(self) -> None:
        self.watch.close()
        self._root.close()
