"""`SyncSandbox`: the same sandbox for blocking code. Its event loop runs in a thread of its own."""

import functools
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import ExitStack
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

import anyio.from_thread

from ._box import Sandbox
from ._commands.forward import Forward
from ._commands.jobs import Job
from ._concurrency import invoke
from ._errors import RequestError
from ._policy.model import SandboxPolicy
from ._results import Enforcement
from ._tools.context import UI, Session
from ._tools.tool import ToolList
from ._workspace.files import AnyPath, Workspace

_P = ParamSpec("_P")
_R = TypeVar("_R")
_T = TypeVar("_T")
_CALLBACKS = ("on_update", "on_output", "before_call", "after_call", "approve")


def _off_the_loop(options: dict[str, Any]) -> dict[str, Any]:
    """A blocking program's callbacks may block, or use the sandbox."""
    return {
        name: functools.partial(invoke, given) if given and name in _CALLBACKS else given
        for name, given in options.items()
    }


class _Twin(Generic[_T]):
    def __init__(self, inner: _T, portal: anyio.from_thread.BlockingPortal | None) -> None:
        self._inner, self._portal = inner, portal

    def _wait(self, work: Callable[[], Awaitable[_R]]) -> _R:
        try:
            future = self._portal.start_task_soon(work) if self._portal else None
        except RuntimeError:
            future = None
        if future is None:
            raise RequestError("The sandbox is not open. Use it inside its `with` block.", code="closed")
        try:
            return future.result()
        finally:
            future.cancel()  # Ctrl-C ends the command too


def _blocking(method: Callable[Concatenate[Any, _P], Coroutine[Any, Any, _R]]) -> Callable[Concatenate[Any, _P], _R]:
    @functools.wraps(method)
    def call(self: _Twin[Any], /, *arguments: _P.args, **options: _P.kwargs) -> _R:
        return self._wait(functools.partial(method, self._inner, *arguments, **_off_the_loop(options)))

    return call


class SyncJob(_Twin[Job]):
    read = _blocking(Job.read)
    write = _blocking(Job.write)
    close_input = _blocking(Job.close_input)
    resize = _blocking(Job.resize)
    signal = _blocking(Job.signal)
    wait = _blocking(Job.wait)
    stop = _blocking(Job.stop)
    id = property(lambda self: self._inner.id)
    command = property(lambda self: self._inner.command)
    running = property(lambda self: self._inner.running)
    exit_code = property(lambda self: self._inner.exit_code)


class SyncForward(_Twin[Forward]):
    close = _blocking(Forward.close)
    host = Forward.host
    port = property(lambda self: self._inner.port)
    url = property(lambda self: self._inner.url)


class SyncSandbox(_Twin[Sandbox]):
    """Takes the arguments of `Sandbox`, and is used with `with`. Any thread may call it."""

    def __init__(self, workspace: AnyPath = ".", policy: SandboxPolicy | AnyPath | None = None, **options: Any) -> None:
        super().__init__(Sandbox(workspace, policy, **_off_the_loop(options)), None)
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            portal = stack.enter_context(anyio.from_thread.start_blocking_portal())
            stack.enter_context(portal.wrap_async_context_manager(self._inner))
            self._portal, self._stack = portal, stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self._stack.close()
        finally:
            self._portal = None

    call = _blocking(Sandbox.call)
    run = _blocking(Sandbox.run)
    checkpoint = _blocking(Sandbox.checkpoint)
    changes = _blocking(Sandbox.changes)
    rollback = _blocking(Sandbox.rollback)
    emit = _blocking(Sandbox.emit)

    def start(self, *arguments: Any, **options: Any) -> SyncJob:
        """As `Sandbox.start`."""
        return SyncJob(_blocking(Sandbox.start)(self, *arguments, **options), self._portal)

    def forward(self, port: int, *, host_port: int = 0) -> SyncForward:
        """As `Sandbox.forward`."""
        return SyncForward(_blocking(Sandbox.forward)(self, port, host_port=host_port), self._portal)

    def set_ui(self, ui: UI | None) -> None:
        self._inner.set_ui(ui)

    @property
    def policy(self) -> SandboxPolicy:
        return self._inner.policy

    @property
    def workspace(self) -> Workspace:
        return self._inner.workspace

    @property
    def tools(self) -> ToolList:
        return self._inner.tools

    @property
    def enforcement(self) -> Enforcement:
        return self._inner.enforcement

    @property
    def notices(self) -> list[str]:
        return self._inner.notices

    @property
    def session(self) -> Session:
        return self._inner.session

    @property
    def jobs(self) -> list[SyncJob]:
        return [SyncJob(job, self._portal) for job in self._inner.jobs]
