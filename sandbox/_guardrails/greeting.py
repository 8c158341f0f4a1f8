"""Reads the first bytes that a client sends into a tunnel, to see which host they ask the server for."""

import re
from collections.abc import Iterator

import anyio
from anyio.abc import ByteReceiveStream

from .reach import Refusal, Target, parse_target

MAX_GREETING_BYTES = 64 << 10
TLS_HANDSHAKE, _CLIENT_HELLO = b"\x16", 1
_SERVER_NAME, _APPLICATION_PROTOCOLS = b"\0\0", b"\0\x10"  # extensions
_NOT_TEXT = re.compile(rb"[^\t\r -~\x80-\xff]")
_BLANK_LINE = re.compile(rb"\n\r?\n")


class _Recorder:
    def __init__(self, stream: ByteReceiveStream) -> None:
        self._stream = stream
        self.data = bytearray()

    async def until_length(self, length: int) -> None:
        while len(self.data) < min(length, MAX_GREETING_BYTES):
            self.data += await self._stream.receive()
        if length > MAX_GREETING_BYTES:
            raise Refusal("its first message is too long to check.")

    async def until_match(self, pattern: re.Pattern[bytes], start: int) -> int:
        """The end of the first match from `start` on. Each pattern here matches three bytes at most."""
        while not (found := pattern.search(self.data, start, MAX_GREETING_BYTES)):
            start = max(start, len(self.data) - 2)
            await self.until_length(len(self.data) + 1)
        return found.end()


async def checked_greeting(client: ByteReceiveStream, target: Target) -> bytes:
    """The client's first bytes, unless they are TLS or HTTP and name a host other than `target`."""
    recorder = _Recorder(client)
    await recorder.until_length(1)
    try:
        if recorder.data.startswith(TLS_HANDSHAKE):
            what, names = "TLS server name", list(_server_names(await _client_hello(recorder)))
            if not names and isinstance(target.host, str) and not target.is_loopback:
                raise Refusal("its TLS greeting names no server. Have the client send the name (SNI).")
        else:
            what, names = "Host header", await _host_headers(recorder)
    except anyio.EndOfStream:
        raise Refusal("it ended inside its first message.") from None
    for name in names:
        require_same_host(what, name, target)
    return bytes(recorder.data)


async def offered_protocols(client: ByteReceiveStream) -> tuple[list[bytes], bytes]:
    """What a TLS client offers to speak (ALPN), and the bytes that were read to learn it."""
    recorder = _Recorder(client)
    protocols = []
    for rest in _extension_lists(await _client_hello(recorder), _APPLICATION_PROTOCOLS):
        while rest:
            protocol, rest = _vector(rest, 1)
            protocols.append(bytes(protocol))
    return protocols, bytes(recorder.data)


def require_same_host(what: str, untrusted: bytes, target: Target) -> None:
    claimed = parse_target(untrusted.decode("latin-1"), target.port)
    if claimed.is_loopback and target.is_loopback:
        claimed = claimed._replace(host=target.host)  # `localhost` and 127.0.0.1 are one port inside
    if claimed != target:
        raise Refusal(f"its {what} is {claimed.authority(target.port)}, another host. Connect to that host by name.")


async def _client_hello(recorder: _Recorder) -> bytes:
    """The first handshake message, which may be spread over any number of records."""
    message, place = bytearray(), 0
    while len(message) < (length := 4 + int.from_bytes(message[1:4])):
        await recorder.until_length(place + 5)
        if not recorder.data.startswith(TLS_HANDSHAKE, place):
            raise _malformed()
        end = place + 5 + int.from_bytes(recorder.data[place + 3 : place + 5])
        await recorder.until_length(end)
        message += recorder.data[place + 5 : end]
        place = end
    if message[0] != _CLIENT_HELLO:
        raise _malformed()
    return bytes(message[4:length])


def _server_names(hello: bytes) -> Iterator[bytes]:
    for names in _extension_lists(hello, _SERVER_NAME):
        while names:
            name, names = _vector(names[1:], 2)
            yield bytes(name)


def _extension_lists(hello: bytes, wanted: bytes) -> Iterator[memoryview]:
    """The list in each extension of one kind."""
    rest = memoryview(hello)[34:]  # the version and the random bytes
    for width in (1, 2, 1):  # the session, the cipher suites and the compression methods
        _, rest = _vector(rest, width)
    extensions = _vector(rest, 2)[0] if rest else rest
    while extensions:
        kind, (content, extensions) = extensions[:2], _vector(extensions[2:], 2)
        if kind == wanted:
            yield _vector(content, 2)[0]


def _vector(data: memoryview, width: int) -> tuple[memoryview, memoryview]:
    """A field that starts with its length, and what follows it."""
    end = width + int.from_bytes(data[:width])
    if end > len(data):
        raise _malformed()
    return data[width:end], data[end:]


def _malformed() -> Refusal:
    return Refusal("its TLS greeting is malformed.")


async def _host_headers(recorder: _Recorder) -> list[bytes]:
    """None for another protocol, which shows itself by its first line or its first byte that is not text."""
    if not recorder.data[:1].isalpha():
        return []
    line_end = await recorder.until_match(_NOT_TEXT, 0)
    if not re.search(rb" HTTP/1\.\d\r?\n", recorder.data[:line_end]):
        return []
    head = bytes(recorder.data[: await recorder.until_match(_BLANK_LINE, line_end - 1)])
    fields = (line.partition(b":") for line in head.splitlines())
    return [value.strip() for name, _, value in fields if name.strip().lower() == b"host"]
