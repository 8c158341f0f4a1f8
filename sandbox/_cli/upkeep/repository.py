"""`--repository`: the grants for a checkout whose repository lies outside it."""

import os
from pathlib import Path

from ... import PolicyError, SandboxPolicy
from ..._base.places import is_within
from ..._git.layout import Layout


def with_repository(policy: SandboxPolicy, repository: Path | None, workspace: Path) -> SandboxPolicy:
    """The operator names it, since the workspace's own `.git` file could name any directory."""
    if repository is None:
        return policy
    layout, given = Layout(), os.path.realpath(repository.expanduser())
    found = layout.of(given) if layout.is_git_directory(given) else layout.at(given)
    if found is None or is_within(given, os.path.realpath(workspace)):
        raise PolicyError(
            f"--repository: {given} is no repository outside the workspace. Name the top of its checkout."
        )
    top = found.work_tree or os.path.dirname(given)
    # Without the rest of a monorepo, `git commit -a` would record all of it as deleted.
    is_subfolder = is_within(os.path.realpath(workspace), top) and not os.path.lexists(workspace / ".git")
    rest = [top] if is_subfolder else []
    granted = {
        "readable": [*policy.filesystem.readable, *rest],
        "writable": [*policy.filesystem.writable, found.common_directory],
    }
    return policy.replace(filesystem=granted)
