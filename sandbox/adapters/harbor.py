"""The Harbor environment: `harbor run --env sandbox.adapters.harbor:SandboxEnvironment`.

Each trial gets a machine. Its policy is the user's, or else the preset `machine`, with the task's image, variables,
limits and network laid over it. A task's files are untrusted, so a task may narrow that policy but never widen it.

A score must not depend on the environment. So where Harbor's interface is silent, this does what its Docker environment
does: commands run in bash with no deadline of ours, both streams come back as `stdout`, and files are copied as root.
"""

import codecs
import math
import os
import tomllib
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

try:
    from harbor.environments.base import BaseEnvironment, ExecResult
    from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
    from harbor.environments.definition import require_agent_environment_definition, should_use_prebuilt_docker_image
    from harbor.environments.options import EnvironmentOptions
    from harbor.models.task.config import NetworkMode, NetworkPolicy
    from harbor.models.trial.config import ResourceMode
    from harbor.utils.env import embedded_env_var_templates, get_required_host_vars
except ImportError as error:
    raise ImportError(f"{error}. On Python 3.12 or later: pip install 'workspace-sandbox[harbor]'") from None

from pydantic import Field

from .. import PolicyError, Sandbox, SandboxPolicy

__all__ = ["SandboxEnvironment"]

# Agents read whole files through `exec`, which the usual limit of 1 MiB would cut.
_MAX_OUTPUT = "64MiB"
_MIB = 1 << 20
_ROOT = "0"  # By number, since an image may have no /etc/passwd.
# What Harbor gives the image's entrypoint to run.
_IDLE = ["sh", "-c", "sleep infinity"]
# How far below task.toml an environment's folder can lie, as steps/NAME/tests does.
_MAX_DEPTH_IN_TASK = 3


class _Options(EnvironmentOptions):
    policy: str | None = Field(default=None, description="A policy file that extends the preset `machine`")
    allow_env: str = Field(
        default="", description="Your variables that a task may read as ${NAME}, with commas between"
    )


class SandboxEnvironment(BaseEnvironment):
    """Runs a Harbor task in a machine. `--ek policy=FILE` names the policy on which the task's settings are laid."""

    options_model = _Options
    _box: Sandbox | None = None

    @staticmethod
    def type() -> str:
        return "workspace-sandbox"

    @classmethod
    def preflight(cls, kwargs: dict[str, Any] | None = None) -> None:
        """A mistake in the policy fails the job once, rather than each trial."""
        try:
            _base_policy(cls.parse_options(kwargs).policy)
        except PolicyError as error:
            raise SystemExit(str(error)) from None

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True, fractional_cpus=True)

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        # Addresses are left out, since a task could name those of the host and its neighbours.
        return EnvironmentCapabilities(
            disable_internet=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            dynamic_network_policy=True,
            docker_compose=True,
        )

    @property
    def box(self) -> Sandbox:
        """The trial's sandbox, for what Harbor has no call for, such as snapshots."""
        if self._box is None:
            raise RuntimeError("The environment has not started, or has stopped.")
        return self._box

    def _validate_definition(self) -> None:
        require_agent_environment_definition(self.environment_dir, docker_image=self.task_env_config.docker_image)
        if self._host_mounts or self.extra_docker_compose_paths:
            raise PolicyError(
                "This environment takes neither --mounts nor --extra-docker-compose. "
                "Grant paths in a policy, with --ek policy=FILE, and put services in the task's docker-compose.yaml."
            )

    async def start(self, force_build: bool) -> None:
        self._base = _base_policy(self.options.policy)
        self._require_variables_allowed()
        limits = self._task_limits()
        policy = self._base.replace(
            container=self._container(force_build, limits) | {"build_network": self._build_network()},
            limits=self._policy_limits(limits),
            network=self._first_network(),
            env=self._startup_env() | self._base.env,
            max_output_bytes=_MAX_OUTPUT,
        )
        box = Sandbox(None, policy, label=f"harbor {self.session_id}", on_progress=self.logger.debug)
        self._box = await box.open()
        await self._box.warm_up()
        await self._upload_environment_dir_after_start()
        await self.ensure_dirs(self._mount_targets(writable_only=True))

    async def stop(self, delete: bool) -> None:
        """A machine is never kept, whatever `delete` says. Its image stays, for the next trial."""
        if self._box is not None:
            await self._box.aclose()
            self._box = None

    async def stop_service(self, service: str) -> None:
        """Harbor wants the agent's processes out of the way while it reads the other services. Frozen, they are."""
        await self._service(service).pause()

    def _require_variables_allowed(self) -> None:
        """Harbor fills in a task's `${NAME}` from our own variables, and for most phases hands us only the result.

        So the task's settings are read here, before anything of it runs. A name that is not set gives nothing away.
        """
        if self._base.inherit_env:
            return
        named = set(_variables_named({"env": self.task_env_config.env}))
        for folder in self.environment_dir.absolute().parents[:_MAX_DEPTH_IN_TASK]:
            if (folder / "task.toml").is_file():
                named.update(_variables_named(tomllib.loads((folder / "task.toml").read_text())))
        allowed = {*self._base.env_allowlist, *(name.strip() for name in self.options.allow_env.split(","))}
        if refused := ",".join(sorted(name for name in named - allowed if name in os.environ)):
            raise PolicyError(
                f"The task reads your variables {refused}. If it may have their values, add --ek allow_env={refused}. "
                "Otherwise unset them."
            )

    def _container(self, force_build: bool, limits: dict[str, float]) -> dict[str, Any]:
        folder = self.environment_dir.resolve()
        image = self.task_env_config.docker_image
        is_prebuilt = should_use_prebuilt_docker_image(folder, docker_image=image, force_build=force_build)
        if not self._has_services:
            source = {"image": image} if is_prebuilt else {"dockerfile": folder / "Dockerfile"}
            return {**source, "command": _IDLE}

        # A task's Compose file holds only what it adds to Harbor's own service, and may refer to Harbor's variables.
        main: dict[str, Any] = {"command": _IDLE, "cpus": limits.get("cpus"), "mem_limit": limits.get("memory")}
        if is_prebuilt:
            main["image"] = image
        elif (folder / "Dockerfile").exists():
            main["build"] = "."
        variables = {
            "CONTEXT_DIR": str(folder),
            "MAIN_IMAGE_NAME": "main",
            "PREBUILT_IMAGE_NAME": image or "",
            "CPUS": str(limits.get("cpus", 0)),
            "MEMORY": str(limits.get("memory", 0)),
        }
        return {
            "compose": folder / "docker-compose.yaml",
            "service": "main",
            "service_defaults": {key: value for key, value in main.items() if value},
            "variables": self._startup_env() | variables,
        }

    @property
    def _has_services(self) -> bool:
        return bool((self.environment_dir / "docker-compose.yaml").exists())

    def _task_limits(self) -> dict[str, float]:
        memory_mb = self._resource_limit_value("memory", auto_mode=ResourceMode.LIMIT)
        storage_mb = self.task_env_config.storage_mb
        limits = {
            "cpus": self._resource_limit_value("cpu", auto_mode=ResourceMode.LIMIT),
            "memory": memory_mb and memory_mb * _MIB,
            "disk": storage_mb and storage_mb * _MIB,
        }
        return {name: amount for name, amount in limits.items() if amount}

    def _policy_limits(self, asked: dict[str, float]) -> dict[str, float]:
        """To give a task less than it asks for would change its score, so a user's lower limit refuses it."""
        limits = {}
        for name, amount in asked.items():
            most = self._base.limits.disk if name == "disk" else getattr(self._base.container_limits, name)
            if self.options.policy and most and amount > most:
                raise PolicyError(
                    f"The task asks for {_in_words(name, amount)}, and limits.{name} is {_in_words(name, most)}. "
                    f"Raise that in {self.options.policy}."
                )
            # A policy's limit holds for every service, while the task's processors and memory are those of `main`.
            is_shared = self._has_services and name != "disk"
            limits[name] = max(amount, most) if is_shared and most else amount
        return limits

    def _build_network(self) -> str:
        """As on Docker, a task's `network_mode` does not apply to its build. The user's policy does."""
        chosen = self._base.container.build_network
        if chosen == "auto" and self._base.network == "open":
            return "open"
        return chosen

    def _first_network(self) -> str | list[str]:
        phases = [self.network_policy, *self._phase_network_policies]
        modes = {phase.network_mode for phase in phases}
        if NetworkMode.PUBLIC in modes and self._base.network == "none":
            self.logger.warning('The task asks for the internet, and gets none: the policy has network = "none".')
        if modes == {NetworkMode.PUBLIC} and self._base.network == "open":
            return "open"
        # Only a list can change later. Every phase's is made now, so that a refusal comes before the agent's work.
        lists = [_allow_list(phase, self._base) for phase in phases]
        return lists[0] if any(lists) else "none"

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        wanted = _allow_list(network_policy, self._base)
        if wanted or self.box.policy.network != "none":
            await self.box.set_network(wanted)

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        cwd = cwd or self.task_env_config.workdir
        return await self._run(
            self.box, "bash", command, cwd, self._merge_env(env), timeout_sec, self._resolve_user(user)
        )

    async def service_exec(
        self,
        command: str,
        *,
        service: str | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        if self.is_main_service(service):
            return await self.exec(command, cwd, env, timeout_sec, user)
        # Another service's image may well lack bash.
        return await self._run(self._service(service), "sh", command, cwd, env, timeout_sec, user)

    def _service(self, name: str | None) -> Sandbox:
        return self.box if self.is_main_service(name) else self.box.service(str(name))

    async def _run(
        self,
        box: Sandbox,
        shell: str,
        command: str,
        cwd: str | None,
        env: dict[str, str] | None,
        seconds: int | None,
        user: str | int | None,
    ) -> ExecResult:
        if user == "root":
            user = _ROOT
        listener = self._output_callback()
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

        async def pass_on(stream: str, data: bytes) -> None:
            await listener(decoder.decode(data), "stdout")

        done = await box.run(
            [shell, "-c", f"exec 2>&1; {command}"],
            cwd=cwd,
            env=env,
            user=None if user is None else str(user),
            timeout=seconds or math.inf,
            on_output=pass_on if listener else None,
        )
        for notice in done.notices:
            self.logger.warning("%s", notice)
        if done.timed_out:
            raise RuntimeError(f"Command timed out after {seconds} seconds")
        # A shell that cannot parse the first line complains before it has joined the streams.
        output = done.stdout + done.stderr
        return ExecResult(stdout=output or None, return_code=done.exit_code)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        await self.box.upload(source_path, target_path, user=_ROOT)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self.box.upload(source_dir, target_dir, user=_ROOT)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self.box.download(source_path, target_path, user=_ROOT)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.service_download_dir(source_dir, target_dir)

    async def service_download_file(
        self, source_path: str, target_path: Path | str, *, service: str | None = None
    ) -> None:
        await self._service(service).download(source_path, target_path, user=_ROOT)

    async def service_download_dir(
        self, source_dir: str, target_dir: Path | str, *, service: str | None = None
    ) -> None:
        # Harbor asks for the logs even if the start has failed, and a second error would hide the first.
        if self._box is not None:
            await self._service(service).download(source_dir, target_dir, user=_ROOT)


def _in_words(limit: str, amount: float) -> str:
    return f"{amount:g} cores" if limit == "cpus" else f"{amount / _MIB:,.0f} MiB"


def _variables_named(settings: object, table: str = "") -> Iterator[str]:
    """Those that Harbor looks up on the host: in every `env` table, and in the headers for an MCP server."""
    if isinstance(settings, dict):
        for key, value in settings.items():
            if not isinstance(value, str):
                yield from _variables_named(value, key)
            elif table == "env":
                yield from (name for name, _ in get_required_host_vars({key: value}))
            elif table == "headers":
                yield from (name for name, _ in embedded_env_var_templates(value))
    elif isinstance(settings, list):
        for each in settings:
            yield from _variables_named(each)


def _base_policy(name: str | None) -> SandboxPolicy:
    if name is None:
        return SandboxPolicy(extends="machine", network="open")
    policy = SandboxPolicy.find(name)
    if not policy.container.machine:
        raise PolicyError(f'{name}: tasks need a whole machine, or their scores change. Add extends = "machine".')
    return policy


def _allow_list(asked: NetworkPolicy, base: SandboxPolicy) -> list[str]:
    """What one phase may reach. The base policy's network is the most that a task can have."""
    if asked.network_mode == NetworkMode.NO_NETWORK:
        return []
    most = {"none": [], "open": ["*"]}[base.network] if isinstance(base.network, str) else list(base.network)
    if asked.network_mode == NetworkMode.PUBLIC:
        return most
    # On our list `localhost` is the host's. The task means its own, which needs no entry.
    hosts = [host for host in asked.allowed_hosts if host != "localhost"]
    for host in hosts:
        if not any(fnmatchcase(host, entry.lower()) for entry in most):
            raise PolicyError(f"The task needs {host!r}, which the policy does not allow. Add it to `network` there.")
    return hosts
