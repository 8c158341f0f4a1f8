"""Keeps a command's write from passing through a hard link to a file outside a shared workspace.

uv and pnpm fill an environment with hard links to one store, so a write to a module there would change it for every
project. No mount or rule can tell the names of one file apart. So before a command runs, each file that has more names
than the workspace holds is replaced by a copy, which both programs accept. Links within the workspace stay.

Protection's tree already lists every directory at opening, and each new name afterwards. `notice` looks over its
shoulder, and `separate` makes the copies. Everything here blocks.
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
from .._trees.index import Listing, PathIndex, Visitor
from .._trees.read import opened_directory, status_at, unless_absent
from .._trees.watch import settled_stamp
from .._workspace.operations import TEMPORARY_PREFIX, open_regular
from .._workspace.paths import join, parent_of
from .._workspace.resolver import Location, Root
from .._workspace.rules import PathRules
from .._workspace.writing import take_after

# Asking for each file's count of links would double the opening of a large tree. Past this many files, a directory
# that held no hard link at the last opening, and has gained no name since, is taken on trust.
ALWAYS_CHECKED = 20_000
_KEPT_SECONDS = 30 * 24 * 3600
_PIECE = 1 << 20
_REMEDY = "List such files in filesystem.protected, or use a private workspace (--private)."


class HardLinks:
    def __init__(self, root: Root, rules: PathRules, *, has_mounts: bool) -> None:
        self._root, self._rules, self._has_mounts = root, rules, has_mounts
        self._linked: dict[str, os.stat_result] = {}  # the files with several names, until `separate`
        self._checked = 0
        self._record = _Record(root.path)
        self._is_first_pass = True
        self._doubts_record = False

    @property
    def has_work(self) -> bool:
        return bool(self._linked)

    def notice(self, fd: int, directory: str, entries: Listing) -> None:
        """Take note of the files with several names among these entries of a directory."""
        if self._rules.inside_git(directory) is not None:
            return  # git's files are protection's own business
        mark = _mark(fd) if self._is_first_pass else None
        is_trusted = mark is not None and mark in self._record.old
        if not (is_trusted and self._checked >= ALWAYS_CHECKED):
            self._checked += len(entries)
            linked = _linked_files(fd, directory, entries)
            if linked:
                self._linked |= linked
                # Links have been made from outside, as by `cp -al`, which leaves no trace on a directory.
                self._doubts_record |= is_trusted
                return
        if mark is not None:
            self._record.new.add(mark)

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
        if self._doubts_record:
            self._record.forget()
            self.notice_all()
        if self._checked >= ALWAYS_CHECKED:
            self._record.save()
        self._record.forget()
        self._is_first_pass = False

    def _shared_with_outside(self) -> list[list[str]]:
        """For each noticed file that commands could change elsewhere too, its names in the workspace."""
        doubtful = {
            self._linked[paths[0]].st_ino
            for paths in _by_file(self._linked)
            if not self._are_all_its_names(paths) and any(map(self._is_exposed, paths))
        }
        if not doubtful:
            return []
        # Their other names may be among those that were not looked at this time.
        self._linked = self._find_names(doubtful)
        return [paths for paths in _by_file(self._linked) if self._linked[paths[0]].st_nlink > len(paths)]

    def _are_all_its_names(self, paths: list[str]) -> bool:
        noticed = self._linked[paths[0]]
        if noticed.st_nlink > len(paths):
            return False
        # A file that was moved has been noticed under two names, and has only one of them.
        present = [status for path in paths if (status := status_at(self._root, path))]
        return sum(os.path.samestat(status, noticed) for status in present) >= noticed.st_nlink

    def _is_exposed(self, path: str) -> bool:
        if self._rules.inside_git(path) is not None:
            return False
        is_mounted = self._has_mounts and (self._rules.is_fixed(path, False) or self._rules.is_hidden(path, False))
        return not is_mounted

    def _find_names(self, inodes: set[int]) -> dict[str, os.stat_result]:
        found: dict[str, os.stat_result] = {}

        def visit(fd: int, directory: str, entries: Listing) -> None:
            if self._rules.inside_git(directory) is None:
                alike = [
                    entry
                    for entry in entries
                    # A listing gives the inode for free, but some file systems give another number there.
                    if (isinstance(entry, os.DirEntry) and entry.inode() in inodes)
                    or join(directory, entry.name) in self._linked
                ]
                found.update(_linked_files(fd, directory, alike))

        self._walk(visit)
        return found

    def _walk(self, visitor: Visitor) -> None:
        tree = PathIndex(self._root, PathRules(Filesystem()), "", depth=None, use_kernel=False)
        tree.visitor = visitor
        tree.update(poll=False)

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
                locations = (Location(fd, path.rpartition("/")[2], path) for path in siblings)
                copied += [location.path for location in locations if _replace_if_linked(location)]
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
            return False  # it has gone or been replaced meanwhile, or nothing can write it
        raise BackendError(
            f"{location.path!r} is a hard link to a file outside the workspace, and cannot be replaced by a copy "
            f"({os.strerror(error.errno or errno.EIO)}). {_REMEDY}"
        ) from None
    return True


def _by_file(statuses: dict[str, os.stat_result]) -> list[list[str]]:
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
            continue  # it has gone, or lies where no command can enter either
        if status.st_nlink > 1 and stat.S_ISREG(status.st_mode):
            found[join(directory, entry.name)] = status
    return found


def _can_change(location: Location, status: os.stat_result) -> bool:
    """An owner can give itself the right to write."""
    return status.st_uid == os.geteuid() or os.access(location.name, os.W_OK, dir_fd=location.parent)


def _replace_by_copy(location: Location) -> None:
    """With the old times, by which Python, make and git tell that nothing has changed."""
    parent, temporary = location.parent, TEMPORARY_PREFIX + os.urandom(8).hex()
    with open_regular(location) as original:
        status = os.fstat(original.fileno())
        fd = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent)
        try:
            with open(fd, "wb") as copy:
                shutil.copyfileobj(original, copy, _PIECE)
                copy.flush()
                os.utime(fd, ns=(status.st_atime_ns, status.st_mtime_ns))
                if not take_after(fd, location, status):  # it is another user's, and the copy stays ours
                    os.fchmod(fd, status.st_mode & 0o777)
            os.rename(temporary, location.name, src_dir_fd=parent, dst_dir_fd=parent)
        except BaseException:
            with unless_absent():
                os.unlink(temporary, dir_fd=parent)
            raise


def _mark(fd: int) -> bytes | None:
    """Stands for a directory with the names that it has now. None if a change could still go unseen."""
    stamp = settled_stamp(os.fstat(fd))
    if stamp is None:
        return None
    return b"%x.%x.%x" % stamp


class _Record:
    """The marks of a large workspace's directories that held no hard link. It is a cache: losing it costs only time."""

    def __init__(self, workspace: str) -> None:
        self._path = state_root() / "unlinked" / hashlib.sha256(os.fsencode(workspace)).hexdigest()[:32]
        self.old: set[bytes] = set()
        self.new: set[bytes] = set()
        with suppress(OSError):
            self.old = set(self._path.read_bytes().split())

    def forget(self) -> None:
        self.old, self.new = set(), set()

    def save(self) -> None:
        if self.new == self.old:
            return
        with suppress(OSError):
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._path.write_bytes(b"\n".join(self.new))  # a mark that is cut short matches no directory
            _remove_old_files(self._path.parent)


def _remove_old_files(folder: Path) -> None:
    for path in folder.iterdir():
        if path.stat().st_mtime < time.time() - _KEPT_SECONDS:
            path.unlink()
