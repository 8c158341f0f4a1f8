"""Tools and results as MCP writes them. No I/O."""

import json

from mcp import types

from .. import TextBlock, Tool, ToolResult
from .._base.places import APPLICATION

LARGE_DETAILS = f"{APPLICATION}/details"
_MAX_DETAILS = 4000  # characters of JSON


def listed(tool: Tool) -> types.Tool:
    hints = types.ToolAnnotations(title=tool.label, read_only_hint=tool.read_only, destructive_hint=not tool.read_only)
    return types.Tool(
        name=tool.name,
        title=tool.label,
        description=tool.description,
        input_schema=tool.input_schema,
        annotations=hints,
    )


def answer(result: ToolResult) -> types.CallToolResult:
    """Some clients show the model the structured content in place of the blocks.

    So it carries the text too, is kept small, and is left out beside an image or a command's output, which the model
    would get twice and escaped. Details that it lacks go in `_meta`.
    """
    content: list[types.ContentBlock] = [
        types.TextContent(text=block.text)
        if isinstance(block, TextBlock)
        else types.ImageContent(data=block.data, mime_type=block.mime_type)
        for block in result.content
    ]
    structured = None
    has_output = "exit_code" in result.details and not result.details.keys().isdisjoint(("stdout", "output"))
    if all(isinstance(block, TextBlock) for block in result.content) and not has_output:
        sizes = {key: len(key) + len(json.dumps(value, ensure_ascii=False)) for key, value in result.details.items()}
        structured, room = {"text": result.text}, _MAX_DETAILS
        for key in sorted(sizes.keys() - {"text"}, key=lambda key: (sizes[key], key)):
            if (room := room - sizes[key]) >= 0:
                structured[key] = result.details[key]
    rest = {key: value for key, value in result.details.items() if key == "text" or key not in (structured or ())}
    return types.CallToolResult(
        content=content,
        structured_content=structured,
        is_error=result.is_error,
        _meta={LARGE_DETAILS: rest} if rest else None,
    )
