"""`SandboxPool`: sandboxes that are started before they are needed."""

import math
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, Self

import anyio

from .._base.concurrency import ContextInATask
from .._base.errors import BackendError, RequestError, SandboxError
from .._base.pool import Pool
from .._policy.model import SandboxPolicy, policy_from
from .._views.snapshots import Snapshot
from .._workspace.files import AnyPath
from .box import Sandbox

_MAX_SIZE = 1000
_LONGEST_PAUSE = 10.0
_HEAD_START = 0.02  # seconds in which whoever took a sandbox has the processor before its successor does


class SandboxPool:
    """Keeps sandboxes started, hands each out once, and starts the next in the background.

    Args:
        source: A policy, as for `Sandbox`, a `Snapshot`, or a function that makes a `Sandbox` that is yet to be opened.
        size: How many wait. It does not bound how many are in use.
        workspace: The directory of each, which wants a private policy. By default they have none on the host.
        wait: How many seconds to wait when none is ready.
        options: As for `Sandbox`.

    Example:
        async with SandboxPool(policy, size=4) as pool, pool.sandbox() as box:
            await box.run("pytest -q")
    """

    def __init__(
        self,
        source: SandboxPolicy | Snapshot | AnyPath | Callable[[], Sandbox] | None = None,
        size: int = 4,
        *,
        workspace: AnyPath | None = None,
        wait: float = 120,
        **options: Any,
    ) -> None:
        if not (isinstance(size, int) and 0 < size <= _MAX_SIZE and 0 <= wait < math.inf):
            raise RequestError(f"A pool's size is from 1 to {_MAX_SIZE:,}, and its wait a number of seconds.")
        self._make: Callable[[], Sandbox]
        if isinstance(source, Snapshot):
            if workspace is not None:
                raise RequestError("A snapshot has its own workspace. Leave `workspace` out.")
            self._make = partial(Sandbox.from_snapshot, source, **options)
        elif callable(source):
            self._make = source
        else:
            self._make = partial(Sandbox, workspace, policy_from(source), **options)
        self._size = size
        self._wait = wait
        self._pool = self._new_pool()
        self._held: ContextInATask[None] | None = None

    def _new_pool(self) -> Pool[Sandbox]:
        return Pool(self._started, self._size, head_start=_HEAD_START, longest_pause=_LONGEST_PAUSE)

    @property
    def ready(self) -> int:
        """How many are waiting now."""
        return len(self._pool)

    async def open(self) -> Self:
        """Open it, as `async with` does, and return it once it is full. Any task may then call `aclose`.

        Raises:
            SandboxError: A sandbox could not be started.
        """
        if self._held is not None:
            raise RequestError("This pool is open already.")
        self._pool = pool = self._new_pool()
        self._held = ContextInATask(self._filling(pool))
        try:
            await self._held.enter()
            await pool.wait_until_full()
            if pool.failure:
                raise _as_ours(pool.failure)
        except BaseException:
            await self.aclose()
            raise
        return self

    async def aclose(self) -> None:
        """Close the sandboxes that wait. Those that were handed out stay open."""
        held, self._held = self._held, None
        self._pool.close()
        if held:
            await held.leave()

    async def __aenter__(self) -> Self:
        return await self.open()

    async def __aexit__(self, *exception: Any) -> None:
        await self.aclose()

    async def take(self) -> Sandbox:
        """An open sandbox that nobody has used. Close it yourself.

        Raises:
            BackendError: None became ready in time (`pool_empty`), or they cannot be started.
        """
        pool = self._pool
        if self._held:
            with anyio.move_on_after(self._wait):
                await pool.wait_for_one()
        if self._held is None:
            raise RequestError("The pool is not open. Use it inside its `with` block.", code="closed")
        if box := pool.take():
            return box
        if pool.failure:
            failure = _as_ours(pool.failure)
            raise BackendError(str(failure), code=failure.code)
        raise BackendError(f"No sandbox was ready within {self._wait:g} s. Raise `size` or `wait`.", code="pool_empty")

    @asynccontextmanager
    async def sandbox(self) -> AsyncIterator[Sandbox]:
        """As `take`, for a block, after which the sandbox is closed."""
        box = await self.take()
        try:
            yield box
        finally:
            await box.aclose()

    @asynccontextmanager
    async def _filling(self, pool: Pool[Sandbox]) -> AsyncIterator[None]:
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(pool.keep_full, min(self._size, 2 * (os.cpu_count() or 1)))
                yield
        finally:
            with anyio.CancelScope(shield=True):
                async with anyio.create_task_group() as tasks:
                    for box in pool.take_all():
                        tasks.start_soon(box.aclose)

    async def _started(self) -> Sandbox:
        box = await self._make().open()
        try:
            await box.warm_up()
        except BaseException:
            await box.aclose()
            raise
        return box


def _as_ours(failure: Exception) -> SandboxError:
    """The caller's own function may make the sandboxes, and raise anything."""
    return failure if isinstance(failure, SandboxError) else BackendError(f"{failure!r}")
