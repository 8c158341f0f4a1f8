"""`SandboxFiles`: the methods of `Workspace`, for every path that a command can use."""

import builtins
import io
import os
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO, BinaryIO, Literal

from .._base.errors import RequestError
from .._base.tree_pieces import MAX_TREE_ENTRIES, TreePiece
from .files import MAX_READ_BYTES, AnyPath, FileInfo, Workspace

MAX_TRANSFER_BYTES = 4 << 30
FileChange = Literal["created", "written", "attributes", "moved", "removed"]


def temporary_copy(fill: Callable[[BinaryIO], None]) -> BinaryIO:
    """A file that `fill` has written, open for reading from its start. It goes when it is closed."""
    file = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        fill(file)
        file.seek(0)
    except BaseException:
        file.close()
        raise
    return file


def require_file_object(given: object, method: str) -> None:
    """For `read_into` and `write_from`, which are easily given a path in place of an open file."""
    if isinstance(given, io.TextIOBase) or not callable(getattr(given, method, None)):
        mode = "wb" if method == "write" else "rb"
        raise RequestError(f'Expected a binary file, and got a {type(given).__name__}. Pass open(path, "{mode}").')


@dataclass(frozen=True, slots=True)
class FileStatus(FileInfo):
    """A `FileInfo` whose `path` is absolute. `owner` and `group` are names, or else numbers. `target` is a link's."""

    owner: str
    group: str
    inode: int
    target: str | None
    leads_to_directory: bool
    attributes: Mapping[str, str] = field(default_factory=dict, hash=False)  # The extended ones of `user.`, if text.


class FileWatch(ABC):
    """The kernel's events for a directory, from `SandboxFiles.watch`. Close it, since it is a process inside."""

    @abstractmethod
    def changes(self, wait: float = 0) -> builtins.list[tuple[FileChange, str]]:
        """What has happened since the last call, with paths from the directory. It waits `wait` seconds for any.

        What is renamed is "moved" under its old name, and "created" under its new one.

        Raises:
            FileError: The directory has gone, or changes were missed.
        """

    @abstractmethod
    def close(self) -> None:
        """Stop watching."""


class SandboxFiles(Workspace, ABC):
    """All the files in a sandbox, as its commands see them. A relative path starts at the workspace.

    Each call is made inside, with the rights of a command. So a path never means a file that only the host has, a file
    is written in place, a link may lead anywhere, and what is read is redacted. Every method blocks, and cannot be
    called on the event loop.

    Raises:
        DeniedError: The policy runs no commands, or is read-only, or hides or protects the path.
        FileError: The file is missing, of the wrong kind or inaccessible.

    Example:
        await anyio.to_thread.run_sync(box.files.write_text, "/tmp/a.txt", "one")
    """

    @abstractmethod
    def as_user(self, user: str) -> "SandboxFiles":
        """The same files for another user, by name or number. Commands must have SETUID and SETGID."""

    @abstractmethod
    def read_into(self, path: AnyPath, output: IO[bytes], *, limit: int = MAX_TRANSFER_BYTES) -> None:
        """Copy a regular file to `output`, a piece at a time. One of over `limit` bytes raises `FileError`."""

    @abstractmethod
    def write_from(
        self, path: AnyPath, content: IO[bytes], *, mode: int | None = None, modified: float | None = None
    ) -> None:
        """Fill a file from `content`, a piece at a time. Parents are created."""

    @abstractmethod
    def read_tree(
        self, path: AnyPath, *, max_bytes: int = MAX_TRANSFER_BYTES, max_entries: int = MAX_TREE_ENTRIES
    ) -> Generator[TreePiece]:
        """A file or a folder in pieces, without what is hidden. A link is followed only at `path` itself."""

    @abstractmethod
    def write_tree(self, path: AnyPath, pieces: Iterable[TreePiece]) -> None:
        """Make at `path` what a `read_tree`, of any sandbox, has given. A folder that is there is added to."""

    @abstractmethod
    def stat(self, path: AnyPath, *, follow_links: bool = True) -> FileStatus:
        """What is at a path."""

    @abstractmethod
    def list(self, path: AnyPath = ".", *, depth: int = 1) -> builtins.list[FileStatus]:  # type: ignore[override]
        """The entries of a directory, to `depth` levels, by path, links as links, without the hidden ones."""

    @abstractmethod
    def change_attributes(self, path: AnyPath, changes: Mapping[str, str | None]) -> None:
        """Set extended attributes, whose names start with `user.`. None removes one."""

    @abstractmethod
    def watch(self, path: AnyPath = ".", *, recursive: bool = False) -> FileWatch:
        """Start to gather what happens in a directory, and with `recursive` in all below it."""

    def open_read(self, path: AnyPath) -> BinaryIO:
        """A copy of a regular file, open for reading."""
        return temporary_copy(lambda file: self.read_into(path, file))

    @contextmanager
    def open_write(self, path: AnyPath, *, mode: int | None = None) -> Iterator[BinaryIO]:
        """A file whose content goes to `path` when the block ends without an error."""
        with tempfile.TemporaryFile() as file:
            yield file
            file.seek(0)
            self.write_from(path, file, mode=mode, modified=os.fstat(file.fileno()).st_mtime)

    def read_bytes(self, path: AnyPath, *, limit: int = MAX_READ_BYTES) -> bytes:
        """A whole file. One of over `limit` bytes raises `FileError`."""
        content = io.BytesIO()
        self.read_into(path, content, limit=limit)
        return content.getvalue()

    def write_bytes(self, path: AnyPath, data: bytes) -> None:
        """Fill or make a file. Parents are created."""
        try:
            content = io.BytesIO(data)
        except TypeError:
            raise RequestError(f"Expected bytes, and got a {type(data).__name__}. For text, use write_text.") from None
        self.write_from(path, content)
