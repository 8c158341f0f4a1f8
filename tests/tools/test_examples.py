"""Each example, through Python, the command line and MCP."""

import json

import pytest

from sandbox import Sandbox
from tests import support
from tests.mcp.clients import connect
from tests.tools.custom.modules import EXAMPLES

pytestmark = [pytest.mark.anyio, support.on("bubblewrap", "docker")]
RENAME = {"old": "tracked", "new": "kept"}
STATISTICS = ".txt: 1 files, 1 lines"


@pytest.fixture
def options(backend, workspace, tmp_path):
    support.repository(workspace)
    return "-w", workspace, "-p", support.policy_file(tmp_path, backend), "--tool-path", EXAMPLES


async def test_through_python(backend, workspace):
    support.repository(workspace)
    async with Sandbox(workspace, support.policy_for(backend), tool_paths=[EXAMPLES]) as box:
        assert (await box.call("repo_stats")).text == STATISTICS
        assert (await box.call("repo_stats", {"glob": "*.py"})).details["files"] == {}

        await box.call("todo", {"action": "add", "text": "one"})
        fork = list(box.session.history)
        await box.call("todo", {"action": "add", "text": "two"})
        assert (await box.call("todo", {"action": "done", "text": "one"})).text == "[x] one\n[ ] two"
        await box.emit("branch", history=fork)
        assert (await box.call("todo", {"action": "list"})).text == "[ ] one"

        for action, name in (("discard", "tracked.txt"), ("apply", "kept.txt")):
            assert "tracked.txt -> kept.txt" in (await box.call("rename", RENAME)).text
            assert (workspace / "tracked.txt").exists()
            await box.call("resolve", {"action": action})
            assert [path.name for path in workspace.glob("*.txt")] == [name]


def test_through_the_command_line(options, workspace):
    assert ["│", ".txt", "1", "1", "│"] in map(
        str.split, support.cli("call", *options, "repo_stats").stdout.split("\n")
    )
    assert "[ ] one" in support.cli("call", *options, "todo", '{"action": "add", "text": "one"}').stdout
    assert "Renamed 1" in support.cli("call", *options, "--resolve", "apply", "rename", json.dumps(RENAME)).stdout
    assert (workspace / "kept.txt").exists()


async def test_through_mcp(options, workspace):
    async with connect(*options) as client:
        assert (await client.call_tool("repo_stats")).content[0].text == STATISTICS
        added = await client.call_tool("todo", {"action": "add", "text": "one"})
        assert added.structured_content["items"] == [{"text": "one", "done": False}]
        await client.call_tool("rename", RENAME)
        assert not (workspace / "kept.txt").exists()
        await client.call_tool("resolve", {"action": "apply"})
    assert (workspace / "kept.txt").exists()
