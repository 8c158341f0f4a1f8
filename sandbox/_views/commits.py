"""A view's git work: naming what only the view has, and handing it to the host's repository."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager

from .._base.errors import RequestError
from .._git.layout import Layout
from .._protection.exchange.directory import GitDirectory
from .._protection.exchange.holding import short
from .._protection.exchange.once import Handover, handover
from .._protection.look import Finding
from .._workspace.mounts import VIEW_FOLDER
from .._workspace.resolver import Root
from .._workspace.rules import PathRules
from .applying import require_checkout
from .view import View


@contextmanager
def _handover(view: View, workspace: str) -> Iterator[Handover | None]:
    """None if the view has no repository that stands for the host's."""
    rules = PathRules(view.filesystem)
    for path in view.record.obeyed:
        rules.protect(path)
    inside = GitDirectory(view.root, ".git")
    repository = Layout().around(workspace)
    if repository and "HEAD" in inside.entries() and (repository.work_tree == workspace or not view.record.is_checkout):
        with handover(workspace, inside, "", rules) as found:
            yield found
        return
    # The repository lies outside the workspace, and the view got an inner one for it.
    for marker in (view.folder / VIEW_FOLDER).glob("*/path"):
        if repository and os.fsdecode(marker.read_bytes()) == repository.common_directory:
            checkout = os.path.relpath(repository.git_directory, repository.common_directory).removeprefix(".")
            with (
                closing(Root(marker.parent / "git")) as root,
                handover(workspace, GitDirectory(root), checkout, rules) as found,
            ):
                yield found
            return
    yield None


def tell(findings: list[Finding]) -> list[str]:
    return [f"{finding.path!r} {finding.message}." for finding in findings]


def apply_commits(view: View, branch: str, repository: str | None = None) -> str:
    """Returns the commit that the new branch names. `repository` is for a fork, which has no directory."""
    if repository is None:
        require_checkout(view)
    with _handover(view, os.path.realpath(repository) if repository else view.source.path) as found:
        if found is None:
            raise RequestError(
                f"The view and {repository or view.source.path} share no repository, so no commits come."
            )
        commit = found.send_head(branch)
        for notice in tell(found.findings):
            view.notify(notice)
    return commit


def apply_branches(view: View) -> None:
    """The branches, tags and stashes that were made in the view. What happens to each is told."""
    with _handover(view, view.source.path) as found:
        if found:
            found.send_the_rest()
            for notice in tell(found.findings):
                view.notify(notice)


def only_in_the_view(view: View) -> list[str]:
    """In words, the git work that would go with the view."""
    with _handover(view, view.source.path) as found:
        if found is None:
            return []
        named = [f"{short(name).rpartition('worktrees/')[2]} ({value[:7]})" for name, value in found.unsent()]
        lfs = found.unsent_lfs()
    return [*named, f"{lfs:,} LFS files"] if lfs else named
