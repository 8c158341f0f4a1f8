"""Tar archives in and out of a workspace. `tarfile` only parses: every path goes through the resolver."""

import errno
import gzip
import os
import posixpath
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import IO, Any, BinaryIO, Literal, NamedTuple

from anyio.from_thread import check_cancelled

from .. import FileError, FileInfo, RequestError, Workspace
from .problems import Refusal, too_large
from .settings import Limits

CHUNK = 256 << 10
_BLOCK = 4096  # the unit of space on disk; even an empty entry is taken to cost one
_MAX_PATH = 4096
_FIRST_HEADERS, _HEADERS_AN_ENTRY, _MAX_PAX_KEYS = 256 << 10, 3072, 64

_MAX_DEPTH = 256  # of the directories that an upload may add through links


def _cost(size: int) -> int:
    return max(size + -size % _BLOCK, _BLOCK)


class Entry(NamedTuple):
    path: str  # from the workspace root
    member: tarfile.TarInfo  # for a hard link, the file that it repeats

    @property
    def cost(self) -> int:
        return _cost(self.member.size)


class _Directories:
    """Those that the entries name or lie in. One short name can imply hundreds."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[int, str], int] = {}  # by the parent's number and a name

    def __len__(self) -> int:
        return len(self._numbers)

    def add(self, path: str) -> None:
        parent = 0
        for name in path.split("/"):
            if name not in ("", "."):
                parent = self._numbers.setdefault((parent, name), len(self._numbers) + 1)


class _Metered:
    """`tarfile` reads a header of any declared size into memory, so while it lists, its reads have an allowance."""

    def __init__(self, file: IO[bytes] | gzip.GzipFile) -> None:
        self._file, self.seek, self.tell, self.seekable = file, file.seek, file.tell, file.seekable
        self.allowance: float = _FIRST_HEADERS

    def read(self, size: int) -> bytes:
        check_cancelled()
        self.allowance -= size
        if size < 0 or self.allowance < 0:
            raise tarfile.TarError("its headers are implausibly large")
        return self._file.read(size)


@contextmanager
def _parsing() -> Iterator[None]:
    try:
        yield
    except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile, ValueError, IndexError, RecursionError) as error:
        problem = f"The body is not a whole tar archive ({str(error)[:200]}). Send one, plain or gzipped."
        raise RequestError(problem, code="invalid_archive") from None


class Upload:
    """An archive that has been read through and found acceptable, with nothing written yet. Blocks."""

    def __init__(self, untrusted: IO[bytes], directory: str, limits: Limits) -> None:
        is_gzipped = untrusted.read(2) == b"\x1f\x8b"
        untrusted.seek(0)
        stream = gzip.GzipFile(fileobj=untrusted, mode="rb") if is_gzipped else untrusted
        metered: Any = _Metered(stream)
        self.entries: list[Entry] = []
        self.size = 0
        self._directories = _Directories()
        other_count = other_size = 0  # of all but directories
        files: dict[str, tarfile.TarInfo] = {}
        outward: set[str] = set()  # links; they are data, but nothing is written through them
        with _parsing():
            self._archive = tarfile.TarFile(fileobj=metered)
            for member in self._archive:
                metered.allowance += _HEADERS_AN_ENTRY
                self.entries.append(entry := _entry(member, directory, files))
                _refuse_below(entry, outward)
                if member.isdir():
                    self._directories.add(entry.path)
                else:
                    self._directories.add(posixpath.dirname(entry.path))
                    other_count += 1
                    other_size += entry.cost
                self.size = other_size + _BLOCK * len(self._directories)
                if self.size > limits.unpacked:
                    raise too_large("The unpacked size", limits.unpacked, "unpacked")
                if max(len(self.entries), other_count + len(self._directories)) > limits.archive_entries:
                    raise too_large("The number of entries", limits.archive_entries, "archive_entries")
            # `tarfile` takes a cut or damaged header for the end, and gzip checks its sum only at its own.
            if metered.tell() != self._archive.offset + tarfile.BLOCKSIZE or stream.read(CHUNK).strip(b"\0"):
                raise tarfile.TarError("it is cut short or damaged")
        metered.allowance = float("inf")

    def unpack(self, workspace: Workspace) -> None:
        for path, member in self.entries:
            check_cancelled()
            workspace.check_write(path, _kind(member))  # what the policy refuses is refused before anything is written
        # In the order of their content, since a gzip stream can only go back by starting again.
        previous: Entry | None = None
        directories_left = len(self._directories) + _MAX_DEPTH
        for entry in sorted(self.entries, key=lambda entry: entry.member.offset):
            check_cancelled()
            path, member = entry
            directories_left -= workspace.check_write(path, _kind(member))  # a link can lead to more than names show
            if directories_left < 0:
                problem = "The archive makes too many directories through links. Name its entries by their real paths."
                raise Refusal(413, "too_large", problem)
            if member.isdir():
                workspace.mkdir(path)
            elif member.issym():
                with suppress(FileError):
                    workspace.remove(path)
                workspace.symlink(path, member.linkname, anywhere=True)
            else:
                is_repeat = previous is not None and previous.member is member
                source = workspace.open_read(previous.path) if previous and is_repeat else self._content(member)
                with _parsing(), source, workspace.open_write(path, mode=member.mode & 0o755 | 0o600) as file:
                    tarfile.copyfileobj(source, file, member.size, tarfile.ReadError, CHUNK)  # type: ignore[attr-defined]
                    file.flush()
                    with suppress(OverflowError, ValueError):
                        os.utime(file.fileno(), (member.mtime, member.mtime))
            previous = entry

    def _content(self, member: tarfile.TarInfo) -> IO[bytes]:
        content = self._archive.extractfile(member)
        assert content is not None
        return content


def _kind(member: tarfile.TarInfo) -> Literal["file", "directory", "link"]:
    return "directory" if member.isdir() else "link" if member.issym() else "file"


def _refusal(member: tarfile.TarInfo, problem: str) -> RequestError:
    message = f"The archive's entry {member.name[:300]!r} {problem}. Nothing was unpacked; leave it out."
    return RequestError(message, code="invalid_archive")


def _refuse_below(entry: Entry, outward: set[str]) -> None:
    """The resolver would refuse it too, but only after the entries before it were written."""
    path = above = posixpath.normpath(entry.path)
    while outward and (above := above.rpartition("/")[0]):
        if above in outward:
            raise _refusal(entry.member, "lies below a link that leads outside the workspace")
    if entry.member.issym():
        target = posixpath.normpath(posixpath.join(posixpath.dirname(path), entry.member.linkname))
        if target.partition("/")[0] in ("", ".."):
            outward.add(path)


def _entry(member: tarfile.TarInfo, directory: str, files: dict[str, tarfile.TarInfo]) -> Entry:
    refuse = partial(_refusal, member)
    name = posixpath.normpath(member.name)
    path = posixpath.join(directory, name)
    if member.name.startswith("/") or ".." in member.name.split("/"):
        raise refuse("has an absolute path, or one with '..'")
    if len(path) > _MAX_PATH:
        raise refuse(f"has a path of over {_MAX_PATH} characters")
    if member.size < 0 or (member.size and not member.isreg()) or len(member.pax_headers) > _MAX_PAX_KEYS:
        raise refuse("has an implausible header")
    if member.islnk():
        if (original := files.get(posixpath.normpath(member.linkname))) is None:
            raise refuse("is a hard link to no earlier file of the archive")
        return Entry(path, original)
    if member.issym():
        if not member.linkname or "\0" in member.linkname or len(member.linkname) >= _MAX_PATH:
            raise refuse("is a link with an impossible target")
    elif member.isreg() and not member.issparse():
        files[name] = member
    elif not member.isdir():
        raise refuse("is a device, a FIFO or a sparse file")
    return Entry(path, member)


def pack(workspace: Workspace, directory: str, output: BinaryIO, limits: Limits, bound: str = "workspace") -> None:
    """Links stay links. Hidden paths, devices, FIFOs and sockets are left out. Blocks."""
    top = workspace.resolve(directory)
    room = getattr(limits, bound)
    with tarfile.open(fileobj=output, mode="w|") as archive:
        for info in _listed(workspace, top, limits, bound):
            member = tarfile.TarInfo(info.path if top == "." else info.path.removeprefix(f"{top}/"))
            member.mode, member.mtime = info.mode & 0o777, int(info.modified)
            if info.kind != "file":
                with _unless_removed():
                    member.type = tarfile.DIRTYPE if info.kind == "directory" else tarfile.SYMTYPE
                    member.linkname = workspace.read_link(info.path) if info.kind == "link" else ""
                    archive.addfile(member)
                continue
            with _unless_removed(), workspace.open_read(info.path) as file:
                # A larger file may have taken the place of the one that was listed, and must not be cut to its size.
                member.size = os.fstat(file.fileno()).st_size
                room -= member.size
                if room < 0:
                    raise too_large("The size of the files", getattr(limits, bound), bound)
                try:
                    archive.addfile(member, file)
                except OSError:
                    raise FileError(f"{info.path!r} shrank while it was read. Try again.") from None


@contextmanager
def _unless_removed() -> Iterator[None]:
    """Commands and uploads go on beside a download. As with tar, what they have removed since is left out."""
    try:
        yield
    except FileError as error:
        if error.errno != errno.ENOENT:
            raise


def _listed(workspace: Workspace, top: str, limits: Limits, bound: str) -> list[FileInfo]:
    found: list[FileInfo] = []
    pending, size = workspace.list(top)[::-1], 0
    while pending:
        check_cancelled()
        if (info := pending.pop()).kind != "other":
            found.append(info)
            size += _cost(info.size)
        if info.kind == "directory":
            with _unless_removed():
                pending += workspace.list(info.path)[::-1]
        if size > getattr(limits, bound):  # a sparse file has any size at no cost
            raise too_large("The size of the files", getattr(limits, bound), bound)
        if len(found) + len(pending) > limits.archive_entries:
            raise too_large("The number of entries", limits.archive_entries, "archive_entries")
    return found
