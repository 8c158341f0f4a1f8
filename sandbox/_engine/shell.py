"""`StatefulShell`, whichever engine has it."""

from abc import ABC, abstractmethod
from typing import Self

from .._base.results import RunResult
from .._commands.output import OnUpdate
from .._commands.process import OnOutput
from .._commands.runner import Command


class StatefulShell(ABC):
    """A shell that keeps its directory, variables and functions from one command to the next, from `Sandbox.shell`.

    Example:
        async with await box.shell() as shell:
            await shell.run("cd src && . .venv/bin/activate")
            done = await shell.run("pytest")
    """

    id: str

    @abstractmethod
    async def run(
        self,
        command: Command,
        *,
        timeout: float | None = None,
        on_update: OnUpdate | None = None,
        on_output: OnOutput | None = None,
    ) -> RunResult:
        """As `Sandbox.run`, with empty stdin. Commands take turns.

        If one ends the shell, passes its deadline or is cancelled, another takes over. A notice says what is lost.
        """

    @abstractmethod
    async def aclose(self) -> None:
        """Kill the shell and all that it started. Closing the sandbox does so too. Calling it twice is fine."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()
