"""Which changes to a process's priority or limits a command under Landlock may make: those inside the sandbox.

Landlock does not govern them, and a limit of no processor time ends a program of the host as a signal would. These
calls name their target by a number, which cannot change once it is checked, so an allowed call simply goes on.
"""

import os

_MAX_GENERATIONS = 1000
# The calls whose first argument says what the second names, and the values for a process and for a group.
KINDS = {"setpriority": (0, 1), "ioprio_set": (1, 2)}
BY_PROCESS = ("prlimit64", "sched_setaffinity", "sched_setattr", "sched_setparam", "sched_setscheduler")
CALLS = (*KINDS, *BY_PROCESS)


def stays_inside(call: str, registers: list[int]) -> bool:
    """For the keeper, from which all of the sandbox's processes descend. 0 stands for the caller."""
    first, second = (register & 0xFFFFFFFF for register in registers[:2])
    if call in BY_PROCESS:
        return _is_descendant(first)
    process, group = KINDS[call]
    if first == process:
        return second == 0 or _is_descendant(second)
    # A group has its leader's number, and no process of the host can join a session that began inside.
    return first == group and (second == 0 or _is_descendant(second))


def _is_descendant(pid: int) -> bool:
    for _ in range(_MAX_GENERATIONS):
        try:
            with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
                pid = int(file.read(1024).rpartition(b")")[2].split()[1])
        except (OSError, IndexError):
            return False
        if pid == os.getpid():
            return True
    return False
