"""Names the limits that a command ran into, from the flags beside its exit code."""

from .._base.results import Notice
from .._supervisor import frames, limits

SCRATCH_ADVICE = (
    "Scratch space is kept in memory, and each place gets a part of limits.memory or else of the machine's. Delete "
    'what is not needed, or keep large files in the workspace. With filesystem.home = "persistent" the home is on disk.'
)


def limit_notices(flags: int) -> list[str]:
    notices = []
    if flags & limits.OVER_MEMORY_SHARE:
        notices.append(
            "The machine was running out of memory, and the sandbox held most of it, so its largest process was "
            "killed. Use less at once, or set limits.memory to stop it sooner."
        )
    elif flags & frames.OUT_OF_MEMORY:
        notices.append("The sandbox ran out of memory (limits.memory), and the kernel killed a process.")
    if flags & frames.OUT_OF_PROCESSES:
        notices.append(
            Notice("The command reached the limit on processes and threads (limits.processes).", "process_limit")
        )
    notices += [f"{path} is full. {SCRATCH_ADVICE}" for path, flag in limits.FULL.items() if flags & flag]
    return notices
