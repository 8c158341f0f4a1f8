"""The host's end of one channel: a command or a connection, with flow control in both directions."""

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from .._base.concurrency import Signal
from .._supervisor import frames

if TYPE_CHECKING:
    from .link import Link

_DATA_KINDS = (frames.DATA, frames.STDERR)
# The other kinds that the supervisor may send on a channel, each with the exact size of its payload.
_PAYLOAD_SIZES = {
    frames.EXIT: frames.PAIR.size,
    frames.GONE: frames.PAIR.size,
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
