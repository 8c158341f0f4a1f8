"""Runs a command's asynchronous work, so that a signal cancels it and it clears up first."""

import signal
from collections.abc import Awaitable, Callable

import anyio

from .._base.concurrency import owned_tasks
from .._base.errors import SandboxError
from .endings import SANDBOX_FAILED, complain


def run_interruptibly(work: Callable[[], Awaitable[int]]) -> int:
    """The exit code: what `work` returns, 125 if the sandbox fails, or 128 plus the number of a signal."""
    code = 0

    async def main() -> None:
        nonlocal code

        async def cancel_on_signal() -> None:
            nonlocal code
            async for number in received:
                code = 128 + number
                tasks.cancel_scope.cancel()

        with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as received:
            async with owned_tasks() as tasks:
                tasks.start_soon(cancel_on_signal)
                code = await work()

    try:
        anyio.run(main)
    except (SandboxError, OSError) as error:
        complain(str(error))
        return SANDBOX_FAILED
    return code
