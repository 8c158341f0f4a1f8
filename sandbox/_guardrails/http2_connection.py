"""One HTTP/2 connection of the proxy, to a client or to a server. `http2.py` joins two of them."""

from anyio.abc import ByteStream
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.settings import SettingCodes, Settings
from hyperframe.frame import Frame, GoAwayFrame

from .._base.concurrency import Signal
from .relay import MAX_HEAD_BYTES
from .targets import Headers

MAX_STREAMS = 256  # This is for one connection. Most servers allow between 100 and 250.
_STREAM_WINDOW_BYTES = 1 << 20  # This is the most that a peer can make us hold for one stream.
# h2 renews a window only when half of it is used up, so this is twice what all streams can hold.
_CONNECTION_WINDOW_BYTES = 2 * MAX_STREAMS * _STREAM_WINDOW_BYTES
_INITIAL_CONNECTION_WINDOW_BYTES = 65535  # The standard sets this.
_BUSY_BYTES = 256 << 10  # Streams wait while this much is unsent.
# A peer can ask for replies, as with PING, and never read them. At this much, we stop reading.
_FLOODED_BYTES = 4 << 20


class _GracefulConnection(H2Connection):
    def _receive_goaway_frame(self, frame: GoAwayFrame) -> tuple[list[Frame], list[events.Event]]:
        """h2 takes GOAWAY for the end, but a server also sends it while streams are to finish."""
        event = events.ConnectionTerminated()
        event.error_code = frame.error_code
        event.last_stream_id = frame.last_stream_id
        return [], [event]


class Http2Peer:
    """Frames are queued without waiting, and one task, `keep_sending`, writes them."""

    def __init__(self, stream: ByteStream, *, is_server: bool) -> None:
        """`is_server` describes the peer. We take the other role."""
        self.stream = stream
        self.has_room = Signal()  # A window has grown, or the queue has shrunk.
        self._has_output = Signal()
        self._unsent = bytearray()
        self._is_sending = False

        self.http = _GracefulConnection(H2Configuration(client_side=is_server, header_encoding=None))
        self.http.local_settings = Settings(
            client=is_server,
            initial_values={
                SettingCodes.ENABLE_PUSH: 0,
                SettingCodes.INITIAL_WINDOW_SIZE: _STREAM_WINDOW_BYTES,
                SettingCodes.MAX_CONCURRENT_STREAMS: MAX_STREAMS,
                SettingCodes.MAX_HEADER_LIST_SIZE: MAX_HEAD_BYTES,
            },
        )
        self.http.initiate_connection()
        self.http.increment_flow_control_window(_CONNECTION_WINDOW_BYTES - _INITIAL_CONNECTION_WINDOW_BYTES)
        self.flush()

    def flush(self) -> None:
        """Queue what h2 has to send."""
        self._unsent += self.http.data_to_send()
        if self._unsent:
            self._has_output.notify()

    def send_frame(self, frame: Frame) -> None:
        """Queue a frame without telling h2, which would enforce it before the peer has heard it."""
        self.flush()
        self._unsent += frame.serialize()
        self._has_output.notify()

    async def keep_sending(self) -> None:
        while True:
            while not self._unsent:
                await self._has_output.wait()
            data = bytes(self._unsent)
            self._unsent.clear()
            self._is_sending = True
            await self.stream.send(data)
            self._is_sending = False
            self.has_room.notify()

    async def wait_until_sent(self) -> None:
        while self._unsent or self._is_sending:
            await self.has_room.wait()

    async def wait_while_flooded(self) -> None:
        while len(self._unsent) > _FLOODED_BYTES:
            await self.has_room.wait()

    def send_headers(self, stream_id: int, headers: Headers, *, end_stream: bool = False) -> None:
        self.http.send_headers(stream_id, headers, end_stream=end_stream)
        self.flush()

    async def send_data(self, stream_id: int, data: bytes) -> None:
        position = 0
        while position < len(data):
            window = self.http.local_flow_control_window(stream_id)
            room = min(window, self.http.max_outbound_frame_size)
            if room <= 0 or len(self._unsent) > _BUSY_BYTES:
                await self.has_room.wait()
                continue
            self.http.send_data(stream_id, data[position : position + room])
            self.flush()
            position += room

    def end_stream(self, stream_id: int, trailers: Headers) -> None:
        if trailers:
            self.http.send_headers(stream_id, trailers, end_stream=True)
        else:
            self.http.end_stream(stream_id)
        self.flush()

    def reset_stream(self, stream_id: int, error_code: int) -> None:
        """Does nothing to a stream that has ended, or never began."""
        stream = self.http.streams.get(stream_id)
        if stream is not None and stream.open:
            self.http.reset_stream(stream_id, error_code)
            self.flush()

    def acknowledge(self, stream_id: int, size: int) -> None:
        """Let the peer send so many more bytes."""
        self.http.acknowledge_received_data(size, stream_id)
        self.flush()


class Inbox:
    """What one peer has sent on one stream, and we have not yet passed on."""

    def __init__(self, peer: Http2Peer, stream_id: int) -> None:
        self._peer = peer
        self._stream_id = stream_id
        self.heads: list[Headers] = []  # Informational responses come before the final one.
        self.data = bytearray()
        self.trailers: Headers = []
        self.has_ended = False
        self.changed = Signal()

    @property
    def has_only_headers(self) -> bool:
        """gRPC tells an error from a result by whether the headers end the stream."""
        return self.has_ended and not self.data and not self.trailers

    async def next_head(self) -> Headers:
        while not self.heads:
            await self.changed.wait()
        return self.heads.pop(0)

    async def read(self) -> bytes:
        """The next piece of the body. It is empty at the end."""
        while not (self.data or self.has_ended):
            await self.changed.wait()
        return self.take_data()

    def take_data(self) -> bytes:
        data = bytes(self.data)
        self.data.clear()
        if data:
            self._peer.acknowledge(self._stream_id, len(data))
        return data
