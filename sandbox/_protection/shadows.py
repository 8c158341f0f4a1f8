"""Gives protected paths their shadows: before a sandbox starts, and while it runs.

A mount needs something of the host's to lie on. Where a name does not exist, that is a placeholder: an empty file or
folder, which is removed when the last sandbox on the tree has closed.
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
from .._workspace.paths import is_below, join, parent_of
from .._workspace.resolver import LIST, Root
from .._workspace.rules import RELOADED, PathRules
from .cover import Cover
from .file_shadows import FileShadows
from .judge import Judge
from .look import WAITS, Look
from .originals import Originals
from .pending import Pending
from .placement import SETTINGS_FOLDERS, Placement
from .shadow import Shadow

APPEARED = "appeared or changed while a command ran"
_EMPTY_FILE, _EMPTY_FOLDER = Entry.of(stat.S_IFREG | 0o644), Entry.of(stat.S_IFDIR | 0o755)
_NO_REPLACE, _EXCHANGE = 1, 2  # for renameat2
_ENTRY = "entry"  # what a `Mounter` calls the entry that it makes
_MAX_LATE_SHADOWS, _MAX_LATE_ENTRIES = 100, 1000


class Shadows:
    def __init__(
        self,
        root: Root,
        top: str,
        rules: PathRules,
        folder: Path,
        cover: Cover,
        judge: Judge,
        originals: Originals,
        pending: Pending,
    ) -> None:
        """Of what lies below `top`. The private copies are kept in `folder`."""
        self._root, self._top, self._rules, self._folder = root, top, rules, folder
        self._cover, self._judge, self._originals, self._pending = cover, judge, originals, pending
        self.files = FileShadows(folder / "files", root.owner, originals, pending)
        self.mounter: Mounter | None = None  # of the sandbox that runs, if it has one
        self._placeholders: set[str] = set()
        self._late = 0

    def make_placeholders(self) -> None:
        """For the folders that a running program would reload at once, and for what an earlier sandbox has left."""
        self._pending.resume()
        # A program that fills a new project wants its directory empty, so this is only for checkouts.
        wanted = dict.fromkeys(RELOADED if status_at(self._root, join(self._top, ".git")) else (), _EMPTY_FOLDER)
        for path, held in self._pending.entries.items():
            name, slash, _ = path.removeprefix(join(self._top, "")).partition("/")
            if held.mode is not None and self.may_shadow(join(self._top, name), bool(slash)):
                wanted[name] = _EMPTY_FOLDER if slash else _EMPTY_FILE
        for name, empty in wanted.items():
            path = join(self._top, name)
            if self.may_shadow(path, empty.is_directory) and not status_at(self._root, path):
                with suppress(FileError), self._root.reached(path) as location:  # The workspace may be read-only.
                    self._make(location.parent, location.name, empty)
                    self._placeholders.add(path)

    def _make(self, parent: int, name: str, empty: Entry) -> None:
        if empty.is_directory:
            os.mkdir(name, dir_fd=parent)
        else:
            os.close(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=parent))
        self._mark(parent, name)

    def _mark(self, parent: int, name: str) -> None:
        if os.geteuid() == 0:
            os.chown(name, *self._root.owner, dir_fd=parent, follow_symlinks=False)
        os.utime(name, ns=(0, 0), dir_fd=parent, follow_symlinks=False)

    def remove_placeholders(self, protected: set[str]) -> None:
        """Also those of other sandboxes, which have all closed."""
        for path in {*self._placeholders, *protected, *(join(self._top, name) for name in SETTINGS_FOLDERS)}:
            with suppress(FileError), self._root.reached(path) as location:
                status = location.status()
                if status and stat.S_ISDIR(status.st_mode) and (is_placeholder(status) or path in self._placeholders):
                    os.rmdir(location.name, dir_fd=location.parent)  # It fails if the folder has come into use.
                elif status and is_placeholder(status):
                    location.unlink()
        self._placeholders.clear()

    def may_shadow(self, path: str, is_directory: bool) -> bool:
        rules, name = self._rules, path.rpartition("/")[2]
        if rules.is_fixed(path, is_directory) or rules.is_hidden(path, is_directory):
            return False
        if rules.inside_git(path) is not None or name == "HEAD":
            return False
        if name.lower() in SETTINGS_FOLDERS:
            return is_directory and rules.is_on_the_way(path)
        return rules.is_protected(path, is_directory)

    def lay(self, placement: Placement) -> None:
        """Before a sandbox starts."""
        for path in placement.shadows:
            inside = (each for each in placement.mounts if is_below(each, path))
            mounted = {each[len(path) + 1 :]: each in placement.directories for each in inside}
            self._add_folder(path, self._new_folder(), mounted)
        for path in placement.files:
            held = self._pending.entries.get(path)
            shown = held.read() if held else None
            private = self.files.add(path, self._originals.copies[path], shown)
            self._cover.add(Mount(path, "writable", private))

    def _new_folder(self) -> Path:
        (directory := self._folder / f"shadow-{os.urandom(4).hex()}").mkdir()
        if os.geteuid() == 0:
            os.chown(directory, *self._root.owner)
        return directory

    def _add_folder(self, path: str, directory: Path, mounted: dict[str, bool]) -> Shadow:
        parts = self._rules, self._judge, self._originals, self._pending
        shadow = self._cover.shadows[path] = Shadow(self._root, path, directory, mounted, *parts)
        self._cover.add(Mount(path, "writable", str(directory)))
        if (status := status_at(self._root, path)) and is_placeholder(status):
            write_path(shadow.private.root, KEEP_FILE, _EMPTY_FILE)
        shadow.fill()
        return shadow

    def place_for(self, path: str) -> str | None:
        """Where a mount would have to lie to cover this outermost protected path, if a running sandbox can get one.

        Its folder must be one that commands cannot rename, or they could take the mount away.
        """
        if self.mounter is None or self._late >= _MAX_LATE_SHADOWS:
            return None
        for place in (path, parent_of(path)):
            status, above = status_at(self._root, place), parent_of(place)
            is_pinned = above == self._top or self._cover.mounts.get(above) == Mount(above, "writable")
            if place != self._top and status and is_pinned and place not in self._cover.mounts:
                is_directory = stat.S_ISDIR(status.st_mode)
                is_plain = is_directory or (stat.S_ISREG(status.st_mode) and status.st_nlink == 1)
                is_small = not is_larger(self._root, place, _MAX_LATE_ENTRIES, MAX_LOADED_BYTES)
                return place if is_plain and is_small and self.may_shadow(place, is_directory) else None
        return None

    def mount_over(self, path: str) -> bool:
        """Over the host's own file or folder, which no command has had in reach, or only for a moment."""
        original = load(self._root, path)
        if self.mounter is None or original is None or original.content is None:
            return False
        if original.is_directory:
            source = str(self._add_folder(path, self._new_folder(), {}).directory)
        else:
            source = self.files.add(path, original)
        inode = self._cover.add(Mount(path, "writable", source))
        if self.mounter.mount_over(source, f"{self._root.path}/{path}", inode):
            return True
        self.remove(path, Look())
        return False

    def remove(self, path: str, look: Look) -> None:
        """Its mount has gone, or is about to. What commands changed there is set aside."""
        self._cover.forget(path)
        self.files.remove(path, look)
        if shadow := self._cover.shadows.pop(path, None):
            shadow.read(poll=True)
            shadow.abandon(look)
            shadow.close()

    def replace(self, path: str, look: Look) -> bool:
        """Put a covered entry in the place of one that commands have had in reach. Returns whether that worked.

        A command may hold that one open, and a mount over it would not stop it from writing. So the mount is made on a
        new entry, where no command can get at it. That takes the person's version, and then the name. Commands go on
        seeing what was there, in the shadow.
        """
        present = self._read_all(self._root, path)
        if any(not self._rules.is_protected(name, False) for name, copy in present.items() if not copy.is_directory):
            return False  # Ordinary files are never moved about.
        original = self._originals.copies.get(path)
        first = present.get(path, _EMPTY_FOLDER)
        if first.content is None or (original and stat.S_IFMT(original.mode) != stat.S_IFMT(first.mode)):
            return False
        self._late += 1
        if first.is_directory:
            source = str(self._new_folder())
            with closing(Root(source)) as private:
                for name, copy in sorted(present.items())[1:]:
                    write_path(private, name[len(path) + 1 :], copy)
        else:
            source = self.files.add(path, original or _EMPTY_FILE, first)
        displaced = None
        with suppress(OSError, FileError), self._closed_folder(parent_of(path)) as (folder, stage):
            if self._mount_unseen(source, folder, stage):
                self._fill(stage, path, is_directory=first.is_directory)
                displaced = self._swap(stage, path)
        if displaced is None:
            self.files.remove(path, Look())
            return False
        self._take_over(path, source, displaced, look)
        return True

    @staticmethod
    def _read_all(root: Root, top: str) -> dict[str, Entry]:
        names = [name for name, _ in statuses(root, top)][: _MAX_LATE_ENTRIES * 10]
        return {name: copy for name in names if (copy := load(root, name))}

    @contextmanager
    def _closed_folder(self, parent: str) -> Iterator[tuple[str, Root]]:
        """A folder that commands could enter only by changing its mode."""
        path = join(parent, TEMPORARY_PREFIX + os.urandom(8).hex())
        with self._root.reached(path) as location:
            os.mkdir(location.name, 0o400, dir_fd=location.parent)
            try:
                with closing(Root(f"{self._root.path}/{path}", fd=location.open(LIST))) as stage:
                    stage.owner = self._root.owner
                    yield path, stage
            finally:
                with unless_absent():
                    operations.remove_tree(location, unlock=True)

    def _mount_unseen(self, source: str, folder: str, stage: Root) -> bool:
        assert self.mounter is not None
        with closing(Watch(self._root, content=True, use_kernel=True)) as watch:
            watch.add(stage.fd, os.fstat(stage.fd), folder)
            status = os.fstat(stage.fd)
            if watch.polls or stat.S_IMODE(status.st_mode) != 0o400 or os.listdir(stage.fd):
                return False
            if not self.mounter.mount_inside(source, stage.path, status.st_ino):
                return False
            # A change of the folder's own mode is reported as news of the folder above, and an overflow as all of it.
            changes = watch.take()
            is_unseen = parent_of(folder) not in changes and changes.get(folder) == {_ENTRY}
        os.fchmod(stage.fd, 0o700)
        return is_unseen

    def _fill(self, stage: Root, path: str, *, is_directory: bool) -> None:
        originals = {name: copy for name, copy in self._originals.copies.items() if is_below(name, path)}
        self._mark(stage.fd, _ENTRY)
        if is_directory and not any(not copy.is_directory for copy in originals.values()):
            self._placeholders.add(path)
        elif is_directory:
            for name, copy in sorted(originals.items()):
                write_path(stage, _ENTRY + name[len(path) :], copy)
        elif path in originals:
            overwrite(stage, _ENTRY, originals[path])

    def _swap(self, stage: Root, path: str) -> dict[str, Entry]:
        """Returns what was there at the last moment."""
        with self._root.reached(path) as location:
            how = _EXCHANGE if location.status() else _NO_REPLACE
            kernel.call("renameat2", stage.fd, _ENTRY.encode(), location.parent, os.fsencode(location.name), how)
        return {path + name[len(_ENTRY) :]: copy for name, copy in self._read_all(stage, _ENTRY).items()}

    def _take_over(self, path: str, source: str, displaced: dict[str, Entry], look: Look) -> None:
        files = {name: copy for name, copy in displaced.items() if not copy.is_directory}
        changed = {name: copy for name, copy in files.items() if copy != self._originals.copies.get(name)}
        for name, copy in changed.items():
            self._pending.hold(name, copy, WAITS.format("the change"), look, APPEARED)
        self._originals.forget_changes(path)
        if os.path.isdir(source):
            self._add_folder(path, Path(source), {})
            return
        self._cover.add(Mount(path, "writable", source))
        if path not in self._originals.copies:
            self._originals.accept(path, load(self._root, path))
            self.files.rebase(path)
        if path in changed:
            self.files.show(path, changed[path])

    def lift(self, look: Look) -> None:
        for path in (*self.files.paths, *self._cover.shadows):
            self.remove(path, look)
        self.mounter, self._late = None, 0

    def close(self) -> None:
        self.files.close()
