"""The `resolve` tool, which settles the actions that other tools have previewed."""

from typing import Literal

from pydantic import Field

from ..._base.concurrency import invoke
from ..._base.errors import DeniedError
from ..._base.results import ToolResult
from ..context import ToolAPI, ToolContext
from ..results import from_value
from ..tool import Parameters, Tool


class Resolve(Parameters):
    action: Literal["apply", "discard"]
    reason: str = Field("", description="Why, in a sentence")


def resolve_tool(api: ToolAPI) -> Tool:
    async def execute(params: Resolve, context: ToolContext) -> ToolResult:
        if not api._pending:
            raise DeniedError("No action is pending.", code="nothing_pending")
        pending = api._pending.pop()  # first, so that an action that fails half-way is never run twice
        settle, verb = (pending.apply, "Applied") if params.action == "apply" else (pending.reject, "Discarded")
        outcome = await invoke(settle, params.reason) if settle else None
        result = from_value(f"{verb}: {pending.label}" if outcome is None else outcome)
        return result.model_copy(
            update={"details": {"action": params.action, "label": pending.label, **result.details}}
        )

    return Tool("resolve", "Apply or discard the newest pending action.", Resolve, execute, label="Resolve")
