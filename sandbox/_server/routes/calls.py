"""Tools and commands."""

import base64
import codecs
from functools import partial
from typing import Any, Literal

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field

from ... import Enforcement, RequestError, RunResult, Sandbox, ToolResult, ToolUpdate
from ..._base.results import Notice, bytes_as_json
from ..denials import note_denial
from ..hosted import Hosted
from ..narrowing import chosen_list, rules_for
from ..problems import Refusal, invalid
from ..storage import withdrawn
from ..streaming import NDJSON, Emit, Streamed, events
from .common import SANDBOX, Body, Command, Launch, Owned, binary, fleet_of, require_tenant

router = APIRouter(prefix=SANDBOX, tags=["calls"])
_STREAMS = ("stdout", "stderr")
# What a caller meets anyway. The rest names the operator's paths, hosts and secrets.
_TOLD: Any = {
    **dict.fromkeys(("read_only", "allow_bash", "allow_jobs", "bash_timeout", "max_timeout"), True),
    **dict.fromkeys(("max_output_bytes", "network", "limits", "backend"), True),
    "filesystem": {"protected", "unprotect", "hidden", "hidden_if_untracked"},
}


class ToolInfo(BaseModel):
    name: str
    description: str
    input_schema: dict[str, Any]
    read_only: bool


class Session(BaseModel):
    enforcement: Enforcement
    policy: dict[str, Any] = Field(description="The settings that a caller may know")
    workspace: str


class ShellInfo(BaseModel):
    id: str


class Run(Launch):
    command: Command
    shell: str | None = Field(None, description="The id of a stateful shell to run it in")
    stdin: str | None = None
    timeout: float | None = Field(None, gt=0, description="Seconds, up to the policy's max_timeout")
    stream: bool = Field(False, description="Answer with a line of JSON for each piece of output, then the result")
    encoding: Literal["text", "base64"] = Field("text", description="Of the output")


@router.post("/run", response_model=RunResult, responses={200: binary(NDJSON)})
async def run_command(
    hosted: Owned, asked: Run, hints: bool = False, exact: bool = False
) -> RunResult | Streamed | JSONResponse:
    """An exit code other than 0 is no error. Disconnecting kills the command; a job outlasts that.

    With `hints`, a result that comes whole and as text also has `hints`: what the route of that name would answer.
    With `exact` too, it has `bytes`, which is each stream that is not UTF-8 in base64, and `notice_codes`.
    """
    if asked.stream:
        return events(partial(_stream, hosted, asked))
    async with hosted.call(writes=True) as box:
        if asked.encoding != "text":
            return await _run_for_bytes(box, asked)
        done = await _run(box, asked)
        return JSONResponse(with_hints(box, done, exact)) if hints else done


def with_hints(box: Sandbox, done: RunResult, is_exact: bool) -> dict[str, Any]:
    answer = done.model_dump(mode="json") | {"hints": box.hints(done)}
    if is_exact:  # A client of an earlier release refuses a key that it does not know, and does not ask.
        answer |= {"bytes": bytes_as_json(done), "notice_codes": _codes_of(box, done.notices)}
    return answer


def _codes_of(box: Sandbox, texts: tuple[str, ...]) -> dict[str, tuple[str, dict[str, str]]]:
    """The code and details of each of these notices that has any, by its text."""
    notices = box.notices if texts else []
    return {each: (each.code, each.details) for each in notices if isinstance(each, Notice) and each in texts}


@router.post("/shells", status_code=201)
async def open_shell(hosted: Owned, asked: Launch) -> ShellInfo:
    """A shell that keeps its state between the commands that name it. It goes with the sandbox's processes."""
    async with hosted.call(writes=True) as box:
        return ShellInfo(id=(await box.shell(cwd=asked.cwd, env=asked.env, user=asked.user)).id)


@router.delete("/shells/{shell_id}", status_code=204)
async def close_shell(hosted: Owned, shell_id: str) -> None:
    """Kill it and all that it started. One that has gone is fine."""
    async with hosted.call() as box:
        for shell in box.shells:
            if shell.id == shell_id:
                await shell.aclose()


@router.post("/tools/{name}", response_model=ToolResult, responses={200: binary(NDJSON)})
async def call_tool(
    request: Request, hosted: Owned, name: str, arguments: dict[str, Any] | None = None, stream: bool = False
) -> ToolResult | Streamed:
    """A tool's failure is a result with `is_error`, to be shown to the model. `stream` gives its updates first."""

    async def call(on_update: Any = None) -> ToolResult:
        async with hosted.call() as box:
            await hosted.admit_tool(box, name)
            result = await box.call(name, arguments, on_update=on_update)
        note_denial(request.scope, result)
        return result

    async def streamed(emit: Emit) -> dict[str, Any]:
        async def on_update(update: ToolUpdate) -> None:
            await emit("update", **update.model_dump(mode="json"))

        return (await call(on_update)).model_dump(mode="json")

    return events(streamed) if stream else await call()


@router.get("/tools")
async def list_tools(hosted: Owned) -> list[ToolInfo]:
    """What a model may see."""
    async with hosted.call() as box:
        return [ToolInfo.model_validate(tool, from_attributes=True) for tool in box.tools]


@router.get("/session")
async def describe_session(hosted: Owned) -> Session:
    """What a client needs to stand in for the sandbox."""
    async with hosted.call() as box:
        policy = box.policy.model_dump(mode="json", include=_TOLD, exclude_defaults=True)
        if (chosen := chosen_list(hosted.record.details.network)) is not None:
            policy["network"] = chosen
        return Session(enforcement=box.enforcement, policy=policy, workspace=hosted.storage.workdir)


class AllowList(Body):
    destinations: list[str] = Field(max_length=255, description="Each must be within the policy's own list")


@router.put("/network", status_code=204)
async def set_network(request: Request, hosted: Owned, asked: AllowList) -> None:
    """Replace the allow-list, at once and for as long as the sandbox exists."""
    require_tenant(request)
    policy = fleet_of(request).settings.policies.get(hosted.record.policy)
    if policy is None:
        raise withdrawn(hosted.record.policy)
    await hosted.change(network=rules_for(asked.destinations, policy))


@router.post("/warm-up", status_code=204)
async def warm_up(hosted: Owned) -> None:
    """Start the container now."""
    async with hosted.call() as box:
        await box.warm_up()


class Ended(RunResult, defer_build=False):
    """A command's result."""  # FastAPI warns of a body whose model is built late


@router.post("/hints")
async def explain_result(hosted: Owned, result: Ended) -> list[str]:
    """Sentences that name the setting which a command seems to have run into."""
    async with hosted.call() as box:
        ends = {name: getattr(result, name)[-4000:].encode(errors="replace").decode() for name in _STREAMS}
        return box.hints(result.model_copy(update=ends))


async def run_as_asked(
    box: Sandbox,
    command: str | list[str],
    asked: Launch,
    *,
    shell: str | None,
    timeout: float | None,
    stdin: Any,
    on_output: Any,
) -> RunResult:
    if timeout and timeout > box.policy.max_timeout:
        raise RequestError(f"Ask for a timeout of at most {box.policy.max_timeout:g} seconds (max_timeout).")
    if shell is None:
        options: dict[str, Any] = {"cwd": asked.cwd, "env": asked.env, "user": asked.user}
        return await box.run(command, stdin=stdin, timeout=timeout, on_output=on_output, **options)
    if asked.cwd or asked.env or asked.user or stdin is not None:
        raise invalid("A command in a shell takes no stdin, cwd, env or user. Give the last three to the shell.")
    for each in box.shells:
        if each.id == shell:
            return await each.run(command, timeout=timeout, on_output=on_output)
    raise Refusal(404, "no_such_shell", "There is no such shell. It may have gone in a reset of the sandbox.")


async def _run(box: Sandbox, asked: Run, on_output: Any = None) -> RunResult:
    return await run_as_asked(
        box, asked.command, asked, shell=asked.shell, timeout=asked.timeout, stdin=asked.stdin, on_output=on_output
    )


async def _run_for_bytes(box: Sandbox, asked: Run) -> RunResult:
    """Of too long an output only the start is kept, since a cut in the middle would go unseen."""
    kept = {name: bytearray() for name in _STREAMS}

    async def keep(stream: str, data: bytes) -> None:
        kept[stream] += data[: box.policy.max_output_bytes - len(kept[stream])]

    done = await _run(box, asked, keep)
    return done.model_copy(update={name: base64.b64encode(data).decode() for name, data in kept.items()})


async def _stream(hosted: Hosted, asked: Run, emit: Emit) -> dict[str, Any]:
    decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in _STREAMS}

    async def on_output(stream: str, data: bytes, final: bool = False) -> None:
        is_text = asked.encoding == "text"
        if text := decoders[stream].decode(data, final) if is_text else base64.b64encode(data).decode():
            await emit(stream, text=text)

    async with hosted.call(writes=True) as box:
        done = await _run(box, asked, on_output)
    for stream in _STREAMS:
        await on_output(stream, b"", final=True)
    return done.model_dump(mode="json", exclude={*_STREAMS, "truncated"})
