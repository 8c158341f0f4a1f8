"""The client's end of a WebSocket whose handshake is over."""

import base64
import os
from collections import deque
from collections.abc import Awaitable, Callable

import anyio
from websockets.frames import Frame, Opcode
from websockets.protocol import Protocol, Side, State

MAX_MESSAGE = 16 << 20


def upgrade_headers() -> dict[str, str]:
    key = base64.b64encode(os.urandom(16)).decode()
    return {"connection": "upgrade", "upgrade": "websocket", "sec-websocket-version": "13", "sec-websocket-key": key}


class WebSocket:
    def __init__(self, read: Callable[[], Awaitable[bytes]], write: Callable[[bytes], Awaitable[None]]) -> None:
        """`read` gives no bytes at the end."""
        self._read, self._write = read, write
        self._protocol = Protocol(Side.CLIENT, max_size=MAX_MESSAGE)
        self._frames: deque[Frame] = deque()
        self._writing = anyio.Lock(fast_acquire=True)

    @property
    def close_code(self) -> int:
        return self._protocol.close_rcvd.code if self._protocol.close_rcvd else 1011

    async def send(self, message: str | bytes) -> None:
        if self._protocol.state is not State.OPEN:
            raise anyio.BrokenResourceError
        if isinstance(message, str):
            self._protocol.send_text(message.encode())
        else:
            self._protocol.send_binary(message)
        await self._flush()

    async def close(self, code: int = 1000) -> None:
        if self._protocol.state is State.OPEN:
            self._protocol.send_close(code)
            await self._flush()

    async def receive(self) -> str | bytes | None:
        """None once it is closed."""
        message, is_text = bytearray(), False
        while frame := await self._next_frame():
            if frame.opcode in (Opcode.TEXT, Opcode.BINARY, Opcode.CONT):
                message += frame.data
                is_text = is_text or frame.opcode is Opcode.TEXT
                if frame.fin:
                    return message.decode(errors="replace") if is_text else bytes(message)
        return None

    async def _next_frame(self) -> Frame | None:
        while not self._frames:
            if self._protocol.close_rcvd or self._protocol.parser_exc or not (data := await self._read()):
                return None
            self._protocol.receive_data(data)
            self._frames.extend(each for each in self._protocol.events_received() if isinstance(each, Frame))
            if any(each.opcode in (Opcode.PING, Opcode.CLOSE) for each in self._frames):
                await self._flush()
        return self._frames.popleft()

    async def _flush(self) -> None:
        async with self._writing:
            if data := b"".join(self._protocol.data_to_send()):
                await self._write(data)
