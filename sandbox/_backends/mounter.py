"""Adds mounts to a sandbox while its processes live on. It needs the right to enter the sandbox's namespaces."""

import os
import re
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from .._base.errors import FileError
from .._supervisor import FLAGS
from .plan import Plan

# Not sys.executable: a virtual environment's link to it may lie in the workspace.
_PROGRAM = [os.path.realpath(sys.executable), *FLAGS, str(Path(__file__).with_name("mount_program.py"))]
_SECONDS = 20


class NamespaceMounter:
    """Each method blocks, and returns whether it worked. Paths are the host's."""

    def __init__(self, plan: Plan, find_process: Callable[[], int | None], names: Callable[[str], list[str]]) -> None:
        """`find_process` gives one of the sandbox's. `names` gives the paths inside at which a host's path is seen."""
        self._plan, self._find_process, self._names = plan, find_process, names

    def mask(self, paths: list[str]) -> bool:
        is_masked = self._run("mask", *(name for path in paths for name in self._names(path)))
        if self._plan.home:
            _have_git_ignore(self._plan.home, [os.path.relpath(path, self._plan.workspace) for path in paths])
        return is_masked

    def mount_over(self, source: str, file: str, inode: int) -> bool:
        return self._run("over", source, str(inode), *self._names(file))

    def mount_inside(self, source: str, folder: str, inode: int) -> bool:
        return self._run("inside", source, str(inode), *self._names(folder))

    def _run(self, *arguments: str) -> bool:
        needed = {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"}
        try:
            if (process := self._find_process()) is None:
                return False
            with open(f"/proc/{process}/ns/mnt", "rb") as namespace:
                command = [*_PROGRAM, *arguments]
                done = subprocess.run(
                    command, stdin=namespace, capture_output=True, cwd="/", env=needed, timeout=_SECONDS
                )
        except (OSError, subprocess.TimeoutExpired):
            return False
        return done.returncode == 0


def only_child(process: int) -> int | None:
    """bubblewrap itself stays outside the namespaces, and its child is the supervisor."""
    children = Path(f"/proc/{process}/task/{process}/children").read_text().split()
    return int(children[0]) if len(children) == 1 else None


def _have_git_ignore(home: str, paths: list[str]) -> None:
    """`git add -A` would stop at a masked file."""
    from . import homes

    patterns = ("/" + re.sub(r"([\[*?\\ ])", r"\\\1", path) + "\n" for path in paths)
    with suppress(FileError, OSError):  # The file is hidden all the same.
        homes.append(home, ".gitignore", os.fsencode("".join(patterns)))
