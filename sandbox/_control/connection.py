"""Either end of a control connection, on an event loop."""

import socket
from typing import Self

import anyio
import anyio.abc
from anyio.streams.buffered import BufferedByteReceiveStream

from . import wire

_BROKEN = (anyio.IncompleteRead, anyio.BrokenResourceError, anyio.ClosedResourceError, OSError)


class Connection:
    def __init__(self, stream: anyio.abc.ByteStream) -> None:
        self._stream = stream
        self._incoming = BufferedByteReceiveStream(stream)
        self._sending = anyio.Lock(fast_acquire=True)

    @classmethod
    async def over(cls, connected: socket.socket) -> Self:
        """It owns the socket from here on."""
        with anyio.CancelScope(shield=True):
            stream = await anyio.abc.UNIXSocketStream.from_socket(connected)
        return cls(stream)

    async def send(self, kind: int, payload: bytes | wire.Message = b"") -> None:
        """If the other end has gone, this does nothing. Whoever receives finds that out."""
        frame = wire.encode(kind, payload)
        async with self._sending:
            try:
                await self._stream.send(frame)
            except _BROKEN:
                return

    async def receive(self) -> tuple[int, bytes]:
        try:
            kind, length = wire.kind_and_length(await self._incoming.receive_exactly(wire.HEADER_BYTES))
            return kind, await self._incoming.receive_exactly(length)
        except _BROKEN:
            raise wire.ended() from None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await anyio.aclose_forcefully(self._stream)
