"""Record the workspace as it is now, reading only the files that may have changed since the last scan."""

import errno
import hashlib
import json
import marshal
import os
import re
import stat
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from .._base.errors import FileError, RequestError, file_error
from .._workspace.ignore import Ignores, read_ignore_file
from .._workspace.operations import NO_DESCRIPTORS, is_placeholder, join, listing, open_regular, read_entry
from .._workspace.resolver import MAX_DEPTH, PASS, Location, Root, change_mode
from .._workspace.rules import is_repository
from .recall import Recall, Visit
from .scope import Reach, Scope
from .store import Entry, Listing, Store, Tree

MAX_ENTRIES = 5_000_000
# A file system's clock ticks coarsely, so a file changed this recently may change again and keep its ctime.
SETTLE_NANOSECONDS = 2_000_000_000
_MAX_DIRECTORY_PATH = 4096 - 256  # the resolver must be able to reach any name in it
_HISTORY = re.compile(r"((?:.*/)?\.git)(?:/logs)?", re.S)  # a commit or a switch writes the HEAD in one of these


class Snapshot(NamedTuple):
    tree: Tree
    files: int
    unsaved: list[str]
    left_out: dict[str, int]  # the outermost ignored paths and each .git, with a stamp that changes with them


class _Place(NamedTuple):
    path: str
    reach: Reach
    ignores: Ignores
    rules_key: str  # differs whenever the same entries could be judged differently
    left_out_with: str = ""  # the outermost ignored directory that this is in


def scan(root: Root, store: Store, scope: Scope, *, learn: bool = False, recall: Recall | None = None) -> Snapshot:
    """With `learn`, the ignore files and repositories that are found complete `scope`."""
    scanner = _Scanner(store, scope, learn, recall)
    watched = repr((scope.protected_paths, scope.protected_patterns, scope.obstacles))
    reach = Reach.ALL if scope.include_ignored else Reach.UNIGNORED
    status = os.fstat(root.fd) if root.fd >= 0 else None
    with root.unlocked(""), root.locate(".") as location:
        top = _Place("", reach, Ignores(), hashlib.sha256(watched.encode()).hexdigest())
        scanner.directory(location.parent, ".", status or os.fstat(location.parent), top)
    if scanner.tree[""].unsaved:
        raise file_error(root.path, errno.EACCES)
    if recall:
        recall.keep_only(scanner.visited)
    return Snapshot(scanner.tree, scanner.files, sorted(scanner.unsaved), scanner.left_out)


class _Scanner:
    def __init__(self, store: Store, scope: Scope, learn: bool, recall: Recall | None) -> None:
        self._recall, self._visit = recall, Visit(None)
        self.visited: set[str] = set()
        self.tree: Tree = {}
        self.unsaved: list[str] = []
        self.left_out: dict[str, int] = {}
        self.files = self._seen = 0
        self._store, self._scope, self._learn = store, scope, learn
        self._settled = time.time_ns() - SETTLE_NANOSECONDS
        self._linked: dict[tuple[int, int, int], Entry] = {}
        self._memory_devices = _memory_devices()

    def directory(self, parent: int, name: str, status: os.stat_result, place: _Place) -> None:
        if (recall := self._recall) is None:
            self._read(parent, name, status, place)
            return
        key = place.reach, place.rules_key, place.left_out_with, status.st_dev, status.st_ino, status.st_mode
        if known := recall.known(place.path, key):
            self._do(_Scanner._repeat, place.path, known)
            return
        outer, self._visit = self._visit, Visit(key)
        outer.effects.append((_Scanner._repeat, (place.path, self._visit)))
        self.visited.add(place.path)
        recall.watch(parent, name, place.path, self._visit)
        self._read(parent, name, status, place)
        self._visit = outer

    def _do(self, effect: Callable[..., None], *arguments: Any) -> None:
        """All that reading a directory adds to the result goes through here, so that it can be repeated."""
        if self._recall:
            self._visit.effects.append((effect, arguments))
        effect(self, *arguments)

    def _repeat(self, path: str, visit: Visit) -> None:
        self.visited.add(path)
        for effect, arguments in visit.effects:
            effect(self, *arguments)

    def _put(self, path: str, entry: Entry) -> None:
        self.tree[path] = entry

    def _add_files(self, count: int) -> None:
        self.files += count

    def _learn_ignore_file(self, path: str, digest: str) -> None:
        self._scope.ignore_files[path] = digest

    def _learn_repository(self, path: str, inode: int) -> None:
        self._scope.repositories[path] = inode

    def _distrust(self, path: str) -> None:
        if self._recall:
            self._recall.distrust(path)

    def _read(self, parent: int, name: str, status: os.stat_result, place: _Place) -> None:
        path, recorded = place.path, len(self.tree)
        everything = place.reach in (Reach.ALL, Reach.UNIGNORED)
        with ExitStack() as held:
            try:
                if path.count("/") >= MAX_DEPTH - 1 or len(path) > _MAX_DIRECTORY_PATH:
                    raise OSError(errno.ENAMETOOLONG, "")
                if status.st_mode & 0o500 != 0o500 and path:
                    held.enter_context(_granted(Location(parent, name, path), 0o500))
                fd, entries = held.enter_context(listing(parent, name))
                if not path:
                    entries = [entry for entry in entries if not _is_empty_placeholder(fd, entry)]
                self._do(_Scanner._count, len(entries))
                directories = [entry for entry in entries if entry.is_dir(follow_symlinks=False)]
                others = (
                    [each for each in entries if not each.is_dir(follow_symlinks=False)] if directories else entries
                )
                place = self._with_ignore_file(fd, place, others)
                bare = place.reach is Reach.WATCHED and is_repository({entry.name.lower() for entry in entries})
                self._stamp_directory(place, entries)
                if not everything:  # most of what is here needs no stat
                    others = [entry for entry in others if self._covers(place, entry, bare)]
                digest, partial = self._listing(fd, status.st_dev, place, others) if others else ("", False)
                below = list(self._subdirectories(place, directories, bare))
            except OSError as error:
                if error.errno in NO_DESCRIPTORS:
                    raise
                self._distrust(path)
                if everything and error.errno != errno.ENOENT:
                    self.tree[path] = self._unsaved(path, status)
                return
            for child, child_status, child_place in below:
                self.directory(fd, child, child_status, child_place)
                child_entry = self.tree.get(child_place.path)
                partial = partial or child_entry is None or child_entry.partial
        if everything or digest or len(self.tree) > recorded:
            self._do(_Scanner._put, path, Entry(status.st_mode, digest=digest, partial=partial or not everything))

    def _stamp_directory(self, place: _Place, entries: list[os.DirEntry[str]]) -> None:
        if place.reach is Reach.WATCHED:  # by names alone: a stat for each ignored file would cost too much
            names = "/".join([place.path, *sorted(entry.name for entry in entries)])
            self._do(_Scanner._stamp, place.left_out_with, zlib.crc32(os.fsencode(names)))
        elif place.reach is Reach.REPOSITORY and (found := _HISTORY.fullmatch(place.path)):
            for _, status in _statuses([entry for entry in entries if entry.name == "HEAD"]):
                self._do(_Scanner._stamp, found[1], status.st_mtime_ns + status.st_size)

    def _stamp(self, path: str, stamp: int) -> None:
        self.left_out[path] = self.left_out.get(path, 0) + stamp

    def _count(self, entries: int) -> None:
        self._seen += entries
        if self._seen > MAX_ENTRIES:
            raise RequestError(f"The workspace has over {MAX_ENTRIES:,} entries. Remove some, or name a smaller one.")

    def _with_ignore_file(self, fd: int, place: _Place, files: list[os.DirEntry[str]]) -> _Place:
        if place.reach is not Reach.UNIGNORED:
            return place
        if self._learn and ".gitignore" in [file.name for file in files] and (rules := read_ignore_file(fd)):
            self._do(_Scanner._learn_ignore_file, place.path, self._store.put(rules))
        if (digest := self._scope.ignore_files.get(place.path)) is None:
            return place
        ignores = place.ignores.below(place.path, self._store.get(digest))
        return _Place(place.path, place.reach, ignores, f"{place.rules_key} {len(place.path)} {digest}")

    def _covers(self, place: _Place, entry: os.DirEntry[str], bare: bool = False, is_directory: bool = False) -> bool:
        path = join(place.path, entry.name)
        return (
            place.reach is Reach.ALL
            or (place.reach is Reach.UNIGNORED and not place.ignores.ignores(path, is_directory))
            or (place.reach is Reach.REPOSITORY and entry.is_symlink())
            or entry.name in self._scope.small_ignored_in(place.path)
            or self._scope.watches(path, entry.name, is_directory, place.reach, bare)
        )

    def _subdirectories(
        self, place: _Place, entries: list[os.DirEntry[str]], bare: bool
    ) -> Iterator[tuple[str, os.stat_result, _Place]]:
        if place.reach is Reach.REPOSITORY and place.path.endswith(".git/objects"):
            entries = [entry for entry in entries if len(entry.name) != 2]  # loose objects: many, and never run
        for entry, status in _statuses(entries):
            path, reach = join(place.path, entry.name), place.reach
            if entry.name == ".git" and self._learn:
                self._do(_Scanner._learn_repository, path, status.st_ino)
            if entry.name == ".git" and (self._learn or self._scope.is_users_repository(path, status.st_ino)):
                reach = Reach.ALL if path in self._scope.obstacles else Reach.REPOSITORY
            elif self._scope.watches(path, entry.name, True, reach, bare):
                reach = Reach.ALL
            elif reach is Reach.UNIGNORED and place.ignores.ignores(path, True):
                reach = Reach.WATCHED
            outermost = place.left_out_with or (f"{path}/" if reach is Reach.WATCHED else "")
            yield entry.name, status, _Place(path, reach, place.ignores, place.rules_key, outermost)

    def _listing(self, fd: int, device: int, place: _Place, entries: list[os.DirEntry[str]]) -> tuple[str, bool]:
        """The digest of a directory's files, and whether any is left out. An unchanged one costs a stat for each."""
        found = _statuses(entries)
        # Unlike the mtime, the ctime cannot be put back by a command.
        stamps = {entry.name: (s.st_ctime_ns, s.st_mtime_ns, s.st_ino, s.st_size, s.st_mode) for entry, s in found}
        rules = place.rules_key, place.reach.value, *sorted(self._scope.small_ignored_in(place.path))
        fingerprint = hashlib.sha256(marshal.dumps((*rules, stamps), 2)).digest()
        key = os.fsencode(place.path)
        known_row = self._store.sql("SELECT fingerprint, listing, files, partial FROM scans WHERE path = ?", (key,))
        known_fingerprint, digest, files, partial = known_row.fetchone() or (None, "", 0, False)
        if self._recall and any(status.st_nlink > 1 for _, status in found):
            self._distrust(place.path)
        if fingerprint != known_fingerprint:
            row = self._store.sql("SELECT stamps FROM scans WHERE path = ?", (key,)).fetchone() if digest else None
            known_stamps, known = json.loads(row[0]) if row else {}, self._store.entries(digest)
            # On tmpfs a write through a memory map leaves every time as it was.
            settled = 0 if device in self._memory_devices else self._settled
            trusted = {name: stamp for name, stamp in stamps.items() if stamp[0] < settled}
            now: Listing = {}
            for entry, status in found:
                name = entry.name
                if place.reach is Reach.UNIGNORED and not self._covers(place, entry):
                    continue
                if name in known and tuple(known_stamps.get(name, ())) == stamps[name]:
                    now[name] = known[name]
                    continue
                location = Location(fd, name, join(place.path, name))
                try:
                    now[name] = self._entry(location, status)
                except FileNotFoundError:
                    continue
                except (OSError, FileError) as error:
                    if error.errno in NO_DESCRIPTORS:
                        raise
                    now[name] = self._unsaved(location.path, status)
                    trusted.pop(name, None)
                    self._distrust(place.path)
            digest, files, partial = self._store.put_json(now) if now else "", len(now), len(now) < len(found)
            self._store.sql(
                "INSERT OR REPLACE INTO scans VALUES (?, ?, ?, ?, ?, ?)",
                (key, fingerprint if len(trusted) == len(found) else None, digest, files, partial, json.dumps(trusted)),
            )
        self._do(_Scanner._add_files, files)
        if device in self._memory_devices:
            self._distrust(place.path)
        if partial and place.reach is Reach.UNIGNORED:
            for name in stamps.keys() - (self._store.get_json(digest) if digest else ()):
                self._do(
                    _Scanner._stamp, join(place.path, name), sum(stamps[name][1:])
                )  # linking to it changes the ctime
        return digest, bool(partial)

    def _entry(self, location: Location, status: os.stat_result) -> Entry:
        # Hard links cost a command nothing, so each must not cost us a reading.
        inode = status.st_dev, status.st_ino, status.st_ctime_ns
        entry = self._linked.get(inode) or read_into(self._store, location, status)
        if status.st_nlink > 1:
            self._linked[inode] = entry
        return entry

    def _unsaved(self, path: str, status: os.stat_result) -> Entry:
        self.unsaved.append(path)
        return Entry(status.st_mode, status.st_size, unsaved=f"{status.st_ino} {status.st_ctime_ns}")


def read_into(store: Store, location: Location, status: os.stat_result) -> Entry:
    """Save anything but a directory."""
    if stat.S_ISLNK(status.st_mode):
        target = read_entry(location.parent, location.name, status)
        return Entry(status.st_mode, len(target), store.put(target))
    if not stat.S_ISREG(status.st_mode):
        return Entry(status.st_mode)
    try:
        file = open_regular(location)
    except PermissionError:
        with _granted(location, 0o400):
            file = open_regular(location)
    with file:
        digest = store.put_file(file.fileno(), status.st_size)
    return Entry(status.st_mode, status.st_size, digest, status.st_uid, status.st_gid)


def _is_empty_placeholder(parent: int, entry: os.DirEntry[str]) -> bool:
    """Whether it is only there for an open sandbox to mount on."""
    with suppress(OSError):
        if not is_placeholder(entry.stat(follow_symlinks=False)):
            return False
        if not entry.is_dir(follow_symlinks=False):
            return True
        with listing(parent, entry.name) as (_, inside):
            return not inside
    return False


def _statuses(entries: list[os.DirEntry[str]]) -> list[tuple[os.DirEntry[str], os.stat_result]]:
    found = []
    for entry in entries:
        try:
            found.append((entry, entry.stat(follow_symlinks=False)))
        except FileNotFoundError:
            continue
    return found


@contextmanager
def _granted(location: Location, permissions: int) -> Iterator[None]:
    """Give the owner permissions for a while: taking them away must not hide a change."""
    with ExitStack() as undo:
        fd = undo.enter_context(location.opened(PASS))
        mode = stat.S_IMODE(os.fstat(fd).st_mode)
        with suppress(OSError):  # someone else's: whatever it allows others may be enough
            change_mode(fd, mode | permissions)
            undo.callback(change_mode, fd, mode)
        yield


def _memory_devices() -> set[int]:
    try:
        mounts = Path("/proc/self/mountinfo").read_bytes().splitlines()
    except OSError:
        return set()
    numbers = (line.split()[2].split(b":") for line in mounts if b" - tmpfs " in line or b" - ramfs " in line)
    return {os.makedev(int(major), int(minor)) for major, minor in numbers}
