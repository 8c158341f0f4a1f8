"""The private views that wait to be applied or discarded."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from .._base.errors import SandboxError
from .._trees.changes import Change
from .._views import lifetime, view

if TYPE_CHECKING:
    from .._views.applying import Outcome
    from ._diffs import Diff


@dataclass(frozen=True)
class ViewInfo:
    """A private view of the directory `workspace`. `name` is that of the sandbox which made it."""

    id: str
    created: datetime
    workspace: str
    name: str | None = None


@dataclass(frozen=True)
class Applied:
    """The `changes` that were made, the paths that were `held` for review, and those left as `conflicts`.

    `notices` has a sentence for each path that was left, with the reason.
    """

    changes: tuple[Change, ...]
    held: tuple[str, ...]
    conflicts: tuple[str, ...]
    notices: tuple[str, ...]


@dataclass(frozen=True)
class Discarded:
    """A view that has been deleted. `lost` names git's work in it that no other repository has."""

    id: str
    lost: tuple[str, ...]


class View:
    """From `open_view`. Nothing else can use the view while it is open."""

    def __init__(self, opened: view.View, closing_with: ExitStack) -> None:
        self._view = opened
        self._closing_with = closing_with

    @property
    def id(self) -> str:
        """The whole id."""
        return self._view.id

    def diffs(self) -> "Iterator[Diff]":
        """What has changed in the view, and has not been applied."""
        from .._views.applying import diffs
        from ._diffs import public_diff

        found = self._closing_with.enter_context(closing(diffs(self._view)))
        return map(public_diff, found)

    def unapplied_commits(self) -> list[str]:
        """In words, the branches, tags and stashes that only the view has."""
        from .._views.commits import only_in_the_view

        return only_in_the_view(self._view)

    def apply(self, paths: Sequence[str | os.PathLike[str] | Change] | None = None) -> Applied:
        """Bring the changes into the workspace, with the view's branches. With `paths`, bring only those files."""
        from .._engine.private import named_paths
        from .._views.applying import apply
        from .._views.commits import apply_branches

        if paths is not None:
            return self._described(apply(self._view, list(named_paths(self._view.source.path, paths))))
        outcome = apply(self._view, None)
        apply_branches(self._view)
        return self._described(outcome)

    def apply_commits(self, branch: str) -> str:
        """Make a new branch in the workspace's repository, at the view's HEAD. Returns that commit."""
        from .._views.commits import apply_commits

        return apply_commits(self._view, branch)

    def undo(self) -> Applied:
        """Take back the last `apply`, finished or not."""
        from .._views.applying import undo

        return self._described(undo(self._view))

    def _described(self, outcome: "Outcome") -> Applied:
        return Applied(
            changes=tuple(outcome.made),
            held=tuple(outcome.held),
            conflicts=tuple(outcome.refused),
            notices=tuple(outcome.notices(self._view)),
        )


def list_views(workspace: str | os.PathLike[str] | None = None) -> list[ViewInfo]:
    """All that wait, or those of one directory, oldest first. The work of a killed program is among them."""
    found = [
        ViewInfo(id, datetime.fromtimestamp(record.opened / 1e9, UTC), record.source, record.name)
        for id, record in lifetime.kept_views().items()
    ]
    if workspace is None:
        return found
    directory = os.path.realpath(os.path.expanduser(workspace))
    return [each for each in found if each.workspace == directory]


@contextmanager
def open_view(id: str, *, on_notice: Callable[[str], None] | None = None) -> Iterator[View]:
    """Use it in a `with` block. The start of an id will do. Without `on_notice`, notices are logged as warnings.

    Raises:
        RequestError: There is no such view (`no_view`), or a sandbox has it open (`in_use`).
    """
    with lifetime.kept_view(id) as opened, ExitStack() as closing_with:
        opened.notify = on_notice or logging.getLogger("sandbox").warning
        yield View(opened, closing_with)


def discard_view(id: str) -> Discarded:
    """Delete a view, with the changes that were not applied. The start of an id will do."""
    try:
        with open_view(id, on_notice=lambda notice: None) as opened:
            lost = opened.unapplied_commits()
    except SandboxError:  # A view that can no longer be opened must still be discarded.
        lost = []
    return Discarded(lifetime.discard_view(id), tuple(lost))
