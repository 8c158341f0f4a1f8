"""Restoring a back-up. All that can be checked is checked before anything changes."""

import json
import os
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError
from sqlalchemy import Table, delete, select

from ... import BackendError, PolicyError, checkpoint_files, remove_containers, remove_workspace
from ..._base.places import state_directory
from ..._state.formats import BACKUP, SERVER_DATABASE
from ..._state.locks import locked
from ..storage import remove_directory
from ..store import tables
from ..store.database import Database, open_database
from ..store.sealing import load_key
from ..store.signing import variables_of_snapshot
from ..store.snapshots import DESCRIPTION
from . import contents, disks, files, rows

_DAMAGE = (zipfile.BadZipFile, zlib.error, tarfile.TarError, EOFError, KeyError, ValueError, NotImplementedError)


@dataclass(frozen=True)
class Destination:
    database: str | None
    workspaces: Path
    owner: tuple[int, int] | None
    key_file: Path | None
    replace: bool = False  # what the server has now
    without_variables: bool = False


def restore(source: Path, destination: Destination) -> int:
    """Returns how many sandboxes there are."""
    running = PolicyError("A server is using these records. Stop it and every replica, and then restore.")
    try:
        with zipfile.ZipFile(source) as archive:
            restorer = _Restorer(archive, _checked_manifest(archive, source), destination)
            with locked(state_directory("server") / "lock", running), open_database(destination.database) as database:
                if _has_replicas(database):
                    raise running
                return restorer.run(database)
    except _DAMAGE:
        raise _damaged(source) from None
    except OSError as error:
        raise PolicyError(f"Cannot restore {source}: {error}. Correct that, and restore again.") from None


def _damaged(source: Path) -> PolicyError:
    return PolicyError(f"{source} is damaged or cut short, or is no file of `sandbox backup`. Use another.")


def _checked_manifest(archive: zipfile.ZipFile, source: Path) -> contents.Manifest:
    fields = BACKUP.decode(archive.read(contents.MANIFEST), source)
    with suppress(ValidationError):
        manifest = contents.Manifest.model_validate(fields)
        SERVER_DATABASE.require_known(manifest.database, source)
        if archive.testzip() is None:
            return manifest
    raise _damaged(source)


def _has_replicas(database: Database) -> bool:
    with database.connected() as connection:
        living = select(tables.replicas.c.id).where(tables.replicas.c.until > database.now)
        return database.is_shared and connection.execute(living).first() is not None


class _Restorer:
    def __init__(self, archive: zipfile.ZipFile, manifest: contents.Manifest, destination: Destination) -> None:
        self._archive, self._manifest, self._destination = archive, manifest, destination
        self._entries = set(archive.namelist())

    def run(self, database: Database) -> int:
        if not self._destination.replace:
            self._require_empty(database)
        self._require_key()
        if self._manifest.disks:
            self._restore_disks()  # This is first, since an engine is the likeliest to fail.
        for sandbox_id in self._manifest.sandboxes:
            if contents.workspace_entry(sandbox_id) in self._entries:
                self._restore_workspace(sandbox_id)
        os.sync()  # The files must be on the disk before any record names them.
        with database.alone() as connection:
            for table in rows.SAVED:
                rows.write_all(database, connection, table, self._rows(table))
            connection.execute(delete(tables.readings))
            connection.execute(delete(tables.encryption))  # The next start tries its key on the variables.
        return len(self._manifest.sandboxes)

    def _rows(self, table: Table) -> Iterator[rows.Row]:
        with self._archive.open(contents.table_entry(table.name)) as lines:
            for row in rows.for_restore(table, (rows.decode(table, line) for line in lines), self._manifest):
                if table is tables.sandboxes and self._destination.without_variables:
                    row["variables"] = None
                yield row

    def _require_empty(self, database: Database) -> None:
        with database.connected() as connection:
            kept = (tables.sandboxes, tables.snapshots, tables.templates)
            has_records = any(connection.execute(select(table.c.id).limit(1)).first() for table in kept)
        directories = (self._destination.workspaces / each for each in self._manifest.sandboxes)
        if has_records or any(map(os.path.lexists, directories)):
            raise PolicyError(
                "This server has sandboxes, snapshots or templates already. To give them up for those of the back-up, "
                "pass --replace. Otherwise name another SANDBOX_STATE_DIR or --database, and other --workspaces."
            )

        if self._manifest.disks and disks.on_the_engine() & set(self._manifest.disks):
            raise PolicyError(
                "The engine has machines or snapshots of this back-up already, and they may be another server's. "
                "To give up their disks for those of the back-up, pass --replace. Otherwise use another engine."
            )

    def _restore_disks(self) -> None:
        held = disks.Held(self._destination.workspaces, self._manifest.id)
        with held.temporarily(), self._archive.open(contents.DISKS) as saved:
            held.load(saved)
            for owner_id in self._manifest.disks:
                held.put_in_place(owner_id)

    def _require_key(self) -> None:
        sealed = [row for row in self._rows(tables.sandboxes) if row["variables"] is not None]
        of_snapshots = list(self._variables_of_snapshots())
        if self._destination.without_variables or not (sealed or of_snapshots):
            return
        key = load_key(self._destination.key_file)
        try:
            for row in sealed:
                key.unseal(row["id"], row["variables"])
            for tenant, variables in of_snapshots:
                variables_of_snapshot(key, tenant, variables)
        except BackendError:
            raise PolicyError(
                f"The back-up's variables were encrypted with another key than {key.file}. Copy the old server's key "
                "there, or name it with --key-file. If it is lost, pass --without-variables."
            ) from None

    def _variables_of_snapshots(self) -> Iterator[tuple[str, str]]:
        """Each after its tenant, and still encrypted."""
        tenants = {row["id"]: row["tenant"] for row in self._rows(tables.snapshots)}
        for piece in self._rows(tables.snapshot_pieces):
            if piece["number"] == DESCRIPTION and piece["snapshot"] in tenants:
                notes = json.loads(piece["data"]).get("notes", {})
                if variables := notes.get("env"):
                    yield tenants[piece["snapshot"]], variables

    def _restore_workspace(self, sandbox_id: str) -> None:
        directory = self._destination.workspaces / sandbox_id
        staged = directory.with_name(".restoring")
        remove_workspace(staged)  # An earlier restore may have been cut short.
        staged.mkdir(mode=0o700)
        if self._destination.owner:
            os.chown(staged, *self._destination.owner)
        with self._archive.open(contents.workspace_entry(sandbox_id)) as packed:
            files.unpack(packed, staged)

        if directory.exists():
            # A container may have outlived its server, and would go on with the old directory.
            with suppress(BackendError):  # An engine that is down, or absent, runs none.
                remove_containers(directory)
            remove_directory(directory)
        staged.rename(directory)
        self._restore_checkpoints(sandbox_id, directory)

    def _restore_checkpoints(self, sandbox_id: str, directory: Path) -> None:
        """Their file is named after the workspace's path, which may be another here."""
        for path in (paths := checkpoint_files(directory)):
            path.unlink(missing_ok=True)
        if (name := contents.checkpoints_entry(sandbox_id)) in self._entries:
            store = paths[-1]
            store.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            store.touch(0o600)
            with self._archive.open(name) as saved, store.open("wb") as file:
                shutil.copyfileobj(saved, file)
