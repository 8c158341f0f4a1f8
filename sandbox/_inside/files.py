"""Serves a workspace that is a directory of the image, with the code that serves one on the host."""

import base64
import dataclasses
import errno
import io
import os
import shutil
import stat
import time
from collections.abc import Callable
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import anyio
import anyio.from_thread
import anyio.to_thread
from pydantic import BaseModel

from .._backends.kit import CHECKPOINTS
from .._base.errors import FileError
from .._engine.files import HostFiles
from .._engine.history import HostHistory
from .._guardrails.redaction import Redactor
from .._policy.sections import Filesystem
from .._tools.builtin import FILE_TOOLS
from .._workspace.files import Access, Workspace
from .._workspace.mounts import MountKind
from .._workspace.resolver import Root
from .._workspace.rules import PathRules, unprotected
from .machine import FOREIGN, Machine, mount_points
from .wire import Request, Wire

_STORES = Path(CHECKPOINTS)
_PIECE = 192 << 10
_START_TIME_FIELD = 19  # of /proc/PID/stat, counted from after the name


class _Download(io.RawIOBase):
    def __init__(self, request: Request) -> None:
        self._request = request

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        anyio.from_thread.check_cancelled()
        piece = bytes(data[:_PIECE])
        self._request.send_part({"data": base64.b64encode(piece).decode()})
        return len(piece)


class _Server:
    _files: HostFiles | None = None
    _machine: Machine | None = None

    async def handle(self, request: Request) -> Any:
        if request.method == "open":  # at once, since the next request is on its way
            return self._open(**request.arguments)
        if request.method == "tool" and self._files:
            name = request.arguments["name"]
            result = await self._files.use_tool(name, FILE_TOOLS[name].parameters(**request.arguments["params"]))
            return {"content": [vars(block) for block in result.content], "details": result.details}
        if request.method == "machine.tool":
            machine = self._machine_of(**request.arguments.pop("machine"))
            return await machine.use_tool(**request.arguments)
        if request.method == "machine.directory":
            return self._machine_of(**request.arguments.pop("machine")).directory(**request.arguments)
        return _plain(await anyio.to_thread.run_sync(self._work, request))

    def _open(self, workdir: str, filesystem: dict[str, Any], read_only: bool, secrets: Any, redact: Any) -> None:
        self._rules = PathRules(unprotected(Filesystem.model_validate(filesystem)))
        self._root = Root(workdir)
        self._root.owner = os.geteuid(), os.getegid()
        if self._root.path == "/":
            self._root.foreign = FOREIGN
        if self._rules.hides:
            from .._protection.discovery import discover_paths_once

            discover_paths_once(self._root, self._rules)
        access = Access(self._root, self._rules, read_only=read_only)
        history = HostHistory(access, _STORES)
        self._files = HostFiles(access, Redactor(secrets, redact), lambda *_: nullcontext(), history)

    def _machine_of(self, workspaces: list[str], secrets: Any, redact: Any, **settings: Any) -> Machine:
        if self._machine is None:
            # The policy's patterns are from the workspace, so they say nothing of what is outside it.
            rules = self._rules if workspaces == ["/"] else PathRules(unprotected(Filesystem()))
            self._machine = Machine(rules, Redactor(secrets, redact), workspaces, **settings)
        return self._machine

    def _work(self, request: Request) -> Any:
        with io.BufferedWriter(_Download(request), _PIECE) as download:
            return self._methods(request, download)[request.method](**request.arguments)

    def _methods(self, request: Request, download: BinaryIO) -> dict[str, Callable[..., Any]]:
        """All that the host may ask for by name."""
        if self._files is None:  # A container that has no workspace of its own is only searched, before a snapshot.
            return {"find_secret": self._find_secret}
        files, workspace, history = self._files, self._files.workspace, self._files.history
        return {
            "workspace.resolve": workspace.resolve,
            "workspace.stat": workspace.stat,
            "workspace.read_link": workspace.read_link,
            "workspace.list": workspace.list,
            "workspace.check_write": workspace.check_write,
            "workspace.mkdir": workspace.mkdir,
            "workspace.symlink": workspace.symlink,
            "workspace.remove": workspace.remove,
            "workspace.move": workspace.move,
            # `saved` is reached only when asked for, since it loads the code of checkpoints.
            "history.checkpoint": lambda **arguments: history.saved.checkpoint(**arguments),
            "history.list": lambda: history.saved.list(),
            "history.prune": lambda keep: history.saved.prune(keep),
            "history.changes": lambda since: history.saved.changes(since),
            "history.write_patch": lambda since: history.saved.write_patch(download, since),
            "history.rollback": lambda to: history.saved.rollback(to),
            "export_store": partial(_export_store, history, download),
            "import_store": partial(_import_store, history, request),
            "directory": files.find_directory,
            "read": partial(_read, workspace, download),
            "write": partial(_write, workspace, request),
            "hidden": self._hidden,
            "hidden_with_content": self._hidden_with_content,
            "unmounted": self._unmounted,
            "find_secret": self._find_secret,
        }

    def _outermost_hidden(self) -> dict[str, os.stat_result]:
        """Without links, which a mount would follow. What they lead to is hidden under its own name."""
        from .._trees.walk import entries

        found = {}

        def take(path: str, status: os.stat_result) -> bool:
            is_hidden = self._rules.hides_whole(path, stat.S_ISDIR(status.st_mode))
            if is_hidden and not stat.S_ISLNK(status.st_mode):
                found[path] = status
            return is_hidden

        for _ in entries(self._root, "", take) if self._rules.hides else ():
            pass
        return found

    def _hidden(self) -> dict[str, MountKind]:
        return {
            path: "masked_directory" if stat.S_ISDIR(status.st_mode) else "masked_file"
            for path, status in self._outermost_hidden().items()
        }

    def _hidden_with_content(self) -> list[str]:
        """A mask is empty."""
        from .._trees.walk import names_in

        showing = []
        for path, status in self._outermost_hidden().items():
            if names_in(self._root, path) if stat.S_ISDIR(status.st_mode) else status.st_size:
                showing.append(path)
        return showing

    def _unmounted(self, paths: list[str]) -> list[str]:
        """Those of these paths at which nothing is mounted any longer."""
        points = mount_points()
        return [path for path in paths if os.path.join(self._root.path, path) not in points]

    def _find_secret(self, secrets: list[str]) -> str | None:
        """A file of the container's own that is hidden, or that was written since its start and holds one."""
        from .._views.secrets import file_holding

        is_serving = self._files is not None
        if is_serving and (hidden := self._hidden_with_content()):
            return hidden[0]
        mounts = {os.fsdecode(line.split()[4])[1:] for line in Path("/proc/self/mountinfo").read_bytes().splitlines()}
        mounts -= {self._root.path[1:]} if is_serving else set()
        with closing(Root("/")) as root:
            path = file_holding(root, secrets, lambda path, _: path in mounts, _start_of_the_container())
        return path and f"/{path}"


def _read(workspace: Workspace, download: BinaryIO, path: str, limit: int) -> None:
    with workspace.open_read(path) as file:
        if os.fstat(file.fileno()).st_size > limit:
            raise FileError(f"{path!r} is over the limit of {limit:,} bytes. Work on it in parts.", errno.EFBIG)
        shutil.copyfileobj(file, download, _PIECE)


def _write(workspace: Workspace, request: Request, path: str, mode: int | None, modified: float | None) -> None:
    with workspace.open_write(path, mode=mode) as file:
        while data := anyio.from_thread.run(request.upload.receive):
            file.write(data)
        file.flush()
        if modified is not None:
            os.utime(file.fileno(), (modified, modified))


def _export_store(history: HostHistory, download: BinaryIO) -> None:
    with open(history.saved.path, "rb") as file:
        shutil.copyfileobj(file, download, _PIECE)


def _import_store(history: HostHistory, request: Request) -> None:
    _STORES.mkdir(0o700, parents=True, exist_ok=True)  # An image may lack /tmp.
    with open(_STORES / "new", "wb") as file:
        while data := anyio.from_thread.run(request.upload.receive):
            file.write(data)
    if not history.saved.list():
        (_STORES / "new").rename(history.saved.path)


def _start_of_the_container() -> int:
    """By the clock of file times, and a second early, since that clock is coarse."""
    ticks = int(Path("/proc/1/stat").read_bytes().rpartition(b")")[2].split()[_START_TIME_FIELD])
    now = time.time()
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    return int((now - age - 1) * 1e9)


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(each) for each in value]
    if isinstance(value, BaseModel):
        return value.model_dump()
    return dataclasses.asdict(value) if dataclasses.is_dataclass(value) and not isinstance(value, type) else value


def main() -> None:
    anyio.run(Wire().serve, _Server().handle)
