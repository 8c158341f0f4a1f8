"""One tenant's sandbox: open while it is in use, and only files while it is not."""

import logging
import os
import subprocess
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

import anyio
import anyio.to_thread

from .. import (
    BackendError,
    Sandbox,
    SandboxError,
    SandboxPolicy,
    Workspace,
    checkpoint_files,
    open_workspace,
    remove_workspace,
)
from .._base.concurrency import Signal
from .problems import Refusal
from .records import Record, Records
from .settings import Settings

log = logging.getLogger("sandbox.server")
_MEASURE_SECONDS = 60


class Hosted:
    def __init__(self, record: Record, settings: Settings, records: Records) -> None:
        self.record, self._settings, self._records = record, settings, records
        self.directory = settings.workspaces / record.id
        self.size: int | None = None  # as last measured, plus what has been uploaded since
        self.last_used = time.monotonic()
        self.box: Sandbox | None = None
        self._lock = anyio.Lock(fast_acquire=True)  # held while the box opens or closes
        self._calls: dict[anyio.CancelScope, Refusal | None] = {}  # with the reason, once interrupted
        self._holders = 0  # the calls that have the box; the others wait for the lock
        self._changed = Signal()

    @property
    def is_busy(self) -> bool:
        return bool(self._calls)

    @asynccontextmanager
    async def call(self, *, writes: bool = False) -> AsyncIterator[Sandbox]:
        """The open sandbox. A call that `writes` is refused while the workspace is over its limit."""
        with self._interruptible():
            async with self._lock:
                box = self.box or await self._open()
            self._holders += 1
            try:
                if writes:
                    await self._admit_writing()
                yield box
            finally:
                self._holders -= 1

    async def admit_tool(self, box: Sandbox, name: str) -> None:
        if any(tool.name == name and not tool.read_only for tool in box.tools):
            await self._admit_writing()

    async def _admit_writing(self) -> None:
        self._end_freshness()
        await self.require_room(0)

    @asynccontextmanager
    async def seeding(self) -> AsyncIterator[Workspace | None]:
        """Access under no path rules if nothing has run or been written yet: protection keeps what it finds then."""
        with self._interruptible():
            async with self._lock:
                if not self.record.fresh:
                    yield None
                    return
                await self._close()
                with open_workspace(self.directory, SandboxPolicy(filesystem={"unprotect": ["*"]})) as workspace:
                    yield workspace
                self._end_freshness()

    @contextmanager
    def _interruptible(self) -> Iterator[None]:
        if self.record.doomed:
            raise gone()
        scope = anyio.CancelScope()
        self._calls[scope] = None
        try:
            with scope:
                yield
        finally:
            reason, self.last_used = self._calls.pop(scope), time.monotonic()
            self._changed.notify()
        if scope.cancelled_caught and reason:
            raise reason

    def _end_freshness(self) -> None:
        if self.record.fresh:
            self.record.fresh = False
            self._records.save(self.record)

    async def _open(self) -> Sandbox:
        if (policy := self._settings.policies.get(self.record.policy)) is None:
            raise Refusal(
                409, "unknown_policy", f"The policy {self.record.policy!r} is no longer offered. Ask the operator."
            )
        self.box = await Sandbox(self.directory, policy).open()
        return self.box

    async def rest(self) -> None:
        """Give up the container, unless a call has come meanwhile."""
        async with self._lock:
            if not self._calls:
                await self._close()

    async def stop(self, reason: Refusal) -> None:
        """End the calls with `reason`, and give up the container."""
        for scope in self._calls:
            self._calls[scope] = reason
            scope.cancel()
        with anyio.CancelScope(shield=True):
            async with self._lock:
                await self._close()

    async def _close(self) -> None:
        while self._holders:
            await self._changed.wait()
        try:
            if self.box:
                await self.box.aclose()
        except Exception:
            log.exception("sandbox failed", extra={"sandbox": self.record.id})  # the others go on
        finally:
            self.box = None

    async def require_room(self, more: int) -> None:
        limit = self._settings.limits.workspace
        if (self.size is None or self.size + more > limit) and await self.measure() + more > limit:
            raise self.full()
        self.size = (self.size or 0) + more

    def full(self) -> Refusal:
        return Refusal(
            413,
            "workspace_full",
            f"The workspace and its checkpoints may hold {self._settings.limits.workspace:,} bytes (workspace). "
            "Delete files, or checkpoints (DELETE …/checkpoints?keep=0): a rollback keeps one of what it replaces.",
        )

    async def measure(self) -> int:
        """`du` takes any depth, follows no link, and leaves the interpreter to the other tenants."""
        paths = [self.directory, *checkpoint_files(self.directory)]
        size = self._settings.limits.workspace + 1  # too many files to count is too many
        with anyio.move_on_after(_MEASURE_SECONDS):
            done = await anyio.run_process(["du", "-sk", *paths], check=False, stderr=subprocess.DEVNULL)
            size = 1024 * sum(int(line.split()[0]) for line in done.stdout.splitlines())
        self.size = size
        return size

    def make_directory(self) -> None:
        try:
            self.directory.mkdir(mode=0o700)
            if self._settings.owner:
                os.chown(self.directory, *self._settings.owner)
        except OSError as error:
            raise BackendError(f"The server cannot make a workspace: {error.strerror}. Tell the operator.") from None
        self.size = 0

    async def remove_files(self) -> bool:
        """Only once nothing runs in it. Returns whether they have gone."""
        for path in checkpoint_files(self.directory):
            path.unlink(missing_ok=True)
        with suppress(SandboxError):
            await anyio.to_thread.run_sync(remove_workspace, self.directory)
        return not self.directory.exists()


def gone() -> Refusal:
    return Refusal(404, "no_such_sandbox", "There is no such sandbox: it may have been deleted, or have expired.")
