"""This checkout beside another release of itself, which take turns, on the work of the other benchmarks."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from report import table

# Each release has a process of its own. It reads Python statements, and prints how long each took.
WORKER = """
import json, shutil, subprocess, sys, time
from sandbox import SandboxPolicy, SyncSandbox, checkpoint_files

def opened(backend, directory="small", **settings):
    if backend == "docker":
        settings |= {"backend": "docker", "container": {"image": sys.argv[1]}}
    else:
        settings |= {"mechanism": backend}
    return SyncSandbox(directory, SandboxPolicy(**settings)).open()

def call(tool, **arguments):
    result = box.call(tool, arguments)
    assert not result.is_error, result.text

def run(command):
    call("bash", command=command)

for line in sys.stdin:
    code = compile(json.loads(line), "step", "exec")
    began = time.perf_counter()
    exec(code)
    print(time.perf_counter() - began, flush=True)
"""
GIT = "git -c user.name=A -c user.email=a@example.com -c gc.auto=0 -c maintenance.auto=false"
PRIVATE = "filesystem={'workspace': 'private'}"
GUARDED = "commands={'deny': ['rm -rf']}, redact=['key-[0-9]+'], audit_log='audit.jsonl'"


class Work(NamedTuple):
    name: str
    rounds: int
    timed: str
    setup: str = ""  # once
    before: str = ""  # and `after`, in each round
    after: str = ""
    pause: float = 0.02  # in seconds, so that one release's background work is not in the other's time


def on_backend(backend: str) -> list[Work]:
    opening = f"box = opened({backend!r}); run('true')"
    return [
        Work(f"`echo hi`, {backend}", 150, "run('echo hi')", opening),
        Work(f"Open and first command, {backend}", 15, opening, after="box.close()"),
        Work(f"Close, {backend}", 15, "box.close()", before=opening),
    ]


SMALL = "box = opened('bubblewrap')"
LARGE = "box = opened('bubblewrap', 'large')"
IN_IMAGE = "box = opened('docker', None); call('write_file', path='file', content='a' * 4096)"
WORK = [
    *on_backend("bubblewrap"),
    *on_backend("landlock"),
    *on_backend("docker"),
    Work("`echo hi` with rules, redaction and a log", 150, "run('echo hi')", f"box = opened('bubblewrap', {GUARDED})"),
    Work("`read_file`", 200, "call('read_file', path='0/0.py')", SMALL, pause=0),
    Work("`read_file` inside an image", 100, "call('read_file', path='file')", IN_IMAGE, pause=0),
    Work(
        "`sandbox run -- echo hi`",
        15,
        "subprocess.run([sys.executable, '-P', '-m', 'sandbox', 'run', 'echo hi'], cwd='small', capture_output=True)",
    ),
    Work("A commit", 20, f"run('date +%N >file; git add file; {GIT} commit -qm x')", SMALL, pause=0.2),
    Work("`grep` in 10,000 files", 10, "call('grep', pattern='needle')", LARGE),
    Work("`glob` in 10,000 files", 20, "call('glob', pattern='**/*.txt')", LARGE),
    Work(
        "A first checkpoint of 10,000 files",
        5,
        "box.checkpoint()",
        before=f"[file.unlink(missing_ok=True) for file in checkpoint_files('large')]; {LARGE}",
        after="box.close()",
    ),
    Work("A later one, with nothing changed", 30, "box.checkpoint()", f"{LARGE}; box.checkpoint()"),
    Work(
        "An overlay, to the first result",
        10,
        f"box = opened('bubblewrap', 'large', {PRIVATE}); run('true')",
        after="box.close()",
    ),
    Work(
        "A fork of a local view, to its closing",
        10,
        "box = SyncSandbox.from_snapshot(snapshot).open(); run('true'); box.close()",
        f"{SMALL}; snapshot = box.snapshot(); box.close()",
    ),
]


def make_repository(top: Path, files: int) -> None:
    for number in range(files):
        file = top / str(number // 50) / f"{number}.py"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"value = {number}\n" * 300)
    (top / ".gitignore").write_text("*.log\nbuild/\n")
    (top / "ignored.log").touch()
    subprocess.run(f"git init -q . && git add -A && {GIT} commit -qm first", shell=True, cwd=top, check=True)


def start_worker(python: str, image: str, held: ExitStack) -> subprocess.Popen[str]:
    folder = Path(held.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))
    make_repository(folder / "small", 100)
    make_repository(folder / "large", 10_000)
    environment = {**os.environ, "SANDBOX_STATE_DIR": str(folder / "state")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return held.enter_context(
        subprocess.Popen([python, "-P", "-c", WORKER, image], cwd=folder, env=environment, **pipes)
    )


def step(worker: subprocess.Popen[str], code: str) -> float:
    print(json.dumps(code), file=worker.stdin, flush=True)
    return float(worker.stdout.readline()) * 1000


def measure(work: Work, workers: list[subprocess.Popen[str]]) -> list[float]:
    times: dict[subprocess.Popen[str], list[float]] = {worker: [] for worker in workers}
    for worker in workers:
        step(worker, work.setup)
    for number in range(work.rounds + 1):
        for worker in workers if number % 2 else reversed(workers):
            step(worker, work.before)
            time.sleep(work.pause)
            times[worker].append(step(worker, work.timed))
            step(worker, work.after)
    for worker in workers:
        step(worker, "if 'box' in globals(): box.close()")
    return [statistics.median(times[worker][1:]) for worker in workers]  # The first round warms up.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--beside", required=True, metavar="PYTHON", help="one that has the other release installed")
    parser.add_argument("--image", default="python:3.13-slim", help="one that the engine has, with bash")
    parser.add_argument("--only", default="", help="measure only the work whose name has this in it")
    arguments = parser.parse_args()
    rows = []
    with ExitStack() as held:
        workers = [start_worker(python, arguments.image, held) for python in (sys.executable, arguments.beside)]
        time.sleep(2)  # A checkpoint does not trust the times of newer files.
        for work in WORK:
            if arguments.only in work.name:
                ours, theirs = measure(work, workers)
                rows.append((work.name, f"{ours:.2f}", f"{theirs:.2f}", f"{ours / theirs:.2f}"))
    table("Beside another release", ("Work, in median milliseconds", "This", "The other", "Ratio"), rows)


if __name__ == "__main__":
    main()
