import json
import os
import threading
from collections.abc import Callable
from pathlib import Path

import anyio
import pytest
from pydantic import BaseModel

from sandbox import RequestError, Sandbox, SandboxPolicy, SyncSandbox, Tool, ToolContext, ToolResult, tool
from tests import support

pytestmark = pytest.mark.anyio
TRUSTED = SandboxPolicy.preset("trusted")


@tool
def add(a: int, b: int = 1) -> dict:
    """Add two numbers."""
    return {"sum": a + b, "on_main_thread": threading.current_thread() is threading.main_thread()}


@tool(read_only=True)
async def look() -> str:
    return "seen"


def names(box):
    return [each.name for each in box.tools]


async def test_a_typed_function_is_validated_and_run_off_the_loop(workspace):
    async with Sandbox(workspace, TRUSTED, tools=[add]) as box:
        assert (await box.call("add", {"a": 2})).details == {"sum": 3, "on_main_thread": False}
        assert (await box.call("add", '{"a": 2, "b": 5}')).details["sum"] == 7
        for wrong in ({}, {"a": "x"}, {"a": 1, "c": 1}, [1], "{"):
            result = await box.call("add", wrong)
            assert (result.is_error, result.details["error"]) == (True, "invalid_arguments")
            assert "add takes: a, b" in result.text
        schema = box.tools.to_anthropic()[-1]["input_schema"]
        assert schema["required"] == ["a"]
        function = {"name": "add", "description": "Add two numbers.", "parameters": schema}
        assert box.tools.to_openai()[-1] == {"type": "function", "function": function}
        assert box.tools.to_openai(responses=True)[-1] == {"type": "function", **function, "strict": False}


@pytest.mark.parametrize("error", [ValueError("no good"), SystemExit("no good"), StopIteration("no good")])
async def test_an_exception_is_an_error_result(workspace, error):
    @tool
    def broken() -> str:
        raise error

    async with Sandbox(workspace, TRUSTED, tools=[broken]) as box:
        result = await box.call("broken")
    assert (result.is_error, result.details["error"]) == (True, "tool_failed")


async def test_any_result_can_be_sent_as_json(workspace):
    @tool
    def odd() -> ToolResult:
        details = {"name": "a\udcff", "k\udcff": [b"\xff", float("nan"), Path("p"), {1}], "object": object()}
        return ToolResult.of("a\udcff" + "x" * 100_000, details=details)

    async with Sandbox(workspace, TRUSTED, tools=[odd]) as box:
        result = await box.call("odd")
    assert not result.is_error, result.text
    assert json.loads(result.model_dump_json())["details"]["name"] == "a\\udcff"
    assert len(result.text) < 31_000


async def test_which_tools_are_offered(workspace):
    quiet = tool(lambda: "psst", name="quiet", hidden=True)
    async with Sandbox(workspace, TRUSTED.replace(read_only=True), tools=[add, look]) as box:
        assert names(box) == ["read_file", "glob", "grep", "look"]
        assert (await box.call("add", {"a": 1})).details["error"] == "read_only"
    async with Sandbox(workspace, TRUSTED, tools=[add, quiet]) as box:
        assert "add" in names(box) and "quiet" not in names(box)
    async with Sandbox(workspace, TRUSTED, tools=[add, quiet], only_tools=["grep", "quiet"]) as box:
        assert names(box) == ["grep", "quiet"]
        assert (await box.call("add", {"a": 1})).details["error"] == "tool_disabled"


class Unschematic(BaseModel):
    callback: Callable[[], None]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": [add], "only_tools": ["ad"]}, "no tool 'ad'.*add"),
        ({"tools": [tool(lambda: "", name="bash")]}, "'bash'.*in code.*clashes.*built-in"),
        ({"tools": [lambda api: "text"]}, "gave a str"),
        ({"tools": ["tools.py"]}, "tool_paths"),
        ({"tools": [Tool("odd", "", Unschematic, print)]}, "no JSON Schema"),
    ],
)
async def test_a_wrong_tool_in_code_stops_the_opening(workspace, options, message):
    with pytest.raises(RequestError, match=message):
        async with Sandbox(workspace, TRUSTED, **options):
            pass


def test_parameters_that_hold_themselves_are_still_an_object():
    class Node(BaseModel):
        children: "list[Node]" = []

    assert Tool("tree", "", Node, print).input_schema["type"] == "object"


@support.on("bubblewrap", "docker")
async def test_exec_is_confined_and_reports_a_kill(backend, workspace, tmp_path):
    (tmp_path / "canary").write_text("outside")
    (workspace / "file").write_text("inside")
    apis = []
    async with Sandbox(workspace, support.policy_for(backend), tools=[lambda api: apis.append(api) or []]):
        [api] = apis
        assert api.cwd == workspace
        assert (await api.exec("cat", ["file", str(tmp_path / "canary")])).stdout == "inside"
        assert (await api.exec("sleep", ["30"], timeout=0.1)).killed


@support.on("bubblewrap", "docker")
@pytest.mark.parametrize("is_plain", [True, False])
async def test_cancelling_kills_what_exec_started_and_sets_the_signal(backend, workspace, is_plain):
    seconds, contexts = support.unique_seconds(), []

    def factory(api):
        def plain(ctx: ToolContext):
            contexts.append(ctx)
            return api.exec("sh", ["-c", f"touch started; exec sleep {seconds}"])

        async def awaited(ctx: ToolContext):
            return await plain(ctx)

        return tool(plain if is_plain else awaited, name="slow")

    async with Sandbox(workspace, support.policy_for(backend), tools=[factory]) as box:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(box.call, "slow")
            await support.eventually((workspace / "started").exists)
            assert await support.sleepers(box, seconds) == 1
            assert not contexts[0].signal.is_set()
            tasks.cancel_scope.cancel()
        assert contexts[0].signal.is_set()
        assert await support.sleepers(box, seconds) == 0


class Person:
    def confirm(self, title, message=""):
        return True

    async def select(self, title, options):
        return options[-1]

    def input(self, title, placeholder=""):
        return "typed"

    def notify(self, message, level="info"):
        self.told = message


def test_a_plain_tool_has_updates_dialogs_abort_and_a_log(workspace, capfd):
    def factory(api):
        @tool
        def talk(ctx: ToolContext) -> list:
            ctx.update("half", {"done": 0.5})
            ctx.abort()
            api.logger.info("first\nsecond \x1b[2J")
            api.ui.notify("hello")
            return [api.has_ui, api.ui.confirm("?"), api.ui.select("?", ["a", "b"]), api.ui.input("?"), ctx.call_id]

        return talk

    updates, aborts, person = [], [], Person()
    with SyncSandbox(workspace, TRUSTED, tools=[factory], on_abort=lambda: aborts.append(1)) as box:
        alone = box.call("talk", call_id="one", on_update=updates.append)
        box.set_ui(person)
        assert json.loads(box.call("talk", call_id="two").text) == [True, True, "b", "typed", "two"]
    assert json.loads(alone.text) == [False, False, None, None, "one"]
    assert [(each.call_id, each.text, each.details) for each in updates] == [("one", "half", {"done": 0.5})]
    assert (aborts, person.told) == ([1, 1], "hello")
    assert "first\n    second \\x1b[2J" in Path(os.environ["SANDBOX_STATE_DIR"], "logs/tools.log").read_text()
    assert capfd.readouterr() == ("", "")


async def test_pending_actions_are_settled_newest_first(workspace):
    settled = []

    def factory(api):
        @tool
        def preview(label: str) -> None:
            api.push_pending_action(
                label, lambda why: settled.append(("apply", label, why)), lambda why: settled.append(("no", label, why))
            )

        return preview

    async with Sandbox(workspace, TRUSTED, tools=[factory], only_tools=["preview"]) as box:
        assert names(box) == ["preview"]
        for label in "ab":
            await box.call("preview", {"label": label})
        assert "resolve" in names(box)
        assert (await box.call("resolve", {"action": "discard", "reason": "wrong"})).text == "Discarded: b"
        assert (await box.call("resolve", {"action": "apply", "reason": "right"})).text == "Applied: a"
        assert names(box) == ["preview"]
        assert (await box.call("resolve", {"action": "apply"})).details["error"] == "nothing_pending"
    assert settled == [("no", "b", "wrong"), ("apply", "a", "right")]


async def test_session_events_reach_every_tool_though_one_fails(workspace, caplog):
    heard = []
    failing = tool(lambda: "", name="failing", on_session=lambda event, ctx: 1 / 0)
    hearing = tool(lambda: "", name="hearing", on_session=lambda e, ctx: heard.append((e.reason, ctx.session.model)))
    async with Sandbox(workspace, TRUSTED, tools=[failing, hearing]) as box:
        box.session.model = "m"
        await box.emit("auto_retry_start", attempt=1)
        with pytest.raises(RequestError, match="branch"):
            await box.emit("brnach")
    assert heard == [("start", None), ("auto_retry_start", "m"), ("shutdown", "m")]
    assert caplog.text.count("on_session of the tool failing failed") == 3


async def test_hooks_block_and_rewrite(workspace):
    def before(call):
        return "not that file" if call.arguments.get("path") == "blocked" else None

    async def after(call, result):
        if call.tool == "look":
            raise ValueError("broken hook")
        return (
            ToolResult.of("rewritten", details={"was": result.details["sum"]}, is_error=True)
            if call.tool == "add"
            else None
        )

    async with Sandbox(workspace, TRUSTED, tools=[add, look], before_call=before, after_call=after) as box:
        assert "not that file" in (await box.call("write_file", {"path": "blocked", "content": ""})).text
        await box.call("write_file", {"path": "allowed", "content": ""})
        rewritten, withheld = await box.call("add", {"a": 1}), await box.call("look")
    assert os.listdir(workspace) == ["allowed"]
    assert (rewritten.text, rewritten.details["was"], rewritten.is_error) == ("rewritten", 2, True)
    assert withheld.details["error"] == "result_withheld" and "seen" not in withheld.text


async def test_a_tool_gets_only_the_secrets_it_declares_and_cannot_show_them(workspace, monkeypatch):
    monkeypatch.setenv("MADE_UP", "made-up-secret-value")

    async def tell(ctx: ToolContext) -> dict:
        await ctx.update(str(ctx.secrets))
        return {"secrets": ctx.secrets, "lengths": [len(value) for value in ctx.secrets.values()]}

    policy, updates = TRUSTED.replace(secrets={"KEY": {"from_env": "MADE_UP", "tools_only": True}}), []
    async with Sandbox(workspace, policy, tools=[tool(tell, secrets=["KEY"]), tool(tell, name="other")]) as box:
        told = await box.call("tell", on_update=updates.append)
        assert (await box.call("other")).details["lengths"] == []
    assert told.details["lengths"] == [20]
    assert updates and "made-up-secret-value" not in repr([told, updates, box.session.history])
