"""The few Linux calls that Python does not wrap. Constants have the names of the kernel's headers."""

import ctypes
import os
import signal
import sys

LINUX = sys.platform == "linux"
# `pkill python` and `kill 0` are everyday commands, and should not end the sandbox.
IGNORED_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)

_PR_SET_PDEATHSIG = 1
PR_SET_DUMPABLE = 4
_PR_SET_NAME = 15
_PR_SET_SECCOMP = 22
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_NO_NEW_PRIVS = 38
_SECCOMP_MODE_FILTER = 2
_SECCOMP_SET_MODE_FILTER = 1
_SECCOMP_FILTER_FLAG_NEW_LISTENER = 8
_SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV = 32
_LINUX_CAPABILITY_VERSION_3 = 0x20080522
_BPF_INSTRUCTION_BYTES = 8
_SETRESUID_AND_SETRESGID = {"x86_64": (117, 119), "aarch64": (147, 149)}

_libc = ctypes.CDLL(None, use_errno=True)


def call(function: str, *arguments: int | str | bytes | None) -> int:
    """Call a function of the C library, and raise OSError if it fails."""
    result: int = getattr(_libc, function)(*map(_as_c_value, arguments))
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), function)
    return result


def _as_c_value(argument: int | str | bytes | None) -> object:
    if isinstance(argument, str):
        return os.fsencode(argument)
    if isinstance(argument, int):
        # By default ctypes passes a 32-bit int, which would leave half of the register undefined.
        return ctypes.c_long(argument)
    return argument


def _prctl(option: int, first: int | bytes, second: int | bytes = 0) -> None:
    if LINUX:
        call("prctl", option, first, second, 0, 0)


def shield() -> None:
    """Protect this process and its forks from commands, although those run as the same user.

    A process that is not dumpable cannot be traced, nor its memory and descriptors opened through /proc.
    The new name and the ignored signals keep a careless `pkill` from ending it.
    """
    _prctl(PR_SET_DUMPABLE, 0)
    set_name(b"sandbox")
    for number in IGNORED_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def close_all_but(kept: set[int]) -> None:
    for fd in map(int, os.listdir("/proc/self/fd")):
        if fd not in kept:
            os.closerange(fd, fd + 1)  # Unlike `close`, it passes over the listing's own, which is closed already.


def set_name(name: bytes) -> None:
    _prctl(_PR_SET_NAME, name)


def become_subreaper() -> None:
    """Orphans among this process's descendants become its children, instead of those of process 1."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    """Only for a parent with one thread: the signal comes when the thread that forked us ends."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def forbid_new_privileges() -> None:
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)


def drop_capabilities(kept: int = 0) -> None:
    """For the calling thread. With no new privileges, they stay gone even when root runs a program.

    `kept` has a bit for each of the first 32 that stays effective and permitted.
    """
    this_thread = bytes(4)
    header = _LINUX_CAPABILITY_VERSION_3.to_bytes(4, sys.byteorder) + this_thread
    # The effective, permitted and inheritable sets of the first 32, and then those of the others.
    sets = 2 * kept.to_bytes(4, sys.byteorder) + bytes(16)
    call("capset", header, sets)


def set_real_ids(uid: int, gid: int) -> None:
    """For the calling thread. The C library's functions would change every thread."""
    setresuid, setresgid = _SETRESUID_AND_SETRESGID[os.uname().machine]
    unchanged = -1
    call("syscall", setresgid, gid, unchanged, unchanged)
    call("syscall", setresuid, uid, unchanged, unchanged)


def use_files_as(uid: int, gid: int) -> None:
    """Have the calling thread access files as this user. The whole process leaves its supplementary groups."""
    os.setgroups([])
    call("setfsgid", gid)
    call("setfsuid", uid)
    _prctl(PR_SET_DUMPABLE, 0)  # A change of user resets it.


def is_at_least(major: int, minor: int) -> bool:
    """Whether Linux is this version or a later one. A release that cannot be parsed counts as old."""
    numbers = os.uname().release.replace("-", ".").split(".")[:2]
    if not all(each.isdecimal() for each in numbers):
        return False
    return tuple(map(int, numbers)) >= (major, minor)


def install_filter(program: bytes) -> None:
    instructions = ctypes.create_string_buffer(program, len(program))
    _prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, _sock_fprog(instructions))


def install_filter_with_listener(program: bytes, seccomp_call: int) -> int:
    """Returns the descriptor on which the filter's notifications arrive."""
    instructions = ctypes.create_string_buffer(program, len(program))
    flags = _SECCOMP_FILTER_FLAG_NEW_LISTENER
    if is_at_least(5, 19):
        # Without this, a signal could restart a call that the listener has already carried out.
        flags |= _SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV
    return call("syscall", seccomp_call, _SECCOMP_SET_MODE_FILTER, flags, _sock_fprog(instructions))


def _sock_fprog(instructions: "ctypes.Array[ctypes.c_char]") -> bytes:
    """A count and a pointer. The caller must keep `instructions` alive for as long as this is used."""
    count = len(instructions) // _BPF_INSTRUCTION_BYTES
    two_words = ctypes.c_ulong * 2
    return bytes(two_words(count, ctypes.addressof(instructions)))
