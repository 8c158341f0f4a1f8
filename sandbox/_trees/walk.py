"""Listing a tree that commands may be changing. No link is followed."""

import errno
import os
import stat
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, suppress

from .._base.errors import FileError, RequestError
from .._workspace import operations
from .._workspace.paths import join
from .._workspace.resolver import Root

MAX_ENTRIES = 5_000_000

Skips = Callable[[str, os.stat_result], bool]  # whether to leave out a path, with all below it
Named = list[tuple[str, os.stat_result]]  # the entries of one directory


def skip_nothing(path: str, status: os.stat_result) -> bool:
    return False


def with_statuses(listed: Iterable[os.DirEntry[str]]) -> Named:
    """What has gone since the listing is left out."""
    found = []
    for entry in listed:
        try:
            found.append((entry.name, entry.stat(follow_symlinks=False)))
        except FileNotFoundError:
            continue
    return found


def directories(
    root: Root, top: str = "", skips: Skips = skip_nothing, *, unlock: bool = False, unread: list[str] | None = None
) -> Generator[tuple[str, int, Named], None, None]:
    """Each directory's path, descriptor and entries, before those below it.

    With `unlock`, one that a command has closed is opened up for the moment. `unread` gets those that stay closed.
    """
    pending = [top]
    count = 0
    while pending:
        directory = pending.pop()
        with ExitStack() as held:
            try:
                fd, found = _open_and_list(root, directory, held, unlock)
            except FileError as error:
                if error.errno in operations.NO_DESCRIPTORS:
                    raise
                has_gone = error.errno in (errno.ENOENT, errno.ENOTDIR)
                if unread is not None and not has_gone:
                    unread.append(directory)
                continue
            count += len(found)
            if count > MAX_ENTRIES:
                raise RequestError(f"{root.path} has over {MAX_ENTRIES:,} entries. Name a smaller directory.")
            if root.foreign:
                found = [each for each in found if join(directory, each[0]) not in root.foreign]
            found = [(name, status) for name, status in found if not skips(join(directory, name), status)]
            yield directory, fd, found
        pending += [join(directory, name) for name, status in found if stat.S_ISDIR(status.st_mode)]


def _open_and_list(root: Root, directory: str, held: ExitStack, unlock: bool) -> tuple[int, Named]:
    try:
        with root.locate(directory or ".", links=False) as location:
            fd, listed = held.enter_context(operations.listing(location.require_parent(), location.name))
            return fd, with_statuses(listed)
    except FileError as error:
        if error.errno != errno.EACCES or not unlock:
            raise
    held.enter_context(root.unlocked(directory))
    return _open_and_list(root, directory, held, unlock=False)


def entries(
    root: Root, top: str = "", skips: Skips = skip_nothing, *, unlock: bool = False, unread: list[str] | None = None
) -> Iterator[tuple[str, os.stat_result]]:
    """The path and status of everything in the directory `top`, as `directories` finds it."""
    for directory, _, found in directories(root, top, skips, unlock=unlock, unread=unread):
        for name, status in found:
            yield join(directory, name), status


def names_in(root: Root, directory: str) -> set[str]:
    """Empty if the directory is missing or closed."""
    with closing(directories(root, directory)) as listed:
        for _, _, found in listed:
            return {name for name, _ in found}
    return set()


def statuses(root: Root, top: str) -> Iterator[tuple[str, os.stat_result]]:
    """The path and status of `top`, which may be a file, and of all below it at any depth."""
    with suppress(FileError), root.locate(top or ".", links=False) as location:
        for _, _, path, status in operations.tree(location.require_parent(), location.name, top):
            yield path, status


def is_larger(root: Root, top: str, max_entries: int, max_bytes: int) -> bool:
    size = 0
    for count, (_, status) in enumerate(statuses(root, top)):
        size += status.st_size
        if count > max_entries or size > max_bytes:
            return True
    return False
