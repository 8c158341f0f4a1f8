"""Small additions to anyio."""

import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

import anyio
import anyio.abc
import anyio.to_thread


class Signal:
    """Wakes whoever is waiting now. Waiters check their own condition, so nothing is missed."""

    def __init__(self) -> None:
        self._event: anyio.Event | None = None

    def notify(self) -> None:
        if self._event is not None:
            self._event.set()
            self._event = None

    async def wait(self) -> None:
        self._event = self._event or anyio.Event()
        await self._event.wait()


@asynccontextmanager
async def owned_tasks() -> AsyncIterator[anyio.abc.TaskGroup]:
    """A task group whose tasks end with the block, and which lets a lone exception through as it is."""
    failure: BaseException
    try:
        async with anyio.create_task_group() as tasks:
            yield tasks
            tasks.cancel_scope.cancel()
        return
    except BaseExceptionGroup as group:
        failure = group.exceptions[0] if len(group.exceptions) == 1 else group
    raise failure


async def resolved(value: Any) -> Any:
    """What a callback gave, whether it is plain or async."""
    return await value if inspect.isawaitable(value) else value


async def invoke(function: Callable[..., Any], *arguments: Any) -> Any:
    """Await an async function. Run a plain one in a thread, so that it cannot hold up deadlines."""
    if inspect.iscoroutinefunction(function):
        return await resolved(await function(*arguments))  # twice, for one that returns `api.exec(…)` unawaited
    return await resolved(await anyio.to_thread.run_sync(function, *arguments, abandon_on_cancel=True))
