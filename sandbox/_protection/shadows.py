"""Gives protected paths their shadows: before a sandbox starts, and while it runs.

A mount needs something of the host's to lie on. Where a name does not exist, that is a placeholder: an empty file or
folder with the time zero, which is removed when the last sandbox on the tree has closed.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from .._base.errors import FileError
from .._supervisor import kernel
from .._trees.entry import Entry
from .._trees.read import MAX_LOADED_BYTES, load, status_at, unless_absent
from .._trees.walk import is_larger, statuses
from .._trees.watch import Watch
from .._trees.write import overwrite, write_path
from .._workspace import operations
from .._workspace.mounts import Mount, Mounter
from .._workspace.operations import KEEP_FILE, TEMPORARY_PREFIX, is_placeholder
from .._workspace.paths import is_below, join, name_of, parent_of
from .._workspace.resolver import LIST, Root
from .._workspace.rules import RELOADED, PathRules
from .change_filter import ChangeFilter
from .check import WAITS, Check
from .file_shadows import FileShadows
from .folder_shadow import EMPTY_FILE, EMPTY_FOLDER, FolderShadow
from .mount_table import MountTable, is_pin
from .originals import Originals
from .pending import PendingChanges
from .placement import SETTINGS_FOLDERS, Placement

_APPEARED = "appeared or changed while a command ran"
_RENAME_NOREPLACE = 1
_RENAME_EXCHANGE = 2
_STAGED = "entry"  # This is what `Mounter.mount_inside` calls the entry that it makes.
_CLOSED = 0o400  # A folder with this mode can be listed, but not entered.
# A command decides how many shadows a running sandbox wants, and how large they are.
_MAX_LATE_SHADOWS = 100
_MAX_LATE_ENTRIES = 1000
_MAX_LOADED_ENTRIES = 10 * _MAX_LATE_ENTRIES  # A folder can grow after it has been measured.


class Shadows:
    def __init__(
        self,
        root: Root,
        top: str,
        rules: PathRules,
        folder: Path,
        mounts: MountTable,
        change_filter: ChangeFilter,
        originals: Originals,
        pending: PendingChanges,
    ) -> None:
        """For what lies below `top`. The private copies are kept in `folder`."""
        self._root = root
        self._top = top
        self._rules = rules
        self._folder = folder
        self._mounts = mounts
        self._filter = change_filter
        self._originals = originals
        self._pending = pending
        self.files = FileShadows(folder / "files", root.owner, originals, pending)
        self.mounter: Mounter | None = None  # It is set while a sandbox runs that can get more mounts.
        self._placeholders: set[str] = set()
        self._late_shadows = 0

    def make_placeholders(self) -> None:
        """For the folders that a running program would reload at once, and for what an earlier sandbox has held."""
        self._pending.resume()
        wanted: dict[str, Entry] = {}
        # A program that fills a new project wants its directory empty, so this is only for checkouts.
        if status_at(self._root, join(self._top, ".git")):
            wanted = dict.fromkeys(RELOADED, EMPTY_FOLDER)
        for path, held in self._pending.by_path.items():
            name, _, rest = path.removeprefix(join(self._top, "")).partition("/")
            empty = EMPTY_FOLDER if rest else EMPTY_FILE
            if held.mode is not None and self.may_shadow(join(self._top, name), empty.is_directory):
                wanted[name] = empty
        for name, empty in wanted.items():
            path = join(self._top, name)
            if self.may_shadow(path, empty.is_directory) and not status_at(self._root, path):
                self._make_placeholder(path, is_directory=empty.is_directory)

    def _make_placeholder(self, path: str, *, is_directory: bool) -> None:
        """This never replaces anything, as `write_path` would. It may fail, as in a read-only workspace."""
        with suppress(FileError), self._root.locate_listed(path) as location:
            if is_directory:
                os.mkdir(location.name, dir_fd=location.parent)
            else:
                os.close(os.open(location.name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=location.parent))
            self._mark_as_placeholder(location.parent, location.name)
            self._placeholders.add(path)

    def _mark_as_placeholder(self, parent: int, name: str) -> None:
        if os.geteuid() == 0:
            os.chown(name, *self._root.owner, dir_fd=parent, follow_symlinks=False)
        os.utime(name, ns=(0, 0), dir_fd=parent, follow_symlinks=False)

    def remove_placeholders(self, protected: set[str]) -> None:
        """This removes those of other sandboxes too, which must all have closed."""
        settings_folders = {join(self._top, name) for name in SETTINGS_FOLDERS}
        for path in self._placeholders | protected | settings_folders:
            with suppress(FileError), self._root.locate_listed(path) as location:
                status = location.status()
                if status is None:
                    continue
                if stat.S_ISDIR(status.st_mode):
                    if is_placeholder(status) or path in self._placeholders:
                        os.rmdir(location.name, dir_fd=location.parent)  # It fails if the folder has come into use.
                elif is_placeholder(status):
                    location.unlink()
        self._placeholders.clear()

    def may_shadow(self, path: str, is_directory: bool) -> bool:
        rules = self._rules
        name = name_of(path)
        if rules.is_protected_by_operator(path, is_directory) or rules.is_hidden(path, is_directory):
            return False
        if rules.inside_git(path) is not None or name == "HEAD":
            return False
        if name.lower() in SETTINGS_FOLDERS:
            return is_directory and rules.leads_to_protected_path(path)
        return rules.is_protected(path, is_directory)

    def add_all(self, placement: Placement) -> None:
        """Before a sandbox starts."""
        for path in placement.folders:
            mount_points = {
                inner[len(path) + 1 :]: inner in placement.directories
                for inner in placement.mounts
                if is_below(inner, path)
            }
            self._add_folder(path, self._new_directory(), mount_points)
        for path in placement.files:
            held = self._pending.by_path.get(path)
            shown = held.read() if held else None
            private = self.files.add(path, self._originals.entries[path], shown)
            self._mounts.add(Mount(path, "writable", private))

    def _new_directory(self) -> Path:
        directory = self._folder / f"shadow-{os.urandom(4).hex()}"
        directory.mkdir()
        if os.geteuid() == 0:
            os.chown(directory, *self._root.owner)
        return directory

    def _add_folder(self, path: str, directory: Path, mount_points: dict[str, bool]) -> None:
        shadow = FolderShadow(
            self._root, path, directory, mount_points, self._rules, self._filter, self._originals, self._pending
        )
        self._mounts.folder_shadows[path] = shadow
        self._mounts.add(Mount(path, "writable", str(directory)))
        status = status_at(self._root, path)
        if status and is_placeholder(status):
            # `git clean` would try to remove an empty folder, and fail on its mount.
            write_path(shadow.private.root, KEEP_FILE, EMPTY_FILE)
        shadow.fill()

    def mount_point_for(self, path: str) -> str | None:
        """Where a mount would have to lie to cover this outermost protected path, if a running sandbox can get one."""
        if self.mounter is None or self._late_shadows >= _MAX_LATE_SHADOWS:
            return None
        for candidate in (path, parent_of(path)):
            if candidate == self._top or candidate in self._mounts.by_path or not self._has_fixed_parent(candidate):
                continue
            if status := status_at(self._root, candidate):
                return candidate if self._may_shadow_late(candidate, status) else None
        return None

    def _has_fixed_parent(self, path: str) -> bool:
        """A command that could rename the parent would take the mount away with it."""
        parent = parent_of(path)
        mount = self._mounts.by_path.get(parent)
        return parent == self._top or (mount is not None and is_pin(mount))

    def _may_shadow_late(self, path: str, status: os.stat_result) -> bool:
        is_directory = stat.S_ISDIR(status.st_mode)
        # A file with a second name could be written through that one.
        is_file_with_one_name = stat.S_ISREG(status.st_mode) and status.st_nlink == 1
        if not (is_directory or is_file_with_one_name):
            return False
        is_small = not is_larger(self._root, path, _MAX_LATE_ENTRIES, MAX_LOADED_BYTES)
        return is_small and self.may_shadow(path, is_directory)

    def mount_over(self, path: str) -> bool:
        """Shadow the host's own file or folder, which commands have had in reach for a moment at most.

        Returns whether that worked.
        """
        original = load(self._root, path)
        if self.mounter is None or original is None or original.content is None:
            return False
        if original.is_directory:
            directory = self._new_directory()
            self._add_folder(path, directory, {})
            source = str(directory)
        else:
            source = self.files.add(path, original)
        inode = self._mounts.add(Mount(path, "writable", source))
        if self.mounter.mount_over(source, f"{self._root.path}/{path}", inode):
            return True
        self.remove(path, Check())
        return False

    def replace(self, path: str, check: Check) -> bool:
        """Put a shadowed entry in the place of one that commands have had in reach. Returns whether that worked.

        A command may hold the old entry open, and a mount over it would not stop it from writing. So the mount is made
        on a new entry, in a folder where no command can get at it. That entry is given the person's version, and then
        the name. Commands go on seeing what was there, in the shadow.
        """
        present = _load_all(self._root, path)
        if not all(entry.is_directory or self._rules.is_protected(name, False) for name, entry in present.items()):
            return False  # Ordinary files are never moved about.
        original = self._originals.entries.get(path)
        top = present.get(path, EMPTY_FOLDER)
        if top.content is None or (original and not original.is_same_kind(top)):
            return False
        self._late_shadows += 1
        if top.is_directory:
            source = self._new_directory_with(present, path)
        else:
            source = self.files.add(path, original or EMPTY_FILE, top)
        displaced = None
        with suppress(OSError, FileError), self._closed_folder(parent_of(path)) as (folder, stage):
            if self._mount_unseen(source, folder, stage):
                self._stage_originals(stage, path, is_directory=top.is_directory)
                displaced = self._swap(stage, path)
        if displaced is None:
            self.files.remove(path, Check())
            return False
        self._register_replacement(path, source, displaced, check)
        return True

    def _new_directory_with(self, entries: dict[str, Entry], top: str) -> str:
        directory = self._new_directory()
        with closing(Root(directory)) as private:
            for name, entry in sorted(entries.items()):
                if name != top:
                    write_path(private, name.removeprefix(f"{top}/"), entry)
        return str(directory)

    @contextmanager
    def _closed_folder(self, parent: str) -> Iterator[tuple[str, Root]]:
        """A temporary folder that commands could enter only by changing its mode."""
        path = join(parent, TEMPORARY_PREFIX + os.urandom(8).hex())
        with self._root.locate_listed(path) as location:
            os.mkdir(location.name, _CLOSED, dir_fd=location.parent)
            try:
                with closing(Root(f"{self._root.path}/{path}", fd=location.open(LIST))) as stage:
                    stage.owner = self._root.owner
                    yield path, stage
            finally:
                with unless_absent():
                    operations.remove_tree(location, unlock=True)

    def _mount_unseen(self, source: str, folder: str, stage: Root) -> bool:
        """Mount `source` on a new entry in the closed folder. Returns whether no command can have opened that entry."""
        assert self.mounter is not None
        with closing(Watch(self._root, content=True, use_kernel=True)) as watch:
            watch.add(stage.fd, os.fstat(stage.fd), folder)
            # A command may have opened the folder before the watch began. After that, the kernel would report it.
            status = os.fstat(stage.fd)
            if watch.polls or stat.S_IMODE(status.st_mode) != _CLOSED or os.listdir(stage.fd):
                return False
            if not self.mounter.mount_inside(source, stage.path, status.st_ino):
                return False
            # A change of the folder's own mode is reported as news of the folder above, and an overflow as all of it.
            changes = watch.take()
            is_unseen = parent_of(folder) not in changes and changes.get(folder) == {_STAGED}
        os.fchmod(stage.fd, 0o700)
        return is_unseen

    def _stage_originals(self, stage: Root, path: str, *, is_directory: bool) -> None:
        """Give the new entry the person's version. If they have none, it is a placeholder."""
        originals = {name: entry for name, entry in self._originals.entries.items() if is_below(name, path)}
        self._mark_as_placeholder(stage.fd, _STAGED)
        if not is_directory:
            if path in originals:
                overwrite(stage, _STAGED, originals[path])
        elif all(entry.is_directory for entry in originals.values()):
            self._placeholders.add(path)
        else:
            for name, entry in sorted(originals.items()):
                write_path(stage, _STAGED + name.removeprefix(path), entry)

    def _swap(self, stage: Root, path: str) -> dict[str, Entry]:
        """Give the new entry the name, in one step. Returns what was there at the last moment."""
        with self._root.locate_listed(path) as location:
            flags = _RENAME_EXCHANGE if location.status() else _RENAME_NOREPLACE
            kernel.call("renameat2", stage.fd, _STAGED.encode(), location.parent, os.fsencode(location.name), flags)
        return {path + name.removeprefix(_STAGED): entry for name, entry in _load_all(stage, _STAGED).items()}

    def _register_replacement(self, path: str, source: str, displaced: dict[str, Entry], check: Check) -> None:
        changed = {
            name: entry
            for name, entry in displaced.items()
            if not entry.is_directory and entry != self._originals.entries.get(name)
        }
        for name, entry in changed.items():
            self._pending.hold(name, entry, WAITS.format("the change"), check, _APPEARED)
        self._originals.forget_changes(path)
        if os.path.isdir(source):
            self._add_folder(path, Path(source), {})
            return
        self._mounts.add(Mount(path, "writable", source))
        if path not in self._originals.entries:  # The host now has a placeholder there.
            self._originals.accept(path, load(self._root, path))
            self.files.rebase(path)
        if path in changed:
            self.files.show(path, changed[path])

    def remove(self, path: str, check: Check) -> None:
        """The path's mount has gone, or is about to. What commands changed there is set aside."""
        self._mounts.forget(path)
        self.files.remove(path, check)
        if shadow := self._mounts.folder_shadows.pop(path, None):
            shadow.read_changes(poll=True)
            shadow.hold_the_rest(check)
            shadow.close()

    def remove_all(self, check: Check) -> None:
        for path in (*self.files.paths, *self._mounts.folder_shadows):
            self.remove(path, check)
        self.mounter = None
        self._late_shadows = 0

    def close(self) -> None:
        self.files.close()


def _load_all(root: Root, top: str) -> dict[str, Entry]:
    entries = {}
    paths = [path for path, _ in statuses(root, top)]
    for path in paths[:_MAX_LOADED_ENTRIES]:
        if entry := load(root, path):
            entries[path] = entry
    return entries
