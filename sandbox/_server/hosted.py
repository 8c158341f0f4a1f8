"""One tenant's sandbox: open while it is in use, and only files while it is not."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import IO, Any

import anyio
from anyio.to_thread import run_sync

from .. import Job, Sandbox, SandboxError, SandboxPolicy, open_workspace
from .._base.concurrency import Signal
from .archives import Upload
from .problems import Refusal, gone, invalid, log
from .records import Records
from .settings import Limits, Settings, not_allowed
from .shaping import allow_list, require_allowed, size_of
from .storage import Storage, withdrawn
from .store.sandboxes import Record

_RESET = "Its processes and temporary files are gone; the workspace is as it was."
_WOKEN_SECONDS = 300  # for which a request resumes one, as on E2B
_SLACK = 0.1  # of its limit, by which a full one may still grow while commands tidy it


class Hosted:
    def __init__(
        self,
        record: Record,
        settings: Settings,
        records: Records,
        holder: str,
        limits_of: Callable[[str], Awaitable[Limits]],
    ) -> None:
        self._limits_of = limits_of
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
        self._pausing = anyio.Lock(fast_acquire=True)
        self._calls: dict[anyio.CancelScope, Refusal | None] = {}  # with the reason, once interrupted
        self._holders = 0  # the calls that have the box; the others wait for the lock
        self._changed = Signal()

    @property
    def is_busy(self) -> bool:
        return bool(self._calls) or bool(self.box and any(job.running for job in self.box.jobs))

    @property
    def has_root(self) -> bool:
        return False

    def user_for(self, name: str | None) -> str | None:
        """What to pass as `user=` for the name that a request gives."""
        if not name or name == "user":
            return None
        if not self.has_root:
            raise not_allowed("root")
        return name

    async def save(self, quota: Limits | None = None) -> None:
        """With a `quota`, the sandbox is joining the running ones or the paused ones, and needs room there."""
        async with self._saving:
            row, sandboxes = self.record.row(), self._records.sandboxes
            if quota:
                await self._records.run(sandboxes.assign, row, self.holder, quota)
            else:
                await self._records.run(sandboxes.save, row, self.holder)

    async def change(self, *, expires: float | None = None, quota: Limits | None = None, **details: Any) -> None:
        """All or nothing. A sandbox that runs follows at once."""
        record = self.record
        self._require_changeable(details)
        before = record.expires, {name: getattr(record.details, name) for name in details}
        record.expires = expires or record.expires
        vars(record.details).update(details)
        try:
            await self.save(quota)
        except BaseException:
            record.expires = before[0]
            vars(record.details).update(before[1])
            raise
        if "network" in details:
            with anyio.CancelScope(shield=True):
                await self.follow_network()
        if "env" in details and self.box:
            self.box.set_env(record.details.env)

    def _require_changeable(self, details: dict[str, Any]) -> None:
        if details.keys() & {"cpus", "memory", "disk"}:
            raise invalid("A sandbox's size is set when it is made. Fork it with another size.")
        if details.keys() & {"network", "public_ports"}:
            if self.record.policy not in self._settings.policies:
                raise withdrawn(self.record.policy)
            require_allowed(details, self._settings.policies[self.record.policy], self._settings)
        network = details.get("network")
        if network and network.deny and self.record.details.is_open and self._has_open_network():
            raise Refusal(
                409,
                "no_allow_list",
                "This sandbox runs with an open network, which cannot be narrowed. "
                "Give the rules when you make one, or ask the operator for a policy whose network is a list.",
            )

    def _has_open_network(self) -> bool:
        policy = self.box.policy if self.box else self._settings.policies[self.record.policy]
        return policy.network == "open"

    async def follow_network(self) -> None:
        """Give a running sandbox the list that its policy and its rules make now."""
        async with self._lock:  # One that is opening has read the earlier rules.
            if self.box and isinstance(self.box.policy.network, tuple):
                policy = self._settings.policies.get(self.record.policy)
                await self.box.set_network(allow_list(policy, self.record.details.network) if policy else [])

    @property
    def deadline(self) -> float:
        """The latest that it may expire. A pause starts its lifetime afresh."""
        return (self.record.details.resumed_at or self.record.created) + self._settings.limits.lifetime

    def expiry(self, lifetime: float) -> float:
        """This many seconds from now."""
        if self.record.details.is_paused:
            raise paused()
        limit = self._settings.limits.lifetime
        if lifetime > (left := self.deadline - time.time()):
            raise invalid(f"A sandbox lasts {limit:g} s in all (lifetime). Ask for at most {max(int(left), 0)} more.")
        return time.time() + lifetime

    @asynccontextmanager
    async def call(self, *, writes: bool = False) -> AsyncIterator[Sandbox]:
        """The open sandbox. A call that `writes` is refused once a full workspace has grown further."""
        await self.wake()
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
        if self.size is None or self.size > self.disk_limit:
            # Commands go on, since `rm` is the way out. They must not be a way to grow a little at a time.
            size, full_at = await self.measure(), record.details.full_at
            if full_at is not None and size > full_at + _SLACK * self.disk_limit:
                raise self.full()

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
        await self.change(is_open=True, untold=None)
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

    async def check(self) -> None:
        """Take note if its container has stopped."""
        if self.box and not self.record.details.is_paused:
            await self.box.warm_up()

    async def pause(self, *, keep_memory: bool = True, at_expiry: bool = False) -> None:
        async with self._pausing:
            if self.record.details.is_paused:
                return
            now, limits = time.time(), await self._limits_of(self.record.tenant)
            quota = None if at_expiry else limits  # A refusal would then delete it.
            await self.change(expires=now + limits.paused_lifetime, quota=quota, is_paused=True, paused_at=now)
            await self.stop(paused(), "The sandbox was paused.")

    async def resume(self, seconds: float) -> None:
        """It then lasts this long, within its lifetime. The life of one that runs is never shortened."""
        async with self._pausing:
            now = time.time()
            if not self.record.details.is_paused:
                await self.change(expires=max(self.record.expires, min(now + seconds, self.deadline)))
                return
            limits = await self._limits_of(self.record.tenant)
            expires = now + min(seconds, limits.lifetime)
            await self.change(expires=expires, quota=limits, is_paused=False, paused_at=None, resumed_at=now)

    async def wake(self) -> None:
        """Before a request that goes inside."""
        if self.record.details.is_paused:
            if not self.record.details.resumes_on_use:
                raise paused()
            await self.resume(_WOKEN_SECONDS)

    @property
    def disk_limit(self) -> int:
        if self.record.details.disk is None:
            return self._settings.limits.workspace
        return size_of(self.record, self._settings).disk

    async def require_room(self, more: int) -> None:
        limit = self.disk_limit
        if (self.size is None or self.size + more > limit) and await self.measure() + more > limit:
            raise self.full()
        self.size = (self.size or 0) + more

    def full(self) -> Refusal:
        problem = (
            f"The sandbox's files and checkpoints may hold {self.disk_limit:,} bytes (workspace). "
            "Delete files, with `rm` or a request to remove them, or checkpoints (DELETE …/checkpoints?keep=0)."
        )
        log.warning("workspace full", extra={"sandbox": self.record.id, "reason": problem})
        return Refusal(413, "workspace_full", problem)

    async def measure(self) -> int:
        size = self.size = await self.storage.measure()
        details = self.record.details
        is_full = size > self.disk_limit
        if is_full != (details.full_at is not None):
            await self.change(full_at=size if is_full else None)
        return size


def _has_rules(policy: SandboxPolicy) -> bool:
    rules = policy.filesystem
    hides = bool(rules.hidden or rules.hidden_if_untracked)
    return policy.read_only or hides or bool(rules.protected) or "*" not in rules.unprotect


def paused() -> Refusal:
    return Refusal(409, "paused", "The sandbox is paused. Connect to it, which resumes it.")
