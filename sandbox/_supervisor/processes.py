"""Finds and ends everything that descends from a process, and reads the cgroup's counts of limits hit."""

import os
import resource
import signal
import time

from . import kernel

Process = tuple[int, int, bool]  # Its ID, its process group, and whether it is alive rather than a zombie.
Table = dict[int, list[Process]]  # The children of each process.

# Places in the result of `stat_fields`. See proc_pid_stat(5).
STATE = 0
PARENT = 1
GROUP = 2
THREADS = 17
ARGUMENTS_START = 45
ARGUMENTS_END = 46

_KILL_SECONDS = 5  # Only a process that is stuck in the kernel takes this long to die.

# gVisor before 2023 has no subreapers, and gives every orphan to process 1. There, each reaper marks its
# descendants with its own ID, in a resource limit that is inherited and has no effect (RLIMIT_RSS).
orphans_are_marked = False
_MARK_BASE = 1 << 50
# The table's key for orphans whose mark names no reaper, as when a command has lowered the limit. They
# count as descendants of whichever reaper is asked about first, so that they cannot escape a kill.
_UNCLAIMED = -1

largest_collected = 0  # The peak memory of the largest child, or descendant of one, that has been collected.


def choose_how_to_find_orphans() -> None:
    """Try becoming a subreaper, in a child, so that this process does not become one."""
    global orphans_are_marked
    trial = os.fork()
    if trial == 0:
        try:
            kernel.become_subreaper()
            os._exit(0)
        finally:
            os._exit(1)
    _, status = os.waitpid(trial, 0)
    orphans_are_marked = status != 0


def claim_orphans() -> None:
    """Make all that this process starts findable by `take_descendants`."""
    if orphans_are_marked:
        mark = _MARK_BASE + os.getpid()
        resource.setrlimit(resource.RLIMIT_RSS, (mark, mark))
    else:
        kernel.become_subreaper()


def _marked_reaper(pid: int) -> int:
    """The reaper that this process's mark names. A reaper names itself."""
    try:
        _, limit = resource.prlimit(pid, resource.RLIMIT_RSS)
    except OSError:
        return _UNCLAIMED
    if limit == resource.RLIM_INFINITY:
        # This is a reaper that has only just been forked. No command can raise its limit back to this.
        return pid
    return limit - _MARK_BASE


def _reparent_marked_orphans(table: Table) -> None:
    """Move each child of process 1 to the reaper that its mark names."""
    children = table.pop(1, [])
    reaper_of = {pid: _marked_reaper(pid) for pid, _, _ in children}
    reapers = {pid for pid, reaper in reaper_of.items() if pid == reaper}
    for child in children:
        pid, _, is_alive = child
        if pid in reapers:
            continue
        if reaper_of[pid] in reapers:
            table.setdefault(reaper_of[pid], []).append(child)
        elif is_alive:
            table.setdefault(_UNCLAIMED, []).append(child)


def stat_fields(pid: int | str) -> list[bytes]:
    """The fields of /proc/PID/stat after the name. The list is empty if the process has just gone.

    A process chooses its own name, and can put brackets and spaces in it. So the last bracket counts.
    """
    with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
        return file.read(2048).rpartition(b")")[2].split()


def process_of(thread: int) -> int:
    with open(f"/proc/{thread}/status", "rb") as file:
        _, _, rest = file.read().partition(b"\nTgid:")
    if not rest:
        raise ProcessLookupError
    return int(rest.split()[0])


def process_table() -> Table:
    """Empty where there is no /proc. It is no snapshot: processes fork and exit while it is read."""
    table: Table = {}
    if not kernel.LINUX:
        return table
    for name in os.listdir("/proc"):
        if not name.isdigit():
            continue
        try:
            fields = stat_fields(name)
            # A process whose first thread has exited shows as a zombie while its other threads run on.
            is_alive = fields[STATE] not in b"ZX" or int(fields[THREADS]) > 1
            process = (int(name), int(fields[GROUP]), is_alive)
            table.setdefault(int(fields[PARENT]), []).append(process)
        except (OSError, IndexError):
            continue
    if orphans_are_marked:
        _reparent_marked_orphans(table)
    return table


def take_descendants(root: int, table: Table) -> list[Process]:
    """Parents first. They are removed from the table, so that a reused ID cannot make the walk circle."""
    found = table.pop(root, []) + table.pop(_UNCLAIMED, [])
    for pid, _, _ in found:  # The list grows as it is read.
        found.extend(table.pop(pid, ()))
    return found


def is_stopped(pid: int) -> bool:
    """Whether a signal or a debugger has stopped it. One that has ended counts too."""
    try:
        return stat_fields(pid)[STATE] in b"TtZX"
    except (OSError, IndexError):
        return True


def is_about_to_stop(pid: int) -> bool:
    """Whether it has yet to act on a SIGSTOP, as during a long system call. True if the kernel does not say."""
    try:
        with open(f"/proc/{pid}/status", "rb") as file:
            _, _, rest = file.read().partition(b"\nShdPnd:")
        pending_signals = int(rest.split()[0], 16)
    except (OSError, IndexError):
        return True
    stop_bit = 1 << (signal.SIGSTOP - 1)
    return bool(pending_signals & stop_bit)


def send_signal(pid: int, number: int) -> None:
    """As kill(2), so a negative `pid` names a group. A target that has gone is no error."""
    try:  # noqa: SIM105 - importing contextlib would slow every start
        os.kill(pid, number)
    except (ProcessLookupError, PermissionError):
        pass


def shell_exit_code(status: int) -> int:
    """Turn Python's "minus the signal" into a shell's "128 plus the signal"."""
    if status < 0:
        return 128 - status
    return status


def kill_descendants(roots: list[int], spared: "set[int] | None" = None) -> bool:
    """Kill all below these subreapers, which must collect no child meanwhile. Returns whether all are dead.

    Children of theirs that are in `spared` live on, with all that is below them.

    A zombie keeps its place under the limit on processes, which starves a fork bomb. It also keeps its ID,
    so no signal here reaches a stranger. A process that forks and exits while the table is read leaves a
    new zombie. So the work is done only when one reading shows nothing alive and nothing new.
    """
    # To kill(2), groups 0 and 1 would mean our own group and every process.
    spared_groups = {0, 1, os.getpgrp(), *roots}
    deadline = time.monotonic() + _KILL_SECONDS
    known: set[int] = set()
    while time.monotonic() < deadline:
        table = process_table()
        if spared:
            for root in roots:
                table[root] = [child for child in table.get(root, ()) if child[0] not in spared]
        found = [process for root in roots for process in take_descendants(root, table)]
        if all(not is_alive and pid in known for pid, _, is_alive in found):
            return True
        known = {pid for pid, _, _ in found}
        # A signal to a group also reaches the members that were forked after the table was read.
        for group in {group for _, group, _ in found} - spared_groups:
            send_signal(-group, signal.SIGKILL)
        for pid in known:
            send_signal(pid, signal.SIGKILL)
        time.sleep(0.001)
    return False


def collect(options: int = 0) -> tuple[int, int]:
    """As `os.waitpid` for any child. It keeps `largest_collected` up to date."""
    global largest_collected
    pid, status, usage = os.wait3(options)
    if pid:
        largest_collected = max(largest_collected, usage.ru_maxrss)
    return pid, status


def reap() -> bool:
    """Collect the children that have ended. Returns whether any still runs."""
    try:
        while True:
            collected, _ = collect(os.WNOHANG)
            if not collected:
                return True
    except ChildProcessError:
        return False


def has_descendants() -> bool:
    if reap():
        return True
    if not orphans_are_marked:
        return False
    return any(is_alive for _, _, is_alive in take_descendants(os.getpid(), process_table()))


def wait_for_descendants() -> None:
    while has_descendants():
        if orphans_are_marked:
            time.sleep(0.1)  # They are not our children, so they cannot be waited for.
        else:
            collect()


def count() -> int:
    """How many processes /proc shows."""
    return len([name for name in os.listdir("/proc") if name.isdigit()])


class CgroupCounter:
    """One line of a cgroup's event file. It is always 0 if none of the files exists."""

    def __init__(self, key: bytes, *files: str) -> None:
        """`files` are the names under cgroup v2 and v1."""
        self._key = key
        self._fd: int | None = None
        for file in files:
            path = f"/sys/fs/cgroup/{file}"
            if os.access(path, os.R_OK):
                self._fd = os.open(path, os.O_RDONLY)
                break

    def read(self) -> int:
        if self._fd is None:
            return 0
        words = os.pread(self._fd, 1024, 0).split()
        if self._key not in words:
            return 0
        return int(words[words.index(self._key) + 1])
