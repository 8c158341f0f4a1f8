"""The tools that every sandbox has."""

import errno
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import anyio.to_thread

from ..._commands.jobs import Jobs
from ..._commands.journal import Journal
from ..._commands.runner import Runner
from ..._errors import FileError, file_error
from ..._policy.model import SandboxPolicy
from ..._results import ToolResult
from ..._workspace.files import Access
from .. import renderers
from ..context import ToolAPI, ToolContext
from ..tool import Parameters, Tool
from . import editing, reading, searching
from .files import Files
from .resolve import resolve_tool
from .shell import Shell
from .suggesting import nearest_path


def built_in_tools(
    policy: SandboxPolicy, mechanism: str, access: Access, runner: Runner, jobs: Jobs, journal: Journal, api: ToolAPI
) -> list[Tool]:
    files = Files(access, journal.redactor)

    def file_tool(
        work: Callable[[Files, Any], ToolResult], parameters: type[Parameters], label: str, *, read_only: bool = False
    ) -> Tool:
        async def execute(params: Parameters, context: ToolContext) -> ToolResult:
            path = getattr(params, "path", None) or "."
            try:
                if isinstance(params, reading.ReadFile):
                    return await reading.read_here_or_in_a_thread(files, params)
                # Never abandoned: once a cancelled call has returned, it changes nothing more.
                return await anyio.to_thread.run_sync(work, files, params)
            except OSError as error:  # with no descriptors left, even an import fails
                raise file_error(path, error.errno) from None
            except FileError as error:
                if error.errno == errno.ENOENT and (hint := await anyio.to_thread.run_sync(nearest_path, access, path)):
                    raise FileError(f"{error} {hint}", error.errno) from None
                raise

        description = " ".join(str(work.__doc__).split())
        return Tool(work.__name__, description, parameters, execute, label=label, read_only=read_only)

    tools = [
        file_tool(reading.read_file, reading.ReadFile, "Read", read_only=True),
        file_tool(editing.write_file, editing.WriteFile, "Write"),
        file_tool(editing.edit_file, editing.EditFile, "Edit"),
        file_tool(searching.glob, searching.Glob, "Find files", read_only=True),
        file_tool(searching.grep, searching.Grep, "Search", read_only=True),
        *Shell(policy, mechanism, access.root.path, runner, jobs, journal).tools(),
        resolve_tool(api),
    ]
    return [replace(tool, **renderers.BUILT_IN[tool.name]) for tool in tools]
