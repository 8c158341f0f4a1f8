"""Jupyter notebooks as their cells. No I/O.

A notebook is JSON in which code is escaped and plots are base64, so the model is shown the cells instead. What it is
shown it must be able to edit: an edit rewrites the source of the cells that it changes, and keeps every other byte.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..._base.errors import RequestError
from ..._base.text import shorten
from .replacing import Clip, Edit, replace

MAX_BYTES = 50 << 20
_MAX_VALUES = 1_000_000  # parsed, each takes many times the room of its text
_MAX_OUTPUT = 2000  # characters of one output; the code matters more
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")  # tracebacks are full of them
_PUNCTUATION = re.compile(r"[\s,:]*")
_BETWEEN_CELLS = "\n[Next cell]\n"
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RecursionError)
_JSON = json.JSONDecoder()


class _Value(NamedTuple):
    """A JSON value, and where its text lies."""

    value: Any
    start: int
    end: int


def is_notebook(path: str) -> bool:
    return path.lower().endswith(".ipynb")


def render(text: str) -> str | None:
    """Each cell under a heading, with its outputs. None unless `text` is a notebook that has cells."""
    if sum(map(text.count, ",[{")) > _MAX_VALUES:
        return None
    parts = []
    try:
        for number, cell in enumerate(json.loads(text)["cells"], 1):
            parts.append(f"[Cell {number}: {cell['cell_type']}]")
            parts.append(_joined(cell["source"]))
            for output in cell.get("outputs", ()):
                parts.append(f"[Output of cell {number}]")
                parts.append(shorten(_COLOURS.sub("", _output_text(output)), _MAX_OUTPUT))
    except _MALFORMED:
        return None
    return "".join(part.removesuffix("\n") + "\n" for part in parts) or None


def _joined(lines: str | list[str]) -> str:
    """The format allows any text as one string or as a list of lines."""
    return "".join(lines)


def _output_text(output: dict[str, Any]) -> str:
    if output["output_type"] == "stream":
        return _joined(output["text"])
    if output["output_type"] == "error":
        return "\n".join(output["traceback"]) or f"{output['ename']}: {output['evalue']}"
    forms = output.get("data", {})
    shown = next((kind for kind in ("text/markdown", "text/plain", "text/html") if kind in forms), None)
    parts = []
    if shown:
        parts.append(_joined(forms[shown]).removesuffix("\n"))
    if others := [kind for kind in forms if kind != shown]:
        parts.append(f"[Left out: {', '.join(others)}]")
    return "\n".join(parts)


def replace_in_cells(text: str, old: str, new: str, every: bool, clip: Clip) -> Edit:
    """As `replace`, on the sources of a notebook that `render` has accepted."""
    sources = list(_sources(text))
    texts = [_joined(source.value) for source in sources]
    together = _BETWEEN_CELLS.join(texts)
    if old not in together and old in text:
        return _replace_in_json(text, old, new, every, clip)
    edit = replace(together, old, new, every, clip)
    changed = edit.text.split(_BETWEEN_CELLS)
    if len(changed) != len(texts):
        raise RequestError("An edit must stay within one cell. To add or remove cells, read the file with raw=true.")
    pieces, position = [], 0
    for source, before, after in zip(sources, texts, changed, strict=True):
        if after != before:
            pieces += [text[position : source.start], _saved_like(text, source, after)]
            position = source.end
    return edit._replace(text="".join([*pieces, text[position:]]))


def _replace_in_json(text: str, old: str, new: str, every: bool, clip: Clip) -> Edit:
    """For text from outside the sources, such as a line that grep has found."""
    edit = replace(text, old, new, every, clip)
    if render(edit.text) is None:
        raise RequestError("old_string is in no cell, and the edit would break the JSON. Read the file with raw=true.")
    return edit


def _sources(text: str) -> Iterator[_Value]:
    cells = _members(text, text.index("{"))["cells"]
    for cell in _items(text, cells.start):
        yield _members(text, cell.start)["source"]


def _members(text: str, start: int) -> dict[str, _Value]:
    """Of the object that opens at `start`."""
    items = list(_items(text, start))
    return {key.value: value for key, value in zip(items[::2], items[1::2], strict=True)}


def _items(text: str, start: int) -> Iterator[_Value]:
    """The values of the list that opens at `start`; or an object's keys and values in turn."""
    position = start + 1
    while gap := _PUNCTUATION.match(text, position):
        if text[gap.end()] in "]}":
            return
        value, position = _JSON.raw_decode(text, gap.end())
        yield _Value(value, gap.end(), position)


def _saved_like(text: str, old: _Value, source: str) -> str:
    """A source as JSON, laid out as the old one was, so that a diff shows only the lines that changed."""
    escapes = text.isascii() and "\\u" in text[old.start : old.end]
    if isinstance(old.value, str):
        return json.dumps(source, ensure_ascii=escapes)
    lines = [json.dumps(line, ensure_ascii=escapes) for line in re.findall(r"[^\n]*\n|[^\n]+", source)]
    if not lines:
        return "[]"
    inside = text[old.start + 1 : old.end - 1]
    indent = inside[: len(inside) - len(inside.lstrip())]
    closing = inside[len(inside.rstrip()) :]
    return f"[{indent}{f',{indent}'.join(lines)}{closing}]"
