"""A replica's right to hold sandboxes. It gives them up before any other may take them."""

import math
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio
import anyio.to_thread

from .. import BackendError
from .._base.concurrency import owned_tasks
from .problems import log
from .records import Records

_RENEWALS_A_LEASE = 6
_TRUSTED_SHARE = 0.8  # of a lease; the rest is for ending the commands


class Lease:
    def __init__(self, records: Records, address: str, seconds: float) -> None:
        self._records, self._address, self._seconds = records, address, seconds
        self._limiter = anyio.CapacityLimiter(2)  # so that it never waits behind calls for a thread
        self._has_ended = False
        self._join()

    @property
    def holds(self) -> bool:
        return time.monotonic() < self._until

    def _join(self) -> None:
        asked, new = time.monotonic(), secrets.token_hex(8)
        self._records.sandboxes.join(new, self._address, self._seconds)
        self.id = new
        self._until = asked + _TRUSTED_SHARE * self._seconds if self._records.is_shared else math.inf

    async def keep(self, give_up: Callable[[], Awaitable[None]]) -> None:
        while self._records.is_shared and not self._has_ended:
            async with owned_tasks() as tasks:
                tasks.start_soon(self._renew)
                while self.holds:
                    await anyio.sleep(self._until - time.monotonic())
            if self._has_ended:
                return
            log.error("lease lost")
            await give_up()
            while not (self.holds or self._has_ended):
                await anyio.sleep(self._seconds / _RENEWALS_A_LEASE / 2)
                with suppress(BackendError):
                    await anyio.to_thread.run_sync(self._join, limiter=self._limiter)
            log.info("lease taken")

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
