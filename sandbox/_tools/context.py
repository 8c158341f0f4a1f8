"""What a tool is given: `ToolAPI` once, at its making, and a `ToolContext` for each call."""

import functools
import logging
import threading
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, ParamSpec, Protocol

import anyio
import anyio.from_thread
import anyio.lowlevel

from .._base.concurrency import Signal, is_on_the_loop, resolved
from .._base.errors import RequestError
from .._base.places import state_directory
from .._base.results import RunResult, ToolUpdate
from .._base.text import printable
from .._commands.journal import Journal
from .._commands.output import Updates
from .._workspace.files import Workspace
from .results import cleaned

_P = ParamSpec("_P")
_MAX_PENDING = 100
current_call: ContextVar["ToolContext | None"] = ContextVar("current_call", default=None)
# Set by a front whose callers each have their own way to a person. It wins over the host's.
current_ui: ContextVar["UI | None"] = ContextVar("current_ui", default=None)


def _awaited_or_blocking(method: Callable[_P, Coroutine[Any, Any, Any]]) -> Callable[_P, Any]:
    """Async code awaits the method. A plain tool, which runs in a thread, simply calls it."""

    @functools.wraps(method)
    def call(*arguments: _P.args, **options: _P.kwargs) -> Any:
        if not is_on_the_loop():
            return anyio.from_thread.run(functools.partial(method, *arguments, **options))
        return method(*arguments, **options)

    return call


class UI(Protocol):
    """How a host lets tools reach a person. Each method may be plain or async."""

    def confirm(self, title: str, message: str = "") -> Any:
        """Ask a question. Only True counts as yes."""

    def select(self, title: str, options: Sequence[str]) -> Any:
        """Return one of `options`, or None."""

    def input(self, title: str, placeholder: str = "") -> Any:
        """Return a line of text, or None."""

    def notify(self, message: str, level: str = "info") -> Any:
        """Show a message."""


class Dialogs:
    """`api.ui`. With nobody there, nothing is confirmed, chosen or entered."""

    def __init__(self, redact: Callable[[Any], Any], host_ui: Callable[[], UI | None]) -> None:
        self._redact = redact
        self._host_ui = host_ui

    def _current(self) -> UI | None:
        return current_ui.get() or self._host_ui()

    async def _ask(self, method: str, *arguments: Any) -> Any:
        ui = self._current()
        if ui is None:
            return None
        return await resolved(getattr(ui, method)(*self._redact(list(arguments))))

    @_awaited_or_blocking
    async def confirm(self, title: str, message: str = "") -> bool:
        return await self._ask("confirm", title, message) is True

    @_awaited_or_blocking
    async def select(self, title: str, options: Sequence[str]) -> str | None:
        chosen: str | None = await self._ask("select", title, list(options))
        return chosen if chosen in options else None

    @_awaited_or_blocking
    async def input(self, title: str, placeholder: str = "") -> str | None:
        entered: str | None = await self._ask("input", title, placeholder)
        return entered

    @_awaited_or_blocking
    async def notify(self, message: str, level: str = "info") -> None:
        await self._ask("notify", message, level)


@dataclass(frozen=True)
class ToolCall:
    """A call, as hooks and the session's history see it. `details` and `is_error` are set in the history."""

    call_id: str
    tool: str
    arguments: dict[str, Any]
    details: dict[str, Any] = field(default_factory=dict)
    is_error: bool = False


@dataclass
class Session:
    """The host's side of the conversation. The host sets `model` and `state`, and `history` when it branches."""

    model: str | None = None
    state: dict[str, Any] = field(default_factory=dict)
    history: list[ToolCall] = field(default_factory=list)


@dataclass(frozen=True)
class SessionEvent:
    """What a tool's `on_session` hears: `start`, `shutdown`, or what the host passed to `Sandbox.emit`."""

    reason: str
    data: Mapping[str, Any] = field(default_factory=dict)


class PendingAction(NamedTuple):
    label: str
    apply: Callable[[str], Any]
    reject: Callable[[str], Any] | None


class ToolContext:
    """What a tool gets with each call: `call_id`, the host's `session`, its `secrets`, and a `signal` that is
    set on cancellation.
    """

    def __init__(
        self,
        call_id: str,
        session: Session,
        secrets: Mapping[str, str],
        updates: Updates | None,
        journal: Journal,
        abort: Callable[[], None],
    ) -> None:
        self.call_id = call_id
        self.session = session
        self.secrets = secrets
        self.signal = threading.Event()  # It is set on cancellation, for code that cannot be interrupted.
        self._updates = updates
        self._journal = journal
        self._abort = abort
        self._commands: set[anyio.CancelScope] = set()
        self._command_ended = Signal()

    @_awaited_or_blocking
    async def update(self, text: str | ToolUpdate = "", details: Mapping[str, Any] | None = None) -> None:
        """Tell the caller of progress, or of a partial result."""
        await anyio.lowlevel.checkpoint()
        if self._updates:
            update = ToolUpdate.of(text, details=dict(details or {})) if isinstance(text, str) else text
            self._add_update(update)

    def _add_update(self, update: ToolUpdate) -> None:
        if self._updates:
            self._updates.add(cleaned(update, self._journal.redactor))

    def abort(self) -> None:
        """Ask the host to stop the agent's current operation."""
        self._abort()

    async def _cancel(self) -> None:
        self.signal.set()
        for scope in self._commands:
            scope.cancel()
        with anyio.CancelScope(shield=True):
            while self._commands:
                await self._command_ended.wait()


class ToolAPI:
    """What a tool's factory gets once: the `workspace`, dialogs in `ui`, and a way to run commands."""

    def __init__(
        self,
        workspace: Workspace,
        run: Callable[..., Awaitable[RunResult]],
        journal: Journal,
        ui: Callable[[], UI | None],
    ) -> None:
        self.workspace = workspace
        self.ui = Dialogs(journal.redactor.value, ui)
        self._run = run
        self._journal = journal
        self._pending: list[PendingAction] = []

    @property
    def cwd(self) -> Path:
        """The workspace's root."""
        return self.workspace.root

    @property
    def has_ui(self) -> bool:
        """Whether a person can be asked."""
        return self.ui._current() is not None

    @functools.cached_property
    def logger(self) -> logging.Logger:
        """Writes to logs/tools.log in the state directory, never to the terminal."""
        from logging.handlers import RotatingFileHandler

        handler = RotatingFileHandler(state_directory("logs") / "tools.log", "a", 5 << 20, 2, "utf-8", delay=True)
        handler.setFormatter(_SafeFormatter(self._journal.redactor.text))
        # `getLogger` would keep it for ever, and share it between sandboxes.
        logger = logging.Logger("sandbox.tools")
        logger.addHandler(handler)
        return logger

    @_awaited_or_blocking
    async def exec(self, command: str, args: Sequence[str] = (), **options: Any) -> RunResult:
        """Run a program inside the sandbox, under its policy. `options` are those of `Sandbox.run`."""
        if isinstance(args, str):
            raise RequestError("`args` is a list of arguments. For a shell, use exec('sh', ['-c', script]).")
        if (call := current_call.get()) is None:
            return await self._run([command, *args], **options)
        # A plain tool's thread outlives a cancelled call, so the call ends its commands itself.
        with anyio.CancelScope() as scope:
            call._commands.add(scope)
            try:
                if not call.signal.is_set():
                    return await self._run([command, *args], **options)
            finally:
                call._commands.discard(scope)
                call._command_ended.notify()
        return RunResult(exit_code=137, killed=True, notices=("The call was cancelled.",))

    def push_pending_action(
        self, label: str, apply: Callable[[str], Any], reject: Callable[[str], Any] | None = None
    ) -> None:
        """Hold a previewed change until the model settles it with the `resolve` tool."""
        if len(self._pending) >= _MAX_PENDING:
            raise RequestError(f"{_MAX_PENDING} actions are pending. Settle some with `resolve` first.")
        self._pending.append(PendingAction(label, apply, reject))

    def _close(self) -> None:
        if "logger" in self.__dict__:  # Asking for the property would create the logger.
            for handler in self.logger.handlers:
                handler.close()


class _SafeFormatter(logging.Formatter):
    def __init__(self, redact: Callable[[str], str]) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s")
        self._redact = redact

    def format(self, record: logging.LogRecord) -> str:
        # Further lines are indented, so that logged text cannot pass for a record of its own.
        return printable(self._redact(super().format(record))).replace("\n", "\n    ")
