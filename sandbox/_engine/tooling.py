"""What both engines share: the pipeline, and the tools that pass through it."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import anyio
import anyio.to_thread
from pydantic import BaseModel

from .._base.results import RunResult, ToolResult
from .._commands.descriptors import ShortageExplained
from .._commands.journal import Journal
from .._commands.output import OnUpdate
from .._commands.process import OnOutput
from .._commands.runner import Input, Request
from .._policy.model import SandboxPolicy
from .._tools.context import SessionEvent, ToolAPI, ToolContext
from .._tools.pipeline import Pipeline
from .._tools.registry import Inventory, Registry
from .._tools.tool import Tool, ToolList
from .._workspace.files import Workspace
from .interface import Engine, Setup

if TYPE_CHECKING:
    from .._tools.modules import ToolModules
    from .._tools.tool_process import SandboxParts

_IN_CODE = "the tools passed in code"


class Tooling:
    """A subclass sets these in `_start`."""

    policy: SandboxPolicy
    services: Mapping[str, Engine] = MappingProxyType({})
    _journal: Journal
    _pipeline: Pipeline
    _tool_modules: "ToolModules | None" = None

    def __init__(self, setup: Setup) -> None:
        self._setup = setup

    async def _start(self, stack: AsyncExitStack) -> None:
        """`stack` takes the parts apart again, in the opposite order."""
        raise NotImplementedError

    @property
    def workspace(self) -> Workspace:
        raise NotImplementedError

    async def _use_built_in(self, name: str, params: BaseModel, context: ToolContext) -> ToolResult:
        raise NotImplementedError

    async def run(
        self, request: Request, stdin: Input, on_update: OnUpdate | None, on_output: OnOutput | None
    ) -> RunResult:
        raise NotImplementedError

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[Any]:
        """One task must enter and leave it, since it holds a task group."""
        with ShortageExplained():
            async with AsyncExitStack() as stack:
                await self._find_modules(stack)
                await self._start(stack)
                await self._add_tools(stack)
                await self.announce(SessionEvent("start"))
                try:
                    yield self
                finally:
                    with anyio.CancelScope(shield=True):
                        await self.announce(SessionEvent("shutdown"))

    async def _find_modules(self, stack: AsyncExitStack) -> None:
        setup = self._setup
        # What `load_tools` could not import may yet run inside.
        left: list[Any] = [each for each in setup.tools if getattr(each, "_source", None)]
        self._in_code = [each for each in setup.tools if not getattr(each, "_source", None)]
        if left or setup.tool_paths or setup.discover:
            from .._tools.loading import Loader
            from .._tools.modules import ToolModules

            def survey() -> ToolModules:
                loader = Loader(setup.directory, setup.policy, runs_untrusted=setup.untrusted_tools)
                stack.callback(loader.close)
                options = {"discover": setup.discover, "runs_untrusted": setup.untrusted_tools}
                return ToolModules(loader, left, setup.tool_paths, **options)

            self._tool_modules = await anyio.to_thread.run_sync(survey)

    def _sandbox_parts(self) -> "SandboxParts | None":
        """For tools that run inside."""
        return None

    async def _add_tools(self, stack: AsyncExitStack) -> None:
        setup = self._setup
        self._api = api = ToolAPI(self.workspace, self._run_for_a_tool, self._journal, lambda: setup.ui)
        stack.callback(api._close)
        self._registry = Registry(self.policy, api, partial(self._built_in_tools, self.policy))
        for given in self._in_code:
            for tool in await self._registry.made(given, _IN_CODE):
                self._registry.add(tool, _IN_CODE)
        if self._tool_modules:
            await self._tool_modules.fill(self._registry, api, self._sandbox_parts(), self.redact)
        if setup.only_tools is not None:
            self._registry.narrow(setup.only_tools)

    def _built_in_tools(self, policy: SandboxPolicy) -> list[Tool]:
        with ShortageExplained():
            from .._tools.builtin import built_in_tools

        return built_in_tools(policy, self._use_built_in, self._api, has_services=self._setup.membership is not None)

    @property
    def tools(self) -> ToolList:
        return self._registry.offered()

    @property
    def inventory(self) -> Inventory:
        return self._registry.inventory()

    @property
    def notices(self) -> list[str]:
        return list(self._journal.notices)

    def notify(self, notice: str) -> None:
        self._journal.notify(notice)

    def prepare_to_close(self, failure: BaseException | None) -> None:
        """Only an engine that holds a private view has anything to decide."""

    def redact(self, text: str) -> str:
        return self._journal.redactor.text(text)

    async def call(self, name: str, arguments: object, on_update: OnUpdate | None, call_id: str | None) -> ToolResult:
        return await self._pipeline.call(self._registry, name, arguments, on_update, call_id)

    async def _run_for_a_tool(
        self, command: list[str], *, stdin: Input = None, on_update: Any = None, on_output: Any = None, **options: Any
    ) -> RunResult:
        return await self.run(Request(command, **options), stdin, on_update, on_output)

    def operation(self, name: str, arguments: dict[str, Any]) -> AbstractAsyncContextManager[object]:
        return self._pipeline.operation(name, arguments)

    async def announce(self, event: SessionEvent) -> None:
        await self._pipeline.announce(self._registry, event)
