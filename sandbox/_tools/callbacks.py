"""What tools inside the sandbox ask of the host.

Every request is untrusted, and goes through the same `ToolAPI` that a tool on the host has. So a
command that it asks for runs in the sandbox, under the policy.
"""

import itertools
import os
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import anyio
import anyio.abc
import anyio.to_thread
from pydantic import BaseModel, Field

from .._base.errors import RequestError, SandboxError, error_to_json
from .._commands.service import Message, Service
from .._workspace.distant import checked
from .context import UI, ToolAPI, ToolContext, current_call, current_ui

# A hostile tool could otherwise fill the host's memory with tasks, or the user's screen with text.
_MAX_OPEN_REQUESTS = 256
_MAX_TEXT = 20_000
_MAX_SHORT_TEXT = 1000
_MAX_OPTIONS = 1000
# A timer may throw for ever. Only the first few errors reach the caller, and the tools' own log has the rest.
_MAX_UNCAUGHT_ERRORS = 10
_DIALOGS = ("confirm", "select", "input", "notify")
_CANCELLED = error_to_json(RequestError("It was cancelled.", code="cancelled"))

# Applies or rejects a pending action. It takes the action's number, whether to apply it, and the model's reason.
ResolveAction = Callable[[int, bool, str], Awaitable[Any]]


class _ExecRequest(BaseModel):
    command: list[str] = Field(min_length=1)
    cwd: str | None = None
    env: dict[str, str] | None = None
    timeout: float | None = None
    stdin: str | None = None


class _Caller(NamedTuple):
    """The tool call on whose behalf a request is made, and that call's way to the user."""

    context: ToolContext | None
    ui: UI | None


_NO_CALLER = _Caller(None, None)


class HostCallbacks:
    """Answers the requests of one tool process."""

    def __init__(self, service: Service, api: ToolAPI, tasks: anyio.abc.TaskGroup, resolve: ResolveAction) -> None:
        self._service = service
        self._api = api
        self._tasks = tasks
        self._resolve = resolve
        self._tokens = itertools.count(1)
        self._callers: dict[int, _Caller] = {}  # By token.
        self._scopes: dict[int, anyio.CancelScope] = {}  # By the request's number.
        # This is not the length of `_scopes`, since the process chooses the numbers and may repeat one.
        self._open_requests = 0
        self._uncaught_errors = 0

    @contextmanager
    def token_for_current_call(self) -> Iterator[int]:
        """A request that names this token reaches the current call's user, and is cancelled with that call."""
        token = next(self._tokens)
        self._callers[token] = _Caller(current_call.get(), current_ui.get())
        try:
            yield token
        finally:
            del self._callers[token]
            if not self._service.is_alive:
                # Nobody is left to read the answers.
                for scope in self._scopes.values():
                    scope.cancel()

    def handle(self, message: Message) -> None:
        """A malformed message raises, and `Service` then kills the process."""
        method = message["method"]
        number = message["ask"]  # It is None if no answer is wanted.
        arguments = dict(message["arguments"])
        caller = self._callers.get(message.get("call") or 0, _NO_CALLER)
        if method == "cancel":
            if number in self._scopes:
                self._scopes[number].cancel()
        elif method == "abort":
            if caller.context:
                caller.context.abort()
        elif method == "stray":
            self._report_uncaught_error(arguments)
        elif method == "pending":
            self._add_pending_action(arguments)
        else:
            self._start_answering(method, arguments, number, caller)

    def _report_uncaught_error(self, arguments: Message) -> None:
        self._uncaught_errors += 1
        if self._uncaught_errors <= _MAX_UNCAUGHT_ERRORS:
            self._api._journal.warn(_text(arguments["message"], _MAX_SHORT_TEXT))

    def _add_pending_action(self, arguments: Message) -> None:
        action = int(arguments["number"])
        apply = partial(self._resolve, action, True)
        reject = partial(self._resolve, action, False)
        self._api.push_pending_action(_text(arguments["label"], _MAX_SHORT_TEXT), apply, reject)

    def _start_answering(self, method: str, arguments: Message, number: Any, caller: _Caller) -> None:
        if self._open_requests >= _MAX_OPEN_REQUESTS:
            error = RequestError(f"{_MAX_OPEN_REQUESTS} requests are open.")
            self._reply(number, error_to_json(error))
            return
        self._open_requests += 1
        # The scope is made here, since a cancellation may arrive before the task has started.
        scope = anyio.CancelScope()
        self._scopes[number] = scope
        self._tasks.start_soon(self._answer, method, arguments, number, scope, caller)

    async def _answer(
        self, method: str, arguments: Message, number: Any, scope: anyio.CancelScope, caller: _Caller
    ) -> None:
        current_call.set(caller.context)
        current_ui.set(caller.ui)
        answer = _CANCELLED
        try:
            with scope:
                answer = {"result": await self._carry_out(method, arguments)}
        except SandboxError as error:
            answer = error_to_json(error)
        except Exception as error:
            answer = error_to_json(RequestError(f"{method} failed: {error!r}"))
        self._open_requests -= 1
        self._scopes.pop(number, None)
        self._reply(number, answer)

    def _reply(self, number: Any, answer: Message) -> None:
        if number is not None:
            self._service.send({"ask": number, **answer})

    async def _carry_out(self, method: str, arguments: Message) -> Any:
        if method == "exec":
            return await self._exec(checked(_ExecRequest, arguments))
        if method == "log":
            return await anyio.to_thread.run_sync(self._log, arguments)
        if method in _DIALOGS:  # Without this list, the process could name any attribute.
            dialog = getattr(self._api.ui, method)
            return await dialog(**_dialog_arguments(arguments))
        raise RequestError("There is no such request.")

    async def _exec(self, request: _ExecRequest) -> Message:
        program, *arguments = request.command
        options = request.model_dump(include={"cwd", "env", "timeout"}, exclude_none=True)
        stdin = None if request.stdin is None else os.fsencode(request.stdin)
        result = await self._api.exec(program, arguments, stdin=stdin, **options)
        return dict(result.model_dump())

    def _log(self, arguments: Message) -> None:
        self._api.logger.log(int(arguments["level"]), "%s", _text(arguments["message"]))


def _dialog_arguments(untrusted: Message) -> Message:
    arguments: Message = {}
    for name, value in untrusted.items():
        if name == "options":
            arguments[name] = [_text(option) for option in value[:_MAX_OPTIONS]]
        else:
            arguments[name] = _text(value)
    return arguments


def _text(untrusted: object, limit: int = _MAX_TEXT) -> str:
    return str(untrusted)[:limit]
