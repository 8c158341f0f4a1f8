"""Masks paths in a running sandbox, as bubblewrap does at its start.

A program of its own, since only a process with one thread can join a user namespace. Its standard input is the
sandbox's mount namespace, and its arguments are absolute paths in that.
"""

import ctypes
import fcntl
import os
import stat
import struct
import sys

_OWNING_USER_NAMESPACE = 0xB701
# These mount by descriptor, so a command cannot redirect them. Their numbers are the same on all architectures.
_OPEN_TREE, _MOVE_MOUNT, _FSOPEN, _FSCONFIG, _FSMOUNT, _MOUNT_SETATTR = 428, 429, 430, 431, 432, 442
_FROM_WORKING_DIRECTORY, _CLONE, _CREATE, _EMPTY_PATH, _BOTH_PATHS_EMPTY = -100, 1, 6, 0x1000, 0x44
_READ_ONLY_WITHOUT_DEVICES = 0x7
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


if __name__ == "__main__":
    _checked(_libc.setns(fcntl.ioctl(0, _OWNING_USER_NAMESPACE), 0))
    _checked(_libc.setns(0, 0))
    for each in sys.argv[1:]:
        _mask(each)
