"""One sandbox behind the SDK's interface. The methods with an underscore that override its own are its hooks."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import IO, Literal, cast

import anyio.to_thread
from agents.sandbox import errors
from agents.sandbox.manifest import Manifest
from agents.sandbox.session import BaseSandboxSession, SandboxSessionState
from agents.sandbox.session.pty_types import PtyExecUpdate
from agents.sandbox.session.tar_workspace import workspace_tar_exclude_args
from agents.sandbox.session.workspace_payloads import coerce_write_payload
from agents.sandbox.types import ExecResult, ExposedPortEndpoint, User

from ... import DeniedError, PolicyError, RequestError, Sandbox, SandboxError, SandboxFiles
from .._commands import REFUSED, Output, deadline, is_for_the_model, with_remarks
from . import archives
from .terminals import Terminals

_MAKE_FOR_USER = 'mkdir -p -- "$1" && chown -- "$2" "$1"'


class State(SandboxSessionState):
    type: Literal["workspace_sandbox"] = "workspace_sandbox"


def require_possible(manifest: Manifest) -> None:
    if manifest.mount_targets():
        raise PolicyError("A sandbox cannot mount storage. Use a File, Dir, LocalDir or GitRepo entry in the manifest.")


class Session(BaseSandboxSession):
    def __init__(self, state: State, new_box: Callable[[], Sandbox]) -> None:
        self.state = state
        self._new_box = new_box
        self._opened: Sandbox | None = None
        self._terminals = Terminals()
        self._endpoints: dict[int, ExposedPortEndpoint] = {}

    @property
    def _box(self) -> Sandbox:
        if self._opened is None:
            raise RequestError("The session is not running. Use it inside its `async with` block.", code="closed")
        return self._opened

    @property
    def _root(self) -> str:
        return str(self.state.manifest.root)

    async def _ensure_backend_started(self) -> None:
        require_possible(self.state.manifest)
        self._set_start_state_preserved(self._opened is not None)
        if self._opened is None:
            self._opened = await self._new_box().open()

    async def _prepare_backend_workspace(self) -> None:
        box = self._box
        made = await box.run(["mkdir", "-p", "--", self._root])
        if made.exit_code and box.policy.container.machine:
            owner = (await box.run('echo "$(id -u):$(id -g)"')).stdout.strip()
            made = await box.run(["sh", "-c", _MAKE_FOR_USER, "sh", self._root, owner], user="0")
        try:
            is_usable = made.exit_code == 0 and (await box.run(["pwd"], cwd=self._root)).exit_code == 0
        except DeniedError:
            is_usable = False
        if not is_usable:
            workspace = (await box.run(["pwd"])).stdout.strip()
            raise PolicyError(
                f"Commands cannot work in {self._root!r}, the manifest's root. Use Manifest(root={workspace!r}), "
                "or the preset `machine`."
            )

    async def _after_start_failed(self) -> None:
        await self._shutdown_backend()

    async def _shutdown_backend(self) -> None:
        box, self._opened = self._opened, None
        self._endpoints.clear()
        if box is not None:
            await box.aclose()

    async def running(self) -> bool:
        return self._opened is not None

    async def exec(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: str | User | None = None,
    ) -> ExecResult:
        """The SDK's own would become the user by sudo, which few images have."""
        words = self._prepare_exec_command(*command, shell=shell, user=None)
        return await self._exec_internal(*words, timeout=timeout, user=user)

    async def _exec_internal(
        self, *command: str | Path, timeout: float | None = None, user: str | User | None = None
    ) -> ExecResult:
        box = self._box
        seconds = deadline(box.policy, timeout)
        output = Output()
        try:
            done = await box.run(
                [str(word) for word in command],
                cwd=self._root,
                env=await self.state.manifest.environment.resolve(),
                timeout=seconds,
                user=_name_of(user),
                on_output=output.add,
            )
        except SandboxError as error:
            if is_for_the_model(error):
                return ExecResult(stdout=b"", stderr=str(error).encode(), exit_code=REFUSED)
            raise errors.ExecTransportError(command=command, message=str(error), cause=error) from error
        if done.timed_out:
            raise errors.ExecTimeoutError(command=command, timeout_s=seconds)
        remarks = with_remarks("", [*output.remarks, *done.notices, *box.hints(done)])
        stderr = output.of("stderr") + remarks.encode(errors="replace")
        return ExecResult(stdout=output.of("stdout"), stderr=stderr, exit_code=done.exit_code)

    def supports_pty(self) -> bool:
        """With it, a command goes on after its tool call, which is what the policy calls a job."""
        return self._opened is not None and self._opened.policy.allow_jobs

    async def pty_exec_start(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: str | User | None = None,
        tty: bool = False,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> PtyExecUpdate:
        words = self._prepare_exec_command(*command, shell=shell, user=None)
        env = await self.state.manifest.environment.resolve()
        try:
            job = await self._box.start(words, tty, cwd=self._root, env=env, timeout=timeout, user=_name_of(user))
        except SandboxError as error:
            if is_for_the_model(error):
                return PtyExecUpdate(None, str(error).encode(), REFUSED, None)
            raise errors.ExecTransportError(command=command, message=str(error), cause=error) from error
        return await self._terminals.begin(self._box, job, tty, yield_time_s, max_output_tokens)

    async def pty_write_stdin(
        self, *, session_id: int, chars: str, yield_time_s: float | None = None, max_output_tokens: int | None = None
    ) -> PtyExecUpdate:
        return await self._terminals.write(self._box, session_id, chars, yield_time_s, max_output_tokens)

    async def pty_terminate_all(self) -> None:
        await self._terminals.stop_all()

    async def _validate_path_access(self, path: Path | str, *, for_write: bool = False) -> Path:
        """Links must be followed inside, and not on this machine."""
        return Path(await self._validate_remote_path_access(path, for_write=for_write))

    async def read(self, path: Path, *, user: str | User | None = None) -> io.IOBase:
        inside = await self._validate_path_access(path)
        try:
            return cast(io.IOBase, await anyio.to_thread.run_sync(self._files(user).open_read, inside))
        except SandboxError as error:
            if error.code == "not_found":
                raise errors.WorkspaceReadNotFoundError(path=Path(path), cause=error) from error
            raise errors.WorkspaceArchiveReadError(path=Path(path), cause=error) from error

    async def write(self, path: Path, data: io.IOBase, *, user: str | User | None = None) -> None:
        inside = await self._validate_path_access(path, for_write=True)
        content = cast(IO[bytes], coerce_write_payload(path=inside, data=data).stream)
        try:
            await anyio.to_thread.run_sync(self._files(user).write_from, inside, content)
        except SandboxError as error:
            raise errors.WorkspaceArchiveWriteError(path=inside, message=str(error), cause=error) from error

    def _files(self, user: str | User | None) -> SandboxFiles:
        name = _name_of(user)
        return self._box.files if name is None else self._box.files.as_user(name)

    async def _resolve_exposed_port(self, port: int) -> ExposedPortEndpoint:
        if port not in self._endpoints:
            forward = await self._box.forward(port)
            self._endpoints[port] = ExposedPortEndpoint(host=forward.host, port=forward.port, tls=False)
        return self._endpoints[port]

    def _should_compute_snapshot_fingerprint_on_persist(self) -> bool:
        return False  # It only serves to resume in the same sandbox.

    async def persist_workspace(self) -> io.IOBase:
        try:
            return await archives.pack(self._box, self._root, workspace_tar_exclude_args(self))
        except SandboxError as error:
            raise errors.WorkspaceArchiveReadError(path=Path(self._root), cause=error) from error

    async def hydrate_workspace(self, data: io.IOBase) -> None:
        try:
            await archives.unpack(self._box, self._root, cast(IO[bytes], data))
        except SandboxError as error:
            raise errors.WorkspaceArchiveWriteError(path=Path(self._root), message=str(error), cause=error) from error


def _name_of(user: str | User | None) -> str | None:
    return user if user is None or isinstance(user, str) else str(user.name)
