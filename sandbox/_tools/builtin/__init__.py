"""The tools that every sandbox has. They are imported at the first use of a tool, and not with the engine."""

import errno
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import anyio.to_thread
from pydantic import BaseModel

from ..._base.errors import FileError, file_error
from ..._base.results import ToolResult
from ..._guardrails.redaction import Redactor
from ..._policy.model import SandboxPolicy
from ..._workspace.files import Access
from .. import renderers
from ..context import ToolAPI, ToolContext
from ..tool import Parameters, Tool
from . import editing, reading, searching
from .files import Files
from .resolve import resolve_tool
from .shell import shell_tools
from .suggesting import nearest_path


class FileTool(NamedTuple):
    work: Callable[[Files, Any], ToolResult]  # it blocks; its name and docstring are the tool's
    parameters: type[Parameters]
    label: str
    read_only: bool


FILE_TOOLS = {
    each.work.__name__: each
    for each in (
        FileTool(reading.read_file, reading.ReadFile, "Read", True),
        FileTool(editing.write_file, editing.WriteFile, "Write", False),
        FileTool(editing.edit_file, editing.EditFile, "Edit", False),
        FileTool(searching.glob, searching.Glob, "Find files", True),
        FileTool(searching.grep, searching.Grep, "Search", True),
    )
}


class FileTools:
    """Runs the file tools on a workspace that this process can open."""

    def __init__(self, access: Access, redactor: Redactor) -> None:
        self._access = access
        self._files = Files(access, redactor)

    async def use(self, name: str, params: BaseModel) -> ToolResult:
        path = getattr(params, "path", None) or "."
        try:
            if isinstance(params, reading.ReadFile):
                return await reading.read_here_or_in_a_thread(self._files, params)
            # Never abandoned: once a cancelled call has returned, it changes nothing more.
            return await anyio.to_thread.run_sync(FILE_TOOLS[name].work, self._files, params)
        except OSError as error:  # with no descriptors left, even an import fails
            raise file_error(path, error.errno) from None
        except FileError as error:
            if error.errno != errno.ENOENT:
                raise
            if hint := await anyio.to_thread.run_sync(nearest_path, self._access, path):
                raise FileError(f"{error} {hint}", error.errno) from None
            raise


def built_in_tools(
    policy: SandboxPolicy,
    use: Callable[[str, BaseModel, ToolContext], Awaitable[ToolResult]],
    api: ToolAPI,
    *,
    has_services: bool = False,
) -> list[Tool]:
    """`use` runs one by its name, where the files and the commands are."""

    def made(name: str, description: str, parameters: type[Parameters], label: str, read_only: bool = False) -> Tool:
        return Tool(name, description, parameters, partial(use, name), label=label, read_only=read_only)

    tools = [made(name, " ".join(str(each.work.__doc__).split()), *each[1:]) for name, each in FILE_TOOLS.items()]
    tools += [*(made(*each) for each in shell_tools(policy, has_services)), resolve_tool(api)]
    return [replace(tool, **renderers.BUILT_IN.get(tool.name, {})) for tool in tools]
