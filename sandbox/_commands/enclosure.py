"""The life of a sandbox's boundary: started on first use, watched, replaced when it breaks, and ended."""

import marshal
import os
import time
from collections.abc import Callable, Coroutine, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import anyio
import anyio.abc
import anyio.to_thread

from .._backends import backend_for
from .._backends.environment import command_environment, git_variables, home_files
from .._backends.link import Link, Tunnel
from .._backends.plan import OTHER_FILESYSTEM, Boundary, Plan
from .._backends.runtime import host_umask
from .._errors import BackendError, RequestError, SandboxError
from .._places import is_within
from .._policy.choice import Mechanism
from .._policy.model import SandboxPolicy
from .._supervisor import frames
from .._text import printable
from .._workspace.resolver import Root
from .journal import Journal
from .protection import Protection

if TYPE_CHECKING:
    from .._guardrails.proxy import Connection

_decisions: ContextVar[list["Connection"]] = ContextVar("decisions")  # on the connection that a task serves
_PROXY_PORT = 38128  # on the sandbox's own loopback
_START_SECONDS, _START_ATTEMPTS = 60, 5
_WATCH_SECONDS = 0.05
_PATIENCE = 200  # looks, so 10 s; counted rather than timed, since a busy event loop is not the supervisor's fault
_FRESH = "The sandbox's processes and temporary files are gone, and commands start afresh in the same workspace."


class Enclosure:
    def __init__(
        self,
        policy: SandboxPolicy,
        mechanism: Mechanism,
        root: Root,
        secrets: Mapping[str, str],
        protection: Protection,
        journal: Journal,
        tasks: anyio.abc.TaskGroup,
        report: Callable[[str], None],
    ) -> None:
        self._policy, self._mechanism, self._root, self._secrets = policy, mechanism, root, secrets
        self._protection, self._journal, self._tasks, self._report = protection, journal, tasks, report
        self._lock = anyio.Lock(fast_acquire=True)
        self._running: tuple[Boundary, Link] | None = None
        self._closed = False

    @property
    def current_link(self) -> Link | None:
        return self._running[1] if self._running and self._running[1].greeting is not None else None

    async def link(self) -> Link:
        """A working link, with protected paths as the operator last left them. Use it before the next `await`."""
        async with self._lock:
            if self._closed:
                raise RequestError("The sandbox is closed. Use it inside its `with` block.", code="closed")
            if self._running:
                await self._inspect(self._running[1], before_command=True)
            link = self._running[1] if self._running else await self._start()
            self._protection.command_starts()
            return link

    async def settle(self, link: Link) -> None:
        """After a command: undo what it may not do, and clear up if the link has failed."""
        with anyio.CancelScope(shield=True):
            async with self._lock:
                if self._running and self._running[1] is link:
                    await self._inspect(link, before_command=False)

    async def close(self) -> None:
        self._closed = True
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
        link.background_flags = 0
        if link.failure is not None:
            await self._tear_down()
            if not self._closed:
                self._journal.notify(f"{link.failure} {_FRESH}")
                self._journal.record("restart", reason=str(link.failure))

    async def _check(self, link: Link, *, is_boundary: bool) -> None:
        try:
            await self._protection.check(link, is_boundary=is_boundary)
        except SandboxError as error:
            if link.alive:  # nothing may run unwatched
                link.fail(BackendError(str(error), code=error.code))
            raise
        if path := self._protection.exposed:
            message = f"The host replaced {path!r}, which lifted its protection for a moment."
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
                if error.code == "engine_unavailable" and not self._closed:
                    link.failure = BackendError(f"{link.failure} {error}", code=error.code)
            finally:
                await self._protection.disarm()

    async def _start(self, attempts: int = _START_ATTEMPTS) -> Link:
        abandoned = False

        def start(plan: Plan) -> Boundary:
            boundary = backend_for(self._mechanism).start(plan)
            if abandoned:
                boundary.stream.close()
                boundary.stop()
            return boundary

        mounts = await self._protection.arm()
        plan = Plan(self._policy, self._root.path, self._root.owner, mounts, self._report, self._root.alias)
        try:
            # Pulling an image can take minutes, and must not hold up a cancellation.
            boundary = await anyio.to_thread.run_sync(start, plan, abandon_on_cancel=True)
        except BaseException as error:
            await self._protection.disarm()
            if self._protection.do_without_shadows(error, mounts):
                return await self._start(attempts)
            raise
        finally:
            abandoned = True
        link = Link(boundary.stream, multiplexed=boundary.multiplexed)
        self._running = boundary, link
        self._tasks.start_soon(link.run, self._services(link))
        try:
            await self._greet(boundary, link, plan)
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

    async def _greet(self, boundary: Boundary, link: Link, plan: Plan) -> None:
        settings, policy = boundary.settings, self._policy
        variables = {
            name: self._secrets[name]
            for name, secret in policy.secrets.items()
            if not (secret.hosts or secret.tools_only)
        }
        variables |= git_variables(plan)
        if isinstance(policy.network, tuple):
            from .._guardrails.proxy import proxy_environment

            settings["proxy_port"] = _PROXY_PORT
            variables |= proxy_environment(policy, _PROXY_PORT)
        container = settings.get("container", False)
        settings["environment"] = command_environment(policy, settings["environment"], variables, container=container)
        if container and plan.container_user() == plan.owner:  # another user's files would be closed to the host
            settings["umask"] = await anyio.to_thread.run_sync(host_umask)
        if boundary.home:
            settings["files"] = await anyio.to_thread.run_sync(home_files, boundary.home, plan)
        shown = [
            each for each in plan.mounts if not each.kind.startswith("masked") and is_within(each.path, plan.workspace)
        ]
        settings["witnesses"] = [mount.path for mount in shown] if boundary.other_filesystem else []
        witnesses = [mount.source for mount in shown] if boundary.other_filesystem else []
        before = _milliseconds(witnesses)
        link.send(frames.START, 0, marshal.dumps(dict(settings), 4))
        with anyio.move_on_after(_START_SECONDS):
            while link.greeting is None:
                link.raise_if_failed()
                await link.changed.wait()
        if link.greeting is None or len(link.greeting) != frames.NUMBER.size * len(witnesses):
            raise BackendError(f"The supervisor did not answer within {_START_SECONDS} s. Run `sandbox doctor`.")
        # A modification time tells one directory from another at the same path, with nothing written to either.
        seen = [nanoseconds // 1_000_000 for (nanoseconds,) in frames.NUMBER.iter_unpack(link.greeting)]
        if not all(low <= at <= high for low, at, high in zip(before, seen, _milliseconds(witnesses), strict=True)):
            raise BackendError(str(boundary.other_filesystem), code=OTHER_FILESYSTEM)
        if boundary.warning:
            self._journal.notify(boundary.warning)
        if boundary.verify:
            await boundary.verify(link)

    def _services(self, link: Link) -> list[Callable[[], Coroutine[Any, Any, None]]]:
        is_looking = False

        async def look() -> None:
            """Apart from `watch`, which a failed link cancels, and which must go on counting."""
            nonlocal is_looking
            try:
                with anyio.CancelScope(shield=True):
                    async with self._lock:
                        if link.failure is None:
                            await self._check(link, is_boundary=not link.alive)
            except SandboxError as error:
                self._journal.warn(str(error))
                link.fail(BackendError(str(error), code=error.code))
            is_looking = False
            if link.failure is not None:
                await self._settle_quietly(link)

        async def watch() -> None:
            nonlocal is_looking
            overdue = 0
            while True:
                while not (link.alive or self._protection.is_unsettled):
                    await link.became_busy.wait()
                await anyio.sleep(_WATCH_SECONDS)
                if not is_looking and self._protection.needs_a_look(link):
                    is_looking = True
                    self._tasks.start_soon(look)
                overdue = overdue + 1 if min(link.alive.values(), default=float("inf")) < time.monotonic() else 0
                if overdue > _PATIENCE:
                    link.fail(BackendError("The supervisor did not end a command in time."))
                if link.failure is not None:
                    self._tasks.start_soon(self._settle_quietly, link)

        async def carry_to_proxy() -> None:
            from .._guardrails.proxy import Proxy

            proxy = Proxy(self._policy, self._secrets, self._note_connection)

            async def serve(client: Tunnel) -> None:
                decisions: list[Connection] = []
                _decisions.set(decisions)
                began = time.monotonic()
                try:
                    await proxy.serve(client)
                finally:
                    if decisions and (first := decisions[0]).allowed:
                        self._journal.record_ending("disconnected", began, host=first.host, port=first.port)

            async with anyio.create_task_group() as connections:
                while True:
                    while link.accepted:
                        connections.start_soon(serve, Tunnel(link.accepted.popleft()))
                    await link.changed.wait()

        return [watch, carry_to_proxy] if isinstance(self._policy.network, tuple) else [watch]

    async def _settle_quietly(self, link: Link) -> None:
        """Background processes have no caller who would."""
        try:
            await self.settle(link)
        except SandboxError as error:
            self._journal.warn(str(error))

    def _note_connection(self, connection: "Connection") -> None:
        _decisions.get().append(connection)
        if connection.notice:
            self._journal.notify(connection.notice)
        self._journal.record("connection", **connection._asdict())


def _milliseconds(paths: list[str]) -> list[int]:
    try:
        return [os.lstat(path).st_mtime_ns // 1_000_000 for path in paths]
    except OSError as error:
        raise BackendError(f"{error.filename} changed while the sandbox was starting. Try again.") from None
