"""Lets any process listen on ports below 1024 in one sandbox's network namespace, so that the supervisor can.

A program of its own, since only a process with one thread can join a user namespace. Its standard input is the
network namespace.
"""

import ctypes
import fcntl

_OWNING_USER_NAMESPACE = 0xB701

if __name__ == "__main__":
    libc = ctypes.CDLL(None)
    if libc.setns(fcntl.ioctl(0, _OWNING_USER_NAMESPACE), 0) == 0 and libc.setns(0, 0) == 0:
        with open("/proc/sys/net/ipv4/ip_unprivileged_port_start", "w") as setting:
            setting.write("0")
