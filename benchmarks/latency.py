"""How long one thing takes, beside the peers: a warm command, a first command, a read, the command line."""

import asyncio
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path

import peers
from measure import Timing, interleaved, summarise
from report import ratio, table
from workers import BARE, DOCKER, DOCKER_PEERS, EVERYONE, SDK, Reply, Worker, in_turn, launched, repository

ROUNDS, TURN_SECONDS = 25, 0.06
STARTS = 9
PEER, FLOOR = "srt echo hi", 'python -c "import asyncio"'
SLOW_CLOSE = 3  # seconds; some peers wait ten, and those are timed once


def _repeated(workers: list[Worker], ask: Callable[[Worker], Reply]) -> dict[str, Timing]:
    """In each turn a contender repeats the work for a moment. The first round only warms up."""

    def turn(worker: Worker) -> list[float]:
        samples = []
        while sum(samples) < TURN_SECONDS and len(samples) < 50:
            samples.append(ask(worker).seconds)
        return samples

    return {name: summarise([*chain(*turns[1:])]) for name, turns in in_turn(workers, turn, 1 + ROUNDS).items()}


def _fastest_peer(timings: dict[str, Timing]) -> Timing | None:
    return min((timings[name] for name in DOCKER_PEERS if name in timings), default=None)


def warm(image: str) -> None:
    with launched(EVERYONE, image) as workers:
        in_turn(workers, Worker.start)
        timings = _repeated(workers, lambda worker: worker.ask("run", "echo hi", expect="hi\n"))
    bare, peer, sdk = timings.get(BARE), _fastest_peer(timings), timings.get(SDK)
    table(
        "Warm `echo hi` in bash, in a git repository",
        ["", "Median", "Time over subprocess.run's", "Speed over the fastest Docker peer's", "Speed over exec_run's"],
        ([name, each, ratio(each, bare), ratio(peer, each), ratio(sdk, each)] for name, each in timings.items()),
    )


def first(image: str) -> None:
    closes: dict[str, list[float]] = {}

    def start_and_close(worker: Worker) -> float:
        seconds, so_far = worker.start(), closes.setdefault(worker.name, [])
        if not so_far or so_far[0] < SLOW_CLOSE:
            so_far.append(worker.ask("close").seconds)
        worker.remove_container()
        return seconds

    with launched([name for name in EVERYONE if name != BARE], image) as workers:
        rounds = in_turn(workers, start_and_close, 1 + STARTS)
    starts = {name: summarise(samples[1:]) for name, samples in rounds.items()}
    ends = {name: summarise(closes[name][1:] or closes[name]) for name in starts}
    peer = _fastest_peer(starts)
    table(
        "Open and first command, then close",
        ["", "First command", "Time over the fastest Docker peer's", "Over the SDK's", "Close", "Over the SDK's"],
        (
            [name, each, ratio(each, peer), ratio(each, starts.get(SDK)), ends[name], ratio(ends[name], ends.get(SDK))]
            for name, each in starts.items()
        ),
    )


def read(image: str) -> None:
    line = "0123456789" * 6 + "abc"
    write = f"yes {line} | head -c 4096 > sample.txt && realpath sample.txt"
    with launched([DOCKER, *DOCKER_PEERS], image) as workers:
        in_turn(workers, Worker.start)
        paths = in_turn(workers, lambda worker: worker.ask("run", write).value.strip())
        timings = _repeated(workers, lambda worker: worker.ask("read", *paths[worker.name], expect=line))
    table(
        "Reading a file of 4 KB",
        ["", "Median", "Speed over the fastest Docker peer's"],
        ([name, each, ratio(_fastest_peer(timings), each)] for name, each in timings.items()),
    )


def cli(image: str) -> None:
    ours = [sys.executable, Path(sys.executable).with_name("sandbox"), "run", "--", "echo", "hi"]
    commands = {"sandbox run -- echo hi": ours, PEER: [peers.node_modules() / ".bin/srt", "echo", "hi"]}
    commands[FLOOR] = [sys.executable, "-c", "import asyncio"]
    with tempfile.TemporaryDirectory() as scratch:
        # An installed package has its bytecode; a checkout may not, so the warm-up writes it here.
        env = os.environ | {"SANDBOX_STATE_DIR": f"{scratch}/state", "PYTHONPYCACHEPREFIX": f"{scratch}/bytecode"}
        for name in ("SANDBOX_POLICY", "PYTHONDONTWRITEBYTECODE"):
            env.pop(name, None)
        options = {"cwd": repository(Path(scratch, "workspace")), "env": env, "stdin": subprocess.DEVNULL}
        run = partial(subprocess.run, check=True, capture_output=True, text=True, timeout=60, **options)
        timings = asyncio.run(interleaved({name: partial(run, argv) for name, argv in commands.items()}, 15, 2))
        imports = run([ours[0], "-X", "importtime", *ours[1:]]).stderr
    table(
        "The whole process, default policy",
        ["", "Median", "Time over sandbox-runtime's", "Over Python's"],
        (
            [f"`{name}`", each, ratio(each, timings[PEER]), ratio(each, timings[FLOOR])]
            for name, each in timings.items()
        ),
    )
    imported = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    heavy = ("docker", "kubernetes", "mcp", "fastapi", "uvicorn")
    print(f"\nOf {', '.join(heavy)}, ours imported: {', '.join(sorted(imported & set(heavy))) or 'none'}.")
