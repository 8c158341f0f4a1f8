"""Stopping sandboxes and tenants, and setting a tenant's limits. Each is written to the log with the token's id."""

from typing import Annotated

from fastapi import APIRouter, Path, Request
from pydantic import Field

from ..problems import Refusal, invalid, log
from ..routes.common import Owned, fleet_of
from ..store.tenants import OWN_LIMITS
from ..store.tokens import TENANT_NAME
from .common import monitor_of

for_tenants_too = APIRouter(tags=["operator"])
router = APIRouter(tags=["operator"])
TenantName = Annotated[str, Path(pattern=f"^{TENANT_NAME}$")]
Limit = Annotated[int, Field(ge=0, le=1_000_000_000, strict=True)]


def _log(request: Request, action: str, tenant: str | None, **more: str) -> None:
    log.info(action, extra={"by": request.scope["caller"].token_id, "tenant": tenant, **more})


@for_tenants_too.post("/sandboxes/{sandbox_id}/stop", status_code=204)
async def stop_sandbox(request: Request, hosted: Owned) -> None:
    """End its calls and processes. Its files stay, and its next call starts it again and is told why."""
    who = "operator" if request.scope["caller"].is_admin else "tenant"
    cause = f"The {who} stopped the sandbox."
    await monitor_of(request).stop(hosted, Refusal(409, "stopped", f"{cause} Its files are kept."), cause)
    _log(request, "sandbox stopped", hosted.record.tenant, sandbox=hosted.record.id)


@router.delete("/sandboxes/{sandbox_id}", status_code=204)
async def delete_any_sandbox(request: Request, hosted: Owned) -> None:
    """End its calls, and remove it with its files."""
    await fleet_of(request).delete(hosted)
    _log(request, "sandbox deleted", hosted.record.tenant, sandbox=hosted.record.id)


@router.post("/tenants/{tenant}/stop", status_code=204)
async def stop_tenant(request: Request, tenant: TenantName) -> None:
    """Refuse all its tokens, and end its processes: here at once, and on other replicas within `check_every`."""
    records = fleet_of(request).records
    await records.run(records.tenants.set_stopped, tenant, True)
    _log(request, "tenant stopped", tenant)
    await monitor_of(request).enforce_stops()


@router.post("/tenants/{tenant}/resume", status_code=204)
async def resume_tenant(request: Request, tenant: TenantName) -> None:
    """Accept its tokens again."""
    records = fleet_of(request).records
    await records.run(records.tenants.set_stopped, tenant, False)
    _log(request, "tenant resumed", tenant)


@router.patch("/tenants/{tenant}/limits", status_code=204)
async def change_tenant_limits(request: Request, tenant: TenantName, changes: dict[str, Limit | None]) -> None:
    """Set limits whose names start with `tenant_`. With null, the server's applies again. Nothing is ended."""
    if unknown := sorted(changes.keys() - OWN_LIMITS):
        raise invalid(f"A tenant has no limit {unknown[0][:80]!r}. It has: {', '.join(OWN_LIMITS)}.")
    records = fleet_of(request).records
    await records.run(records.tenants.change_limits, tenant, changes)
    _log(request, "limits changed", tenant, reason=" ".join(f"{name}={value}" for name, value in changes.items()))
