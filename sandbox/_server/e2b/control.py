"""Making, finding, changing and ending sandboxes."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, TypeVar
from urllib.parse import parse_qsl, unquote

from fastapi import APIRouter, Query, Request, Response
from pydantic import AwareDatetime, Field

from ... import SandboxError
from ..fleet import Fleet
from ..hosted import Hosted, paused
from ..problems import Refusal, as_json, as_refusal, invalid
from ..routes.common import Owned, Table, fleet_of
from ..shaping import inherited, size_of
from ..snapshots import Filler, forking
from ..store.sandboxes import Network, Record
from ..store.snapshots import Stored
from .defaults import defaults_of
from .origins import origin_named, run_start_command, snapshots_of, take_snapshot
from .wire import Json, Message, Options, unsupported, when

router = APIRouter(tags=["e2b"])
_ONE = "/sandboxes/{sandbox_id}"
_ENVD_VERSION = "0.6.4"  # The SDKs refuse, by themselves, what only later ones have.
_START_SECONDS = 300
_EVERYTHING = "0.0.0.0/0"
_Listed = TypeVar("_Listed", Record, Stored)
Seconds = Annotated[int, Field(gt=0, lt=1 << 31)]
Rules = Annotated[list[Annotated[str, Field(max_length=300)]], Field(fail_fast=True)]
Limit = Annotated[int, Query(ge=1, le=1000)]
Next = Annotated[float | None, Query(alias="nextToken", allow_inf_nan=False)]


class AutoResume(Message):
    enabled: bool = False


class Egress(Options):
    allow_out: Rules | None = None
    deny_out: Rules | None = None
    allow_internet_access: Annotated[bool, Field(alias="allow_internet_access")] = True

    def as_network(self, has_internet: bool = True) -> Network:
        self.require_known()
        closed = [] if has_internet and self.allow_internet_access else [_EVERYTHING]
        return Network(allow=self.allow_out or [], deny=[*(self.deny_out or []), *closed])


class NetworkOptions(Egress):
    allow_public_traffic: bool | None = None
    mask_request_host: Annotated[str | None, Field(max_length=300, pattern=r"^([A-Za-z0-9.:_-]|\$\{PORT\})*$")] = None


class Create(Options):
    template: Annotated[str, Field(alias="templateID", max_length=300)] = "base"
    timeout: Seconds = 300
    metadata: Table = Field(default_factory=dict)
    env_vars: Table = Field(default_factory=dict)
    secure: bool = True  # It always is.
    allow_internet_access: Annotated[bool, Field(alias="allow_internet_access")] = True
    auto_pause: bool = False
    auto_pause_memory: bool = True
    auto_resume: AutoResume = AutoResume()
    network: NetworkOptions | None = None
    cpu_count: Annotated[int | None, Field(gt=0, lt=1 << 16)] = None
    memory_mb: Annotated[int | None, Field(alias="memoryMB", gt=0, lt=1 << 31)] = None


class Connect(Options):
    timeout: Seconds = 300
    memory: bool = True


class Timeout(Options):
    timeout: Annotated[int, Field(ge=0, lt=1 << 31)] = 300


class Pause(Options):
    memory: bool = True


class Fork(Options):
    timeout: Seconds = 300
    count: Annotated[int, Field(ge=1, le=100)] = 1


class NewSnapshot(Options):
    name: Annotated[str | None, Field(max_length=200)] = None


def _template_of(record: Record) -> str:
    return defaults_of(record).template or record.policy


def _state_of(record: Record) -> str:
    return "paused" if record.details.is_paused else "running"


def _described(fleet: Fleet, record: Record) -> Json:
    details, limits = record.details, fleet.settings.limits
    size = size_of(record, fleet.settings)
    network = details.network or Network()
    return {
        "sandboxID": record.id,
        "templateID": _template_of(record),
        "alias": _template_of(record),
        "clientID": "sandbox",
        "envdVersion": _ENVD_VERSION,
        "domain": fleet.settings.port_domain or "ports-need-a-domain.invalid",
        "startedAt": when(record.created),
        "endAt": when(record.expires),
        "expiresAt": when(record.expires + (limits.paused_lifetime if _will_pause(record) else 0)),
        "pausedRetentionSeconds": int(limits.paused_lifetime),
        "cpuCount": math.ceil(size.cpus or 1),
        "memoryMB": (size.memory or 0) >> 20,
        "diskSizeMB": size.disk >> 20,
        "state": _state_of(record),
        "metadata": details.metadata,
        "network": {
            "allowOut": network.allow,
            "denyOut": network.deny,
            "allowPublicTraffic": bool(details.public_ports),
        },
        "lifecycle": {
            "autoResume": details.resumes_on_use,
            "onTimeout": "pause" if details.pauses_at_expiry else "kill",
        },
    }


def _will_pause(record: Record) -> bool:
    return record.details.pauses_at_expiry and not record.details.is_paused


async def _with_tokens(request: Request, hosted: Hosted) -> Json:
    fleet = fleet_of(request)
    token = await fleet.records.run(fleet.records.signing.token, request.scope["caller"], hosted.record.id)
    return _described(fleet, hosted.record) | {"envdAccessToken": token, "trafficAccessToken": token}


def _page(
    items: Sequence[_Listed], describe: Callable[[_Listed], Json], after: float | None, limit: int, order: str
) -> Response:
    """A page goes on from a time and not from a count, so that deleting what was listed makes it skip nothing."""
    sign = 1 if order == "asc" else -1
    rest = [each for each in items if after is None or sign * each.created > sign * after]
    rest.sort(key=lambda each: sign * each.created)
    response = as_json([describe(each) for each in rest[:limit]])
    if len(rest) > limit:
        response.headers["x-next-token"] = repr(rest[limit - 1].created)
    return response


async def _create(request: Request, policy: str, timeout: float, fill: Filler | None, details: dict[str, Any]) -> Json:
    """The sandbox runs when this returns. The time that its start took counts against no timeout."""
    fleet = fleet_of(request)
    with_start = max(timeout, min(timeout + _START_SECONDS, fleet.settings.limits.lifetime))
    hosted = await fleet.create(request.scope["tenant"], policy, with_start, fill, **details)
    try:
        async with hosted.call() as box:
            await box.warm_up()
        await run_start_command(hosted)
        await hosted.change(expires=min(time.time() + timeout, hosted.deadline))
        return await _with_tokens(request, hosted)
    except BaseException:
        with suppress(SandboxError, Refusal):  # The client never learns its id.
            await fleet.delete(hosted)
        raise


@router.post("/sandboxes", status_code=201, include_in_schema=False)
@router.post("/v2/sandboxes", status_code=201)
async def e2b_create(request: Request, wanted: Create) -> Response:
    """A template is a policy that the operator offers, or a template or a snapshot of the tenant's."""
    wanted.require_known()
    fleet = fleet_of(request)
    origin = await origin_named(fleet, request.scope["tenant"], wanted.template)
    if wanted.auto_resume.enabled and not wanted.auto_pause_memory:
        raise invalid("A sandbox that pauses without its memory cannot resume by itself. Leave out one of the two.")
    network = wanted.network or NetworkOptions()
    is_public = network.allow_public_traffic
    if is_public is None:  # At E2B that means public, and here too if the operator allows it.
        is_public = "public-ports" in fleet.settings.allowed
    details = {
        "env": origin.env | wanted.env_vars,
        "metadata": wanted.metadata,
        "stays_open": True,
        "pauses_at_expiry": wanted.auto_pause,
        "expiry_keeps_memory": wanted.auto_pause_memory,
        "resumes_on_use": wanted.auto_resume.enabled,
        "network": network.as_network(wanted.allow_internet_access),
        "public_ports": is_public,
        "cpus": wanted.cpu_count or origin.cpus,
        "memory": wanted.memory_mb << 20 if wanted.memory_mb else origin.memory,
        "of_fronts": origin.defaults.model_copy(update={"host_mask": network.mask_request_host}).as_details(),
    }
    return as_json(await _create(request, origin.policy, wanted.timeout, origin.fill, details), 201)


@router.get("/v2/sandboxes")
async def e2b_list(
    request: Request,
    metadata: str = "",
    state: str = "running,paused",
    template: str | None = None,
    order: Literal["asc", "desc"] = "desc",
    started_after: Annotated[AwareDatetime | None, Query(alias="startedAfter")] = None,
    after: Next = None,
    limit: Limit = 100,
) -> Response:
    """The tenant's sandboxes."""
    fleet = fleet_of(request)
    labels = {(unquote(key), unquote(value)) for key, value in parse_qsl(metadata, True)}
    states = ",".join(request.query_params.getlist("state") or [state]).split(",")

    def is_wanted(record: Record) -> bool:
        return (
            (record.expires > time.time() or _will_pause(record))
            and _state_of(record) in states
            and labels <= record.details.metadata.items()
            and template in (None, _template_of(record))
            and (started_after is None or datetime.fromtimestamp(record.created, UTC) >= started_after)
        )

    found = [each for each in await fleet.of(request.scope["tenant"]) if is_wanted(each)]
    return _page(found, lambda each: _described(fleet, each), after, limit, order)


@router.get(_ONE)
async def e2b_inspect(request: Request, hosted: Owned) -> Response:
    """One sandbox."""
    return as_json(await _with_tokens(request, hosted))


@router.delete(_ONE, status_code=204)
async def e2b_kill(request: Request, hosted: Owned) -> None:
    """Delete it."""
    await fleet_of(request).delete(hosted)


@router.post(f"{_ONE}/connect", include_in_schema=False)
@router.post(f"/v2{_ONE}/connect")
async def e2b_connect(request: Request, hosted: Owned, wanted: Connect) -> Response:
    """Resumes one that is paused. The life of one that runs is never shortened, nor taken past the limit."""
    wanted.require_known()
    if not wanted.memory:
        raise unsupported("dropping the memory at a resume", "Pause with keep_memory=False.")
    await hosted.resume(wanted.timeout)
    await run_start_command(hosted)
    return as_json(await _with_tokens(request, hosted))


@router.post(f"{_ONE}/timeout", status_code=204)
async def e2b_set_timeout(hosted: Owned, wanted: Timeout) -> None:
    """Seconds from now. With 0 it expires at once."""
    wanted.require_known()
    if hosted.record.details.is_paused:
        raise paused()
    await hosted.change(expires=hosted.expiry(wanted.timeout))


@router.post(f"{_ONE}/pause", status_code=204)
async def e2b_pause(hosted: Owned, wanted: Pause | None = None) -> None:
    """Freezes its processes. With `memory` false they are ended, and only the disk is kept."""
    wanted = wanted or Pause()
    wanted.require_known()
    if hosted.record.details.is_paused:
        raise paused()
    await hosted.pause(keep_memory=wanted.memory)


@router.put(f"{_ONE}/network", status_code=204)
async def e2b_set_network(hosted: Owned, wanted: Egress) -> None:
    """Replaces the sandbox's own rules, at once. They can only narrow what its policy allows."""
    await hosted.change(network=wanted.as_network())


@router.get(f"{_ONE}/metrics")
async def e2b_metrics(request: Request, hosted: Owned, start: int | None = None, end: int | None = None) -> Response:
    """The readings of the last minutes, between two times in seconds."""
    fleet = fleet_of(request)
    size = size_of(hosted.record, fleet.settings)
    readings = await fleet.records.run(fleet.records.usage.history, hosted.record.id)
    is_unmeasured = readings and all(each.memory is None for each in readings)
    if is_unmeasured and hosted.box and hosted.box.policy.backend != "docker":  # That one soon has figures.
        raise unsupported("metrics on this sandbox's backend", "On Kubernetes they need metrics-server.")
    metrics = [
        {
            "timestamp": when(each.time),
            "timestampUnix": int(each.time),
            "cpuCount": math.ceil(size.cpus or 1),
            "cpuUsedPct": round(100 * each.cpu / (size.cpus or 1), 2),
            "memUsed": each.memory,
            "memTotal": size.memory or 0,
            "memCache": 0,  # The SDKs require it. It is not measured, and `memUsed` leaves it out.
            "diskUsed": each.disk or 0,
            "diskTotal": size.disk,
        }
        for each in readings
        if each.cpu is not None and each.memory is not None
        if (start is None or int(each.time) >= start) and (end is None or int(each.time) <= end)
    ]
    return as_json(metrics)


@router.post(f"{_ONE}/fork", status_code=201)
async def e2b_fork(request: Request, hosted: Owned, wanted: Fork) -> Response:
    """Of its disk and its settings, without its processes. Each fork succeeds or fails by itself."""
    wanted.require_known()
    record = hosted.record
    made: list[Json] = []
    async with forking(fleet_of(request), hosted) as fill:
        for _ in range(wanted.count):
            details = inherited(record) | {"of_fronts": defaults_of(record).for_a_copy().as_details()}
            try:
                made.append({"sandbox": await _create(request, record.policy, wanted.timeout, fill, details)})
            except (SandboxError, Refusal) as error:
                refusal = as_refusal(error)
                made.append({"error": {"code": refusal.status_code, "message": refusal.detail}})
    return as_json(made, 201)


def _snapshot(stored: Stored) -> Json:
    return {"snapshotID": stored.id, "names": [stored.label] if stored.label else []}


@router.post(f"{_ONE}/snapshots", status_code=201)
async def e2b_take_snapshot(request: Request, hosted: Owned, wanted: NewSnapshot | None = None) -> Response:
    """Of its disk, its variables and its size. Its id or its name then serves as a template."""
    wanted = wanted or NewSnapshot()
    wanted.require_known()
    return as_json(_snapshot(await take_snapshot(fleet_of(request), hosted, wanted.name or "")), 201)


@router.get("/snapshots")
async def e2b_list_snapshots(
    request: Request,
    sandbox: Annotated[str | None, Query(alias="sandboxID")] = None,
    name: str | None = None,
    after: Next = None,
    limit: Limit = 100,
) -> Response:
    """The tenant's, the oldest first."""
    stored = await snapshots_of(fleet_of(request), request.scope["tenant"])
    found = [each for each in stored if sandbox in (None, each.sandbox) and name in (None, each.id, each.label)]
    return _page(found, _snapshot, after, limit, "asc")
