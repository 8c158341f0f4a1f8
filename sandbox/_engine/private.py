"""The file operations of a private view, with the way back to the directory that it shows."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import BinaryIO

from pydantic import BaseModel

from .._base.errors import DeniedError, RequestError
from .._base.places import writing_state
from .._base.results import ToolResult
from .._commands.journal import Journal
from .._trees.changes import Change
from .._views.view import View
from .._workspace.files import Access, AnyPath, Recorder
from .files import HostFiles
from .history import HostHistory, in_a_thread

_MAX_NOTICES = 20


class PrivateFiles(HostFiles):
    def __init__(self, view: View, access: Access, journal: Journal, recorder: Recorder) -> None:
        super().__init__(access, journal.redactor, recorder, ViewHistory(view, access, journal))

    async def use_tool(self, name: str, params: BaseModel) -> ToolResult:
        with writing_state():
            return await super().use_tool(name, params)


class ViewHistory(HostHistory):
    def __init__(self, view: View, access: Access, journal: Journal) -> None:
        super().__init__(access, view.folder)
        self._view = view
        self._journal = journal

    async def changes(self, since: str | None) -> list[Change]:
        if await self._means_the_opening(since):
            return await in_a_thread(self._changes)
        return await super().changes(since)

    async def write_patch(self, output: BinaryIO, since: str | None) -> None:
        if await self._means_the_opening(since):
            await in_a_thread(lambda: self._write_patch(output))
        else:
            await super().write_patch(output, since)

    async def apply(self, paths: Sequence[AnyPath] | None) -> list[Change]:
        return await in_a_thread(lambda: self._apply(paths))

    async def apply_commits(self, branch: str, repository: str | None) -> str:
        return await in_a_thread(lambda: self._apply_commits(branch, repository))

    async def keep_view(self) -> str:
        return await in_a_thread(self._keep_view)

    async def _means_the_opening(self, since: str | None) -> bool:
        """Until someone takes a checkpoint, a view is compared with how it was opened."""
        return since is None and all(each.automatic for each in await self.checkpoints())

    def _changes(self) -> list[Change]:
        from .._views.applying import diffs

        return [diff.change for diff in diffs(self._view)]

    def _write_patch(self, output: BinaryIO) -> None:
        from .._views.applying import diffs

        with closing(diffs(self._view)) as found:
            for diff in found:
                output.writelines(diff.patch())

    def _apply(self, paths: Sequence[AnyPath] | None) -> list[Change]:
        from .._views.applying import apply
        from .._views.commits import apply_branches

        self._require_writable()
        with self._access.editing:
            outcome = apply(self._view, None if paths is None else list(named_paths(self._access.root.path, paths)))
        if paths is None:
            apply_branches(self._view)
        for path in outcome.held:
            self._journal.record("protected", path=path, action="held", set_aside=None)
        for notice in outcome.notices(self._view)[:_MAX_NOTICES]:
            self._journal.notify(notice)
        return outcome.made

    def _apply_commits(self, branch: str, repository: str | None) -> str:
        from .._views.commits import apply_commits

        self._require_writable()
        return apply_commits(self._view, branch, repository)

    def _keep_view(self) -> str:
        from .._views.applying import require_checkout

        require_checkout(self._view)
        self._view.keep()
        return self._view.id

    def _require_writable(self) -> None:
        if self._access.read_only:
            raise DeniedError("The policy has read_only = true, so nothing can be applied.", code="read_only")


def named_paths(root: str, paths: Sequence[AnyPath | Change]) -> Iterator[str]:
    """From the root, by name alone."""
    if isinstance(paths, str | os.PathLike):
        raise RequestError("`paths` is a list.")
    for given in paths:
        path = os.path.relpath(os.path.join(root, given.path if isinstance(given, Change) else given), root)
        if path.partition("/")[0] == "..":
            raise DeniedError(f"{str(given)!r} is outside the workspace. Name a path inside.", code="outside_workspace")
        yield "" if path == "." else path
