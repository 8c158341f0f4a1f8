"""The entries of git's index, in versions 2, 3 and 4. No I/O."""

import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

_STATUS_BYTES = 40
_MODE = slice(24, 28)
_EXTENDED, _STAGE = 0x40, 0x30


class Entry(NamedTuple):
    path: str
    mode: int
    id: bytes
    stage: int


def entries(index: bytes, hash_size: int) -> Iterator[Entry]:
    """Raises ValueError if `index` is something else."""
    try:
        signature, version, count = struct.unpack_from("!4sII", index)
        if signature != b"DIRC" or version not in (2, 3, 4):
            raise ValueError("not an index")
        position, name = 12, b""
        for _ in range(count):
            start = position
            head = index[start : start + _STATUS_BYTES + hash_size + 1]
            flags = head[_STATUS_BYTES + hash_size]
            position += _STATUS_BYTES + hash_size + (4 if flags & _EXTENDED else 2)
            kept = b""
            if version == 4:  # each name starts with a count of bytes to drop from the one before
                dropped, position = offset_number(index, position)
                kept = name[: len(name) - dropped]
            end = index.index(b"\0", position)
            name = kept + index[position:end]
            if len(name) > 4096:
                raise ValueError("a name is too long")
            position = end + 1 if version == 4 else start + (end - start + 8) // 8 * 8
            yield Entry(os.fsdecode(name), int.from_bytes(head[_MODE]), head[_STATUS_BYTES:-1], (flags & _STAGE) >> 4)
    except (struct.error, IndexError):
        raise ValueError("cut short") from None


def offset_number(data: bytes, position: int) -> tuple[int, int]:
    """The variable-length number that indexes and packs share, and the position after it."""
    number = data[position] & 0x7F
    while data[position] & 0x80:
        if number >> 56:
            raise ValueError("a number is too large")
        position += 1
        number = (number + 1) << 7 | data[position] & 0x7F
    return number, position + 1
