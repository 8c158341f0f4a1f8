"""The file tools of a machine, for every path outside its workspace. The kernel decides what they may do."""

import errno
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO

from .._backends import kit, runtime
from .._base.errors import DeniedError, FileError
from .._base.places import is_within
from .._engine.files import HostFiles
from .._engine.history import HostHistory
from .._guardrails.redaction import Redactor
from .._tools.builtin import FILE_TOOLS
from .._workspace import operations
from .._workspace.files import Access, AnyPath
from .._workspace.resolver import Location, Root
from .._workspace.rules import PathRules

# What lies below "/" and is not the image's: the kernel's, the engine's, and ours.
_OURS = (kit.DIRECTORY, kit.CHECKPOINTS, runtime.DIRECTORY)
_ENGINES = ("/.dockerenv", "/run/.containerenv", "/etc/hostname", "/etc/hosts", "/etc/resolv.conf")
FOREIGN = frozenset(path.removeprefix("/") for path in ("/proc", "/sys", "/dev", *_ENGINES, *_OURS))


def mount_points() -> set[str]:
    rows = Path("/proc/self/mountinfo").read_bytes().splitlines()
    escaped = (row.split()[4] for row in rows)
    return {os.fsdecode(re.sub(rb"\\(\d{3})", lambda digits: bytes([int(digits[1], 8)]), each)) for each in escaped}


class _WholeMachine(Access):
    def __init__(self, rules: PathRules, read_only: bool, of_the_host: list[str]) -> None:
        root = Root("/")
        root.owner = os.geteuid(), os.getegid()
        root.foreign = FOREIGN
        super().__init__(root, rules, read_only=read_only)
        self._of_the_host = of_the_host

    def shown(self, path: str) -> str:
        return "/" + super().shown(path)

    @contextmanager
    def writable(self, untrusted_path: AnyPath, *, follow: bool = True, directory: bool = False) -> Iterator[Location]:
        """This program is no command, so protection would take its change on the host for the person's."""
        with super().writable(untrusted_path, follow=follow, directory=directory) as location:
            is_the_hosts = any(is_within(f"/{location.path}", path) for path in self._of_the_host)
            # A mount moves with the directory above it, and is then under a name that we do not know.
            has_moved = bool(self._of_the_host) and not mount_points().issuperset(self._of_the_host)
            if is_the_hosts or has_moved:
                raise DeniedError(
                    f"{self.shown(location.path)!r} may be the host's, and is outside the workspace. "
                    "Change it with a command.",
                    code="outside_workspace",
                )
            yield location

    @contextmanager
    def replacing(self, location: Location, mode: int | None = None) -> Iterator[BinaryIO]:
        """A file that exists is written in place, as by `>`. It may be a mount, or in a closed folder."""
        status = location.status()
        if status is None:
            with super().replacing(location, mode) as file:
                yield file
            return
        operations.require_regular(location, status)
        content = io.BytesIO()
        yield content
        with open(location.open(os.O_WRONLY | os.O_TRUNC | os.O_NONBLOCK | os.O_NOCTTY), "wb") as file:
            file.write(content.getvalue())


class Machine:
    def __init__(
        self, rules: PathRules, redactor: Redactor, workspaces: list[str], of_the_host: list[str], read_only: bool
    ) -> None:
        """`workspaces` are the places where commands see the workspace, and `of_the_host` the writable mounts."""
        self._workspaces = workspaces
        access = _WholeMachine(rules, read_only, of_the_host)
        self._files = HostFiles(access, redactor, lambda *_: nullcontext(), HostHistory(access, None))

    async def use_tool(self, name: str, params: dict[str, Any]) -> dict[str, Any]:
        """If a link leads back into the workspace, whose rules the host knows, the answer only says where to."""
        from .._workspace.globs import Glob

        path = self._absolute(params.get("path") or ".")
        pattern = params.get("pattern" if name == "glob" else "glob")
        top = os.path.join(path, Glob(pattern).directory) if pattern else path
        if self._from_the_workspace(top) is not None and (relative := self._from_the_workspace(path)) is not None:
            return {"in_workspace": relative}
        result = await self._files.use_tool(name, FILE_TOOLS[name].parameters(**params | {"path": path}))
        return {"content": [vars(block) for block in result.content], "details": result.details}

    def directory(self, path: str) -> str:
        path = self._absolute(path)
        try:
            return "/" + self._files.find_directory(path)
        except FileError as error:
            if error.errno != errno.EACCES:
                raise
        return path  # The command may run as another user, who can enter it.

    def _absolute(self, path: str) -> str:
        if path == "~" or path.startswith("~/"):
            path = os.environ.get("HOME", "/") + path.removeprefix("~")
        return os.path.join(self._workspaces[0], path)

    def _from_the_workspace(self, path: str) -> str | None:
        real = os.path.realpath(path)
        for workspace in self._workspaces:
            if workspace != "/" and is_within(real, os.path.realpath(workspace)):
                return os.path.relpath(real, os.path.realpath(workspace))
        return None
