"""Making, listing, changing and deleting sandboxes."""

from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel, Field

from ... import Enforcement
from ..fleet import Fleet
from ..shaping import inherited, size_of
from ..snapshots import filler_of, forking
from ..storage import Storage
from ..store.sandboxes import Details, Network, Record
from .common import SANDBOX, Body, Owned, Table, fleet_of, require_tenant

router = APIRouter(tags=["sandboxes"])
Lifetime = Annotated[float | None, Field(gt=0, description="Seconds from now until it is deleted")]


class Settings(Body):
    lifetime: Lifetime = None
    env: Annotated[Table | None, Field(description="Variables for every command")] = None
    metadata: Annotated[Table | None, Field(description="Labels to find it by")] = None
    network: Annotated[Network | None, Field(description="Rules that narrow the policy's network")] = None
    public_ports: Annotated[bool | list[int] | None, Field(description="Ports that need no token, or all")] = None
    resumes_on_use: Annotated[bool | None, Field(description="A request resumes it if it is paused")] = None
    pauses_at_expiry: Annotated[bool | None, Field(description="In place of being deleted")] = None

    def details(self) -> dict[str, Any]:
        return {name: value for name, value in self if value is not None and name in Details.model_fields}


class Sized(Settings):
    cpus: Annotated[float | None, Field(gt=0)] = None
    memory: Annotated[int | None, Field(gt=0, description="Bytes")] = None
    disk: Annotated[int | None, Field(gt=0, description="Bytes")] = None


class Resume(Body):
    lifetime: Lifetime = None


class NewSandbox(Sized):
    policy: Annotated[str | None, Field(max_length=64, description="One of /v1/policies; the first if unset")] = None
    snapshot: Annotated[str | None, Field(description="Start with its files, and by default its policy")] = None


class SandboxInfo(BaseModel):
    id: str
    policy: str
    state: Literal["open", "idle", "paused"] = Field(description="An idle sandbox has files but no processes")
    created: datetime
    expires: datetime
    workspace: str = Field(description="The directory that commands start in")
    size: int | None = Field(description="Bytes on disk with its checkpoints, as last measured")
    enforcement: Enforcement | None = Field(description="What holds for its commands; known while it is open")
    metadata: dict[str, str]
    network: Network | None
    public_ports: bool | list[int]
    cpus: float | None
    memory: int | None
    disk: int = Field(description="The most that `size` may be")


class SandboxToken(BaseModel):
    token: str
    ports: str | None = Field(description="The host at which a browser reaches a port, with PORT in its place")


def _state(record: Record) -> Literal["open", "idle", "paused"]:
    if record.details.is_paused:
        return "paused"
    return "open" if record.details.is_open else "idle"


def _info(fleet: Fleet, record: Record) -> SandboxInfo:
    hosted = fleet.all.get(record.id)
    return SandboxInfo(
        id=record.id,
        policy=record.policy,
        state=_state(record),
        created=datetime.fromtimestamp(record.created, UTC),
        expires=datetime.fromtimestamp(record.expires, UTC),
        workspace=Storage(record, fleet.settings).workdir,
        size=hosted.size if hosted else None,
        enforcement=hosted.box.enforcement if hosted and hosted.box else None,
        metadata=record.details.metadata,
        network=record.details.network,
        public_ports=record.details.public_ports,
        **size_of(record, fleet.settings)._asdict(),
    )


@router.get("/policies")
async def list_policies(request: Request) -> list[str]:
    """The names that a new sandbox may choose from. The first is the default."""
    return list(fleet_of(request).settings.policies)


@router.post("/sandboxes", status_code=201)
async def create_sandbox(request: Request, wanted: NewSandbox | None = None) -> SandboxInfo:
    """Unless it comes from a pool, its container starts at its first use."""
    fleet, tenant, wanted = fleet_of(request), request.scope["tenant"], wanted or NewSandbox()
    policy, fill = wanted.policy, None
    if wanted.snapshot is not None:
        snapshot = await fleet.records.run(fleet.records.snapshots.find, tenant, wanted.snapshot)
        policy, fill = policy or snapshot.policy, filler_of(fleet, snapshot)
    return _info(fleet, (await fleet.create(tenant, policy, wanted.lifetime, fill, **wanted.details())).record)


@router.get("/sandboxes")
async def list_sandboxes(
    request: Request,
    metadata: Annotated[list[str] | None, Query(description="KEY=VALUE, or KEY; all must hold")] = None,
) -> list[SandboxInfo]:
    """The sandboxes of the token's tenant, oldest first."""
    fleet, wanted = fleet_of(request), [each.partition("=") for each in metadata or ()]

    def matches(has: dict[str, str]) -> bool:
        return all(has.get(key) == value if equals else key in has for key, equals, value in wanted)

    return [_info(fleet, each) for each in await fleet.of(request.scope["tenant"]) if matches(each.details.metadata)]


@router.get(SANDBOX)
async def inspect_sandbox(request: Request, hosted: Owned) -> SandboxInfo:
    """This does not count as use."""
    return _info(fleet_of(request), hosted.record)


@router.patch(SANDBOX)
async def change_sandbox(request: Request, hosted: Owned, wanted: Settings) -> SandboxInfo:
    """What is given replaces what it had. Its own token can only change `env`."""
    if wanted.lifetime or wanted.details().keys() - {"env"}:
        require_tenant(request)
    await hosted.change(expires=wanted.lifetime and hosted.expiry(wanted.lifetime), **wanted.details())
    return _info(fleet_of(request), hosted.record)


@router.delete(SANDBOX, status_code=204)
async def delete_sandbox(request: Request, hosted: Owned) -> None:
    """End its calls, and remove its container, files and checkpoints."""
    require_tenant(request)
    await fleet_of(request).delete(hosted)


@router.post(f"{SANDBOX}/pause")
async def pause_sandbox(request: Request, hosted: Owned) -> SandboxInfo:
    """Freeze its processes. It then has the quota and the lifetime of paused sandboxes."""
    require_tenant(request)
    await hosted.pause()
    return _info(fleet_of(request), hosted.record)


@router.post(f"{SANDBOX}/resume")
async def resume_sandbox(request: Request, hosted: Owned, wanted: Resume | None = None) -> SandboxInfo:
    """If its processes were lost meanwhile, the header `sandbox-notice` says why."""
    require_tenant(request)
    fleet = fleet_of(request)
    await hosted.resume((wanted and wanted.lifetime) or fleet.settings.limits.lifetime)
    return _info(fleet, hosted.record)


@router.post(f"{SANDBOX}/token")
async def create_sandbox_token(request: Request, hosted: Owned) -> SandboxToken:
    """A token that opens this sandbox and nothing else, until the one that asks for it is revoked."""
    require_tenant(request)
    records, domain = fleet_of(request).records, fleet_of(request).settings.port_domain
    token = await records.run(records.tokens.for_sandbox, request.scope["caller"], hosted.record.id)
    return SandboxToken(token=token, ports=domain and f"PORT-{hosted.record.id}.{domain}")


@router.post(f"{SANDBOX}/fork", status_code=201)
async def fork_sandbox(request: Request, hosted: Owned, wanted: Sized | None = None) -> SandboxInfo:
    """A new sandbox with this one's policy, files, variables and settings. Processes are not copied."""
    require_tenant(request)
    fleet, record, wanted = fleet_of(request), hosted.record, wanted or Sized()
    details = {**inherited(record), "metadata": {}, **wanted.details()}
    async with forking(fleet, hosted) as fill:
        return _info(fleet, (await fleet.create(record.tenant, record.policy, wanted.lifetime, fill, **details)).record)
