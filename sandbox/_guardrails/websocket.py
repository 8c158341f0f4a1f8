"""Takes secrets out of what a server sends on a WebSocket. A message may come in several frames, and goes on in one."""

from collections.abc import Iterator

from .echoes import MAX_MESSAGE_BYTES, Echoes, too_long
from .reach import Refusal

_IS_LAST, _EXTENSIONS, _IS_CONTROL, _KIND = 0x80, 0x70, 0x08, 0x0F  # of a frame's first byte
_IS_MASKED, _LENGTH = 0x80, 0x7F  # of its second
_LENGTH_BYTES = {126: 2, 127: 8}  # these two lengths say that the true one follows


class WebSocketFilter:
    def __init__(self, echoes: Echoes) -> None:
        self._echoes = echoes
        self._unread = bytearray()
        self._message = bytearray()
        self._kind = 0

    def feed(self, data: bytes) -> Iterator[bytes]:
        self._unread += data
        while frame := self._next_frame():
            first, payload = frame
            if first & _IS_CONTROL:  # it may come between a message's frames, and must stay short
                yield _frame(first, self._echoes.fitted.data(payload))
                continue
            self._kind = self._kind or first & _KIND
            self._message += payload
            if first & _IS_LAST:
                yield self._whole_message()

    def finish(self) -> bytes:
        return b""

    def _whole_message(self) -> bytes:
        # A binary message may have lengths inside it.
        redactor = self._echoes.whole if self._kind == 1 else self._echoes.fitted
        frame = _frame(_IS_LAST | self._kind, redactor.data(bytes(self._message)))
        self._kind = 0
        self._message.clear()
        return frame

    def _next_frame(self) -> tuple[int, bytes] | None:
        """Its first byte and its payload, if all of it has come."""
        if len(self._unread) < 2:
            return None
        first, second = self._unread[:2]
        if first & _EXTENSIONS or second & _IS_MASKED:
            raise Refusal("its WebSocket frames are encoded, and cannot be searched for the secret.", 502)
        length = second & _LENGTH
        start = 2 + _LENGTH_BYTES.get(length, 0)
        if len(self._unread) < start:
            return None
        if start > 2:
            length = int.from_bytes(self._unread[2:start])
        if len(self._message) + length > MAX_MESSAGE_BYTES:
            raise too_long()
        if len(self._unread) < start + length:
            return None
        payload = bytes(self._unread[start : start + length])
        del self._unread[: start + length]
        return first, payload


def _frame(first: int, payload: bytes) -> bytes:
    if len(payload) < 126:
        return bytes([first, len(payload)]) + payload
    mark = 126 if len(payload) < 1 << 16 else 127
    return bytes([first, mark]) + len(payload).to_bytes(_LENGTH_BYTES[mark]) + payload
