"""The rounds in which a replica does its part for the operator."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio
import anyio.to_thread

from ... import SandboxError
from ..fleet import Fleet
from ..hosted import Hosted
from ..problems import Refusal, log
from ..roles import tenant_stopped
from .events import Collector
from .meter import Meter


class Monitor:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self.events = Collector()
        self.meter = Meter(fleet, self.events)
        self._scope = anyio.CancelScope()
        self._has_stopped = anyio.Event()

    async def run(self) -> None:
        log.addHandler(self.events)
        with self._scope:
            # They are apart, so that an engine that is slow to measure does not delay the others.
            async with anyio.create_task_group() as tasks:
                for chore in (self._record_usage, self._store_events, self.enforce_stops):
                    tasks.start_soon(self._repeat, chore)
        self._has_stopped.set()

    async def finish(self) -> None:
        """Record what has been used since the last round."""
        self._scope.cancel()
        await self._has_stopped.wait()
        with suppress(SandboxError):
            await self.meter.record({})
            await self._store_events()

    async def _repeat(self, chore: Callable[[], Awaitable[None]]) -> None:
        while True:
            await anyio.sleep(self._fleet.settings.limits.check_every)
            try:
                await chore()
            except (SandboxError, Refusal):
                pass  # The database is away, which readiness and the log report.
            except Exception:
                log.exception("upkeep failed")

    async def _record_usage(self) -> None:
        await self.meter.record(await self.meter.measure())

    async def _store_events(self) -> None:
        if not (events := self.events.take()):
            return
        for event in events:
            if hosted := self._fleet.all.get(event.sandbox or ""):
                event.tenant = hosted.record.tenant  # The log names only the sandbox.
        try:
            await anyio.to_thread.run_sync(self._fleet.records.events.add, events)
        except SandboxError:
            self.events.put_back(events)
            raise

    async def enforce_stops(self) -> None:
        """End the processes of stopped tenants, in the sandboxes that this replica holds or can take."""
        records = self._fleet.records
        for tenant in await records.run(records.tenants.stopped):
            theirs = await records.run(records.usage.sandboxes, tenant)
            async with anyio.create_task_group() as tasks:
                for record, _ in theirs:
                    if record.details.is_open:
                        tasks.start_soon(self._stop, record.id)

    async def _stop(self, sandbox_id: str) -> None:
        with suppress(SandboxError, Refusal):  # The next round tries again.
            if isinstance(hosted := await self._fleet.hold(sandbox_id), Hosted):
                await self.stop(hosted, tenant_stopped(), "The operator stopped the tenant.")

    async def stop(self, hosted: Hosted, reason: Refusal, cause: str) -> None:
        self.meter.look_at(hosted)
        await hosted.stop(reason, cause)
