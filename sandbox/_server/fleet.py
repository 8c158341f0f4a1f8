"""All the sandboxes of one server: made, found, swept and removed."""

import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio
import anyio.to_thread

from .. import DeniedError, SandboxError, check_backend
from .._base.text import suggestion
from .hosted import Hosted, gone, log
from .problems import Refusal
from .records import Record, Records
from .settings import Settings

_OWN_TENANT = ""  # no token has it


class Fleet:
    def __init__(self, settings: Settings, records: Records) -> None:
        self.settings, self.records = settings, records
        self.all = {record.id: Hosted(record, settings, records) for record in records.sandboxes()}
        self.is_ready = self.is_draining = False
        self._chores = anyio.CancelScope()

    def of(self, tenant: str) -> list[Hosted]:
        return [each for each in self.all.values() if each.record.tenant == tenant and not each.record.doomed]

    def find(self, tenant: str, sandbox_id: str) -> Hosted:
        """Another tenant's sandbox looks like none at all."""
        hosted = self.all.get(sandbox_id)
        if hosted is None or hosted.record.tenant != tenant or hosted.record.doomed:
            raise gone()
        return hosted

    def create(self, tenant: str, policy: str | None, lifetime: float | None) -> Hosted:
        limits, offered = self.settings.limits, list(self.settings.policies)
        if policy is not None and policy not in offered:
            raise Refusal(400, "unknown_policy", f"No policy is named {policy!r}; {suggestion(policy, offered)}")
        if lifetime and lifetime > limits.lifetime:
            raise Refusal(400, "invalid_arguments", f"Ask for a lifetime of at most {limits.lifetime:g} seconds.")
        in_all = sum(each.record.tenant != _OWN_TENANT for each in self.all.values())
        for count, name in ((len(self.of(tenant)), "tenant_sandboxes"), (in_all, "sandboxes")):
            if count >= getattr(limits, name):
                raise Refusal(429, "too_many_sandboxes", f"The limit of {count} ({name}) is reached. Delete one first.")
        return self._add(tenant, policy or offered[0], lifetime or limits.lifetime)

    def _add(self, tenant: str, policy: str, lifetime: float) -> Hosted:
        now = time.time()
        # Doomed until it is whole, so that a kill in between leaves no directory without a record.
        record = Record(secrets.token_hex(12), tenant, policy, now, now + lifetime, doomed=True)
        self.records.save(record)
        hosted = Hosted(record, self.settings, self.records)
        hosted.make_directory()
        record.doomed = False
        self.records.save(record)
        self.all[record.id] = hosted
        return hosted

    async def delete(self, hosted: Hosted) -> None:
        hosted.record.doomed = True
        with suppress(SandboxError):  # on a full disk, this is the way to make room
            self.records.save(hosted.record)
        with anyio.CancelScope(shield=True):
            await hosted.stop(gone())
            if await hosted.remove_files():
                self.records.forget(hosted.record)
            else:
                log.error("files could not be removed; the next start tries again", extra={"sandbox": hosted.record.id})
            self.all.pop(hosted.record.id, None)

    async def do_chores(self) -> None:
        leftovers = [each for each in self.all.values() if each.record.doomed or each.record.tenant == _OWN_TENANT]
        with self._chores:
            async with anyio.create_task_group() as tasks:
                for hosted in leftovers:
                    tasks.start_soon(_logged, self.delete, hosted)
                for chore in (self._sweep, self._check_size):
                    tasks.start_soon(self._repeat, chore)
                tasks.start_soon(self._watch_backends)

    async def close(self) -> None:
        self._chores.cancel()
        async with anyio.create_task_group() as tasks:
            for hosted in self.all.values():
                tasks.start_soon(hosted.stop, shutting_down())

    async def _repeat(self, chore: Callable[[Hosted], Awaitable[None]]) -> None:
        while True:
            await anyio.sleep(self.settings.limits.check_every)
            for hosted in list(self.all.values()):
                if not hosted.record.doomed and hosted.record.tenant != _OWN_TENANT:
                    await _logged(chore, hosted)

    async def _sweep(self, hosted: Hosted) -> None:
        if time.time() >= hosted.record.expires:
            log.info("expired", extra={"sandbox": hosted.record.id})
            await self.delete(hosted)
        elif hosted.box and not hosted.is_busy and time.monotonic() - hosted.last_used > self.settings.limits.idle:
            await hosted.rest()
            await hosted.measure()

    async def _check_size(self, hosted: Hosted) -> None:
        before = hosted.size or 0
        # One that is over the limit but no longer grows stays open, so that its files can be fetched and deleted.
        if hosted.box and await hosted.measure() > max(before, self.settings.limits.workspace):
            log.warning("workspace over its limit", extra={"sandbox": hosted.record.id})
            await hosted.stop(hosted.full())

    async def _watch_backends(self) -> None:
        """Ready means that a command has run under every policy, and that the engine still answers."""
        untried, last_problem = list(self.settings.policies), ""
        one_of_each_backend = {policy.backend: policy for policy in self.settings.policies.values()}.values()
        while True:
            try:
                while untried:
                    await self._try_out(untried[0])
                    untried.pop(0)
                for policy in one_of_each_backend:
                    await anyio.to_thread.run_sync(check_backend, policy, abandon_on_cancel=True)
                if not self.is_ready:
                    log.info("ready")
                self.is_ready, last_problem = True, ""
            except (SandboxError, OSError) as error:
                if str(error) != last_problem:
                    log.error("not ready", extra={"policy": untried[0] if untried else None, "reason": str(error)})
                self.is_ready, last_problem = False, str(error)
            await anyio.sleep(self.settings.limits.check_every)

    async def _try_out(self, policy: str) -> None:
        hosted = self._add(_OWN_TENANT, policy, 0)
        try:
            with suppress(DeniedError):  # the policy may allow no command, or not this one
                async with hosted.call() as box:
                    await box.run("true")
        finally:
            await self.delete(hosted)


def shutting_down() -> Refusal:
    return Refusal(503, "shutting_down", "The server is shutting down. Try again; the sandbox's files are kept.")


async def _logged(chore: Callable[[Hosted], Awaitable[None]], hosted: Hosted) -> None:
    """One sandbox's trouble must not end the server."""
    try:
        await chore(hosted)
    except Exception as error:
        if not hosted.record.doomed or not isinstance(error, SandboxError):
            log.error("upkeep failed", extra={"sandbox": hosted.record.id, "reason": str(error)})
