"""A to-do list that follows the conversation: after a branch, it is what it was at that point."""

from typing import Literal

from sandbox import SessionEvent, Tool, ToolAPI, ToolContext, ToolResult, tool


def factory(api: ToolAPI) -> Tool:
    items: list[dict] = []

    async def rebuild(event: SessionEvent, ctx: ToolContext) -> None:
        if event.reason in ("start", "switch", "branch", "tree"):
            calls = [call for call in ctx.session.history if call.tool == "todo" and not call.is_error]
            items[:] = calls[-1].details["items"] if calls else []

    @tool(label="To do", read_only=True, on_session=rebuild)
    async def todo(action: Literal["list", "add", "done"], text: str = "") -> ToolResult:
        """Keep a to-do list: list it, add an item, or mark the item with this text as done."""
        if action == "add":
            if not text:
                raise ValueError("add needs the item's text")
            items.append({"text": text, "done": False})
        elif action == "done":
            if all(item["text"] != text for item in items):
                raise ValueError(f"there is no item {text!r}; list them first")
            items[:] = [{**item, "done": item["done"] or item["text"] == text} for item in items]
        rows = [f"[{'x' if item['done'] else ' '}] {item['text']}" for item in items]
        # Each result carries the whole list, so the history alone can restore it.
        return ToolResult.of("\n".join(rows) or "Nothing to do.", details={"items": items})

    return todo
