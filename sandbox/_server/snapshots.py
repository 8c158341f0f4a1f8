"""Snapshots of hosted sandboxes, and the sandboxes that start from them."""

import gzip
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import IO, Any

from anyio.to_thread import run_sync

from .. import Workspace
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


async def take(fleet: Fleet, hosted: Hosted, label: str) -> Stored:
    if not label.isprintable():
        raise invalid("A label is one line of printable characters.")
    snapshots, limit = fleet.records.snapshots, fleet.settings.limits.tenant_snapshots
    await run_sync(snapshots.require_room, hosted.record.tenant, limit)
    async with _packed(fleet, hosted) as archive:
        return await run_sync(snapshots.add, hosted.record, label, archive, limit)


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
