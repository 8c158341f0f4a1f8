"""Carries HTTP/2, and so gRPC, between a client and a secret's host.

Each side is a connection of its own, with its own settings and windows, and a stream has the same number on both.
One task reads each side and never waits for a stream. It leaves what it has read in the stream's inbox, from which
a task for each direction passes it on. Data is acknowledged only when it leaves the inbox, so the window that we
give a peer bounds what we hold, and a stream that stalls holds up no other.
"""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any

import anyio
from anyio.abc import ByteStream, TaskGroup
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import H2Error, StreamClosedError
from h2.settings import SettingCodes, Settings
from hyperframe.frame import Frame, GoAwayFrame, SettingsFrame

from .._base.concurrency import Signal
from .interception import Interception, Outgoing
from .reach import Headers, Refusal
from .relay import CHUNK_BYTES, MAX_HEAD_BYTES, PEER_FAULTS, Exchange

_MAX_STREAMS = 256  # on one connection
_WINDOW_BYTES = 1 << 20  # for each stream
_FIRST_WINDOW_BYTES = 65535  # of a connection, by the standard
# Streams wait while this much is unsent. A peer that goes on asking for replies without reading them is stopped later.
_BUSY_BYTES, _FLOODED_BYTES = 256 << 10, 4 << 20
_MAX_INFORMATIONAL = 8
_LAST_WORDS_SECONDS = 5

Explain = Callable[[Refusal], Awaitable[str]]  # records a refusal, and returns its notice


class _Connection(H2Connection):
    def _receive_goaway_frame(self, frame: GoAwayFrame) -> tuple[list[Frame], list[events.Event]]:
        """h2 takes GOAWAY for the end, but servers send it to retire a connection whose streams are to finish."""
        event = events.ConnectionTerminated()
        event.error_code = frame.error_code
        event.last_stream_id = frame.last_stream_id
        return [], [event]


class _Side:
    def __init__(self, stream: ByteStream, *, is_server: bool) -> None:
        self.stream = stream
        self.http = _Connection(H2Configuration(client_side=is_server, header_encoding=None))
        self.http.local_settings = Settings(
            client=is_server,
            initial_values={
                SettingCodes.ENABLE_PUSH: 0,
                SettingCodes.INITIAL_WINDOW_SIZE: _WINDOW_BYTES,
                SettingCodes.MAX_CONCURRENT_STREAMS: _MAX_STREAMS,
                SettingCodes.MAX_HEADER_LIST_SIZE: MAX_HEAD_BYTES,
            },
        )
        self.unsent = bytearray()
        self.is_sending = False
        self.has_output = Signal()
        self.has_room = Signal()  # in a window, or in `unsent`
        self.http.initiate_connection()
        # h2 renews a window only when half of it is used up, so this is twice what all streams can hold.
        self.http.increment_flow_control_window(2 * _MAX_STREAMS * _WINDOW_BYTES - _FIRST_WINDOW_BYTES)
        self.flush()

    def flush(self) -> None:
        self.unsent += self.http.data_to_send()
        if self.unsent:
            self.has_output.notify()

    def send_frame(self, frame: Frame) -> None:
        """Past h2, which would enforce at once what the peer has not yet heard."""
        self.flush()
        self.unsent += frame.serialize()
        self.has_output.notify()

    async def keep_sending(self) -> None:
        while True:
            while not self.unsent:
                await self.has_output.wait()
            data = bytes(self.unsent)
            self.unsent.clear()
            self.is_sending = True
            await self.stream.send(data)
            self.is_sending = False
            self.has_room.notify()

    async def wait_until_sent(self) -> None:
        while self.unsent or self.is_sending:
            await self.has_room.wait()

    def send_headers(self, number: int, headers: Headers, *, is_last: bool = False) -> None:
        self.http.send_headers(number, headers, end_stream=is_last)
        self.flush()

    async def send_data(self, number: int, data: bytes) -> None:
        place = 0
        while place < len(data):
            room = min(self.http.local_flow_control_window(number), self.http.max_outbound_frame_size)
            if room <= 0 or len(self.unsent) > _BUSY_BYTES:
                await self.has_room.wait()
                continue
            self.http.send_data(number, data[place : place + room])
            self.flush()
            place += room

    def end(self, number: int, trailers: Headers) -> None:
        if trailers:
            self.http.send_headers(number, trailers, end_stream=True)
        else:
            self.http.end_stream(number)
        self.flush()

    def reset(self, number: int, code: int) -> None:
        """Does nothing to a stream that has ended, or never began."""
        stream = self.http.streams.get(number)
        if stream is not None and stream.open:
            self.http.reset_stream(number, code)
            self.flush()

    def acknowledge(self, number: int, size: int) -> None:
        self.http.acknowledge_received_data(size, number)
        self.flush()


class _Inbox:
    """What one side has sent on one stream."""

    def __init__(self, side: _Side, number: int) -> None:
        self._side = side
        self._number = number
        self.heads: list[Headers] = []
        self.data = bytearray()
        self.trailers: Headers = []
        self.has_ended = False
        self.changed = Signal()

    @property
    def is_empty(self) -> bool:
        """Whether the headers were all. gRPC tells an error from an answer by whether they end the stream."""
        return self.has_ended and not self.data and not self.trailers

    async def next_head(self) -> Headers:
        while not self.heads:
            await self.changed.wait()
        return self.heads.pop(0)

    async def read(self) -> bytes:
        while not (self.data or self.has_ended):
            await self.changed.wait()
        return self.take()

    def take(self) -> bytes:
        data = bytes(self.data)
        self.data.clear()
        if data:
            self._side.acknowledge(self._number, len(data))
        return data


class _Stream:
    """One request and its answer. To `Echoes` it is the sink of the answer."""

    def __init__(self, number: int, client: _Side, server: _Side) -> None:
        self.number = number
        self._client = client
        self.request = _Inbox(client, number)
        self.answer = _Inbox(server, number)
        self.scope = anyio.CancelScope()
        self.has_answered = False
        self.reset_code: int = ErrorCodes.INTERNAL_ERROR  # for a side on which the stream is still open at the end

    async def start(self, headers: Headers) -> None:
        self.has_answered = True
        self._client.send_headers(self.number, headers)

    async def write(self, data: bytes) -> None:
        await self._client.send_data(self.number, data)

    def stop(self, code: int) -> None:
        self.reset_code = code
        self.scope.cancel()


class Http2Relay:
    def __init__(
        self,
        client: ByteStream,
        server: ByteStream,
        interception: Interception,
        explain: Explain,
        slots: anyio.Semaphore,
    ) -> None:
        """`slots` bounds the streams of all the sandbox's connections together, and so their memory."""
        self._client = _Side(client, is_server=False)
        self._server = _Side(server, is_server=True)
        self._interception = interception
        self._explain = explain
        self._slots = slots
        self._streams: dict[int, _Stream] = {}
        self._stream_ended = Signal()
        self._exchange = Exchange()
        self._goodbye: GoAwayFrame | None = None  # once the server takes no more streams

    async def run(self) -> None:
        await self._exchange.run(self._client.keep_sending, self._keep_sending_to_server, self._read_both)

    async def _keep_sending_to_server(self) -> None:
        with suppress(*PEER_FAULTS):  # a server that has stopped reading may have answered
            await self._server.keep_sending()

    async def _read_both(self) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._read_server, tasks)
            await self._read(self._client, tasks)
            await self._close()

    async def _read_server(self, tasks: TaskGroup) -> None:
        await self._read(self._server, tasks)
        self._goodbye = self._goodbye or GoAwayFrame(last_stream_id=self._server.http.highest_outbound_stream_id)
        # Answers that came whole are still delivered.
        for stream in self._streams.values():
            if not stream.answer.has_ended:
                stream.scope.cancel()
        while self._streams:
            await self._stream_ended.wait()
        self._client.send_frame(self._goodbye)
        await self._client.wait_until_sent()
        self._exchange.scope.cancel()

    async def _close(self) -> None:
        with anyio.move_on_after(_LAST_WORDS_SECONDS):
            await self._server.wait_until_sent()
        self._exchange.scope.cancel()

    async def _read(self, side: _Side, tasks: TaskGroup) -> None:
        """Returns when the peer has gone, or has broken the protocol."""
        with suppress(H2Error, *PEER_FAULTS):
            while True:
                for event in side.http.receive_data(await side.stream.receive(CHUNK_BYTES)):
                    self._handle(side, event, tasks)
                side.flush()
                self._exchange.moved()
                for each in (self._client, self._server):
                    while len(each.unsent) > _FLOODED_BYTES:
                        await each.has_room.wait()

    def _handle(self, side: _Side, event: events.Event, tasks: TaskGroup) -> None:
        if isinstance(event, events.RequestReceived):
            self._open(event, tasks)
        elif isinstance(event, events.WindowUpdated):
            side.has_room.notify()
        elif isinstance(event, events.RemoteSettingsChanged):
            side.has_room.notify()
            if side is self._server and SettingCodes.MAX_CONCURRENT_STREAMS in event.changed_settings:
                most = min(side.http.remote_settings.max_concurrent_streams, _MAX_STREAMS)
                self._client.send_frame(SettingsFrame(settings={SettingCodes.MAX_CONCURRENT_STREAMS: most}))
        elif isinstance(event, events.ConnectionTerminated):
            if side is self._server:
                self._retire(event.last_stream_id or 0, event.error_code or 0)
        elif stream := self._streams.get(getattr(event, "stream_id", 0)):
            self._deliver(side, stream, event)
        elif isinstance(event, events.DataReceived):
            side.acknowledge(event.stream_id, event.flow_controlled_length)

    def _deliver(self, side: _Side, stream: _Stream, event: events.Event) -> None:
        inbox = stream.request if side is self._client else stream.answer
        if isinstance(event, events.DataReceived):
            inbox.data += event.data
            if padding := event.flow_controlled_length - len(event.data):
                side.acknowledge(stream.number, padding)
        elif isinstance(event, events.ResponseReceived):
            inbox.heads.append(_plain(event.headers))
        elif isinstance(event, events.InformationalResponseReceived):
            inbox.heads = [*inbox.heads[-_MAX_INFORMATIONAL:], _plain(event.headers)]
        elif isinstance(event, events.TrailersReceived):
            inbox.trailers = _plain(event.headers)
        elif isinstance(event, events.StreamEnded):
            inbox.has_ended = True
        elif isinstance(event, events.StreamReset) and (side is self._client or not inbox.has_ended):
            # After a whole answer, a server resets the stream only to stop the rest of the request.
            stream.stop(event.error_code)
        inbox.changed.notify()

    def _retire(self, last_stream: int, code: int) -> None:
        """The server takes no more streams, and will finish those up to `last_stream`.

        The client hears of it when it asks for another or has none left. Some clients drop their open streams on
        hearing it, and answers that the server had finished may still wait in our inboxes.
        """
        last_stream = min(last_stream, self._server.http.highest_outbound_stream_id)
        self._goodbye = GoAwayFrame(last_stream_id=last_stream, error_code=code)
        for stream in self._streams.values():
            if stream.number > last_stream:
                stream.stop(ErrorCodes.REFUSED_STREAM)
        if not self._streams:
            self._client.send_frame(self._goodbye)

    def _open(self, event: events.RequestReceived, tasks: TaskGroup) -> None:
        """The request goes out at once, since streams must begin in the order of their numbers."""
        number, server = event.stream_id, self._server.http
        is_crowded = server.open_outbound_streams >= server.remote_settings.max_concurrent_streams
        if self._goodbye:
            self._client.send_frame(self._goodbye)
        if self._goodbye or is_crowded or not self._slots.value:
            self._client.reset(number, ErrorCodes.REFUSED_STREAM)  # which tells the client that it may try again
            return

        headers = _plain(event.headers)
        pseudo = dict(headers)
        method = pseudo.get(b":method", b"")
        others = [(key, value) for key, value in headers if key != b":path"]
        request: Outgoing | Refusal
        try:
            request = self._interception.prepare(method, pseudo.get(b":path", b""), others)
        except Refusal as refusal:
            request = refusal
        else:
            self._server.send_headers(
                number, [(b":path", request.path), *request.headers], is_last=event.stream_ended is not None
            )
        self._slots.acquire_nowait()
        stream = self._streams[number] = _Stream(number, self._client, self._server)
        tasks.start_soon(self._carry, stream, request, method, event.stream_ended is None)

    async def _carry(self, stream: _Stream, request: Outgoing | Refusal, method: bytes, has_body: bool) -> None:
        try:
            with stream.scope, suppress(H2Error):
                if isinstance(request, Refusal):
                    await self._refuse(stream, request, method)
                    return
                async with anyio.create_task_group() as both:
                    both.start_soon(self._upload, stream, request, has_body)
                    await self._download(stream, method)
                    both.cancel_scope.cancel()
        finally:
            del self._streams[stream.number]
            self._slots.release()
            self._stream_ended.notify()
            with suppress(H2Error):  # the whole connection has ended
                stream.request.take()
                stream.answer.take()
                self._server.reset(stream.number, ErrorCodes.CANCEL)
                self._client.reset(stream.number, stream.reset_code)
            if self._goodbye and not self._streams:
                self._client.send_frame(self._goodbye)

    async def _upload(self, stream: _Stream, request: Outgoing, has_body: bool) -> None:
        try:
            await request.report_head()
            if has_body:
                while data := await stream.request.read():
                    await request.report_body(data)
                    await self._server.send_data(stream.number, data)
                self._server.end(stream.number, stream.request.trailers)
        except StreamClosedError:
            pass  # the server wants no more, and may have answered
        except (Refusal, H2Error):
            stream.scope.cancel()

    async def _download(self, stream: _Stream, method: bytes) -> None:
        try:
            await self._pass_answer(stream, method)
        except Refusal as refusal:
            await self._refuse(stream, refusal, method)
        except H2Error:
            pass  # the client has reset the stream, or the headers are not valid; both sides are reset next

    async def _pass_answer(self, stream: _Stream, method: bytes) -> None:
        echoes, answer = self._interception.echoes, stream.answer
        while (status := _status(head := await answer.next_head())) < 200:
            self._client.send_headers(stream.number, echoes.headers(head))
        if answer.is_empty or method == b"HEAD" or status in (204, 304):
            self._client.send_headers(stream.number, echoes.headers(head), is_last=True)
        else:
            await echoes.pass_on(status, head, answer, stream)
            self._client.end(stream.number, echoes.headers(answer.trailers))
        stream.reset_code = ErrorCodes.NO_ERROR

    async def _refuse(self, stream: _Stream, refusal: Refusal, method: bytes) -> None:
        notice = await self._explain(refusal)
        if stream.has_answered:
            return
        with suppress(H2Error):
            await stream.start([(b":status", b"%d" % refusal.status), (b"content-type", b"text/plain")])
            if method != b"HEAD":
                await stream.write(f"{notice}\n".encode())
            self._client.end(stream.number, [])
            stream.reset_code = ErrorCodes.NO_ERROR


def _plain(headers: Iterable[Any]) -> Headers:
    return [(key, value) for key, value in headers]


def _status(head: Headers) -> int:
    status = dict(head).get(b":status", b"")
    if not (status.isdigit() and len(status) == 3):
        raise Refusal("the exchange broke off before a valid HTTP response.", 502)
    return int(status)
