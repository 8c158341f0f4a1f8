"""Reads the host's files at paths that a repository names, and that may therefore lead anywhere."""

import os
import stat
from typing import BinaryIO

MAX_SMALL_FILE = 4 << 20  # a configuration with ten thousand branches takes a quarter of this


class Disk:
    """Absolute paths, with links followed as git follows them. A path may lead anywhere, so show nobody the content."""

    def open(self, untrusted_path: str) -> BinaryIO | None:
        """None for all but a regular file: opening a device can act on it, and a FIFO would wait."""
        try:
            if not stat.S_ISREG(os.stat(untrusted_path).st_mode):
                return None
            fd = os.open(untrusted_path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        except (OSError, ValueError):
            return None
        # A command could have swapped the file since the first check.
        if stat.S_ISREG(os.fstat(fd).st_mode):
            return open(fd, "rb")
        os.close(fd)
        return None

    def read(self, untrusted_path: str, limit: int = MAX_SMALL_FILE) -> bytes | None:
        """Returns None for all but a regular file of at most `limit` bytes."""
        file = self.open(untrusted_path)
        if file is None:
            return None
        with file:
            size = os.fstat(file.fileno()).st_size
            return file.read(size) if size <= limit else None

    def names(self, untrusted_path: str) -> list[str]:
        try:
            return sorted(os.listdir(untrusted_path))
        except (OSError, ValueError):
            return []

    def is_directory(self, untrusted_path: str) -> bool:
        return os.path.isdir(untrusted_path)

    def real(self, untrusted_path: str) -> str:
        """For git, as for any C program, a path ends at the first NUL."""
        return os.path.realpath(untrusted_path.partition("\0")[0])
