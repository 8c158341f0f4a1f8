"""The one path of every operation: record, validate, authorise, execute, redact."""

import itertools
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import anyio
import anyio.from_thread
import anyio.lowlevel
from pydantic import BaseModel

from .._base.concurrency import invoke, is_on_the_loop, resolved
from .._base.errors import DeniedError, SandboxError
from .._base.results import ToolResult
from .._commands.descriptors import ShortageExplained
from .._commands.journal import Journal
from .._commands.output import OnUpdate, Updates
from . import results
from .context import Session, SessionEvent, ToolCall, ToolContext, current_call
from .registry import Registry
from .tool import Tool, validated

_MAX_HISTORY = 10_000
# A built-in tool's arguments and details can hold whole files, so the history keeps only the short ones.
_MAX_REMEMBERED_TEXT = 1000
_EVENT_SECONDS = 30


@dataclass(frozen=True)
class Hooks:
    before_call: Callable[[ToolCall], Any] | None
    after_call: Callable[[ToolCall, ToolResult], Any] | None
    on_abort: Callable[[], object] | None
    sees_operations: bool  # `before_call` is asked about every operation, and not only about tool calls.


@dataclass
class Operation:
    call_id: str
    updates: Updates | None = None
    # The fields of the audit log's record of how it ended.
    ending: dict[str, Any] = field(default_factory=lambda: {"outcome": "ok"})


class Pipeline:
    def __init__(self, session: Session, secrets: Mapping[str, str], journal: Journal, hooks: Hooks) -> None:
        self._session = session
        self._secrets = secrets
        self._journal = journal
        self._hooks = hooks
        self._numbers = itertools.count(1)
        self.last_ending = 0.0  # when an operation last ended, by the monotonic clock
        self._loop = anyio.lowlevel.current_token()

    def _next_id(self) -> str:
        return f"call-{next(self._numbers)}"

    @asynccontextmanager
    async def operation(
        self,
        name: str,
        arguments: Any,
        *,
        on_update: OnUpdate | None = None,
        call_id: str | None = None,
        is_tool: bool = False,
    ) -> AsyncIterator[Operation]:
        """Record an operation and its outcome, and ask the hook. All that a sandbox does runs inside this.

        For a tool call the hook is asked later, once the arguments are known to be valid.
        """
        call_id = call_id or self._next_id()
        await self._journal.record_before("call", call_id=call_id, tool=name, arguments=arguments)
        with self._recording_outcome(call_id, self._journal.record_after) as operation:
            if self._hooks.sees_operations and not is_tool:
                await self._ask_hook(ToolCall(call_id, name, arguments))
            if on_update is None:
                yield operation
            else:
                operation.updates = Updates(on_update, call_id, self._journal)
                async with operation.updates.delivering():
                    yield operation

    @contextmanager
    def blocking_operation(self, name: str, arguments: dict[str, Any]) -> Iterator[None]:
        """As `operation`, for the methods of `Workspace`, which block and may be called from any thread."""
        call = ToolCall(self._next_id(), name, arguments)
        self._journal.record("call", call_id=call.call_id, tool=name, arguments=arguments)
        with self._recording_outcome(call.call_id, self._journal.record):
            if self._hooks.sees_operations and self._hooks.before_call:
                self._ask_hook_blocking(call)
            yield

    @contextmanager
    def _recording_outcome(self, call_id: str, record: Callable[..., None]) -> Iterator[Operation]:
        began = time.monotonic()
        operation = Operation(call_id)
        try:
            with ShortageExplained():
                yield operation
        except BaseException as error:
            operation.ending["outcome"] = _outcome_of(error)
            raise
        finally:
            self.last_ending = time.monotonic()
            record("result", duration=self.last_ending - began, call_id=call_id, **operation.ending)

    def _ask_hook_blocking(self, call: ToolCall) -> None:
        if not is_on_the_loop():
            anyio.from_thread.run(self._ask_hook, call, token=self._loop)
            return
        # We are blocking the event loop, so the coroutine is stepped once by hand. If it finishes, that
        # raises StopIteration. If it would wait, nothing could ever wake it, and the operation is refused.
        with closing(self._ask_hook(call)) as asking, suppress(StopIteration):
            asking.send(None)
            raise DeniedError(
                f"before_call waits, so {call.tool} cannot ask it from the event loop. Call it in a thread.",
                code="blocked",
            )

    async def call(
        self, registry: Registry, name: str, arguments: object, on_update: OnUpdate | None, call_id: str | None
    ) -> ToolResult:
        """Call a tool. A failure comes back as a result, for the model to read."""
        try:
            async with self.operation(name, arguments, on_update=on_update, call_id=call_id, is_tool=True) as operation:
                result = await self._run(registry, name, arguments, operation.call_id, operation.updates)
                if result.is_error:
                    operation.ending["outcome"] = result.details["error"]
                if "exit_code" in result.details:
                    operation.ending["exit_code"] = result.details["exit_code"]
                return result
        except SandboxError as error:
            return results.cleaned(ToolResult.from_error(error), self._journal.redactor)

    async def _run(
        self, registry: Registry, name: str, arguments: object, call_id: str, updates: Updates | None
    ) -> ToolResult:
        call = None  # It is made only if something will read it, and only of valid arguments.
        try:
            tool = registry.find(name)
            params = validated(tool, arguments)
            if registry.has_custom_tools or self._hooks.before_call or self._hooks.after_call:
                call = ToolCall(call_id, name, _as_dictionary(params))
                await self._ask_hook(call)
            result = await self._execute(tool, params, self._context(tool, call_id, updates))
        except (Exception, SystemExit) as error:
            result = ToolResult.from_error(error)

        is_built_in = registry.is_built_in(name)
        result = await self._finish(call, result, is_built_in)
        if result.is_error:
            result.details.setdefault("error", "tool_failed")
        if call and registry.has_custom_tools:  # Only they read the history.
            self._add_to_history(call, result, is_built_in)
        return result

    async def _finish(self, call: ToolCall | None, result: ToolResult, is_built_in: bool) -> ToolResult:
        """Let `after_call` rewrite a result, and then redact and cut it."""
        redactor = self._journal.redactor
        after_call = self._hooks.after_call
        try:
            if call and after_call:
                rewritten = await resolved(after_call(call, result))
                if rewritten is not None:
                    result = results.from_value(rewritten)
            # Our own tools give only JSON's types, but a hook may have put in anything.
            return results.cleaned(result, redactor, is_json_ready=is_built_in and not after_call)
        except Exception as error:
            # The result is withheld, since the hook may have been there to take something out of it.
            message = f"The call ran, but its result could not be processed: {error!r}"
            return results.cleaned(results.failure("result_withheld", message), redactor)

    async def _ask_hook(self, call: ToolCall) -> None:
        """`before_call` blocks a call by returning False or a reason. If it raises, the call is blocked too."""
        if not self._hooks.before_call:
            return
        try:
            answer = await resolved(self._hooks.before_call(call))
        except Exception as error:
            answer = f"the check before it failed ({error!r})"
        if answer is False or isinstance(answer, str):
            raise DeniedError(f"The host blocked this call: {answer or 'no reason was given'}", code="blocked")

    async def _execute(self, tool: Tool, params: object, context: ToolContext) -> ToolResult:
        token = current_call.set(context)
        try:
            with ShortageExplained():
                return results.from_value(await invoke(tool.execute, params, context))
        except anyio.get_cancelled_exc_class():
            await context._cancel()
            raise
        finally:
            current_call.reset(token)

    def _context(self, tool: Tool, call_id: str, updates: Updates | None) -> ToolContext:
        """A tool gets only the secrets that it declares."""
        for name in tool.secrets:
            if name not in self._secrets:
                raise DeniedError(f"{tool.name} needs the secret {name}. The operator can add it to [secrets].")
        secrets = {name: self._secrets[name] for name in tool.secrets}
        return ToolContext(call_id, self._session, secrets, updates, self._journal, self._abort)

    def _abort(self) -> None:
        if self._hooks.on_abort:
            self._hooks.on_abort()
        else:
            self._journal.warn("A tool asked to abort, but the host has set no on_abort.")

    def _add_to_history(self, call: ToolCall, result: ToolResult, is_built_in: bool) -> None:
        arguments = self._journal.redactor.value(call.arguments)
        details = result.details
        if is_built_in:
            arguments = _without_long_values(arguments)
            details = _without_long_values(details)
        self._session.history.append(ToolCall(call.call_id, call.tool, arguments, details, result.is_error))
        del self._session.history[:-_MAX_HISTORY]

    async def announce(self, registry: Registry, event: SessionEvent) -> None:
        """Tell each tool that has an `on_session`. One that fails or hangs does not stop the others."""
        for tool in registry.listeners():
            assert tool.on_session is not None
            try:
                with anyio.fail_after(_EVENT_SECONDS):
                    await invoke(tool.on_session, event, self._context(tool, self._next_id(), None))
            except (Exception, SystemExit) as error:
                self._journal.warn(f"on_session of the tool {tool.name} failed on {event.reason}: {error!r}")


def _outcome_of(error: BaseException) -> str:
    if isinstance(error, SandboxError):
        return error.code
    if isinstance(error, Exception):
        return "failed"
    return "cancelled"


def _as_dictionary(params: BaseModel | dict[str, Any]) -> dict[str, Any]:
    if isinstance(params, dict):
        return dict(params)
    return params.model_dump()


def _without_long_values(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if len(str(value)) <= _MAX_REMEMBERED_TEXT}
