"""A file or a folder as a series of pieces: how it crosses into a sandbox, out of one, and to a server.

A folder comes before what is in it. A file's first piece is followed by the rest of its content, in pieces of the kind
"more". As bytes, a piece is a header, its path and its data. `_inside/file_calls.py` writes the same form.
"""

import errno
import os
import struct
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple, get_args

from .errors import FileError, RequestError

PIECE_BYTES = 1 << 20
MAX_TREE_ENTRIES = 500_000
# An "other" is a FIFO, socket or device, which is named and not copied. A "failure" ends a series that is under way.
PieceKind = Literal["directory", "file", "more", "link", "other", "failure"]
_KINDS: tuple[PieceKind, ...] = get_args(PieceKind)
_HEADER = struct.Struct("!BHqHI")  # The kind, the mode, the time, and the lengths of the path and the data.
_MAX_PATH = 4096
_MAX_NANOSECONDS = (1 << 63) - 1


class TreePiece(NamedTuple):
    """A part of what `SandboxFiles.read_tree` gives and `write_tree` takes.

    `path` is from the top, which is itself "". `data` is content, or a link's target.
    """

    kind: PieceKind
    path: str
    mode: int = 0
    modified_ns: int = 0
    data: bytes = b""


def encode(piece: TreePiece) -> bytes:
    path = os.fsencode(piece.path)
    modified = max(-_MAX_NANOSECONDS, min(piece.modified_ns, _MAX_NANOSECONDS))
    return _HEADER.pack(_KINDS.index(piece.kind), piece.mode, modified, len(path), len(piece.data)) + path + piece.data


def decode(untrusted: Iterable[bytes]) -> Iterator[TreePiece]:
    """The bytes may be cut anywhere."""
    pending = bytearray()
    for chunk in untrusted:
        pending += chunk
        while len(pending) >= _HEADER.size:
            kind, mode, modified, path_size, data_size = _HEADER.unpack_from(pending)
            if kind >= len(_KINDS) or path_size > _MAX_PATH or data_size > PIECE_BYTES:
                raise _malformed("a header is impossible")
            middle = _HEADER.size + path_size
            end = middle + data_size
            if len(pending) < end:
                break
            path = os.fsdecode(bytes(pending[_HEADER.size : middle]))
            yield TreePiece(_KINDS[kind], path, mode, modified, bytes(pending[middle:end]))
            del pending[:end]
    if pending:
        raise _malformed("it is cut short")


def well_formed(untrusted: Iterable[TreePiece]) -> Iterator[TreePiece]:
    """Each piece lies in a folder that came before it, and so below the top. Only permissions are left of a mode."""
    directories: set[str] = set()
    previous: TreePiece | None = None
    for piece in untrusted:
        if piece.kind == "more":
            is_in_place = previous is not None and previous.kind in ("file", "more") and previous.path == piece.path
            is_in_place = is_in_place and bool(piece.data)
        elif previous is None:
            is_in_place = piece.path == ""
        else:
            parent, slash, name = piece.path.rpartition("/")
            is_name = name not in ("", ".", "..") and "\0" not in name
            is_in_place = is_name and parent in directories and bool(parent) == bool(slash)
        is_bad_link = piece.kind == "link" and (not piece.data or b"\0" in piece.data)
        if not is_in_place or is_bad_link or piece.kind == "failure":
            raise _malformed(f"{piece.path[:200]!r} is out of place")
        if piece.kind == "directory":
            directories.add(piece.path)
        previous = piece
        yield piece._replace(mode=piece.mode & 0o777)
    if previous is None:
        raise _malformed("it is empty")


def bounded(pieces: Iterable[TreePiece], max_bytes: int, max_entries: int) -> Iterator[TreePiece]:
    """Names count as bytes too, since whoever receives them keeps some in memory."""
    size = entries = 0
    for piece in pieces:
        size += len(piece.data) + len(piece.path)
        if piece.kind != "more":
            entries += 1
        if size > max_bytes:
            raise FileError(f"The copy is over {max_bytes:,} bytes (max_bytes). Copy it in parts.", errno.EFBIG)
        if entries > max_entries:
            raise FileError(f"The copy has over {max_entries:,} entries (max_entries). Copy it in parts.", errno.EFBIG)
        yield piece


def _malformed(problem: str) -> RequestError:
    return RequestError(f"The series of pieces is no file or folder: {problem}.", code="invalid_archive")
