"""What the routes share."""

from typing import Annotated, Any

from fastapi import Depends, Request
from pydantic import BaseModel

from ..fleet import Fleet
from ..hosted import Hosted

SANDBOX = "/sandboxes/{sandbox_id}"


class Body(BaseModel, extra="forbid", allow_inf_nan=False):
    """An unknown key, such as `image`, is refused rather than ignored."""


def fleet_of(request: Request) -> Fleet:
    fleet: Fleet = request.app.state.fleet
    return fleet


async def _find(request: Request, sandbox_id: str) -> Hosted:
    return fleet_of(request).find(request.scope["tenant"], sandbox_id)


Owned = Annotated[Hosted, Depends(_find)]  # the only way from a route to a sandbox


def binary(media_type: str) -> dict[str, Any]:
    """For OpenAPI."""
    return {"content": {media_type: {"schema": {"type": "string", "format": "binary"}}}}
