"""Approving the tool modules of a workspace. None of them is run here."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from .._base.errors import RequestError, file_error
from .._policy.model import SandboxPolicy
from .._tools import trust
from .._tools.loading import Importable, Loader, failed

_Path = str | os.PathLike[str]


@dataclass(frozen=True)
class ToolApproval:
    """What became of a module or a folder of them: "approved", "revoked", "not_approved", or "failed" for a `reason`.

    An approval covers `files`. Those of them that will not be loaded are in `left_out`, each with its reason.
    """

    path: str
    state: Literal["approved", "revoked", "not_approved", "failed"]
    reason: str = ""
    files: tuple[str, ...] = ()
    left_out: Mapping[str, str] = field(default_factory=dict)


def approve_tools(
    workspace: _Path, policy: SandboxPolicy | None = None, paths: Sequence[_Path] = ()
) -> list[ToolApproval]:
    """Approve tool modules, with the files beside them, as they are now. Without `paths`, all that are discovered.

    Have a person read them first: Python ones will run on the host. Those that need no approval are not listed.
    """
    return _for_each(_approve, workspace, policy, paths)


def revoke_tools(
    workspace: _Path, policy: SandboxPolicy | None = None, paths: Sequence[_Path] = ()
) -> list[ToolApproval]:
    """Withdraw what `approve_tools` gave."""
    return _for_each(_revoke, workspace, policy, paths)


def _approve(contents: trust.FolderContents) -> ToolApproval:
    trust.approve(contents)
    files = tuple(sorted(contents.digests))
    return ToolApproval(contents.place, "approved", files=files, left_out=dict(contents.others))


def _revoke(contents: trust.FolderContents) -> ToolApproval:
    was_approved = trust.revoke(contents.place)
    return ToolApproval(contents.place, "revoked" if was_approved else "not_approved")


def _for_each(
    change: Callable[[trust.FolderContents], ToolApproval],
    workspace: _Path,
    policy: SandboxPolicy | None,
    paths: Sequence[_Path],
) -> list[ToolApproval]:
    if isinstance(paths, str | os.PathLike):
        raise RequestError("`paths` is a list.")
    if not Path(workspace).expanduser().is_dir():
        raise RequestError(f"The workspace {workspace} is not a directory. Name one that exists.")
    folders = {}  # by place, since the modules of a folder are approved together
    broken = []
    for module in Loader(workspace, policy or SandboxPolicy()).survey(paths, discover=not paths):
        if not isinstance(module, Importable):
            if module.state == "failed":
                broken.append(module)
        elif module.found.problem:
            broken.append(failed(module.found, RequestError(module.found.problem)))
        elif module.snapshot:
            folders[module.snapshot.place] = module.snapshot
    try:
        changed = [change(contents) for contents in folders.values()]
    except OSError as error:
        raise file_error(str(error.filename), error.errno) from None
    return changed + [ToolApproval(module.path, "failed", module.reason) for module in broken]
