"""Copies one entry between a folder on the host and its shadow, in either direction, while both may be changing."""

import errno
import os
import stat
from contextlib import ExitStack

from .._trees.entry import UNKNOWN_OWNER, Entry
from .._trees.read import pieces_of
from .._trees.tracker import Tracker
from .._trees.watch import Stamp, stamp
from .._trees.write import remove_entry, write_entry
from .._workspace.operations import open_regular
from .._workspace.resolver import Location, Root


def without_directory_mode(entry: Entry | None) -> Entry | None:
    """For comparing the two sides, between which the modes of directories are not kept alike."""
    if entry and entry.is_directory:
        return Entry(stat.S_IFDIR)
    return entry


def copy_across(source: Tracker, target: Tracker, path: str, entry: Entry | None) -> Entry | None:
    """Make the target hold `entry`, which was read from the source. Returns what both sides now have.

    Raises OSError or FileError if the target is not what its tracker knows, or has something in the way. That is why
    this is not `write_path`, which would overwrite a save that no check has seen yet.
    """
    with target.root.locate_listed(path) as location:
        old = location.status()
        if old and not target.is_current(location, old):
            raise OSError(errno.EBUSY, "")
        if old and _must_be_removed_first(old, entry):
            remove_entry(location, is_directory=stat.S_ISDIR(old.st_mode))
            target.wrote(path, None)
            old = None
        if entry and entry.is_file:
            _copy_file(source.root, target.root, location, entry, old)
        elif entry and entry.is_link:
            write_entry(target.root, location, entry)
        elif entry and entry.is_directory and not old:
            write_entry(target.root, location, Entry(entry.mode | stat.S_IRWXU))
    target.wrote(path, entry)
    return without_directory_mode(entry)


def _must_be_removed_first(old: os.stat_result, entry: Entry | None) -> bool:
    """A file replaces a file in one step, and a directory is kept."""
    return entry is None or entry.is_link or stat.S_IFMT(entry.mode) != stat.S_IFMT(old.st_mode)


def _copy_file(source: Root, target: Root, location: Location, entry: Entry, old: os.stat_result | None) -> None:
    with source.locate_listed(location.path) as origin, ExitStack() as closing:

        def before_rename(fd: int) -> None:
            if status := origin.status():  # With another time, git would take the file for changed.
                os.utime(fd, ns=(status.st_atime_ns, status.st_mtime_ns))
            if _stamp_of(location.status()) != _stamp_of(old):  # It was saved during the copying.
                raise OSError(errno.EBUSY, "")

        pieces = None
        if entry.content is None:  # It was too large to load.
            file = closing.enter_context(open_regular(origin))
            pieces = pieces_of(file.fileno(), entry.size)
        # Neither an owner nor a set-id bit crosses from one side to the other.
        mode = stat.S_IFREG | (entry.mode & 0o777)
        unprivileged = entry._replace(mode=mode, uid=UNKNOWN_OWNER, gid=UNKNOWN_OWNER)
        write_entry(target, location, unprivileged, pieces, before_rename)


def _stamp_of(status: os.stat_result | None) -> Stamp | None:
    return stamp(status) if status else None
