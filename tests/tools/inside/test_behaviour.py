"""One behaviour, for a Python module on the host, one inside, and a TypeScript module on Node and on Bun."""

import json
import os
import shutil
import sys
from pathlib import Path

import anyio
import pytest
from mcp import Client, StdioServerParameters

from sandbox import Sandbox
from tests import support
from tests.tools.custom.test_pipeline import Person

pytestmark = [pytest.mark.anyio, support.on("bubblewrap", "docker")]


@pytest.fixture(params=["host", "python", "node", "bun"])
def place(request):
    return request.param


@pytest.fixture
def module(place, workspace, tmp_path):
    (folder := (tmp_path if place == "host" else workspace) / "tools").mkdir()
    return shutil.copy(Path(__file__).with_name("kit.ts" if place in ("node", "bun") else "kit.py"), folder)


@pytest.fixture
def open_kit(place, module, workspace, policy_with):
    def opened(changes=None, **options):
        policy = policy_with(place, **changes or {})
        return Sandbox(workspace, policy, tool_paths=[module], untrusted_tools=True, **options)

    return opened


async def cancelled_once_it_tells(box, name):
    with anyio.CancelScope() as scope:
        await box.call(name, on_update=lambda update: scope.cancel())
    assert scope.cancelled_caught


async def test_validation_errors_images_secrets_and_pending_actions(open_kit, place, monkeypatch):
    monkeypatch.setenv("KEY", "made-up-secret-value")
    async with open_kit({"secrets": {"KEY": {"from_env": "KEY"}}}) as box:
        assert [(each.state, each.reason) for each in box.inventory.modules] == [("loaded", "")]
        assert box.inventory.tools["add"].runs == ("host" if place == "host" else "sandbox")
        assert (await box.call("add", '{"a": 2}', call_id="one")).details == {"sum": 3, "id": "one"}
        for wrong in ({}, {"a": "x"}, {"a": 1, "c": 1}, [1], "{"):
            result = await box.call("add", wrong)
            assert (result.details, "add takes: a, b" in result.text or wrong == "{") == (
                {"error": "invalid_arguments"},
                True,
            )
        broken = await box.call("broken")
        assert (broken.is_error, broken.details["error"], "no good" in broken.text) == (True, "tool_failed", True)
        assert ("quiet" in [each.name for each in box.tools], (await box.call("quiet")).text) == (False, "psst")
        assert (await box.call("picture")).content[0].model_dump() == {
            "type": "image",
            "data": "AAAA",
            "mime_type": "image/png",
        }
        assert (await box.call("secret")).text == "20 [REDACTED:KEY]"
        for action, told in (("apply", "applied: why"), ("discard", "Discarded: a change")):
            await box.call("preview")
            assert (await box.call("resolve", {"action": action, "reason": "why"})).text == told


async def test_updates_dialogs_commands_events_and_cancellation(open_kit, workspace, tmp_path):
    updates, aborts, seconds = [], [], support.unique_seconds()
    async with open_kit({"audit_log": tmp_path / "log"}, on_abort=lambda: aborts.append(1)) as box:
        assert json.loads((await box.call("talk", on_update=updates.append)).text) == [False, False, None, None]
        assert json.loads((await box.call("talk", ui=Person())).text) == [True, True, "b", "typed"]
        assert ([(each.text, each.details) for each in updates], aborts) == ([("half", {"done": 0.5})], [1, 1])
        ran = await box.call("run", {"argv": ["sh", "-c", "pwd; exit 3"]})
        assert (ran.text, ran.details) == (f"{workspace}\n", {"code": 3, "killed": False})

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(box.call, "run", {"argv": ["sh", "-c", f"touch started; exec sleep {seconds}"]})
            await support.eventually((workspace / "started").exists)
            tasks.cancel_scope.cancel()
        assert await support.sleepers(box, seconds) == 0
        await cancelled_once_it_tells(box, "wait")

        await box.call("count")
        earlier = list(box.session.history)
        assert [(await box.call("count")).text for _ in range(2)] == ["2", "3"]
        await box.emit("auto_retry_start", attempt=2)
        assert (await box.call("count")).text == "4"
        await box.emit("branch", history=earlier)
        assert (await box.call("count")).text == "2"
        assert (await box.call("heard")).text == "start,cancelled,auto_retry_start 2,branch"
    assert (workspace / "shut-down").exists()
    assert '"command":["sh","-c","pwd; exit 3"]' in (tmp_path / "log").read_text()
    assert "WARNING noted" in Path(os.environ["SANDBOX_STATE_DIR"], "logs/tools.log").read_text()


@pytest.mark.parametrize("place", ["python", "node", "bun"])
async def test_a_crash_or_a_hang_costs_one_call(open_kit):
    async with open_kit() as box:
        await box.call("count")
        await box.call("preview")
        crashed = await box.call("crash")
        assert (crashed.is_error, "exit code 3" in crashed.text) == (True, True)
        assert ((await box.call("count")).text, (await box.call("heard")).text) == ("2", "start")
        assert "was lost" in (await box.call("resolve", {"action": "apply"})).text
        await cancelled_once_it_tells(box, "spin")
        assert (await box.call("count")).text == "3"


async def test_over_mcp_and_on_the_command_line(place, module, policy_with, workspace, tmp_path):
    (tmp_path / "policy.toml").write_text(policy_with(place).to_toml())
    options = ["-w", str(workspace), "-p", str(tmp_path / "policy.toml"), "--tool-path", module, "--untrusted-tools"]
    server = StdioServerParameters(
        command=sys.executable, args=["-P", "-m", "sandbox", "mcp", *options], env=dict(os.environ)
    )
    progress = []

    async def on_progress(done, total, message):
        progress.append(message)

    async with Client(server) as client:
        listed = {each.name: each.input_schema for each in (await client.list_tools()).tools}
        assert ("a" in listed["add"]["required"], "quiet" in listed) == (True, False)
        assert (await client.call_tool("add", {"a": 1})).content[0].text == "2"
        assert (await client.call_tool("add", {})).is_error and (await client.call_tool("broken", {})).is_error
        assert (await client.call_tool("picture", {})).content[0].mime_type == "image/png"
        assert not (await client.call_tool("talk", {}, progress_callback=on_progress)).is_error
        await client.call_tool("preview", {})
        assert (await client.call_tool("resolve", {"action": "apply", "reason": "x"})).content[0].text == "applied: x"
    assert progress == ["half\n"]
    drawn = await anyio.to_thread.run_sync(lambda: support.cli("call", *options, "add", '{"a": 4}'))
    assert ("adding 4" in drawn.stdout, "came to 5" in drawn.stdout, drawn.stderr) == (True, True, "")
