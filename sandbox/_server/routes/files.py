"""Files and archives, in and out."""

import shutil
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import IO, Annotated

from anyio.to_thread import run_sync
from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field

from ... import Workspace
from ..._base.errors import file_error
from ..._base.places import state_directory
from ..archives import Upload, copy_out, pack
from ..streaming import CHUNK, download
from .common import SANDBOX, Owned, binary, fleet_of

router = APIRouter(prefix=SANDBOX, tags=["files"])
_BYTES, _TAR = "application/octet-stream", "application/x-tar"
_FILE = "/files/{path:path}"
Directory = Annotated[str, Query(description="A directory, from the workspace root")]


class Unpacked(BaseModel):
    entries: int
    checkpoint: str | None = Field(description="Taken if this archive was the first thing put in the sandbox")


@asynccontextmanager
async def _received(request: Request) -> AsyncIterator[tuple[IO[bytes], int]]:
    """The whole body and its size. It has no name on disk, so an upload that is cut short leaves nothing."""
    with tempfile.SpooledTemporaryFile(CHUNK, dir=str(state_directory("server"))) as body:
        try:
            async for data in request.stream():
                if body.tell() + len(data) <= CHUNK:
                    body.write(data)
                else:
                    await run_sync(body.write, data)
            size = body.tell()
            body.seek(0)
        except OSError as error:
            raise file_error("the upload", error.errno) from None
        yield body, size


def _store(workspace: Workspace, path: str, body: IO[bytes]) -> None:
    with workspace.open_write(path) as file:
        shutil.copyfileobj(body, file, CHUNK)


@router.get(_FILE, response_class=Response, responses={200: binary(_BYTES)})
async def download_file(request: Request, hosted: Owned, path: str) -> Response:
    """The bytes of a regular file."""
    limits = fleet_of(request).settings.limits
    return download(hosted, _BYTES, lambda box, output: copy_out(box.workspace, path, output, limits))


@router.put(_FILE, status_code=204, openapi_extra={"requestBody": binary(_BYTES)})
async def upload_file(request: Request, hosted: Owned, path: str) -> None:
    """Create or replace a file in one step. Its parents are created."""
    async with _received(request) as (body, size), hosted.call(writes=True) as box:
        await hosted.require_room(size)
        await run_sync(_store, box.workspace, path, body)


@router.delete(_FILE, status_code=204)
async def delete_file(hosted: Owned, path: str, recursive: bool = False) -> None:
    """Remove a file, a link, or a directory that is empty unless `recursive`."""
    async with hosted.call() as box:
        await run_sync(partial(box.workspace.remove, path, recursive=recursive))


@router.get("/archive", response_class=Response, responses={200: binary(_TAR)})
async def download_archive(request: Request, hosted: Owned, path: Directory = ".") -> Response:
    """A directory as a tar archive. Its links are as commands left them, so unpack it as you would a stranger's."""
    limits = fleet_of(request).settings.limits
    return download(hosted, _TAR, lambda box, output: pack(box.workspace, path, output, limits))


@router.put("/archive", openapi_extra={"requestBody": binary(_BYTES)})
async def upload_archive(request: Request, hosted: Owned, path: Directory = ".") -> Unpacked:
    """Unpack a tar archive, plain or gzipped. Only the first thing put in a sandbox may hold protected paths."""
    async with _received(request) as (body, _):
        upload = await run_sync(Upload, body, path, fleet_of(request).settings.limits)
        async with hosted.seeding() as unruled:
            if unruled:
                await hosted.require_room(upload.size)
                await run_sync(upload.unpack, unruled)
        async with hosted.call() as box:
            if unruled:
                return Unpacked(entries=len(upload.entries), checkpoint=(await box.checkpoint("upload")).id)
            await hosted.require_room(upload.size)
            await run_sync(upload.unpack, box.workspace)
            return Unpacked(entries=len(upload.entries), checkpoint=None)
