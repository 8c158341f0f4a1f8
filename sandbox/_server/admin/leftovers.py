"""The operator's routes for workspaces, containers and images that no record names."""

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from .. import orphans
from ..routes.common import fleet_of

router = APIRouter(tags=["operator"])


class OrphanInfo(BaseModel):
    id: str
    parts: list[str] = Field(description="Of 'workspace', 'container' and 'image'")
    is_ours: bool = Field(description="If not, it may be another server's on the same engine")


@router.get("/orphans")
async def list_orphans(request: Request) -> list[OrphanInfo]:
    """What is newer than a restored back-up is here. Nothing removes it unasked."""
    return [OrphanInfo(**each._asdict()) for each in await orphans.find(fleet_of(request))]


@router.delete("/orphans/{orphan_id}", status_code=204)
async def delete_orphan(request: Request, orphan_id: str, force: bool = False) -> None:
    """Remove all its parts. One that is not this server's needs `force`."""
    await orphans.remove(fleet_of(request), orphan_id, even_if_not_ours=force)
