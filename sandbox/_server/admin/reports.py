"""Sandboxes, tenants, load and events, as the database has them. Any replica gives the same answers."""

import time
from collections import Counter
from datetime import datetime
from typing import Annotated, Literal

from anyio.to_thread import run_sync
from fastapi import APIRouter, Query, Request
from pydantic import BaseModel, Field

from ..problems import gone
from ..routes.common import fleet_of
from ..settings import Settings
from ..shaping import size_of
from ..store.accounting import Mark
from ..store.events import Kind
from ..store.sandboxes import Record
from ..store.tenants import OWN_LIMITS
from ..store.usage import Reading, short_metadata
from .common import Whose, moment

router = APIRouter(tags=["operator"])
State = Literal["running", "paused", "idle"]
_TREND_SECONDS, _TREND_READINGS = 100, 20
_LOAD_PERIOD = 15


class SandboxReport(BaseModel):
    id: str
    tenant: str
    policy: str
    state: State = Field(description="An idle sandbox has files but no processes")
    created: datetime
    expires: datetime
    measured: datetime
    cpu: float | None = Field(description="Cores in use. Unset unless it runs in a container, as is `memory`")
    memory: int | None
    disk: int | None
    cpu_limit: float | None
    memory_limit: int | None
    disk_limit: int
    cpu_trend: list[float] = Field(description="Its latest readings, oldest first")
    metadata: dict[str, str] = Field(description="As much as fits in 1,024 characters")


class ReadingReport(BaseModel):
    time: datetime
    cpu: float | None
    memory: int | None
    disk: int | None


class TenantReport(BaseModel):
    name: str
    created: datetime
    stopped: datetime | None
    tokens: int
    sandboxes: int
    running: int
    cpu: float
    memory: int
    disk: int
    limits: dict[str, int] = Field(description="Those in force")
    own_limits: dict[str, int] = Field(description="Those that were set for this tenant")


class LoadReport(BaseModel):
    time: datetime
    running: float
    cpu: float
    memory: float


class EventReport(BaseModel):
    time: datetime
    kind: Kind
    tenant: str = Field(description="Empty for the server's own")
    sandbox: str | None
    code: str
    message: str
    detail: str | None = Field(description="Only the operator gets it")
    request: str | None
    count: int


def _state(record: Record) -> State:
    if record.details.is_paused:
        return "paused"
    return "running" if record.details.is_open else "idle"


def _sandbox_report(record: Record, mark: Mark, recent: list[Reading], settings: Settings) -> SandboxReport:
    size = size_of(record, settings)
    is_open = record.details.is_open  # The record knows of a stop before the next reading does.
    return SandboxReport(
        id=record.id,
        tenant=record.tenant,
        policy=record.policy,
        state=_state(record),
        created=moment(record.created),
        expires=moment(record.expires),
        measured=moment(mark.time),
        cpu=mark.cpu if is_open else None,
        memory=mark.memory if is_open else None,
        disk=mark.disk,
        cpu_limit=size.cpus,
        memory_limit=size.memory,
        disk_limit=size.disk,
        cpu_trend=[round(each.cpu, 3) for each in recent[-_TREND_READINGS:] if each.cpu is not None],
        metadata=short_metadata(record.details.metadata),
    )


@router.get("/sandboxes")
async def report_sandboxes(request: Request, tenant: Whose) -> list[SandboxReport]:
    """With their processor, memory and disk, oldest first."""
    usage, settings = fleet_of(request).records.usage, fleet_of(request).settings

    def report() -> list[SandboxReport]:
        recent = usage.histories(tenant, _TREND_SECONDS)
        return [
            _sandbox_report(record, mark, recent.get(record.id, []), settings)
            for record, mark in usage.sandboxes(tenant)
        ]

    return await run_sync(report)


@router.get("/sandboxes/{sandbox_id}/readings")
async def report_readings(request: Request, tenant: Whose, sandbox_id: str) -> list[ReadingReport]:
    """Those of the last 15 minutes, oldest first."""
    usage = fleet_of(request).records.usage
    owner = await run_sync(usage.tenant_of, sandbox_id)
    if owner is None or tenant not in (None, owner):
        raise gone()
    history = await run_sync(usage.history, sandbox_id)
    return [ReadingReport.model_validate(each._asdict()) for each in history]


@router.get("/tenants")
async def report_tenants(request: Request, tenant: Whose) -> list[TenantReport]:
    """With their limits, and what their sandboxes use now."""
    fleet = fleet_of(request)
    sums: dict[str, Counter[str]] = {}
    for record, mark in await run_sync(fleet.records.usage.sandboxes, tenant):
        report = _sandbox_report(record, mark, [], fleet.settings)
        amounts = report.model_dump(include={"cpu", "memory", "disk"}, exclude_none=True)
        sums.setdefault(record.tenant, Counter()).update(amounts, sandboxes=1, running=int(report.state == "running"))
    of_the_server = fleet.settings.limits.model_dump(include=set(OWN_LIMITS))
    return [
        TenantReport(
            name=each.name,
            created=moment(each.created),
            stopped=None if each.stopped is None else moment(each.stopped),
            tokens=each.tokens,
            limits=of_the_server | each.limits,
            own_limits=each.limits,
            **{
                name: sums.get(each.name, Counter())[name] for name in ("sandboxes", "running", "cpu", "memory", "disk")
            },
        )
        for each in await run_sync(fleet.records.tenants.all)
        if tenant in (None, each.name)
    ]


@router.get("/load")
async def report_load(request: Request, tenant: Whose) -> list[LoadReport]:
    """Running sandboxes, cores and memory over the last 15 minutes, as averages of 15 seconds."""
    fleet = fleet_of(request)
    # The latest period is whole only once every replica has had a round after its end.
    until = time.time() - 2 * fleet.settings.limits.check_every
    load = await run_sync(fleet.records.usage.load, tenant, until, _LOAD_PERIOD)
    return [LoadReport.model_validate(each._asdict()) for each in load]


@router.get("/events")
async def report_events(
    request: Request, tenant: Whose, kind: Kind | None = None, limit: Annotated[int, Query(ge=1, le=1000)] = 200
) -> list[EventReport]:
    """Denials and failures of the last week, newest first."""
    hidden = {} if request.scope["caller"].is_admin else {"detail": None}
    events = await run_sync(fleet_of(request).records.events.recent, tenant, kind, limit)
    return [EventReport.model_validate(each.model_dump() | hidden) for each in events]
