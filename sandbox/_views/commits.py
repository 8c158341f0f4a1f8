"""A view's git work: naming what only the view has, and fetching it into the host's repository."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from .._base.errors import RequestError
from .._git.layout import Layout, Repository
from .._protection.check import Finding
from .._protection.exchange.directory import GitDirectory
from .._protection.exchange.fetch import Fetch, open_fetch
from .._protection.exchange.held import short_name
from .._workspace.mounts import VIEW_FOLDER
from .._workspace.resolver import Root
from .._workspace.rules import PathRules
from .applying import require_checkout
from .view import View


@contextmanager
def _fetch_from(view: View, workspace: str) -> Iterator[Fetch | None]:
    """Yields None if the view has no repository that stands for the host's."""
    rules = PathRules(view.filesystem)
    for path in view.record.obeyed:
        rules.protect(path)
    repository = Layout().around(workspace)
    if repository is None:
        yield None
    elif _has_own_repository(view, repository, workspace):
        with open_fetch(workspace, GitDirectory(view.root, ".git"), "", rules) as fetch:
            yield fetch
    elif inner := _find_inner_repository(view, repository):
        checkout = os.path.relpath(repository.git_directory, repository.common_directory).removeprefix(".")
        with closing(Root(inner)) as root, open_fetch(workspace, GitDirectory(root), checkout, rules) as fetch:
            yield fetch
    else:
        yield None


def _has_own_repository(view: View, repository: Repository, workspace: str) -> bool:
    """Whether the view's `.git` stands for the host's. In a view of a subfolder, it could only be a command's."""
    if "HEAD" not in GitDirectory(view.root, ".git").entries():
        return False
    return repository.work_tree == workspace or not view.record.is_checkout


def _find_inner_repository(view: View, repository: Repository) -> Path | None:
    """A view gets an inner repository for one that lies outside the workspace."""
    for marker in (view.folder / VIEW_FOLDER).glob("*/path"):
        if os.fsdecode(marker.read_bytes()) == repository.common_directory:
            return marker.parent / "git"
    return None


def tell(findings: list[Finding]) -> list[str]:
    """One notice for each finding."""
    return [f"{finding.path!r} {finding.message}." for finding in findings]


def apply_commits(view: View, branch: str, repository: str | None = None) -> str:
    """Returns the commit that the new branch names. `repository` is for a fork, which has no directory."""
    if repository is None:
        require_checkout(view)
    workspace = os.path.realpath(repository) if repository else view.source.path
    with _fetch_from(view, workspace) as fetch:
        if fetch is None:
            raise RequestError(f"The view and {repository or workspace} share no repository, so no commits come.")
        commit = fetch.send_head(branch)
        for notice in tell(fetch.findings):
            view.notify(notice)
    return commit


def apply_branches(view: View) -> None:
    """Fetch the branches, tags and stashes that were made in the view, with a notice for each."""
    with _fetch_from(view, view.source.path) as fetch:
        if fetch:
            fetch.send_the_rest()
            for notice in tell(fetch.findings):
                view.notify(notice)


def only_in_the_view(view: View) -> list[str]:
    """Describe the git work that would be lost if the view were deleted."""
    descriptions = []
    with _fetch_from(view, view.source.path) as fetch:
        if fetch is None:
            return []
        for name, commit in fetch.unsent():
            shown = short_name(name).rpartition("worktrees/")[2]
            descriptions.append(f"{shown} ({commit[:7]})")
        if lfs_count := fetch.unsent_lfs():
            descriptions.append(f"{lfs_count:,} LFS files")
    return descriptions
