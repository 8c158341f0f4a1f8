"""What a sandbox starts from: a policy that the operator offers, or a snapshot or template of the tenant's own."""

import re
from dataclasses import dataclass, field
from typing import Any

import anyio

from ... import Job, Sandbox
from ..._base.text import suggestion
from ..fleet import Fleet
from ..hosted import Hosted
from ..problems import Refusal
from ..snapshots import Filler, filler_of, take
from ..store.snapshots import Stored
from ..store.templates import Build
from .defaults import Defaults, change_defaults, defaults_of, lock_of
from .processes import Config, Start, launch
from .users import Acting

NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}"
DEFAULT_TAG = "default"
_READY_SECONDS = 50  # The SDKs give up on a request after 60.
_RETRY_SECONDS = 0.2
_KEPT_OUTPUT = 1000


@dataclass(frozen=True)
class Origin:
    policy: str
    fill: Filler | None = None
    defaults: Defaults = field(default_factory=Defaults)
    env: dict[str, str] = field(default_factory=dict)
    cpus: float | None = None
    memory: int | None = None


def policy_named(fleet: Fleet, name: str) -> str | None:
    """`base` is the default policy, unless one has that name."""
    offered = list(fleet.settings.policies)
    if name in offered:
        return name
    return offered[0] if name == "base" else None


async def build_named(fleet: Fleet, tenant: str, reference: str) -> Build | None:
    """A reference is NAME, NAME:TAG or NAME:BUILD."""
    name, _, tag = reference.partition(":")
    if not re.fullmatch(NAME, name):
        return None
    for build in await fleet.records.run(fleet.records.templates.builds, tenant, name):
        if build.snapshot and (tag or DEFAULT_TAG) in (build.id, *build.tags):
            return build
    return None


async def snapshots_of(fleet: Fleet, tenant: str) -> list[Stored]:
    """Without those that are a template's disk."""
    stored = await fleet.records.run(fleet.records.snapshots.of, tenant)
    return [each for each in stored if not each.notes.get("is_template")]


async def snapshot_named(fleet: Fleet, tenant: str, name: str) -> Stored | None:
    stored = await snapshots_of(fleet, tenant)
    for each in stored[::-1]:
        if name and name in (each.id, each.label):
            return each
    return None


async def origin_named(fleet: Fleet, tenant: str, name: str) -> Origin:
    if name in fleet.settings.policies:
        return Origin(name)
    if build := await build_named(fleet, tenant, name):
        return _from_snapshot(
            fleet, await fleet.records.run(fleet.records.snapshots.find, tenant, build.snapshot or "")
        )
    if snapshot := await snapshot_named(fleet, tenant, name):
        return _from_snapshot(fleet, snapshot)
    if policy := policy_named(fleet, name):
        return Origin(policy)
    offered = list(fleet.settings.policies)
    raise Refusal(404, "unknown_policy", f"No template is named {name!r}; {suggestion(name, offered)}")


def _from_snapshot(fleet: Fleet, snapshot: Stored) -> Origin:
    notes = snapshot.notes
    return Origin(
        snapshot.policy,
        filler_of(fleet, snapshot),
        Defaults.model_validate(notes.get("defaults", {})),
        fleet.records.signing.unseal(snapshot.tenant, notes.get("env", "")),
        notes.get("cpus"),
        notes.get("memory"),
    )


async def take_snapshot(fleet: Fleet, hosted: Hosted, label: str, *, is_template: bool = False) -> Stored:
    """With all that `origin_named` gives back."""
    record = hosted.record
    notes: dict[str, Any] = {
        "is_template": is_template,
        "defaults": defaults_of(record).for_a_copy().model_dump(exclude_defaults=True, exclude={"host_mask"}),
        "env": fleet.records.signing.seal(record.tenant, record.details.env),
        "cpus": record.details.cpus,
        "memory": record.details.memory,
    }
    return await take(fleet, hosted, label, notes=notes)


def in_a_shell(command: str) -> Start:
    """As the SDKs run a command."""
    return Start(process=Config(cmd="/bin/bash", args=["-l", "-c", command]), stdin=False)


async def run_start_command(hosted: Hosted) -> None:
    """A snapshot holds no processes, so the template's command runs in each sandbox, and again after each reset."""
    defaults = defaults_of(hosted.record)
    if not (defaults.start or defaults.ready):
        return
    async with hosted.call(writes=True) as box, lock_of(hosted, "start"):
        resets = hosted.record.details.resets
        if defaults_of(hosted.record).started_at_reset == resets:
            return
        await change_defaults(hosted, started_at_reset=resets)
        acting = Acting(hosted, None)
        started = await launch(acting, box, in_a_shell(defaults.start), None) if defaults.start else None
        with anyio.move_on_after(_READY_SECONDS):
            await _until_ready(acting, box, defaults.ready or "true", started)
            return
    raise Refusal(409, "not_ready", f"The template's ready command did not succeed within {_READY_SECONDS} seconds.")


async def _until_ready(acting: Acting, box: Sandbox, command: str, started: Job | None) -> None:
    while True:
        check = await launch(acting, box, in_a_shell(command), _READY_SECONDS)
        is_ready = await check.wait() == 0
        if started and started.exit_code:
            said = (await started.read()).text.strip()[-_KEPT_OUTPUT:]
            raise Refusal(409, "not_ready", f"The template's start command ended with {started.exit_code}: {said}")
        if is_ready:
            return
        await anyio.sleep(_RETRY_SECONDS)
