"""Files as `grep` searches them: blocks of whole lines, in UTF-8 with Unix line ends."""

import codecs
import io
import os
from collections import Counter
from collections.abc import Iterator

import anyio.from_thread

from ..._base.text import decode, line_ends, unix_lines
from ..._workspace.operations import NO_DESCRIPTORS
from ..._workspace.resolver import READ, opened

_FIRST_READ = 120 << 10  # most files fit, which saves asking for their size
# A larger file is mostly data, and would slow the search of a tree. It is searched only where a call names it.
_MAX_WHOLE_FILE = 5 << 20
_BLOCK = 1 << 20
_MAX_LINE = 32 << 20  # a longer one is searched in pieces, so that memory stays bounded
_NUL, _CR = b"\0\r"


class Reader:
    """Reads the files of one search, and keeps count of those that it left out or had to guess at."""

    def __init__(self, encoding: str | None) -> None:
        self._encoding = encoding
        self.skipped: Counter[str] = Counter()  # by the reason
        self.oversized: list[str] = []
        self.guesses = 0

    def text(self, parent: int, name: str, path: str) -> bytes:
        """All of a file that a walk has found. It has no NUL byte, and is empty if the file is left out."""
        try:
            fd = os.open(name, READ, dir_fd=parent)
            try:
                data = os.read(fd, _FIRST_READ)
                if len(data) == _FIRST_READ:
                    size = os.fstat(fd).st_size
                    if size > _MAX_WHOLE_FILE:
                        self.skipped["oversized"] += 1
                        self.oversized.append(path)
                        return b""
                    data = _with_rest(fd, data, size)
            finally:
                os.close(fd)
        except OSError as error:
            self._count_unreadable(error)
            return b""
        return self._whole(data)

    def blocks(self, parent: int, name: str) -> Iterator[bytes]:
        """A file that the call has named, however large it is."""
        try:
            with opened(name, READ, parent) as fd:
                data = b""
                # A file of /proc gives a page at a time.
                while more := os.read(fd, _FIRST_READ - len(data)):
                    data += more
                size = os.fstat(fd).st_size if len(data) == _FIRST_READ else len(data)
                if size <= _MAX_WHOLE_FILE:
                    yield self._whole(_with_rest(fd, data, size))
                else:
                    yield from self._in_blocks(fd, data, size)
        except OSError as error:
            self._count_unreadable(error)

    def _count_unreadable(self, error: OSError) -> None:
        # Running out of descriptors says nothing about the file, and would leave out all the others too.
        if error.errno in NO_DESCRIPTORS:
            raise error
        self.skipped["unreadable"] += 1

    def _whole(self, data: bytes) -> bytes:
        # Nearly every file is already as it should be. A byte is found sooner by its number than as a string.
        if not self._encoding and _NUL not in data and _CR not in data and (data.isascii() or _is_plain_utf8(data)):
            return data
        decoded = decode(data, self._encoding)
        if decoded is None:
            self.skipped["binary"] += 1
            return b""
        if decoded.is_guess:
            self.guesses += 1
        elif decoded.encoding == "utf-8" and not decoded.mark and _CR not in data:
            return data
        return unix_lines(decoded.text).encode(errors="replace")

    def _in_blocks(self, fd: int, head: bytes, size: int) -> Iterator[bytes]:
        decoded = decode(head, self._encoding, is_whole=False)
        # A hole reads as NUL bytes, and may be terabytes long.
        if decoded is None or os.lseek(fd, 0, os.SEEK_HOLE) < size:
            self.skipped["binary"] += 1
            return
        if decoded.is_guess:
            self.guesses += 1
        os.lseek(fd, len(decoded.encode("")), os.SEEK_SET)
        newline = None if line_ends(decoded.text) == "cr" else "\n"
        with io.TextIOWrapper(open(fd, "rb", closefd=False), decoded.encoding, "replace", newline) as file:
            # A file that keeps growing is not followed.
            while size > 0 and (text := file.read(_BLOCK)):
                anyio.from_thread.check_cancelled()
                text += file.readline(_MAX_LINE)
                size -= len(text)
                yield text.replace("\r\n", "\n").encode(errors="replace")


def _with_rest(fd: int, head: bytes, size: int) -> bytes:
    if size <= len(head):
        return head
    return head + os.read(fd, size - len(head))


def _is_plain_utf8(data: bytes) -> bool:
    """Whether it is valid UTF-8 with no byte order mark."""
    try:
        data.decode()
    except UnicodeError:
        return False
    return not data.startswith(codecs.BOM_UTF8)
