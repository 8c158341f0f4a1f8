"""Making, listing and deleting sandboxes."""

from datetime import UTC, datetime
from typing import Literal

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from ... import Enforcement
from ..hosted import Hosted
from .common import SANDBOX, Body, Owned, fleet_of

router = APIRouter(tags=["sandboxes"])


class NewSandbox(Body):
    policy: str | None = Field(None, max_length=64, description="One of /v1/policies; the first if unset")
    lifetime: float | None = Field(None, gt=0, description="Seconds until it is deleted; the server's limit if unset")


class SandboxInfo(BaseModel):
    id: str
    policy: str
    state: Literal["open", "idle"] = Field(description="An idle sandbox has files but no container")
    created: datetime
    expires: datetime
    workspace: str = Field(description="The directory that commands start in")
    size: int | None = Field(description="Bytes on disk with its checkpoints, as last measured")
    enforcement: Enforcement | None = Field(description="What holds for its commands; known while it is open")


def _info(hosted: Hosted) -> SandboxInfo:
    record = hosted.record
    return SandboxInfo(
        id=record.id,
        policy=record.policy,
        state="open" if hosted.box else "idle",
        created=datetime.fromtimestamp(record.created, UTC),
        expires=datetime.fromtimestamp(record.expires, UTC),
        workspace=str(hosted.directory),
        size=hosted.size,
        enforcement=hosted.box.enforcement if hosted.box else None,
    )


@router.get("/policies")
async def list_policies(request: Request) -> list[str]:
    """The names that a new sandbox may choose from. The first is the default."""
    return list(fleet_of(request).settings.policies)


@router.post("/sandboxes", status_code=201)
async def create_sandbox(request: Request, wanted: NewSandbox | None = None) -> SandboxInfo:
    """Make an empty workspace. Its container starts with the first command."""
    wanted = wanted or NewSandbox(policy=None, lifetime=None)
    return _info(fleet_of(request).create(request.scope["tenant"], wanted.policy, wanted.lifetime))


@router.get("/sandboxes")
async def list_sandboxes(request: Request) -> list[SandboxInfo]:
    """The sandboxes of the token's tenant, oldest first."""
    return [_info(hosted) for hosted in fleet_of(request).of(request.scope["tenant"])]


@router.get(SANDBOX)
async def inspect_sandbox(hosted: Owned) -> SandboxInfo:
    """This does not count as use."""
    return _info(hosted)


@router.delete(SANDBOX, status_code=204)
async def delete_sandbox(request: Request, hosted: Owned) -> None:
    """End its calls, and remove its container, files and checkpoints."""
    await fleet_of(request).delete(hosted)
