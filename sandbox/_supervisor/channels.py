"""A flow-controlled pairing of descriptors inside the sandbox with one channel of the stream."""

import errno
import os
import socket
import time

from . import frames
from .reaper import Reaper


class Channel:
    def __init__(self, number: int, outbox: bytearray, sources: dict[int, int], sink: int | None) -> None:
        self.number, self.outbox = number, outbox
        self.sources = sources  # each descriptor to read, and the kind of frame that it fills
        self.sink = sink
        self.unwritten = bytearray()
        self.credit = frames.WINDOW
        self.input_ended = False
        self.discarding = False
        self.unread_until = 0.0
        for fd in self.descriptors():
            os.set_blocking(fd, False)

    def descriptors(self) -> list[int]:
        return [*self.sources] if self.sink is None else [*self.sources, self.sink]

    def send(self, kind: int, payload: bytes = b"") -> None:
        self.outbox += frames.encode(kind, self.number, payload)

    def read(self, fd: int) -> int:
        """Pass on one piece of output. Returns its size: 0 if there is none now, or none to come."""
        try:
            data = os.read(fd, frames.CHUNK)
        except BlockingIOError:
            return 0
        except OSError:  # how a terminal, or a connection that was reset, says that it has ended
            data = b""
        if not data:
            del self.sources[fd]
            os.close(fd)
            self.source_ended()
        elif not self.discarding:
            self.credit -= len(data)
            self.send(self.sources[fd], data)
        return len(data)

    def write(self) -> None:
        written = len(self.unwritten)  # input that nobody can read any more is dropped
        if self.sink is not None and self.unwritten:
            try:
                written = os.write(self.sink, self.unwritten)
            except BlockingIOError:
                return
            except OSError:
                self.close_sink()
        if written:
            del self.unwritten[:written]
            self.send(frames.CREDIT, frames.NUMBER.pack(written))
        if self.input_ended and not self.unwritten:
            self.close_sink()

    def source_ended(self) -> None:
        pass

    def close_sink(self) -> None:
        if self.sink is not None:
            os.close(self.sink)
            self.sink = None

    def close(self) -> None:
        for fd in self.descriptors():
            os.close(fd)
        self.sources, self.sink = {}, None


class Connection(Channel):
    def __init__(self, number: int, outbox: bytearray, peer: socket.socket) -> None:
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sink = os.dup(peer.fileno())  # first, so that `peer` is still the caller's to close if this fails
        super().__init__(number, outbox, {peer.detach(): frames.DATA}, sink)
        self.send(frames.ACCEPT)

    def source_ended(self) -> None:
        self.send(frames.END)

    def close_sink(self) -> None:
        if self.sink is not None:
            with socket.socket(fileno=self.sink) as peer:
                self.sink = None
                try:
                    peer.shutdown(socket.SHUT_WR)
                except OSError:
                    self.send(frames.CLOSE)
            if not self.input_ended:
                self.send(frames.CLOSE)


class Dial:
    """A connection that is being made, to each address in turn. Nothing here waits."""

    def __init__(self, addresses: list[str], port: int, seconds: float) -> None:
        self._addresses, self._port, self._seconds = addresses, port, seconds
        self.peer: socket.socket | None = None  # None once every address has failed
        self.deadline = 0.0
        self.try_next()

    def try_next(self) -> None:
        self.close()
        while self._addresses:
            address = self._addresses.pop(0)
            try:
                self.peer = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
            except OSError:
                continue
            self.peer.setblocking(False)
            # As bytes, which needs no IDNA codec.
            if self.peer.connect_ex((address.encode(), self._port)) in (0, errno.EINPROGRESS):
                self.deadline = time.monotonic() + self._seconds
                return
            self.close()

    def finish(self, number: int, outbox: bytearray) -> Connection | None:
        """For when `peer` has become writable. None if it did not connect."""
        assert self.peer is not None
        try:
            return (
                None
                if self.peer.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
                else Connection(number, outbox, self.peer)
            )
        except OSError:
            return None

    def close(self) -> None:
        if self.peer is not None:
            self.peer.close()
            self.peer = None


class Command(Channel):
    def __init__(self, number: int, outbox: bytearray, sources: dict[int, int], sink: int | None, reaper: Reaper):
        super().__init__(number, outbox, sources, sink)
        self.reaper = reaper
        self.deadline: float | None = None
        self.pid = 0
        self.flags = 0
        self.memory_kills_before = 0
        self.ran_alone = True
        self.only_answers = False
        self.exit_code: int | None = None

    def report_exit(self, code: int, flags: int) -> None:
        for fd in list(self.sources):
            room = frames.LAST_OUTPUT
            while room > 0 and (size := self.read(fd)):
                room -= size
        self.send(frames.EXIT, frames.PAIR.pack(code, flags))
        # What lives on keeps its pipes open and drained, so that writing does it no harm.
        self.discarding = True
        self.deadline = None
        self.close_sink()
