"""Watching a directory, as a stream of events or as a watcher that is asked for them."""

import errno
import math
import posixpath
import secrets
from contextlib import suppress
from typing import TYPE_CHECKING

import anyio
from anyio.to_thread import run_sync

from ... import FileError, SandboxError
from ..problems import Refusal, invalid
from .entries import as_entry, as_text, refusing
from .users import Acting
from .wire import Json, Message, Say, deadline_passed, streaming, unary

if TYPE_CHECKING:
    from ... import SandboxFiles

_MAX_WATCHERS = 32  # Each is a process in the sandbox.
_WAIT_SECONDS = 0.5  # The thread of a stream whose client has left is free again after this long.
_TYPES = {"created": "CREATE", "written": "WRITE", "attributes": "CHMOD", "moved": "RENAME", "removed": "REMOVE"}


class Watch(Message):
    path: str = ""
    recursive: bool = False
    include_entry: bool = False
    allow_network_mounts: bool = False  # None is refused here, so it changes nothing.


class Watcher(Message):
    watcher_id: str


class _Watching:
    """Its methods block."""

    def __init__(self, files: "SandboxFiles", path: str, asked: Watch) -> None:
        self._files = files
        self._path = path
        self._has_entries = asked.include_entry
        with refusing(path):
            try:
                self._watch = files.watch(path, recursive=asked.recursive)
            except FileError as error:
                if error.errno == errno.ENOTDIR and files.exists(path):
                    raise invalid(f"{path!r} is not a directory.") from None
                raise

    def events(self, wait: float) -> list[Json]:
        with refusing(self._path):
            return [self._event(kind, name) for kind, name in self._watch.changes(wait)]

    def _event(self, kind: str, name: str) -> Json:
        event: Json = {"name": as_text(name), "type": f"EVENT_TYPE_{_TYPES[kind]}"}
        if self._has_entries and kind not in ("moved", "removed"):
            with suppress(FileError):  # It may have gone since.
                event["entry"] = as_entry(self._files.stat(posixpath.join(self._path, name), follow_links=False))
        return event

    def close(self) -> None:
        with suppress(SandboxError):
            self._watch.close()


def _watchers(acting: Acting) -> dict[str, _Watching | None]:
    """None holds the place of one that is starting."""
    known: dict[str, _Watching | None] = acting.hosted.of_fronts.setdefault(_Watching, {})
    return known


async def _begin(acting: Acting, asked: Watch) -> str:
    path = await acting.absolute(asked.path)
    async with acting.hosted.call() as box:
        watchers = _watchers(acting)
        if len(watchers) >= _MAX_WATCHERS:
            raise Refusal(429, "too_many_watchers", f"{_MAX_WATCHERS} directories are watched. Stop a watch first.")
        name = secrets.token_hex(8)
        watchers[name] = None
        try:
            watchers[name] = await run_sync(_Watching, acting.files(box), path, asked)
        except BaseException:
            del watchers[name]
            raise
    return name


def _find(acting: Acting, name: str) -> _Watching:
    watching = _watchers(acting).get(name)
    if watching is None:
        problem = "There is no such watcher. It goes when the sandbox's processes do, or the server is restarted."
        raise Refusal(404, "not_found", f"{problem} Start another.")
    return watching


async def _end(acting: Acting, name: str) -> None:
    if watching := _watchers(acting).pop(name, None):
        with anyio.CancelScope(shield=True):
            await run_sync(watching.close)


async def _stream(acting: Acting, asked: Watch, say: Say, seconds: float | None) -> None:
    # The limit on connections bounds these threads. They mostly wait, and must not use up those of calls.
    own_thread = anyio.CapacityLimiter(math.inf)
    async with acting.hosted.call():
        name = await _begin(acting, asked)
        try:
            watching = _find(acting, name)
            await say({"start": {}})
            with anyio.move_on_after(seconds):
                while True:
                    for event in await run_sync(watching.events, _WAIT_SECONDS, limiter=own_thread):
                        await say({"filesystem": event})
        finally:
            await _end(acting, name)
    raise deadline_passed()


async def _create_watcher(acting: Acting, asked: Watch) -> Json:
    return {"watcherId": await _begin(acting, asked)}


async def _watcher_events(acting: Acting, asked: Watcher) -> Json:
    async with acting.hosted.call():
        return {"events": await run_sync(_find(acting, asked.watcher_id).events, 0)}


async def _remove_watcher(acting: Acting, asked: Watcher) -> None:
    async with acting.hosted.call():
        _find(acting, asked.watcher_id)
        await _end(acting, asked.watcher_id)


routes = [
    streaming("/filesystem.Filesystem/WatchDir", Watch, _stream, {"keepalive": {}}),
    unary("/filesystem.Filesystem/CreateWatcher", Watch, _create_watcher),
    unary("/filesystem.Filesystem/GetWatcherEvents", Watcher, _watcher_events),
    unary("/filesystem.Filesystem/RemoveWatcher", Watcher, _remove_watcher),
]
