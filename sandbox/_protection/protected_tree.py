"""The parts that protect one directory tree, and the work that they have left for each other."""

import os
import stat

from .._base.places import is_within
from .._trees.entry import Entry
from .._trees.index import PathIndex
from .._trees.read import status_at
from .._trees.watch import Watch
from .._trees.write import overwrite, write_path
from .._workspace.paths import is_below, join
from .._workspace.resolver import Root
from .._workspace.rules import PathRules
from .change_filter import ChangeFilter
from .check import Check
from .discovery import PathDiscovery
from .editor_saves import EditorSaves
from .host_directories import HostDirectories
from .mount_table import MountTable
from .open_sandbox import OpenSandbox
from .originals import Originals
from .pending import PendingChanges
from .placement import ProtectionOptions, ignores_case
from .recovery_record import RecoveryRecord
from .registry import RegisteredTree
from .repositories import Repositories
from .set_aside import HeldChanges
from .shadows import Shadows

MAX_ORIGINALS = 10_000  # Below one protected path. Each is kept in memory, and has a watch of its own.


class ProtectedTree:
    """Paths are from `root`, unless they are said to be absolute."""

    def __init__(
        self,
        root: Root,
        rules: PathRules,
        top: str,
        depth: int | None,
        change_filter: ChangeFilter,
        host: HostDirectories,
        options: ProtectionOptions,
        own_code: set[str],
    ) -> None:
        """Protects what lies below `top`. `own_code` is this program's, which is too large to keep copies of."""
        self.root = root
        self.rules = rules
        self.top = os.path.normpath(f"{root.path}/{top}")  # This one is absolute.
        self.filter = change_filter
        self.registry = change_filter.registry
        self.own_code = own_code
        self.too_large = set(own_code)  # These are protected, but only a mount can do so.
        self.ignores_case = ignores_case(root, top)
        self.options = options._replace(mounts=False, shadows=False) if self.ignores_case else options

        use_kernel = not self.ignores_case
        self.index = PathIndex(root, rules, top, depth=depth, use_kernel=use_kernel)
        self.discovery = PathDiscovery(root, rules, self.index, self.too_large)
        self.held = HeldChanges(root, self.registry.workspace)
        self.mounts = MountTable(root)
        self.originals = Originals(root, rules, change_filter, self.held, use_kernel=use_kernel)
        self.repositories = Repositories(root, rules, change_filter, self.held, host, options.git)
        self.sandbox = OpenSandbox(self.top, os.stat(self.top).st_ino)
        self.pending = PendingChanges(self.held)
        self.shadows = Shadows(
            root, top, rules, self.sandbox.directory, self.mounts, change_filter, self.originals, self.pending
        )
        self.saves = EditorSaves(root.path, self.mounts, self.originals.tracker.watch, lambda: self.shadows.files.paths)
        self.registry.trees.append(
            RegisteredTree(root.path, self.top, rules, self.originals.entries, self._mounted_files, self.write_for_git)
        )

        self.is_armed = False  # The mounts have been chosen, so commands may run.
        self.needs_discovery = True  # A setting or link has changed, and may name further paths.
        self.needs_saving = True  # The recovery record is out of date.
        self.needs_new_mounts = False  # The sandbox should be restarted once it is idle.
        self.has_later_masks = False  # `LaterMasks` renews a mask that the host has taken off.
        self.exposed: str | None = None  # Only a mount can protect this path, and it has none, so commands must end.

    def absolute(self, path: str) -> str:
        return f"{self.root.path}/{path}"

    def is_directory(self, path: str) -> bool:
        status = status_at(self.root, path)
        return status is not None and stat.S_ISDIR(status.st_mode)

    def has_original_file(self, path: str) -> bool:
        """Whether the person's version is a regular file whose content is known."""
        original = self.originals.entries.get(path)
        return original is not None and original.text is not None

    def _mounted_files(self) -> set[str]:
        if self.options.mounts:
            return self.shadows.files.paths | self.index.hidden
        return self.shadows.files.paths

    @property
    def watches(self) -> list[Watch]:
        watches = [self.index.watch, self.originals.tracker.watch, self.shadows.files.watch, self.pending.watch]
        for shadow in self.mounts.folder_shadows.values():
            watches += (shadow.host.watch, shadow.private.watch)
        return watches + self.repositories.watches

    def distrust_events(self) -> None:
        """Have the next check read all that commands could write. A write through a memory map raises no event."""
        self.originals.tracker.distrust()
        for shadow in self.mounts.folder_shadows.values():
            shadow.private.distrust()

    def git_directories(self) -> list[str]:
        """Outermost first."""
        candidates = (*self.index.dot_gits, *self.discovery.bare_repositories)
        found = [path for path in candidates if self.is_directory(path)]
        if self.rules.inside_git(self.index.top) == "" and self.index.top not in found:
            found.append(self.index.top)
        return sorted(found, key=lambda path: (path.count("/"), path))

    def must_stay_removable(self, path: str, clones: list[str] | None = None) -> bool:
        """Whether a mount here would keep git from removing a linked worktree, a submodule or one of `clones`."""
        work_tree = self.rules.sole_work_tree(path)
        dot_git = path if work_tree is None else f"{work_tree}/.git"
        is_nested = dot_git.endswith("/.git") and dot_git != join(self.index.top, ".git")
        if is_nested and not self.is_directory(dot_git):
            return True
        return any(is_below(dot_git, clone) for clone in clones or ())

    def watch_repositories(self, check: Check) -> None:
        """Watch those that commands can write, and whose commits could bring a protected file."""
        if not self.is_armed or self.options.read_only:
            return
        for directory in self.registry.repositories_with_protected_files:
            path = os.path.relpath(directory, self.root.path)
            if is_within(directory, self.top) and not self.mounts.covers(path):
                is_new = check.may_have_run and self.registry.ledger.was_made(directory)
                self.repositories.watch_in_place(path, is_new=is_new)

    def write_for_git(self, path: str, entry: Entry | None, check: Check) -> None:
        """Write a protected file as git inside would have, if the file had no mount."""
        if path in self.originals.changes:
            return  # It has just changed on the host, and that must not be overwritten unseen.
        self.originals.warn_if_old(path, entry, check)
        if entry and entry.text is not None and path in self.shadows.files.paths:
            overwrite(self.root, path, entry)
        else:
            self.shadows.remove(path, check)
            write_path(self.root, path, entry)
        self.originals.accept(path, entry)
        self.originals.tracker.wrote(path, entry)

    @property
    def is_record_due(self) -> bool:
        """Until the mounts have been chosen no command runs, so a kill would leave nothing to check."""
        return self.needs_saving and self.is_armed

    def save_recovery_record(self) -> None:
        """Save what another sandbox needs to finish the check, should this one be killed."""
        in_reach = {path: entry for path, entry in self.originals.entries.items() if not self.mounts.covers(path)}
        covered = {path for path in self.mounts.by_path if self.mounts.covers(path)} | self.too_large
        record = RecoveryRecord(
            exact=sorted(self.rules.exact),
            git_directories=sorted(self.discovery.bare_repositories),
            originals=in_reach,
            covered=sorted(covered),
        )
        self.sandbox.save(record)
        self.needs_saving = False

    def close(self, *, is_finished: bool) -> None:
        self.repositories.drop()
        self.mounts.clear()
        self.shadows.close()
        self.pending.close()
        # Removing a placeholder would take off the mount that another sandbox has on it.
        if self.options.shadows and not self.options.read_only and self.sandbox.is_alone:
            self.shadows.remove_placeholders(self.index.protected)
        self.index.watch.close()
        self.originals.tracker.watch.close()
        self.sandbox.close(is_finished=is_finished)
