"""Mounts in a running sandbox. Its standard input is the sandbox's mount namespace.

mount mask PATH…                    covers each, as a backend does at its start
mount over SOURCE INODE PATH…       shows the host's SOURCE at each name of the file with this inode
mount inside SOURCE INODE PATH…     the same, on a new entry in the directory with this inode
"""

import fcntl
import os
import signal
import stat
import time

from . import kernel
from .kernel import RefusalError

_MOUNT_NAMESPACE = 0  # Standard input.
_MASK = kernel.RDONLY | kernel.NOSUID | kernel.NODEV
_ENTRY = "entry"  # The name that `inside` mounts on.
_WRITER_SECONDS = 1  # The user's editor is given this long to finish saving.


def _enter_sandbox() -> None:
    kernel.forbid_imports()
    kernel.call("setns", _MOUNT_NAMESPACE, kernel.CLONE_NEWNS)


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


def _is_directory(fd: int) -> bool:
    return stat.S_ISDIR(os.fstat(fd).st_mode)


def _mask(path: str) -> None:
    target = _open_without_links(path)
    if target is None:
        return
    if _is_directory(target):  # noqa: SIM108 - the comment belongs to one branch
        mask = kernel.new_mount("tmpfs", _MASK)
    else:
        mask = kernel.clone_mount(os.devnull, _MASK)  # The mount allows no devices, so opening this one fails.
    try:
        kernel.attach_to(mask, target)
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
        raise RefusalError(f"{path} has been replaced")
    return target


def _mount_source(how: str, source: str, inode: int, paths: list[str]) -> None:
    own_descriptors = os.open("/proc/self/fd", os.O_PATH)  # The sandbox's /proc does not show this process.
    # The source is out of the sandbox's sight, so it is cloned first. That is allowed only in a mount
    # namespace that this user owns.
    kernel.call("unshare", kernel.CLONE_NEWNS)
    mounts = [kernel.clone_mount(source, 0) for _ in paths]
    _enter_sandbox()
    for mount, path in zip(mounts, paths, strict=True):
        target = _open_expected(path, inode)
        if how == "inside":
            kernel.attach_to(mount, _new_entry(target, _is_directory(mount)))
        else:
            kernel.attach_to(mount, target)
            if stat.S_ISREG(os.fstat(target).st_mode):
                _require_no_writer(target, own_descriptors)


def main(how: str, *arguments: str) -> None:
    kernel.join_owner_of(_MOUNT_NAMESPACE)
    if how == "mask":
        _enter_sandbox()
        for path in arguments:
            _mask(path)
    else:
        source, inode, *paths = arguments
        _mount_source(how, source, int(inode), paths)
