"""A tenant's snapshots."""

from datetime import datetime
from typing import Annotated

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from ..snapshots import remove, take
from ..store.snapshots import Stored
from .common import SANDBOX, Body, Owned, fleet_of, require_tenant

router = APIRouter(tags=["snapshots"])


class NewSnapshot(Body):
    label: Annotated[str, Field(max_length=200)] = ""


class SnapshotInfo(BaseModel):
    id: str
    created: datetime
    label: str
    policy: str
    sandbox: str = Field(description="Of which it was taken")
    size: int = Field(description="Bytes, compressed")


def _info(snapshot: Stored) -> SnapshotInfo:
    return SnapshotInfo.model_validate(snapshot._asdict())


@router.post(f"{SANDBOX}/snapshots", status_code=201)
async def take_snapshot(request: Request, hosted: Owned, wanted: NewSnapshot | None = None) -> SnapshotInfo:
    """Save the workspace, without hidden paths. It outlasts the sandbox."""
    require_tenant(request)
    return _info(await take(fleet_of(request), hosted, wanted.label if wanted else ""))


@router.get("/snapshots")
async def list_snapshots(request: Request) -> list[SnapshotInfo]:
    """Oldest first."""
    records = fleet_of(request).records
    return list(map(_info, await records.run(records.snapshots.of, request.scope["tenant"])))


@router.delete("/snapshots/{snapshot_id}", status_code=204)
async def delete_snapshot(request: Request, snapshot_id: str) -> None:
    """The sandboxes that started from it are not touched."""
    await remove(fleet_of(request), request.scope["tenant"], snapshot_id)
