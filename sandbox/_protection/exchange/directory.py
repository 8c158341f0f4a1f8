"""A git directory's files, read and written as data.

A command may be changing the directory at the same time, in any way. So no link is followed, every read is bounded,
and each write takes the lock that git itself would take.
"""

import errno
import os
import re
import stat
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import BinaryIO, NamedTuple

from ..._base.errors import FileError
from ..._trees.entry import Entry
from ..._trees.read import load, opened_directory, status_at, unless_absent
from ..._trees.watch import Watch
from ..._workspace import operations
from ..._workspace.paths import ancestors, join
from ..._workspace.resolver import READ, Location, Root

SYMBOLIC = "ref: "
PACKED_HEADER = b"# pack-refs with: sorted \n"
OBJECT_ID = "(?:[0-9a-f]{40}|[0-9a-f]{64})"
# A command decides how many files there are, and how large. These bounds are far above what real repositories have.
_MAX_REFERENCES = 1_000_000
_MAX_PACKED_BYTES = 256 << 20
_MAX_REFERENCE_BYTES = 4096
_MAX_MODULE_FOLDERS = 20_000
_LOG_TAIL_BYTES = 64 << 10
_MAX_MESSAGE = 200
# Another git has the lock, or has just changed a folder on the way. A later try may well succeed.
_RACE_ERRORS = (errno.EEXIST, errno.ENOENT, errno.EISDIR, errno.ENOTDIR, errno.ELOOP, errno.ENOTEMPTY)
_STASH_LINE = re.compile(rf"(?m)^{OBJECT_ID} ({OBJECT_ID}) ([^\t\n\0]*)\t?([^\n\0]*)\n")

References = dict[str, str]  # each name's object id, or SYMBOLIC and another name


class LockedError(Exception):
    """git is at work on the file, or has changed it since it was read."""


class DamagedError(Exception):
    """The directory is no longer a repository that can be read."""


class Stashed(NamedTuple):
    id: str
    signature: str  # who made it, and when
    message: str


class GitDirectory:
    def __init__(self, root: Root, prefix: str = "", watch: Watch | None = None) -> None:
        """The directory lies at `prefix` below `root`. Each folder that is listed is added to `watch`."""
        self.root = root
        self.prefix = prefix
        self.watch = watch
        # `packed-refs` is parsed again only when its content changes.
        self._packed_content = PACKED_HEADER
        self._packed: References = {}

    @property
    def path(self) -> str:
        return os.path.normpath(f"{self.root.path}/{self.prefix}")

    def below(self, name: str) -> "GitDirectory":
        return GitDirectory(self.root, self.at(name), self.watch)

    def at(self, name: str) -> str:
        """The path from the root."""
        return join(self.prefix, name).rstrip("/")

    @contextmanager
    def opened(self, folder: str) -> Iterator[int]:
        with opened_directory(self.root, self.at(folder)) as fd:
            if self.watch:
                self.watch.add(fd, os.fstat(fd), self.at(folder))
            yield fd

    def entries(self, folder: str = "") -> dict[str, bool]:
        """Each name, and whether it is a directory."""
        with unless_absent(), self.opened(folder) as fd, os.scandir(fd) as found:
            return {entry.name: entry.is_dir(follow_symlinks=False) for entry in found}
        return {}

    def watch_folder(self, folder: str) -> None:
        """Have changes in a folder reported, where its files are only ever read by name."""
        self.entries(folder)

    def folders(self, folder: str) -> list[str]:
        return sorted(name for name, is_directory in self.entries(folder).items() if is_directory)

    def linked_checkouts(self) -> list[str]:
        """The folder of each linked worktree, such as `worktrees/a`."""
        return [f"worktrees/{name}" for name in self.folders("worktrees")]

    def status(self, name: str) -> os.stat_result | None:
        return status_at(self.root, self.at(name))

    def load(self, name: str) -> Entry | None:
        with suppress(FileError):  # It was removed while it was being read.
            return load(self.root, self.at(name))
        return None

    def read(self, name: str, limit: int = 4 << 20) -> bytes | None:
        """Returns None for all but a regular file of at most `limit` bytes."""
        file = self.open(name)
        if file is None:
            return None
        with file:
            size = os.fstat(file.fileno()).st_size
            return file.read(size) if size <= limit else None

    def open(self, name: str) -> BinaryIO | None:
        try:
            with self.root.locate(self.at(name), links=False) as location:
                return operations.open_regular(location)
        except FileError as error:
            if error.errno in operations.NO_DESCRIPTORS:  # The file may well be there, and must not pass for deleted.
                raise
            return None

    def make_folder(self, name: str) -> None:
        """Whatever else has one of the names on the way is removed."""
        for path in ancestors(f"{self.at(name)}/"):
            with self.root.locate_listed(path) as location:
                status = location.status()
                if status and stat.S_ISDIR(status.st_mode):
                    continue
                if status:
                    location.unlink()
                self.root.make_directory(location.require_parent(), location.name)

    def remove(self, name: str) -> None:
        with unless_absent(), self.root.locate_listed(self.at(name)) as location:
            operations.remove_tree(location, unlock=True)

    def remove_locks(self) -> bool:
        """Remove the locks that a killed git has left. Returns whether there were any."""
        locks = []
        folders = ["", *self.linked_checkouts(), "refs"]
        for folder in folders:  # The list grows while it is read.
            for name, is_directory in self.entries(folder).items():
                if name.endswith(".lock"):
                    locks.append(join(folder, name))
                elif is_directory and folder.startswith("refs") and len(folders) < _MAX_REFERENCES:
                    folders.append(f"{folder}/{name}")
        for name in locks:
            self.remove(name)
        return bool(locks)

    def rename(self, old: str, new: str) -> None:
        with self.root.locate_listed(self.at(old)) as source, self.root.locate_listed(self.at(new)) as target:
            self.root.make_parents(target)
            os.rename(source.name, target.name, src_dir_fd=source.require_parent(), dst_dir_fd=target.parent)

    def write(self, name: str, content: bytes | None, mode: int = 0o644) -> None:
        """For the files that git itself writes without a lock. None removes one."""
        status = self.status(name)
        if content is None or (status and stat.S_ISDIR(status.st_mode)):
            self.remove(name)
        if content is not None:
            with self.writing(name, mode) as file:
                file.write(content)

    def writing(self, name: str, mode: int) -> AbstractContextManager[BinaryIO]:
        """What the block writes replaces the file in one step, unless the block raises."""
        return self._replacing(name, operations.TEMPORARY_PREFIX + os.urandom(8).hex(), mode)

    def locked(self, name: str) -> AbstractContextManager[BinaryIO]:
        """As `writing`, under git's lock on the file. Raises LockedError if that is taken."""
        return self._replacing(name, _lock_name(name), 0o644)

    @contextmanager
    def _replacing(self, name: str, temporary: str, mode: int) -> Iterator[BinaryIO]:
        with self._new_file(name, temporary, mode) as (location, file):
            yield file
            file.flush()
            os.rename(temporary, location.name, src_dir_fd=location.parent, dst_dir_fd=location.parent)

    @contextmanager
    def _new_file(self, name: str, temporary: str, mode: int) -> Iterator[tuple[Location, BinaryIO]]:
        """A file beside `name`, which is removed if the block raises."""
        try:
            with self.root.locate_listed(self.at(name)) as location:
                self.root.make_parents(location)
                fd = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=location.parent)
                try:
                    with open(fd, "wb") as file:
                        if os.geteuid() == 0:
                            os.fchown(fd, *self.root.owner)
                        yield location, file
                except BaseException:
                    with suppress(FileNotFoundError):
                        os.unlink(temporary, dir_fd=location.parent)
                    raise
        except FileError as error:
            if error.errno in _RACE_ERRORS:
                raise LockedError(name) from None
            raise

    def references(self) -> References:
        """All below `refs`, of a repository that keeps them in files.

        git packs a reference before it removes the loose file. So the loose ones are read first, and none is missed.
        """
        loose: References = {}
        folders = ["refs"]
        for folder in folders:  # The list grows while it is read.
            with unless_absent(), self.opened(folder) as fd, os.scandir(fd) as found:
                for child in found:
                    name = f"{folder}/{child.name}"
                    if child.is_dir(follow_symlinks=False):
                        folders.append(name)
                    elif not name.endswith(".lock"):
                        value = _loose_value(fd, child)
                        if value is not None:
                            loose[name] = value
            if len(loose) + len(folders) > _MAX_REFERENCES:
                raise DamagedError(f"it has over {_MAX_REFERENCES:,} references")
        return self._packed_references() | loose

    def _packed_references(self) -> References:
        content = self.read("packed-refs", _MAX_PACKED_BYTES)
        # To take an unreadable file for an empty one would make all its references look deleted.
        if content is None and self.status("packed-refs"):
            raise DamagedError("its packed-refs cannot be read")
        content = content or PACKED_HEADER
        if content != self._packed_content:
            self._packed = _parse_packed(content)
            self._packed_content = content
        return self._packed

    def reference(self, name: str) -> str | None:
        content = self.read(name, _MAX_REFERENCE_BYTES)
        if content is not None:
            return os.fsdecode(content).strip()
        if name.startswith("refs/"):
            return self._packed_references().get(name)
        return None

    def move(self, name: str, old: str | None, new: str) -> None:
        """Raises LockedError unless the reference is still `old`."""
        with self.locked(name) as file:
            if self.reference(name) != old:
                raise LockedError(name)
            # A deleted branch `a/b` can leave an empty folder, which is in the way of a new branch `a`.
            with suppress(FileError), self.root.locate_listed(self.at(name)) as location:
                os.rmdir(location.name, dir_fd=location.parent)
            file.write(os.fsencode(f"{new}\n"))

    def add(self, references: Mapping[str, str]) -> None:
        """Add many new references in one step. One that is packed already keeps its value."""
        with self.locked("packed-refs") as file:
            file.write(packed({**references, **self._packed_references()}))

    def delete(self, references: Mapping[str, str]) -> None:
        """Raises LockedError, and deletes none, unless each still has the given value."""
        with ExitStack() as locks:
            for name in references:
                with self._new_file(name, _lock_name(name), 0o644):
                    locks.callback(self.remove, f"{name}.lock")
            with self.locked("packed-refs") as file:
                if any(self.reference(name) != old for name, old in references.items()):
                    raise LockedError("packed-refs")
                kept = {name: value for name, value in self._packed_references().items() if name not in references}
                file.write(packed(kept))
            for name in references:
                self.remove(name)
                self.remove(f"logs/{name}")

    def log(self, name: str) -> bytes:
        """The last whole lines of a reference's log."""
        file = self.open(f"logs/{name}")
        if file is None:
            return b""
        with file:
            start = max(os.fstat(file.fileno()).st_size - _LOG_TAIL_BYTES, 0)
            file.seek(start)
            tail = file.read(_LOG_TAIL_BYTES)
        return tail.partition(b"\n")[2] if start else tail

    def last_message(self, name: str) -> str:
        """Why the reference last moved, as one printable line."""
        line = self.log(name).rstrip(b"\n").rpartition(b"\n")[2]
        message = line.partition(b"\t")[2].decode(errors="replace")[:_MAX_MESSAGE]
        # It goes into the person's reflog, from where control characters would reach their terminal.
        return message if message.strip() and message.isprintable() else "sandbox"

    def stash(self) -> list[Stashed]:
        """Oldest first. The stash is the log of one reference."""
        self.watch_folder("logs")
        self.watch_folder("logs/refs")
        text = os.fsdecode(self.read("logs/refs/stash") or b"")
        return [Stashed(*fields) for fields in _STASH_LINE.findall(text)]

    def submodules(self, checkouts: list[str]) -> list[str]:
        """The git directories below `modules`, of the given checkouts. A submodule's name may hold slashes."""
        found = []
        folders = [join(checkout, "modules") for checkout in checkouts]
        for folder in folders:  # The list grows while it is read.
            entries = self.entries(folder)
            if entries.get("HEAD") is False and entries.get("objects"):
                found.append(folder)
            elif len(folders) < _MAX_MODULE_FOLDERS:
                folders += [f"{folder}/{name}" for name, is_directory in entries.items() if is_directory]
        return sorted(found)


def packed(references: Mapping[str, str]) -> bytes:
    """The content of a `packed-refs` file. git relies on its being sorted by bytes."""
    rows = sorted((os.fsencode(name), value.encode()) for name, value in references.items())
    return PACKED_HEADER + b"".join(b"%s %s\n" % (value, name) for name, value in rows)


def _parse_packed(content: bytes) -> References:
    found = {}
    for line in os.fsdecode(content).split("\n"):
        value, _, name = line.partition(" ")
        if name.startswith("refs/"):
            found[name] = value
        elif line and not line.startswith(("#", "^")):  # These begin the header, and the commit behind a tag.
            raise DamagedError("its packed-refs is malformed")
    return found


def _lock_name(name: str) -> str:
    return f"{name.rpartition('/')[2]}.lock"


def _loose_value(folder: int, entry: os.DirEntry[str]) -> str | None:
    """Returns None if the file has just gone. One that cannot be read is empty, so that it does not look deleted."""
    if not entry.is_file(follow_symlinks=False):
        return ""
    try:
        fd = os.open(entry.name, READ, dir_fd=folder)
    except FileNotFoundError:
        return None
    except PermissionError:
        return ""
    try:
        return os.fsdecode(os.read(fd, _MAX_REFERENCE_BYTES)).strip()
    except (IsADirectoryError, BlockingIOError):
        return ""
    finally:
        os.close(fd)
