"""A replica's right to hold sandboxes. Without it, the replica starts nothing in them and changes nothing of them.

A lease that has run out is never renewed, since another replica may have acted on that. The replica joins again under
a new id, and in the same step takes back whatever no other has taken. So an outage of the database, in which nobody can
take anything, ends no process.
"""

import math
import secrets
import time
from contextlib import suppress
from typing import Protocol

import anyio
import anyio.to_thread

from .. import BackendError
from .._base.concurrency import owned_tasks
from .problems import log
from .records import Records
from .settings import Limits

_RENEWALS_A_LEASE = 6
_TRUSTED_SHARE = 0.8  # of a lease; the rest is for ending the commands that nobody else could end
_REMEMBERED_IDS = 8


class Holder(Protocol):
    async def lose_lease(self) -> None: ...

    async def keep_only(self, sandbox_ids: set[str], holder: str) -> None: ...


class Lease:
    def __init__(self, records: Records, address: str, limits: Limits) -> None:
        self._records, self._address, self._seconds, self._linger = records, address, limits.lease, limits.linger
        self._limiter = anyio.CapacityLimiter(2)  # so that it never waits behind calls for a thread
        self._has_ended = False
        self._patient_until = 0.0
        asked, self.id = time.monotonic(), secrets.token_hex(8)
        records.sandboxes.join(self.id, address, self._seconds)
        self._until = asked + _TRUSTED_SHARE * self._seconds if records.is_shared else math.inf

    @property
    def holds(self) -> bool:
        return time.monotonic() < self._until

    @property
    def waits_for_others(self) -> bool:
        """After an outage, the other replicas get a moment to take their own sandboxes back."""
        return time.monotonic() < self._patient_until

    async def keep(self, holder: Holder) -> None:
        while self._records.is_shared and not self._has_ended:
            async with owned_tasks() as tasks:
                tasks.start_soon(self._renew)
                while self.holds:
                    await anyio.sleep(self._until - time.monotonic())
            if self._has_ended:
                return
            log.error("lease lost")
            await holder.lose_lease()
            await self._join_again(holder)

    async def _join_again(self, holder: Holder) -> None:
        sandboxes, lost_at = self._records.sandboxes, time.monotonic()
        tried: list[str] = []  # One of these may have been stored although its answer was lost.
        while not self._has_ended:
            await anyio.sleep(self._seconds / _RENEWALS_A_LEASE / 2)
            asked, new = time.monotonic(), secrets.token_hex(8)
            earlier, tried = [self.id, *tried], [new, *tried][:_REMEMBERED_IDS]
            try:
                held = await anyio.to_thread.run_sync(
                    sandboxes.join, new, self._address, self._seconds, earlier, limiter=self._limiter
                )
            except BackendError:
                if time.monotonic() > lost_at + self._linger:  # Nothing expires meanwhile, so this must not go on.
                    await holder.keep_only(set(), self.id)
                continue
            self.id = new
            await holder.keep_only(held, new)
            if not self._has_ended:
                self._until = asked + _TRUSTED_SHARE * self._seconds
                self._patient_until = time.monotonic() + self._seconds / 2
                log.info("lease taken")
            return

    async def _renew(self) -> None:
        renew = self._records.sandboxes.renew
        while True:
            await anyio.sleep(self._seconds / _RENEWALS_A_LEASE)
            asked = time.monotonic()
            with suppress(BackendError):
                is_renewed = await anyio.to_thread.run_sync(
                    renew, self.id, self._seconds, abandon_on_cancel=True, limiter=self._limiter
                )
                self._until = asked + _TRUSTED_SHARE * self._seconds if is_renewed and self.holds else 0

    async def end(self) -> None:
        self._until, self._has_ended = 0, True
        with suppress(BackendError):  # it then runs out
            await self._records.run(self._records.sandboxes.leave, self.id)
