"""Commands and terminals. Each is a job, and its `pid` is a number for that job, not the kernel's.

What was asked for is kept as the job's note, so a replica that takes the sandbox over knows its commands too.
"""

import base64
import json
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import anyio
from pydantic import Field, ValidationError

from ... import Job, Sandbox
from ..hosted import Hosted
from ..problems import Refusal, invalid
from .users import Acting
from .wire import Json, Message, Say, deadline_passed, decoded, streaming, unary

_FIRST_PID = 5_000_000  # above any of the kernel's, so that `kill PID` in a command hits nothing
_PIDS_A_RESET = 10_000_000
_MAX_NOTE, _SHORT_COMMAND = 8192, 100
_BEAT: Json = {"event": {"keepalive": {}}}


class Config(Message):
    cmd: str
    args: list[str] = Field(default_factory=list)
    envs: dict[str, str] = Field(default_factory=dict)
    cwd: str | None = None


class Size(Message):
    rows: Annotated[int, Field(gt=0, lt=1 << 16)]
    cols: Annotated[int, Field(gt=0, lt=1 << 16)]


class Pty(Message):
    size: Size


class Start(Message):
    process: Config
    pty: Pty | None = None
    tag: Annotated[str | None, Field(max_length=200)] = None
    stdin: bool = True


class Selector(Message):
    pid: int | None = None
    tag: str | None = None


class Chosen(Message):
    process: Selector


class Update(Chosen):
    pty: Pty


class Input(Message):
    stdin: str = ""
    pty: str = ""


class SendInput(Chosen):
    input: Input


class SendSignal(Chosen):
    signal: Literal["SIGNAL_SIGKILL", "SIGNAL_SIGTERM"]


@dataclass
class _Process:
    pid: int
    job: Job
    asked: Start
    delivered: int = 0  # the cursor from which a client that connects again goes on
    is_reported: bool = False  # a client has heard of its end


def _processes(hosted: Hosted, box: Sandbox) -> dict[Job, _Process]:
    """The jobs that were started through this protocol. A note has been inside the sandbox, and so is untrusted."""
    known: dict[Job, _Process] = hosted.of_fronts.get(_Process, {})
    first_pid = _FIRST_PID + hosted.record.details.resets % 400 * _PIDS_A_RESET
    found = {}
    for job in box.jobs:
        if job in known:
            found[job] = known[job]
        elif job.note:
            with suppress(ValueError, ValidationError, RecursionError):
                found[job] = _Process(first_pid + int(job.id), job, Start.model_validate(json.loads(job.note)))
    hosted.of_fronts[_Process] = found
    return found


@asynccontextmanager
async def _chosen(acting: Acting, asked: Chosen, *, or_unreported: bool = False) -> AsyncIterator[_Process]:
    async with acting.hosted.call() as box:
        for each in _processes(acting.hosted, box).values():
            is_meant = each.pid == asked.process.pid or (asked.process.tag and each.asked.tag == asked.process.tag)
            if is_meant and (each.job.running or (or_unreported and not each.is_reported)):
                yield each
                return
    raise Refusal(404, "not_found", "There is no such process. It may have ended.")


def _as_note(asked: Start) -> str:
    """A note is small, so of a long command only the start is listed."""
    note = json.dumps(asked.model_dump(by_alias=True))
    if len(note) <= _MAX_NOTE:
        return note
    start = " ".join([asked.process.cmd, *asked.process.args])[:_SHORT_COMMAND]
    return json.dumps(asked.model_dump(by_alias=True) | {"process": {"cmd": f"{start}…"}})


async def launch(acting: Acting, box: Sandbox, asked: Start, seconds: float | None) -> Job:
    config, pty = asked.process, asked.pty
    words = [config.cmd, *config.args]
    options: dict[str, Any] = {"env": config.envs, "timeout": seconds, "user": acting.user, "note": _as_note(asked)}
    if pty:
        options |= {"pty": True, "size": (pty.size.rows, pty.size.cols)}
    cwd = await acting.absolute(config.cwd or ".")
    if cwd == acting.hosted.storage.workdir:
        job = await box.start(words, **options)
    elif (await box.run(["test", "-d", cwd], user=acting.user)).exit_code:
        raise invalid(f"The directory {cwd!r} does not exist. Make it first.")
    else:
        # The user enters it, and it need not lie in the workspace.
        job = await box.start(["/bin/sh", "-c", 'cd "$1" && shift && exec "$@"', "sh", cwd, *words], **options)
    if not (asked.stdin or pty):
        await job.close_input()
    return job


async def _start(acting: Acting, asked: Start, say: Say, seconds: float | None) -> None:
    async with acting.hosted.call(writes=True) as box:
        job = await launch(acting, box, asked, seconds)
        killed_at = seconds and anyio.current_time() + seconds - 0.1
        await _follow(_processes(acting.hosted, box)[job], say, killed_at)


async def _connect(acting: Acting, asked: Chosen, say: Say, seconds: float | None) -> None:
    async with _chosen(acting, asked, or_unreported=True) as process:
        with anyio.move_on_after(seconds):
            return await _follow(process, say, None)
        raise deadline_passed()


async def _follow(process: _Process, say: Say, killed_at: float | None) -> None:
    with process.job.follow(process.delivered) as pieces:
        await say({"event": {"start": {"pid": process.pid}}})
        async for piece in pieces:
            lost = f"[{piece.dropped:,} bytes of output were not kept]\n".encode() if piece.dropped else b""
            stream = "pty" if process.asked.pty else piece.stream
            await say({"event": {"data": {stream: base64.b64encode(lost + piece.data).decode()}}})
            process.delivered = max(process.delivered, piece.cursor)
    code = process.job.exit_code
    if killed_at and anyio.current_time() >= killed_at and code == 128 + signal.SIGKILL:
        raise deadline_passed()
    ending = {"exitCode": code, "exited": True, "status": f"exit status {code}"}
    await say({"event": {"end": ending | ({"error": ending["status"]} if code else {})}})
    process.is_reported = True


async def _list(acting: Acting, asked: Message) -> Json:
    async with acting.hosted.call() as box:
        running = [each for each in _processes(acting.hosted, box).values() if each.job.running]
    return {
        "processes": [
            {"pid": each.pid, "tag": each.asked.tag, "config": each.asked.process.model_dump(exclude_none=True)}
            for each in running
        ]
    }


async def _send_input(acting: Acting, asked: SendInput) -> None:
    async with _chosen(acting, asked) as process:
        if not (process.asked.stdin or process.asked.pty):
            raise invalid("This command has no input. Start it with stdin=True.")
        await process.job.write(decoded(asked.input.stdin or asked.input.pty))


async def _close_stdin(acting: Acting, asked: Chosen) -> None:
    async with _chosen(acting, asked) as process:
        await process.job.close_input()


async def _send_signal(acting: Acting, asked: SendSignal) -> None:
    async with _chosen(acting, asked) as process:
        await (process.job.stop() if asked.signal == "SIGNAL_SIGKILL" else process.job.signal(signal.SIGTERM))


async def _update(acting: Acting, asked: Update) -> None:
    async with _chosen(acting, asked) as process:
        await process.job.resize(asked.pty.size.rows, asked.pty.size.cols)


routes = [
    streaming("/process.Process/Start", Start, _start, _BEAT),
    streaming("/process.Process/Connect", Chosen, _connect, _BEAT),
    unary("/process.Process/List", Message, _list),
    unary("/process.Process/SendInput", SendInput, _send_input),
    unary("/process.Process/CloseStdin", Chosen, _close_stdin),
    unary("/process.Process/SendSignal", SendSignal, _send_signal),
    unary("/process.Process/Update", Update, _update),
]
