"""A private copy of a directory that the host obeys, which commands see in its place.

Who wrote a file follows from the side on which it changed. The person's changes are copied in, and a command's are
copied out if they are allowed. Where both changed a file, the person's version stands and the other is set aside.

Here a `path` is from the top of the folder, and a `name` is the same entry's path from the root of the tree.
"""

import errno
import os
import stat
import time
from pathlib import Path

from .._base.errors import FileError
from .._trees.entry import Entry
from .._trees.read import load, unless_absent
from .._trees.tracker import Tracker
from .._trees.write import write_path
from .._workspace.operations import TEMPORARY_PREFIX
from .._workspace.paths import is_below, join, name_of
from .._workspace.resolver import Root
from .._workspace.rules import PathRules
from .change_filter import ChangeFilter
from .check import WAITS, Check, Finding
from .open_sandbox import remove
from .originals import Originals
from .pending import MAX_UNHELD_SECONDS, PendingChanges
from .shadow_copying import copy_across, without_directory_mode

EMPTY_FILE = Entry.of(stat.S_IFREG | 0o644)
EMPTY_FOLDER = Entry.of(stat.S_IFDIR | 0o755)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
# A command or the person can cause any of these by changing the folder meanwhile. The path is then tried again later.
_PASSING_ERRORS = {
    errno.EACCES,
    errno.EBUSY,
    errno.EEXIST,
    errno.EISDIR,
    errno.ELOOP,
    errno.ENAMETOOLONG,
    errno.ENOENT,
    errno.ENOTDIR,
    errno.ENOTEMPTY,
    errno.ENXIO,
    *_NO_ROOM,
}
_MAX_ROUNDS = 4  # A command that never stops writing must not keep a check from returning.


class FolderShadow:
    def __init__(
        self,
        root: Root,
        path: str,
        directory: Path,
        mount_points: dict[str, bool],
        rules: PathRules,
        change_filter: ChangeFilter,
        originals: Originals,
        pending: PendingChanges,
    ) -> None:
        """The copy of `path` is kept in `directory`.

        `mount_points` are the paths in it that have mounts of their own, and whether each is a directory.
        """
        self.path = path
        self.directory = directory
        self._root_path = root.path
        self._mount_points = mount_points
        self._rules = rules
        self._filter = change_filter
        self._originals = originals
        self._pending = pending
        self._base: dict[str, Entry | None] = {}  # What both sides last had.
        self._differing: set[str] = set()  # The paths at which the two sides may differ.
        self._held: dict[str, Entry | None] = {}  # The commands' versions that have been set aside.
        self.is_waiting = False  # A command's change has been neither copied out nor set aside.
        self._waiting_since = 0.0
        self.has_copied_out = False  # The last `reconcile` changed the host.
        self.host = Tracker(root.below(path), self._is_left_out, use_kernel=True)
        try:
            hosts_mode = stat.S_IMODE(os.fstat(self.host.root.fd).st_mode)
            os.chmod(directory, hosts_mode | stat.S_IRWXU)
            self.private = Tracker(Root(directory), self._is_left_out, use_kernel=True)
        except BaseException:
            self.host.root.close()
            raise
        self.host.follow("")
        self.private.follow("")

    def fill(self) -> None:
        """Copy in the host's files, and then the held changes. The shadow may have some files already."""
        self.read_changes(poll=True)
        self._base = {path: without_directory_mode(self.host.entries.get(path)) for path in self.private.entries}
        # Copying a host's file in counts as a save, which would drop a held change. So those are taken out meanwhile.
        names = [name for name in self._pending.by_path if name.startswith(f"{self.path}/")]
        waiting = {name: self._pending.by_path.pop(name) for name in names}
        self._reconcile(Check(between_commands=False))
        self._pending.by_path |= waiting
        for name, held in waiting.items():
            path = self._path_of(name)
            if not self._is_left_out(path):
                self._show(path, held.read())
        for path, is_directory in self._mount_points.items():
            if load(self.private.root, path) is None:
                write_path(self.private.root, path, EMPTY_FOLDER if is_directory else EMPTY_FILE)

    def _show(self, path: str, held: Entry | None) -> None:
        with unless_absent():
            if load(self.private.root, path) != held:
                copy_across(self.host, self.private, path, None)
                if held:
                    write_path(self.private.root, path, held)
            self._held[path] = held
            self._differing.add(path)

    def reset(self, name: str) -> None:
        """Have commands see the host's version again, by counting the difference as a change of the host's."""
        if is_below(name, self.path):
            path = self._path_of(name)
            self._base[path] = without_directory_mode(self.private.entries.get(path))
            self._differing.add(path)

    @property
    def is_overdue(self) -> bool:
        return self.is_waiting and time.monotonic() - self._waiting_since > MAX_UNHELD_SECONDS

    def read_changes(self, *, poll: bool) -> bool:
        """Returns whether either side has changed."""
        changed = self.host.refresh(poll=poll) | self.private.refresh(poll=poll)
        self._differing |= changed
        return bool(changed)

    def reconcile(self, check: Check) -> None:
        """Copy each change to the other side, or set it aside."""
        self.has_copied_out = False
        self._reconcile(check)

    def _reconcile(self, check: Check) -> None:
        for _ in range(_MAX_ROUNDS):
            self._filter.registry.forget_indexes()
            for path in sorted(self._differing, key=self._writes_before_removals):
                self._try_to_reconcile(path, check)
            if not self.read_changes(poll=False):
                break
        if not self.is_waiting or self.is_overdue:
            self._waiting_since = time.monotonic()
        self.is_waiting = not all(self._is_held(path) for path in self._differing)

    def _writes_before_removals(self, path: str) -> tuple[int, int, str]:
        """A key for sorting. A folder is made before what it holds, and is removed after it."""
        is_on_both_sides = path in self.host.entries and path in self.private.entries
        if is_on_both_sides or self._base.get(path) is None:
            return 0, 0, path
        return 1, -path.count("/"), path

    def _try_to_reconcile(self, path: str, check: Check) -> None:
        try:
            if self._reconcile_path(path, check):
                self._differing.discard(path)
                self._held.pop(path, None)
                self._pending.withdraw(join(self.path, path))
        except (OSError, FileError) as error:
            if error.errno not in _PASSING_ERRORS:
                raise
            is_unheld = self._held.get(path) != self.private.entries.get(path)
            if error.errno in _NO_ROOM and check.between_commands and is_unheld:
                self._hold(path, load(self.private.root, path), "waits for room on the disk", check)
            self.host.recheck(path)
            self.private.recheck(path)

    def _reconcile_path(self, path: str, check: Check) -> bool:
        """Returns whether the two sides now agree."""
        if self._is_left_out(path):
            return True
        hosts = without_directory_mode(self.host.entries.get(path))
        private = without_directory_mode(self.private.entries.get(path))
        base = self._base.get(path)
        if hosts == private:
            self._base[path] = private
            return True
        if hosts == base:
            return self._copy_out(path, check)
        if private is not None and private != base:  # Both sides have changed.
            if hosts is None and not self._is_protected(path, private):
                return self._copy_out(path, check)  # A deletion does not win over work on an ordinary file.
            if not private.is_directory and not self._is_held(path):
                conflict = "was changed by the person and by a command at the same time"
                self._hold(path, load(self.private.root, path), f"{conflict}, and the person's version stands", check)
        self._pending.stop_showing(join(self.path, path))
        self._copy_in(path)
        return True

    def _copy_in(self, path: str) -> None:
        entry = load(self.host.root, path)
        if entry and _is_special_file(entry):
            entry = None
        self._base[path] = copy_across(self.host, self.private, path, entry)

    def _copy_out(self, path: str, check: Check) -> bool:
        """Bring as much of a command's change to the host as is allowed. Returns whether the two sides now agree."""
        new = load(self.private.root, path)
        if self._is_protected(path, new) or self._is_protected(path, self.host.entries.get(path)):
            return self._copy_out_protected(path, new, check)
        if new is None or not _is_special_file(new):
            self._write_to_host(path, new)
        return True

    def _copy_out_protected(self, path: str, new: Entry | None, check: Check) -> bool:
        name = join(self.path, path)
        old = load(self.host.root, path)
        if name in self._originals.changes or old != self._originals.entries.get(name, old):
            return False  # The person has just changed it too, and that is dealt with first.
        is_directory = new is not None and new.is_directory
        if old is None and is_directory:
            # A new protected folder reaches the host only with the first file in it that does.
            self._held[path] = self.private.entries.get(path)
            return False

        absolute = f"{self._root_path}/{name}"
        allowed = self._filter.allowed_version(absolute, old, new)
        if allowed != old:
            if self._filter.registry.is_unknown_to_git(absolute, old):
                self._copy_in(path)
                message = "holds work of the person's that git does not have, so it stays"
                check.findings.append(Finding(name, "kept", message))
                return True
            self._replace_original(path, allowed, check)
        if allowed == new:
            return True
        if not is_directory and not self._is_held(path) and (check.between_commands or self.is_overdue):
            self._hold(path, new, WAITS.format("the change" if new else "its removal"), check)
        return False

    def _replace_original(self, path: str, entry: Entry | None, check: Check) -> None:
        name = join(self.path, path)
        self._originals.prepare_replacement(name, entry, check)
        self._write_to_host(path, entry)
        if entry and entry.is_directory:
            entry = load(self.host.root, path)  # It may have another mode there.
        self._originals.accept(name, entry)
        self._originals.tracker.recheck(name)

    def _write_to_host(self, path: str, entry: Entry | None) -> None:
        self._base[path] = copy_across(self.private, self.host, path, entry)
        self.has_copied_out = True

    def hold_the_rest(self, check: Check) -> None:
        """The shadow is about to go. Set aside the files that have not reached the host, and now never will."""
        for path in self._differing:
            private = self.private.entries.get(path)
            if private and not private.is_directory and private != self._base.get(path) and not self._is_held(path):
                message = "could not be written to the host, where it was locked or in use"
                self._hold(path, load(self.private.root, path), message, check)

    def _hold(self, path: str, entry: Entry | None, message: str, check: Check) -> None:
        self._held[path] = self.private.entries.get(path)
        self._pending.hold(join(self.path, path), entry, message, check)

    def _is_held(self, path: str) -> bool:
        """Whether what commands now see at this path has been set aside."""
        return path in self._held and self._held[path] == self.private.entries.get(path)

    def _is_left_out(self, path: str) -> bool:
        """Whether it is copied in neither direction."""
        if path in self._mount_points or name_of(path).startswith(TEMPORARY_PREFIX):
            return True
        return self._rules.is_hidden(join(self.path, path), False)

    def _is_protected(self, path: str, entry: Entry | None) -> bool:
        if entry is None:
            return False
        name = join(self.path, path)
        is_protected = self._rules.is_protected(name, entry.is_directory, is_link=entry.is_link)
        return is_protected and not self._originals.is_sample_hook(name)

    def _path_of(self, name: str) -> str:
        return name[len(self.path) + 1 :]

    def close(self) -> None:
        for side in (self.host, self.private):
            side.watch.close()
            side.root.close()
        remove(self.directory)


def _is_special_file(entry: Entry) -> bool:
    """A FIFO, socket or device is never copied, since it would join the two sides or mean nothing."""
    return not (entry.is_directory or entry.is_file or entry.is_link)
