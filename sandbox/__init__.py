"""Run an AI agent's commands and file edits under one policy."""

import sys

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
from ._tools.tool import Tool, tool
from ._workspace.files import Workspace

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
    "RequestError",
    "RunResult",
    "Sandbox",
    "SandboxError",
    "SandboxPolicy",
    "SessionEvent",
    "SyncSandbox",
    "TextBlock",
    "Tool",
    "ToolAPI",
    "ToolCall",
    "ToolContext",
    "ToolResult",
    "ToolUpdate",
    "Workspace",
    "tool",
]
