"""Channels: each pairs descriptors inside the sandbox with one number on the host's stream.

Each side may send only as many bytes as the other has given it credit for, as in HTTP/2. So one slow
reader neither fills memory nor holds up the other channels.
"""

import errno
import fcntl
import os
import socket
import struct
import termios
import time

from . import frames, processes
from .reaper import Reaper


class Channel:
    def __init__(self, number: int, outbox: bytearray, sources: dict[int, int], sink: int | None) -> None:
        self.number = number
        self.outbox = outbox  # Shared by all channels. The loop sends it to the host.
        self.sources = sources  # Each descriptor to read, with the kind of frame that carries its data.
        self.sink = sink  # The descriptor to which the host's data is written.
        self.unwritten = bytearray()  # The host's data that the sink has not taken yet.
        self.credit = frames.WINDOW  # How much more the host is ready to receive.
        self.input_ended = False
        self.discarding = False  # The host wants no more output, so that is read and dropped.
        self.unread_until = 0.0  # The sources are not read before this time.
        for fd in self.descriptors():
            os.set_blocking(fd, False)

    def descriptors(self) -> list[int]:
        if self.sink is None:
            return [*self.sources]
        return [*self.sources, self.sink]

    def send(self, kind: int, payload: bytes = b"") -> None:
        self.outbox += frames.encode(kind, self.number, payload)

    def read(self, fd: int) -> int:
        """Pass on one piece of output. Returns its size, which is 0 if there is none now or none to come."""
        try:
            data = os.read(fd, frames.CHUNK)
        except BlockingIOError:
            return 0
        except OSError:
            data = b""  # This is how a terminal, or a connection that was reset, says that it has ended.
        if not data:
            del self.sources[fd]
            os.close(fd)
            self.source_ended()
        elif not self.discarding:
            self.credit -= len(data)
            self.send(self.sources[fd], data)
        return len(data)

    def write(self) -> None:
        """Write what the sink takes now, and give the host credit for it."""
        consumed = len(self.unwritten)  # Input that nobody can read any more is dropped whole.
        if self.sink is not None and self.unwritten:
            try:
                consumed = os.write(self.sink, self.unwritten)
            except BlockingIOError:
                return
            except OSError:
                self.close_sink()
        if consumed:
            del self.unwritten[:consumed]
            self.send(frames.CREDIT, frames.NUMBER.pack(consumed))
        if self.input_ended and not self.unwritten:
            self.close_sink()

    def source_ended(self) -> None:
        """Nothing is sent by default: the end of a command's output is told by its exit."""

    def close_sink(self) -> None:
        if self.sink is not None:
            os.close(self.sink)
            self.sink = None

    def close(self) -> None:
        for fd in self.descriptors():
            os.close(fd)
        self.sources = {}
        self.sink = None


class Connection(Channel):
    """A connection. Source and sink are two descriptors of one socket, so each direction ends by itself."""

    def __init__(self, number: int, outbox: bytearray, peer: socket.socket) -> None:
        if peer.family != socket.AF_UNIX:
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # This comes before `detach`, so that `peer` is still the caller's to close if it fails.
        sink = os.dup(peer.fileno())
        super().__init__(number, outbox, {peer.detach(): frames.DATA}, sink)
        self.send(frames.ACCEPT)

    def source_ended(self) -> None:
        self.send(frames.END)

    def close_sink(self) -> None:
        if self.sink is None:
            return
        with socket.socket(fileno=self.sink) as peer:
            self.sink = None
            try:
                peer.shutdown(socket.SHUT_WR)
            except OSError:
                self.send(frames.CLOSE)
        if not self.input_ended:  # A write has failed, and the host must stop sending.
            self.send(frames.CLOSE)


class ExecReports(Channel):
    """Carries what `execs` and the host say to each other."""

    def __init__(self, outbox: bytearray, mediator: socket.socket) -> None:
        sink = os.dup(mediator.fileno())
        super().__init__(frames.EXEC_CHANNEL, outbox, {mediator.detach(): frames.DATA}, sink)

    def source_ended(self) -> None:
        self.send(frames.END)


class Dial:
    """A connection that the host has asked for and that is being made, to each address in turn. Nothing waits."""

    def __init__(self, addresses: list[str], port: int, seconds_each: float) -> None:
        self._addresses = addresses
        self._port = port
        self._seconds_each = seconds_each
        self.peer: socket.socket | None = None  # None once every address has failed.
        self.deadline = 0.0
        self.try_next()

    def is_among(self, descriptors: set[int]) -> bool:
        return self.peer is not None and self.peer.fileno() in descriptors

    def try_next(self) -> None:
        self.close()
        while self._addresses:
            address = self._addresses.pop(0)
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            try:
                self.peer = socket.socket(family)
            except OSError:
                continue
            self.peer.setblocking(False)
            # An address given as text would make Python import its IDNA codec, which may be out of reach.
            result = self.peer.connect_ex((address.encode(), self._port))
            if result in (0, errno.EINPROGRESS):
                self.deadline = time.monotonic() + self._seconds_each
                return
            self.close()

    def finish(self, number: int, outbox: bytearray) -> Connection | None:
        """Call it when `peer` has become writable. Returns None if it did not connect."""
        assert self.peer is not None
        try:
            if self.peer.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                return None
            return Connection(number, outbox, self.peer)
        except OSError:
            return None

    def close(self) -> None:
        if self.peer is not None:
            self.peer.close()
            self.peer = None


class Command(Channel):
    """A command, from its start until the last process that it started has ended."""

    def __init__(
        self, number: int, outbox: bytearray, sources: dict[int, int], sink: int | None, reaper: Reaper
    ) -> None:
        super().__init__(number, outbox, sources, sink)
        self.reaper = reaper
        self.deadline: float | None = None
        self.pid = 0  # Of its first process, which leads a process group; 0 if that was not reported.
        self.exit_code: int | None = None  # None while its first process runs.
        self.flags = 0  # To be sent with the exit code.
        self.memory_kills_before = 0  # The cgroup's count when it started.
        self.ran_alone = True
        self.is_service = False

    def request_kill(self) -> None:
        """Make it overdue, so that the loop kills it in this round, together with any others."""
        self.flags |= frames.KILLED
        self.deadline = 0

    def send_signal(self, number: int) -> None:
        """Signal its process group or, on a terminal, the job in the foreground."""
        if not self.pid or self.exit_code is not None:
            return  # After its exit, the process ID may belong to another process.
        group = self.pid
        if self.sink is not None and os.isatty(self.sink):
            group = os.tcgetpgrp(self.sink) or group
        processes.send_signal(-group, number)

    def resize(self, rows: int, columns: int) -> None:
        if self.sink is not None:
            resize_terminal(self.sink, rows, columns)

    def report_exit(self, code: int, flags: int) -> None:
        """Send the output that is left in the pipes, and then the exit."""
        for fd in list(self.sources):
            # The bound keeps a process that writes on in the background from holding the loop here.
            room = frames.LAST_OUTPUT
            while room > 0:
                size = self.read(fd)
                if not size:
                    break
                room -= size
        if not self.is_service:
            self.send(frames.USAGE, frames.USED.pack(*self.reaper.used))
        self.send(frames.EXIT, frames.PAIR.pack(code, flags))
        # The pipes stay open and are drained, so that a process which lives on is not killed by SIGPIPE.
        self.discarding = True
        self.deadline = None
        self.close_sink()


def resize_terminal(terminal: int, rows: int, columns: int) -> None:
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))
