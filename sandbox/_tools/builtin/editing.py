"""The `write_file` and `edit_file` tools."""

import errno
import os
from contextlib import suppress
from typing import Literal

from pydantic import Field

from ..._base.errors import DeniedError, FileError, RequestError
from ..._base.results import ToolResult
from ..._base.text import BOM, LINE_ENDS, Decoded, decode, line_ends, shorten, unix_lines
from ..._guardrails.redaction import PLACEHOLDER_PREFIX
from ..._workspace.operations import open_regular, read_bounded
from ..._workspace.resolver import Location
from ..tool import Parameters
from . import notebooks
from .files import MAX_EDIT_BYTES, Encoding, Files, how_saved
from .replacing import replace

_MAX_WRITE = 50 << 20
_PATH = "Relative to the workspace root, or absolute"


class WriteFile(Parameters):
    path: str = Field(description=_PATH)
    content: str = Field(max_length=_MAX_WRITE, description="The whole new content")
    encoding: Encoding | None = Field(None, description="Only to change the encoding, or to confirm a guess")
    line_ends: Literal["lf", "crlf", "cr"] | None = Field(None, description="Only to change the line ends")


class EditFile(Parameters):
    path: str = Field(description=_PATH)
    old_string: str = Field(max_length=MAX_EDIT_BYTES, description="The exact text to replace, without line numbers")
    new_string: str = Field(max_length=MAX_EDIT_BYTES, description="The text to put in its place")
    replace_all: bool = Field(False, description="Replace every match, rather than require exactly one")
    encoding: Encoding | None = Field(None, description="Only to overrule or confirm a guessed encoding")


def write_file(files: Files, params: WriteFile) -> ToolResult:
    """Create a file, with its parent directories, or replace all of one. It keeps its encoding and line endings."""
    with files.access.changing(params.path) as location:
        path, before, data = files.access.shown(location.path), location.status(), None
        with suppress(PermissionError, FileNotFoundError, FileError), open_regular(location) as file:
            data = read_bounded(file, path, MAX_EDIT_BYTES)
        if before and files.is_as_seen(location.path, data) is False:
            raise _stale(path)
        if before and files.was_shown_as_cells(location.path) and notebooks.render(params.content) is None:
            raise RequestError(
                f"{path!r} is a notebook, which read_file showed as cells, but the content is not a notebook's JSON. "
                "Change a cell with edit_file, or read the file with raw=true first."
            )
        old = None if data is None else files.decode(location.path, data, None)
        if before:
            _refuse_placeholder(files, old.text if old else None, params.content)
        like = _in_encoding(params.encoding) if params.encoding else old or Decoded("")
        if like.encoding == "utf-8":
            like = like._replace(is_guess=False)  # the bad bytes go with the old content
        content = params.content.removeprefix(BOM) if like.mark else params.content
        content = _with_line_ends(content, params.line_ends, old.text if old else "")
        saved = _save(files, location, before, like, content, content)
        files.remember(location.path, saved, like)
    size = len(saved)
    notes, details = how_saved(like, line_ends(content))
    text = " ".join([f"Wrote {size:,} bytes to {path}.", *notes])
    return ToolResult.of(text, details={"path": path, "bytes_written": size, **details})


def _in_encoding(encoding: str) -> Decoded:
    """An empty file, which has a mark if the encoding writes one."""
    return decode("".encode(encoding), encoding) or Decoded("", encoding)


def _with_line_ends(content: str, asked: str | None, old: str) -> str:
    if asked:
        return unix_lines(content).replace("\n", LINE_ENDS[asked])
    if "\r\n" in content:
        return content
    if 2 * old.count("\r\n") > old.count("\n"):
        return content.replace("\n", "\r\n")
    # One carriage return may as well be what a progress bar left.
    return content.replace("\n", "\r") if line_ends(old) == "cr" and old.count("\r") > 1 else content


def edit_file(files: Files, params: EditFile) -> ToolResult:
    """Replace exact text in a file that you have read with read_file. old_string must match exactly once, unless
    replace_all is set."""
    with files.access.changing(params.path) as location:
        path, before = files.access.shown(location.path), location.status()
        with open_regular(location) as file:
            data = read_bounded(file, path, MAX_EDIT_BYTES)
        if (old := files.decode(location.path, data, params.encoding)) is None:
            raise FileError(f"{path!r} is not text. Change it with a command, or name its `encoding`.", errno.EILSEQ)
        if (is_as_seen := files.is_as_seen(location.path, data)) is None:
            raise RequestError(f"Read {path!r} with read_file before editing it.", code="not_read")
        if not is_as_seen:
            raise _stale(path)
        if _encoded(old, old.text) != data:
            raise RequestError(
                f"Saving {path!r} as {old.encoding} would change bytes outside the edit. Change it with a command.",
                code="unencodable",
            )
        _refuse_placeholder(files, old.text, params.old_string + params.new_string)
        old_string, new_string = (each.replace("\r\n", "\n") for each in (params.old_string, params.new_string))
        as_cells = files.was_shown_as_cells(location.path)
        replacing = notebooks.replace_in_cells if as_cells else replace
        edit = replacing(old.text, old_string, new_string, params.replace_all, files.clip)
        saved = _save(files, location, before, old, edit.text, new_string)
        files.remember(location.path, saved, old, as_cells=as_cells)
    diff = f"--- a/{path.lstrip('/')}\n+++ b/{path.lstrip('/')}\n{edit.hunks}"
    summary = f"Made {edit.replacements} replacement{'s' * (edit.replacements != 1)} in {path}."
    text = f"{summary}\n{shorten(files.redactor.text(diff), 4000)}"
    return ToolResult.of(text, details={"path": path, "replacements": edit.replacements, "diff": diff})


def _refuse_placeholder(files: Files, current: str | None, given: str) -> None:
    """The model has seen placeholders where this file has secrets, and is about to write them back."""
    if files.redactor and PLACEHOLDER_PREFIX in given and (current is None or files.redactor.text(current) != current):
        raise DeniedError(
            f"{PLACEHOLDER_PREFIX}…] stands for a secret that the file really holds, and cannot be matched or written. "
            "Use edit_file on the text around it.",
            code="redacted_text",
        )


def _stale(path: str) -> RequestError:
    return RequestError(f"{path!r} has changed since it was read. Read it again, then change it.", code="stale")


def _save(
    files: Files, location: Location, before: os.stat_result | None, like: Decoded, text: str, added: str
) -> bytes:
    if like.is_guess:
        _require_plain_ascii(like, added)
    data = _encoded(like, text)
    with files.access.replacing(location) as file:
        file.write(data)
        # An editor takes no lock, so look once more at the last moment.
        if _stamp(location.status()) != _stamp(before):
            raise _stale(files.access.shown(location.path))
    return data


def _stamp(status: os.stat_result | None) -> tuple[int, ...] | None:
    return status and (status.st_ino, status.st_size, status.st_mtime_ns)


def _encoded(like: Decoded, text: str) -> bytes:
    """Some encodings store a look-alike for a character that they lack, which counts as lacking it."""
    try:
        data = like.encode(text)
        stored = data.decode(like.encoding, "surrogateescape").removeprefix(like.mark)
        if stored == text:
            return data
        lacking = next((ours for ours, theirs in zip(text, stored, strict=False) if ours != theirs), text[-1:])
    except UnicodeEncodeError as error:
        lacking = error.object[error.start]
    raise RequestError(
        f"{lacking!a} cannot be saved in this file's encoding ({like.encoding}). "
        "Write it as an escape, or convert the file: write_file with encoding='utf-8'.",
        code="unencodable",
    )


def _require_plain_ascii(guessed: Decoded, added: str) -> None:
    """Only text that is stored as ASCII has the same bytes whether the guess is right or wrong."""
    if added.isascii() and guessed.encode(added) == added.encode():
        return
    raise RequestError(
        f"This file's encoding ({guessed.encoding}) is a guess. If it is wrong, the new text would be stored as other "
        "characters. Check that the file's text reads correctly, and pass `encoding` to say which it is.",
        code="unencodable",
    )
