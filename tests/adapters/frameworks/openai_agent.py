"""A scripted agent of the OpenAI Agents SDK. Run once it edits and runs; run again it resumes from the saved state."""

import asyncio
import io
import json
import os
import re
from pathlib import Path
from urllib.request import urlopen

from agents import RunConfig, Runner, RunState
from agents.sandbox import LocalSnapshotSpec, Manifest, SandboxAgent, SandboxRunConfig
from agents.sandbox.capabilities import Filesystem, Shell
from agents.sandbox.entries import File, LocalDir
from agents.sandbox.errors import (
    ExecTimeoutError,
    InvalidManifestPathError,
    WorkspaceArchiveReadError,
    WorkspaceReadNotFoundError,
)
from agents.sandbox.manifest import Environment
from agents.testing import ScriptedModel, assistant_message, function_call
from openai.types.responses import ResponseCustomToolCall

from sandbox import SandboxPolicy
from sandbox.adapters.openai_agents import WorkspaceSandboxClient, WorkspaceSandboxClientOptions

PLACE = os.environ["PLACE"]
SAVED = Path("state.json")
PATCH = "*** Begin Patch\n*** Update File: sum.py\n@@\n-print(6 + 7)\n+print(6 * 7)\n*** End Patch\n"
MANIFEST = Manifest(
    entries={"sum.py": File(content=b"print(6 + 7)\n"), "note": File(content=b"anew", ephemeral=True)},
    environment=Environment(value={"GREETING": "hello"}),
)
if PLACE.startswith("http"):
    client = WorkspaceSandboxClient.remote(PLACE, token=os.environ["SANDBOX_TOKEN"])
else:
    client = WorkspaceSandboxClient(PLACE)
sandbox = SandboxRunConfig(client=client, snapshot=LocalSnapshotSpec(base_path=Path("snapshots").absolute()))
config = RunConfig(sandbox=sandbox, tracing_disabled=True)


def agent_with(*steps):
    async def asks(context, arguments, call_id):
        return call_id == "approved"

    def configure(tools):
        tools.exec_command.needs_approval = asks

    capabilities = [Filesystem(), Shell(configure_tools=configure)]
    model = ScriptedModel([[step] for step in steps])
    return SandboxAgent(name="coder", model=model, default_manifest=MANIFEST, capabilities=capabilities)


def running(command, call_id):
    return function_call("exec_command", {"cmd": command, "yield_time_ms": 30000}, call_id=call_id)


def outputs(result):
    return "\n".join(str(item.output) for item in result.new_items if item.type == "tool_call_output_item")


async def begin():
    agent = agent_with(
        ResponseCustomToolCall(type="custom_tool_call", name="apply_patch", call_id="edit", input=PATCH),
        running("echo $GREETING $(python3 sum.py); echo changed >note; ln -s /bin/sh link; mkfifo pipe", "run"),
        running("echo resumed $(python3 sum.py) $(cat note) $(readlink link)", "approved"),
    )
    result = await Runner.run(agent, "Multiply.", run_config=config)
    assert "hello 42" in outputs(result) and result.interruptions, outputs(result)
    SAVED.write_text(json.dumps(result.to_state().to_json()))
    assert os.environ["SANDBOX_TOKEN"] not in SAVED.read_text()


async def resume():
    agent = agent_with(assistant_message("finished"))
    state = await RunState.from_json(agent, json.loads(SAVED.read_text()))
    state.approve(state.get_interruptions()[0])
    result = await Runner.run(agent, state, run_config=config)
    assert "resumed 42 anew /bin/sh" in outputs(result) and result.final_output == "finished", outputs(result)


async def raises(kind, work):
    try:
        await work
    except kind:
        return True
    return False


async def use_a_session():
    Path("repo").mkdir()
    Path("repo/run").write_text("#!/bin/sh\necho ran")
    Path("repo/run").chmod(0o755)
    manifest = Manifest(entries={"repo": LocalDir(src="repo")})
    options = WorkspaceSandboxClientOptions(exposed_ports=(8000,))
    async with await client.create(manifest=manifest, options=options) as session:
        assert (await session.exec("repo/run")).stdout == b"ran\n"
        every_byte = bytes(range(256)) * 8192
        await session.write(Path("a/b"), io.BytesIO(every_byte))
        assert (await session.read(Path("a/b"))).read() == (await session.exec("cat a/b")).stdout == every_byte
        assert await raises(WorkspaceReadNotFoundError, session.read(Path("absent")))
        await session.exec("ln -s /etc out")
        assert await raises(InvalidManifestPathError, session.read(Path("out/passwd")))
        assert await raises(ExecTimeoutError, session.exec("sleep 100", timeout=1))
        assert (await session.exec("git", "push", shell=False)).exit_code == 126
        if os.environ.get("OTHER_USER"):
            assert (await session.exec("whoami", user=os.environ["OTHER_USER"])).stdout.strip() == b"nobody"
        if session.supports_pty():
            update = await session.pty_exec_start("read name; echo hello $name", tty=True, yield_time_s=0)
            update = await session.pty_write_stdin(session_id=update.process_id, chars="you\n", yield_time_s=30)
            assert update.exit_code == 0 and re.search(b"hello you", update.output), update
            update = await session.pty_exec_start("python3 -um http.server 8000", yield_time_s=0)
            while b"Serving" not in update.output:
                update = await session.pty_write_stdin(session_id=update.process_id, chars="")
            endpoint = await session.resolve_exposed_port(8000)
            answer = await asyncio.to_thread(urlopen, f"http://{endpoint.host}:{endpoint.port}/repo/run")
            assert (await asyncio.to_thread(answer.read)).endswith(b"echo ran")
    assert not await session.running()


async def snapshot_a_secret():
    os.environ["DECLARED"] = "k9X2mQ7vB4nZ8pL1wR5t"
    policy = SandboxPolicy.find(PLACE).replace(secrets={"DECLARED": {"from_env": "DECLARED", "tools_only": True}})
    async with await WorkspaceSandboxClient(policy).create() as session:
        await session.write(Path("leak"), io.BytesIO(os.environ["DECLARED"].encode()))
        assert await raises(WorkspaceArchiveReadError, session.persist_workspace())


if SAVED.exists():
    asyncio.run(resume())
    asyncio.run(use_a_session())
else:
    asyncio.run(begin())
    if not PLACE.startswith("http"):
        asyncio.run(snapshot_a_secret())
print("done")
