"""Record a tree in a store as it is now, reading only the files that may have changed since the last scan.

Each directory is visited once. Its files become one `Listing`, and the directories together become the `Tree`. The
store remembers each file's stamp, so an unchanged file costs one `stat` and an unchanged directory no write.
"""

import errno
import hashlib
import marshal
import os
import re
import stat
import time
import zlib
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from .._base.errors import FileError, RequestError, file_error
from .._workspace.ignore import Ignores, read_ignore_file
from .._workspace.operations import NO_DESCRIPTORS, is_placeholder, listing
from .._workspace.paths import join
from .._workspace.resolver import MAX_DEPTH, Location, Root
from .._workspace.rules import is_repository
from .entry import Entry, Listing, Tree
from .read import granted, save, unsaved_entry
from .scope import Coverage, Scope
from .store import LastScan, Store
from .visits import Visit, VisitCache
from .walk import MAX_ENTRIES, Named, with_statuses

# A file system's clock ticks coarsely, so a file changed this recently may change again and keep its ctime.
SETTLE_NANOSECONDS = 2_000_000_000
_MAX_DIRECTORY_PATH = 4096 - 256  # The resolver must be able to reach any name in it.
_HISTORY = re.compile(r"((?:.*/)?\.git)(?:/logs)?", re.S)  # A commit or a switch writes the HEAD in one of these.
_READ_AND_ENTER = stat.S_IRUSR | stat.S_IXUSR

_Listed = list[os.DirEntry[str]]


class Scan(NamedTuple):
    tree: Tree
    files: int
    unsaved: list[str]
    left_out: dict[str, int]  # the outermost ignored paths and each .git, with a stamp that changes with them


class _Directory(NamedTuple):
    """A directory's path, and the rules in force there."""

    path: str
    coverage: Coverage
    ignores: Ignores
    rules_key: str  # It differs whenever the same entries could be judged differently.
    outermost_ignored: str = ""  # the ignored directory that this is or is in, with a slash

    @property
    def is_recorded(self) -> bool:
        """Otherwise it is recorded only if something in it is."""
        return self.coverage in (Coverage.ALL, Coverage.UNIGNORED)


def scan(root: Root, store: Store, scope: Scope, *, learn: bool = False, cache: VisitCache | None = None) -> Scan:
    """With `learn`, the ignore files and repositories that are found are added to `scope`. Without, its own apply."""
    ignores = Ignores()
    for digest in scope.excludes:
        ignores = ignores.below("", store.get(digest))
    rules = repr((scope.protected_paths, scope.protected_patterns, scope.obstacles, scope.excludes))
    coverage = Coverage.ALL if scope.include_ignored else Coverage.UNIGNORED
    top = _Directory("", coverage, ignores, hashlib.sha256(rules.encode()).hexdigest())

    root.require_open()
    status = os.fstat(root.fd)  # `unlocked` may change the root's mode, so it is read first.
    with root.unlocked(""), root.locate(".") as location:
        first = _Scanner(store, scope, learn, cache, root.foreign).visit(location.parent, ".", status, top)
    if first.entry is None or first.entry.unsaved:
        raise file_error(root.path, errno.EACCES)

    visits = [first]
    for visit in visits:  # The list grows as it is read.
        visits += visit.below
    _require_within_limit(sum(visit.names for visit in visits))
    if cache:
        cache.finish(visits)
    if learn:
        _add_to_scope(scope, visits)
    return _sum_up(visits)


def _add_to_scope(scope: Scope, visits: list[Visit]) -> None:
    for visit in visits:
        if visit.ignore_file is not None:
            scope.ignore_files[visit.path] = visit.ignore_file
        if visit.repository is not None:
            scope.repositories[join(visit.path, ".git")] = visit.repository


def _sum_up(visits: list[Visit]) -> Scan:
    left_out: dict[str, int] = {}
    for visit in visits:
        for path, stamp in visit.left_out.items():
            left_out[path] = left_out.get(path, 0) + stamp
    return Scan(
        tree={visit.path: visit.entry for visit in visits if visit.entry},
        files=sum(visit.files for visit in visits),
        unsaved=sorted(path for visit in visits for path in visit.unsaved),
        left_out=left_out,
    )


def _require_within_limit(entries: int) -> None:
    if entries > MAX_ENTRIES:
        raise RequestError(f"The workspace has over {MAX_ENTRIES:,} entries. Remove some, or name a smaller one.")


class _Scanner:
    def __init__(
        self, store: Store, scope: Scope, learn: bool, cache: VisitCache | None, foreign: frozenset[str]
    ) -> None:
        self._foreign = foreign
        self._store = store
        self._scope = scope
        self._learn = learn
        self._cache = cache
        self._entries_seen = 0
        self._settled_before = time.time_ns() - SETTLE_NANOSECONDS
        self._hard_linked: dict[tuple[int, int, int], Entry] = {}
        self._memory_devices = _memory_devices()

    def visit(self, parent: int, name: str, status: os.stat_result, here: _Directory) -> Visit:
        key = here.coverage, here.rules_key, here.outermost_ignored, status.st_dev, status.st_ino, status.st_mode
        if self._cache and (known := self._cache.unchanged(here.path, key)):
            return known
        visit = Visit(here.path, key)
        if self._cache:
            self._cache.watch(parent, name, visit)

        with ExitStack() as held:
            try:
                fd, listed = _open_and_list(Location(parent, name, here.path), status, held)
                if self._foreign:
                    listed = [entry for entry in listed if join(here.path, entry.name) not in self._foreign]
                files, subdirectories = self._read(fd, status, here, listed, visit)
            except OSError as error:
                if error.errno in NO_DESCRIPTORS:
                    raise
                visit.is_reliable = False
                if here.is_recorded and error.errno != errno.ENOENT:
                    visit.entry = unsaved_entry(status)
                    visit.unsaved.append(here.path)
                return visit
            visit.below = [self.visit(fd, *subdirectory) for subdirectory in subdirectories]

        inner = [each.entry for each in visit.below]
        if here.is_recorded or files.listing or any(inner):
            omits_a_directory = any(entry is None or entry.partial for entry in inner)
            is_partial = bool(files.partial) or omits_a_directory or not here.is_recorded
            visit.entry = Entry(status.st_mode, digest=files.listing, partial=is_partial)
        return visit

    def _read(
        self, fd: int, status: os.stat_result, here: _Directory, listed: _Listed, visit: Visit
    ) -> tuple[LastScan, list[tuple[str, os.stat_result, _Directory]]]:
        """Record the directory's files. Returns their listing, and the directories to visit next."""
        visit.names = len(listed)
        self._entries_seen += len(listed)
        _require_within_limit(self._entries_seen)

        directories = [entry for entry in listed if entry.is_dir(follow_symlinks=False)]
        others = [entry for entry in listed if not entry.is_dir(follow_symlinks=False)] if directories else listed
        here = self._with_ignore_file(fd, here, others, visit)
        is_bare = here.coverage is Coverage.IGNORED and is_repository({entry.name.lower() for entry in listed})
        visit.left_out.update(_stamp_of_what_is_left_out(here, listed))
        if not here.is_recorded:  # Most of what is here needs no `stat`.
            others = [entry for entry in others if self._covers(here, entry.name, entry.is_symlink(), is_bare)]

        files = LastScan(None, "", 0, False)
        if others:
            files = self._record_files(fd, status.st_dev, here, with_statuses(others), visit)
        return files, self._subdirectories(here, directories, is_bare, visit)

    def _with_ignore_file(self, fd: int, here: _Directory, files: _Listed, visit: Visit) -> _Directory:
        if here.coverage is not Coverage.UNIGNORED:
            return here
        if not self._learn:
            visit.ignore_file = self._scope.ignore_files.get(here.path)
        elif ".gitignore" in [file.name for file in files] and (rules := read_ignore_file(fd)):
            visit.ignore_file = self._store.put(rules)
        if visit.ignore_file is None:
            return here
        return here._replace(
            ignores=here.ignores.below(here.path, self._store.get(visit.ignore_file)),
            rules_key=f"{here.rules_key} {len(here.path)} {visit.ignore_file}",
        )

    def _covers(self, here: _Directory, name: str, is_link: bool, is_bare: bool) -> bool:
        """Whether to record an entry that is no directory."""
        path = join(here.path, name)
        if here.coverage is Coverage.UNIGNORED and not here.ignores.ignores(path, False):
            return True
        if here.coverage is Coverage.REPOSITORY and is_link:  # A link can lead git to any file.
            return True
        if name in self._scope.saved_though_ignored(here.path):
            return True
        return self._scope.always_covers(path, False, here.coverage, is_bare)

    def _subdirectories(
        self, here: _Directory, directories: _Listed, is_bare: bool, visit: Visit
    ) -> list[tuple[str, os.stat_result, _Directory]]:
        if here.coverage is Coverage.REPOSITORY and here.path.endswith(".git/objects"):
            # Folders of two letters hold loose objects, which are many and are never run.
            directories = [entry for entry in directories if len(entry.name) != 2]
        found = []
        for name, status in with_statuses(directories):
            path = join(here.path, name)
            if name == ".git":
                visit.repository = status.st_ino
            coverage = self._coverage(here, name, status, is_bare)
            outermost = here.outermost_ignored
            if not outermost and coverage is Coverage.IGNORED:
                outermost = f"{path}/"
            found.append((name, status, _Directory(path, coverage, here.ignores, here.rules_key, outermost)))
        return found

    def _coverage(self, here: _Directory, name: str, status: os.stat_result, is_bare: bool) -> Coverage:
        """Of a subdirectory."""
        path = join(here.path, name)
        if name == ".git" and (self._learn or self._scope.is_persons_repository(path, status.st_ino)):
            return Coverage.ALL if path in self._scope.obstacles else Coverage.REPOSITORY
        if self._scope.always_covers(path, True, here.coverage, is_bare):
            return Coverage.ALL
        if here.coverage is Coverage.UNIGNORED and here.ignores.ignores(path, True):
            return Coverage.IGNORED
        return here.coverage

    def _record_files(self, fd: int, device: int, here: _Directory, found: Named, visit: Visit) -> LastScan:
        # Unlike the mtime, the ctime cannot be put back by a command.
        stamps = {name: (s.st_ctime_ns, s.st_mtime_ns, s.st_ino, s.st_size, s.st_mode) for name, s in found}
        rules = here.rules_key, here.coverage.value, *sorted(self._scope.saved_though_ignored(here.path))
        fingerprint = hashlib.sha256(marshal.dumps((*rules, stamps), 2)).digest()
        # On tmpfs, a write through a memory map raises no event and leaves every time as it was.
        is_in_memory = device in self._memory_devices

        files = self._store.last_scan(here.path)
        if files.fingerprint != fingerprint:
            entries = self._read_changed_files(fd, here, found, stamps, files, visit)
            unread = {name for name, entry in entries.items() if entry.unsaved}
            settled_before = 0 if is_in_memory else self._settled_before
            trusted = {
                name: stamp for name, stamp in stamps.items() if stamp[0] < settled_before and name not in unread
            }
            files = LastScan(
                fingerprint=fingerprint if len(trusted) == len(found) else None,
                listing=self._store.put_entries(entries) if entries else "",
                files=len(entries),
                partial=len(entries) < len(found),
            )
            self._store.note_scan(here.path, files, trusted)

        visit.files = files.files
        if self._cache and (is_in_memory or visit.unsaved or any(status.st_nlink > 1 for _, status in found)):
            visit.is_reliable = False
        if files.partial and here.coverage is Coverage.UNIGNORED:
            recorded = self._store.get_json(files.listing) if files.listing else {}
            for name in stamps.keys() - recorded.keys():
                # The ctime is left out of this stamp, since a new hard link to the file moves it.
                _, modified, inode, size, mode = stamps[name]
                visit.left_out[join(here.path, name)] = modified + inode + size + mode
        return files

    def _read_changed_files(
        self,
        fd: int,
        here: _Directory,
        found: Named,
        stamps: dict[str, tuple[int, int, int, int, int]],
        last: LastScan,
        visit: Visit,
    ) -> Listing:
        known = self._store.entries(last.listing)
        known_stamps = self._store.last_stamps(here.path) if known else {}
        entries: Listing = {}
        for name, status in found:
            if here.coverage is Coverage.UNIGNORED and not self._covers(here, name, is_link=False, is_bare=False):
                continue
            if name in known and tuple(known_stamps.get(name, ())) == stamps[name]:
                entries[name] = known[name]
                continue
            location = Location(fd, name, join(here.path, name))
            try:
                entries[name] = self._save(location, status)
            except FileNotFoundError:
                continue
            except (OSError, FileError) as error:
                if error.errno in NO_DESCRIPTORS:
                    raise
                entries[name] = unsaved_entry(status)
                visit.unsaved.append(location.path)
        return entries

    def _save(self, location: Location, status: os.stat_result) -> Entry:
        # Hard links cost a command nothing, so each must not cost us a reading.
        inode = status.st_dev, status.st_ino, status.st_ctime_ns
        entry = self._hard_linked.get(inode) or save(location, status, self._store.put)
        if status.st_nlink > 1:
            self._hard_linked[inode] = entry
        return entry


def _open_and_list(location: Location, status: os.stat_result, held: ExitStack) -> tuple[int, _Listed]:
    path = location.path
    if path.count("/") >= MAX_DEPTH - 1 or len(path) > _MAX_DIRECTORY_PATH:
        raise OSError(errno.ENAMETOOLONG, "")
    if path and status.st_mode & _READ_AND_ENTER != _READ_AND_ENTER:
        held.enter_context(granted(location, _READ_AND_ENTER))
    fd, listed = held.enter_context(listing(location.parent, location.name))
    if not path:
        listed = [entry for entry in listed if not _is_empty_placeholder(fd, entry)]
    return fd, listed


def _stamp_of_what_is_left_out(here: _Directory, listed: _Listed) -> dict[str, int]:
    """With it, a rollback can say that an ignored directory or a repository's history has changed."""
    if here.coverage is Coverage.IGNORED:
        # Only the names count, since a `stat` for each ignored file would cost too much.
        names = "/".join([here.path, *sorted(entry.name for entry in listed)])
        return {here.outermost_ignored: zlib.crc32(os.fsencode(names))}
    if here.coverage is Coverage.REPOSITORY and (repository := _HISTORY.fullmatch(here.path)):
        for _, status in with_statuses(entry for entry in listed if entry.name == "HEAD"):
            return {repository[1]: status.st_mtime_ns + status.st_size}
    return {}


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


def _memory_devices() -> set[int]:
    try:
        mounts = Path("/proc/self/mountinfo").read_bytes().splitlines()
    except OSError:
        return set()
    devices = set()
    for line in mounts:
        if b" - tmpfs " in line or b" - ramfs " in line:
            major, minor = line.split()[2].split(b":")
            devices.add(os.makedev(int(major), int(minor)))
    return devices
