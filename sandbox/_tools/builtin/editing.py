"""The `write_file` and `edit_file` tools."""

import errno
from contextlib import suppress

from pydantic import Field

from ..._errors import DeniedError, FileError, RequestError
from ..._guardrails.redaction import PLACEHOLDER_PREFIX
from ..._results import ToolResult
from ..._text import BOM, Decoded, decode, shorten, valid_text
from ..._workspace.operations import open_regular, read_bounded
from ..._workspace.resolver import Location
from ..tool import Parameters
from .files import MAX_EDIT_BYTES, Files
from .replacing import replace, unix_lines

_MAX_WRITE = 50 << 20
_PATH = "Relative to the workspace root, or absolute and inside it"


class WriteFile(Parameters):
    path: str = Field(description=_PATH)
    content: str = Field(max_length=_MAX_WRITE, description="The whole new content")


class EditFile(Parameters):
    path: str = Field(description=_PATH)
    old_string: str = Field(max_length=MAX_EDIT_BYTES, description="The exact text to replace, without line numbers")
    new_string: str = Field(max_length=MAX_EDIT_BYTES, description="The text to put in its place")
    replace_all: bool = Field(False, description="Replace every match, rather than require exactly one")


def write_file(files: Files, params: WriteFile) -> ToolResult:
    """Create a file, with its parent directories, or replace all of one. It keeps its encoding and line endings."""
    with files.access.editing, files.access.writable(params.path) as location:
        old, content = None, params.content
        with suppress(OSError, FileError), open_regular(location) as file:
            old = decode(read_bounded(file, location.path, MAX_EDIT_BYTES))
        if old:
            _refuse_placeholder(files, old.text, content)
            content = content.removeprefix(BOM) if old.mark else content
            if "\r\n" not in content and 2 * old.text.count("\r\n") > old.text.count("\n"):
                content = content.replace("\n", "\r\n")
        elif location.status():
            _refuse_placeholder(files, None, content)
        size = _save(files, location, old or Decoded(""), content)
    path = valid_text(location.path)
    return ToolResult.of(f"Wrote {size:,} bytes to {path}.", details={"path": path, "bytes_written": size})


def edit_file(files: Files, params: EditFile) -> ToolResult:
    """Replace exact text in a file that you have read with read_file. old_string must match exactly once, unless
    replace_all is set."""
    with files.access.editing, files.access.writable(params.path) as location:
        path = valid_text(location.path)
        with open_regular(location) as file:
            data = read_bounded(file, path, MAX_EDIT_BYTES)
        if (old := decode(data)) is None:
            raise FileError(f"{path!r} is not text. Change it with a command.", errno.EILSEQ)
        if (is_as_seen := files.is_as_seen(location.path, data)) is None:
            raise RequestError(f"Read {path!r} with read_file before editing it.", code="not_read")
        if not is_as_seen:
            raise RequestError(f"{path!r} has changed since it was read. Read it again, then edit.", code="stale")
        _refuse_placeholder(files, old.text, params.old_string + params.new_string)
        edit = replace(
            old.text, unix_lines(params.old_string), unix_lines(params.new_string), params.replace_all, files.clip
        )
        _save(files, location, old, edit.text)
    diff = f"--- a/{path}\n+++ b/{path}\n{edit.hunks}"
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


def _save(files: Files, location: Location, like: Decoded, text: str) -> int:
    try:
        data = like.encode(text)
    except UnicodeEncodeError as error:
        raise RequestError(
            f"{error.object[error.start]!a} cannot be saved in this file's encoding ({like.encoding}). "
            "Write it as an escape, or convert the file with iconv first.",
            code="unencodable",
        ) from None
    with files.access.replacing(location) as file:
        file.write(data)
    files.remember(location.path, data)
    return len(data)
