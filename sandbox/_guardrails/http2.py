"""Carries HTTP/2, and so gRPC, between a client and a secret's host.

Each peer has a connection of its own, with its own settings and windows. A stream has the same id
on both. One task reads each peer and never waits for a stream. It leaves what it has read in the
stream's inbox, from which a task for each direction passes it on. Data is acknowledged only when
it leaves the inbox. So the window that we give a peer bounds what we hold, and a stream that stalls
holds up no other.
"""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any

import anyio
from anyio.abc import ByteStream, TaskGroup
from h2 import events
from h2.errors import ErrorCodes
from h2.exceptions import H2Error, StreamClosedError
from h2.settings import SettingCodes
from hyperframe.frame import GoAwayFrame, SettingsFrame

from .._base.concurrency import Signal
from .http2_connection import MAX_STREAMS, Http2Peer, Inbox
from .interception import Interception, OutgoingRequest
from .relay import CHUNK_BYTES, PEER_FAULTS, Transfer
from .responses import has_body
from .targets import Headers, Refusal

# No window limits informational responses, so a server could send them without end.
_MAX_WAITING_INFORMATIONAL = 8
_FINAL_SEND_SECONDS = 5

ReportRefusal = Callable[[Refusal], Awaitable[str]]  # Returns the notice.


class _Stream:
    """One request and its response. It is the redactor's `Sink` for the response."""

    def __init__(self, stream_id: int, method: bytes, client: Http2Peer, server: Http2Peer) -> None:
        self.id = stream_id
        self.method = method
        self._client = client
        self.request = Inbox(client, stream_id)
        self.response = Inbox(server, stream_id)
        self.scope = anyio.CancelScope()
        self.response_has_begun = False
        # The client gets this if the stream is still open for it when we have finished.
        self.reset_code: int = ErrorCodes.INTERNAL_ERROR

    async def start(self, headers: Headers) -> None:
        self.response_has_begun = True
        self._client.send_headers(self.id, headers)

    async def write(self, data: bytes) -> None:
        await self._client.send_data(self.id, data)

    def abort(self, reset_code: int) -> None:
        self.reset_code = reset_code
        self.scope.cancel()


class Http2Relay:
    def __init__(
        self,
        client: ByteStream,
        server: ByteStream,
        interception: Interception,
        report_refusal: ReportRefusal,
        slots: anyio.Semaphore,
    ) -> None:
        """`slots` bounds the streams of all the sandbox's connections together, and so their memory."""
        self._client = Http2Peer(client, is_server=False)
        self._server = Http2Peer(server, is_server=True)
        self._interception = interception
        self._report_refusal = report_refusal
        self._slots = slots
        self._streams: dict[int, _Stream] = {}
        self._stream_ended = Signal()
        self._transfer = Transfer()
        self._goaway: GoAwayFrame | None = None  # This is set once the server takes no more streams.

    async def run(self) -> None:
        await self._transfer.run(self._client.keep_sending, self._keep_sending_to_server, self._read_both)

    # The two connections

    async def _keep_sending_to_server(self) -> None:
        # A server that has stopped reading may have responded, and the client must still get that.
        with suppress(*PEER_FAULTS):
            await self._server.keep_sending()

    async def _read_both(self) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._read_server, tasks)
            await self._read_client(tasks)

    async def _read_client(self, tasks: TaskGroup) -> None:
        await self._read_until_gone(self._client, tasks)
        with anyio.move_on_after(_FINAL_SEND_SECONDS):
            await self._server.wait_until_sent()
        self._transfer.stop()

    async def _read_server(self, tasks: TaskGroup) -> None:
        await self._read_until_gone(self._server, tasks)
        if self._goaway is None:
            self._goaway = GoAwayFrame(last_stream_id=self._server.http.highest_outbound_stream_id)
        # Responses that came whole are still delivered.
        for stream in self._streams.values():
            if not stream.response.has_ended:
                stream.scope.cancel()
        while self._streams:
            await self._stream_ended.wait()
        self._client.send_frame(self._goaway)
        await self._client.wait_until_sent()
        self._transfer.stop()

    async def _read_until_gone(self, peer: Http2Peer, tasks: TaskGroup) -> None:
        """Returns when the peer has closed, or has broken the protocol, or a notice cannot be recorded."""
        with suppress(H2Error, Refusal, *PEER_FAULTS):
            while True:
                data = await peer.stream.receive(CHUNK_BYTES)
                received = peer.http.receive_data(data)
                # Opening a stream must not wait, so its secrets are brought up to date before.
                if any(isinstance(event, events.RequestReceived) for event in received):
                    await self._interception.renew_secrets()
                for event in received:
                    self._handle_event(peer, event, tasks)
                peer.flush()
                self._transfer.note_activity()
                # What one peer sends can fill the queue to either.
                await self._client.wait_while_flooded()
                await self._server.wait_while_flooded()

    def _handle_event(self, peer: Http2Peer, event: events.Event, tasks: TaskGroup) -> None:
        if isinstance(event, events.RequestReceived):
            self._open_stream(event, tasks)
        elif isinstance(event, events.WindowUpdated):
            peer.has_room.notify()
        elif isinstance(event, events.RemoteSettingsChanged):
            peer.has_room.notify()  # A setting can widen the windows of open streams.
            if peer is self._server and SettingCodes.MAX_CONCURRENT_STREAMS in event.changed_settings:
                self._pass_on_stream_limit()
        elif isinstance(event, events.ConnectionTerminated):
            if peer is self._server:
                self._handle_goaway(event.last_stream_id or 0, event.error_code or 0)
        else:
            self._handle_stream_event(peer, event)

    def _handle_stream_event(self, peer: Http2Peer, event: events.Event) -> None:
        stream = self._streams.get(getattr(event, "stream_id", 0))
        if stream is None:
            # Data for a stream that has ended is dropped, but has used up the connection's window.
            if isinstance(event, events.DataReceived):
                peer.acknowledge(event.stream_id, event.flow_controlled_length)
            return

        inbox = stream.request if peer is self._client else stream.response
        if isinstance(event, events.DataReceived):
            inbox.data += event.data
            padding = event.flow_controlled_length - len(event.data)
            if padding:
                peer.acknowledge(stream.id, padding)
        elif isinstance(event, events.ResponseReceived):
            inbox.heads.append(_as_pairs(event.headers))
        elif isinstance(event, events.InformationalResponseReceived):
            inbox.heads = [*inbox.heads[-_MAX_WAITING_INFORMATIONAL:], _as_pairs(event.headers)]
        elif isinstance(event, events.TrailersReceived):
            inbox.trailers = _as_pairs(event.headers)
        elif isinstance(event, events.StreamEnded):
            inbox.has_ended = True
        elif isinstance(event, events.StreamReset):
            # After a whole response, a server resets the stream only to stop the rest of the request.
            is_after_whole_response = peer is self._server and inbox.has_ended
            if not is_after_whole_response:
                stream.abort(event.error_code)
        inbox.changed.notify()

    def _pass_on_stream_limit(self) -> None:
        limit = min(self._server.http.remote_settings.max_concurrent_streams, MAX_STREAMS)
        self._client.send_frame(SettingsFrame(settings={SettingCodes.MAX_CONCURRENT_STREAMS: limit}))

    def _handle_goaway(self, last_stream_id: int, error_code: int) -> None:
        """The server takes no more streams, and will finish those up to `last_stream_id`.

        The client is told when it asks for another stream or has none left. Some clients drop their
        open streams on being told, and responses that the server has finished may still be with us.
        """
        last_stream_id = min(last_stream_id, self._server.http.highest_outbound_stream_id)
        self._goaway = GoAwayFrame(last_stream_id=last_stream_id, error_code=error_code)
        for stream in self._streams.values():
            if stream.id > last_stream_id:
                stream.abort(ErrorCodes.REFUSED_STREAM)
        self._send_goaway_if_idle()

    def _send_goaway_if_idle(self) -> None:
        if self._goaway is not None and not self._streams:
            self._client.send_frame(self._goaway)

    # One stream

    def _open_stream(self, event: events.RequestReceived, tasks: TaskGroup) -> None:
        """This never waits, since streams must reach the server in the order of their ids."""
        if self._goaway is not None:
            self._client.send_frame(self._goaway)
        if not self._has_room_for_a_stream():
            # This code tells the client that it may try again.
            self._client.reset_stream(event.stream_id, ErrorCodes.REFUSED_STREAM)
            return

        headers = _as_pairs(event.headers)
        method = dict(headers).get(b":method", b"")
        request_has_body = event.stream_ended is None
        request: OutgoingRequest | Refusal
        try:
            request = self._prepare(method, headers)
        except Refusal as refusal:
            request = refusal
        else:
            onward = [(b":path", request.path), *request.headers]
            self._server.send_headers(event.stream_id, onward, end_stream=not request_has_body)

        self._slots.acquire_nowait()
        stream = _Stream(event.stream_id, method, self._client, self._server)
        self._streams[stream.id] = stream
        tasks.start_soon(self._run_stream, stream, request, request_has_body)

    def _has_room_for_a_stream(self) -> bool:
        if self._goaway is not None or self._slots.value == 0:
            return False
        server = self._server.http
        return server.open_outbound_streams < server.remote_settings.max_concurrent_streams

    def _prepare(self, method: bytes, headers: Headers) -> OutgoingRequest:
        path = dict(headers).get(b":path", b"")
        without_path = [(name, value) for name, value in headers if name != b":path"]
        return self._interception.prepare(method, path, without_path)

    async def _run_stream(self, stream: _Stream, request: OutgoingRequest | Refusal, request_has_body: bool) -> None:
        try:
            with stream.scope, suppress(H2Error):
                if isinstance(request, Refusal):
                    await self._refuse(stream, request)
                    return
                async with anyio.create_task_group() as directions:
                    directions.start_soon(self._upload, stream, request, request_has_body)
                    await self._download(stream, request)
                    directions.cancel_scope.cancel()
        finally:
            self._close_stream(stream)

    def _close_stream(self, stream: _Stream) -> None:
        del self._streams[stream.id]
        self._slots.release()
        self._stream_ended.notify()
        with suppress(H2Error):  # The whole connection may have ended.
            # What is left in the inboxes still counts against the windows of the connections.
            stream.request.take_data()
            stream.response.take_data()
            self._server.reset_stream(stream.id, ErrorCodes.CANCEL)
            self._client.reset_stream(stream.id, stream.reset_code)
        self._send_goaway_if_idle()

    async def _upload(self, stream: _Stream, request: OutgoingRequest, request_has_body: bool) -> None:
        try:
            await request.report_head()
            if not request_has_body:
                return
            while data := await stream.request.read():
                await request.report_body(data)
                await self._server.send_data(stream.id, data)
            self._server.end_stream(stream.id, stream.request.trailers)
        except StreamClosedError:
            pass  # The server wants no more, and may have responded.
        except (Refusal, H2Error):
            stream.scope.cancel()

    async def _download(self, stream: _Stream, request: OutgoingRequest) -> None:
        try:
            await self._pass_on_response(stream, request)
        except Refusal as refusal:
            await self._refuse(stream, refusal)
        except H2Error:
            # The client has reset the stream, or the headers are not valid. `_close_stream` resets
            # whichever side is still open.
            pass

    async def _pass_on_response(self, stream: _Stream, request: OutgoingRequest) -> None:
        redactor = self._interception.redactor
        response = stream.response
        head = await response.next_head()
        while _status(head) < 200:
            self._client.send_headers(stream.id, redactor.headers(head))
            head = await response.next_head()

        status = _status(head)
        await self._interception.note_response(request, status)
        if response.has_only_headers or not has_body(stream.method, status):
            self._client.send_headers(stream.id, redactor.headers(head), end_stream=True)
        else:
            await redactor.pass_on(status, head, source=response, sink=stream)
            self._client.end_stream(stream.id, redactor.headers(response.trailers))
        stream.reset_code = ErrorCodes.NO_ERROR

    async def _refuse(self, stream: _Stream, refusal: Refusal) -> None:
        notice = await self._report_refusal(refusal)
        if stream.response_has_begun:
            return  # Only a reset can tell the client now.
        with suppress(H2Error):
            await stream.start([(b":status", b"%d" % refusal.status), (b"content-type", b"text/plain")])
            if stream.method != b"HEAD":
                await stream.write(f"{notice}\n".encode())
            self._client.end_stream(stream.id, [])
            stream.reset_code = ErrorCodes.NO_ERROR


def _as_pairs(headers: Iterable[Any]) -> Headers:
    """h2 has its own subclasses of tuple for headers."""
    return [(name, value) for name, value in headers]


def _status(head: Headers) -> int:
    status = dict(head).get(b":status", b"")
    if not (status.isdigit() and len(status) == 3):
        raise Refusal("the exchange broke off before a valid HTTP response.", 502)
    return int(status)
