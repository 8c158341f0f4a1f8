"""The store: content by its SHA-256, kept for as long as a named root needs it.

A root is a tree with a kind, a name and a record of its owner's. A checkpoint is one. So are the two sides of an
apply, and the person's versions of the protected files while a sandbox is open.

A store is one SQLite file, and has one writer at a time. Each owner has a file of its own (a workspace, a view or an
open sandbox), so a long checkpoint never holds up protection, and what an owner has saved goes with it.
"""

import json
import os
import sqlite3
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from .._base.durable import flush, flush_directory
from .._base.errors import BackendError, FileError, file_error
from .._base.places import NO_SPACE, has_space, state_is_full
from .._state.formats import STORE
from .._workspace.operations import NO_DESCRIPTORS
from .entry import CHUNK, Entry, Pieces, as_json, content_digest, digest_of, split

_LOCK_SECONDS = 600  # The first checkpoint of a large workspace takes minutes.
_DELETED_AT_ONCE = 16 << 20  # bytes, which bounds the journal
_PAGE = 4096
_ROOTS = "CREATE TABLE roots (number INTEGER PRIMARY KEY, kind TEXT, name TEXT, record TEXT, tree TEXT, keeps TEXT)"
_SCHEMA = (
    "CREATE TABLE objects (digest TEXT PRIMARY KEY, data BLOB NOT NULL)",
    _ROOTS,
    "CREATE TABLE scans (path BLOB PRIMARY KEY, fingerprint BLOB, listing TEXT, files INT, partial INT, stamps TEXT)",
)
_REMEDIES = {
    sqlite3.SQLITE_FULL: "Free some space on the state directory's disk. Old checkpoints go with "
    "`sandbox checkpoint --prune --keep 1` (0 drops them all).",
    sqlite3.SQLITE_CANTOPEN: "Check its mode and its disk, and that `ulimit -n` leaves room for more files.",
    sqlite3.SQLITE_BUSY: "Another process is using it; try again when that has finished.",
}
_OTHER_REMEDY = "Check the file and its disk; deleting it discards the checkpoints or other saved files that it holds."


class NamedRoot(NamedTuple):
    kind: str
    name: str
    record: dict[str, Any]  # whatever its owner needs, as JSON
    tree: str  # the digest of a `Tree`
    keeps: Sequence[str] = ()  # the digests of other objects that the record names


class LastScan(NamedTuple):
    """What a scan found in one directory. It only saves the next one from reading the same files again."""

    fingerprint: bytes | None  # of the names, their stamps and the rules; None if any stamp was too recent to trust
    listing: str
    files: int
    partial: bool


@contextmanager
def opened(path: Path) -> Iterator["Store"]:
    """The store, made if need be and locked against other writers. What was not committed is undone."""
    _create_file(path)
    with _connected(path, path) as database:
        store = Store(database, path)
        store.begin()
        yield store


@contextmanager
def written_whole(path: Path) -> Iterator["Store"]:
    """An empty store, which replaces the file in one step after the block. It needs no journal and no lock."""
    scratch = path.with_suffix(".new")
    scratch.unlink(missing_ok=True)
    _create_file(scratch)
    try:
        with _connected(scratch, path) as database:
            database.execute("PRAGMA journal_mode = OFF")
            database.execute("PRAGMA synchronous = OFF")
            store = Store(database, path)
            store.begin()
            yield store
            store.commit()
    except BackendError:
        if not has_space(str(path.parent)):
            raise state_is_full() from None
        raise
    with open(scratch, "rb") as file:
        flush(file.fileno())
    os.rename(scratch, path)
    flush_directory(path.parent)


@contextmanager
def read_whole(path: Path) -> Iterator["Store"]:
    """A store that `written_whole` made. It never changes, so reading takes no lock and waits for nobody."""
    with _connected(f"{path.as_uri()}?immutable=1&mode=ro", path) as database:
        store = Store(database, path)
        STORE.require_known(store.version(), path)
        yield store


def _create_file(path: Path) -> None:
    """SQLite would make it readable by everyone."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # An existing file is never opened here: closing any descriptor of it would drop this process's locks on it.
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


@contextmanager
def _connected(address: Path | str, shown: Path) -> Iterator[sqlite3.Connection]:
    is_uri = isinstance(address, str)
    try:
        database = sqlite3.connect(
            address, timeout=_LOCK_SECONDS, isolation_level=None, check_same_thread=False, uri=is_uri
        )
        with closing(database):
            yield database
    except sqlite3.Error as error:
        remedy = _REMEDIES.get(error.sqlite_errorcode, _OTHER_REMEDY)
        raise BackendError(f"The store {shown}: {error}. {remedy}") from None


class Store:
    def __init__(self, database: sqlite3.Connection, path: Path) -> None:
        self._database = database
        self._sql = database.execute
        self._path = path

    def version(self) -> int:
        return int(self._sql("PRAGMA user_version").fetchone()[0])

    def begin(self) -> None:
        version = self.version()
        if version == 0:
            self._sql("PRAGMA auto_vacuum = FULL")  # Deleting then gives the room back.
        elif version < STORE.version:
            self._even_on_a_full_disk(self._upgrade)
        self._sql("BEGIN IMMEDIATE")
        # Another process may have made or upgraded the store while we waited for the lock.
        version = self.version()
        STORE.require_known(version, self._path)
        if version == 0:
            for statement in _SCHEMA:
                self._sql(statement)
            self._sql(f"PRAGMA user_version = {STORE.version}")

    def _upgrade(self) -> None:
        """Versions 1 to 3 held only checkpoints, in a table of their own. The objects are as they were."""
        if self.version() >= STORE.version:
            return
        rows = self._sql("SELECT record, scope, tree FROM checkpoints ORDER BY number").fetchall()
        self._sql("DROP TABLE checkpoints")
        self._sql(_ROOTS)
        for record, scope, tree in rows:
            checkpoint = json.loads(record)
            keeps = [scope]
            if self.has(scope):  # One damaged checkpoint must not close the others.
                keeps += self.get_json(scope)["ignore_files"].values()
            self.add(NamedRoot("checkpoint", checkpoint["id"], {"checkpoint": checkpoint, "scope": scope}, tree, keeps))
        self._sql(f"PRAGMA user_version = {STORE.version}")

    def commit(self, *, keep_lock: bool = False) -> None:
        """With `keep_lock`, nobody can prune what the caller is about to read."""
        if keep_lock:
            self._sql("PRAGMA locking_mode = EXCLUSIVE")
        self._sql("COMMIT")

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """For changes after `commit`. If the block fails, closing the store undoes them."""
        self._sql("BEGIN IMMEDIATE")
        yield
        self.commit()

    # Objects.

    def put(self, data: bytes) -> str:
        digest = digest_of(data)
        self._sql("INSERT OR IGNORE INTO objects VALUES (?, ?)", (digest, data))
        return digest

    def _read(self, digest: str) -> bytes | None:
        row = self._sql("SELECT data FROM objects WHERE digest = ?", (digest,)).fetchone()
        if row is None or digest_of(row[0]) != digest:
            return None
        return bytes(row[0])

    def has(self, digest: str) -> bool:
        return self._read(digest) is not None

    def get(self, digest: str) -> bytes:
        data = self._read(digest)
        if data is None:
            raise FileError(
                f"Object {digest[:12]} in {self._path} is damaged or was just pruned. Use another checkpoint."
            )
        return data

    def put_json(self, value: object) -> str:
        return self.put(as_json(value))

    def get_json(self, digest: str) -> Any:
        return json.loads(self.get(digest))

    # Entries.

    def put_entries(self, entries: Mapping[str, Entry]) -> str:
        """Save a `Listing` or a `Tree` whose content is in the store already."""
        return self.put_json({name: entry.stored() for name, entry in entries.items()})

    def entries(self, digest: str) -> dict[str, Entry]:
        if not digest:
            return {}
        return {name: Entry(*fields) for name, fields in self.get_json(digest).items()}

    def put_content(self, entry: Entry) -> None:
        """Save what the entry has in memory."""
        if entry.digest and entry.content is not None:
            content_digest(split(entry.content), entry.size, self.put)

    def _chunks(self, entry: Entry) -> list[tuple[int, str]]:
        """The offset and digest of each object of a file or a link."""
        if not entry.digest:
            return []
        if entry.size <= CHUNK:
            return [(0, entry.digest)]
        return [(offset, digest) for offset, digest in self.get_json(entry.digest)]

    def pieces(self, entry: Entry) -> Pieces:
        return ((offset, self.get(digest)) for offset, digest in self._chunks(entry))

    def content(self, entry: Entry | None) -> Iterator[bytes]:
        """All of a file's bytes, with the zeros that are not stored."""
        if entry is None:
            return
        chunks = dict(self._chunks(entry))
        for offset in range(0, entry.size, CHUNK):
            data = self.get(chunks[offset]) if offset in chunks else b""
            yield data.ljust(min(CHUNK, entry.size - offset), b"\0")

    def load(self, entry: Entry) -> Entry:
        """The same entry with its content in memory. The caller has checked its size."""
        if entry.is_directory:
            return entry._replace(content=b"")
        if entry.unsaved:
            return entry
        return entry._replace(content=b"".join(self.content(entry)))

    # Roots.

    def add(self, root: NamedRoot) -> None:
        """It takes the place of a root of the same kind and name."""
        self.remove(root.kind, root.name)
        row = root.kind, root.name, json.dumps(root.record), root.tree, json.dumps(root.keeps)
        self._sql("INSERT INTO roots VALUES (NULL, ?, ?, ?, ?, ?)", row)

    def remove(self, kind: str, name: str) -> None:
        """Its objects stay until `prune`."""
        self._sql("DELETE FROM roots WHERE kind = ? AND name = ?", (kind, name))

    def find(self, kind: str, name: str) -> NamedRoot | None:
        found = self._select("WHERE kind = ? AND name = ?", kind, name)
        return found[0] if found else None

    def newest(self, kind: str) -> NamedRoot | None:
        found = self._select("WHERE kind = ? ORDER BY number DESC LIMIT 1", kind)
        return found[0] if found else None

    def roots(self, kind: str) -> list[NamedRoot]:
        """Oldest first."""
        return self._select("WHERE kind = ? ORDER BY number", kind)

    def _select(self, condition: str, *values: str) -> list[NamedRoot]:
        rows = self._sql(f"SELECT kind, name, record, tree, keeps FROM roots {condition}", values)
        return [
            NamedRoot(kind, name, json.loads(record), tree, json.loads(keeps))
            for kind, name, record, tree, keeps in rows
        ]

    # What the last scan found.

    def last_scan(self, directory: str) -> LastScan:
        query = "SELECT fingerprint, listing, files, partial FROM scans WHERE path = ?"
        row = self._sql(query, (os.fsencode(directory),)).fetchone()
        return LastScan(*row) if row else LastScan(None, "", 0, False)

    def last_stamps(self, directory: str) -> dict[str, list[int]]:
        """These are large, and needed only for a directory that has changed."""
        row = self._sql("SELECT stamps FROM scans WHERE path = ?", (os.fsencode(directory),)).fetchone()
        return json.loads(row[0]) if row else {}

    def note_scan(self, directory: str, scan: LastScan, stamps: Mapping[str, Sequence[int]]) -> None:
        row = os.fsencode(directory), *scan, json.dumps(stamps)
        self._sql("INSERT OR REPLACE INTO scans VALUES (?, ?, ?, ?, ?, ?)", row)

    # Freeing room.

    def prune(self, kind: str, names: Collection[str]) -> None:
        """Drop these roots, and every object that no other root needs. It commits, and works on a full disk."""
        kept = [root for root in self._select("") if root.kind != kind or root.name not in names]
        needed = self._objects_of(kept)
        self.commit(keep_lock=True)
        # What refers to objects goes first, so that the store is whole after every step.
        roots = self._sql("SELECT rowid, name FROM roots WHERE kind = ?", (kind,)).fetchall()
        self._delete("roots", [row for row, name in roots if name in names])
        scans = self._sql("SELECT rowid, listing FROM scans").fetchall()
        self._delete("scans", [row for row, listing in scans if listing not in needed])
        for batch in self._batches_of_garbage(needed):
            self._delete("objects", batch)

    def _objects_of(self, roots: list[NamedRoot]) -> set[str]:
        needed = {digest for root in roots for digest in (root.tree, *root.keeps)}
        pending = [root.tree for root in roots]
        listed: set[str] = set()  # Most listings are shared between checkpoints, and are read only once.
        while pending:
            for entry in self.entries(pending.pop()).values():
                needed.add(entry.digest)
                if not entry.is_directory:
                    needed.update(digest for _, digest in self._chunks(entry))
                elif entry.digest not in listed:
                    listed.add(entry.digest)
                    pending.append(entry.digest)
        return needed

    def _batches_of_garbage(self, needed: set[str]) -> Iterator[list[int]]:
        batch: list[int] = []
        size = 0
        for row, digest, length in self._sql("SELECT rowid, digest, length(data) FROM objects").fetchall():
            if digest in needed:
                continue
            batch.append(row)
            size += length + _PAGE
            if size > _DELETED_AT_ONCE:
                yield batch
                batch = []
                size = 0
        yield batch

    def _delete(self, table: str, rows: list[int]) -> None:
        statement = f"DELETE FROM {table} WHERE rowid = ?"
        self._even_on_a_full_disk(partial(self._database.executemany, statement, [(row,) for row in rows]))

    def _even_on_a_full_disk(self, change: Callable[[], object]) -> None:
        """One transaction. Even deleting needs room for a journal, which is kept in memory if the disk has none."""
        try:
            self._with_journal(change, journal="DELETE")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode not in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_CANTOPEN):
                raise
            self._database.rollback()
            self._sql("PRAGMA journal_mode = OFF")  # This closes the journal's file, which older versions would reuse.
            self._with_journal(change, journal="MEMORY")
            self._sql("PRAGMA journal_mode = DELETE")

    def _with_journal(self, change: Callable[[], object], journal: str) -> None:
        self._sql(f"PRAGMA journal_mode = {journal}")
        with self.transaction():
            change()
