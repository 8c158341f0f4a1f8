"""One tenant's sandbox: open while it is in use, and only files while it is not."""

import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import IO, Any

import anyio
from anyio.to_thread import run_sync

from .. import Job, Sandbox, SandboxError, SandboxPolicy, open_workspace
from .._base.concurrency import Signal
from .archives import Upload
from .problems import Refusal, gone, invalid, log
from .records import Records
from .settings import Settings
from .storage import Storage, withdrawn
from .store.sandboxes import Record

_RESET = "Its processes and temporary files are gone; the workspace is as it was."


class Hosted:
    def __init__(self, record: Record, settings: Settings, records: Records, holder: str) -> None:
        self.record, self._settings, self._records, self.holder = record, settings, records, holder
        self.storage = Storage(record, settings)
        self.size: int | None = None  # as last measured, plus what has been uploaded since
        self.last_used = time.monotonic()
        self.box: Sandbox | None = None
        self.untold: str | None = None  # a reset, for the next answer's header
        self.of_fronts: dict[object, Any] = {}  # what they keep while the box is open
        self.ended: Refusal | None = gone() if record.doomed else None  # it is no longer this replica's to open
        self._lock = anyio.Lock(fast_acquire=True)  # held while the box opens or closes
        self._saving = anyio.Lock(fast_acquire=True)
        self._calls: dict[anyio.CancelScope, Refusal | None] = {}  # with the reason, once interrupted
        self._holders = 0  # the calls that have the box; the others wait for the lock
        self._changed = Signal()

    @property
    def is_busy(self) -> bool:
        return bool(self._calls) or bool(self.box and any(job.running for job in self.box.jobs))

    async def save(self) -> None:
        async with self._saving:
            await self._records.run(self._records.sandboxes.save, self.record.row(), self.holder)

    async def change(self, *, expires: float | None = None, **details: Any) -> None:
        """All or nothing."""
        record = self.record
        before = record.expires, {name: getattr(record.details, name) for name in details}
        record.expires = expires or record.expires
        vars(record.details).update(details)
        try:
            await self.save()
        except BaseException:
            record.expires = before[0]
            vars(record.details).update(before[1])
            raise

    def expiry(self, lifetime: float) -> float:
        """This many seconds from now."""
        limit = self._settings.limits.lifetime
        if lifetime > (left := self.record.created + limit - time.time()):
            raise invalid(f"A sandbox lasts {limit:g} s in all (lifetime). Ask for at most {max(int(left), 0)} more.")
        return time.time() + lifetime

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
        record = self.record
        if record.policy not in self._settings.policies:
            raise withdrawn(record.policy)
        if not record.details.has_run:
            record.fresh = False
            await self.change(has_run=True)
        await self.require_room(0)

    def job_id(self, job: Job) -> str:
        """One from before a reset never names a later job."""
        return f"{job.id}.{resets}" if (resets := self.record.details.resets) else job.id

    async def unpack(self, archive: IO[bytes], directory: str) -> tuple[int, bool]:
        """Returns how many entries it had, and whether they were the first thing put here, under no path rules."""
        upload = await run_sync(Upload, archive, directory, self._settings.limits)
        with self._interruptible():
            async with self._lock:
                if (is_first := self.record.fresh) and self.storage.directory and _has_rules(self.storage.policy()):
                    await self._close("")  # protection keeps what it finds when it opens
                    await self.require_room(upload.size)
                    unruled = SandboxPolicy(filesystem={"unprotect": ["*"]})
                    with open_workspace(self.storage.directory, unruled) as workspace:
                        await run_sync(upload.unpack, workspace)
                    self.record.fresh = False
                    await self.save()
                    return len(upload.entries), True
        async with self.call() as box:
            await self.require_room(upload.size)
            await run_sync(upload.unpack, box.workspace)
            self.record.fresh = False
            await self.save()
        return len(upload.entries), is_first

    @contextmanager
    def _interruptible(self) -> Iterator[None]:
        if self.ended:
            raise self.ended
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

    async def _open(self) -> Sandbox:
        untold, box = self.record.details.untold, self.storage.sandbox()
        await self.change(is_open=True, is_paused=False, untold=None)
        try:
            self.box = await box.open()
        except BaseException:
            self.record.details.is_open, self.record.details.untold = False, untold
            raise
        box.set_env(self.record.details.env)
        if untold:
            box.notify(untold)
            self.untold = untold
        return box

    async def rest(self) -> None:
        """Give up the container, unless a call has come meanwhile."""
        async with self._lock:
            if not self.is_busy:
                await self._close(f"The sandbox was idle for {self._settings.limits.idle:g} s.")

    async def stop(self, reason: Refusal, cause: str) -> None:
        """End the calls with `reason`, and give up the container. The next call hears of `cause`."""
        for scope in self._calls:
            self._calls[scope] = reason
            scope.cancel()
        with anyio.CancelScope(shield=True):
            async with self._lock:
                await self._close(cause)

    async def _close(self, cause: str) -> None:
        while self._holders:
            await self._changed.wait()
        box, self.box, self.of_fronts = self.box, None, {}
        with anyio.CancelScope(shield=True):
            try:
                if box:
                    await box.aclose()
            except Exception:
                log.exception("sandbox failed", extra={"sandbox": self.record.id})  # the others go on
            if (details := self.record.details).is_open and not self.record.doomed:
                if details.has_run:
                    details.untold, details.resets = f"{cause} {_RESET}", details.resets + 1
                details.is_open = details.has_run = False
                with suppress(SandboxError, Refusal):  # its next holder then reports a restart
                    await self.save()

    async def pause(self) -> None:
        await self.change(is_paused=True, expires=self.record.created + self._settings.limits.lifetime)
        await self.stop(paused(), "The sandbox was paused.")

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
        self.size = await self.storage.measure()
        return self.size


def _has_rules(policy: SandboxPolicy) -> bool:
    rules = policy.filesystem
    hides = bool(rules.hidden or rules.hidden_if_untracked)
    return policy.read_only or hides or bool(rules.protected) or "*" not in rules.unprotect


def paused() -> Refusal:
    return Refusal(409, "paused", "The sandbox is paused. Connect to it, which resumes it.")
