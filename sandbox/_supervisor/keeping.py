"""Lets a kept sandbox outlive its host's stream, and be taken over on a new one.

The host gives a label to each command that is to last, and stores a few facts of its own under reserved numbers. When
the stream ends, the other commands are killed, and what the lasting ones print is kept in a backlog. A new host shows
the key that the first one set, and is sent the labels and the backlogs. If none comes in time, the supervisor exits.
"""

import os
import socket
import time

from . import frames, handover
from .channels import Command

_MAX_CALLERS = 16  # Commands can connect too, though they have no key.
_BACKLOG_BYTES = frames.CHUNK
_UNLIMITED_CREDIT = 1 << 62
_REPLAYED = (frames.DATA, frames.STDERR, frames.USAGE, frames.EXIT, frames.GONE)


class Keeper:
    def __init__(self, key: bytes, linger_seconds: float) -> None:
        self._key = key
        self.linger_seconds = linger_seconds
        self.deadline: float | None = None  # None while there is a host.
        self.labels: dict[int, bytes] = {}
        self._backlogs: dict[int, bytearray] = {}  # Encoded frames, by the command's number.
        self._dropped = bytearray()  # The frames of commands that no host will hear of again.
        # Its end is the end of the stream. A first stream that the engine attached has none.
        self.sender = handover.take_first_sender()
        self._callers: list[socket.socket] = []
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(handover.LATER_ADDRESS)
        self._listener.listen(_MAX_CALLERS)
        self._listener.setblocking(False)

    def descriptors(self) -> list[int]:
        sockets = [self._listener, *self._callers]
        if self.sender:
            sockets.append(self.sender)
        return [each.fileno() for each in sockets]

    def has_lost_sender(self, ready: list[int]) -> bool:
        return self.sender is not None and self.sender.fileno() in ready

    def next_stream(self, ready: list[int]) -> tuple[socket.socket, int, int] | None:
        """The sender, the input and the output of a new host, if one has shown the key."""
        for caller in [each for each in self._callers if each.fileno() in ready]:
            self._callers.remove(caller)
            if stream := self._stream_from(caller):
                return caller, *stream
            caller.close()
        if self._listener.fileno() in ready:
            self._accept()
        return None

    def _accept(self) -> None:
        try:
            caller, _ = self._listener.accept()
        except OSError:
            return
        caller.setblocking(False)
        self._callers.append(caller)
        if len(self._callers) > _MAX_CALLERS:
            self._callers.pop(0).close()

    def _stream_from(self, caller: socket.socket) -> tuple[int, int] | None:
        try:
            key, fds, _, _ = socket.recv_fds(caller, handover.KEY_BYTES, 3)
        except OSError:
            return None
        if len(fds) == 3 and _is_same(key, self._key):
            os.dup2(fds[2], 2)  # containerd ends the whole stream when any one of the three is closed.
            os.close(fds.pop())
            for fd in fds:
                os.set_inheritable(fd, False)
            return fds[0], fds[1]
        for fd in fds:
            os.close(fd)
        return None

    def host_has_gone(self, commands: list[Command]) -> None:
        if self.sender:
            self.sender.close()
            self.sender = None
        if self.deadline is not None:
            return  # The last host went before it had taken anything over.
        self.deadline = time.monotonic() + self.linger_seconds
        for command in commands:
            has_exited = command.discarding
            if command.number in self.labels and not has_exited:
                command.outbox = self._backlogs[command.number] = bytearray()
                command.credit = _UNLIMITED_CREDIT  # A server must not be held up by its log.
                continue
            if not has_exited:
                command.request_kill()
            command.outbox = self._dropped
            command.discarding = True
        self.forget_labels_but(set(self._backlogs))

    def forget_labels_but(self, numbers: set[int]) -> None:
        for number in list(self.labels):
            if number < frames.FIRST_RESERVED_CHANNEL and number not in numbers:
                del self.labels[number]

    def trim(self) -> None:
        """Call it after each round of the loop."""
        self._dropped.clear()
        for backlog in self._backlogs.values():
            if len(backlog) > 3 * _BACKLOG_BYTES:
                backlog[:] = _latest_frames(backlog)

    def hand_to_host(self, commands: list[Command], outbox: bytearray) -> None:
        """A command with no label is named too, so that the host does not use its number again."""
        for number in sorted({*self.labels, *(command.number for command in commands)}):
            outbox += frames.encode(frames.KEPT, number, self.labels.get(number, b""))
        replayed = {number: _latest_frames(backlog) for number, backlog in self._backlogs.items()}
        for data in replayed.values():
            outbox += data
        for command in commands:
            if command.number in replayed:
                command.outbox = outbox
                command.credit = frames.WINDOW - len(replayed[command.number])
        self._backlogs = {}
        self.deadline = None


def _latest_frames(backlog: bytearray) -> bytes:
    """The last of them up to `_BACKLOG_BYTES`, and one more. An exit comes last, and so is never dropped."""
    kept: list[bytes] = []
    size = 0
    for kind, number, payload in reversed(frames.Decoder(frames.CHUNK).feed(bytes(backlog))):
        if size >= _BACKLOG_BYTES:
            break
        if kind in _REPLAYED:
            kept.append(frames.encode(kind, number, payload))
            size += len(kept[-1])
    return b"".join(reversed(kept))


def _is_same(given: bytes, key: bytes) -> bool:
    """Every byte is looked at, so that the time taken does not tell a command how many were right."""
    return len(given) == len(key) and sum(ours ^ theirs for ours, theirs in zip(key, given, strict=True)) == 0
