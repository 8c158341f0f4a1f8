"""The `glob` and `grep` tools."""

import os
import stat
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Any

import anyio.from_thread
from pydantic import Field

from ..._errors import RequestError, SandboxError
from ..._results import ToolResult
from ..._text import decode, valid_text
from ..._workspace.resolver import READ
from ..tool import Parameters
from .files import TEXT_BUDGET, Files

if TYPE_CHECKING:
    from ..._workspace.walk import Walk

_MAX_PATHS, _MAX_MATCHES = 1000, 500
_MAX_FILE_BYTES = 5 << 20
_FIRST_READ = 120 << 10  # most files fit, which saves asking for their size
_MAX_LINE = 500
_NOT_SEARCHED = "Ignored files and build directories are searched only when `path` names them."
_PATH = "Where to search; the workspace root by default. Name an ignored or build directory to search it"


class Glob(Parameters):
    pattern: str = Field(description="Such as '*.py', 'src/**/*.{ts,tsx}' or './*.md'")
    path: str | None = Field(None, description=_PATH)


class Grep(Parameters):
    pattern: str = Field(min_length=1, max_length=10_000, description="A regular expression in RE2 syntax")
    path: str | None = Field(None, description=_PATH)
    glob: str | None = Field(None, description="Search only the files that match, such as '*.py'")
    case_insensitive: bool = False
    context: int | None = Field(None, ge=0, le=50, description="Lines to show before and after each match")


def _walk(files: Files, path: str | None, pattern: str | None) -> "Walk":
    from ..._workspace.walk import Walk

    return Walk(files.access, path or ".", pattern, anyio.from_thread.check_cancelled)


def glob(files: Files, params: Glob) -> ToolResult:
    """Find files by name. A pattern without a slash matches at any depth; `**` is any number of directories. Skips
    what .gitignore ignores, and version-control and build directories."""
    matches: list[str] = []
    walk = _walk(files, params.path, params.pattern)
    with closing(walk.files()) as found:
        for _, _, path, is_link in found:
            if not is_link or _leads_to_file(files, path):
                matches.append(valid_text(path))
                if len(matches) > _MAX_PATHS:
                    break
    truncated = len(matches) > _MAX_PATHS
    del matches[_MAX_PATHS:]
    text = _report(matches, f"No files match. {_NOT_SEARCHED}", truncated, Counter(unreadable=walk.unreadable))
    return ToolResult.of(text, details={"matches": matches, "count": len(matches), "truncated": truncated})


def _leads_to_file(files: Files, link: str) -> bool:
    try:
        with files.access.readable(link) as location:
            return (status := location.status()) is not None and stat.S_ISREG(status.st_mode)
    except SandboxError:
        return False


def grep(files: Files, params: Grep) -> ToolResult:
    """Search the lines of files for a regular expression. Skips what .gitignore ignores, version-control and build
    directories, and binary and very large files."""
    expression = _compile(params)
    matches: list[dict[str, Any]] = []
    rows: dict[tuple[str, int], str] = {}
    skipped: Counter[str] = Counter()
    walk = _walk(files, params.path, params.glob or None)
    must_decode = not params.pattern.isascii()
    with closing(walk.files()) as found:
        for parent, name, path, is_link in found:
            if (
                is_link
                or (data := _searchable(parent, name, must_decode, skipped)) is None
                or not expression.search(data)
            ):
                continue
            for match in _matches(files, expression, data, valid_text(path), params.context or 0):
                matches.append(match)
                if len(matches) > _MAX_MATCHES:
                    break
            if len(matches) > _MAX_MATCHES:
                break
    truncated = len(matches) > _MAX_MATCHES
    del matches[_MAX_MATCHES:]
    for match in matches:
        path, line, before = match["path"], match["line"], match.get("before", [])
        for number, text in enumerate([*before, match["text"], *match.get("after", ())], line - len(before)):
            rows.setdefault((path, number), f"{path}-{number}-{text}")
        rows[path, line] = f"{path}:{line}:{match['text']}"
    skipped["unreadable"] += walk.unreadable
    details = {"matches": matches, "count": len(matches), "truncated": truncated, "skipped": dict(+skipped)}
    return ToolResult.of(
        _report(list(rows.values()), f"No matches. {_NOT_SEARCHED}", truncated, skipped), details=details
    )


def _compile(params: Grep) -> Any:
    import re2

    options = re2.Options()
    options.log_errors, options.never_nl, options.never_capture = False, True, True
    options.case_sensitive = not params.case_insensitive
    try:
        return re2.compile(b"(?m)" + params.pattern.encode(), options)
    except re2.error as error:
        problem = error.args[0].decode(errors="replace").replace("(?m)", "")
        raise RequestError(
            f"The pattern is not valid RE2: {problem}. Escape special characters with a backslash; "
            "look-around and back-references are not supported.",
            code="invalid_pattern",
        ) from None


def _searchable(parent: int, name: str, must_decode: bool, skipped: Counter[str]) -> bytes | None:
    """A file as UTF-8 with Unix line endings."""
    try:
        fd = os.open(name, READ, dir_fd=parent)
        try:
            data = os.read(fd, _FIRST_READ)
            if len(data) == _FIRST_READ:
                if (size := os.fstat(fd).st_size) > _MAX_FILE_BYTES:
                    skipped["oversized"] += 1
                    return None
                data += os.read(fd, max(size - len(data), 0))
        finally:
            os.close(fd)
    except OSError:
        skipped["unreadable"] += 1
        return None
    # Decoding every file would take longer than searching it, and changes nothing for an ASCII pattern in most.
    has_mark = data.startswith((b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff"))
    if has_mark or (must_decode and not data.isascii()):
        decoded = decode(data)
        data = decoded.text.encode() if decoded else b"\0"
    if 0 in data:
        skipped["binary"] += 1
        return None
    return data.replace(b"\r\n", b"\n") if 13 in data else data


def _matches(files: Files, expression: Any, data: bytes, path: str, context: int) -> Iterator[dict[str, Any]]:
    def shown(line: bytes, column: int = 0) -> str:
        text = decoded.text if not line.isascii() and (decoded := decode(line)) else line.decode(errors="replace")
        return files.clip(text, _MAX_LINE, max(column - _MAX_LINE // 2, 0) * len(text) // (len(line) or 1))

    position, number, lines = 0, 1, data.removesuffix(b"\n").split(b"\n") if context else []
    while position < len(data) and (found := expression.search(data, position)):
        start = data.rfind(b"\n", 0, found.start()) + 1
        if start == len(data):
            return  # an empty match after the last line break
        end = data.find(b"\n", found.start()) % (len(data) + 1)
        number += data.count(b"\n", position, start)
        match: dict[str, Any] = {"path": path, "line": number, "text": shown(data[start:end], found.start() - start)}
        if context:
            match["before"] = [shown(line) for line in lines[max(number - 1 - context, 0) : number - 1]]
            match["after"] = [shown(line) for line in lines[number : number + context]]
        yield match
        position, number = end + 1, number + 1


def _report(rows: list[str], if_none: str, truncated: bool, skipped: Counter[str]) -> str:
    shown, room = [], TEXT_BUDGET
    for row in rows:
        if (room := room - len(row) - 1) < 0:
            break
        shown.append(row)
    notes = []
    if truncated or len(shown) < len(rows):
        notes.append(f"[Only the first {len(shown)} lines are shown. Narrow the pattern or the path to see the rest.]")
    if +skipped:
        notes.append(f"[Skipped: {', '.join(f'{count} {why}' for why, count in (+skipped).items())}.]")
    return "\n".join([*(shown or [if_none]), *notes])
