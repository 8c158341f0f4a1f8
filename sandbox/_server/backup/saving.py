"""Taking a back-up."""

import os
import shutil
import sqlite3
import tempfile
import time
import zipfile
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO

from sqlalchemy import select

from ... import PolicyError, SandboxError, checkpoint_files
from ..._base.durable import flush, flush_directory
from ..._state.formats import BACKUP, SERVER_DATABASE
from ..store import tables
from ..store.database import Database, open_database, sqlite_file
from ..store.sandboxes import OWN_TENANT, Details
from . import contents, disks, files, rows

_STORE_LOCK_SECONDS = 600  # A large checkpoint may be being written.


@dataclass
class Saved:
    sandboxes: int = 0
    notes: list[str] = field(default_factory=list)  # what the operator should know about single sandboxes


def back_up(target: Path, address: str | None, workspaces: Path) -> Saved:
    """The file appears whole, or not at all. Only its owner can read it."""
    if not (address or sqlite_file().exists()):
        raise PolicyError(
            f"There are no records at {sqlite_file()}. Set SANDBOX_STATE_DIR or --database as the server has."
        )
    if os.path.lexists(target):
        raise PolicyError(f"{target} exists already. Name a new file, so that no back-up is lost to one that fails.")
    try:
        with (
            open_database(address) as database,
            tempfile.TemporaryDirectory(dir=target.parent, prefix=".backup-") as scratch,
        ):
            draft = Path(scratch, "draft")
            draft.touch(0o600)
            with draft.open("wb") as file:
                with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
                    saved = _Saver(archive, database, workspaces, Path(scratch)).run()
                file.flush()
                flush(file.fileno())
            draft.rename(target)
        flush_directory(target.parent)
    except (OSError, sqlite3.Error) as error:
        raise PolicyError(f"Cannot write the back-up {target}: {error}. Check its folder and its disk.") from None
    return saved


class _Saver:
    def __init__(self, archive: zipfile.ZipFile, database: Database, workspaces: Path, scratch: Path) -> None:
        self._archive, self._database, self._workspaces, self._scratch = archive, database, workspaces, scratch
        self._notes: list[str] = []
        self._disks = disks.Held(workspaces)

    def run(self) -> Saved:
        manifest = contents.Manifest(created=time.time(), database=SERVER_DATABASE.version, id=self._disks.id)
        sandboxes, images = self._save_tables()
        with self._disks.temporarily():
            for sandbox_id, details in sandboxes.items():
                if self._unless_deleted("sandbox", sandbox_id, partial(self._save_sandbox, sandbox_id, details)):
                    manifest.sandboxes.append(sandbox_id)
            for snapshot_id, image in images.items():
                if not self._unless_deleted("snapshot", snapshot_id, partial(self._disks.add, snapshot_id, image)):
                    manifest.lost_snapshots.append(snapshot_id)
            kept = {*manifest.sandboxes, *images} - {*manifest.lost_snapshots}
            manifest.disks = [each for each in self._disks.owners if each in kept]
            if manifest.disks:
                with self._open(contents.DISKS) as output:
                    self._disks.export(output)
        self._archive.writestr(contents.MANIFEST, BACKUP.encode(manifest.model_dump()))
        return Saved(len(manifest.sandboxes), self._notes)

    def _unless_deleted(self, kind: str, owner_id: str, save: Callable[[], None]) -> bool:
        """Returns False if it has been deleted meanwhile. Some of its files may then be missing."""
        try:
            save()
        except SandboxError as error:
            if self._still_exists(kind, owner_id):
                raise PolicyError(f"The {kind} {owner_id} cannot be saved, so no back-up was made. {error}") from None
        return self._still_exists(kind, owner_id)

    def _open(self, name: str) -> IO[bytes]:
        return self._archive.open(name, "w", force_zip64=True)

    def _save_tables(self) -> tuple[dict[str, Details], dict[str, str]]:
        """Returns the tenants' sandboxes, and the images of those snapshots that are images, each by its id."""
        with self._database.at_one_moment() as connection:
            for table in rows.SAVED:
                with self._open(contents.table_entry(table.name)) as output:
                    output.writelines(map(rows.encode, rows.read_all(connection, table)))
            sandboxes = {
                row["id"]: Details.model_validate(row["details"])
                for row in rows.read_all(connection, tables.sandboxes)
                if row["tenant"] != OWN_TENANT and not row["doomed"]
            }
            return sandboxes, rows.images_of_snapshots(connection)

    def _still_exists(self, kind: str, owner_id: str) -> bool:
        query = select(tables.sandboxes.c.id).filter_by(doomed=0)
        if kind == "snapshot":
            query = select(tables.snapshots.c.id).where(tables.snapshots.c.size.is_not(None))
        with self._database.connected() as connection:
            return connection.execute(query.filter_by(id=owner_id)).first() is not None

    def _save_sandbox(self, sandbox_id: str, details: Details) -> None:
        if details.is_machine:
            self._disks.add(sandbox_id, details.image or "")
            return
        if details.on_a_claim:
            self._notes.append(f"{sandbox_id}: its files are not saved. Take a snapshot of its claim in the cluster.")
            return
        directory = self._workspaces / sandbox_id
        if not directory.is_dir():
            raise PolicyError(f"{directory} is missing. Set --workspaces as the server has, or delete that sandbox.")
        self._save_workspace(sandbox_id, directory)
        *_, store = checkpoint_files(directory)
        if store.exists():
            self._save_checkpoints(sandbox_id, store)

    def _save_workspace(self, sandbox_id: str, directory: Path) -> None:
        with tempfile.TemporaryFile(dir=self._scratch) as packed:
            outcome = files.pack(directory, packed)
            packed.seek(0)
            with self._open(contents.workspace_entry(sandbox_id)) as output:
                shutil.copyfileobj(packed, output)
        if not outcome.is_of_one_moment:
            self._notes.append(f"{sandbox_id}: it kept changing, so its files are not all of the same moment.")
        if left_out := outcome.unreadable:
            self._notes.append(f"{sandbox_id}: {len(left_out)} paths cannot be read, such as {left_out[0][:200]!r}.")

    def _save_checkpoints(self, sandbox_id: str, store: Path) -> None:
        with tempfile.NamedTemporaryFile(dir=self._scratch) as copy:
            _copy_database(store, Path(copy.name))
            self._archive.write(copy.name, contents.checkpoints_entry(sandbox_id))


def _copy_database(source: Path, target: Path) -> None:
    """SQLite's own copy is of one moment, whatever its writer does."""
    try:
        opened = sqlite3.connect(f"{source.as_uri()}?mode=rw", timeout=_STORE_LOCK_SECONDS, uri=True)
        with closing(opened), closing(sqlite3.connect(target)) as copy:
            # This takes the lock, with a bounded wait. `backup` would wait for it without end.
            opened.execute("BEGIN")
            opened.execute("SELECT count(*) FROM sqlite_master").fetchall()
            opened.backup(copy)
    except sqlite3.Error as error:
        raise PolicyError(f"Its checkpoints, {source}: {error}.") from None
