"""What evals do: a pool, a private view, and files inside an image."""

import asyncio
import tempfile
import time
from functools import partial
from pathlib import Path

import peers
from measure import interleaved, summarise
from report import ratio, table
from scale import fill
from starting import in_image
from workers import IN_IMAGE, Worker, in_turn, launched, repository

from sandbox import Sandbox, SandboxPolicy, SandboxPool


async def _pool(image: str) -> list:
    ours, theirs = [], []
    async with SandboxPool(in_image(image), size=2) as pool:
        for _ in range(15):
            began = time.perf_counter()
            async with pool.sandbox() as box:
                await box.run("true")
                ours.append(time.perf_counter() - began)
            while pool.ready < 2:
                await asyncio.sleep(0.05)
            began = time.perf_counter()
            peers.output_of("docker", "run", "--rm", "--network=none", image, "true")
            theirs.append(time.perf_counter() - began)
    return ["From a pool to the first result", summarise(ours), "`docker run --rm`", summarise(theirs)]


async def _views() -> list:
    async def first_result(workspace: Path, times: list[float]) -> None:
        began = time.perf_counter()
        async with Sandbox(workspace, SandboxPolicy(filesystem={"workspace": "private"})) as box:
            await box.run("true")
            times.append(time.perf_counter() - began)

    with tempfile.TemporaryDirectory() as scratch:
        times = {repository(fill(Path(scratch, str(size)), size)): [] for size in (100_000, 100)}
        await interleaved({tree: partial(first_result, tree, each) for tree, each in times.items()}, 9, 0)
    large, small = map(summarise, times.values())
    return ["A private view of 100,000 files, to the first result", large, "One of 100 files", small]


def _files(image: str) -> list[list]:
    write = f"{{ yes {'0123456789' * 6} | head -n 66; echo value=0; }} >sample.txt && realpath sample.txt"
    with launched([IN_IMAGE, "SWE-ReX"], image) as workers:
        in_turn(workers, Worker.start)
        paths = in_turn(workers, lambda worker: worker.ask("run", write).value.strip())

        def turn(method: str, worker: Worker) -> list[float]:
            return [worker.ask(method, *paths[worker.name]).seconds for _ in range(20)]

        rows = []
        for method, label in (("read", "`read_file`"), ("edit", "`edit_file`")):
            turns = in_turn(workers, partial(turn, method), 15).values()
            ours, theirs = (summarise([each for times in own[1:] for each in times]) for own in turns)
            rows.append([f"{label} inside an image", ours, "SWE-ReX", theirs])
        in_turn(workers, lambda worker: worker.ask("close"))
    return rows


def attempts(image: str) -> None:
    rows = [asyncio.run(_pool(image)), asyncio.run(_views()), *_files(image)]
    columns = ["", "Ours", "Beside", "That", "Ours over that", "That over ours"]
    table("Pools, views and images", columns, ([*row, ratio(row[1], row[3]), ratio(row[3], row[1])] for row in rows))
