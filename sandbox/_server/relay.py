"""Passes a request, or a WebSocket, on over a connection: to the replica that holds a sandbox, or to a port inside."""

from collections.abc import Callable
from contextlib import suppress

import anyio
import h11
from anyio.abc import ByteStream
from starlette.types import Receive, Scope, Send

from .._base.concurrency import owned_tasks
from .._base.websocket import WebSocket, upgrade_headers
from .problems import Refusal

Fields = list[tuple[bytes, bytes]]
_OF_ONE_HOP = {b"connection", b"keep-alive", b"te", b"trailer", b"upgrade", b"expect", b"proxy-authorization"}
_OF_THE_HANDSHAKE = {b"sec-websocket-" + name for name in (b"key", b"version", b"extensions", b"accept")}
_SET_HERE = {b"transfer-encoding", b"date"}
_BROKEN = (anyio.BrokenResourceError, anyio.ClosedResourceError, OSError, h11.ProtocolError)
_MAX_INTERIM = 8


async def relay(
    stream: ByteStream,
    headers: Fields,
    skipped: int,
    filtered: Callable[[Fields], Fields],
    scope: Scope,
    receive: Receive,
    send: Send,
) -> None:
    """`skipped` segments are left off the path, and the answer's headers are `filtered`. The answer is untrusted."""
    onward, is_socket = _Onward(stream), scope["type"] == "websocket"
    path = b"/" + b"".join(scope["raw_path"].split(b"/", skipped + 1)[skipped + 1 :])
    path += b"?" + scope["query_string"] if scope["query_string"] else b""
    headers = [each for each in headers if each[0] not in _OF_ONE_HOP | _OF_THE_HANDSHAKE]
    further = upgrade_headers() if is_socket else {"connection": "close"}
    headers += [(name.encode(), value.encode()) for name, value in further.items()]
    try:
        async with owned_tasks() as tasks:
            await onward.send(h11.Request(method=scope.get("method", "GET"), target=path, headers=headers))
            if is_socket:
                await onward.send(h11.EndOfMessage())
            else:
                tasks.start_soon(onward.send_body, receive)
            head = await onward.head()
            kept = filtered(
                [each for each in head.headers if each[0] not in _OF_ONE_HOP | _OF_THE_HANDSHAKE | _SET_HERE]
            )
            if head.status_code == 101:
                await _converse(onward.socket(), kept, receive, send)
                return
            kind = "websocket.http.response" if is_socket else "http.response"
            await send({"type": f"{kind}.start", "status": head.status_code, "headers": kept})
            while isinstance(event := await onward.next(), h11.Data):
                await send({"type": f"{kind}.body", "body": bytes(event.data), "more_body": True})
            await send({"type": f"{kind}.body"})
    except _BROKEN:
        problem = (
            "The connection onward broke, or did not speak HTTP. The request may have done all or part of its work."
        )
        raise Refusal(502, "connection_lost", problem) from None


class _Onward:
    def __init__(self, stream: ByteStream) -> None:
        self._stream, self._connection = stream, h11.Connection(h11.CLIENT)

    async def send(self, event: h11.Event) -> None:
        if data := self._connection.send(event):
            await self._stream.send(data)

    async def send_body(self, receive: Receive) -> None:
        with suppress(*_BROKEN):  # it may have answered without reading it all
            while True:
                message = await receive()
                if data := message.get("body"):
                    await self.send(h11.Data(data=data))
                if not message.get("more_body"):
                    return await self.send(h11.EndOfMessage())

    async def _read(self) -> bytes:
        try:
            return await self._stream.receive()
        except anyio.EndOfStream:
            return b""

    async def next(self) -> object:
        while (event := self._connection.next_event()) is h11.NEED_DATA:
            self._connection.receive_data(await self._read())
        return event

    async def head(self) -> h11.Response | h11.InformationalResponse:
        for _ in range(_MAX_INTERIM):
            event = await self.next()
            if isinstance(event, h11.Response) and event.status_code < 600:
                return event
            if isinstance(event, h11.InformationalResponse) and event.status_code == 101:
                return event
        raise anyio.BrokenResourceError

    def socket(self) -> WebSocket:
        early = [self._connection.trailing_data[0]]

        async def read() -> bytes:
            return (early.pop() if early else b"") or await self._read()

        return WebSocket(read, self._stream.send)


async def _converse(socket: WebSocket, headers: Fields, receive: Receive, send: Send) -> None:
    async def inward() -> None:
        with suppress(*_BROKEN):
            while (message := await receive())["type"] != "websocket.disconnect":
                if message["type"] == "websocket.receive":
                    await socket.send(message["bytes"] if message.get("text") is None else message["text"])
            await socket.close(_sendable(message.get("code", 1000)))
        tasks.cancel_scope.cancel()

    protocol = dict(headers).get(b"sec-websocket-protocol", b"").decode("latin-1") or None
    others = [each for each in headers if each[0] not in (b"sec-websocket-protocol", b"content-length")]
    await send({"type": "websocket.accept", "subprotocol": protocol, "headers": others})
    async with owned_tasks() as tasks:
        tasks.start_soon(inward)
        with suppress(*_BROKEN):
            while (data := await socket.receive()) is not None:
                await send({"type": "websocket.send", "text" if isinstance(data, str) else "bytes": data})
        await send({"type": "websocket.close", "code": _sendable(socket.close_code)})


def _sendable(code: int) -> int:
    """Some codes only describe what a connection's own end saw."""
    return {1005: 1000, 1006: 1011, 1015: 1011}.get(code, code)
