"""The seams of the package: what a `Sandbox` needs of an engine, and what an engine needs of the files."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, BinaryIO, Protocol

from anyio.abc import ByteStream
from pydantic import BaseModel

from .._backends.plan import Keep
from .._base.errors import RequestError
from .._base.results import Enforcement, RunResult, ToolResult
from .._checkpoints.types import Checkpoint
from .._commands.forward import Forward
from .._commands.jobs import Job
from .._commands.output import OnUpdate
from .._commands.process import OnOutput
from .._commands.runner import Input, Request
from .._policy.model import SandboxPolicy
from .._tools.context import UI, Session, SessionEvent
from .._tools.factories import Factory
from .._tools.pipeline import Hooks
from .._tools.registry import Inventory
from .._tools.tool import Tool, ToolList
from .._trees.changes import Change
from .._workspace.files import AnyPath, Workspace

if TYPE_CHECKING:
    from .._backends.plan import Membership
    from .._views.snapshots import Snapshot
    from .._workspace.anywhere import SandboxFiles
    from .shell import StatefulShell


@dataclass(frozen=True)
class Server:
    """Where a remote sandbox is, and how it is made or found."""

    url: str
    token: str = field(repr=False)
    id: str | None
    wanted: dict[str, Any] = field(repr=False)
    keep: bool


@dataclass
class Setup:
    """What a `Sandbox` was made with. Only `ui` changes afterwards."""

    directory: str | None
    policy: SandboxPolicy
    tools: Iterable[Tool | Factory]
    tool_paths: list[str]
    discover: bool
    only_tools: Sequence[str] | None
    hooks: Hooks
    approve: Callable[[str, str], Any] | None
    on_progress: Callable[[str], None]
    session: Session
    ui: UI | None = None
    snapshot: "Snapshot | None" = None
    server: "Server | None" = None
    untrusted_tools: bool = False
    name: str | None = None
    view: str | None = None  # a kept view to go on in
    label: str = ""
    joinable: bool = True
    log_execs: bool = False
    on_stop: Callable[[], Any] | None = None
    keep: Keep | None = None
    joined: str | None = None  # the name or id of another process's sandbox
    membership: "Membership | None" = None  # if it is a service of a Compose file


class History(ABC):
    """A workspace's checkpoints, and the way back from a private view. `Sandbox` documents each method.

    A checkpoint is named by the start of its id, and None is the latest.
    """

    @abstractmethod
    async def checkpoint(self, label: str, include_ignored: bool) -> Checkpoint: ...
    @abstractmethod
    async def checkpoints(self) -> list[Checkpoint]: ...
    @abstractmethod
    async def prune_checkpoints(self, keep: int) -> list[Checkpoint]: ...
    @abstractmethod
    async def changes(self, since: str | None) -> list[Change]: ...
    @abstractmethod
    async def write_patch(self, output: BinaryIO, since: str | None) -> None: ...
    @abstractmethod
    async def rollback(self, to: str | None) -> Checkpoint: ...

    async def apply(self, paths: Sequence[AnyPath] | None) -> list[Change]:
        raise _not_private()

    async def apply_commits(self, branch: str, repository: str | None) -> str:
        raise _not_private()

    async def keep_view(self) -> str:
        raise _not_private()


def _not_private() -> RequestError:
    return RequestError(
        'This workspace is no private view of a directory. Open one with filesystem.workspace = "private".',
        code="not_private",
    )


class Files(Protocol):
    """Whole operations on a workspace, so that none depends on where its files are."""

    @property
    def workspace(self) -> Workspace: ...
    @property
    def history(self) -> History: ...
    async def use_tool(self, name: str, params: BaseModel) -> ToolResult: ...

    async def directory(self, path: AnyPath) -> str:
        """The path from the root of a directory that exists."""


class Shells(Protocol):
    open_ones: "list[StatefulShell]"

    async def open(self, request: Request) -> "StatefulShell":
        """`request` has no command."""


class Engine(Protocol):
    """An open sandbox, wherever it runs. `Sandbox` documents each member."""

    enforcement: Enforcement
    policy: SandboxPolicy

    @property
    def id(self) -> str | None: ...
    @property
    def workspace(self) -> Workspace: ...
    @property
    def history(self) -> History: ...
    @property
    def files(self) -> "SandboxFiles": ...
    @property
    def tools(self) -> ToolList: ...
    @property
    def inventory(self) -> Inventory: ...
    @property
    def notices(self) -> list[str]: ...
    @property
    def jobs(self) -> list[Job]: ...
    @property
    def shells(self) -> Shells: ...
    @property
    def services(self) -> "Mapping[str, Engine]": ...

    async def call(
        self, name: str, arguments: object, on_update: OnUpdate | None, call_id: str | None
    ) -> ToolResult: ...
    async def run(
        self, request: Request, stdin: Input, on_update: OnUpdate | None, on_output: OnOutput | None
    ) -> RunResult: ...
    async def converse(
        self, request: Request, stdin: Input, on_output: OnOutput, resizes: AsyncIterable[tuple[int, int]] | None
    ) -> int: ...
    async def start(self, request: Request) -> Job: ...
    async def forward(self, port: int, host_port: int) -> Forward: ...
    async def connect(self, port: int) -> ByteStream: ...
    async def warm_up(self) -> None: ...
    async def set_network(self, destinations: Sequence[str]) -> None: ...
    async def snapshot(self, label: str) -> "Snapshot": ...
    async def announce(self, event: SessionEvent) -> None: ...
    def hints(self, result: RunResult) -> list[str]: ...
    def set_env(self, env: Mapping[str, str]) -> None: ...
    def notify(self, notice: str) -> None: ...
    def redact(self, text: str) -> str: ...

    def operation(self, name: str, arguments: dict[str, Any]) -> AbstractAsyncContextManager[object]:
        """Carry the block through the pipeline, which records it and asks the host's hook."""

    def prepare_to_close(self, failure: BaseException | None) -> None:
        """Only a closing with no `failure` gives up what a private view holds."""
