"""What a replica does unasked: sweeps, size checks, taking over from the dead, filling pools, and readiness."""

import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

import anyio
import anyio.to_thread

from .. import BackendError, SandboxError, check_backend
from .fleet import Fleet
from .hosted import Hosted
from .problems import Refusal, log
from .snapshots import discard
from .store.sandboxes import OWN_TENANT

_T = TypeVar("_T")
_FILLERS = 2  # for each pool


class Chores:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._limits = fleet, fleet.settings.limits
        self.scope = anyio.CancelScope()

    async def run(self) -> None:
        with self.scope:
            async with anyio.create_task_group() as tasks:
                for chore in (self._sweep, self._check_size):
                    tasks.start_soon(self._repeat, chore)
                for pool in self._fleet.pools.values():
                    tasks.start_soon(pool.keep_full, _FILLERS)
                tasks.start_soon(self._take_over)
                tasks.start_soon(self._watch_backends)

    async def _repeat(self, chore: Callable[[Hosted], Awaitable[None]]) -> None:
        while True:
            await anyio.sleep(self._limits.check_every)
            for hosted in list(self._fleet.all.values()):
                if hosted.record.doomed or hosted.record.tenant != OWN_TENANT:
                    await _logged(chore, hosted, hosted.record.id)

    async def _sweep(self, hosted: Hosted) -> None:
        await (self._fleet.delete if hosted.record.doomed else self._fleet.expire_if_due)(hosted)
        if hosted.is_busy or hosted.record.details.stays_open:
            hosted.last_used = time.monotonic()
        elif hosted.box and time.monotonic() - hosted.last_used > self._limits.idle:
            await hosted.rest()
            await hosted.measure()

    async def _check_size(self, hosted: Hosted) -> None:
        before = hosted.size or 0
        # One that is over the limit but no longer grows stays open, so that its files can be fetched and deleted.
        if hosted.box and await hosted.measure() > max(before, hosted.disk_limit):
            await hosted.stop(hosted.full(), "The workspace outgrew its limit.")

    async def _take_over(self) -> None:
        records = self._fleet.records
        while True:
            with suppress(BackendError):  # readiness reports it
                for sandbox_id in await records.run(records.sandboxes.neglected):
                    await _logged(self._adopt, sandbox_id, sandbox_id)
                for snapshot_id in await records.run(records.snapshots.abandoned):
                    await discard(self._fleet, snapshot_id)
            await anyio.sleep(self._limits.check_every)

    async def _adopt(self, sandbox_id: str) -> None:
        if sandbox_id not in self._fleet.all and isinstance(hosted := await self._fleet.hold(sandbox_id), Hosted):
            is_left_over = hosted.record.doomed or hosted.record.tenant == OWN_TENANT
            await (self._fleet.delete if is_left_over else self._fleet.expire_if_due)(hosted)

    async def _watch_backends(self) -> None:
        """Ready means that a command has run under every policy, and that the engine still answers."""
        fleet = self._fleet
        untried, last_problem = list(fleet.settings.policies), ""
        one_of_each_backend = {policy.backend: policy for policy in fleet.settings.policies.values()}.values()
        while True:
            try:
                while untried:
                    await fleet.delete(await fleet.add_started(untried[0]))
                    untried.pop(0)
                for policy in one_of_each_backend:
                    await anyio.to_thread.run_sync(check_backend, policy, abandon_on_cancel=True)
                if not fleet.is_ready:
                    log.info("ready")
                fleet.is_ready, last_problem = True, ""
            except (SandboxError, Refusal, OSError) as error:
                if str(error) != last_problem:
                    log.error("not ready", extra={"policy": untried[0] if untried else None, "reason": str(error)})
                fleet.is_ready, last_problem = False, str(error)
            await anyio.sleep(self._limits.check_every)


async def _logged(chore: Callable[[_T], Awaitable[None]], argument: _T, sandbox_id: str) -> None:
    """One sandbox's trouble must not end the server."""
    try:
        await chore(argument)
    except Exception as error:
        log.error("upkeep failed", extra={"sandbox": sandbox_id, "reason": str(error)})
