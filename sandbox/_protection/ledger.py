"""What a history cannot tell about protected files, remembered from one opening to the next."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Literal

from .._base.errors import BackendError
from .._base.places import state_directory, state_root

if TYPE_CHECKING:
    import sqlite3

VERSION = 1
EVERYWHERE = ""  # the scope of what holds in every repository
Kind = Literal[
    "tainted",  # a version of a protected file that a sandbox put into a history, where no gate held it
    "unread",  # a commit of a sandbox's whose content is not known; only stored ledgers have these
    "approved",  # a version that is the person's, though it may be in no commit of theirs
    "brought",  # a version that a sandbox checked out where the person had no file
    "made",  # a repository that a sandbox made
]
_LOCK_SECONDS = 30


def scope_of(common_directory: str) -> str:
    """Stays the same when a repository is renamed."""
    with suppress(OSError):
        return str(os.stat(common_directory).st_ino)
    return "gone"


class Ledger:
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
            with self._opened() as database, database:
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
        if version > VERSION:
            raise BackendError(f"{self._path} has format {version}. Upgrade sandbox to read it.")
        database.execute("PRAGMA journal_mode = TRUNCATE")
        if version == 0:
            database.executescript(
                "BEGIN IMMEDIATE; CREATE TABLE IF NOT EXISTS facts (scope TEXT, kind TEXT, key BLOB,"
                f" PRIMARY KEY (scope, kind, key)) WITHOUT ROWID; PRAGMA user_version = {VERSION}; COMMIT"
            )

    def close(self) -> None:
        if self._database is not None:
            self._database.close()
            self._database = None
