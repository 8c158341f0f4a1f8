"""The one lock between processes. The kernel releases it when its holder dies, and every wait is bounded."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_RETRY_SECONDS = 0.002


def try_lock(fd: int, *, shared: bool = False, wait: float = 0) -> bool:
    """Lock an open file or directory until it is closed. Returns False if it is still taken after `wait` seconds."""
    kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    deadline = time.monotonic() + wait
    while True:
        try:
            # A blocking flock has no time limit, and its holder may be suspended for good.
            fcntl.flock(fd, kind | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            if time.monotonic() >= deadline:
                return False
            time.sleep(_RETRY_SECONDS)


def unlock(fd: int) -> None:
    """Closing the descriptor is not enough while a forked child has it too."""
    fcntl.flock(fd, fcntl.LOCK_UN)


@contextmanager
def locked(
    path: Path, if_taken: Exception, *, shared: bool = False, wait: float = 0, create: bool = True
) -> Iterator[None]:
    """Hold the lock of a directory or a file during the block. With `create`, a missing file is made.

    Raises `if_taken` when someone else still holds it after `wait` seconds.
    """
    flags = os.O_RDWR | os.O_CREAT if create and not path.is_dir() else os.O_RDONLY
    fd = os.open(path, flags | os.O_NOFOLLOW, 0o600)
    try:
        if not try_lock(fd, shared=shared, wait=wait):
            raise if_taken
        try:
            yield
        finally:
            unlock(fd)
    finally:
        os.close(fd)
