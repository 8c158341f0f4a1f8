"""What a history cannot tell about protected files, remembered from one opening to the next.

A fact has a scope, which is a repository, and a kind and a key. Facts are only ever added.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Literal

from .._base.errors import BackendError
from .._base.places import state_directory, state_root
from .._state.formats import LEDGER

if TYPE_CHECKING:
    import sqlite3

# Earlier releases noted a sandbox's commits under this scope, which holds in every repository. It is only read now.
EVERYWHERE = ""
Kind = Literal[
    "tainted",  # A sandbox put this version of a protected file into a history, and no gate held it.
    "unread",  # This is a sandbox's commit whose content is not known. Only stored ledgers have these.
    "approved",  # This version is the person's, though it may be in no commit of theirs.
    "brought",  # A sandbox checked this version out where the person had no file.
    "made",  # A sandbox made this repository.
]
_LOCK_SECONDS = 30


def scope_of(common_directory: str) -> str:
    """The number of its inode, which stays the same when a repository is renamed."""
    with suppress(OSError):
        return str(os.stat(common_directory).st_ino)
    return "gone"


class Ledger:
    """Most sandboxes never need it, so the database is opened, and sqlite3 imported, only on first use."""

    def __init__(self) -> None:
        self._path = state_root() / "authorship" / "ledger.sqlite"
        self._database: sqlite3.Connection | None = None
        self._unwritten: set[tuple[str, Kind, bytes]] = set()

    @property
    def exists(self) -> bool:
        return self._database is not None or self._path.exists()

    def has(self, scope: str, kind: Kind, key: bytes) -> bool:
        if (scope, kind, key) in self._unwritten:
            return True
        if not self.exists:
            return False
        with self._opened() as database:
            query = "SELECT 1 FROM facts WHERE scope = ? AND kind = ? AND key = ?"
            return bool(database.execute(query, (scope, kind, key)).fetchall())

    def add(self, scope: str, kind: Kind, key: bytes) -> None:
        """It counts at once here, and for other processes after `write`."""
        self._unwritten.add((scope, kind, key))

    def is_tainted(self, scope: str, key: bytes) -> bool:
        """Whether a sandbox put this version of a file into a history, and the person has not approved it since."""
        is_marked = self.has(scope, "tainted", key) or self.has(EVERYWHERE, "tainted", key)
        return is_marked and not self.has(scope, "approved", key)

    def note_made(self, git_directory: str) -> None:
        self.add(scope_of(git_directory), "made", os.fsencode(git_directory))

    def was_made(self, git_directory: str) -> bool:
        """Whether a sandbox made this repository."""
        return self.has(scope_of(git_directory), "made", os.fsencode(git_directory))

    def write(self) -> None:
        if self._unwritten:
            with self._opened() as database, database:  # The second makes it one transaction.
                database.executemany("INSERT OR IGNORE INTO facts VALUES (?, ?, ?)", self._unwritten)
            self._unwritten.clear()

    @contextmanager
    def _opened(self) -> Iterator["sqlite3.Connection"]:
        import sqlite3

        try:
            if self._database is None:
                state_directory("authorship")
                database = sqlite3.connect(self._path, timeout=_LOCK_SECONDS, check_same_thread=False)
                try:
                    self._prepare(database)
                except BaseException:
                    database.close()
                    raise
                self._database = database
            yield self._database
        except sqlite3.Error as error:
            raise BackendError(
                f"The record of what sandboxes committed ({self._path}): {error}. Check that file and its disk. "
                "If you delete it, every existing commit counts as yours."
            ) from None

    def _prepare(self, database: "sqlite3.Connection") -> None:
        version = database.execute("PRAGMA user_version").fetchone()[0]
        LEDGER.require_known(version, self._path)
        database.execute("PRAGMA journal_mode = TRUNCATE")
        if version == 0:
            database.executescript(
                "BEGIN IMMEDIATE; CREATE TABLE IF NOT EXISTS facts (scope TEXT, kind TEXT, key BLOB,"
                f" PRIMARY KEY (scope, kind, key)) WITHOUT ROWID; PRAGMA user_version = {LEDGER.version}; COMMIT"
            )

    def close(self) -> None:
        if self._database is not None:
            self._database.close()
            self._database = None
