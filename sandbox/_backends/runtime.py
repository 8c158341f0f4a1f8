"""The interpreter that is lent to containers, so that an image needs no Python."""

import functools
import hashlib
import os
import subprocess
import sys

from .._errors import BackendError
from .._places import PACKAGE
from .._supervisor import BOOT, FLAGS, pack

SOURCES = PACKAGE / "_supervisor"
DIRECTORY = "/.sandbox"
COMMAND = pack.command(DIRECTORY, BOOT, FLAGS)


@functools.cache
def version() -> str:
    """Changes with the interpreter and with the supervisor's code."""
    digest = hashlib.sha256(f"{sys.version} {sys.base_prefix} {os.uname().machine}".encode())
    for source in sorted(SOURCES.glob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def pack_into(directory: str) -> None:
    """Copy this machine's interpreter. Linux only."""
    command = [sys.executable, *FLAGS, str(SOURCES / "pack.py"), directory]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=120, check=False)
    if done.returncode:
        problem = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise BackendError(f"This Python cannot be lent to a container: {problem}. Use a CPython that has ctypes.")
