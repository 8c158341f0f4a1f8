"""Keeps a sandbox from taking the whole machine, and notices when its scratch space is full.

A cgroup can be had only in some sessions, and making one would slow every opening. So the supervisor looks at the
machine's memory ten times a second while a command runs, which costs one read until memory gets short.
"""

import os
import resource
import signal

from . import processes

# Flags beside an exit code, above those of `frames`.
OVER_MEMORY_SHARE = 1 << 16  # The sandbox held more than its share of the machine's memory.
FULL = {"/tmp": 1 << 17, "/var/tmp": 1 << 18, "/dev/shm": 1 << 19, "/home/sandbox": 1 << 20}

_FULL_DIVISOR = 200  # A directory counts as full when less than one part in this many is free.
# A lower limit on processes is left alone, since the user's own programs may hold half of it already.
_MIN_LIMIT_TO_HALVE = 8192


def _kibibytes(path: str, *keys: bytes) -> list[int]:
    """Read a file of /proc with lines such as `MemTotal: 16 kB`. A missing key or file counts as 0."""
    try:
        with open(path, "rb", buffering=0) as file:
            text = b"\n" + file.read(8192)
    except OSError:
        text = b""
    values = []
    for key in keys:
        # The key must start a line, since a process could put it into its own name, on the first line.
        _, _, rest = text.partition(b"\n" + key + b":")
        if rest:
            values.append(int(rest.split(maxsplit=1)[0]))
        else:
            values.append(0)
    return values


def _machine_memory() -> tuple[int, int]:
    """The total and the available KiB, both with swap."""
    keys = (b"MemTotal", b"MemAvailable", b"SwapTotal", b"SwapFree")
    memory, available_memory, swap, free_swap = _kibibytes("/proc/meminfo", *keys)
    return memory + swap, available_memory + free_swap


def _memory_held_by(pid: int) -> int:
    """In KiB. Mapped files are left out, since the kernel can drop their pages."""
    return sum(_kibibytes(f"/proc/{pid}/status", b"RssAnon", b"RssShmem", b"VmSwap"))


class Limits:
    def __init__(self, memory_share: float | None, scratch_directories: list[str]) -> None:
        """The sandbox may hold `memory_share` of the memory and swap that would be available without it."""
        self._share = memory_share
        self._scratch_directories = scratch_directories

    def enforce_memory(self, reapers: list[int]) -> int | None:
        """Past the share, kill the largest process, as the kernel would much later. Returns its reaper."""
        if self._share is None or not reapers:
            return None
        total, available = _machine_memory()
        if total - available <= self._share * total:
            return None  # All programs together are within the share, so the sandbox is too.

        table = processes.process_table()
        sizes = {}
        for reaper in reapers:
            for pid, _, _ in processes.take_descendants(reaper, table):
                sizes[reaper, pid] = _memory_held_by(pid)
        held = sum(sizes.values())
        if held <= self._share * (held + available):
            return None  # It is the host's programs that use the memory.
        reaper, largest = max(sizes, key=lambda process: sizes[process])
        processes.send_signal(largest, signal.SIGKILL)
        return reaper

    def full_directory_flags(self) -> int:
        flags = 0
        for path in self._scratch_directories:
            try:
                usage = os.statvfs(path)
            except OSError:
                continue
            if usage.f_bavail * _FULL_DIVISOR < usage.f_blocks:
                flags |= FULL[path]
        return flags


def halve_process_limit() -> None:
    """All of a user's programs share one limit, so a fork bomb must leave the host half. Linux exempts root."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NPROC)
    if limit != resource.RLIM_INFINITY and limit >= _MIN_LIMIT_TO_HALVE:
        resource.setrlimit(resource.RLIMIT_NPROC, (limit // 2, limit // 2))
