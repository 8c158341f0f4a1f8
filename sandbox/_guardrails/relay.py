"""Moves bytes between a client and a server. Each chunk is sent before the next is read, so memory stays flat."""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any

import anyio
import h11
from anyio.abc import ByteStream

from .echoes import Echoes, Filter, Replacing
from .greeting import checked_greeting
from .interception import Interception, Outgoing
from .reach import Headers, Refusal, Target
from .websocket import WebSocketFilter

MAX_HEAD_BYTES = 64 << 10
CHUNK_BYTES = 256 << 10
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
                self.http.receive_data(await self._stream.receive(CHUNK_BYTES))
            except anyio.EndOfStream:
                self.http.receive_data(b"")
        return event

    async def send_events(self, *events: h11.Event) -> None:
        if data := b"".join(self.http.send(event) or b"" for event in events):
            await self._stream.send(data)

    def switch_to_tunnel(self) -> None:
        self._unread = self.http.trailing_data[0]

    def put_back(self, data: bytes) -> None:
        self._unread = data + self._unread

    async def peek(self) -> bytes:
        """What has come first, which `receive` will give again."""
        self._unread = self._unread or await self._stream.receive(CHUNK_BYTES)
        return self._unread

    async def receive(self, max_bytes: int = CHUNK_BYTES) -> bytes:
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


class Exchange:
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


async def tunnel(client: ByteStream, server: ByteStream, target: Target) -> None:
    """The client's first message must not ask for another host than `target`."""
    exchange = Exchange()

    async def copy(source: ByteStream, sink: ByteStream) -> None:
        with suppress(anyio.EndOfStream):
            if source is client:
                await sink.send(await checked_greeting(client, target))
            while True:
                await sink.send(await source.receive(CHUNK_BYTES))
                exchange.moved()
        exchange.half_closed()
        with suppress(OSError):  # the other end has gone, and what it sent before is still to be copied
            await sink.send_eof()

    await exchange.run(lambda: copy(client, server), lambda: copy(server, client))


class _Answer:
    """One response on its way from the server to the client. To `Echoes` it is both the source and the sink."""

    def __init__(self, client: HttpPeer, server: HttpPeer, echoes: Echoes, exchange: Exchange) -> None:
        self._client = client
        self._server = server
        self._echoes = echoes
        self._exchange = exchange
        self._status = 0
        self._reason = b""
        self._trailers: Headers = []

    async def pass_on(self, method: bytes, response: h11.Response, headers: Headers) -> None:
        self._status = response.status_code
        self._reason = self._echoes.whole.data(response.reason)
        if method == b"HEAD" or self._status in (204, 304):
            await self.start(self._echoes.headers(headers))
            await self.read()
        else:
            await self._echoes.pass_on(self._status, headers, self, self)
        can_have_trailers = self._client.http.their_http_version == b"1.1"
        trailers = self._echoes.headers(self._trailers) if can_have_trailers else []
        await self._client.send_events(h11.EndOfMessage(headers=trailers))

    async def read(self) -> bytes:
        event = await self._server.next_event()
        self._exchange.moved()
        if isinstance(event, h11.Data):
            return bytes(event.data)
        self._trailers = event.headers.raw_items()
        return b""

    async def start(self, headers: Headers) -> None:
        # A new response, since h11 sends only HTTP/1.1 and the server may have spoken 1.0.
        await self._client.send_events(h11.Response(status_code=self._status, reason=self._reason, headers=headers))

    async def write(self, data: bytes) -> None:
        if data:
            await self._client.send_events(h11.Data(data))


async def _send_request(
    client: HttpPeer, server: HttpPeer, request: h11.Request, exchange: Exchange, outgoing: Outgoing | None
) -> None:
    event = request
    while True:
        with suppress(*PEER_FAULTS):  # a server that stopped reading may have answered
            await server.send_events(h11.EndOfMessage() if isinstance(event, h11.EndOfMessage) else event)
        if isinstance(event, h11.EndOfMessage):
            return
        event = await client.next_event()
        exchange.moved()
        if outgoing and isinstance(event, h11.Data):
            await outgoing.report_body(event.data)


async def forward(client: HttpPeer, server: HttpPeer, request: h11.Request, echoes: Echoes) -> None:
    """One request and its response, at once: a server may answer before it has read the body."""
    exchange = Exchange()

    async def upload() -> None:
        await _send_request(client, server, request, exchange, None)
        with suppress(anyio.EndOfStream):
            await client.receive()
        exchange.half_closed()

    async def download() -> None:
        while isinstance(event := await server.next_event(), h11.InformationalResponse):
            if event.status_code == 100 and client.http.they_are_waiting_for_100_continue:
                await client.send_events(h11.InformationalResponse(status_code=100, headers=[]))
        if not isinstance(event, h11.Response):
            raise anyio.EndOfStream
        await _Answer(client, server, echoes, exchange).pass_on(request.method, event, onward_headers(event))
        exchange.scope.cancel()

    await exchange.run(upload, download)


async def converse(client: HttpPeer, server: HttpPeer, interception: Interception) -> None:
    """Requests and their responses, for as long as both sides keep the connection, and then perhaps a WebSocket."""
    while True:
        turn = _Turn(client, server, interception)
        await turn.run()
        if any(state is not h11.DONE for peer in (client, server) for state in peer.http.states.values()):
            break
        client.http.start_next_cycle()
        server.http.start_next_cycle()
    if client.http.our_state is h11.SWITCHED_PROTOCOL:
        echoes = interception.echoes
        await _carry_upgraded(
            client, server, WebSocketFilter(echoes) if turn.is_websocket else Replacing(echoes.fitted)
        )


class _Turn:
    """One request and its response. The server is heard from the start, since it may close an idle connection."""

    def __init__(self, client: HttpPeer, server: HttpPeer, interception: Interception) -> None:
        self._client = client
        self._server = server
        self._interception = interception
        self._exchange = Exchange()
        self._method = b""
        self.is_websocket = False

    async def run(self) -> None:
        await self._exchange.run(self._upload, self._download)

    async def _upload(self) -> None:
        request = await self._client.next_event()
        if not isinstance(request, h11.Request):
            self._exchange.scope.cancel()
            return
        self._exchange.moved()
        self._method = request.method
        outgoing = self._interception.prepare(request.method, request.target, request.headers.raw_items())
        await outgoing.report_head()
        filled = h11.Request(method=request.method, target=outgoing.path, headers=outgoing.headers)
        await _send_request(self._client, self._server, filled, self._exchange, outgoing)

    async def _download(self) -> None:
        echoes = self._interception.echoes
        while isinstance(event := await self._server.next_event(), h11.InformationalResponse):
            headers = echoes.headers(event.headers.raw_items())
            reason = echoes.whole.data(event.reason)
            await self._client.send_events(
                h11.InformationalResponse(status_code=event.status_code, reason=reason, headers=headers)
            )
            if event.status_code == 101:
                self.is_websocket = b"sec-websocket-accept" in dict(event.headers)
                return
        if not isinstance(event, h11.Response):
            self._exchange.scope.cancel()
            return
        headers = event.headers.raw_items()
        if event.http_version != b"1.1":  # such a server closes after each answer, and need not say so
            headers = onward_headers(event)
        await _Answer(self._client, self._server, echoes, self._exchange).pass_on(self._method, event, headers)
        if self._server.http.their_state is h11.MUST_CLOSE:
            self._exchange.scope.cancel()


async def _carry_upgraded(client: HttpPeer, server: HttpPeer, from_server: Filter) -> None:
    """Both directions end together, since TLS cannot end one alone."""
    client.switch_to_tunnel()
    server.switch_to_tunnel()
    exchange = Exchange()

    async def upload() -> None:
        async for data in client:
            await server.send(data)
            exchange.moved()
        exchange.scope.cancel()

    async def download() -> None:
        async for data in server:
            if passed := b"".join(from_server.feed(data)):
                await client.send(passed)
            exchange.moved()
        if rest := from_server.finish():
            await client.send(rest)
        exchange.scope.cancel()

    await exchange.run(upload, download)
