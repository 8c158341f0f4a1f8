"""Adds masks to a sandbox that bubblewrap has started, while its processes live on."""

import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path

from ..._base.errors import FileError
from ..._supervisor import FLAGS
from ..plan import Plan
from .process import INTERPRETER

_PROGRAM = str(Path(__file__).with_name("mask_program.py"))
_SECONDS = 20


def mask(bubblewrap: int, plan: Plan, paths: list[str]) -> bool:
    """Returns whether it worked. `bubblewrap` is our own child, which stays outside the namespaces. It blocks."""
    needed = {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"}
    try:
        (supervisor,) = Path(f"/proc/{bubblewrap}/task/{bubblewrap}/children").read_text().split()
        with open(f"/proc/{supervisor}/ns/mnt", "rb") as namespace:
            command = [INTERPRETER, *FLAGS, _PROGRAM, *paths]
            done = subprocess.run(command, stdin=namespace, capture_output=True, cwd="/", env=needed, timeout=_SECONDS)
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return False
    if plan.home:
        _have_git_ignore(plan.home, [os.path.relpath(path, plan.workspace) for path in paths])
    return done.returncode == 0


def _have_git_ignore(home: str, paths: list[str]) -> None:
    """`git add -A` would stop at a masked file."""
    from .. import homes

    patterns = ("/" + re.sub(r"([\[*?\\ ])", r"\\\1", path) + "\n" for path in paths)
    with suppress(FileError, OSError):  # The file is hidden all the same.
        homes.append(home, ".gitignore", os.fsencode("".join(patterns)))
