"""Checks that the first bytes in a tunnel ask the server for the host that the tunnel was opened to.

One address often serves many sites. A command could open a tunnel to an allowed site, and then
name another in its TLS ClientHello or its Host header. Other protocols name no host, and pass.
"""

import re
from collections.abc import Iterator

import anyio
from anyio.abc import ByteReceiveStream

from .targets import Refusal, Target, parse_target

MAX_FIRST_MESSAGE_BYTES = 64 << 10  # A ClientHello with post-quantum keys has about 2 KiB.

# The layout of TLS (RFC 8446). A record starts with its type, two bytes of version and two of
# length. A handshake message starts with its type and three bytes of length.
TLS_HANDSHAKE = b"\x16"
_RECORD_HEADER_BYTES = 5
_MESSAGE_HEADER_BYTES = 4
_CLIENT_HELLO = 1
_VERSION_AND_RANDOM_BYTES = 2 + 32
_SERVER_NAME_EXTENSION = b"\0\0"
_ALPN_EXTENSION = b"\0\x10"

_CONTROL_BYTE = re.compile(rb"[^\t\r -~\x80-\xff]")  # A line feed is one.
_BLANK_LINE = re.compile(rb"\n\r?\n")
_END_OF_REQUEST_LINE = re.compile(rb" HTTP/1\.\d\r?\n")


class _Buffer:
    """Keeps all that it reads, so that the server can be sent exactly what was checked."""

    def __init__(self, stream: ByteReceiveStream) -> None:
        self._stream = stream
        self.data = bytearray()

    async def fill_to(self, length: int) -> None:
        while len(self.data) < min(length, MAX_FIRST_MESSAGE_BYTES):
            self.data += await self._stream.receive()
        if length > MAX_FIRST_MESSAGE_BYTES:
            raise Refusal("its first message is too long to check.")

    async def fill_to_match(self, pattern: re.Pattern[bytes], start: int) -> int:
        """Returns the end of the first match from `start` on. A match has three bytes at most."""
        while True:
            found = pattern.search(self.data, start, MAX_FIRST_MESSAGE_BYTES)
            if found:
                return found.end()
            # Searching from the start again would take quadratic time, a byte at a time.
            start = max(start, len(self.data) - 2)
            await self.fill_to(len(self.data) + 1)


async def checked_first_bytes(client: ByteReceiveStream, target: Target) -> bytes:
    """The client's first bytes, unless they are TLS or HTTP and name a host other than `target`."""
    buffer = _Buffer(client)
    await buffer.fill_to(1)
    try:
        if buffer.data.startswith(TLS_HANDSHAKE):
            await _check_tls(buffer, target)
        else:
            for host in await _read_host_headers(buffer):
                require_same_host("Host header", host, target)
    except anyio.EndOfStream:
        raise Refusal("it ended inside its first message.") from None
    return bytes(buffer.data)


async def offered_protocols(client: ByteReceiveStream) -> tuple[list[bytes], bytes]:
    """What a TLS client offers to speak (ALPN), and the bytes that were read to learn it."""
    buffer = _Buffer(client)
    hello = await _read_client_hello(buffer)
    protocols = []
    for rest in _extension_lists(hello, _ALPN_EXTENSION):
        while rest:
            protocol, rest = _split_vector(rest, 1)
            protocols.append(bytes(protocol))
    return protocols, bytes(buffer.data)


def require_same_host(field: str, untrusted: bytes, target: Target) -> None:
    """`field` says where the client named the host, for the refusal."""
    claimed = parse_target(untrusted.decode("latin-1"), target.port)
    if claimed.is_loopback and target.is_loopback:
        # `localhost` and 127.0.0.1 are one listener inside, so we cannot tell which was dialled.
        claimed = Target(target.host, claimed.port)
    if claimed != target:
        named = claimed.authority(target.port)
        raise Refusal(f"its {field} is {named}, another host. Connect to that host by name.")


async def _check_tls(buffer: _Buffer, target: Target) -> None:
    names = list(_server_names(await _read_client_hello(buffer)))
    # Without a name, a shared server would choose the site by a Host header that we cannot see.
    # Clients send no name for an address, and some send none for `localhost`.
    needs_name = isinstance(target.host, str) and not target.is_loopback
    if needs_name and not names:
        raise Refusal("its TLS greeting names no server. Have the client send the name (SNI).")
    # If there are several, we cannot know which the server will take.
    for name in names:
        require_same_host("TLS server name", name, target)


async def _read_client_hello(buffer: _Buffer) -> bytes:
    """The body of the first handshake message. A client may spread it over many records."""
    message = bytearray()
    record_start = 0
    while len(message) < _message_length(message):
        payload_start = record_start + _RECORD_HEADER_BYTES
        await buffer.fill_to(payload_start)
        if not buffer.data.startswith(TLS_HANDSHAKE, record_start):
            raise _malformed()
        payload_length = int.from_bytes(buffer.data[payload_start - 2 : payload_start])
        record_end = payload_start + payload_length
        await buffer.fill_to(record_end)
        message += buffer.data[payload_start:record_end]
        record_start = record_end
    if message[0] != _CLIENT_HELLO:
        raise _malformed()
    return bytes(message[_MESSAGE_HEADER_BYTES : _message_length(message)])


def _message_length(message: bytearray) -> int:
    """With its header. While the header is incomplete, this is more than has arrived."""
    return _MESSAGE_HEADER_BYTES + int.from_bytes(message[1:_MESSAGE_HEADER_BYTES])


def _server_names(hello: bytes) -> Iterator[bytes]:
    for rest in _extension_lists(hello, _SERVER_NAME_EXTENSION):
        while rest:
            name, rest = _split_vector(rest[1:], 2)  # One byte gives the type of the name.
            yield bytes(name)


def _extension_lists(hello: bytes, wanted_type: bytes) -> Iterator[memoryview]:
    """The list in each extension of one type. A hostile client may repeat an extension."""
    rest = memoryview(hello)[_VERSION_AND_RANDOM_BYTES:]
    _session_id, rest = _split_vector(rest, 1)
    _cipher_suites, rest = _split_vector(rest, 2)
    _compression_methods, rest = _split_vector(rest, 1)
    if not rest:
        return  # Before TLS 1.3, extensions are optional.
    extensions, _ = _split_vector(rest, 2)
    while extensions:
        extension_type = extensions[:2]
        content, extensions = _split_vector(extensions[2:], 2)
        if extension_type == wanted_type:
            items, _ = _split_vector(content, 2)
            yield items


def _split_vector(data: memoryview, length_bytes: int) -> tuple[memoryview, memoryview]:
    """A field that starts with its length, and what follows it."""
    end = length_bytes + int.from_bytes(data[:length_bytes])
    if end > len(data):
        raise _malformed()
    return data[length_bytes:end], data[end:]


def _malformed() -> Refusal:
    return Refusal("its TLS greeting is malformed.")


async def _read_host_headers(buffer: _Buffer) -> list[bytes]:
    """Empty for another protocol than HTTP/1.

    That is decided at the first control byte, since such a client may then wait for its server.
    """
    if not buffer.data[:1].isalpha():
        return []
    line_end = await buffer.fill_to_match(_CONTROL_BYTE, 0)
    if not _END_OF_REQUEST_LINE.search(buffer.data[:line_end]):
        return []
    head_end = await buffer.fill_to_match(_BLANK_LINE, line_end - 1)
    hosts = []
    for line in bytes(buffer.data[:head_end]).splitlines():
        name, _, value = line.partition(b":")
        if name.strip().lower() == b"host":
            hosts.append(value.strip())
    return hosts
