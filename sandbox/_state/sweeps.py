"""Cleaning up after killed owners.

Each kind of state has one function that removes its leftovers and returns their names. `sandbox prune` calls them
all. Each is also called in passing, when something of its kind is made, so that nobody has to prune by hand.
"""

import time
from collections.abc import Callable
from pathlib import Path

from .._base.places import state_root

Sweep = Callable[[], list[str]]

_SECONDS_BETWEEN = 60
_last_runs: dict[tuple[Path, Sweep], float] = {}


def sweep_now_and_then(sweep: Sweep) -> None:
    """Call it, unless this process has done so lately. A server that opens many sandboxes must not pay each time."""
    key = state_root(), sweep
    now = time.monotonic()
    if key not in _last_runs or now - _last_runs[key] > _SECONDS_BETWEEN:
        _last_runs[key] = now
        sweep()
