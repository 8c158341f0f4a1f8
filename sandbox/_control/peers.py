"""Whether the process at the other end of a Unix socket is this user's, and outside every sandbox.

It must have our user, our PID namespace and our user namespace. A command of bubblewrap's, or in a container, has a
PID namespace of its own. A command under Landlock has none, but it has no_new_privs and a seccomp filter, and can
shed neither. So the peer must also be free of no_new_privs, or be restricted just as process 1 is, as everything
in a hardened container is.

Everything here reads only /proc, which does not wait.
"""

import errno
import os
import select
import socket
import struct
import sys

_SO_PEERPIDFD = 77
_CREDENTIALS = struct.Struct("=iII")  # struct ucred
_NAMESPACES = ("pid", "user")
_RESTRICTIONS = (b"NoNewPrivs", b"Seccomp", b"Seccomp_filters")


def trusted_pid(connection: socket.socket) -> int | None:
    """The peer's process id if it may pass. None if it may not, or if anything about it cannot be learnt."""
    if sys.platform != "linux":
        return None
    try:
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        pid, user, _ = _CREDENTIALS.unpack(credentials)
        # The pid is 0 if the peer is in a namespace that we cannot see into.
        if user != os.geteuid() or pid <= 0:
            return None
        if not (_shares_our_namespaces(pid) and _is_unconfined(pid)):
            return None
        # A command could connect, leave the socket to its child, and exit, in the hope that a program of the
        # host's gets its pid. If the process that connected is alive now, then what was read above was its own.
        if _has_exited(connection):
            return None
    except OSError:
        return None
    return int(pid)


def _shares_our_namespaces(pid: int) -> bool:
    ours = os.listdir("/proc/self/ns")  # A kernel may be built without a kind.
    kinds = [kind for kind in _NAMESPACES if kind in ours]
    return all(os.readlink(f"/proc/{pid}/ns/{kind}") == os.readlink(f"/proc/self/ns/{kind}") for kind in kinds)


def _is_unconfined(pid: int) -> bool:
    restrictions = _restrictions(pid)
    if restrictions.get(b"NoNewPrivs") == b"0":
        return True
    # Without the count of filters, one more could not be told from those that every process here has.
    return b"Seccomp_filters" in restrictions and restrictions == _restrictions(1)


def _restrictions(pid: int) -> dict[bytes, bytes]:
    """A process chooses its name, which is in this file too. The kernel escapes any line feed in it."""
    with open(f"/proc/{pid}/status", "rb") as file:
        lines = file.read().split(b"\n")
    fields = (line.partition(b":") for line in lines)
    return {name: value.strip() for name, _, value in fields if name in _RESTRICTIONS}


def _has_exited(connection: socket.socket) -> bool:
    try:
        pidfd = connection.getsockopt(socket.SOL_SOCKET, _SO_PEERPIDFD)
    except OSError as error:
        if error.errno == errno.ENOPROTOOPT:  # Linux can tell from 6.5.
            return False
        raise
    try:
        poller = select.poll()
        poller.register(pidfd, select.POLLIN)
        return bool(poller.poll(0))
    finally:
        os.close(pidfd)
