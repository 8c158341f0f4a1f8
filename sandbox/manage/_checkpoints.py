"""The checkpoints of a workspace that no sandbox need have open."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager

from .._checkpoints.history import History
from .._checkpoints.types import Checkpoint
from .._policy.model import SandboxPolicy
from .._workspace.files import Access
from .._workspace.resolver import Root
from .._workspace.rules import PathRules
from ._diffs import Diff, public_diff


class Checkpoints:
    """From `open_checkpoints`. A method that `SyncSandbox` has too means the same there."""

    def __init__(self, access: Access) -> None:
        self._access = access
        self._history = History(access)

    def checkpoint(self, label: str = "", *, include_ignored: bool = False) -> Checkpoint:
        """Save the workspace as it is now."""
        return self._history.checkpoint(label, include_ignored=include_ignored)

    def checkpoints(self) -> list[Checkpoint]:
        """Oldest first."""
        return self._history.list()

    def prune_checkpoints(self, keep: int = 10) -> list[Checkpoint]:
        """Drop all but the newest `keep` and, unless that is 0, the latest that a user made. Returns the dropped."""
        return self._history.prune(keep)

    def rollback(self, to: Checkpoint | str | None = None) -> Checkpoint:
        """Put the workspace back. Returns a checkpoint of what that replaced."""
        return self._history.rollback(to)

    def diffs(self, since: Checkpoint | str | None = None) -> Iterator[Diff]:
        """What has changed since a checkpoint, by default the latest that is not automatic."""
        if self._access.rules.hides:
            from .._protection.discovery import discover_paths_once

            # A command may have given a hidden file another name, whose content must not be shown either.
            discover_paths_once(self._access.root, self._access.rules)
        return map(public_diff, self._history.diffs(since))

    def changes_not_covered(self, since: Checkpoint | str | None = None) -> tuple[str, ...]:
        """The paths that a checkpoint left out, such as ignored ones, and that have since changed or gone."""
        return self._history.changes_not_covered(since)


@contextmanager
def open_checkpoints(workspace: str | os.PathLike[str], policy: SandboxPolicy | None = None) -> Iterator[Checkpoints]:
    """Use it in a `with` block. It works even when a wrecked tree keeps a sandbox from starting.

    The policy says what is hidden, and whether the workspace is read-only.
    """
    policy = policy or SandboxPolicy()
    with closing(Root(workspace)) as root:
        yield Checkpoints(Access(root, PathRules(policy.filesystem), read_only=policy.read_only))
