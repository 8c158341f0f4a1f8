"""Snapshots of hosted sandboxes, and the sandboxes that start from them."""

import gzip
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import IO, Any

import anyio
from anyio.to_thread import run_sync

from .. import SandboxError, Workspace
from .._base.errors import file_error
from .._base.places import state_directory
from .archives import pack
from .fleet import Fleet
from .hosted import Hosted
from .problems import invalid
from .settings import Limits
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
        async with hosted.call() as box:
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
        async with _packed(fleet, hosted) as archive:
            new = new._replace(size=await run_sync(snapshots.write, new, archive), notes=notes or {})
        await fleet.records.run(snapshots.finish, new)
    except BaseException:
        with anyio.CancelScope(shield=True), suppress(SandboxError):  # A chore then finds it.
            await discard(fleet, new.id)
        raise
    return new


async def remove(fleet: Fleet, tenant: str, snapshot_id: str) -> None:
    found = await fleet.records.run(fleet.records.snapshots.find, tenant, snapshot_id)
    await discard(fleet, found.id)


async def discard(fleet: Fleet, snapshot_id: str) -> None:
    await fleet.records.run(fleet.records.snapshots.forget, snapshot_id)


def filler_of(fleet: Fleet, snapshot: Stored) -> Filler:
    async def fill(hosted: Hosted) -> None:
        with _scratch() as archive:
            await run_sync(fleet.records.snapshots.read, snapshot, archive)
            await _fill(archive, hosted)

    return fill


@asynccontextmanager
async def forking(fleet: Fleet, hosted: Hosted) -> AsyncIterator[Filler]:
    """Fills sandboxes, one at a time, with the files that `hosted` has now."""
    async with _packed(fleet, hosted) as archive:
        yield partial(_fill, archive)
