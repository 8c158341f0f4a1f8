"""What `set_env`, `jobs` and `hints` keep on this side.

They are not awaited, so on the event loop they must not wait for the server. There they work on what is kept here, and
a task brings the two sides into step. In any other thread, such as that of a `SyncSandbox`, they ask the server.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from typing import Any

import anyio
import anyio.abc

from .._base.errors import RequestError, SandboxError
from .._base.results import RunResult
from .._commands.jobs import Job
from .._workspace.distant import checked
from .client import Client
from .processes import RemoteJob

_LOOKED_AT = 4000  # characters at the end of each stream, which is all that hints go by
_REMEMBERED_RESULTS = 256


class Loop:
    """The engine's own event loop. A `SyncSandbox` may be called from another, as it is in a notebook."""

    def __init__(self, tasks: anyio.abc.TaskGroup) -> None:
        self._tasks: anyio.abc.TaskGroup | None = tasks
        self._thread = threading.get_ident()

    @property
    def is_here(self) -> bool:
        return threading.get_ident() == self._thread

    def start_soon(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        if self._tasks is not None:
            self._tasks.start_soon(work)

    def close(self) -> None:
        self._tasks = None


class Variables:
    def __init__(self, client: Client, loop: Loop) -> None:
        self._client, self._loop = client, loop
        self._unsent: dict[str, str] | None = None
        self._sending = anyio.Lock(fast_acquire=True)

    def set(self, env: Mapping[str, str]) -> None:
        if self._client.is_closed:
            return
        if not self._loop.is_here:
            self._unsent = None
            self._client.ask_blocking("PATCH", "", {"env": dict(env)})
            return
        self._unsent = dict(env)
        self._loop.start_soon(self._send_soon)

    async def _send_soon(self) -> None:
        with suppress(SandboxError):  # the next command tries again, and has a caller to tell
            await self._send()

    async def settle(self) -> None:
        """Before a command. It raises rather than let that run with the wrong variables."""
        if (unsent := self._unsent) is None:
            return
        try:
            await self._send()
        except RequestError:
            if self._unsent is unsent:
                self._unsent = None  # the server will never take them, and the caller now knows
            raise

    async def _send(self) -> None:
        async with self._sending:
            if (env := self._unsent) is not None:
                await self._client.ask("PATCH", "", {"env": env})
                if self._unsent is env:
                    self._unsent = None


class JobList:
    def __init__(self, client: Client, loop: Loop) -> None:
        self._client, self._loop = client, loop
        self._by_id: dict[str, RemoteJob] = {}
        self._is_refreshing = False

    def all(self) -> list[Job]:
        if self._client.is_closed:
            return list(self._by_id.values())
        if not self._loop.is_here:
            self._replace(set(self._by_id), self._client.ask_blocking("GET", "/jobs"))
        elif not self._is_refreshing:
            self._is_refreshing = True
            self._loop.start_soon(self._refresh_soon)
        return list(self._by_id.values())

    def hear(self, told: dict[str, Any]) -> RemoteJob:
        job = self._by_id.setdefault(told["id"], RemoteJob(self._client, told))
        job.hear(told)
        return job

    async def refresh(self) -> None:
        self._replace(set(self._by_id), await self._client.ask("GET", "/jobs"))

    async def _refresh_soon(self) -> None:
        try:
            with suppress(SandboxError):  # the list stays as it was last told
                await self.refresh()
        finally:
            self._is_refreshing = False

    def _replace(self, known_when_asked: set[str], listed: list[dict[str, Any]]) -> None:
        """A job that was started while the answer was on its way may be missing from it, and stays."""
        present = {self.hear(told).id for told in listed}
        for gone in known_when_asked - present:
            self._by_id.pop(gone, None)


class Hints:
    """The server sends them along with a command's result."""

    def __init__(self, client: Client, loop: Loop) -> None:
        self._client, self._loop = client, loop
        self._by_ending: OrderedDict[tuple[int, str, str], list[str]] = OrderedDict()

    def remember(self, result: RunResult, hints: list[str]) -> None:
        self._by_ending.pop(_ending(result), None)
        if hints:
            self._by_ending[_ending(result)] = hints
        if len(self._by_ending) > _REMEMBERED_RESULTS:
            self._by_ending.popitem(last=False)

    def of(self, result: RunResult) -> list[str]:
        _, stdout, stderr = ending = _ending(result)
        if hints := self._by_ending.get(ending):
            return list(hints)
        if (result.exit_code or stderr) and not self._loop.is_here:
            asked = result.model_dump() | {"stdout": stdout, "stderr": stderr}
            with suppress(SandboxError):
                return checked(list[str], self._client.ask_blocking("POST", "/hints", asked))
        return []


def _ending(result: RunResult) -> tuple[int, str, str]:
    return result.exit_code, result.stdout[-_LOOKED_AT:], result.stderr[-_LOOKED_AT:]
