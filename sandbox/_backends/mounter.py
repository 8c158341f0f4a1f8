"""Adds mounts to a sandbox while its processes live on. It needs the right to enter the sandbox's namespaces."""

import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from .._base.errors import FileError
from .._supervisor import FLAGS
from .environment import ignore_lines
from .plan import Plan

# Links are resolved, since a virtual environment's link may lie in the workspace, where a command can change it.
_PROGRAM = [os.path.realpath(sys.executable), *FLAGS, str(Path(__file__).with_name("mount_program.py"))]
_TIMEOUT_SECONDS = 20  # The program takes milliseconds, or a second if it waits for a writer.


class NamespaceMounter:
    """Runs `mount_program`. Each method blocks, and returns whether it worked. Paths are the host's."""

    def __init__(self, plan: Plan, find_process: Callable[[], int | None], names: Callable[[str], list[str]]) -> None:
        """`find_process` gives a process of the sandbox. `names` gives the paths at which it sees a host's path."""
        self._plan = plan
        self._find_process = find_process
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
        # The program enters the sandbox, so it gets none of the host's variables but what Python may need.
        environment = {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"}
        try:
            process = self._find_process()
            if process is None:
                return False
            with open(f"/proc/{process}/ns/mnt", "rb") as namespace:
                done = subprocess.run(
                    [*_PROGRAM, *arguments],
                    stdin=namespace,
                    capture_output=True,
                    cwd="/",
                    env=environment,
                    timeout=_TIMEOUT_SECONDS,
                )
        except (OSError, subprocess.TimeoutExpired):
            return False
        return done.returncode == 0


def only_child(process: int) -> int | None:
    """bubblewrap itself stays outside the namespaces, and its child is the supervisor."""
    children = Path(f"/proc/{process}/task/{process}/children").read_text().split()
    return int(children[0]) if len(children) == 1 else None


def _add_to_gitignore(home: str, lines: str) -> None:
    from . import homes

    with suppress(FileError, OSError):  # The files are hidden all the same.
        homes.append(home, ".gitignore", os.fsencode(lines))
