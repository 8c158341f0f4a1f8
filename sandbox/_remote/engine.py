"""A sandbox on a server. Hooks and custom tools run here; commands, files and built-in tools there."""

import math
from collections.abc import AsyncIterable, AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any
from urllib.parse import quote

import anyio
import anyio.to_thread
from anyio.abc import ByteStream
from pydantic import BaseModel

from .._base.concurrency import ContextInATask, Signal, owned_tasks
from .._base.errors import BackendError, RequestError, SandboxError, error_from_json
from .._base.results import Enforcement, Notice, RunResult, ToolResult, ToolUpdate, restore_bytes
from .._commands.forward import Forward, open_forward
from .._commands.jobs import Job
from .._commands.journal import Journal
from .._commands.output import OnUpdate, Stream
from .._commands.process import OnOutput
from .._commands.runner import Input, Request, checked_input
from .._engine.tooling import Tooling
from .._guardrails.redaction import Redactor
from .._policy.model import SandboxPolicy
from .._tools.context import ToolContext
from .._tools.pipeline import Operation, Pipeline
from .._views.snapshots import Snapshot
from .._workspace.distant import DistantWorkspace, checked
from .._workspace.files import Workspace
from .client import USUAL_SECONDS, Client, lines
from .files import HttpCarrier, RemoteFiles
from .history import RemoteHistory
from .processes import Tunnel, converse, described
from .shell import RemoteShells
from .standing import Hints, JobList, Loop, Variables

_WITH_HINTS = "/process?hints=true&exact=true"


class RemoteEngine(Tooling):
    id: str
    _workspace: Workspace

    async def _start(self, stack: AsyncExitStack) -> None:
        server = self._setup.server
        assert server is not None
        self._journal = Journal(Redactor({}), None)
        self._client = client = await anyio.to_thread.run_sync(Client, server.url, server.token, self._journal.notify)
        self.history = RemoteHistory(client)
        self.shells = RemoteShells(client, self.run, self._opening_a_shell)
        self._calls: set[anyio.CancelScope] = set()
        self._call_ended = Signal()
        self._is_closing = False
        self._deletes = False
        # It must outlast a cancellation, since closing asks the server too.
        self._watching = ContextInATask(client.silence.watching())
        with anyio.CancelScope(shield=True):
            await self._watching.enter()
        stack.push_async_callback(self._close)
        with anyio.CancelScope(shield=True):  # or a sandbox could be made whose id nobody has
            self.id = server.id or str(
                checked(dict[str, Any], await client.ask("POST", "/v1/sandboxes", server.wanted)).get("id")
            )
            client.base += f"/v1/sandboxes/{quote(self.id, safe='')}"
            self._deletes = not server.keep
        self._tasks = await stack.enter_async_context(owned_tasks())
        loop = Loop(self._tasks)
        stack.callback(loop.close)
        self._variables, self._jobs, self._hints = Variables(client, loop), JobList(client, loop), Hints(client, loop)
        if not self._deletes:
            stack.push_async_callback(self._leave_variables)
        session = checked(dict[str, Any], await client.ask("GET", "/session"))
        self.enforcement = checked(Enforcement, session.get("enforcement"))
        told = checked(dict[str, Any], session.get("policy"))
        self.policy = checked(
            SandboxPolicy, {key: value for key, value in told.items() if key in SandboxPolicy.model_fields}
        )
        self._pipeline = Pipeline(self._setup.session, {}, self._journal, self._setup.hooks)
        recorded = self._pipeline.blocking_operation
        carrier = HttpCarrier(client, "/workspace", "/content")
        self._workspace = DistantWorkspace(str(session.get("workspace")), carrier, recorded)
        self.files = RemoteFiles(client, self._workspace.root, recorded)
        if server.id:
            await self._jobs.refresh()

    async def _leave_variables(self) -> None:
        """The sandbox outlasts this client, and its next user expects them."""
        with anyio.CancelScope(shield=True):
            try:
                await self._variables.settle()
            except SandboxError as error:
                self._journal.warn(f"The variables of the last set_env did not reach the server. {error}")

    async def _close(self) -> None:
        self._is_closing = True
        for scope in self._calls:
            scope.cancel()
        with anyio.CancelScope(shield=True):
            while self._calls:
                await self._call_ended.wait()
            try:
                if self._deletes:
                    await self._client.ask("DELETE", "")
            except SandboxError as error:
                if error.code != "no_such_sandbox":
                    self._journal.warn(f"The sandbox {self.id} stays on the server until it expires. {error}")
            finally:
                await self._watching.leave()
                await self._client.aclose()

    @asynccontextmanager
    async def _ended_by_closing(self) -> AsyncIterator[None]:
        if self._is_closing:
            raise RequestError("The sandbox is closed. Use it inside its `with` block.", code="closed")
        with anyio.CancelScope() as scope:
            self._calls.add(scope)
            try:
                yield
            finally:
                self._calls.remove(scope)
                self._call_ended.notify()
        if scope.cancelled_caught:
            raise BackendError("The sandbox was closed.", code="closed")

    @property
    def workspace(self) -> Workspace:
        return self._workspace

    async def _use_built_in(self, name: str, params: BaseModel, context: ToolContext) -> ToolResult:
        # What was left at its default is not sent, since a server of an earlier release may not know the parameter.
        arguments, told = params.model_dump(exclude_unset=True), self._journal.told
        seconds = self._due_in(arguments.get("timeout_secs")) if name == "bash" else USUAL_SECONDS
        seconds += arguments.get("wait_secs") or 0
        async with self._ended_by_closing():
            await self._variables.settle()
            if context._updates is None or name != "bash":
                answer = await self._client.ask("POST", f"/tools/{name}", arguments, seconds=seconds)
            else:
                with self._client.silence.due_in(seconds):
                    answer = await self._streamed_call(name, arguments, context)
            if name == "job" or arguments.get("background"):
                await self._jobs.refresh()
        result = checked(ToolResult, answer)
        self._note(checked(list[str], result.details.get("notices", [])), told)
        return result

    def _due_in(self, timeout: float | None) -> float:
        """When the result of a command with this timeout should be here. One that is no number the server refuses."""
        if isinstance(timeout, int | float) and timeout > 0:
            return min(timeout, self.policy.max_timeout)
        return self.policy.bash_timeout

    async def _streamed_call(self, name: str, arguments: dict[str, Any], context: ToolContext) -> Any:
        answer = None
        async with self._client.stream("POST", f"/tools/{name}", arguments, params={"stream": True}) as response:
            async for event in lines(response):
                if (kind := event.pop("type")) == "update":
                    await context.update(checked(ToolUpdate, event))
                elif kind == "error":
                    raise error_from_json(event)
                elif kind == "result":
                    answer = event
        return answer

    def _note(self, notices: list[str] | tuple[str, ...], told: int) -> tuple[str, ...]:
        known = self._journal.notices_since(told)
        for notice in notices:
            if notice not in known:
                self._journal.notify(notice)
        return self._journal.notices_since(told)

    async def run(
        self, request: Request, stdin: Input, on_update: OnUpdate | None, on_output: OnOutput | None, shell: str = ""
    ) -> RunResult:
        async def pass_on(stream: Stream, data: bytes) -> None:
            if operation.updates:
                operation.updates.add_output(stream, data)
            if on_output:
                await on_output(stream, data)

        operation: Operation
        if request.command is None:
            raise RequestError("A command is a string for the shell, or a list of arguments.")
        wanted, told = described(request), self._journal.told
        if request.timeout is not None and request.timeout > self.policy.max_timeout:
            raise RequestError(
                f"Ask for a timeout of at most {self.policy.max_timeout:g} s (max_timeout), or start a job."
            )
        in_shell = {"shell": shell} if shell else {}
        wanted |= in_shell
        recorded = self._pipeline.operation("run", request.audit_fields() | in_shell, on_update=on_update)
        async with recorded as operation, self._ended_by_closing():
            await self._variables.settle()
            seconds = self._due_in(request.timeout)
            if stdin is None and not (on_update or on_output):
                query = {"hints": True, "exact": True}
                answer = await self._client.ask("POST", "/run", wanted, seconds=seconds, params=query)
            else:
                with self._client.silence.due_in(seconds):
                    answer = await converse(self._client, wanted, checked_input(stdin), pass_on, path=_WITH_HINTS)
        answer = checked(dict[str, Any], answer)
        hints = checked(list[str], answer.pop("hints", []))
        encoded = checked(dict[str, str], answer.pop("bytes", {}))
        codes = checked(dict[str, tuple[str, dict[str, str]]], answer.pop("notice_codes", {}))
        done = checked(RunResult, answer)
        restore_bytes(done, encoded)
        notices = [Notice(text, codes[text][0], **codes[text][1]) if text in codes else text for text in done.notices]
        self._hints.remember(done, hints)
        return done.model_copy(update={"notices": self._note(notices, told)})

    @asynccontextmanager
    async def _opening_a_shell(self, request: Request) -> AsyncIterator[None]:
        arguments = request.audit_fields()
        del arguments["command"]
        async with self._pipeline.operation("open_shell", arguments), self._ended_by_closing():
            await self._variables.settle()
            yield

    async def converse(
        self, request: Request, stdin: Input, on_output: OnOutput, resizes: AsyncIterable[tuple[int, int]] | None
    ) -> int:
        name, arguments = ("shell", {}) if request.command is None else ("run", request.audit_fields())
        async with self._pipeline.operation(name, arguments), self._ended_by_closing():
            await self._variables.settle()
            keys = checked_input(stdin) or b""
            answer = await converse(self._client, described(request), keys, on_output, resizes)
        return checked(int, answer.get("exit_code"))

    async def start(self, request: Request) -> Job:
        async with self._pipeline.operation("start", request.audit_fields()):
            request = request._replace(timeout=None) if request.timeout == math.inf else request
            await self._variables.settle()
            return self._jobs.hear(await self._client.ask("POST", "/jobs", described(request)))

    @property
    def jobs(self) -> list[Job]:
        return self._jobs.all()

    async def forward(self, port: int, host_port: int) -> Forward:
        async with self._pipeline.operation("forward", {"port": port}):
            return await open_forward(port, host_port, self, self._tasks)

    async def connect(self, port: int) -> ByteStream:
        async with self._pipeline.operation("connect", {"port": port}):
            return await self.dial(port)

    async def dial(self, port: int) -> ByteStream:
        return await Tunnel.connect(self._client, port)

    async def warm_up(self) -> None:
        await self._client.ask("POST", "/warm-up")

    async def set_network(self, destinations: Sequence[str]) -> None:
        if not isinstance(destinations, list | tuple):
            raise RequestError('An allow-list is a list of destinations, such as ["api.example.com"].')
        async with self._pipeline.operation("set_network", {"network": destinations}):
            await self._client.ask("PUT", "/network", {"destinations": destinations})
            if self.policy.network != "none":
                self.policy = self.policy.model_copy(update={"network": tuple(dict.fromkeys(destinations))})

    async def snapshot(self, label: str) -> Snapshot:
        async with self._pipeline.operation("snapshot", {"label": label}):
            told = checked(dict[str, Any], await self._client.ask("POST", "/snapshots", {"label": label}))
        return checked(Snapshot, told | {"workspace": str(self.workspace.root), "policy": self.policy})

    def hints(self, result: RunResult) -> list[str]:
        return self._hints.of(result)

    def set_env(self, env: Mapping[str, str]) -> None:
        self._variables.set(env)
