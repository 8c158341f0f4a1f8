"""`Sandbox`: one workspace, one policy, and the tools and commands that run under it."""

import copy
import logging
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from .._base.concurrency import ContextInATask
from .._base.errors import PolicyError, RequestError
from .._base.results import Enforcement, ToolResult
from .._base.text import suggestion
from .._commands.jobs import Job
from .._commands.output import OnUpdate
from .._control.folders import require_valid_name
from .._engine.interface import Engine, Server, Setup
from .._engine.local import LocalEngine
from .._policy.model import SandboxPolicy, policy_from
from .._tools.context import UI, Session, SessionEvent, ToolCall, current_ui
from .._tools.factories import Factory
from .._tools.pipeline import Hooks
from .._tools.registry import Inventory
from .._tools.tool import Tool, ToolList
from .._workspace.files import AnyPath, Workspace
from .commands import CommandMethods
from .harness import HarnessMethods
from .history import HistoryMethods
from .keeping import KeepingMethods, checked_keep

if TYPE_CHECKING:
    from .._views.snapshots import Snapshot
    from .._workspace.anywhere import SandboxFiles

_HOST_EVENTS = (
    *("switch", "branch", "tree", "auto_compaction_start", "auto_compaction_end"),
    *("auto_retry_start", "auto_retry_end", "ttsr_triggered", "todo_reminder"),
)
NOT_OPEN = "The sandbox is not open. Use it inside its `with` block."


class Sandbox(CommandMethods, HarnessMethods, HistoryMethods, KeepingMethods):
    """A workspace under a policy, for asyncio or trio. Closing it ends every process that it started.

    Args:
        workspace: The directory that the agent works in. With None it is the image's own, or else an empty one.
        policy: A `SandboxPolicy`, a preset's name or a file. The default confines commands and has no network.
        tools: Custom tools, or factories that take a `ToolAPI` and make them.
        tool_paths: Files and folders of tool modules to load.
        discover: Also load the usual tool folders and installed plugins.
        untrusted_tools: Run the workspace's Python modules that nobody has approved, inside the sandbox.
        name: A name for it, and for its private view. No other sandbox that runs may have it.
        label: What `sandbox ps` shows as its command. By default it is this program's name.
        joinable: Whether this user may join, watch and steer it from another terminal. It is listed either way.
        log_execs: Let `sandbox logs` show each program that a command starts, as it does with rules or an audit log.
        on_stop: Hears `sandbox stop`, and must then close the sandbox. Without it, the sandbox closes itself.
        view: Go on in a private view that was kept, given by its name or the start of its id.
        keep_as: An id under which its container and disk are kept. Opening with it again takes the sandbox over.
        linger: For how many seconds a kept sandbox runs on after `detach` or its owner's death.
        only_tools: Offer only the tools of these names.
        before_call: Given a `ToolCall`; blocks it by returning a reason or False. Plain or async, as are the next two.
        after_call: Given a `ToolCall` and its `ToolResult`; may return another result.
        approve: Given a command and a reason; answers the policy's `ask` rules.
        on_abort: Hears a tool's `ctx.abort()`.
        on_progress: Hears, in another thread, of slow first starts such as an image being pulled.
        hook_operations: Let `before_call` also see `run`, `start`, `forward`, the checkpoint methods and each change
            made through `workspace`, by their names, such as `run` and `workspace.remove`. Every write is
            `workspace.write`, and `run_in_terminal` is `run` or `shell`. A blocked one raises `DeniedError`. If the
            hook waits for anything, call `workspace` from a thread: on the event loop its changes are then refused.

    Example:
        async with Sandbox("./repo") as box:
            print((await box.run("ls")).stdout)
    """

    def __init__(
        self,
        workspace: AnyPath | None = ".",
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
        hook_operations: bool = False,
        untrusted_tools: bool = False,
        name: str | None = None,
        view: str | None = None,
        label: str = "",
        joinable: bool = True,
        log_execs: bool = False,
        on_stop: Callable[[], Any] | None = None,
        keep_as: str | None = None,
        linger: float = 300,
    ) -> None:
        if name is not None:
            require_valid_name(name)
        if isinstance(tool_paths, str) or isinstance(only_tools, str):
            raise RequestError("`tool_paths` and `only_tools` are lists.")
        self._setup = Setup(
            None if workspace is None else _absolute(workspace),
            policy_from(policy),
            list(tools),
            [_absolute(path) for path in tool_paths],
            discover,
            only_tools,
            Hooks(before_call, after_call, on_abort, hook_operations),
            approve,
            on_progress or partial(logging.getLogger("sandbox").info, "%s"),
            Session(),
            untrusted_tools=untrusted_tools,
            name=name,
            view=view,
            label=label,
            joinable=joinable,
            log_execs=log_execs,
            on_stop=on_stop,
            keep=checked_keep(keep_as, linger),
        )
        self._held: ContextInATask[Engine] | None = None
        self._last_engine: Engine | None = None  # it still answers for its notices after closing

    @classmethod
    def from_snapshot(
        cls, snapshot: "Snapshot | str", policy: SandboxPolicy | AnyPath | None = None, **options: Any
    ) -> Self:
        """A sandbox, yet to be opened, that starts with the files of a snapshot. Any number may be open at once.

        Args:
            snapshot: A `Snapshot`, or the start of its id.
            policy: By default, that of the sandbox of which it was taken.
            options: As for `Sandbox`.

        Raises:
            RequestError: There is no such snapshot.
        """
        from .._views.snapshots import find_snapshot

        found = find_snapshot(snapshot)
        policy = found.policy if policy is None else policy_from(policy)
        if found.image:
            backend = "local" if found.policy.backend == "local" else "docker"
            policy = policy.replace(backend=backend, container={"image": found.image, "workdir": found.workspace})
        box = cls(None, policy, **options)
        box._setup.snapshot = found
        return box

    @classmethod
    def remote(
        cls,
        url: str,
        *,
        token: str,
        policy: str | None = None,
        id: str | None = None,
        snapshot: "Snapshot | str | None" = None,
        env: Mapping[str, str] | None = None,
        metadata: Mapping[str, str] | None = None,
        lifetime: float | None = None,
        keep: bool = False,
        **options: Any,
    ) -> Self:
        """A sandbox on a server, yet to be opened. Hooks and custom tools stay in this program.

        Args:
            url: Of `sandbox serve`.
            token: A tenant's, or with `id` that sandbox's own.
            policy: The name of one that the server offers; by default its first.
            id: Attach to this sandbox in place of making one. Closing then leaves it as it is.
            snapshot: Start with the files of this snapshot, taken on that server.
            env: Variables for every command.
            metadata: Labels by which the server's listing can find it.
            lifetime: Seconds until the server deletes it.
            keep: Leave a new sandbox on the server at closing.
            options: As for `Sandbox`.

        Example:
            async with Sandbox.remote("http://127.0.0.1:8000", token=token) as box:
                await box.run("ls")
        """
        given = {
            "policy": policy,
            "snapshot": getattr(snapshot, "id", snapshot),
            "lifetime": lifetime,
            "env": None if env is None else dict(env),
            "metadata": None if metadata is None else dict(metadata),
        }
        wanted = {name: value for name, value in given.items() if value is not None}
        if id is not None and wanted:
            raise RequestError(f"`id` names a sandbox that exists, so `{next(iter(wanted))}` cannot be given too.")
        if not isinstance(policy, str | None):
            raise RequestError("A remote sandbox's policy is the name of one that its server offers.")
        box = cls(None, **options)
        box._setup.server = Server(url, token, id, wanted, keep or id is not None)
        return box

    @classmethod
    def join(cls, id: str) -> Self:
        """A sandbox that another program of this user's runs, yet to be opened. Closing leaves it as it is.

        It has `run`, `run_in_terminal`, `call` and `tools`. The hooks, tools and policy are the owner's.

        Args:
            id: Its name, or the start of the id that `sandbox ps` shows.
        """
        box = cls(None)
        box._setup.joined = id
        return box

    async def open(self) -> Self:
        """Open it, as `async with` does, and return it. Any task may then call `aclose`.

        Raises:
            PolicyError: Nothing on this machine can enforce the policy.
            RequestError: The workspace does not exist, or the sandbox is open already.
        """
        if self._held is not None:
            raise RequestError("This sandbox is open already. Make another for a second `with` block.")
        self._held = ContextInATask(_opening(self._setup))
        try:
            self._last_engine = await self._held.enter()
        except BaseException:
            self._held = None
            raise
        return self

    async def aclose(self) -> None:
        """End every process and check protected paths. A cancellation waits for it. Calling it twice is fine.

        A private view goes with it, unless `keep_view` was called. While an exception is on its way, as in a `finally`,
        a view that holds changes is kept too, and named in a note on that exception.
        """
        await self._close(sys.exception())

    async def _close(self, failure: BaseException | None) -> None:
        if held := self._held:
            if self._last_engine:
                self._last_engine.prepare_to_close(failure)
            try:
                await held.leave()
            finally:
                if self._held is held:  # Another task may have opened it again meanwhile.
                    self._held = None

    async def warm_up(self) -> None:
        """Start now what the first command or file operation would have to.

        Raises:
            BackendError: The sandbox could not start.
        """
        await self._engine.warm_up()

    async def set_network(self, destinations: Sequence[str]) -> None:
        """Replace the allow-list, at once. Connections that are no longer allowed are closed.

        Raises:
            RequestError: A destination is wrong, or the policy's `network` is no list. "none" does accept `[]`.
            DeniedError: On a server, a destination is not within the operator's list.

        Example:
            await box.set_network([*box.policy.network, "pypi.org"])
        """
        await self._engine.set_network(destinations)

    @property
    def services(self) -> list[str]:
        """The names of the services of `container.compose`, the one that runs commands first."""
        return list(self._engine.services)

    def service(self, name: str) -> Self:
        """This sandbox, but with commands, files and tools in another service of `container.compose`.

        Raises:
            RequestError: There is no such service.

        Example:
            await box.service("db").run("psql -l")
        """
        engines = self._engine.services
        if name not in engines:
            remedy = suggestion(name, engines) if engines else "this sandbox has no container.compose."
            raise RequestError(f"There is no service {name!r}; {remedy}", code="no_such_service")
        other = copy.copy(self)
        other._last_engine = engines[name]
        return other

    async def __aenter__(self) -> Self:
        return await self.open()

    async def __aexit__(self, *exception: Any) -> None:
        await self._close(exception[1] if exception else None)

    @property
    def _engine(self) -> Engine:
        if self._last_engine is None:
            raise RequestError(NOT_OPEN, code="closed")
        return self._last_engine

    @property
    def policy(self) -> SandboxPolicy:
        """The policy in force. Of a remote sandbox's, only what its server tells."""
        engine, given = self._last_engine, self._setup.policy
        if engine is None:
            return given
        if self._setup.server or self._setup.joined is not None:
            return engine.policy
        if engine.policy.network == given.network:
            return given
        return given.model_copy(update={"network": engine.policy.network})

    @property
    def id(self) -> str | None:
        """A remote sandbox's id on its server, or that of one which was joined."""
        return self._engine.id

    @property
    def session(self) -> Session:
        """What the host tells tools of its conversation."""
        return self._setup.session

    @session.setter
    def session(self, session: Session) -> None:
        self._setup.session = session

    @property
    def workspace(self) -> Workspace:
        """Contained file access for host code. Its methods block briefly, and are not awaited."""
        return self._engine.workspace

    @property
    def files(self) -> "SandboxFiles":
        """The methods of `workspace` for any path in the sandbox, with a command's rights. Call them in a thread."""
        return self._engine.files

    @property
    def tools(self) -> ToolList:
        """What the model may see now."""
        return self._engine.tools

    @property
    def inventory(self) -> Inventory:
        """Every tool and tool module, also those that the model does not see, and the pending actions."""
        return self._engine.inventory

    @property
    def enforcement(self) -> Enforcement:
        """The mechanism that was picked, and what it does and does not enforce."""
        return self._engine.enforcement

    @property
    def notices(self) -> list[str]:
        """The latest denials, held changes and restarts, those found at closing included."""
        return self._engine.notices

    @property
    def jobs(self) -> list[Job]:
        """The background jobs that run, and the latest that have ended."""
        return self._engine.jobs

    async def call(
        self,
        name: str,
        arguments: Mapping[str, Any] | str | None = None,
        *,
        on_update: OnUpdate | None = None,
        call_id: str | None = None,
        ui: UI | None = None,
    ) -> ToolResult:
        """Call a tool as a model would. It never raises: a failure is a result with `is_error`.

        Args:
            arguments: A mapping, or JSON text.
            on_update: Gets a `ToolUpdate` for each line of output or report of progress.
            call_id: The call's name in hooks, updates and the audit log.
            ui: The way to a person for this call, in place of the one of `set_ui`.

        Example:
            result = await box.call("grep", {"pattern": "TODO"})
        """
        if self._held is None or self._last_engine is None:
            return ToolResult.from_error(RequestError(NOT_OPEN, code="closed"))
        token = current_ui.set(ui or current_ui.get())
        try:
            return await self._engine.call(name, arguments, on_update, call_id)
        finally:
            current_ui.reset(token)

    def notify(self, notice: str) -> None:
        """Add to `notices`. The next command's result carries it, and so tells the model."""
        self._engine.notify(notice)

    def redact(self, text: str) -> str:
        """`text` without the policy's secrets, as results and the audit log have it."""
        return self._engine.redact(text)

    async def snapshot(self, label: str = "") -> "Snapshot":
        """Save the workspace, and the container's own files if it can change them. Processes are not kept.

        Raises:
            DeniedError: A file holds one of the policy's secrets.
            PolicyError: This backend cannot save a container.
        """
        return await self._engine.snapshot(label)

    def set_ui(self, ui: UI | None) -> None:
        """Let tools, and the policy's `ask` rules, reach a person."""
        self._setup.ui = ui

    async def emit(self, reason: str, /, *, history: Iterable[ToolCall] | None = None, **data: Any) -> None:
        """Tell tools of an event in the host's session. `history` becomes the calls on the current branch.

        Raises:
            RequestError: `reason` is not one of a host's events.
        """
        if reason not in _HOST_EVENTS:
            raise RequestError(f"A host has no event {reason!r}; {suggestion(reason, _HOST_EVENTS)}")
        if history is not None:
            self.session.history = list(history)
        await self._engine.announce(SessionEvent(reason, data))


def _opening(setup: Setup) -> AbstractAsyncContextManager[Engine]:
    if setup.joined is not None:
        from .._engine.joined import JoinedEngine

        return JoinedEngine(setup).opened()
    if setup.policy.container.compose:
        from .._engine.services import opened_services

        return opened_services(setup)
    if setup.server is None:
        return LocalEngine(setup).opened()
    try:
        from .._remote.engine import RemoteEngine
    except ImportError as error:
        raise PolicyError(
            f"{error}. A remote sandbox needs its extra: pip install 'workspace-sandbox[remote]'"
        ) from None
    return RemoteEngine(setup).opened()


def _absolute(path: AnyPath) -> str:
    return os.path.abspath(os.path.expanduser(path))
