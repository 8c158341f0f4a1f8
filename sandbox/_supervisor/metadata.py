"""Changes modes, owners, times and attributes for commands under Landlock, and only where they may write.

The keeper opens the file that the command named, checks where that very file lies, and makes the change through the
descriptor. The command's own call never goes on, so nothing is gained by swapping the path or a link after the check.
"""

import errno
import os
import stat
import struct

from . import kernel

_AT_CWD, _AT_NO_FOLLOW, _AT_EMPTY_PATH = -100, 0x100, 0x1000
_OPENAT2, _NO_MAGIC_LINKS = 437, 2
_MAX_PATH, _MAX_ATTRIBUTE = 4096, 1 << 16
_OWN_DESCRIPTORS = (b"/proc/self/fd/", b"/proc/thread-self/fd/", b"/dev/fd/")

# For each call, the function of the C library that does the same to a path, and what its arguments are. A `link` is a
# path whose last name is not followed.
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
_SIZES = {"seconds": 16, "times": 32}


def _error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def _name_of(fd: int) -> bytes:
    return b"/proc/self/fd/%d" % fd


class _Caller:
    """The thread that waits for an answer."""

    def __init__(self, directory: int) -> None:
        self._directory = directory  # its own, in /proc

    def read(self, address: int, size: int) -> bytes:
        """As much as is there."""
        memory = os.open("mem", os.O_RDONLY, dir_fd=self._directory)
        try:
            return os.pread(memory, size, address)
        except (OSError, OverflowError):
            return b""
        finally:
            os.close(memory)

    def read_exactly(self, address: int, size: int) -> bytes:
        if size > _MAX_ATTRIBUTE:
            raise _error(errno.E2BIG)
        if len(data := self.read(address, size)) < size:
            raise _error(errno.EFAULT)
        return data

    def read_text(self, address: int) -> bytes:
        data = self.read(address, _MAX_PATH)
        if b"\0" not in data:
            raise _error(errno.ENAMETOOLONG if len(data) == _MAX_PATH else errno.EFAULT)
        return data.partition(b"\0")[0]

    def open_descriptor(self, number: int) -> int:
        try:
            return os.open("cwd" if number == _AT_CWD else f"fd/{number}", os.O_PATH, dir_fd=self._directory)
        except FileNotFoundError:
            raise _error(errno.EBADF) from None

    def open_path(self, start: int, path: bytes, *, follow: bool) -> int:
        for prefix in _OWN_DESCRIPTORS:  # here they would be the keeper's
            number, slash, rest = path.removeprefix(prefix).partition(b"/")
            if path.startswith(prefix) and number.isdigit():
                if not slash:
                    return self.open_descriptor(int(number))
                start, path = int(number), b"./" + rest
                break
        # Through /proc/PID/root a path could reach another mount namespace, where names mean other files.
        how = struct.pack("=QQQ", os.O_PATH | os.O_CLOEXEC | (0 if follow else os.O_NOFOLLOW), 0, _NO_MAGIC_LINKS)
        if path.startswith(b"/"):
            return kernel.call("syscall", _OPENAT2, _AT_CWD, path, how, len(how))
        directory = self.open_descriptor(start)
        try:
            return kernel.call("syscall", _OPENAT2, directory, path, how, len(how))
        finally:
            os.close(directory)


class _Change:
    """One call, with its arguments copied out of the caller's memory."""

    def __init__(self, call: str, registers: list[int], caller: _Caller) -> None:
        self.function, kinds = CALLS[call]
        self.descriptor, self.flags = _AT_CWD, 0
        self.path: bytes | None = None
        self.arguments: list[int | bytes | None] = []
        for index, kind in enumerate(kinds.split()):
            register = registers[index]
            number = register & 0xFFFFFFFF
            if kind == "descriptor":
                self.descriptor = number - (1 << 32) if number >> 31 else number
            elif kind in ("path", "link"):
                # The calls for times take a null path for the descriptor itself.
                if register or call not in ("utimensat", "futimesat"):
                    self.path = caller.read_text(register)
                if kind == "link":
                    self.flags = _AT_NO_FOLLOW
            elif kind == "flags":
                self.flags = number
            elif kind == "number":
                self.arguments.append(number)
            elif kind == "name":
                self.arguments.append(caller.read_text(register))
            elif kind == "value":
                self.arguments.append(caller.read_exactly(register, registers[index + 1]))
            else:
                self.arguments.append(caller.read_exactly(register, _SIZES[kind]) if register else None)

    def open(self, caller: _Caller) -> int:
        if self.flags & ~(_AT_NO_FOLLOW | _AT_EMPTY_PATH):
            raise _error(errno.EINVAL)
        if self.path is None and self.descriptor == _AT_CWD:
            raise _error(errno.EBADF)
        if self.path is None or (not self.path and self.flags & _AT_EMPTY_PATH):
            return caller.open_descriptor(self.descriptor)
        return caller.open_path(self.descriptor, self.path, follow=not self.flags & _AT_NO_FOLLOW)

    @property
    def is_touch(self) -> bool:
        """It sets the times to now, as any write would."""
        return self.arguments == [None]

    def apply(self, fd: int) -> None:
        # That name leads to the open file itself and no further, even if the file is a link.
        if self.function == "utimensat":
            kernel.call("utimensat", _AT_CWD, _name_of(fd), *self.arguments, 0)
        else:
            kernel.call(self.function, _name_of(fd), *self.arguments)


def carry_out(call: str, registers: list[int], thread: int, places: list[int]) -> None:
    """`thread` is the caller's directory in /proc, and `places` are where it may write, all as descriptors."""
    caller = _Caller(thread)
    change = _Change(call, registers, caller)
    fd = change.open(caller)
    try:
        if not _is_allowed(change, fd, places):
            raise _error(errno.EACCES)  # as Landlock answers a write there
        change.apply(fd)
    finally:
        os.close(fd)


def _is_allowed(change: _Change, fd: int, places: list[int]) -> bool:
    status, path = os.fstat(fd), os.readlink(_name_of(fd))
    if stat.S_ISCHR(status.st_mode) and not change.is_touch:
        return False  # /dev/null is writable, and the whole machine's
    if path.startswith(b"pipe:") or (stat.S_ISREG(status.st_mode) and status.st_nlink == 0):
        return True  # it has no name anywhere
    # Their names are read each time, since the person may rename the workspace while it is open.
    names = (os.readlink(_name_of(place)) for place in places)
    return any(path == name or path.startswith(name.rstrip(b"/") + b"/") for name in names)
