"""The `read_file` tool."""

import base64
import codecs
import errno
import itertools
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import anyio.from_thread
import anyio.lowlevel
import anyio.to_thread
from pydantic import Field

from ..._base.errors import FileError, RequestError
from ..._base.results import ImageBlock, TextBlock, ToolResult
from ..._base.text import BOM, Decoded, decode, decode_utf8, line_ends
from ..._git.shareable import shareable_text
from ..._workspace.operations import open_regular
from ..._workspace.resolver import Location
from ..tool import Parameters
from . import notebooks
from .files import MAX_EDIT_BYTES, TEXT_BUDGET, Encoding, Files, how_saved

_DEFAULT_LINES = 2000
_MAX_LINE = 2000
_KEPT_OF_A_LINE = 32_000  # enough past the cut to recognise a secret that straddles it
_MAX_IMAGE_BYTES = 5 << 20  # what model APIs take
_SMALL_FILE = 32 << 10
_CHUNK = 256 << 10
_AS_CELLS = (
    "[A notebook, shown as its cells; edit_file changes their text. "
    "Pass raw=true for its JSON, whose lines are the ones that grep counts.]"
)
_IMAGE = re.compile(
    rb"(?P<png>\x89PNG\r\n\x1a\n)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8[79]a)|(?P<webp>RIFF....WEBP)", re.S
)


class ReadFile(Parameters):
    path: str = Field(description="Relative to the workspace root, or absolute")
    offset: int | None = Field(None, ge=1, description="The first line to return, counting from 1")
    limit: int | None = Field(None, ge=1, description=f"The most lines to return; {_DEFAULT_LINES} by default")
    encoding: Encoding | None = Field(None, description="Only to overrule a wrong guess, such as 'cp1251'")
    raw: bool = Field(False, description="Show a notebook's JSON in place of its cells")


def read_file(files: Files, params: ReadFile, up_to: int | None = None) -> ToolResult:
    """Read a text file with numbered lines, a notebook's cells, or an image. Page with offset and limit."""
    with files.access.readable(params.path) as location, _opened(files, location) as file:
        path, size = files.access.shown(location.path), os.fstat(file.fileno()).st_size
        if up_to is not None and size > up_to:
            raise _TooSlowForTheLoop
        if notebooks.is_notebook(path) and not (params.raw or params.encoding) and size <= notebooks.MAX_BYTES:
            if cells := _read_cells(files, location.path, file.read(size), params):
                return cells
            file.seek(0)
        is_whole = size <= MAX_EDIT_BYTES
        if not is_whole:
            files.forget(location.path)
            _refuse_sparse(file, path, size)
        head = file.read(size if is_whole else _CHUNK)
        if image := _IMAGE.match(head):
            files.forget(location.path)
            return _image(path, f"image/{image.lastgroup}", head, size)
        if (decoded := None if params.encoding else decode_utf8(head)) is None:
            if up_to is not None:
                raise _TooSlowForTheLoop
            if is_whole:
                decoded = files.decode(location.path, head, params.encoding)
            else:
                decoded = decode(head, params.encoding, is_whole=False)
        if is_whole:
            files.remember(location.path, head, decoded)
        if decoded is None:
            raise FileError(
                f"{path!r} is a binary file of {size:,} bytes, not {params.encoding or 'any known kind of'} text. "
                "Inspect it with a command such as `file` or `xxd`, or name its `encoding`.",
                errno.EILSEQ,
            )
        chunks = itertools.chain([head], () if is_whole else _rest(file, size - len(head)))
        texts: Iterable[str] = codecs.iterdecode(chunks, decoded.encoding, "replace")
        if (ends := line_ends(decoded.text)) == "cr":
            texts = (text.replace("\r", "\n") for text in texts)
        first = params.offset or 1
        lines, total = _page(texts, first, params.limit or _DEFAULT_LINES)
    if not is_whole and any("\ufffd" in line for line in lines):  # only its start was examined
        decoded = decoded._replace(is_guess=True)
    return _numbered(files, path, lines, first, total, decoded, ends)


def _opened(files: Files, location: Location) -> BinaryIO:
    """git's configuration reads as commands see it, without its credentials."""
    file = open_regular(location)
    is_configuration = files.access.rules.is_git_configuration(location.path)
    # A file of /proc has content and no size. Only a root at "/" has those, and it alone has foreign paths.
    hides_its_size = bool(files.access.root.foreign) and os.fstat(file.fileno()).st_size == 0
    if not (is_configuration or hides_its_size):
        return file
    with file:
        content = file.read(MAX_EDIT_BYTES) or b""
    if is_configuration:
        content = shareable_text(content)
    shown = tempfile.TemporaryFile()  # noqa: SIM115
    shown.write(content)
    shown.seek(0)
    return shown


def _read_cells(files: Files, path: str, data: bytes, params: ReadFile) -> ToolResult | None:
    """None if it is no sound notebook. It is then read as text, so that it can be repaired."""
    decoded = decode_utf8(data)
    if decoded is None or (cells := notebooks.render(decoded.text)) is None:
        return None
    files.remember(path, data, decoded, as_cells=True)
    first = params.offset or 1
    lines, total = _page([cells], first, params.limit or _DEFAULT_LINES)
    return _numbered(files, files.access.shown(path), lines, first, total, decoded, "lf", _AS_CELLS)


class _TooSlowForTheLoop(Exception):
    pass


async def read_here_or_in_a_thread(files: Files, params: ReadFile) -> ToolResult:
    """A small file is read in less time than it takes to hand the work to a thread."""
    await anyio.lowlevel.checkpoint()
    try:
        return read_file(files, params, _SMALL_FILE)
    except _TooSlowForTheLoop:
        pass
    return await anyio.to_thread.run_sync(read_file, files, params)


def _refuse_sparse(file: BinaryIO, path: str, size: int) -> None:
    if os.lseek(file.fileno(), 0, os.SEEK_HOLE) < size:
        raise FileError(
            f"{path!r} is a sparse file of {size:,} bytes, not text. Inspect it with a command.", errno.EILSEQ
        )
    os.lseek(file.fileno(), 0, os.SEEK_SET)


def _rest(file: BinaryIO, size: int) -> Iterator[bytes]:
    while size > 0 and (chunk := file.read(min(size, _CHUNK))):  # a file that keeps growing is read as it was
        anyio.from_thread.check_cancelled()
        size -= len(chunk)
        yield chunk


def _page(chunks: Iterable[str], first: int, limit: int) -> tuple[list[str], int]:
    """Up to `limit` lines from number `first`, and the count of all lines."""
    lines: list[str] = []
    breaks, unfinished, room, last = 0, "", TEXT_BUDGET, "\n"
    for index, chunk in enumerate(chunks):
        if not (chunk := chunk if index else chunk.removeprefix(BOM)):
            continue
        count, last = chunk.count("\n"), chunk[-1]
        if breaks + count >= first - 1 and len(lines) < limit and room > 0:
            skipped = max(first - 1 - breaks, 0)
            wanted = chunk.split("\n", skipped)[-1] if skipped else unfinished + chunk
            *whole, unfinished = wanted.split("\n", min(limit - len(lines), room))
            unfinished = unfinished[:_KEPT_OF_A_LINE]
            lines += whole
            room -= sum(len(line[:_MAX_LINE]) + 1 for line in whole)
        breaks += count
    total = breaks + (last != "\n")
    if last != "\n" and first + len(lines) == total and len(lines) < limit and room > 0:
        lines.append(unfinished)
    return lines, total


def _numbered(
    files: Files, path: str, lines: list[str], first: int, total: int, saved: Decoded, ends: str, note: str = ""
) -> ToolResult:
    if first > max(total, 1):
        raise RequestError(f"{path!r} has only {total:,} lines. Use an offset up to that.{note}")
    rows, room, cut_lines = [], TEXT_BUDGET, 0
    for number, line in enumerate(lines, first):
        line = line.removesuffix("\r")
        row = f"{number:6}\t{line if len(line) <= _MAX_LINE else files.clip(line[:_KEPT_OF_A_LINE], _MAX_LINE)}\n"
        if (room := room - len(row)) < 0:
            break
        rows.append(row)
        cut_lines += len(line) > _MAX_LINE
    content, end = "".join(rows), first + len(rows) - 1
    text = content or "[The file is empty.]"
    if cut_lines:
        text += (
            f"[{cut_lines} lines were cut at {_MAX_LINE} characters. See the rest with grep, or `cut -c` in bash.]\n"
        )
    if end < total:
        text += f"[Lines {first}-{end} of {total}. Continue with offset={end + 1}.]"
    notes, saving = how_saved(saved, ends)
    text += "".join(notes) + note
    details = {"path": path, "content": content, "total_lines": total, "returned_lines": len(rows), **saving}
    return ToolResult.of(text, details={**details, "truncated": end < total or bool(cut_lines)})


def _image(path: str, mime_type: str, data: bytes, size: int) -> ToolResult:
    if size > _MAX_IMAGE_BYTES:
        raise FileError(f"{path!r} is an image of {size:,} bytes, over the limit of 5 MiB. Scale it down.", errno.EFBIG)
    picture = ImageBlock(data=base64.b64encode(data).decode(), mime_type=mime_type)
    details = {"path": path, "content": "", "total_lines": 0, "returned_lines": 0, "truncated": False}
    return ToolResult(
        content=[TextBlock(text=f"{path} ({mime_type}, {size:,} bytes)"), picture],
        details={**details, "mime_type": mime_type},
    )
