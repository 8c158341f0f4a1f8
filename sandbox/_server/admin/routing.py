"""Where the operator's routes are, and which of them a tenant has too."""

from fastapi import FastAPI, Request
from pydantic import BaseModel

from ..roles import ADMIN_PREFIX, TENANT_PREFIX
from . import actions, billing, console, leftovers, reports


def add_routes(app: FastAPI) -> None:
    for router in (reports.router, billing.router, actions.for_tenants_too):
        app.include_router(router, prefix=ADMIN_PREFIX)
        app.include_router(router, prefix=TENANT_PREFIX, generate_unique_id_function=lambda route: f"own_{route.name}")
    app.include_router(actions.router, prefix=ADMIN_PREFIX)
    app.include_router(leftovers.router, prefix=ADMIN_PREFIX)
    app.include_router(console.router)
    app.add_api_route("/v1/whoami", describe_token, tags=["operations"])


class Identity(BaseModel):
    is_admin: bool
    tenant: str | None


async def describe_token(request: Request) -> Identity:
    """Whose it is."""
    caller = request.scope["caller"]
    return Identity(is_admin=caller.is_admin, tenant=None if caller.is_admin else caller.tenant)
