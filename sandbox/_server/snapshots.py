"""Snapshots of hosted sandboxes, and the sandboxes that start from them.

A machine's is an image on the engine, and any other's is an archive of the workspace in the database. Each sandbox that
starts from an image gives it a name of its own, so the engine keeps the image until the last of them has gone.
"""

import gzip
import secrets
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import IO, Any

import anyio
from anyio.to_thread import run_sync

from .. import SandboxError, Workspace, manage
from .._base.errors import file_error
from .._base.places import state_directory
from .archives import pack
from .fleet import Fleet
from .hosted import Hosted
from .problems import invalid
from .settings import Limits
from .storage import disk_marker, remove_saved_disks
from .store.sandboxes import Machine
from .store.snapshots import Stored

Filler = Callable[[Hosted], Awaitable[object]]


def _scratch() -> IO[bytes]:
    return tempfile.TemporaryFile(dir=state_directory("server"))


def _pack(workspace: Workspace, archive: IO[bytes], limits: Limits) -> None:
    """No more than could be unpacked again."""
    output: Any
    try:
        with gzip.GzipFile(fileobj=archive, mode="wb", compresslevel=1) as output:
            pack(workspace, ".", output, limits, "unpacked")
        archive.seek(0)
    except OSError as error:
        raise file_error("the snapshot", error.errno) from None


@asynccontextmanager
async def _packed(fleet: Fleet, hosted: Hosted) -> AsyncIterator[IO[bytes]]:
    with _scratch() as archive:
        async with hosted.call(even_if_paused=True) as box:
            if box.policy.container.writable_root:
                raise invalid("A server's snapshot holds only the workspace, and this policy lets the image change.")
            await run_sync(_pack, box.workspace, archive, fleet.settings.limits)
        yield archive


async def _fill(archive: IO[bytes], hosted: Hosted) -> None:
    archive.seek(0)
    await hosted.unpack(archive, ".")


async def take(fleet: Fleet, hosted: Hosted, label: str, notes: dict[str, Any] | None = None) -> Stored:
    """`notes` are the caller's own, and come back with the snapshot."""
    if not label.isprintable():
        raise invalid("A label is one line of printable characters.")
    snapshots, limits = fleet.records.snapshots, await fleet.limits_of(hosted.record.tenant)
    new = await fleet.records.run(snapshots.begin, hosted.record, label, limits.tenant_snapshots)
    try:
        new = (await _store(fleet, hosted, new))._replace(notes=notes or {})
        await fleet.records.run(snapshots.finish, new)
    except BaseException:
        with anyio.CancelScope(shield=True), suppress(SandboxError):  # A chore then finds it.
            await discard(fleet, new.id)
        raise
    return new


async def _store(fleet: Fleet, hosted: Hosted, new: Stored) -> Stored:
    if not hosted.record.details.is_machine:
        async with _packed(fleet, hosted) as archive:
            return new._replace(size=await run_sync(fleet.records.snapshots.write, new, archive))
    disk_marker(fleet.settings, new.id).touch()
    machine, size = await hosted.save_disk(new.id)
    return new._replace(size=size, image=manage.Disks.image(new.id), machine=machine.model_dump())


async def remove(fleet: Fleet, tenant: str, snapshot_id: str) -> None:
    found = await fleet.records.run(fleet.records.snapshots.find, tenant, snapshot_id)
    await discard(fleet, found.id)


async def discard(fleet: Fleet, snapshot_id: str) -> None:
    """The record goes last, so that a chore finishes what a crash interrupts."""
    await fleet.records.run(fleet.records.snapshots.withdraw, snapshot_id)
    if disk_marker(fleet.settings, snapshot_id).exists():
        await run_sync(remove_saved_disks, fleet.settings, snapshot_id)
    await fleet.records.run(fleet.records.snapshots.forget, snapshot_id)


def filler_of(fleet: Fleet, snapshot: Stored) -> Filler:
    if snapshot.image:
        return partial(Hosted.start_from, image=snapshot.image, machine=Machine.model_validate(snapshot.machine))

    async def fill(hosted: Hosted) -> None:
        with _scratch() as archive:
            await run_sync(fleet.records.snapshots.read, snapshot, archive)
            await _fill(archive, hosted)

    return fill


@asynccontextmanager
async def forking(fleet: Fleet, hosted: Hosted) -> AsyncIterator[Filler]:
    """Fills sandboxes, one at a time, with the files that `hosted` has now."""
    if not hosted.record.details.is_machine:
        async with _packed(fleet, hosted) as archive:
            yield partial(_fill, archive)
        return
    name = f"{hosted.record.id}-{secrets.token_hex(4)}"  # After a crash, it goes with that sandbox.
    try:
        machine, _ = await hosted.save_disk(name)
        yield partial(Hosted.start_from, image=manage.Disks.image(name), machine=machine)
    finally:
        with anyio.CancelScope(shield=True), suppress(SandboxError):
            await run_sync(manage.Disks().remove, name)
