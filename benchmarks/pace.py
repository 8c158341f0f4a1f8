"""At an agent's pace: one command after a second of thought, and many sandboxes that only wait."""

import asyncio
import os
import random
import resource
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path

from measure import summarise
from report import mebibytes, note, ratio, table
from workers import BARE, BUBBLEWRAP, DOCKER, Worker, in_turn, launched, repository

from sandbox import Sandbox, SandboxPolicy

DIRECTORIES, COMMANDS, IDLE = 20_000, 100, 1000
PEER = "SWE-ReX"
SETTLING_SECONDS = 32  # By then an idle sandbox has ended its spare processes.


def pace(image: str) -> None:
    """Each contender's commands are a second apart, and the machine is still for a fifth of that before each."""
    with tempfile.TemporaryDirectory() as scratch:
        for index in range(DIRECTORIES):
            Path(scratch, f"package{index // 100}", f"module{index}").mkdir(parents=True)
        with launched([BARE, BUBBLEWRAP, DOCKER, "ours, Landlock", PEER], image, repository(Path(scratch))) as workers:
            in_turn(workers, Worker.start)

            def after_a_pause(worker: Worker) -> float:
                time.sleep(1 / len(workers))
                return worker.ask("run", "echo hi", expect="hi\n").seconds

            timings = {
                name: summarise(times[1:]) for name, times in in_turn(workers, after_a_pause, 1 + COMMANDS).items()
            }
            in_turn(workers, lambda worker: worker.ask("close"))
    table(
        f"`echo hi` a second apart, in a repository of {DIRECTORIES:,} directories",
        ["", "Median", "Time over subprocess.run's", f"Speed over {PEER}'s"],
        (
            [name, each, ratio(each, timings.get(BARE)), ratio(timings.get(PEER), each)]
            for name, each in timings.items()
        ),
    )


def _family() -> list[int]:
    """This process and all that descend from it."""
    found = [os.getpid()]
    for pid in found:  # it grows as it is read
        found += (
            int(each) for file in Path(f"/proc/{pid}/task").glob("*/children") for each in file.read_text().split()
        )
    return found


def _memory() -> int:
    rollups = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in _family())
    return sum(int(text.partition("\nPss:")[2].split()[0]) << 10 for text in rollups)


def _processor_seconds(pids: list[int]) -> float:
    return (
        sum(int(file.read_text().split()[0]) for pid in pids for file in Path(f"/proc/{pid}/task").glob("*/schedstat"))
        / 1e9
    )


async def _idle(scratch: Path) -> list[tuple[str, object]]:
    async def answers(box: Sandbox) -> bool:
        return (await box.run("echo hi")).stdout == "hi\n"

    async def opened(number: int) -> Sandbox:
        async with starting:
            (workspace := scratch / str(number)).mkdir()
            box = await stack.enter_async_context(Sandbox(workspace, SandboxPolicy(mechanism="bubblewrap")))
            await answers(box)
            return box

    async with AsyncExitStack() as stack:
        starting = asyncio.Semaphore(4)
        await opened(IDLE)
        before, began = _memory(), time.monotonic()
        boxes = await asyncio.gather(*map(opened, range(IDLE)))
        opening = time.monotonic() - began
        await asyncio.sleep(SETTLING_SECONDS)
        settled = (_memory() - before) // IDLE
        pids = _family()
        children, own = _processor_seconds(pids[1:]), time.process_time()
        await asyncio.sleep(10)
        own, children = time.process_time() - own, _processor_seconds(pids[1:]) - children
        answered = sum([await answers(box) for box in random.sample(boxes, IDLE)])
        await asyncio.sleep(1)
        after_a_command = (_memory() - before) // IDLE
    if answered < IDLE:
        note(f"{IDLE - answered} did not answer")
    return [
        ("Answered afterwards", f"{answered:,}"),
        ("Opened", f"{IDLE / opening:.0f} a second"),
        ("Memory of each, with its share of this process", mebibytes(settled)),
        ("The same soon after a command", mebibytes(after_a_command)),
        ("Processor time of all, in 10 s", f"{own * 1000:.1f} ms here, {children * 1000:.1f} ms inside"),
    ]


def idle(image: str) -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 1 << 16), most))
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as state:
        os.environ["SANDBOX_STATE_DIR"] = state
        table(f"{IDLE:,} idle bubblewrap sandboxes in one process", ["", ""], asyncio.run(_idle(Path(scratch))))
        del os.environ["SANDBOX_STATE_DIR"]
