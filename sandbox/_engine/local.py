"""The engine that runs on this machine: how its parts are put together, and how each operation passes them."""

import itertools
import os
import time
from collections.abc import AsyncIterable, AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import anyio
import anyio.lowlevel
import anyio.to_thread
from anyio.abc import ByteStream
from pydantic import BaseModel

from .._backends.enforcement import describe
from .._base.concurrency import entered_in_a_thread, owned_tasks, resolved, shielded_in_a_thread
from .._base.errors import BackendError, DeniedError, RequestError, SandboxError, file_error
from .._base.places import is_within
from .._base.results import RunResult, ToolResult
from .._commands.descriptors import require_spare
from .._commands.forward import Forward, connect_inside, open_forward
from .._commands.jobs import Job, Jobs
from .._commands.journal import Journal
from .._commands.lifecycle import Lifecycle
from .._commands.output import OnUpdate
from .._commands.process import OnOutput
from .._commands.runner import Input, Request, Runner
from .._guardrails.redaction import ChangingSecrets, Redactor
from .._guardrails.secrets import load_secrets, secrets_for_commands, settled
from .._policy.model import without_credentials
from .._tools.context import UI, ToolContext, current_ui
from .._tools.pipeline import Hooks, Pipeline
from .._tools.registry import COMMAND_TOOLS
from .._workspace.files import Workspace
from .checkpointing import checkpoint_at_opening, keep_checkpointing
from .files import HostFiles
from .history import HostHistory
from .interface import Files, History, Setup
from .placing import Place, placed, to_be_kept, with_files_shown
from .presence import Presence
from .tooling import Tooling

if TYPE_CHECKING:
    from .._tools.builtin.shell import Shell
    from .._tools.tool_process import SandboxParts
    from .._views.hiding import HiddenFiles
    from .._views.snapshots import Snapshot
    from .._views.view import View
    from .._workspace.anywhere import SandboxFiles
    from .local_shell import Shells
    from .machine_files import MachineFiles

_REBASING_SECONDS = 0.25
_LISTING_DELAY = 0.25  # seconds, in which a first command has the processor to itself
_HIDING_SECONDS, _TURNS_A_POLL = 0.05, 20


class LocalEngine(Tooling):
    id = None
    _failure: BaseException | None = None  # because of which the sandbox is being closed

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.policy = settled(setup.policy, os.environ)
        self._presence = Presence(setup)
        self._busy_uis: list[UI | None] = []  # A program inside has the terminal on which these would ask.

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[Any]:
        presence = self._presence
        async with presence.reserved(), super().opened():
            await presence.publish(self, self._journal)
            with presence.until_stopped:
                yield self
            presence.begin_closing()

    async def _start(self, stack: AsyncExitStack) -> None:
        self._began = time.monotonic()
        require_spare()
        if self.policy.filesystem.hidden_if_untracked:
            self.policy = await anyio.to_thread.run_sync(with_files_shown, self.policy, self._setup.directory)
        setup, policy = self._setup, self.policy
        self._secrets = secrets = load_secrets(policy, os.environ)
        audit_path = policy.audit_log and os.path.realpath(os.path.expanduser(policy.audit_log))
        self._journal = journal = Journal(Redactor(secrets, policy.redact), audit_path)
        stack.push_async_callback(shielded_in_a_thread, journal.close)
        needs = self._tool_modules
        placing = policy.model_copy(update={"allow_bash": True}) if needs and needs.needs_commands else policy
        self._place = place = await entered_in_a_thread(stack, placed(setup, placing, journal))
        if isinstance(secrets, ChangingSecrets):
            for name, source in place.plan.secret_sources.items():
                secrets.set(name, source.value)
        if policy.container.dockerfile and place.choice.can.runs_commands:
            from .building import with_built_image

            self._place = place = await with_built_image(place)
        if setup.keep:
            self._place = place = to_be_kept(place, setup.keep)
        if not setup.joinable:
            self._place = place = replace(place, plan=replace(place.plan, is_joinable=False))
        if needs and needs.needs_python:
            self._place = place = replace(place, plan=replace(place.plan, lends_python=True))
        self._can, self.enforcement = (
            place.choice.can,
            describe(policy, place.choice, place.plan, place.protection.gaps),
        )
        if audit_path:
            place.protection.require_out_of_reach(audit_path, "The audit log", "Set audit_log to a place outside it.")
            settings = without_credentials(policy).model_dump(mode="json")
            enforcement = self.enforcement.model_dump(mode="json")
            await journal.record_before(
                "start", workspace=place.plan.workspace, policy=settings, enforcement=enforcement
            )
        self._tasks = tasks = await stack.enter_async_context(owned_tasks())
        if audit_path:
            tasks.start_soon(journal.keep_up)
        if policy.checkpoints and place.access and not (place.view or policy.read_only):
            history = await checkpoint_at_opening(place.access, policy.checkpoints)
            tasks.start_soon(keep_checkpointing, history, policy.checkpoints, journal)
        self._pipeline = Pipeline(setup.session, secrets, journal, setup.hooks)
        self.lifecycle = Lifecycle(place.plan, self._can.mechanism, secrets, place.protection, journal, tasks)
        self._files = self._serve_files(place, stack)
        if isinstance(self._files, HostFiles):
            stack.push_async_callback(self._files.history.aclose)
        self._reach: Files | MachineFiles = self._files  # What the file tools and a `cwd` can name.
        if policy.container.machine and self._can.runs_commands:
            from . import machine_files

            self._reach = machine_files.MachineFiles(self._files, self.lifecycle, secrets_for_commands(policy, secrets))
        self._runner = Runner(
            policy, self._reach.directory, self.lifecycle, journal, self._ask, report_execs=setup.log_execs
        )
        self._jobs = Jobs(self._runner, tasks, place.plan, journal)
        stack.push_async_callback(self._stop)
        if setup.keep:
            self.lifecycle.on_take_over = self._jobs.take_over
            await self.lifecycle.link()  # The caller learns at once what was found.
        if place.plan.in_image:
            from .in_image import InImageFiles

            await self.lifecycle.link()  # only the image can say where the workspace is
            assert isinstance(self._files, InImageFiles)
            await self._files.mask_hidden_files(place.plan)
        self._loop = anyio.lowlevel.current_token()

    def _sandbox_parts(self) -> "SandboxParts":
        from .._tools.tool_process import SandboxParts

        plan, can = self._place.plan, self._can

        def inside(path: str) -> str:
            origin = plan.origin or plan.workspace
            return self.lifecycle.workdir + path.removeprefix(origin) if is_within(path, origin) else path

        has_kit = (plan.in_image or can.host_paths) if can.container else None
        confines = can.confines and (can.container or self.policy.filesystem.confine)
        held = secrets_for_commands(self.policy, self._secrets)
        return SandboxParts(self.policy, self.lifecycle, self._journal, self._tasks, held, inside, has_kit, confines)

    def _serve_files(self, place: Place, stack: AsyncExitStack) -> Files:
        recorder = self._pipeline.blocking_operation
        if place.access is None:
            from .in_image import InImageFiles

            secrets = secrets_for_commands(self.policy, self._secrets)
            return InImageFiles(self.lifecycle, self.policy, secrets, recorder, self._twin, self._journal.notify)
        if (view := place.view) is None:
            return HostFiles(place.access, self._journal.redactor, recorder, HostHistory(place.access, None))
        from .._views import lifetime
        from .private import PrivateFiles

        async def list_ahead() -> None:
            await anyio.sleep(_LISTING_DELAY)
            await anyio.to_thread.run_sync(lifetime.list_ahead, view)
            if view.overlay:
                await self._keep_rebasing(view)

        if view.record.is_checkout:
            self._tasks.start_soon(list_ahead)
            stack.callback(setattr, view, "is_abandoned", True)
        if view.hidden_files:
            self.lifecycle.before_command = partial(_hide, view.hidden_files)
            self._tasks.start_soon(self._keep_hiding, view.hidden_files)
        view.on_rescue = self._tell_of_rescue
        return PrivateFiles(view, place.access, self._journal, recorder)

    async def _keep_rebasing(self, view: "View") -> None:
        """The person may take an edit back at any time, and by then we must have seen it."""
        from .._views.rebasing import Rebaser
        from .._views.view import AbandonedError

        rebaser = Rebaser(view)
        last_update = 0.0
        while True:
            await anyio.sleep(_REBASING_SECONDS)
            link = self.lifecycle.current_link
            if (link and link.alive) or self._pipeline.last_ending > last_update:
                last_update = time.monotonic()
                with suppress(AbandonedError, SandboxError, OSError):  # The next update tries again.
                    await anyio.to_thread.run_sync(rebaser.update)
                await anyio.sleep(10 * (time.monotonic() - last_update))  # It gets a tenth of a core at most.

    async def _keep_hiding(self, hidden: "HiddenFiles") -> None:
        """An agent is one long command, during which the person may make a secret file."""
        for turn in itertools.count():
            await anyio.sleep(_HIDING_SECONDS)
            link = self.lifecycle.current_link
            if link and link.alive:
                try:
                    await _hide(hidden, poll=turn % _TURNS_A_POLL == 0)
                except SandboxError as error:
                    link.fail(BackendError(str(error)))

    def prepare_to_close(self, failure: BaseException | None) -> None:
        self._failure = failure
        if view := self._place.view:
            view.is_given_up = failure is None and not self._presence.was_stopped

    def _tell_of_rescue(self, notice: str) -> None:
        self._journal.notify(notice)
        self._journal.warn(notice)
        if self._failure:
            self._failure.add_note(notice)

    @asynccontextmanager
    async def _twin(self) -> AsyncIterator[Any]:
        policy = self._setup.policy.replace(
            audit_log=None, container={"image": self.lifecycle.image}, kubernetes={"own_claim": None}
        )
        hooks = Hooks(None, None, None, False)
        twin = LocalEngine(replace(self._setup, policy=policy, hooks=hooks, membership=None, keep=None))
        async with AsyncExitStack() as stack:
            await twin._start(stack)
            yield twin._files

    async def _stop(self) -> None:
        journal = self._journal
        with anyio.CancelScope(shield=True):
            await self.lifecycle.close()
            with anyio.move_on_after(5):
                await self._jobs.stop_all()  # they are dead; this lets each take note
            for notice in journal.notices_since(journal.told):
                journal.warn(notice)
            journal.record_ending("stop", self._began)
            await journal.catch_up()

    @property
    def workspace(self) -> Workspace:
        return self._files.workspace

    @cached_property
    def files(self) -> "SandboxFiles":
        from .command_files import CommandFiles
        from .file_process import FileProcess

        return CommandFiles(
            FileProcess(self._place, self.lifecycle, self._tasks),
            self._loop,
            self.lifecycle.workdir,
            self.workspace,
            self.policy,
            self._journal.redactor,
            self._pipeline.blocking_operation,
            has_patterns=self._place.access is not None and self._place.access.rules.has_patterns,
        )

    @cached_property
    def shells(self) -> "Shells":
        from .local_shell import Shells

        return Shells(self._runner, self.lifecycle, self._pipeline, self._journal, self._tasks)

    @property
    def history(self) -> History:
        return self._files.history

    @property
    def jobs(self) -> list[Job]:
        return list(self._jobs.by_id.values())

    def set_env(self, env: Mapping[str, str]) -> None:
        self._runner.env = dict(env)

    async def call(self, name: str, arguments: object, on_update: OnUpdate | None, call_id: str | None) -> ToolResult:
        if self.lifecycle.is_closed:  # It was stopped from outside, and its owner may not know.
            return ToolResult.from_error(RequestError("The sandbox is closed. Open another.", code="closed"))
        return await super().call(name, arguments, on_update, call_id)

    @cached_property
    def _command_tools(self) -> "Shell":
        from .._tools.builtin.shell import Shell

        return Shell(self.policy, self.hints, self._runner, self._jobs, self._journal)

    async def _use_built_in(self, name: str, params: BaseModel, context: ToolContext) -> ToolResult:
        if name in COMMAND_TOOLS:
            return await self._command_tools.use(name, params, context)
        return await self._reach.use_tool(name, params)

    async def run(
        self, request: Request, stdin: Input, on_update: OnUpdate | None, on_output: OnOutput | None
    ) -> RunResult:
        async with self._pipeline.operation("run", request.audit_fields(), on_update=on_update) as operation:
            done = await self._runner.run(request, stdin, operation.updates, on_output)
            operation.ending.update(exit_code=done.exit_code, outcome="timeout" if done.timed_out else "ok")
            return done

    async def converse(
        self, request: Request, stdin: Input, on_output: OnOutput, resizes: AsyncIterable[tuple[int, int]] | None
    ) -> int:
        name, arguments = ("shell", {}) if request.command is None else ("run", request.audit_fields())
        ui = current_ui.get() or self._setup.ui

        async def sizes() -> AsyncIterator[tuple[int, int]]:
            """These are read once the program has started. Until then, its own approval can be asked for."""
            if getattr(ui, "shares_terminal", False):
                self._busy_uis.append(ui)
                ending.callback(self._busy_uis.remove, ui)
            if resizes:
                async for size in resizes:
                    yield size

        async with self._pipeline.operation(name, arguments) as operation, AsyncExitStack() as ending:
            code = operation.ending["exit_code"] = await self._runner.converse(request, stdin, on_output, sizes())
            return code

    async def start(self, request: Request) -> Job:
        async with self._pipeline.operation("start", request.audit_fields()) as operation:
            job = await self._jobs.start(request)
            operation.ending["job"] = job.id
            return job

    async def forward(self, port: int, host_port: int) -> Forward:
        async with self._pipeline.operation("forward", {"port": port}):
            self._require_loopback()
            return await open_forward(port, host_port, self, self._tasks)

    async def connect(self, port: int) -> ByteStream:
        async with self._pipeline.operation("connect", {"port": port}):
            self._require_loopback()
            return await self.dial(port)

    async def set_paused(self, is_paused: bool) -> None:
        async with self._pipeline.operation("pause" if is_paused else "resume", {}):
            if self._can.runs_commands:
                await self.lifecycle.set_paused(is_paused)

    async def dial(self, port: int) -> ByteStream:
        self.lifecycle.require_awake()
        return await connect_inside(self.lifecycle, port)

    def _require_loopback(self) -> None:
        if self.lifecycle.is_closed or not self._can.runs_commands:
            raise RequestError("The sandbox is closed, or runs no commands, so there is no server to reach.")
        if self._can.shares_hosts_view and self.policy.network == "none":
            raise DeniedError('Under Landlock, network = "none" leaves no loopback. Install bubblewrap, or use Docker.')

    async def warm_up(self) -> None:
        if self._can.runs_commands:
            await self.lifecycle.settle(await self.lifecycle.link())
        if self._place.plan.in_image:  # Any file operation starts the file server.
            await anyio.to_thread.run_sync(self.workspace.resolve, ".")

    async def set_network(self, destinations: Sequence[str]) -> None:
        allow_list = self._place.plan.allow_list
        if allow_list is None and destinations in ([], ()) and self._has_no_network():
            return  # Nothing can be reached already, which is all that an empty list asks for.
        if allow_list is None:
            raise RequestError(
                f'This sandbox was started with network = "{self.policy.network}", so it has no allow-list to change. '
                "Start it with a list, which may be empty: network = [], or --allow-host.",
                code="no_allow_list",
            )
        async with self._pipeline.operation("set_network", {"network": destinations}):
            await allow_list.replace(destinations)
            self.policy = self.policy.model_copy(update={"network": allow_list.entries})

    def _has_no_network(self) -> bool:
        return self.policy.network == "none"

    async def snapshot(self, label: str) -> "Snapshot":
        from .._views import snapshots

        async with self._pipeline.operation("snapshot", {"label": label}) as operation:
            commit = None
            if self._place.plan.in_image or self.policy.container.writable_root:
                await self.lifecycle.settle(await self.lifecycle.link())
                commit = self.lifecycle.commit
                if path := await self._secret_in_the_container():
                    raise snapshots.secret_found(path)
            saved = (
                label,
                self._setup.policy,
                self.lifecycle.workdir,
                self._place.access,
                self._secrets.values(),
                commit,
            )
            try:
                taken = await anyio.to_thread.run_sync(snapshots.take, *saved)
            except OSError as error:
                raise file_error(str(error.filename or "."), error.errno) from None
            operation.ending["snapshot"] = taken.id
            return taken

    async def _secret_in_the_container(self) -> str | None:
        from .in_image import InImageFiles, file_server

        secrets, filesystem = secrets_for_commands(self.policy, self._secrets), self.policy.filesystem
        arguments = {"secrets": list(secrets.values())}
        if isinstance(self._files, InImageFiles):
            await self._files.require_masks_in_place()
        if isinstance(self._files, InImageFiles) and (secrets or filesystem.hidden or filesystem.hidden_if_untracked):
            found = await self._files.request("find_secret", arguments)
        elif secrets:
            server = file_server(await self.lifecycle.link())
            try:
                found = await server.ask("find_secret", arguments, seconds=self.policy.max_timeout, grace=0)
            finally:
                server.kill("has done its work")
        else:
            found = None
        return str(found) if found else None

    def hints(self, result: RunResult) -> list[str]:
        if result.exit_code == 0 and not result.stderr:
            return []
        from .._commands.hints import hints  # Compiling its patterns would delay every run that goes well.

        return hints(result, self.policy, self._can, self._place.plan)

    async def _ask(self, command: str, reason: str) -> bool:
        try:
            if self._setup.approve:
                return await resolved(self._setup.approve(command, reason)) is True
            if getattr(current_ui.get(), "has_left", False):  # This task began in a request that has ended.
                current_ui.set(None)
            if (current_ui.get() or self._setup.ui) in self._busy_uis:
                return self._presence.is_reachable and await self._presence.questions.ask(command, reason)
            return await self._api.ui.confirm("Run this command?", f"{command}\n\n{reason}") is True
        except Exception as error:
            self._journal.warn(f"Asking for approval failed, which counts as a refusal: {error!r}")
            return False


async def _hide(hidden: "HiddenFiles", *, poll: bool = True) -> None:
    if hidden.may_have_news(poll=poll):
        try:
            await anyio.to_thread.run_sync(hidden.hide)
        except (SandboxError, OSError) as error:
            raise BackendError(
                f"A hidden file that has appeared on the host cannot be kept out of this view ({error}). "
                "Move it away, or set filesystem.overlay = false."
            ) from None
