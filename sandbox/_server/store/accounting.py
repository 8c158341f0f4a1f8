"""From one look at a sandbox to the next: how much it has used in between. No I/O."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from pydantic import BaseModel

from ...manage import Consumption

HOUR = 3600
_GIB = 1 << 30


@dataclass(frozen=True)
class Sample:
    """One look at a sandbox."""

    time: float
    is_running: bool = False
    seen_running: float = 0  # the seconds for which this replica has seen it run, since its last sample
    consumption: Consumption | None = None
    disk: int | None = None


class Mark(BaseModel):
    """How a sandbox stood when its usage was last recorded."""

    time: float
    is_running: bool = False
    container: str | None = None
    cpu_seconds: float = 0  # the engine's counter for that container
    counted_at: float = 0  # when that counter was read
    cpu: float | None = None
    memory: int | None = None
    disk: int | None = None


class Amounts(NamedTuple):
    running_seconds: float
    cpu_seconds: float
    memory_gib_seconds: float
    disk_gib_seconds: float


def advance(before: Mark, sample: Sample) -> tuple[Mark, Amounts]:
    elapsed = max(sample.time - before.time, 0)
    disk = before.disk if sample.disk is None else sample.disk
    changes = {"time": before.time + elapsed, "is_running": sample.is_running, "cpu": None, "memory": None}
    after = before.model_copy(update=changes | {"disk": disk})
    running = min(sample.seen_running, elapsed)
    cpu_seconds, memory = 0.0, before.memory or 0

    if found := sample.consumption:
        # A container that starts again from its disk keeps its id, and its counter starts at zero.
        is_reset = found.cpu_seconds is not None and found.cpu_seconds < before.cpu_seconds
        is_same_run = found.container == before.container and not is_reset
        if is_same_run and before.is_running and sample.is_running:
            running = elapsed  # It also ran while no server was looking.
        if found.cpu_seconds is None:
            after.cpu = found.cores
            cpu_seconds = (found.cores or 0) * running
        elif is_same_run:
            cpu_seconds = found.cpu_seconds - before.cpu_seconds
            after.cpu = _rate(cpu_seconds, sample.time - before.counted_at)
        else:
            cpu_seconds = found.cpu_seconds
            after.cpu = _rate(cpu_seconds, max(running, 1))  # A start's burst is no rate over so short a time.
        after.container, after.cpu_seconds, after.counted_at = found.container, found.cpu_seconds or 0, sample.time
        after.memory = memory = found.memory

    return after, Amounts(running, cpu_seconds, memory * running / _GIB, (disk or 0) * elapsed / _GIB)


def _rate(amount: float, seconds: float) -> float | None:
    return amount / seconds if seconds > 0 else None


def by_hour(amounts: Amounts, start: float, end: float) -> Iterator[tuple[int, Amounts]]:
    """Spreads them evenly over the time, and yields the start of each hour with its share."""
    if end <= start:
        yield int(end // HOUR) * HOUR, amounts
        return
    for hour in range(int(start // HOUR) * HOUR, int(end) + 1, HOUR):
        share = (min(end, hour + HOUR) - max(start, hour)) / (end - start)
        if share > 0:
            yield hour, Amounts(*(amount * share for amount in amounts))
