"""A sandbox as other terminals see it: listed while it is open, and answering those who connect."""

import asyncio
import os
import socket
import sys
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import anyio
import anyio.abc
import anyio.lowlevel

from .._base.concurrency import Signal, owned_tasks, resolved, shielded_in_a_thread
from .._base.errors import RequestError, SandboxError, file_error
from .._base.text import shorten
from .._commands.journal import Journal, log
from .._control import wire
from .._control.listener import refuse
from .._control.listing import Listing
from .interface import Engine, Setup
from .questions import Questions

if TYPE_CHECKING:
    from .steering import Steering

_MAX_VISITORS = 256  # Each holds a descriptor of the owner's.
_LAST_WORDS_SECONDS = 1  # For clients to be told of the end. One that does not read must not hold up the closing.
_MAX_SHOWN = 500


class Presence:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._listing: Listing | None = None
        self._arrivals: deque[tuple[socket.socket, int]] = deque()
        self._visitors = 0
        self._changed = Signal()
        self._writing = anyio.Lock(fast_acquire=True)
        self.policy_file: str | None = None
        self.has_closed = anyio.Event()
        self.was_stopped = False
        self.until_stopped = anyio.CancelScope()  # The engine stays open inside it.
        # Only Linux says enough of a socket's peer.
        is_switched_off = os.environ.get("SANDBOX_JOINABLE") == "0"
        self._is_joinable = setup.joinable and sys.platform == "linux" and not is_switched_off

    @property
    def is_reachable(self) -> bool:
        return self._is_joinable and self._listing is not None

    @asynccontextmanager
    async def reserved(self) -> AsyncIterator[None]:
        """Around the engine's whole life: a name is taken before anything is made, and is free when all has ended."""
        try:
            if self._setup.name:
                await shielded_in_a_thread(self._reserve)
            async with owned_tasks() as self._tasks:
                try:
                    yield
                finally:
                    with anyio.CancelScope(shield=True):
                        await self._withdraw()
        finally:
            if self._listing:  # The block was never entered.
                await shielded_in_a_thread(self._listing.close)

    def _reserve(self) -> None:
        try:
            self._listing = Listing(self._setup.name)
        except OSError as error:
            raise file_error(str(error.filename or "."), error.errno) from None

    def begin_closing(self) -> None:
        """Without a name to keep taken, it leaves the list while the engine closes, which then takes no longer."""
        if not self._setup.name:
            self._tasks.start_soon(self._unlist)

    async def _unlist(self) -> None:
        async with self._writing:
            listing = self._listing
            self._listing = None
            if listing:
                await shielded_in_a_thread(listing.close)

    async def _withdraw(self) -> None:
        await self._unlist()
        self.has_closed.set()
        while self._arrivals:
            refuse(self._arrivals.popleft()[0], wire.ended())
        with anyio.move_on_after(_LAST_WORDS_SECONDS):
            while self._visitors:
                await self._changed.wait()

    async def publish(self, engine: Engine, journal: Journal) -> None:
        """Once the engine is open."""
        self._engine = engine
        self._journal = journal
        self._started = time.time()
        self._call_soon = _threadsafe_caller()
        try:
            await shielded_in_a_thread(self._list)
        except (SandboxError, OSError) as error:
            # A sandbox that nobody has asked to find works without a state directory that has room.
            if self._setup.name:
                raise RequestError(f"The sandbox cannot be listed under its name: {error}") from None
            self._is_joinable = False
            log.debug("The sandbox is not listed: %s", error)
        if self._is_joinable:
            self._tasks.start_soon(self._admit_all)

    def _list(self) -> None:
        if self._listing is None:
            self._listing = Listing(None)
        if files := self._setup.policy._sources:
            self.policy_file = os.path.realpath(files[-1])
        directory = self._setup.directory
        self._workspace = os.path.realpath(directory) if directory else None
        if self._is_joinable:
            self._listing.listen(self._arrive)
        self._listing.publish(self._record([]))

    def _record(self, waiting: list[str]) -> dict[str, Any]:
        program = os.path.basename(sys.argv[0]) if sys.argv else ""
        return {
            "backend": self._engine.enforcement.mechanism,
            "workspace": self._workspace,
            "command": shorten(self._journal.redactor.text(self._setup.label or program), _MAX_SHOWN),
            "started": self._started,
            "owner_pid": os.getpid(),
            "joinable": self._is_joinable,
            "waiting": [shorten(command, _MAX_SHOWN) for command in waiting],
        }

    @cached_property
    def questions(self) -> Questions:
        assert self._listing is not None
        address = self._listing.address
        return Questions(self._journal, address.name or address.id, self._show_questions)

    async def _show_questions(self) -> None:
        async with self._writing:
            record = self._record([each.command for each in self.questions.waiting.values()])
            if self._listing:
                with suppress(OSError):  # `sandbox approve` finds them all the same.
                    await shielded_in_a_thread(partial(self._listing.publish, record))

    async def stop(self) -> None:
        self.was_stopped = True
        if self._setup.on_stop:
            await resolved(self._setup.on_stop())
        else:
            self.until_stopped.cancel()

    # Connections

    def _arrive(self, connected: socket.socket, pid: int) -> None:
        """In the listener's thread."""
        try:
            self._call_soon(partial(self._queue, connected, pid))
        except RuntimeError:  # The event loop has ended.
            raise wire.ended() from None

    def _queue(self, connected: socket.socket, pid: int) -> None:
        if self._listing is None:
            refuse(connected, wire.ended())
        elif self._visitors + len(self._arrivals) >= _MAX_VISITORS:
            refuse(connected, RequestError(f"{_MAX_VISITORS} clients have joined this sandbox. End one first."))
        else:
            self._arrivals.append((connected, pid))
            self._changed.notify()

    async def _admit_all(self) -> None:
        while True:
            while self._arrivals:
                self._visitors += 1
                self._tasks.start_soon(self._serve, *self._arrivals.popleft())
            await self._changed.wait()

    async def _serve(self, connected: socket.socket, pid: int) -> None:
        try:
            await self._steering.serve(connected, pid)
        except (OSError, ValueError):  # The socket broke before it could be used.
            connected.close()
        finally:
            self._visitors -= 1
            self._changed.notify()

    @cached_property
    def _steering(self) -> "Steering":
        from .steering import Steering

        return Steering(self._engine, self._journal, self)


def _threadsafe_caller() -> Callable[[Callable[[], None]], object]:
    """anyio's own way waits for the event loop. The listener must not, since it serves other sandboxes too."""
    loop: Any = anyio.lowlevel.current_token().native_token
    if isinstance(loop, asyncio.AbstractEventLoop):
        return loop.call_soon_threadsafe
    return loop.run_sync_soon  # type: ignore[no-any-return]
