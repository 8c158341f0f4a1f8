"""Opening the services of a Compose file, each as a sandbox of its own. `_backends/compose` has the theory."""

import os
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import anyio
import anyio.to_thread

from .._backends.building.builder import Surroundings, built_image
from .._backends.choice import choose_here
from .._backends.compose.membership import ServiceContainer
from .._backends.compose.model import HealthCheck
from .._backends.compose.policies import policy_for
from .._backends.compose.project import Project, Service, read_project
from .._backends.compose.resources import Resources
from .._backends.docker.backend import BUILD_GAP
from .._backends.docker.container import has_own_kernel
from .._backends.docker.engine import connect
from .._backends.docker.images import find_or_pull
from .._base.concurrency import entered_in_a_thread, owned_tasks
from .._base.errors import BackendError, PolicyError, SandboxError
from .._base.text import printable
from .._commands.runner import Request
from .._policy.allow_list import AllowList
from .._policy.model import SandboxPolicy, builds_with_network
from .._workspace.rules import PathRules
from .building import in_a_thread, surroundings_of
from .interface import Setup
from .local import LocalEngine

if TYPE_CHECKING:
    from .._views.snapshots import Snapshot

# Docker's defaults for a health check.
_CHECK_SECONDS = 30.0
_CHECK_RETRIES = 3
_POLL_SECONDS = 0.05
_LONGEST_PAUSE = (
    2.0  # Between checks. They come sooner than the file asks, so that a start takes no longer than it must.
)
_MAX_SHOWN = 500
_NEIGHBOURS_GAP = "commands reach every port of the services on their networks, and through those all that they reach"


class _Image(NamedTuple):
    name: str
    health_check: dict[str, Any]  # The image's own.


class ServiceEngine(LocalEngine):
    services: "Mapping[str, ServiceEngine]"  # All of the project's, this one included.

    async def snapshot(self, label: str) -> "Snapshot":
        raise PolicyError("A snapshot cannot hold the services of container.compose. Download the files instead.")

    def _has_no_network(self) -> bool:
        return all(engine.policy.network == "none" for engine in self.services.values())

    async def wait_until_healthy(self, check: HealthCheck) -> str | None:
        """Returns why it is not, once Docker would have given up too."""
        kind, *words = check.test
        request = Request(["/bin/sh", "-c", *words] if kind == "CMD-SHELL" else words, timeout=check.timeout)
        began = anyio.current_time()
        deadline = began + min(check.start_period + check.interval * check.retries, self.policy.max_timeout)
        while True:
            is_last = anyio.current_time() >= deadline
            done = await self._runner.run(request, None, None, None)
            if done.exit_code == 0:
                return None
            if problem := self._failure_of_command():
                return problem
            if is_last:
                output = printable((done.stdout + done.stderr).strip()[-_MAX_SHOWN:])
                return f"its health check still fails after {deadline - began:.0f} s. {output}"
            waited = anyio.current_time() - began
            await anyio.sleep(min(_POLL_SECONDS + waited / 4, _LONGEST_PAUSE))

    async def wait_until_completed(self) -> str | None:
        """Returns why its command has not succeeded, if it has not."""
        entrypoint = self.lifecycle.entrypoint
        with anyio.move_on_after(self.policy.max_timeout) as waiting:
            while entrypoint and entrypoint.exit_code is None and self.lifecycle.current_link:
                await anyio.sleep(_POLL_SECONDS)
        if waiting.cancelled_caught or (entrypoint and entrypoint.exit_code is None):
            return f"its command has not ended within max_timeout, {self.policy.max_timeout:g} s."
        return self._failure_of_command()

    def _failure_of_command(self) -> str | None:
        entrypoint = self.lifecycle.entrypoint
        if entrypoint and entrypoint.exit_code:
            return f"its command ended with exit code {entrypoint.exit_code}. {entrypoint.output}"
        return None


@asynccontextmanager
async def opened_services(setup: Setup) -> AsyncIterator[ServiceEngine]:
    """Yields the engine of the service that runs commands, once all are up and healthy."""
    policy = setup.policy
    if setup.keep:
        raise PolicyError("The services of container.compose end with their owner. Leave out keep_as.")
    # This refuses a backend that has no services, before anything is read.
    await anyio.to_thread.run_sync(choose_here, policy.model_copy(update={"allow_bash": True}), 0)
    workspace = os.path.realpath(setup.directory) if setup.directory else None
    surroundings = surroundings_of(policy, workspace, PathRules(policy.filesystem), setup.on_progress)
    project = await anyio.to_thread.run_sync(read_project, policy, workspace, surroundings.is_hidden)
    policies = {name: policy_for(service, project, policy, workspace) for name, service in project.services.items()}
    if len(project.services) > 1:
        await anyio.to_thread.run_sync(_require_hosts_kernel, policy)
    images = await in_a_thread(partial(_find_images, project, surroundings), surroundings)

    async with AsyncExitStack() as stack:
        resources = Resources(project, surroundings.is_hidden)
        await entered_in_a_thread(stack, resources.made({name: image.name for name, image in images.items()}))
        allow_list = AllowList(policy.network) if isinstance(policy.network, tuple) else None
        engines: dict[str, ServiceEngine] = {}
        for name, service in project.services.items():
            membership = ServiceContainer(resources, service, allow_list)
            own_setup = _setup_for(service, project, setup, policies[name], images[name])
            engines[name] = ServiceEngine(replace(own_setup, membership=membership))
            engines[name].services = engines
        async with _Starter(project, engines, images).opened() as main:
            _tell_of_project(main, project, policy)
            yield main


def _require_hosts_kernel(policy: SandboxPolicy) -> None:
    """A runtime with a network stack of its own may ignore the settings that keep a service from the host."""
    if has_own_kernel(connect(), policy):
        raise PolicyError(
            "Several services of container.compose need the engine's usual runtime. Set container.runtime to that.",
            code="unenforceable_policy",
        )


def _find_images(project: Project, surroundings: Surroundings) -> dict[str, _Image]:
    api = connect().api
    services = project.services.values()
    built = {each.name: built_image(each.recipe, surroundings) for each in services if each.recipe}
    # Compose would tag a built image with the service's `image`, by which another service may name it.
    by_tag = {project.services[name].keys.image: image for name, image in built.items()}
    images = {}
    for service in services:
        name = built.get(service.name) or by_tag.get(service.keys.image) or service.keys.image
        remedy = f"Check services.{service.name}.image in {project.path}, or fetch it with `docker pull`."
        details = find_or_pull(api, name, surroundings.report, remedy)
        images[service.name] = _Image(details["Id"], (details.get("Config") or {}).get("Healthcheck") or {})
    return images


def _setup_for(service: Service, project: Project, setup: Setup, policy: SandboxPolicy, image: _Image) -> Setup:
    policy = policy.model_copy(update={"container": policy.container.model_copy(update={"image": image.name})})
    if service.name == project.main:
        return replace(setup, policy=policy)
    return Setup(
        directory=None,
        policy=policy,
        tools=[],
        tool_paths=[],
        discover=False,
        only_tools=None,
        hooks=setup.hooks,
        approve=None,
        on_progress=setup.on_progress,
        session=setup.session,
        name=f"{setup.name}.{service.name}"[:64] if setup.name else None,
        label=f"service {service.name}",
        joinable=setup.joinable,
    )


def _tell_of_project(main: ServiceEngine, project: Project, policy: SandboxPolicy) -> None:
    gaps = [_NEIGHBOURS_GAP] if len(project.services) > 1 else []
    if builds_with_network(policy) and any(each.recipe for each in project.services.values()):
        gaps.append(BUILD_GAP)
    main.enforcement = main.enforcement.model_copy(update={"not_enforced": (*main.enforcement.not_enforced, *gaps)})
    if project.unset:
        names = ", ".join(sorted(project.unset))
        # It is for the person, so it is no notice, which the model would be told.
        main._journal.warn(f"{project.path} refers to {names}, taken as empty. Give values in container.variables.")


def _health_check(service: Service, image: _Image) -> HealthCheck | None:
    """What the file leaves out is the image's, or else Docker's default."""
    given, own = service.keys.healthcheck, image.health_check
    test = given.test or own.get("Test") or ["NONE"]
    if given.disable or test[0] == "NONE":
        return None
    if test[0] not in ("CMD", "CMD-SHELL") or len(test) < 2:
        raise PolicyError(f'services.{service.name}.healthcheck.test: write ["CMD", PROGRAM, …], or one string.')
    settings = {
        "test": test,
        "interval": given.interval or own.get("Interval", 0) / 1e9 or _CHECK_SECONDS,
        "timeout": given.timeout or own.get("Timeout", 0) / 1e9 or _CHECK_SECONDS,
        "start_period": given.start_period or own.get("StartPeriod", 0) / 1e9,
        "retries": given.retries or own.get("Retries") or _CHECK_RETRIES,
    }
    return given.model_copy(update=settings)


class _Starter:
    """Starts each service as soon as those that it depends on are far enough."""

    def __init__(self, project: Project, engines: dict[str, ServiceEngine], images: dict[str, _Image]) -> None:
        self._project = project
        self._engines = engines
        self._checks = {name: _health_check(each, images[name]) for name, each in project.services.items()}
        self._started = {name: anyio.Event() for name in engines}
        self._ready = {name: anyio.Event() for name in engines}  # It is healthy, or has completed if it must.
        self._must_complete = set()
        for service in project.services.values():
            for name, dependency in service.dependencies.items():
                if dependency.condition == "service_completed_successfully":
                    self._must_complete.add(name)
                elif dependency.condition == "service_healthy" and self._checks[name] is None:
                    raise PolicyError(f"{service.name} waits for {name} to be healthy, which has no healthcheck.")

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[ServiceEngine]:
        main = self._project.main
        failures: list[SandboxError] = []

        async def hold(name: str) -> None:
            """A sandbox must be left by the task that entered it."""
            try:
                async with self._service(name):
                    await anyio.sleep_forever()
            except SandboxError as error:
                failures.append(error)
                tasks.cancel_scope.cancel()

        async with owned_tasks() as tasks:
            for name in self._engines:
                if name != main:
                    tasks.start_soon(hold, name)
            async with self._service(main):
                for ready in self._ready.values():
                    await ready.wait()
                yield self._engines[main]
        if failures:
            raise failures[0]

    @asynccontextmanager
    async def _service(self, name: str) -> AsyncIterator[None]:
        for other, dependency in self._project.services[name].dependencies.items():
            stage = self._started if dependency.condition == "service_started" else self._ready
            await stage[other].wait()
        engine = self._engines[name]
        async with engine.opened():
            await engine.lifecycle.settle(await engine.lifecycle.link())
            self._started[name].set()
            problem = None
            if name in self._must_complete:
                problem = await engine.wait_until_completed()
            elif check := self._checks[name]:
                problem = await engine.wait_until_healthy(check)
            if problem:
                raise BackendError(f"The service {name} did not come up: {problem.strip()}", code="service_failed")
            self._ready[name].set()
            yield
