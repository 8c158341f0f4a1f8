"""A sandbox that another process of this user's runs. Commands and tool calls pass through that one's pipeline."""

import os
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any, NoReturn

import anyio
import anyio.to_thread

from .._base.concurrency import owned_tasks, resolved
from .._base.errors import RequestError, SandboxError
from .._base.results import Enforcement, Notice, RunResult, ToolResult, ToolUpdate, restore_bytes
from .._commands.journal import Journal
from .._commands.output import OnUpdate, Stream, Updates
from .._commands.process import OnOutput
from .._commands.runner import Command, Input, Request, checked_input
from .._control import finding, wire
from .._control.client import Client
from .._control.connection import Connection
from .._control.folders import Address
from .._guardrails.redaction import Redactor
from .._policy.model import SandboxPolicy
from .._tools import renderers
from .._tools.context import UI, current_ui
from .._tools.registry import Inventory, ToolStatus
from .._tools.tool import Tool, ToolList
from .interface import Engine, Setup

_QUESTIONS = ("confirm", "select", "input", "notify")
_STREAMS: dict[int, Stream] = {wire.DATA: "stdout", wire.STDERR: "stderr"}
# What only the program that opened a sandbox can do.
_OWNERS_OWN = (
    "workspace",
    "files",
    "jobs",
    "shells",
    "start",
    "forward",
    "connect",
    "set_network",
    "snapshot",
    "announce",
)


class JoinedEngine:
    """The part of `Engine` that `run`, `shell`, `call` and `mcp` need."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self.services: Mapping[str, Engine] = {}
        self._journal = Journal(Redactor({}), None)
        self._env: dict[str, str] = {}
        self._latest_hints: tuple[RunResult | None, list[str]] = (None, [])
        self._is_closed = False

    def __getattr__(self, name: str) -> NoReturn:
        if name in _OWNERS_OWN:
            raise _not_owner(name)
        raise AttributeError(name)

    @property
    def history(self) -> NoReturn:
        raise _not_owner("checkpoints")

    def operation(self, name: str, arguments: dict[str, Any]) -> NoReturn:
        raise _not_owner(name)

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[Any]:
        self._address = await anyio.to_thread.run_sync(_find, self._setup.joined)
        self.id = self._address.id
        described = await self._request("describe", {})
        self.enforcement = Enforcement(**described["enforcement"])
        self.policy = SandboxPolicy(**described["policy"])
        self._note_tools(await self._request("call", {}))
        try:
            yield self
        finally:
            self._is_closed = True

    # One request

    async def _request(
        self,
        method: str,
        arguments: wire.Message,
        *,
        stdin: bytes | AsyncIterable[bytes] | None = None,
        resizes: AsyncIterable[tuple[int, int]] | None = None,
        on_output: OnOutput | None = None,
        on_event: Callable[[wire.Message], Awaitable[None]] | None = None,
    ) -> Any:
        """A cancellation closes the connection, and the owner then ends the request."""
        if self._is_closed:
            raise RequestError("The sandbox is closed. Use it inside its `with` block.", code="closed")
        ui = current_ui.get() or self._setup.ui
        credits = anyio.Semaphore(wire.INPUT_WINDOW)
        client = await anyio.to_thread.run_sync(Client, self._address)
        async with await Connection.over(client.socket) as connection, owned_tasks() as tasks:
            await connection.send(wire.REQUEST, {"method": method, "arguments": arguments | {"can_ask": bool(ui)}})
            is_feeding = False
            while True:
                kind, payload = await connection.receive()
                if kind == wire.RESULT:
                    return wire.result_of(payload)
                if kind in _STREAMS and on_output:
                    await on_output(_STREAMS[kind], payload)
                elif kind == wire.CREDIT and is_feeding:
                    credits.release()
                elif kind == wire.CREDIT and stdin is not None:
                    # No input is read before the command has started, since it may be the answer to a question.
                    is_feeding = True
                    tasks.start_soon(_feed, connection, stdin, credits)
                    if resizes:
                        tasks.start_soon(_follow_sizes, connection, resizes)
                elif kind == wire.EVENT and on_event:
                    await on_event(wire.decode(payload))
                elif kind == wire.QUESTION and ui:
                    tasks.start_soon(_answer, connection, ui, wire.decode(payload))

    # Commands

    async def run(
        self, request: Request, stdin: Input, on_update: OnUpdate | None, on_output: OnOutput | None
    ) -> RunResult:
        updates = Updates(on_update, "", self._journal) if on_update else None

        async def pass_on(stream: Stream, data: bytes) -> None:
            if updates:
                updates.add_output(stream, data)
            if on_output:
                await on_output(stream, data)

        given = checked_input(stdin)
        arguments = {
            "command": _words(request.command),
            "cwd": None if request.cwd is None else os.fspath(request.cwd),
            "env": {**self._env, **(request.env or {})},
            "timeout": request.timeout,
            "user": request.user,
            "has_input": given is not None,
            "streams": bool(on_update or on_output),
            "captures": True,
        }
        async with _delivering(updates):
            answer = await self._request("run", arguments, stdin=given, on_output=pass_on)
        done = RunResult(**answer["done"]).model_copy(update={"notices": self._note_notices(answer)})
        restore_bytes(done, answer.get("bytes", {}))
        self._latest_hints = (done, answer["hints"])
        return done

    async def converse(
        self, request: Request, stdin: Input, on_output: OnOutput, resizes: AsyncIterable[tuple[int, int]] | None
    ) -> int:
        arguments = {
            "command": _words(request.command),
            "env": {**self._env, **(request.env or {})},
            "size": request.terminal_size,
            "user": request.user,
        }
        keys = checked_input(stdin) or b""
        answer = await self._request("converse", arguments, stdin=keys, resizes=resizes, on_output=on_output)
        self._note_notices(answer)
        return int(answer["exit_code"])

    def _note_notices(self, answer: wire.Message) -> tuple[str, ...]:
        notices = tuple(Notice(each["text"], each["code"], **each["details"]) for each in answer["notices"])
        for notice in notices:
            self._journal.notify(notice)
        return notices

    def hints(self, result: RunResult) -> list[str]:
        latest, hints = self._latest_hints
        return hints if latest is result else []

    def set_env(self, env: Mapping[str, str]) -> None:
        self._env = dict(env)

    # Tools

    async def call(self, name: str, arguments: object, on_update: OnUpdate | None, call_id: str | None) -> ToolResult:
        async def pass_on(update: wire.Message) -> None:
            if on_update:
                await resolved(on_update(ToolUpdate(**update)))

        given = dict(arguments) if isinstance(arguments, Mapping) else arguments
        try:
            answer = await self._request(
                "call", {"name": name, "arguments": given, "call_id": call_id}, on_event=pass_on
            )
        except SandboxError as error:
            return ToolResult.from_error(error)
        self._note_tools(answer)
        return ToolResult(**answer["result"])

    def _note_tools(self, answer: wire.Message) -> None:
        statuses = {each["name"]: ToolStatus(_stand_in(each), *each["status"]) for each in answer["tools"]}
        self.inventory = Inventory(statuses, [], answer["pending_actions"])
        self.tools = ToolList(status.tool for status in statuses.values() if status.state == "active")

    # The rest of what a front uses

    @property
    def notices(self) -> list[str]:
        return list(self._journal.notices)

    def notify(self, notice: str) -> None:
        self._journal.notify(notice)

    def redact(self, text: str) -> str:
        """The secrets stay with the owner, which redacts all that it sends."""
        return text

    async def warm_up(self) -> None:
        """Starting is the owner's business."""

    def prepare_to_close(self, failure: BaseException | None) -> None:
        """Leaving changes nothing in the sandbox."""


def _not_owner(name: str) -> RequestError:
    return RequestError(
        f"A sandbox that was joined has no `{name}`. It runs commands and calls tools.", code="not_owner"
    )


def _find(wanted: str | None) -> Address:
    try:
        return finding.find(wanted)[0]
    except RequestError as error:
        if error.code != "no_such_sandbox" or not wanted or not _is_a_view(wanted):
            raise
        raise RequestError(
            f"{wanted} is a kept view, and no running sandbox. To go on in it, add --private, "
            f"or in Python pass view={wanted!r}.",
            code=error.code,
        ) from None


def _is_a_view(wanted: str) -> bool:
    from .._views.lifetime import find_view

    try:
        find_view(wanted)
    except (SandboxError, OSError):
        return False
    return True


def _words(command: Command | None) -> str | list[str] | None:
    if command is None or isinstance(command, str):
        return command
    try:
        return [os.fsdecode(word) for word in command]
    except TypeError:
        raise RequestError("A command is a string for the shell, or a list of arguments.") from None


@asynccontextmanager
async def _delivering(updates: Updates | None) -> AsyncIterator[None]:
    if updates is None:
        yield
        return
    async with updates.delivering():
        yield


def _stand_in(told: wire.Message) -> Tool:
    """It describes the owner's tool. A custom tool's renderers are the owner's code, so its results are drawn plain."""
    name = told["name"]
    drawn = renderers.BUILT_IN.get(name, {}) if told["status"][0] == "built-in" else {}
    return Tool(
        name, told["description"], told["schema"], _not_here, label=told["label"], read_only=told["read_only"], **drawn
    )


def _not_here(params: object, context: object) -> NoReturn:
    raise RequestError("This tool runs in the program that opened the sandbox. Use `call`.")


async def _feed(connection: Connection, stdin: bytes | AsyncIterable[bytes], credits: anyio.Semaphore) -> None:
    async def send(data: bytes) -> None:
        for start in range(0, len(data), wire.INPUT_CHUNK):
            await credits.acquire()
            await connection.send(wire.DATA, data[start : start + wire.INPUT_CHUNK])

    if isinstance(stdin, bytes):
        await send(stdin)
    else:
        async for data in stdin:
            await send(data)
    await connection.send(wire.END)


async def _follow_sizes(connection: Connection, sizes: AsyncIterable[tuple[int, int]]) -> None:
    async for rows, columns in sizes:
        await connection.send(wire.RESIZE, {"rows": rows, "columns": columns})


async def _answer(connection: Connection, ui: UI, question: wire.Message) -> None:
    if question["method"] not in _QUESTIONS:
        raise wire.garbled()
    answer = await resolved(getattr(ui, question["method"])(*question["arguments"]))
    await connection.send(wire.ANSWER, {"number": question["number"], "answer": answer})
