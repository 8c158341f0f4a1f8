"""Finding and ending everything that descends from a process, and reading the kernel's counts of limits hit."""

import os
import resource
import signal
import time

from . import kernel

_KILL_SECONDS = 5  # only a process stuck in the kernel takes this long
_MARK_BASE = 1 << 50
_UNCLAIMED = -1
Table = dict[int, list[tuple[int, int, bool]]]
orphans_are_marked = False


def choose_how_to_find_orphans() -> None:
    """gVisor before 2023 gives every orphan to process 1, and lets no other process ask for them."""
    global orphans_are_marked
    if (trial := os.fork()) == 0:
        try:
            kernel.adopt_orphans()
            os._exit(0)
        finally:
            os._exit(1)
    orphans_are_marked = os.waitpid(trial, 0)[1] != 0


def claim_orphans() -> None:
    """Make all that this process starts findable. The mark is a limit that is inherited and has no effect."""
    if orphans_are_marked:
        resource.setrlimit(resource.RLIMIT_RSS, (_MARK_BASE + os.getpid(),) * 2)
    else:
        kernel.adopt_orphans()


def _return_orphans(table: Table) -> None:
    marks = {}
    for child in table.pop(1, ()):
        try:
            limit = resource.prlimit(child[0], resource.RLIMIT_RSS)[1]
        except OSError:
            limit = 0
        # No limit yet: a reaper that has only just been forked. Nothing can raise its limit back to that.
        marks[child] = child[0] if limit == resource.RLIM_INFINITY else limit - _MARK_BASE
    reapers = {child[0] for child, mark in marks.items() if mark == child[0]}
    for child, mark in marks.items():
        if child[0] not in reapers and (child[2] or mark in reapers):
            table.setdefault(mark if mark in reapers else _UNCLAIMED, []).append(child)


def process_table() -> Table:
    """Each process's children, as (process, group, whether it still runs)."""
    children: Table = {}
    for name in os.listdir("/proc") if kernel.LINUX else ():
        if name.isdigit():
            try:
                with open(f"/proc/{name}/stat", "rb", buffering=0) as file:
                    fields = file.read(1024).rpartition(b")")[2].split()
                # A zombie with further threads has only lost its first one.
                running = fields[0] not in b"ZX" or int(fields[17]) > 1
                children.setdefault(int(fields[1]), []).append((int(name), int(fields[2]), running))
            except (OSError, IndexError):
                continue
    if orphans_are_marked:
        _return_orphans(children)
    return children


def descendants(root: int, table: Table) -> list[tuple[int, int, bool]]:
    found = table.pop(root, []) + table.pop(_UNCLAIMED, [])
    for pid, _, _ in found:  # it grows as it is read
        found.extend(table.pop(pid, ()))
    return found


def is_stopped(pid: int) -> bool:
    """By a signal or by a debugger. One that has ended counts too."""
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            return file.read(1024).rpartition(b")")[2].split()[0] in b"TtZX"
    except (OSError, IndexError):
        return True


def is_about_to_stop(pid: int) -> bool:
    """Whether it has yet to act on a SIGSTOP, as during a long system call. True if the kernel does not say."""
    try:
        with open(f"/proc/{pid}/status", "rb") as file:
            pending = int(file.read().partition(b"\nShdPnd:")[2].split()[0], 16)
    except (OSError, IndexError):
        return True
    return bool(pending & 1 << (signal.SIGSTOP - 1))


def send_signal(pid: int, number: int) -> None:
    try:  # noqa: SIM105 - importing contextlib would slow every start
        os.kill(pid, number)
    except (ProcessLookupError, PermissionError):
        pass


def kill_descendants(roots: list[int]) -> bool:
    """Kill all below subreapers that are not reaping. The dead keep their places, which starves a fork bomb."""
    spared_groups = {0, 1, os.getpgrp(), *roots}
    deadline = time.monotonic() + _KILL_SECONDS
    known: set[int] = set()
    while time.monotonic() < deadline:
        table = process_table()
        found = [each for root in roots for each in descendants(root, table)]
        # The table is no snapshot: a process can fork and exit while it is read. It then shows as a new zombie.
        if not any(running or pid not in known for pid, _, running in found):
            return True
        known = {pid for pid, _, _ in found}
        for target in {-group for _, group, _ in found if group not in spared_groups} | known:
            send_signal(target, signal.SIGKILL)
        time.sleep(0.001)
    return False


def reap() -> bool:
    """Collect the children that have ended. Returns whether any still runs."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def has_descendants() -> bool:
    return reap() or (orphans_are_marked and any(each[2] for each in descendants(os.getpid(), process_table())))


def wait_for_descendants() -> None:
    while has_descendants():
        time.sleep(0.1) if orphans_are_marked else os.wait()


def count() -> int:
    return sum(name.isdigit() for name in os.listdir("/proc"))


class Counter:
    """One line of a cgroup's event file, under cgroup v2 or v1; always 0 where there is none."""

    def __init__(self, key: bytes, *files: str) -> None:
        self._key, self._fd = key, -1
        for file in files:
            if os.access(path := f"/sys/fs/cgroup/{file}", os.R_OK):
                self._fd = os.open(path, os.O_RDONLY)
                break

    def read(self) -> int:
        words = os.pread(self._fd, 1024, 0).split() if self._fd >= 0 else []
        return int(words[words.index(self._key) + 1]) if self._key in words else 0
