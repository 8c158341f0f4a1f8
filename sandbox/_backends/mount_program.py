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

_MOUNT_NAMESPACE = 0  # Standard input.

# These system calls mount by descriptor, so a command cannot redirect them by swapping a path for a link.
# Their numbers are the same on all architectures.
_OPEN_TREE = 428
_MOVE_MOUNT = 429
_FSOPEN = 430
_FSCONFIG = 431
_FSMOUNT = 432
_MOUNT_SETATTR = 442

_NS_GET_USERNS = 0xB701
_CLONE_NEWNS = 0x20000
_AT_FDCWD = -100
_AT_EMPTY_PATH = 0x1000
_OPEN_TREE_CLONE = 1
_FSCONFIG_CMD_CREATE = 6
_MOVE_MOUNT_F_EMPTY_PATH = 0x4
_MOVE_MOUNT_T_EMPTY_PATH = 0x40
_RDONLY_NOSUID_NODEV = 0x7  # MOUNT_ATTR_*

_ENTRY = "entry"  # The name that `inside` mounts on.
_WRITER_SECONDS = 1  # The user's editor is given this long to finish saving.
_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result


def _system_call(*arguments: int | bytes | None) -> int:
    widened = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    return _checked(_libc.syscall(*widened))


def _clone_mount(path: str) -> int:
    """A bind mount of `path` that is attached nowhere yet."""
    return _system_call(_OPEN_TREE, _AT_FDCWD, os.fsencode(path), _OPEN_TREE_CLONE)


def _attach(mount: int, target: int) -> None:
    _system_call(_MOVE_MOUNT, mount, b"", target, b"", _MOVE_MOUNT_F_EMPTY_PATH | _MOVE_MOUNT_T_EMPTY_PATH)


def _open_without_links(path: str) -> int | None:
    """None if it has moved, in which case the host hears of its new name. Commands run on meanwhile."""
    fd = os.open("/", os.O_PATH)
    for name in path.strip("/").split("/"):
        try:
            inner = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=fd)
        except (FileNotFoundError, NotADirectoryError):
            return None
        finally:
            os.close(fd)
        fd = inner
    return fd


def _empty_directory() -> int:
    context = _system_call(_FSOPEN, b"tmpfs", 0)
    _system_call(_FSCONFIG, context, _FSCONFIG_CMD_CREATE, None, None, 0)
    mount = _system_call(_FSMOUNT, context, 0, _RDONLY_NOSUID_NODEV)
    os.close(context)
    return mount


def _unreadable_file() -> int:
    """A device on a mount that allows none, so that opening it fails."""
    mount = _clone_mount(os.devnull)
    attributes = struct.pack("=4Q", _RDONLY_NOSUID_NODEV, 0, 0, 0)
    _system_call(_MOUNT_SETATTR, mount, b"", _AT_EMPTY_PATH, attributes, len(attributes))
    return mount


def _is_directory(fd: int) -> bool:
    return stat.S_ISDIR(os.fstat(fd).st_mode)


def _mask(path: str) -> None:
    target = _open_without_links(path)
    if target is None:
        return
    mask = _empty_directory() if _is_directory(target) else _unreadable_file()
    try:
        _attach(mask, target)
    except FileNotFoundError:
        pass  # It was deleted just now.
    finally:
        os.close(mask)
        os.close(target)


def _require_no_writer(target: int, own_descriptors: int) -> None:
    """A command that had opened the file before the mount could go on writing to it.

    The kernel grants a read lease only on a file that nobody has open for writing.
    """
    signal.signal(signal.SIGIO, signal.SIG_IGN)  # It is sent when someone breaks the lease, and would kill us.
    fd = os.open(str(target), os.O_RDONLY | os.O_NONBLOCK, dir_fd=own_descriptors)
    deadline = time.monotonic() + _WRITER_SECONDS
    while True:
        try:
            fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            break
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.01)
    os.close(fd)


def _new_entry(folder: int, is_directory: bool) -> int:
    try:
        if is_directory:
            os.mkdir(_ENTRY, dir_fd=folder)
        else:
            os.close(os.open(_ENTRY, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=folder))
    except FileExistsError:
        pass  # The folder has several names inside, and this is not the first.
    return os.open(_ENTRY, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)


def _open_expected(path: str, inode: int) -> int:
    """A command may have put another file there since the host looked, to take the mount off the real one."""
    target = _open_without_links(path)
    if target is None or os.fstat(target).st_ino != inode:
        raise SystemExit(f"{path} has been replaced")
    return target


def _mount_source(how: str, source: str, inode: int, paths: list[str]) -> None:
    own_descriptors = os.open("/proc/self/fd", os.O_PATH)  # The sandbox's /proc does not show this process.
    # The source is out of the sandbox's sight, so it is cloned first. That is allowed only in a mount
    # namespace that this user owns.
    _checked(_libc.unshare(_CLONE_NEWNS))
    mounts = [_clone_mount(source) for _ in paths]
    _checked(_libc.setns(_MOUNT_NAMESPACE, 0))
    for mount, path in zip(mounts, paths, strict=True):
        target = _open_expected(path, inode)
        if how == "inside":
            _attach(mount, _new_entry(target, _is_directory(mount)))
        else:
            _attach(mount, target)
            if stat.S_ISREG(os.fstat(target).st_mode):
                _require_no_writer(target, own_descriptors)


def _join_owning_user_namespace() -> None:
    """That gives the capability to mount there. Joining the namespace that one is in already is an error."""
    owner = fcntl.ioctl(_MOUNT_NAMESPACE, _NS_GET_USERNS)
    if not os.path.samestat(os.fstat(owner), os.stat("/proc/self/ns/user")):
        _checked(_libc.setns(owner, 0))


def _main(how: str, *arguments: str) -> None:
    _join_owning_user_namespace()
    if how == "mask":
        _checked(_libc.setns(_MOUNT_NAMESPACE, 0))
        for path in arguments:
            _mask(path)
    else:
        source, inode, *paths = arguments
        _mount_source(how, source, int(inode), paths)


if __name__ == "__main__":
    _main(*sys.argv[1:])
