"""Changes modes, owners, times and attributes for commands under Landlock, and only where they may write.

The mediator copies the call's arguments, opens the file that they name, checks where that very file lies,
and makes the change through the descriptor. The command's own call never goes on. So it gains nothing by
rewriting the path in its memory, or by swapping a link, after the check.
"""

import errno
import os
import stat
import struct

from . import kernel

_AT_FDCWD = -100
_AT_SYMLINK_NOFOLLOW = 0x100
_AT_EMPTY_PATH = 0x1000
_OPENAT2 = 437  # The same on every architecture.
_RESOLVE_NO_MAGICLINKS = 2
# The kernel's own limits, which also bound what a caller can make the mediator read.
_PATH_MAX = 4096
_XATTR_SIZE_MAX = 1 << 16
_OWN_DESCRIPTOR_PREFIXES = (b"/proc/self/fd/", b"/proc/thread-self/fd/", b"/dev/fd/")

# For each call: the function of the C library that does the same to a path, and the kinds of its arguments.
#
#   descriptor, path, flags   name the file, as in the *at calls
#   link                      a path whose last component is not followed
#   number                    is passed on as it is
#   name                      points to the name of an attribute
#   value                     points to as many bytes as the next argument says
#   seconds, times            point to two timestamps, or are null for "now"
CALLS = {
    "chmod": ("chmod", "path number"),
    "fchmod": ("chmod", "descriptor number"),
    "fchmodat": ("chmod", "descriptor path number"),
    "fchmodat2": ("chmod", "descriptor path number flags"),
    "chown": ("chown", "path number number"),
    "lchown": ("chown", "link number number"),
    "fchown": ("chown", "descriptor number number"),
    "fchownat": ("chown", "descriptor path number number flags"),
    "utime": ("utime", "path seconds"),
    "utimes": ("utimes", "path times"),
    "futimesat": ("utimes", "descriptor path times"),
    "utimensat": ("utimensat", "descriptor path times flags"),
    "setxattr": ("setxattr", "path name value number number"),
    "lsetxattr": ("setxattr", "link name value number number"),
    "fsetxattr": ("setxattr", "descriptor name value number number"),
    "removexattr": ("removexattr", "path name"),
    "lremovexattr": ("removexattr", "link name"),
    "fremovexattr": ("removexattr", "descriptor name"),
}
_TIMESTAMP_BYTES = {"seconds": 16, "times": 32}
_CALLS_WITH_OPTIONAL_PATH = ("utimensat", "futimesat")  # A null path means the descriptor itself.


def _error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def _magic_link(fd: int) -> bytes:
    """A name that leads to the open file itself and no further, even if that file is a symbolic link."""
    return b"/proc/self/fd/%d" % fd


def _as_signed(number: int) -> int:
    """Read 32 bits as a C int."""
    if number >= 1 << 31:
        return number - (1 << 32)
    return number


class _Caller:
    """The thread that waits for an answer. Its memory is untrusted, and its other threads may change it."""

    def __init__(self, proc_directory: int) -> None:
        self._proc_directory = proc_directory

    def read(self, address: int, size: int) -> bytes:
        """Returns less than `size` if the mapped memory ends earlier."""
        memory = os.open("mem", os.O_RDONLY, dir_fd=self._proc_directory)
        try:
            return os.pread(memory, size, address)
        except (OSError, OverflowError):
            return b""
        finally:
            os.close(memory)

    def read_exactly(self, address: int, size: int) -> bytes:
        if size > _XATTR_SIZE_MAX:
            raise _error(errno.E2BIG)
        data = self.read(address, size)
        if len(data) < size:
            raise _error(errno.EFAULT)
        return data

    def read_string(self, address: int) -> bytes:
        data = self.read(address, _PATH_MAX)
        string, terminator, _ = data.partition(b"\0")
        if terminator:
            return string
        if len(data) == _PATH_MAX:
            raise _error(errno.ENAMETOOLONG)
        raise _error(errno.EFAULT)

    def open_descriptor(self, number: int) -> int:
        """Open the file that the caller has open under this number."""
        name = "cwd" if number == _AT_FDCWD else f"fd/{number}"
        try:
            return os.open(name, os.O_PATH, dir_fd=self._proc_directory)
        except FileNotFoundError:
            raise _error(errno.EBADF) from None

    def open_path(self, start: int, path: bytes, *, follow: bool) -> int:
        """Open `path` as the caller would, from its descriptor `start`."""
        # Opened as they stand, these paths would name the watchdog's descriptors instead of the caller's.
        for prefix in _OWN_DESCRIPTOR_PREFIXES:
            number, slash, rest = path.removeprefix(prefix).partition(b"/")
            if path.startswith(prefix) and number.isdigit():
                if not slash:
                    return self.open_descriptor(int(number))
                start = int(number)
                path = b"./" + rest
                break

        flags = os.O_PATH | os.O_CLOEXEC
        if not follow:
            flags |= os.O_NOFOLLOW
        # Through /proc/PID/root, a path could reach another mount namespace, where names mean other files.
        how = struct.pack("=QQQ", flags, 0, _RESOLVE_NO_MAGICLINKS)
        if path.startswith(b"/"):
            return kernel.call("syscall", _OPENAT2, _AT_FDCWD, path, how, len(how))
        directory = self.open_descriptor(start)
        try:
            return kernel.call("syscall", _OPENAT2, directory, path, how, len(how))
        finally:
            os.close(directory)


class _Change:
    """One call. Its arguments are copied out of the caller's memory once, so what is checked is what is used."""

    def __init__(self, call: str, registers: list[int], caller: _Caller) -> None:
        self.function, kinds = CALLS[call]
        self.descriptor = _AT_FDCWD
        self.path: bytes | None = None
        self.flags = 0
        self.arguments: list[int | bytes | None] = []  # Those that follow the path in `function`.
        for index, kind in enumerate(kinds.split()):
            register = registers[index]
            number = register & 0xFFFFFFFF  # The kernel reads these numbers as 32 bits.
            if kind == "descriptor":
                self.descriptor = _as_signed(number)
            elif kind == "path":
                if register != 0 or call not in _CALLS_WITH_OPTIONAL_PATH:
                    self.path = caller.read_string(register)
            elif kind == "link":
                self.path = caller.read_string(register)
                self.flags = _AT_SYMLINK_NOFOLLOW
            elif kind == "flags":
                self.flags = number
            elif kind == "number":
                self.arguments.append(number)
            elif kind == "name":
                self.arguments.append(caller.read_string(register))
            elif kind == "value":
                self.arguments.append(caller.read_exactly(register, registers[index + 1]))
            elif register == 0:  # Only timestamps are left.
                self.arguments.append(None)
            else:
                self.arguments.append(caller.read_exactly(register, _TIMESTAMP_BYTES[kind]))

    def open(self, caller: _Caller) -> int:
        """Open the file that the call names."""
        if self.flags & ~(_AT_SYMLINK_NOFOLLOW | _AT_EMPTY_PATH):
            raise _error(errno.EINVAL)
        if self.path is None:
            if self.descriptor == _AT_FDCWD:
                raise _error(errno.EBADF)
            return caller.open_descriptor(self.descriptor)
        if self.path == b"" and self.flags & _AT_EMPTY_PATH:
            return caller.open_descriptor(self.descriptor)
        follow = not self.flags & _AT_SYMLINK_NOFOLLOW
        return caller.open_path(self.descriptor, self.path, follow=follow)

    @property
    def is_touch(self) -> bool:
        """Whether it only sets the times to now, as any write would."""
        return self.arguments == [None]

    def apply(self, fd: int) -> None:
        if self.function == "utimensat":
            kernel.call("utimensat", _AT_FDCWD, _magic_link(fd), *self.arguments, 0)
        else:
            kernel.call(self.function, _magic_link(fd), *self.arguments)


def carry_out(call: str, registers: list[int], proc_directory: int, writable_fds: list[int]) -> None:
    """Make the change for the thread with this directory in /proc, or raise the OSError that it should get."""
    caller = _Caller(proc_directory)
    change = _Change(call, registers, caller)
    fd = change.open(caller)
    try:
        if not _is_allowed(change, fd, writable_fds):
            raise _error(errno.EACCES)  # Landlock answers a write there in the same way.
        change.apply(fd)
    finally:
        os.close(fd)


def _is_allowed(change: _Change, fd: int, writable_fds: list[int]) -> bool:
    status = os.fstat(fd)
    path = os.readlink(_magic_link(fd))
    if stat.S_ISCHR(status.st_mode) and not change.is_touch:
        return False  # Commands may write to /dev/null, but its mode and owner are the whole machine's.
    is_unlinked_file = stat.S_ISREG(status.st_mode) and status.st_nlink == 0
    if is_unlinked_file or path.startswith(b"pipe:"):
        return True  # It has no name by which the host could meet it.
    for writable_fd in writable_fds:
        # The name is read each time, since the user may rename the workspace while it is open.
        writable = os.readlink(_magic_link(writable_fd))
        if path == writable or path.startswith(writable.rstrip(b"/") + b"/"):
            return True
    return False
