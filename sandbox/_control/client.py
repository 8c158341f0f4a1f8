"""The client's end of a control connection, for blocking code."""

import socket
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

from .._base.errors import DeniedError
from . import peers, wire
from .folders import Address, socket_path


def receive_frame(connection: socket.socket, limit: int = wire.MAX_PAYLOAD) -> tuple[int, bytes]:
    """It reads no further than the frame's end, so the socket can be polled, or handed on."""
    kind, length = wire.kind_and_length(_receive_exactly(connection, wire.HEADER_BYTES), limit)
    return kind, _receive_exactly(connection, length)


def _receive_exactly(connection: socket.socket, count: int) -> bytes:
    data = bytearray()
    while len(data) < count:
        try:
            piece = connection.recv(min(count - len(data), 1 << 20))
        except TimeoutError:
            raise wire.silent() from None
        except ConnectionError:
            raise wire.ended() from None
        if not piece:
            raise wire.ended()
        data += piece
    return bytes(data)


class Client:
    """A connection whose owner is ready for one request. `greeting` is what it has said of the sandbox."""

    def __init__(self, address: Address) -> None:
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        try:
            self.socket.settimeout(wire.READY_SECONDS)
            self._connect(address)
            self.greeting = wire.greeting_of(*receive_frame(self.socket))
            self.socket.settimeout(None)
        except BaseException:
            self.socket.close()
            raise

    def _connect(self, address: Address) -> None:
        try:
            with socket_path(address.folder) as path:
                self.socket.connect(path)
        except (FileNotFoundError, ConnectionError):
            raise wire.ended() from None
        except (TimeoutError, BlockingIOError):  # Its queue is full.
            raise wire.silent() from None
        # A command that could write the folder could listen in the owner's place, and be given what is typed.
        if peers.trusted_pid(self.socket) is None:
            raise DeniedError(
                "That sandbox's owner is another user's, or is itself confined or in another container. "
                "Run this as the same user, in the same place.",
                code="untrusted_peer",
            )
        self.send(wire.hello(address.id))

    def send(self, frame: bytes) -> None:
        with suppress(ConnectionError):  # The owner has closed its end, and what it sent last says why.
            self.socket.sendall(frame)

    def request(self, method: str, **arguments: Any) -> None:
        self.send(wire.encode(wire.REQUEST, {"method": method, "arguments": arguments}))

    def close(self) -> None:
        self.socket.close()


def ask(address: Address, method: str, seconds: float, **arguments: Any) -> Any:
    """The result of a request that has no streams."""
    with closing(Client(address)) as client:
        client.socket.settimeout(seconds)
        client.request(method, **arguments)
        kind, payload = receive_frame(client.socket)
    if kind != wire.RESULT:
        raise wire.garbled()
    return wire.result_of(payload)


def events(address: Address, method: str, **arguments: Any) -> Iterator[wire.Message]:
    """The events of a request, for as long as the owner sends them."""
    with closing(Client(address)) as client:
        client.request(method, **arguments)
        while True:
            kind, payload = receive_frame(client.socket)
            if kind == wire.RESULT:
                wire.result_of(payload)
                return
            yield wire.decode(payload)
