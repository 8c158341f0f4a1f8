"""Carrying one entry from one side of a shadow to the other."""

import errno
import os
import shutil
import stat
from contextlib import suppress

from .._workspace import operations
from .._workspace.resolver import Location, Root
from .copies import Copy
from .tracker import Tracker, Version
from .watch import stamp


def plain(version: Version | None) -> Version | None:
    """The modes of directories are not carried."""
    return Version(stat.S_IFDIR) if version and version.is_directory else version


def carry(source: Tracker, target: Tracker, path: str, copy: Copy | None) -> Version | None:
    """Make the target's entry `copy`, which was read from the source. Returns its version.

    Raises OSError or FileError if the target is not what its tracker knows, or has something in the way.
    """
    version = source.versions.get(path) if copy and copy.content is None else copy and Version.of(copy)
    with target.root.reached(path) as location:
        old = location.status()
        if old and not target.is_current(location, path, old):
            raise OSError(errno.EBUSY, "")
        if old and not (copy and stat.S_IFMT(copy.mode) == stat.S_IFMT(old.st_mode) != stat.S_IFLNK):
            (os.rmdir if stat.S_ISDIR(old.st_mode) else os.unlink)(location.name, dir_fd=location.parent)
            target.wrote(path, old := None)
        if copy:
            target.root.make_parents(location)
            if stat.S_ISREG(copy.mode):
                _write(source.root, target.root, location, copy, old)
            elif stat.S_ISLNK(copy.mode):
                operations.make_link(target.root, location, os.fsdecode(copy.content or b""))
            elif copy.is_directory and not old:
                target.root.make_directory(location.parent, location.name, 0o700)
                operations.set_directory_mode(location, stat.S_IMODE(copy.mode) | 0o700)
    target.wrote(path, version)
    return plain(version)


def _write(source: Root, root: Root, location: Location, copy: Copy, old: os.stat_result | None) -> None:
    name, parent = location.name, location.parent
    temporary = operations.TEMPORARY_PREFIX + os.urandom(8).hex()
    fd = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent)
    try:
        with open(fd, "wb") as file, source.reached(location.path) as origin:
            if copy.content is None:
                with operations.open_regular(origin) as large:
                    shutil.copyfileobj(large, file)
            file.write(copy.content or b"")
            file.flush()
            if os.geteuid() == 0:
                os.fchown(fd, *((old.st_uid, old.st_gid) if old else root.owner))
            os.fchmod(fd, copy.mode & 0o777)
            if status := origin.status():  # or git would take the file for changed
                os.utime(fd, ns=(status.st_atime_ns, status.st_mtime_ns))
        if ((now := location.status()) and stamp(now)) != (old and stamp(old)):
            raise OSError(errno.EBUSY, "")
        os.rename(temporary, name, src_dir_fd=parent, dst_dir_fd=parent)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary, dir_fd=parent)
        raise
