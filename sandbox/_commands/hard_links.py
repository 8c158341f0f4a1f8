"""Keeps a command's write from passing through a hard link to a file outside a shared workspace.

uv and pnpm fill an environment with hard links to one store, so a write to a module there would change it for every
project. No mount or rule can tell the names of one file apart. So before a command runs, each file that has more names
than the workspace holds is replaced by a copy, which both programs accept. Links within the workspace stay.

Protection's index already lists every directory at opening, and each new name afterwards. It passes each listing to
`notice`, and `separate` makes the copies. Everything here blocks.
"""

import errno
import hashlib
import itertools
import os
import shutil
import stat
import time
from contextlib import suppress
from pathlib import Path

from .._base.errors import BackendError, FileError
from .._base.places import state_root
from .._policy.sections import Filesystem
from .._trees.entry import CHUNK
from .._trees.index import Listing, PathIndex, Visitor
from .._trees.read import opened_directory, status_at, unless_absent
from .._trees.watch import settled_stamp
from .._workspace.operations import TEMPORARY_PREFIX, open_regular
from .._workspace.paths import join, name_of, parent_of
from .._workspace.resolver import Location, Root
from .._workspace.rules import PathRules
from .._workspace.writing import copy_metadata

# Asking for each file's count of links would double the opening of a large tree. Past this many files, a directory
# that held no hard link at the last opening, and has gained no name since, is taken on trust.
ALWAYS_CHECKED = 20_000
_CACHE_SECONDS = 30 * 24 * 3600
_REMEDY = "List such files in filesystem.protected, or use a private workspace (--private)."


class HardLinks:
    def __init__(self, root: Root, rules: PathRules, *, has_mounts: bool) -> None:
        self._root = root
        self._rules = rules
        self._has_mounts = has_mounts
        self._linked: dict[str, os.stat_result] = {}  # The files with several names, until `separate` is called.
        self._checked_files = 0
        self._cache = _LinkFreeCache(root.path)
        self._is_first_pass = True
        self._is_cache_wrong = False

    @property
    def has_work(self) -> bool:
        return bool(self._linked)

    def notice(self, fd: int, directory: str, entries: Listing) -> None:
        """Take note of the files with several names among these entries of a directory."""
        if self._rules.inside_git(directory) is not None:
            return  # Protection sees to git's files.
        fingerprint = _fingerprint(fd) if self._is_first_pass else None
        was_link_free = fingerprint in self._cache.old
        if not was_link_free or self._checked_files < ALWAYS_CHECKED:
            self._checked_files += len(entries)
            if linked := _linked_files(fd, directory, entries):
                self._linked |= linked
                if was_link_free:
                    # Links have been made from outside, as by `cp -al`, which leaves no trace on a directory.
                    self._is_cache_wrong = True
                return
        if fingerprint is not None:
            self._cache.new.add(fingerprint)

    def notice_all(self) -> None:
        """For a workspace that protection does not watch."""
        self._walk(self.notice)

    def separate(self) -> str | None:
        """Replace each noticed file that has a name outside by a copy. Returns a notice, if there was any."""
        self._end_first_pass()
        if not self._linked:
            return None
        shared = [path for paths in self._shared_with_outside() for path in paths if self._is_exposed(path)]
        self._require_room(shared)
        copied = self._replace(shared)
        self._linked = {}
        if not copied:
            return None
        return (
            "Hard links to files outside the workspace were replaced by copies, so that no write reaches those files "
            f"({len(copied):,}, such as {copied[0]!r})."
        )

    def _end_first_pass(self) -> None:
        if not self._is_first_pass:
            return
        if self._is_cache_wrong:
            self._cache.forget()
            self.notice_all()
        if self._checked_files >= ALWAYS_CHECKED:
            self._cache.save()
        self._cache.forget()
        self._is_first_pass = False

    def _shared_with_outside(self) -> list[list[str]]:
        """For each noticed file that commands could change elsewhere too, its names in the workspace."""
        inodes = set()
        for paths in _by_file(self._linked):
            if not self._are_all_its_names(paths) and any(self._is_exposed(path) for path in paths):
                inodes.add(self._linked[paths[0]].st_ino)
        if not inodes:
            return []
        # Their other names may be in the workspace too, in directories that were not listed this time.
        self._linked = self._find_names(inodes)
        return [paths for paths in _by_file(self._linked) if self._linked[paths[0]].st_nlink > len(paths)]

    def _are_all_its_names(self, paths: list[str]) -> bool:
        noticed = self._linked[paths[0]]
        if noticed.st_nlink > len(paths):
            return False
        # A file that was moved has been noticed under two names, and has only one of them.
        present = [status_at(self._root, path) for path in paths]
        names = [status for status in present if status and os.path.samestat(status, noticed)]
        return len(names) >= noticed.st_nlink

    def _is_exposed(self, path: str) -> bool:
        """Whether commands can write the file under this name."""
        if self._rules.inside_git(path) is not None:
            return False
        is_mounted = self._has_mounts and (
            self._rules.is_protected_by_operator(path, False) or self._rules.is_hidden(path, False)
        )
        return not is_mounted

    def _find_names(self, inodes: set[int]) -> dict[str, os.stat_result]:
        found: dict[str, os.stat_result] = {}

        def visit(fd: int, directory: str, entries: Listing) -> None:
            if self._rules.inside_git(directory) is not None:
                return
            candidates = []
            for entry in entries:
                # A listing gives the inode for free. Some file systems give another number there, so the names that
                # were noticed are asked about in any case.
                has_inode = isinstance(entry, os.DirEntry) and entry.inode() in inodes
                if has_inode or join(directory, entry.name) in self._linked:
                    candidates.append(entry)
            found.update(_linked_files(fd, directory, candidates))

        self._walk(visit)
        return found

    def _walk(self, visitor: Visitor) -> None:
        index = PathIndex(self._root, PathRules(Filesystem()), "", depth=None, use_kernel=False)
        index.visitor = visitor
        index.update(poll=False)

    def _require_room(self, paths: list[str]) -> None:
        needed = sum(self._linked[path].st_size for path in paths)
        disk = os.fstatvfs(self._root.fd)
        if disk.f_blocks and needed > disk.f_bavail * disk.f_frsize:
            raise BackendError(
                f"Files such as {paths[0]!r} are hard links to files outside the workspace, and its disk has no room "
                f"for copies of them ({needed:,} bytes). Make room. Or: {_REMEDY}"
            )

    def _replace(self, paths: list[str]) -> list[str]:
        """Returns those that still needed it."""
        copied = []
        for directory, siblings in itertools.groupby(sorted(paths, key=parent_of), parent_of):
            with unless_absent(), opened_directory(self._root, directory) as fd:
                for path in siblings:
                    if _replace_if_linked(Location(fd, name_of(path), path)):
                        copied.append(path)
        return copied


def _replace_if_linked(location: Location) -> bool:
    try:
        status = location.status()
        if status is None or not stat.S_ISREG(status.st_mode) or status.st_nlink == 1:
            return False
        if not _can_change(location, status):
            return False
        _replace_by_copy(location)
    except (OSError, FileError) as error:
        if error.errno in (errno.ENOENT, errno.ELOOP, errno.ENXIO, errno.EBUSY, errno.EROFS):
            return False  # It has gone or been replaced meanwhile, or nothing can write it.
        raise BackendError(
            f"{location.path!r} is a hard link to a file outside the workspace, and cannot be replaced by a copy "
            f"({os.strerror(error.errno or errno.EIO)}). {_REMEDY}"
        ) from None
    return True


def _by_file(statuses: dict[str, os.stat_result]) -> list[list[str]]:
    """Group the paths that name the same file."""
    names: dict[tuple[int, int], list[str]] = {}
    for path, status in statuses.items():
        names.setdefault((status.st_dev, status.st_ino), []).append(path)
    return list(names.values())


def _linked_files(fd: int, directory: str, entries: Listing) -> dict[str, os.stat_result]:
    found = {}
    for entry in entries:
        try:
            status = os.stat(entry.name, dir_fd=fd, follow_symlinks=False)
        except (FileNotFoundError, PermissionError):
            continue  # It has gone, or lies where no command can enter either.
        if status.st_nlink > 1 and stat.S_ISREG(status.st_mode):
            found[join(directory, entry.name)] = status
    return found


def _can_change(location: Location, status: os.stat_result) -> bool:
    """An owner can give itself the right to write."""
    return status.st_uid == os.geteuid() or os.access(location.name, os.W_OK, dir_fd=location.parent)


def _replace_by_copy(location: Location) -> None:
    """The copy gets the old times, by which Python, make and git tell that nothing has changed."""
    parent = location.parent
    temporary = TEMPORARY_PREFIX + os.urandom(8).hex()
    with open_regular(location) as original:
        status = os.fstat(original.fileno())
        fd = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent)
        try:
            with open(fd, "wb") as copy:
                shutil.copyfileobj(original, copy, CHUNK)
                copy.flush()
                os.utime(fd, ns=(status.st_atime_ns, status.st_mtime_ns))
                if not copy_metadata(fd, location, status):  # It is another user's, and the copy stays ours.
                    os.fchmod(fd, status.st_mode & 0o777)
            os.rename(temporary, location.name, src_dir_fd=parent, dst_dir_fd=parent)
        except BaseException:
            with unless_absent():
                os.unlink(temporary, dir_fd=parent)
            raise


def _fingerprint(fd: int) -> bytes | None:
    """Stands for a directory with the names that it has now. None if a change could still go unseen."""
    stamp = settled_stamp(os.fstat(fd))
    if stamp is None:
        return None
    return b"%x.%x.%x" % stamp


class _LinkFreeCache:
    """The fingerprints of a large workspace's directories that held no hard link. Losing them costs only time."""

    def __init__(self, workspace: str) -> None:
        self._path = state_root() / "unlinked" / hashlib.sha256(os.fsencode(workspace)).hexdigest()[:32]
        self.old: set[bytes] = set()  # From the last opening.
        self.new: set[bytes] = set()  # From this one.
        with suppress(OSError):
            self.old = set(self._path.read_bytes().split())

    def forget(self) -> None:
        self.old = set()
        self.new = set()

    def save(self) -> None:
        if self.new == self.old:
            return
        with suppress(OSError):
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._path.write_bytes(b"\n".join(self.new))  # A line that is cut short matches no directory.
            _remove_old_files(self._path.parent)


def _remove_old_files(folder: Path) -> None:
    for path in folder.iterdir():
        if path.stat().st_mtime < time.time() - _CACHE_SECONDS:
            path.unlink()
