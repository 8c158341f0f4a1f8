"""The sandboxes that one replica holds: made, found, taken over and removed."""

import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import anyio

from .. import BackendError, DeniedError, SandboxError, SandboxPolicy
from .._base.pool import Pool
from .._base.text import suggestion
from .hosted import RESTARTED, Hosted
from .lease import Lease
from .problems import Refusal, gone, invalid, log, not_held, shutting_down
from .records import Records
from .settings import Limits, Settings
from .shaping import fits_a_pool, require_allowed
from .storage import details_for, withdrawn
from .store.sandboxes import OWN_TENANT, Elsewhere, Record

_HEAD_START = 0.05  # seconds in which whoever drew from a pool has the processor before the next start does


def _is_an_id(text: str) -> bool:
    return len(text) == 24 and text.isascii() and text.isalnum()


class Fleet:
    def __init__(self, settings: Settings, records: Records, address: str) -> None:
        self.settings, self.records = settings, records
        self.lease = Lease(records, address, settings.limits)
        self.all: dict[str, Hosted] = {}
        pause = settings.limits.check_every
        self.pools = {
            policy: Pool(partial(self._for_a_pool, policy), size, head_start=_HEAD_START, longest_pause=pause)
            for policy, size in settings.pools.items()
        }
        self.is_ready = self.is_draining = False
        self._claiming: dict[str, anyio.Lock] = {}
        self._deleting: set[Hosted] = set()

    async def of(self, tenant: str) -> list[Record]:
        return await self.records.run(self.records.sandboxes.of, tenant)

    async def limits_of(self, tenant: str) -> Limits:
        return await self.records.run(self.records.tenants.limits, tenant, self.settings.limits)

    async def public_tenant(self, sandbox_id: str, port: int) -> str | None:
        """Whose sandbox it is, if anybody may reach this port of it."""
        if "public-ports" not in self.settings.allowed or not _is_an_id(sandbox_id):
            return None
        record = await self.records.run(self.records.sandboxes.get, sandbox_id)
        if record is None or record.tenant == OWN_TENANT:
            return None
        ports = record.details.public_ports
        is_public = ports if isinstance(ports, bool) else port in ports
        return record.tenant if is_public else None

    async def find(self, tenant: str, sandbox_id: str) -> Hosted | Elsewhere:
        """Another tenant's sandbox looks like none at all."""
        found = await self.hold(sandbox_id, tenant) if _is_an_id(sandbox_id) else None
        if isinstance(found, Hosted) and found.record.tenant == tenant:
            await self.expire_if_due(found)
        if found is None or (isinstance(found, Hosted) and (found.record.tenant != tenant or found.record.doomed)):
            raise gone()
        return found

    async def hold(self, sandbox_id: str, tenant: str | None = None) -> Hosted | Elsewhere | None:
        """Take it over, unless another replica has it."""
        if not self.lease.holds:
            raise not_held()
        if hosted := self.all.get(sandbox_id):
            return hosted
        lock = self._claiming.setdefault(sandbox_id, anyio.Lock(fast_acquire=True))
        try:
            async with lock:
                with anyio.CancelScope(shield=True):
                    found = self.all.get(sandbox_id) or await self._claim(sandbox_id, tenant, self.lease.id)
            return found
        finally:
            if not lock.locked() and not lock.statistics().tasks_waiting:
                self._claiming.pop(sandbox_id, None)

    async def _claim(self, sandbox_id: str, tenant: str | None, holder: str) -> Hosted | Elsewhere | None:
        may_inherit = not self.lease.waits_for_others
        found = await self.records.run(self.records.sandboxes.claim, sandbox_id, tenant, holder, may_inherit)
        if found is None or isinstance(found, Elsewhere):
            return found
        record, was_orphaned = found
        hosted = Hosted(record, self.settings, self.records, holder, self.limits_of)
        was_in_use = record.details.is_open or (was_orphaned and record.doomed)
        if was_in_use and record.details.shape is None:  # Any other container is taken over as it runs.
            await hosted.storage.evict()
            await hosted.stop(not_held(), RESTARTED)
        return self._keep(hosted)

    def _keep(self, hosted: Hosted) -> Hosted:
        if not self.lease.holds or hosted.holder != self.lease.id:
            raise not_held()
        self.all[hosted.record.id] = hosted
        return hosted

    async def create(
        self,
        tenant: str,
        policy: str | None,
        lifetime: float | None,
        fill: Callable[[Hosted], Awaitable[object]] | None = None,
        **details: Any,
    ) -> Hosted:
        """It is the server's own until it is whole, so that a kill on the way leaves the tenant nothing half made."""
        limits, offered, records = await self.limits_of(tenant), list(self.settings.policies), self.records
        if policy is not None and policy not in offered:
            raise Refusal(
                400, "unknown_policy", f"The server has no policy named {policy!r}; {suggestion(policy, offered)}"
            )
        if lifetime and lifetime > limits.lifetime:
            raise invalid(f"Ask for a lifetime of at most {limits.lifetime:g} seconds.")
        await records.run(records.sandboxes.require_room, tenant, limits)
        policy = policy or offered[0]
        require_allowed(details, self.settings.policies[policy], self.settings)
        waiting = self.pools[policy].take() if policy in self.pools and fits_a_pool(details) else None
        hosted = waiting or await self.add(policy)
        try:
            vars(hosted.record.details).update(details)
            if fill:
                await fill(hosted)
            now = time.time()
            given = {"tenant": tenant, "created": now, "expires": now + (lifetime or limits.lifetime)}
            await records.run(records.sandboxes.assign, hosted.record.row() | given, hosted.holder, limits)
        except BaseException:
            with suppress(SandboxError, Refusal):
                await self.delete(hosted)
            raise
        vars(hosted.record).update(given)
        hosted.last_used = time.monotonic()
        if hosted.box:
            hosted.box.set_env(hosted.record.details.env)
        return hosted

    async def add(self, policy: str, on_trial: SandboxPolicy | None = None) -> Hosted:
        """One of the server's own. A policy that is `on_trial` is not offered to tenants yet."""
        settings = replace(self.settings, policies={policy: on_trial}) if on_trial else self.settings
        if policy not in settings.policies:  # They have just been reloaded.
            raise withdrawn(policy)
        details = await details_for(settings.policies[policy], settings)
        record = Record(secrets.token_hex(12), OWN_TENANT, policy, time.time(), 0, details=details)
        hosted = self._keep(Hosted(record, settings, self.records, self.lease.id, self.limits_of))
        try:
            await self.records.run(self.records.sandboxes.add, record.row(), hosted.holder)
            hosted.storage.make()
        except BaseException:
            record.doomed = True  # the sweep removes it
            raise
        hosted.size = 0
        return hosted

    async def add_started(self, policy: str, on_trial: SandboxPolicy | None = None) -> Hosted:
        """One of the server's own, in which a command has run."""
        hosted = await self.add(policy, on_trial)
        try:
            async with hosted.call() as box:
                await box.warm_up()
                with suppress(DeniedError):  # The policy may allow no command, or not this one.
                    done = await box.run("true")
                    if done.exit_code:
                        raise BackendError(f"`true` ended with {done.exit_code}: {done.stderr[-300:].strip()}")
        except BaseException:
            with suppress(SandboxError, Refusal):
                await self.delete(hosted)
            raise
        return hosted

    async def _for_a_pool(self, policy: str) -> Hosted:
        holder, offered = self.lease.id, self.settings.policies.get(policy)
        hosted = await self.add_started(policy)
        if not self.lease.holds or holder != self.lease.id or offered is not self.settings.policies.get(policy):
            hosted.record.doomed = True  # the sweep removes it
            raise not_held()
        return hosted

    async def expire_if_due(self, hosted: Hosted) -> None:
        record, now = hosted.record, time.time()
        if now >= record.expires and not record.doomed:
            log.info("expired", extra={"sandbox": record.id})
            if record.details.pauses_at_expiry and not record.details.is_paused:
                await hosted.pause(keep_memory=record.details.expiry_keeps_memory, at_expiry=True)
            else:
                await self.delete(hosted)

    async def delete(self, hosted: Hosted) -> None:
        if hosted in self._deleting:
            return
        if hosted.record.tenant == OWN_TENANT:
            hosted.record.doomed = True  # Nobody else would ask again, so the sweep must.
        if not self.lease.holds or hosted.holder != self.lease.id:
            raise not_held()
        hosted.record.doomed, hosted.ended = True, gone()
        self._deleting.add(hosted)
        try:
            with anyio.CancelScope(shield=True):
                with suppress(SandboxError, Refusal):  # on a full disk, this is the way to make room
                    await hosted.save()
                await hosted.stop(gone(), "")
                if await hosted.storage.remove():
                    await self.records.run(self.records.sandboxes.forget, hosted.record.id)
                else:
                    fields = {"sandbox": hosted.record.id}
                    log.error("files could not be removed; they are tried again", extra=fields)
                self.all.pop(hosted.record.id, None)
        finally:
            self._deleting.remove(hosted)

    async def offer(self, policies: dict[str, SandboxPolicy]) -> None:
        """From now on. A running sandbox's network and root follow at once, and the rest at its next start."""
        self.settings.policies.clear()
        self.settings.policies.update(policies)
        self._empty_pools()
        async with anyio.create_task_group() as tasks:
            for hosted in self.all.values():
                if not hosted.record.doomed:
                    tasks.start_soon(hosted.follow_policy)

    def _empty_pools(self) -> None:
        for pool in self.pools.values():
            for hosted in pool.take_all():
                hosted.record.doomed = True  # the sweep removes it

    async def lose_lease(self) -> None:
        """Close only what a replica that takes it could neither take over nor remove."""
        self._empty_pools()
        beyond_reach = [
            hosted
            for hosted in self.all.values()
            if hosted.record.details.shape is None and hosted.box and hosted.box.policy.backend != "docker"
        ]
        await self._give_up(beyond_reach, not_held())

    async def keep_only(self, sandbox_ids: set[str], holder: str) -> None:
        """The others have passed to another replica."""
        for hosted in self.all.values():
            if hosted.record.id in sandbox_ids:
                hosted.holder = holder
        await self._give_up([each for each in self.all.values() if each.record.id not in sandbox_ids], not_held())

    async def _give_up(self, held: list[Hosted], reason: Refusal) -> None:
        async with anyio.create_task_group() as tasks:
            for hosted in held:
                del self.all[hosted.record.id]
                tasks.start_soon(hosted.leave, reason)

    async def close(self) -> None:
        async def discard(hosted: Hosted) -> None:
            with suppress(SandboxError, Refusal):
                await self.delete(hosted)

        async with anyio.create_task_group() as tasks:
            for hosted in self.all.values():
                if hosted.record.tenant == OWN_TENANT:
                    tasks.start_soon(discard, hosted)
        await self._give_up(list(self.all.values()), shutting_down())
        await self.lease.end()
