"""Ten times the files, output or concurrent calls: the time, and the memory that the host process adds."""

import random
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from measure import summarise
from report import mebibytes, ratio, table
from workers import BARE, BUBBLEWRAP, DOCKER, SDK, Reply, Worker, in_turn, launched, repository

ROUNDS, PAUSES = 3, 60
COLUMNS = ["", "Small", "Ten times that", "Growth", "Peak memory added, small", "Ten times that"]


def _rows(label: str, names: list[str], image: str, cases: dict, work: Callable[[Worker, object], Reply]) -> list:
    """`cases` maps the small size and the large one to a workspace. Fresh processes, since freed memory is reused."""
    with ExitStack() as stack:
        groups = {size: stack.enter_context(launched(names, image, workspace)) for size, workspace in cases.items()}
        replies = {size: {} for size in cases}
        for workers in groups.values():
            in_turn(workers, Worker.start)
        for _ in range(ROUNDS):
            for size, workers in groups.items():
                for name, reply in in_turn(workers, lambda worker, size=size: work(worker, size)).items():
                    replies[size].setdefault(name, []).extend(reply)
    rows = []
    for name in names:
        if all(both := [each.get(name) for each in replies.values()]):
            small, large = (summarise([reply.seconds for reply in each]) for each in both)
            memory = (mebibytes(max(reply.memory for reply in each)) for each in both)
            rows.append([f"{label}{name}", small, large, ratio(large, small), *memory])
    return rows


def output(image: str) -> None:
    def flood(worker: Worker, size: int) -> Reply:
        return worker.ask("run", f"yes | head -c {size}", expect="y\ny\n", weigh=True)

    rows = _rows("", [BUBBLEWRAP, DOCKER, BARE, SDK], image, dict.fromkeys([20_000_000, 200_000_000]), flood)
    table("20 MB and 200 MB of output", COLUMNS, rows)


def concurrency(image: str) -> None:
    def together(worker: Worker, count: int) -> Reply:
        return worker.ask("run_many", "echo hi", count, expect="hi\n" * count, weigh=True)

    rows = _rows("", [BUBBLEWRAP, DOCKER], image, dict.fromkeys([50, 500]), together)
    table("50 and 500 calls at once", COLUMNS, rows)


def fill(root: Path, files: int) -> Path:
    for index in range(files):
        directory = root / f"package{index // 1000}" / f"module{index // 20}"
        if index % 20 == 0:
            directory.mkdir(parents=True)
        (directory / f"file{index}.py").write_text(f"value = {index}\n")
    return root


def files(image: str) -> None:
    def reopen(worker: Worker, _size: int) -> Reply:
        worker.ask("close")
        opened, ran = worker.ask("open", weigh=True), worker.ask("run", "echo hi", expect="hi\n", weigh=True)
        return Reply(opened.seconds + ran.seconds, "", opened.memory + ran.memory)

    def asking(*request: str, expect: str) -> Callable[[Worker, int], Reply]:
        return lambda worker, _size: worker.ask(*request, expect=expect, weigh=True)

    works = {
        "Open and first command": ([BUBBLEWRAP, "ours, Landlock", DOCKER], reopen),
        "Warm command": ([BUBBLEWRAP], asking("run", "echo hi", expect="hi\n")),
        "grep": ([BUBBLEWRAP], asking("search", "grep", "= 7777$", expect="file7777.py")),
        "glob": ([BUBBLEWRAP], asking("search", "glob", "file7777.*", expect="file7777.py")),
    }
    with tempfile.TemporaryDirectory() as scratch:
        trees = {size: repository(fill(Path(scratch, str(size)), size)) for size in (10_000, 100_000)}
        rows = [row for label, (names, work) in works.items() for row in _rows(f"{label}: ", names, image, trees, work)]
    table("10,000 and 100,000 files", COLUMNS, rows)


def pause(image: str) -> None:
    """What an agent does: one command, after thinking for a while, in a checkout with a large ignored folder."""
    sizes, names = (100, 500_000), [BUBBLEWRAP, "ours, Landlock", DOCKER]
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        groups, openings, commands = {}, {}, {}
        for size in sizes:
            workspace = Path(scratch, str(size))
            workspace.mkdir()
            (workspace / ".gitignore").write_text("node_modules/\n")
            repository(workspace)
            fill(workspace / "node_modules", size)
            groups[size] = stack.enter_context(launched(names, image, workspace))
        for size, workers in groups.items():
            openings[size] = in_turn(workers, lambda worker: (worker.start(), worker.ask("close"))[0], ROUNDS)
            in_turn(workers, Worker.start)
        for _ in range(PAUSES):
            time.sleep(1.1)
            for size in random.sample(sizes, 2):
                for name, replies in in_turn(
                    groups[size], lambda each: each.ask("run", "echo hi", expect="hi\n")
                ).items():
                    commands.setdefault((name, size), []).append(replies[0].seconds)
    rows = []
    for name in openings[sizes[0]]:
        small, large = (summarise(commands[name, size]) for size in sizes)
        rows.append([name, small, large, ratio(large, small), *(summarise(openings[size][name]) for size in sizes)])
    columns = ["", "100 files", "500,000 files", "Growth", "Open and first command, 100", "500,000"]
    table("`echo hi` after a pause of a second", columns, rows)
