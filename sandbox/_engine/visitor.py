"""The owner's view of one client of its control socket: the input that it sends, and the person behind it."""

from collections.abc import AsyncIterator, Sequence
from typing import Any

import anyio

from .._base.concurrency import Signal
from .._commands.output import Stream
from .._control import wire
from .._control.connection import Connection


class Visitor:
    """It is also a `UI`, for a client that can ask its person."""

    shares_terminal = True

    def __init__(self, connection: Connection, pid: int) -> None:
        self.connection = connection
        self.pid = pid
        self.has_left = False
        self._input: list[bytes] = []
        self._input_has_ended = False
        self._size: tuple[int, int] | None = None
        self._answers: dict[int, Any] = {}
        self._question = 0  # The number of the latest.
        self._one_question = anyio.Lock()
        self._changed = Signal()

    async def listen(self) -> None:
        """Raises when the client has gone, or has broken the protocol. It waits for nothing else."""
        try:
            while True:
                self._take(*await self.connection.receive())
                self._changed.notify()
        finally:
            self.has_left = True
            self._changed.notify()

    def _take(self, kind: int, payload: bytes) -> None:
        if kind == wire.DATA and len(self._input) < wire.INPUT_WINDOW:
            self._input.append(payload)
        elif kind == wire.END:
            self._input_has_ended = True
        elif kind == wire.RESIZE:
            size = wire.decode(payload)
            self._size = int(size["rows"]), int(size["columns"])
        elif kind == wire.ANSWER:
            answer = wire.decode(payload)
            self._answers = {answer["number"]: answer["answer"]}
        else:
            raise wire.garbled()

    async def input_chunks(self) -> AsyncIterator[bytes]:
        await self.connection.send(wire.CREDIT)  # The first says that the command has started.
        while self._input or not self._input_has_ended:
            if not self._input:
                await self._changed.wait()
                continue
            yield self._input.pop(0)
            await self.connection.send(wire.CREDIT)

    async def sizes(self) -> AsyncIterator[tuple[int, int]]:
        while True:
            while self._size is None:
                await self._changed.wait()
            size = self._size
            self._size = None
            yield size

    async def show(self, stream: Stream, data: bytes) -> None:
        await self.connection.send(wire.DATA if stream == "stdout" else wire.STDERR, data)

    async def _ask(self, method: str, *arguments: Any) -> Any:
        async with self._one_question:
            self._question += 1
            number = self._question
            await self.connection.send(wire.QUESTION, {"number": number, "method": method, "arguments": arguments})
            while number not in self._answers and not self.has_left:
                await self._changed.wait()
            return self._answers.pop(number, None)

    async def confirm(self, title: str, message: str = "") -> Any:
        return await self._ask("confirm", title, message)

    async def select(self, title: str, options: Sequence[str]) -> Any:
        return await self._ask("select", title, options)

    async def input(self, title: str, placeholder: str = "") -> Any:
        return await self._ask("input", title, placeholder)

    async def notify(self, message: str, level: str = "info") -> None:
        await self._ask("notify", message, level)
