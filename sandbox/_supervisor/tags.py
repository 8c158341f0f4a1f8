"""A number that the host gives a command, and that each process hands down to those that it starts.

By it the host knows, at an exec, what has been decided about the caller's ancestors. Their IDs would not
tell, since a parent may have exited or have run another program since it forked. So the number lies in a
resource limit that is inherited and has no effect (RLIMIT_LOCKS).

    Soft limit   Hard limit   The process
    none         none         is the supervisor's, a service or a host of tools, and is not watched
    the tag      none         is a reaper's child, about to run the first program of a command
    the tag      MAX_TAG      belongs to a command

A hostile command can change a tag, as it can rename a program. Rules are a guardrail, and no boundary.
"""

import resource

from .frames import MAX_TAG

NONE = resource.RLIM_INFINITY
_LIMIT = 10  # RLIMIT_LOCKS, which Python does not name.


def is_usable() -> bool:
    return resource.getrlimit(_LIMIT) == (NONE, NONE)


def give_to_children(tag: int) -> None:
    """For a reaper."""
    resource.setrlimit(_LIMIT, (tag, NONE))


def read(thread: int) -> tuple[int, bool]:
    """The thread's tag, and whether that is sealed."""
    soft, hard = resource.prlimit(thread, _LIMIT)
    return soft, hard != NONE


def seal(thread: int, tag: int) -> None:
    resource.prlimit(thread, _LIMIT, (tag, MAX_TAG))
