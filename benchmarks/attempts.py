"""What evals do: a pool, a private view, forks of a prepared state, and files inside an image."""

import asyncio
import subprocess
import tempfile
import time
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import peers
from measure import interleaved, summarise
from report import ratio, table
from scale import fill
from workers import IN_IMAGE, Worker, in_turn, launched, repository

from sandbox import Sandbox, SandboxPolicy, SandboxPool, remove_snapshot

FORKS, ROUNDS = 16, 3
PREPARE = "mkdir -p data && for n in $(seq 500); do seq 200 >data/$n; done"


def _in_image(image: str) -> SandboxPolicy:
    return SandboxPolicy(backend="docker", container={"image": image, "workdir": "/testbed", "writable_root": True})


async def _pool(image: str) -> list:
    ours, theirs = [], []
    async with SandboxPool(_in_image(image), size=2) as pool:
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


async def _our_forks(policy: SandboxPolicy) -> float:
    async def attempt() -> None:
        fork = await stack.enter_async_context(Sandbox.from_snapshot(snapshot))
        assert (await fork.run("tail -n 1 data/500")).stdout == "200\n"

    async with Sandbox(None, policy) as box, AsyncExitStack() as stack:
        await box.run(PREPARE)
        began = time.perf_counter()
        stack.callback(remove_snapshot, snapshot := await box.snapshot())
        await asyncio.gather(*(attempt() for _ in range(FORKS)))
        return time.perf_counter() - began


def _dockers_forks(image: str) -> float:
    """Each to its first output, as ours are. Removing them is left out for both."""
    docker, run = partial(peers.output_of, "docker"), ("run", "--rm", "--network=none", "--workdir=/testbed")
    prepared = docker(*run, "--detach", image, "sleep", "1000")
    docker("exec", prepared, "sh", "-c", PREPARE)
    began = time.perf_counter()
    saved = docker("commit", prepared)
    command = ["docker", *run, "--interactive", saved, "sh", "-c", "tail -n 1 data/500; cat"]
    forks = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(FORKS)]
    assert [each.stdout.readline() for each in forks] == [b"200\n"] * FORKS
    seconds = time.perf_counter() - began
    for each in forks:
        each.communicate()
    docker("rm", "--force", prepared)
    docker("rmi", "--force", saved)
    return seconds


async def _forks(image: str) -> list[list]:
    rounds = [
        (
            await _our_forks(_in_image(image)),
            await _our_forks(SandboxPolicy(mechanism="bubblewrap")),
            _dockers_forks(image),
        )
        for _ in range(ROUNDS)
    ]
    contained, local, theirs = (summarise(list(column)) for column in zip(*rounds, strict=True))
    peer = f"`docker commit` and {FORKS} `docker run`"
    return [
        [f"{FORKS} forks of a container", contained, peer, theirs],
        ["The same with no daemon", local, peer, theirs],
    ]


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
    rows = [asyncio.run(_pool(image)), asyncio.run(_views()), *asyncio.run(_forks(image)), *_files(image)]
    columns = ["", "Ours", "Beside", "That", "Ours over that", "That over ours"]
    table("Pools, views and forks", columns, ([*row, ratio(row[1], row[3]), ratio(row[3], row[1])] for row in rows))
