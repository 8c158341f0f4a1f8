"""Filters that take secrets out of a body as it streams. `responses.py` chooses among them.

They do no I/O. A `coding` is zlib's `wbits` for a compression, as in `CODINGS`.
"""

import zlib
from collections.abc import Iterator
from typing import Protocol

from .redaction import Redactor
from .targets import Refusal

# This bounds a message that must be held whole. gRPC's own default limit is an eighth of it.
MAX_MESSAGE_BYTES = 32 << 20
_MAX_PIECE_BYTES = 256 << 10

_GZIP = 16 + zlib.MAX_WBITS
CODINGS = {b"gzip": _GZIP, b"x-gzip": _GZIP, b"deflate": zlib.MAX_WBITS}

# A gRPC message starts with one byte of flags and four of length.
_GRPC_PREFIX_BYTES = 5
_GRPC_COMPRESSED_FLAG = 0x01


class Filter(Protocol):
    def feed(self, data: bytes) -> Iterator[bytes]:
        """What may be sent on now, in pieces that each took little work.

        An empty piece only gives the caller a chance to let other tasks run.
        """

    def finish(self) -> bytes:
        """What was held back. Call it when the body has ended."""


class SecretFound(Refusal):
    """A body that cannot be rewritten holds a secret."""

    def __init__(self) -> None:
        reason = "its answer holds the secret in a long compressed body, which was cut off before it."
        super().__init__(reason, 502)


def message_too_long() -> Refusal:
    limit = f"{MAX_MESSAGE_BYTES >> 20} MiB"
    return Refusal(f"it sent a message of over {limit}, too long to search for the secret.", 502)


def _damaged() -> Refusal:
    reason = "its compressed answer is damaged or partial, and cannot be searched for the secret."
    return Refusal(reason, 502)


class RedactingFilter:
    """For a body that is not compressed."""

    def __init__(self, redactor: Redactor) -> None:
        self._stream = redactor.stream()

    def feed(self, data: bytes) -> Iterator[bytes]:
        yield self._stream.feed(data)

    def finish(self) -> bytes:
        return self._stream.flush()


class _Decompressor:
    """Yields small pieces, since a server can make a kilobyte stand for a megabyte."""

    def __init__(self, coding: int) -> None:
        self._coding = coding
        self._member = zlib.decompressobj(coding)
        self._has_begun = False

    def feed(self, data: bytes) -> Iterator[bytes]:
        if data:
            self._has_begun = True
        may_have_more_output = False
        while data or may_have_more_output:
            if self._member.eof:
                # gzip allows several members in a row, and a secret may be in any of them.
                self._member = zlib.decompressobj(self._coding)
            try:
                piece = self._member.decompress(data, _MAX_PIECE_BYTES)
            except zlib.error:
                raise _damaged() from None
            if self._member.eof:
                data = self._member.unused_data
                may_have_more_output = False
            else:
                data = self._member.unconsumed_tail
                may_have_more_output = len(piece) == _MAX_PIECE_BYTES
            yield piece

    def require_complete(self) -> None:
        if self._has_begun and not self._member.eof:
            raise _damaged()


class RecompressingFilter:
    """Decompresses a body, passes it through another filter, and compresses it again."""

    def __init__(self, plain_filter: Filter, coding: int) -> None:
        self._plain_filter = plain_filter
        self._decompressor = _Decompressor(coding)
        self._compressor = zlib.compressobj(zlib.Z_BEST_SPEED, wbits=coding)

    def feed(self, data: bytes) -> Iterator[bytes]:
        for plain in self._decompressor.feed(data):
            for piece in self._plain_filter.feed(plain):
                yield self._compressor.compress(piece)
        # The client may be waiting for this part, as with server-sent events.
        yield self._compressor.flush(zlib.Z_SYNC_FLUSH)

    def finish(self) -> bytes:
        self._decompressor.require_complete()
        last = self._compressor.compress(self._plain_filter.finish())
        return last + self._compressor.flush()


class InspectingFilter:
    """Passes compressed bytes unchanged, once what they stand for is known to be no part of a secret.

    Raises `SecretFound` otherwise.
    """

    def __init__(self, redactor: Redactor, coding: int) -> None:
        self._decompressor = _Decompressor(coding)
        self._stream = redactor.stream()
        self._held = bytearray()

    def feed(self, data: bytes) -> Iterator[bytes]:
        self._held += data
        for plain in self._decompressor.feed(data):
            self._stream.feed(plain)
            yield b""
        # A body that keeps ending in what could start a secret would otherwise be held whole.
        if self._stream.has_found_a_secret or len(self._held) > MAX_MESSAGE_BYTES:
            raise SecretFound
        if not self._stream.is_holding_back:
            yield bytes(self._held)
            self._held.clear()

    def finish(self) -> bytes:
        self._decompressor.require_complete()
        self._stream.flush()
        if self._stream.has_found_a_secret:
            raise SecretFound
        return bytes(self._held)


class GrpcFilter:
    """For gRPC's messages. Their fields have lengths too, so the redactor must keep lengths.

    Nothing is held back past the end of a message, since the client may have to reply before more
    comes. A compressed message is sent on plain. It is held whole, because its length goes first.
    """

    def __init__(self, same_length: Redactor, coding: int | None) -> None:
        self._stream = same_length.stream()
        self._coding = coding
        # These describe the current message.
        self._prefix = b""
        self._remaining_bytes = 0
        self._decompressor: _Decompressor | None = None
        self._decompressed = bytearray()

    @property
    def _has_whole_prefix(self) -> bool:
        return len(self._prefix) == _GRPC_PREFIX_BYTES

    def feed(self, data: bytes) -> Iterator[bytes]:
        position = 0
        while position < len(data):
            if self._has_whole_prefix:
                piece = data[position : position + self._remaining_bytes]
                self._remaining_bytes -= len(piece)
                yield from self._feed_content(piece)
            else:
                missing = _GRPC_PREFIX_BYTES - len(self._prefix)
                piece = data[position : position + missing]
                self._prefix += piece
                if self._has_whole_prefix:
                    yield self._begin_message()
            position += len(piece)
            if self._has_whole_prefix and self._remaining_bytes == 0:
                yield self._end_message()

    def finish(self) -> bytes:
        if self._prefix:
            raise Refusal("its answer ended inside a message.", 502)
        return b""

    def _begin_message(self) -> bytes:
        flags = self._prefix[0]
        self._remaining_bytes = int.from_bytes(self._prefix[1:])
        if not flags & _GRPC_COMPRESSED_FLAG:
            return self._prefix
        if self._coding is None:
            raise _damaged()
        self._decompressor = _Decompressor(self._coding)
        return b""

    def _feed_content(self, piece: bytes) -> Iterator[bytes]:
        if self._decompressor is None:
            yield self._stream.feed(piece)
            return
        for plain in self._decompressor.feed(piece):
            self._decompressed += self._stream.feed(plain)
            if len(self._decompressed) > MAX_MESSAGE_BYTES:
                raise message_too_long()
            yield b""

    def _end_message(self) -> bytes:
        unsent = self._stream.flush()
        if self._decompressor is not None:
            self._decompressor.require_complete()
            message = bytes(self._decompressed) + unsent
            flags = self._prefix[0] & ~_GRPC_COMPRESSED_FLAG
            unsent = bytes([flags]) + len(message).to_bytes(4) + message
        self._prefix = b""
        self._decompressor = None
        self._decompressed.clear()
        return unsent
