"""Watches one directory with inotify, inside the boundary, for `SandboxFiles.watch`.

It is started and spoken to as `file_calls.py` is, and may import as little. The first request names the directory, and
each later one asks for the changes since the last. Between requests it goes on reading the kernel's events, because a
new directory must be watched before much can happen in it.
"""

import ctypes
import errno
import marshal
import os
import select
import struct
import sys
import time

_REQUEST = struct.Struct("!I")
_ANSWER = struct.Struct("!iI")
_MAX_UNREAD_BYTES = 4 << 20

# From <sys/inotify.h>.
_EVENT = struct.Struct("iIII")
_MODIFY, _ATTRIB, _MOVED_FROM, _MOVED_TO, _CREATE, _DELETE = 0x2, 0x4, 0x40, 0x80, 0x100, 0x200
_OVERFLOW, _IGNORED, _ONLYDIR, _DONT_FOLLOW, _ISDIR = 0x4000, 0x8000, 0x1000000, 0x2000000, 0x40000000
_KINDS = {
    _CREATE: b"created",
    _MOVED_TO: b"created",
    _MODIFY: b"written",
    _ATTRIB: b"attributes",
    _MOVED_FROM: b"moved",
    _DELETE: b"removed",
}

_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), "")
    return result


class Watch:
    def __init__(self, top: bytes, recursive: bool) -> None:
        if sys.platform != "linux":
            raise OSError(errno.ENOSYS, "")
        self.fd = _checked(_libc.inotify_init1(os.O_NONBLOCK))
        self.unread = bytearray()  # A kind and a path for each change, each ended by NUL.
        self.failure = 0  # Once a change has been missed, the rest would mislead.
        self._top = top
        self._recursive = recursive
        self._directories: dict[int, bytes] = {}  # By the kernel's number, as paths from the top.
        self._top_number = self._add(b"")
        if recursive:
            self._add_below(b"", is_new=False)

    def _add(self, path: bytes) -> int:
        mask = sum(_KINDS) | _ONLYDIR | (_DONT_FOLLOW if path else 0)
        number = _checked(_libc.inotify_add_watch(self.fd, os.path.join(self._top, path), mask))
        self._directories[number] = path
        return number

    def _add_below(self, top: bytes, *, is_new: bool) -> None:
        """What a new directory already holds came before it could be watched, and so is reported here."""
        pending = [top]
        while pending:
            directory = pending.pop()
            try:
                self._add(directory)
                for entry in list(os.scandir(os.path.join(self._top, directory))):
                    path = os.path.join(directory, entry.name)
                    if is_new:
                        self._note(b"created", path)
                    if entry.is_dir(follow_symlinks=False):
                        pending.append(path)
                    elif is_new and _has_content(entry):
                        self._note(b"written", path)
            except OSError as error:
                # A directory that has gone or cannot be read is left out, as in a listing.
                if error.errno in (errno.ENOSPC, errno.ENOMEM):
                    raise

    def _forget_below(self, top: bytes) -> None:
        for number, path in list(self._directories.items()):
            if path == top or path.startswith(top + b"/"):
                _libc.inotify_rm_watch(self.fd, number)
                del self._directories[number]

    def _note(self, kind: bytes, path: bytes) -> None:
        if len(self.unread) > _MAX_UNREAD_BYTES:
            self.failure = errno.EOVERFLOW
        if not self.failure:
            self.unread += kind + b"\0" + path + b"\0"

    def read_events(self) -> None:
        """All that the kernel holds now. Its queue fits in one read, unless names are very long."""
        try:
            data = os.read(self.fd, _MAX_UNREAD_BYTES)
        except BlockingIOError:
            return
        offset = 0
        while offset < len(data):
            number, mask, _, length = _EVENT.unpack_from(data, offset)
            offset += _EVENT.size + length
            try:
                self._handle(number, mask, data[offset - length : offset].rstrip(b"\0"))
            except OSError as error:
                self.failure = error.errno or errno.EIO

    def _handle(self, number: int, mask: int, name: bytes) -> None:
        if mask & _OVERFLOW:
            raise OSError(errno.EOVERFLOW, "")
        if mask & _IGNORED:
            self._directories.pop(number, None)
            if number == self._top_number:
                raise OSError(errno.ENOENT, "")
        if not name or number not in self._directories:  # A directory's parent reports on it too.
            return
        path = os.path.join(self._directories[number], name)
        for bit, kind in _KINDS.items():
            if mask & bit:
                self._note(kind, path)
        if self._recursive and mask & _ISDIR:
            if mask & _MOVED_FROM:
                self._forget_below(path)
            elif mask & (_CREATE | _MOVED_TO):
                self._add_below(path, is_new=bool(mask & _CREATE))

    def changes(self, wait: float) -> tuple[int, bytes]:
        deadline = time.monotonic() + wait
        self.read_events()
        while not (self.unread or self.failure) and (left := deadline - time.monotonic()) > 0:
            select.select([self.fd], [], [], left)
            self.read_events()
        unread, self.unread = bytes(self.unread), bytearray()
        return (0, unread) if unread else (self.failure, b"")


def _has_content(entry: "os.DirEntry[bytes]") -> bool:
    try:
        return entry.is_file(follow_symlinks=False) and entry.stat(follow_symlinks=False).st_size > 0
    except OSError:
        return False


def main() -> None:
    requests = sys.stdin.buffer
    watch = None
    with open(sys.stdout.fileno(), "wb", closefd=False) as answers:
        while header := requests.read(_REQUEST.size):
            method, _, arguments = marshal.loads(requests.read(_REQUEST.unpack(header)[0]))
            number, data = 0, b""
            if method == "watch":
                try:
                    watch = Watch(*arguments)
                except OSError as error:
                    number = error.errno or errno.EIO
            elif watch is None:  # The process that had the watch has ended.
                number = errno.ESTALE
            else:
                number, data = watch.changes(*arguments)
            answers.write(_ANSWER.pack(number, len(data)) + data)
            answers.flush()
            while watch and requests not in select.select([requests, watch.fd], [], [])[0]:
                watch.read_events()


if __name__ == "__main__":
    main()
