"""What a start costs with no daemon: a sandbox on the host's tools, and forks of a prepared image."""

import asyncio
import os
import subprocess
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path

import peers
from measure import summarise
from report import ratio, table
from workers import repository

from sandbox import Sandbox, SandboxPolicy, remove_snapshot

FORKS = 16
OPENINGS = 40
SINGLE_FORKS = 20
FORK_ROUNDS = 5
PAUSE = 0.1  # in seconds, so that one contender's clearing up is not in the other's time
PREPARE = "mkdir -p data && for n in $(seq 500); do seq 200 >data/$n; done"
CHECK = "tail -n 1 data/500"
DOCKER_RUN = ("run", "--rm", "--network=none", "--workdir=/testbed")


def in_image(image: str, backend: str = "docker") -> SandboxPolicy:
    return SandboxPolicy(backend=backend, container={"image": image, "workdir": "/testbed", "writable_root": True})


async def _in_turns(contenders: list, rounds: int) -> list:
    """Each contender is an async function that returns the seconds which count. The first round only warms up."""
    times = [[] for _ in contenders]
    for _ in range(1 + rounds):
        for contender, own in zip(contenders, times, strict=True):
            await asyncio.sleep(PAUSE)
            own.append(await contender())
    return [summarise(own[1:]) for own in times]


async def _opening(workspace: Path) -> list:
    async def ours() -> float:
        began = time.perf_counter()
        async with Sandbox(workspace, SandboxPolicy(mechanism="bubblewrap")) as box:
            assert (await box.run("echo hi")).stdout == "hi\n"
            return time.perf_counter() - began

    async def bare() -> float:
        mounts = ["--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc", "--bind", workspace, workspace]
        began = time.perf_counter()
        assert (
            subprocess.check_output(["bwrap", "--unshare-all", *mounts, "bash", "--norc", "-c", "echo hi"]) == b"hi\n"
        )
        return time.perf_counter() - began

    mine, theirs = await _in_turns([ours, bare], OPENINGS)
    return ["Open and first command under bubblewrap, in a repository", mine, "bare `bwrap`", theirs]


async def _one_fork(image: str, policy: SandboxPolicy) -> list:
    async def ours() -> float:
        began = time.perf_counter()
        async with Sandbox.from_snapshot(snapshot) as fork:
            assert (await fork.run(CHECK)).stdout == "200\n"
        return time.perf_counter() - began

    async def dockers() -> float:
        began = time.perf_counter()
        peers.output_of("docker", *DOCKER_RUN, image, "true")
        return time.perf_counter() - began

    async with Sandbox(None, policy) as box:
        await box.run(PREPARE)
        snapshot = await box.snapshot()
    try:
        mine, theirs = await _in_turns([ours, dockers], SINGLE_FORKS)
    finally:
        remove_snapshot(snapshot)
    return ["Fork a snapshot with no daemon, run a command and close", mine, "`docker run --rm`", theirs]


async def _our_forks(policy: SandboxPolicy) -> float:
    async def attempt() -> None:
        fork = await stack.enter_async_context(Sandbox.from_snapshot(snapshot))
        assert (await fork.run(CHECK)).stdout == "200\n"

    async with Sandbox(None, policy) as box, AsyncExitStack() as stack:
        await box.run(PREPARE)
        began = time.perf_counter()
        snapshot = await box.snapshot()
        stack.callback(remove_snapshot, snapshot)
        await asyncio.gather(*(attempt() for _ in range(FORKS)))
        return time.perf_counter() - began


async def _dockers_forks(image: str) -> float:
    """Each to its first output, as ours are. Removing them is left out for both."""
    prepared = peers.output_of("docker", *DOCKER_RUN, "--detach", image, "sleep", "1000")
    peers.output_of("docker", "exec", prepared, "sh", "-c", PREPARE)
    began = time.perf_counter()
    saved = peers.output_of("docker", "commit", prepared)
    command = ["docker", *DOCKER_RUN, "--interactive", saved, "sh", "-c", f"{CHECK}; cat"]
    forks = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(FORKS)]
    assert [each.stdout.readline() for each in forks] == [b"200\n"] * FORKS
    seconds = time.perf_counter() - began
    for each in forks:
        each.communicate()
    peers.output_of("docker", "rm", "--force", prepared)
    peers.output_of("docker", "rmi", "--force", saved)
    return seconds


async def _many_forks(image: str, no_daemon: SandboxPolicy) -> list[list]:
    policies = {
        "an image with no daemon": no_daemon,
        "a view on the host's tools": SandboxPolicy(mechanism="bubblewrap"),
        "a container": in_image(image),
    }
    contenders = [lambda policy=policy: _our_forks(policy) for policy in policies.values()]
    *mine, theirs = await _in_turns([*contenders, lambda: _dockers_forks(image)], FORK_ROUNDS)
    peer = f"`docker commit` and {FORKS} `docker run`"
    return [
        [f"A snapshot and {FORKS} forks of {kind}", each, peer, theirs]
        for kind, each in zip(policies, mine, strict=True)
    ]


async def _rows(image: str, scratch: Path) -> list[list]:
    archive = scratch / "image.tar"
    peers.output_of("docker", "save", "--output", archive, image)
    no_daemon = in_image(f"docker-archive:{archive}", "local")
    return [
        await _opening(repository(scratch / "workspace")),
        await _one_fork(image, no_daemon),
        *await _many_forks(image, no_daemon),
    ]


def starting(image: str) -> None:
    peers.require("bwrap")
    peers.require_image(image)
    # An overlay needs a state directory on a disk, which /tmp may not be.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        os.environ["SANDBOX_STATE_DIR"] = f"{scratch}/state"
        try:
            rows = asyncio.run(_rows(image, Path(scratch)))
        finally:
            del os.environ["SANDBOX_STATE_DIR"]
    columns = ["", "Ours", "Beside", "That", "Ours over that", "That over ours"]
    table("Starting", columns, ([*row, ratio(row[1], row[3]), ratio(row[3], row[1])] for row in rows))
