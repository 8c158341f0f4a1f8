"""Listing, changing and watching files. A watch compares listings, so it works under every runtime."""

import secrets
import time
from typing import Annotated

import anyio
from pydantic import Field

from ... import Sandbox
from ..hosted import Hosted
from ..problems import Refusal, invalid
from .scripts import EXISTS, entries, run
from .wire import Json, Message, Say, absolute, deadline_passed, streaming, unary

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


async def _entry(box: Sandbox, path: str) -> Json:
    for entry, _ in (await entries(box, path, 0)).values():
        return {"entry": entry}
    raise invalid(f"{path!r} could not be listed.")


async def _stat(hosted: Hosted, asked: At) -> Json:
    async with hosted.call() as box:
        return await _entry(box, absolute(hosted, asked.path))


async def _list(hosted: Hosted, asked: Listing) -> Json:
    async with hosted.call() as box:
        found = await entries(box, absolute(hosted, asked.path), min(asked.depth, _MAX_DEPTH) or 1)
    return {"entries": [found[path][0] for path in sorted(found)]}


async def _make_directory(hosted: Hosted, asked: At) -> Json:
    async with hosted.call(writes=True) as box:
        await run(box, '[ ! -d "$1" ] || exit 45; mkdir -p "$1"', path := absolute(hosted, asked.path))
        return await _entry(box, path)


async def _move(hosted: Hosted, asked: Move) -> Json:
    source, destination = absolute(hosted, asked.source), absolute(hosted, asked.destination)
    async with hosted.call(writes=True) as box:
        await run(box, EXISTS + 'mkdir -p "${2%/*}/" && mv -fT "$1" "$2"', source, destination)
        return await _entry(box, destination)


async def _remove(hosted: Hosted, asked: At) -> None:
    if not asked.path:
        raise invalid("The path is empty. Name what to remove.")
    async with hosted.call() as box:  # also when the workspace is full
        await run(box, 'rm -rf "$1"', absolute(hosted, asked.path))


class _Watch:
    def __init__(self, hosted: Hosted, asked: Watch) -> None:
        self._path, self._depth = absolute(hosted, asked.path), _MAX_DEPTH if asked.recursive else 1
        self._known: dict[str, tuple[Json, str]] = {}

    async def events(self, box: Sandbox) -> list[Json]:
        """Since it was last asked."""
        now = await entries(box, self._path, self._depth)
        before, self._known = self._known, now
        moved = {inode for path, (_, inode) in now.items() if path not in before}
        found = [
            (path, "RENAME" if inode in moved else "REMOVE") for path, (_, inode) in before.items() if path not in now
        ]
        for path, (entry, inode) in now.items():
            old, old_inode = before.get(path, ({"size": "0"}, None))
            is_file = entry["type"] == "FILE_TYPE_FILE"
            is_written = entry["size"] != old["size"] or entry["modifiedTime"] != old.get(
                "modifiedTime", entry["modifiedTime"]
            )
            happened = {"CREATE": inode != old_inode, "WRITE": is_file and is_written}
            happened["CHMOD"] = inode == old_inode and entry["mode"] != old["mode"]
            found += [(path, kind) for kind, holds in happened.items() if holds]
        return [
            {"name": path.removeprefix(self._path).lstrip("/"), "type": f"EVENT_TYPE_{kind}"} for path, kind in found
        ]


def _watchers(hosted: Hosted) -> dict[str, _Watch]:
    known: dict[str, _Watch] = hosted.of_fronts.setdefault(_Watch, {})
    return known


async def _begin(hosted: Hosted, box: Sandbox, asked: Watch) -> str:
    await (watch := _Watch(hosted, asked)).events(box)
    if len(_watchers(hosted)) >= _MAX_WATCHERS:
        raise Refusal(429, "too_many_watchers", f"{_MAX_WATCHERS} directories are watched. Stop a watch first.")
    _watchers(hosted)[name := secrets.token_hex(8)] = watch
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
