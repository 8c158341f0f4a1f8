"""A TypeScript tool beside a bare subprocess, on each runtime that is on PATH, and what having none costs."""

import asyncio
import os
import shutil
import subprocess
import tempfile
import time
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

from contenders import in_bash
from measure import interleaved
from report import note, ratio, table

from sandbox import Sandbox, SandboxPolicy

TOOL = """export default (pi) => ({
  name: "hello",
  parameters: pi.typebox.Type.Object({ name: pi.typebox.Type.String() }),
  execute: (id: string, { name }) => ({ content: [{ type: "text", text: `Hello, ${name}` }] }),
});"""


async def _measure(workspace: Path, module: Path) -> list[list]:
    async def first_result(**options: object) -> None:
        async with Sandbox(workspace, **options) as box:
            await box.run("true")

    async def greet(box: Sandbox) -> None:
        assert (await box.call("hello", {"name": "you"})).text == "Hello, you"

    bare = partial(subprocess.run, in_bash("echo hi"), stdin=subprocess.DEVNULL, capture_output=True)
    contenders, openings = {"subprocess.run": bare}, {}
    async with AsyncExitStack() as stack:
        for runtime in ("node", "bun"):
            if not (program := shutil.which(runtime)):
                note(f"Not measured: {runtime} is not on PATH")
                continue
            policy, began = SandboxPolicy(env={"PATH": os.path.dirname(program)}), time.perf_counter()
            box = await stack.enter_async_context(Sandbox(workspace, policy, tool_paths=[module]))
            contenders[runtime], openings[runtime] = partial(greet, box), f"{time.perf_counter() - began:.2f} s"
        calls = await interleaved(contenders, 500, 50)
    options = {"plain": {}, "searched": {"tool_paths": [workspace]}}
    plain, searched = (
        await interleaved({name: partial(first_result, **each) for name, each in options.items()}, 25)
    ).values()
    return [
        *([name, each, ratio(each, calls["subprocess.run"]), openings.get(name, "")] for name, each in calls.items()),
        [
            "Open, run and close, with a tool folder that has no module",
            searched,
            f"{ratio(searched, plain)} no folder",
            "",
        ],
    ]


def scripts(image: str) -> None:
    with tempfile.TemporaryDirectory() as workspace, tempfile.TemporaryDirectory() as folder:
        (module := Path(folder, "hello.ts")).write_text(TOOL)
        rows = asyncio.run(_measure(Path(workspace), module))
    table("A warm call of a TypeScript tool", ["", "Median", "Time over subprocess.run's", "Opening"], rows)
