"""The methods of `Sandbox` that deal with checkpoints, changes and private views."""

import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any, BinaryIO

from .._base.errors import RequestError
from .._checkpoints.types import Checkpoint
from .._engine.interface import Engine, History
from .._trees.changes import Change
from .._workspace.files import AnyPath


class HistoryMethods:
    @property
    def _engine(self) -> Engine:
        raise NotImplementedError

    @asynccontextmanager
    async def _history(self, name: str, arguments: dict[str, Any]) -> AsyncIterator[History]:
        """The engine's history, for one operation. The audit log and the hook get its name and arguments."""
        async with self._engine.operation(name, arguments):
            yield self._engine.history

    async def checkpoint(self, label: str = "", *, include_ignored: bool = False) -> Checkpoint:
        """Record the workspace as it is. What git ignores is left out, unless `include_ignored`."""
        async with self._history("checkpoint", _given(label=label, include_ignored=include_ignored)) as history:
            return await history.checkpoint(label, include_ignored)

    async def checkpoints(self) -> list[Checkpoint]:
        """This workspace's checkpoints, oldest first."""
        async with self._history("checkpoints", {}) as history:
            return await history.checkpoints()

    async def prune_checkpoints(self, keep: int = 10) -> list[Checkpoint]:
        """Drop all but the newest `keep` and, unless that is 0, the latest that a user made. Returns the dropped."""
        async with self._history("prune_checkpoints", {"keep": keep}) as history:
            return await history.prune_checkpoints(keep)

    async def changes(self, since: Checkpoint | str | None = None) -> list[Change]:
        """What differs from a checkpoint, given by itself or by the start of its id; by default, from the latest.

        A workspace that is not shared needs none: its changes are then those since opening, less what was applied.

        Raises:
            RequestError: There is no such checkpoint.
        """
        async with self._history("changes", _given(since=_id_of(since))) as history:
            return await history.changes(_id_of(since))

    async def write_patch(self, output: BinaryIO, since: Checkpoint | str | None = None) -> None:
        """Write the `changes` to an open binary file, from another thread, as a patch for `git apply`."""
        if not hasattr(output, "writelines"):
            raise RequestError("write_patch takes an open binary file. Pass open(path, 'wb').")
        async with self._history("write_patch", _given(since=_id_of(since))) as history:
            await history.write_patch(output, _id_of(since))

    async def rollback(self, to: Checkpoint | str | None = None) -> Checkpoint:
        """Put the workspace back to a checkpoint, by default the latest. Returns a checkpoint of what was replaced.

        Raises:
            RequestError: There is no such checkpoint.
            FileError: Some paths could not be put back; the rest were.
        """
        async with self._history("rollback", _given(to=_id_of(to))) as history:
            return await history.rollback(_id_of(to))

    async def apply(self, paths: Sequence[AnyPath] | None = None) -> list[Change]:
        """Bring a private view's changes, or those at and below `paths`, to its directory. Returns those made.

        A protected path is held for `sandbox set-aside`. One that was also changed on the host is left, and the view
        is then kept. `notices` names both. What git ignores comes only if `paths` names it, and `.git` never does.

        Raises:
            RequestError: The workspace is not private, or nothing has changed at one of `paths`.
        """
        async with self._history("apply", _given(paths=_names_of(paths))) as history:
            return await history.apply(paths)

    async def apply_commits(self, branch: str, *, repository: AnyPath | None = None) -> str:
        """Make a new branch in the host's repository at a private view's HEAD, and return that commit's id.

        Commits that bring new content to a protected path are held for review, and the branch stops before them.

        Args:
            branch: A name that is not in use.
            repository: The checkout on this machine that gets it, for a fork or a workspace in an image.

        Raises:
            RequestError: The branch exists, or the view's history is damaged.
        """
        checkout = None if repository is None else os.path.abspath(repository)
        async with self._history("apply_commits", _given(branch=branch, repository=checkout)) as history:
            return await history.apply_commits(branch, checkout)

    async def keep_view(self) -> str:
        """Keep a private view after closing. Returns its id for `sandbox diff`, `apply` and `discard`."""
        async with self._history("keep_view", {}) as history:
            return await history.keep_view()


def _id_of(checkpoint: Checkpoint | str | None) -> str | None:
    return checkpoint.id if isinstance(checkpoint, Checkpoint) else checkpoint


def _names_of(paths: Sequence[AnyPath | Change] | None) -> list[str]:
    if not isinstance(paths, list | tuple):
        return []
    return [each.path if isinstance(each, Change) else str(each) for each in paths]


def _given(**arguments: object) -> dict[str, Any]:
    """What was left at its default is not recorded."""
    return {name: value for name, value in arguments.items() if value}
