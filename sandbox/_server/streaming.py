"""Answers that are written while they are sent."""

import io
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, BinaryIO

import anyio.from_thread
import anyio.to_thread
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from .. import Sandbox
from .hosted import Hosted

Write = Callable[[bytes], Coroutine[Any, Any, None]]
CHUNK = 256 << 10


class Streamed(Response):
    """The headers go out with the first piece, so that a failure before it still gets its own status."""

    def __init__(self, produce: Callable[[Write], Awaitable[None]], media_type: str) -> None:
        self._produce, self.background = produce, None
        self.raw_headers = [(b"content-type", media_type.encode()), (b"x-content-type-options", b"nosniff")]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = False

        async def write(data: bytes, more: bool = True) -> None:
            nonlocal started
            if not started:
                started = True
                await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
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
