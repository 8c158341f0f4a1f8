"""Checkpoints beside git: time on trees of two sizes, and memory on one large file.

Run `python benchmarks/checkpoints.py`. It needs git and about 3 GB in the temporary directory.
"""

import os
import resource
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from measure import summarise
from report import ratio

from sandbox._checkpoints.history import History
from sandbox._policy.sections import Filesystem
from sandbox._trees.scan import SETTLE_NANOSECONDS
from sandbox._trees.visits import VisitCache
from sandbox._workspace.files import Access
from sandbox._workspace.resolver import Root
from sandbox._workspace.rules import PathRules

FILES_IN_A_DIRECTORY = 10
ROUNDS = 25


def history_of(tree: Path) -> History:
    """As an open sandbox has it."""
    root = Root(tree)
    return History(Access(root, PathRules(Filesystem()), read_only=False), tree.parent / "store", VisitCache(root))


def git(tree: Path, *arguments: str) -> None:
    options = ["-c", "user.name=Benchmark", "-c", "user.email=benchmark@example.com", "-c", "gc.auto=0"]
    environment = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    subprocess.run(["git", *options, *arguments], cwd=tree, env=environment, check=True, stdout=subprocess.DEVNULL)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def measure_tree(tree: Path, files: int) -> float:
    for number in range(files):
        group = number // FILES_IN_A_DIRECTORY
        directory = tree / f"package{group // 50}" / f"module{group % 50}"
        directory.mkdir(parents=True, exist_ok=True)
        (directory / f"file{number}.py").write_text(f"value = {number}\n" * 100)
    (tree / ".gitignore").write_text("*.pyc\n__pycache__/\n/build\n.venv\n*.log\n")
    git(tree, "init", "-q", "-b", "main")
    time.sleep(SETTLE_NANOSECONDS / 1e9)
    add = seconds(lambda: git(tree, "add", "."))
    git(tree, "commit", "-qm", "All")
    time.sleep(SETTLE_NANOSECONDS / 1e9)
    history = history_of(tree)
    first = seconds(history.checkpoint)
    rounds = [(seconds(history.checkpoint), seconds(lambda: git(tree, "status"))) for _ in range(ROUNDS)]
    again, status = (summarise(list(column)) for column in zip(*rounds, strict=True))

    def after_an_edit() -> float:
        (directory / "edited").write_bytes(os.urandom(100))
        return seconds(history.checkpoint)

    edited = summarise([after_an_edit() for _ in range(ROUNDS)])
    print(f"{files:,} files, first checkpoint: {first:.2f} s, {first / add:.2f}x git add ({add:.2f} s)")
    print(f"{files:,} files, unchanged: {again}, {ratio(again, status)} git status, {status}")
    print(f"{files:,} files, one changed: {edited}, {ratio(edited, status)} that")
    return again.median


def peak_mebibytes(tree: Path, size: int) -> float:
    tree.mkdir()
    with open(tree / "large", "wb") as file:
        for _ in range(size):
            file.write(os.urandom(1 << 20))
    history = history_of(tree)
    history.checkpoint()
    (tree / "large").unlink()
    history.rollback()
    assert (tree / "large").stat().st_size == size << 20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        # First, since a child starts with its parent's peak.
        for size in (16, 1024):
            with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
                peak = fresh.submit(peak_mebibytes, Path(directory, f"large{size}"), size).result()
            print(f"A file of {size:,} MiB, checkpoint and rollback: peak memory {peak:.0f} MiB")
        small, large = (measure_tree(Path(directory, str(files)), files) for files in (5_000, 50_000))
        print(f"10 times the files take {large / small:.1f} times as long")


if __name__ == "__main__":
    main()
