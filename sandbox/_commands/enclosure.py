"""The life of a sandbox's boundary: started on first use, watched, replaced when it breaks, and ended."""

import math
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import anyio
import anyio.abc
import anyio.to_thread

from .._backends import backend_for
from .._backends.link import Link
from .._backends.plan import Boundary, Plan
from .._base.errors import BackendError, PolicyError, RequestError, SandboxError
from .._base.text import printable
from .._supervisor import frames
from .descriptors import is_shortage
from .egress import authority_for, serve_proxy
from .furnishing import furnish
from .greeting import greet
from .journal import Journal
from .limits import limit_notices
from .protection import Protection

if TYPE_CHECKING:
    from .._guardrails.authority import Authority
    from .._workspace.mounts import Mount

_START_ATTEMPTS = 5
_WATCH_SECONDS = 0.05
_PATIENCE = 200  # looks, so 10 s; counted rather than timed, since a busy event loop is not the supervisor's fault
_FRESH = "The sandbox's processes and temporary files are gone, and commands start afresh in the same workspace."
_LOST = "All changes to the sandbox's files are gone with its container, and commands start afresh from the image."


class Enclosure:
    def __init__(
        self,
        plan: Plan,
        mechanism: str,
        secrets: Mapping[str, str],
        protection: Protection,
        journal: Journal,
        tasks: anyio.abc.TaskGroup,
    ) -> None:
        """Protection adds its mounts to those of `plan` at each start."""
        self._plan, self._mechanism, self._secrets = plan, mechanism, secrets
        self._protection, self._journal, self._tasks = protection, journal, tasks
        self._lock = anyio.Lock(fast_acquire=True)
        self._running: tuple[Boundary, Link] | None = None
        self.is_closed = self._is_looking = False
        self._is_stuck = False  # a look has failed, and the next command will try again
        self.workdir = plan.inside(plan.workspace)
        self.image: str | None = None  # by a name that always means the same one
        self.after_start: Callable[[Link, str], Awaitable[None]] | None = None
        self.before_command: Callable[[], Awaitable[None]] | None = None

    @property
    def commit(self) -> Callable[[str], str]:
        if not (self._running and self._running[0].commit):
            raise PolicyError("Only Docker and Podman, with their usual runtime, can save a container's own files.")
        return self._running[0].commit

    @property
    def current_link(self) -> Link | None:
        return self._running[1] if self._running and self._running[1].greeting is not None else None

    async def link(self) -> Link:
        """A working link, with protected paths as the operator last left them. Use it before the next `await`."""
        async with self._lock:
            if self.is_closed:
                raise RequestError("The sandbox is closed. Use it inside its `with` block.", code="closed")
            if self.before_command:
                await self.before_command()
            # The person may also save a protected file while a boundary is starting.
            link = self._running[1] if self._running else await self._start()
            await self._inspect(link, before_command=True)
            link = self._running[1] if self._running else await self._start()
            self._protection.command_starts()
            return link

    async def settle(self, link: Link) -> None:
        """After a command: undo what it may not do, and clear up if the link has failed."""
        with anyio.CancelScope(shield=True):
            async with self._lock:
                if self._running and self._running[1] is link:
                    await self._inspect(link, before_command=False)

    async def add_mounts(self, mounts: "list[Mount]") -> None:
        """End the boundary, in which no command has run yet. Every later one has these mounts too."""
        self._plan = replace(self._plan, mounts=[*self._plan.mounts, *mounts])
        async with self._lock:
            if self._running:
                self._running[1].fail(BackendError("The sandbox is getting its masks."))
                await self._tear_down()

    async def close(self) -> None:
        self.is_closed = True
        reason = BackendError("The sandbox was closed.", code="closed")
        if self._running:
            self._running[1].fail(reason)
        with anyio.CancelScope(shield=True):
            async with self._lock:
                if self._running:
                    self._running[1].fail(reason)
                    await self._tear_down()

    async def _inspect(self, link: Link, *, before_command: bool) -> None:
        if link.failure is None:
            await self._check(link, is_boundary=True)
            if before_command and self._protection.needs_new_mounts and not link.alive:
                link.fail(BackendError("A protected or hidden path has appeared.", code="sandbox_restarted"))
        if link.background_flags & frames.OUT_OF_PROCESSES:
            self._journal.notify(
                "Processes left in the background reached the limit (limits.processes) and were killed."
            )
        for notice in limit_notices(link.background_flags & ~frames.OUT_OF_PROCESSES):
            self._journal.notify(notice)
        link.background_flags = 0
        if link.failure is not None:
            try:
                await self._tear_down()
            finally:  # the processes are gone even if the last look fails
                if not self.is_closed:
                    is_lost = self._plan.in_image and not self._plan.policy.kubernetes.own_claim
                    self._journal.notify(f"{link.failure} {_LOST if is_lost else _FRESH}")
                    self._journal.record("restart", reason=str(link.failure))

    async def _check(self, link: Link, *, is_boundary: bool) -> None:
        try:
            await self._protection.check(link, is_boundary=is_boundary)
        except SandboxError as error:
            if link.alive:  # nothing may run unwatched
                link.fail(BackendError(str(error), code="out_of_resources" if is_shortage(error) else error.code))
            raise
        if path := self._protection.exposed:
            message = f"The host replaced {path!r}, which lifted its protection for a moment."
            link.fail(BackendError(message, code="sandbox_restarted"))
        elif link.alive and (path := self._protection.replanted):
            message = f"A command wrote to {path!r} again, which is protected, and no mount here can keep it out."
            link.fail(BackendError(message, code="sandbox_restarted"))

    async def _tear_down(self) -> None:
        assert self._running is not None
        (boundary, link), self._running = self._running, None
        with anyio.CancelScope(shield=True):
            try:
                if link.ended_by_itself:
                    link.ending = await anyio.to_thread.run_sync(boundary.explain)
                    said = printable(link.diagnostics.decode(errors="replace").strip()[-500:])
                    why = "; ".join(filter(None, (printable(link.ending.reason[-500:]), said))) or "no reason is known"
                    link.failure = BackendError(f"The sandbox ended unexpectedly ({why}).")
                    if said and link.greeting is None:
                        link.failure = BackendError(f"The sandbox could not start: {said}.")
                await link.close()
                await anyio.to_thread.run_sync(boundary.stop)
            except BackendError as error:
                self._journal.warn(str(error))  # with its stream closed, the supervisor ends by itself
                if error.code == "engine_unavailable" and not self.is_closed:
                    link.failure = BackendError(f"{link.failure} {error}", code=error.code)
            finally:
                await self._protection.disarm()

    async def _start(self, attempts: int = _START_ATTEMPTS) -> Link:
        abandoned = False

        def start(plan: Plan) -> "tuple[Boundary, Authority | None]":
            authority = authority_for(plan.policy)
            boundary = backend_for(self._mechanism).start(plan)
            if abandoned:
                boundary.stream.close()
                boundary.stop()
            return boundary, authority

        mounts = await self._protection.arm()
        plan = replace(self._plan, mounts=sorted([*self._plan.mounts, *mounts]))
        try:
            # Pulling an image can take minutes, and must not hold up a cancellation.
            boundary, authority = await anyio.to_thread.run_sync(start, plan, abandon_on_cancel=True)
        except BaseException as error:
            await self._protection.disarm()
            if self._protection.do_without_shadows(error, mounts):
                return await self._start(attempts)
            raise
        finally:
            abandoned = True
        link = Link(boundary.stream, multiplexed=boundary.multiplexed)
        self._running = boundary, link
        if boundary.mounter:
            self._protection.mount_later(boundary.mounter)
        services = [partial(self._watch, link)]
        if isinstance(plan.policy.network, tuple):
            services.append(partial(serve_proxy, link, plan, self._secrets, authority, self._journal))
        self._tasks.start_soon(link.run, services)
        try:
            await anyio.to_thread.run_sync(furnish, boundary, plan, self._secrets, authority, self._journal.notify)
            await greet(boundary, link, plan)
            self.workdir, self.image = boundary.settings.get("workdir", self.workdir), boundary.image
            if self.after_start:
                await self.after_start(link, self.workdir)
            if boundary.warning:
                self._journal.notify(boundary.warning)
        except BaseException as error:
            link.fail(error if isinstance(error, BackendError) else BackendError("The start was interrupted."))
            await self._tear_down()
            if self._protection.do_without_shadows(error, mounts):
                return await self._start(attempts)
            if isinstance(error, BackendError):
                if attempts > 1 and boundary.passing_fault and boundary.passing_fault in link.ending.reason:
                    return await self._start(attempts - 1)  # no command has run yet
                link.raise_if_failed()  # now with the backend's explanation
            raise
        return link

    async def _watch(self, link: Link) -> None:
        """While anything runs: have protected paths looked at, and give up on a supervisor that is late."""
        overdue = 0
        while True:
            while not link.alive and (self._is_stuck or not self._protection.is_unsettled):
                await link.became_busy.wait()
                self._is_stuck = False
            await anyio.sleep(_WATCH_SECONDS)
            await self._protection.renew_mounts()
            if not self._is_looking and self._protection.needs_a_look(link):
                self._is_looking = True
                self._tasks.start_soon(self._look, link)  # a failed link cancels this task, but must not cancel that
            overdue = overdue + 1 if min(link.alive.values(), default=math.inf) < time.monotonic() else 0
            if overdue > _PATIENCE:
                link.fail(BackendError("The supervisor did not end a command in time."))
                self._tasks.start_soon(self._settle_quietly, link)

    async def _look(self, link: Link) -> None:
        try:
            with anyio.CancelScope(shield=True):
                async with self._lock:
                    if link.failure is None:
                        await self._check(link, is_boundary=not link.alive)
        except SandboxError as error:
            self._journal.warn(str(error))
            self._is_stuck = True
        self._is_looking = False
        if link.failure is not None:
            await self._settle_quietly(link)

    async def _settle_quietly(self, link: Link) -> None:
        """Background processes have no caller who would."""
        try:
            await self.settle(link)
        except SandboxError as error:
            self._journal.warn(str(error))
