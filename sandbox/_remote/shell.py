"""A stateful shell of a sandbox on a server."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any
from urllib.parse import quote

import anyio

from .._base.errors import RequestError
from .._base.results import RunResult
from .._commands.output import OnUpdate
from .._commands.process import OnOutput
from .._commands.runner import Command, Request
from .._engine.shell import StatefulShell
from .._workspace.distant import checked
from .client import Client
from .processes import described

# As an engine's `run`, and then the id of the shell.
Run = Callable[[Request, None, OnUpdate | None, OnOutput | None, str], Awaitable[RunResult]]
_LOST = "The server no longer had the shell, as after an idle time. Its state is lost, and a new one is ready."


class RemoteShells:
    def __init__(
        self, client: Client, run: Run, opening: Callable[[Request], AbstractAsyncContextManager[object]]
    ) -> None:
        """A shell is opened inside the context that `opening` gives."""
        self.open_ones: list[StatefulShell] = []
        self._client = client
        self._run = run
        self._opening = opening

    async def open(self, request: Request) -> StatefulShell:
        shell = RemoteShell(self._client, described(request), self._run, self.open_ones)
        async with self._opening(request):
            await shell.start()
        self.open_ones.append(shell)
        return shell


class RemoteShell(StatefulShell):
    def __init__(self, client: Client, wanted: dict[str, Any], run: Run, siblings: list[StatefulShell]) -> None:
        """`siblings` are the shells that are open."""
        self._client = client
        self._wanted = wanted
        self._run = run
        self._siblings = siblings
        self._turn = anyio.Lock()

    async def start(self) -> None:
        answer = checked(dict[str, Any], await self._client.ask("POST", "/shells", self._wanted))
        self.id = checked(str, answer.get("id"))

    async def run(
        self,
        command: Command,
        *,
        timeout: float | None = None,
        on_update: OnUpdate | None = None,
        on_output: OnOutput | None = None,
    ) -> RunResult:
        request = Request(command, timeout=timeout)
        async with self._turn:
            if self not in self._siblings:
                raise RequestError("The shell is closed. Open another with `shell()`.", code="closed")
            try:
                return await self._run(request, None, on_update, on_output, self.id)
            except RequestError as error:
                if error.code != "no_such_shell":
                    raise
            # The command was meant for a directory and variables that are gone, so it is not run in others.
            await self.start()
            raise RequestError(f"{_LOST} The command was not run.", code="shell_replaced")

    async def aclose(self) -> None:
        if self in self._siblings:
            self._siblings.remove(self)
            if not self._client.is_closed:
                with anyio.CancelScope(shield=True):
                    await self._client.ask("DELETE", f"/shells/{quote(self.id, safe='')}")
