"""The bytes of files, in and out, and the check that a sandbox is there."""

import gzip
import zlib
from collections.abc import AsyncIterator
from typing import IO, BinaryIO

from anyio.to_thread import run_sync
from starlette.datastructures import UploadFile
from starlette.requests import Request
from starlette.responses import Response

from ... import Sandbox
from ..archives import CHUNK
from ..hosted import Hosted
from ..problems import as_json, invalid, too_large
from ..routes.common import fleet_of
from ..streaming import download, received
from .entries import refusing
from .wire import Json, absolute, get, post, require_default_user, unsupported

_MAX_FILES = 1000


async def _health(request: Request) -> Response:
    return Response(status_code=204)


async def _download(request: Request) -> Response:
    require_default_user(request)
    hosted: Hosted = request.scope["hosted"]
    path = absolute(hosted, request.query_params.get("path", ""))

    def fill(box: Sandbox, output: BinaryIO) -> None:
        with refusing(path):
            box.files.read_into(path, output)

    return download(hosted, "application/octet-stream", fill)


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


async def _unzipped(body: IO[bytes], limit: int) -> AsyncIterator[bytes]:
    file = gzip.GzipFile(fileobj=body, mode="rb")
    try:
        while data := await run_sync(file.read, CHUNK):
            if file.tell() > limit:
                raise too_large("The unpacked size", limit, "unpacked")
            yield data
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise invalid("The body is not whole gzip data.") from None


async def _store(request: Request, name: str | None, content: IO[bytes], size: int) -> Json:
    hosted: Hosted = request.scope["hosted"]
    if not name:
        raise invalid("The file has no path. Name one.")
    path = absolute(hosted, name)
    async with hosted.call(writes=True) as box:
        await hosted.require_room(size)
        with refusing(path):
            await run_sync(box.files.write_from, path, content)
    return {"name": path.rpartition("/")[2], "type": "file", "path": path}


routes = [get("/health", _health), get("/files", _download), post("/files", _upload)]
