"""The tools that every sandbox has."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from pydantic import BaseModel

from ..._base.results import ToolResult
from ..._policy.model import SandboxPolicy
from .. import renderers
from ..context import ToolAPI, ToolContext
from ..tool import Parameters, Tool
from . import editing, reading, searching
from .files import Files
from .resolve import resolve_tool
from .shell import shell_tools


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
