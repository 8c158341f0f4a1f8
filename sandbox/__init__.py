"""Run an AI agent's commands and file edits under one policy."""

import sys
from typing import TYPE_CHECKING

if sys.platform == "win32":
    raise SystemExit("workspace-sandbox does not run on native Windows. Install and run it inside WSL 2.")

from ._box import Sandbox
from ._checkpoints.types import Change, Checkpoint
from ._commands.jobs import Job
from ._errors import BackendError, DeniedError, FileError, PolicyError, RequestError, SandboxError
from ._policy.model import SandboxPolicy
from ._results import Enforcement, ImageBlock, RunResult, TextBlock, ToolResult, ToolUpdate
from ._sync import SyncSandbox
from ._tools.context import SessionEvent, ToolAPI, ToolCall, ToolContext
from ._tools.renderers import RenderOptions, Theme
from ._tools.tool import Tool, tool
from ._workspace.files import Workspace

if TYPE_CHECKING:
    from ._tools.loading import ToolModule, discover_tools, load_tools
else:

    def __getattr__(name):
        if name not in ("ToolModule", "discover_tools", "load_tools"):
            raise AttributeError(f"module 'sandbox' has no attribute {name!r}")
        from ._tools import loading

        return getattr(loading, name)


__all__ = [
    "BackendError",
    "Change",
    "Checkpoint",
    "DeniedError",
    "Enforcement",
    "FileError",
    "ImageBlock",
    "Job",
    "PolicyError",
    "RenderOptions",
    "RequestError",
    "RunResult",
    "Sandbox",
    "SandboxError",
    "SandboxPolicy",
    "SessionEvent",
    "SyncSandbox",
    "TextBlock",
    "Theme",
    "Tool",
    "ToolAPI",
    "ToolCall",
    "ToolContext",
    "ToolModule",
    "ToolResult",
    "ToolUpdate",
    "Workspace",
    "discover_tools",
    "load_tools",
    "tool",
]
