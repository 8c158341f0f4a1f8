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
_MAX_REMEMBERED_TEXT = 1000  # of a built-in tool's arguments and details, which can hold whole files
_EVENT_SECONDS = 30


@dataclass(frozen=True)
class Hooks:
    before_call: Callable[[ToolCall], Any] | None
    after_call: Callable[[ToolCall, ToolResult], Any] | None
    on_abort: Callable[[], object] | None
    sees_operations: bool  # before_call is asked about more than tool calls


@dataclass
class Operation:
    call_id: str
    updates: Updates | None = None
    ending: dict[str, Any] = field(default_factory=lambda: {"outcome": "ok"})  # for the audit log


class Pipeline:
    def __init__(self, session: Session, secrets: Mapping[str, str], journal: Journal, hooks: Hooks) -> None:
        self._session, self._secrets, self._journal, self._hooks = session, secrets, journal, hooks
        self._numbers = itertools.count(1)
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
        """Around all that a sandbox does. A tool's hook is asked later, once its arguments are known to be valid."""
        call_id = call_id or self._next_id()
        await self._journal.record_before("call", call_id=call_id, tool=name, arguments=arguments)
        with self._ending(call_id) as operation:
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
        """The same, for the methods of `Workspace`, which any thread may call and none awaits."""
        call = ToolCall(self._next_id(), name, arguments)
        self._journal.record("call", call_id=call.call_id, tool=name, arguments=arguments)
        with self._ending(call.call_id, self._journal.record):
            if self._hooks.sees_operations and self._hooks.before_call:
                self._ask_hook_blocking(call)
            yield

    @contextmanager
    def _ending(self, call_id: str, record: Callable[..., None] | None = None) -> Iterator[Operation]:
        began, operation = time.monotonic(), Operation(call_id)
        try:
            with ShortageExplained():
                yield operation
        except BaseException as error:
            operation.ending["outcome"] = error.code if isinstance(error, SandboxError) else _other_outcome(error)
            raise
        finally:
            (record or self._journal.record_after)(
                "result", duration=time.monotonic() - began, call_id=call_id, **operation.ending
            )

    def _ask_hook_blocking(self, call: ToolCall) -> None:
        if not is_on_the_loop():
            anyio.from_thread.run(self._ask_hook, call, token=self._loop)
            return
        # On the event loop, a hook that does not wait can still be run to its end.
        with closing(self._ask_hook(call)) as asking, suppress(StopIteration):
            asking.send(None)
            raise DeniedError(
                f"before_call waits, so {call.tool} cannot ask it from the event loop. Call it in a thread.",
                code="blocked",
            )

    async def call(
        self, registry: Registry, name: str, arguments: object, on_update: OnUpdate | None, call_id: str | None
    ) -> ToolResult:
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
        call = None
        try:
            tool = registry.find(name)
            params = validated(tool, arguments)
            if registry.has_custom_tools or self._hooks.before_call or self._hooks.after_call:
                call = ToolCall(call_id, name, dict(params) if isinstance(params, dict) else params.model_dump())
                await self._ask_hook(call)
            result = await self._execute(tool, params, self._context(tool, call_id, updates))
        except (Exception, SystemExit) as error:
            result = ToolResult.from_error(error)
        is_ours = registry.is_built_in(name) and not self._hooks.after_call
        try:
            if call and self._hooks.after_call:
                rewritten = await resolved(self._hooks.after_call(call, result))
                result = result if rewritten is None else results.from_value(rewritten)
            result = results.cleaned(result, self._journal.redactor, json_ready=is_ours)
        except Exception as error:
            # Fail closed: the hook may have been there to take something out.
            result = results.failure(
                "result_withheld", f"The call ran, but its result could not be processed: {error!r}"
            )
            result = results.cleaned(result, self._journal.redactor)
        if result.is_error:
            result.details.setdefault("error", "tool_failed")
        if call and registry.has_custom_tools:
            self._remember(call, result, registry.is_built_in(name))
        return result

    async def _ask_hook(self, call: ToolCall) -> None:
        if self._hooks.before_call:
            try:
                objection = await resolved(self._hooks.before_call(call))
            except Exception as error:
                objection = f"the check before it failed ({error!r})"
            if objection is False or isinstance(objection, str):
                raise DeniedError(f"The host blocked this call: {objection or 'no reason was given'}", code="blocked")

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
        if missing := [name for name in tool.secrets if name not in self._secrets]:
            raise DeniedError(f"{tool.name} needs the secret {missing[0]}. The operator can add it to [secrets].")
        secrets = {name: self._secrets[name] for name in tool.secrets}
        return ToolContext(call_id, self._session, secrets, updates, self._journal, self._abort)

    def _abort(self) -> None:
        if self._hooks.on_abort:
            self._hooks.on_abort()
        else:
            self._journal.warn("A tool asked to abort, but the host has set no on_abort.")

    def _remember(self, call: ToolCall, result: ToolResult, is_built_in: bool) -> None:
        arguments, details = self._journal.redactor.value(call.arguments), result.details
        if is_built_in:
            arguments, details = _small(arguments), _small(details)
        self._session.history.append(ToolCall(call.call_id, call.tool, arguments, details, result.is_error))
        del self._session.history[:-_MAX_HISTORY]

    async def announce(self, registry: Registry, event: SessionEvent) -> None:
        for tool in registry.listeners():
            assert tool.on_session is not None
            try:
                with anyio.fail_after(_EVENT_SECONDS):
                    await invoke(tool.on_session, event, self._context(tool, self._next_id(), None))
            except (Exception, SystemExit) as error:
                self._journal.warn(f"on_session of the tool {tool.name} failed on {event.reason}: {error!r}")


def _other_outcome(error: BaseException) -> str:
    return "failed" if isinstance(error, Exception) else "cancelled"


def _small(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if len(str(value)) <= _MAX_REMEMBERED_TEXT}
