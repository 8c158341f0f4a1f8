"""Run an AI agent's commands and file edits under one policy."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

if sys.platform == "win32":
    raise SystemExit("workspace-sandbox does not run on native Windows. Install and run it inside WSL 2.")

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

if TYPE_CHECKING:
    from ._box import Sandbox
    from ._checkpoints.types import Change, Checkpoint
    from ._commands.jobs import Job
    from ._errors import BackendError, DeniedError, FileError, PolicyError, RequestError, SandboxError
    from ._policy.model import SandboxPolicy
    from ._results import Enforcement, ImageBlock, RunResult, TextBlock, ToolResult, ToolUpdate
    from ._sync import SyncSandbox
    from ._tools.context import SessionEvent, ToolAPI, ToolCall, ToolContext
    from ._tools.loading import ToolModule, discover_tools, load_tools
    from ._tools.renderers import RenderOptions, Theme
    from ._tools.tool import Tool, tool
    from ._workspace.files import Workspace
else:
    # Imported on first use, so that each program pays only for what it uses.
    _MODULES = {
        "._box": "Sandbox",
        "._checkpoints.types": "Change Checkpoint",
        "._commands.jobs": "Job",
        "._errors": "BackendError DeniedError FileError PolicyError RequestError SandboxError",
        "._policy.model": "SandboxPolicy",
        "._results": "Enforcement ImageBlock RunResult TextBlock ToolResult ToolUpdate",
        "._sync": "SyncSandbox",
        "._tools.context": "SessionEvent ToolAPI ToolCall ToolContext",
        "._tools.loading": "ToolModule discover_tools load_tools",
        "._tools.renderers": "RenderOptions Theme",
        "._tools.tool": "Tool tool",
        "._workspace.files": "Workspace",
    }

    def __getattr__(name):
        for module, names in _MODULES.items():
            if name in names.split():
                return getattr(import_module(module, __name__), name)
        raise AttributeError(f"module 'sandbox' has no attribute {name!r}")

    def __dir__():
        return __all__
