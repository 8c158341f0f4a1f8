"""Opening and closing from any task, and the one pipeline that every operation passes."""

import asyncio
import io
import json
import subprocess
import sys

import anyio
import anyio.to_thread
import pytest

from sandbox import DeniedError, RequestError, Sandbox, SyncSandbox, open_workspace, remove_workspace
from tests.checkouts import among
from tests.support import host_processes, policy_for, unique_seconds

pytestmark = pytest.mark.anyio


@among("bubblewrap", "docker")
async def test_one_task_opens_and_another_closes(open_box):
    box, seconds = open_box(), unique_seconds()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(box.open)
    await box.run(f"sleep {seconds} &")
    with pytest.raises(RequestError, match="open already"):
        await box.open()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(box.aclose)
        tasks.start_soon(box.aclose)
    assert (host_processes(f"sleep\0{seconds}"), (await box.call("glob")).details["error"]) == ([], "closed")
    assert (await (await box.open()).run("echo again")).stdout == "again\n"
    await box.aclose()


@among("bubblewrap")
async def test_a_cancelled_opening_leaves_it_closed(backend, workspace):
    async def slow_factory(api):
        await api.exec("true")
        scope.cancel()
        await anyio.sleep_forever()

    box = Sandbox(workspace, policy_for(backend), tools=[slow_factory])
    with anyio.CancelScope() as scope:
        await box.open()
    assert (scope.cancelled_caught, (await box.call("glob")).details["error"]) == (True, "closed")


@among("bubblewrap")
def test_the_blocking_twin_opens_and_closes(backend, workspace):
    box = SyncSandbox(workspace, policy_for(backend)).open()
    taken = box.checkpoint()
    box.run("echo new >file")
    box.write_patch(patch := io.BytesIO())
    assert (box.checkpoints(), b"+new" in patch.getvalue(), box.prune_checkpoints(0)) == ([taken], True, [taken])
    box.close()
    box.close()
    with pytest.raises(RequestError, match="not open"):
        box.run("true")


@among("bubblewrap")
def test_a_program_that_forgets_to_close_still_exits(backend, workspace):
    program = "import sandbox; box = sandbox.SyncSandbox('.').open(); box.run('sleep 1000 &'); raise SystemExit(3)"
    assert subprocess.run([sys.executable, "-c", program], cwd=workspace, timeout=120).returncode == 3


@among("trusted")
def test_a_hook_cannot_close_its_own_blocking_sandbox(backend, workspace):
    with SyncSandbox(workspace, policy_for(backend), before_call=lambda call: box.close(), hook_operations=True) as box:
        assert "its own hook" in box.call("glob", {"pattern": "*"}).text
    with pytest.raises(RequestError, match="closed"):
        box.workspace.mkdir("late")


@among("bubblewrap")
def test_asyncios_own_cancellation_waits_for_the_closing(backend, workspace):
    async def main():
        box = await Sandbox(workspace, policy_for(backend)).open()
        await box.start(f"sleep {(seconds := unique_seconds())}")
        closing = asyncio.create_task(box.aclose())
        await asyncio.sleep(0)
        closing.cancel()
        await asyncio.wait([closing])
        return closing.cancelled(), host_processes(seconds)

    assert asyncio.run(main()) == (True, [])


async def do_everything(box):
    await box.call("write_file", {"path": "a", "content": ""})
    await box.run("true")
    await box.start("true")
    await box.checkpoint()

    def change_files():
        box.workspace.write_text("b", "")
        box.workspace.mkdir("c")
        box.workspace.symlink("d", "b")
        box.workspace.move("b", "e")
        box.workspace.remove("e")
        box.workspace.read_text("a")

    await anyio.to_thread.run_sync(change_files)
    await box.rollback()


CHANGES = [f"workspace.{name}" for name in ("write", "mkdir", "symlink", "move", "remove")]
EVERYTHING = ["write_file", "run", "start", "checkpoint", *CHANGES, "rollback"]


@among("trusted")
@pytest.mark.parametrize("opted_in", [False, True])
async def test_the_log_has_every_operation_and_hooks_only_on_request(backend, workspace, tmp_path, opted_in):
    seen, policy = [], policy_for(backend, audit_log=tmp_path / "log")

    async def hook(call):
        await anyio.sleep(0)
        seen.append(call.tool)

    async with Sandbox(workspace, policy, before_call=hook, hook_operations=opted_in) as box:
        await do_everything(box)
    records = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    assert [record["tool"] for record in records if record["event"] == "call"] == EVERYTHING
    assert sum(record["event"] == "result" for record in records) == len(EVERYTHING)
    assert seen == (EVERYTHING if opted_in else ["write_file"])


@among("trusted")
@pytest.mark.parametrize("waits", [False, True])
async def test_a_hook_blocks_operations(backend, workspace, waits):
    async def hook(call):
        if waits:
            await anyio.sleep(0)
        return None if call.arguments.get("path") == "allowed" else "no"

    async with Sandbox(workspace, policy_for(backend), before_call=hook, hook_operations=True) as box:
        with pytest.raises(DeniedError, match="blocked"):
            await box.run("touch made")
        with pytest.raises(DeniedError, match="in a thread" if waits else "blocked"):
            box.workspace.mkdir("made")
        await anyio.to_thread.run_sync(box.workspace.mkdir, "allowed")
    assert [path.name for path in workspace.iterdir()] == ["allowed"]


@among("trusted")
def test_a_workspace_without_a_sandbox(backend, workspace, tmp_path):
    with open_workspace(workspace, policy_for(backend)) as files:
        assert files.check_write("a/b/c", "directory") == 3
        files.write_text("a/b/file", "")
        with pytest.raises(DeniedError):
            files.write_text(".envrc", "")
    (tmp_path / "canary").touch()
    (workspace / "a/link").symlink_to(tmp_path)
    (workspace / "a").chmod(0)
    for _ in range(2):
        remove_workspace(workspace)
    assert [path.name for path in tmp_path.iterdir()] == ["canary"]
