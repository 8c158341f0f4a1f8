"""The system calls that would lead out of the sandbox, and a seccomp filter that refuses them.

`rules` decides, as a pure function of the settings and the kernel's version. `assemble` turns rules into
classic BPF. A filter sees a call's number and its six arguments, but not the memory that they point to.
"""

import errno
import os
import socket
import stat
import struct

from . import kernel, landlock, metadata, scheduling

# For each architecture, its AUDIT_ARCH value and its column in NUMBERS.
ARCHITECTURES = {"x86_64": (0xC000003E, 0), "aarch64": (0xC00000B7, 1)}
# The number of each call on x86-64 and on ARM64, which lacks some of the old ones.
NUMBERS: dict[str, tuple[int, int | None]] = {
    "open": (2, None),
    "ioctl": (16, 29),
    "shmget": (29, 194),
    "shmat": (30, 196),
    "shmctl": (31, 195),
    "socket": (41, 198),
    "socketpair": (53, 199),
    "clone": (56, 220),
    "execve": (59, 221),
    "semget": (64, 190),
    "semop": (65, 193),
    "semctl": (66, 191),
    "msgget": (68, 186),
    "msgsnd": (69, 189),
    "msgrcv": (70, 188),
    "msgctl": (71, 187),
    "truncate": (76, 45),
    "creat": (85, None),
    "chmod": (90, None),
    "fchmod": (91, 52),
    "chown": (92, None),
    "fchown": (93, 55),
    "lchown": (94, None),
    "syslog": (103, 116),
    "setuid": (105, 146),
    "setgid": (106, 144),
    "setreuid": (113, 145),
    "setregid": (114, 143),
    "setgroups": (116, 159),
    "setresuid": (117, 147),
    "setresgid": (119, 149),
    "utime": (132, None),
    "mknod": (133, None),
    "setpriority": (141, 140),
    "sched_setparam": (142, 118),
    "sched_setscheduler": (144, 119),
    "prctl": (157, 167),
    "setxattr": (188, 5),
    "lsetxattr": (189, 6),
    "fsetxattr": (190, 7),
    "removexattr": (197, 14),
    "lremovexattr": (198, 15),
    "fremovexattr": (199, 16),
    "sched_setaffinity": (203, 122),
    "semtimedop": (220, 192),
    "utimes": (235, None),
    "mq_open": (240, 180),
    "mq_unlink": (241, 181),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "ioprio_set": (251, 30),
    "openat": (257, 56),
    "mknodat": (259, 33),
    "fchownat": (260, 54),
    "futimesat": (261, None),
    "fchmodat": (268, 53),
    "unshare": (272, 97),
    "utimensat": (280, 88),
    "perf_event_open": (298, 241),
    "prlimit64": (302, 261),
    "sched_setattr": (314, 274),
    "seccomp": (317, 277),
    "bpf": (321, 280),
    "execveat": (322, 281),
    "io_uring_setup": (425, 425),
    "clone3": (435, 435),
    "openat2": (437, 437),
    "fchmodat2": (452, 452),
    "setxattrat": (463, 463),
    "removexattrat": (466, 466),
    "file_setattr": (469, 469),
}

EXEC_CALLS = ("execve", "execveat")
# These reach state that the whole machine shares, or large parts of the kernel that commands do not need.
_KERNEL_SERVICES = ("add_key", "request_key", "keyctl", "bpf", "perf_event_open", "syslog")
_IPC_CALLS = [name for name in NUMBERS if name.startswith(("shm", "sem", "msg", "mq_"))]
_NEWEST_METADATA_CALLS = ("setxattrat", "removexattrat", "file_setattr")
# Which argument holds the mode.
_MODE_ARGUMENT = {"chmod": 1, "fchmod": 1, "fchmodat": 2, "fchmodat2": 2, "creat": 1, "mknod": 1, "mknodat": 2}
# Which argument holds the flags. The mode is the next.
_FLAGS_ARGUMENT = {"open": 1, "openat": 2}
# These change a file even through a descriptor that is open only for reading.
_ATTRIBUTE_IOCTLS = (
    0x40086602,  # FS_IOC_SETFLAGS
    0x401C5820,  # FS_IOC_FSSETXATTR
    0x40087602,  # FS_IOC_SETVERSION
    0x40086604,  # EXT4_IOC_SETVERSION
    0x40806685,  # FS_IOC_ENABLE_VERITY
    0x800C6613,  # FS_IOC_SET_ENCRYPTION_POLICY
)

_O_CREAT = 0o100
_O_TMPFILE = 0o20000000  # Its own bit, without the O_DIRECTORY that goes with it.
_O_ACCMODE = 3
_CLONE_NEWUSER = 0x10000000
_TIOCSTI = 0x5412
_AF_NETLINK = 16
_SOCK_TYPE_MASK = 0xF
_NETWORK_FAMILIES = (socket.AF_INET, socket.AF_INET6, _AF_NETLINK)
_X32_SYSCALL_BIT = 1 << 30

# BPF's operations.
_LOAD = 0x20
_AND = 0x54
_JUMP_IF_EQUAL = 0x15
_JUMP_IF_AT_LEAST = 0x35
_RETURN = 0x06
# What a filter returns.
_RET_ALLOW = 0x7FFF0000
_RET_USER_NOTIF = 0x7FC00000
_RET_ERRNO = 0x00050000
# Offsets in `struct seccomp_data`.
_NUMBER_OFFSET = 0
_ARCHITECTURE_OFFSET = 4
_ARGUMENTS_OFFSET = 16
_ALL_BITS = 0xFFFFFFFF

NOTIFY = -1  # In place of a rule's errno: the filter's listener answers the call. See `mediator`.

# The operation, how many instructions to skip if its test holds and if it fails, and its operand.
Instruction = tuple[int, int, int, int]
# The offset of a 32-bit word, a mask, some values, and whether the masked word must be among them or must not.
Condition = tuple[int, int, tuple[int, ...], bool]


class Rule:
    """A call fails with `error` if all of the conditions hold."""

    def __init__(self, call: str, *conditions: Condition, error: int = errno.EPERM) -> None:
        self.call = call
        self.conditions = conditions
        self.error = error


def _offset_of(argument: int) -> int:
    """Of its low half. The kernel ignores the high half of what is tested here, so a command could set it."""
    return _ARGUMENTS_OFFSET + 8 * argument


def _is(argument: int, *values: int, mask: int = _ALL_BITS) -> Condition:
    return _offset_of(argument), mask, values, True


def _is_not(argument: int, *values: int, mask: int = _ALL_BITS) -> Condition:
    return _offset_of(argument), mask, values, False


def _has_any_bit(argument: int, bits: int) -> Condition:
    return _is_not(argument, 0, mask=bits)


def rules(landlock_abi: int, network: bool, is_mediated: bool, set_id_bits: int = stat.S_ISUID) -> list[Rule]:
    """`landlock_abi` is 0 where namespaces do the confining. The first rule that matches a call decides."""
    found = _common_rules(set_id_bits)
    if not _may_use_openat2(landlock_abi):
        found.append(Rule("openat2", error=errno.ENOSYS))
    if not landlock_abi:
        # A network namespace does not contain every family. AF_VSOCK, for one, reaches the hypervisor.
        is_unusual = _is_not(0, *_NETWORK_FAMILIES, socket.AF_UNIX)
        found.append(Rule("socket", is_unusual, error=errno.EAFNOSUPPORT))
        return found
    found += _socket_rules_under_landlock(landlock_abi, network)
    # With no IPC namespace, these would reach the shared memory and the queues of the host's programs.
    found += [Rule(call) for call in _IPC_CALLS]
    if landlock_abi < landlock.ABI_TRUNCATE:
        found += _truncation_rules()
    if is_mediated:
        found += _metadata_rules()
        found += _scheduling_rules()
    return found


def _common_rules(set_id_bits: int) -> list[Rule]:
    found = [
        # In a user namespace of its own, a command could shed the mounts over protected paths.
        Rule("unshare", _has_any_bit(0, _CLONE_NEWUSER)),
        Rule("clone", _has_any_bit(0, _CLONE_NEWUSER)),
        # A filter cannot see what these do. On ENOSYS, programs fall back on the older calls.
        Rule("clone3", error=errno.ENOSYS),
        Rule("io_uring_setup", error=errno.ENOSYS),
        # This would type into a terminal, for whoever reads it next.
        Rule("ioctl", _is(1, _TIOCSTI)),
    ]
    found += [Rule(call) for call in _KERNEL_SERVICES]
    # On the host, a set-user-ID program in the workspace would be a way in for every user of the machine.
    for call, mode in _MODE_ARGUMENT.items():
        found.append(Rule(call, _has_any_bit(mode, set_id_bits)))
    for call, flags in _FLAGS_ARGUMENT.items():
        creates = _has_any_bit(flags, _O_CREAT | _O_TMPFILE)
        found.append(Rule(call, creates, _has_any_bit(flags + 1, set_id_bits)))
    return found


def _socket_rules_under_landlock(landlock_abi: int, network: bool) -> list[Rule]:
    """Commands share the host's network namespace, so what they must not reach they get no socket for."""
    governs_unix_sockets = landlock_abi >= landlock.ABI_SOCKETS
    families: list[int] = []
    if network:
        families += _NETWORK_FAMILIES
    if governs_unix_sockets:
        families.append(socket.AF_UNIX)

    found = []
    if families:
        found.append(Rule("socket", _is_not(0, *families)))
    else:
        found.append(Rule("socket"))
    if not governs_unix_sockets:
        # One of a pair of datagram sockets can be connected anew, to any socket of the host.
        can_reconnect = _is_not(1, socket.SOCK_STREAM, socket.SOCK_SEQPACKET, mask=_SOCK_TYPE_MASK)
        found.append(Rule("socketpair", can_reconnect))
    return found


def _truncation_rules() -> list[Rule]:
    """For a Landlock that would let a command empty any file that it can name or read."""
    found = [Rule("truncate")]
    for call, flags in _FLAGS_ARGUMENT.items():
        # Neither access mode 0 (O_RDONLY) nor 3 asks Landlock for the right to write.
        truncates_without_writing = _is(flags, os.O_TRUNC, os.O_TRUNC | _O_ACCMODE, mask=os.O_TRUNC | _O_ACCMODE)
        found.append(Rule(call, truncates_without_writing))
    return found


def _metadata_rules() -> list[Rule]:
    """Landlock does not govern modes, owners, times and attributes, and a filter sees no path."""
    # On ENOSYS, programs fall back on the older calls, which the mediator knows.
    found = [Rule(call, error=errno.ENOSYS) for call in _NEWEST_METADATA_CALLS]
    found += [Rule(call, error=NOTIFY) for call in metadata.CALLS]
    found.append(Rule("ioctl", _is(1, *_ATTRIBUTE_IOCTLS)))
    return found


def _scheduling_rules() -> list[Rule]:
    """Landlock does not govern other processes' priority and limits. Target 0 is the caller, and may pass."""
    found = [Rule(call, _is_not(0, 0), error=NOTIFY) for call in scheduling.CALLS_BY_PROCESS]
    for call, (process_kind, _) in scheduling.TARGET_KINDS.items():
        found.append(Rule(call, _is_not(0, process_kind), error=NOTIFY))
        found.append(Rule(call, _is_not(1, 0), error=NOTIFY))
    return found


def _may_use_openat2(landlock_abi: int) -> bool:
    """A filter cannot see its flags and mode, so it can make a set-user-ID file, though only an empty one.

    Without CAP_FSETID, which no sandbox with this filter has, whatever gives a file content takes that bit away.
    But before Linux 6.1, `fallocate` did not do so on every file system. And under an old Landlock, the call
    would get around `_truncation_rules`.
    """
    if 0 < landlock_abi < landlock.ABI_TRUNCATE:
        return False
    return kernel.is_at_least(6, 1)


def number_of(call: str) -> int | None:
    """None if this architecture has no such call."""
    _, column = ARCHITECTURES[os.uname().machine]
    return NUMBERS[call][column]


def _refusal(error: int) -> Instruction:
    if error == NOTIFY:
        return (_RETURN, 0, 0, _RET_USER_NOTIF)
    return (_RETURN, 0, 0, _RET_ERRNO | error)


def _compile_condition(condition: Condition, rest_of_rule: int) -> list[Instruction]:
    """If the condition holds, these run on into what follows. If not, they skip `rest_of_rule` instructions."""
    offset, mask, values, must_be_among = condition
    program = [(_LOAD, 0, 0, offset)]
    if mask != _ALL_BITS:
        program.append((_AND, 0, 0, mask))
    for index, value in enumerate(values):
        tests_left = len(values) - index - 1
        if not must_be_among:  # One match makes it fail.
            program.append((_JUMP_IF_EQUAL, tests_left + rest_of_rule, 0, value))
        elif tests_left:  # One match makes it hold.
            program.append((_JUMP_IF_EQUAL, tests_left, 0, value))
        else:  # This is the last chance to match.
            program.append((_JUMP_IF_EQUAL, 0, rest_of_rule, value))
    return program


def _compile_rule(rule: Rule, number: int) -> list[Instruction]:
    """It is built from the end, since each condition must know how much follows it."""
    is_this_call = (_NUMBER_OFFSET, _ALL_BITS, (number,), True)
    program = [_refusal(rule.error)]
    for condition in reversed([is_this_call, *rule.conditions]):
        program = _compile_condition(condition, len(program)) + program
    return program


def assemble(chosen: list[Rule]) -> bytes:
    architecture, _ = ARCHITECTURES[os.uname().machine]
    # Another ABI, such as 32-bit x86 or x32, numbers its calls differently, and would pass every rule.
    program = [
        (_LOAD, 0, 0, _ARCHITECTURE_OFFSET),
        (_JUMP_IF_EQUAL, 1, 0, architecture),
        _refusal(errno.ENOSYS),
        (_LOAD, 0, 0, _NUMBER_OFFSET),
        (_JUMP_IF_AT_LEAST, 0, 1, _X32_SYSCALL_BIT),
        _refusal(errno.ENOSYS),
    ]
    for rule in chosen:
        number = number_of(rule.call)
        if number is not None:
            program += _compile_rule(rule, number)
    program.append((_RETURN, 0, 0, _RET_ALLOW))
    return b"".join(struct.pack("=HBBI", *instruction) for instruction in program)


def exec_rules() -> list[Rule]:
    """What `execs` must see: each exec, and each process that would make its memory unreadable."""
    found = [Rule(call, error=NOTIFY) for call in EXEC_CALLS]
    found.append(Rule("prctl", _is(0, kernel.PR_SET_DUMPABLE), _is(1, 0), error=NOTIFY))
    return found


def install(landlock_abi: int, network: bool, is_mediated: bool, watches_execs: bool, set_id_bits: int) -> int | None:
    """Returns the descriptor on which the filter's notifications arrive, if there is one."""
    chosen = rules(landlock_abi, network, is_mediated, set_id_bits)
    if is_mediated or watches_execs:
        seccomp_call = number_of("seccomp")
        assert seccomp_call is not None
        program = assemble(chosen + exec_rules() if watches_execs else chosen)
        try:
            return kernel.install_filter_with_listener(program, seccomp_call)
        except OSError as error:
            # A process can have only one listener, and EBUSY means that an outer sandbox has it. gVisor
            # has no listeners at all. The filter is then installed with none, and with no rule for execs.
            # The kernel fails each other call that it would notify of.
            has_no_listeners = error.errno == errno.EINVAL and not is_mediated
            if error.errno != errno.EBUSY and not has_no_listeners:
                raise
    kernel.install_filter(assemble(chosen))
    return None
