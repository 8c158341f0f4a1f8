"""The bytes of files, in and out, and the check that a sandbox is there."""

import gzip
import zlib
from collections.abc import AsyncIterator
from typing import IO

from anyio.to_thread import run_sync
from starlette.datastructures import UploadFile
from starlette.requests import Request
from starlette.responses import Response

from ..archives import CHUNK
from ..hosted import Hosted
from ..problems import as_json, invalid, too_large
from ..routes.common import fleet_of
from ..streaming import Streamed, Write, received
from .scripts import EXISTS, run
from .wire import Json, absolute, get, post, require_default_user, unsupported

_MAX_FILES = 1000
_READ = EXISTS + '[ -f "$1" ] || { echo it is not a regular file >&2; exit 1; }; exec cat "$1"'


async def _health(request: Request) -> Response:
    return Response(status_code=204)


async def _download(request: Request) -> Response:
    require_default_user(request)
    hosted: Hosted = request.scope["hosted"]

    async def produce(write: Write) -> None:
        async with hosted.call() as box:
            await run(box, _READ, absolute(hosted, request.query_params.get("path", "")), on_output=write)

    return Streamed(produce, "application/octet-stream")


async def _upload(request: Request) -> Response:
    require_default_user(request)
    path = request.query_params.get("path")
    if any(name.startswith("x-metadata-") for name in request.headers):
        raise unsupported("metadata on files")
    if request.headers.get("content-type", "").startswith("multipart/"):
        async with request.form(max_files=_MAX_FILES, max_fields=0) as form:
            files = [each for _, each in form.multi_items() if isinstance(each, UploadFile)]
            return as_json([await _store(request, path or each.filename, each.file, each.size or 0) for each in files])
    async with received(request.stream()) as (body, size):
        if request.headers.get("content-encoding") != "gzip":
            return as_json([await _store(request, path, body, size)])
        limit = fleet_of(request).settings.limits.unpacked
        async with received(_unzipped(body, limit)) as (plain, size):
            return as_json([await _store(request, path, plain, size)])


async def _pieces(file: IO[bytes] | gzip.GzipFile) -> AsyncIterator[bytes]:
    while data := await run_sync(file.read, CHUNK):
        yield data


async def _unzipped(body: IO[bytes], limit: int) -> AsyncIterator[bytes]:
    try:
        async for data in _pieces(file := gzip.GzipFile(fileobj=body, mode="rb")):
            if file.tell() > limit:
                raise too_large("The unpacked size", limit, "unpacked")
            yield data
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise invalid("The body is not whole gzip data.") from None


async def _store(request: Request, name: str | None, content: IO[bytes], size: int) -> Json:
    hosted: Hosted = request.scope["hosted"]
    if not name:
        raise invalid("The file has no path. Name one.")
    async with hosted.call(writes=True) as box:
        await hosted.require_room(size)
        await run(box, 'mkdir -p "${1%/*}/" && cat >"$1"', path := absolute(hosted, name), stdin=_pieces(content))
    return {"name": path.rpartition("/")[2], "type": "file", "path": path}


routes = [get("/health", _health), get("/files", _download), post("/files", _upload)]
