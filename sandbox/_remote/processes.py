"""Commands, jobs and connections of a remote sandbox."""

import base64
import json
import math
import os
from collections.abc import AsyncIterable, AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import anyio
import anyio.abc

from .._base.concurrency import ContextInATask, owned_tasks
from .._base.errors import RequestError, error_from_json
from .._base.websocket import WebSocket
from .._commands.jobs import Job, JobOutput, JobPiece
from .._commands.output import Stream
from .._commands.process import OnOutput
from .._commands.runner import MAX_INPUT_BYTES, Request
from .._workspace.distant import checked
from .client import Client, parsed

_STREAMS: dict[bytes, Stream] = {b"\1": "stdout", b"\2": "stderr"}
_PIECE, _UNTAKEN = 128 << 10, 4  # so that a request to cancel never waits behind input
_CANCEL_SECONDS, _POLL_SECONDS = 15, 20


def described(request: Request) -> dict[str, Any]:
    command = request.command
    try:
        command = command if isinstance(command, str | None) else [os.fspath(word) for word in command]
        cwd, env = request.cwd and os.fspath(request.cwd), dict(request.env or {})
    except TypeError:
        raise RequestError("A command, its arguments and its environment must all be valid text.") from None
    given = {
        "command": command,
        "cwd": cwd,
        "env": env or None,
        "timeout": request.timeout,
        "size": request.terminal_size,
        "user": None if request.user is None else str(request.user),
    }
    return {name: value for name, value in given.items() if value is not None}


async def converse(
    client: Client,
    wanted: dict[str, Any],
    stdin: bytes | AsyncIterable[bytes] | None,
    on_output: OnOutput,
    resizes: AsyncIterable[tuple[int, int]] | None = None,
    path: str = "/process",
) -> dict[str, Any]:
    """Returns the result. If this is interrupted, the command is dead before it ends."""
    room = anyio.Semaphore(_UNTAKEN)

    async def send(data: bytes) -> None:
        for start in range(0, len(data), _PIECE):
            await room.acquire()
            await _send(socket, data[start : start + _PIECE])

    async def feed() -> None:
        if isinstance(stdin, AsyncIterable):
            async for data in stdin:
                await send(data)
        else:
            await send(stdin or b"")
        await _send(socket, '{"type": "end"}')

    async def follow(sizes: AsyncIterable[tuple[int, int]]) -> None:
        async for size in sizes:
            await _send(socket, json.dumps({"type": "resize", "size": size}))

    async with client.socket(path) as socket:
        await socket.send(json.dumps(wanted | {"has_input": stdin is not None}))
        try:
            async with owned_tasks() as tasks:
                if stdin is not None:
                    tasks.start_soon(feed)
                if resizes:
                    tasks.start_soon(follow, resizes)
                ending = await _listen(socket, on_output, room)
        except BaseException:
            patience = 0 if client.silence.is_silent else _CANCEL_SECONDS
            with anyio.move_on_after(patience, shield=True), suppress(Exception):
                await socket.send('{"type": "cancel"}')
                while await socket.receive() is not None:
                    pass
            raise
    if ending is None:
        raise client.lost(EOFError("it was closed"))
    if ending.pop("type") == "error":
        raise error_from_json(ending)
    return ending


async def _send(socket: WebSocket, message: str | bytes) -> None:
    """A frame is never cut in half, and whoever listens reports a broken connection."""
    with anyio.move_on_after(_CANCEL_SECONDS * 4, shield=True), suppress(Exception):
        await socket.send(message)


async def _listen(socket: WebSocket, on_output: OnOutput, room: anyio.Semaphore) -> dict[str, Any] | None:
    while (message := await socket.receive()) is not None:
        if isinstance(message, bytes):
            await on_output(_STREAMS.get(message[:1], "stdout"), message[1:])
        elif (event := checked(dict[str, Any], parsed(message))).get("type") == "taken":
            room.release()
        elif event.get("type") in ("result", "error"):
            return event
    return None


class RemoteJob(Job):
    """`running` and `exit_code` are as the server last told them."""

    def __init__(self, client: Client, told: dict[str, Any]) -> None:
        self._client, self.id, self.command = client, told["id"], told["command"]
        self._path = f"/jobs/{self.id}"
        self._is_running = True
        self.hear(told)

    def hear(self, told: dict[str, Any]) -> None:
        if self._is_running:  # answers may arrive out of order, and a job that has ended stays so
            self.exit_code, self._is_running = told["exit_code"], told["running"]

    @property
    def running(self) -> bool:
        return bool(self._is_running) and not self._client.is_closed

    async def read(self, cursor: int = 0, *, wait: float = 0, limit: int | None = None) -> JobOutput:
        deadline = anyio.current_time() + wait
        while True:
            left = max(deadline - anyio.current_time(), 0)
            query = {"cursor": cursor, "wait": min(left, _POLL_SECONDS), **({"limit": limit} if limit else {})}
            self.hear(told := await self._client.ask("GET", f"{self._path}/output", params=query))
            if told["text"] or not self.running or left <= _POLL_SECONDS:
                return checked(JobOutput, told)

    @contextmanager
    def follow(self, cursor: int = 0) -> Iterator[AsyncIterator[JobPiece]]:
        yield self._followed(cursor)

    async def _followed(self, cursor: int) -> AsyncIterator[JobPiece]:
        """By separate requests, since a generator that is left halfway must hold no connection."""
        while True:
            query = {"cursor": cursor, "wait": _POLL_SECONDS}
            self.hear(told := await self._client.ask("GET", f"{self._path}/pieces", params=query))
            for piece in told["pieces"]:
                yield checked(JobPiece, piece | {"data": base64.b64decode(piece["data"])})
                cursor = piece["cursor"]
            if not (told["pieces"] or self.running):
                return

    async def write(self, data: str | bytes) -> None:
        data = data.encode(errors="replace") if isinstance(data, str) else data
        if len(data) > MAX_INPUT_BYTES:
            raise RequestError("The input is over the limit of 50 MiB. Put it in a workspace file instead.")
        await self._client.ask("PUT", f"{self._path}/input", content=data)

    async def close_input(self) -> None:
        await self._client.ask("DELETE", f"{self._path}/input")

    async def resize(self, rows: int, columns: int) -> None:
        await self._client.ask("POST", f"{self._path}/resize", {"size": [rows, columns]})

    async def signal(self, number: int) -> None:
        await self._client.ask("POST", f"{self._path}/signal", {"signal": int(number)})

    async def wait(self, timeout: float | None = None) -> int | None:
        deadline = anyio.current_time() + (math.inf if timeout is None else timeout)
        while self.running:
            left = max(deadline - anyio.current_time(), 0)
            self.hear(await self._client.ask("GET", self._path, params={"wait": min(left, _POLL_SECONDS)}))
            if left <= _POLL_SECONDS:
                break
        return self.exit_code

    async def stop(self) -> None:
        self.hear(await self._client.ask("DELETE", self._path))


class Tunnel(anyio.abc.ByteStream):
    """A connection inside the sandbox, over a WebSocket. A message of text ends one direction."""

    def __init__(self, held: ContextInATask[WebSocket], socket: WebSocket) -> None:
        self._held, self._socket, self._rest, self._has_ended = held, socket, b"", False

    @classmethod
    async def connect(cls, client: Client, port: int) -> "Tunnel":
        held = ContextInATask(client.socket(f"/tunnels/{int(port)}"))
        return cls(held, await held.enter())

    async def receive(self, max_bytes: int = 65536) -> bytes:
        while not self._rest:
            with _as_broken():
                message = None if self._has_ended else await self._socket.receive()
            if not isinstance(message, bytes):
                self._has_ended = True
                raise anyio.EndOfStream
            self._rest = message
        data, self._rest = self._rest[:max_bytes], self._rest[max_bytes:]
        return data

    async def send(self, item: bytes) -> None:
        with _as_broken():
            for start in range(0, len(item), _PIECE):
                await self._socket.send(item[start : start + _PIECE])

    async def send_eof(self) -> None:
        with _as_broken():
            await self._socket.send("end")

    async def aclose(self) -> None:
        await self._held.leave()


@contextmanager
def _as_broken() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the HTTP library has its own kinds
        raise anyio.BrokenResourceError from error
