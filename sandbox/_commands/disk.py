"""Holds a sandbox to `limits.disk` by measuring it from the host, where nothing inside can switch that off."""

import time
from collections.abc import Callable

import anyio
import anyio.to_thread

from .._base.errors import BackendError

_FASTEST_WRITER = 1 << 30  # Bytes a second. The next measurement comes before such a writer could reach the limit.
_SHORTEST_PAUSE = 0.25
_LONGEST_PAUSE = 30.0
_REST_FACTOR = 4  # Measuring takes at most a fifth of the time.
_MAX_FAILURES = 10  # In a row. A single one may come from a file that went while it was counted.


async def until_over(limit: int, disk_usage: Callable[[], int]) -> BackendError:
    """Returns why the sandbox must end."""
    used = failures = 0
    seconds_to_measure = 0.0
    while True:
        pause = min((limit - used) / _FASTEST_WRITER, _LONGEST_PAUSE)
        await anyio.sleep(max(pause, _SHORTEST_PAUSE, _REST_FACTOR * seconds_to_measure))
        began = time.monotonic()
        try:
            used = await anyio.to_thread.run_sync(disk_usage, abandon_on_cancel=True)
            failures = 0
        except Exception as error:  # One that escaped would end the sandbox with no word of the cause.
            failures += 1
            if failures == _MAX_FAILURES:
                message = f"The sandbox was ended, since its use of the disk (limits.disk) cannot be measured: {error}"
                return BackendError(message, code="disk_limit")
        seconds_to_measure = time.monotonic() - began
        if used > limit:
            return BackendError(
                f"The sandbox was ended, since it had written {used >> 20:,} MiB, and limits.disk is "
                f"{limit >> 20:,} MiB. Write less, or raise that limit.",
                code="disk_limit",
            )
