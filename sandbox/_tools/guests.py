"""Tools whose code runs inside the sandbox, in one process for each language. All that it sends is untrusted."""

import base64
import dataclasses
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import anyio
import anyio.abc
import anyio.to_thread
from pydantic import BaseModel, Field

from .._base.errors import BackendError, DeniedError, RequestError, SandboxError
from .._base.results import ImageBlock, ToolResult, ToolUpdate
from .._base.text import valid_text
from .._commands.enclosure import Enclosure
from .._commands.journal import Journal
from .._commands.service import Message, Service
from .._policy.model import SandboxPolicy
from .._workspace.distant import checked
from .context import SessionEvent, ToolAPI, ToolCall, ToolContext
from .launching import NO_RUNTIME, Language, launcher
from .renderers import RenderOptions
from .results import as_json
from .tool import Tool
from .wishes import Wishes

LOAD_SECONDS = 30
_GRACE_SECONDS, _RENDER_SECONDS = 2, 5
_MAX_TOOLS = 200


@dataclass(frozen=True)
class Guest:
    """A module, as the process is to find it."""

    language: Language
    path: str  # on the host, where the sandbox sees it; or else among `files`
    folder: str
    files: Mapping[str, bytes] | None = None


class _Described(BaseModel, strict=True):
    name: str
    label: str = Field(max_length=200)
    description: str = Field(max_length=100_000)
    parameters: dict[str, Any]
    hidden: bool
    read_only: bool
    secrets: list[str]
    hooks: list[Literal["on_session", "render_call", "render_result"]]


@dataclass(frozen=True)
class Lodging:
    """What the processes need of their sandbox."""

    policy: SandboxPolicy
    enclosure: Enclosure
    journal: Journal
    tasks: anyio.abc.TaskGroup
    secrets: Mapping[str, str]  # those that commands have anyway
    inside: Callable[[str], str]  # where commands see a path of the host
    has_kit: bool | None  # None if the host's own interpreter is in sight
    confines: bool


class Guests:
    def __init__(self, language: Language, lodging: Lodging, api: ToolAPI) -> None:
        self._language, self._lodging, self._api = language, lodging, api
        self._service: Service | None = None
        self._starting = anyio.Lock(fast_acquire=True)
        self._numbers = itertools.count(1)
        self._loads: list[Message] = []  # of the modules that a new process must load again
        self._listeners: dict[str, ToolContext] = {}  # the tools that have heard `start`
        self._names: set[str] = set()
        self._known: tuple[list[ToolCall], ToolCall | None] = [], None  # the history, and its last call that was sent

    async def load(self, guest: Guest) -> list[Tool | SandboxError] | None:
        """None if it has no factory."""
        number = next(self._numbers)
        if guest.files is None:
            place: Message = {"path": self._lodging.inside(guest.path), "folder": self._lodging.inside(guest.folder)}
        else:
            place = {
                "path": guest.path,
                "files": {name: base64.b64encode(data).decode() for name, data in guest.files.items()},
            }
        answer = await self._ask("load", load := {"module": number, **place}, LOAD_SECONDS)
        if answer is None:
            return None
        if len(described := checked(list[_Described], answer)) > _MAX_TOOLS:
            raise RequestError(f"It makes over {_MAX_TOOLS} tools. Make fewer.")
        self._loads.append(load)
        return [await anyio.to_thread.run_sync(self._tool, number, each, abandon_on_cancel=True) for each in described]

    def _tool(self, module: int, told: _Described) -> Tool | SandboxError:
        key = f"{module} {told.name}"

        async def execute(params: Message, context: ToolContext) -> ToolResult:
            asked = {"tool": key, "call_id": context.call_id, "params": params}
            return _result(await self._ask("call", asked, self._lodging.policy.max_timeout, context))

        async def on_session(event: SessionEvent, context: ToolContext) -> None:
            if event.reason != "shutdown" or (self._service and self._service.is_alive):
                asked = {
                    "tool": key,
                    "reason": event.reason,
                    "data": as_json(ToolUpdate(details=dict(event.data)))["details"],
                }
                await self._ask("event", asked, LOAD_SECONDS, context)
            self._listeners[key] = context

        async def render_call(arguments: Message, theme: object) -> str | None:
            return await self._render(key, arguments, None, RenderOptions())

        async def render_result(result: ToolResult, options: RenderOptions, theme: object, arguments: Message) -> Any:
            return await self._render(key, arguments, as_json(result), options)

        hooks = {"on_session": on_session, "render_call": render_call, "render_result": render_result}
        options: dict[str, Any] = {name: hooks[name] for name in told.hooks}
        options |= {"label": valid_text(told.label), "hidden": told.hidden, "read_only": told.read_only}
        try:
            if withheld := [
                name
                for name in told.secrets
                if name in self._lodging.policy.secrets.keys() - self._lodging.secrets.keys()
            ]:
                raise DeniedError(f"It needs the secret {withheld[0]}, which the policy keeps out of the sandbox.")
            tool = Tool(
                told.name, valid_text(told.description), told.parameters, execute, secrets=told.secrets, **options
            )
            tool.input_schema  # noqa: B018 - checked here, off the event loop
        except SandboxError as error:
            return RequestError(f"The tool {told.name[:80]!r} is left out. {error}")
        return tool

    def adopt(self, name: str) -> None:
        """This tool is in the registry, so its calls are the process's own to see."""
        self._names.add(name)

    async def _render(self, key: str, arguments: Message, result: Message | None, options: RenderOptions) -> str | None:
        if not (self._service and self._service.is_alive):
            return None
        asked = {"tool": key, "arguments": arguments, "result": result, "options": dataclasses.asdict(options)}
        text = await self._ask("render", asked, _RENDER_SECONDS)
        return self._lodging.journal.redactor.text(text)[:100_000] if isinstance(text, str) else None

    async def _settle(self, service: Service, number: int, applies: bool, reason: str) -> ToolResult | None:
        if not service.is_alive:
            raise BackendError("The action was lost when its tool's process ended. Call the tool again.")
        asked = {"number": number, "applies": applies, "reason": reason}
        answer = await self._ask("settle", asked, self._lodging.policy.max_timeout)
        return None if answer is None else _result(answer)

    async def _ask(self, method: str, arguments: Message, seconds: float, context: ToolContext | None = None) -> Any:
        enclosure = self._lodging.enclosure
        async with self._starting:
            link = await enclosure.link()
            service = self._service if self._service and self._service.is_alive else await self._start()
        try:
            return await self._put(service, method, arguments, seconds, context)
        finally:
            await service.end_if_killed()
            await enclosure.settle(link)

    async def _put(
        self, service: Service, method: str, asked: Message, seconds: float, context: ToolContext | None
    ) -> Any:
        def on_part(part: Message) -> None:
            if context:
                context._add_update(_sound(checked(ToolUpdate, part)))

        with self._wishes.on_behalf_of_this_call() as token:
            asked = {**asked, "token": token, **({"context": self._told(context)} if context else {})}
            return await service.ask(method, asked, seconds=seconds, grace=_GRACE_SECONDS, on_part=on_part)

    async def _start(self) -> Service:
        lodging = self._lodging
        prepare = partial(launcher, self._language, lodging.policy, lodging.enclosure.workdir, lodging.has_kit)
        argv, variables, opening = await anyio.to_thread.run_sync(prepare)
        link, name = await lodging.enclosure.link(), f"The process of the {self._language} tools"
        service = Service(link, name, argv, variables, on_request=lambda message: wishes.hear(message))
        self._wishes = wishes = Wishes(service, self._api, lodging.tasks, partial(self._settle, service))
        lodging.tasks.start_soon(service.pump)
        self._known = [], None
        try:
            await service.ask("open", {"cwd": lodging.enclosure.workdir, **opening}, seconds=LOAD_SECONDS, grace=0)
            for load in self._loads:
                await self._again(service, "load", load, None)
            for key, context in self._listeners.items():
                await self._again(service, "event", {"tool": key, "reason": "start", "data": {}}, context)
        except BaseException:
            service.kill("could not be started")
            if service.exit_code == NO_RUNTIME:
                raise RequestError(_GET_A_RUNTIME, code="no_runtime") from None
            raise
        self._service = service
        return service

    async def _again(self, service: Service, method: str, asked: Message, context: ToolContext | None) -> None:
        """What worked once may not now. One that takes the process with it is not tried a third time."""
        try:
            await self._put(service, method, asked, LOAD_SECONDS, context)
        except SandboxError as error:
            self._lodging.journal.warn(f"A tool module failed when its process was started afresh: {error}")
            if not service.is_alive:
                self._loads = [each for each in self._loads if each is not asked]
                self._listeners.pop(asked.get("tool", ""), None)
                raise

    def _told(self, context: ToolContext) -> Message:
        """Of the history it gets only its own tools' calls, and only those that it does not have."""
        history, (known, last) = context.session.history, self._known
        start = (
            next((at + 1 for at in range(len(history))[::-1] if history[at] is last), None)
            if known is history
            else None
        )
        self._known = history, history[-1] if history else None
        calls = [each for each in history[start:] if each.tool in self._names]
        return {
            "has_ui": self._api.has_ui,
            "has_listener": context._updates is not None,
            "model": context.session.model,
            "secrets": dict(context.secrets),
            "is_new_history": start is None,
            "history": calls and as_json(ToolUpdate(details={"calls": list(map(vars, calls))}))["details"]["calls"],
        }


_GET_A_RUNTIME = (
    "The sandbox has neither Bun nor Node 20 or later on its PATH. Install one on this machine, or with a container, "
    "in the policy's image."
)


def _sound(content: Any) -> Any:
    for block in content.content:
        if isinstance(block, ImageBlock) and not (block.data.isascii() and block.mime_type.isascii()):
            raise BackendError("The tool gave an image that is not in base64.", code="tool_failed")
    return content


def _result(answer: object) -> ToolResult:
    try:
        result: ToolResult = _sound(checked(ToolResult, answer))
    except BackendError as error:
        raise SandboxError(f"The tool's result has the wrong form. {error}", code="tool_failed") from None
    if result.is_error and not isinstance(result.details.get("error"), str):
        result.details["error"] = "tool_failed"
    return result
