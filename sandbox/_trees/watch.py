"""Which entries of some directories have changed: told by the kernel (inotify), or else found by their times."""

import ctypes
import functools
import os
import struct
import sys
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from .._workspace.paths import join
from .._workspace.resolver import Root

Changes = dict[str, set[str] | None]  # the names to look at in each directory; None is all of them
Stamp = tuple[int, int, int]

_MODIFY, _ATTRIB, _CLOSE_WRITE, _MOVED_FROM, _MOVED_TO, _CREATE, _DELETE = 2, 4, 8, 0x40, 0x80, 0x100, 0x200
_OVERFLOW, _IGNORED, _MASK_ADD = 0x4000, 0x8000, 0x20000000
_NAMES, _CONTENT = _MOVED_FROM | _MOVED_TO | _CREATE | _DELETE, _MODIFY | _ATTRIB | _CLOSE_WRITE
_EVENT = struct.Struct("iIII")
_MAX_READS, _MAX_NAMES = 64, 20_000
_UNCOUNTED = 1000  # Events were lost, so a file may have been written any number of times.
# Where every write passes through this kernel: ext, XFS, Btrfs, tmpfs, overlayfs, F2FS, ZFS and bcachefs.
_LOCAL = {0xEF53, 0x58465342, 0x9123683E, 0x01021994, 0x794C7630, 0xF2F52010, 0x2FC12FC1, 0xCA451A4E}
# File times advance in ticks, so a second change within one tick of a look would go unseen.
_TICK_NANOSECONDS = 20_000_000


def stamp(status: os.stat_result) -> Stamp:
    return status.st_ino, status.st_ctime_ns, status.st_size


def settled_stamp(status: os.stat_result) -> Stamp | None:
    """A stamp to compare with later. None while the entry's last change is too recent to trust."""
    tick = _TICK_NANOSECONDS if status.st_ctime_ns % 1_000_000_000 else 2_000_000_000  # some keep whole seconds
    return stamp(status) if time.time_ns() - status.st_ctime_ns > tick else None


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def is_local(fd: int) -> bool:
    answer = (ctypes.c_ulong * 32)()
    return sys.platform == "linux" and _libc().fstatfs(fd, answer) == 0 and answer[0] & 0xFFFFFFFF in _LOCAL


def watch_limit() -> int:
    """Half of what the user may have, since their editor needs watches too."""
    with suppress(OSError, ValueError):
        return int(Path("/proc/sys/fs/inotify/max_user_watches").read_bytes()) // 2
    return 4096


class _Inotify:
    """One for the process: a user may have only 128."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._fd, self._limit = -1, 0
        self._listeners: dict[int, dict[Watch, set[str]]] = {}

    def add(self, fd: int, mask: int, watch: "Watch", path: str) -> int | None:
        if self._fd < 0:
            self._fd, self._limit = _libc().inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC), watch_limit()
        if self._fd < 0 or len(self._listeners) >= self._limit:
            return None
        number: int = _libc().inotify_add_watch(self._fd, b"/proc/self/fd/%d" % fd, mask | _MASK_ADD)
        if number < 0:
            return None
        self._listeners.setdefault(number, {}).setdefault(watch, set()).add(path)
        return number

    def remove(self, number: int, watch: "Watch", path: str) -> None:
        if paths := (listeners := self._listeners.get(number, {})).get(watch):
            paths.discard(path)
            if not paths:
                del listeners[watch]
            if not listeners:
                del self._listeners[number]
                _libc().inotify_rm_watch(self._fd, number)

    def close_if_unused(self) -> None:
        if self._fd >= 0 and not self._listeners:
            fd, self._fd = self._fd, -1
            threading.Thread(target=os.close, args=(fd,), daemon=True).start()  # the kernel takes 15 ms over it

    def deliver(self) -> None:
        for _ in range(_MAX_READS if self._fd >= 0 else 0):
            try:
                events = os.read(self._fd, 1 << 16)
            except BlockingIOError:
                return
            position = 0
            while position < len(events):
                number, mask, _, length = _EVENT.unpack_from(events, position)
                position += _EVENT.size + length
                self._tell(number, mask, os.fsdecode(events[position - length : position].rstrip(b"\0")))
        self._tell(-1, _OVERFLOW, "")  # what is still unread must not pass for calm

    def _tell(self, number: int, mask: int, name: str) -> None:
        if mask & _OVERFLOW:
            for watch in {watch for listeners in self._listeners.values() for watch in listeners}:
                watch.overflowed = True
                watch.saves = dict.fromkeys(watch.saves, _UNCOUNTED)
        for watch, paths in self._listeners.get(number, {}).items():
            for path in paths:
                if mask & _IGNORED:  # its inode is gone, and the number of that may be used again
                    watch.note_gone(path)
                elif mask & watch.mask:
                    watch.note(*((path, name) if name else path.rpartition("/")[::2]))
                    if name and watch.saves:
                        watch.count(join(path, name), mask)
        if mask & _IGNORED:
            self._listeners.pop(number, None)


_inotify = _Inotify()
os.register_at_fork(after_in_child=lambda: globals().update(_inotify=_Inotify()))


class Watch:
    def __init__(self, root: Root, *, content: bool, use_kernel: bool) -> None:
        """Paths are from `root`. Without `content`, only names that come and go are of interest."""
        self._root, self._use_kernel = root, use_kernel
        self.mask = _NAMES | (_CONTENT if content else 0)
        self.overflowed = False
        # How often each counted file has been written since it was replaced or removed. None until it is.
        self.saves: dict[str, int | None] = {}
        self._changes: Changes = {}
        self._numbers: dict[str, int] = {}
        self._files: set[str] = set()
        self._polled: dict[str, Stamp | None] = {}
        self._devices: dict[int, bool] = {}

    def add(self, fd: int, status: os.stat_result, path: str, *, is_directory: bool = True) -> None:
        """Call it before reading the entry. A file is added to hear of writes through its other names."""
        if status.st_dev not in self._devices:
            self._devices[status.st_dev] = self._use_kernel and is_local(fd)
        with _inotify.lock:
            number = _inotify.add(fd, self.mask, self, path) if self._devices[status.st_dev] else None
            if self._numbers.get(path) != number:
                self._forget(path)
            if number is not None:
                self._polled.pop(path, None)
                self._numbers[path] = number
                (self._files.discard if is_directory else self._files.add)(path)
            elif is_directory:
                self._polled[path] = None if self.mask & _CONTENT else settled_stamp(status)
            else:
                self._polled[path.rpartition("/")[0]] = None

    def forget(self, path: str) -> None:
        with _inotify.lock:
            self._forget(path)

    def _forget(self, path: str) -> None:
        self._polled.pop(path, None)
        self._files.discard(path)
        if (number := self._numbers.pop(path, None)) is not None:
            _inotify.remove(number, self, path)

    def note(self, directory: str, name: str) -> None:
        names = self._changes.setdefault(directory, set())
        if names is not None and name and len(names) < _MAX_NAMES:
            names.add(name)
        else:
            self._changes[directory] = None

    def count(self, path: str, mask: int) -> None:
        if path in self.saves and (self.saves[path] is not None or mask & _NAMES):
            self.saves[path] = (self.saves[path] or 0) + (1 if mask & (_CLOSE_WRITE | _MOVED_TO) else 0)

    def count_saves_of(self, paths: Collection[str]) -> None:
        with _inotify.lock:
            _inotify.deliver()
            self.saves = {path: self.saves.get(path) for path in paths}

    def take_saves(self, path: str) -> int | None:
        """Returns a file's count, and begins a new one."""
        with _inotify.lock:
            _inotify.deliver()
            count, self.saves[path] = self.saves.get(path), None
        return count

    def note_gone(self, path: str) -> None:
        self.note(*path.rpartition("/")[::2])
        if path not in self._files:
            self._changes[path] = None

    def again(self, directory: str, name: str = "") -> None:
        """Have the next `take` name this entry, or all of the directory."""
        with _inotify.lock:
            self.note(directory, name)

    @property
    def polls(self) -> bool:
        return bool(self._polled)

    @property
    def has_news(self) -> bool:
        """As of the last `hear`."""
        return self.overflowed or bool(self._changes)

    def take(self, *, poll: bool = True) -> Changes:
        with _inotify.lock:
            _inotify.deliver()
            changes, self._changes = self._changes, {}
            if self.overflowed:
                self.overflowed = False
                changes.update(dict.fromkeys((self._numbers.keys() - self._files) | self._polled.keys()))
        for path, known in self._polled.items() if poll else ():
            with suppress(OSError):  # only a hint, so it may follow links
                if known and known == stamp(os.stat(path or ".", dir_fd=self._root.fd, follow_symlinks=False)):
                    continue
            changes[path] = None
        return changes

    def close(self) -> None:
        for path in [*self._numbers, *self._polled]:
            self.forget(path)
        with _inotify.lock:
            _inotify.close_if_unused()


def hear() -> bool:
    """Pass on what the kernel has to say, without waiting. False if another thread is at it."""
    if not _inotify.lock.acquire(blocking=False):
        return False
    try:
        _inotify.deliver()
    finally:
        _inotify.lock.release()
    return True
