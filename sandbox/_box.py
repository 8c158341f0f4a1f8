"""`Sandbox`: one workspace, one policy, and the tools and commands that run under it."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

import anyio
import anyio.to_thread

from ._assembly import Parts, assembled
from ._checkpoints.types import Change, Checkpoint
from ._commands.descriptors import ShortageExplained
from ._commands.forward import Forward, open_forward
from ._commands.jobs import Job
from ._commands.journal import log
from ._commands.output import OnUpdate, Updates
from ._commands.process import OnOutput, terminal_size
from ._commands.runner import Command, Input
from ._concurrency import resolved
from ._errors import DeniedError, RequestError, file_error
from ._policy.model import SandboxPolicy, find_policy
from ._policy.sections import suggestion
from ._results import Enforcement, RunResult, ToolResult
from ._tools import results
from ._tools.builtin import built_in_tools
from ._tools.context import UI, Session, SessionEvent, ToolAPI, ToolCall
from ._tools.pipeline import Hooks, Pipeline
from ._tools.registry import Factory, Registry
from ._tools.tool import Tool, ToolList
from ._workspace.files import AnyPath, Workspace

if TYPE_CHECKING:
    from ._checkpoints.history import History

_T = TypeVar("_T")
_HOST_EVENTS = (
    *("switch", "branch", "tree", "auto_compaction_start", "auto_compaction_end"),
    *("auto_retry_start", "auto_retry_end", "ttsr_triggered", "todo_reminder"),
)


@dataclass(frozen=True)
class _Opened:
    parts: Parts
    api: ToolAPI
    registry: Registry
    pipeline: Pipeline


class Sandbox:
    """Use it with `async with`, under asyncio or trio. Leaving the block ends every process that it started.

    `policy` is a `SandboxPolicy`, a preset's name or a file. Callbacks may be plain or async, but for the last two:
    `before_call(call)` blocks a call by returning a reason; `after_call(call, result)` may return another result;
    `approve(command, reason)` answers the policy's `ask` rules; `on_abort()` hears `ctx.abort()`; and
    `on_progress(line)` hears, in another thread, of slow first starts such as an image being pulled.
    """

    def __init__(
        self,
        workspace: AnyPath = ".",
        policy: SandboxPolicy | AnyPath | None = None,
        *,
        tools: Iterable[Tool | Factory] = (),
        tool_paths: Iterable[AnyPath] = (),
        discover: bool = False,
        only_tools: Sequence[str] | None = None,
        before_call: Callable[[ToolCall], Any] | None = None,
        after_call: Callable[[ToolCall, ToolResult], Any] | None = None,
        approve: Callable[[str, str], Any] | None = None,
        on_abort: Callable[[], object] | None = None,
        on_progress: Callable[[str], None] | None = None,
    ) -> None:
        if isinstance(policy, str | os.PathLike):
            policy = find_policy(policy) if isinstance(policy, str) else SandboxPolicy.load(policy)
        if not isinstance(policy, SandboxPolicy | None) or any(
            isinstance(each, str) for each in (tool_paths, only_tools)
        ):
            raise RequestError(
                "`policy` is a SandboxPolicy, a preset or a file; `tool_paths` and `only_tools` are lists."
            )
        self._policy = SandboxPolicy() if policy is None else policy
        self._directory = os.path.abspath(os.path.expanduser(workspace))
        self._given_tools, self._discover, self._only_tools = list(tools), discover, only_tools
        self._tool_paths = [os.path.abspath(os.path.expanduser(path)) for path in tool_paths]
        self._hooks, self._approve = Hooks(before_call, after_call, on_abort), approve
        self._on_progress = on_progress or partial(log.info, "%s")
        self._ui: UI | None = None
        self._stack: AsyncExitStack | None = None
        self._opened: _Opened | None = None
        self.session = Session()

    async def __aenter__(self) -> Self:
        if self._stack is not None:
            raise RequestError("This sandbox is open already. Make another for a second `with` block.")
        with ShortageExplained():
            await self._put_together()
        return self

    async def _put_together(self) -> None:
        async with AsyncExitStack() as stack:
            parts = await stack.enter_async_context(
                assembled(self._directory, self._policy, self._tool_paths, self._ask, self._on_progress)
            )
            api = ToolAPI(Workspace(parts.access), self.run, parts.journal)
            api.ui.host = self._ui
            stack.callback(api._close)
            mechanism = parts.enforcement.mechanism
            built_in = built_in_tools(
                self._policy, mechanism, parts.access, parts.runner, parts.jobs, parts.journal, api
            )
            registry = Registry(self._policy, api, built_in)
            pipeline = Pipeline(registry, self.session, parts.secrets, parts.journal, self._hooks)
            self._opened = _Opened(parts, api, registry, pipeline)
            self.__dict__.pop("_history", None)
            await self._add_custom_tools(registry, stack)
            await pipeline.announce(SessionEvent("start"))
            self._stack = stack.pop_all()

    async def __aexit__(self, *exception: Any) -> None:
        if (stack := self._stack) is not None:
            try:
                with anyio.CancelScope(shield=True):
                    await self._open.pipeline.announce(SessionEvent("shutdown"))
            finally:
                self._stack = None
                with ShortageExplained():
                    await stack.aclose()

    async def _add_custom_tools(self, registry: Registry, stack: AsyncExitStack) -> None:
        for given in self._given_tools:
            await registry.add(given, "the tools passed in code")
        if self._tool_paths or self._discover:
            from ._tools.loading import Loader, load_into

            loader = await anyio.to_thread.run_sync(Loader, self.workspace.root, self._policy)
            stack.callback(loader.close)
            await load_into(registry, loader, self._tool_paths, self._discover, self._open.parts.journal.redactor.text)
        if self._only_tools is not None:
            registry.narrow(self._only_tools)

    @property
    def _open(self) -> _Opened:
        if self._opened is None:
            raise RequestError("The sandbox is not open. Use it inside its `with` block.", code="closed")
        return self._opened

    @property
    def policy(self) -> SandboxPolicy:
        return self._policy

    @property
    def workspace(self) -> Workspace:
        """Contained file access for host code. Its methods block briefly, and are not awaited."""
        return self._open.api.workspace

    @property
    def tools(self) -> ToolList:
        """What the model may see now."""
        return self._open.registry.offered()

    @property
    def enforcement(self) -> Enforcement:
        return self._open.parts.enforcement

    @property
    def notices(self) -> list[str]:
        """The latest denials, restored paths and restarts, those found at closing included."""
        return list(self._open.parts.journal.notices)

    @property
    def jobs(self) -> list[Job]:
        return list(self._open.parts.jobs.by_id.values())

    async def call(
        self,
        name: str,
        arguments: Mapping[str, Any] | str | None = None,
        *,
        on_update: OnUpdate | None = None,
        call_id: str | None = None,
    ) -> ToolResult:
        """Call a tool as a model would. Every failure comes back as a result with `is_error`."""
        if self._stack is None:
            return results.failure("closed", "The sandbox is not open. Use it inside its `with` block.")
        return await self._open.pipeline.call(name, arguments, on_update, call_id)

    async def run(
        self,
        command: Command,
        *,
        stdin: Input = None,
        cwd: AnyPath | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        on_update: OnUpdate | None = None,
        on_output: OnOutput | None = None,
    ) -> RunResult:
        """Run a string in the shell, or a list as an argv. `timeout` defaults to the policy's; `math.inf` is none.

        `on_update` gets lines, and loses some if it falls far behind. `await on_output(stream, data)` gets every
        byte, and the command waits for it.
        """
        parts, pipeline = self._open.parts, self._open.pipeline
        call_id = pipeline.next_call_id()
        run = partial(parts.runner.run, command, stdin=stdin, cwd=cwd, env=env, timeout=timeout, on_output=on_output)
        async with pipeline.recorded(call_id, "run", _for_the_record(command, cwd, env)) as ending:
            if on_update is None:
                done = await run()
            else:
                updates = Updates(on_update, call_id, parts.journal)
                async with updates.delivering():
                    done = await run(updates=updates)
            ending.update(exit_code=done.exit_code, outcome="timeout" if done.timed_out else "ok")
            return done

    async def start(
        self,
        command: Command,
        pty: bool = False,
        *,
        size: tuple[int, int] = (24, 80),
        cwd: AnyPath | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> Job:
        """Start a background job, on a terminal of `size` (rows, columns) if `pty`. It has no deadline by default."""
        pipeline = self._open.pipeline
        async with pipeline.recorded(pipeline.next_call_id(), "start", _for_the_record(command, cwd, env)) as ending:
            terminal = terminal_size(*size) if pty else None
            job = await self._open.parts.jobs.start(command, size=terminal, cwd=cwd, env=env, timeout=timeout)
            ending["job"] = job.id
            return job

    async def forward(self, port: int, *, host_port: int = 0) -> Forward:
        """Make a server on the sandbox's loopback reachable on the host's. The sandbox gains no network."""
        parts, pipeline = self._open.parts, self._open.pipeline
        async with pipeline.recorded(pipeline.next_call_id(), "forward", {"port": port}):
            if self._stack is None or self.enforcement.mechanism == "none":
                raise RequestError("The sandbox is closed, or runs no commands, so there is no server to reach.")
            if self.enforcement.mechanism == "landlock" and self._policy.network == "none":
                raise DeniedError(
                    'Under Landlock, network = "none" leaves no loopback. Install bubblewrap, or use Docker.'
                )
            return await open_forward(port, host_port, parts.enclosure, parts.tasks)

    async def checkpoint(self, label: str = "", *, include_ignored: bool = False) -> Checkpoint:
        """Record the workspace as it is."""
        return await self._in_history(
            "checkpoint", lambda: self._history.checkpoint(label, include_ignored=include_ignored)
        )

    async def changes(self, since: Checkpoint | str | None = None) -> list[Change]:
        """What differs from a checkpoint; by default, from the latest."""
        return await self._in_history("changes", lambda: self._history.changes(since))

    async def rollback(self, to: Checkpoint | str | None = None) -> Checkpoint:
        """Put the workspace back. Returns a checkpoint of what was replaced."""
        return await self._in_history("rollback", lambda: self._history.rollback(to))

    @cached_property
    def _history(self) -> "History":
        from ._checkpoints.history import History

        return History(self._open.parts.access)

    async def _in_history(self, name: str, work: Callable[[], _T]) -> _T:
        async with self._open.pipeline.recorded(self._open.pipeline.next_call_id(), name, {}):
            try:
                return await anyio.to_thread.run_sync(work)
            except OSError as error:  # with no descriptors left, even an import fails
                raise file_error(str(error.filename or "."), error.errno) from None

    def set_ui(self, ui: UI | None) -> None:
        """Let tools, and the policy's `ask` rules, reach a person."""
        self._ui = ui
        if self._opened:
            self._opened.api.ui.host = ui

    async def emit(self, reason: str, /, *, history: Iterable[ToolCall] | None = None, **data: Any) -> None:
        """Tell tools of an event in the host's session. `history` becomes the calls on the current branch."""
        if reason not in _HOST_EVENTS:
            raise RequestError(f"A host has no event {reason!r}; {suggestion(reason, _HOST_EVENTS)}")
        if history is not None:
            self.session.history = list(history)
        await self._open.pipeline.announce(SessionEvent(reason, data))

    async def _ask(self, command: str, reason: str) -> bool:
        try:
            if self._approve:
                return await resolved(self._approve(command, reason)) is True
            return await self._open.api.ui.confirm("Run this command?", f"{command}\n\n{reason}") is True
        except Exception as error:
            self._open.parts.journal.warn(f"Asking for approval failed, which counts as a refusal: {error!r}")
            return False


def _for_the_record(command: Command, cwd: AnyPath | None, env: Mapping[str, str] | None) -> dict[str, Any]:
    """Variables are recorded by name only: their values may be secrets that the policy does not know."""
    return {"command": command, **({"cwd": str(cwd)} if cwd else {}), **({"env": list(env)} if env else {})}
