"""The database's rows as lines of JSON, and what becomes of them in a restore."""

import base64
import json
import time
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from sqlalchemy import Connection, LargeBinary, Table, delete, select, tuple_, update

from ... import manage
from ..store import tables
from ..store.database import Database
from ..store.snapshots import DESCRIPTION
from .contents import Manifest

Row = dict[str, Any]
# The others describe running servers and their key.
SAVED = [each for each in tables.schema.sorted_tables if each.name not in ("replicas", "readings", "encryption")]
# Going back must not revive a revoked token or a stopped tenant, nor forget what has been used since.
_MERGED = (tables.tokens, tables.tenants, tables.usage, tables.events)


def _at_once(table: Table) -> int:
    return 16 if table is tables.snapshot_pieces else 500  # Each piece has a mebibyte.


def read_all(connection: Connection, table: Table) -> Iterator[Row]:
    """Page by page, since a table may be larger than the memory."""
    key = table.primary_key.columns
    first = query = select(table).order_by(*key).limit(_at_once(table))
    while page := connection.execute(query).mappings().all():
        yield from map(dict, page)
        query = first.where(tuple_(*key) > tuple(page[-1][column.name] for column in key))


def images_of_snapshots(connection: Connection) -> dict[str, str]:
    pieces = tables.snapshot_pieces.c
    whole = select(tables.snapshots.c.id).where(tables.snapshots.c.size.is_not(None))
    query = select(pieces.snapshot, pieces.data).where(pieces.number == DESCRIPTION, pieces.snapshot.in_(whole))
    images = {row.snapshot: json.loads(row.data).get("image") for row in connection.execute(query)}
    return {snapshot_id: image for snapshot_id, image in images.items() if image}


def encode(row: Row) -> bytes:
    return json.dumps(row, default=lambda data: base64.b64encode(data).decode()).encode() + b"\n"


def decode(table: Table, line: bytes) -> Row:
    row: Row = json.loads(line)
    for column in table.columns:
        if isinstance(column.type, LargeBinary) and row.get(column.name) is not None:
            row[column.name] = base64.b64decode(row[column.name])
    return row


def for_restore(table: Table, rows: Iterable[Row], manifest: Manifest) -> Iterator[Row]:
    """Those that still apply, as they must be now."""
    saved, now = set(manifest.sandboxes), time.time()
    for row in rows:
        if table is tables.sandboxes:
            if row["id"] in saved:
                yield _restored_sandbox(row, max(now - manifest.created, 0))
        elif table is tables.snapshots and row["id"] in manifest.lost_snapshots:
            yield row | {"size": None, "created": 0}  # A chore removes the rest of it.
        elif table is tables.meters:
            yield row | {"time": now, "details": {"disk": row["details"].get("disk")}}  # The gap is not charged.
        elif table is not tables.sandbox_tokens or row["sandbox"] in saved:
            yield row


def _restored_sandbox(row: Row, age: float) -> Row:
    # It gets the time that it had left. Otherwise the first sweep would delete what was just restored.
    restored = row | {"holder": None, "expires": row["expires"] + age}
    if row["details"].get("machine"):
        restored["details"] = row["details"] | {"image": manage.Disks.image(row["id"])}
    elif not row["details"].get("on_a_claim"):
        # If a container of its id still runs, that has the old directory, and must not be taken over.
        restored["details"] = row["details"] | {"shape": None}
    return restored


def write_all(database: Database, connection: Connection, table: Table, rows: Iterator[Row]) -> None:
    if table not in _MERGED:
        connection.execute(delete(table))
    while page := list(islice(rows, _at_once(table))):
        connection.execute(database.insert(table).on_conflict_do_nothing(), page)
        if table is tables.tokens:
            for row in (each for each in page if each["revoked"] is not None):
                connection.execute(update(table).filter_by(id=row["id"]).values(revoked=row["revoked"]))
