"""The processor time and memory of containers, from the engine's own counters."""

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import docker
import docker.errors

from ..consumption import Consumption
from .engine import connect, engine_errors, retried
from .owners import running_by_name

# Before version 25, Docker answers all such requests together once a second. So many must be waiting.
_AT_ONCE = 64


def measure(names: Collection[str]) -> dict[str, Consumption]:
    api = connect().ping_api
    with engine_errors("measure containers"), ThreadPoolExecutor(_AT_ONCE) as threads:
        wanted = {name: container for name, container in running_by_name().items() if name in names}
        found = threads.map(partial(_read, api), wanted.values())
        return {name: each for name, each in zip(wanted, found, strict=True) if each}


def _read(api: docker.APIClient, container_id: str) -> Consumption | None:
    """Returns None for a container that has just stopped."""
    try:
        stats: Any = retried(lambda: api.stats(container_id, stream=False, one_shot=True))
    except (docker.errors.APIError, ValueError):  # Some engines then send an empty body.
        return None
    memory = stats.get("memory_stats") or {}
    nanoseconds = stats.get("cpu_stats", {}).get("cpu_usage", {}).get("total_usage")
    if not nanoseconds:
        return None
    # This is what `docker stats` subtracts, under cgroup v1 and v2. Podman has done so already.
    parts = memory.get("stats") or {}
    cache = parts.get("total_inactive_file", parts.get("inactive_file", 0))
    return Consumption(container_id, max(memory.get("usage", 0) - cache, 0), cpu_seconds=nanoseconds / 1e9)
