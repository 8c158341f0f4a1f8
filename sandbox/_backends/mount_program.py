"""Mounts in a running sandbox. Its standard input is the sandbox's mount namespace.

A program of its own, since only a process with one thread can join a user namespace.

mount_program.py mask PATH…                    covers each, as a backend does at its start
mount_program.py over SOURCE INODE PATH…       shows the host's SOURCE at each name of the file with this inode
mount_program.py inside SOURCE INODE PATH…     the same, on a new entry in the directory with this inode
"""

import ctypes
import fcntl
import os
import signal
import stat
import struct
import sys
import time

_OWNING_USER_NAMESPACE = 0xB701
# These mount by descriptor, so a command cannot redirect them. Their numbers are the same on all architectures.
_OPEN_TREE, _MOVE_MOUNT, _FSOPEN, _FSCONFIG, _FSMOUNT, _MOUNT_SETATTR = 428, 429, 430, 431, 432, 442
_FROM_WORKING_DIRECTORY, _CLONE, _CREATE, _EMPTY_PATH, _BOTH_PATHS_EMPTY = -100, 1, 6, 0x1000, 0x44
_READ_ONLY_WITHOUT_DEVICES = 0x7
_NEW_MOUNTS = 0x20000
_ENTRY = "entry"
_WRITER_SECONDS = 1
_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _system_call(*arguments: int | bytes | None) -> int:
    return _checked(_libc.syscall(*(ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)))


def _open_without_links(path: str) -> int | None:
    fd = os.open("/", os.O_PATH)
    for name in path.strip("/").split("/"):
        try:
            inner = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=fd)
        except (FileNotFoundError, NotADirectoryError):  # It has moved, and the host hears of its new name.
            return None
        finally:
            os.close(fd)
        fd = inner
    return fd


def _empty_directory() -> int:
    context = _system_call(_FSOPEN, b"tmpfs", 0)
    _system_call(_FSCONFIG, context, _CREATE, None, None, 0)
    mount = _system_call(_FSMOUNT, context, 0, _READ_ONLY_WITHOUT_DEVICES)
    os.close(context)
    return mount


def _unreadable_file() -> int:
    """A device on a mount that allows none."""
    mount = _system_call(_OPEN_TREE, _FROM_WORKING_DIRECTORY, os.fsencode(os.devnull), _CLONE)
    attributes = struct.pack("=4Q", _READ_ONLY_WITHOUT_DEVICES, 0, 0, 0)
    _system_call(_MOUNT_SETATTR, mount, b"", _EMPTY_PATH, attributes, len(attributes))
    return mount


def _mask(path: str) -> None:
    if (target := _open_without_links(path)) is None:
        return
    mask = _empty_directory() if stat.S_ISDIR(os.fstat(target).st_mode) else _unreadable_file()
    try:
        _system_call(_MOVE_MOUNT, mask, b"", target, b"", _BOTH_PATHS_EMPTY)
    except FileNotFoundError:  # It was deleted just now.
        pass
    finally:
        os.close(mask)
        os.close(target)


def _require_no_writer(target: int, own_descriptors: int) -> None:
    """A command that had opened the file before the mount could go on writing to it. The kernel grants a read lease
    only on a file that nobody has open for writing, and the person's editor is given a moment to finish."""
    signal.signal(signal.SIGIO, signal.SIG_IGN)
    fd = os.open(str(target), os.O_RDONLY | os.O_NONBLOCK, dir_fd=own_descriptors)
    deadline = time.monotonic() + _WRITER_SECONDS
    while True:
        try:
            fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            return os.close(fd)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def _new_entry(folder: int, is_directory: bool) -> int:
    try:
        if is_directory:
            os.mkdir(_ENTRY, dir_fd=folder)
        else:
            os.close(os.open(_ENTRY, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=folder))
    except FileExistsError:  # The folder has several names inside, and this is not the first.
        pass
    return os.open(_ENTRY, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)


def _show(mount: int, how: str, inode: int, path: str, own_descriptors: int) -> None:
    target = _open_without_links(path)
    if target is None or os.fstat(target).st_ino != inode:
        raise SystemExit(f"{path} has been replaced")
    if how == "inside":
        target = _new_entry(target, stat.S_ISDIR(os.fstat(mount).st_mode))
    _system_call(_MOVE_MOUNT, mount, b"", target, b"", _BOTH_PATHS_EMPTY)
    if how == "over" and stat.S_ISREG(os.fstat(target).st_mode):
        _require_no_writer(target, own_descriptors)


def _main(how: str, *arguments: str) -> None:
    owner = fcntl.ioctl(0, _OWNING_USER_NAMESPACE)
    if not os.path.samestat(os.fstat(owner), os.stat("/proc/self/ns/user")):
        _checked(_libc.setns(owner, 0))
    if how == "mask":
        _checked(_libc.setns(0, 0))
        for path in arguments:
            _mask(path)
        return
    source, inode, *paths = arguments
    own_descriptors = os.open("/proc/self/fd", os.O_PATH)  # The sandbox's /proc does not show this process.
    # The source is out of the sandbox's sight. It can be cloned only in a mount namespace that this user owns.
    _checked(_libc.unshare(_NEW_MOUNTS))
    mounts = [_system_call(_OPEN_TREE, _FROM_WORKING_DIRECTORY, os.fsencode(source), _CLONE) for _ in paths]
    _checked(_libc.setns(0, 0))
    for mount, path in zip(mounts, paths, strict=True):
        _show(mount, how, int(inode), path, own_descriptors)


if __name__ == "__main__":
    _main(*sys.argv[1:])
