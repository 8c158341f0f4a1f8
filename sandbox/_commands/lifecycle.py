"""The life of a sandbox's supervisor: started on first use, watched, replaced when it breaks, and ended.

One lock orders starts, ends and checks of protected paths. Whoever finds a fault only fails the link, which
closes the stream and so kills all inside. The next holder of the lock then clears up.
"""

import math
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import anyio
import anyio.abc
import anyio.to_thread

from .._backends import MECHANISMS, backend_for
from .._backends.capabilities import NO_COMMANDS
from .._backends.link import Link
from .._backends.plan import Boundary, Found, Plan, StartUp
from .._base.errors import BackendError, PolicyError, RequestError, SandboxError
from .._base.results import Notice
from .._base.text import printable
from .._supervisor import frames
from .descriptors import is_shortage
from .egress import authority_for, serve_proxy
from .handshake import handshake
from .journal import Journal
from .limits import limit_notices
from .protection import Protection
from .provisioning import provision, with_caches

if TYPE_CHECKING:
    from .._guardrails.authority import Authority
    from .._workspace.mounts import Mount
    from .entrypoint import Entrypoint
    from .execs import ExecWatch
    from .ssh_agent import LentKeys

_START_ATTEMPTS = 5  # Only after a race: one that the backend names, or a save that takes a mount off.
_WATCH_SECONDS = 0.05
_UNWATCHED_SECONDS = 0.5  # With no file of the host's to guard, only deadlines are looked at.
# For how long a command may outlive its deadline. The pauses of `_watch` are added up, rather than the time
# measured, since a busy event loop is not the supervisor's fault.
_MAX_OVERDUE_SECONDS = 10
_MAX_REASON_CHARACTERS = 500
_FRESH = "The sandbox's processes and temporary files are gone, and commands start afresh in the same workspace."
_LOST = "All changes to the sandbox's files are gone with its container, and commands start afresh from the image."
_DISK_IS_KEPT = "The sandbox's processes are gone, and it has started again from its disk."
# A kept sandbox whose link ends with one of these is no longer ours to stop.
_LEFT_RUNNING = ("detached", "taken_over")


class _Running(NamedTuple):
    boundary: Boundary
    link: Link


class Lifecycle:
    """Owns the supervisor of one sandbox. There is at most one at a time."""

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
        self._plan = plan
        self._mechanism = mechanism
        self._secrets = secrets
        self._protection = protection
        self._journal = journal
        self._tasks = tasks
        self._lock = anyio.Lock(fast_acquire=True)
        self._running: _Running | None = None
        self._lent_keys: LentKeys | None = None
        self._is_checking = False  # A background check of protected paths is under way.
        self._check_has_failed = False  # It is not repeated before the next command.
        self.is_closed = False
        self.can = MECHANISMS.get(mechanism, NO_COMMANDS)
        self.execs: ExecWatch | None = None  # If it is set before a start, that supervisor reports execs.
        self.workdir = plan.inside(plan.workspace)
        self.image: str | None = None  # By a name that always means the same image, unlike a tag.
        self.entrypoint: Entrypoint | None = None
        self.variables: dict[bytes, bytes] = {}  # What the entrypoint has exported.
        self.found: Found = "new"  # At the latest start.
        self.is_paused = False
        self._has_started = False
        self._is_leaving = False
        self._left: _Running | None = None  # A kept sandbox whose stream has gone, and which may still run.
        self.on_take_over: Callable[[Link], None] | None = None
        self.after_start: Callable[[Link, str], Awaitable[None]] | None = None
        self.before_command: Callable[[], Awaitable[None]] | None = None

    @property
    def plan(self) -> Plan:
        return self._plan

    @property
    def commit(self) -> Callable[[str], str]:
        """The running container's `Boundary.commit`."""
        if self._running is None or self._running.boundary.commit is None:
            raise PolicyError("Only Docker and Podman, with their usual runtime, can save a container's own files.")
        return self._running.boundary.commit

    @property
    def current_link(self) -> Link | None:
        """The link of a supervisor that is ready, if there is one. This starts and checks nothing."""
        if self._running is None or self._running.link.ready_payload is None:
            return None
        return self._running.link

    async def link(self) -> Link:
        """A working link, with protected paths as the user last left them. Use it before the next `await`."""
        async with self._lock:
            if self.is_closed:
                raise RequestError("The sandbox is closed. Use it inside its `with` block.", code="closed")
            self._require_ownership()
            if self.before_command:
                await self.before_command()
            # Even a new supervisor is inspected, since the user may save a protected file while it starts.
            link = await self._ensure_started()
            await self._inspect(link, before_command=True)
            link = await self._ensure_started()  # The inspection may have ended it.
            self._protection.command_starts()
            return link

    async def settle(self, link: Link) -> None:
        """After a command: undo what it may not do, and clear up if the link has failed."""
        with anyio.CancelScope(shield=True):
            async with self._lock:
                if self._running and self._running.link is link:
                    await self._inspect(link, before_command=False)

    async def add_mounts(self, mounts: "list[Mount]") -> None:
        """End the supervisor, which has run no command yet. Every later one has these mounts too."""
        self._plan = replace(self._plan, mounts=[*self._plan.mounts, *mounts])
        async with self._lock:
            if self._running:
                self._running.link.fail(BackendError("The sandbox is getting its masks."))
                await self._tear_down()

    async def set_paused(self, is_paused: bool) -> None:
        link = await self.link()
        self.is_paused = is_paused
        if is_paused:
            await link.pause()
        else:
            link.resume()

    def require_awake(self) -> None:
        if self.is_paused:
            raise RequestError("The sandbox is paused. Resume it first.", code="paused")

    def leave_running(self) -> None:
        """Have `close` only let go."""
        if self._plan.keep is None:
            raise RequestError("Only a sandbox that was opened with `keep_as` can outlive its owner.")
        self._is_leaving = True

    def _require_ownership(self) -> None:
        """A sandbox that was taken over is never taken back, or two owners would fight over it."""
        latest = self._running or self._left
        failure = latest.link.failure if latest else None
        if self._plan.keep and failure and failure.code == "taken_over":
            raise BackendError(str(failure), code=failure.code)

    async def close(self) -> None:
        self.is_closed = True
        reason = BackendError("The sandbox was closed.", code="closed")
        if self._is_leaving:
            reason = BackendError("The sandbox was left to its next owner.", code="detached")
        if self._running:
            # This kills commands at once, and wakes whoever holds the lock while waiting on the link.
            self._running.link.fail(reason)
        with anyio.CancelScope(shield=True):
            async with self._lock:
                if self._running:  # It may be a new one, whose start held the lock.
                    self._running.link.fail(reason)
                    await self._tear_down()
                if self._left and not self._is_leaving:
                    await self._stop_what_was_left(self._left)

    async def _stop_what_was_left(self, left: _Running) -> None:
        """Only its stream was cut. An opening that failed, however, leaves a running sandbox as it found it."""
        link = left.link
        if link.ended_by_itself and link.ready_payload is not None:
            try:
                await anyio.to_thread.run_sync(left.boundary.stop)
            except BackendError as error:
                self._journal.warn(str(error))

    # Checks, under the lock

    async def _inspect(self, link: Link, *, before_command: bool) -> None:
        """Check protected paths, report limits, and clear up if the link has failed, by now or by that check."""
        if link.failure is None:
            await self._check_protected_paths(link, between_commands=True)
            # A restart is the only other way to get mounts, and costs nothing while no process runs.
            if before_command and self._protection.needs_new_mounts and not link.alive:
                link.fail(BackendError("A protected or hidden path has appeared.", code="sandbox_restarted"))
        self._report_background_limits(link)
        if link.failure is not None:
            try:
                await self._tear_down()
            finally:  # The processes are gone even if the last check fails.
                if not self.is_closed:
                    self._report_restart(link)

    async def _check_protected_paths(self, link: Link, *, between_commands: bool) -> None:
        """`between_commands` says that a command is about to start, or has just ended."""
        try:
            await self._protection.check(link, between_commands=between_commands)
        except SandboxError as error:
            if link.alive:  # Fail closed: nothing may run unwatched.
                code = "out_of_resources" if is_shortage(error) else error.code
                link.fail(BackendError(str(error), code=code))
            raise
        if path := self._protection.exposed:
            message = f"The host replaced {path!r}, which lifted its protection for a moment."
            link.fail(BackendError(message, code="sandbox_restarted"))
        elif link.alive and (path := self._protection.replanted):
            message = f"A command wrote to {path!r} again, which is protected, and no mount here can keep it out."
            link.fail(BackendError(message, code="sandbox_restarted"))

    def _report_background_limits(self, link: Link) -> None:
        """Processes that outlived their command have no result in which to tell of a limit."""
        flags = link.background_flags
        link.background_flags = 0
        if flags & frames.OUT_OF_PROCESSES:
            self._journal.notify(
                "Processes left in the background reached the limit (limits.processes) and were killed."
            )
        for notice in limit_notices(flags & ~frames.OUT_OF_PROCESSES):
            self._journal.notify(notice)

    def _report_restart(self, link: Link) -> None:
        if self._plan.keep:  # Only the next start finds out what is left.
            self._journal.record("restart", reason=str(link.failure))
            return
        workspace_is_lost = self._plan.in_image and not self._plan.policy.kubernetes.own_claim
        consequence = _LOST if workspace_is_lost else _FRESH
        self._journal.notify(Notice(f"{link.failure} {consequence}", link.failure.code if link.failure else ""))
        self._journal.record("restart", reason=str(link.failure))

    # Starts and ends, under the lock

    async def _tear_down(self) -> None:
        """Protection ends last, so that its final check comes after every process is dead."""
        assert self._running is not None
        boundary, link = self._running
        self._running = None
        with anyio.CancelScope(shield=True):
            try:
                if link.ended_by_itself:
                    link.ending = await anyio.to_thread.run_sync(boundary.explain)
                    link.failure = _explain_unexpected_end(link)
                await link.close()
                if self._may_live_on(boundary, link):
                    self._left = _Running(boundary, link)
                else:
                    await anyio.to_thread.run_sync(boundary.stop)
            except BackendError as error:
                # This is only a warning, since a supervisor whose stream is closed ends by itself.
                self._journal.warn(str(error))
                if error.code == "engine_unavailable" and not self.is_closed:
                    link.failure = BackendError(f"{link.failure} {error}", code=error.code)
            finally:
                await self._protection.disarm()

    def _may_live_on(self, boundary: Boundary, link: Link) -> bool:
        """A kept sandbox is stopped only on purpose, or if its supervisor has failed."""
        if self._plan.keep is None or link.failure is None:
            return False
        if link.ready_payload is None and boundary.found != "running":
            return False
        return link.ended_by_itself or link.failure.code in _LEFT_RUNNING

    async def _ensure_started(self) -> Link:
        if self._running:
            return self._running.link
        self._require_ownership()
        return await self._start(_START_ATTEMPTS)

    async def _start(self, attempts: int) -> Link:
        """A failed start may be repeated, since no command has run yet.

        That happens without copies of protected paths, if the engine could not mount those, or after a race.
        """
        mounts = await self._protection.arm()
        plan = replace(self._plan, mounts=sorted([*self._plan.mounts, *mounts]))
        try:
            if plan.policy.filesystem.setup.all_caches:
                plan = await anyio.to_thread.run_sync(with_caches, plan, self._mechanism)
            await self._find_lent_keys(plan)
            boundary, authority = await self._start_backend(plan)
        except BaseException as error:
            await self._protection.disarm()
            if self._protection.do_without_shadows(error, mounts):
                return await self._start(attempts)
            raise

        link = self._connect(boundary, plan, authority)
        mounts_stand = True
        try:
            mounts_stand = await self._protection.check_while_starting()
            if not mounts_stand and attempts > 1:
                raise BackendError("The host replaced a protected path during the start.")
            await self._set_up(boundary, link, plan, authority)
        except BaseException as error:
            link.fail(
                error
                if isinstance(error, BackendError)
                else BackendError("The start was interrupted.", code="detached")
            )
            await self._tear_down()
            if self._protection.do_without_shadows(error, mounts):
                return await self._start(attempts)
            if isinstance(error, BackendError):
                if attempts > 1 and (not mounts_stand or _lost_a_race(boundary, link)):
                    return await self._start(attempts - 1)
                link.raise_if_failed()  # By now its failure has the backend's explanation.
            raise
        return link

    async def _find_lent_keys(self, plan: Plan) -> None:
        """`plan` must have all its mounts, since they say which files commands can change."""
        if plan.policy.ssh_agent and self._lent_keys is None:
            from .ssh_agent import LentKeys

            self._lent_keys = await LentKeys.find(plan, self._journal)

    async def _start_backend(self, plan: Plan) -> "tuple[Boundary, Authority | None]":
        """Pulling an image can take minutes, so a cancellation leaves the thread behind to clear up after itself."""
        is_abandoned = False

        def start() -> "tuple[Boundary, Authority | None]":
            authority = authority_for(plan.policy)
            boundary = backend_for(self._mechanism).start(plan)
            if is_abandoned:
                boundary.stream.close()
                if boundary.found != "running":
                    boundary.stop()
            return boundary, authority

        try:
            return await anyio.to_thread.run_sync(start, abandon_on_cancel=True)
        except BaseException:
            is_abandoned = True
            raise

    def _connect(self, boundary: Boundary, plan: Plan, authority: "Authority | None") -> Link:
        """Start carrying frames. The watches and the proxy run for as long as the link does."""
        is_watched = not boundary.settings.get("unwatched")
        link = Link(boundary.stream, multiplexed=boundary.multiplexed, beats=is_watched)
        self._running = _Running(boundary, link)
        self._left = None
        services = [partial(self._watch, link)]
        if isinstance(plan.policy.network, tuple):
            services.append(partial(serve_proxy, link, plan, self._secrets, authority, self._journal))
        if plan.policy.limits.disk and boundary.disk_usage:
            services.append(partial(self._watch_disk, link, plan.policy.limits.disk, boundary.disk_usage))
        if self.execs:
            boundary.settings["execs"] = "decide" if self.execs.decides else "report"
            services.append(partial(self.execs.serve, link.open_exec_channel()))
        if self._lent_keys:
            services.append(partial(self._lent_keys.serve, link))
        self._tasks.start_soon(link.run, services)
        return link

    async def _set_up(self, boundary: Boundary, link: Link, plan: Plan, authority: "Authority | None") -> None:
        """Complete the supervisor's settings, send them, and wait until it is ready."""
        await anyio.to_thread.run_sync(provision, boundary, plan, self._secrets, authority, self._journal.notify)
        if self._lent_keys:
            await anyio.to_thread.run_sync(self._lent_keys.provision, boundary)
        await handshake(boundary, link, plan)
        if boundary.mounter:
            self._protection.mount_later(boundary.mounter)
        if plan.keep:
            self._note_what_was_found(boundary, link)
        self.workdir = boundary.settings.get("workdir", self.workdir)
        self.image = boundary.image
        if self.after_start:
            await self.after_start(link, self.workdir)
        if boundary.warning:
            self._journal.notify(boundary.warning)
        if boundary.start_up:
            await self._run_entrypoint(link, boundary.start_up, has_run=boundary.found == "running")
        if self.is_paused:
            await link.pause()

    def _note_what_was_found(self, boundary: Boundary, link: Link) -> None:
        is_restart = self._has_started
        self._has_started = True
        self.found = boundary.found
        if boundary.found == "running":
            self.is_paused = link.paused_since is not None
            if self.on_take_over:
                self.on_take_over(link)
        elif is_restart and not self._plan.in_image:
            self._journal.notify(_FRESH)
        elif is_restart:
            self._journal.notify(_DISK_IS_KEPT if boundary.found == "stopped" else _LOST)

    async def _run_entrypoint(self, link: Link, start_up: StartUp, *, has_run: bool) -> None:
        from .entrypoint import Entrypoint

        self.entrypoint = Entrypoint(start_up, self._journal)
        if has_run:
            self.variables = self.entrypoint.take_over(link, self._tasks)
            return
        await self._check_protected_paths(link, between_commands=True)
        self._protection.command_starts()
        seconds = self._plan.policy.container.entrypoint_timeout
        self.variables = await self.entrypoint.start(link, self.workdir, seconds, self._tasks)

    # In the background

    async def _watch(self, link: Link) -> None:
        """While anything runs: have protected paths checked, and give up on a supervisor that is late.

        Checks and clearing up get tasks of their own, since a failed link cancels this one.
        """
        pause = _WATCH_SECONDS if link.beats else _UNWATCHED_SECONDS
        overdue_seconds = 0.0
        while True:
            while not self._needs_watching(link):
                await link.became_busy.wait()
                self._check_has_failed = False
            await anyio.sleep(pause)
            await self._protection.renew_mounts()
            if not self._is_checking and self._protection.needs_a_check(link):
                self._is_checking = True
                self._tasks.start_soon(self._check_in_background, link)

            # The supervisor enforces deadlines, but a command may have stopped it or taken it over.
            earliest_deadline = min(link.alive.values(), default=math.inf)
            if earliest_deadline < time.monotonic() and link.paused_since is None:
                overdue_seconds += pause
            else:
                overdue_seconds = 0.0
            if overdue_seconds > _MAX_OVERDUE_SECONDS:
                link.fail(BackendError("The supervisor did not end a command in time."))
                self._tasks.start_soon(self._settle_quietly, link)

    async def _watch_disk(self, link: Link, limit: int, disk_usage: Callable[[], int]) -> None:
        from .disk import until_over

        link.fail(await until_over(limit, disk_usage))
        self._tasks.start_soon(self._settle_quietly, link)

    def _needs_watching(self, link: Link) -> bool:
        if link.alive:
            return True
        return self._protection.is_unsettled and not self._check_has_failed

    async def _check_in_background(self, link: Link) -> None:
        try:
            with anyio.CancelScope(shield=True):
                async with self._lock:
                    if link.failure is None:
                        await self._check_protected_paths(link, between_commands=not link.alive)
        except SandboxError as error:
            self._journal.warn(str(error))
            self._check_has_failed = True
        self._is_checking = False
        if link.failure is not None:
            await self._settle_quietly(link)

    async def _settle_quietly(self, link: Link) -> None:
        """Background processes have no caller who would settle after them, or who could be given the error."""
        try:
            await self.settle(link)
        except SandboxError as error:
            self._journal.warn(str(error))


def _lost_a_race(boundary: Boundary, link: Link) -> bool:
    if boundary.found == "running" and link.ended_by_itself:
        return True  # It may have stopped just then, for want of an owner.
    return boundary.retry_on_message is not None and boundary.retry_on_message in link.ending.reason


def _explain_unexpected_end(link: Link) -> BackendError:
    """A command may have written either text, so both are cut short and made safe to print."""
    stderr = printable(link.diagnostics.decode(errors="replace").strip()[-_MAX_REASON_CHARACTERS:])
    if stderr and link.ready_payload is None:
        return BackendError(f"The sandbox could not start: {stderr}.")
    backends_reason = printable(link.ending.reason[-_MAX_REASON_CHARACTERS:])
    reasons = [text for text in (backends_reason, stderr) if text]
    why = "; ".join(reasons) or "no reason is known"
    return BackendError(f"The sandbox ended unexpectedly ({why}).")
