"""Keeps a sandbox from taking the whole machine, and notices when its scratch space is full.

A cgroup can be had only in some sessions, and making one would slow every opening. So the supervisor looks at the
machine's memory ten times a second while a command runs, which costs one read until memory gets short.
"""

import os
import resource
import signal

from . import processes

# Flags beside an exit code, above those of `frames`: the sandbox had most of the machine's memory, or a place is full.
TOOK_THE_MACHINE = 1 << 16
FULL = {"/tmp": 1 << 17, "/var/tmp": 1 << 18, "/dev/shm": 1 << 19, "/home/sandbox": 1 << 20}
_NEARLY_FULL = 200  # less than this part of it is free
_FEW_PROCESSES = 8192  # of a smaller allowance, the user's own programs may hold half already


def _kibibytes(path: str, *keys: bytes) -> list[int]:
    """From a file of /proc with lines such as `MemTotal: 16 kB`. What it lacks counts as 0."""
    try:
        with open(path, "rb", buffering=0) as file:
            text = file.read(8192)
    except OSError:
        text = b""
    found = []
    for key in keys:
        # The start of a line, since a process can choose the name that its first line shows.
        _, _, rest = (b"\n" + text).partition(b"\n" + key + b":")
        found.append(int(rest.split(maxsplit=1)[0]) if rest else 0)
    return found


class Limits:
    def __init__(self, memory_share: float | None, scratch: list[str]) -> None:
        """The sandbox may hold `memory_share` of the memory and swap that would be available without it."""
        self._share, self._scratch = memory_share, scratch

    def enforce_memory(self, reapers: list[int]) -> int | None:
        """Past the share, kill the largest process, as the kernel would much later. Returns the reaper above it."""
        if self._share is None or not reapers:
            return None
        total, available, swap, free_swap = _kibibytes(
            "/proc/meminfo", b"MemTotal", b"MemAvailable", b"SwapTotal", b"SwapFree"
        )
        total, available = total + swap, available + free_swap
        if total - available <= self._share * total:
            return None
        table = processes.process_table()
        sizes = {
            (reaper, pid): sum(_kibibytes(f"/proc/{pid}/status", b"RssAnon", b"RssShmem", b"VmSwap"))
            for reaper in reapers
            for pid, _, _ in processes.descendants(reaper, table)
        }
        held = sum(sizes.values())
        if held <= self._share * (held + available):
            return None  # it is the host's programs that use it
        reaper, largest = max(sizes, key=sizes.__getitem__)
        processes.send_signal(largest, signal.SIGKILL)
        return reaper

    def full_places(self) -> int:
        """As flags."""
        flags = 0
        for path in self._scratch:
            try:
                room = os.statvfs(path)
            except OSError:
                continue
            if room.f_bavail * _NEARLY_FULL < room.f_blocks:
                flags |= FULL[path]
        return flags


def leave_processes_to_the_host() -> None:
    """All of a user's programs share one allowance of processes, so a fork bomb gets half. Linux exempts root."""
    allowed = resource.getrlimit(resource.RLIMIT_NPROC)[0]
    if allowed != resource.RLIM_INFINITY and allowed >= _FEW_PROCESSES:
        resource.setrlimit(resource.RLIMIT_NPROC, (allowed // 2, allowed // 2))
