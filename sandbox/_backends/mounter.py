"""Adds mounts to a sandbox while its processes live on. It needs the right to enter the sandbox's namespaces."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress

from .._base.errors import FileError
from .._programs import starting
from .environment import ignore_lines
from .plan import Plan

_TIMEOUT_SECONDS = 20  # The program takes milliseconds, or a second if it waits for a writer.


class Handle:
    """A descriptor of something in a sandbox, which one thread may use while another closes it.

    Without the lock, its number could by then belong to another sandbox's.
    """

    def __init__(self, fd: int) -> None:
        self._fd: int | None = fd
        self._lock = threading.Lock()

    def open(self) -> int:
        """A copy, which the caller closes."""
        with self._lock:
            if self._fd is None:
                raise ProcessLookupError("the sandbox has ended")
            return os.dup(self._fd)

    def close(self) -> None:
        with self._lock:
            if self._fd is not None:
                os.close(self._fd)
                self._fd = None


class NamespaceMounter:
    """Runs the program `mount`. Each method blocks, and returns whether it worked. Paths are the host's."""

    def __init__(self, plan: Plan, open_namespace: Callable[[], int], names: Callable[[str], list[str]]) -> None:
        """`open_namespace` opens the sandbox's mount namespace. `names` gives its paths for one of the host's."""
        self._plan = plan
        self._open_namespace = open_namespace
        self._names_inside = names

    def mask(self, paths: list[str]) -> bool:
        names = [name for path in paths for name in self._names_inside(path)]
        is_masked = self._run("mask", *names)
        if self._plan.home:
            _add_to_gitignore(self._plan.home, ignore_lines(paths, self._plan.workspace))
        return is_masked

    def mount_over(self, source: str, file: str, inode: int) -> bool:
        return self._run("over", source, str(inode), *self._names_inside(file))

    def mount_inside(self, source: str, folder: str, inode: int) -> bool:
        return self._run("inside", source, str(inode), *self._names_inside(folder))

    def _run(self, *arguments: str) -> bool:
        try:
            with open(self._open_namespace(), "rb") as namespace:
                return starting.run(["mount", *arguments], _TIMEOUT_SECONDS, namespace.fileno()).status == 0
        except OSError:
            return False


def open_mount_namespace(find_process: Callable[[], int | None]) -> int:
    """For a sandbox whose supervisor was executed inside. That of a fork is closed to us."""
    process = find_process()
    if process is None:
        raise ProcessLookupError("the sandbox has ended")
    return os.open(f"/proc/{process}/ns/mnt", os.O_RDONLY)


def _add_to_gitignore(home: str, lines: str) -> None:
    from . import homes

    with suppress(FileError, OSError):  # The files are hidden all the same.
        homes.append(home, ".gitignore", os.fsencode(lines))
