"""Hosts Python tools inside the sandbox. `javascript/host.js` answers the same requests."""

import itertools
import logging
import os
from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any, cast

import anyio
import anyio.to_thread

from .._base.concurrency import invoke, owned_tasks, resolved
from .._base.errors import RequestError
from .._base.results import RunResult, ToolResult, ToolUpdate
from .._commands.journal import Journal
from .._guardrails.redaction import Redactor
from .._policy.sections import Filesystem
from .._tools import results
from .._tools.context import Session, SessionEvent, ToolAPI, ToolCall, ToolContext, current_call
from .._tools.importing import PrivatePackage
from .._tools.renderers import RenderOptions, Theme
from .._tools.tool import HOOKS, Tool, validated
from .._workspace.files import Access, Workspace
from .._workspace.resolver import Root
from .._workspace.rules import PathRules, unprotected
from .wire import Message, Request, Wire

_token: ContextVar[int | None] = ContextVar("token", default=None)  # of the call on whose behalf code runs


class _Host:
    """Stands for the host's side: as a `UI`, and as the way to run commands."""

    def __init__(self, wire: Wire) -> None:
        self._wire = wire

    def tell(self, method: str, **arguments: Any) -> None:
        self._wire.send({"ask": None, "method": method, "arguments": arguments, "call": _token.get()})

    async def ask(self, method: str, **arguments: Any) -> Any:
        return await self._wire.ask(method, arguments, _token.get())

    async def run(self, command: list[str], *, stdin: str | bytes | None = None, **options: Any) -> RunResult:
        if unknown := options.keys() - {"cwd", "env", "timeout"}:
            raise RequestError(f"exec has no option {min(unknown)} inside the sandbox. Leave it out.")
        text = os.fsdecode(stdin) if isinstance(stdin, bytes) else stdin
        return RunResult.model_validate(await self.ask("exec", command=command, stdin=text, **options))

    async def confirm(self, title: str, message: str = "") -> Any:
        return await self.ask("confirm", title=title, message=message)

    async def select(self, title: str, options: Any) -> Any:
        return await self.ask("select", title=title, options=options)

    async def input(self, title: str, placeholder: str = "") -> Any:
        return await self.ask("input", title=title, placeholder=placeholder)

    async def notify(self, message: str, level: str = "info") -> Any:
        return await self.ask("notify", message=message, level=level)


class _Log(logging.Handler):
    def __init__(self, host: _Host) -> None:
        super().__init__()
        self._host = host

    def emit(self, record: logging.LogRecord) -> None:
        self._host.tell("log", level=record.levelno, message=self.format(record))


class _Updates:
    def __init__(self, request: Request) -> None:
        self._request = request

    def add(self, update: ToolUpdate) -> None:
        self._request.send_part(results.as_json(update))


class _PlainTheme(Theme):
    def text(self, text: str, style: str = "") -> Any:
        return text


class _API(ToolAPI):
    def __init__(self, workspace: Workspace, host: _Host, journal: Journal) -> None:
        self.is_attended, self._host, self._numbers = False, host, itertools.count(1)
        self.actions: dict[int, tuple[Callable[[str], Any], Callable[[str], Any] | None]] = {}
        super().__init__(workspace, host.run, journal, lambda: host if self.is_attended else None)
        self.logger = logging.Logger("sandbox.tools")
        self.logger.addHandler(_Log(host))

    def push_pending_action(
        self, label: str, apply: Callable[[str], Any], reject: Callable[[str], Any] | None = None
    ) -> None:
        self.actions[number := next(self._numbers)] = apply, reject
        self._host.tell("pending", number=number, label=label)


class _Server:
    def __init__(self, wire: Wire) -> None:
        self._host, self._journal, self._session = _Host(wire), Journal(Redactor({}), None), Session()
        self._packages: dict[str, PrivatePackage] = {}
        self._tools: dict[str, Tool] = {}

    async def handle(self, request: Request) -> Any:
        _token.set(request.arguments.pop("token", None))
        return await getattr(self, f"_{request.method}")(request, **request.arguments)

    async def _open(self, request: Request, cwd: str, read_only: bool) -> None:
        os.chdir(cwd)
        access = Access(Root(cwd), PathRules(unprotected(Filesystem())), read_only=read_only)
        self._api = _API(Workspace(access, lambda *_: nullcontext()), self._host, self._journal)

    async def _load(self, request: Request, module: int, folder: str, path: str) -> list[Message]:
        if folder not in self._packages:
            self._packages[folder] = PrivatePackage(folder, lambda path: False)
        imported = await anyio.to_thread.run_sync(self._packages[folder].load, os.path.relpath(path, folder))
        made = await resolved(imported.factory(self._api))
        described = []
        for tool in made if isinstance(made, list | tuple) else [made]:
            if not isinstance(tool, Tool):
                raise RequestError(f"It gave a {type(tool).__name__}. A factory returns a Tool or a list of them.")
            self._tools.setdefault(f"{module} {tool.name}", tool)
            facts = {name: getattr(tool, name) for name in ("name", "label", "description", "hidden", "read_only")}
            hooks = [name for name in HOOKS if getattr(tool, name)]
            described.append(facts | {"secrets": list(tool.secrets), "parameters": tool.input_schema, "hooks": hooks})
        return described

    async def _within(self, request: Request, told: Message, call_id: str, work: Callable[..., Any], first: Any) -> Any:
        session, self._api.is_attended = self._session, told["has_ui"]
        session.model = told["model"]
        session.history[0 if told["is_new_history"] else len(session.history) :] = [
            ToolCall(**each) for each in told["history"]
        ]
        updates = cast(Any, _Updates(request)) if told["has_listener"] else None
        context = ToolContext(
            call_id, session, told["secrets"], updates, self._journal, partial(self._host.tell, "abort")
        )
        current_call.set(context)
        return await _to_its_end(context, work, first, context)

    async def _call(self, request: Request, tool: str, call_id: str, params: Message, context: Message) -> Message:
        found = self._tools[tool]
        value = await self._within(request, context, call_id, found.execute, validated(found, params))
        return results.as_json(results.from_value(value))

    async def _event(self, request: Request, tool: str, reason: str, data: Message, context: Message) -> None:
        if listener := self._tools[tool].on_session:
            await self._within(request, context, "", listener, SessionEvent(reason, data))

    async def _settle(self, request: Request, number: int, applies: bool, reason: str) -> Message | None:
        work = self._api.actions.pop(number)[0 if applies else 1]
        value = await invoke(work, reason) if work else None
        return None if value is None else results.as_json(results.from_value(value))

    async def _render(self, request: Request, tool: str, arguments: Message, result: Any, options: Message) -> Any:
        found, theme = cast(Any, self._tools[tool]), _PlainTheme()
        try:
            if result is None:
                made = found.render_call(arguments, theme)
            else:
                made = found.render_result(ToolResult(**result), RenderOptions(**options), theme, arguments)
        except ImportError:  # rich may not be here
            return None
        return made if isinstance(made, str) else getattr(made, "plain", None)


async def _to_its_end(context: ToolContext, work: Callable[..., Any], *arguments: Any) -> Any:
    """A plain tool's thread is waited for, so that the host ends one that ignores its cancellation."""

    async def pass_on_cancellation() -> None:
        try:
            await anyio.sleep_forever()
        finally:
            if not is_done:
                await context._cancel()

    is_done = False
    async with owned_tasks() as tasks:
        tasks.start_soon(pass_on_cancellation)
        try:
            value = await invoke(work, *arguments, abandon=False)
        except Exception:
            is_done = True
            raise
        is_done = True
        return value


def main() -> None:
    wire = Wire()
    anyio.run(wire.serve, _Server(wire).handle)
