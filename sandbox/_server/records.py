"""What outlives the server: tokens and sandboxes, in SQLite."""

import hashlib
import re
import secrets
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import astuple, dataclass
from typing import NamedTuple

from .. import BackendError, PolicyError, RequestError
from .._base.places import state_directory

_VERSION = 1
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS tokens (
    id TEXT PRIMARY KEY, tenant TEXT NOT NULL, created REAL NOT NULL, revoked REAL, digest BLOB NOT NULL UNIQUE
);
CREATE TABLE IF NOT EXISTS sandboxes (
    id TEXT PRIMARY KEY, tenant TEXT NOT NULL, policy TEXT NOT NULL, created REAL NOT NULL, expires REAL NOT NULL,
    fresh INTEGER NOT NULL, doomed INTEGER NOT NULL
);
PRAGMA user_version = {_VERSION};
COMMIT;
"""


class Token(NamedTuple):
    id: str
    tenant: str
    created: float
    revoked: float | None


@dataclass
class Record:
    id: str
    tenant: str
    policy: str
    created: float
    expires: float
    fresh: bool = True  # nothing has run in it or been written to it
    doomed: bool = False  # its files are being removed; a restart finishes that


class Records:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def create_token(self, tenant: str) -> str:
        if not re.fullmatch(r"[A-Za-z0-9][\w.@-]{0,63}", tenant, re.ASCII):
            raise RequestError(f"{tenant[:80]!r} cannot name a tenant. Use 1 to 64 letters, digits and '_.@-'.")
        name = secrets.token_hex(6)
        token = f"sbx_{name}_{secrets.token_hex(32)}"
        self._execute("INSERT INTO tokens VALUES (?, ?, ?, NULL, ?)", name, tenant, time.time(), _digest(token))
        return token

    def tokens(self) -> list[Token]:
        return [Token(*row) for row in self._execute("SELECT id, tenant, created, revoked FROM tokens ORDER BY 3")]

    def revoke_token(self, token_id: str) -> None:
        if token_id not in [token.id for token in self.tokens()]:
            raise RequestError("No token has that id. `sandbox token list` shows them.")
        self._execute("UPDATE tokens SET revoked = coalesce(revoked, ?) WHERE id = ?", time.time(), token_id)

    def tenant_of(self, token: str) -> str | None:
        row = self._execute("SELECT tenant FROM tokens WHERE digest = ? AND revoked IS NULL", _digest(token)).fetchone()
        return row[0] if row else None

    def sandboxes(self) -> list[Record]:
        return [Record(*row) for row in self._execute("SELECT * FROM sandboxes ORDER BY created")]

    def save(self, record: Record) -> None:
        self._execute("INSERT OR REPLACE INTO sandboxes VALUES (?, ?, ?, ?, ?, ?, ?)", *astuple(record))

    def forget(self, record: Record) -> None:
        self._execute("DELETE FROM sandboxes WHERE id = ?", record.id)

    def _execute(self, statement: str, *values: object) -> sqlite3.Cursor:
        try:
            return self._database.execute(statement, values)
        except sqlite3.Error as error:
            raise BackendError(f"The server's records failed: {error}. Check the disk of SANDBOX_STATE_DIR.") from None


@contextmanager
def open_records() -> Iterator[Records]:
    path = state_directory("server") / "records.sqlite"
    try:
        with closing(sqlite3.connect(path, isolation_level=None)) as database:
            version = database.execute("PRAGMA user_version").fetchone()[0]
            if version > _VERSION:
                raise PolicyError(f"{path} is of version {version}, from a later release. Upgrade workspace-sandbox.")
            # A commit then survives SIGKILL without a wait for the disk, which would hold up the event loop.
            database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")
            if version == 0:
                database.executescript(_SCHEMA)
            yield Records(database)
            database.execute("PRAGMA wal_checkpoint")  # a revocation must outlast a power cut too
    except sqlite3.Error as error:
        raise PolicyError(f"Cannot use {path}: {error}. Restore it, or set SANDBOX_STATE_DIR.") from None


def _digest(token: str) -> bytes:
    """256 random bits cannot be guessed, so they need neither salt nor a slow hash."""
    return hashlib.sha256(token.encode()).digest()
