"""What the routes share."""

from typing import Annotated, Any

from fastapi import Depends, Request
from pydantic import AfterValidator, BaseModel, Field
from starlette.requests import HTTPConnection

from ..fleet import Fleet
from ..hosted import Hosted
from ..problems import gone, needs_the_tenant

SANDBOX = "/sandboxes/{sandbox_id}"
_MAX_TABLE = 64 << 10


class Body(BaseModel, extra="forbid", allow_inf_nan=False):
    """An unknown key, such as `image`, is refused rather than ignored."""


def _storable(table: dict[str, str]) -> dict[str, str]:
    if len(text := "".join((*table, *table.values())).encode()) > _MAX_TABLE:
        raise ValueError(f"it is over {_MAX_TABLE >> 10} KiB")
    if b"\0" in text or any(not name or "=" in name for name in table):
        raise ValueError("it has a NUL character, or a name that is empty or has '='")
    return table


Table = Annotated[dict[str, str], AfterValidator(_storable)]
Size = tuple[Annotated[int, Field(gt=0, lt=1 << 16)], Annotated[int, Field(gt=0, lt=1 << 16)]]


class Launch(Body):
    cwd: str | None = None
    env: dict[str, str] | None = None
    user: str | None = Field(None, description="USER or USER:GROUP of a machine, by name or number")


Command = Annotated[
    str | Annotated[list[str], Field(fail_fast=True)],
    Field(description="A string goes to the shell; a list is an argv"),
]


def fleet_of(request: HTTPConnection) -> Fleet:
    fleet: Fleet = request.app.state.fleet
    return fleet


async def _found(connection: HTTPConnection, sandbox_id: str) -> Hosted:
    hosted: Hosted | None = connection.scope.get("hosted")
    if hosted is None or hosted.record.id != sandbox_id:
        raise gone()
    return hosted


Owned = Annotated[Hosted, Depends(_found)]  # the only way from a route to a sandbox; the gate has checked it


def require_tenant(request: Request) -> None:
    if request.scope["caller"].sandbox:
        raise needs_the_tenant()


def binary(media_type: str) -> dict[str, Any]:
    """For OpenAPI."""
    return {"content": {media_type: {"schema": {"type": "string", "format": "binary"}}}}
