"""Recent denials and failures. Each tenant has room of its own, so that none can push out another's."""

import secrets
import time
from typing import Literal

from pydantic import BaseModel
from sqlalchemy import delete, insert, select

from .database import Database
from .tables import events

Kind = Literal["denial", "failure"]
_KEPT = 500  # of each kind, for each tenant
_KEPT_SECONDS = 7 * 86400


class Event(BaseModel):
    time: float
    kind: Kind
    tenant: str  # empty for the server's own
    sandbox: str | None = None
    code: str
    message: str
    detail: str | None = None  # for the operator alone, since it may name the server's hosts and paths
    request: str | None = None
    count: int = 1


class Events:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, new: list[Event]) -> None:
        columns = {"time", "tenant", "kind"}
        rows = [
            {"id": secrets.token_hex(8), "details": each.model_dump(exclude=columns)} | each.model_dump(include=columns)
            for each in new
        ]
        with self._database.alone() as connection:
            connection.execute(insert(events), rows)
            connection.execute(delete(events).where(events.c.time < time.time() - _KEPT_SECONDS))
            for tenant, kind in {(each.tenant, each.kind) for each in new}:
                alike = select(events.c.id).filter_by(tenant=tenant, kind=kind).order_by(events.c.time.desc())
                connection.execute(delete(events).where(events.c.id.in_(alike.offset(_KEPT))))

    def recent(self, tenant: str | None, kind: Kind | None, limit: int) -> list[Event]:
        """Newest first. None matches any."""
        query = select(events).where(events.c.time >= time.time() - _KEPT_SECONDS)
        if tenant is not None:
            query = query.filter_by(tenant=tenant)
        if kind is not None:
            query = query.filter_by(kind=kind)
        with self._database.connected() as connection:
            rows = connection.execute(query.order_by(events.c.time.desc()).limit(limit))
            return [Event(time=row.time, tenant=row.tenant, kind=row.kind, **row.details) for row in rows]
