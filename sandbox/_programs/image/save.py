"""Copies a running sandbox's changes, which are the overlay's upper directory, so that they can be a layer.

Its processes are stopped meanwhile, so that the copy is of one moment. Safety does not rest on that: the
sandbox's folder becomes this process's root, and a link that is swapped in can lead nowhere else.
"""

import errno
import os
import signal
import stat
from contextlib import suppress

from .. import kernel

_MAX_ROUNDS = 100  # Of looking for processes that were started while others were being stopped.
_CHUNK = 1 << 30
_SMALL_FILE = 4096  # One block, in which there is no hole to look for.


def main(namespace: str, folder: str, launcher: str, target: str) -> None:
    """`launcher` is the process id of `start`. `target` is an empty directory, relative to the folder."""
    os.chdir(folder)
    kernel.allow_many_descriptors()
    kernel.join(namespace)
    stopped: dict[int, int] = {}
    try:
        _stop_commands(int(launcher), stopped)
        kernel.become_root()
        kernel.die_with_parent()
        kernel.forbid_imports()
        os.chroot(".")
        _copy_tree("/upper", f"/{target}")
    finally:
        # Children go on before their parents, so that no shell sees a job as stopped.
        for process in reversed(stopped.values()):
            with suppress(ProcessLookupError):
                kernel.send_signal(process, signal.SIGCONT)
    kernel.call("syncfs", os.open("/", os.O_RDONLY))


def _stop_commands(launcher: int, stopped: dict[int, int]) -> None:
    """Adds a descriptor of each process that it stops, by its id. The supervisor goes on keeping deadlines."""
    sandbox = os.readlink(f"/proc/{launcher}/ns/pid_for_children")
    if sandbox == os.readlink("/proc/self/ns/pid"):
        raise kernel.RefusalError("the sandbox is not running")
    for _ in range(_MAX_ROUNDS):
        count_before = len(stopped)
        for pid in sorted(int(name) for name in os.listdir("/proc") if name.isdecimal()):
            if pid not in stopped and (process := _stop_if_command(pid, sandbox, launcher)) is not None:
                stopped[pid] = process
        if len(stopped) == count_before:
            return


def _stop_if_command(pid: int, sandbox: str, launcher: int) -> int | None:
    """One that is stopped already is left alone, since it must stay so afterwards."""
    try:
        process = os.open(f"/proc/{pid}", os.O_RDONLY)
    except OSError:
        return None
    with suppress(OSError):  # It has ended, or is another user's.
        if os.readlink("ns/pid", dir_fd=process) == sandbox:
            with open(os.open("stat", os.O_RDONLY, dir_fd=process), "rb") as file:
                state, parent, *_ = file.read().rpartition(b") ")[2].split()
            if state not in (b"T", b"t") and int(parent) != launcher:
                kernel.send_signal(process, signal.SIGSTOP)
                return process
    os.close(process)
    return None


def _copy_tree(source: str, target: str) -> None:
    directories = [("", os.lstat(source))]
    first_names: dict[int, str] = {}  # Of the files with several names, by inode.
    for directory, _ in directories:  # The list grows meanwhile.
        for name in os.listdir(source + directory):
            path = f"{directory}/{name}"
            status = os.lstat(source + path)
            if stat.S_ISDIR(status.st_mode):
                os.mkdir(target + path)
                directories.append((path, status))
            elif status.st_ino in first_names:
                os.link(first_names[status.st_ino], target + path, follow_symlinks=False)
            else:
                _copy_entry(source + path, target + path, status)
                if status.st_nlink > 1:
                    first_names[status.st_ino] = target + path
    # These come last, or the files would change a directory's time, and inherit its default ACL.
    for directory, status in reversed(directories):
        _copy_metadata(source + directory, target + directory, status)


def _copy_entry(source: str, target: str, status: os.stat_result) -> None:
    if stat.S_ISLNK(status.st_mode):
        os.symlink(os.readlink(source), target)
    elif stat.S_ISREG(status.st_mode):
        _copy_file(source, target, status)
        return
    else:
        os.mknod(target, stat.S_IFMT(status.st_mode), 0)  # A FIFO, a socket's name, or a whiteout.
    _copy_metadata(source, target, status)


def _copy_file(source: str, target: str, status: os.stat_result) -> None:
    reading = os.open(source, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    writing = os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    if status.st_size <= _SMALL_FILE:
        content = os.read(reading, status.st_size)
        while content:
            content = content[os.write(writing, content) :]
    else:
        _copy_large_content(reading, writing, status.st_size)
    os.close(writing)
    os.close(reading)
    _copy_metadata(source, target, status)


def _copy_large_content(reading: int, writing: int, size: int) -> None:
    """Holes stay holes, and a file system that can share blocks between files does so."""
    position = 0
    while position < size:
        try:
            position = os.lseek(reading, position, os.SEEK_DATA)
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            break  # The rest is a hole.
        length = min(os.lseek(reading, position, os.SEEK_HOLE) - position, _CHUNK)
        os.lseek(reading, position, os.SEEK_SET)
        os.lseek(writing, position, os.SEEK_SET)
        copied = kernel.call("copy_file_range", reading, None, writing, None, length, 0)
        if not copied:
            break
        position += copied
    os.ftruncate(writing, size)


def _copy_metadata(source: str, target: str, status: os.stat_result) -> None:
    """The owner comes first, since changing it clears set-id bits and file capabilities."""
    os.chown(target, status.st_uid, status.st_gid, follow_symlinks=False)
    if not stat.S_ISLNK(status.st_mode):
        for name in filter(_is_kept_attribute, os.listxattr(source, follow_symlinks=False)):
            os.setxattr(target, name, os.getxattr(source, name, follow_symlinks=False))
        os.chmod(target, stat.S_IMODE(status.st_mode))
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns), follow_symlinks=False)


def _is_kept_attribute(name: str) -> bool:
    if name.startswith("user.overlay."):
        return name == "user.overlay.opaque"  # The others describe one mount.
    return name.startswith(("user.", "system.posix_acl_")) or name == "security.capability"
