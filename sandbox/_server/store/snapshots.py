"""A tenant's snapshots: gzipped tar archives, kept in the database so that every replica has them. It all blocks."""

import json
import secrets
import time
from typing import IO, Any, NamedTuple

from sqlalchemy import Connection, delete, func, insert, select, update

from ..problems import Refusal
from .database import Database
from .sandboxes import Record
from .tables import snapshot_pieces, snapshots

_PIECE = 1 << 20
DESCRIPTION = -1  # the number of the piece that holds JSON about a snapshot; those of earlier releases have none
_ABANDONED_SECONDS = 3600  # one that is still not whole was being stored by a server that died


class Stored(NamedTuple):
    id: str
    tenant: str
    policy: str
    created: float
    label: str
    sandbox: str
    size: float
    image: str | None = None  # of a machine, which has no archive
    machine: dict[str, Any] | None = None
    notes: dict[str, Any] = {}  # noqa: RUF012 - It is never changed.


class Snapshots:
    def __init__(self, database: Database) -> None:
        self._database = database

    def of(self, tenant: str) -> list[Stored]:
        describes = (snapshot_pieces.c.snapshot == snapshots.c.id) & (snapshot_pieces.c.number == DESCRIPTION)
        query = select(snapshots, snapshot_pieces.c.data).select_from(snapshots.outerjoin(snapshot_pieces, describes))
        query = query.where(snapshots.c.tenant == tenant, snapshots.c.size.is_not(None))
        with self._database.connected() as connection:
            rows = connection.execute(query.order_by(snapshots.c.created))
            return [Stored(*row[:-1])._replace(**json.loads(row.data or "{}")) for row in rows]

    def find(self, tenant: str, snapshot_id: str) -> Stored:
        for each in self.of(tenant):
            if each.id == snapshot_id:
                return each
        raise _missing()

    def begin(self, of: Record, label: str, limit: int) -> Stored:
        """It counts from now on, and is listed once `finish` has been called."""
        new = Stored(secrets.token_hex(12), of.tenant, of.policy, time.time(), label, of.id, 0)
        row = {column.name: getattr(new, column.name) for column in snapshots.c}
        with self._database.alone() as connection:
            _require_room(connection, of.tenant, limit)
            connection.execute(insert(snapshots), row | {"size": None})
        return new

    def write(self, snapshot: Stored, archive: IO[bytes]) -> int:
        with self._database.connected() as connection:
            for number, data in enumerate(iter(lambda: archive.read(_PIECE), b"")):
                connection.execute(insert(snapshot_pieces), {"snapshot": snapshot.id, "number": number, "data": data})
        return archive.tell()

    def finish(self, snapshot: Stored) -> None:
        description = json.dumps(
            {"image": snapshot.image, "machine": snapshot.machine, "notes": snapshot.notes}
        ).encode()
        with self._database.connected() as connection:
            piece = {"snapshot": snapshot.id, "number": DESCRIPTION, "data": description}
            connection.execute(insert(snapshot_pieces), piece)
            connection.execute(update(snapshots).filter_by(id=snapshot.id).values(size=snapshot.size))

    def ids(self) -> set[str]:
        with self._database.connected() as connection:
            return set(connection.scalars(select(snapshots.c.id)))

    def withdraw(self, snapshot_id: str) -> None:
        """It is then no longer listed, and counts as abandoned until it is forgotten."""
        with self._database.connected() as connection:
            connection.execute(update(snapshots).filter_by(id=snapshot_id).values(size=None, created=0))

    def abandoned(self) -> list[str]:
        is_old = snapshots.c.created < time.time() - _ABANDONED_SECONDS
        with self._database.connected() as connection:
            return list(connection.scalars(select(snapshots.c.id).where(snapshots.c.size.is_(None), is_old)))

    def read(self, snapshot: Stored, output: IO[bytes]) -> None:
        with self._database.connected() as connection:
            for number in range(-(-int(snapshot.size) // _PIECE)):
                piece = select(snapshot_pieces.c.data).filter_by(snapshot=snapshot.id, number=number)
                if (data := connection.scalar(piece)) is None:
                    raise _missing()
                output.write(data)

    def remove(self, tenant: str, snapshot_id: str) -> None:
        self.forget(self.find(tenant, snapshot_id).id)

    def forget(self, snapshot_id: str) -> None:
        with self._database.alone() as connection:
            connection.execute(delete(snapshot_pieces).filter_by(snapshot=snapshot_id))
            connection.execute(delete(snapshots).filter_by(id=snapshot_id))


def _require_room(connection: Connection, tenant: str, limit: int) -> None:
    if connection.execute(select(func.count()).where(snapshots.c.tenant == tenant)).scalar_one() >= limit:
        problem = f"The limit of {limit} (tenant_snapshots) is reached. Delete one first."
        raise Refusal(429, "too_many_snapshots", problem)


def _missing() -> Refusal:
    return Refusal(404, "no_such_snapshot", "There is no such snapshot. GET /v1/snapshots lists them.")
