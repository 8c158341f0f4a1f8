"""`sandbox mcp` as a subprocess."""

import json
import signal
import subprocess

import anyio
import pytest
from mcp import types

from tests import support
from tests.mcp.clients import COMMAND, connect

pytestmark = pytest.mark.anyio
both_eras = pytest.mark.parametrize("mode", ["legacy", "auto"])
PNG = b"\x89PNG\r\n\x1a\n" + bytes(20)
TOOLS = """
import atexit, os, sys
from sandbox import tool

print("noise on import")
atexit.register(print, "noise at exit")

def factory(api):
    runs = []

    @tool
    def interview() -> list:
        runs.append(1)
        answers = [api.ui.confirm("Sure?"), api.ui.select("Which?", ["a", "b"]), api.ui.input("Name?")]
        return [api.has_ui, *answers, len(runs)]

    @tool
    def noisy() -> str:
        print("noise in a call")
        os.write(1, b"noise on the descriptor")
        return "read " + repr(sys.stdin.read())

    @tool
    def stage() -> None:
        api.push_pending_action("nothing", lambda reason: None)

    return [interview, noisy, stage]
"""


@pytest.fixture
def options(workspace, tmp_path):
    (tmp_path / "tools.py").write_text(TOOLS)
    policy = support.policy_file(tmp_path, "trusted", commands={"ask": ["mkdir"]})
    return ["-w", str(workspace), "-p", str(policy), "--tool-path", str(tmp_path / "tools.py")]


@both_eras
async def test_schemas_results_progress_and_cancellation(options, workspace, mode):
    (workspace / "a.png").write_bytes(PNG)
    seconds, heard = support.unique_seconds(), []

    async def on_progress(progress, total, message):
        heard.append(message)

    async with connect(*options, mode=mode) as client:
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert tools["bash"].input_schema["required"] == ["command"]
        hints = {
            name: (tool.annotations.read_only_hint, tool.annotations.destructive_hint) for name, tool in tools.items()
        }
        assert (hints["grep"], hints["bash"]) == ((True, False), (False, True))

        done = await client.call_tool("bash", {"command": r"printf '\e[31mhi\e[0m\n'; exit 3"})
        assert (done.is_error, done.meta["workspace-sandbox/details"]["exit_code"]) == (False, 3)
        assert (done.structured_content, done.content[0].text) == (None, "hi\n[exit code 3]")
        long = await client.call_tool("bash", {"command": "seq 100000"})
        assert len(long.content[0].text) < 40_000
        assert long.meta["workspace-sandbox/details"]["stdout"].count("\n") == 100_000

        image = await client.call_tool("read_file", {"path": "a.png"})
        assert (image.content[1].mime_type, image.structured_content) == ("image/png", None)
        for name, code in (("read_file", "invalid_arguments"), ("nothing", "unknown_tool")):
            failed = await client.call_tool(name, {})
            assert (failed.is_error, failed.structured_content["error"]) == (True, code)

        async def sleep():
            await client.call_tool("bash", {"command": f"echo began; sleep {seconds}"}, progress_callback=on_progress)

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(sleep)
            await support.eventually(lambda: "began\n" in heard and support.host_processes(seconds))
            tasks.cancel_scope.cancel()
        await support.eventually(lambda: not support.host_processes(seconds))

        assert json.loads((await client.call_tool("interview")).content[0].text) == [False, False, None, None, 1]
        assert (await client.call_tool("bash", {"command": "mkdir asked"})).is_error


@both_eras
async def test_elicitation_serves_tools_and_ask_rules(options, workspace, mode):
    answers = [True, "b", "Ada", False, None, True]

    async def answer(context, params):
        if (given := answers.pop(0)) is None:
            return types.ElicitResult(action="decline")
        return types.ElicitResult(action="accept", content={"answer": given})

    async with connect(*options, mode=mode, elicitation_callback=answer) as client:
        assert json.loads((await client.call_tool("interview")).content[0].text) == [True, True, "b", "Ada", 1]
        for name in ("refused", "declined", "approved"):
            await client.call_tool("bash", {"command": f"mkdir {name}"})
    assert [path.name for path in workspace.iterdir()] == ["approved"]


@both_eras
async def test_a_pending_action_changes_the_list(options, mode):
    heard = []

    async def on_message(message):
        heard.append(message)

    async with connect(*options, mode=mode, message_handler=on_message) as client:
        assert client.server_capabilities.tools.list_changed
        if mode == "legacy":
            await client.call_tool("stage")
            await support.eventually(lambda: any(isinstance(each, types.ToolListChangedNotification) for each in heard))
        else:
            async with client.listen(tools_list_changed=True) as changes:
                await client.call_tool("stage")
                with anyio.fail_after(30):
                    await anext(aiter(changes))
        assert "resolve" in [tool.name for tool in (await client.list_tools()).tools]


def start(options):
    server = subprocess.Popen([*COMMAND, *options], stdin=-1, stdout=-1, stderr=-1, text=True, start_new_session=True)
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    send(server, id=0, method="initialize", params=hello)
    assert json.loads(server.stdout.readline())["id"] == 0
    send(server, method="notifications/initialized")
    return server


def send(server, **message):
    print(json.dumps({"jsonrpc": "2.0", **message}), end="\r\n\n", file=server.stdin, flush=True)


def test_only_protocol_reaches_stdout(options):
    with start(options) as server:
        send(server, id=1, method="tools/call", params={"name": "noisy"})
        assert json.loads(server.stdout.readline())["result"]["content"][0]["text"] == "read ''"
        rest, errors = server.communicate(timeout=30)
    assert (rest, errors.count("noise"), server.returncode) == ("", 4, 0)


@support.on("bubblewrap", "docker")
@pytest.mark.parametrize("ending", ["close", signal.SIGTERM])
def test_a_client_that_leaves_leaves_nothing_running(backend, workspace, tmp_path, ending):
    seconds = support.unique_seconds()
    with start(["-w", str(workspace), "-p", str(support.policy_file(tmp_path, backend))]) as server:
        command = f"(setsid sleep {seconds} &); touch started; sleep {seconds}"
        send(server, id=1, method="tools/call", params={"name": "bash", "arguments": {"command": command}})
        support.wait_until(lambda: (workspace / "started").exists() and support.host_processes(seconds))
        server.stdin.close() if ending == "close" else server.send_signal(ending)
        assert server.wait(30) == (0 if ending == "close" else 143)
        assert "Traceback" not in server.stderr.read()
    assert not support.host_processes(seconds)


def test_a_wrong_name_stops_the_start(workspace):
    done = support.cli("mcp", "-w", workspace, "--tools", "bahs")
    assert (done.returncode, done.stdout) == (125, "")
    assert "bash" in done.stderr and "Traceback" not in done.stderr
