"""The entries of git's index, in versions 2, 3 and 4. No I/O."""

import hashlib
import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

_HEADER = struct.Struct("!4sII")  # the signature, the version and the number of entries
# An entry has the file's status, its object id, two bytes of flags, perhaps two more, and then its name.
_STATUS_BYTES = 40
_STATUS = struct.Struct("!IIII8xI8xI")  # two times in seconds and nanoseconds, the mode and the size
# These are in the first byte of the flags.
_EXTENDED = 0x40
_STAGE = 0x30
_STAGE_SHIFT = 4
_ALIGNMENT = 8
_NANOSECONDS = 1_000_000_000
# In version 4 each name can extend the one before, so a small file could otherwise unfold into gigabytes.
_MAX_NAME_BYTES = 4096
_EXTENSION = struct.Struct("!4sI")  # the signature, and the size of what follows


class IndexEntry(NamedTuple):
    path: str
    mode: int
    id: bytes
    stage: int
    # The file's status when git last read it, with times in nanoseconds. All are 0 if it never has.
    changed: int
    modified: int
    size: int


def entries(index: bytes, hash_size: int) -> Iterator[IndexEntry]:
    """Raises ValueError if `index` is something else."""
    for entry, _ in _entries_and_ends(index, hash_size):
        yield entry


def plain_entries(index: bytes, algorithm: str) -> list[IndexEntry] | None:
    """All entries of an intact index that stands alone. None for any other, such as a split or a sparse one."""
    hash_size = hashlib.new(algorithm).digest_size
    body = index[:-hash_size]
    if hashlib.new(algorithm, body).digest() != index[-hash_size:]:
        return None
    try:
        found = list(_entries_and_ends(body, hash_size))
    except ValueError:
        return None
    end_of_entries = found[-1][1] if found else _HEADER.size
    if not _has_only_optional_extensions(body, end_of_entries):
        return None
    return [entry for entry, _ in found]


def _has_only_optional_extensions(body: bytes, position: int) -> bool:
    """An extension that changes the meaning of the entries has a signature that starts with no capital letter."""
    while position + _EXTENSION.size <= len(body):
        signature, size = _EXTENSION.unpack_from(body, position)
        if not signature[:1].isupper():
            return False
        position += _EXTENSION.size + size
    return position == len(body)


def _entries_and_ends(index: bytes, hash_size: int) -> Iterator[tuple[IndexEntry, int]]:
    """Each entry, and the position after it."""
    try:
        signature, version, count = _HEADER.unpack_from(index)
        if signature != b"DIRC" or version not in (2, 3, 4):
            raise ValueError("not an index")
        position = _HEADER.size
        name = b""
        for _ in range(count):
            start = position
            id_start = start + _STATUS_BYTES
            flags_start = id_start + hash_size
            flags = index[flags_start]
            position = flags_start + (4 if flags & _EXTENDED else 2)

            prefix = b""
            if version == 4:  # Each name starts with a count of bytes to drop from the one before.
                dropped, position = _variable_length_number(index, position)
                prefix = name[: len(name) - dropped]
            name_end = index.index(b"\0", position)
            name = prefix + index[position:name_end]
            if len(name) > _MAX_NAME_BYTES:
                raise ValueError("a name is too long")

            position = name_end + 1
            if version != 4:  # Earlier versions pad each entry with NULs.
                position += (start - position) % _ALIGNMENT
            changed, changed_fraction, modified, modified_fraction, mode, size = _STATUS.unpack_from(index, start)
            stage = (flags & _STAGE) >> _STAGE_SHIFT
            entry = IndexEntry(
                os.fsdecode(name),
                mode,
                index[id_start:flags_start],
                stage,
                changed * _NANOSECONDS + changed_fraction,
                modified * _NANOSECONDS + modified_fraction,
                size,
            )
            yield entry, position
    except (struct.error, IndexError):
        raise ValueError("cut short") from None


def _variable_length_number(data: bytes, position: int) -> tuple[int, int]:
    """Returns the number and the position after it. Each byte gives seven bits, and its top bit says that more come."""
    number = data[position] & 0x7F
    while data[position] & 0x80:
        if number >> 56:  # git's own would overflow 64 bits.
            raise ValueError("a number is too large")
        position += 1
        number = ((number + 1) << 7) | (data[position] & 0x7F)
    return number, position + 1
