"""The `glob` and `grep` tools."""

import stat
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import islice
from typing import TYPE_CHECKING, Any

import anyio.from_thread
from pydantic import Field

from ..._base.errors import SandboxError
from ..._base.results import ToolResult
from ..._base.text import valid_text
from ..._git.shareable import shareable_text
from ..tool import Parameters
from .files import TEXT_BUDGET, Encoding, Files
from .searchable import Reader
from .suggesting import nearest_match

if TYPE_CHECKING:
    from ..._workspace.walk import Walk
    from .expression import Expression

_MAX_PATHS, _MAX_MATCHES = 1000, 500
_MAX_LINE = 500
_MAX_NAMED = 5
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
                matches.append(files.access.shown(path))
                if len(matches) > _MAX_PATHS:
                    break
    truncated = max(len(matches), len(walk.directories)) > _MAX_PATHS
    del matches[_MAX_PATHS:]
    directories = [files.access.shown(path) for path in walk.directories[:_MAX_PATHS]]
    rows = sorted([*matches, *directories])
    hint = "" if rows else nearest_match(files.access, params.path or ".", params.pattern)
    text = _report(
        rows,
        f"No files match. {hint or _NOT_SEARCHED}",
        truncated,
        walk.skipped,
        [*map(files.access.shown, walk.build_output)],
    )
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
    directories, binary files, and very large files unless `path` names one."""
    from .expression import Expression

    expression = Expression(params.pattern, case_insensitive=params.case_insensitive)
    rows: dict[tuple[str, int], str] = {}
    reader = Reader(params.encoding)
    walk = _walk(files, params.path, params.glob or None)
    with closing(_search(files, walk, reader, expression, params.context or 0)) as found:
        matches = list(islice(found, _MAX_MATCHES + 1))
    truncated = len(matches) > _MAX_MATCHES
    del matches[_MAX_MATCHES:]
    for match in matches:
        path, line, before = match["path"], match["line"], match.get("before", [])
        for number, text in enumerate([*before, match["text"], *match.get("after", ())], line - len(before)):
            rows.setdefault((path, number), f"{path}-{number}-{text}")
        rows[path, line] = f"{path}:{line}:{match['text']}"
    skipped = reader.skipped + walk.skipped
    if_none = f"No matches. {_NOT_SEARCHED}"
    if reader.skipped:
        if_none = f"No matches in the files that were searched. {_NOT_SEARCHED}"
    if reader.skipped and walk.is_single_file:
        if_none = "The file could not be searched as text. Name its `encoding`, or search it with a command."
    text = _report(list(rows.values()), if_none, truncated, skipped, [*map(files.access.shown, walk.build_output)])
    if reader.oversized:
        oversized = [*map(files.access.shown, reader.oversized)]
        text += f"\n[Not searched, for their size: {_some_of(oversized)}. Name one as `path` to search it.]"
    if reader.guesses:
        text += f"\n[The encoding of {reader.guesses} of the files is a guess. Pass `encoding` to overrule it.]"
    details = {"matches": matches, "count": len(matches), "truncated": truncated, "skipped": dict(+skipped)}
    return ToolResult.of(text, details=details)


def _search(
    files: Files, walk: "Walk", reader: Reader, expression: "Expression", context: int
) -> Generator[dict[str, Any], None, None]:
    """The matches of all files, in path order. Most files have none, and must cost as little as possible."""
    is_git_configuration = files.access.rules.is_git_configuration
    with closing(walk.files()) as found:
        for parent, name, path, is_link in found:
            if is_link:
                continue
            blocks: Iterable[bytes]
            if walk.is_single_file:
                blocks = reader.blocks(parent, name)
            else:
                text = reader.text(parent, name, path)
                # git's configuration is rewritten below, so what the file holds does not say whether it matches.
                if not expression.may_match(text) and not is_git_configuration(path):
                    continue
                blocks = [text]
            if is_git_configuration(path):  # It is searched as commands see it, without its credentials.
                blocks = [shareable_text(next(iter(blocks), b""))]
            yield from _matches(files, expression, blocks, path, context)


def _matches(
    files: Files, expression: "Expression", blocks: Iterable[bytes], path: str, context: int
) -> Iterator[dict[str, Any]]:
    """The lines of a file that match. A match's context may lie in the blocks before and after its own."""
    number, previous = 1, b""
    earlier: list[bytes] = []  # the last lines before this block
    waiting: list[dict[str, Any]] = []  # the matches that still lack lines after them
    for block in blocks:
        number += previous.count(b"\n")
        previous = block
        if not context:
            yield from _matches_in(files, expression, block, path, number)
            continue
        for match in waiting:
            lacking = context - len(match["after"])
            following = block.removesuffix(b"\n").split(b"\n", lacking)[:lacking]
            match["after"] += [_shown(files, line) for line in following]
        lines: list[bytes] = []
        for match in _matches_in(files, expression, block, path, number):
            lines = lines or earlier + block.removesuffix(b"\n").split(b"\n")
            at = len(earlier) + match["line"] - number
            match["before"] = [_shown(files, line) for line in lines[max(at - context, 0) : at]]
            match["after"] = [_shown(files, line) for line in lines[at + 1 : at + 1 + context]]
            waiting.append(match)
            yield match
        waiting = [match for match in waiting if len(match["after"]) < context]
        last_lines = block.removesuffix(b"\n").rsplit(b"\n", context)[-context:]
        earlier = (earlier + last_lines)[-context:]


def _matches_in(
    files: Files, expression: "Expression", block: bytes, path: str, number: int
) -> Iterator[dict[str, Any]]:
    """`number` is that of the block's first line."""
    position = 0
    while position < len(block) and (found := expression.find(block, position)) is not None:
        start = block.rfind(b"\n", 0, found) + 1
        if start == len(block):
            return  # an empty match after the last line break
        end = block.find(b"\n", found) % (len(block) + 1)
        number += block.count(b"\n", position, start)
        yield {
            "path": files.access.shown(path),
            "line": number,
            "text": _shown(files, block[start:end], found - start),
        }
        position, number = end + 1, number + 1


def _shown(files: Files, line: bytes, column: int = 0) -> str:
    text = line.decode(errors="replace")
    return files.clip(text, _MAX_LINE, max(column - _MAX_LINE // 2, 0) * len(text) // (len(line) or 1))


def _some_of(paths: list[str]) -> str:
    named = ", ".join(valid_text(path)[:100] for path in paths[:_MAX_NAMED])
    if len(paths) > _MAX_NAMED:
        return f"{named} and {len(paths) - _MAX_NAMED:,} more"
    return named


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
        notes.append(f"[Not searched, as build output: {_some_of(build_output)}. Name one as `path` to search it.]")
    return "\n".join([*(shown or [if_none]), *notes])
