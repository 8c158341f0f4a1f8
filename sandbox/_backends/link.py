"""The host's end of the stream. Whatever arrives on it is untrusted."""

import itertools
import marshal
import math
import select
import socket
import struct
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager
from typing import Any

import anyio
import anyio.abc
import anyio.lowlevel

from .._base.concurrency import Signal
from .._base.errors import BackendError
from .._supervisor import frames
from .heartbeat import heartbeat
from .plan import Ending

_ENGINE_HEADER = struct.Struct("!BxxBI")  # Docker's: which of the container's outputs, and a length
_ENGINE_STDOUT = 1
_MAX_UNREAD = frames.WINDOW + 2 * (frames.LAST_OUTPUT + 2 * frames.CHUNK)
_MAX_UNSENT = 256 << 20  # far more than the windows of all channels
_MAX_DIAGNOSTICS = 2000
_PAUSE_SECONDS = 30
_IDLE_SECONDS = 30  # the heartbeat outlasts a command, so that the next need not start its thread
_SIZES = {
    frames.EXIT: frames.PAIR.size,
    frames.GONE: frames.PAIR.size,
    frames.END: 0,
    frames.CLOSE: 0,
    frames.ACCEPT: 0,
}


class Channel:
    """One command or connection, with back-pressure both ways."""

    def __init__(self, link: "Link", number: int) -> None:
        self.link, self.number = link, number
        self.changed = Signal()
        self.closed = False  # the other side takes no more data
        self._inbox: deque[tuple[int, bytes | bytearray]] = deque()
        self._unread = self._consumed = 0
        self._credit = frames.WINDOW
        self.listener: Callable[[], None] | None = None  # hears of each frame at once, with no task between

    def send(self, kind: int, payload: bytes = b"") -> None:
        self.link.send(kind, self.number, payload)

    def deliver(self, kind: int, payload: bytes) -> None:
        if kind == frames.CREDIT:
            self._credit = min(self._credit + max(frames.NUMBER.unpack(payload)[0], 0), frames.WINDOW)
        else:
            is_data = kind in (frames.DATA, frames.STDERR)
            self._unread += len(payload) if is_data and payload else frames.CHUNK // 16
            if self._unread > _MAX_UNREAD or (not is_data and len(payload) != _SIZES.get(kind)):
                raise ValueError("a frame that was not asked for")
            self.closed |= kind in (frames.EXIT, frames.CLOSE)
            if is_data and self._inbox and self._inbox[-1][0] == kind and len(self._inbox[-1][1]) < 4096:
                self._inbox[-1] = (
                    kind,
                    self._inbox[-1][1] + payload,
                )  # tiny pieces would cost far more than their size
            else:
                self._inbox.append((kind, payload))
        if self.listener:
            self.listener()
        self.changed.notify()

    async def receive(self) -> tuple[int, bytes]:
        """The next frame. Raises the link's failure once all that came before it has been read."""
        while (frame := self.receive_now()) is None:
            self.link.raise_if_failed()
            await self.changed.wait()
        return frame

    def receive_now(self) -> tuple[int, bytes] | None:
        if not self._inbox:
            return None
        kind, payload = self._inbox.popleft()
        if kind in (frames.DATA, frames.STDERR):
            self._unread -= len(payload)
            self._consumed += len(payload)
            if self._consumed >= frames.WINDOW // 4:
                self.send(frames.CREDIT, frames.NUMBER.pack(self._consumed))
                self._consumed = 0
        return kind, bytes(payload)

    async def write(self, data: bytes) -> bool:
        """Returns False if the other side stopped taking data."""
        position = 0
        while position < len(data):
            self.link.raise_if_failed()
            if self.closed:
                return False
            if self._credit <= 0:
                await self.changed.wait()
                continue
            position += self.write_now(data[position : position + frames.CHUNK])
        return True

    def write_now(self, data: bytes | bytearray) -> int:
        """Returns how much the other side had room for."""
        if piece := data[: min(self._credit, frames.CHUNK)]:
            self._credit -= len(piece)
            self.send(frames.DATA, bytes(piece))
        return len(piece)

    def release(self) -> None:
        self.link.channels.pop(self.number, None)


class Link:
    def __init__(self, stream: socket.socket, *, multiplexed: bool) -> None:
        stream.setblocking(False)
        self._stream = stream
        self._engine = frames.Decoder(16 << 20, _ENGINE_HEADER) if multiplexed else None
        self._decoder = frames.Decoder(frames.CHUNK)
        self._unsent = bytearray()
        self._sending = threading.RLock()  # the heartbeat's thread sends too
        self._last_beat = 0.0  # or the start of the latest command
        self._suspended = 0.0  # seconds by which the deadlines in `alive` have yet to be put off
        self._numbers = itertools.count(1)
        self._backlog = Signal()
        self._scope = anyio.CancelScope(shield=True)  # a cancelled call still needs to hear that its command is dead
        self.channels: dict[int, Channel] = {}
        self.accepted: deque[Channel] = deque()
        self.alive: dict[int, float] = {}  # the commands that still have a process, and when each must have ended
        self.became_busy = Signal()
        self.background_flags = 0  # why the supervisor ended processes that had outlived their command
        self.changed = Signal()
        self.greeting: bytes | None = None
        self.diagnostics = b""
        self.failure: BackendError | None = None
        self.ended_by_itself = False
        self.ending = Ending()
        self._finished = anyio.Event()

    def open(self, kind: int, request: Any, seconds: float | None = None) -> Channel:
        self.raise_if_failed()
        channel = Channel(self, next(self._numbers))
        self.channels[channel.number] = channel
        if kind == frames.SPAWN:  # and not SERVE
            self._count_time_from_now()
        self.send(kind, channel.number, marshal.dumps(request, 4))
        if kind == frames.SPAWN:
            self.alive[channel.number] = time.monotonic() + (math.inf if seconds is None else seconds)
            self.became_busy.notify()
            heartbeat.add(self._beat)
        return channel

    def _count_time_from_now(self) -> None:
        """A suspension that has just ended puts off the deadlines of earlier commands, and not that of a new one."""
        with self._sending:
            self._beat()
            self._last_beat = time.monotonic()
        self._postpone_deadlines()

    def _beat(self) -> bool:
        """From any thread. Returns whether further beats are wanted."""
        with self._sending:
            now = time.monotonic()
            if self.failure is not None:
                return False
            if not self.alive:
                return now - self._last_beat < _IDLE_SECONDS
            suspended = max(now - self._last_beat - frames.SILENCE_SECONDS, 0)
            self._last_beat = now
            self._suspended += suspended
            if suspended or not self._unsent:
                self._unsent += frames.encode(frames.BEAT, 0, frames.NUMBER.pack(int(suspended * 1e9)))
            self._write_some()
            return True

    def _postpone_deadlines(self) -> None:
        """By our own measure of the suspension, since the supervisor's word could keep a command alive for ever."""
        with self._sending:
            seconds, self._suspended = self._suspended, 0.0
        for number in self.alive if seconds else ():
            self.alive[number] += seconds

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """All commands are stopped during the block."""
        channel = self.open(frames.PAUSE, None)
        try:
            with anyio.move_on_after(_PAUSE_SECONDS) as waiting:
                await channel.receive()
            if waiting.cancelled_caught:
                raise BackendError("The supervisor does not answer.")
            yield
        finally:
            channel.send(frames.CLOSE)
            channel.release()

    def send(self, kind: int, channel: int, payload: bytes = b"") -> None:
        """Never waits, so that a kill can be sent from anywhere."""
        if self.failure is None:
            with self._sending:
                if self.alive and time.monotonic() - self._last_beat > frames.SILENCE_SECONDS:
                    self._beat()  # any frame lets commands go on, so their deadlines must be put off first
                self._unsent += frames.encode(kind, channel, payload)
            self._flush()

    def fail(self, failure: BackendError) -> None:
        if self.failure is None:
            self.failure = failure
            self._scope.cancel()
            self.changed.notify()
            for channel in self.channels.values():
                channel.changed.notify()

    def raise_if_failed(self) -> None:
        if self.failure is not None:
            raise BackendError(str(self.failure), code=self.failure.code)

    async def run(self, services: Sequence[Callable[[], Coroutine[Any, Any, None]]] = ()) -> None:
        """Carry frames, and run `services`, until the link fails or is failed."""
        try:
            with self._scope:
                async with anyio.create_task_group() as tasks:
                    for service in (self._send_backlog, *services):
                        tasks.start_soon(service)
                    while True:
                        await anyio.wait_readable(self._stream)
                        self._take_in()
        finally:
            self.fail(BackendError("The event loop is shutting down."))
            with self._sending:
                self._stream.close()  # which tells the supervisor to end everything
            self._finished.set()

    async def close(self) -> None:
        self.fail(BackendError("The sandbox was closed.", code="closed"))
        await self._finished.wait()

    def _write_some(self) -> None:
        with self._sending:
            try:
                del self._unsent[: self._stream.send(self._unsent)]
            except BlockingIOError:
                pass
            except OSError:
                self._unsent.clear()  # the reading side reports it

    def _flush(self) -> None:
        self._write_some()
        if len(self._unsent) > _MAX_UNSENT:
            self.fail(BackendError("The supervisor has stopped reading."))
        elif self._unsent:
            self._backlog.notify()

    async def _send_backlog(self) -> None:
        while True:
            if self._unsent:
                await anyio.wait_writable(self._stream)
                self._flush()
            else:
                await self._backlog.wait()

    def turn(self, seconds: float) -> None:
        """Carry frames once, for blocking code that was called on the event loop, and so keeps `run` from it."""
        poller = select.poll()
        poller.register(self._stream, select.POLLIN | (select.POLLOUT if self._unsent else 0))
        poller.poll(seconds * 1000)
        self._flush()
        self._take_in()

    def _take_in(self) -> None:
        try:
            # Under the size at which malloc turns to mmap.
            if not (data := self._stream.recv(frames.CHUNK - 1024)):
                raise ConnectionResetError
            for output, _, piece in self._engine.feed(data) if self._engine else [(_ENGINE_STDOUT, 0, data)]:
                if output != _ENGINE_STDOUT:
                    self.diagnostics = (self.diagnostics + piece)[-_MAX_DIAGNOSTICS:]
                    continue
                for frame in self._decoder.feed(piece):
                    self._dispatch(*frame)
        except BlockingIOError:
            pass
        except (ValueError, struct.error) as error:
            self.fail(BackendError(f"The supervisor broke the protocol ({error})."))
        except OSError:
            self.ended_by_itself = self.failure is None
            self.fail(BackendError("The sandbox ended unexpectedly."))

    def _dispatch(self, kind: int, number: int, payload: bytes) -> None:
        if kind == frames.READY and self.greeting is None:
            self.greeting = payload
            self.changed.notify()
        elif kind == frames.BEAT:
            self._postpone_deadlines()
        elif kind == frames.ACCEPT and number >= frames.FIRST_INBOUND_CHANNEL:
            # Connections that the supervisor has forgotten may still be winding down here.
            if number in self.channels or len(self.channels) > 16 * frames.MAX_CONNECTIONS:
                raise ValueError("too many connections")
            self.channels[number] = Channel(self, number)
            self.accepted.append(self.channels[number])
            self.changed.notify()
        else:
            if kind in (frames.EXIT, frames.GONE):
                flags = frames.PAIR.unpack(payload)[1]
                self.background_flags |= flags if kind == frames.GONE else 0
                if kind == frames.GONE or not flags & frames.LINGERING:
                    self.alive.pop(number, None)
                    self.changed.notify()
                elif number in self.alive:
                    self.alive[number] = math.inf
            if channel := self.channels.get(number):
                channel.deliver(kind, payload)


class Tunnel(anyio.abc.ByteStream):
    """A connection inside the sandbox, as a stream."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._rest = b""
        self._ended = False

    @classmethod
    async def connect(cls, link: Link, addresses: list[str], port: int, seconds: float) -> "Tunnel | None":
        """Dial from inside. None if no address answers."""
        tunnel = cls(link.open(frames.CONNECT, (addresses, port, seconds)))
        connected = False
        try:
            with anyio.fail_after(seconds * len(addresses) + 30):
                connected = (await tunnel._channel.receive())[0] == frames.ACCEPT
        except TimeoutError:
            raise BackendError("The supervisor does not answer.") from None
        finally:
            if not connected:
                await tunnel.aclose()
        return tunnel if connected else None

    async def receive(self, max_bytes: int = 65536) -> bytes:
        await anyio.lowlevel.checkpoint_if_cancelled()
        while not self._rest:
            if self._ended:
                raise anyio.EndOfStream
            try:
                kind, self._rest = await self._channel.receive()
            except BackendError:
                raise anyio.BrokenResourceError from None
            self._ended = kind != frames.DATA
        data, self._rest = self._rest[:max_bytes], self._rest[max_bytes:]
        return data

    async def send(self, item: bytes) -> None:
        await anyio.lowlevel.checkpoint_if_cancelled()
        try:
            if await self._channel.write(item):
                return
        except BackendError:
            pass
        raise anyio.BrokenResourceError

    async def send_eof(self) -> None:
        self._channel.send(frames.END)

    async def aclose(self) -> None:
        self._channel.send(frames.CLOSE)
        self._channel.release()
