"""One tenant's sandbox: open while it is in use, frozen while it is paused, and otherwise only files.

The record says what should be true, and is changed first. Whoever opens the sandbox next, on any replica, makes the
container agree with it, and tells the client if processes were lost meanwhile.
"""

import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import IO, Any

import anyio
from anyio.to_thread import run_sync

from .. import Job, Sandbox, SandboxError, SandboxPolicy, manage, open_workspace
from .._base.concurrency import Signal
from .archives import Upload
from .problems import Refusal, gone, invalid, log
from .records import Records
from .settings import Limits, Settings, not_allowed
from .shaping import require_allowed, size_of
from .storage import Storage, has_rules, shape_of, withdrawn
from .store.sandboxes import Machine, Record

_RESET = "Its processes and temporary files are gone; the workspace is as it was."
_MACHINE_RESET = "Its processes are gone; its disk is as it was."
_DISK_LOST = "The sandbox's container is missing, so it starts from the image that it was made or restored from."
RESTARTED = "The server that held the sandbox stopped."
_STOPPED = "The sandbox's container stopped."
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
        self.may_have_grown = False  # It has run since it was measured, even if it no longer does.
        self.is_uncountable = False
        self._is_newly_full = False  # It has gone over its limit, and has not yet been stopped for that.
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
        machine = self.record.details.machine
        return machine is not None and machine.has_root

    def user_for(self, name: str | None) -> str | None:
        """What to pass as `user=` for the name that a request gives."""
        machine = self.record.details.machine
        if not name or name == (machine.user if machine else "user"):
            return None
        if machine is None:
            problem = "This sandbox is no whole machine, so it has only its own user. Leave the user out."
            raise Refusal(403, "not_allowed", problem)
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
            if (policy := self.storage.offered) is None:
                raise withdrawn(self.record.policy)
            require_allowed(details, policy, self._settings)
        network = details.get("network")
        if network and network.deny and self.record.details.is_open and self._has_open_network():
            raise Refusal(
                409,
                "no_allow_list",
                "This sandbox runs with an open network, which cannot be narrowed. "
                "Give the rules when you make one, or ask the operator for a policy whose network is a list.",
            )

    def _has_open_network(self) -> bool:
        if self.box:
            return self.box.policy.network == "open"
        return (self.record.details.shape or {}).get("network") == "open"

    async def follow_network(self) -> None:
        """Give a running sandbox the list that its policy and its rules make now."""
        async with self._lock:  # One that is opening has read the earlier rules.
            if self.box and isinstance(self.box.policy.network, tuple):
                await self.box.set_network(self.storage.allow_list())

    async def follow_policy(self) -> None:
        """After a reload. What cannot be taken from a running container is taken by ending its processes."""
        with self._logging_failure():
            await self.follow_network()
        with self._logging_failure():
            async with self._lock:
                cause = await self._taken_away()
            if cause and not self.ended:
                await self.stop(Refusal(409, "stopped", f"{cause} The sandbox's files are kept."), cause)

    async def _taken_away(self) -> str | None:
        """Why its processes must not go on under what the operator allows now. Hold the lock."""
        details = self.record.details
        if self.box:
            return await self.storage.taken_away(self.box.policy)
        if details.is_open and details.shape:
            return await self.storage.taken_away()
        return None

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
    async def call(self, *, writes: bool = False, even_if_paused: bool = False) -> AsyncIterator[Sandbox]:
        """The open sandbox. A call that `writes` is refused once a full workspace has grown further."""
        if not even_if_paused:
            await self.wake()
        with self._interruptible():
            async with self._lock:
                box = await self._as_recorded()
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
        if self.storage.offered is None:
            raise withdrawn(record.policy)
        if self.size is None or self.size > self.disk_limit:
            # Commands go on, since `rm` is the way out. They must not be a way to grow a little at a time.
            size, full_at = await self.measure(), record.details.full_at
            if self.is_uncountable or (full_at is not None and size > full_at + _SLACK * self.disk_limit):
                raise self.full()
        if not record.details.has_run:
            record.fresh = False
            await self.change(has_run=True)

    def job_id(self, job: Job) -> str:
        """One from before a reset never names a later job."""
        return f"{job.id}.{resets}" if (resets := self.record.details.resets) else job.id

    async def unpack(self, archive: IO[bytes], directory: str) -> tuple[int, bool]:
        """Returns how many entries it had, and whether they were the first thing put here, under no path rules."""
        upload = await run_sync(Upload, archive, directory, self._settings.limits)
        with self._interruptible():
            async with self._lock:
                if (is_first := self.record.fresh) and self.storage.directory and has_rules(self.storage.policy()):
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

    async def _as_recorded(self) -> Sandbox:
        """The open sandbox, frozen or not as its record says. Hold the lock."""
        box = self.box or await self._open()
        self.may_have_grown |= not (box.is_paused and self.record.details.is_paused)
        if box.is_paused != self.record.details.is_paused:
            with anyio.CancelScope(shield=True):
                await (box.resume() if box.is_paused else box.pause())
        return box

    async def _open(self) -> Sandbox:
        if cause := await self._taken_away():
            await self._close(cause)
        details = self.record.details
        was_open = details.is_open
        policy = await self.storage.policy_to_open(self.change)
        had_a_disk = details.is_machine and details.shape is not None and not self.record.fresh
        await self.change(is_open=True, shape=shape_of(policy))
        # A client that leaves must not interrupt the taking over of processes that run. And a machine's start
        # that was abandoned could make its container after the sandbox had been deleted.
        with anyio.CancelScope(shield=was_open or details.is_machine):
            try:
                box = self.box = await self.storage.sandbox(policy).open()
            except BaseException:
                details.is_open = was_open
                raise
        box.set_env(details.env)
        if was_open and box.found != "running":
            self._note_reset(RESTARTED)
        if had_a_disk and box.found == "new":
            details.untold = _DISK_LOST
        if details.untold:
            box.notify(details.untold)
            self.untold, details.untold = details.untold, None
            with anyio.CancelScope(shield=True), suppress(SandboxError, Refusal):  # At worst it is told twice.
                await self.save()
        return box

    def _note_reset(self, cause: str) -> None:
        details = self.record.details
        if details.has_run:
            details.untold = f"{cause} {_MACHINE_RESET if details.is_machine else _RESET}"
            details.resets += 1
        details.has_run = False

    async def take_over(self) -> None:
        """Become the owner of the processes that an earlier holder left running, before they stop by themselves."""
        async with self._lock:
            if self.ended or self.box or not self.record.details.is_open:
                return
            if cause := await self._taken_away():
                await self._close(cause)
            elif await self.storage.is_running():
                await self._as_recorded()
            else:
                await self._close(RESTARTED)

    async def reconnect(self) -> None:
        """Its container runs, but the stream was cut, as when an API server restarts. It would stop after `linger`."""
        async with self._lock:
            if self.box and not self.box.is_connected and await self.storage.is_running():
                await self.box.warm_up()
                self.of_fronts = {}  # They hold the jobs of the stream that has gone.
                log.info("reconnected", extra={"sandbox": self.record.id})

    async def rest(self) -> None:
        """Give up the container, unless a call has come meanwhile."""
        async with self._lock:
            if not self.is_busy:
                await self._close(f"The sandbox was idle for {self._settings.limits.idle:g} s.")

    async def stop(self, reason: Refusal, cause: str) -> None:
        """End the calls with `reason`, and the processes. The files stay. The next call hears of `cause`."""
        async with self._without_calls(reason):
            await self._close(cause)

    async def stop_growing(self) -> None:
        """A command writes on between the check and its end. What it wrote then must not keep `rm` out.

        That holds for the first stop only, or each further command could raise the mark.
        """
        async with self._without_calls(self.full()):
            await self._close("The workspace outgrew its limit.")
            size = await self.measure()
            if self._is_newly_full:
                self._is_newly_full = False
                await self.change(full_at=size)

    async def leave(self, reason: Refusal) -> None:
        """End the calls, for good. Where its container can outlive this replica, the processes go on."""
        self.ended = self.ended or reason
        async with self._without_calls(self.ended):
            if self.record.details.shape is None:
                await self._close(RESTARTED)
                return
            box, self.box, self.of_fronts = self.box, None, {}
            with self._logging_failure():
                if box:
                    await box.detach()

    @asynccontextmanager
    async def _without_calls(self, reason: Refusal) -> AsyncIterator[None]:
        for scope in self._calls:
            self._calls[scope] = reason
            scope.cancel()
        with anyio.CancelScope(shield=True):
            async with self._lock:
                await self._wait_for_holders()
                yield

    async def _wait_for_holders(self) -> None:
        while self._holders:
            await self._changed.wait()

    @contextmanager
    def _logging_failure(self) -> Iterator[None]:
        try:
            yield
        except SandboxError as error:
            log.error("sandbox failed", extra={"sandbox": self.record.id, "reason": str(error)})
        except Exception:
            log.exception("sandbox failed", extra={"sandbox": self.record.id})  # the others go on

    async def _close(self, cause: str) -> None:
        await self._wait_for_holders()
        details = self.record.details
        with anyio.CancelScope(shield=True):
            with self._logging_failure():
                await self._end_processes()
            if details.is_open and not self.record.doomed:
                self._note_reset(cause)
                details.is_open = False
                with suppress(SandboxError, Refusal):  # its next holder then reports a restart
                    await self.save()

    async def _end_processes(self) -> None:
        details = self.record.details
        is_machine_to_keep = details.is_machine and not self.record.doomed
        if is_machine_to_keep and self.box is None and details.is_open and await self.storage.is_running():
            await self.storage.stop_machine()
        box, self.box, self.of_fronts = self.box, None, {}
        if box:
            await box.aclose()
        if not details.is_machine:
            await self.storage.remove_container()
            details.shape = None

    async def check(self) -> None:
        """If the container of one that should stay open has stopped, it counts as paused until it is resumed."""
        async with self._lock:  # One that is opening does not run yet.
            details, box = self.record.details, self.box
            if box is None or details.shape is None or await self.storage.is_running():
                return
        async with self._pausing:
            if self.box is not box:
                return
            log.warning("container stopped", extra={"sandbox": self.record.id, "reason": _STOPPED})
            if details.stays_open and not details.is_paused:
                now = time.time()
                # One that is paused is deleted at its expiry, which this one's tenant has asked us not to do.
                expires = now + self._settings.limits.paused_lifetime if details.pauses_at_expiry else None
                await self.change(expires=expires, is_paused=True, paused_at=now)
            await self.stop(Refusal(409, "stopped", f"{_STOPPED} Its files are kept; resume it."), _STOPPED)

    async def pause(self, *, keep_memory: bool = True, at_expiry: bool = False) -> None:
        async with self._pausing:
            if self.record.details.is_paused:
                return
            now, limits = time.time(), await self._limits_of(self.record.tenant)
            quota = None if at_expiry else limits  # A refusal would then delete it.
            await self.change(expires=now + limits.paused_lifetime, quota=quota, is_paused=True, paused_at=now)
            async with self._without_calls(paused()):
                if keep_memory and self.record.details.is_open:
                    with self._logging_failure():
                        await self._as_recorded()
                        return
                await self._close("The sandbox was paused without its memory.")

    async def end_frozen(self, cause: str) -> None:
        """Free the memory of one that is still paused."""
        async with self._pausing:
            if self.record.details.is_paused:
                await self.stop(paused(), cause)

    async def resume(self, seconds: float) -> None:
        """It then lasts this long, within its lifetime. The life of one that runs is never shortened."""
        if self.record.details.is_paused:
            await self.check()
        async with self._pausing:
            now, details = time.time(), self.record.details
            if not details.is_paused:
                await self.change(expires=max(self.record.expires, min(now + seconds, self.deadline)))
                return
            limits = await self._limits_of(self.record.tenant)
            expires = now + min(seconds, limits.lifetime)
            await self.change(expires=expires, quota=limits, is_paused=False, paused_at=None, resumed_at=now)
            if details.is_open or details.untold:
                with self._interruptible():
                    async with self._lock:
                        await self._as_recorded()

    async def wake(self) -> None:
        """Before a request that goes inside."""
        if self.record.details.is_paused:
            if not self.record.details.resumes_on_use:
                raise paused()
            await self.resume(_WOKEN_SECONDS)

    async def save_disk(self, name: str) -> tuple[Machine, int]:
        """Save a machine's disk as an image. Returns what goes with it, and the bytes that count."""
        await self.require_room(0)
        with self._interruptible():
            async with self._lock:
                machine = self.record.details.machine
                assert machine is not None
                return machine, max(await self.storage.save_disk(name) - machine.first_size, 0)

    async def start_from(self, image: str, machine: Machine) -> None:
        """Give a new sandbox a saved disk."""
        if not self.record.details.is_machine:
            raise invalid("That snapshot is a machine's whole disk, and this policy is no machine. Use its own.")
        await self.stop(gone(), "")  # It may come from a pool.
        await self.storage.remove_container()
        await run_sync(manage.Disks().copy, image, self.storage.name)
        self.record.fresh, self.size = False, None
        await self.change(image=self.storage.own_image, machine=machine, shape=None, untold=None)
        await self.require_room(0)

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
        if self.is_uncountable:
            problem = (
                "The sandbox's files cannot be counted (workspace): they are too many, or a path is too long. "
                "Delete those with a request, such as DELETE …/files/PATH?recursive=true."
            )
        log.warning("workspace full", extra={"sandbox": self.record.id, "reason": problem})
        return Refusal(413, "workspace_full", problem)

    async def measure(self) -> int:
        self.may_have_grown = self.box is not None and not self.box.is_paused
        size = await self.storage.measure()
        self.is_uncountable = size is None
        if size is None:  # It may hold anything, so it is taken to be full.
            size = max(self.size or 0, self.disk_limit + 1)
        self.size = size
        details = self.record.details
        is_full = size > self.disk_limit
        if is_full != (details.full_at is not None):
            self._is_newly_full = is_full
            await self.change(full_at=size if is_full else None)
        return size


def paused() -> Refusal:
    return Refusal(409, "paused", "The sandbox is paused. Connect to it, which resumes it.")
