"""Which tools a sandbox has, and which of them its policy offers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from pydantic import PydanticUserError

from .._base.concurrency import resolved
from .._base.errors import DeniedError, RequestError
from .._base.text import suggestion
from .._policy.model import SandboxPolicy, runs_commands
from .context import ToolAPI
from .tool import Tool, ToolList

if TYPE_CHECKING:
    from .loading import ToolModule

Factory = Callable[[ToolAPI], Any]
Runs = Literal["host", "sandbox"]
_BUILT_IN = "built-in"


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
    def __init__(self, policy: SandboxPolicy, api: ToolAPI, built_in: Iterable[Tool]) -> None:
        self._policy, self._api = policy, api
        self.all = {tool.name: tool for tool in built_in}
        self.sources = dict.fromkeys(self.all, _BUILT_IN)
        self.modules: list[ToolModule] = []
        self.inside: set[str] = set()  # the tools that run in the sandbox
        self.has_custom_tools = False
        self._only: set[str] | None = None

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
        self.all[tool.name], self.sources[tool.name], self.has_custom_tools = tool, source, True
        self.inside |= {tool.name} if runs == "sandbox" else set()

    def narrow(self, names: Sequence[str]) -> None:
        for name in names:
            if name not in self.all:
                raise RequestError(f"There is no tool {name!r}; {suggestion(name, self.all)}", code="unknown_tool")
        self._only = {*names, "resolve"}

    def is_built_in(self, name: str) -> bool:
        return self.sources.get(name) == _BUILT_IN and name != "resolve"  # that one hands on a custom tool's result

    def objection(self, tool: Tool) -> DeniedError | None:
        """Why a tool cannot be called now."""
        policy = self._policy
        if self._only is not None and tool.name not in self._only:
            return DeniedError(f"{tool.name} is not among the tools that the host chose.", code="tool_disabled")
        if tool.name == "resolve":
            return None if self._api._pending else DeniedError("No action is pending.", code="nothing_pending")
        if tool.name == "job" and not policy.allow_jobs:
            return DeniedError("The policy has allow_jobs = false. Run the command with bash.", code="tool_disabled")
        if policy.read_only and not tool.read_only and not (tool.name in ("bash", "job") and policy.allow_bash):
            return DeniedError(f"The policy has read_only = true, so {tool.name} cannot be used.", code="read_only")
        if tool.name in ("bash", "job") and not runs_commands(policy):
            return DeniedError("The policy has allow_bash = false. Use the file tools.", code="commands_disabled")
        return None

    def offered(self) -> ToolList:
        named = self._only or ()
        return ToolList(t for t in self.all.values() if self.objection(t) is None and (not t.hidden or t.name in named))

    def inventory(self) -> Inventory:
        offered, statuses = self.offered(), {}
        for name, tool in self.all.items():
            objection = self.objection(tool)
            status = partial(
                ToolStatus,
                tool,
                self.sources[name],
                reason=str(objection or ""),
                runs="sandbox" if name in self.inside else "host",
            )
            statuses[name] = status("inactive" if objection else "active" if tool in offered else "hidden")
        return Inventory(statuses, list(self.modules), [action.label for action in self._api._pending])

    def listeners(self) -> list[Tool]:
        return [tool for tool in self.all.values() if tool.on_session and self.objection(tool) is None]

    def find(self, name: str) -> Tool:
        if (tool := self.all.get(name)) is None:
            offered = [each.name for each in self.offered()]
            message = f"There is no tool {name!r:.100}; {suggestion(str(name), offered)}"
            if any(module.state in ("failed", "untrusted", "not_loadable") for module in self.modules):
                message += "\nSome tool modules were not loaded. `sandbox tools` says why."
            raise RequestError(message, code="unknown_tool")
        if objection := self.objection(tool):
            raise objection
        return tool


def _require_schema(tool: Tool, runs: Runs) -> None:
    """Found later, this would break the listing of all tools."""
    try:
        problem = None if tool.input_schema.get("type") == "object" else "they are not a set of named fields"
    except (PydanticUserError, NameError) as error:
        problem = str(error).partition("\n")[0]
    if runs == "host" and isinstance(tool.parameters, Mapping) and (pattern := tool._schema.unbounded_pattern()):
        raise RequestError(
            f"The pattern {pattern!r} of {tool.name!r} is not one of RE2's. Write it without look-arounds."
        )
    if problem:
        raise RequestError(
            f"The parameters of {tool.name!r} have no JSON Schema: {problem}. Use fields of JSON's types."
        )
