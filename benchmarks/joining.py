"""What it costs to join a running sandbox from another process, and what being listed adds to an opening."""

import argparse
import os
import subprocess
import sys
import tempfile
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from unittest.mock import patch

import anyio
from measure import Timing, interleaved
from report import ratio, table

from sandbox import Sandbox
from sandbox._engine.presence import Presence

SANDBOX = str(Path(sys.executable).with_name("sandbox"))
ASYNCIO, UNLISTED = '`python -c "import asyncio"`', "not listed"
COMMANDS = {
    ASYNCIO: [sys.executable, "-c", "import asyncio"],
    "`sandbox run --id NAME -- true`": [SANDBOX, "run", "--id", "joined", "--", "true"],
    "the same, by the full command line": [SANDBOX, "run", "--id=joined", "--", "true"],
    "`sandbox run -- true`": [SANDBOX, "run", "--", "true"],
}


def show(title: str, timings: dict[str, Timing], base: str) -> None:
    rows = [(name, f"{each.median * 1000:.2f} ms", ratio(each, timings[base])) for name, each in timings.items()]
    table(title, ("", "Median", "Ratio"), rows)


async def joining(workspace: Path, rounds: int) -> None:
    # A guard for CI's output takes the full command line, and bytecode that is not kept would be compiled each time.
    unwanted = ("CI", "GITHUB_ACTIONS", "SANDBOX_URL", "PYTHONDONTWRITEBYTECODE")
    environment = {name: value for name, value in os.environ.items() if name not in unwanted}
    run = partial(subprocess.run, cwd=workspace, env=environment, stdin=subprocess.DEVNULL, check=True)
    owner = [SANDBOX, "run", "--name", "joined", "--timeout", "0", "--", "echo ready; cat"]
    with subprocess.Popen(
        owner, cwd=workspace, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as first:
        assert first.stdout and first.stdout.readline() == b"ready\n"
        contenders = {name: partial(run, command) for name, command in COMMANDS.items()}
        show("Joining", await interleaved(contenders, rounds), ASYNCIO)


async def opening(workspace: Path, rounds: int, *, has_company: bool) -> None:
    async def listed() -> None:
        async with Sandbox(workspace):
            pass

    async def do_nothing(*arguments: object) -> None:
        pass

    async def unlisted() -> None:
        with patch.object(Presence, "publish", do_nothing):
            await listed()

    async with AsyncExitStack() as stack:
        if has_company:
            await stack.enter_async_context(Sandbox(workspace))
        timings = await interleaved({UNLISTED: unlisted, "listed": listed}, rounds)
    show(
        f"Opening and closing, {'beside another' if has_company else 'as the only one'}, no command", timings, UNLISTED
    )


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SANDBOX_STATE_DIR"] = f"{scratch}/state"
        workspace = Path(scratch, "workspace")
        workspace.mkdir()
        await joining(workspace, rounds)
        await opening(workspace, 10 * rounds, has_company=False)
        await opening(workspace, 10 * rounds, has_company=True)


if __name__ == "__main__":
    anyio.run(main)
