"""A workspace as a tar archive, and back.

Commands may be changing it meanwhile, so every path goes through the resolver. Nothing that a tenant puts there may
spoil the back-up of the others: holes and hard links take no more room than on the disk, and what cannot be read is
named and left out.
"""

import errno
import os
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from ... import DeniedError, FileError, FileInfo, SandboxPolicy, Workspace, open_workspace

_UNRULED = SandboxPolicy(filesystem={"unprotect": ["*"]})
_ATTEMPTS = 3
_MAX_PATH_BYTES = 3000  # With the workspace's own path before it, it must stay below the kernel's limit.
_MAX_DEPTH = 250  # The resolver lists a directory that is a little deeper than it could make again.
_CHUNK = 1 << 20
_Extent = tuple[int, int]  # an offset and a length


class Packed(NamedTuple):
    is_of_one_moment: bool
    unreadable: list[str]


def pack(directory: Path, output: IO[bytes]) -> Packed:
    """It starts again if the files changed while they were read. The last attempt stands."""
    with open_workspace(directory, _UNRULED) as workspace:
        entries, unlisted = _listing(workspace)
        for _ in range(_ATTEMPTS):
            output.seek(0)
            output.truncate()
            unreadable = unlisted + _write_all(workspace, entries, output)
            before, (entries, unlisted) = entries, _listing(workspace)
            if entries == before:
                return Packed(True, unreadable)
    return Packed(False, unreadable)


def _listing(workspace: Workspace) -> tuple[list[FileInfo], list[str]]:
    """Each directory comes before what it holds. Sockets, FIFOs and devices have no content to keep."""
    entries, unreadable, pending = [], [], ["."]
    while pending:
        directory = pending.pop()
        try:
            listed = workspace.list(f"./{directory}")
        except (FileError, DeniedError) as error:
            unreadable += _unless_gone(directory, error)
            continue
        for info in listed:
            if len(os.fsencode(info.path)) > _MAX_PATH_BYTES or info.path.count("/") >= _MAX_DEPTH:
                unreadable.append(info.path)
            elif os.path.dirname(info.path) != ("" if directory == "." else directory):
                break  # The directory has just been replaced by a link.
            elif info.kind != "other":
                entries.append(info)
                if info.kind == "directory":
                    pending.append(info.path)
    return entries, unreadable


def _unless_gone(path: str, error: Exception) -> list[str]:
    return [] if getattr(error, "errno", None) == errno.ENOENT else [path]


def _write_all(workspace: Workspace, entries: list[FileInfo], output: IO[bytes]) -> list[str]:
    unreadable = []
    linked: dict[int, str] = {}  # by inode, the first name of each file that has several
    for info in entries:
        member = tarfile.TarInfo(info.path)
        member.mode, member.mtime = info.mode, info.modified
        try:
            if info.kind == "file":
                with workspace.open_read(f"./{info.path}") as file:
                    _write_file(member, file.fileno(), linked, output)
                continue
            if info.kind == "link":
                member.type, member.linkname = tarfile.SYMTYPE, workspace.read_link(f"./{info.path}")
            else:
                member.type = tarfile.DIRTYPE
        except (FileError, DeniedError) as error:
            unreadable += _unless_gone(info.path, error)
        else:
            output.write(member.tobuf())
    output.write(bytes(2 * tarfile.BLOCKSIZE))
    return unreadable


def _write_file(member: tarfile.TarInfo, fd: int, linked: dict[int, str], output: IO[bytes]) -> None:
    status = os.fstat(fd)
    if status.st_nlink > 1 and linked.setdefault(status.st_ino, member.name) != member.name:
        member.type, member.linkname = tarfile.LNKTYPE, linked[status.st_ino]
        output.write(member.tobuf())
        return

    extents = list(_extents(fd, status.st_size))
    stored = sum(length for _, length in extents)
    sparse_map = b""
    if stored < status.st_size:
        # This is GNU's sparse format 1.0, in which the content begins with a list of where its pieces belong.
        numbers = [len(extents) + 1, *(number for extent in extents for number in extent), status.st_size, 0]
        sparse_map = _padded("".join(f"{number}\n" for number in numbers).encode())
        fields = {"major": "1", "minor": "0", "name": member.name, "realsize": str(status.st_size)}
        member.pax_headers = {f"GNU.sparse.{name}": value for name, value in fields.items()}
    member.size = len(sparse_map) + stored
    output.write(member.tobuf() + sparse_map)
    for offset, length in extents:
        for start in range(offset, offset + length, _CHUNK):
            size = min(_CHUNK, offset + length - start)
            output.write(os.pread(fd, size, start).ljust(size, b"\0"))  # It may have shrunk since its header.
    output.write(bytes(-member.size % tarfile.BLOCKSIZE))


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % tarfile.BLOCKSIZE)


def _extents(fd: int, size: int) -> Iterator[_Extent]:
    """The parts of the first `size` bytes that are no holes."""
    end = 0
    while end < size:
        try:
            start = os.lseek(fd, end, os.SEEK_DATA)
            end = min(os.lseek(fd, start, os.SEEK_HOLE), size)
        except OSError as error:
            if error.errno == errno.ENXIO:  # Only a hole follows.
                return
            raise
        if start >= end:
            return
        yield start, end - start


def unpack(source: IO[bytes], directory: Path) -> None:
    """Into an empty directory that nothing else is using. All gets its owner, and set-id bits are dropped."""
    directories = []
    with open_workspace(directory, _UNRULED) as workspace, tarfile.open(fileobj=source, mode="r:") as archive:
        for member in archive:
            path = f"./{member.name}"
            if member.isdir():
                workspace.mkdir(path)
                directories.append((directory / workspace.resolve(path), member))
            elif member.issym():
                workspace.symlink(path, member.linkname, anywhere=True)
            elif member.islnk():
                os.link(directory / workspace.resolve(f"./{member.linkname}"), directory / workspace.resolve(path))
            else:
                with workspace.open_write(path, mode=member.mode & 0o777) as file:
                    _copy_content(member, source, file)
    # From the inside out, since a mode may shut us out, and each new entry changes its directory's time.
    for place, member in reversed(directories):
        os.utime(place, (member.mtime, member.mtime))
        place.chmod(member.mode & 0o1777)


def _copy_content(member: tarfile.TarInfo, source: IO[bytes], file: IO[bytes]) -> None:
    extents: list[_Extent] = getattr(member, "sparse", None) or [(0, member.size)]
    source.seek(member.offset_data)
    for offset, length in extents:
        file.seek(offset)
        tarfile.copyfileobj(source, file, length, tarfile.ReadError, _CHUNK)  # type: ignore[attr-defined]
    file.truncate(member.size)
    file.flush()
    os.utime(file.fileno(), (member.mtime, member.mtime))
