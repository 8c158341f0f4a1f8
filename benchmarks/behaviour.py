"""What is left after a timeout, and after the program that owns the sandbox is killed. Seen from the host."""

import os
import signal
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from peers import Unavailable
from report import table
from workers import EVERYONE, Worker, in_turn, launched

TIMEOUT, GRACE = 4, 3


def _sleepers(seconds: str) -> list[int]:
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if path.read_bytes() == f"sleep\0{seconds}\0".encode():
                found.append(int(path.parent.name))
    return found


@contextmanager
def _marker() -> Iterator[str]:
    """A duration that tells our own `sleep` processes from all others. Those still alive are killed afterwards."""
    seconds = f"600.{int.from_bytes(os.urandom(6))}"
    try:
        yield seconds
    finally:
        for pid in _sleepers(seconds):
            with suppress(OSError):  # another user's goes with its container
                os.kill(pid, signal.SIGKILL)


def _start_three(worker: Worker, seconds: str, timeout: int | None) -> bool:
    """One in the foreground, one in the background and one in a session of its own; all deaf to SIGTERM."""
    worker.send("run", f'trap "" TERM; (setsid sleep {seconds} &); sleep {seconds} & sleep {seconds}; :', timeout)
    deadline = time.monotonic() + TIMEOUT
    while len(_sleepers(seconds)) < 3:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
    return True


def _after_timeout(worker: Worker) -> str:
    with _marker() as seconds:
        started = _start_three(worker, seconds, TIMEOUT)
        try:
            worker.receive()
        except Unavailable as error:  # most report a timeout as an error
            if str(error).startswith("NotImplementedError"):
                return "has no timeout"
        time.sleep(GRACE)
        return str(len(_sleepers(seconds))) if started else "not seen to start"


def _after_kill(worker: Worker) -> tuple[str, str]:
    with _marker() as seconds:
        started = _start_three(worker, seconds, None)
        os.kill(worker.process.pid, signal.SIGKILL)
        time.sleep(GRACE)
        container = "left" if worker.has_container() else "removed" if worker.container else ""
        return str(len(_sleepers(seconds))) if started else "not seen to start", container


def behaviour(image: str) -> None:
    columns = []
    for observe in (_after_timeout, _after_kill):  # each on a fresh sandbox, since a timeout may end one
        with launched(EVERYONE, image) as workers, ThreadPoolExecutor(len(EVERYONE)) as threads:
            in_turn(workers, Worker.start)
            columns.append(dict(zip([each.name for each in workers], threads.map(observe, workers), strict=True)))
    timed_out, killed = columns
    table(
        f"Of three processes, how many live {GRACE} seconds later",
        ["", "After a timeout", "After the owner is killed", "Its container then"],
        ([name, timed_out[name], *killed[name]] for name in timed_out if name in killed),
    )
