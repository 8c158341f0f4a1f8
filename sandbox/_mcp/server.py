"""The MCP server, whatever carries it."""

import importlib.metadata
import logging
import math
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any
from weakref import WeakKeyDictionary

import anyio
import anyio.abc
from mcp import MCPError, types
from mcp.server import NotificationOptions, Server, ServerRequestContext
from mcp.server.models import InitializationOptions
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ToolsListChanged
from mcp.types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError

from .. import Sandbox, SandboxError, ToolResult
from .._base.concurrency import owned_tasks
from .._base.places import APPLICATION
from .._base.text import printable
from . import messages
from .calls import Call

Context = ServerRequestContext[anyio.abc.TaskGroup, Any]
Lease = Callable[[Context], AbstractAsyncContextManager[Sandbox]]
_ANSWER_SECONDS = 600
_MAX_WAITING = 100  # calls of one sandbox that wait for an answer
_HEARTBEAT_SECONDS = 2  # a client may put off its timeout whenever it hears of progress
_PROGRESS_GAP_SECONDS = 0.05
_FORMS = types.ClientCapabilities(elicitation=types.ElicitationCapability(form=types.FormElicitationCapability()))


def build_server(lease: Lease) -> Server[anyio.abc.TaskGroup]:
    """`lease(context)` gives a request's open sandbox, or raises a `SandboxError`. It is held while a call runs.

    Calls live in the server's lifespan, which `Server.run` and the SDK's HTTP session manager both enter.
    """
    handlers = _Handlers(lease)
    return _Server(
        APPLICATION,
        version=importlib.metadata.version(APPLICATION),
        instructions="These tools work in one sandboxed workspace. Relative paths start at its root.",
        lifespan=lambda server: owned_tasks(),
        on_list_tools=handlers.list_tools,
        on_call_tool=handlers.call_tool,
        on_subscriptions_listen=handlers.listen,
    )


class _Server(Server[anyio.abc.TaskGroup]):
    def create_initialization_options(self, *arguments: Any, **options: Any) -> InitializationOptions:
        """The HTTP transport offers no other way to announce that the list can change."""
        return super().create_initialization_options(NotificationOptions(tools_changed=True))


class _Audience:
    """What is kept for one sandbox, so that nothing of it reaches the clients of another."""

    def __init__(self) -> None:
        self.bus = InMemorySubscriptionBus()
        self.listen = ListenHandler(self.bus, max_subscriptions=64)
        self.waiting: dict[str, Call] = {}


class _Handlers:
    def __init__(self, lease: Lease) -> None:
        self._lease = lease
        self._audiences: WeakKeyDictionary[Sandbox, _Audience] = WeakKeyDictionary()

    def _audience(self, box: Sandbox) -> _Audience:
        return self._audiences.setdefault(box, _Audience())

    @asynccontextmanager
    async def _leased(self, context: Context) -> AsyncIterator[Sandbox]:
        try:
            async with self._lease(context) as box:
                yield box
        except SandboxError as error:
            raise MCPError(types.INVALID_REQUEST, str(error), {"error": error.code}) from None

    async def list_tools(self, context: Context, params: object) -> types.ListToolsResult:
        async with self._leased(context) as box:
            return types.ListToolsResult(tools=[messages.listed(tool) for tool in box.tools])

    async def listen(
        self, context: Context, params: types.SubscriptionsListenRequestParams
    ) -> types.SubscriptionsListenResult:
        async with self._leased(context) as box:  # not held: a listener does not keep an idle sandbox alive
            listen = self._audience(box).listen
        return await listen(context, params)

    async def call_tool(
        self, context: Context, params: types.CallToolRequestParams
    ) -> types.CallToolResult | types.InputRequiredResult:
        if params.request_state is None:
            can_be_reached = context.session.can_send_request or _is_modern(context)
            call = Call(params, can_ask=can_be_reached and context.session.check_client_capability(_FORMS))
            context.lifespan_context.start_soon(self._run, context, call)
        else:
            call = await self._resume(context, params, params.request_state)
        try:
            if question := await self._follow(context, call):
                return question
        except BaseException:
            call.scope.cancel()
            raise
        if call.tools_changed and call.box:
            await self._audience(call.box).bus.publish(ToolsListChanged())
            if not _is_modern(context):
                await context.session.send_notification(types.ToolListChangedNotification(), context.request_id)
        return messages.answer(
            call.result or ToolResult.from_error(SandboxError("The call was cancelled.", code="cancelled"))
        )

    async def _run(self, context: Context, call: Call) -> None:
        try:
            with call.scope:
                async with self._lease(context) as box:
                    await call.run(box)
        except Exception as error:  # raised from here, it would end every other call too
            if not isinstance(error, SandboxError):
                logging.getLogger("sandbox").warning("An MCP call failed: %r", error)
            call.result = ToolResult.from_error(error)
        finally:
            if call.box:
                audience = self._audience(call.box)
                audience.waiting = {state: each for state, each in audience.waiting.items() if each is not call}
            call.ended.set()
            call.reply(None)
            call.changed.notify()

    async def _resume(self, context: Context, params: types.CallToolRequestParams, state: str) -> Call:
        async with self._leased(context) as box:
            waiting = self._audience(box).waiting
            call = waiting.get(state)
            if call is None or (call.name, call.arguments) != (params.name, params.arguments or {}):
                raise MCPError(types.INVALID_PARAMS, "No such call waits for an answer any more. Make the call again.")
            del waiting[state]
            call.scope.deadline = math.inf
            call.reply((params.input_responses or {}).get("question"))
        return call

    async def _follow(self, context: Context, call: Call) -> types.InputRequiredResult | None:
        """Pass on progress and questions until the call ends, or the request must end with a question."""
        count = 0
        while True:
            if not (call.progress or call.question or call.ended.is_set()):
                with anyio.move_on_after(_HEARTBEAT_SECONDS):
                    await call.changed.wait()
            if call.progress or not (call.question or call.ended.is_set()):
                text, call.progress, count = call.progress, "", count + 1
                await context.session.report_progress(count, message=printable(text) or None)
            if call.ended.is_set() and not call.progress:
                return None
            if (question := call.question) is None:
                with anyio.move_on_after(_PROGRESS_GAP_SECONDS):
                    await call.ended.wait()
            elif not _is_modern(context):
                response = await _elicit(context, question)
                if call.question is question:
                    call.reply(response)
            else:
                return self._park(call, question)

    def _park(self, call: Call, question: types.ElicitRequestFormParams) -> types.InputRequiredResult:
        assert call.box is not None
        waiting = self._audience(call.box).waiting
        if len(waiting) >= _MAX_WAITING:
            waiting.pop(next(iter(waiting))).scope.cancel()
        waiting[state := secrets.token_urlsafe(24)] = call
        call.scope.deadline = anyio.current_time() + _ANSWER_SECONDS
        return types.InputRequiredResult(
            input_requests={"question": types.ElicitRequest(params=question)}, request_state=state
        )


async def _elicit(context: Context, question: types.ElicitRequestFormParams) -> types.ElicitResult | None:
    with anyio.move_on_after(_ANSWER_SECONDS), suppress(MCPError, ValidationError):
        return await context.session.elicit_form(question.message, question.requested_schema, context.request_id)
    return None


def _is_modern(context: Context) -> bool:
    return context.protocol_version in MODERN_PROTOCOL_VERSIONS
