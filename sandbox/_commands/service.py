"""A long-lived program inside the sandbox, spoken to in lines of JSON. All that it sends is untrusted.

We send    {"id": 1, "method": ..., "arguments": ...}    a request
           {"id": 1, "data": ...}                        a piece of its upload; an empty one is the last
           {"id": 1, "cancel": true}
It sends   {"id": 1, "part": ...}                        any number of partial answers
           {"id": 1, "result": ...} or an error          the answer
           {"method": ..., ...}                          a request of its own, if it runs tools

A program that breaks this protocol, passes a bound or misses a deadline is killed.
"""

import base64
import itertools
import json
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import anyio

from .._backends.environment import encode_variables
from .._backends.link import Link
from .._base.concurrency import Signal
from .._base.errors import BackendError, error_from_json
from .._base.text import printable
from .._supervisor import frames

Message = dict[str, Any]
_MAX_LINE = 32 << 20
_MAX_UNSENT = 4 * _MAX_LINE
# Parsing a line holds up the event loop for a time that grows with the number of values in it.
_MAX_VALUES = 300_000
# After reading for this long, `pump` rests for `_REST_FACTOR` times as long.
_BUSY_SECONDS = 0.005
_REST_FACTOR = 4
_UPLOAD_PIECE = 192 << 10
_KEPT_STDERR_BYTES = 1500
_ON_THE_LOOP_SECONDS = 30  # Nothing else runs meanwhile.
_EXIT_SECONDS = 30

OnMessage = Callable[[Message], None]


@dataclass
class _Request:
    number: int
    on_part: OnMessage | None
    answer: Message | None = None


class Service:
    """There are two kinds.

    Without `on_request`, the program runs only our own code. It does not count as a command, and its
    output is read as soon as it arrives. With `on_request`, it runs other people's code. It counts as a
    command, and the owner must run `pump` in a task, which reads at a limited pace.
    """

    def __init__(
        self,
        link: Link,
        name: str,
        argv: Sequence[str],
        variables: Mapping[str, str] | None = None,
        *,
        on_request: OnMessage | None = None,
    ) -> None:
        self.link = link
        self.exit_code: int | None = None
        self._name = name
        self._on_request = on_request
        self._numbers = itertools.count(1)
        self._requests: dict[int, _Request] = {}
        self._unsent = bytearray()
        self._partial_line = bytearray()
        self._stderr = b""
        self._failure: BackendError | None = None

        encoded_argv = [os.fsencode(word) for word in argv]
        command = (encoded_argv, b"/", encode_variables(variables or {}), None, True, None)
        # `_progress` is notified whenever a request may have got its answer, or can send more.
        if on_request:
            self._channel = link.open(frames.SPAWN, command)
            self._progress = Signal()
        else:
            self._channel = link.open(frames.SERVE, command)
            self._channel.listener = self._on_channel_changed
            self._progress = self._channel.changed

    @property
    def is_alive(self) -> bool:
        return self._failure is None and self.link.failure is None

    def kill(self, why: str) -> None:
        """`why` completes a sentence that begins with the program's name. Only the first reason counts."""
        if self._failure is not None:
            return
        stderr = printable(self._stderr.decode(errors="replace").strip())
        self._failure = BackendError(f"{self._name} {why}. The next call starts it afresh. {stderr}".rstrip())
        self._channel.send(frames.KILL)
        self._channel.release()
        self._channel.changed.notify()
        self._progress.notify()

    async def wait_for_exit_if_killed(self) -> None:
        """`kill` only asks the supervisor. Until that reports the exit, the program may still change files."""
        with anyio.move_on_after(_EXIT_SECONDS, shield=True):
            while self._failure and self.link.failure is None and self._channel.number in self.link.alive:
                await self.link.changed.wait()

    # Sending.

    def send(self, message: Mapping[str, Any]) -> None:
        if len(self._unsent) > _MAX_UNSENT:
            self.kill("has stopped reading")
        elif self.is_alive:
            self._unsent += json.dumps(message, separators=(",", ":")).encode() + b"\n"
            self._flush()

    def tell(self, method: str, arguments: Mapping[str, Any]) -> None:
        """Send a request whose answer nobody waits for. If it fails, so do those after it."""
        self._send_request(method, arguments, None)

    async def ask(
        self,
        method: str,
        arguments: Mapping[str, Any],
        *,
        seconds: float | None,
        grace: float,
        upload: BinaryIO | None = None,
        on_part: OnMessage | None = None,
    ) -> Any:
        """If this is cancelled, the program is told, and is killed unless it answers within `grace` seconds."""
        request = self._send_request(method, arguments, on_part)
        try:
            with anyio.move_on_after(seconds):
                for _ in self._until_answered(request, upload):
                    await self._progress.wait()
                return self._result(request)
            self.kill(f"did not answer within {seconds:g} s")
            return self._result(request)
        finally:
            if self._is_waiting(request):
                await self._cancel(request, grace)
            del self._requests[request.number]

    def ask_on_the_loop(
        self,
        method: str,
        arguments: Mapping[str, Any],
        upload: BinaryIO | None = None,
        on_part: OnMessage | None = None,
    ) -> Any:
        """As `ask`, for a blocking call in the event loop's own thread. It drives the link itself."""
        request = self._send_request(method, arguments, on_part)
        deadline = time.monotonic() + _ON_THE_LOOP_SECONDS
        try:
            for _ in self._until_answered(request, upload):
                seconds_left = deadline - time.monotonic()
                if seconds_left > 0:
                    self.link.turn(seconds_left)
                else:
                    self.kill(f"held the event loop for {_ON_THE_LOOP_SECONDS} s (call from a thread to wait longer)")
            return self._result(request)
        finally:
            del self._requests[request.number]

    def _send_request(self, method: str, arguments: Mapping[str, Any], on_part: OnMessage | None) -> _Request:
        request = _Request(next(self._numbers), on_part)
        self.send({"id": request.number, "method": method, "arguments": arguments})
        self._requests[request.number] = request
        return request

    def _is_waiting(self, request: _Request) -> bool:
        return request.answer is None and self.is_alive

    def _until_answered(self, request: _Request, upload: BinaryIO | None) -> Iterator[None]:
        """Send the upload, and yield whenever the caller must wait. Callers differ in how they wait."""
        while self._is_waiting(request):
            # A piece is read only when the last has gone, so a large file is never all in memory.
            if upload and not self._unsent:
                piece = upload.read(_UPLOAD_PIECE)
                self.send({"id": request.number, "data": base64.b64encode(piece).decode()})
                if not piece:
                    upload = None
            else:
                yield

    async def _cancel(self, request: _Request, grace: float) -> None:
        self.send({"id": request.number, "cancel": True})
        with anyio.move_on_after(grace, shield=True):
            while self._is_waiting(request):
                await self._progress.wait()
        if request.answer is None:
            self.kill("did not stop when a call was cancelled")

    def _result(self, request: _Request) -> Any:
        if request.answer is None:
            self.link.raise_if_failed()
            raise BackendError(str(self._failure))
        if "error" in request.answer:
            raise error_from_json(request.answer)
        return request.answer.get("result")

    def _flush(self) -> None:
        while sent := self._channel.write_now(self._unsent):
            del self._unsent[:sent]

    # Receiving.

    async def pump(self) -> None:
        """Read for at most a fifth of the time, so that a flood holds up only the program that sends it."""
        busy_seconds = 0.0
        while self.is_alive:
            self._flush()
            frame = self._channel.receive_now()
            if frame is None:
                await self._channel.changed.wait()
                continue
            began = time.monotonic()
            self._handle_frame(*frame)
            self._progress.notify()
            busy_seconds += time.monotonic() - began
            if busy_seconds > _BUSY_SECONDS:
                await anyio.sleep(_REST_FACTOR * busy_seconds)
                busy_seconds = 0
            elif self._has_answered_all():
                # This is no flood: the program answers only as fast as we ask, so it earns no rest.
                busy_seconds = 0
        self._progress.notify()

    def _has_answered_all(self) -> bool:
        """Whether there are requests, and each has its answer."""
        return bool(self._requests) and all(request.answer for request in self._requests.values())

    def _on_channel_changed(self) -> None:
        self._flush()
        while self._failure is None:
            frame = self._channel.receive_now()
            if frame is None:
                return
            self._handle_frame(*frame)

    def _handle_frame(self, kind: int, data: bytes) -> None:
        if kind == frames.STDERR:
            self._stderr = (self._stderr + data)[-_KEPT_STDERR_BYTES:]
        elif kind == frames.EXIT:
            self.exit_code, flags = frames.PAIR.unpack(data)
            if flags & frames.OUT_OF_MEMORY:
                self.kill("ran out of memory")
            else:
                self.kill(f"ended with exit code {self.exit_code}")
        elif kind == frames.DATA:
            try:
                self._handle_output(data)
            except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
                self.kill("broke the protocol")
            except Exception as error:  # `on_request` or `on_part` has refused what it was given.
                self.kill(f"was stopped ({error})")

    def _handle_output(self, data: bytes) -> None:
        *line_ends, rest = data.split(b"\n")
        for line_end in line_ends:
            line = self._partial_line + line_end
            self._partial_line = bytearray()
            if self._on_request and _estimate_values(line) > _MAX_VALUES:
                self.kill(f"sent a message of over {_MAX_VALUES:,} values")
                return
            self._handle_message(json.loads(line))
        self._partial_line += rest
        if len(self._partial_line) > _MAX_LINE:
            self.kill(f"sent a message of over {_MAX_LINE >> 20} MiB")

    def _handle_message(self, message: Message) -> None:
        if "method" in message and self._on_request:
            self._on_request(message)
        elif "part" in message:
            # A part may come late, when its request has been answered.
            request = self._requests.get(message["id"])
            if request and request.on_part:
                request.on_part(message["part"])
        else:
            # An answer to no request is a KeyError, and so a breach of the protocol.
            self._requests[message["id"]].answer = message


def _estimate_values(line: bytearray) -> int:
    """Without parsing: each value in a list or an object follows one of these characters."""
    return line.count(b",") + line.count(b"[") + line.count(b"{")
