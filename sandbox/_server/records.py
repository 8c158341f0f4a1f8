"""What outlives the server, in one place."""

from collections.abc import Iterator
from contextlib import contextmanager

from .store.database import Database, open_database
from .store.sandboxes import Sandboxes
from .store.snapshots import Snapshots
from .store.tokens import Tokens


class Records:
    """Its parts block. From the event loop, call them through `run`."""

    def __init__(self, database: Database) -> None:
        self.run, self.is_shared = database.run, database.is_shared
        self.tokens, self.sandboxes, self.snapshots = Tokens(database), Sandboxes(database), Snapshots(database)


@contextmanager
def open_records(address: str | None = None) -> Iterator[Records]:
    """Of a PostgreSQL database; by default, the SQLite file in the state directory."""
    with open_database(address) as database:
        yield Records(database)
