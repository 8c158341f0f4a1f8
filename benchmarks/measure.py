"""Timing that is fair on a noisy machine: contenders take turns, and are compared by their medians."""

import inspect
import statistics
import time
from typing import NamedTuple


class Timing(NamedTuple):
    median: float
    p99: float

    def __str__(self) -> str:
        return f"{self.median * 1000:,.2f} ms (p99 {self.p99 * 1000:,.2f})"


def summarise(samples: list[float]) -> Timing:
    return Timing(statistics.median(samples), sorted(samples)[min(int(len(samples) * 0.99), len(samples) - 1)])


async def interleaved(contenders: dict, rounds: int, warm_up: int = 3) -> dict[str, Timing]:
    """Each contender is a plain or async function without arguments."""
    samples = {name: [] for name in contenders}
    for _ in range(warm_up + rounds):
        for name, work in contenders.items():
            began = time.perf_counter()
            if inspect.isawaitable(result := work()):
                await result
            samples[name].append(time.perf_counter() - began)
    return {name: summarise(times[warm_up:]) for name, times in samples.items()}
