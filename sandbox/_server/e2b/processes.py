"""Commands and terminals. Each is a job, and its `pid` is a number for that job, not the kernel's."""

import base64
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import anyio
from pydantic import Field

from ... import DeniedError, Job, Sandbox
from ..hosted import Hosted
from ..problems import Refusal, invalid
from .wire import Json, Message, Say, absolute, deadline_passed, decoded, streaming, unary

_FIRST_PID = 5_000_000  # above any of the kernel's, so that `kill PID` in a command hits nothing
_PIDS_A_RESET = 10_000_000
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
    tag: str | None = None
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


def _processes(hosted: Hosted) -> dict[int, _Process]:
    known: dict[int, _Process] = hosted.of_fronts.setdefault(_Process, {})
    return known


@asynccontextmanager
async def _chosen(hosted: Hosted, asked: Chosen, *, or_unreported: bool = False) -> AsyncIterator[_Process]:
    async with hosted.call():
        for each in _processes(hosted).values():
            is_meant = each.pid == asked.process.pid or (asked.process.tag and each.asked.tag == asked.process.tag)
            if is_meant and (each.job.running or (or_unreported and not each.is_reported)):
                yield each
                return
    raise Refusal(404, "not_found", "There is no such process. It may have ended.")


async def _launch(hosted: Hosted, box: Sandbox, asked: Start, seconds: float | None) -> Job:
    config, pty = asked.process, asked.pty
    words, cwd = [config.cmd, *config.args], config.cwd and absolute(hosted, config.cwd)
    options: dict[str, Any] = {"env": config.envs, "timeout": seconds}
    options |= {"pty": True, "size": (pty.size.rows, pty.size.cols)} if pty else {}
    if cwd and (await box.run(["test", "-d", cwd])).exit_code:
        raise invalid(f"The directory {cwd!r} does not exist. Make it first.")
    try:
        return await box.start(words, cwd=cwd or None, **options)
    except DeniedError as error:
        if error.code != "outside_workspace":
            raise
    return await box.start(["env", f"--chdir={cwd}", *words], **options)


async def _start(hosted: Hosted, asked: Start, say: Say, seconds: float | None) -> None:
    async with hosted.call(writes=True) as box:
        job, known, began = await _launch(hosted, box, asked, seconds), _processes(hosted), anyio.current_time()
        kept = set(box.jobs)
        for pid in [pid for pid, each in known.items() if each.job not in kept]:
            del known[pid]
        pid = (_FIRST_PID + hosted.record.details.resets % 400 * _PIDS_A_RESET) + int(job.id)
        process = known[pid] = _Process(pid, job, asked)
        if not (asked.stdin or asked.pty):
            await job.close_input()
        await _follow(process, say, seconds and began + seconds - 0.1)


async def _connect(hosted: Hosted, asked: Chosen, say: Say, seconds: float | None) -> None:
    async with _chosen(hosted, asked, or_unreported=True) as process:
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


async def _list(hosted: Hosted, asked: Message) -> Json:
    running = [each for each in _processes(hosted).values() if each.job.running]
    return {
        "processes": [
            {"pid": each.pid, "tag": each.asked.tag, "config": each.asked.process.model_dump(exclude_none=True)}
            for each in running
        ]
    }


async def _send_input(hosted: Hosted, asked: SendInput) -> None:
    async with _chosen(hosted, asked) as process:
        if not (process.asked.stdin or process.asked.pty):
            raise invalid("This command has no input. Start it with stdin=True.")
        await process.job.write(decoded(asked.input.stdin or asked.input.pty))


async def _close_stdin(hosted: Hosted, asked: Chosen) -> None:
    async with _chosen(hosted, asked) as process:
        await process.job.close_input()


async def _send_signal(hosted: Hosted, asked: SendSignal) -> None:
    async with _chosen(hosted, asked) as process:
        await (process.job.stop() if asked.signal == "SIGNAL_SIGKILL" else process.job.signal(signal.SIGTERM))


async def _update(hosted: Hosted, asked: Update) -> None:
    async with _chosen(hosted, asked) as process:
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
