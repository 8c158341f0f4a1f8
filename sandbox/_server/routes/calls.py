"""Tools and commands."""

import codecs
import json
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, Any

import anyio
from fastapi import APIRouter
from pydantic import BaseModel, Field

from ... import RequestError, RunResult, SandboxError, ToolResult
from ..._base.concurrency import owned_tasks
from ..hosted import Hosted
from ..problems import Refusal, as_refusal
from ..streaming import Streamed, Write
from .common import SANDBOX, Body, Owned, binary

router = APIRouter(prefix=SANDBOX, tags=["calls"])
_NDJSON = "application/x-ndjson"
_HEARTBEAT_SECONDS = 15  # so that a proxy does not take a silent command for a dead connection
_Argv = Annotated[list[str], Field(fail_fast=True)]


class ToolInfo(BaseModel):
    name: str
    description: str
    input_schema: dict[str, Any]
    read_only: bool


class Command(Body):
    command: str | _Argv = Field(description="A string goes to the shell; a list is an argv")
    stdin: str | None = None
    cwd: str | None = None
    env: dict[str, str] | None = None
    timeout: float | None = Field(None, gt=0, description="Seconds, up to the policy's max_timeout")
    stream: bool = Field(False, description="Answer with a line of JSON for each piece of output, then the result")


@router.get("/tools")
async def list_tools(hosted: Owned) -> list[ToolInfo]:
    """What a model may see."""
    async with hosted.call() as box:
        return [ToolInfo.model_validate(tool, from_attributes=True) for tool in box.tools]


@router.post("/tools/{name}")
async def call_tool(hosted: Owned, name: str, arguments: dict[str, Any] | None = None) -> ToolResult:
    """A tool's failure is a result with `is_error`, to be shown to the model."""
    async with hosted.call() as box:
        await hosted.admit_tool(box, name)
        return await box.call(name, arguments)


@router.post("/run", response_model=RunResult, responses={200: binary(_NDJSON)})
async def run_command(hosted: Owned, asked: Command) -> RunResult | Streamed:
    """An exit code other than 0 is no error. Disconnecting kills the command."""
    return Streamed(partial(_stream, hosted, asked), _NDJSON) if asked.stream else await _run(hosted, asked)


async def _run(
    hosted: Hosted, asked: Command, on_output: Callable[[Any, bytes], Awaitable[None]] | None = None
) -> RunResult:
    async with hosted.call(writes=True) as box:
        if asked.timeout and asked.timeout > box.policy.max_timeout:
            raise RequestError(f"Ask for a timeout of at most {box.policy.max_timeout:g} seconds (max_timeout).")
        return await box.run(
            asked.command, stdin=asked.stdin, cwd=asked.cwd, env=asked.env, timeout=asked.timeout, on_output=on_output
        )


async def _stream(hosted: Hosted, asked: Command, write: Write) -> None:
    decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in ("stdout", "stderr")}
    has_begun = False

    async def emit(kind: str, **fields: Any) -> None:
        nonlocal has_begun
        has_begun = True
        await write(json.dumps({"type": kind, **fields}).encode() + b"\n")

    async def on_output(stream: str, data: bytes, final: bool = False) -> None:
        if text := decoders[stream].decode(data, final):
            await emit(stream, text=text)

    async def beat() -> None:
        while True:
            await anyio.sleep(_HEARTBEAT_SECONDS)
            await emit("heartbeat")

    try:
        async with owned_tasks() as tasks:
            tasks.start_soon(beat)
            done = await _run(hosted, asked, on_output)
    except (SandboxError, Refusal) as error:
        if not has_begun:
            raise
        refusal = as_refusal(error)
        await emit("error", error=refusal.code, message=refusal.detail)
    else:
        for stream in decoders:
            await on_output(stream, b"", final=True)
        await emit("result", **done.model_dump(mode="json", exclude={"stdout", "stderr", "truncated"}))
