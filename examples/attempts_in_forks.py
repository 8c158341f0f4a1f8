"""Prepare a task's image once, try scripted fixes in forks of it, and score each by the project's own tests.

pip download --no-deps --no-binary more-itertools more-itertools==10.8.0
python examples/attempts_in_forks.py more_itertools-10.8.0.tar.gz --base python:3.13-slim
"""

import argparse
import io
import tarfile
from pathlib import Path

import anyio
import docker
from rich.progress import Progress

from sandbox import Sandbox, SandboxPolicy, Snapshot, remove_snapshot

FILE, RIGHT, PLANTED = (
    "more_itertools/recipes.py",
    "return list(islice(iterable, n))",
    "return list(islice(iterable, n + 1))",
)
RECIPE = """ARG BASE
FROM $BASE
ADD project.tar.gz /src
RUN mv /src/* /testbed && sed -i 's/{RIGHT}/{PLANTED}/' /testbed/{FILE}
WORKDIR /testbed
"""
# Stands in for `pip install -e .`, and needs no network.
INSTALL = """site=$(python3 -c 'import site; print(site.getsitepackages()[0])'); mkdir -p $site; pwd >$site/task.pth"""
GUESSES = [RIGHT, "return list(iterable)", "return list(islice(iterable, n - 1))", "return [*islice(iterable, n)]"]


def build_image(archive: Path, base: str) -> str:
    with tarfile.open(fileobj=(context := io.BytesIO()), mode="w") as tar:
        tar.add(archive, "project.tar.gz")
        recipe = RECIPE.format(RIGHT=RIGHT, PLANTED=PLANTED, FILE=FILE).encode()
        (member := tarfile.TarInfo("Dockerfile")).size = len(recipe)
        tar.addfile(member, io.BytesIO(recipe))
    context.seek(0)
    options = {"custom_context": True, "forcerm": True, "buildargs": {"BASE": base}}
    docker.from_env().images.build(fileobj=context, tag="sandbox-example-task", **options)
    return "sandbox-example-task"


async def attempt(prepared: Snapshot, guess: str) -> bool:
    async with Sandbox.from_snapshot(prepared) as box:
        await box.call("read_file", {"path": FILE, "limit": 1})
        edit = await box.call("edit_file", {"path": FILE, "old_string": PLANTED, "new_string": guess})
        tests = await box.run(
            "cd tests && python3 -m unittest test_recipes.TakeTests test_more.ChunkedTests", timeout=20
        )
        return not edit.is_error and tests.exit_code == 0


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("archive", type=Path)
    parser.add_argument("--base", default="python:3.13-slim")
    parser.add_argument("--attempts", type=int, default=16)
    given = parser.parse_args()
    image = build_image(given.archive, given.base)
    policy = SandboxPolicy(container={"image": image, "writable_root": True}, limits={"memory": "256MiB"})
    async with Sandbox(None, policy) as box:
        await box.run(INSTALL)
        prepared = await box.snapshot("prepared")
    scores, slots = {}, anyio.CapacityLimiter(4)

    async def score(number: int) -> None:
        async with slots:
            scores[number] = await attempt(prepared, GUESSES[number % len(GUESSES)])
        progress.advance(bar)

    try:
        with Progress() as progress:
            bar = progress.add_task("Attempts", total=given.attempts)
            async with anyio.create_task_group() as tasks:
                for number in range(given.attempts):
                    tasks.start_soon(score, number)
    finally:
        remove_snapshot(prepared)
    for number, passed in sorted(scores.items()):
        print(f"{number + 1:3}  {'pass' if passed else 'FAIL'}  {GUESSES[number % len(GUESSES)]}")
    print(f"{sum(scores.values())} of {len(scores)} attempts pass.")


if __name__ == "__main__":
    anyio.run(main)
