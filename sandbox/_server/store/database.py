"""The connection, and all that differs between SQLite and PostgreSQL."""

import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar, TypeVarTuple

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.util import CommandError
from sqlalchemy import Connection, Double, Engine, Table, create_engine, event, insert, literal_column, make_url, select
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import ArgumentError, SQLAlchemyError

from ... import BackendError, PolicyError
from ..._base.concurrency import shielded_in_a_thread
from ..._base.places import state_directory
from ..._state.formats import SERVER_DATABASE
from .tables import encryption, replicas, schema, tokens

_T = TypeVar("_T")
_Arguments = TypeVarTuple("_Arguments")
_LOCK = 0x53424F58
# A replica that stalls must not keep the lock from the others.
_BEGIN_SHARED = f"BEGIN; SET LOCAL idle_in_transaction_session_timeout = '5s'; SELECT pg_advisory_xact_lock({_LOCK})"
_OLDEST_SQLITE = (3, 30)  # which brought FILTER to counts
_LEASE_WAIT_SECONDS = 10  # a replica that was killed still has its lease for a moment


class Database:
    def __init__(self, engine: Engine) -> None:
        self._engine, self.is_shared = engine, engine.name == "postgresql"
        clock = "extract(epoch from clock_timestamp())" if self.is_shared else "0"  # one server's lease never ends
        self.now = literal_column(clock, Double)

    async def run(self, work: Callable[[*_Arguments], _T], *arguments: *_Arguments) -> _T:
        """SQLite answers sooner than a thread could be woken. It is never cancelled halfway."""
        return await shielded_in_a_thread(partial(work, *arguments)) if self.is_shared else work(*arguments)

    def insert(self, table: Table) -> postgresql.Insert | sqlite.Insert:
        """One that can be told what to do with a row that is there already."""
        return postgresql.insert(table) if self.is_shared else sqlite.insert(table)

    @contextmanager
    def connected(self) -> Iterator[Connection]:
        """Each statement is committed by itself."""
        try:
            with self._engine.connect() as connection:
                yield connection
        except SQLAlchemyError as error:
            cause = str(getattr(error, "orig", error)).partition("\n")[0]
            remedy = "Check the database." if self.is_shared else "Check the disk of SANDBOX_STATE_DIR."
            raise BackendError(f"The server's records failed: {cause}. {remedy}", code="records_unavailable") from None

    @contextmanager
    def alone(self) -> Iterator[Connection]:
        """A transaction beside which no other such runs, in any process."""
        with self.connected() as connection:
            try:
                connection.exec_driver_sql(_BEGIN_SHARED if self.is_shared else "BEGIN IMMEDIATE")
                yield connection
                connection.exec_driver_sql("COMMIT")
            except BaseException:
                with suppress(SQLAlchemyError):
                    connection.exec_driver_sql("ROLLBACK")
                raise

    @contextmanager
    def at_one_moment(self) -> Iterator[Connection]:
        """For reading. It sees nothing that is written meanwhile, and holds up no writer."""
        begin = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY" if self.is_shared else "BEGIN"
        with self.connected() as connection:
            try:
                connection.exec_driver_sql(begin)
                yield connection
            finally:
                with suppress(SQLAlchemyError):
                    connection.exec_driver_sql("ROLLBACK")

    def migrate(self) -> None:
        later = PolicyError("The server's records are from a later release. Upgrade workspace-sandbox.")
        config = Config()
        config.set_main_option("script_location", f"{__package__}:migrations")
        if self.is_shared:
            self._require_no_earlier_replica()
        with self.alone() as connection:
            if not self.is_shared:
                # The version is also in SQLite's header, where the first release looks for it.
                if connection.exec_driver_sql("PRAGMA user_version").scalar_one() > SERVER_DATABASE.version:
                    raise later
                connection.exec_driver_sql(f"PRAGMA user_version = {SERVER_DATABASE.version}")
            config.attributes["connection"] = connection
            try:
                command.upgrade(config, "head")
            except CommandError:
                raise later from None

    def _require_no_earlier_replica(self) -> None:
        """One of version 2 would go on writing plain text, and run commands without the encrypted variables."""
        deadline = time.monotonic() + _LEASE_WAIT_SECONDS
        while time.monotonic() < deadline:
            with self.connected() as connection:
                if MigrationContext.configure(connection).get_current_revision() != "2":
                    return
                if connection.execute(select(replicas).where(replicas.c.until > self.now)).first() is None:
                    return
            time.sleep(0.2)
        raise PolicyError("Replicas of an earlier release still use the database. Stop them all, then start this one.")

    def erase_old_rows(self, table: Table) -> None:
        """Both databases keep what was changed or deleted in their files, until those are written afresh."""
        with self.connected() as connection:
            if self.is_shared:
                connection.exec_driver_sql(f"VACUUM FULL {table.name}")
                return
            connection.exec_driver_sql("VACUUM")
            is_busy = connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").scalar()
        if is_busy:
            raise BackendError("Another program is reading the server's records. End it, and start again.")

    def adopt(self, file: Path) -> None:
        """A database that has never had a token starts with what this machine's SQLite file holds."""
        with self.alone() as connection:
            if file.exists() and connection.execute(select(tokens.c.id)).first() is None:
                with open_database(None) as earlier, earlier.connected() as source:
                    for table in (each for each in schema.sorted_tables if each not in (replicas, encryption)):
                        for row in source.execute(select(table)).mappings():
                            connection.execute(insert(table), dict(row))


def sqlite_file() -> Path:
    return state_directory("server") / "records.sqlite"


@contextmanager
def open_database(address: str | None) -> Iterator[Database]:
    file = sqlite_file()
    engine = _postgresql(address) if address else _sqlite(file)
    database = Database(engine)
    try:
        try:
            database.migrate()
            if address:
                database.adopt(file)
        except BackendError as error:
            raise PolicyError(str(error) if address else f"Cannot use {file}. {error}") from None
        yield database
        if not address:
            with database.connected() as connection:
                connection.exec_driver_sql("PRAGMA wal_checkpoint")  # a revocation must outlast a power cut too
    finally:
        engine.dispose()


def _sqlite(file: Path) -> Engine:
    if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
        raise PolicyError(
            f"The server needs SQLite 3.30 or later, and this Python has {sqlite3.sqlite_version}. "
            "Use another Python, or PostgreSQL with --database."
        )
    engine = create_engine(make_url("sqlite://").set(database=str(file)), isolation_level="AUTOCOMMIT", max_overflow=-1)

    @event.listens_for(engine, "connect")
    def configure(connection: Any, record: object) -> None:
        # A commit then survives SIGKILL without a wait for the disk, which would hold up the event loop.
        connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")

    return engine


def _postgresql(address: str) -> Engine:
    try:
        url = make_url(address.strip())
        if url.get_backend_name() not in ("postgres", "postgresql"):
            raise ValueError
    except (ArgumentError, ValueError):  # the address is not repeated, since it may hold a password
        raise PolicyError("--database: write postgresql://USER:PASSWORD@HOST/NAME, or leave it out.") from None
    if find_spec("psycopg") is None:
        raise PolicyError("--database needs its extra: pip install 'workspace-sandbox[postgres]'")
    from .postgresql import engine_for

    return engine_for(url)
