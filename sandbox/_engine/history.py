"""The history of a workspace that this process can open. The work blocks, so it is done in a thread."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, TypeVar

import anyio.to_thread

from .._base.concurrency import shielded_in_a_thread
from .._base.errors import file_error
from .._checkpoints.types import Checkpoint
from .._trees.changes import Change
from .._workspace.files import Access
from .interface import History

if TYPE_CHECKING:
    from .._checkpoints.history import History as Checkpoints
    from .._trees.visits import VisitCache

_T = TypeVar("_T")


async def in_a_thread(work: Callable[[], _T]) -> _T:
    try:
        return await anyio.to_thread.run_sync(work)
    except OSError as error:  # With no descriptors left, even an import fails.
        raise file_error(str(error.filename or "."), error.errno) from None


class HostHistory(History):
    def __init__(self, access: Access, stores: Path | None) -> None:
        self._access = access
        self._stores = stores
        self._visits: VisitCache | None = None

    @cached_property
    def saved(self) -> "Checkpoints":
        """Its first use blocks too, so each method below reaches it from the thread."""
        from .._checkpoints.history import History as Checkpoints
        from .._trees.visits import VisitCache

        self._visits = VisitCache(self._access.root)
        return Checkpoints(self._access, self._stores, self._visits)

    async def aclose(self) -> None:
        if self._visits:
            await shielded_in_a_thread(self._visits.close)

    async def checkpoint(self, label: str, include_ignored: bool) -> Checkpoint:
        return await in_a_thread(lambda: self.saved.checkpoint(label, include_ignored=include_ignored))

    async def checkpoints(self) -> list[Checkpoint]:
        return await in_a_thread(lambda: self.saved.list())

    async def prune_checkpoints(self, keep: int) -> list[Checkpoint]:
        return await in_a_thread(lambda: self.saved.prune(keep))

    async def changes(self, since: str | None) -> list[Change]:
        return await in_a_thread(lambda: self.saved.changes(since))

    async def write_patch(self, output: BinaryIO, since: str | None) -> None:
        await in_a_thread(lambda: self.saved.write_patch(output, since))

    async def rollback(self, to: str | None) -> Checkpoint:
        return await in_a_thread(lambda: self.saved.rollback(to))
