"""Listing, changing and watching files. A watch compares listings, so it works under every runtime."""

import errno
import secrets
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import anyio
from anyio.to_thread import run_sync
from pydantic import Field

from ... import FileError, Sandbox
from ..hosted import Hosted
from ..problems import Refusal, invalid
from .entries import as_entry, as_text, refusing
from .wire import Json, Message, Say, absolute, deadline_passed, streaming, unary

if TYPE_CHECKING:
    from ... import FileStatus

_MAX_WATCHERS, _MAX_DEPTH = 32, 1000
_PAUSE, _PAUSE_A_SECOND_OF_WORK = 0.2, 10


class At(Message):
    path: str = ""


class Listing(At):
    depth: Annotated[int, Field(ge=0)] = 1


class Move(Message):
    source: str
    destination: str


class Watch(At):
    recursive: bool = False


class Watcher(Message):
    watcher_id: str


def _entry(box: Sandbox, path: str) -> Json:
    with refusing(path):
        return {"entry": as_entry(box.files.stat(path, follow_links=False))}


def _below(box: Sandbox, path: str, depth: int) -> "list[FileStatus]":
    with refusing(path):
        try:
            return box.files.list(path, depth=depth)
        except FileError as error:
            if error.errno == errno.ENOTDIR and box.files.exists(path):
                raise invalid(f"{path!r} is not a directory.") from None
            raise


async def _stat(hosted: Hosted, asked: At) -> Json:
    async with hosted.call() as box:
        return await run_sync(_entry, box, absolute(hosted, asked.path))


async def _list(hosted: Hosted, asked: Listing) -> Json:
    path = absolute(hosted, asked.path)
    depth = min(asked.depth, _MAX_DEPTH) or 1
    async with hosted.call() as box:
        return {"entries": await run_sync(lambda: [as_entry(each) for each in _below(box, path, depth)])}


async def _make_directory(hosted: Hosted, asked: At) -> Json:
    path = absolute(hosted, asked.path)

    def make(box: Sandbox) -> Json:
        with refusing(path):
            with suppress(FileError):
                if box.files.stat(path).kind == "directory":
                    raise Refusal(409, "already_exists", f"The path {path!r} exists already.")
            box.files.mkdir(path)
        return _entry(box, path)

    async with hosted.call(writes=True) as box:
        return await run_sync(make, box)


async def _move(hosted: Hosted, asked: Move) -> Json:
    source = absolute(hosted, asked.source)
    destination = absolute(hosted, asked.destination)

    def move(box: Sandbox) -> Json:
        with refusing(source):
            box.files.move(source, destination)
        return _entry(box, destination)

    async with hosted.call(writes=True) as box:
        return await run_sync(move, box)


async def _remove(hosted: Hosted, asked: At) -> None:
    if not asked.path:
        raise invalid("The path is empty. Name what to remove.")
    path = absolute(hosted, asked.path)

    def remove(box: Sandbox) -> None:
        with refusing(path):
            try:
                box.files.remove(path, recursive=True)
            except FileError as error:
                if error.errno not in (errno.ENOENT, errno.ENOTDIR):  # To E2B, what is missing has been removed.
                    raise

    async with hosted.call() as box:  # also when the workspace is full
        await run_sync(remove, box)


class _Watch:
    def __init__(self, hosted: Hosted, asked: Watch) -> None:
        self._path = absolute(hosted, asked.path)
        self._depth = _MAX_DEPTH if asked.recursive else 1
        self._known: dict[str, FileStatus] = {}

    async def events(self, box: Sandbox) -> list[Json]:
        """Since it was last asked."""
        now = {each.path: each for each in await run_sync(_below, box, self._path, self._depth)}
        before, self._known = self._known, now
        arrived = {each.inode for each in now.values() if each.path not in before}
        found = []
        for old in before.values():
            if old.path not in now:
                found.append(self._event(old.path, "RENAME" if old.inode in arrived else "REMOVE"))
        for new in now.values():
            found += [self._event(new.path, kind) for kind in _what_happened(before.get(new.path), new)]
        return found

    def _event(self, path: str, kind: str) -> Json:
        return {"name": as_text(path.removeprefix(self._path).lstrip("/")), "type": f"EVENT_TYPE_{kind}"}


def _what_happened(old: "FileStatus | None", new: "FileStatus") -> list[str]:
    kinds = []
    if old is None or old.inode != new.inode:
        kinds.append("CREATE")
    is_written = new.size > 0 if old is None else (old.size, old.modified) != (new.size, new.modified)
    if is_written and not new.leads_to_directory:
        kinds.append("WRITE")
    if old and old.inode == new.inode and old.mode != new.mode:
        kinds.append("CHMOD")
    return kinds


def _watchers(hosted: Hosted) -> dict[str, _Watch]:
    known: dict[str, _Watch] = hosted.of_fronts.setdefault(_Watch, {})
    return known


async def _begin(hosted: Hosted, box: Sandbox, asked: Watch) -> str:
    watch = _Watch(hosted, asked)
    await watch.events(box)
    if len(_watchers(hosted)) >= _MAX_WATCHERS:
        raise Refusal(429, "too_many_watchers", f"{_MAX_WATCHERS} directories are watched. Stop a watch first.")
    name = secrets.token_hex(8)
    _watchers(hosted)[name] = watch
    return name


async def _watch(hosted: Hosted, asked: Watch, say: Say, seconds: float | None) -> None:
    async with hosted.call() as box:
        name, spent = await _begin(hosted, box, asked), 0.0
        watch = _watchers(hosted)[name]
        try:
            await say({"start": {}})
            with anyio.move_on_after(seconds):
                while True:
                    await anyio.sleep(max(_PAUSE, _PAUSE_A_SECOND_OF_WORK * spent))
                    began = time.monotonic()
                    events, spent = await watch.events(box), time.monotonic() - began
                    for event in events:
                        await say({"filesystem": event})
        finally:
            _watchers(hosted).pop(name, None)
    raise deadline_passed()


async def _create_watcher(hosted: Hosted, asked: Watch) -> Json:
    async with hosted.call() as box:
        return {"watcherId": await _begin(hosted, box, asked)}


def _watcher(hosted: Hosted, asked: Watcher) -> _Watch:
    if asked.watcher_id not in _watchers(hosted):
        raise Refusal(404, "not_found", "There is no such watcher. It may have gone in a pause.")
    return _watchers(hosted)[asked.watcher_id]


async def _watcher_events(hosted: Hosted, asked: Watcher) -> Json:
    async with hosted.call() as box:
        return {"events": await _watcher(hosted, asked).events(box)}


async def _remove_watcher(hosted: Hosted, asked: Watcher) -> None:
    _watcher(hosted, asked)
    del _watchers(hosted)[asked.watcher_id]


routes = [
    unary("/filesystem.Filesystem/Stat", At, _stat),
    unary("/filesystem.Filesystem/ListDir", Listing, _list),
    unary("/filesystem.Filesystem/MakeDir", At, _make_directory),
    unary("/filesystem.Filesystem/Move", Move, _move),
    unary("/filesystem.Filesystem/Remove", At, _remove),
    streaming("/filesystem.Filesystem/WatchDir", Watch, _watch, {"keepalive": {}}),
    unary("/filesystem.Filesystem/CreateWatcher", Watch, _create_watcher),
    unary("/filesystem.Filesystem/GetWatcherEvents", Watcher, _watcher_events),
    unary("/filesystem.Filesystem/RemoveWatcher", Watcher, _remove_watcher),
]
