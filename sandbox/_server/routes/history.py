"""Checkpoints, changes and rollback."""

from typing import Annotated, BinaryIO

import anyio.from_thread
from fastapi import APIRouter, Query, Response
from pydantic import Field

from ... import Change, Checkpoint, Sandbox
from ..streaming import download
from .common import SANDBOX, Body, Owned, binary

router = APIRouter(prefix=SANDBOX, tags=["history"])
_DIFF, _WHICH = "text/x-diff", "A checkpoint's id; the latest if unset"
Since = Annotated[str | None, Query(description=_WHICH)]


class NewCheckpoint(Body):
    label: str = ""
    include_ignored: bool = False


class Rollback(Body):
    to: str | None = Field(default=None, description=_WHICH)


@router.post("/checkpoints", status_code=201)
async def take_checkpoint(hosted: Owned, wanted: NewCheckpoint | None = None) -> Checkpoint:
    """Record the workspace as it is."""
    wanted = wanted or NewCheckpoint()
    async with hosted.call() as box:
        await hosted.require_room(0)
        return await box.checkpoint(wanted.label, include_ignored=wanted.include_ignored)


@router.get("/checkpoints")
async def list_checkpoints(hosted: Owned) -> list[Checkpoint]:
    """Oldest first."""
    async with hosted.call() as box:
        return await box.checkpoints()


@router.delete("/checkpoints")
async def prune_checkpoints(hosted: Owned, keep: Annotated[int, Query(ge=0, le=1_000_000)]) -> list[Checkpoint]:
    """Drop all but the newest `keep`. Answers with the dropped ones."""
    async with hosted.call() as box:
        return await box.prune_checkpoints(keep)


@router.get("/changes")
async def list_changes(hosted: Owned, since: Since = None) -> list[Change]:
    """What differs from a checkpoint."""
    async with hosted.call() as box:
        return await box.changes(since)


@router.get("/diff", response_class=Response, responses={200: binary(_DIFF)})
async def download_diff(hosted: Owned, since: Since = None) -> Response:
    """The changes as a patch for `git apply`."""

    def fill(box: Sandbox, output: BinaryIO) -> None:
        anyio.from_thread.run(box.write_patch, output, since)

    return download(hosted, _DIFF, fill)


@router.post("/rollback")
async def roll_back(hosted: Owned, wanted: Rollback | None = None) -> Checkpoint:
    """Put the workspace back. Answers with a checkpoint of what was replaced."""
    async with hosted.call() as box:
        return await box.rollback(wanted.to if wanted else None)
