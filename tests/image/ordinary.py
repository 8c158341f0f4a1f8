"""Runs a command as an ordinary user who exists only in a mount namespace of the command's own. It needs root.

ordinary.py HOME with-ids|without-ids COMMAND…

The user's account and subordinate ids are in copies of the machine's files, mounted over those.
"""

import ctypes
import os
import stat
import sys
from pathlib import Path

UID = 61234
FIRST_SUBORDINATE = 1_500_000
_CLONE_NEWNS = 0x20000
_MS_BIND = 0x1000
_MS_REC_PRIVATE = 0x44000
_libc = ctypes.CDLL(None, use_errno=True)


def _mount(source, target, kind, flags):
    if _libc.mount(os.fsencode(source), os.fsencode(target), kind, ctypes.c_ulong(flags), None):
        raise OSError(ctypes.get_errno(), f"mount {target}")


def _cover(path, content, home):
    copy = home / f".{os.path.basename(path)}-{os.getpid()}"
    copy.write_text(content)
    _mount(copy, path, None, _MS_BIND)


def _allow_tun():
    """udev opens this device to all users, and some machines have no udev."""
    if os.path.exists("/dev/net/tun"):
        number = os.stat("/dev/net/tun").st_rdev
        _mount("none", "/dev/net", b"tmpfs", 0)
        os.mknod("/dev/net/tun", stat.S_IFCHR, number)
        os.chmod("/dev/net/tun", 0o666)


def _open_the_way_to(directories):
    """Python or the checkout may lie in root's home. An empty directory takes its place, with only those in it."""
    closed = {above for each in directories for above in each.parents if not above.stat().st_mode & stat.S_IXOTH}
    handles = {each: os.open(each, os.O_PATH) for each in directories if closed & set(each.parents)}
    for directory in sorted(closed):
        if directory.exists():
            _mount("none", directory, b"tmpfs", 0)
            directory.chmod(0o755)
    for directory, fd in sorted(handles.items()):
        directory.mkdir(parents=True, exist_ok=True)
        _mount(f"/proc/self/fd/{fd}", directory, None, _MS_BIND)


def main(home, ids, *command):
    home = Path(home)
    if _libc.unshare(_CLONE_NEWNS):
        raise OSError(ctypes.get_errno(), "unshare")
    _mount("none", "/", None, _MS_REC_PRIVATE)
    _cover("/etc/passwd", Path("/etc/passwd").read_text() + f"ordinary:x:{UID}:{UID}::{home}:/bin/sh\n", home)
    for path in ("/etc/subuid", "/etc/subgid"):
        _cover(path, f"ordinary:{FIRST_SUBORDINATE}:65536\n" if ids == "with-ids" else "", home)
    _open_the_way_to({Path(sys.base_prefix).resolve(), Path(__file__).resolve().parents[2]})
    _allow_tun()
    os.chown(home, UID, UID)
    os.setgroups([])
    os.setgid(UID)
    os.setuid(UID)
    os.execve(command[0], command, {**os.environ, "HOME": str(home), "USER": "ordinary", "LOGNAME": "ordinary"})


if __name__ == "__main__":
    main(*sys.argv[1:])
