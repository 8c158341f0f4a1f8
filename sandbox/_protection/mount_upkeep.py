"""Keeps one tree's mounts right while the sandbox runs.

The kernel drops a mount when the host replaces the file beneath it, and a new path has none. Such a path gets a mount
in the running sandbox where that is possible. Otherwise `needs_new_mounts` asks for a restart between commands, or
`exposed` ends the commands at once.
"""

import stat
import time

from .._trees.read import status_at
from .._trees.walk import statuses
from .._workspace.mounts import Mount
from .._workspace.operations import is_placeholder
from .._workspace.paths import ancestors, is_below, name_of
from .._workspace.rules import RELOADED
from .check import Check
from .mount_table import is_mask
from .protected_tree import ProtectedTree

_SAVING_SECONDS = 0.02  # An editor may remove a file this long before it makes the new one.
_SETTLING_SECONDS = 1.0  # A file that git has just brought gets no mount yet, since git's next step may replace it.


class MountUpkeep:
    def __init__(self, tree: ProtectedTree) -> None:
        self._tree = tree
        self._wanted_shadows: dict[str, float] = {}  # Each path has the time since which it has wanted one.
        self._unmasked: dict[str, int] = {}  # These hidden paths were made by commands. Each has a fingerprint.

    def has_work(self, *, between_commands: bool) -> bool:
        return bool(self._wanted_shadows or (between_commands and self._unmasked))

    def note_new_mounts(self) -> None:
        for path in self._unmasked.keys() & self._tree.mounts.by_path.keys():
            del self._unmasked[path]

    def cancel_shadows(self) -> None:
        self._wanted_shadows.clear()

    def replace_lost_mounts(self, check: Check) -> None:
        with self._tree.mounts.lock:
            for mount in self._tree.mounts.take_lost():
                self._replace_lost_mount(mount, check)

    def _replace_lost_mount(self, mount: Mount, check: Check) -> None:
        tree = self._tree
        path = mount.path
        was_file = tree.has_original_file(path)
        is_outside_git = tree.rules.inside_git(path) is None
        tree.shadows.remove(path, check)
        tree.repositories.drop(path)
        tree.needs_discovery = True
        tree.needs_saving = True
        if is_mask(mount):
            if not tree.has_later_masks or tree.rules.must_hide(path, mount.kind == "masked_directory"):
                tree.exposed = path
        elif path in tree.too_large or tree.options.prevent:
            tree.exposed = path
        elif was_file and is_outside_git and self._mount_file_again(mount, check):
            return
        elif mount.shadow and tree.shadows.mounter and is_outside_git:
            self._wanted_shadows[path] = time.monotonic()
            return
        if status_at(tree.root, path) is not None:
            tree.needs_new_mounts = True

    def _mount_file_again(self, mount: Mount, check: Check) -> bool:
        """The person has replaced or removed a file. Returns whether it has a mount again."""
        tree = self._tree
        if status_at(tree.root, mount.path) is None:
            time.sleep(_SAVING_SECONDS)
        status = status_at(tree.root, mount.path)
        is_file = status is not None and stat.S_ISREG(status.st_mode)
        is_mounted = is_file and tree.shadows.mount_over(mount.path)
        tree.saves.end_gap(mount.path)
        if status and mount.shadow and not is_mounted and not check.is_idle:
            tree.exposed = mount.path  # The person's next save could not be told from a command's.
        tree.repositories.recheck()
        return is_mounted

    def notice_hidden_paths(self, touched: set[str], check: Check) -> None:
        """A hidden path that a command made needs no mask until the person puts something of their own into it."""
        tree = self._tree
        paths = touched | self._unmasked.keys() if check.between_commands else touched
        for path in paths:
            old_fingerprint = self._unmasked.pop(path, None)
            if tree.options.mounts and path in tree.index.hidden and path not in tree.mounts.by_path:
                stamps = tuple((status.st_ino, status.st_ctime_ns) for _, status in statuses(tree.root, path))
                self._unmasked[path] = hash(stamps)
                if self._unmasked[path] != old_fingerprint and not check.may_have_run:
                    tree.needs_new_mounts = True

    def notice_persons_new_paths(self, paths: list[str]) -> None:
        """Ask for a restart if one of them wants a mount that a running sandbox cannot get."""
        tree = self._tree
        if not tree.options.mounts:
            return
        for path in paths:
            if tree.mounts.covers(path) or tree.originals.entries[path].is_link or tree.must_stay_removable(path):
                continue
            if self._mount_point_for(path) is None:
                tree.needs_new_mounts = True
                return

    def _mount_point_for(self, path: str) -> str | None:
        """Where a shadow would cover this path, if the running sandbox can get one."""
        tree = self._tree
        if not tree.options.shadows or tree.options.prevent:
            return None
        outermost = next((each for each in (*ancestors(path), path) if each in tree.index.protected), None)
        if outermost is None or tree.must_stay_removable(outermost):
            return None
        return tree.shadows.mount_point_for(outermost)

    def move_into_shadow(self, path: str, check: Check) -> bool:
        """For a change that may not stay on the host. Commands go on seeing it, and cannot make it there again.

        Returns whether that worked.
        """
        tree = self._tree
        if check.is_final or tree.mounts.covers(path):
            return False
        mount_point = self._mount_point_for(path)
        if mount_point is None or not tree.shadows.replace(mount_point, check):
            return False
        self._note_new_shadow()
        return True

    def notice_files_without_shadow(self) -> None:
        """Each protected file should have a shadow, so that the person's next save of it is theirs for certain."""
        tree = self._tree
        if not tree.shadows.mounter:
            return
        for path, entry in tree.originals.entries.items():
            if entry.text is None or tree.mounts.covers(path):
                continue
            if mount_point := self._mount_point_for(path):
                status = status_at(tree.root, mount_point)
                if status and not is_placeholder(status):
                    self._wanted_shadows.setdefault(mount_point, time.monotonic())

    def add_wanted_shadows(self, check: Check) -> None:
        for path, since in list(self._wanted_shadows.items()):
            is_changing = any(is_below(changed, path) for changed in self._tree.originals.changes)
            is_due = check.between_commands or time.monotonic() - since > _SETTLING_SECONDS
            if is_due and not is_changing:
                del self._wanted_shadows[path]
                self._add_shadow(path, check)

    def _add_shadow(self, path: str, check: Check) -> None:
        tree = self._tree
        if check.is_final or not tree.shadows.mounter or tree.mounts.covers(path):
            return
        exists = status_at(tree.root, path) is not None
        if not exists and name_of(path) not in RELOADED:
            return
        # If a command may have it open, the entry is replaced by one that no command has reached.
        can_stay = exists and check.is_idle
        is_mounted = tree.shadows.mount_over(path) if can_stay else tree.shadows.replace(path, check)
        if exists and not is_mounted:
            tree.needs_new_mounts = True
        self._note_new_shadow()

    def _note_new_shadow(self) -> None:
        self._tree.needs_saving = True
        self._tree.repositories.recheck()  # git inside must be kept off a file that it can no longer replace.
