"""Private copies of single protected files, each mounted over the host's.

Commands cannot reach the host's file, so a change there is the person's, and it is copied in. Nothing is copied out: a
command's change waits for review, and where git would replace the file, the host writes the version that the index
names. A copy is always written in place, since the mount is of that very inode.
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
from .check import WAITS, Check
from .originals import Originals
from .pending import MAX_UNHELD_SECONDS, PendingChanges

_HELD_MESSAGE = WAITS.format("the change") + ", and `git add` leaves it out"


@dataclass
class _FileShadow:
    name: str  # The private copy's name in our folder.
    base: Entry  # The host's version, as the copy last had it.
    held: Entry | None = None  # The command's version that has been set aside.


class FileShadows:
    def __init__(self, folder: Path, owner: tuple[int, int], originals: Originals, pending: PendingChanges) -> None:
        folder.mkdir()
        self._root = Root(folder)
        self._owner = owner
        self._originals = originals
        self._pending = pending
        self.watch = Watch(self._root, content=True, use_kernel=True)
        self._shadows: dict[str, _FileShadow] = {}
        self._waiting_since: float | None = None  # Since then, a command's change has not been set aside.

    @property
    def paths(self) -> set[str]:
        return set(self._shadows)

    def is_due(self, *, between_commands: bool) -> bool:
        if self._waiting_since is None:
            return False
        return between_commands or time.monotonic() - self._waiting_since > MAX_UNHELD_SECONDS

    def add(self, path: str, original: Entry, held: Entry | None = None) -> str:
        """Returns the file to mount. Commands see `held` in it, if that is given."""
        if not self._shadows:
            with opened_directory(self._root, "") as fd:
                self.watch.add(fd, os.fstat(fd), "")
        shadow = _FileShadow(os.urandom(6).hex(), original, held)
        self._shadows[path] = shadow
        private = Path(self._root.path, shadow.name)
        private.touch()
        if os.geteuid() == 0:
            os.chown(private, *self._owner)
        overwrite(self._root, shadow.name, held or original)
        return str(private)

    def rebase(self, path: str) -> None:
        """We have changed the host's file only to have something to mount on, so commands keep their version."""
        self._shadows[path].base = self._originals.entries[path]

    def show(self, path: str, held: Entry) -> None:
        """Have commands see a version that has been set aside."""
        shadow = self._shadows[path]
        shadow.held = held
        overwrite(self._root, shadow.name, held)

    def reset(self, path: str) -> None:
        """Have commands see the host's version again."""
        if shadow := self._shadows.get(path):
            shadow.held = None
            overwrite(self._root, shadow.name, shadow.base)

    def remove(self, path: str, check: Check) -> None:
        if shadow := self._shadows.pop(path, None):
            self._hold_if_changed(path, shadow, check)
            os.unlink(shadow.name, dir_fd=self._root.fd)

    def reconcile(self, check: Check, *, poll: bool) -> None:
        """Copy the person's saves in, and set aside what commands have written."""
        is_due = check.between_commands or self.is_due(between_commands=False)
        has_events = bool(self.watch.take(poll=poll))
        # The last check reads every copy, since a write through a memory map raises no event.
        may_have_changed = has_events or check.is_final or self._waiting_since is not None
        is_waiting = False
        for path, shadow in self._shadows.items():
            original = self._originals.entries.get(path)
            if original and original.text is not None and original != shadow.base:
                self._copy_in(path, shadow, original, check)
            elif may_have_changed and is_due:
                self._hold_if_changed(path, shadow, check)
            elif may_have_changed and load(self._root, shadow.name) != (shadow.held or shadow.base):
                is_waiting = True
        if not is_waiting:
            self._waiting_since = None
        elif self._waiting_since is None:
            self._waiting_since = time.monotonic()

    def _copy_in(self, path: str, shadow: _FileShadow, original: Entry, check: Check) -> None:
        """The person's save replaces what a command wrote, which stays on the list for review."""
        self._hold_if_changed(path, shadow, check, original)
        self._pending.stop_showing(path)
        shadow.base = original
        self.reset(path)

    def _hold_if_changed(self, path: str, shadow: _FileShadow, check: Check, original: Entry | None = None) -> None:
        private = load(self._root, shadow.name)
        if private in (shadow.base, original):
            self._pending.withdraw(path)
            shadow.held = None
        elif private != shadow.held:
            self._pending.hold(path, private, _HELD_MESSAGE, check)
            shadow.held = private

    def close(self) -> None:
        self.watch.close()
        self._root.close()
