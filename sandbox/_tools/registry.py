"""Which tools a sandbox has, and which of them its policy offers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal

from pydantic import PydanticUserError

from .._base.concurrency import resolved
from .._base.errors import DeniedError, RequestError
from .._base.text import suggestion
from .._policy.model import SandboxPolicy, runs_commands
from .context import ToolAPI
from .factories import Factory, Runs
from .tool import Tool, ToolList

if TYPE_CHECKING:
    from .loading import ToolModule

_BUILT_IN = "built-in"
COMMAND_TOOLS = ("bash", "job")


@dataclass(frozen=True)
class ToolStatus:
    """A tool, where it came from, and whether it can be called. `reason` says why an inactive one cannot.

    `runs` is where a custom tool's own code runs.
    """

    tool: Tool
    source: str
    state: Literal["active", "hidden", "inactive"]
    reason: str
    runs: Runs = "host"


@dataclass(frozen=True)
class Inventory:
    """A sandbox's tools by name, the modules that were found, and the labels of the actions that await `resolve`."""

    tools: dict[str, ToolStatus]
    modules: list["ToolModule"]
    pending_actions: list[str]


class Registry:
    def __init__(self, policy: SandboxPolicy, api: ToolAPI, built_in: Callable[[], Iterable[Tool]]) -> None:
        """`built_in` is called at the first use of any tool, since many sandboxes only run commands."""
        self._policy = policy
        self._api = api
        self._built_in = built_in
        self.modules: list[ToolModule] = []
        self.inside: set[str] = set()  # The names of the tools that run in the sandbox.
        self.has_custom_tools = False
        self._only: set[str] | None = None

    @cached_property
    def all(self) -> dict[str, Tool]:
        return {tool.name: tool for tool in self._built_in()}

    @cached_property
    def sources(self) -> dict[str, str]:
        """`add` reads this before it adds a tool, so it starts with only the built-in ones."""
        return dict.fromkeys(self.all, _BUILT_IN)

    async def made(self, given: Tool | Factory, source: str) -> list[Tool]:
        if not (isinstance(given, Tool) or callable(given)):
            raise RequestError(f"{given!r:.100} is neither a Tool nor a factory. Files and folders go in `tool_paths`.")
        made = given if isinstance(given, Tool) else await resolved(given(self._api))
        tools = list(made) if isinstance(made, list | tuple) else [made]
        for tool in tools:
            if not isinstance(tool, Tool):
                raise RequestError(
                    f"{source} gave a {type(tool).__name__}. A factory returns a Tool or a list of them."
                )
        return tools

    def add(self, tool: Tool, source: str, runs: Runs = "host") -> None:
        if taken := self.sources.get(tool.name):
            raise RequestError(f"The tool {tool.name!r} ({source}) clashes with {tool.name!r} ({taken}). Rename it.")
        _require_schema(tool, runs)
        self.all[tool.name] = tool
        self.sources[tool.name] = source
        self.has_custom_tools = True
        if runs == "sandbox":
            self.inside.add(tool.name)

    def narrow(self, names: Sequence[str]) -> None:
        for name in names:
            if name not in self.all:
                raise RequestError(f"There is no tool {name!r}; {suggestion(name, self.all)}", code="unknown_tool")
        self._only = {*names, "resolve"}

    def is_built_in(self, name: str) -> bool:
        """`resolve` does not count, since it hands on a custom tool's result."""
        return self.sources.get(name) == _BUILT_IN and name != "resolve"

    def refusal(self, tool: Tool) -> DeniedError | None:
        """Why a tool cannot be called now."""
        policy = self._policy
        if self._only is not None and tool.name not in self._only:
            return DeniedError(f"{tool.name} is not among the tools that the host chose.", code="tool_disabled")
        if tool.name == "resolve":
            return None if self._api._pending else DeniedError("No action is pending.", code="nothing_pending")
        if tool.name == "job" and not policy.allow_jobs:
            return DeniedError("The policy has allow_jobs = false. Run the command with bash.", code="tool_disabled")
        is_command_tool = tool.name in COMMAND_TOOLS
        # Commands may run under a read-only policy, since the sandbox itself keeps them from writing.
        suits_read_only = tool.read_only or (is_command_tool and policy.allow_bash)
        if policy.read_only and not suits_read_only:
            return DeniedError(f"The policy has read_only = true, so {tool.name} cannot be used.", code="read_only")
        if is_command_tool and not runs_commands(policy):
            return DeniedError("The policy has allow_bash = false. Use the file tools.", code="commands_disabled")
        return None

    def offered(self) -> ToolList:
        return ToolList(tool for tool in self.all.values() if self.refusal(tool) is None and self._is_shown(tool))

    def _is_shown(self, tool: Tool) -> bool:
        """A hidden tool is offered only if the host has asked for it by name."""
        return not tool.hidden or tool.name in (self._only or ())

    def _status(self, tool: Tool) -> ToolStatus:
        source = self.sources[tool.name]
        runs: Runs = "sandbox" if tool.name in self.inside else "host"
        if refusal := self.refusal(tool):
            return ToolStatus(tool, source, "inactive", str(refusal), runs)
        if self._is_shown(tool):
            return ToolStatus(tool, source, "active", "", runs)
        return ToolStatus(tool, source, "hidden", "", runs)

    def inventory(self) -> Inventory:
        statuses = {name: self._status(tool) for name, tool in self.all.items()}
        return Inventory(statuses, list(self.modules), [action.label for action in self._api._pending])

    def listeners(self) -> list[Tool]:
        if not self.has_custom_tools:  # No built-in tool listens.
            return []
        return [tool for tool in self.all.values() if tool.on_session and self.refusal(tool) is None]

    def find(self, name: str) -> Tool:
        if (tool := self.all.get(name)) is None:
            offered = [each.name for each in self.offered()]
            message = f"There is no tool {name!r:.100}; {suggestion(str(name), offered)}"
            if any(module.state in ("failed", "untrusted", "not_loadable") for module in self.modules):
                message += "\nSome tool modules were not loaded. `sandbox tools` says why."
            raise RequestError(message, code="unknown_tool")
        if refusal := self.refusal(tool):
            raise refusal
        return tool


def _require_schema(tool: Tool, runs: Runs) -> None:
    """A tool with no usable schema is refused now, or it would later break the listing of all tools."""
    problem = None
    try:
        if tool.input_schema.get("type") != "object":
            problem = "they are not a set of named fields"
    except (PydanticUserError, NameError) as error:
        problem = str(error).partition("\n")[0]
    if runs == "host" and isinstance(tool.parameters, Mapping):
        # Such a pattern is not checked, and code on the host may rely on it to keep bad arguments out.
        pattern = tool._schema.unsupported_pattern()
        if pattern:
            raise RequestError(
                f"The pattern {pattern!r} of {tool.name!r} is not one of RE2's. Write it without look-arounds."
            )
    if problem:
        raise RequestError(
            f"The parameters of {tool.name!r} have no JSON Schema: {problem}. Use fields of JSON's types."
        )
