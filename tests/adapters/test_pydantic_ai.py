"""What the conformance suite does not ask: that the policy holds through the adapter."""

import base64

import pytest
from pydantic_ai import Agent, BinaryContent, ModelResponse, TextPart, ToolCallPart, workspaces
from pydantic_ai.models.function import FunctionModel

from sandbox import ImageBlock, Sandbox, ToolResult, tool
from sandbox.adapters.pydantic_ai import SandboxBackend, SandboxToolset
from tests import support

pytestmark = pytest.mark.anyio
confined = support.on("bubblewrap")


def files_of(box):
    return workspaces.Workspace(SandboxBackend(box))


async def results_of(box, *calls):
    """The names that the model was offered, and what its calls returned."""
    offered, returned = [], []

    def model(messages, info):
        offered[:] = [each.name for each in info.function_tools]
        returned[:] = [part for message in messages for part in message.parts if part.part_kind == "tool-return"]
        more = calls[len(returned) :]
        return ModelResponse([ToolCallPart(*more[0]) if more else TextPart("done")])

    await Agent(FunctionModel(model), toolsets=[SandboxToolset(box)]).run("go")
    return offered, returned


@confined
async def test_files_outside_hidden_or_protected_are_refused(open_box, workspace, tmp_path):
    support.write_files(tmp_path, {"canary": "secret", "ws/.env": "secret", "ws/kept": "kept", "ws/plain": "plain"})
    (workspace / "link").symlink_to(tmp_path / "canary")
    async with open_box(filesystem={"hidden": [".env"], "protected": ["kept"]}) as box:
        files = files_of(box)
        assert await files.read_text("plain") == "plain"
        for path in ("../canary", "link", ".env"):
            for operation in (files.read_bytes, files.stat, files.realpath):
                with pytest.raises(PermissionError):
                    await operation(path)
        for change in (files.write_text("kept", "x"), files.remove("kept"), files.move("plain", "kept")):
            with pytest.raises(PermissionError):
                await change
        assert {entry.name: entry.size for entry in await files.list_dir(".")} == {"kept": 4, "link": None, "plain": 5}


@confined
async def test_the_policy_bounds_time_and_output(open_box):
    async with open_box(max_timeout=1, max_output_bytes=1000) as box:
        files = files_of(box)
        with pytest.raises(workspaces.WorkspaceTimeoutError) as raised:
            await files.run("echo early; sleep 300", shell=True, timeout=3600)
        assert raised.value.stdout == "early\n"
        assert len((await files.run(["head", "-c1000", "/dev/zero"])).stdout) == 1000
        with pytest.raises(workspaces.WorkspaceOutputLimitError):
            await files.run(["head", "-c1001", "/dev/zero"])


async def test_a_read_only_policy_changes_nothing_and_offers_no_way_to(workspace):
    async with Sandbox(workspace, "read-only") as box:
        with pytest.raises(workspaces.WorkspaceReadOnlyError):
            await files_of(box).write_text("new", "x")
        with pytest.raises(PermissionError):
            await files_of(box).run(["true"])
        offered, _ = await results_of(box)
    assert "read_file" in offered
    assert not {"write_file", "bash"} & set(offered)


async def test_a_ref_cannot_point_the_backend_elsewhere(workspace, tmp_path):
    async with Sandbox(workspace, "read-only") as box:
        foreign = workspaces.WorkspaceRef(provider="workspace-sandbox", id=str(tmp_path))
        with pytest.raises(workspaces.WorkspaceUnavailableError):
            await SandboxBackend(box, ref=foreign).working_dir()


async def test_failures_and_images_reach_the_model(workspace):
    @tool(read_only=True)
    def picture() -> ToolResult:
        return ToolResult(content=[ImageBlock(data=base64.b64encode(b"pixels").decode(), mime_type="image/png")])

    async with Sandbox(workspace, "read-only", tools=[picture]) as box:
        _, returned = await results_of(box, *[("read_file", {"pth": "x"})] * 3, ("picture", {}))
    assert [part.outcome for part in returned] == ["failed"] * 3 + ["success"]
    assert "path" in returned[0].content
    [image] = returned[-1].content
    assert isinstance(image, BinaryContent)
    assert image.data == b"pixels"
