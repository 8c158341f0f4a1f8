"""The tools that every sandbox has."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, NamedTuple

from pydantic import BaseModel

from ..._base.results import ToolResult
from .. import renderers
from ..context import ToolAPI, ToolContext
from ..tool import Parameters, Tool
from . import editing, reading, searching
from .files import Files
from .resolve import resolve_tool
from .shell import Shell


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


def built_in_tools(use: Callable[[str, BaseModel], Awaitable[ToolResult]], shell: Shell, api: ToolAPI) -> list[Tool]:
    """`use` runs a file tool where the files are."""

    def file_tool(name: str, tool: FileTool) -> Tool:
        async def execute(params: BaseModel, context: ToolContext) -> ToolResult:
            return await use(name, params)

        description = " ".join(str(tool.work.__doc__).split())
        return Tool(name, description, tool.parameters, execute, label=tool.label, read_only=tool.read_only)

    tools = [*(file_tool(*each) for each in FILE_TOOLS.items()), *shell.tools(), resolve_tool(api)]
    return [replace(tool, **renderers.BUILT_IN.get(tool.name, {})) for tool in tools]
