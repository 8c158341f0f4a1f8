"""What a replica does unasked: sweeps, size checks, taking over from the dead, filling pools, and readiness."""

import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

import anyio
import anyio.to_thread

from .. import BackendError, PolicyError, SandboxError, SandboxPolicy, check_backend, manage
from . import machines, orphans
from .fleet import Fleet
from .hosted import Hosted
from .problems import Refusal, log
from .snapshots import discard
from .storage import running_beside
from .store.sandboxes import OWN_TENANT

_T = TypeVar("_T")
_FILLERS = 2  # for each pool
_ADOPTERS = 8


class Chores:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._limits = fleet, fleet.settings.limits
        self.scope = anyio.CancelScope()
        self._reloading = anyio.Lock()
        self._adopting = anyio.CapacityLimiter(_ADOPTERS)

    async def run(self) -> None:
        with self.scope:
            async with anyio.create_task_group() as tasks:
                for chore in (self._sweep, self._check_size):
                    tasks.start_soon(self._repeat, chore)
                for pool in self._fleet.pools.values():
                    tasks.start_soon(pool.keep_full, _FILLERS)
                for watch in (self._take_over, self._watch_containers, self._watch_backends):
                    tasks.start_soon(watch)

    def _may_touch(self, hosted: Hosted) -> bool:
        """Without the lease, it may be another replica's by now."""
        return self._fleet.lease.holds and self._fleet.all.get(hosted.record.id) is hosted

    async def _repeat(self, chore: Callable[[Hosted], Awaitable[None]]) -> None:
        while True:
            await anyio.sleep(self._limits.check_every)
            for hosted in list(self._fleet.all.values()):
                if self._may_touch(hosted) and (hosted.record.doomed or hosted.record.tenant != OWN_TENANT):
                    await _logged(chore, hosted, hosted.record.id)

    async def _sweep(self, hosted: Hosted) -> None:
        await (self._fleet.delete if hosted.record.doomed else self._fleet.expire_if_due)(hosted)
        details = hosted.record.details
        if details.is_paused:
            if details.is_open and time.time() - (details.paused_at or 0) > self._limits.frozen:
                await hosted.end_frozen(f"The sandbox was paused for more than {self._limits.frozen:g} s (frozen).")
        elif hosted.is_busy or details.stays_open:
            hosted.last_used = time.monotonic()
        elif hosted.box and time.monotonic() - hosted.last_used > self._limits.idle:
            await hosted.rest()
            await hosted.measure()

    async def _check_size(self, hosted: Hosted) -> None:
        # A tenant could otherwise write between the rounds, and be paused or stopped during each.
        if hosted.ended or not (hosted.may_have_grown or (hosted.box and hosted.size is None)):
            return
        before = hosted.size or hosted.record.details.full_at or 0
        # One that is over the limit but no longer grows stays open, so that its files can be fetched and deleted.
        has_outgrown = await hosted.measure() > max(before, hosted.disk_limit)
        may_grow_unseen = hosted.is_uncountable and hosted.record.details.has_run
        if (has_outgrown or may_grow_unseen) and self._may_touch(hosted):
            await hosted.stop_growing()

    async def _watch_containers(self) -> None:
        while True:
            await anyio.sleep(self._limits.check_every)
            with suppress(SandboxError):  # readiness reports it
                await self._find_stopped()
                await self._bound_the_frozen()

    async def _find_stopped(self) -> None:
        """A stopped one that need not stay open starts again at its next command, which says so."""
        running: dict[tuple[str, str | None], set[str]] = {}
        for hosted in list(self._fleet.all.values()):
            box, details = hosted.box, hosted.record.details
            if box is None or details.shape is None:
                continue
            must_stay = details.stays_open or details.is_paused
            if box.is_connected and not must_stay:
                continue
            place = (box.policy.backend, box.policy.kubernetes.namespace)
            if place not in running:
                running[place] = await running_beside(box.policy)
            if not self._may_touch(hosted):
                continue
            if hosted.storage.name not in running[place]:
                if must_stay:
                    await _logged(Hosted.check, hosted, hosted.record.id)
            elif not box.is_connected:
                await _logged(Hosted.reconnect, hosted, hosted.record.id)

    async def _bound_the_frozen(self) -> None:
        """They keep their memory, so there may be only as many again as may run. The longest paused go first."""
        frozen = [each for each in self._fleet.all.values() if each.box and each.record.details.is_paused]
        frozen.sort(key=lambda each: each.record.details.paused_at or 0, reverse=True)
        limits = {tenant: await self._fleet.limits_of(tenant) for tenant in {each.record.tenant for each in frozen}}
        kept = Counter[str]()
        for hosted in frozen:
            tenant = hosted.record.tenant
            if kept[tenant] < limits[tenant].tenant_sandboxes and kept.total() < self._limits.sandboxes:
                kept[tenant] += 1
            elif self._may_touch(hosted):
                await hosted.end_frozen("More sandboxes were paused than may keep their memory.")

    async def _take_over(self) -> None:
        fleet, records = self._fleet, self._fleet.records
        while not fleet.is_draining:
            with suppress(BackendError):  # readiness reports it
                if fleet.lease.holds and not fleet.lease.waits_for_others:
                    neglected = await records.run(records.sandboxes.neglected, fleet.lease.id)
                    async with anyio.create_task_group() as tasks:
                        for sandbox_id in neglected:
                            if self._needs_adopting(sandbox_id):
                                tasks.start_soon(_logged, self._adopt, sandbox_id, sandbox_id)
                    for snapshot_id in await records.run(records.snapshots.abandoned):
                        await discard(fleet, snapshot_id)
            await anyio.sleep(self._limits.check_every)

    def _needs_adopting(self, sandbox_id: str) -> bool:
        hosted = self._fleet.all.get(sandbox_id)
        if hosted is None:
            return True
        # A request may have had it claimed, and not opened.
        return hosted.record.tenant != OWN_TENANT and hosted.record.details.is_open and hosted.box is None

    async def _adopt(self, sandbox_id: str) -> None:
        async with self._adopting:
            if self._fleet.is_draining or not isinstance(hosted := await self._fleet.hold(sandbox_id), Hosted):
                return
            if hosted.record.doomed or hosted.record.tenant == OWN_TENANT:
                await self._fleet.delete(hosted)
                return
            with anyio.CancelScope(shield=True):
                await hosted.take_over()
            await self._fleet.expire_if_due(hosted)

    async def _watch_backends(self) -> None:
        """Ready means that a command has run under every policy, and that the engine still answers."""
        fleet = self._fleet
        tried, last_problem, name = set[str](), "", None
        while True:
            try:
                async with self._reloading:
                    for name in [each for each in fleet.settings.policies if each not in tried]:
                        await self._try_out(name, fleet.settings.policies[name])
                        tried.add(name)
                name = None
                for policy in {each.backend: each for each in fleet.settings.policies.values()}.values():
                    checked = policy if machines.is_whole_machine(policy) else machines.without_a_disk(policy)
                    await anyio.to_thread.run_sync(check_backend, checked, abandon_on_cancel=True)
                if not fleet.is_ready:
                    fleet.is_ready, last_problem = True, ""
                    log.info("ready")
                    await self._report_orphans()
            except (SandboxError, Refusal, OSError) as error:
                if str(error) != last_problem:
                    log.error("not ready", extra={"policy": name, "reason": str(error)})
                fleet.is_ready, last_problem = False, str(error)
            await anyio.sleep(self._limits.check_every)

    async def _try_out(self, name: str, policy: SandboxPolicy) -> None:
        if policy.container.machine and (obstacle := machines.obstacle(policy)):
            reason = f"Only the working directory lasts, and there is no root, since {obstacle}."
            log.warning("no whole machine", extra={"policy": name, "reason": reason})
        hosted = await self._fleet.add_started(name, policy)
        try:
            if hosted.record.details.is_machine:
                await _require_visible_disk(hosted)
        finally:
            await self._fleet.delete(hosted)

    async def _report_orphans(self) -> None:
        with suppress(SandboxError):
            if count := sum(each.is_ours for each in await orphans.find(self._fleet)):
                log.warning("orphans", extra={"reason": f"{count} have no record. GET /v1/admin/orphans lists them."})

    async def reload(self) -> None:
        """Read the policies again. If one is wrong or cannot run a command, the earlier ones stay."""
        fleet = self._fleet
        async with self._reloading:
            with anyio.move_on_after(self._limits.linger):  # Trying a policy out needs the database.
                while not fleet.lease.holds:
                    await anyio.sleep(self._limits.check_every)
            earlier = dict(fleet.settings.policies)
            try:
                policies = await anyio.to_thread.run_sync(fleet.settings.read_policies)
                for name, policy in policies.items():
                    if policy != earlier.get(name):
                        await self._try_out(name, policy)
            except (SandboxError, Refusal, OSError) as error:
                log.error("reload failed", extra={"reason": str(error)})
                return
            await fleet.offer(policies)
            log.info("reloaded")


async def _require_visible_disk(hosted: Hosted) -> None:
    """gVisor can keep a container's changes to itself. They could then be neither counted, nor saved, nor kept."""
    if not await anyio.to_thread.run_sync(manage.Disks().is_visible, hosted.storage.name, hosted.storage.policy()):
        raise PolicyError("The engine does not see what a machine writes to its disk. Give runsc --overlay2=none.")


async def _logged(chore: Callable[[_T], Awaitable[None]], argument: _T, sandbox_id: str) -> None:
    """One sandbox's trouble must not end the server."""
    try:
        await chore(argument)
    except Exception as error:
        log.error("upkeep failed", extra={"sandbox": sandbox_id, "reason": str(error)})
