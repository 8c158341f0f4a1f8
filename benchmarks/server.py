"""Measures `sandbox serve` on loopback: beside SWE-ReX, and with many Docker sandboxes open. Prints Markdown.

Needs Linux, a local Docker engine and the dev extra. Exits 1 if a call fails or something could not be measured.
"""

import argparse
import asyncio
import json
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import product
from pathlib import Path

import aiohttp
import httpx
import peers
from measure import summarise
from report import incomplete, mebibytes, note, ratio, table
from workers import launched

CLIENTS, STARTS, ROUNDS, A_TURN, STRETCHES = 8, 9, 25, 10, 5
POLICIES = {"hosted": "hosted", "untrusted": "untrusted", "pooled": "hosted"}
PAUSES = 60
TEXT = "a line of text\n" * 270
FILE = {"path": "file.txt"}
# What an agent does, and what must be in the answer.
MIX = (
    ("POST", "/run", {"json": {"command": "echo hi"}}, '"hi\\n"'),
    ("POST", "/run", {"json": {"command": "cat file.txt", "stream": True}}, '"exit_code": 0'),
    ("POST", "/tools/bash", {"json": {"command": "ls"}}, "file.txt"),
    ("POST", "/tools/read_file", {"json": FILE}, "a line of text"),
    ("POST", "/tools/grep", {"json": {"pattern": "line", **FILE}}, "a line of text"),
    ("POST", "/tools/glob", {"json": {"pattern": "*.txt"}}, "file.txt"),
    ("PUT", "/files/other-{client}.txt", {"content": TEXT}, ""),
    ("GET", "/files/file.txt", {}, TEXT),
    ("GET", "/archive", {}, TEXT),
    ("GET", "", {}, '"open"'),
)


@contextmanager
def serving(image: str, sandboxes: int):
    """A client of a new server, and the server's process id."""
    with tempfile.TemporaryDirectory() as scratch, open(f"{scratch}/log", "w") as log:
        command = [sys.executable, "-m", "sandbox", "serve", "--port=0", "--image", image]
        command += ["--pool=pooled=2", *(f"--policy={name}={preset}" for name, preset in POLICIES.items())]
        command += [f"--limit={name}={sandboxes}" for name in ("sandboxes", "tenant_sandboxes")]
        command += [f"--workspaces={scratch}/workspaces", f"--first-token={scratch}/token"]
        environment = os.environ | {"SANDBOX_STATE_DIR": f"{scratch}/state"}
        # In a session of its own, as the peer is: Linux shares the processor out by session.
        server = subprocess.Popen(command, env=environment, stderr=log, start_new_session=True)
        try:
            deadline = time.monotonic() + 120
            while '"event": "ready"' not in (said := Path(log.name).read_text()):
                if server.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"The server did not get ready:\n{said}")
                time.sleep(0.1)
            url = next(json.loads(line)["url"] for line in said.splitlines() if '"listening"' in line)
            headers = {"Authorization": f"Bearer {Path(scratch, 'token').read_text().strip()}"}
            with httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False) as client:
                try:
                    yield client, server.pid
                finally:  # A sandbox would outlive the server.
                    for each in client.get("/v1/sandboxes").json():
                        client.delete(f"/v1/sandboxes/{each['id']}")
        finally:
            server.terminate()
            server.wait(300)


def timed(work, *arguments) -> float:
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def call(client: httpx.Client, box: str, method: str, route: str, options: dict, expected: str) -> None:
    # Each client uploads a file of its own, since of two uploads to one name at once, the server refuses one.
    answer = client.request(method, box + route.format(client=threading.get_ident()), **options)
    if not answer.is_success or expected not in answer.text or '"is_error":true' in answer.text:
        note(f"{method} {route} failed: {answer.status_code} {answer.text[:200]}")


def started(client: httpx.Client, policy: str = "hosted") -> str:
    box = f"/v1/sandboxes/{client.post('/v1/sandboxes', json={'policy': policy}).raise_for_status().json()['id']}"
    call(client, box, *MIX[0])
    return box


async def echoes(client: httpx.Client, box: str, reconnect: bool, count: int, pause: float = 0) -> list[float]:
    """Through the HTTP library that SWE-ReX's client uses, so that it is the servers that differ."""
    times, headers = [], {"Authorization": client.headers["Authorization"]}
    async with aiohttp.ClientSession(headers=headers, connector=aiohttp.TCPConnector(force_close=reconnect)) as session:
        for _ in range(count):
            time.sleep(pause)
            began = time.perf_counter()
            async with session.post(f"{client.base_url}{box}/run", json={"command": "echo hi"}) as answer:
                if (result := await answer.json()).get("stdout") != "hi\n":
                    note(f"A warm command failed: {result}")
            times.append(time.perf_counter() - began)
    return times


def beside_swe_rex(client: httpx.Client, image: str) -> None:
    first, pooled, their_first = [], [], []
    samples = {"Create and first command": (first, their_first), "The same from a pool": (pooled, their_first)}
    with launched(["SWE-ReX"], image) as workers:
        if not workers:
            return
        for turn in range(STARTS):
            if turn:
                workers[0].ask("close")
            for policy, times in (("pooled", pooled), ("hosted", first)):
                began = time.perf_counter()
                box = started(client, policy)
                times.append(time.perf_counter() - began)
                client.delete(box).raise_for_status()
                time.sleep(0.5)  # in which the pool is filled again
            their_first.append(workers[0].start())
        boxes = {policy: started(client, policy) for policy in ("hosted", "untrusted")}
        for _, (policy, box), reconnect in product(range(ROUNDS), boxes.items(), (False, True)):
            name = f"Back to back, `{policy}`" + ", a connection each" * reconnect
            ours, theirs = samples.setdefault(name, ([], []))
            ours += asyncio.run(echoes(client, box, reconnect, A_TURN))
            theirs += [workers[0].ask("run", "echo hi", expect="hi\n").seconds for _ in range(A_TURN)]
        ours, theirs = samples.setdefault("After a pause, `hosted`", ([], []))
        for _ in range(PAUSES // A_TURN):
            ours += asyncio.run(echoes(client, boxes["hosted"], False, 1 + A_TURN, 0.5))[1:]
            theirs += [time.sleep(0.5) or workers[0].ask("run", "echo hi").seconds for _ in range(A_TURN)]
        for box in boxes.values():
            client.delete(box).raise_for_status()
        workers[0].ask("close")
    timings = {name: [*map(summarise, pair)] for name, pair in samples.items()}
    rows = [(name, ours, theirs, ratio(ours, theirs)) for name, (ours, theirs) in timings.items()]
    table("Over HTTP, beside SWE-ReX (whose client always reconnects)", ("", "Ours", "SWE-ReX", "Ours / theirs"), rows)


def kibibytes(file: str, field: str) -> int:
    return int(Path(file).read_text().partition(f"\n{field}:")[2].split()[0]) << 10


def descriptors(pid: int) -> int:
    """The least of a few looks, since the size check holds some for a moment."""
    return min(time.sleep(0.05) or len(os.listdir(f"/proc/{pid}/fd")) for _ in range(20))


def processor_seconds(pid: int) -> float:
    """Its own, and those of its ended children."""
    return sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15])) / 100


def container_memory(boxes: list[str]) -> int:
    """The proportional set size of these sandboxes' containers, with the engine's shim for each."""
    names = [f"sandbox-kept-{box.rpartition('/')[2]}" for box in boxes]
    firsts = peers.output_of("docker", "inspect", "--format", "{{.State.Pid}}", *names).split()
    parents = dict(line.split() for line in peers.output_of("ps", "-eo", "pid=,ppid=").splitlines())
    members = {parents[pid] for pid in firsts}
    while more := {pid for pid, parent in parents.items() if parent in members} - members:
        members |= more
    return sum(kibibytes(f"/proc/{pid}/smaps_rollup", "Pss") for pid in members)


def under_load(client: httpx.Client, pid: int, sandboxes: int, calls: int) -> None:
    def memory() -> int:
        return kibibytes(f"/proc/{pid}/status", "VmRSS")

    chosen, rows = random.Random(0), []
    empty_memory, empty_descriptors = memory(), descriptors(pid)
    with ThreadPoolExecutor(CLIENTS) as pool:
        began = time.perf_counter()
        boxes = list(pool.map(lambda _: started(client), range(sandboxes)))
        opening = time.perf_counter() - began
        for box in boxes:
            call(client, box, "PUT", "/files/file.txt", {"content": TEXT}, "")
        list(pool.map(lambda box: [call(client, box, *request) for request in MIX], boxes))
        rows.append(("0, after warming up", "", "", "", descriptors(pid), mebibytes(memory())))
        for stretch in range(1, STRETCHES + 1):
            work = [(chosen.choice(boxes), *chosen.choice(MIX)) for _ in range(calls // STRETCHES)]
            began, used = time.perf_counter(), processor_seconds(pid)
            times = list(pool.map(lambda each: timed(call, client, *each), work))
            rate, cost = len(work) / (time.perf_counter() - began), (processor_seconds(pid) - used) / len(work)
            figures = (f"{rate:,.0f}", summarise(times), f"{cost * 1000:.1f} ms", descriptors(pid), mebibytes(memory()))
            rows.append((f"{stretch * len(work):,}", *figures))
        columns = ("Calls", "A second", "Each", "Server's processor time", "Descriptors", "Server's memory")
        table(f"{sandboxes} sandboxes open, {CLIENTS} clients, mixed calls", columns, rows)
        used = processor_seconds(pid)
        time.sleep(20)
        costs = {
            "Processor time at rest": f"{(processor_seconds(pid) - used) / 20 / sandboxes:.3%} of a core",
            "Memory in the server": mebibytes((memory() - empty_memory) // sandboxes),
            "Descriptors in the server": f"{(descriptors(pid) - empty_descriptors) / sandboxes:.1f}",
            "Memory of its container and the engine's shim": mebibytes(container_memory(boxes) // sandboxes),
            "Started": f"{sandboxes / opening:.1f} a second",
        }
        table("The cost of an open sandbox", ("", "Each"), costs.items())
        list(pool.map(lambda box: client.delete(box).raise_for_status(), boxes))
    print(f"\nThe server with none: {mebibytes(empty_memory)} and {empty_descriptors} descriptors.", end=" ")
    print(f"After deleting them all: {mebibytes(memory())} and {descriptors(pid)}. Failures: {len(incomplete)}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", default="python:3.13-slim", help="one that the engine has, with bash and python3")
    parser.add_argument("--peers", type=Path, default=peers.HOME, help="where SWE-ReX's environment is installed")
    parser.add_argument("--sandboxes", type=int, default=200)
    parser.add_argument("--database", help="an empty PostgreSQL database, to measure a replica")
    parser.add_argument("--calls", type=int, default=20_000)
    arguments = parser.parse_args()
    if arguments.database:
        os.environ["SANDBOX_SERVER_DATABASE"] = arguments.database
    peers.HOME = arguments.peers.resolve()
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}. Image: {arguments.image}. Peer: {peers.SWE_REX}.")
    with serving(arguments.image, arguments.sandboxes) as (client, pid):
        beside_swe_rex(client, arguments.image)
        under_load(client, pid, arguments.sandboxes, arguments.calls)
    sys.exit(bool(incomplete))


if __name__ == "__main__":
    main()
