"""The `glob` and `grep` tools."""

import os
import stat
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Any

import anyio.from_thread
from pydantic import Field

from ..._base.errors import RequestError, SandboxError
from ..._base.results import ToolResult
from ..._base.text import decode, unix_lines, valid_text
from ..._workspace.operations import NO_DESCRIPTORS
from ..._workspace.resolver import READ
from ..tool import Parameters
from .files import TEXT_BUDGET, Encoding, Files
from .suggesting import nearest_match

if TYPE_CHECKING:
    from ..._workspace.walk import Walk

_MAX_PATHS, _MAX_MATCHES = 1000, 500
_MAX_FILE_BYTES = 5 << 20
_FIRST_READ = 120 << 10  # most files fit, which saves asking for their size
_MAX_LINE = 500
_MAX_NAMED = 5
_GUESSED = "guessed"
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
    encoding: Encoding | None = Field(None, description="Only to overrule a wrong guess, for every file searched")


def _walk(files: Files, path: str | None, pattern: str | None) -> "Walk":
    from ..._workspace.walk import Walk

    return Walk(files.access, path or ".", pattern, anyio.from_thread.check_cancelled)


def glob(files: Files, params: Glob) -> ToolResult:
    """Find files and directories by name; `src/*` lists one directory. A pattern without a slash matches at any depth;
    `**` is any number of directories. Skips what git ignores, and untracked build directories."""
    matches: list[str] = []
    walk = _walk(files, params.path, params.pattern)
    with closing(walk.files()) as found:
        for _, _, path, is_link in found:
            if not is_link or _leads_to_file(files, path):
                matches.append(valid_text(path))
                if len(matches) > _MAX_PATHS:
                    break
    truncated = max(len(matches), len(walk.directories)) > _MAX_PATHS
    del matches[_MAX_PATHS:]
    directories = [valid_text(path) for path in walk.directories[:_MAX_PATHS]]
    rows = sorted([*matches, *directories])
    hint = "" if rows else nearest_match(files.access, params.path or ".", params.pattern)
    text = _report(rows, f"No files match. {hint or _NOT_SEARCHED}", truncated, walk.skipped, walk.build_output)
    details = {"matches": matches, "count": len(matches), "truncated": truncated, "directories": directories}
    return ToolResult.of(text, details=details)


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
    with closing(walk.files()) as found:
        for parent, name, path, is_link in found:
            if (
                is_link
                or (data := _searchable(parent, name, params.encoding, skipped)) is None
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
    skipped += walk.skipped
    guessed = skipped.pop(_GUESSED, 0)
    text = _report(list(rows.values()), f"No matches. {_NOT_SEARCHED}", truncated, skipped, walk.build_output)
    if guessed:
        text += f"\n[The encoding of {guessed} of the files is a guess. Pass `encoding` to overrule it.]"
    details = {"matches": matches, "count": len(matches), "truncated": truncated, "skipped": dict(+skipped)}
    return ToolResult.of(text, details=details)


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


def _searchable(parent: int, name: str, encoding: str | None, skipped: Counter[str]) -> bytes | None:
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
    except OSError as error:
        if error.errno in NO_DESCRIPTORS:
            raise
        skipped["unreadable"] += 1
        return None
    if not encoding and data.isascii() and 0 not in data and 13 not in data:
        return data
    if (decoded := decode(data, encoding)) is None:
        skipped["binary"] += 1
        return None
    if decoded.is_guess:
        skipped[_GUESSED] += 1
    elif decoded.encoding == "utf-8" and not decoded.mark and 13 not in data:
        return data
    return unix_lines(decoded.text).encode(errors="replace")


def _matches(files: Files, expression: Any, data: bytes, path: str, context: int) -> Iterator[dict[str, Any]]:
    def shown(line: bytes, column: int = 0) -> str:
        text = line.decode(errors="replace")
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


def _report(rows: list[str], if_none: str, truncated: bool, skipped: Counter[str], build_output: list[str]) -> str:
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
    if build_output:
        named = ", ".join(valid_text(path)[:100] for path in build_output[:_MAX_NAMED])
        more = f" and {len(build_output) - _MAX_NAMED:,} more" if len(build_output) > _MAX_NAMED else ""
        notes.append(f"[Not searched, as build output: {named}{more}. Name one as `path` to search it.]")
    return "\n".join([*(shown or [if_none]), *notes])
