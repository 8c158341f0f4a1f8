"""Renames files in two steps: a preview, which the model then applies or discards with `resolve`."""

from pathlib import PurePosixPath

from sandbox import Tool, ToolAPI, ToolResult, tool


def factory(api: ToolAPI) -> Tool:
    def require_free(moves: dict[str, str]) -> None:
        if len(set(moves.values())) < len(moves):
            raise FileExistsError("two files would get the same name")
        for target in moves.values():
            if api.workspace.exists(target):
                raise FileExistsError(f"{target} exists already")

    @tool(label="Rename")
    def rename(old: str, new: str, directory: str = ".") -> ToolResult:
        """Preview replacing `old` with `new` in the names of a directory's files. Then call resolve."""
        if not old or "/" in new:
            raise ValueError("`old` cannot be empty, and `new` cannot hold a slash")
        moves = {
            file.path: str(PurePosixPath(file.path).with_name(file.name.replace(old, new)))
            for file in api.workspace.list(directory)
            if file.kind == "file" and old in file.name
        }
        if not moves:
            return ToolResult.of(f"No file name holds {old!r}.", details={"moves": {}})
        require_free(moves)

        def apply(reason: str) -> str:
            require_free(moves)  # again: the workspace may have changed since the preview
            for source, target in moves.items():
                api.workspace.move(source, target)
            return f"Renamed {len(moves)} files."

        api.push_pending_action(f"Rename {len(moves)} files", apply)
        rows = [f"{source} -> {target}" for source, target in moves.items()]
        return ToolResult.of("\n".join([*rows, "Call resolve to apply or discard this."]), details={"moves": moves})

    return rename
