"""Makes, or enters, the namespaces that hold an overlay. A program of its own, since it must have one thread.

namespace.py mount LOWER          in a view's folder; sends the overlay and the namespaces to standard output
namespace.py enter FDS PROGRAM…   runs a program in them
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


def _mount(lower: str) -> None:
    uid, gid = os.geteuid(), os.getegid()
    _call("unshare", _NEW_MOUNTS | (_NEW_USER if uid else 0))
    maps = {"setgroups": "deny", "uid_map": f"{uid} {uid} 1", "gid_map": f"{gid} {gid} 1"} if uid else {}
    for name, text in maps.items():
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)
    _call("mount", None, b"/", None, ctypes.c_ulong(_FOLLOW_THE_HOST), None)
    # By descriptor, since a path may hold a comma. Only root may have renamed directories recorded.
    options = f"lowerdir=/proc/self/fd/{os.open(lower, os.O_PATH)},upperdir=upper,workdir=work,index=off,metacopy=off,"
    options += "userxattr" if uid else "redirect_dir=on"
    _call("mount", b"overlay", b"files", b"overlay", ctypes.c_ulong(_NO_SET_ID_OR_DEVICES), options.encode())
    held = ["files", *["/proc/self/ns/user"] * bool(uid), "/proc/self/ns/mnt"]
    numbers = b"".join(os.open(path, os.O_RDONLY).to_bytes(4, sys.byteorder) for path in held)
    _socket.socket(fileno=1).sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, numbers)])


def _enter(descriptors: str, *program: str) -> None:
    for fd in map(int, descriptors.split(",")):
        _call("setns", fd, 0)
        os.close(fd)
    os.execv(program[0], program)


if __name__ == "__main__":
    if sys.argv[1] == "mount":
        _mount(sys.argv[2])
    else:
        _enter(*sys.argv[2:])
    os._exit(0)
