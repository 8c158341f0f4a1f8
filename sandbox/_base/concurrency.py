"""Small additions to anyio."""

import asyncio
import contextvars
import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack, asynccontextmanager
from typing import Any, Generic, TypeVar

import anyio
import anyio.abc
import anyio.lowlevel
import anyio.to_thread

_T = TypeVar("_T")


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


async def invoke(function: Callable[..., Any], *arguments: Any, abandon: bool = True) -> Any:
    """Await an async function. Run a plain one in a thread, so that it cannot hold up deadlines."""
    if inspect.iscoroutinefunction(function):
        return await resolved(await function(*arguments))  # twice, for one that returns `api.exec(…)` unawaited
    return await resolved(await anyio.to_thread.run_sync(function, *arguments, abandon_on_cancel=abandon))


def is_on_the_loop() -> bool:
    try:
        anyio.lowlevel.current_token()
    except anyio.NoEventLoopError:
        return False
    return True


async def entered_in_a_thread(stack: AsyncExitStack, context: AbstractContextManager[_T]) -> _T:
    """For a context that blocks both ways. It is left as though all had gone well."""
    value = await shielded_in_a_thread(context.__enter__)
    stack.push_async_callback(shielded_in_a_thread, lambda: context.__exit__(None, None, None))
    return value


async def shielded_in_a_thread(work: Callable[[], _T]) -> _T:
    with anyio.CancelScope(shield=True):
        return await anyio.to_thread.run_sync(work)
    raise AssertionError("nothing cancels that scope")


class ContextInATask(Generic[_T]):
    """An async context that a task of its own holds open, so that any task may leave it."""

    def __init__(self, context: AbstractAsyncContextManager[_T]) -> None:
        self._context = context
        self._values: list[_T] = []
        self._failure: BaseException | None = None
        self._scope = anyio.CancelScope()
        self._entered, self._released, self._left = anyio.Event(), anyio.Event(), anyio.Event()

    async def enter(self) -> _T:
        if anyio.get_cancelled_exc_class() is asyncio.CancelledError:
            self._task: object = asyncio.create_task(self._hold())  # asyncio keeps only weak references
        else:
            import trio

            trio.lowlevel.spawn_system_task(self._hold, context=contextvars.copy_context())
        try:
            await self._entered.wait()
        except BaseException:
            self._scope.cancel()
            await self.leave()
            raise
        if not self._values:
            await self.leave()
        return self._values[0]

    async def leave(self) -> None:
        self._released.set()
        interruption = None
        with anyio.CancelScope(shield=True):
            while not self._left.is_set():
                try:
                    await self._left.wait()
                except asyncio.CancelledError as error:  # `Task.cancel` passes any shield
                    interruption = error
        if interruption:
            raise interruption
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    async def _hold(self) -> None:
        try:
            with self._scope:
                async with self._context as value:
                    self._values.append(value)
                    self._entered.set()
                    await self._released.wait()
        except (Exception, SystemExit) as error:
            self._failure = error
        finally:
            self._entered.set()
            self._left.set()
