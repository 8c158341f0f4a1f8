"""Takes secrets out of responses, so that a host that echoes one does not hand it to the sandbox.

Putting the placeholder in a value's place changes the length of a body, and a length may have been
announced. So there are four cases:

- A short body of known length is collected, and gets a new length. One without a secret passes
  byte for byte.
- A body of unknown length is rewritten as it streams. Only what could start a secret waits.
- A long body, or a range of one, keeps its length: the placeholder is cut or padded to fit. If it
  is compressed, nothing can be made to fit, and it is broken off before the secret.
- gRPC and its relatives have lengths inside the body, and are read message by message.

What cannot be searched does not pass. Requests are therefore made to ask only for what can be.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress
from http import HTTPStatus
from typing import Protocol

import anyio

from .body_filters import (
    CODINGS,
    Filter,
    GrpcFilter,
    InspectingFilter,
    RecompressingFilter,
    RedactingFilter,
    SecretFound,
)
from .redaction import Redactor
from .secrets import placeholder
from .targets import Headers, Refusal

# A shorter value is a stand-in such as "dummy" or "ollama". Replacing that word would damage
# ordinary responses.
SHORTEST_SECRET = 8
_MAX_COLLECTED_BYTES = 1 << 20  # Each open connection or stream may hold this much.
_ACCEPT_ENCODING_HEADERS = (b"accept-encoding", b"grpc-accept-encoding", b"connect-accept-encoding")
_OFFERED_CODINGS = (b"gzip", b"identity")
_GRPC_TYPES = {b"application/grpc", b"application/grpc-web", b"application/connect"}


class Source(Protocol):
    """Where a response's body comes from."""

    async def read(self) -> bytes:
        """The next piece. It is empty at the end."""


class Sink(Protocol):
    """Where a response goes."""

    async def start(self, headers: Headers) -> None: ...

    async def write(self, data: bytes) -> None: ...


def offering_only_searchable_codings(headers: Headers) -> Headers:
    """A request's headers, without its offers of compression that could hide a secret from us."""
    kept = []
    for name, value in headers:
        if name.lower() == b"sec-websocket-extensions":
            continue
        if name.lower() in _ACCEPT_ENCODING_HEADERS:
            value = _searchable_offers(value)
        kept.append((name, value))
    return kept


def _searchable_offers(accept_encoding: bytes) -> bytes:
    kept = []
    for offer in accept_encoding.lower().split(b","):
        coding, _, _weight = offer.partition(b";")
        if coding.strip() in _OFFERED_CODINGS:
            kept.append(offer.strip())
    return b",".join(kept) or b"identity"


def has_body(method: bytes, status: int) -> bool:
    """The responses without one may still announce a length and a compression."""
    return method != b"HEAD" and status not in (204, 304)


class ResponseRedactor:
    """Redacts the secrets that one host has been sent.

    `any_length` puts in the whole placeholder. `same_length` cuts or pads it to the length of what
    it replaces.
    """

    def __init__(self, values: Mapping[str, str], names: Collection[str] | None = None) -> None:
        """`names` are those of `values` that go to this host. By default all do."""

        def looks_for(name: str, value: str) -> bool:
            return (names is None or name in names) and len(value) >= SHORTEST_SECRET

        if names is not None and not names:
            values = {}  # Otherwise changing secrets would have the responses of every host searched.
        self.any_length = Redactor(values, replacement=_whole_placeholder, looks_for=looks_for)
        self.same_length = Redactor(values, replacement=_same_length_placeholder, looks_for=looks_for)

    def headers(self, headers: Headers) -> Headers:
        redact = self.any_length.data
        return [(redact(name), redact(value)) for name, value in headers]

    async def pass_on(self, status: int, headers: Headers, source: Source, sink: Sink) -> None:
        """Send the head and the body of a response that has a body. The caller ends it."""
        headers = self.headers(headers)
        length = _announced_length(headers)
        has_secrets = bool(self.any_length)
        if not has_secrets or length == 0:
            await _copy(headers, source, sink)
            return

        coding = _coding(headers, b"content-encoding")
        is_range = status == HTTPStatus.PARTIAL_CONTENT
        if _is_grpc(headers):
            message_coding = _coding(headers, b"grpc-encoding", b"connect-content-encoding")
            body_filter = _under_coding(GrpcFilter(self.same_length, message_coding), coding)
            await _stream(_without_length(headers), body_filter, source, sink)
        elif is_range or (length is not None and length > _MAX_COLLECTED_BYTES):
            await _stream(headers, self._length_keeping_filter(coding), source, sink)
        elif length is None:
            await _stream(headers, self._rewriting_filter(coding), source, sink)
        else:
            body = await self._redact_whole_body(await _read_all(source), coding)
            await sink.start([*_without_length(headers), (b"content-length", b"%d" % len(body))])
            await sink.write(body)

    def _rewriting_filter(self, coding: int | None) -> Filter:
        return _under_coding(RedactingFilter(self.any_length), coding)

    def _length_keeping_filter(self, coding: int | None) -> Filter:
        if coding is None:
            return RedactingFilter(self.same_length)
        return InspectingFilter(self.any_length, coding)

    async def _redact_whole_body(self, body: bytes, coding: int | None) -> bytes:
        if coding is not None:
            # A stored file may be served as compressed content, and a client may check its hash.
            # So it is compressed anew only if it holds a secret.
            with suppress(SecretFound):
                return await _filter_whole(InspectingFilter(self.any_length, coding), body)
        return await _filter_whole(self._rewriting_filter(coding), body)


def _under_coding(plain_filter: Filter, coding: int | None) -> Filter:
    if coding is None:
        return plain_filter
    return RecompressingFilter(plain_filter, coding)


async def _copy(headers: Headers, source: Source, sink: Sink) -> None:
    await sink.start(headers)
    while data := await source.read():
        await sink.write(data)


async def _stream(headers: Headers, body_filter: Filter, source: Source, sink: Sink) -> None:
    await sink.start(headers)
    while data := await source.read():
        for piece in body_filter.feed(data):
            await sink.write(piece)
            # A little compressed input can be much work, which must not hold up the event loop.
            await anyio.lowlevel.checkpoint()
    await sink.write(body_filter.finish())


async def _read_all(source: Source) -> bytes:
    """For a body of announced length, to which h11 and h2 hold the server."""
    body = bytearray()
    while data := await source.read():
        body += data
    return bytes(body)


async def _filter_whole(body_filter: Filter, body: bytes) -> bytes:
    pieces = []
    for piece in body_filter.feed(body):
        pieces.append(piece)
        await anyio.lowlevel.checkpoint()
    pieces.append(body_filter.finish())
    return b"".join(pieces)


def _whole_placeholder(name: str, found: bytes) -> bytes:
    return placeholder(name).encode()


def _same_length_placeholder(name: str, found: bytes) -> bytes:
    padded = placeholder(name).encode().ljust(len(found), b"-")
    return padded[: len(found)]


def _header_values(headers: Headers, *names: bytes) -> list[bytes]:
    return [value.strip().lower() for name, value in headers if name.lower() in names]


def _announced_length(headers: Headers) -> int | None:
    if _header_values(headers, b"transfer-encoding"):
        return None  # It overrides a length.
    lengths = _header_values(headers, b"content-length")
    if not lengths or not lengths[0].isdigit():
        return None
    return int(lengths[0])


def _without_length(headers: Headers) -> Headers:
    return [(name, value) for name, value in headers if name.lower() != b"content-length"]


def _is_grpc(headers: Headers) -> bool:
    for content_type in _header_values(headers, b"content-type"):
        media_type, _, _parameters = content_type.partition(b";")
        base_type, _, _suffix = media_type.partition(b"+")
        if base_type.strip() in _GRPC_TYPES:
            return True
    return False


def _coding(headers: Headers, *names: bytes) -> int | None:
    """zlib's `wbits` for the compression that these headers name, or None if they name none."""
    codings = [value for value in _header_values(headers, *names) if value not in (b"", b"identity")]
    if not codings:
        return None
    if len(codings) == 1 and codings[0] in CODINGS:
        return CODINGS[codings[0]]
    named = b", ".join(codings)[:40].decode("latin-1")
    raise Refusal(
        f"its answer is compressed as {named!a}, which was not asked for "
        "and cannot be searched for the secret. Have the server use gzip.",
        502,
    )
