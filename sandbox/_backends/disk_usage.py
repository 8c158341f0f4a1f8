"""How much of this machine's disk a sandbox's own directories take, for `Boundary.disk_usage`."""

import os
import shutil
import stat
import subprocess
from collections.abc import Sequence
from contextlib import suppress

from .._base.errors import BackendError

GAP = "limits.disk does not count directories of the host, and a fast writer passes it before that is seen"
_SECONDS = 600


def of_directories(
    directories: list[str],
    wrapper: Sequence[str] = (),
    fds: Sequence[int] = (),
    variables: dict[str, str] | None = None,
) -> int:
    """In bytes. A hole counts for nothing, and a file with several names counts once. It blocks.

    `du` copes with a tree of any depth that changes meanwhile, and does not hold this process's global lock.
    It is started through `wrapper`, which inherits `fds`.
    """
    program = shutil.which("du", path=os.defpath)  # PATH may name a folder that commands can write.
    if program is None:
        raise BackendError("this machine has no `du`. Install it, or take the limit out.")
    command = [*wrapper, program, "-skx", "--", *directories]
    try:
        # Its exit code is no guide, since it is 1 if any file has gone since it was listed.
        listing = subprocess.run(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            pass_fds=fds,
            env=variables or {},
            timeout=_SECONDS,
        ).stdout
    except subprocess.TimeoutExpired:
        raise BackendError(f"`du` took over {_SECONDS} s.") from None
    rows = listing.splitlines()
    if len(rows) != len(directories):
        raise BackendError(f"`du` could not read {directories[0]}.")
    return sum(int(row.split()[0]) for row in rows) << 10


def of_deleted_files(proc: str) -> int:
    """The files that the processes of this /proc hold open, and that have no name left. It blocks."""
    sizes = {}
    try:
        shared_memory = os.stat(f"{proc}/../dev/shm").st_dev
        pids = [name for name in os.listdir(proc) if name.isdigit()]
    except OSError:  # The sandbox has ended, or is not ours to look into.
        return 0
    for pid in pids:
        with suppress(OSError):
            for fd in os.listdir(f"{proc}/{pid}/fd"):
                with suppress(OSError):
                    path = f"{proc}/{pid}/fd/{fd}"
                    status = os.stat(path)
                    is_deleted = stat.S_ISREG(status.st_mode) and status.st_nlink == 0
                    # Files in memory count under limits.memory. The file system of a memfd has no size.
                    if is_deleted and status.st_dev != shared_memory and os.statvfs(path).f_blocks:
                        sizes[status.st_dev, status.st_ino] = status.st_blocks * 512
    return sum(sizes.values())
