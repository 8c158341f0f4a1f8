"""`SyncSandbox`: the same sandbox for blocking code. Its event loop runs in a thread of its own."""

import atexit
import copy
import functools
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Self, TypeVar, cast

import anyio.from_thread

from .._backends.plan import Found
from .._base.concurrency import invoke
from .._base.errors import RequestError
from .._base.results import Enforcement, RunResult
from .._commands.forward import Forward
from .._commands.jobs import Job
from .._commands.runner import Command
from .._engine.shell import StatefulShell
from .._policy.model import SandboxPolicy
from .._tools.context import UI, Session
from .._tools.registry import Inventory
from .._tools.tool import ToolList
from .._workspace.files import AnyPath, Workspace
from .box import NOT_OPEN, Sandbox

if TYPE_CHECKING:
    from .._workspace.anywhere import SandboxFiles  # noqa: F401

_P = ParamSpec("_P")
_R = TypeVar("_R")
_T = TypeVar("_T")
_calling: ContextVar[object] = ContextVar("calling", default=None)  # whose method this code runs under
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
        async def marked() -> _R:
            _calling.set(self._inner)
            return await work()

        try:
            future = self._portal.start_task_soon(marked) if self._portal else None
        except RuntimeError:
            future = None
        if future is None:
            raise RequestError(NOT_OPEN, code="closed")
        try:
            return future.result()
        finally:
            future.cancel()  # Ctrl-C ends the command too


def _blocking(method: Callable[Concatenate[Any, _P], Coroutine[Any, Any, _R]]) -> Callable[Concatenate[Any, _P], _R]:
    @functools.wraps(method)
    def call(self: _Twin[Any], /, *arguments: _P.args, **options: _P.kwargs) -> _R:
        return self._wait(functools.partial(method, self._inner, *arguments, **_off_the_loop(options)))

    return call


class _Same(Generic[_T]):
    """The attribute of the same name on the async class."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, twin: _Twin[Any], owner: type) -> _T:
        return cast(_T, self if twin is None else getattr(twin._inner, self._name))


class SyncJob(_Twin[Job]):
    """A `Job` for blocking code, from `SyncSandbox.start`."""

    read = _blocking(Job.read)
    write = _blocking(Job.write)
    close_input = _blocking(Job.close_input)
    resize = _blocking(Job.resize)
    signal = _blocking(Job.signal)
    wait = _blocking(Job.wait)
    stop = _blocking(Job.stop)
    id = _Same[str]()
    command = _Same[Command]()
    note = _Same[str]()
    running = _Same[bool]()
    exit_code = _Same[int | None]()


class SyncForward(_Twin[Forward]):
    """A `Forward` for blocking code, from `SyncSandbox.forward`."""

    close = _blocking(Forward.close)
    host = Forward.host
    port = _Same[int]()
    url = _Same[str]()


class SyncStatefulShell(_Twin[StatefulShell]):
    """A `StatefulShell` for blocking code, from `SyncSandbox.shell`."""

    id = _Same[str]()

    def run(self, command: Command, **options: Any) -> RunResult:
        """As `StatefulShell.run`."""
        return self._wait(functools.partial(self._inner.run, command, **_off_the_loop(options)))

    def close(self) -> None:
        """As `StatefulShell.aclose`."""
        with suppress(RequestError):  # The sandbox is closed, and the shell with it.
            self._wait(self._inner.aclose)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class SyncSandbox(_Twin[Sandbox]):
    """`Sandbox` for blocking code, with its arguments and attributes, and its methods but for those with streams.

    Any thread may call it. Nothing is awaited, whatever the examples of the methods show.

    Example:
        with SyncSandbox("./repo") as box:
            print(box.run("ls").stdout)
    """

    def __init__(
        self, workspace: AnyPath | None = ".", policy: SandboxPolicy | AnyPath | None = None, **options: Any
    ) -> None:
        super().__init__(Sandbox(workspace, policy, **_off_the_loop(options)), None)
        self._stack, self._closing = ExitStack(), threading.Lock()
        self._failure: BaseException | None = None  # because of which it is being closed

    @classmethod
    def from_snapshot(cls, *arguments: Any, **options: Any) -> Self:
        """As `Sandbox.from_snapshot`."""
        box = cls()
        box._inner = Sandbox.from_snapshot(*arguments, **_off_the_loop(options))
        return box

    @classmethod
    def remote(cls, url: str, **options: Any) -> Self:
        """As `Sandbox.remote`."""
        box = cls()
        box._inner = Sandbox.remote(url, **_off_the_loop(options))
        return box

    @classmethod
    def join(cls, id: str) -> Self:
        """As `Sandbox.join`."""
        box = cls()
        box._inner = Sandbox.join(id)
        return box

    def open(self) -> Self:
        """Open it, as `with` does, and return it. Any thread may then call `close`."""
        with ExitStack() as stack:
            portal = stack.enter_context(anyio.from_thread.start_blocking_portal())
            portal.call(self._inner.open)
            stack.callback(lambda: portal.call(self._inner._close, self._failure))
            self._portal, self._stack = portal, stack.pop_all()
        atexit.register(self._close_at_exit)
        return self

    def close(self) -> None:
        """As `Sandbox.aclose`. A program that exits without calling it has that done for it.

        Raises:
            RequestError: It was called by one of this sandbox's own hooks or callbacks, which closing waits for.
        """
        self._close(sys.exception())

    def _close_at_exit(self) -> None:
        """The program may have died of an exception, and has in no case said that a private view can go."""
        self._close(SystemExit())

    def _close(self, failure: BaseException | None) -> None:
        if _calling.get() is self._inner:
            raise RequestError(
                "A sandbox cannot be closed by its own hook or callback. Close it after the call returns."
            )
        with self._closing:
            atexit.unregister(self._close_at_exit)
            self._failure = failure
            try:
                self._stack.close()
            finally:
                self._portal = None

    def __enter__(self) -> Self:
        return self.open()

    def __exit__(self, *exception: Any) -> None:
        self._close(exception[1] if exception else None)

    call = _blocking(Sandbox.call)
    run = _blocking(Sandbox.run)
    upload = _blocking(Sandbox.upload)
    download = _blocking(Sandbox.download)
    checkpoint = _blocking(Sandbox.checkpoint)
    checkpoints = _blocking(Sandbox.checkpoints)
    prune_checkpoints = _blocking(Sandbox.prune_checkpoints)
    write_patch = _blocking(Sandbox.write_patch)
    changes = _blocking(Sandbox.changes)
    rollback = _blocking(Sandbox.rollback)
    apply = _blocking(Sandbox.apply)
    apply_commits = _blocking(Sandbox.apply_commits)
    keep_view = _blocking(Sandbox.keep_view)
    snapshot = _blocking(Sandbox.snapshot)
    warm_up = _blocking(Sandbox.warm_up)
    set_network = _blocking(Sandbox.set_network)
    emit = _blocking(Sandbox.emit)
    pause = _blocking(Sandbox.pause)
    resume = _blocking(Sandbox.resume)

    def detach(self) -> None:
        """As `Sandbox.detach`."""
        _blocking(Sandbox.detach)(self)
        self.close()

    def start(self, *arguments: Any, **options: Any) -> SyncJob:
        """As `Sandbox.start`."""
        return SyncJob(_blocking(Sandbox.start)(self, *arguments, **options), self._portal)

    def shell(self, **options: Any) -> SyncStatefulShell:
        """As `Sandbox.shell`."""
        return SyncStatefulShell(_blocking(Sandbox.shell)(self, **options), self._portal)

    @property
    def shells(self) -> list[SyncStatefulShell]:
        """As `Sandbox.shells`."""
        return [SyncStatefulShell(shell, self._portal) for shell in self._inner.shells]

    def forward(self, port: int, *, host_port: int = 0) -> SyncForward:
        """As `Sandbox.forward`."""
        return SyncForward(_blocking(Sandbox.forward)(self, port, host_port=host_port), self._portal)

    def service(self, name: str) -> Self:
        """As `Sandbox.service`."""
        other = copy.copy(self)
        other._inner = self._inner.service(name)
        return other

    def set_ui(self, ui: UI | None) -> None:
        """As `Sandbox.set_ui`."""
        self._inner.set_ui(ui)

    def set_env(self, env: Mapping[str, str]) -> None:
        """As `Sandbox.set_env`."""
        self._inner.set_env(env)

    def notify(self, notice: str) -> None:
        """As `Sandbox.notify`."""
        self._inner.notify(notice)

    def hints(self, result: RunResult) -> list[str]:
        """As `Sandbox.hints`."""
        return self._inner.hints(result)

    def redact(self, text: str) -> str:
        """As `Sandbox.redact`."""
        return self._inner.redact(text)

    id = _Same[str | None]()
    policy = _Same[SandboxPolicy]()
    workspace = _Same[Workspace]()
    files = _Same["SandboxFiles"]()
    tools = _Same[ToolList]()
    inventory = _Same[Inventory]()
    enforcement = _Same[Enforcement]()
    notices = _Same[list[str]]()
    services = _Same[list[str]]()
    session = _Same[Session]()
    found = _Same[Found]()
    is_connected = _Same[bool]()
    is_paused = _Same[bool]()

    @property
    def jobs(self) -> list[SyncJob]:
        """As `Sandbox.jobs`."""
        return [SyncJob(job, self._portal) for job in self._inner.jobs]
