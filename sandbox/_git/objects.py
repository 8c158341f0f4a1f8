"""Commits, trees and blobs, loose or packed. Commands can write the store, so each is checked against its name."""

import hashlib
import os
import re
import struct
import zlib
from bisect import bisect_left
from contextlib import suppress
from typing import BinaryIO, NamedTuple

from .disk import Disk
from .index import offset_number

MAX_OBJECT_BYTES = 16 << 20
TREE_MODE = 0o40000
_KINDS = {1: b"commit", 2: b"tree", 3: b"blob", 4: b"tag"}
_OFFSET_DELTA, _NAMED_DELTA = 6, 7
_MAX_CHAIN, _MAX_PACKS, _MAX_STORES, _MAX_TAGS = 500, 500, 6, 8
_MAX_CHAIN_BYTES = _CACHE_BYTES = 64 << 20
_NAMES_START = 8 + 256 * 4
_Object = tuple[bytes, bytes]  # its kind and content
Listing = dict[str, tuple[int, bytes]]  # the mode and id of each name in a tree


class Commit(NamedTuple):
    id: bytes
    tree: bytes
    parents: tuple[bytes, ...]
    time: int


class Objects:
    def __init__(self, disk: Disk, directory: str, hash_size: int) -> None:
        self._disk, self._directory, self.hash_size = disk, directory, hash_size
        self._indexes: list[str] | None = None
        self._cache: dict[tuple[str, int], _Object] = {}
        self._cached_bytes = 0

    def forget(self) -> None:
        """Packs may have come or gone."""
        self._indexes, self._cache, self._cached_bytes = None, {}, 0

    def id_of(self, content: bytes, kind: bytes = b"blob") -> bytes:
        algorithm = "sha256" if self.hash_size == 32 else "sha1"
        return hashlib.new(algorithm, b"%s %d\0%s" % (kind, len(content), content)).digest()

    def read(self, name: bytes) -> _Object | None:
        with suppress(ValueError, IndexError, KeyError, OverflowError, struct.error, zlib.error):
            if (found := self._loose(name) or self._packed(name)) and self.id_of(found[1], found[0]) == name:
                return found
        return None

    def has(self, name: bytes) -> bool:
        """Whatever its size. It is not read, and so not checked."""
        for store in self._stores():
            if file := self._disk.open(f"{store}/{name[:1].hex()}/{name[1:].hex()}"):
                file.close()
                return True
        return any(self._offset(index, name) for index in self._pack_indexes())

    def blob(self, name: bytes) -> bytes | None:
        return found[1] if (found := self.read(name)) and found[0] == b"blob" else None

    def peel(self, name: bytes) -> Commit | bytes | None:
        """The commit that `name` leads to, or the kind of whatever else it does. None if that cannot be read."""
        for _ in range(_MAX_TAGS):
            if (found := self.read(name)) is None:
                return None
            kind, header = found[0], found[1].partition(b"\n\n")[0]
            if kind not in (b"commit", b"tag"):
                return kind
            named = re.findall(rb"(?m)^(?:tree|parent|object) ([0-9a-fA-F]{%d})$" % (2 * self.hash_size), header)
            if not (ids := [bytes.fromhex(each.decode()) for each in named]):
                return None
            if kind == b"commit":
                time = re.search(rb"(?m)^committer [^>\n]*> (\d{1,18})", header)
                return Commit(name, ids[0], tuple(ids[1:]), int(time[1]) if time else 0)
            name = ids[0]
        return None

    def commit(self, name: bytes) -> Commit | None:
        return found if isinstance(found := self.peel(name), Commit) else None

    def tree(self, name: bytes) -> Listing | None:
        if (found := self.read(name)) is None or found[0] != b"tree":
            return None
        entry = re.compile(rb"([0-7]{1,7}) ([^\0]{1,4096})\0(.{%d})" % self.hash_size, re.DOTALL)
        listing, position = {}, 0
        while each := entry.match(found[1], position):
            listing[os.fsdecode(each[2])], position = (int(each[1], 8), each[3]), each.end()
        return listing if position == len(found[1]) else None

    def _stores(self) -> list[str]:
        others = os.fsdecode(self._disk.read(f"{self._directory}/info/alternates", 1 << 16) or b"").splitlines()
        return [self._directory, *(os.path.join(self._directory, other) for other in others if other)][:_MAX_STORES]

    def _loose(self, name: bytes) -> _Object | None:
        for store in self._stores():
            if file := self._disk.open(f"{store}/{name[:1].hex()}/{name[1:].hex()}"):
                with file:
                    header, _, content = _inflate(file).partition(b"\0")
                return header.partition(b" ")[0], content
        return None

    def _pack_indexes(self) -> list[str]:
        if self._indexes is None:
            files = (f"{store}/pack/{each}" for store in self._stores() for each in self._disk.names(f"{store}/pack"))
            self._indexes = [path for path in files if path.endswith(".idx")][:_MAX_PACKS]
        return self._indexes

    def _packed(self, name: bytes) -> _Object | None:
        for index in (indexes := self._pack_indexes()):
            if (offset := self._offset(index, name)) and (pack := self._disk.open(f"{index[:-4]}.pack")):
                indexes.remove(index)
                indexes.insert(0, index)  # the next one is likely to be there too
                with pack:
                    return self._unpack(index, pack, offset)
        return None

    def _offset(self, index: str, name: bytes) -> int | None:
        if (file := self._disk.open(index)) is None:
            return None
        with file:
            fd, size = file.fileno(), self.hash_size
            header = os.pread(fd, _NAMES_START, 0)
            if len(header) < _NAMES_START or not header.startswith(b"\xfftOc\0\0\0\2"):
                return None
            ends = (0, *struct.unpack_from("!256I", header, 8))
            count = ends[-1]

            def name_at(position: int) -> bytes:
                return os.pread(fd, size, _NAMES_START + position * size)

            position = bisect_left(range(count), name, ends[name[0]], min(ends[name[0] + 1], count), key=name_at)
            if position >= count or name_at(position) != name:
                return None
            offsets = _NAMES_START + count * (size + 4)
            offset = int.from_bytes(os.pread(fd, 4, offsets + position * 4))
            if offset >> 31:
                offset = int.from_bytes(os.pread(fd, 8, offsets + count * 4 + (offset & 0x7FFFFFFF) * 8))
            return offset if offset < 1 << 43 else None

    def _unpack(self, index: str, pack: BinaryIO, offset: int) -> _Object:
        deltas: list[tuple[int, bytes]] = []
        room = _MAX_CHAIN_BYTES
        while (found := self._cache.get((index, offset))) is None:
            header, position = os.pread(pack.fileno(), 64, offset), 1
            kind, base = header[0] >> 4 & 7, None
            while header[position - 1] & 0x80:
                position += 1
            if kind == _OFFSET_DELTA:
                distance, position = offset_number(header, position)
                base = offset - distance
            elif kind == _NAMED_DELTA:
                base = self._offset(index, header[position : position + self.hash_size]) or 0
                position += self.hash_size
            pack.seek(offset + position)
            content = _inflate(pack)
            if base is None:
                found = self._remember(index, offset, (_KINDS[kind], content))
                break
            deltas.append((offset, content))
            offset, room = base, room - len(content)
            if offset <= 0 or room < 0 or len(deltas) > _MAX_CHAIN:
                raise ValueError("a chain of deltas is broken or too long")
        for offset, delta in reversed(deltas):
            found = self._remember(index, offset, (found[0], _patched(found[1], delta)))
            if (room := room - len(found[1]) // 8) < 0:
                raise ValueError("a chain of deltas is too large")
        return found

    def _remember(self, index: str, offset: int, found: _Object) -> _Object:
        self._cached_bytes += len(found[1]) + 200
        if self._cached_bytes > _CACHE_BYTES:
            self._cache, self._cached_bytes = {}, 0
        self._cache[index, offset] = found
        return found


def _inflate(file: BinaryIO) -> bytes:
    stream, content = zlib.decompressobj(), bytearray()
    for _ in range(2 * MAX_OBJECT_BYTES // 4096):
        if not (piece := file.read(4096)) or len(content) >= MAX_OBJECT_BYTES:
            break
        content += stream.decompress(piece, MAX_OBJECT_BYTES - len(content))
        if stream.eof:
            return bytes(content)
    raise ValueError("an object is cut short or too large")


def _patched(base: bytes, delta: bytes) -> bytes:
    position, result = 0, bytearray()
    for _ in ("the base's size", "the result's"):
        while delta[position] & 0x80:
            position += 1
        position += 1
    while position < len(delta) and len(result) <= MAX_OBJECT_BYTES:
        code, position = delta[position], position + 1
        if code & 0x80:  # a copy: the low bits say which bytes of its start and length follow
            number = 0
            for bit in range(7):
                if code >> bit & 1:
                    number, position = number | delta[position] << 8 * bit, position + 1
            start = number & 0xFFFFFFFF
            result += base[start : start + (number >> 32 or 0x10000)]
        else:
            result += delta[position : position + code]
            position += code
    return bytes(result)
