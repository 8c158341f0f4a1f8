"""What containers borrow from the host: its interpreter, so that an image needs no Python, and its umask."""

import functools
import hashlib
import os
import subprocess
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from .._base.errors import BackendError
from .._base.places import PACKAGE
from .._supervisor import BOOT, FLAGS, pack

if TYPE_CHECKING:
    import tarfile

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


def as_root(member: "tarfile.TarInfo") -> "tarfile.TarInfo":
    """A filter for `TarFile.add`. If the files kept the host's owner, commands of that user could change them."""
    member.uid = member.gid = 0
    return member


def pack_into(directory: str, *listing: str) -> None:
    """Copy this machine's interpreter and the supervisor there; see `pack`. It blocks, and needs Linux."""
    command = [sys.executable, *FLAGS, str(SOURCES / "pack.py"), directory, *listing]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=600, check=False)
    if done.returncode:
        traceback = done.stderr.decode(errors="replace").strip()
        _, _, problem = traceback.rpartition("\n")
        raise BackendError(f"This Python cannot be lent to a container: {problem}. Use a CPython that has ctypes.")


def host_umask() -> int:
    """`os.umask` reads the mask only by setting it, which would change it under other threads."""
    with suppress(FileNotFoundError), open("/proc/self/status", "rb") as status:
        for line in status:
            if line.startswith(b"Umask:"):
                return int(line.split()[1], 8)
    return int(subprocess.check_output(["/bin/sh", "-c", "umask"], timeout=60), 8)
