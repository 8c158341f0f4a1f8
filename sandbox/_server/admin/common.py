"""What the operator's routes share."""

from datetime import UTC, datetime
from typing import Annotated

from fastapi import Depends, Query, Request

from ..store.tokens import TENANT_NAME
from .monitor import Monitor


async def _whose(
    request: Request,
    tenant: Annotated[str | None, Query(pattern=f"^{TENANT_NAME}$", description="For the operator: only this")] = None,
) -> str | None:
    caller = request.scope["caller"]
    return tenant if caller.is_admin else caller.tenant


Whose = Annotated[str | None, Depends(_whose)]  # the tenant to which a report is narrowed; None is all


def monitor_of(request: Request) -> Monitor:
    monitor: Monitor = request.app.state.monitor
    return monitor


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
