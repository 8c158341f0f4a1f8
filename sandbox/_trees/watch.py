"""Which entries of some directories have changed.

The kernel reports that through inotify. A directory that it cannot watch, because the file system is remote or the
watches have run out, is polled instead. Whenever events may have been lost, whole directories are reported as changed.
A command can flood the queue, and that must not hide what else it did.
"""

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

from .._workspace.paths import join, name_of, parent_of
from .._workspace.resolver import Root

Changes = dict[str, set[str] | None]  # the names to look at in each directory; None is all of them
Stamp = tuple[int, int, int]

# From <sys/inotify.h>.
_MODIFY = 0x2
_ATTRIB = 0x4
_CLOSE_WRITE = 0x8
_MOVED_FROM = 0x40
_MOVED_TO = 0x80
_CREATE = 0x100
_DELETE = 0x200
_OVERFLOW = 0x4000
_IGNORED = 0x8000
_MASK_ADD = 0x20000000
_EVENT_HEADER = struct.Struct("iIII")  # watch descriptor, mask, cookie, and the length of the name that follows

_NAME_EVENTS = _MOVED_FROM | _MOVED_TO | _CREATE | _DELETE
_CONTENT_EVENTS = _MODIFY | _ATTRIB | _CLOSE_WRITE
_SAVE_EVENTS = _CLOSE_WRITE | _MOVED_TO

# A command can cause events faster than we read them, so one delivery stops after 4 MiB.
_READ_BYTES = 1 << 16
_MAX_READS = 64
# It can also make names without end. Beyond this many, the whole directory is reported instead.
_MAX_NAMES = 20_000
# After lost events, a file may have been saved any number of times. This stands for "too many to trust".
_UNKNOWN_SAVES = 1000
_DEFAULT_WATCH_LIMIT = 4096  # half of the kernel's old default

# The file systems on which every write passes through this kernel, by the type that statfs gives.
_LOCAL_FILE_SYSTEMS = {
    0xEF53,  # ext2, ext3 and ext4
    0x58465342,  # XFS
    0x9123683E,  # Btrfs
    0x01021994,  # tmpfs
    0x794C7630,  # overlayfs
    0xF2F52010,  # F2FS
    0x2FC12FC1,  # ZFS
    0xCA451A4E,  # bcachefs
}

# File times advance in ticks, so a second change within the same tick leaves the time as it was.
_SECOND_NANOSECONDS = 1_000_000_000
_TICK_NANOSECONDS = 20_000_000
_COARSE_TICK_NANOSECONDS = 2 * _SECOND_NANOSECONDS


def stamp(status: os.stat_result) -> Stamp:
    """What changes whenever an entry does. It uses ctime, because a command can set mtime to anything."""
    return status.st_ino, status.st_ctime_ns, status.st_size


def settled_stamp(status: os.stat_result) -> Stamp | None:
    """A stamp to compare with later. None while the entry could still change without changing its stamp."""
    # A time with no fraction suggests a file system that keeps only whole seconds, or even ones.
    has_fraction = status.st_ctime_ns % _SECOND_NANOSECONDS != 0
    tick = _TICK_NANOSECONDS if has_fraction else _COARSE_TICK_NANOSECONDS
    if time.time_ns() - status.st_ctime_ns <= tick:
        return None
    return stamp(status)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def is_local(fd: int) -> bool:
    """Whether inotify sees every change on this file system. It misses those that another machine makes."""
    if sys.platform != "linux":
        return False
    statfs = (ctypes.c_ulong * 32)()  # larger than the struct, whose first field is the type
    if _libc().fstatfs(fd, statfs) != 0:
        return False
    return (statfs[0] & 0xFFFFFFFF) in _LOCAL_FILE_SYSTEMS


def watch_limit() -> int:
    """Half of what the user may have, since their editor needs watches too."""
    with suppress(OSError, ValueError):
        return int(Path("/proc/sys/fs/inotify/max_user_watches").read_bytes()) // 2
    return _DEFAULT_WATCH_LIMIT


class _Inotify:
    """The process's one inotify instance, which every `Watch` shares, because a user may have only 128.

    The caller of each method must hold `lock`.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._fd = -1
        self._limit = 0
        # The kernel gives each inode one watch descriptor. Several watches may know that inode, each by several paths.
        self._listeners: dict[int, dict[Watch, set[str]]] = {}

    def add(self, fd: int, mask: int, watch: "Watch", path: str) -> int | None:
        """Returns the watch descriptor, or None if there is none to be had."""
        if self._fd < 0:
            self._fd = _libc().inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
            self._limit = watch_limit()
        if self._fd < 0 or len(self._listeners) >= self._limit:
            return None
        # inotify takes only paths. The one in /proc stands for the open inode, so a command cannot swap it for a link.
        wd: int = _libc().inotify_add_watch(self._fd, b"/proc/self/fd/%d" % fd, mask | _MASK_ADD)
        if wd < 0:
            return None
        listeners = self._listeners.setdefault(wd, {})
        listeners.setdefault(watch, set()).add(path)
        return wd

    def remove(self, wd: int, watch: "Watch", path: str) -> None:
        listeners = self._listeners.get(wd, {})
        paths = listeners.get(watch)
        if not paths:
            return
        paths.discard(path)
        if not paths:
            del listeners[watch]
        if not listeners:
            del self._listeners[wd]
            _libc().inotify_rm_watch(self._fd, wd)

    def close_if_unused(self) -> None:
        if self._fd < 0 or self._listeners:
            return
        fd = self._fd
        self._fd = -1
        # The kernel takes 15 ms to close an instance, which the caller need not wait for.
        threading.Thread(target=os.close, args=(fd,), daemon=True).start()

    def deliver(self) -> None:
        """Pass the queued events to their watches, without waiting for more."""
        if self._fd < 0:
            return
        for _ in range(_MAX_READS):
            try:
                events = os.read(self._fd, _READ_BYTES)
            except BlockingIOError:
                return
            position = 0
            while position < len(events):
                wd, mask, _, name_length = _EVENT_HEADER.unpack_from(events, position)
                name_start = position + _EVENT_HEADER.size
                position = name_start + name_length
                name = os.fsdecode(events[name_start:position].rstrip(b"\0"))
                self._tell(wd, mask, name)
        # Events are still unread, so the watches must not conclude that nothing else has changed.
        self._tell(-1, _OVERFLOW, "")

    def _tell(self, wd: int, mask: int, name: str) -> None:
        if mask & _OVERFLOW:
            all_watches = {watch for listeners in self._listeners.values() for watch in listeners}
            for watch in all_watches:
                watch._on_overflow()
        for watch, paths in self._listeners.get(wd, {}).items():
            for path in paths:
                watch._on_event(path, name, mask)
        if mask & _IGNORED:
            self._listeners.pop(wd, None)


def _reset_after_fork() -> None:
    """A child that read the parent's instance would take its events. The lock, too, may have been held at the fork."""
    global _inotify
    _inotify = _Inotify()


_inotify = _Inotify()
os.register_at_fork(after_in_child=_reset_after_fork)


class Watch:
    """Some directories and files of one tree. `take` says what has changed in them since it was last called."""

    def __init__(self, root: Root, *, content: bool, use_kernel: bool) -> None:
        """Paths are from `root`. Without `content`, only names that come and go are reported."""
        self._root = root
        self._use_kernel = use_kernel
        self._watches_content = content
        self._mask = _NAME_EVENTS | _CONTENT_EVENTS if content else _NAME_EVENTS
        self.overflowed = False  # whether events have been lost since the last `take`
        # How often each counted file has been saved since it was replaced or removed. None until it is.
        self.saves: dict[str, int | None] = {}
        self._changes: Changes = {}
        self._descriptors: dict[str, int] = {}  # the watch descriptor of each path that the kernel watches
        self._files: set[str] = set()  # which of those paths are not directories
        self._polled: dict[str, Stamp | None] = {}  # without a stamp, a directory is reported every time
        self._kernel_watches_device: dict[int, bool] = {}

    def add(self, fd: int, status: os.stat_result, path: str, *, is_directory: bool = True) -> None:
        """Watch an open entry. Call this before reading it, or a change between the two would be missed.

        A file needs a watch of its own only if it has hard links, since its directory is not told of writes by those.
        """
        device = status.st_dev
        if device not in self._kernel_watches_device:
            self._kernel_watches_device[device] = self._use_kernel and is_local(fd)
        with _inotify.lock:
            wd = None
            if self._kernel_watches_device[device]:
                wd = _inotify.add(fd, self._mask, self, path)
            if self._descriptors.get(path) != wd:
                self._forget(path)  # The path was another inode's before.
            if wd is None:
                self._add_polled(status, path, is_directory)
                return
            self._polled.pop(path, None)
            self._descriptors[path] = wd
            if is_directory:
                self._files.discard(path)
            else:
                self._files.add(path)

    def _add_polled(self, status: os.stat_result, path: str, is_directory: bool) -> None:
        # A directory's stamp changes with the names in it, but not with the content of its files.
        if not is_directory:
            self._polled[parent_of(path)] = None
        elif self._watches_content:
            self._polled[path] = None
        else:
            self._polled[path] = settled_stamp(status)

    def forget(self, path: str) -> None:
        with _inotify.lock:
            self._forget(path)

    def _forget(self, path: str) -> None:
        self._polled.pop(path, None)
        self._files.discard(path)
        wd = self._descriptors.pop(path, None)
        if wd is not None:
            _inotify.remove(wd, self, path)

    def _on_event(self, path: str, name: str, mask: int) -> None:
        """An event about `name` in the directory `path`. Without a name, it is about `path` itself."""
        if mask & _IGNORED:
            # The inode is gone. A new directory at this path may get the same number, so it must be read afresh.
            self._mark_changed(parent_of(path), name_of(path))
            if path not in self._files:
                self._changes[path] = None
        elif not mask & self._mask:
            return  # Another watch of the same inode asked for this event.
        elif not name:
            self._mark_changed(parent_of(path), name_of(path))
        else:
            self._mark_changed(path, name)
            if self.saves:
                self._count_save(join(path, name), mask)

    def _on_overflow(self) -> None:
        self.overflowed = True
        self.saves = dict.fromkeys(self.saves, _UNKNOWN_SAVES)

    def _mark_changed(self, directory: str, name: str) -> None:
        names = self._changes.setdefault(directory, set())
        if names is not None and name and len(names) < _MAX_NAMES:
            names.add(name)
        else:
            self._changes[directory] = None

    def _count_save(self, path: str, mask: int) -> None:
        if path not in self.saves:
            return
        count = self.saves[path]
        if count is None:
            if not mask & _NAME_EVENTS:
                return
            count = 0
        if mask & _SAVE_EVENTS:
            count += 1
        self.saves[path] = count

    def count_saves_of(self, paths: Collection[str]) -> None:
        """From now on, count the saves of exactly these files. One that was counted already keeps its count."""
        with _inotify.lock:
            _inotify.deliver()
            self.saves = {path: self.saves.get(path) for path in paths}

    def take_saves(self, path: str) -> int | None:
        """Returns a file's count, and begins a new one."""
        with _inotify.lock:
            _inotify.deliver()
            count = self.saves.get(path)
            self.saves[path] = None
        return count

    def recheck(self, directory: str, name: str = "") -> None:
        """Have the next `take` report this entry. Without a name, it reports the whole directory."""
        with _inotify.lock:
            self._mark_changed(directory, name)

    @property
    def polls(self) -> bool:
        """Whether some directory is polled, so that it can change without `has_changes` showing it."""
        return bool(self._polled)

    @property
    def has_changes(self) -> bool:
        """Whether `take` has something to report, as of the last call of `deliver_events`."""
        return self.overflowed or bool(self._changes)

    def take(self, *, poll: bool = True) -> Changes:
        """What has changed since the last call. Without `poll`, only what the kernel has reported."""
        with _inotify.lock:
            _inotify.deliver()
            changes = self._changes
            self._changes = {}
            if self.overflowed:
                self.overflowed = False
                watched_directories = self._descriptors.keys() - self._files
                changes.update(dict.fromkeys(watched_directories | self._polled.keys()))
        if poll:
            for path, known in self._polled.items():
                if known is None or known != self._current_stamp(path):
                    changes[path] = None
        return changes

    def _current_stamp(self, path: str) -> Stamp | None:
        # This may pass through a link. That is harmless, since the result only decides whether to read the directory.
        try:
            return stamp(os.stat(path or ".", dir_fd=self._root.fd, follow_symlinks=False))
        except OSError:
            return None

    def close(self) -> None:
        for path in [*self._descriptors, *self._polled]:
            self.forget(path)
        with _inotify.lock:
            _inotify.close_if_unused()


def deliver_events() -> bool:
    """Pass the kernel's queued events to all watches, without waiting. Returns False if another thread has the lock."""
    if not _inotify.lock.acquire(blocking=False):
        return False
    try:
        _inotify.deliver()
    finally:
        _inotify.lock.release()
    return True
