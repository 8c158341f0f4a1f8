"""A sandbox on an empty workspace, for frameworks that open in one call and close in another."""

import asyncio
import os
import tempfile
from collections.abc import Callable, Coroutine
from typing import Any, Self

import anyio
import anyio.to_thread

from .._box import Sandbox
from .._commands.journal import log
from .._errors import SandboxError
from .._policy.model import SandboxPolicy
from .._workspace import operations
from .._workspace.resolver import Root


class Throwaway:
    """A `Sandbox` is entered and left by one task, so a task of its own holds it, until `close` or the loop's end."""

    box: Sandbox
    _task: object  # asyncio keeps only weak references

    def __init__(self) -> None:
        self._settled, self._released, self._gone = anyio.Event(), anyio.Event(), anyio.Event()
        self._failure: Exception | None = None

    @classmethod
    async def open(cls, policy: SandboxPolicy) -> Self:
        self = cls()
        self._task = _detached(lambda: self._hold(policy))
        try:
            await self._settled.wait()
        finally:
            if self._failure or not self._settled.is_set():
                await self.close()
        return self

    async def close(self) -> None:
        self._released.set()
        with anyio.CancelScope(shield=True):
            await self._gone.wait()
        if self._failure:
            raise self._failure

    async def _hold(self, policy: SandboxPolicy) -> None:
        try:
            private = tempfile.mkdtemp(prefix="sandbox-sample-")
            try:
                os.mkdir(workspace := os.path.join(private, "workspace"))
                if policy.container.user is not None:
                    os.chmod(workspace, 0o777)  # for the container's users; its parent keeps the host's out
                async with Sandbox(workspace, policy) as self.box:
                    self._settled.set()
                    await self._released.wait()
            finally:
                with anyio.CancelScope(shield=True):
                    await anyio.to_thread.run_sync(_remove, private)
        except Exception as error:
            self._failure = error
        finally:
            self._settled.set()
            self._gone.set()


def _detached(work: Callable[[], Coroutine[Any, Any, None]]) -> object:
    if anyio.get_cancelled_exc_class() is asyncio.CancelledError:
        return asyncio.create_task(work())
    import trio

    return trio.lowlevel.spawn_system_task(work)


def _remove(directory: str) -> None:
    parent = Root(os.path.dirname(directory))
    try:
        with parent.locate(os.path.basename(directory), follow=False) as location:
            operations.remove_tree(location, unlock=True)
    except SandboxError as error:
        log.warning("%s", f"{directory} is left behind; remove it by hand. {error}")
    finally:
        parent.close()
