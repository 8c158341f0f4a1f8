"""The bytes of files, in and out, and the check that a sandbox is there."""

import gzip
import posixpath
import zlib
from collections.abc import AsyncIterator
from typing import IO, BinaryIO
from urllib.parse import quote

from anyio.to_thread import run_sync
from starlette.datastructures import UploadFile
from starlette.requests import Request
from starlette.responses import Response

from ... import Sandbox
from ..archives import CHUNK
from ..hosted import Hosted, paused
from ..problems import as_json, invalid, too_large
from ..routes.common import fleet_of
from ..streaming import download, received
from .entries import METADATA, as_text, metadata_of, refusing
from .users import Acting
from .wire import Json, get, post

_MAX_FILES = 1000
_METADATA_HEADER = "x-metadata-"
_MAX_METADATA_BYTES = 3500  # ext4 keeps all the attributes of a file in one block.


async def _health(request: Request) -> Response:
    hosted: Hosted = request.scope["hosted"]
    await hosted.check()
    if hosted.record.details.is_paused:
        raise paused()
    return Response(status_code=204)


def _acting(request: Request) -> Acting:
    """Only the address names the user here, since that is all that a signature covers."""
    return Acting(request.scope["hosted"], request.query_params.get("username"))


async def _download(request: Request) -> Response:
    acting = _acting(request)
    path = await acting.absolute(request.query_params.get("path", ""))

    def fill(box: Sandbox, output: BinaryIO) -> None:
        with refusing(path):
            acting.files(box).read_into(path, output)

    response = download(acting.hosted, "application/octet-stream", fill)
    name = quote(posixpath.basename(path), safe="", errors="replace")
    response.raw_headers.append((b"content-disposition", f"attachment; filename*=UTF-8''{name}".encode()))
    return response


def _metadata_in(request: Request) -> dict[str, str]:
    given = {name: value for name, value in request.headers.items() if name.startswith(_METADATA_HEADER)}
    attributes = {METADATA + name.removeprefix(_METADATA_HEADER): value for name, value in given.items()}
    if METADATA in attributes or any(len(name) > 255 for name in attributes):
        raise invalid(f"A key of a file's metadata has 1 to {255 - len(METADATA)} characters.")
    if sum(len(name) + len(value) for name, value in attributes.items()) > _MAX_METADATA_BYTES:
        raise invalid(f"A file's metadata is over {_MAX_METADATA_BYTES:,} bytes. Put it in a file of its own.")
    return attributes


async def _upload(request: Request) -> Response:
    path = request.query_params.get("path")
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
    if not name:
        raise invalid("The file has no path. Name one.")
    acting, attributes = _acting(request), _metadata_in(request)
    path = await acting.absolute(name)

    def write(box: Sandbox) -> Json:
        files = acting.files(box)
        with refusing(path):
            files.write_from(path, content)
            status = files.stat(path)
            # The metadata described the content that has just been replaced.
            stale = dict.fromkeys(name for name in status.attributes if name.startswith(METADATA))
            if stale or attributes:
                files.change_attributes(path, stale | attributes)
                status = files.stat(path)
        return {"name": as_text(status.name), "type": "file", "path": path, "metadata": metadata_of(status)}

    async with acting.hosted.call(writes=True) as box:
        await acting.hosted.require_room(size)
        return await run_sync(write, box)


routes = [get("/health", _health), get("/files", _download), post("/files", _upload)]
