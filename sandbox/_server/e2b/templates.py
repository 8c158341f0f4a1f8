"""E2B's routes for a tenant's own templates: builds, their files, and tags."""

import re
import time
import uuid
from typing import Annotated

from anyio.to_thread import run_sync
from fastapi import APIRouter, Path, Query, Request, Response
from pydantic import Field

from ..fleet import Fleet
from ..problems import Refusal, as_json, invalid
from ..routes.common import fleet_of
from ..snapshots import remove
from ..store.templates import Build, Line, no_such_build
from ..streaming import received
from ..targets import UPLOADS
from .builds import Recipe, remove_snapshots
from .origins import DEFAULT_TAG, NAME, Origin, build_named, origin_named, policy_named, snapshot_named
from .wire import Json, Options, when

router = APIRouter(tags=["e2b"])
_MAX_TAGS = 32
_LINES_AN_ANSWER = 500
_DEFAULT_IMAGES = ("e2bdev/base", "e2bdev/base:latest")  # What the SDKs build from unless told otherwise.
Reference = Annotated[str, Field(max_length=300)]
Tags = Annotated[list[Reference], Field(max_length=_MAX_TAGS, fail_fast=True)]


class NewBuild(Options):
    name: Reference
    tags: Tags = Field(default_factory=list)
    cpu_count: Annotated[int | None, Field(gt=0, lt=1 << 16)] = None
    memory_mb: Annotated[int | None, Field(alias="memoryMB", gt=0, lt=1 << 31)] = None


class Tagging(Options):
    target: Reference
    tags: Tags


class Untagging(Options):
    name: Reference
    tags: Tags


def _require_names(*names: str) -> None:
    for name in names:
        if not re.fullmatch(NAME, name):
            raise invalid(f"{name[:130]!a} cannot be a name or a tag. Use up to 128 letters, digits and '_.-'.")


async def _builds(request: Request, name: str) -> list[Build]:
    """Of one of the caller's templates."""
    records = fleet_of(request).records
    if re.fullmatch(NAME, name) and (
        found := await records.run(records.templates.builds, request.scope["tenant"], name)
    ):
        return found
    raise no_such_build()


@router.post("/v3/templates", status_code=202)
async def e2b_request_build(request: Request, wanted: NewBuild) -> Response:
    """The name is NAME or NAME:TAG, and is also the template's id."""
    fleet = fleet_of(request)
    fleet.settings.require("templates")
    wanted.require_known()
    name, has_tag, tag = wanted.name.partition(":")
    tags = list(dict.fromkeys([tag, *wanted.tags] if has_tag else wanted.tags)) or [DEFAULT_TAG]
    _require_names(name, *tags)
    if policy_named(fleet, name) or name in ("aliases", "tags", "uploads"):
        raise invalid(f"The name {name!r} is the server's own. Choose another.")
    build = Build(
        id=str(uuid.uuid4()),
        tenant=request.scope["tenant"],
        name=name,
        created=time.time(),
        wanted_tags=tags,
        cpus=wanted.cpu_count,
        memory=wanted.memory_mb and wanted.memory_mb << 20,
    )
    await fleet.records.run(fleet.records.templates.add, build)
    names = {"names": [name], "aliases": [name], "tags": tags}
    return as_json({"templateID": name, "buildID": build.id, "public": False, **names}, 202)


@router.get("/templates/{name}/files/{files_hash}", status_code=201)
async def e2b_expect_files(
    request: Request, name: str, files_hash: Annotated[str, Path(pattern="^[0-9a-f]{1,128}$")]
) -> Response:
    """An address to which the files of one step can be sent, once and with no token."""
    fleet = fleet_of(request)
    fleet.settings.require("templates")
    await _builds(request, name)
    secret = await fleet.records.run(fleet.records.templates.expect_upload, request.scope["caller"], name, files_hash)
    is_secure = request.headers.get("x-forwarded-proto") == "https"
    url = f"{'https' if is_secure else 'http'}://{request.headers.get('host', '')}{UPLOADS}{secret}"
    return as_json({"present": False, "url": url}, 201)


@router.put(UPLOADS + "{secret}")
async def e2b_send_files(request: Request, secret: str) -> None:
    """A tar archive, plain or gzipped."""
    fleet = fleet_of(request)
    limit = fleet.settings.limits.unpacked
    async with received(request.stream()) as (archive, size):
        await run_sync(fleet.records.templates.store_upload, request.scope["tenant"], secret, archive, size, limit)


async def _base_of(fleet: Fleet, tenant: str, recipe: Recipe) -> Origin:
    """A tenant never has the engine pull an image. A name only chooses among the operator's policies."""
    policies = fleet.settings.policies
    if recipe.from_template:
        origin = await origin_named(fleet, tenant, recipe.from_template)
        if origin.policy not in policies:
            raise invalid(f"The policy {origin.policy!r} of that template is no longer offered. Start from another.")
        return origin
    if recipe.from_image is None or recipe.from_image in _DEFAULT_IMAGES:
        return await origin_named(fleet, tenant, "base")
    images = {each.container.image: name for name, each in reversed(policies.items()) if each.container.image}
    # A policy's name cannot have ":" or "/", so `ubuntu-24.04` stands for `ubuntu:24.04`, whatever its image is called.
    namesake = re.sub("[:/]", "-", recipe.from_image)
    policy = images.get(recipe.from_image, namesake)
    if policy not in policies:
        offered = ", ".join(sorted({_DEFAULT_IMAGES[0], *images, *policies}))
        problem = f"The operator does not offer the image {recipe.from_image!a}. Start from one of: {offered}."
        raise Refusal(403, "unknown_image", problem)
    return Origin(policy)


@router.post("/v2/templates/{name}/builds/{build_id}", status_code=202)
async def e2b_start_build(request: Request, name: str, build_id: str, recipe: Recipe) -> None:
    """It goes on in the background."""
    fleet, tenant = fleet_of(request), request.scope["tenant"]
    fleet.settings.require("templates")
    await _builds(request, name)
    recipe.require_known()
    for step in recipe.steps:
        step.require_sound()
    origin = await _base_of(fleet, tenant, recipe)
    build = await fleet.records.run(fleet.records.templates.begin, tenant, name, build_id)
    request.app.state.builds.start(build, origin, recipe)


def _line(line: Line) -> Json:
    return {"timestamp": when(line.time), "level": line.level, "message": line.message, "step": line.step}


@router.get("/templates/{name}/builds/{build_id}/status")
async def e2b_build_status(
    request: Request, name: str, build_id: str, offset: Annotated[int, Query(alias="logsOffset", ge=0)] = 0
) -> Response:
    """With the lines of its log from an offset on."""
    build = next((each for each in await _builds(request, name) if each.id == build_id), None)
    if build is None:
        raise no_such_build()
    lines = build.log[offset : offset + _LINES_AN_ANSWER]
    answer: Json = {"templateID": name, "buildID": build.id, "status": build.status}
    answer |= {"logs": [each.message for each in lines], "logEntries": [_line(each) for each in lines]}
    if build.status == "error":
        answer["reason"] = {"message": build.log[-1].message, "step": build.log[-1].step}
    return as_json(answer)


@router.get("/templates/aliases/{name}")
async def e2b_find_template(request: Request, name: str) -> Response:
    """Whether a sandbox can be made from it, or from one of its tags."""
    try:
        await origin_named(fleet_of(request), request.scope["tenant"], name)
    except Refusal:
        if not any(each.tags for each in await _builds(request, name)):
            raise
    return as_json({"templateID": name.partition(":")[0], "public": False})


@router.get("/templates/{name}/tags")
async def e2b_list_tags(request: Request, name: str) -> Response:
    """Each with the build that it points at."""
    tags = [
        {"tag": tag, "buildID": build.id, "createdAt": when(given)}
        for build in await _builds(request, name)
        for tag, given in build.tags.items()
    ]
    return as_json(tags)


async def _move_tags(request: Request, name: str, tags: list[str], build_id: str | None) -> None:
    fleet, tenant = fleet_of(request), request.scope["tenant"]
    _require_names(*tags)
    unused = await fleet.records.run(fleet.records.templates.move_tags, tenant, name, tags, build_id)
    await remove_snapshots(fleet, tenant, unused)


@router.post("/templates/tags", status_code=201)
async def e2b_assign_tags(request: Request, wanted: Tagging) -> Response:
    """A build that loses its last tag is deleted."""
    wanted.require_known()
    build = await build_named(fleet_of(request), request.scope["tenant"], wanted.target)
    if build is None:
        raise no_such_build()
    if len({*build.tags, *wanted.tags}) > _MAX_TAGS:
        raise invalid(f"A build may have {_MAX_TAGS} tags. Remove some first.")
    await _move_tags(request, build.name, wanted.tags, build.id)
    return as_json({"tags": wanted.tags, "buildID": build.id}, 201)


@router.delete("/templates/tags", status_code=204)
async def e2b_remove_tags(request: Request, wanted: Untagging) -> None:
    """A build that loses its last tag is deleted."""
    wanted.require_known()
    await _builds(request, wanted.name)
    await _move_tags(request, wanted.name, wanted.tags, None)


@router.delete("/templates/{name}", status_code=204)
async def e2b_delete_template(request: Request, name: str) -> None:
    """A snapshot, by its id or its name; or else a template with all its builds."""
    fleet, tenant = fleet_of(request), request.scope["tenant"]
    if snapshot := await snapshot_named(fleet, tenant, name):
        await remove(fleet, tenant, snapshot.id)
        return
    await _builds(request, name)
    builds = await fleet.records.run(fleet.records.templates.remove, tenant, name)
    await remove_snapshots(fleet, tenant, [each.snapshot for each in builds if each.snapshot])
