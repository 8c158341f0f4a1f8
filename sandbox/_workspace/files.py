"""`Workspace`: contained file access under the policy, for tools and for host code."""

import errno
import os
import stat
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Literal

from .._base.errors import DeniedError, FileError, RequestError
from .._base.text import decode, text_encoding, valid_text
from . import operations
from .paths import ancestors_and_self, join, name_of, parent_of
from .resolver import Location, Root
from .rules import REPOSITORY_NAMES, PathRules, is_repository
from .writing import exclusive

AnyPath = str | os.PathLike[str]
Kind = Literal["file", "directory", "link", "other"]
# Given the name and arguments of a change, it returns the context in which that change is made and recorded.
Recorder = Callable[[str, dict[str, Any]], AbstractContextManager[None]]
MAX_READ_BYTES = 256 << 20
# The rules look at every directory above each entry, so the time to check a tree grows with the square of its depth.
_MAX_CHECKED_DEPTH = 1024
_KINDS: dict[int, Kind] = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "link"}


@dataclass(frozen=True, slots=True)
class FileInfo:
    """An entry of the workspace. `path` is from the root, `mode` holds the permissions, and `modified` is in
    seconds.
    """

    path: str
    kind: Kind
    size: int
    mode: int
    modified: float

    @property
    def name(self) -> str:
        """The last name of the path."""
        return name_of(self.path)


def _info(path: str, status: os.stat_result) -> FileInfo:
    kind = _KINDS.get(stat.S_IFMT(status.st_mode), "other")
    return FileInfo(path or ".", kind, status.st_size, stat.S_IMODE(status.st_mode), status.st_mtime)


class Access:
    """The resolver with the policy's path rules on top. Everything that acts for the agent comes through here."""

    def __init__(self, root: Root, rules: PathRules, *, read_only: bool) -> None:
        self.root = root
        self.rules = rules
        self.read_only = read_only
        self.editing = threading.Lock()  # held from reading a file to replacing it

    def shown(self, path: str) -> str:
        """A path from the root, as a tool's result has it."""
        return valid_text(path)

    @contextmanager
    def readable(self, untrusted_path: AnyPath, *, follow: bool = True) -> Iterator[Location]:
        """Resolve a path, and refuse it if it is hidden or leads through a hidden link."""
        path = os.fspath(untrusted_path)
        # The resolver would take "~" for an ordinary name, and a write would make a directory of that name.
        if path.startswith("~/"):
            raise DeniedError(
                "The home directory is outside the workspace. Use a path inside it.", code="outside_workspace"
            )
        with self.root.locate(path, follow=follow) as location:
            if self.rules.hides:
                status = location.status()
                is_directory = status is not None and stat.S_ISDIR(status.st_mode)
                self.refuse_hidden(location.path, is_directory)
                for link in location.links:
                    self.refuse_hidden(link, False)
            yield location

    @contextmanager
    def writable(self, untrusted_path: AnyPath, *, follow: bool = True, directory: bool = False) -> Iterator[Location]:
        """As `readable`, and refuse a protected path too. `directory` says to judge the path as a directory."""
        if self.read_only:
            raise DeniedError("The policy has read_only = true, so nothing can be changed.", code="read_only")
        with self.readable(untrusted_path, follow=follow) as location:
            self.refuse_change(location.path, directory)
            # The host reads what a protected link leads to, so a write through one is a write to a protected path.
            for link in location.links:
                self.refuse_change(link, True)
            yield location

    @contextmanager
    def changing(self, untrusted_path: AnyPath) -> Iterator[Location]:
        """A file to read and then replace, while no other thread or process does so."""
        with self.editing, self.writable(untrusted_path) as location, exclusive(location):
            yield location

    def refuse_hidden(self, path: str, is_directory: bool) -> None:
        if self.rules.is_hidden(path, is_directory):
            raise DeniedError(f"{path!r} is hidden by the policy (filesystem.hidden). Work without it.", code="hidden")

    def refuse_change(self, path: str, is_directory: bool, *, is_link: bool = False) -> None:
        self.refuse_hidden(path, is_directory)
        if self.rules.is_protected(path, is_directory, is_link=is_link):
            raise DeniedError(
                f"{path!r} is protected by the policy and cannot be changed. Leave it as it is; only the operator "
                "can lift this (filesystem.protected, filesystem.unprotect).",
                code="protected",
            )
        if self.rules.is_in_protected_git_directory(path) or self._would_create_git_directory(path):
            raise DeniedError(f"{path!r} is git's own, and protected. Change it with a git command.", code="protected")

    def _would_create_git_directory(self, path: str) -> bool:
        """Whether making `path`, with its parents, would turn an ordinary directory into a git directory.

        Protection assumes that a repository which appears while no command runs is the user's, and trusts its hooks.
        So file tools must not be able to assemble one from HEAD, objects and refs.
        """
        return any(self._is_last_missing_git_entry(each) for each in ancestors_and_self(path))

    def _is_last_missing_git_entry(self, path: str) -> bool:
        directory, _, name = path.rpartition("/")
        name = name.lower()
        if name not in REPOSITORY_NAMES:
            return False
        if not self.rules.is_protected(f"{directory}/.git/config", False):
            return False  # The policy has lifted the protection of repositories here.
        present = set()
        for folded_name, spelling in REPOSITORY_NAMES.items():
            if os.access(join(directory, spelling), os.F_OK, dir_fd=self.root.fd, follow_symlinks=False):
                present.add(folded_name)
        return is_repository(present | {name}) and not is_repository(present)

    @contextmanager
    def replacing(self, location: Location, mode: int | None = None) -> Iterator[BinaryIO]:
        """As `operations.replacing`, but only for a regular file that we may write, or a new one."""
        status = location.status()
        if status is not None:
            operations.require_regular(location, status)
            # A rename would replace even a read-only file, which a plain write would refuse.
            if not os.access(location.name, os.W_OK, dir_fd=location.parent):
                raise OSError(errno.EACCES, "")
        with operations.replacing(self.root, location, mode) as file:
            yield file


class Workspace:
    """Files inside the workspace. A path is relative to its root, or absolute and inside it. Every method blocks.

    Raises:
        DeniedError: The path leads outside, or is hidden, or the policy does not let it change.
        FileError: The file is missing, of the wrong kind or inaccessible.

    Example:
        box.workspace.write_text("src/a.txt", "one")
    """

    def __init__(self, access: Access, recorded: Recorder = lambda name, arguments: nullcontext()) -> None:
        self._access = access
        self._recorded = recorded

    def _change(self, method: str, **arguments: AnyPath | bool) -> AbstractContextManager[None]:
        """The context in which a change is made, so that it is recorded."""
        self._access.root.require_open()
        shown: dict[str, str | bool] = {}
        for name, value in arguments.items():
            shown[name] = value if isinstance(value, bool) else os.fspath(value)
        return self._recorded(f"workspace.{method}", shown)

    @property
    def root(self) -> Path:
        """The real path of the workspace. That of a private or in-image one holds only inside the sandbox."""
        return Path(self._access.root.path)

    def resolve(self, path: AnyPath) -> str:
        """The path from the root that `path` leads to, with links followed. It need not exist."""
        with self._access.readable(path) as location:
            return location.path or "."

    def open_read(self, path: AnyPath) -> BinaryIO:
        """A regular file of any size, open for reading."""
        with self._access.readable(path) as location:
            return operations.open_regular(location)

    @contextmanager
    def open_write(self, path: AnyPath, *, mode: int | None = None) -> Iterator[BinaryIO]:
        """A file that replaces `path` in one step when the block ends without an error. Parents are created."""
        # The resolver reports every OSError in its block as an error of `path`. One that the caller's own code raised
        # is kept aside, and raised again unchanged.
        callers_error = None
        try:
            with (
                self._change("write", path=path),
                self._access.writable(path) as location,
                self._access.replacing(location, mode) as file,
            ):
                try:
                    yield file
                except Exception as error:
                    callers_error = error
                    raise
        except Exception:
            if callers_error is None:
                raise
        if callers_error is not None:
            raise callers_error

    def read_bytes(self, path: AnyPath, *, limit: int = MAX_READ_BYTES) -> bytes:
        """A whole file. One of over `limit` bytes raises `FileError`."""
        with self._access.readable(path) as location, operations.open_regular(location) as file:
            return operations.read_bounded(file, location.path, limit)

    def read_text(self, path: AnyPath, *, encoding: str | None = None) -> str:
        """A file's text, with its own line endings. Name the encoding unless it is UTF-8, or the file has a BOM.

        A byte that the encoding does not allow becomes a lone surrogate, which `write_text` turns back.
        """
        try:
            codec = text_encoding(encoding) if encoding else None
        except ValueError as error:
            raise RequestError(f"{error}.") from None
        decoded = decode(self.read_bytes(path), codec)
        if decoded is None:
            raise FileError(f"{os.fspath(path)!r} is not text. Use read_bytes.", errno.EILSEQ)
        if decoded.is_guess:
            # The caller could not tell that the encoding was guessed, and might write wrongly decoded text back.
            raise FileError(
                f"{os.fspath(path)!r} is not valid UTF-8. Name its `encoding`, which may be {decoded.encoding}.",
                errno.EILSEQ,
            )
        return decoded.text

    def write_bytes(self, path: AnyPath, data: bytes) -> None:
        """Replace or make a file in one step. Parents are created."""
        with (
            self._change("write", path=path),
            self._access.changing(path) as location,
            self._access.replacing(location) as file,
        ):
            file.write(data)

    def write_text(self, path: AnyPath, text: str, *, encoding: str = "utf-8") -> None:
        """As `write_bytes`, with line ends as they are in `text`."""
        try:
            data = text.encode(encoding, "surrogateescape")
        except (UnicodeError, LookupError) as error:
            raise RequestError(f"Cannot write that text as {encoding}: {error}. Name another encoding.") from None
        self.write_bytes(path, data)

    def exists(self, path: AnyPath) -> bool:
        """Whether anything is there, following links."""
        try:
            self.stat(path)
        except FileError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                return False
            raise
        return True

    def stat(self, path: AnyPath, *, follow_links: bool = True) -> FileInfo:
        """What is at a path."""
        with self._access.readable(path, follow=follow_links) as location:
            return _info(location.path, _existing(location))

    def read_link(self, path: AnyPath) -> str:
        """A link's target, as it is written."""
        with self._access.readable(path, follow=False) as location:
            return os.readlink(location.name, dir_fd=location.require_parent())

    def list(self, path: AnyPath = ".") -> list[FileInfo]:
        """A directory's entries by name, links as links, without the hidden ones."""
        found = []
        with (
            self._access.readable(path) as location,
            operations.listing(location.require_parent(), location.name) as (_, entries),
        ):
            for entry in entries:
                try:
                    info = _info(join(location.path, entry.name), entry.stat(follow_symlinks=False))
                except FileNotFoundError:
                    continue
                if not self._access.rules.is_hidden(info.path, info.kind == "directory"):
                    found.append(info)
        return sorted(found, key=lambda info: info.path)

    def check_write(self, path: AnyPath, kind: Kind = "file") -> int:
        """Raise what making a file, directory or link at `path` would. Returns how many directories that would make."""
        is_directory = kind == "directory"
        with self._access.writable(path, follow=kind != "link", directory=is_directory) as location:
            new_directories = len(location.missing)
            if is_directory and location.status() is None:
                new_directories += 1
            return new_directories

    def mkdir(self, path: AnyPath) -> None:
        """Make a directory and its parents. One that exists is fine."""
        with self._change("mkdir", path=path), self._access.writable(path, directory=True) as location:
            self._access.root.make_parents(location)
            try:
                self._access.root.make_directory(location.parent, location.name)
            except FileExistsError:
                if not stat.S_ISDIR(_existing(location).st_mode):
                    raise

    def symlink(self, path: AnyPath, target: str, *, anywhere: bool = False) -> None:
        """Make `path` a link to `target`, which must lead to a place inside the workspace unless `anywhere`."""
        with self._change("symlink", path=path, target=target), self._access.writable(path, follow=False) as location:
            self._access.refuse_change(location.path, False, is_link=True)
            self._access.root.make_parents(location)
            if not anywhere:
                # This raises if the target is outside the workspace, or hidden.
                self.resolve(os.path.join(parent_of(location.path), target))
            operations.make_link(self._access.root, location, target)

    def remove(self, path: AnyPath, *, recursive: bool = False) -> None:
        """Remove a file, a link (never its target) or a directory, which must be empty unless `recursive`."""
        with (
            self._change("remove", path=path, recursive=bool(recursive)),
            self._access.writable(path, follow=False, directory=True) as location,
        ):
            status = self._require_changeable(location)
            if stat.S_ISDIR(status.st_mode) and not recursive:
                os.rmdir(location.name, dir_fd=location.parent)
            else:
                operations.remove_tree(location)

    def move(self, source: AnyPath, destination: AnyPath) -> None:
        """Rename, as `os.replace` does. Parents are created."""
        with (
            self._change("move", source=source, destination=destination),
            self._access.writable(source, follow=False, directory=True) as old,
            self._access.writable(destination, follow=False, directory=True) as new,
        ):
            self._require_changeable(old, moved_to=new.path)
            self._access.root.make_parents(new)
            os.rename(old.name, new.name, src_dir_fd=old.parent, dst_dir_fd=new.parent)

    def _require_changeable(self, location: Location, moved_to: str | None = None) -> os.stat_result:
        """Refuse if anything at or below `location` is protected or hidden, or would be at its new place."""
        if not location.path:
            raise RequestError("The workspace root cannot be removed or moved. Name something inside it.")
        status = _existing(location)
        for _, _, path, entry_status in operations.tree(location.parent, location.name, location.path):
            if path.count("/") > _MAX_CHECKED_DEPTH:
                raise FileError(
                    f"{location.path!r} is over {_MAX_CHECKED_DEPTH:,} directories deep. Use a command, such as rm -r.",
                    errno.ENAMETOOLONG,
                )
            is_directory = stat.S_ISDIR(entry_status.st_mode)
            is_link = stat.S_ISLNK(entry_status.st_mode)
            self._access.refuse_change(path, is_directory, is_link=is_link)
            if moved_to is not None:
                new_path = moved_to + path.removeprefix(location.path)
                self._access.refuse_change(new_path, is_directory, is_link=is_link)
        return status


def _existing(location: Location) -> os.stat_result:
    status = location.status()
    if status is None:
        raise OSError(errno.ENOENT, "")
    return status
