"""Moves bytes between a client and a server. Each chunk is sent before the next is read, so memory stays flat."""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any

import anyio
import h11
from anyio.abc import ByteStream

from .greeting import checked_greeting
from .reach import Headers, Refusal, Target

MAX_HEAD_BYTES = 64 << 10
_CHUNK_BYTES = 256 << 10
_IDLE_SECONDS, _HALF_CLOSED_IDLE_SECONDS = 3600.0, 60.0
PEER_FAULTS = (
    OSError,
    anyio.BrokenResourceError,
    anyio.BusyResourceError,
    anyio.ClosedResourceError,
    anyio.EndOfStream,
    h11.ProtocolError,
)
_HOP_BY_HOP = {b"connection", b"keep-alive", b"proxy-authorization", b"proxy-connection", b"te", b"upgrade"}
_FRAMING = {b"content-length", b"transfer-encoding"}


class HttpPeer(ByteStream):
    """One side of an HTTP exchange. After a CONNECT it is a plain stream, starting with what h11 read too much."""

    def __init__(self, stream: ByteStream, role: Any) -> None:
        self._stream = stream
        self._unread = b""
        self.http = h11.Connection(role, max_incomplete_event_size=MAX_HEAD_BYTES)

    async def next_event(self) -> Any:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            try:
                self.http.receive_data(await self._stream.receive(_CHUNK_BYTES))
            except anyio.EndOfStream:
                self.http.receive_data(b"")
        return event

    async def send_events(self, *events: h11.Event) -> None:
        if data := b"".join(self.http.send(event) or b"" for event in events):
            await self._stream.send(data)

    def switch_to_tunnel(self) -> None:
        self._unread = self.http.trailing_data[0]

    async def peek(self) -> bytes:
        """What has come first, which `receive` will give again."""
        self._unread = self._unread or await self._stream.receive(_CHUNK_BYTES)
        return self._unread

    async def receive(self, max_bytes: int = _CHUNK_BYTES) -> bytes:
        data, self._unread = self._unread[:max_bytes], self._unread[max_bytes:]
        return data or await self._stream.receive(max_bytes)

    async def send(self, item: bytes) -> None:
        await self._stream.send(item)

    async def send_eof(self) -> None:
        await self._stream.send_eof()

    async def aclose(self) -> None:
        await self._stream.aclose()


def onward_headers(message: h11.Request | h11.Response, replaced: Iterable[bytes] = ()) -> Headers:
    """The end-to-end headers. One exchange a connection leaves a second request nowhere to hide."""
    listed = {
        each.strip().lower() for name, value in message.headers if name == b"connection" for each in value.split(b",")
    }
    dropped = _HOP_BY_HOP | (listed - _FRAMING) | set(replaced)
    kept = [(name, value) for name, value in message.headers.raw_items() if name.lower() not in dropped]
    return [*kept, (b"Connection", b"close")]


class _Exchange:
    """Runs both directions, until they end, one fails, or nothing has moved for too long."""

    def __init__(self) -> None:
        self._idle_seconds = _IDLE_SECONDS
        self._fault: Exception | None = None
        self.scope = anyio.CancelScope()

    def moved(self) -> None:
        self.scope.deadline = anyio.current_time() + self._idle_seconds

    def half_closed(self) -> None:
        self._idle_seconds = _HALF_CLOSED_IDLE_SECONDS
        self.moved()

    async def run(self, *directions: Callable[[], Awaitable[None]]) -> None:
        self.moved()
        with self.scope:
            async with anyio.create_task_group() as tasks:
                for direction in directions:
                    tasks.start_soon(self._guarded, direction)
        if self._fault is not None:
            raise self._fault

    async def _guarded(self, direction: Callable[[], Awaitable[None]]) -> None:
        try:
            await direction()
        except (Refusal, *PEER_FAULTS) as fault:
            self._fault = self._fault or fault
            self.scope.cancel()


async def tunnel(client: ByteStream, server: ByteStream, target: Target | None) -> None:
    """With a `target`, the client's first message must not ask for another host."""
    exchange = _Exchange()

    async def copy(source: ByteStream, sink: ByteStream) -> None:
        with suppress(anyio.EndOfStream):
            if source is client and target:
                await sink.send(await checked_greeting(client, target))
            while True:
                await sink.send(await source.receive(_CHUNK_BYTES))
                exchange.moved()
        exchange.half_closed()
        with suppress(OSError):  # the other end has gone, and what it sent before is still to be copied
            if target:
                await sink.send_eof()
            else:  # TLS cannot end one direction alone
                exchange.scope.cancel()

    await exchange.run(lambda: copy(client, server), lambda: copy(server, client))


async def forward(client: HttpPeer, server: HttpPeer, request: h11.Request) -> None:
    """One request and its response, at once: a server may answer before it has read the body."""
    exchange = _Exchange()

    async def upload() -> None:
        event = request
        while True:
            with suppress(*PEER_FAULTS):  # a server that stopped reading may have answered
                await server.send_events(h11.EndOfMessage() if isinstance(event, h11.EndOfMessage) else event)
            if isinstance(event, h11.EndOfMessage):
                break
            event = await client.next_event()
            exchange.moved()
        with suppress(anyio.EndOfStream):
            await client.receive()
        exchange.half_closed()

    async def download() -> None:
        while isinstance(event := await server.next_event(), h11.InformationalResponse):
            if event.status_code == 100 and client.http.they_are_waiting_for_100_continue:
                await client.send_events(h11.InformationalResponse(status_code=100, headers=[]))
        if not isinstance(event, h11.Response):
            raise anyio.EndOfStream
        await client.send_events(
            h11.Response(status_code=event.status_code, reason=event.reason, headers=onward_headers(event))
        )
        while isinstance(event := await server.next_event(), h11.Data):
            await client.send_events(event)
            exchange.moved()
        await client.send_events(h11.EndOfMessage())
        exchange.scope.cancel()

    await exchange.run(upload, download)


async def converse(client: HttpPeer, server: HttpPeer, checked: Callable[[h11.Request], h11.Request]) -> None:
    """Requests and their responses, for as long as both sides keep the connection, and then perhaps a WebSocket."""
    while await _one_turn(client, server, checked):
        client.http.start_next_cycle()
        server.http.start_next_cycle()
    if client.http.our_state is h11.SWITCHED_PROTOCOL:
        client.switch_to_tunnel()
        server.switch_to_tunnel()
        await tunnel(client, server, None)


async def _one_turn(client: HttpPeer, server: HttpPeer, checked: Callable[[h11.Request], h11.Request]) -> bool:
    """Returns whether another may follow. The server is heard from the start, since it may close an idle connection."""
    exchange = _Exchange()

    async def carry(source: HttpPeer, sink: HttpPeer) -> None:
        while source.http.their_state in (h11.IDLE, h11.SEND_RESPONSE, h11.SEND_BODY):
            if isinstance(event := await source.next_event(), h11.ConnectionClosed):
                exchange.scope.cancel()
                return
            exchange.moved()
            if source is server:
                await sink.send_events(event)
                continue
            event = checked(event) if isinstance(event, h11.Request) else event
            with suppress(*PEER_FAULTS):  # a server that stopped reading may have answered
                await sink.send_events(h11.EndOfMessage() if isinstance(event, h11.EndOfMessage) else event)
        if source is server and source.http.their_state is h11.MUST_CLOSE:
            exchange.scope.cancel()

    await exchange.run(lambda: carry(client, server), lambda: carry(server, client))
    return all(state is h11.DONE for peer in (client, server) for state in peer.http.states.values())
