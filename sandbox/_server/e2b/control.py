"""Making, finding and ending sandboxes. A template is a policy that the operator offers, or a snapshot."""

import time
from datetime import UTC, datetime
from typing import Annotated, Any, Literal
from urllib.parse import parse_qsl, unquote

from fastapi import APIRouter, Query, Request, Response
from pydantic import AwareDatetime, Field

from ... import SandboxError
from ..._base.text import suggestion
from ..fleet import Fleet
from ..hosted import Hosted, paused
from ..problems import Refusal, as_json, as_refusal
from ..routes.common import Owned, Table, fleet_of
from ..snapshots import filler_of, forking, take
from ..store.sandboxes import Record
from ..store.snapshots import Stored
from .wire import Json, Message, unsupported

router = APIRouter(tags=["e2b"])
_ONE = "/sandboxes/{sandbox_id}"
_ENVD_VERSION = "0.5.7"  # the SDKs refuse, by themselves, what only later ones have
_KEPT = ("env", "metadata", "stays_open", "pauses_at_expiry", "resumes_on_use")
Seconds = Annotated[int, Field(gt=0, lt=1 << 31)]
Limit = Annotated[int, Query(ge=1, le=1000)]
Next = Annotated[int, Query(alias="nextToken", ge=0)]


class AutoResume(Message):
    enabled: bool = False


class Options(Message, extra="allow"):
    """What is not named here is refused if it asks for anything."""

    def require_known(self) -> None:
        for name, value in (self.model_extra or {}).items():
            if value:
                raise unsupported(repr(name[:100].encode(errors="replace").decode()), "The template's policy decides.")


class Create(Options):
    template: Annotated[str, Field(alias="templateID", max_length=200)] = "base"
    timeout: Seconds = 300
    metadata: Table = Field(default_factory=dict)
    env_vars: Table = Field(default_factory=dict)
    secure: bool = True  # it always is
    allow_internet_access: Annotated[bool, Field(alias="allow_internet_access")] = True
    auto_pause: bool = False
    auto_resume: AutoResume = AutoResume()
    network: dict[str, Any] | None = None


class Timeout(Options):
    timeout: Seconds = 300


class Fork(Timeout):
    count: Annotated[int, Field(ge=1, le=100)] = 1


class NewSnapshot(Options):
    name: Annotated[str | None, Field(max_length=200)] = None


def _when(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).isoformat()


def _described(fleet: Fleet, record: Record) -> Json:
    limits = (policy := fleet.settings.policies.get(record.policy)) and policy.limits
    return {
        "sandboxID": record.id,
        "templateID": record.policy,
        "alias": record.policy,
        "clientID": "sandbox",
        "envdVersion": _ENVD_VERSION,
        "domain": fleet.settings.port_domain or "ports-need-a-domain.invalid",
        "startedAt": _when(record.created),
        "endAt": _when(record.expires),
        "expiresAt": _when(record.created + fleet.settings.limits.lifetime),
        "pausedRetentionSeconds": int(fleet.settings.limits.lifetime),
        "cpuCount": max(int((limits and limits.cpus) or 1), 1),
        "memoryMB": ((limits and limits.memory) or 0) >> 20,
        "diskSizeMB": fleet.settings.limits.workspace >> 20,
        "state": "paused" if record.details.is_paused else "running",
        "metadata": record.details.metadata,
    }


async def _with_tokens(request: Request, hosted: Hosted) -> Json:
    fleet = fleet_of(request)
    token = await fleet.records.run(fleet.records.tokens.for_sandbox, request.scope["caller"], hosted.record.id)
    return _described(fleet, hosted.record) | {"envdAccessToken": token, "trafficAccessToken": token}


def _page(items: list[Json], start: int, limit: int) -> Response:
    response = as_json(items[start : start + limit])
    if items[start + limit :]:
        response.headers["x-next-token"] = str(start + limit)
    return response


async def _snapshot_named(request: Request, name: str) -> Stored | None:
    records = fleet_of(request).records
    stored = await records.run(records.snapshots.of, request.scope["tenant"])
    return next((each for each in reversed(stored) if name and name in (each.id, each.label)), None)


@router.post("/sandboxes", status_code=201, include_in_schema=False)
@router.post("/v2/sandboxes", status_code=201)
async def e2b_create(request: Request, wanted: Create) -> Response:
    """The template `base` is the default policy, unless one has that name."""
    wanted.require_known()
    fleet, name, fill = fleet_of(request), wanted.template, None
    offered = list(fleet.settings.policies)
    if name not in offered and (snapshot := await _snapshot_named(request, name)):
        name, fill = snapshot.policy, filler_of(fleet, snapshot)
    elif name == "base" and name not in offered:
        name = offered[0]
    if name not in offered:
        raise Refusal(404, "unknown_policy", f"No template is named {name!r}; {suggestion(name, offered)}")
    if {key: value for key, value in (wanted.network or {}).items() if value}:
        raise unsupported("network settings", "The template's policy decides, and ports always need the token.")
    if not wanted.allow_internet_access and fleet.settings.policies[name].network != "none":
        raise unsupported("closing one sandbox's network", "Choose a template whose policy has none.")
    details = dict(
        zip(_KEPT, (wanted.env_vars, wanted.metadata, True, wanted.auto_pause, wanted.auto_resume.enabled), strict=True)
    )
    hosted = await fleet.create(request.scope["tenant"], name, wanted.timeout, fill, **details)
    return as_json(await _with_tokens(request, hosted), 201)


@router.get("/v2/sandboxes")
async def e2b_list(
    request: Request,
    metadata: str = "",
    state: str = "running,paused",
    template: str | None = None,
    order: Literal["asc", "desc"] = "desc",
    started_after: Annotated[AwareDatetime | None, Query(alias="startedAfter")] = None,
    start: Next = 0,
    limit: Limit = 100,
) -> Response:
    """The tenant's sandboxes."""
    fleet, wanted = fleet_of(request), {(unquote(key), unquote(value)) for key, value in parse_qsl(metadata, True)}
    states = ",".join(request.query_params.getlist("state") or [state]).split(",")
    found = [
        _described(fleet, each)
        for each in await fleet.of(request.scope["tenant"])
        if wanted <= each.details.metadata.items() and template in (None, each.policy)
        if (each.expires > time.time() or each.details.pauses_at_expiry)
        if started_after is None or each.created >= started_after.timestamp()
    ]
    return _page([each for each in found if each["state"] in states][:: 1 if order == "asc" else -1], start, limit)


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
async def e2b_connect(request: Request, hosted: Owned, wanted: Timeout) -> Response:
    """Resumes one that is paused. The life of one that runs is never shortened, nor taken past the limit."""
    wanted.require_known()
    record = hosted.record
    expires = min(time.time() + wanted.timeout, record.created + fleet_of(request).settings.limits.lifetime)
    await hosted.change(is_paused=False, expires=expires if record.details.is_paused else max(expires, record.expires))
    return as_json(await _with_tokens(request, hosted))


@router.post(f"{_ONE}/timeout", status_code=204)
async def e2b_set_timeout(hosted: Owned, wanted: Timeout) -> None:
    """Seconds from now."""
    wanted.require_known()
    if hosted.record.details.is_paused:
        raise paused()
    await hosted.change(expires=hosted.expiry(wanted.timeout))


@router.post(f"{_ONE}/pause", status_code=204)
async def e2b_pause(hosted: Owned, wanted: Options | None = None) -> None:
    """The workspace is kept. Processes and memory are not."""
    if wanted and any((wanted.model_extra or {}).values()):
        raise unsupported("keeping a paused sandbox's memory", "Only its home directory is kept.")
    if hosted.record.details.is_paused:
        raise paused()
    await hosted.pause()


@router.post(f"{_ONE}/fork", status_code=201)
async def e2b_fork(request: Request, hosted: Owned, wanted: Fork) -> Response:
    """Of the workspace. Each fork succeeds or fails by itself."""
    wanted.require_known()
    fleet, record, made = fleet_of(request), hosted.record, list[Json]()
    details = {name: getattr(record.details, name) for name in _KEPT}
    async with forking(fleet, hosted) as fill:
        for _ in range(wanted.count):
            try:
                fork = await fleet.create(record.tenant, record.policy, wanted.timeout, fill, **details)
                made.append({"sandbox": await _with_tokens(request, fork)})
            except (SandboxError, Refusal) as error:
                made.append({"error": {"code": as_refusal(error).status_code, "message": as_refusal(error).detail}})
    return as_json(made, 201)


def _snapshot(stored: Stored) -> Json:
    return {"snapshotID": stored.id, "names": [stored.label] if stored.label else []}


@router.post(f"{_ONE}/snapshots", status_code=201)
async def e2b_take_snapshot(request: Request, hosted: Owned, wanted: NewSnapshot | None = None) -> Response:
    """Of the workspace. Its id or its name then serves as a template."""
    (wanted := wanted or NewSnapshot()).require_known()
    return as_json(_snapshot(await take(fleet_of(request), hosted, wanted.name or "")), 201)


@router.get("/snapshots")
async def e2b_list_snapshots(
    request: Request,
    sandbox: Annotated[str | None, Query(alias="sandboxID")] = None,
    name: str | None = None,
    start: Next = 0,
    limit: Limit = 100,
) -> Response:
    """The tenant's."""
    records = fleet_of(request).records
    stored = await records.run(records.snapshots.of, request.scope["tenant"])
    found = [each for each in stored if sandbox in (None, each.sandbox) and name in (None, each.id, each.label)]
    return _page(list(map(_snapshot, found)), start, limit)


@router.delete("/templates/{name}", status_code=204)
async def e2b_delete_snapshot(request: Request, name: str) -> None:
    """By its id or its name."""
    records, found = fleet_of(request).records, await _snapshot_named(request, name)
    await records.run(records.snapshots.remove, request.scope["tenant"], found.id if found else "")
