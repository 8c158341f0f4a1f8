"""Takes secrets out of a host's answers, so that a host that echoes one does not hand it to the sandbox.

Putting the placeholder in a value's place changes the length of a body, and a length may have been announced. So:

- A short body of known length is collected, and gets a new length. One without a secret passes byte for byte.
- A body of unknown length is rewritten as it streams. Only what could be the start of a secret waits.
- A long body, or a range of one, keeps its length: the placeholder is cut or padded to fit. If it is compressed,
  nothing can be made to fit, and it is broken off before the secret.
- gRPC and its relatives have lengths inside the body, and are read message by message.

What cannot be searched does not pass. Requests are therefore made to ask only for what can be.
"""

import zlib
from collections.abc import Iterator, Mapping
from typing import Protocol

import anyio

from .reach import Headers, Refusal
from .redaction import Redactor
from .secrets import placeholder

# A shorter value is a stand-in such as "dummy" or "ollama". Replacing that word would damage ordinary answers.
SHORTEST_SECRET = 8
MAX_MESSAGE_BYTES = 32 << 20  # of one that must be held whole; gRPC's own default is an eighth of this
_MAX_COLLECTED_BYTES = 1 << 20
_PIECE_BYTES = 256 << 10
_GZIP, _ZLIB = 16 + zlib.MAX_WBITS, zlib.MAX_WBITS
_CODINGS = {b"gzip": _GZIP, b"x-gzip": _GZIP, b"deflate": _ZLIB}
_OFFERS = (b"accept-encoding", b"grpc-accept-encoding", b"connect-accept-encoding")
_ENVELOPED_TYPES = {b"application/grpc", b"application/grpc-web", b"application/connect"}
_ENVELOPE_BYTES, _IS_COMPRESSED = 5, 1  # a byte of flags, and four of length


class Source(Protocol):
    async def read(self) -> bytes:
        """The next piece of a body, or nothing at its end."""


class Sink(Protocol):
    async def start(self, headers: Headers) -> None: ...

    async def write(self, data: bytes) -> None: ...


class Filter(Protocol):
    def feed(self, data: bytes) -> Iterator[bytes]:
        """What may go on now, in pieces that each took little work. Some are empty."""

    def finish(self) -> bytes: ...


def asking_for_searchable(headers: Headers) -> Headers:
    """A request's headers, without its offers of compression that could not be searched."""
    kept = []
    for key, value in headers:
        if key.lower() == b"sec-websocket-extensions":
            continue
        if key.lower() in _OFFERS:
            offers = [each.strip() for each in value.lower().split(b",")]
            known = [each for each in offers if each.partition(b";")[0].strip() in (b"gzip", b"identity")]
            value = b",".join(known) or b"identity"
        kept.append((key, value))
    return kept


class Echoes:
    """The secrets that one host has been sent, by name."""

    def __init__(self, values: Mapping[str, str]) -> None:
        long_enough = {name: value for name, value in values.items() if len(value) >= SHORTEST_SECRET}
        self.whole = Redactor(long_enough, replacement=_whole_placeholder)
        self.fitted = Redactor(long_enough, replacement=_fitted_placeholder)

    def headers(self, headers: Headers) -> Headers:
        return [(self.whole.data(key), self.whole.data(value)) for key, value in headers]

    async def pass_on(self, status: int, headers: Headers, source: Source, sink: Sink) -> None:
        """An answer that has a body. The caller ends it."""
        headers = self.headers(headers)
        length = _announced_length(headers)
        if not self.whole or length == 0:
            await sink.start(headers)
            while data := await source.read():
                await sink.write(data)
            return

        coding = _coding(headers, b"content-encoding")
        is_short = length is not None and length <= _MAX_COLLECTED_BYTES and status != 206
        keeps_length = status == 206 or (length is not None and not is_short)
        body: Filter
        if _is_enveloped(headers):
            body = _Envelopes(self.fitted, _coding(headers, b"grpc-encoding", b"connect-content-encoding"))
            headers = _without_length(headers)
            is_short = keeps_length = False
        else:
            body = Replacing(self.fitted if keeps_length else self.whole)
        if coding is not None:
            body = _Inspecting(self.whole, coding) if keeps_length else _Recompressing(body, coding)

        if is_short:
            content = await self._collected(source, body, coding)
            await sink.start([*_without_length(headers), (b"content-length", b"%d" % len(content))])
            await sink.write(content)
            return
        await sink.start(headers)
        while data := await source.read():
            for piece in body.feed(data):
                await sink.write(piece)
                await anyio.lowlevel.checkpoint()
        await sink.write(body.finish())

    async def _collected(self, source: Source, rewriting: Filter, coding: int | None) -> bytes:
        content = bytearray()
        while data := await source.read():
            content += data
        if coding is not None:
            # A stored file may be served as compressed content, and a client may check its hash.
            try:
                return await _through(_Inspecting(self.whole, coding), bytes(content))
            except _Echoed:
                pass
        return await _through(rewriting, bytes(content))


async def _through(body: Filter, content: bytes) -> bytes:
    pieces = []
    for piece in body.feed(content):
        pieces.append(piece)
        await anyio.lowlevel.checkpoint()
    return b"".join([*pieces, body.finish()])


def _whole_placeholder(name: str, form: bytes) -> bytes:
    return placeholder(name).encode()


def _fitted_placeholder(name: str, form: bytes) -> bytes:
    return placeholder(name).encode().ljust(len(form), b"-")[: len(form)]


def _values(headers: Headers, *names: bytes) -> list[bytes]:
    return [value.strip().lower() for key, value in headers if key.lower() in names]


def _announced_length(headers: Headers) -> int | None:
    lengths = _values(headers, b"content-length")
    if not lengths or not lengths[0].isdigit() or _values(headers, b"transfer-encoding"):
        return None
    return int(lengths[0])


def _without_length(headers: Headers) -> Headers:
    return [(key, value) for key, value in headers if key.lower() != b"content-length"]


def _is_enveloped(headers: Headers) -> bool:
    types = (each.partition(b";")[0].partition(b"+")[0].strip() for each in _values(headers, b"content-type"))
    return not _ENVELOPED_TYPES.isdisjoint(types)


def _coding(headers: Headers, *names: bytes) -> int | None:
    """zlib's number for the compression that these headers name, or None if there is none."""
    codings = [each for each in _values(headers, *names) if each not in (b"", b"identity")]
    if not codings:
        return None
    if len(codings) > 1 or codings[0] not in _CODINGS:
        named = b", ".join(codings)[:40].decode("latin-1")
        raise Refusal(
            f"its answer is compressed as {named!a}, which was not asked for and cannot be searched for the secret. "
            "Have the server use gzip.",
            502,
        )
    return _CODINGS[codings[0]]


class _Echoed(Refusal):
    def __init__(self) -> None:
        super().__init__("its answer holds the secret in a long compressed body, which was cut off before it.", 502)


class Replacing:
    def __init__(self, redactor: Redactor) -> None:
        self._stream = redactor.stream()

    def feed(self, data: bytes) -> Iterator[bytes]:
        yield self._stream.feed(data)

    def finish(self) -> bytes:
        return self._stream.flush()


class _Decompressing:
    """Gives small pieces, since a kilobyte can stand for a megabyte."""

    def __init__(self, coding: int) -> None:
        self._coding = coding
        self._member = zlib.decompressobj(coding)
        self._has_begun = False

    def feed(self, data: bytes) -> Iterator[bytes]:
        self._has_begun |= bool(data)
        is_full = False
        while data or is_full:
            if self._member.eof:  # gzip allows several members in a row
                self._member = zlib.decompressobj(self._coding)
            try:
                piece = self._member.decompress(data, _PIECE_BYTES)
            except zlib.error:
                raise _damaged() from None
            data = self._member.unused_data if self._member.eof else self._member.unconsumed_tail
            is_full = len(piece) == _PIECE_BYTES and not self._member.eof
            yield piece

    def finish(self) -> None:
        if self._has_begun and not self._member.eof:
            raise _damaged()


def _damaged() -> Refusal:
    return Refusal("its compressed answer is damaged or partial, and cannot be searched for the secret.", 502)


class _Recompressing:
    def __init__(self, inner: Filter, coding: int) -> None:
        self._inner = inner
        self._input = _Decompressing(coding)
        self._output = zlib.compressobj(zlib.Z_BEST_SPEED, wbits=coding)

    def feed(self, data: bytes) -> Iterator[bytes]:
        for plain in self._input.feed(data):
            for piece in self._inner.feed(plain):
                yield self._output.compress(piece)
        yield self._output.flush(zlib.Z_SYNC_FLUSH)

    def finish(self) -> bytes:
        self._input.finish()
        return self._output.compress(self._inner.finish()) + self._output.flush()


class _Inspecting:
    """Passes compressed bytes on as they are, once all that they stand for is known to be no part of a secret."""

    def __init__(self, redactor: Redactor, coding: int) -> None:
        self._input = _Decompressing(coding)
        self._stream = redactor.stream()
        self._held = bytearray()

    def feed(self, data: bytes) -> Iterator[bytes]:
        self._held += data
        for plain in self._input.feed(data):
            self._stream.feed(plain)
            yield b""
        if self._stream.has_found_a_secret or len(self._held) > MAX_MESSAGE_BYTES:
            raise _Echoed
        if not self._stream.is_holding_back:
            yield bytes(self._held)
            self._held.clear()

    def finish(self) -> bytes:
        self._input.finish()
        self._stream.flush()
        if self._stream.has_found_a_secret:
            raise _Echoed
        return bytes(self._held)


class _Envelopes:
    """gRPC's messages. Their fields have lengths too, so the placeholder must fit.

    Nothing is held back past the end of a message, since the client may have to reply before more comes.
    """

    def __init__(self, fitted: Redactor, coding: int | None) -> None:
        self._stream = fitted.stream()
        self._coding = coding
        self._envelope = b""
        self._remaining = 0
        self._decompressing: _Decompressing | None = None
        self._message = bytearray()  # a compressed one, whose plain length must be known before it is sent

    def feed(self, data: bytes) -> Iterator[bytes]:
        place = 0
        while place < len(data):
            if len(self._envelope) < _ENVELOPE_BYTES:
                piece = data[place : place + _ENVELOPE_BYTES - len(self._envelope)]
                self._envelope += piece
                if len(self._envelope) == _ENVELOPE_BYTES:
                    yield self._begin()
            else:
                piece = data[place : place + self._remaining]
                self._remaining -= len(piece)
                yield from self._content(piece)
            place += len(piece)
            if len(self._envelope) == _ENVELOPE_BYTES and not self._remaining:
                yield self._end()

    def finish(self) -> bytes:
        if self._envelope:
            raise Refusal("its answer ended inside a message.", 502)
        return b""

    def _begin(self) -> bytes:
        self._remaining = int.from_bytes(self._envelope[1:])
        if not self._envelope[0] & _IS_COMPRESSED:
            return self._envelope
        if self._coding is None:
            raise _damaged()
        self._decompressing = _Decompressing(self._coding)
        return b""

    def _content(self, piece: bytes) -> Iterator[bytes]:
        if self._decompressing is None:
            yield self._stream.feed(piece)
            return
        for plain in self._decompressing.feed(piece):
            self._message += self._stream.feed(plain)
            if len(self._message) > MAX_MESSAGE_BYTES:
                raise too_long()
            yield b""

    def _end(self) -> bytes:
        rest = self._stream.flush()
        if self._decompressing is not None:
            self._decompressing.finish()
            message = bytes(self._message) + rest
            rest = bytes([self._envelope[0] & ~_IS_COMPRESSED]) + len(message).to_bytes(4) + message
        self._envelope = b""
        self._decompressing = None
        self._message.clear()
        return rest


def too_long() -> Refusal:
    return Refusal(f"it sent a message of over {MAX_MESSAGE_BYTES >> 20} MiB, too long to search for the secret.", 502)
