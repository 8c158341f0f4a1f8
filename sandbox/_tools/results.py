"""Making whatever a tool gave into a result that is safe to hand on."""

import json
from pathlib import PurePath
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import to_jsonable_python

from .._base.results import TextBlock, ToolResult, ToolUpdate
from .._base.text import shorten, valid_text
from .._guardrails.redaction import Redactor

_Content = TypeVar("_Content", ToolResult, ToolUpdate)
TEXT_LIMIT = 30_000
_MIN_BLOCK_LIMIT = 200
_MAX_MISTAKES = 10


def failure(code: str, text: str) -> ToolResult:
    return ToolResult.of(text, details={"error": code}, is_error=True)


def describe_mistakes(name: str, error: ValidationError, expected: list[str]) -> str:
    mistakes = [f"{'.'.join(map(str, each['loc'])) or 'arguments'}: {each['msg']}" for each in error.errors()]
    takes = ", ".join(expected) or "no arguments"
    return f"{'; '.join(mistakes[:_MAX_MISTAKES])}. {name} takes: {takes}."


def from_value(value: object) -> ToolResult:
    if isinstance(value, ToolResult):
        return value
    if value is None or isinstance(value, str):
        return ToolResult.of(value or "")
    data = json_ready(value)
    return ToolResult.of(json.dumps(data, ensure_ascii=False), details=data if isinstance(data, dict) else {})


def cleaned(result: _Content, redactor: Redactor, *, is_json_ready: bool = False) -> _Content:
    """Redacted, ready for JSON, and short enough for a model's context."""
    if is_json_ready and not redactor and len(result.text) <= TEXT_LIMIT and result.text.isascii():
        return result
    text_blocks = [block for block in result.content if isinstance(block, TextBlock)]
    content = []
    for block in result.content:
        if isinstance(block, TextBlock):
            # The text is cut last, since half a secret would not be recognised.
            text = redactor.text(valid_text(block.text))
            limit = max(TEXT_LIMIT // len(text_blocks), _MIN_BLOCK_LIMIT)
            block = TextBlock(text=shorten(text, limit, "Ask for less."))
        content.append(block)
    details = result.details if is_json_ready else json_ready(result.details)
    return result.model_copy(update={"content": content, "details": redactor.value(details)})


def as_json(result: ToolResult | ToolUpdate) -> dict[str, Any]:
    """Whole, for another process to clean."""
    return {
        **vars(result),
        "content": [vars(block) for block in result.content],
        "details": json_ready(result.details),
    }


def json_ready(value: object) -> Any:
    return to_jsonable_python(_with_valid_text(value), fallback=repr, bytes_mode="base64", inf_nan_mode="null")


def _with_valid_text(value: object) -> object:
    """File names that are not UTF-8 turn up in any tool's details, and no JSON encoder takes them."""
    if isinstance(value, dict):
        return {_with_valid_text(key): _with_valid_text(each) for key, each in value.items()}
    if isinstance(value, list | tuple | set):
        return tuple(map(_with_valid_text, value))
    if isinstance(value, PurePath) or type(value) is str:
        return valid_text(str(value))
    return value
