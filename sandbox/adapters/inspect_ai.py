"""The Inspect AI sandbox provider `workspace-sandbox`: one sandbox for each sample, or one for each of its services.

Files are read and written through `Sandbox.files`, so a path means what it means inside.
"""

import errno
import os
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

try:
    from inspect_ai import Task
    from inspect_ai.dataset import Sample
    from inspect_ai.util import (
        ComposeConfig,
        ExecResult,
        OutputLimitExceededError,
        SandboxConnection,
        SandboxEnvironment,
        SandboxEnvironmentConfigType,
        SandboxEnvironmentLimits,
        SandboxEnvironmentSpec,
        SandboxTimeoutError,
        SandboxUnavailableError,
        SandboxUserUnsupportedError,
        is_dockerfile,
        sandboxenv,
    )
except ImportError as error:
    raise ImportError(f"{error}. Install the extra: pip install 'workspace-sandbox[inspect]'") from None

import inspect
import json
import logging
import pwd
import shlex
import sys
import tempfile
from pathlib import Path

import anyio.to_thread
import yaml  # type: ignore[import-untyped]

from .. import (
    BackendError,
    DeniedError,
    FileError,
    PolicyError,
    Sandbox,
    SandboxError,
    SandboxPolicy,
    forget_workspace,
    remove_workspace,
)
from .._base.concurrency import shielded_in_a_thread

if TYPE_CHECKING:
    from .. import SandboxFiles

__all__ = ["WorkspaceSandboxEnvironment"]

# Inspect looks for these beside a task that names no config. They are those of its Docker provider, in its order.
_CONFIG_FILES = ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml", "Dockerfile"]
_USER_ERRORS = ("no_such_user", "cannot_change_user")
# A task that names one of these providers expects the host's tools.
_PROVIDERS_WITHOUT_IMAGE = ("workspace-sandbox", "local")
_NAME_A_CONFIG = "Name a Dockerfile, a Compose file or a policy: --sandbox workspace-sandbox:FILE."
_T = TypeVar("_T")


@sandboxenv(name="workspace-sandbox")
class WorkspaceSandboxEnvironment(SandboxEnvironment):
    """Its config is a Dockerfile, a Compose file, a preset's name, a policy file or a `SandboxPolicy`.

    With none it is `SANDBOX_POLICY`, or the default. The config `snapshot:ID` makes forks. The workspace is empty,
    unless the sandbox is a machine or `container.workdir` names one of the image's.
    """

    def __init__(self, box: Sandbox, scratch: str | None = None, name: str | None = None) -> None:
        super().__init__()
        self._box = box
        self._scratch = scratch
        self._name = name

    @property
    def box(self) -> Sandbox:
        """The sample's sandbox, for what Inspect has no call for, such as checkpoints."""
        return self._box

    @classmethod
    def config_files(cls) -> list[str]:
        return list(_CONFIG_FILES)

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> SandboxPolicy:
        return SandboxPolicy().replace(**config)

    @classmethod
    def default_concurrency(cls) -> int:
        return 2 * (os.cpu_count() or 1)

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        # A mistake fails the task once, rather than each sample.
        if snapshot := _snapshot(config):
            Sandbox.from_snapshot(snapshot)
        elif not isinstance(config, ComposeConfig):
            _policy(config, {})

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        name = f"inspect-{os.urandom(4).hex()}"
        config = config or _config_for(_declared_sandboxes())
        if snapshot := _snapshot(config):
            return cls._environments(await Sandbox.from_snapshot(snapshot, name=name).open(), None, name)
        if isinstance(config, ComposeConfig):
            with tempfile.TemporaryDirectory(prefix="sandbox-compose-") as folder:
                return cls._environments(await Sandbox(None, _written(config, folder), name=name).open(), None, name)
        policy = _policy(config, metadata)
        if policy.container.workdir or policy.container.machine or is_dockerfile(config):
            return cls._environments(await Sandbox(None, policy, name=name).open(), None, name)

        scratch = tempfile.mkdtemp(prefix="sandbox-sample-")
        workspace = os.path.join(scratch, "workspace")
        try:
            os.mkdir(workspace)
            if policy.container.user is not None:
                os.chmod(workspace, 0o777)  # for the container's users; its parent keeps the host's out
            return cls._environments(await Sandbox(workspace, policy, name=name).open(), scratch, name)
        except BaseException:
            os.rmdir(workspace)
            os.rmdir(scratch)
            raise

    @classmethod
    def _environments(cls, box: Sandbox, scratch: str | None, name: str) -> dict[str, SandboxEnvironment]:
        """Inspect takes the first for the default."""
        main, *others = box.services or ["default"]
        environments: dict[str, SandboxEnvironment] = {main: cls(box, scratch, name)}
        for service in others:
            environments[service] = cls(box.service(service), None, f"{name}.{service}")
        return environments

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            await _discard(environment.as_type(cls).box, environment.as_type(cls)._scratch)

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        if self._name is None:
            raise ConnectionError("This sandbox has no name by which another terminal could join it.")
        command = [sys.executable, "-P", "-m", "sandbox", "shell", "--id", self._name]
        if (
            user is not None
            and (await self.exec(["id", "-u"])).stdout != (await self.exec(["id", "-u"], user=user)).stdout
        ):
            raise SandboxUserUnsupportedError(f"A terminal joins as the default user. Set container.user = {user!r}.")
        return SandboxConnection(type="workspace-sandbox", command=shlex.join(command))

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        limits = SandboxEnvironmentLimits
        limit = (limits.MAX_EXEC_OUTPUT_SIZE, limits.MAX_EXEC_OUTPUT_SIZE_STR)
        code, stdout, stderr = await self._run(cmd, input, cwd, env or {}, user, timeout, limit)
        if code == 126 and stderr.endswith(f"{cmd[0]}: Permission denied\n"):
            raise PermissionError(errno.EACCES, "Permission denied", cmd[0])
        return ExecResult(code == 0, code, stdout.decode(errors="replace"), stderr)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...
    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...
    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        limits = SandboxEnvironmentLimits
        limit = limits.MAX_READ_FILE_SIZE
        try:
            data = await self._on_file(file, user, lambda files: files.read_bytes(file, limit=limit))
        except OSError as error:
            if error.errno == errno.EFBIG:
                raise OutputLimitExceededError(limits.MAX_READ_FILE_SIZE_STR, None) from error
            raise
        return data.decode() if text else data

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        data = contents.encode() if isinstance(contents, str) else contents
        await self._on_file(file, user, lambda files: files.write_bytes(file, data))

    async def _on_file(self, file: str, user: str | None, work: "Callable[[SandboxFiles], _T]") -> _T:
        """Our errors become those that Inspect expects."""
        files = self.box.files if user is None else self.box.files.as_user(user)
        try:
            return await anyio.to_thread.run_sync(work, files)
        except FileError as error:
            number = errno.EACCES if error.errno == errno.EROFS else error.errno
            raise OSError(number, os.strerror(number), file) from error
        except BackendError as error:
            raise SandboxUnavailableError(str(error)) from error
        except SandboxError as error:
            if error.code in _USER_ERRORS:
                raise SandboxUserUnsupportedError(str(error)) from error
            number = errno.EACCES if isinstance(error, DeniedError) else errno.EINVAL
            raise OSError(number, str(error), file) from error

    async def _run(
        self,
        argv: list[str],
        data: str | bytes | None,
        cwd: str | None,
        env: dict[str, str],
        user: str | None,
        timeout: int | None,
        limit: tuple[int, str],
    ) -> tuple[int, bytes, str]:
        output: dict[str, bytearray] = {"stdout": bytearray(), "stderr": bytearray()}

        def so_far() -> str:
            return b"".join(each[: 1 << 16] for each in output.values()).decode(errors="replace")

        async def gather(stream: str, more: bytes) -> None:
            output[stream] += more
            if len(output[stream]) > limit[0]:
                raise OutputLimitExceededError(limit[1], so_far())

        try:
            if cwd is not None and not await anyio.to_thread.run_sync(self._holds, cwd):
                if self.box.policy.commands != SandboxPolicy().commands:
                    raise DeniedError("Under [commands] rules, commands start in the workspace.")
                argv = ["/bin/sh", "-c", 'cd -- "$1" && shift && exec "$@"', "sh", cwd, *argv]
                cwd = None
            if user is not None and await self._is_the_only_user(user):
                user = None
            stdin = None if data is None else _streamed(data)
            done = await self.box.run(argv, stdin=stdin, cwd=cwd, env=env, timeout=timeout, user=user, on_output=gather)
        except SandboxError as error:
            if error.code in _USER_ERRORS:
                raise SandboxUserUnsupportedError(str(error)) from error
            if isinstance(error, DeniedError):
                raise PermissionError(errno.EACCES, str(error)) from error
            if isinstance(error, BackendError):
                raise SandboxUnavailableError(str(error)) from error
            raise
        if done.timed_out:
            seconds = timeout or self.box.policy.bash_timeout
            raise SandboxTimeoutError(f"The command was killed after {seconds:g} seconds.", so_far(), reason="command")
        stderr = output["stderr"].decode(errors="replace")
        return done.exit_code, bytes(output["stdout"]), stderr + "".join(f"[{each}]\n" for each in done.notices)

    async def _is_the_only_user(self, user: str) -> bool:
        """With no image no user can be named, not even the one that commands run as."""
        if self.box.enforcement.backend != "local" or self.box.policy.container.image:
            return False
        with suppress(KeyError):
            return user == str(os.getuid()) or pwd.getpwnam(user).pw_uid == os.getuid()
        return False

    def _holds(self, directory: str) -> bool:
        with suppress(DeniedError, FileError):
            return self.box.workspace.stat(directory).kind == "directory"
        return False


def _declared_sandboxes() -> list[SandboxEnvironmentSpec]:
    """What the task and the sample asked for, before `--sandbox` overrode it.

    Inspect does not tell a provider that, so they are taken from the calls of Inspect's that led here.
    """
    callers = []
    frame = inspect.currentframe()
    while frame:
        if frame.f_globals.get("__name__", "").startswith("inspect_ai._eval."):
            callers.append(frame)
        frame = frame.f_back
    if not callers:
        return []  # A program uses the provider with no task.
    for caller in callers:
        task, sample = caller.f_locals.get("task"), caller.f_locals.get("sample")
        if isinstance(task, Task) and isinstance(sample, Sample):
            return [each for each in (task.sandbox, sample.sandbox) if each]
    raise PolicyError(f"This release of Inspect does not show whether the task wants a container. {_NAME_A_CONFIG}")


def _config_for(declared: list[SandboxEnvironmentSpec]) -> SandboxEnvironmentConfigType | None:
    """For a sample that was given no config. On the host's tools, a task that wants a container would score wrongly."""
    foreign = [each for each in declared if each.type not in _PROVIDERS_WITHOUT_IMAGE]
    if not foreign:
        return None
    policy = _policy_for_docker_tasks()
    if policy.container.image or policy.container.dockerfile or policy.container.compose:
        return policy
    for each in foreign:
        if each.type != "docker" or each.config is not None:
            raise PolicyError(
                f"The task was written for the sandbox {each.type!r}, and Inspect has not passed its settings on. "
                f"{_NAME_A_CONFIG}"
            )
    return _default_docker_config()


def _default_docker_config() -> ComposeConfig:
    """What Inspect's Docker provider runs for a task that has no files of its own. Its image changes with releases."""
    try:
        from inspect_ai.util._sandbox.docker.config import COMPOSE_GENERIC_YAML
    except ImportError:
        raise PolicyError(f"The default image of this release of Inspect is not known. {_NAME_A_CONFIG}") from None
    return ComposeConfig.model_validate(yaml.safe_load(COMPOSE_GENERIC_YAML))


def _snapshot(config: SandboxEnvironmentConfigType | None) -> str | None:
    if isinstance(config, str) and config.startswith("snapshot:"):
        return config.removeprefix("snapshot:")
    return None


def _policy(config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]) -> SandboxPolicy:
    if isinstance(config, str) and config.lower().endswith((".yaml", ".yml")):
        variables = {f"SAMPLE_METADATA_{key.replace(' ', '_').upper()}": str(value) for key, value in metadata.items()}
        return _compose_policy(config, _package_around(config), variables)
    if is_dockerfile(config):
        return _policy_for_docker_tasks().replace(container={"dockerfile": config})
    config = config or os.environ.get("SANDBOX_POLICY") or SandboxPolicy()
    if not isinstance(config, str | SandboxPolicy):
        raise PolicyError(f"The config is a {type(config).__name__}. Give a preset, a policy file or a SandboxPolicy.")
    return SandboxPolicy.find(config) if isinstance(config, str) else config


def _compose_policy(file: str, context: str | None, variables: dict[str, str]) -> SandboxPolicy:
    return _policy_for_docker_tasks().replace(container={"compose": file, "context": context, "variables": variables})


def _policy_for_docker_tasks() -> SandboxPolicy:
    if named := os.environ.get("SANDBOX_POLICY"):
        return SandboxPolicy.find(named)
    # A task is Python that runs on the host, so its build may have the network, as with Inspect's Docker provider.
    return SandboxPolicy(extends="machine", container={"build_network": "open"})


def _package_around(file: str) -> str | None:
    """The tasks of one Python package share Dockerfiles and services, so a Compose file may read all of it."""
    packages = [folder for folder in Path(file).absolute().parents if (folder / "__init__.py").is_file()]
    return str(packages[-1]) if packages else None


def _written(config: ComposeConfig, folder: str) -> SandboxPolicy:
    """The task's own code made this config, so any path of the host that it names may be copied in."""
    file = Path(folder, "compose.yaml")
    file.write_text(json.dumps(config.model_dump(mode="json", by_alias=True, exclude_none=True), ensure_ascii=False))
    return _compose_policy(str(file), "/", {})


async def _streamed(data: str | bytes) -> AsyncIterator[bytes]:
    """A stream has no limit on its size."""
    yield data.encode() if isinstance(data, str) else data


async def _discard(box: Sandbox, scratch: str | None) -> None:
    try:
        await box.aclose()
    finally:
        try:
            if scratch:
                await shielded_in_a_thread(lambda: remove_workspace(scratch))
                await shielded_in_a_thread(lambda: forget_workspace(scratch))
        except SandboxError as error:
            logging.getLogger("sandbox").warning("%s is left behind; remove it by hand. %s", scratch, error)
