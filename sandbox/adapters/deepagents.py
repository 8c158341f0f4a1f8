"""A sandbox as the backend of LangChain's Deep Agents.

Deep Agents builds its file tools from commands, so the sandbox needs `python3`. Its async methods use a thread.
"""

import uuid

try:
    from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
    from deepagents.backends.sandbox import BaseSandbox
except ImportError as error:
    raise ImportError(f"{error}. Install the extra: pip install 'workspace-sandbox[deepagents]'") from None

from .. import DeniedError, FileError, RequestError, SandboxError, SyncSandbox
from ._commands import REFUSED, deadline, is_for_the_model, with_remarks

__all__ = ["WorkspaceSandboxBackend"]

_TIMED_OUT = 124  # As timeout(1) has it.
_FILE_ERRORS = {
    "not_found": "file_not_found",
    "permission_denied": "permission_denied",
    "is_directory": "is_directory",
    "not_directory": "invalid_path",
}
# The file tools' commands begin so. Their output is parsed, so nothing of ours may be added to it.
_FILE_COMMANDS = ("python3 -c ", "grep ", "test -e ")
_MAX_WAITING_NOTICES = 20


class WorkspaceSandboxBackend(BaseSandbox):
    """Runs an agent's commands and file tools in `box`, which the caller opens and closes.

    Example:
        with SyncSandbox("./repo") as box:
            agent = create_deep_agent(model=model, backend=WorkspaceSandboxBackend(box))
    """

    def __init__(self, box: SyncSandbox) -> None:
        if not isinstance(box, SyncSandbox):
            raise RequestError("Deep Agents calls its backend from threads. Pass a SyncSandbox, also in async code.")
        self._box = box
        self._id = f"sandbox-{uuid.uuid4().hex[:12]}"
        self._waiting_notices: list[str] = []

    @property
    def id(self) -> str:
        return self._box.id or self._id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        seconds = deadline(self._box.policy, timeout)
        try:
            done = self._box.run(command, timeout=seconds)
        except SandboxError as error:
            if not is_for_the_model(error):
                raise
            return ExecuteResponse(output=str(error), exit_code=REFUSED)

        remarks = [*self._waiting_notices, *done.notices]
        if command.startswith(_FILE_COMMANDS) and not done.timed_out:
            self._waiting_notices = remarks[-_MAX_WAITING_NOTICES:]
            remarks = []
        else:
            self._waiting_notices = []
            remarks += self._box.hints(done)
        exit_code = done.exit_code
        if done.timed_out:
            remarks.append(f"The command was killed after {seconds:g} seconds.")
            exit_code = _TIMED_OUT
        output = with_remarks(done.stdout + done.stderr, remarks)
        return ExecuteResponse(output=output, exit_code=exit_code, truncated=done.truncated)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        responses = []
        for path, content in files:
            try:
                self._box.files.write_bytes(_absolute(path), content)
                responses.append(FileUploadResponse(path=path))
            except SandboxError as error:
                responses.append(FileUploadResponse(path=path, error=_file_error(error)))
        return responses

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        responses = []
        for path in paths:
            try:
                responses.append(FileDownloadResponse(path=path, content=self._box.files.read_bytes(_absolute(path))))
            except SandboxError as error:
                responses.append(FileDownloadResponse(path=path, error=_file_error(error)))
        return responses


def _absolute(path: str) -> str:
    if not path.startswith("/"):
        raise RequestError("Deep Agents names files by their whole paths.")
    return path


def _file_error(error: SandboxError) -> str:
    """Its word for the error if it has one, and else our message. A failure of the sandbox itself is raised."""
    if isinstance(error, FileError):
        return _FILE_ERRORS.get(error.code, str(error))
    if not is_for_the_model(error):
        raise error
    return "permission_denied" if isinstance(error, DeniedError) else "invalid_path"
