"""`Entry`: what is at one path. Two entries are equal if their mode and content are, wherever each was read."""

import hashlib
import json
import stat
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

CHUNK = 1 << 20
UNKNOWN_OWNER = -1

# A file's content, as offsets and data. Each piece starts at a multiple of CHUNK, and all between them is zeros.
Pieces = Iterable[tuple[int, bytes]]


class Entry(NamedTuple):
    """A file, link, directory or special file. A store keeps all fields but `content`, in this order."""

    mode: int  # with the kind of file
    size: int = 0
    digest: str = ""  # of a file's content, a link's target or a directory's `Listing`
    uid: int = UNKNOWN_OWNER
    gid: int = UNKNOWN_OWNER
    unsaved: str = ""  # If the content could not be read, this is a stamp that changes with it.
    partial: bool = False  # The directory holds more than was recorded.
    content: bytes | None = None  # a file's content or a link's target, if it is in memory

    @classmethod
    def of(cls, mode: int, content: bytes = b"") -> "Entry":
        """An entry whose content is in memory."""
        if stat.S_ISREG(mode) or stat.S_ISLNK(mode):
            return cls(mode, len(content), content_digest(split(content), len(content)), content=content)
        return cls(mode, content=b"")

    @property
    def is_directory(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)

    @property
    def is_link(self) -> bool:
        return stat.S_ISLNK(self.mode)

    @property
    def text(self) -> bytes | None:
        """The content of a regular file, if it is in memory."""
        return self.content if self.is_file else None

    def is_same_kind(self, other: "Entry") -> bool:
        return stat.S_IFMT(self.mode) == stat.S_IFMT(other.mode)

    def _identity(self) -> tuple[object, ...]:
        # What a directory holds is compared path by path, so it does not count here. Nor does an owner.
        if self.is_directory:
            return self.mode, self.unsaved
        return self.mode, self.unsaved, self.size, self.digest

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Entry) and self._identity() == other._identity()

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._identity())

    def stored(self) -> tuple[object, ...]:
        """The fields that are written to disk, from which `Entry(*fields)` makes it again."""
        return self[:-1]


Listing = dict[str, Entry]  # all but the directories in one directory, by name
# Entries by their path, where "" is the root. A directory with a digest stands for the files of that `Listing` too.
Tree = dict[str, Entry]


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def as_json(value: object) -> bytes:
    """Equal values must give equal bytes, since they are named by their digest."""
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def split(content: bytes) -> Iterator[tuple[int, bytes]]:
    for offset in range(0, len(content), CHUNK):
        yield offset, content[offset : offset + CHUNK]


def content_digest(pieces: Pieces, size: int, put: Callable[[bytes], str] = digest_of) -> str:
    """Name a file's content. `put` gives the digest of one object, and may store it.

    A small file is one object. A large one is an object for each chunk, and one more that lists them. Zeros at the
    end of an object are left out, so that a sparse file takes no room and has the digest of its filled twin.
    """
    if size <= CHUNK:
        return put(b"".join(data for _, data in pieces).rstrip(b"\0"))
    chunks = []
    for offset, data in pieces:
        if trimmed := data.rstrip(b"\0"):
            chunks.append((offset, put(trimmed)))
    return put(as_json(chunks))
