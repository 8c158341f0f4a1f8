"""Lets any process listen on ports below 1024 in one sandbox's network namespace, so that the supervisor can.

A program of its own, since only a process with one thread can join a user namespace. Its standard input is the
network namespace.
"""

import ctypes
import fcntl

_NETWORK_NAMESPACE = 0  # Standard input.
_NS_GET_USERNS = 0xB701


def _main() -> None:
    libc = ctypes.CDLL(None)
    # Joining the user namespace that owns it gives the capability to join it, and to change its settings.
    owner = fcntl.ioctl(_NETWORK_NAMESPACE, _NS_GET_USERNS)
    if libc.setns(owner, 0) != 0 or libc.setns(_NETWORK_NAMESPACE, 0) != 0:
        return  # The setting below would be the host's own.
    with open("/proc/sys/net/ipv4/ip_unprivileged_port_start", "w") as setting:
        setting.write("0")


if __name__ == "__main__":
    _main()
