"""What the operator has decided about single tenants. A tenant exists from its first token on."""

import time
from typing import NamedTuple

from sqlalchemy import Connection, func, select

from ..problems import Refusal
from ..settings import Limits
from .database import Database
from .tables import tenants, tokens
from .tokens import ADMIN

# The limits that can be set for one tenant.
OWN_LIMITS = tuple(name for name in Limits.model_fields if name.startswith("tenant_"))


class Tenant(NamedTuple):
    name: str
    created: float
    tokens: int  # that are not revoked
    stopped: float | None
    limits: dict[str, int]  # those that differ from the server's


class Tenants:
    def __init__(self, database: Database) -> None:
        self._database = database

    def all(self) -> list[Tenant]:
        live = func.count().filter(tokens.c.revoked.is_(None))
        known = select(tokens.c.tenant, func.min(tokens.c.created), live).where(tokens.c.tenant != ADMIN)
        with self._database.connected() as connection:
            decided = {row.name: (row.stopped, row.limits) for row in connection.execute(select(tenants))}
            rows = connection.execute(known.group_by(tokens.c.tenant).order_by(tokens.c.tenant))
            return [Tenant(name, created, count, *decided.get(name, (None, {}))) for name, created, count in rows]

    def stopped(self) -> set[str]:
        with self._database.connected() as connection:
            return set(connection.scalars(select(tenants.c.name).where(tenants.c.stopped.is_not(None))))

    def limits(self, tenant: str, of_the_server: Limits) -> Limits:
        with self._database.connected() as connection:
            return of_the_server.model_copy(update=_own_limits(connection, tenant))

    def set_stopped(self, tenant: str, is_stopped: bool) -> None:
        with self._database.alone() as connection:
            self._set(connection, tenant, stopped=time.time() if is_stopped else None)

    def change_limits(self, tenant: str, changes: dict[str, int | None]) -> None:
        """With None, the server's limit applies again."""
        with self._database.alone() as connection:
            merged = _own_limits(connection, tenant) | changes
            self._set(connection, tenant, limits={name: value for name, value in merged.items() if value is not None})

    def _set(self, connection: Connection, tenant: str, **values: object) -> None:
        if connection.execute(select(tokens.c.id).filter_by(tenant=tenant)).first() is None:
            raise Refusal(404, "no_such_tenant", "No tenant has that name. GET /v1/admin/tenants lists them.")
        new = self._database.insert(tenants).values(name=tenant, **values)
        connection.execute(new.on_conflict_do_update(index_elements=["name"], set_=values))


def _own_limits(connection: Connection, tenant: str) -> dict[str, int]:
    return connection.scalar(select(tenants.c.limits).filter_by(name=tenant)) or {}
