"""Reads what a suspended process is about to run, and writes a line to its standard error.

Its memory is untrusted, and its other threads may change it after it has been read.
"""

import errno
import os
import struct

from . import frames, kernel, processes
from .listener import Notification

_PAGE_BYTES = 4096  # No mapping ends within one, on any architecture.
_POINTER = struct.Struct("=Q")
_PATH_MAX = 4096
_MAX_ARGUMENT_BYTES = 128 << 10  # The kernel takes no longer one.
_AT_FDCWD = -100
# These are the same on every architecture.
_PIDFD_OPEN = 434
_PIDFD_GETFD = 438
# Below these, a name leads to one file for the caller and to another for us.
_PER_PROCESS_DIRECTORIES = (b"/proc/", b"/dev/")


class Memory:
    """Arguments lie close together, so each page is read once."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._pages: dict[int, bytes] = {}

    def _rest_of_page(self, address: int) -> bytes:
        number, offset = divmod(address, _PAGE_BYTES)
        if number not in self._pages:
            if len(self._pages) * _PAGE_BYTES > frames.MAX_EXEC_BYTES:
                self._pages.clear()  # The caller could give each argument a page of its own.
            try:
                self._pages[number] = os.pread(self._fd, _PAGE_BYTES, number * _PAGE_BYTES)
            except (OSError, OverflowError):
                self._pages[number] = b""
        rest = self._pages[number][offset:]
        if not rest:
            raise OSError(errno.EFAULT, "an address that is not mapped")
        return rest

    def pointer(self, address: int) -> int:
        data = self._rest_of_page(address)
        if len(data) < _POINTER.size:
            data += self._rest_of_page(address + len(data))
        value: int = _POINTER.unpack_from(data)[0]
        return value

    def string(self, address: int, limit: int, error_if_longer: int) -> bytes:
        string = b""
        while len(string) < limit:
            piece, terminator, _ = self._rest_of_page(address + len(string)).partition(b"\0")
            string += piece
            if terminator:
                return string
        raise OSError(error_if_longer, "a string that is too long")


class Exec:
    """A call of execve or execveat."""

    def __init__(self, cwd: bytes, program: bytes, argv: list[bytes], flags: int) -> None:
        self.cwd = cwd
        self.program = program
        self.argv = argv
        self.flags = flags  # Those of `frames` for an exec.


def read_exec(notification: Notification, call: str) -> Exec:
    """Raises the OSError with which the kernel would fail the call, where that is certain."""
    proc_directory = notification.open_proc_directory()
    try:
        memory = os.open("mem", os.O_RDONLY, dir_fd=proc_directory)
        try:
            return _read_arguments(Memory(memory), proc_directory, call, notification.registers)
        finally:
            os.close(memory)
    finally:
        os.close(proc_directory)


def _read_arguments(memory: Memory, proc_directory: int, call: str, registers: list[int]) -> Exec:
    start = b"cwd"  # The entry in /proc from which a relative path leads.
    if call == "execveat":
        descriptor, *registers = registers
        descriptor &= 0xFFFFFFFF  # The kernel reads it as 32 bits.
        if descriptor != _AT_FDCWD & 0xFFFFFFFF:
            start = b"fd/%d" % descriptor

    program = memory.string(registers[0], _PATH_MAX, errno.ENAMETOOLONG)
    if program:
        _require_existing(program, start, proc_directory)
    else:  # The descriptor is that of the program itself.
        program = os.readlink(start, dir_fd=proc_directory)
    argv, is_whole = _read_argv(memory, registers[1])
    cwd = os.readlink(b"cwd", dir_fd=proc_directory)
    return Exec(cwd, program, argv, 0 if is_whole else frames.EXEC_CUT_SHORT)


def _require_existing(program: bytes, start: bytes, proc_directory: int) -> None:
    """A search of PATH tries each directory in turn. Only the try that finds something is a command."""
    if program.startswith(_PER_PROCESS_DIRECTORIES):
        return
    if program.startswith(b"/"):
        start = b"root"
    try:
        os.lstat(start + b"/" + program, dir_fd=proc_directory)
    except (FileNotFoundError, NotADirectoryError):
        raise
    except OSError:
        return  # The caller may see more than we do.


def _read_argv(memory: Memory, address: int) -> tuple[list[bytes], bool]:
    """Also returns whether that is all. No argument is cut in two, which could hide a secret from redaction."""
    argv: list[bytes] = []
    if not address:
        return argv, True
    size = 0
    while pointer := memory.pointer(address + len(argv) * _POINTER.size):
        argument = memory.string(pointer, _MAX_ARGUMENT_BYTES, errno.E2BIG)
        size += len(argument) + 1
        if size > frames.MAX_EXEC_BYTES:
            return argv, False
        argv.append(argument)
    return argv, True


def write_to_stderr(notification: Notification, line: bytes, is_confined: bool) -> None:
    """It blocks for as long as the caller's own write would. Raises OSError if the line cannot be written."""
    try:
        stderr = _copy_stderr(notification)
    except OSError:  # Docker's own filter refuses that.
        stderr = _reopen_stderr(notification, is_confined)
    try:
        os.write(stderr, line)
    finally:
        os.close(stderr)


def _copy_stderr(notification: Notification) -> int:
    """The very descriptor, so that we can do no more with it than the caller can."""
    pidfd = kernel.call("syscall", _PIDFD_OPEN, processes.process_of(notification.thread), 0)
    try:
        if not notification.is_waiting():
            raise ProcessLookupError
        return kernel.call("syscall", _PIDFD_GETFD, pidfd, 2, 0)
    finally:
        os.close(pidfd)


def _reopen_stderr(notification: Notification, is_confined: bool) -> int:
    proc_directory = notification.open_proc_directory()
    try:
        handle = os.open("fd/2", os.O_PATH, dir_fd=proc_directory)
    finally:
        os.close(proc_directory)
    try:
        path = f"/proc/self/fd/{handle}"
        # The caller may have put a file there that it can only read, to have us write to it.
        if not (is_confined or os.readlink(path).startswith("pipe:")):
            raise PermissionError
        return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY)
    finally:
        os.close(handle)
