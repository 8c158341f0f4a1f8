"""Lets a command under Landlock change the priority and limits only of processes inside the sandbox.

Landlock does not govern these calls, and a limit of no processor time would end a program of the host as a
signal does. They name their target by a number in a register, which the caller cannot change once it has
been checked. So an allowed call can simply go on in the kernel.
"""

import os

from . import processes

_MAX_GENERATIONS = 1000  # A process that lies deeper is refused.
# The first argument of these calls says what kind of target the second names. Here are the values that
# mean a process and a process group. The third kind, all of a user's processes, is always refused.
TARGET_KINDS = {"setpriority": (0, 1), "ioprio_set": (1, 2)}
# The first argument of these calls is a process.
CALLS_BY_PROCESS = ("prlimit64", "sched_setaffinity", "sched_setattr", "sched_setparam", "sched_setscheduler")
CALLS = (*TARGET_KINDS, *CALLS_BY_PROCESS)


def targets_sandbox(call: str, registers: list[int]) -> bool:
    """Call it in the watchdog, from which all of the sandbox's processes descend."""
    # The kernel reads these arguments as 32-bit numbers.
    first = registers[0] & 0xFFFFFFFF
    second = registers[1] & 0xFFFFFFFF
    if call in CALLS_BY_PROCESS:
        return _is_descendant(first)
    if first not in TARGET_KINDS[call]:
        return False
    # 0 means the caller or its group. Any other group has its leader's number, and no process of the host
    # can join a group in a session that began inside.
    return second == 0 or _is_descendant(second)


def _is_descendant(pid: int) -> bool:
    for _ in range(_MAX_GENERATIONS):
        try:
            pid = int(processes.stat_fields(pid)[processes.PARENT])
        except (OSError, IndexError):
            return False
        if pid == os.getpid():
            return True
    return False
