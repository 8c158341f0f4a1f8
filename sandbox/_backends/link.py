"""The host's end of the stream to the supervisor, which this package calls the link.

Whatever arrives on it is untrusted, since a command may have taken the supervisor over. Every frame and
every queue has a bound. Any breach of the protocol fails the link for good, which closes the stream and so
ends the sandbox.

While a command runs, the host sends a heartbeat. When that stops, as under Ctrl-Z, the supervisor stops all
commands. Each beat says for how long the host was suspended, and both sides postpone their deadlines by that.
"""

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
from typing import Any, NamedTuple

import anyio

from .._base.concurrency import Signal
from .._base.errors import BackendError
from .._supervisor import frames
from .heartbeat import heartbeat

MARSHAL_VERSION = 4  # It is fixed, since a container may run the supervisor on another Python than ours.
_DOCKER_HEADER = struct.Struct("!BxxBI")  # Which of the container's outputs follows, and its length.
_DOCKER_STDOUT = 1
_MAX_DOCKER_FRAME = 16 << 20
_READ_BYTES = frames.CHUNK - 1024  # Just under the size at which malloc turns to the slower mmap.
_MAX_UNSENT = 256 << 20  # Far more than the windows of all channels.
# Connections that the supervisor has forgotten may still be winding down here, so there is room to spare.
_MAX_CHANNELS = 16 * frames.MAX_CONNECTIONS
_MAX_DIAGNOSTICS = 2000
_MAX_KEPT_BYTES = 16 << 20  # Far more than the labels of all jobs.
ANSWER_SECONDS = 30  # An honest supervisor answers at once, unless the machine is overloaded.
_IDLE_SECONDS = 30  # The heartbeat outlasts a command, so that the next need not start its thread.
_DATA_KINDS = (frames.DATA, frames.STDERR)
# The other kinds that the supervisor may send on a channel, each with the exact size of its payload.
_PAYLOAD_SIZES = {
    frames.EXIT: frames.PAIR.size,
    frames.GONE: frames.PAIR.size,
    frames.USAGE: frames.USED.size,
    frames.END: 0,
    frames.CLOSE: 0,
    frames.ACCEPT: 0,
}
# The most that an honest supervisor sends ahead: its window, and what is left in two pipes at the exit,
# each of which it may overshoot by a frame.
_MAX_UNREAD = frames.WINDOW + 2 * (frames.LAST_OUTPUT + 2 * frames.CHUNK)
# A frame with no data counts as this much, and for good, so that a flood of them reaches the bound too.
_COST_WITHOUT_DATA = frames.CHUNK // 16
# Data is added to a queued piece below this size, since tiny pieces would cost far more memory than they count.
_MERGE_BELOW_BYTES = 4096
_CREDIT_BATCH_BYTES = frames.WINDOW // 4


class Ending(NamedTuple):
    """What a backend can tell of why its sandbox has gone."""

    reason: str = ""
    out_of_memory: bool = False


class Channel:
    def __init__(self, link: "Link", number: int) -> None:
        self.link = link
        self.number = number
        self.changed = Signal()
        self.closed = False  # The other side takes no more data.
        self.listener: Callable[[], None] | None = None  # It hears of each frame at once, with no task between.
        self._inbox: deque[tuple[int, bytes]] = deque()
        self._unread = 0
        self._consumed = 0  # Bytes that were read, and for which the supervisor has no credit yet.
        self._credit = frames.WINDOW

    def send(self, kind: int, payload: bytes = b"") -> None:
        self.link.send(kind, self.number, payload)

    def deliver(self, kind: int, payload: bytes) -> None:
        """Take a frame from the supervisor. Raises ValueError or struct.error if it breaks the protocol."""
        if kind == frames.CREDIT:
            (granted,) = frames.NUMBER.unpack(payload)
            # Credit beyond the window would let the supervisor make the host queue any amount.
            self._credit = min(self._credit + max(granted, 0), frames.WINDOW)
        else:
            self._enqueue(kind, payload)
        if self.listener:
            self.listener()
        self.changed.notify()

    def _enqueue(self, kind: int, payload: bytes) -> None:
        is_data = kind in _DATA_KINDS
        if is_data and payload:
            self._unread += len(payload)
        else:
            self._unread += _COST_WITHOUT_DATA
        is_well_formed = is_data or len(payload) == _PAYLOAD_SIZES.get(kind)
        if self._unread > _MAX_UNREAD or not is_well_formed:
            raise ValueError("a frame that was not asked for")

        if kind in (frames.EXIT, frames.CLOSE):
            self.closed = True
        if is_data and self._inbox:
            last_kind, last_payload = self._inbox[-1]
            if last_kind == kind and len(last_payload) < _MERGE_BELOW_BYTES:
                self._inbox[-1] = (kind, last_payload + payload)
                return
        self._inbox.append((kind, payload))

    async def receive(self) -> tuple[int, bytes]:
        """The next frame. Raises the link's failure once all that came before it has been read."""
        while (frame := self.receive_now()) is None:
            self.link.raise_if_failed()
            await self.changed.wait()
        return frame

    def receive_now(self) -> tuple[int, bytes] | None:
        """The next frame, if one has arrived."""
        if not self._inbox:
            return None
        kind, payload = self._inbox.popleft()
        if kind in _DATA_KINDS:
            self._unread -= len(payload)
            self._consumed += len(payload)
            if self._consumed >= _CREDIT_BATCH_BYTES:
                self.send(frames.CREDIT, frames.NUMBER.pack(self._consumed))
                self._consumed = 0
        return kind, payload

    async def write(self, data: bytes) -> bool:
        """Send all of it, as credit arrives. Returns False if the other side stopped taking data."""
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
        """Send what the other side has room for, and return how much that was."""
        piece = data[: min(self._credit, frames.CHUNK)]
        if piece:
            self._credit -= len(piece)
            self.send(frames.DATA, bytes(piece))
        return len(piece)

    def release(self) -> None:
        """Forget the channel. Frames that still arrive for it are dropped."""
        self.link.channels.pop(self.number, None)


class Link:
    def __init__(self, stream: socket.socket, *, multiplexed: bool, beats: bool = True) -> None:
        """A `multiplexed` stream carries the container's stdout and stderr in Docker's own frames.

        Without `beats` there is no heartbeat, for a sandbox that has nothing of the host's to be watched.
        """
        self.beats = beats
        stream.setblocking(False)
        self._stream = stream
        self._docker_decoder = frames.Decoder(_MAX_DOCKER_FRAME, _DOCKER_HEADER) if multiplexed else None
        self._decoder = frames.Decoder(frames.CHUNK)
        self._numbers = itertools.count(1)
        self._has_unsent = Signal()
        # It is shielded, since a cancelled call still needs to hear that its command is dead.
        self._scope = anyio.CancelScope(shield=True)
        self._finished = anyio.Event()

        # The heartbeat's thread shares the stream and these three, under the lock.
        self._send_lock = threading.RLock()
        self._unsent = bytearray()
        self._last_beat = 0.0  # Or the start of the latest command.
        self._suspended_seconds = 0.0  # By this much, the deadlines in `alive` have yet to be postponed.

        self.channels: dict[int, Channel] = {}
        self.accepted: deque[Channel] = deque()  # Connections from inside that await the proxy.
        # The commands that still have a process, each with the host's own deadline for it.
        self.alive: dict[int, float] = {}
        self.became_busy = Signal()
        self.changed = Signal()
        self.background_flags = 0  # Why the supervisor ended processes that had outlived their command.
        self.ready_payload: bytes | None = None  # None until the supervisor is ready.

        self.kept: dict[int, bytes] = {}  # The labels that an earlier host gave its channels.
        self._kept_bytes = 0
        self.paused_since: float | None = None

        self.failure: BackendError | None = None
        self.ended_by_itself = False  # The other side closed the stream first.
        self.diagnostics = b""  # The end of a container's standard error.
        self.ending = Ending()

    def open(self, kind: int, request: Any, seconds: float | None = None) -> Channel:
        """Send a request on a new channel. `seconds` is a command's timeout."""
        self.raise_if_failed()
        channel = Channel(self, next(self._numbers))
        self.channels[channel.number] = channel
        is_command = kind == frames.SPAWN  # A service has no deadline, and needs no heartbeat.
        if is_command:
            self._settle_suspension()
        self.send(kind, channel.number, marshal.dumps(request, MARSHAL_VERSION))
        if is_command:
            self.alive[channel.number] = math.inf if seconds is None else time.monotonic() + seconds
            self.became_busy.notify()
            if self.beats:
                heartbeat.add(self._beat)
        return channel

    def open_exec_channel(self) -> Channel:
        """Call it before the supervisor gets its settings, since it may report at once."""
        channel = Channel(self, frames.EXEC_CHANNEL)
        self.channels[channel.number] = channel
        return channel

    def _settle_suspension(self) -> None:
        """A suspension that has just ended postpones the deadlines of earlier commands, but not a new one's."""
        with self._send_lock:
            self._beat()
            self._last_beat = time.monotonic()
        self._postpone_deadlines()

    def _beat(self) -> bool:
        """It may be called from any thread. Returns whether further beats are wanted."""
        with self._send_lock:
            since_last_beat = time.monotonic() - self._last_beat
            if self.failure is not None or not self.beats:
                return False
            if not self.alive:
                return since_last_beat < _IDLE_SECONDS
            # Commands ran on until the supervisor noticed the silence.
            suspended = max(since_last_beat - frames.SILENCE_SECONDS, 0)
            self._last_beat += since_last_beat
            self._suspended_seconds += suspended
            # Any frame shows that the host runs, so an empty beat need not queue behind others.
            if suspended or not self._unsent:
                self._unsent += frames.encode(frames.BEAT, 0, frames.NUMBER.pack(int(suspended * 1e9)))
            self._write_some()
            return True

    def _postpone_deadlines(self) -> None:
        """By our own measure of the suspension, since the supervisor's word could keep a command alive for ever."""
        with self._send_lock:
            seconds = self._suspended_seconds
            self._suspended_seconds = 0.0
        if seconds:
            for number in self.alive:
                self.alive[number] += seconds

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """All commands are stopped during the block."""
        channel = self.open(frames.PAUSE, None)
        try:
            await _answer_on(channel)
            yield
        finally:
            channel.send(frames.CLOSE)
            channel.release()

    async def pause(self) -> None:
        """Stop all commands until `resume`, which a later host may call."""
        if self.paused_since is not None:
            return
        self.paused_since = time.monotonic()
        channel = self.channels[frames.LASTING_PAUSE] = Channel(self, frames.LASTING_PAUSE)
        channel.send(frames.PAUSE)
        try:
            await _answer_on(channel)
        finally:
            channel.release()

    def resume(self) -> None:
        if self.paused_since is None:
            return
        for number in self.alive:
            self.alive[number] += time.monotonic() - self.paused_since
        self.paused_since = None
        self.send(frames.CLOSE, frames.LASTING_PAUSE)

    def send(self, kind: int, channel: int, payload: bytes = b"") -> None:
        """It never waits, so that a kill can be sent from anywhere. On a failed link it does nothing."""
        if self.failure is not None:
            return
        with self._send_lock:
            if self.alive and time.monotonic() - self._last_beat > frames.SILENCE_SECONDS:
                # Any frame lets stopped commands go on, so their deadlines must be postponed first.
                self._beat()
            self._unsent += frames.encode(kind, channel, payload)
        self._flush()

    def fail(self, failure: BackendError) -> None:
        """End the link, and wake all who wait on it. Only the first failure is kept."""
        if self.failure is not None:
            return
        self.failure = failure
        self._scope.cancel()
        self.changed.notify()
        for channel in self.channels.values():
            channel.changed.notify()

    def raise_if_failed(self) -> None:
        if self.failure is not None:
            # Each caller gets a copy, since one exception must not be raised in several tasks.
            raise BackendError(str(self.failure), code=self.failure.code)

    async def run(self, services: Sequence[Callable[[], Coroutine[Any, Any, None]]] = ()) -> None:
        """Carry frames, and run `services`, until the link has failed."""
        try:
            with self._scope:
                async with anyio.create_task_group() as tasks:
                    for service in (self._send_backlog, *services):
                        tasks.start_soon(service)
                    while True:
                        await anyio.wait_readable(self._stream)
                        self._read_some()
        finally:
            self.fail(BackendError("The event loop is shutting down."))
            with self._send_lock:
                self._stream.close()  # This tells the supervisor to end everything.
            self._finished.set()

    async def close(self) -> None:
        self.fail(BackendError("The sandbox was closed.", code="closed"))
        await self._finished.wait()

    def _write_some(self) -> None:
        with self._send_lock:
            try:
                sent = self._stream.send(self._unsent)
            except BlockingIOError:
                return
            except OSError:
                self._unsent.clear()  # The stream is broken, which the next read reports.
                return
            del self._unsent[:sent]

    def _flush(self) -> None:
        self._write_some()
        if len(self._unsent) > _MAX_UNSENT:
            self.fail(BackendError("The supervisor has stopped reading."))
        elif self._unsent:
            self._has_unsent.notify()

    async def _send_backlog(self) -> None:
        while True:
            if self._unsent:
                await anyio.wait_writable(self._stream)
                self._flush()
            else:
                await self._has_unsent.wait()

    def turn(self, seconds: float) -> None:
        """Carry frames once, for blocking code that was called on the event loop, and so keeps `run` from it."""
        events = select.POLLIN
        if self._unsent:
            events |= select.POLLOUT
        poller = select.poll()
        poller.register(self._stream, events)
        poller.poll(seconds * 1000)
        self._flush()
        self._read_some()

    def _read_some(self) -> None:
        try:
            data = self._stream.recv(_READ_BYTES)
            if not data:
                raise ConnectionResetError
            if self._docker_decoder is None:
                self._decode(data)
            else:
                self._demultiplex(self._docker_decoder, data)
        except BlockingIOError:
            pass
        except (ValueError, struct.error) as error:
            self.fail(BackendError(f"The supervisor broke the protocol ({error})."))
        except OSError:
            self.ended_by_itself = self.failure is None
            self.fail(BackendError("The sandbox ended unexpectedly."))

    def _demultiplex(self, docker_decoder: frames.Decoder, data: bytes) -> None:
        for output, _, piece in docker_decoder.feed(data):
            if output == _DOCKER_STDOUT:
                self._decode(piece)
            else:
                self.diagnostics = (self.diagnostics + piece)[-_MAX_DIAGNOSTICS:]

    def _decode(self, data: bytes) -> None:
        for kind, number, payload in self._decoder.feed(data):
            self._dispatch(kind, number, payload)

    def _dispatch(self, kind: int, number: int, payload: bytes) -> None:
        if kind == frames.READY and self.ready_payload is None:
            self.ready_payload = payload
            self.changed.notify()
        elif kind == frames.KEPT and self.ready_payload is None:
            self._note_kept(number, payload)
        elif kind == frames.REPLACED:
            self.fail(BackendError("Another program has taken the sandbox over.", code="taken_over"))
        elif kind == frames.BEAT:
            self._postpone_deadlines()
        elif kind == frames.ACCEPT and number >= frames.FIRST_INBOUND_CHANNEL:
            self._accept(number)
        else:
            if kind in (frames.EXIT, frames.GONE):
                self._note_exit(kind, number, payload)
            if channel := self.channels.get(number):
                channel.deliver(kind, payload)

    def _note_kept(self, number: int, label: bytes) -> None:
        """The supervisor names the channels in ascending order."""
        self._kept_bytes += len(label) + frames.HEADER.size
        if self._kept_bytes > _MAX_KEPT_BYTES or len(self.channels) > _MAX_CHANNELS:
            raise ValueError("too many kept commands")
        self.kept[number] = label
        if number == frames.LASTING_PAUSE:
            self.paused_since = time.monotonic()
        if 0 < number < frames.FIRST_RESERVED_CHANNEL:
            self._numbers = itertools.count(number + 1)
            if label:
                self.channels[number] = Channel(self, number)
                self.alive[number] = math.inf  # Its deadline is known only to the supervisor.
                self.became_busy.notify()

    def _accept(self, number: int) -> None:
        if number in self.channels or len(self.channels) > _MAX_CHANNELS:
            raise ValueError("too many connections")
        channel = Channel(self, number)
        self.channels[number] = channel
        self.accepted.append(channel)
        self.changed.notify()

    def _note_exit(self, kind: int, number: int, payload: bytes) -> None:
        """Keep `alive` up to date, even if the command's channel has been released."""
        _, flags = frames.PAIR.unpack(payload)
        if kind == frames.GONE:
            self.background_flags |= flags
        if kind == frames.EXIT and flags & frames.LINGERING:
            # What a command leaves in the background has no deadline.
            if number in self.alive:
                self.alive[number] = math.inf
        else:
            self.alive.pop(number, None)
            self.changed.notify()


async def _answer_on(channel: Channel) -> None:
    with anyio.move_on_after(ANSWER_SECONDS) as waiting:
        await channel.receive()
    if waiting.cancelled_caught:
        raise BackendError("The supervisor does not answer.")
