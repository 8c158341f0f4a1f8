"""When a file was made. Python's `os.stat` does not tell that on Linux."""

import ctypes
import functools
import os
import struct
import sys

_FROM_WORKING_DIRECTORY, _NO_FOLLOW, _BIRTH_TIME = -100, 0x100, 0x800  # AT_FDCWD, AT_SYMLINK_NOFOLLOW, STATX_BTIME
_ANSWER_BYTES = 256
_MASK_AND_BIRTH = struct.Struct("=I76xqI")  # of a `struct statx`


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def birth_time(path: str, dir_fd: int = _FROM_WORKING_DIRECTORY) -> int | None:
    """In nanoseconds. None if the file is missing, or if its file system or the C library keeps no such time."""
    if sys.platform != "linux" or not hasattr(_libc(), "statx"):
        return None
    answer = ctypes.create_string_buffer(_ANSWER_BYTES)
    if _libc().statx(dir_fd, os.fsencode(path), _NO_FOLLOW, _BIRTH_TIME, answer) != 0:
        return None
    mask, seconds, nanoseconds = _MASK_AND_BIRTH.unpack_from(answer)
    return int(seconds * 1_000_000_000 + nanoseconds) if mask & _BIRTH_TIME else None
