"""What git's exchange costs: a commit, a command and an opening, beside the host and beside another release."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from measure import summarise
from report import ratio, table
from scale import fill

# Each release has a process of its own. It reads commands, and prints how long each took.
WORKER = """
import json, subprocess, sys, time
from sandbox import SandboxPolicy, SyncSandbox

def opened():
    return SyncSandbox(sys.argv[1], SandboxPolicy(backend="local", mechanism="bubblewrap")).open()

box = None
for line in sys.stdin:
    command = json.loads(line)
    if command is None and box:
        box.close()
    began = time.perf_counter()
    if sys.argv[2] == "host":
        subprocess.run(["bash", "--norc", "-c", command or "true"], cwd=sys.argv[1], check=True, capture_output=True)
    else:
        box = box if command else opened()
        assert box.run(command or "true").exit_code == 0
    print(time.perf_counter() - began, flush=True)
if box:
    box.close()
"""
GIT = "git -c user.name=A -c user.email=a@example.com -c gc.auto=0 -c maintenance.auto=false"
COMMIT = f"date +%N >>changed.txt && {GIT} commit -qam change"
HOST, THIS, OTHER = "the host", "this", "the other release"
PAUSE = 0.2  # An agent thinks between its commands.


def shell(directory: Path, script: str) -> None:
    subprocess.run(["bash", "-ec", script], cwd=directory, check=True, capture_output=True)


def make_repository(directory: Path, files: int = 100, branches: int = 0, submodules: int = 0) -> None:
    fill(directory, files)
    (directory / "changed.txt").touch()
    shell(directory, f"git init -q; git add -A; {GIT} commit -qm first; git repack -adq")
    shell(directory, f"seq -f 'create refs/heads/b%g HEAD' {branches} | git update-ref --stdin")
    if submodules:
        library = directory.with_name(f"{directory.name}-library")
        make_repository(library, files=1)
        adding = f"git -c protocol.file.allow=always submodule add -q {library} modules/$number"
        shell(directory, f"for number in $(seq {submodules}); do {adding}; done; {GIT} commit -qm modules")


def in_turn(workers: dict, command: str | None, rounds: int) -> dict:
    """None asks for a new sandbox. The first round is not counted."""
    samples = {name: [] for name in workers}
    for _ in range(rounds + 1):
        for name, worker in workers.items():
            time.sleep(PAUSE)
            print(json.dumps(command), file=worker.stdin, flush=True)
            samples[name].append(float(worker.stdout.readline()))
    return {name: summarise(times[1:]) for name, times in samples.items()}


def measure(label: str, shape: dict, pythons: dict[str, str], rounds: int) -> list[list]:
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        model, workers = Path(scratch, "model"), {}
        make_repository(model, **shape)
        for number, (name, python) in enumerate(pythons.items()):
            shell(Path(scratch), f"cp -a model {number}; git -C {number} status")
            command = [python, "-P", "-c", WORKER, f"{scratch}/{number}", "host" if name == HOST else "sandbox"]
            environment = {**os.environ, "SANDBOX_STATE_DIR": f"{scratch}/state{number}"}
            worker = subprocess.Popen(
                command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
            )
            workers[name] = stack.enter_context(worker)
        works = {"open and first command": None, "`echo hi`": "echo hi", "a commit": COMMIT}
        rows = []
        for work, command in works.items():
            times = in_turn(workers, command, rounds)
            ratios = [ratio(times[THIS], times[name]) for name in times if name != THIS]
            rows.append([f"{label}: {work}", *times.values(), *ratios])
        return rows


SHAPES = {
    "small": ("100 files", {}, 30),
    "large": ("100,000 files", {"files": 100_000}, 9),
    "branches": ("19,000 loose branches", {"branches": 19_000}, 3),
    "submodules": ("300 submodules", {"submodules": 300}, 3),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--beside", metavar="PYTHON", help="an interpreter that has another release installed")
    parser.add_argument("--shape", action="append", choices=SHAPES, help="by default, all")
    arguments = parser.parse_args()
    pythons = {THIS: sys.executable, HOST: sys.executable} | ({OTHER: arguments.beside} if arguments.beside else {})
    rows = []
    for label, shape, rounds in (SHAPES[name] for name in arguments.shape or SHAPES):
        rows += measure(label, shape, pythons, rounds)
    table("git under bubblewrap", ["", *pythons, *(f"beside {name}" for name in pythons if name != THIS)], rows)


if __name__ == "__main__":
    main()
