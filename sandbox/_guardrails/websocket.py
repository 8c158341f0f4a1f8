"""Takes secrets out of what a server sends on a WebSocket (RFC 6455).

A secret may be split between the frames of a message. So each message is collected, and is sent on
in one frame.
"""

from collections.abc import Iterator

from .body_filters import MAX_MESSAGE_BYTES, message_too_long
from .responses import ResponseRedactor
from .targets import Refusal

_SHORT_HEADER_BYTES = 2

# The bits of a frame's first byte.
_FINAL_BIT = 0x80
_EXTENSION_BITS = 0x70
_CONTROL_BIT = 0x08
_OPCODE_BITS = 0x0F
_NO_OPCODE = 0  # A frame that continues a message has none.
_TEXT_OPCODE = 1

# The bits of its second byte. Two lengths mean that the true length follows in further bytes.
_MASK_BIT = 0x80
_LENGTH_BITS = 0x7F
_LENGTH_IN_2_BYTES = 126
_LENGTH_IN_8_BYTES = 127
_FURTHER_LENGTH_BYTES = {_LENGTH_IN_2_BYTES: 2, _LENGTH_IN_8_BYTES: 8}


class WebSocketFilter:
    def __init__(self, redactor: ResponseRedactor) -> None:
        self._redactor = redactor
        self._unread = bytearray()
        self._message = bytearray()
        self._opcode = _NO_OPCODE

    def feed(self, data: bytes) -> Iterator[bytes]:
        self._unread += data
        while frame := self._take_frame():
            first_byte, payload = frame
            if first_byte & _CONTROL_BIT:
                # A control frame may come between the frames of a message, and must stay short.
                yield _encode_frame(first_byte, self._redactor.same_length.data(payload))
                continue
            if self._opcode == _NO_OPCODE:
                self._opcode = first_byte & _OPCODE_BITS
            self._message += payload
            if first_byte & _FINAL_BIT:
                yield self._take_message()

    def finish(self) -> bytes:
        """An unfinished message is dropped, since it may end in a part of a secret."""
        return b""

    def _take_message(self) -> bytes:
        if self._opcode == _TEXT_OPCODE:
            payload = self._redactor.any_length.data(bytes(self._message))
        else:
            # A binary message may have lengths inside it.
            payload = self._redactor.same_length.data(bytes(self._message))
        frame = _encode_frame(_FINAL_BIT | self._opcode, payload)
        self._opcode = _NO_OPCODE
        self._message.clear()
        return frame

    def _take_frame(self) -> tuple[int, bytes] | None:
        """The next frame's first byte and its payload, or None until all of it has come."""
        if len(self._unread) < _SHORT_HEADER_BYTES:
            return None
        first_byte, second_byte = self._unread[:_SHORT_HEADER_BYTES]
        if first_byte & _EXTENSION_BITS or second_byte & _MASK_BIT:
            raise Refusal("its WebSocket frames are encoded, and cannot be searched for the secret.", 502)

        length = second_byte & _LENGTH_BITS
        payload_start = _SHORT_HEADER_BYTES
        if length in _FURTHER_LENGTH_BYTES:
            payload_start += _FURTHER_LENGTH_BYTES[length]
            if len(self._unread) < payload_start:
                return None
            length = int.from_bytes(self._unread[_SHORT_HEADER_BYTES:payload_start])
        # This comes before the wait for the payload, so that it bounds `_unread` too.
        if len(self._message) + length > MAX_MESSAGE_BYTES:
            raise message_too_long()

        frame_end = payload_start + length
        if len(self._unread) < frame_end:
            return None
        payload = bytes(self._unread[payload_start:frame_end])
        del self._unread[:frame_end]
        return first_byte, payload


def _encode_frame(first_byte: int, payload: bytes) -> bytes:
    length = len(payload)
    if length < _LENGTH_IN_2_BYTES:
        header = bytes([first_byte, length])
    elif length <= 0xFFFF:
        header = bytes([first_byte, _LENGTH_IN_2_BYTES]) + length.to_bytes(2)
    else:
        header = bytes([first_byte, _LENGTH_IN_8_BYTES]) + length.to_bytes(8)
    return header + payload
