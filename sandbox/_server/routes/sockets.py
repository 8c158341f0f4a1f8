"""WebSockets: a command or a terminal with its input and output as they come, and a connection to a port."""

import json
from collections.abc import AsyncIterable
from contextlib import suppress
from typing import Any, Literal, TypeVar

import anyio
from anyio.streams.memory import MemoryObjectSendStream
from fastapi import APIRouter, WebSocket
from pydantic import Field, ValidationError

from ... import SandboxError
from ..._base.concurrency import owned_tasks
from ..bodies import parsed
from ..hosted import Hosted
from ..problems import Refusal, as_refusal, invalid
from .calls import run_as_asked, with_hints
from .common import SANDBOX, Body, Command, Launch, Owned, Size, fleet_of

router = APIRouter(prefix=SANDBOX)
_Model = TypeVar("_Model", bound=Body)
_PREFIXES = {"stdout": b"\1", "stderr": b"\2"}
_UNTAKEN = 4  # pieces of input; beyond them, the client's messages are not read
_BROKEN = (anyio.BrokenResourceError, anyio.ClosedResourceError, OSError)


class Process(Launch):
    command: Command | None = None  # an interactive shell, on a terminal
    timeout: float | None = Field(None, gt=0)
    size: Size | None = None
    has_input: bool = True
    shell: str | None = None


class Control(Body):
    type: Literal["end", "resize", "cancel"]
    size: Size = (24, 80)


async def _next(socket: WebSocket) -> str | bytes | None:
    message = await socket.receive()
    return None if message["type"] == "websocket.disconnect" else message.get("text") or message.get("bytes") or b""


def _read(socket: WebSocket, kind: type[_Model], message: str | bytes) -> _Model:
    untrusted = message.encode() if isinstance(message, str) else message
    try:
        return kind.model_validate(parsed(untrusted, fleet_of(socket).settings.limits))
    except ValidationError as error:
        first = error.errors()[0]
        raise invalid(f"{'.'.join(map(str, first['loc']))[:100]}: {first['msg']}.") from None


@router.websocket("/process")
async def converse(socket: WebSocket, hosted: Owned) -> None:
    await socket.accept()
    ending: dict[str, Any] | None = None
    try:
        with anyio.move_on_after(fleet_of(socket).settings.limits.stall) as waiting:
            if (first := await _next(socket)) is None:
                return
        if waiting.cancelled_caught:
            raise Refusal(408, "stalled", "No command came. Send it as the first message.")
        asked = _read(socket, Process, first or "")
        keys, typed = anyio.create_memory_object_stream[bytes](_UNTAKEN)
        sizes, resizes = anyio.create_memory_object_stream[tuple[int, int]](_UNTAKEN)
        with keys, typed, sizes, resizes:
            async with owned_tasks() as tasks:
                tasks.start_soon(_listen, socket, keys if asked.has_input else None, sizes, tasks.cancel_scope)
                ending = {"type": "result", **await _run(socket, hosted, asked, _acknowledged(socket, typed), resizes)}
    except (SandboxError, Refusal) as error:
        ending = {"type": "error", **as_refusal(error).fields}
    if socket.client_state.name == "CONNECTED":
        if ending:
            await socket.send_text(json.dumps(ending))
        await socket.close()


async def _listen(
    socket: WebSocket,
    keys: MemoryObjectSendStream[bytes] | None,
    sizes: MemoryObjectSendStream[tuple[int, int]],
    command: anyio.CancelScope,
) -> None:
    while (message := await _next(socket)) is not None:
        if isinstance(message, bytes):
            if keys is None:
                raise invalid("Input came after its end.")
            await keys.send(message)
        elif (control := _read(socket, Control, message)).type == "cancel":
            break
        elif control.type == "resize":
            with suppress(anyio.WouldBlock):  # it has no terminal
                sizes.send_nowait(control.size)
        elif keys:
            keys.close()
            keys = None
    command.cancel()


async def _acknowledged(socket: WebSocket, pieces: AsyncIterable[bytes]) -> AsyncIterable[bytes]:
    async for data in pieces:
        await socket.send_text('{"type": "taken"}')
        yield data


async def _run(
    socket: WebSocket,
    hosted: Hosted,
    asked: Process,
    keys: AsyncIterable[bytes],
    resizes: AsyncIterable[tuple[int, int]],
) -> dict[str, Any]:
    async def on_output(stream: str, data: bytes) -> None:
        await socket.send_bytes(_PREFIXES[stream] + data)

    options: dict[str, Any] = {"stdin": keys if asked.has_input else None, "on_output": on_output}
    async with hosted.call(writes=True) as box:
        if asked.size is None and asked.command is not None:
            done = await run_as_asked(box, asked.command, asked, shell=asked.shell, timeout=asked.timeout, **options)
            if socket.query_params.get("hints") == "true":
                return with_hints(box, done, socket.query_params.get("exact") == "true")
            return done.model_dump(mode="json")
        if asked.cwd or asked.timeout or asked.shell:
            raise invalid("A terminal takes no cwd, timeout or shell here. Start a job with a size.")
        options |= {"env": asked.env, "user": asked.user}
        size = asked.size or (24, 80)
        return {"exit_code": await box.run_in_terminal(asked.command, size=size, resizes=resizes, **options)}


@router.websocket("/tunnels/{port:int}")
async def tunnel(socket: WebSocket, hosted: Owned, port: int) -> None:
    """Binary messages are the connection's bytes. A text message ends its direction."""

    async def inward() -> None:
        while (message := await _next(socket)) is not None:
            with suppress(*_BROKEN):  # what it has answered is still passed on
                await (stream.send(message) if isinstance(message, bytes) else stream.send_eof())
        tasks.cancel_scope.cancel()

    async with hosted.call() as box, await box.connect(port) as stream:
        await socket.accept()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(inward)
            try:
                async for data in stream:
                    await socket.send_bytes(data)
            except _BROKEN:
                await socket.close(1011)
                tasks.cancel_scope.cancel()
            else:
                await socket.send_text("end")
