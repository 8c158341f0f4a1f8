"""What tools inside the sandbox ask of the host. Each goes through the `ToolAPI` that a tool on the host has."""

import itertools
import os
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import anyio
import anyio.abc
import anyio.to_thread
from pydantic import BaseModel, Field

from .._base.errors import RequestError, SandboxError, error_to_json
from .._commands.service import Message, Service
from .._workspace.distant import checked
from .context import UI, ToolAPI, ToolContext, current_call, current_ui

_MAX_AT_ONCE, _MAX_TEXT = 256, 20_000
_MAX_STRAYS = 10  # a timer may throw for ever; the tools' own log has the rest
_CANCELLED = error_to_json(RequestError("It was cancelled.", code="cancelled"))


class _Exec(BaseModel):
    command: list[str] = Field(min_length=1)
    cwd: str | None = None
    env: dict[str, str] | None = None
    timeout: float | None = None
    stdin: str | None = None


class Wishes:
    def __init__(
        self, service: Service, api: ToolAPI, tasks: anyio.abc.TaskGroup, settle: Callable[..., Awaitable[Any]]
    ) -> None:
        self._service, self._api, self._tasks, self._settle = service, api, tasks, settle
        self._tokens = itertools.count(1)
        self._calls: dict[int, tuple[ToolContext | None, UI | None]] = {}
        self._scopes: dict[int, anyio.CancelScope] = {}
        self._unanswered = self._strays = 0

    @contextmanager
    def on_behalf_of_this_call(self) -> Iterator[int]:
        """A wish that names the token reaches this call's person, and ends with its cancellation."""
        self._calls[token := next(self._tokens)] = current_call.get(), current_ui.get()
        try:
            yield token
        finally:
            del self._calls[token]
            for scope in () if self._service.is_alive else self._scopes.values():
                scope.cancel()

    def hear(self, message: Message) -> None:
        method, number, given = message["method"], message["ask"], dict(message["arguments"])
        context, ui = self._calls.get(message.get("call") or 0, (None, None))
        if method == "cancel":
            self._scopes.get(number, anyio.CancelScope()).cancel()
        elif method == "abort":
            if context:
                context.abort()
        elif method == "stray":
            self._strays += 1
            if self._strays <= _MAX_STRAYS:
                self._api._journal.warn(_text(given["message"])[:1000])
        elif method == "pending":
            apply, reject = (partial(self._settle, int(given["number"]), each) for each in (True, False))
            self._api.push_pending_action(_text(given["label"])[:1000], apply, reject)
        elif self._unanswered < _MAX_AT_ONCE:
            self._unanswered += 1
            scope = self._scopes[number] = anyio.CancelScope()
            self._tasks.start_soon(self._answer, method, given, number, scope, context, ui)
        elif number is not None:
            self._service.send({"ask": number, **error_to_json(RequestError(f"{_MAX_AT_ONCE} requests are open."))})

    async def _answer(
        self,
        method: str,
        given: Message,
        number: Any,
        scope: anyio.CancelScope,
        context: ToolContext | None,
        ui: UI | None,
    ) -> None:
        current_call.set(context)
        current_ui.set(ui)
        answer = _CANCELLED
        try:
            with scope:
                answer = {"result": await self._grant(method, given)}
        except Exception as error:
            answer = error_to_json(
                error if isinstance(error, SandboxError) else RequestError(f"{method} failed: {error!r}")
            )
        self._unanswered -= 1
        self._scopes.pop(number, None)
        if number is not None:
            self._service.send({"ask": number, **answer})

    async def _grant(self, method: str, given: Message) -> Any:
        api = self._api
        if method == "exec":
            asked = checked(_Exec, given)
            options = asked.model_dump(include={"cwd", "env", "timeout"}, exclude_none=True)
            stdin = asked.stdin and os.fsencode(asked.stdin)
            return (await api.exec(asked.command[0], asked.command[1:], stdin=stdin, **options)).model_dump()
        if method == "log":
            return await anyio.to_thread.run_sync(
                lambda: api.logger.log(int(given["level"]), "%s", _text(given["message"]))
            )
        if method not in ("confirm", "select", "input", "notify"):
            raise RequestError("There is no such request.")
        texts = {
            name: list(map(_text, each[:1000])) if name == "options" else _text(each) for name, each in given.items()
        }
        return await getattr(api.ui, method)(**texts)


def _text(untrusted: object) -> str:
    return str(untrusted)[:_MAX_TEXT]
