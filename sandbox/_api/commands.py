"""The methods of `Sandbox` that run commands, and that reach the servers which those start."""

from collections.abc import AsyncIterable, Mapping

from anyio.abc import ByteStream

from .._base.results import RunResult
from .._commands.forward import Forward
from .._commands.jobs import Job
from .._commands.output import OnUpdate
from .._commands.process import OnOutput, terminal_size
from .._commands.runner import Command, Input, Request
from .._engine.interface import Engine
from .._workspace.files import AnyPath


class CommandMethods:
    @property
    def _engine(self) -> Engine:
        raise NotImplementedError

    async def run(
        self,
        command: Command,
        *,
        stdin: Input = None,
        cwd: AnyPath | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        user: str | int | None = None,
        on_update: OnUpdate | None = None,
        on_output: OnOutput | None = None,
    ) -> RunResult:
        """Run a command to its end. A non-zero exit or a timeout is a result, not an error.

        Args:
            command: A string for the shell, or a list of arguments.
            stdin: Text, bytes or an async iterable of bytes. By default it is empty.
            cwd: A directory inside the workspace, or any in a machine.
            env: Further variables.
            timeout: Seconds; by default the policy's, and `math.inf` for none.
            user: USER or USER:GROUP of a machine, by name or number.
            on_update: Gets lines, and loses some if it falls far behind.
            on_output: Awaited with a stream's name and its bytes. It gets them all, and the command waits for it.

        Raises:
            DeniedError: The policy refuses the command.
            RequestError: An argument is wrong or past a limit.
            BackendError: The sandbox could not start, or broke. The next call gets a fresh one.

        Example:
            done = await box.run(["pytest", "-q"], timeout=600)
        """
        return await self._engine.run(Request(command, cwd, env, timeout, user=user), stdin, on_update, on_output)

    async def run_in_terminal(
        self,
        command: Command | None = None,
        *,
        stdin: Input,
        on_output: OnOutput,
        size: tuple[int, int] = (24, 80),
        resizes: AsyncIterable[tuple[int, int]] | None = None,
        env: Mapping[str, str] | None = None,
        user: str | int | None = None,
    ) -> int:
        """Run a command, or an interactive shell, on a terminal of the sandbox's own. Returns its exit code.

        It has no deadline. The errors are those of `run`. `size` is rows and columns, and `resizes` is an async
        iterable of later sizes. A terminal has no end of input: send Ctrl-D.
        The output holds whatever control sequences the command wrote, so filter it before a real terminal gets it.
        """
        return await self._engine.converse(
            Request(command, None, env, None, terminal_size(*size), user), stdin, on_output, resizes
        )

    async def start(
        self,
        command: Command,
        pty: bool = False,
        *,
        size: tuple[int, int] = (24, 80),
        cwd: AnyPath | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        user: str | int | None = None,
        note: str = "",
    ) -> Job:
        """Start a background job, on a terminal of `size` (rows, columns) if `pty`.

        It has no deadline by default. `note` stays with it, also for a kept sandbox's next owner.
        The other arguments and the errors are those of `run`.

        Example:
            server = await box.start("python3 -m http.server")
        """
        request = Request(command, cwd, env, timeout, terminal_size(*size) if pty else None, user, note)
        return await self._engine.start(request)

    async def forward(self, port: int, *, host_port: int = 0) -> Forward:
        """Make a server on the sandbox's loopback reachable on the host's, at `host_port` or any free one.

        Raises:
            DeniedError: The sandbox has no loopback, as under Landlock with no network.
            RequestError: The host's port is taken.
        """
        return await self._engine.forward(port, host_port)

    async def connect(self, port: int) -> ByteStream:
        """A connection to a server on the sandbox's loopback, as an anyio stream. No port opens on the host.

        Raises:
            RequestError: Nothing listens there (`port_closed`).
        """
        return await self._engine.connect(port)

    def set_env(self, env: Mapping[str, str]) -> None:
        """Give every later command these variables, in place of those of an earlier call."""
        self._engine.set_env(env)

    def hints(self, result: RunResult) -> list[str]:
        """Sentences that name the setting which a command seems to have run into. The `bash` tool appends them."""
        return self._engine.hints(result)
