"""One SQLite file for each workspace: objects named by their SHA-256, checkpoints, and what the last scan learnt."""

import errno
import hashlib
import json
import os
import sqlite3
import stat
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from .._base.errors import BackendError, FileError, file_error
from .._base.places import NO_SPACE, state_is_full
from .._workspace.operations import NO_DESCRIPTORS
from .types import Checkpoint

VERSION = 3  # Scopes gained `left_out` in format 2, and `small_ignored` in 3, when checkpoints gained `by_policy`.
CHUNK = 1 << 20
MAX_FILE_BYTES = 4 << 30  # of data: holes do not count
_LOCK_SECONDS = 600
_DELETED_AT_ONCE = 16 << 20  # bytes, which bounds the journal
_PAGE = 4096
_SCHEMA = (
    "CREATE TABLE objects (digest TEXT PRIMARY KEY, data BLOB NOT NULL)",
    "CREATE TABLE checkpoints (number INTEGER PRIMARY KEY, record TEXT, scope TEXT, tree TEXT)",
    "CREATE TABLE scans (path BLOB PRIMARY KEY, fingerprint BLOB, listing TEXT, files INT, partial INT, stamps TEXT)",
    f"PRAGMA user_version = {VERSION}",
)


class Entry(NamedTuple):
    """What is at one path. `digest` names a file's content, a link's target or a directory's `Listing`."""

    mode: int
    size: int = 0
    digest: str = ""
    uid: int = 0
    gid: int = 0
    unsaved: str = ""  # if the content is not in the store, a stamp that changes with it
    partial: bool = False  # a directory that holds more than was recorded

    @property
    def is_directory(self) -> bool:
        return stat.S_ISDIR(self.mode)


Listing = dict[str, Entry]  # all but the directories in one directory, by name
Tree = dict[str, Entry]  # every directory, by its path; "" is the root


class Saved(NamedTuple):
    checkpoint: Checkpoint
    scope: str
    tree: str


@contextmanager
def opened(path: Path) -> Iterator["Store"]:
    """The store, locked against other writers. What was not committed is undone."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Only ever created here: closing a descriptor of a live database would drop this process's locks on it.
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
    except FileExistsError:
        pass
    except OSError as error:
        if error.errno in NO_DESCRIPTORS:
            raise file_error(str(path), error.errno) from None
        if error.errno in NO_SPACE:
            raise state_is_full() from None
        raise BackendError(
            f"Cannot create {path}: {error.strerror}. Set SANDBOX_STATE_DIR to a directory that you can write."
        ) from None
    try:
        database = sqlite3.connect(path, timeout=_LOCK_SECONDS, isolation_level=None, check_same_thread=False)
        with closing(database):
            yield Store(database, path)
    except sqlite3.Error as error:
        remedy = {
            sqlite3.SQLITE_FULL: "Free some space on the state directory's disk. Old checkpoints go with "
            "`sandbox checkpoint --prune --keep 1` (0 drops them all).",
            sqlite3.SQLITE_CANTOPEN: "Check its mode and its disk, and that `ulimit -n` leaves room for more files.",
            sqlite3.SQLITE_BUSY: "Another process is using it; try again when that has finished.",
        }.get(error.sqlite_errorcode, "Check the file and its disk; deleting it discards this workspace's checkpoints.")
        raise BackendError(f"The checkpoint store {path}: {error}. {remedy}") from None


class Store:
    def __init__(self, database: sqlite3.Connection, path: Path) -> None:
        self.sql, self._database, self._path = database.execute, database, path
        if self._version() == 0:
            self.sql("PRAGMA auto_vacuum = FULL")
        self.sql("BEGIN IMMEDIATE")
        if (version := self._version()) == 0:
            for statement in _SCHEMA:
                self.sql(statement)
        elif version > VERSION:
            raise BackendError(f"The checkpoint store {path} has format {version}. Upgrade sandbox to read it.")

    def _version(self) -> int:
        return int(self.sql("PRAGMA user_version").fetchone()[0])

    def commit(self, *, keep_lock: bool = False) -> None:
        if keep_lock:
            self.sql("PRAGMA locking_mode = EXCLUSIVE")
        self.sql("COMMIT")

    def put(self, data: bytes) -> str:
        digest = hashlib.sha256(data).hexdigest()
        self.sql("INSERT OR IGNORE INTO objects VALUES (?, ?)", (digest, data))
        return digest

    def get(self, digest: str) -> bytes:
        row = self.sql("SELECT data FROM objects WHERE digest = ?", (digest,)).fetchone()
        if row is None or hashlib.sha256(row[0]).hexdigest() != digest:
            raise FileError(
                f"Object {digest[:12]} in {self._path} is damaged or was just pruned. Use another checkpoint."
            )
        return bytes(row[0])

    def put_json(self, value: object) -> str:
        return self.put(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())

    def get_json(self, digest: str) -> Any:
        return json.loads(self.get(digest))

    def entries(self, digest: str) -> dict[str, Entry]:
        """A `Listing` or a `Tree`."""
        return {name: Entry(*fields) for name, fields in self.get_json(digest).items()} if digest else {}

    def put_file(self, fd: int, size: int) -> str:
        """Save a file as one object or, if it is large, as a list of chunks. Zeros at their ends are left out."""
        if size <= CHUNK:
            return self.put(os.pread(fd, size, 0).rstrip(b"\0"))
        chunks = []
        for offset in _data_offsets(fd, size):
            if data := os.pread(fd, min(CHUNK, size - offset), offset).rstrip(b"\0"):
                chunks.append((offset, self.put(data)))
        return self.put_json(chunks)

    def chunks(self, entry: Entry) -> list[tuple[int, str]]:
        """Where each object of a file or link belongs. All between them is zeros."""
        if not entry.digest:
            return []
        return [(0, entry.digest)] if entry.size <= CHUNK else self.get_json(entry.digest)

    def content(self, entry: Entry | None) -> Iterator[bytes]:
        if entry is None:
            return
        chunks = dict(self.chunks(entry))
        for offset in range(0, entry.size, CHUNK):
            data = self.get(chunks[offset]) if offset in chunks else b""
            yield data.ljust(min(CHUNK, entry.size - offset), b"\0")

    def add(self, saved: Saved) -> None:
        record = saved.checkpoint.model_dump_json(exclude={"not_restored"})
        self.sql("INSERT INTO checkpoints VALUES (NULL, ?, ?, ?)", (record, saved.scope, saved.tree))
        self.sql(f"PRAGMA user_version = {VERSION}")

    def forget(self, checkpoint: Checkpoint) -> None:
        """Drop a checkpoint, and free none of its objects."""
        for number, record in self.sql("SELECT number, record FROM checkpoints").fetchall():
            if json.loads(record)["id"] == checkpoint.id:
                self.sql("DELETE FROM checkpoints WHERE number = ?", (number,))

    def has(self, checkpoint: str | None) -> bool:
        rows = self.sql("SELECT record FROM checkpoints ORDER BY number DESC LIMIT 100")
        return checkpoint is not None and any(json.loads(record)["id"] == checkpoint for (record,) in rows)

    def checkpoints(self) -> list[Saved]:
        """Oldest first."""
        rows = self.sql("SELECT record, scope, tree FROM checkpoints ORDER BY number")
        return [Saved(Checkpoint.model_validate_json(record), scope, tree) for record, scope, tree in rows]

    def retain(self, kept: list[Saved], also: Iterable[str]) -> None:
        """Drop every other checkpoint, and every object that neither these nor `also` need. Commits."""
        listings = {entry.digest for saved in kept for entry in self.entries(saved.tree).values()}
        live = {*also, *listings, *(saved.scope for saved in kept), *(saved.tree for saved in kept)}
        for listing in listings:
            for entry in self.entries(listing).values():
                live.update((entry.digest, *(digest for _, digest in self.chunks(entry))))
        self.commit(keep_lock=True)
        # What refers to objects goes first, so that the store is whole after every step.
        ids = {saved.checkpoint.id for saved in kept}
        records = self.sql("SELECT rowid, record FROM checkpoints").fetchall()
        self._delete("checkpoints", [row for row, record in records if json.loads(record)["id"] not in ids])
        scans = self.sql("SELECT rowid, listing FROM scans").fetchall()
        self._delete("scans", [row for row, listing in scans if listing not in listings])
        batch, size = [], 0
        for row, digest, length in self.sql("SELECT rowid, digest, length(data) FROM objects").fetchall():
            if digest not in live:
                batch.append(row)
                if (size := size + length + _PAGE) > _DELETED_AT_ONCE:
                    self._delete("objects", batch)
                    batch, size = [], 0
        self._delete("objects", batch)

    def _delete(self, table: str, rows: list[int]) -> None:
        """Deleting needs room for a journal. Only where the disk has none is that kept in memory, for one step."""
        for journal in ("DELETE", "MEMORY"):
            try:
                self.sql(f"PRAGMA journal_mode = {journal}")
                self.sql("BEGIN IMMEDIATE")
                for row in rows:
                    self.sql(f"DELETE FROM {table} WHERE rowid = ?", (row,))
                self.commit()
                return
            except sqlite3.OperationalError as error:
                if journal == "MEMORY" or error.sqlite_errorcode not in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_CANTOPEN):
                    raise
                self._database.rollback()
                self.sql("PRAGMA journal_mode = OFF")  # closes the journal's file, which older versions would reuse


def _data_offsets(fd: int, size: int) -> list[int]:
    """The chunks of a file that are not holes. A terabyte of holes costs a command nothing, so it must cost us none."""
    offsets: list[int] = []
    offset = 0
    while offset < size:
        try:
            offset = os.lseek(fd, offset, os.SEEK_DATA) // CHUNK * CHUNK
        except OSError as error:
            if error.errno == errno.ENXIO:
                break
            raise
        if len(offsets) * CHUNK >= MAX_FILE_BYTES:
            raise OSError(errno.EFBIG, "")
        if offset < size:
            offsets.append(offset)
        offset += CHUNK
    return offsets
