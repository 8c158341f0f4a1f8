"""Counts a repository's files and lines by extension, with commands that run inside the sandbox."""

from collections import Counter
from pathlib import PurePosixPath

from pydantic import BaseModel, Field

from sandbox import Tool, ToolAPI, ToolContext, ToolResult


class Params(BaseModel):
    glob: str = Field("*", description="Count only the tracked files that match, such as '*.py'")


def factory(api: ToolAPI) -> Tool:
    async def execute(params: Params, ctx: ToolContext) -> ToolResult:
        await ctx.update("Counting lines")
        done = await api.exec("git", ["grep", "-I", "--count", "-z", "", "--", params.glob])
        if done.killed or done.truncated:
            raise RuntimeError("the repository is too large to count at once; narrow the glob")
        if done.exit_code > 1:  # 1 says that nothing matched
            raise RuntimeError(done.stderr.strip())
        files, lines = Counter(), Counter()
        for path, _, count in (row.partition("\0") for row in done.stdout.split("\n")):
            if count:
                extension = PurePosixPath(path).suffix or "(none)"
                files[extension] += 1
                lines[extension] += int(count)
        rows = [f"{extension}: {files[extension]} files, {count} lines" for extension, count in lines.most_common()]
        return ToolResult.of(
            "\n".join(rows) or "No tracked text file matches.", details={"files": files, "lines": lines}
        )

    def render_result(result, options, theme, args):
        from rich.table import Table

        if options.is_partial or result.is_error:
            return None  # plain text will do
        table = Table("Extension", "Files", "Lines", box=None, header_style=theme.accent)
        for extension, count in result.details["lines"].items():
            table.add_row(extension, str(result.details["files"][extension]), str(count))
        return table

    return Tool(
        name="repo_stats",
        label="Repository statistics",
        description="Count the tracked text files, and their lines, by extension.",
        parameters=Params,
        execute=execute,
        read_only=True,
        render_result=render_result,
    )
