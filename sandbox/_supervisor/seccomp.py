"""The system calls that would lead around the boundary, and a filter that refuses them."""

import errno
import os
import socket
import stat
import struct

from . import kernel, landlock, metadata, scheduling

# The audit value of each architecture, and its column in NUMBERS.
ARCHITECTURES = {"x86_64": (0xC000003E, 0), "aarch64": (0xC00000B7, 1)}
NUMBERS: dict[str, tuple[int, int | None]] = {
    "open": (2, None), "ioctl": (16, 29), "shmget": (29, 194), "shmat": (30, 196), "shmctl": (31, 195),
    "socket": (41, 198), "socketpair": (53, 199), "clone": (56, 220), "semget": (64, 190), "semop": (65, 193),
    "semctl": (66, 191), "msgget": (68, 186), "msgsnd": (69, 189), "msgrcv": (70, 188), "msgctl": (71, 187),
    "truncate": (76, 45), "creat": (85, None), "chmod": (90, None), "fchmod": (91, 52), "chown": (92, None),
    "fchown": (93, 55), "lchown": (94, None), "syslog": (103, 116), "utime": (132, None), "mknod": (133, None),
    "setxattr": (188, 5), "lsetxattr": (189, 6), "fsetxattr": (190, 7), "removexattr": (197, 14),
    "lremovexattr": (198, 15), "fremovexattr": (199, 16), "semtimedop": (220, 192), "utimes": (235, None),
    "mq_open": (240, 180), "mq_unlink": (241, 181), "add_key": (248, 217), "request_key": (249, 218),
    "keyctl": (250, 219), "openat": (257, 56), "mknodat": (259, 33), "fchownat": (260, 54), "futimesat": (261, None),
    "fchmodat": (268, 53), "unshare": (272, 97), "utimensat": (280, 88), "perf_event_open": (298, 241),
    "seccomp": (317, 277), "bpf": (321, 280), "io_uring_setup": (425, 425), "clone3": (435, 435),
    "openat2": (437, 437), "fchmodat2": (452, 452), "setxattrat": (463, 463), "removexattrat": (466, 466),
    "file_setattr": (469, 469), "setpriority": (141, 140), "ioprio_set": (251, 30), "prlimit64": (302, 261),
    "sched_setaffinity": (203, 122), "sched_setattr": (314, 274), "sched_setparam": (142, 118),
    "sched_setscheduler": (144, 119),
}  # fmt: skip
_KERNEL_SERVICES = ("add_key", "request_key", "keyctl", "bpf", "perf_event_open", "syslog")
_HOST_IPC = [name for name in NUMBERS if name.startswith(("shm", "sem", "msg", "mq_"))]
_NEWEST_METADATA = ("setxattrat", "removexattrat", "file_setattr")  # programs fall back on the older calls
_MODE_ARGUMENT = {"chmod": 1, "fchmod": 1, "fchmodat": 2, "fchmodat2": 2, "creat": 1, "mknod": 1, "mknodat": 2}
_FLAGS_ARGUMENT = {"open": 1, "openat": 2}  # the mode comes next
# These change a file that is open only for reading: FS_IOC_SETFLAGS, FS_IOC_FSSETXATTR and both numbers of SETVERSION,
# as chattr uses, and FS_IOC_ENABLE_VERITY and FS_IOC_SET_ENCRYPTION_POLICY.
_SET_ATTRIBUTES = (0x40086602, 0x401C5820, 0x40087602, 0x40086604, 0x40806685, 0x800C6613)
_CREATES = 0o100 | 0o20000000  # O_CREAT, and O_TMPFILE's own bit
_NEW_USER_NAMESPACE, _X32, _TIOCSTI, _NETLINK = 0x10000000, 1 << 30, 0x5412, 16
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_ALLOW, _NOTIFY, _FAIL, _ALL = 0x7FFF0000, 0x7FC00000, 0x00050000, 0xFFFFFFFF
HAND_ON = -1  # in place of an error: the filter's listener answers

Program = list[tuple[int, int, int, int]]
# Where a 32-bit word of the arguments lies, a mask, some values, and whether the masked word must be among them.
Condition = tuple[int, int, tuple[int, ...], bool]


class Rule:
    """A call fails with `error` if all of the conditions hold."""

    def __init__(self, call: str, *conditions: Condition, error: int = errno.EPERM) -> None:
        self.call, self.conditions, self.error = call, conditions, error


def _is(argument: int, *values: int, mask: int = _ALL) -> Condition:
    return 16 + 8 * argument, mask, values, True


def _is_not(argument: int, *values: int, mask: int = _ALL) -> Condition:
    return 16 + 8 * argument, mask, values, False


def _has(argument: int, bits: int) -> Condition:
    return _is_not(argument, 0, mask=bits)


def rules(landlock_abi: int, network: bool, is_mediated: bool) -> list[Rule]:
    """`landlock_abi` is 0 where namespaces do the confining. The first rule that matches a call decides."""
    found = [
        # In a user namespace of its own a command could shed the mounts over protected paths.
        *(Rule(call, _has(0, _NEW_USER_NAMESPACE)) for call in ("unshare", "clone")),
        # What these do is out of a filter's sight. Programs fall back on the older calls.
        *(Rule(call, error=errno.ENOSYS) for call in ("clone3", "io_uring_setup")),
        Rule("ioctl", _is(1, _TIOCSTI)),
        *map(Rule, _KERNEL_SERVICES),
        # On the host, a set-user-ID program would be a way in for every user of the machine.
        *(Rule(call, _has(mode, stat.S_ISUID)) for call, mode in _MODE_ARGUMENT.items()),
        *(Rule(call, _has(at, _CREATES), _has(at + 1, stat.S_ISUID)) for call, at in _FLAGS_ARGUMENT.items()),
    ]
    if not _may_use_openat2(landlock_abi):
        found.append(Rule("openat2", error=errno.ENOSYS))
    families = (socket.AF_INET, socket.AF_INET6, _NETLINK)
    if not landlock_abi:
        return [*found, Rule("socket", _is_not(0, *families, socket.AF_UNIX), error=errno.EAFNOSUPPORT)]
    allowed = [*(families if network else ()), *([socket.AF_UNIX] if landlock_abi >= landlock.ABI_SOCKETS else ())]
    found.append(Rule("socket", _is_not(0, *allowed)) if allowed else Rule("socket"))
    if landlock_abi < landlock.ABI_SOCKETS:  # it does not govern connecting, which a datagram pair can do too
        found.append(Rule("socketpair", _is_not(1, socket.SOCK_STREAM, socket.SOCK_SEQPACKET, mask=0xF)))
    found += map(Rule, _HOST_IPC)
    if landlock_abi < landlock.ABI_TRUNCATE:
        found.append(Rule("truncate"))
        for call, at in _FLAGS_ARGUMENT.items():  # O_TRUNC empties a file even without write access
            found.append(Rule(call, _is(at, os.O_TRUNC, os.O_TRUNC | 3, mask=os.O_TRUNC | 3)))
    if is_mediated:
        # Nor does it govern metadata, and a filter sees no path. The keeper makes those changes; see `mediator`.
        found += (Rule(call, error=errno.ENOSYS) for call in _NEWEST_METADATA)
        found += (Rule(call, error=HAND_ON) for call in metadata.CALLS)
        found.append(Rule("ioctl", _is(1, *_SET_ATTRIBUTES)))
        # Nor the priority and limits of other processes. A process's own need no answer.
        found += (Rule(call, _is_not(0, 0), error=HAND_ON) for call in scheduling.BY_PROCESS)
        for call, (process, _) in scheduling.KINDS.items():
            found += (Rule(call, other, error=HAND_ON) for other in (_is_not(0, process), _is_not(1, 0)))
    return found


def _may_use_openat2(landlock_abi: int) -> bool:
    """Its flags and mode are out of a filter's sight, so it can make a set-user-ID file, but only an empty one.

    Without CAP_FSETID, which no sandbox has, whatever gives a file content takes that bit away. In older kernels
    `fallocate` does not on every file system, and an older Landlock lets O_TRUNC empty a file that is only readable.
    """
    return kernel.is_at_least(6, 1) and not 0 < landlock_abi < landlock.ABI_TRUNCATE


def number_of(call: str) -> int | None:
    return NUMBERS[call][ARCHITECTURES[os.uname().machine][1]]


def _fail(number: int) -> Program:
    return [(_RETURN, 0, 0, _NOTIFY if number == HAND_ON else _FAIL | number)]


def _compiled(rule: Rule, number: int) -> Program:
    """Built from the end, since each test that fails jumps past all that follows it."""
    program = _fail(rule.error)
    for offset, mask, values, wanted in reversed([(0, _ALL, (number,), True), *rule.conditions]):
        rest, tests = len(program), []
        for left, value in enumerate(reversed(values)):  # `left` tests come after this one
            if wanted:
                tests.append((_IF_EQUAL, left, 0 if left else rest, value))
            else:
                tests.append((_IF_EQUAL, left + rest, 0, value))
        masking = [] if mask == _ALL else [(_AND, 0, 0, mask)]
        program = [(_LOAD, 0, 0, offset), *masking, *reversed(tests), *program]
    return program


def assemble(chosen: list[Rule]) -> bytes:
    architecture, _ = ARCHITECTURES[os.uname().machine]
    # Another ABI, such as 32-bit x86, numbers its calls differently.
    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, architecture), *_fail(errno.ENOSYS)]
    program += [(_LOAD, 0, 0, 0), (_IF_AT_LEAST, 0, 1, _X32), *_fail(errno.ENOSYS)]
    for rule in chosen:
        if (number := number_of(rule.call)) is not None:
            program += _compiled(rule, number)
    program.append((_RETURN, 0, 0, _ALLOW))
    return b"".join(struct.pack("=HBBI", *instruction) for instruction in program)


def install(landlock_abi: int, network: bool, is_mediated: bool) -> int | None:
    """Returns the descriptor on which the calls arrive that are handed on, if there is one."""
    program = assemble(rules(landlock_abi, network, is_mediated))
    if is_mediated:
        try:
            return kernel.install_filter_with_listener(program, number_of("seccomp") or 0)
        except OSError as error:
            # A process can have only one listener, and an outer sandbox has it. With none, those calls all fail.
            if error.errno != errno.EBUSY:
                raise
    kernel.install_filter(program)
    return None
