"""The Inspect AI sandbox provider `workspace-sandbox`: one sandbox for each sample.

Files are read and written through `Sandbox.files`, so a path means what it means inside.
"""

import errno
import os
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

try:
    from inspect_ai.util import (
        ExecResult,
        OutputLimitExceededError,
        SandboxEnvironment,
        SandboxEnvironmentConfigType,
        SandboxEnvironmentLimits,
        SandboxTimeoutError,
        SandboxUnavailableError,
        SandboxUserUnsupportedError,
        sandboxenv,
    )
except ImportError as error:
    raise ImportError(f"{error}. Install the extra: pip install 'workspace-sandbox[inspect]'") from None

import logging
import tempfile

import anyio.to_thread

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

# Our own helper commands are found where only root can write.
_SYSTEM = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}
_SETPRIV = "/usr/bin/setpriv"
_T = TypeVar("_T")


@sandboxenv(name="workspace-sandbox")
class WorkspaceSandboxEnvironment(SandboxEnvironment):
    """Its config is a preset's name, a policy file or a `SandboxPolicy`; else `SANDBOX_POLICY`, or the default.

    The workspace is empty, or the image's own if `container.workdir` names one. The config `snapshot:ID` makes forks.
    """

    def __init__(self, box: Sandbox, scratch: str | None = None) -> None:
        super().__init__()
        self._box, self._scratch = box, scratch

    @property
    def box(self) -> Sandbox:
        """The sample's sandbox, for what Inspect has no call for, such as checkpoints."""
        return self._box

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> SandboxPolicy:
        return SandboxPolicy().replace(**config)

    @classmethod
    def default_concurrency(cls) -> int:
        return 2 * (os.cpu_count() or 1)

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        _fork(config) or _policy(config)  # a mistake fails the task once, rather than each sample

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        if fork := _fork(config):
            return {"default": cls(await fork.open())}
        if (policy := _policy(config)).container.workdir:
            return {"default": cls(await Sandbox(None, policy).open())}
        workspace = os.path.join(scratch := tempfile.mkdtemp(prefix="sandbox-sample-"), "workspace")
        try:
            os.mkdir(workspace)
            if policy.container.user is not None:
                os.chmod(workspace, 0o777)  # for the container's users; its parent keeps the host's out
            return {"default": cls(await Sandbox(workspace, policy).open(), scratch)}
        except BaseException:
            os.rmdir(workspace)
            os.rmdir(scratch)
            raise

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
            if error.code in ("no_such_user", "cannot_change_user"):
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
            wrapper, identity = await self._become(user) if user is not None else ([], {})
            if cwd is not None and not await anyio.to_thread.run_sync(self._holds, cwd):
                wrapper += ["/bin/sh", "-c", 'cd -- "$1" && shift && exec "$@"', "sh", cwd]
                cwd = None
            if wrapper and self.box.policy.commands != SandboxPolicy().commands:
                raise DeniedError("Under [commands] rules, commands start in the workspace, as its default user.")
            stdin = None if data is None else _streamed(data)
            done = await self.box.run(
                [*wrapper, *argv], stdin=stdin, cwd=cwd, env=identity | env, timeout=timeout, on_output=gather
            )
        except DeniedError as error:
            raise PermissionError(errno.EACCES, str(error)) from error
        except BackendError as error:
            raise SandboxUnavailableError(str(error)) from error
        if done.timed_out:
            seconds = timeout or self.box.policy.bash_timeout
            raise SandboxTimeoutError(f"The command was killed after {seconds:g} seconds.", so_far(), reason="command")
        stderr = output["stderr"].decode(errors="replace")
        if done.exit_code == 127 and stderr.startswith(f"{_SETPRIV}: "):
            raise SandboxUserUnsupportedError(f"Changing user needs {_SETPRIV}. Add util-linux to the image.")
        return done.exit_code, bytes(output["stdout"]), stderr + "".join(f"[{each}]\n" for each in done.notices)

    def _holds(self, directory: str) -> bool:
        with suppress(DeniedError, FileError):
            return self.box.workspace.stat(directory).kind == "directory"
        return False

    async def _become(self, user: str) -> tuple[list[str], dict[str, str]]:
        """The words to put before a command so that it runs as `user`, and that user's variables."""
        account = await self._account(user)
        uid = account[2] if account else user
        if uid == await self._own_uid():
            return [], {}
        if not {"SETUID", "SETGID"} <= set(self.box.policy.container.capabilities):
            raise SandboxUserUnsupportedError(
                f'Running as {user!r} needs container.user = "root", and SETUID, SETGID and KILL in '
                "container.capabilities."
            )
        if account is None:
            raise SandboxUserUnsupportedError(f"The sandbox's /etc/passwd has no user {user!r}. Add it first.")
        name, _, uid, gid, _, home, _ = account
        return [_SETPRIV, f"--reuid={uid}", f"--regid={gid}", "--init-groups", "--"], {"HOME": home, "USER": name}

    async def _account(self, user: str) -> list[str] | None:
        """The fields of the user's line in /etc/passwd."""
        try:
            passwd = await self.read_file("/etc/passwd", text=False)
        except FileNotFoundError:
            return None
        for line in passwd.decode(errors="replace").splitlines():
            fields = line.split(":")
            if len(fields) == 7 and user in (fields[0], fields[2]):
                return fields
        return None

    async def _own_uid(self) -> str:
        try:
            return (await self.box.run(["id", "-u"], env=_SYSTEM)).stdout.strip()
        except DeniedError as error:
            raise SandboxUserUnsupportedError(f"Users cannot be looked up: {error}") from error


def _fork(config: SandboxEnvironmentConfigType | None) -> Sandbox | None:
    is_snapshot = isinstance(config, str) and config.startswith("snapshot:")
    return Sandbox.from_snapshot(str(config).partition(":")[2]) if is_snapshot else None


def _policy(config: SandboxEnvironmentConfigType | None) -> SandboxPolicy:
    config = config or os.environ.get("SANDBOX_POLICY") or SandboxPolicy()
    if not isinstance(config, str | SandboxPolicy):
        raise PolicyError(f"The config is a {type(config).__name__}. Give a preset, a policy file or a SandboxPolicy.")
    return SandboxPolicy.find(config) if isinstance(config, str) else config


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
