"""The few Linux calls that Python does not wrap."""

import ctypes
import os
import signal
import sys

LINUX = sys.platform == "linux"
# `pkill python` and `kill 0` are everyday commands, and should not end the sandbox.
SHRUGGED_OFF = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)

_libc = ctypes.CDLL(None, use_errno=True)
_PDEATHSIG, _DUMPABLE, _NAME, _SECCOMP, _SUBREAPER, _NO_NEW_PRIVS = 1, 4, 15, 22, 36, 38
_SET_FILTER, _NEW_LISTENER, _WAIT_KILLABLE = 1, 8, 32


def call(function: str, *arguments: int | bytes | None) -> int:
    result: int = getattr(_libc, function)(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")
    return result


def _prctl(option: int, first: int | bytes, second: int | bytes = 0) -> None:
    if LINUX:
        call("prctl", option, first, second, 0, 0)


def shield() -> None:
    """Close /proc and ptrace as ways into this process and its forks, for processes of the same user too."""
    _prctl(_DUMPABLE, 0)
    _prctl(_NAME, b"sandbox")
    for number in SHRUGGED_OFF:
        signal.signal(number, signal.SIG_IGN)


def adopt_orphans() -> None:
    _prctl(_SUBREAPER, 1)


def die_with_parent() -> None:
    """Only for a parent with one thread: the signal comes when the thread that forked us ends."""
    _prctl(_PDEATHSIG, signal.SIGKILL)


def forbid_new_privileges() -> None:
    _prctl(_NO_NEW_PRIVS, 1)


def drop_capabilities() -> None:
    """With no new privileges, an empty permitted set stays empty even when root runs a program."""
    call("capset", (0x20080522).to_bytes(4, sys.byteorder) + bytes(4), bytes(24))


def use_files_as(uid: int, gid: int) -> None:
    """For this thread alone, as `drop_capabilities` is, but that the whole process leaves its further groups."""
    os.setgroups([])
    call("setfsgid", gid)
    call("setfsuid", uid)
    _prctl(_DUMPABLE, 0)  # a change of user resets it


def is_at_least(major: int, minor: int) -> bool:
    """Whether Linux is this version or a later one."""
    numbers = os.uname().release.replace("-", ".").split(".")[:2]
    return all(each.isdecimal() for each in numbers) and tuple(map(int, numbers)) >= (major, minor)


def install_filter(program: bytes) -> None:
    instructions = ctypes.create_string_buffer(program, len(program))
    _prctl(_SECCOMP, 2, _header(instructions))


def install_filter_with_listener(program: bytes, seccomp_call: int) -> int:
    """Returns the descriptor on which the calls arrive that the filter hands on."""
    instructions = ctypes.create_string_buffer(program, len(program))
    # Without the second flag, a signal could have a call repeated that has been carried out.
    flags = _NEW_LISTENER | (_WAIT_KILLABLE if is_at_least(5, 19) else 0)
    return call("syscall", seccomp_call, _SET_FILTER, flags, _header(instructions))


def _header(instructions: "ctypes.Array[ctypes.c_char]") -> bytes:
    return bytes((ctypes.c_ulong * 2)(len(instructions) // 8, ctypes.addressof(instructions)))
