"""A tool call that can outlast its request.

From protocol version 2026-07-28 a server cannot put a question to its client. It ends the request with the question,
and the client repeats the request with the answer. The call waits in between, so that no tool is run twice.
"""

from collections.abc import Sequence
from typing import Any

import anyio
from mcp import types

from .. import Sandbox, ToolResult, ToolUpdate
from .._base.concurrency import Signal
from .._base.text import printable

_MAX_PROGRESS = 8000  # characters in one notification; the newest are kept


class Call:
    """Runs in a task of its own, and is the `UI` of the tool that it runs."""

    def __init__(self, params: types.CallToolRequestParams, *, can_ask: bool) -> None:
        self.name, self.arguments, self._can_ask = params.name, params.arguments or {}, can_ask
        self.box: Sandbox | None = None
        self.scope = anyio.CancelScope()
        self.changed = Signal()
        self.ended = anyio.Event()
        self.result: ToolResult | None = None
        self.tools_changed = False
        self.progress = ""
        self.question: types.ElicitRequestFormParams | None = None
        self._answer: object = None
        self._answered = anyio.Event()
        self._one_question = anyio.Lock()

    async def run(self, box: Sandbox) -> None:
        self.box = box
        before = box.tools
        self.result = await box.call(
            self.name, self.arguments, on_update=self._on_update, ui=self if self._can_ask else None
        )
        self.tools_changed = box.tools != before

    def _on_update(self, update: ToolUpdate) -> None:
        self._report(update.text if update.stream else update.text.removesuffix("\n") + "\n")

    def _report(self, text: str) -> None:
        self.progress = (self.progress + text)[-_MAX_PROGRESS:]
        self.changed.notify()

    def reply(self, response: object) -> None:
        """Anything but an accepted form counts as no answer."""
        is_accepted = isinstance(response, types.ElicitResult) and response.action == "accept"
        self._answer = (getattr(response, "content", None) or {}).get("answer") if is_accepted else None
        self.question = None
        self._answered.set()

    async def _ask(self, message: str, field: dict[str, Any]) -> object:
        async with self._one_question:
            if self.ended.is_set():  # the thread of a cancelled tool is asking
                return None
            schema = {"type": "object", "properties": {"answer": field}, "required": ["answer"]}
            self.question = types.ElicitRequestFormParams(message=printable(message), requested_schema=schema)
            self._answer, self._answered = None, anyio.Event()
            self.changed.notify()
            try:
                await self._answered.wait()
            finally:
                self.question = None
            return self._answer

    async def confirm(self, title: str, message: str = "") -> bool:
        field = {"type": "boolean", "title": printable(title), "default": False}
        return await self._ask(f"{title}\n\n{message}".strip(), field) is True

    async def select(self, title: str, options: Sequence[str]) -> str | None:
        shown = {printable(option): option for option in options}
        chosen = await self._ask(title, {"type": "string", "title": printable(title), "enum": list(shown)})
        return shown.get(chosen) if isinstance(chosen, str) else None

    async def input(self, title: str, placeholder: str = "") -> str | None:
        field = {"type": "string", "title": printable(title), "description": printable(placeholder)}
        entered = await self._ask(title, field)
        return entered if isinstance(entered, str) else None

    def notify(self, message: str, level: str = "info") -> None:
        self._report(f"{level}: {message}\n")
