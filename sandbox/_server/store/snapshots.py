"""A tenant's snapshots: gzipped tar archives, kept in the database so that every replica has them. It all blocks."""

import secrets
import time
from typing import IO, NamedTuple

from sqlalchemy import ColumnElement, Connection, delete, func, insert, select, update

from ..problems import Refusal
from .database import Database
from .sandboxes import Record
from .tables import snapshot_pieces, snapshots

_PIECE = 1 << 20
_ABANDONED_SECONDS = 3600  # one that is still not whole was being stored by a server that died


class Stored(NamedTuple):
    id: str
    tenant: str
    policy: str
    created: float
    label: str
    sandbox: str
    size: float


class Snapshots:
    def __init__(self, database: Database) -> None:
        self._database = database

    def of(self, tenant: str) -> list[Stored]:
        query = select(snapshots).filter_by(tenant=tenant).where(snapshots.c.size.is_not(None))
        with self._database.connected() as connection:
            return [Stored(*row) for row in connection.execute(query.order_by(snapshots.c.created))]

    def find(self, tenant: str, snapshot_id: str) -> Stored:
        for each in self.of(tenant):
            if each.id == snapshot_id:
                return each
        raise _missing()

    def require_room(self, tenant: str, limit: int) -> None:
        with self._database.alone() as connection:
            _require_room(connection, tenant, limit)

    def add(self, of: Record, label: str, archive: IO[bytes], limit: int) -> Stored:
        new = Stored(secrets.token_hex(12), of.tenant, of.policy, time.time(), label, of.id, 0)
        with self._database.alone() as connection:
            _require_room(connection, of.tenant, limit)
            connection.execute(insert(snapshots), new._asdict() | {"size": None})
        with self._database.connected() as connection:
            for number, data in enumerate(iter(lambda: archive.read(_PIECE), b"")):
                connection.execute(insert(snapshot_pieces), {"snapshot": new.id, "number": number, "data": data})
            connection.execute(update(snapshots).filter_by(id=new.id).values(size=archive.tell()))
        return new._replace(size=archive.tell())

    def read(self, snapshot: Stored, output: IO[bytes]) -> None:
        with self._database.connected() as connection:
            for number in range(-(-int(snapshot.size) // _PIECE)):
                piece = select(snapshot_pieces.c.data).filter_by(snapshot=snapshot.id, number=number)
                if (data := connection.scalar(piece)) is None:
                    raise _missing()
                output.write(data)

    def remove(self, tenant: str, snapshot_id: str) -> None:
        found = self.find(tenant, snapshot_id)
        with self._database.alone() as connection:
            _remove(connection, snapshots.c.id == found.id)


def _require_room(connection: Connection, tenant: str, limit: int) -> None:
    _remove(connection, snapshots.c.size.is_(None) & (snapshots.c.created < time.time() - _ABANDONED_SECONDS))
    if connection.execute(select(func.count()).where(snapshots.c.tenant == tenant)).scalar_one() >= limit:
        problem = f"The limit of {limit} (tenant_snapshots) is reached. Delete one first."
        raise Refusal(429, "too_many_snapshots", problem)


def _remove(connection: Connection, which: ColumnElement[bool]) -> None:
    doomed = select(snapshots.c.id).where(which)
    connection.execute(delete(snapshot_pieces).where(snapshot_pieces.c.snapshot.in_(doomed)))
    connection.execute(delete(snapshots).where(which))


def _missing() -> Refusal:
    return Refusal(404, "no_such_snapshot", "There is no such snapshot. GET /v1/snapshots lists them.")
