"""A `Sandbox` as a pydantic-ai workspace backend, and its tools as a toolset. The caller opens and closes it."""

import base64
import errno
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import anyio.to_thread
from pydantic_core import SchemaValidator, core_schema

try:
    from pydantic_ai import BinaryContent, RunContext, ToolDefinition, workspaces
    from pydantic_ai.exceptions import ToolFailed
    from pydantic_ai.toolsets import AbstractToolset, ToolsetTool
except ImportError as error:
    raise ImportError(f"{error}. Install the extra: pip install 'workspace-sandbox[pydantic-ai]'") from None

from .. import DeniedError, FileError, FileInfo, RequestError, Sandbox, SandboxError, TextBlock, Workspace
from .._base.places import is_within

__all__ = ["SandboxBackend", "SandboxToolset"]

_T = TypeVar("_T")
_ANYTHING = SchemaValidator(core_schema.any_schema())  # the sandbox validates, so that bad calls are recorded too


class SandboxToolset(AbstractToolset[Any]):
    """The tools that the sandbox offers at each step. A failed call reaches the model as a failed tool result."""

    def __init__(self, box: Sandbox, *, id: str | None = None) -> None:
        self._box, self._id = box, id

    @property
    def id(self) -> str | None:
        return self._id

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        return {
            each.name: ToolsetTool(
                toolset=self,
                tool_def=ToolDefinition(
                    name=each.name, description=each.description, parameters_json_schema=each.input_schema
                ),
                max_retries=ctx.max_retries,
                args_validator=_ANYTHING,
            )
            for each in self._box.tools
        }

    async def call_tool(self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: Any) -> Any:
        result = await self._box.call(name, tool_args, call_id=ctx.tool_call_id)
        if result.is_error:
            raise ToolFailed(result.text)
        if all(isinstance(block, TextBlock) for block in result.content):
            return result.text
        return [
            block.text
            if isinstance(block, TextBlock)
            else BinaryContent(base64.b64decode(block.data), media_type=block.mime_type)
            for block in result.content
        ]


class SandboxBackend:
    """Pass it as a run's `workspace`. Given a `ref`, it works only if that names this sandbox's workspace."""

    def __init__(self, box: Sandbox, *, ref: workspaces.WorkspaceRef | None = None) -> None:
        self._box, self._ref = box, ref

    @property
    def ref(self) -> workspaces.WorkspaceRef | None:
        return self._ref

    async def run(
        self,
        command: str | Sequence[str],
        *,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> workspaces.CommandResult:
        return await self.run_in_directory(command, cwd=".", shell=shell, env=env, timeout=timeout)

    async def run_in_directory(
        self,
        command: str | Sequence[str],
        *,
        cwd: str,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> workspaces.CommandResult:
        if isinstance(command, str) != shell:
            raise TypeError("Pass a string with shell=True, or a list of arguments with shell=False.")
        if timeout is not None and not 0 < timeout < math.inf:
            raise ValueError("A timeout must be a finite number of seconds above 0, or None for the policy's.")
        policy = self._box.policy
        seconds = min(timeout or policy.bash_timeout, policy.max_timeout)  # a model may have chosen it
        with self._attached():
            done = await self._box.run(command, cwd=cwd, env=env, timeout=seconds)
        output = {"stdout": done.stdout, "stderr": done.stderr + "".join(f"[{each}]\n" for each in done.notices)}
        if done.timed_out:
            raise workspaces.WorkspaceTimeoutError(f"The command was killed after {seconds:g} seconds.", **output)
        if done.truncated:
            message = "The output is over the policy's max_output_bytes. Send it to a file, and read that."
            raise workspaces.WorkspaceOutputLimitError(message, limit=policy.max_output_bytes, **output)
        return workspaces.CommandResult(exit_code=done.exit_code, **output)

    async def working_dir(self) -> str:
        with self._attached() as files:
            return str(files.root)

    async def read_bytes(self, path: str) -> bytes:
        return await self._with_files(lambda files: files.read_bytes(path))

    async def write_bytes(self, path: str, data: bytes) -> None:
        await self._with_files(lambda files: files.write_bytes(path, data))

    async def exists(self, path: str) -> bool:
        return await self._with_files(lambda files: files.exists(path))

    async def stat(self, path: str) -> workspaces.FileEntry:
        return await self._with_files(lambda files: _entry(path, files.stat(path)))

    async def list_dir(self, path: str) -> Sequence[workspaces.FileEntry]:
        return await self._with_files(
            lambda files: [_entry(os.path.join(path, each.name), _followed(files, each)) for each in files.list(path)]
        )

    async def make_dir(self, path: str) -> None:
        await self._with_files(lambda files: files.mkdir(path))

    async def remove(self, path: str) -> None:
        if is_within(await self.working_dir(), os.path.normpath(path)):
            raise ValueError("The workspace and what holds it cannot be removed. Name something inside it.")
        await self._with_files(lambda files: files.remove(path, recursive=True))

    async def move(self, src: str, dst: str) -> None:
        await self._with_files(lambda files: files.move(src, dst))

    async def realpath(self, path: str) -> str:
        return await self._with_files(lambda files: _real_path(files, path))

    async def _with_files(self, work: Callable[[Workspace], _T]) -> _T:
        with self._attached() as files:
            return await anyio.to_thread.run_sync(work, files)

    @contextmanager
    def _attached(self) -> Iterator[Workspace]:
        """The sandbox's files. Its errors, here and in the block, become the ones that pydantic-ai expects."""
        try:
            files = self._box.workspace
            files.resolve(".")  # fails once the sandbox is closed
            own = workspaces.WorkspaceRef(provider="workspace-sandbox", id=str(files.root))
            self._ref = self._ref or own
            if self._ref != own:
                raise workspaces.WorkspaceUnavailableError(f"{self._ref} is not this sandbox. Open the one it names.")
            yield files
        except SandboxError as error:
            raise _translated(error) from error


def _translated(error: SandboxError) -> Exception:
    if error.code == "closed":
        return workspaces.WorkspaceUnavailableError(str(error))
    if error.code == "read_only":
        return workspaces.WorkspaceReadOnlyError(str(error))
    if isinstance(error, FileError | DeniedError):
        return OSError(error.errno if isinstance(error, FileError) else errno.EACCES, str(error))
    return (ValueError if isinstance(error, RequestError) else workspaces.WorkspaceError)(str(error))


def _entry(path: str, info: FileInfo) -> workspaces.FileEntry:
    size = info.size if info.kind == "file" else None
    return workspaces.FileEntry(name=os.path.basename(path), path=path, is_dir=info.kind == "directory", size=size)


def _followed(files: Workspace, info: FileInfo) -> FileInfo:
    """What a link leads to; the link itself if that is missing or out of bounds."""
    with suppress(FileError, DeniedError):
        return files.stat(info.path) if info.kind == "link" else info
    return info


def _real_path(files: Workspace, path: str) -> str:
    """A name at a time, since `..` may follow one that is missing. The root's own ancestors hold no link."""
    root, real = str(files.root), "/"
    for name in os.path.join(root, path).split("/"):
        real = os.path.normpath(os.path.join(real, name))
        if not is_within(root, real):
            real = os.path.normpath(os.path.join(root, files.resolve(real)))
    return real
