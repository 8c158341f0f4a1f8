"""Tools whose code runs inside the sandbox, in one process for each language. All that it sends is untrusted."""

import base64
import dataclasses
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeVar

import anyio
import anyio.abc
import anyio.to_thread
from pydantic import BaseModel, Field

from .._base.errors import BackendError, DeniedError, RequestError, SandboxError
from .._base.results import ImageBlock, ToolResult, ToolUpdate
from .._base.text import valid_text
from .._commands.journal import Journal
from .._commands.lifecycle import Lifecycle
from .._commands.service import Message, Service
from .._policy.model import SandboxPolicy
from .._workspace.distant import checked
from .callbacks import HostCallbacks
from .context import SessionEvent, ToolAPI, ToolCall, ToolContext
from .launching import NO_RUNTIME, Language, launch_for
from .renderers import RenderOptions
from .results import as_json, json_ready
from .tool import Tool

_Content = TypeVar("_Content", ToolResult, ToolUpdate)

_LOAD_SECONDS = 30
_RENDER_SECONDS = 5
_GRACE_SECONDS = 2  # A process that takes longer to stop a cancelled call is killed, with all its other calls.
_MAX_TOOLS = 200
_MAX_RENDERED_TEXT = 100_000
_NO_RUNTIME_MESSAGE = (
    "The sandbox has neither Bun nor Node 20 or later on its PATH. Install one on this machine, or with a container, "
    "in the policy's image."
)


@dataclass(frozen=True)
class SandboxedModule:
    """A module that is to run inside. Either the sandbox sees it where it lies, or it is sent as `files`."""

    language: Language
    path: str  # On the host, or else among `files`.
    folder: str
    files: Mapping[str, bytes] | None = None


class _ToolDescription(BaseModel, strict=True):
    """What the process says about one of its tools."""

    name: str
    label: str = Field(max_length=200)
    description: str = Field(max_length=100_000)
    parameters: dict[str, Any]
    hidden: bool
    read_only: bool
    secrets: list[str]
    hooks: list[Literal["on_session", "render_call", "render_result"]]


@dataclass(frozen=True)
class SandboxParts:
    """The parts of a sandbox that its tool processes need."""

    policy: SandboxPolicy
    lifecycle: Lifecycle
    journal: Journal
    tasks: anyio.abc.TaskGroup
    secrets: Mapping[str, str]  # Only those that commands have anyway.
    path_inside: Callable[[str], str]  # Where commands see a path of the host.
    has_kit: bool | None  # None if commands see the host's own interpreter.
    confines: bool


class ToolProcess:
    """The process that runs one language's tools. It starts at first use, and again if it has ended."""

    def __init__(self, language: Language, sandbox: SandboxParts, api: ToolAPI) -> None:
        self._language = language
        self._sandbox = sandbox
        self._api = api
        self._service: Service | None = None
        self._start_lock = anyio.Lock(fast_acquire=True)
        self._module_numbers = itertools.count(1)
        self._registered_names: set[str] = set()
        # What a new process is told again: the modules to load, and the tools that have heard `start`.
        self._load_requests: list[Message] = []
        self._started_tools: dict[str, ToolContext] = {}
        # The session's history, and the last call in it, when the process was last told of it.
        self._sent_history: list[ToolCall] | None = None
        self._last_sent_call: ToolCall | None = None

    # Loading.

    async def load(self, module: SandboxedModule) -> list[Tool | SandboxError] | None:
        """Each of its tools, or the reason for leaving that one out. None if the module has no factory."""
        number = next(self._module_numbers)
        request = self._load_request(number, module)
        answer = await self._ask("load", request, _LOAD_SECONDS)
        if answer is None:
            return None
        descriptions = checked(list[_ToolDescription], answer)
        if len(descriptions) > _MAX_TOOLS:
            raise RequestError(f"It makes over {_MAX_TOOLS} tools. Make fewer.")
        self._load_requests.append(request)

        tools = []
        for description in descriptions:
            # Checking a hostile schema can take a second, which the event loop must not spend.
            tool = await anyio.to_thread.run_sync(self._make_tool, number, description, abandon_on_cancel=True)
            tools.append(tool)
        return tools

    def _load_request(self, number: int, module: SandboxedModule) -> Message:
        if module.files is None:
            path_inside = self._sandbox.path_inside
            return {"module": number, "path": path_inside(module.path), "folder": path_inside(module.folder)}
        files = {name: base64.b64encode(content).decode() for name, content in module.files.items()}
        return {"module": number, "path": module.path, "files": files}

    def _make_tool(self, module_number: int, description: _ToolDescription) -> Tool | SandboxError:
        """A tool for the registry, whose functions forward to the process."""
        key = f"{module_number} {description.name}"

        async def execute(params: Message, context: ToolContext) -> ToolResult:
            return await self._execute(key, params, context)

        async def on_session(event: SessionEvent, context: ToolContext) -> None:
            await self._on_session(key, event, context)

        async def render_call(arguments: Message, theme: object) -> str | None:
            return await self._render(key, arguments, None, RenderOptions())

        async def render_result(result: ToolResult, options: RenderOptions, theme: object, arguments: Message) -> Any:
            return await self._render(key, arguments, as_json(result), options)

        forwarders = {"on_session": on_session, "render_call": render_call, "render_result": render_result}
        hooks: dict[str, Any] = {name: forwarders[name] for name in description.hooks}
        try:
            self._require_secrets_allowed_inside(description.secrets)
            tool = Tool(
                description.name,
                valid_text(description.description),
                description.parameters,
                execute,
                label=valid_text(description.label),
                hidden=description.hidden,
                read_only=description.read_only,
                secrets=description.secrets,
                **hooks,
            )
            tool.input_schema  # noqa: B018 - The first use checks the schema.
        except SandboxError as error:
            return RequestError(f"The tool {description.name[:80]!r} is left out. {error}")
        return tool

    def _require_secrets_allowed_inside(self, names: list[str]) -> None:
        """By declaring a secret, a tool must not get one whose value the policy keeps on the host."""
        for name in names:
            if name in self._sandbox.policy.secrets and name not in self._sandbox.secrets:
                raise DeniedError(f"It needs the secret {name}, which the policy keeps out of the sandbox.")

    def mark_registered(self, name: str) -> None:
        """Let the process see this tool's calls in the history.

        It is not enough that the process claims the name, or it could claim `bash` and read those calls.
        """
        self._registered_names.add(name)

    # What the tools forward. `key` names a tool to the process.

    async def _execute(self, key: str, params: Message, context: ToolContext) -> ToolResult:
        request = {"tool": key, "call_id": context.call_id, "params": params}
        answer = await self._ask("call", request, self._sandbox.policy.max_timeout, context)
        return _checked_result(answer)

    async def _on_session(self, key: str, event: SessionEvent, context: ToolContext) -> None:
        # A process that has ended is not started again only to be told of the shutdown.
        if event.reason != "shutdown" or self._running_service():
            request = {"tool": key, "reason": event.reason, "data": json_ready(dict(event.data))}
            await self._ask("event", request, _LOAD_SECONDS, context)
        self._started_tools[key] = context

    async def _render(self, key: str, arguments: Message, result: Message | None, options: RenderOptions) -> str | None:
        """None asks for the default rendering. No process is started just to draw something."""
        if not self._running_service():
            return None
        request = {"tool": key, "arguments": arguments, "result": result, "options": dataclasses.asdict(options)}
        text = await self._ask("render", request, _RENDER_SECONDS)
        if not isinstance(text, str):
            return None
        return self._sandbox.journal.redactor.text(text)[:_MAX_RENDERED_TEXT]

    async def _resolve_action(self, service: Service, number: int, applies: bool, reason: str) -> ToolResult | None:
        """Apply or reject an action that the process `service` has left pending."""
        if not service.is_alive:
            raise BackendError("The action was lost when its tool's process ended. Call the tool again.")
        request = {"number": number, "applies": applies, "reason": reason}
        answer = await self._ask("settle", request, self._sandbox.policy.max_timeout)
        if answer is None:
            return None
        return _checked_result(answer)

    # Speaking to the process.

    def _running_service(self) -> Service | None:
        if self._service and self._service.is_alive:
            return self._service
        return None

    async def _ask(self, method: str, request: Message, seconds: float, context: ToolContext | None = None) -> Any:
        """Ask the process, which is started if need be."""
        lifecycle = self._sandbox.lifecycle
        async with self._start_lock:
            link = await lifecycle.link()
            service = self._running_service() or await self._start()
        try:
            return await self._ask_service(service, method, request, seconds, context)
        finally:
            # A tool can change files as a command can, so protection checks them afterwards.
            # A process that has been killed must be dead first, or it could write after that check.
            await service.wait_for_exit_if_killed()
            await lifecycle.settle(link)

    async def _ask_service(
        self, service: Service, method: str, request: Message, seconds: float, context: ToolContext | None
    ) -> Any:
        def on_update(untrusted: Message) -> None:
            if context:
                context._add_update(_with_valid_images(checked(ToolUpdate, untrusted)))

        with self._callbacks.token_for_current_call() as token:
            request = {**request, "token": token}
            if context:
                request["context"] = self._describe_context(context)
            return await service.ask(method, request, seconds=seconds, grace=_GRACE_SECONDS, on_part=on_update)

    async def _start(self) -> Service:
        sandbox = self._sandbox
        workdir = sandbox.lifecycle.workdir
        launch = await anyio.to_thread.run_sync(launch_for, self._language, sandbox.policy, workdir, sandbox.has_kit)
        link = await sandbox.lifecycle.link()

        def on_request(message: Message) -> None:
            callbacks.handle(message)

        name = f"The process of the {self._language} tools"
        service = Service(link, name, launch.argv, launch.variables, on_request=on_request)
        callbacks = HostCallbacks(service, self._api, sandbox.tasks, partial(self._resolve_action, service))
        self._callbacks = callbacks
        self._sent_history = None
        sandbox.tasks.start_soon(service.pump)
        try:
            opening = {"cwd": sandbox.lifecycle.workdir, **launch.opening}
            await service.ask("open", opening, seconds=_LOAD_SECONDS, grace=0)
            await self._restore_state(service)
        except BaseException:
            service.kill("could not be started")
            if service.exit_code == NO_RUNTIME:
                raise RequestError(_NO_RUNTIME_MESSAGE, code="no_runtime") from None
            raise
        self._service = service
        return service

    async def _restore_state(self, service: Service) -> None:
        """Bring a new process to where the last one was."""
        for request in self._load_requests:
            await self._repeat(service, "load", request, None)
        for key, context in self._started_tools.items():
            await self._repeat(service, "event", {"tool": key, "reason": "start", "data": {}}, context)

    async def _repeat(self, service: Service, method: str, request: Message, context: ToolContext | None) -> None:
        """A request that worked once may fail now, and must not keep the other tools from starting."""
        try:
            await self._ask_service(service, method, request, _LOAD_SECONDS, context)
        except SandboxError as error:
            self._sandbox.journal.warn(f"A tool module failed when its process was started afresh: {error}")
            if service.is_alive:
                return
            # It has ended the process, so the next start leaves it out.
            if method == "load":
                self._load_requests = [other for other in self._load_requests if other is not request]
            else:
                self._started_tools.pop(request["tool"], None)
            raise

    def _describe_context(self, context: ToolContext) -> Message:
        """Of the history, the process gets only its own tools' calls, and only those that it does not have yet."""
        history = context.session.history
        first_unsent = self._first_unsent_call(history)
        self._sent_history = history
        self._last_sent_call = history[-1] if history else None
        calls = [vars(call) for call in history[first_unsent:] if call.tool in self._registered_names]
        return {
            "has_ui": self._api.has_ui,
            "has_listener": context._updates is not None,
            "model": context.session.model,
            "secrets": dict(context.secrets),
            "is_new_history": first_unsent is None,
            "history": json_ready(calls),
        }

    def _first_unsent_call(self, history: list[ToolCall]) -> int | None:
        """Its index, or None if all must be sent: the process is new, or the host has replaced or cut the history."""
        if history is not self._sent_history:
            return None
        for index in reversed(range(len(history))):
            if history[index] is self._last_sent_call:
                return index + 1
        return None


def _with_valid_images(content: _Content) -> _Content:
    """Unlike text, an image is passed on as it is. So it must hold nothing that could not be encoded later."""
    for block in content.content:
        if isinstance(block, ImageBlock) and not (block.data.isascii() and block.mime_type.isascii()):
            raise BackendError("The tool gave an image that is not in base64.", code="tool_failed")
    return content


def _checked_result(untrusted: object) -> ToolResult:
    try:
        result = _with_valid_images(checked(ToolResult, untrusted))
    except BackendError as error:
        raise SandboxError(f"The tool's result has the wrong form. {error}", code="tool_failed") from None
    # The error's code goes into the audit log, as the call's outcome.
    if result.is_error and not isinstance(result.details.get("error"), str):
        result.details["error"] = "tool_failed"
    return result
