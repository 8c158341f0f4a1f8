"""The messages of the ssh agent protocol, and the data types in them (RFC 4251)."""

import struct

from anyio.abc import ByteSendStream
from anyio.streams.buffered import BufferedByteReceiveStream

FAILURE = b"\x05"
SUCCESS = b"\x06"
LIST_KEYS = b"\x0b"
KEYS = b"\x0c"
SIGN = b"\x0d"
SIGNATURE = b"\x0e"
EXTENSION = b"\x1b"
SESSION_BIND = b"session-bind@openssh.com"

_UINT32 = struct.Struct("!I")


class MalformedError(ValueError):
    """The bytes do not have the form that was expected."""


class Reader:
    """Takes values from the front of untrusted bytes. Each method may raise `MalformedError`."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._position = 0

    def take(self, count: int) -> bytes:
        end = self._position + count
        if end > len(self._data):
            raise MalformedError
        taken = self._data[self._position : end]
        self._position = end
        return taken

    def number(self) -> int:
        return int.from_bytes(self.take(_UINT32.size))

    def string(self) -> bytes:
        return self.take(self.number())

    def expect_end(self) -> None:
        if self._position != len(self._data):
            raise MalformedError


def number(value: int) -> bytes:
    return _UINT32.pack(value)


def strings(*values: bytes) -> bytes:
    return b"".join(number(len(value)) + value for value in values)


async def receive_message(stream: BufferedByteReceiveStream, max_bytes: int) -> bytes:
    """Raises `MalformedError` for a longer message, and `anyio.IncompleteRead` at the stream's end."""
    length = int.from_bytes(await stream.receive_exactly(_UINT32.size))
    if not 0 < length <= max_bytes:
        raise MalformedError
    return await stream.receive_exactly(length)


async def send_message(stream: ByteSendStream, message: bytes) -> None:
    await stream.send(strings(message))
