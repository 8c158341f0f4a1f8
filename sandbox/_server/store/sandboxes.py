"""The records of sandboxes, and which replica holds each. Only the holder changes one."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pydantic import BaseModel
from sqlalchemy import ColumnElement, Connection, delete, func, insert, or_, select, update

from ..problems import Refusal, not_held
from ..settings import Limits
from .database import Database
from .sealing import Key
from .tables import replicas, sandbox_tokens, sandboxes

OWN_TENANT = ""  # of those that wait in a pool, or are being filled; no token has it


class Network(BaseModel, frozen=True, extra="forbid"):
    """All that the policy allows, less `deny`. What is in `allow` is not denied."""

    allow: list[str] = []
    deny: list[str] = []


class Machine(BaseModel, frozen=True):
    """What goes with a machine's disk, into its forks and snapshots too."""

    first_size: int  # of the operator's image, which is not counted
    user: str | None
    workdir: str
    has_root: bool


class Details(BaseModel, extra="allow"):
    env: dict[str, str] = {}
    metadata: dict[str, str] = {}
    hidden: dict[str, list[str]] | None = None  # its policy's patterns, for when that is no longer offered
    on_a_claim: bool = False  # its files are on a Kubernetes volume of its own
    is_open: bool = False
    has_run: bool = False  # since it was opened, so closing it is a reset
    resets: int = 0
    untold: str | None = None  # the cause of a reset that no call has reported
    stays_open: bool = False
    pauses_at_expiry: bool = False
    expiry_keeps_memory: bool = True
    resumes_on_use: bool = False
    is_paused: bool = False
    paused_at: float | None = None
    resumed_at: float | None = None  # from when its lifetime counts
    full_at: int | None = None  # its size when it was first found to be over its limit
    machine: Machine | None = None  # if its files are its container's disk
    image: str | None = None  # from which a machine's container is made
    shape: dict[str, Any] | None = None  # the settings of a container that outlives its holder; see `storage.py`
    # The tenant's own settings, which `shaping.py` checks. None leaves the policy's.
    network: Network | None = None
    cpus: float | None = None
    memory: int | None = None
    disk: int | None = None
    public_ports: bool | list[int] = False
    of_fronts: dict[str, Any] = {}

    @property
    def is_machine(self) -> bool:
        return self.machine is not None


@dataclass
class Record:
    id: str
    tenant: str
    policy: str
    created: float
    expires: float
    fresh: bool = True  # nothing has run in it or been written to it
    doomed: bool = False  # its files are being removed; a restart finishes that
    details: Details = field(default_factory=Details)

    def row(self) -> dict[str, Any]:
        """A copy for `Sandboxes` to store, which encrypts its variables."""
        flags = {"fresh": int(self.fresh), "doomed": int(self.doomed)}
        details = self.details.model_dump(exclude_defaults=True, exclude={"env"})
        return vars(self) | flags | {"details": details, "variables": dict(self.details.env)}


class Elsewhere(NamedTuple):
    address: str


class Sandboxes:
    def __init__(self, database: Database, key: Key) -> None:
        self._database, self._key = database, key
        self._living = select(replicas.c.id).where(replicas.c.until > database.now)

    def join(self, replica: str, address: str, seconds: float, earlier: Sequence[str] = ()) -> set[str]:
        """Returns the sandboxes that it still held under its `earlier` ids, and now holds again."""
        with self._database.alone() as connection:
            is_over = (replicas.c.until <= self._database.now) | replicas.c.id.in_(earlier)
            connection.execute(delete(replicas).where(is_over) if self._database.is_shared else delete(replicas))
            connection.execute(insert(replicas).values(id=replica, address=address, until=self._database.now + seconds))
            connection.execute(update(sandboxes).where(sandboxes.c.holder.in_(earlier)).values(holder=replica))
            return set(connection.scalars(select(sandboxes.c.id).filter_by(holder=replica)))

    def renew(self, replica: str, seconds: float) -> bool:
        """A lease that has run out is never renewed: another replica may have acted on that."""
        with self._database.connected() as connection:
            query = update(replicas).where(replicas.c.id == replica, replicas.c.until > self._database.now)
            return bool(connection.execute(query.values(until=self._database.now + seconds)).rowcount)

    def is_served(self, address: str) -> bool:
        """Whether the replica at this address still has its lease."""
        with self._database.connected() as connection:
            return connection.execute(self._living.where(replicas.c.address == address)).first() is not None

    def leave(self, replica: str) -> None:
        """Those that still run keep its id, so that another replica finds them neglected and takes them over."""
        with self._database.alone() as connection:
            whole = update(sandboxes).where(sandboxes.c.holder == replica, sandboxes.c.tenant != OWN_TENANT)
            connection.execute(whole.where(sandboxes.c.doomed == 0, ~_flag("is_open")).values(holder=None))
            connection.execute(delete(replicas).filter_by(id=replica))

    def of(self, tenant: str) -> list[Record]:
        with self._database.connected() as connection:
            query = select(sandboxes).filter_by(tenant=tenant, doomed=0).order_by(sandboxes.c.created)
            return [self._record(row) for row in connection.execute(query)]

    def ids(self) -> set[str]:
        with self._database.connected() as connection:
            return set(connection.scalars(select(sandboxes.c.id)))

    def get(self, sandbox_id: str) -> Record | None:
        with self._database.connected() as connection:
            row = connection.execute(select(sandboxes).filter_by(id=sandbox_id, doomed=0)).first()
            return None if row is None else self._record(row)

    def neglected(self, replica: str) -> list[str]:
        """Those whose holder has died, and those with none that are due to go. The replica's own are listed too."""
        is_orphan = sandboxes.c.holder.is_not(None) & sandboxes.c.holder.not_in(self._living)
        is_own = sandboxes.c.holder == replica  # It may have given one up while it had no lease.
        is_due = or_(sandboxes.c.expires < time.time(), sandboxes.c.doomed == 1, sandboxes.c.tenant == OWN_TENANT)
        with self._database.connected() as connection:
            query = select(sandboxes.c.id).where(is_orphan | is_own | (sandboxes.c.holder.is_(None) & is_due))
            return list(connection.scalars(query))

    def claim(
        self, sandbox_id: str, tenant: str | None, replica: str, may_inherit: bool = True
    ) -> tuple[Record, bool] | Elsewhere | None:
        """The record comes with whether its last holder died. With no `tenant`, any record is found."""
        wanted = {"id": sandbox_id} | ({} if tenant is None else {"tenant": tenant, "doomed": 0})
        holding = (replicas.c.id == sandboxes.c.holder) & (replicas.c.until > self._database.now)
        query = select(sandboxes, replicas.c.address).select_from(sandboxes.outerjoin(replicas, holding))
        query = query.where(*(sandboxes.c[name] == value for name, value in wanted.items()))
        with self._database.connected() as connection:
            for _ in range(3):
                if (row := connection.execute(query).first()) is None:
                    return None
                if row.address is not None and row.holder != replica:
                    return Elsewhere(row.address)
                if not may_inherit and row.holder not in (None, replica):
                    break
                unchanged = update(sandboxes).filter_by(id=sandbox_id, holder=row.holder)
                is_free = or_(sandboxes.c.holder.is_(None), sandboxes.c.holder.not_in(self._others(replica)))
                if not connection.execute(unchanged.where(is_free).values(holder=replica)).rowcount:
                    continue
                # It is read again, since another replica may have held it and changed it meanwhile.
                if taken := connection.execute(select(sandboxes).filter_by(id=sandbox_id, holder=replica)).first():
                    return self._record(taken), row.holder is not None
        raise not_held()

    def _others(self, replica: str) -> Any:
        return self._living.where(replicas.c.id != replica)

    def add(self, row: dict[str, Any], replica: str) -> None:
        with self._database.connected() as connection:
            connection.execute(insert(sandboxes), self._sealed(row) | {"holder": replica})

    def save(self, row: dict[str, Any], replica: str) -> None:
        with self._database.connected() as connection:
            _save(connection, self._sealed(row), replica)

    def require_room(self, tenant: str, limits: Limits) -> None:
        with self._database.connected() as connection:
            _require_room(connection, tenant, limits, is_paused=False, is_new=True)

    def assign(self, row: dict[str, Any], replica: str, limits: Limits) -> None:
        """Save one that is joining its tenant's running sandboxes, or the paused ones, if their quota has room."""
        with self._database.alone() as connection:
            _require_room(connection, row["tenant"], limits, is_paused=bool(row["details"].get("is_paused")))
            _save(connection, self._sealed(row), replica)

    def forget(self, sandbox_id: str) -> None:
        with self._database.alone() as connection:
            connection.execute(delete(sandbox_tokens).filter_by(sandbox=sandbox_id))
            connection.execute(delete(sandboxes).filter_by(id=sandbox_id))

    def _sealed(self, row: dict[str, Any]) -> dict[str, Any]:
        return row | {"variables": self._key.seal(row["id"], row["variables"])}

    def _record(self, row: Any) -> Record:
        details = Details.model_validate({**row.details, "env": self._key.unseal(row.id, row.variables)})
        flags = bool(row.fresh), bool(row.doomed)
        return Record(row.id, row.tenant, row.policy, row.created, row.expires, *flags, details)


def _flag(name: str) -> ColumnElement[bool]:
    return func.coalesce(sandboxes.c.details[name].as_boolean(), False)


def _save(connection: Connection, row: dict[str, Any], replica: str) -> None:
    if not connection.execute(update(sandboxes).filter_by(id=row["id"], holder=replica).values(row)).rowcount:
        raise not_held()


def _require_room(
    connection: Connection, tenant: str, limits: Limits, *, is_paused: bool, is_new: bool = False
) -> None:
    paused = _flag("is_paused")
    own, anyones = sandboxes.c.tenant == tenant, sandboxes.c.tenant != OWN_TENANT
    counted = {
        "tenant_sandboxes": own & ~paused,
        "sandboxes": anyones & ~paused,
        "tenant_paused": own & paused,
        "paused": anyones & paused,
    }
    query = select(*(func.count().filter(each) for each in counted.values())).where(sandboxes.c.doomed == 0)
    for name, count in zip(counted, connection.execute(query).one(), strict=True):
        limit = getattr(limits, name)
        is_joining = name.endswith("paused") == is_paused
        # One that pauses at its expiry is never refused, since it would be lost. So new ones wait instead.
        is_overfull = is_new and count > limit
        if is_overfull or (is_joining and count >= limit):
            raise Refusal(429, "too_many_sandboxes", f"The limit of {limit} ({name}) is reached. Delete one first.")
