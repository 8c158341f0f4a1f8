"""What a front with several sandboxes relies on."""

from contextlib import asynccontextmanager

import anyio
import pytest
from mcp import Client, MCPError, types

from sandbox import DeniedError, Sandbox, SandboxPolicy
from sandbox._mcp import server
from tests import support

pytestmark = pytest.mark.anyio
ASKING = SandboxPolicy.preset("trusted").replace(commands={"ask": ["mkdir"]})
YES = {"question": types.ElicitResult(action="accept", content={"answer": True})}


class Front:
    def __init__(self, box):
        self.box, self.leases = box, 0

    @asynccontextmanager
    async def lease(self, context):
        if self.box is None:
            raise DeniedError("Not yours.")
        self.leases += 1
        try:
            yield self.box
        finally:
            self.leases -= 1

    def connect(self):
        return Client(server.build_server(self.lease), elicitation_callback=lambda context, params: None)


def mkdir(client, name, state=None):
    answers = {"request_state": state, "input_responses": YES}
    return client.session.call_tool("bash", {"command": f"mkdir {name}"}, allow_input_required=True, **answers)


async def test_an_answer_counts_only_for_its_own_call_and_sandbox(workspace):
    async with Sandbox(workspace, ASKING) as box, Sandbox(workspace, ASKING) as other:
        front = Front(box)
        async with front.connect() as client:
            state = (await mkdir(client, "a")).request_state  # an answer sent ahead of the question is ignored
            for front.box, name, given in ((box, "b", state), (box, "a", "guess"), (other, "a", state)):
                with pytest.raises(MCPError, match="No such call"):
                    await mkdir(client, name, given)
            assert not list(workspace.iterdir())
            front.box = box
            assert not (await mkdir(client, "a", state)).is_error
            with pytest.raises(MCPError, match="No such call"):
                await mkdir(client, "a", state)
    assert (workspace / "a").exists()


async def test_an_unanswered_call_ends_and_gives_up_its_lease(workspace, monkeypatch):
    monkeypatch.setattr(server, "_ANSWER_SECONDS", 0.05)
    async with Sandbox(workspace, ASKING) as box:
        front = Front(box)
        async with front.connect() as client:
            state = (await mkdir(client, "a")).request_state
            await support.eventually(lambda: front.leases == 0)
            with pytest.raises(MCPError, match="Make the call again"):
                await mkdir(client, "a", state)
    assert not list(workspace.iterdir())


async def test_a_silent_command_still_shows_progress(workspace, monkeypatch):
    monkeypatch.setattr(server, "_HEARTBEAT_SECONDS", 0.01)

    async def on_progress(progress, total, message):
        (workspace / "heard").touch()

    async with Sandbox(workspace, ASKING) as box, Front(box).connect() as client:
        with anyio.fail_after(30):
            waiting = {"command": "until [ -e heard ]; do sleep 0.02; done"}
            assert not (await client.call_tool("bash", waiting, progress_callback=on_progress)).is_error


async def test_a_refused_lease_is_reported():
    async with Front(None).connect() as client:
        assert (await client.call_tool("glob", {"pattern": "*"})).structured_content["error"] == "denied"
        with pytest.raises(MCPError, match="Not yours"):
            await client.list_tools()
