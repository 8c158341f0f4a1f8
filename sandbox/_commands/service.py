"""A long-lived program inside the sandbox, spoken to in lines of JSON. All that it sends is untrusted."""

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
_MAX_VALUES = 300_000  # in a line from code that is not ours; each takes the event loop's time
_BUSY_SECONDS, _REST_A_BUSY_SECOND = 0.005, 4
_PIECE = 192 << 10
_KEPT_COMPLAINT = 1500
_ON_THE_LOOP_SECONDS = 30  # nothing else runs meanwhile


@dataclass
class _Question:
    on_part: Callable[[Message], None] | None
    answer: Message | None = None


class Service:
    def __init__(
        self,
        link: Link,
        name: str,
        argv: Sequence[str],
        variables: Mapping[str, str] | None = None,
        *,
        on_request: Callable[[Message], None] | None = None,
    ) -> None:
        """One that makes no request of its own runs only our code, and does not count as a command.

        Any other needs `pump`.
        """
        self.link, self._name, self._on_request = link, name, on_request
        request = ([os.fsencode(word) for word in argv], b"/", encode_variables(variables or {}), None, True, None)
        self._channel = link.open(frames.SPAWN if on_request else frames.SERVE, request)
        self._channel.listener = None if on_request else self._hear
        self.exit_code: int | None = None
        self._progress = Signal() if on_request else self._channel.changed
        self._numbers = itertools.count(1)
        self._questions: dict[int, _Question] = {}
        self._unsent, self._line, self._complaint = bytearray(), bytearray(), b""
        self._failure: BackendError | None = None

    @property
    def is_alive(self) -> bool:
        return self._failure is None and self.link.failure is None

    def send(self, message: Mapping[str, Any]) -> None:
        if len(self._unsent) > 4 * _MAX_LINE:
            self.kill("has stopped reading")
        elif self.is_alive:
            self._unsent += json.dumps(message, separators=(",", ":")).encode() + b"\n"
            self._flush()

    def tell(self, method: str, arguments: Mapping[str, Any]) -> None:
        """A request whose answer nobody waits for. If it fails, so do those after it."""
        self._put(method, arguments, None)

    def kill(self, why: str) -> None:
        if self._failure is None:
            said = printable(self._complaint.decode(errors="replace").strip())
            self._failure = BackendError(f"{self._name} {why}. The next call starts it afresh. {said}".rstrip())
            self._channel.send(frames.KILL)
            self._channel.release()
            self._channel.changed.notify()
            self._progress.notify()

    async def ask(
        self,
        method: str,
        arguments: Mapping[str, Any],
        *,
        seconds: float | None,
        grace: float,
        upload: BinaryIO | None = None,
        on_part: Callable[[Message], None] | None = None,
    ) -> Any:
        """If this is cancelled, the program is told, and is killed unless it answers within `grace` seconds."""
        number, question = self._put(method, arguments, on_part)
        try:
            with anyio.move_on_after(seconds):
                for _ in self._waits(number, question, upload):
                    await self._progress.wait()
                return self._result(question)
            self.kill(f"did not answer within {seconds:g} s")
            return self._result(question)
        finally:
            if question.answer is None and self.is_alive:
                self.send({"id": number, "cancel": True})
                with anyio.move_on_after(grace, shield=True):
                    while question.answer is None and self.is_alive:
                        await self._progress.wait()
                if question.answer is None:
                    self.kill("did not stop when a call was cancelled")
            del self._questions[number]

    def ask_on_the_loop(
        self,
        method: str,
        arguments: Mapping[str, Any],
        upload: BinaryIO | None = None,
        on_part: Callable[[Message], None] | None = None,
    ) -> Any:
        number, question = self._put(method, arguments, on_part)
        deadline = time.monotonic() + _ON_THE_LOOP_SECONDS
        try:
            for _ in self._waits(number, question, upload):
                if (left := deadline - time.monotonic()) > 0:
                    self.link.turn(left)
                else:
                    self.kill(f"held the event loop for {_ON_THE_LOOP_SECONDS} s (call from a thread to wait longer)")
            return self._result(question)
        finally:
            del self._questions[number]

    def _put(
        self, method: str, arguments: Mapping[str, Any], on_part: Callable[[Message], None] | None
    ) -> tuple[int, _Question]:
        number = next(self._numbers)
        self.send({"id": number, "method": method, "arguments": arguments})
        question = self._questions[number] = _Question(on_part)
        return number, question

    def _waits(self, number: int, question: _Question, upload: BinaryIO | None) -> Iterator[None]:
        """Yields whenever something must arrive before it can go on."""
        while question.answer is None and self.is_alive:
            if upload and not self._unsent:
                data = upload.read(_PIECE)
                self.send({"id": number, "data": base64.b64encode(data).decode()})
                upload = upload if data else None
            else:
                yield

    def _result(self, question: _Question) -> Any:
        if question.answer is None:
            self.link.raise_if_failed()
            raise BackendError(str(self._failure))
        if "error" in question.answer:
            raise error_from_json(question.answer)
        return question.answer.get("result")

    async def pump(self) -> None:
        """Reads for at most a fifth of the time, so that a flood holds up only the program that sends it."""
        spent = 0.0
        while self.is_alive:
            self._flush()
            if (frame := self._channel.receive_now()) is None:
                await self._channel.changed.wait()
                continue
            began = time.monotonic()
            self._take_frame(*frame)
            self._progress.notify()
            if (spent := spent + time.monotonic() - began) > _BUSY_SECONDS:
                await anyio.sleep(_REST_A_BUSY_SECOND * spent)
                spent = 0
            elif all(question.answer for question in self._questions.values()) and self._questions:
                spent = 0  # calls set the pace
        self._progress.notify()

    async def end_if_killed(self) -> None:
        with anyio.move_on_after(_ON_THE_LOOP_SECONDS, shield=True):
            while self._failure and self.link.failure is None and self._channel.number in self.link.alive:
                await self.link.changed.wait()

    def _flush(self) -> None:
        while sent := self._channel.write_now(self._unsent):
            del self._unsent[:sent]

    def _hear(self) -> None:
        self._flush()
        while self._failure is None and (frame := self._channel.receive_now()):
            self._take_frame(*frame)

    def _take_frame(self, kind: int, data: bytes) -> None:
        if kind == frames.STDERR:
            self._complaint = (self._complaint + data)[-_KEPT_COMPLAINT:]
        elif kind == frames.EXIT:
            self.exit_code, flags = frames.PAIR.unpack(data)
            self.kill("ran out of memory" if flags & frames.OUT_OF_MEMORY else f"ended with exit code {self.exit_code}")
        elif kind == frames.DATA:
            self._read(data)

    def _read(self, data: bytes) -> None:
        *ends, rest = data.split(b"\n")
        try:
            for end in ends:
                line, self._line = self._line + end, bytearray()
                if self._on_request and sum(map(line.count, b",[{")) > _MAX_VALUES:
                    self.kill(f"sent a message of over {_MAX_VALUES:,} values")
                    return
                self._take(json.loads(line))
            self._line += rest
            if len(self._line) > _MAX_LINE:
                self.kill(f"sent a message of over {_MAX_LINE >> 20} MiB")
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
            self.kill("broke the protocol")
        except Exception as error:  # of a listener
            self.kill(f"was stopped ({error})")

    def _take(self, message: Message) -> None:
        if "method" in message and self._on_request:
            self._on_request(message)
        elif "part" not in message:
            self._questions[message["id"]].answer = message
        elif (question := self._questions.get(message["id"])) and question.on_part:
            question.on_part(message["part"])
