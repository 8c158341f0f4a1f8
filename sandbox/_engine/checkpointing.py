"""The checkpoints that a policy asks for: one at opening, and further ones while the sandbox is open."""

from functools import partial
from typing import TYPE_CHECKING

import anyio
import anyio.to_thread

from .._base.errors import BackendError, SandboxError
from .._commands.journal import Journal
from .._workspace.files import Access

if TYPE_CHECKING:
    from .._checkpoints.history import History

INTERVAL_SECONDS = 300.0


async def checkpoint_at_opening(access: Access, keep: int) -> "History":
    """Nothing runs without it, since the person relies on being able to go back."""

    def take() -> "History":
        from .._checkpoints.history import History

        history = History(access)
        history.checkpoint_for_policy(keep, is_opening=True)
        return history

    try:
        return await anyio.to_thread.run_sync(take)
    except (SandboxError, OSError) as error:
        raise BackendError(
            f"No checkpoint could be taken, so nothing was run. {error} To run without one, set checkpoints = 0."
        ) from None


async def keep_checkpointing(history: "History", keep: int, journal: Journal) -> None:
    """A session can last for hours, and the work of those hours is in no checkpoint of its opening."""
    while True:
        await anyio.sleep(INTERVAL_SECONDS)
        try:
            await anyio.to_thread.run_sync(partial(history.checkpoint_for_policy, keep, is_opening=False))
        except (SandboxError, OSError) as error:
            journal.notify(f"No checkpoint could be taken of the latest work. {error}")
