"""What outlives the server, in one place."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .. import BackendError, PolicyError
from .store.database import Database, open_database, sqlite_file
from .store.events import Events
from .store.sandboxes import Sandboxes
from .store.sealing import Key, load_key, start_using
from .store.signing import Signing
from .store.snapshots import Snapshots
from .store.templates import Templates
from .store.tenants import Tenants
from .store.tokens import Tokens
from .store.usage import Usage


class Records:
    """Its parts block. From the event loop, call them through `run`."""

    def __init__(self, database: Database, key: Key) -> None:
        self.run, self.is_shared = database.run, database.is_shared
        self.tokens, self.sandboxes, self.snapshots = Tokens(database), Sandboxes(database, key), Snapshots(database)
        self.tenants, self.usage, self.events = Tenants(database), Usage(database), Events(database)
        self.signing, self.templates = Signing(database, key, self.tokens), Templates(database)


@contextmanager
def open_records(address: str | None = None, key_file: Path | None = None) -> Iterator[Records]:
    """Of a PostgreSQL database; by default, the SQLite file in the state directory."""
    key = load_key(key_file)
    if address and sqlite_file().exists():
        # The file stays behind when its records move to PostgreSQL, and must keep no plain text either. Whether it is
        # sound matters only if they have yet to move, and is then found out below.
        with suppress(PolicyError, BackendError), open_database(None) as earlier:
            start_using(earlier, key)
    with open_database(address) as database:
        try:
            start_using(database, key)
        except BackendError as error:
            raise PolicyError(str(error)) from None
        yield Records(database, key)


@contextmanager
def open_tokens(address: str | None = None) -> Iterator[Tokens]:
    """They need no key, so an operator can manage them from another machine."""
    with open_database(address) as database:
        yield Tokens(database)
