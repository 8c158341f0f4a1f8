"""The user for whom a request inside a sandbox acts, and what a relative path means to that user."""

import posixpath
from typing import TYPE_CHECKING

from anyio.to_thread import run_sync

from ... import Sandbox
from ..hosted import Hosted
from ..problems import invalid
from .defaults import defaults_of

if TYPE_CHECKING:
    from ... import SandboxFiles

_MAX_ACCOUNTS_BYTES = 4 << 20


class Acting:
    """Making one raises a `Refusal` if the sandbox may have no such user."""

    def __init__(self, hosted: Hosted, name: str | None) -> None:
        defaults = defaults_of(hosted.record)
        self.hosted = hosted
        self.user = hosted.user_for(name or defaults.user)  # None is the sandbox's own.
        self.workdir = defaults.workdir

    def files(self, box: Sandbox) -> "SandboxFiles":
        return box.files if self.user is None else box.files.as_user(self.user)

    async def absolute(self, path: str) -> str:
        """A relative path starts at the template's directory, or else at the user's home."""
        if path == "~" or path.startswith("~/"):
            path = posixpath.join(await self._home(), path[1:].lstrip("/"))
        elif not path.startswith("/"):
            path = posixpath.join(self.workdir or await self._home(), path)
        return posixpath.normpath(path)

    async def _home(self) -> str:
        if self.user is None:
            return self.hosted.storage.workdir
        async with self.hosted.call() as box:
            accounts = await run_sync(lambda: box.files.read_bytes("/etc/passwd", limit=_MAX_ACCOUNTS_BYTES))
        for line in accounts.decode(errors="replace").splitlines():
            fields = line.split(":")
            if len(fields) >= 6 and self.user in (fields[0], fields[2]):
                return posixpath.join("/", fields[5])
        raise invalid(f"The sandbox has no user {self.user!r}. Add it first.")
