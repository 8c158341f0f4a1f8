"""The file operations of a workspace that this process can open."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel

from .._base.results import ToolResult
from .._guardrails.redaction import Redactor
from .._policy.model import SandboxPolicy, policy_from
from .._workspace.files import Access, AnyPath, Recorder, Workspace
from .._workspace.resolver import Root
from .._workspace.rules import PathRules
from .history import HostHistory

if TYPE_CHECKING:
    from .._tools.builtin import FileTools


class HostFiles:
    def __init__(self, access: Access, redactor: Redactor, recorder: Recorder, history: HostHistory) -> None:
        self.access = access
        self.workspace = Workspace(access, recorder)
        self.history = history
        self._redactor = redactor

    async def directory(self, path: AnyPath) -> str:
        return self.find_directory(path)

    def find_directory(self, path: AnyPath) -> str:
        with self.access.readable(os.path.join(path, "")) as location:
            os.stat(location.name, dir_fd=location.require_parent())
            return location.path

    @cached_property
    def _tools(self) -> "FileTools":
        from .._tools.builtin import FileTools

        return FileTools(self.access, self._redactor)

    async def use_tool(self, name: str, params: BaseModel) -> ToolResult:
        return await self._tools.use(name, params)


@contextmanager
def open_workspace(directory: AnyPath, policy: SandboxPolicy | AnyPath | None = None) -> Iterator[Workspace]:
    """Contained access to a directory in which no sandbox is open, such as one that you are filling for it.

    Only the policy's path patterns and `read_only` apply. Nothing is recorded, and what git's configuration or a
    link adds to the protected and hidden paths is not looked for.

    Raises:
        RequestError: The directory does not exist.

    Example:
        with open_workspace("job", SandboxPolicy(filesystem={"unprotect": ["*"]})) as files:
            files.write_text(".git/config", "")
    """
    policy = policy_from(policy)
    with closing(Root(directory)) as root:
        yield Workspace(Access(root, PathRules(policy.filesystem), read_only=policy.read_only))


def checkpoint_files(directory: AnyPath) -> list[Path]:
    """The files that hold, or would hold, the checkpoints of a workspace. Deleting them discards those."""
    from .._checkpoints.history import store_of

    store = store_of(os.path.realpath(directory))
    return [store.with_name(f"{store.name}-journal"), store]
