"""The one path of every tool call: validate, authorise, execute, redact, record."""

import itertools
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import anyio
from pydantic import BaseModel, ValidationError

from .._commands.descriptors import ShortageExplained
from .._commands.journal import Journal
from .._commands.output import OnUpdate, Updates
from .._concurrency import invoke, resolved
from .._errors import DeniedError, RequestError, SandboxError
from .._results import ToolResult
from . import results
from .context import Session, SessionEvent, ToolCall, ToolContext, current_call
from .registry import Registry
from .tool import Tool

_MAX_HISTORY = 10_000
_MAX_REMEMBERED_TEXT = 1000  # of a built-in tool's arguments and details, which can hold whole files
_EVENT_SECONDS = 30


@dataclass(frozen=True)
class Hooks:
    before_call: Callable[[ToolCall], Any] | None
    after_call: Callable[[ToolCall, ToolResult], Any] | None
    on_abort: Callable[[], object] | None


class Pipeline:
    def __init__(
        self, registry: Registry, session: Session, secrets: Mapping[str, str], journal: Journal, hooks: Hooks
    ):
        self._registry, self._session, self._secrets, self._journal, self._hooks = (
            registry,
            session,
            secrets,
            journal,
            hooks,
        )
        self._numbers = itertools.count(1)

    def next_call_id(self) -> str:
        return f"call-{next(self._numbers)}"

    @asynccontextmanager
    async def recorded(self, call_id: str, name: str, arguments: object) -> AsyncIterator[dict[str, Any]]:
        """Record a call before it runs, and afterwards whatever the block puts in the dictionary."""
        await self._journal.record_before("call", call_id=call_id, tool=name, arguments=arguments)
        began = time.monotonic()
        ending: dict[str, Any] = {"outcome": "ok"}
        try:
            with ShortageExplained():
                yield ending
        except BaseException as error:
            ending["outcome"] = error.code if isinstance(error, SandboxError) else "cancelled"
            raise
        finally:
            self._journal.record_ending("result", began, call_id=call_id, **ending)

    async def call(self, name: str, arguments: object, on_update: OnUpdate | None, call_id: str | None) -> ToolResult:
        call_id = call_id or self.next_call_id()
        try:
            async with self.recorded(call_id, name, arguments) as ending:
                if on_update is None:
                    result = await self._run(name, arguments, call_id, None)
                else:
                    updates = Updates(on_update, call_id, self._journal)
                    async with updates.delivering():
                        result = await self._run(name, arguments, call_id, updates)
                if result.is_error:
                    ending["outcome"] = result.details["error"]
                if "exit_code" in result.details:
                    ending["exit_code"] = result.details["exit_code"]
                return result
        except SandboxError as error:
            return results.cleaned(results.from_exception(error), self._journal.redactor)

    async def _run(self, name: str, arguments: object, call_id: str, updates: Updates | None) -> ToolResult:
        call = None
        try:
            tool = self._registry.find(name)
            params = _validated(tool, arguments)
            if self._registry.has_custom_tools or self._hooks.before_call or self._hooks.after_call:
                call = ToolCall(call_id, name, params.model_dump())
                await self._ask_hook(call)
            result = await self._execute(tool, params, self._context(tool, call_id, updates))
        except (Exception, SystemExit) as error:
            result = results.from_exception(error)
        is_ours = self._registry.is_built_in(name) and not self._hooks.after_call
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
        if call and self._registry.has_custom_tools:
            self._remember(call, result)
        return result

    async def _ask_hook(self, call: ToolCall) -> None:
        if self._hooks.before_call:
            try:
                objection = await resolved(self._hooks.before_call(call))
            except Exception as error:
                objection = f"the check before it failed ({error!r})"
            if objection is False or isinstance(objection, str):
                raise DeniedError(f"The host blocked this call: {objection or 'no reason was given'}", code="blocked")

    async def _execute(self, tool: Tool, params: BaseModel, context: ToolContext) -> ToolResult:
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

    def _remember(self, call: ToolCall, result: ToolResult) -> None:
        arguments, details = self._journal.redactor.value(call.arguments), result.details
        if self._registry.is_built_in(call.tool):
            arguments, details = _small(arguments), _small(details)
        self._session.history.append(ToolCall(call.call_id, call.tool, arguments, details, result.is_error))
        del self._session.history[:-_MAX_HISTORY]

    async def announce(self, event: SessionEvent) -> None:
        for tool in self._registry.listeners():
            assert tool.on_session is not None
            try:
                with anyio.fail_after(_EVENT_SECONDS):
                    await invoke(tool.on_session, event, self._context(tool, self.next_call_id(), None))
            except (Exception, SystemExit) as error:
                self._journal.warn(f"on_session of the tool {tool.name} failed on {event.reason}: {error!r}")


def _validated(tool: Tool, arguments: object) -> BaseModel:
    try:
        if isinstance(arguments, str):  # as OpenAI's models give them
            return tool.parameters.model_validate_json(arguments or "{}")
        return tool.parameters.model_validate({} if arguments is None else arguments)
    except ValidationError as error:
        raise RequestError(results.describe_mistakes(tool.name, error, list(tool.parameters.model_fields))) from None


def _small(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if len(str(value)) <= _MAX_REMEMBERED_TEXT}
