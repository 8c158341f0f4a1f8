"""Files and archives, in and out."""

import dataclasses
import inspect
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import IO, TYPE_CHECKING, Annotated, Any, BinaryIO, Literal
from urllib.parse import unquote_to_bytes

from anyio.to_thread import run_sync
from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field

from ... import FileInfo, Sandbox, SandboxError, TreePiece, Workspace
from ..._base import tree_pieces
from ..._base.errors import error_to_json
from ..archives import CHUNK, pack
from ..hosted import Hosted
from ..problems import Refusal, as_json, invalid, too_large
from ..streaming import download, received
from .common import SANDBOX, Body, Owned, binary, fleet_of

if TYPE_CHECKING:
    from ... import SandboxFiles

router = APIRouter(prefix=SANDBOX, tags=["files"])
_BYTES, _TAR = "application/octet-stream", "application/x-tar"
_FILE = "/files/{path:path}"
_RANGE = re.compile(r"bytes=(?:([0-9]{1,18})-([0-9]{0,18})|-([0-9]{1,18}))")
Directory = Annotated[str, Query(description="A directory, from the workspace root")]
Name = Annotated[str, Query(description="A path, percent-encoded once more, so that it can be any bytes")]
Method = Literal["resolve", "stat", "read_link", "list", "check_write", "mkdir", "symlink", "remove", "move"]
Mode = Annotated[int | None, Query(ge=0, le=0o777)]
Modified = Annotated[float | None, Query(ge=0, le=1 << 33, description="Seconds since 1970")]
User = Annotated[str | None, Query(description="A user of the sandbox; by default that of its commands")]
_BLOCK = 4096  # Even an empty entry is taken to cost this much of the disk.
_ADDING = ("mkdir", "symlink", "move")  # Removing goes on when the workspace is full.


class Unpacked(BaseModel):
    entries: int
    checkpoint: str | None = Field(description="Taken if this archive was the first thing put in the sandbox")


class Arguments(Body):
    """Those that the method of `Workspace` has."""

    path: str = "."
    target: str = ""
    source: str = ""
    destination: str = ""
    kind: Literal["file", "directory", "link"] = "file"
    follow_links: bool = True
    anywhere: bool = False
    recursive: bool = False
    depth: int = 1


@router.get(_FILE, response_class=Response, responses={200: binary(_BYTES), 206: binary(_BYTES)})
async def download_file(request: Request, hosted: Owned, path: str) -> Response:
    """The bytes of a regular file, or one `Range` of them."""
    limit = fleet_of(request).settings.limits.workspace

    def fill(box: Sandbox, output: BinaryIO) -> None:
        with box.workspace.open_read(path) as file:
            size = os.fstat(file.fileno()).st_size
            wanted = _range(request.headers.get("range", ""), size)
            response.headers["accept-ranges"] = "bytes"
            if wanted:
                response.status_code = 206
                response.headers["content-range"] = f"bytes {wanted.start}-{wanted.stop - 1}/{size}"
                file.seek(wanted.start)
            if (left := len(wanted) if wanted else size) > limit:
                raise too_large("The size of the file", limit, "workspace")
            while data := file.read(min(left, CHUNK)):
                left -= output.write(data)

    response = download(hosted, _BYTES, fill)
    return response


def _range(header: str, size: int) -> range | None:
    """Any other form than one range is ignored, as HTTP allows."""
    if not (found := _RANGE.fullmatch(header)):
        return None
    first, last, suffix = found.groups()
    start = max(size - int(suffix), 0) if suffix else int(first)
    if not (wanted := range(start, min(int(last) + 1, size) if last else size)):
        refusal = Refusal(416, "invalid_range", f"The file has {size:,} bytes. Ask for a range within them.")
        refusal.headers = {"content-range": f"bytes */{size}"}
        raise refusal
    return wanted


@router.put(_FILE, status_code=204, openapi_extra={"requestBody": binary(_BYTES)})
async def upload_file(request: Request, hosted: Owned, path: str) -> None:
    """Create or replace a file in one step. Its parents are created."""
    await _upload(request, hosted, path)


async def _upload(
    request: Request, hosted: Hosted, path: str, mode: int | None = None, modified: float | None = None
) -> None:
    def store(workspace: Workspace, body: IO[bytes]) -> None:
        with workspace.open_write(path, mode=mode) as file:
            shutil.copyfileobj(body, file, CHUNK)
            file.flush()
            if modified is not None:
                os.utime(file.fileno(), (modified, modified))

    async with received(request.stream()) as (body, size), hosted.call(writes=True) as box:
        await hosted.require_room(size)
        await run_sync(store, box.workspace, body)


@router.delete(_FILE, status_code=204)
async def delete_file(hosted: Owned, path: str, recursive: bool = False) -> None:
    """Remove a file, a link, or a directory that is empty unless `recursive`."""
    async with hosted.call() as box:
        await run_sync(partial(box.workspace.remove, path, recursive=recursive))


@router.get("/list", response_model=list[FileInfo])
async def list_directory(hosted: Owned, path: Directory = ".") -> Response:
    """A directory's entries by name, links as links, without the hidden ones."""
    return await use_workspace(hosted, "list", Arguments(path=path))


@router.get("/content", response_class=Response, responses={200: binary(_BYTES)})
async def download_content(request: Request, hosted: Owned, name: Name) -> Response:
    """As GET …/files/PATH, for a path that an address would change or cannot hold."""
    return await download_file(request, hosted, os.fsdecode(unquote_to_bytes(name)))


@router.put("/content", status_code=204, openapi_extra={"requestBody": binary(_BYTES)})
async def upload_content(
    request: Request,
    hosted: Owned,
    name: Name,
    mode: Mode = None,
    modified: Modified = None,
) -> None:
    """As PUT …/files/PATH, likewise."""
    await _upload(request, hosted, os.fsdecode(unquote_to_bytes(name)), mode, modified)


@router.post("/workspace/{method}", response_model=Any)
async def use_workspace(hosted: Owned, method: Method, arguments: Arguments) -> Response:
    """A method of the Python library's `Workspace`. Answers with what it returns."""
    async with hosted.call(writes=method in _ADDING) as box:
        return await _call_method(box.workspace, method, arguments)


async def _call_method(files: Workspace, method: Method, arguments: Arguments) -> Response:
    methods: dict[Method, Callable[..., object]] = {
        "resolve": files.resolve,
        "stat": files.stat,
        "read_link": files.read_link,
        "list": files.list,
        "check_write": files.check_write,
        "mkdir": files.mkdir,
        "symlink": files.symlink,
        "remove": files.remove,
        "move": files.move,
    }
    work = methods[method]
    given = {name: value for name, value in arguments if name in arguments.model_fields_set}
    try:
        inspect.signature(work).bind(**given)
    except TypeError as error:
        raise invalid(f"{method}: {error}.") from None
    return await run_sync(lambda: as_json(_plain(work(**given))))


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [dataclasses.asdict(each) for each in value]
    return dataclasses.asdict(value) if isinstance(value, FileInfo) else value


@router.get("/inside/content", response_class=Response, responses={200: binary(_BYTES)})
async def download_from_inside(hosted: Owned, name: Name, user: User = None) -> Response:
    """As GET …/content, at any path that a command can read."""
    path = os.fsdecode(unquote_to_bytes(name))
    return download(hosted, _BYTES, lambda box, output: _inside(box, user).read_into(path, output))


@router.put("/inside/content", status_code=204, openapi_extra={"requestBody": binary(_BYTES)})
async def upload_to_inside(
    request: Request, hosted: Owned, name: Name, mode: Mode = None, modified: Modified = None, user: User = None
) -> None:
    """As PUT …/content, at any path that a command can write."""
    path = os.fsdecode(unquote_to_bytes(name))
    async with received(request.stream()) as (body, size), hosted.call(writes=True) as box:
        await hosted.require_room(size)
        await run_sync(partial(_inside(box, user).write_from, path, body, mode=mode, modified=modified))


@router.get("/inside/tree", response_class=Response, responses={200: binary(_BYTES)})
async def download_tree(request: Request, hosted: Owned, name: Name, user: User = None) -> Response:
    """A file or a folder that a command can read, in the Python client's own form."""
    path = os.fsdecode(unquote_to_bytes(name))
    limits = fleet_of(request).settings.limits

    def fill(box: Sandbox, output: BinaryIO) -> None:
        pieces = _inside(box, user).read_tree(path, max_bytes=limits.workspace, max_entries=limits.archive_entries)
        with closing(pieces):
            output.write(tree_pieces.encode(next(pieces)))
            try:
                for piece in pieces:
                    output.write(tree_pieces.encode(piece))
            except SandboxError as error:  # The status may have been sent.
                output.write(
                    tree_pieces.encode(TreePiece("failure", "", data=json.dumps(error_to_json(error)).encode()))
                )

    return download(hosted, _BYTES, fill)


@router.put("/inside/tree", status_code=204, openapi_extra={"requestBody": binary(_BYTES)})
async def upload_tree(request: Request, hosted: Owned, name: Name, user: User = None) -> None:
    """The same, to any place that a command can write."""
    path = os.fsdecode(unquote_to_bytes(name))
    limit = fleet_of(request).settings.limits.archive_entries

    def pieces() -> Iterator[TreePiece]:
        body.seek(0)
        return tree_pieces.well_formed(tree_pieces.decode(iter(partial(body.read, CHUNK), b"")))

    def count_pieces() -> int:
        count = 0
        for count, _ in enumerate(pieces(), 1):
            if count > limit:
                raise too_large("The number of entries", limit, "archive_entries")
        return count

    async with received(request.stream()) as (body, size), hosted.call(writes=True) as box:
        await hosted.require_room(size + _BLOCK * await run_sync(count_pieces))
        await run_sync(lambda: _inside(box, user).write_tree(path, pieces()))


@router.post("/inside/{method}", response_model=Any)
async def use_files_inside(hosted: Owned, method: Method, arguments: Arguments, user: User = None) -> Response:
    """A method of the Python library's `Sandbox.files`. Answers with what it returns."""
    async with hosted.call(writes=method in _ADDING) as box:
        return await _call_method(_inside(box, user), method, arguments)


def _inside(box: Sandbox, user: str | None) -> "SandboxFiles":
    return box.files if user is None else box.files.as_user(user)


@router.get("/archive", response_class=Response, responses={200: binary(_TAR)})
async def download_archive(request: Request, hosted: Owned, path: Directory = ".") -> Response:
    """A directory as a tar archive. Its links are as commands left them, so unpack it as you would a stranger's."""
    limits = fleet_of(request).settings.limits
    return download(hosted, _TAR, lambda box, output: pack(box.workspace, path, output, limits))


@router.put("/archive", openapi_extra={"requestBody": binary(_BYTES)})
async def upload_archive(request: Request, hosted: Owned, path: Directory = ".") -> Unpacked:
    """Unpack a tar archive, plain or gzipped. Only the first thing put in a sandbox may hold protected paths."""
    async with received(request.stream()) as (body, _):
        entries, was_first = await hosted.unpack(body, path)
    async with hosted.call() as box:
        return Unpacked(entries=entries, checkpoint=(await box.checkpoint("upload")).id if was_first else None)
