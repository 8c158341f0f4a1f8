"""Runs the builds of templates, in the background.

A build is untrusted. It gets an ordinary sandbox of its tenant's, which counts against that tenant's quota and has the
network and limits of the policy that it starts from. The engine's own builder is never used. When the last step has
run, the disk is kept as a snapshot, and the sandbox is deleted.
"""

import time
from contextlib import suppress
from typing import Annotated, Literal

import anyio
from anyio.abc import TaskGroup
from pydantic import Field

from ... import SandboxError
from ..._base.concurrency import owned_tasks
from ..._base.text import printable
from ..fleet import Fleet
from ..hosted import Hosted
from ..problems import Refusal, as_refusal, invalid, log, shutting_down
from ..shaping import ceiling
from ..snapshots import remove
from ..store.templates import Build, Line
from .defaults import change_defaults
from .origins import Origin, run_start_command, take_snapshot
from .steps import Step, Steps
from .wire import Options, Text

_LONGEST_SECONDS = 3600
_MAX_STEPS = 256
_MAX_LOG_LINES = 2000
_MAX_LINE = 300
_MAX_FAILURE = 2000
_SAVE_SECONDS = 0.5
_SIGN_OF_LIFE_SECONDS = 10
Command = Annotated[Text, Field(max_length=16 << 10)] | None


class Recipe(Options):
    from_image: Annotated[str | None, Field(max_length=300)] = None
    from_template: Annotated[str | None, Field(max_length=300)] = None
    steps: Annotated[list[Step], Field(max_length=_MAX_STEPS, fail_fast=True)] = Field(default_factory=list)
    start_cmd: Command = None
    ready_cmd: Command = None
    force: bool = False


class Builds:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._tasks: TaskGroup | None = None
        self._ended = anyio.Event()

    async def run(self) -> None:
        try:
            async with anyio.create_task_group() as self._tasks:
                await anyio.sleep_forever()
        finally:
            self._ended.set()

    def start(self, build: Build, origin: Origin, recipe: Recipe) -> None:
        if self._tasks is None:
            raise shutting_down()
        self._tasks.start_soon(_Building(self._fleet, build, origin, recipe).run)

    async def finish(self) -> None:
        """Fail those that run, while this replica can still delete their sandboxes."""
        tasks, self._tasks = self._tasks, None
        if tasks:
            tasks.cancel_scope.cancel()
            await self._ended.wait()


async def remove_snapshots(fleet: Fleet, tenant: str, snapshot_ids: list[str]) -> None:
    for each in snapshot_ids:
        with suppress(Refusal):  # The tenant may have deleted it under /v1.
            await remove(fleet, tenant, each)


class _Building:
    def __init__(self, fleet: Fleet, build: Build, origin: Origin, recipe: Recipe) -> None:
        self._fleet = fleet
        self._build = build
        self._origin = origin
        self._recipe = recipe
        self._step = "base"  # The SDKs know "base", the number of each step, and "finalize".
        self._hosted: Hosted | None = None
        self._snapshot: str | None = None

    async def run(self) -> None:
        failure: str | None = "The server stopped during the build. Build again."
        try:
            async with owned_tasks() as tasks:
                tasks.start_soon(self._keep_saving)
                await self._make()
            failure = None
        except (SandboxError, Refusal) as error:
            failure = as_refusal(error).detail
        except Exception:
            log.exception("build failed")
            failure = "The server failed. Its log has the cause."
        finally:
            with anyio.CancelScope(shield=True):
                await self._finish(failure)

    async def _make(self) -> None:
        fleet, build, origin, recipe = self._fleet, self._build, self._origin, self._recipe
        most = ceiling(fleet.settings.policies[origin.policy], fleet.settings)
        self._hosted = hosted = await fleet.create(
            build.tenant,
            origin.policy,
            min(_LONGEST_SECONDS, fleet.settings.limits.lifetime),
            origin.fill,
            stays_open=True,
            env=origin.env,
            metadata={"template_build": build.id},
            cpus=self._within("processors", build.cpus, most.cpus),
            memory=self._within("bytes of memory", build.memory, most.memory),
            of_fronts=origin.defaults.model_copy(update={"template": build.name}).as_details(),
        )
        if not hosted.record.details.is_machine:
            raise invalid("A template needs a sandbox that is a whole machine, and this policy or backend gives none.")
        steps = Steps(fleet, build, hosted, self._say)
        for number, step in enumerate(recipe.steps, 1):
            self._step = str(number)
            self._note("info", f"[{number}/{len(recipe.steps)}] {step.shown()}"[:_MAX_LINE])
            await steps.take(step)
        self._step = "finalize"
        if recipe.start_cmd or recipe.ready_cmd:
            await change_defaults(hosted, start=recipe.start_cmd or origin.defaults.start, ready=recipe.ready_cmd)
        self._note("info", "Saving the disk.")
        self._snapshot = (await take_snapshot(fleet, hosted, build.name, is_template=True)).id
        # This only tries the command. It comes last, so that no lock file or mark of readiness is saved.
        await run_start_command(hosted)

    def _within(self, unit: str, wanted: float | None, most: float | None) -> float | None:
        """Some SDKs send a size although their user chose none. So one that is too large is no error."""
        if wanted is None or (most is not None and wanted <= most):
            return wanted
        given = "the policy's" if most is None else f"{most:,.10g}"
        self._note("warn", f"The operator does not allow {wanted:,.10g} {unit}. The template has {given}.")
        return most

    def _say(self, output: str) -> None:
        for line in output.splitlines():
            if len(self._build.log) >= _MAX_LOG_LINES:
                return
            self._note("info", line[:_MAX_LINE])
            if len(self._build.log) == _MAX_LOG_LINES:
                self._note("warn", "The log is full. Further output is left out.")

    def _note(self, level: Literal["info", "warn", "error"], message: str) -> None:
        """The SDKs print it on a terminal."""
        text = printable(message).encode(errors="replace").decode()
        self._build.log.append(Line(time=time.time(), level=level, message=text, step=self._step))

    async def _keep_saving(self) -> None:
        """It raises if the template has been deleted, which ends the build."""
        records, build, saved_lines = self._fleet.records, self._build, 0
        while True:
            await anyio.sleep(_SAVE_SECONDS)
            if len(build.log) > saved_lines or time.time() > build.heard + _SIGN_OF_LIFE_SECONDS:
                build.heard, saved_lines = time.time(), len(build.log)
                with suppress(SandboxError):  # The database may be back before the build ends.
                    await records.run(records.templates.save, build.model_copy(update={"log": list(build.log)}))

    async def _finish(self, failure: str | None) -> None:
        fleet, build = self._fleet, self._build
        if self._hosted:
            with suppress(SandboxError, Refusal):  # It then expires.
                await fleet.delete(self._hosted)
        if failure is None:
            build.status, build.snapshot = "ready", self._snapshot
        else:
            build.status = "error"
            self._note("error", failure[:_MAX_FAILURE])
        unused = [self._snapshot] if self._snapshot else []
        with suppress(SandboxError):  # To its client, the build then falls silent, and so has failed.
            with suppress(Refusal):  # The template was deleted meanwhile.
                replaced = await fleet.records.run(fleet.records.templates.finish, build)
                if failure is None:
                    unused = replaced
            await remove_snapshots(fleet, build.tenant, unused)
