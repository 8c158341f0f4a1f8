"""Answers that are written while they are sent, and bodies that are too large for memory."""

import io
import json
import tempfile
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from functools import partial
from typing import IO, Any, BinaryIO

import anyio.from_thread
import anyio.to_thread
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from .. import Sandbox, SandboxError
from .._base.concurrency import owned_tasks
from .._base.errors import file_error
from .._base.places import state_directory
from .archives import CHUNK
from .hosted import Hosted
from .problems import Refusal, as_refusal

Write = Callable[[bytes], Coroutine[Any, Any, None]]
Emit = Callable[..., Awaitable[None]]
NDJSON = "application/x-ndjson"
_HEARTBEAT_SECONDS = 15  # so that a proxy does not take a silent command for a dead connection


class Streamed(Response):
    """The headers go out with the first piece, so that a failure before it still gets its own status."""

    def __init__(self, produce: Callable[[Write], Awaitable[None]], media_type: str) -> None:
        self._produce, self.background, self.status_code = produce, None, 200
        self.raw_headers = [(b"content-type", media_type.encode()), (b"x-content-type-options", b"nosniff")]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = False

        async def write(data: bytes, more: bool = True) -> None:
            nonlocal started
            if not started:
                started = True
                await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
            await send({"type": "http.response.body", "body": data, "more_body": more})

        await self._produce(write)
        await write(b"", more=False)


class _ToClient(io.RawIOBase):
    def __init__(self, write: Write) -> None:
        self._write = write

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        anyio.from_thread.check_cancelled()
        anyio.from_thread.run(self._write, bytes(data))
        return len(data)


def download(hosted: Hosted, media_type: str, fill: Callable[[Sandbox, BinaryIO], object]) -> Streamed:
    """`fill` runs in a thread, and is held up while the client is behind."""

    def work(box: Sandbox, write: Write) -> None:
        raw = _ToClient(write)
        file = io.BufferedWriter(raw, CHUNK)
        try:
            fill(box, file)
            file.flush()
        finally:
            raw.close()  # after a failure, what is still buffered is dropped

    async def produce(write: Write) -> None:
        async with hosted.call() as box:
            await anyio.to_thread.run_sync(work, box, write)

    return Streamed(produce, media_type)


@asynccontextmanager
async def beating(beat: Callable[[], Awaitable[None]]) -> AsyncIterator[None]:
    async def repeat() -> None:
        while True:
            await anyio.sleep(_HEARTBEAT_SECONDS)
            await beat()

    async with owned_tasks() as tasks:
        tasks.start_soon(repeat)
        yield


def events(work: Callable[[Emit], Awaitable[dict[str, Any]]]) -> Streamed:
    """A line of JSON for each that `work` emits, and at last one for its result or its error."""

    async def produce(write: Write) -> None:
        has_begun = False

        async def emit(kind: str, /, **fields: Any) -> None:
            nonlocal has_begun
            has_begun = True
            await write(json.dumps({"type": kind, **fields}).encode() + b"\n")

        try:
            async with beating(partial(emit, "heartbeat")):
                result = await work(emit)
        except (SandboxError, Refusal) as error:
            if not has_begun:
                raise
            await emit("error", **as_refusal(error).fields)
        else:
            await emit("result", **result)

    return Streamed(produce, NDJSON)


@asynccontextmanager
async def received(pieces: AsyncIterable[bytes]) -> AsyncIterator[tuple[IO[bytes], int]]:
    """The whole body and its size. It has no name on disk, so an upload that is cut short leaves nothing."""
    with tempfile.SpooledTemporaryFile(CHUNK, dir=str(state_directory("server"))) as body:
        try:
            async for data in pieces:
                if body.tell() + len(data) <= CHUNK:
                    body.write(data)
                else:
                    await anyio.to_thread.run_sync(body.write, data)
            size = body.tell()
            body.seek(0)
        except OSError as error:
            raise file_error("the upload", error.errno) from None
        yield body, size
