"""Run an AI agent's commands and file edits under one policy."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

if sys.platform == "win32":
    raise SystemExit("workspace-sandbox does not run on native Windows. Install and run it inside WSL 2.")

__all__ = [
    "UI",
    "BackendError",
    "Change",
    "Checkpoint",
    "DeniedError",
    "Enforcement",
    "FileError",
    "FileInfo",
    "FileStatus",
    "FileWatch",
    "Flag",
    "Forward",
    "ImageBlock",
    "Inventory",
    "Job",
    "JobOutput",
    "JobPiece",
    "PolicyError",
    "RenderOptions",
    "RequestError",
    "RunResult",
    "Sandbox",
    "SandboxError",
    "SandboxFiles",
    "SandboxPolicy",
    "SandboxPool",
    "Session",
    "SessionEvent",
    "Snapshot",
    "StatefulShell",
    "SyncForward",
    "SyncJob",
    "SyncSandbox",
    "SyncStatefulShell",
    "TextBlock",
    "Theme",
    "Tool",
    "ToolAPI",
    "ToolCall",
    "ToolContext",
    "ToolList",
    "ToolModule",
    "ToolResult",
    "ToolStatus",
    "ToolUpdate",
    "TreePiece",
    "Workspace",
    "check_backend",
    "checkpoint_files",
    "discover_tools",
    "forget_workspace",
    "list_snapshots",
    "load_tools",
    "open_workspace",
    "remove_claim",
    "remove_containers",
    "remove_snapshot",
    "remove_workspace",
    "tool",
]

if TYPE_CHECKING:
    from ._api.box import Sandbox
    from ._api.pool import SandboxPool
    from ._api.sync import SyncForward, SyncJob, SyncSandbox, SyncStatefulShell
    from ._backends.docker.owners import remove_containers
    from ._backends.enforcement import check_backend, remove_claim
    from ._base.errors import BackendError, DeniedError, FileError, PolicyError, RequestError, SandboxError
    from ._base.results import Enforcement, ImageBlock, RunResult, TextBlock, ToolResult, ToolUpdate
    from ._base.tree_pieces import TreePiece
    from ._checkpoints.types import Checkpoint
    from ._commands.forward import Forward
    from ._commands.jobs import Job, JobOutput, JobPiece
    from ._engine.files import checkpoint_files, open_workspace
    from ._engine.shell import StatefulShell
    from ._policy.model import SandboxPolicy
    from ._protection.forgetting import forget_workspace
    from ._tools.context import UI, Session, SessionEvent, ToolAPI, ToolCall, ToolContext
    from ._tools.loading import ToolModule, discover_tools, load_tools
    from ._tools.registry import Inventory, ToolStatus
    from ._tools.renderers import RenderOptions, Theme
    from ._tools.tool import Tool, ToolList, tool
    from ._trees.changes import Change, Flag
    from ._views.snapshots import Snapshot, list_snapshots, remove_snapshot
    from ._workspace.anywhere import FileStatus, FileWatch, SandboxFiles
    from ._workspace.files import FileInfo, Workspace
    from ._workspace.operations import remove_workspace
else:
    # Imported on first use, so that each program pays only for what it uses.
    _MODULES = {
        "._api.box": "Sandbox",
        "._api.pool": "SandboxPool",
        "._api.sync": "SyncForward SyncJob SyncSandbox SyncStatefulShell",
        "._backends.docker.owners": "remove_containers",
        "._backends.enforcement": "check_backend remove_claim",
        "._base.errors": "BackendError DeniedError FileError PolicyError RequestError SandboxError",
        "._base.results": "Enforcement ImageBlock RunResult TextBlock ToolResult ToolUpdate",
        "._base.tree_pieces": "TreePiece",
        "._checkpoints.types": "Checkpoint",
        "._commands.forward": "Forward",
        "._commands.jobs": "Job JobOutput JobPiece",
        "._engine.files": "checkpoint_files open_workspace",
        "._engine.shell": "StatefulShell",
        "._policy.model": "SandboxPolicy",
        "._protection.forgetting": "forget_workspace",
        "._tools.context": "UI Session SessionEvent ToolAPI ToolCall ToolContext",
        "._tools.loading": "ToolModule discover_tools load_tools",
        "._tools.registry": "Inventory ToolStatus",
        "._tools.renderers": "RenderOptions Theme",
        "._tools.tool": "Tool ToolList tool",
        "._trees.changes": "Change Flag",
        "._views.snapshots": "Snapshot list_snapshots remove_snapshot",
        "._workspace.anywhere": "FileStatus FileWatch SandboxFiles",
        "._workspace.files": "FileInfo Workspace",
        "._workspace.operations": "remove_workspace",
    }

    def __getattr__(name):
        for module, names in _MODULES.items():
            if name in names.split():
                return getattr(import_module(module, __name__), name)
        raise AttributeError(f"module 'sandbox' has no attribute {name!r}")

    def __dir__():
        return __all__
