"""The inner end of a `Service`: requests in and answers out, as lines of JSON."""

import base64
import itertools
import json
import os
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any

import anyio
from anyio.streams.memory import MemoryObjectSendStream

from .._base.errors import RequestError, SandboxError, error_from_json, error_to_json, file_error
from .._supervisor import kernel

Message = dict[str, Any]


class Request:
    def __init__(self, wire: "Wire", message: Message) -> None:
        self._wire, self.id = wire, message["id"]
        self.method: str = message["method"]
        self.arguments: Message = message["arguments"]
        self.scope = anyio.CancelScope()
        self.feed, self.upload = anyio.create_memory_object_stream[bytes](4)  # it ends with an empty piece

    def send_part(self, part: Message) -> None:
        self._wire.send({"id": self.id, "part": part})


class Wire:
    def __init__(self) -> None:
        """Takes the standard streams for itself, so that nothing which is printed can pass for a message."""
        kernel.shield()
        self._input, self._output = os.dup(0), open(os.dup(1), "wb")  # noqa: SIM115
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self._writing = threading.Lock()
        self._requests: dict[int, Request] = {}
        self._numbers = itertools.count(1)
        self._questions: dict[int, MemoryObjectSendStream[Message]] = {}

    def send(self, message: Message) -> None:
        line = json.dumps(message, separators=(",", ":"), default=str).encode() + b"\n"
        with self._writing:
            self._output.write(line)
            self._output.flush()

    async def ask(self, method: str, arguments: Message, call: int | None) -> Any:
        """A request to the host, on behalf of a call."""
        number = next(self._numbers)
        self._questions[number], answers = anyio.create_memory_object_stream[Message](1)
        with self._questions[number], answers:
            try:
                self.send({"ask": number, "method": method, "arguments": arguments, "call": call})
                answer = await answers.receive()
            except anyio.get_cancelled_exc_class():
                self.send({"ask": number, "method": "cancel", "arguments": {}})
                with anyio.CancelScope(shield=True):  # so that what it started has ended
                    await answers.receive()
                raise
            finally:
                del self._questions[number]
        if "error" in answer:
            raise error_from_json(answer)
        return answer["result"]

    async def serve(self, handle: Callable[[Request], Awaitable[Any]]) -> None:
        async with anyio.create_task_group() as tasks:
            async for message in self._messages():
                if "method" in message:
                    self._requests[message["id"]] = Request(self, message)
                    tasks.start_soon(self._answer, handle, self._requests[message["id"]])
                elif "ask" in message:
                    if question := self._questions.get(message["ask"]):
                        await question.send(message)
                elif (request := self._requests.get(message["id"])) and "cancel" in message:
                    request.scope.cancel()
                elif request:
                    with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                        await request.feed.send(base64.b64decode(message["data"]))
            os._exit(0)

    async def _messages(self) -> AsyncIterator[Message]:
        line = bytearray()
        while True:
            await anyio.wait_readable(self._input)
            if not (data := os.read(self._input, 1 << 16)):
                return
            *ends, rest = data.split(b"\n")
            for end in ends:
                yield json.loads(line + end)
                line.clear()
            line += rest

    async def _answer(self, handle: Callable[[Request], Awaitable[Any]], request: Request) -> None:
        answer = error_to_json(RequestError("The call was cancelled.", code="cancelled"))
        try:
            with request.scope, request.feed, request.upload:
                answer = {"result": await handle(request)}
        except SandboxError as error:
            answer = error_to_json(error)
        except OSError as error:
            answer = error_to_json(file_error(str(error.filename or "."), error.errno))
        except (Exception, SystemExit) as error:
            answer = error_to_json(SandboxError(f"{type(error).__name__}: {error}", code="tool_failed"))
        del self._requests[request.id]
        self.send({"id": request.id, **answer})
