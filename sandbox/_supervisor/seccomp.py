"""The system calls that would lead around the boundary, and a filter that refuses them."""

import errno
import os
import socket
import struct

from . import kernel, landlock

# The audit value of each architecture, and its column in _NUMBERS.
ARCHITECTURES = {"x86_64": (0xC000003E, 0), "aarch64": (0xC00000B7, 1)}
_NUMBERS: dict[str, tuple[int, int | None]] = {
    "open": (2, None), "ioctl": (16, 29), "shmget": (29, 194), "shmat": (30, 196), "shmctl": (31, 195),
    "socket": (41, 198), "socketpair": (53, 199), "clone": (56, 220), "semget": (64, 190), "semop": (65, 193),
    "semctl": (66, 191), "msgget": (68, 186), "msgsnd": (69, 189), "msgrcv": (70, 188), "msgctl": (71, 187),
    "truncate": (76, 45), "chmod": (90, None), "fchmod": (91, 52), "syslog": (103, 116), "semtimedop": (220, 192),
    "mq_open": (240, 180), "mq_unlink": (241, 181), "add_key": (248, 217), "request_key": (249, 218),
    "keyctl": (250, 219), "openat": (257, 56), "fchmodat": (268, 53), "unshare": (272, 97),
    "perf_event_open": (298, 241), "bpf": (321, 280), "io_uring_setup": (425, 425), "clone3": (435, 435),
    "openat2": (437, 437), "fchmodat2": (452, 452),
}  # fmt: skip
_HOST_IPC = [name for name in _NUMBERS if name.startswith(("shm", "sem", "msg", "mq_"))]
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_ALLOW, _FAIL = 0x7FFF0000, 0x00050000
_ALL, _NEW_USER_NAMESPACE, _SET_USER_ID, _X32, _TIOCSTI, _NETLINK = 0xFFFFFFFF, 0x10000000, 0o4000, 1 << 30, 0x5412, 16

Program = list[tuple[int, int, int, int]]


def _fail(number: int) -> Program:
    return [(_RETURN, 0, 0, _FAIL | number)]


def _match(argument: int, mask: int, values: list[int], *, allow: bool, error: int = errno.EPERM) -> Program:
    """Allow only, or refuse only, the calls whose masked argument is one of `values`."""
    outcomes = [(_RETURN, 0, 0, _FAIL | error), (_RETURN, 0, 0, _ALLOW)]
    tests = [(_IF_EQUAL, len(values) - index, 0, value) for index, value in enumerate(values)]
    return [(_LOAD, 0, 0, 16 + 8 * argument), (_AND, 0, 0, mask), *tests, *(outcomes if allow else outcomes[::-1])]


def _rules(landlock_abi: int, network: bool) -> dict[str, Program]:
    """`landlock_abi` is 0 where namespaces do the confining."""
    # In a user namespace of its own a command could shed the mounts over protected paths.
    no_user_namespace = _match(0, _NEW_USER_NAMESPACE, [0], allow=True)
    families: list[int] = [socket.AF_INET, socket.AF_INET6, _NETLINK]
    rules = {
        "unshare": no_user_namespace,
        "clone": no_user_namespace,
        "clone3": _fail(errno.ENOSYS),  # its flags are out of a filter's sight; libc falls back on clone
        "io_uring_setup": _fail(errno.ENOSYS),  # it opens files and sockets unseen
        "ioctl": _match(1, _ALL, [_TIOCSTI], allow=False),
        "socket": _match(0, _ALL, [*families, socket.AF_UNIX], allow=True, error=errno.EAFNOSUPPORT),
    } | dict.fromkeys(("add_key", "request_key", "keyctl", "bpf", "perf_event_open", "syslog"), _fail(errno.EPERM))
    if not landlock_abi:
        return rules
    # Landlock does not govern connecting to a Unix socket, which a datagram pair can do too.
    rules["socket"] = _match(0, _ALL, families if network else [], allow=True)
    rules["socketpair"] = _match(1, 0xF, [socket.SOCK_STREAM, socket.SOCK_SEQPACKET], allow=True)
    rules |= dict.fromkeys(_HOST_IPC, _fail(errno.EPERM))
    # Nor does it govern modes, and a set-user-ID program would be a way in for every user of the machine.
    for name, argument in (("chmod", 1), ("fchmod", 1), ("fchmodat", 2), ("fchmodat2", 2)):
        rules[name] = _match(argument, _SET_USER_ID, [0], allow=True)
    if landlock_abi < landlock.ABI_TRUNCATE:
        rules |= {"truncate": _fail(errno.EPERM), "openat2": _fail(errno.ENOSYS)}
        for name, argument in (("open", 1), ("openat", 2)):  # O_TRUNC empties a file even without write access
            rules[name] = _match(argument, os.O_TRUNC | 3, [os.O_TRUNC, os.O_TRUNC | 3], allow=False)
    return rules


def install(landlock_abi: int, network: bool) -> None:
    architecture, column = ARCHITECTURES[os.uname().machine]
    # Another ABI, such as 32-bit x86, numbers its calls differently.
    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, architecture), *_fail(errno.ENOSYS)]
    program += [(_LOAD, 0, 0, 0), (_IF_AT_LEAST, 0, 1, _X32), *_fail(errno.ENOSYS)]
    for name, rule in _rules(landlock_abi, network).items():
        if (number := _NUMBERS[name][column]) is not None:
            program += [(_IF_EQUAL, 0, len(rule), number), *rule]
    program.append((_RETURN, 0, 0, _ALLOW))
    kernel.install_filter(b"".join(struct.pack("=HBBI", *instruction) for instruction in program))
