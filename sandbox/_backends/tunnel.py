"""A channel of the link as a stream, for a connection inside the sandbox."""

import anyio
import anyio.abc
import anyio.lowlevel

from .._base.errors import BackendError
from .._supervisor import frames
from .link import ANSWER_SECONDS, Channel, Link


class Tunnel(anyio.abc.ByteStream):
    """A TCP connection inside the sandbox, as a stream."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._buffered = b""
        self._ended = False

    @classmethod
    async def connect(cls, link: Link, addresses: list[str], port: int, seconds: float) -> "Tunnel | None":
        """Connect from inside, giving each address `seconds`. Returns None if no address answers."""
        tunnel = cls(link.open(frames.CONNECT, (addresses, port, seconds)))
        connected = False
        try:
            with anyio.fail_after(seconds * len(addresses) + ANSWER_SECONDS):
                kind, _ = await tunnel._channel.receive()
            connected = kind == frames.ACCEPT
        except TimeoutError:
            raise BackendError("The supervisor does not answer.") from None
        finally:
            if not connected:
                await tunnel.aclose()
        return tunnel if connected else None

    async def receive(self, max_bytes: int = 65536) -> bytes:
        await anyio.lowlevel.checkpoint_if_cancelled()
        while not self._buffered:
            if self._ended:
                raise anyio.EndOfStream
            try:
                kind, self._buffered = await self._channel.receive()
            except BackendError:
                raise anyio.BrokenResourceError from None
            self._ended = kind != frames.DATA
        data = self._buffered[:max_bytes]
        self._buffered = self._buffered[max_bytes:]
        return data

    async def send(self, item: bytes) -> None:
        await anyio.lowlevel.checkpoint_if_cancelled()
        try:
            was_taken = await self._channel.write(item)
        except BackendError:
            raise anyio.BrokenResourceError from None
        if not was_taken:
            raise anyio.BrokenResourceError

    async def send_eof(self) -> None:
        self._channel.send(frames.END)

    async def aclose(self) -> None:
        self._channel.send(frames.CLOSE)
        self._channel.release()
