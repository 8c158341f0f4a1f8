"""The files of a build's context: which of them are wanted, their hash, and their archive. It all blocks.

The folder may be a workspace that commands are changing, so it is read as one. A link is packed as a link.
"""

import hashlib
import io
import os
import stat
import tarfile
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from typing import IO, Any

from docker.utils.build import PatternMatcher

from ..._base.errors import PolicyError
from ..._trees import walk
from ..._workspace.paths import ancestors
from ..._workspace.resolver import READ, Root

IsHidden = Callable[[str, bool], bool]  # Given a path of the host, and whether it is a directory.
Listing = list[tuple[str, os.stat_result]]

_MAX_BYTES = 16 << 30  # The archive is written to the temporary directory.


class Context:
    def __init__(self, root: Root, ignore_file: str, is_hidden: IsHidden) -> None:
        """`ignore_file` is the text of .dockerignore."""
        self.root = root
        self._is_hidden = is_hidden
        lines = [line for line in ignore_file.split("\n") if not line.startswith("#")]
        self._ignored: Any = PatternMatcher(lines)  # Its annotations do not allow a path as text.
        self._ignored.patterns.pop()  # The library adds an exception for .dockerignore, which we do not need.

    def listing(self, patterns: list[str]) -> Listing:
        """What these sources of COPY name, with the folders above it, in a fixed order."""
        found = self._matching(patterns)
        for path, status in found:
            # The builder follows a link that is a source, within the archive. It may lead to any file there.
            if stat.S_ISLNK(status.st_mode) and any(_leads_to(path, pattern) for pattern in patterns):
                return self._matching([""])
        return found

    def _matching(self, patterns: list[str]) -> Listing:
        def skips(path: str, status: os.stat_result) -> bool:
            is_directory = stat.S_ISDIR(status.st_mode)
            if not (is_directory or stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)):
                return True
            if not any(_agree(path, pattern) for pattern in patterns):
                return True
            if self._is_hidden(os.path.join(self.root.path, path), is_directory):
                return True
            return self._ignored.matches(path) and not (is_directory and self._may_hold_exceptions(path))

        unread: list[str] = []
        found = sorted(walk.entries(self.root, "", skips, unread=unread), key=lambda entry: entry[0])
        if unread:
            folder = os.path.join(self.root.path, unread[0])
            raise PolicyError(f"The build cannot read {folder}. Change its mode, or list it in .dockerignore.")
        kept = {path for path, _ in found if not self._ignored.matches(path)}
        kept |= {folder for path in kept for folder in ancestors(path)}
        return [(path, status) for path, status in found if path in kept]

    def _may_hold_exceptions(self, directory: str) -> bool:
        exceptions = (pattern.cleaned_pattern for pattern in self._ignored.patterns if pattern.exclusion)
        return any("**" in pattern or _agree(directory, pattern) for pattern in exceptions)


def _agree(path: str, pattern: str) -> bool:
    """Whether the path is what the pattern names, or lies above or below that."""
    pairs = zip(path.split("/"), pattern.split("/"), strict=False)
    return not pattern or all(fnmatchcase(name, glob.replace("[^", "[!")) for name, glob in pairs)


def _leads_to(path: str, pattern: str) -> bool:
    return bool(pattern) and _agree(path, pattern) and path.count("/") <= pattern.count("/")


def is_among(pattern: str, listing: Listing) -> bool:
    """Whether a source names something, as far as can be told without following links."""
    for path, status in listing:
        if _leads_to(path, pattern) and (path.count("/") == pattern.count("/") or stat.S_ISLNK(status.st_mode)):
            return True
    return not pattern


Member = tuple[tarfile.TarInfo, IO[bytes] | None]


def text_member(name: str, text: str, mode: int) -> Member:
    member = tarfile.TarInfo(name)
    member.mode = mode
    member.size = len(text.encode())
    return member, io.BytesIO(text.encode())


def members(root: Root, listing: Listing, folder: str, mode: int | None) -> Iterator[Member]:
    """Each file is open until the next is asked for. All belong to root, as `docker build` has it."""
    top = tarfile.TarInfo(folder)
    top.type = tarfile.DIRTYPE
    top.mode = 0o755
    yield top, None
    if sum(status.st_size for _, status in listing) > _MAX_BYTES:
        raise PolicyError(f"The build copies over {_MAX_BYTES >> 30} GiB of {root.path}. Add to its .dockerignore.")

    for path, status in listing:
        member = tarfile.TarInfo(f"{folder}/{path}")
        member.mode = stat.S_IMODE(status.st_mode) if mode is None else mode
        member.mtime = int(status.st_mtime)
        if stat.S_ISDIR(status.st_mode):
            member.type = tarfile.DIRTYPE
            yield member, None
            continue
        with root.locate(os.path.dirname(path) or ".", links=False) as above, above.opened(READ) as parent:
            name = os.path.basename(path)
            if stat.S_ISLNK(status.st_mode):
                member.type = tarfile.SYMTYPE
                member.linkname = os.readlink(name, dir_fd=parent)
                yield member, None
                continue
            with open(os.open(name, READ, dir_fd=parent), "rb") as file:
                member.size = os.fstat(file.fileno()).st_size
                yield member, file


class _Hashing:
    """A file that hashes what is read from it."""

    def __init__(self, file: IO[bytes], update: Callable[[bytes], None]) -> None:
        self._file = file
        self._update = update

    def read(self, size: int = -1) -> bytes:
        data = self._file.read(size)
        self._update(data)
        return data


def pack(contents: Iterable[Member], destination: IO[bytes]) -> str:
    """Write an archive. Returns the hash of just what was written, in which times play no part."""
    digest = hashlib.sha256()
    with tarfile.open(fileobj=destination, mode="w") as archive:
        for member, file in contents:
            digest.update(ascii((member.name, member.type, member.mode, member.linkname, member.size)).encode())
            archive.addfile(member, _Hashing(file, digest.update) if file else None)
    return digest.hexdigest()
