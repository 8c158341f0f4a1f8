"""The host's end of `SandboxFiles.watch`. Each watch has a process of its own inside, whose answers are untrusted."""

import errno
import os
from contextlib import suppress
from typing import get_args

import anyio.from_thread
import anyio.lowlevel

from .._base.errors import BackendError, FileError, RequestError, file_error
from .._guardrails.redaction import Redactor
from .._workspace.anywhere import FileChange, FileWatch
from .file_process import FileProcess

_MAX_WAIT_SECONDS = 10
_PROBLEMS = {
    errno.ENOSYS: "Watching needs Linux. Use a container.",
    errno.EMFILE: "This user has too many watches. Close one, or raise the host's fs.inotify.max_user_instances.",
    errno.ENOSPC: "Too many directories are watched. Watch fewer, or raise the host's fs.inotify.max_user_watches.",
    errno.EOVERFLOW: "Changes came faster than they were read, and some were missed. Start another watch.",
    errno.ESTALE: "The watch's process has ended, so changes were missed. Start another watch.",
}


class CommandWatch(FileWatch):
    def __init__(
        self,
        process: FileProcess,
        loop: anyio.lowlevel.EventLoopToken,
        redactor: Redactor,
        path: bytes,
        recursive: bool,
    ) -> None:
        self._process = process
        self._loop = loop
        self._redactor = redactor
        self._path = path
        self._is_closed = False
        try:
            self._ask("watch", self._path, recursive)
        except BaseException:
            self.close()
            raise

    def changes(self, wait: float = 0) -> list[tuple[FileChange, str]]:
        if not 0 <= wait <= _MAX_WAIT_SECONDS:
            raise RequestError(f"Wait for 0 to {_MAX_WAIT_SECONDS} seconds, and then ask again.")
        fields = self._redactor.text(os.fsdecode(self._ask("changes", float(wait)))).split("\0")[:-1]
        kinds: dict[str, FileChange] = {each: each for each in get_args(FileChange)}
        try:
            return [(kinds[kind], path) for kind, path in zip(fields[::2], fields[1::2], strict=True)]
        except (KeyError, ValueError):
            raise BackendError("The sandbox gave an answer about changes that makes no sense.") from None

    def close(self) -> None:
        self._is_closed = True
        with suppress(RequestError):  # A sandbox that is closed has no processes left.
            self._process.require_open()
            anyio.from_thread.run(self._process.close, token=self._loop)

    def _ask(self, method: str, *arguments: object) -> bytes:
        if self._is_closed:
            raise RequestError("The watch is closed. Start another.", code="closed")
        self._process.require_open()
        number, answer = anyio.from_thread.run(self._process.ask, method, None, arguments, False, token=self._loop)
        if number in _PROBLEMS:
            raise FileError(_PROBLEMS[number], number)
        if number:
            raise file_error(os.fsdecode(self._path)[:300], number)
        return answer
