"""Moves bytes between a client and a server that the proxy has connected.

`tunnel` copies bytes, `forward` carries one HTTP/1 request, and `relay_http1` carries many and puts
secrets into each. A chunk is sent before the next is read, so a slow peer costs no memory.
"""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any

import anyio
import h11
from anyio.abc import ByteStream

from .body_filters import Filter, RedactingFilter
from .host_check import checked_first_bytes
from .interception import Interception, OutgoingRequest
from .responses import ResponseRedactor, has_body
from .targets import Headers, Refusal, Target
from .websocket import WebSocketFilter

MAX_HEAD_BYTES = 64 << 10  # Common servers accept less.
CHUNK_BYTES = 256 << 10
_IDLE_SECONDS = 3600.0  # A model's API or a database session may rightly be silent for long.
_HALF_CLOSED_IDLE_SECONDS = 60.0  # The side that has finished may have gone altogether.

# What a client or a server can cause. It ends their connection, and nothing else.
PEER_FAULTS = (
    OSError,
    anyio.BrokenResourceError,
    anyio.BusyResourceError,
    anyio.ClosedResourceError,
    anyio.EndOfStream,
    h11.ProtocolError,
)
_HOP_BY_HOP_HEADERS = {
    b"connection",
    b"keep-alive",
    b"proxy-authorization",
    b"proxy-connection",
    b"te",
    b"upgrade",
}
_FRAMING_HEADERS = {b"content-length", b"transfer-encoding"}


class HttpPeer(ByteStream):
    """A client or a server that speaks HTTP/1. After `switch_to_tunnel` it is a plain stream."""

    def __init__(self, stream: ByteStream, our_role: Any) -> None:
        self._stream = stream
        self._unread = b""
        self.http = h11.Connection(our_role, max_incomplete_event_size=MAX_HEAD_BYTES)

    async def next_event(self) -> Any:
        while True:
            event = self.http.next_event()
            if event is not h11.NEED_DATA:
                return event
            try:
                data = await self._stream.receive(CHUNK_BYTES)
            except anyio.EndOfStream:
                data = b""  # This is how h11 is told of the end.
            self.http.receive_data(data)

    async def send_events(self, *events: h11.Event) -> None:
        data = b"".join(self.http.send(event) or b"" for event in events)
        if data:
            await self._stream.send(data)

    def switch_to_tunnel(self) -> None:
        """What h11 has read past the last message belongs to the tunnel."""
        self._unread, _is_closed = self.http.trailing_data

    def put_back(self, data: bytes) -> None:
        self._unread = data + self._unread

    async def peek(self) -> bytes:
        """The next bytes, which `receive` will return again."""
        if not self._unread:
            self._unread = await self._stream.receive(CHUNK_BYTES)
        return self._unread

    async def receive(self, max_bytes: int = CHUNK_BYTES) -> bytes:
        if not self._unread:
            return await self._stream.receive(max_bytes)
        data = self._unread[:max_bytes]
        self._unread = self._unread[max_bytes:]
        return data

    async def send(self, item: bytes) -> None:
        await self._stream.send(item)

    async def send_eof(self) -> None:
        await self._stream.send_eof()

    async def aclose(self) -> None:
        await self._stream.aclose()


def onward_headers(message: h11.Request | h11.Response, replaced: Iterable[bytes] = ()) -> Headers:
    """The end-to-end headers of a message, without those in `replaced`."""
    named_by_connection: set[bytes] = set()
    for name, value in message.headers:
        if name == b"connection":
            named_by_connection.update(option.strip().lower() for option in value.split(b","))
    # If a client could have the length dropped, the server would take the body for a new request.
    dropped = _HOP_BY_HOP_HEADERS | (named_by_connection - _FRAMING_HEADERS) | set(replaced)
    kept = [(name, value) for name, value in message.headers.raw_items() if name.lower() not in dropped]
    # With one request on each connection, a second one cannot be smuggled past the checks.
    return [*kept, (b"Connection", b"close")]


class Transfer:
    """Runs the directions of a connection until all end, one fails, or it is idle for too long."""

    def __init__(self) -> None:
        self._idle_seconds = _IDLE_SECONDS
        self._first_fault: Exception | None = None
        self._scope = anyio.CancelScope()

    def note_activity(self) -> None:
        self._scope.deadline = anyio.current_time() + self._idle_seconds

    def note_half_closed(self) -> None:
        self._idle_seconds = _HALF_CLOSED_IDLE_SECONDS
        self.note_activity()

    def stop(self) -> None:
        self._scope.cancel()

    async def run(self, *directions: Callable[[], Awaitable[None]]) -> None:
        """Raises the first refusal or fault of a peer by itself, not in an exception group."""
        self.note_activity()
        with self._scope:
            async with anyio.create_task_group() as tasks:
                for direction in directions:
                    tasks.start_soon(self._run_direction, direction)
        if self._first_fault is not None:
            raise self._first_fault

    async def _run_direction(self, direction: Callable[[], Awaitable[None]]) -> None:
        try:
            await direction()
        except (Refusal, *PEER_FAULTS) as fault:
            if self._first_fault is None:
                self._first_fault = fault
            self.stop()


async def tunnel(client: ByteStream, server: ByteStream, target: Target) -> None:
    """Copy bytes both ways. The client's first message must not name another host than `target`."""
    transfer = Transfer()

    async def copy(source: ByteStream, sink: ByteStream) -> None:
        with suppress(anyio.EndOfStream):
            if source is client:
                await sink.send(await checked_first_bytes(client, target))
            while True:
                await sink.send(await source.receive(CHUNK_BYTES))
                transfer.note_activity()
        transfer.note_half_closed()
        # The sink may have gone already. What it sent before that is still to be copied.
        with suppress(OSError):
            await sink.send_eof()

    await transfer.run(lambda: copy(client, server), lambda: copy(server, client))


class _ResponseRelay:
    """Carries one response to the client. It is the redactor's `Source` and its `Sink`."""

    def __init__(self, client: HttpPeer, server: HttpPeer, redactor: ResponseRedactor, transfer: Transfer) -> None:
        self._client = client
        self._server = server
        self._redactor = redactor
        self._transfer = transfer
        self._status = 0
        self._reason = b""
        self._trailers: Headers = []

    async def run(self, method: bytes, response: h11.Response, headers: Headers) -> None:
        self._status = response.status_code
        self._reason = self._redactor.any_length.data(response.reason)
        if has_body(method, self._status):
            await self._redactor.pass_on(self._status, headers, source=self, sink=self)
        else:
            await self.start(self._redactor.headers(headers))
            await self.read()  # h11 reports the end of the message even so.
        trailers: Headers = []
        if self._client.http.their_http_version == b"1.1":  # HTTP/1.0 has no trailers.
            trailers = self._redactor.headers(self._trailers)
        await self._client.send_events(h11.EndOfMessage(headers=trailers))

    async def read(self) -> bytes:
        event = await self._server.next_event()
        self._transfer.note_activity()
        if isinstance(event, h11.Data):
            return bytes(event.data)
        self._trailers = event.headers.raw_items()
        return b""

    async def start(self, headers: Headers) -> None:
        # The response is made anew, since h11 sends only HTTP/1.1 and the server may have spoken 1.0.
        response = h11.Response(status_code=self._status, reason=self._reason, headers=headers)
        await self._client.send_events(response)

    async def write(self, data: bytes) -> None:
        if data:
            await self._client.send_events(h11.Data(data))


async def _send_request(
    client: HttpPeer,
    server: HttpPeer,
    request: h11.Request,
    transfer: Transfer,
    outgoing: OutgoingRequest | None = None,
) -> None:
    """Send the head that is given, and then the client's body as it comes."""
    await _send_if_listening(server, request)
    while True:
        event = await client.next_event()
        transfer.note_activity()
        if isinstance(event, h11.EndOfMessage):
            # The client's trailers are dropped, since they have passed none of the checks on headers.
            await _send_if_listening(server, h11.EndOfMessage())
            return
        if outgoing is not None and isinstance(event, h11.Data):
            await outgoing.report_body(event.data)
        await _send_if_listening(server, event)


async def _send_if_listening(server: HttpPeer, event: h11.Event) -> None:
    """A server that has stopped reading may have responded, and the client must still get that."""
    with suppress(*PEER_FAULTS):
        await server.send_events(event)


async def forward(
    client: HttpPeer,
    server: HttpPeer,
    request: h11.Request,
    redactor: ResponseRedactor,
    on_status: Callable[[int], Awaitable[None]],
) -> None:
    """Carry one request and its response at once, since a server may respond before the body ends."""
    transfer = Transfer()

    async def upload() -> None:
        await _send_request(client, server, request, transfer)
        # Notice when the client leaves. If it sends a second request instead, that is dropped.
        with suppress(anyio.EndOfStream):
            await client.receive()
        transfer.note_half_closed()

    async def download() -> None:
        event = await server.next_event()
        while isinstance(event, h11.InformationalResponse):
            if event.status_code == 100 and client.http.they_are_waiting_for_100_continue:
                await client.send_events(h11.InformationalResponse(status_code=100, headers=[]))
            event = await server.next_event()
        if not isinstance(event, h11.Response):
            raise anyio.EndOfStream
        await on_status(event.status_code)
        relay = _ResponseRelay(client, server, redactor, transfer)
        await relay.run(request.method, event, onward_headers(event))
        transfer.stop()

    await transfer.run(upload, download)


async def relay_http1(client: HttpPeer, server: HttpPeer, interception: Interception) -> None:
    """Carry requests and responses while both sides keep the connection, and then any upgrade."""
    while True:
        cycle = _RequestCycle(client, server, interception)
        await cycle.run()
        if not (_is_reusable(client) and _is_reusable(server)):
            break
        client.http.start_next_cycle()
        server.http.start_next_cycle()

    if client.http.our_state is not h11.SWITCHED_PROTOCOL:
        return
    if cycle.switched_to_websocket:
        await _relay_upgraded(client, server, WebSocketFilter(interception.redactor))
    else:
        # The protocol is unknown, and may have lengths inside it.
        await _relay_upgraded(client, server, RedactingFilter(interception.redactor.same_length))


def _is_reusable(peer: HttpPeer) -> bool:
    return peer.http.our_state is h11.DONE and peer.http.their_state is h11.DONE


class _RequestCycle:
    """One request and its response.

    The server is read from the start, since it may close an idle connection.
    """

    def __init__(self, client: HttpPeer, server: HttpPeer, interception: Interception) -> None:
        self._client = client
        self._server = server
        self._interception = interception
        self._redactor = interception.redactor
        self._transfer = Transfer()
        self._method = b""
        self._outgoing: OutgoingRequest | None = None
        self.switched_to_websocket = False

    async def run(self) -> None:
        await self._transfer.run(self._upload, self._download)

    async def _upload(self) -> None:
        request = await self._client.next_event()
        if not isinstance(request, h11.Request):
            self._transfer.stop()  # The client has closed.
            return
        self._transfer.note_activity()
        self._method = request.method
        await self._interception.renew_secrets()
        outgoing = self._interception.prepare(request.method, request.target, request.headers.raw_items())
        self._outgoing = outgoing
        await outgoing.report_head()
        filled = h11.Request(method=request.method, target=outgoing.path, headers=outgoing.headers)
        await _send_request(self._client, self._server, filled, self._transfer, outgoing)

    async def _download(self) -> None:
        event = await self._server.next_event()
        while isinstance(event, h11.InformationalResponse):
            await self._pass_on_informational(event)
            if event.status_code == 101:
                self.switched_to_websocket = b"sec-websocket-accept" in dict(event.headers)
                return
            event = await self._server.next_event()
        if not isinstance(event, h11.Response):
            self._transfer.stop()  # The server has closed.
            return

        if self._outgoing is not None:
            await self._interception.note_response(self._outgoing, event.status_code)
        headers = event.headers.raw_items()
        if event.http_version != b"1.1":
            # Such a server closes after each response without saying so. The client must be told.
            headers = onward_headers(event)
        relay = _ResponseRelay(self._client, self._server, self._redactor, self._transfer)
        await relay.run(self._method, event, headers)
        if self._server.http.their_state is h11.MUST_CLOSE:
            self._transfer.stop()

    async def _pass_on_informational(self, response: h11.InformationalResponse) -> None:
        redacted = h11.InformationalResponse(
            status_code=response.status_code,
            reason=self._redactor.any_length.data(response.reason),
            headers=self._redactor.headers(response.headers.raw_items()),
        )
        await self._client.send_events(redacted)


async def _relay_upgraded(client: HttpPeer, server: HttpPeer, server_filter: Filter) -> None:
    """Both directions end together, since TLS cannot end one alone."""
    client.switch_to_tunnel()
    server.switch_to_tunnel()
    transfer = Transfer()

    async def upload() -> None:
        async for data in client:
            await server.send(data)
            transfer.note_activity()
        transfer.stop()

    async def download() -> None:
        async for data in server:
            redacted = b"".join(server_filter.feed(data))
            if redacted:
                await client.send(redacted)
            transfer.note_activity()
        held_back = server_filter.finish()
        if held_back:
            await client.send(held_back)
        transfer.stop()

    await transfer.run(upload, download)
