"""Tenants' own templates. It all blocks.

A template is only a name, which belongs to one tenant. The table has a row for each build under that name, and for each
archive that is sent for a build. A tag points at one ready build, whose disk is a snapshot. An archive's bytes lie in
pieces, as a snapshot's do, so that whichever replica runs the build has them.
"""

import hashlib
import secrets
import time
from typing import IO, Any, Literal

from pydantic import BaseModel
from sqlalchemy import ColumnElement, Connection, delete, insert, select, update

from ..problems import Refusal
from .database import Database
from .tables import snapshot_pieces, templates
from .tokens import Caller

_PIECE = 1 << 20
_MAX_UNFINISHED_BUILDS = 8
_KEPT_OLD_BUILDS = 20
_MAX_UPLOADS = 256
_WAITING_SECONDS = 3600  # For an archive to be used, or a build to be started.
_SILENT_SECONDS = 150  # A build that runs is saved every few seconds. This outlasts a minute without the database.
_UPLOAD_PREFIX = "upload-"
_IS_UPLOAD = templates.c.id.startswith(_UPLOAD_PREFIX)


class Line(BaseModel):
    time: float
    level: Literal["info", "warn", "error"]
    message: str
    step: str


class Build(BaseModel):
    id: str
    tenant: str
    name: str
    created: float
    status: Literal["waiting", "building", "ready", "error"] = "waiting"
    wanted_tags: list[str]
    tags: dict[str, float] = {}  # With the time at which each was given.
    cpus: float | None = None
    memory: int | None = None
    log: list[Line] = []
    heard: float = 0
    snapshot: str | None = None

    @property
    def is_unfinished(self) -> bool:
        return self.status in ("waiting", "building")


class Templates:
    def __init__(self, database: Database) -> None:
        self._database = database

    def builds(self, tenant: str, name: str) -> list[Build]:
        with self._database.connected() as connection:
            return _builds(connection, tenant, templates.c.name == name)

    def add(self, build: Build) -> None:
        with self._database.alone() as connection:
            _remove(connection, _IS_UPLOAD & (templates.c.created < time.time() - _WAITING_SECONDS))
            known = _builds(connection, build.tenant)
            running = [each for each in known if each.status == "building"]
            if len(running) >= _MAX_UNFINISHED_BUILDS:
                raise Refusal(429, "too_many_builds", f"{len(running)} builds are running. Wait for one to end.")
            # Those that were never started go too, so that a client which gives up blocks nothing.
            old = [each.id for each in known if each.status != "building" and each.snapshot is None]
            _remove(connection, templates.c.id.in_(old[:-_KEPT_OLD_BUILDS]))
            connection.execute(insert(templates), _row(build))

    def begin(self, tenant: str, name: str, build_id: str) -> Build:
        with self._database.alone() as connection:
            for build in _builds(connection, tenant, templates.c.name == name):
                if build.id != build_id:
                    continue
                if build.status != "waiting":
                    raise Refusal(409, "already_started", "The build has been started already. Request another.")
                build.status, build.heard = "building", time.time()
                _save(connection, build)
                return build
        raise no_such_build()

    def save(self, build: Build) -> None:
        with self._database.connected() as connection:
            _save(connection, build)

    def finish(self, build: Build) -> list[str]:
        """Save it, and if it is ready give it its tags. Returns the snapshots that no tag leads to any more."""
        with self._database.alone() as connection:
            _save(connection, build)
            of_name = templates.c.name == build.name
            if not any(each.is_unfinished for each in _builds(connection, build.tenant, of_name)):
                _remove(connection, _IS_UPLOAD & (templates.c.tenant == build.tenant) & of_name)
            if build.status != "ready":
                return []
            return _move_tags(connection, build.tenant, build.name, build.wanted_tags, build.id)

    def move_tags(self, tenant: str, name: str, tags: list[str], build_id: str | None) -> list[str]:
        """To a build, or with None away. Returns the snapshots that no tag leads to any more."""
        with self._database.alone() as connection:
            return _move_tags(connection, tenant, name, tags, build_id)

    def remove(self, tenant: str, name: str) -> list[Build]:
        with self._database.alone() as connection:
            removed = _builds(connection, tenant, templates.c.name == name)
            _remove(connection, (templates.c.tenant == tenant) & (templates.c.name == name))
        return removed

    def expect_upload(self, caller: Caller, name: str, files_hash: str) -> str:
        """Returns the secret with which the archive may be sent."""
        secret = secrets.token_hex(32)
        row = {"id": _upload_id(secret), "tenant": caller.tenant, "name": name, "created": time.time()}
        details = {"hash": files_hash, "token": caller.token_id, "size": None, "is_whole": False}
        with self._database.alone() as connection:
            if len(_uploads(connection, caller.tenant)) >= _MAX_UPLOADS:
                raise Refusal(429, "too_many_uploads", f"{_MAX_UPLOADS} archives wait for builds. Try again later.")
            connection.execute(insert(templates), row | {"details": details})
        return secret

    def uploader(self, secret: str) -> str | None:
        """The id of the token that asked for this upload."""
        with self._database.connected() as connection:
            row = connection.execute(select(templates).filter_by(id=_upload_id(secret))).first()
        if row is None or row.created < time.time() - _WAITING_SECONDS:
            return None
        return str(row.details["token"])

    def store_upload(self, tenant: str, secret: str, archive: IO[bytes], size: int, limit: int) -> None:
        """`limit` is for all that the tenant has sent and no build has used."""
        which = templates.c.id == _upload_id(secret)
        with self._database.alone() as connection:
            uploads = _uploads(connection, tenant)
            row = next((each for each in uploads if each.id == _upload_id(secret)), None)
            if row is None or row.details["size"] is not None:
                raise Refusal(404, "not_found", "This address for an upload is unknown or used. Ask for another.")
            if size + sum(each.details["size"] or 0 for each in uploads) > limit:
                raise Refusal(413, "too_large", f"The files for builds are over the limit of {limit:,} (unpacked).")
            connection.execute(update(templates).where(which).values(details=row.details | {"size": size}))
        with self._database.connected() as connection:
            for number, data in enumerate(iter(lambda: archive.read(_PIECE), b"")):
                connection.execute(insert(snapshot_pieces), {"snapshot": row.id, "number": number, "data": data})
            whole = row.details | {"size": size, "is_whole": True}
            if not connection.execute(update(templates).where(which).values(details=whole)).rowcount:
                connection.execute(delete(snapshot_pieces).filter_by(snapshot=row.id))  # It was removed meanwhile.

    def read_upload(self, build: Build, files_hash: str, output: IO[bytes]) -> None:
        missing = Refusal(400, "not_found", "The files of this step were not sent. Build again.")
        with self._database.connected() as connection:
            for row in reversed(_uploads(connection, build.tenant)):
                if (row.name, row.details["hash"], row.details["is_whole"]) == (build.name, files_hash, True):
                    break
            else:
                raise missing
            for number in range(-(-row.details["size"] // _PIECE)):
                data = connection.scalar(select(snapshot_pieces.c.data).filter_by(snapshot=row.id, number=number))
                if data is None:
                    raise missing
                output.write(data)


def no_such_build() -> Refusal:
    return Refusal(404, "no_such_template", "There is no such template or build. It may have been deleted.")


def _upload_id(secret: str) -> str:
    return _UPLOAD_PREFIX + hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def _uploads(connection: Connection, tenant: str) -> list[Any]:
    query = select(templates).filter_by(tenant=tenant).where(_IS_UPLOAD)
    return list(connection.execute(query.order_by(templates.c.created)))


def _builds(connection: Connection, tenant: str, *conditions: ColumnElement[bool]) -> list[Build]:
    query = select(templates).filter_by(tenant=tenant).where(~_IS_UPLOAD, *conditions)
    builds = []
    for row in connection.execute(query.order_by(templates.c.created)):
        build = Build(id=row.id, tenant=row.tenant, name=row.name, created=row.created, **row.details)
        if build.status == "building" and build.heard < time.time() - _SILENT_SECONDS:
            build.status = "error"
            message = "The server that ran the build has stopped. Build again."
            build.log.append(Line(time=build.heard, level="error", message=message, step="base"))
        builds.append(build)
    return builds


def _row(build: Build) -> dict[str, Any]:
    columns = {"id", "tenant", "name", "created"}
    return build.model_dump(include=columns) | {"details": build.model_dump(exclude=columns)}


def _save(connection: Connection, build: Build) -> None:
    if not connection.execute(update(templates).filter_by(id=build.id).values(_row(build))).rowcount:
        raise no_such_build()


def _move_tags(connection: Connection, tenant: str, name: str, tags: list[str], build_id: str | None) -> list[str]:
    ready = [each for each in _builds(connection, tenant, templates.c.name == name) if each.snapshot]
    if build_id not in (None, *(each.id for each in ready)):
        raise no_such_build()
    unused = []
    for build in ready:
        build.tags = {tag: given for tag, given in build.tags.items() if tag not in tags}
        if build.id == build_id:
            build.tags |= dict.fromkeys(tags, time.time())
        if build.snapshot and not build.tags:
            unused.append(build.snapshot)
            build.snapshot = None
        _save(connection, build)
    return unused


def _remove(connection: Connection, which: ColumnElement[bool]) -> None:
    doomed = select(templates.c.id).where(which)
    connection.execute(delete(snapshot_pieces).where(snapshot_pieces.c.snapshot.in_(doomed)))
    connection.execute(delete(templates).where(which))
