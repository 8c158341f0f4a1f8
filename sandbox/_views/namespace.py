"""Makes, or enters, the namespaces that hold an overlay. A program of its own, since it must have one thread.

namespace.py mount OPTIONS LOWER [HOME]   in a view's folder; sends the overlays and the namespaces to standard output
namespace.py enter FDS PROGRAM…           runs a program in them
"""

import _socket  # `socket` would double the time to start
import ctypes
import os
import sys

_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_NO_SET_ID_OR_DEVICES, _FOLLOW_THE_HOST = 0x6, 0x84000
_libc = ctypes.CDLL(None, use_errno=True)


def _call(function: str, *arguments: object) -> None:
    if getattr(_libc, function)(*arguments) < 0:
        raise SystemExit(f"{function}: {os.strerror(ctypes.get_errno())}")


def _overlay(lower: str, target: str, further_options: str) -> None:
    """Its changes go to `upper`, beside the target."""
    beside = os.path.dirname(target) or "."
    # By descriptor, since a path may hold a comma.
    options = f"lowerdir=/proc/self/fd/{os.open(lower, os.O_PATH)},upperdir={beside}/upper,workdir={beside}/work,"
    options += f"index=off,metacopy=off,{further_options}"
    _call("mount", b"overlay", target.encode(), b"overlay", ctypes.c_ulong(_NO_SET_ID_OR_DEVICES), options.encode())


def _mount(options: str, lower: str, home: str = "") -> None:
    uid, gid = os.geteuid(), os.getegid()
    _call("unshare", _NEW_MOUNTS | (_NEW_USER if uid else 0))
    maps = {"setgroups": "deny", "uid_map": f"{uid} {uid} 1", "gid_map": f"{gid} {gid} 1"} if uid else {}
    for name, text in maps.items():
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)
    _call("mount", None, b"/", None, ctypes.c_ulong(_FOLLOW_THE_HOST), None)
    _overlay(lower, "files", options)
    held = ["files"]
    if home:
        _overlay(home, "home/files", options)
        held.append("home/files")
    if uid:
        held.append("/proc/self/ns/user")
    held.append("/proc/self/ns/mnt")
    numbers = b"".join(os.open(path, os.O_RDONLY).to_bytes(4, sys.byteorder) for path in held)
    _socket.socket(fileno=1).sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, numbers)])


def _enter(descriptors: str, *program: str) -> None:
    for fd in map(int, descriptors.split(",")):
        _call("setns", fd, 0)
        os.close(fd)
    os.execv(program[0], program)


if __name__ == "__main__":
    if sys.argv[1] == "mount":
        _mount(*sys.argv[2:])
    else:
        _enter(*sys.argv[2:])
    os._exit(0)
