"""Listing, making, moving and removing files."""

import errno
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

from anyio.to_thread import run_sync
from pydantic import Field

from ... import FileError
from ..problems import Refusal, invalid
from .entries import as_entry, refusing
from .users import Acting
from .wire import Json, Message, unary

if TYPE_CHECKING:
    from ... import FileStatus, SandboxFiles

_MAX_DEPTH = 1000


class At(Message):
    path: str = ""


class Listing(At):
    depth: Annotated[int, Field(ge=0)] = 1


class Move(Message):
    source: str
    destination: str


def _entry(files: "SandboxFiles", path: str) -> Json:
    with refusing(path):
        return {"entry": as_entry(files.stat(path, follow_links=False))}


def _below(files: "SandboxFiles", path: str, depth: int) -> "list[FileStatus]":
    with refusing(path):
        try:
            return files.list(path, depth=depth)
        except FileError as error:
            if error.errno == errno.ENOTDIR and files.exists(path):
                raise invalid(f"{path!r} is not a directory.") from None
            raise


async def _stat(acting: Acting, asked: At) -> Json:
    async with acting.hosted.call() as box:
        return await run_sync(_entry, acting.files(box), await acting.absolute(asked.path))


async def _list(acting: Acting, asked: Listing) -> Json:
    path = await acting.absolute(asked.path)
    depth = min(asked.depth, _MAX_DEPTH) or 1
    async with acting.hosted.call() as box:
        return {"entries": await run_sync(lambda: [as_entry(each) for each in _below(acting.files(box), path, depth)])}


async def _make_directory(acting: Acting, asked: At) -> Json:
    path = await acting.absolute(asked.path)

    def make(files: "SandboxFiles") -> Json:
        with refusing(path):
            with suppress(FileError):
                if files.stat(path).kind == "directory":
                    raise Refusal(409, "already_exists", f"The path {path!r} exists already.")
            files.mkdir(path)
        return _entry(files, path)

    async with acting.hosted.call(writes=True) as box:
        return await run_sync(make, acting.files(box))


async def _move(acting: Acting, asked: Move) -> Json:
    source = await acting.absolute(asked.source)
    destination = await acting.absolute(asked.destination)

    def move(files: "SandboxFiles") -> Json:
        with refusing(source):
            files.move(source, destination)
        return _entry(files, destination)

    async with acting.hosted.call(writes=True) as box:
        return await run_sync(move, acting.files(box))


async def _remove(acting: Acting, asked: At) -> None:
    if not asked.path:
        raise invalid("The path is empty. Name what to remove.")
    path = await acting.absolute(asked.path)

    def remove(files: "SandboxFiles") -> None:
        with refusing(path):
            try:
                files.remove(path, recursive=True)
            except FileError as error:
                if error.errno not in (errno.ENOENT, errno.ENOTDIR):  # To E2B, what is missing has been removed.
                    raise

    async with acting.hosted.call() as box:  # also when the workspace is full
        await run_sync(remove, acting.files(box))


routes = [
    unary("/filesystem.Filesystem/Stat", At, _stat),
    unary("/filesystem.Filesystem/ListDir", Listing, _list),
    unary("/filesystem.Filesystem/MakeDir", At, _make_directory),
    unary("/filesystem.Filesystem/Move", Move, _move),
    unary("/filesystem.Filesystem/Remove", At, _remove),
]
