"""From a request to a result: checks the arguments and the rules, starts the command, and gathers what it says."""

import math
import os
import shlex
import time
from collections.abc import AsyncIterable, Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import anyio
import anyio.to_thread

from .._backends.environment import encode_variables
from .._base import stop_mark
from .._base.concurrency import owned_tasks
from .._base.errors import BackendError, DeniedError, RequestError
from .._base.results import RunResult
from .._policy.model import SandboxPolicy, runs_commands
from .._supervisor import frames
from .._workspace.files import AnyPath
from .descriptors import require_spare
from .enclosure import Enclosure
from .journal import Journal
from .limits import limit_notices
from .output import Capture, Stream, Updates
from .process import OnOutput, Process

Command = str | Sequence[str]
Input = bytes | str | AsyncIterable[bytes] | None
MAX_COMMAND_BYTES = (1 << 20) + 4096  # 1 MiB of arguments, and room for a program's name
MAX_INPUT_BYTES = 50 << 20
_MAX_AT_ONCE = 128  # more wait their turn; their deadlines start when they do


class Request(NamedTuple):
    command: Command | None  # None is an interactive shell
    cwd: AnyPath | None = None
    env: Mapping[str, str] | None = None
    timeout: float | None = None
    terminal_size: tuple[int, int] | None = None

    def for_the_record(self) -> dict[str, Any]:
        """Variables are recorded by name only: their values may be secrets that the policy does not know."""
        further = {"cwd": self.cwd and str(self.cwd), "env": self.env and list(self.env)}
        return {"command": self.command} | {name: value for name, value in further.items() if value}


class Runner:
    def __init__(
        self,
        policy: SandboxPolicy,
        directory: Callable[[AnyPath], Awaitable[str]],
        enclosure: Enclosure,
        journal: Journal,
        approve: Callable[[str, str], Awaitable[bool]],
    ) -> None:
        self._policy, self._directory, self._enclosure, self._journal = policy, directory, enclosure, journal
        self._approve = approve
        self.env: dict[str, str] = {}  # for every command
        self._slots = anyio.Semaphore(
            min(_MAX_AT_ONCE, max((policy.limits.processes or 1024) // 8, 1)), fast_acquire=True
        )
        self._rules = None
        self._one_parser = anyio.CapacityLimiter(1)  # more threads would only take turns with the event loop
        if policy.commands.allow or policy.commands.deny or policy.commands.ask:
            from .._guardrails.rules import CommandRules

            self._rules = CommandRules(policy.commands)

    async def run(
        self, request: Request, stdin: Input, updates: Updates | None, on_output: OnOutput | None
    ) -> RunResult:
        if not isinstance(request.command, str | Sequence):
            raise RequestError("A command is a string for the shell, or a list of arguments.")
        told = self._journal.told
        captures = {stream: Capture(self._policy.max_output_bytes) for stream in ("stdout", "stderr")}

        async def gather(stream: Stream, data: bytes) -> None:
            captures[stream].add(data)
            if updates:
                updates.add_output(stream, data)
            if on_output:
                await on_output(stream, data)

        stdin = checked_input(stdin)
        start = await self.prepare(request, self._policy.bash_timeout, has_input=stdin is not None)
        async with self._slots:
            process = await start()
            began = time.monotonic()
            if stdin is None:
                code, flags = await process.pump(gather)
            else:
                async with owned_tasks() as tasks:
                    tasks.start_soon(_feed, process, stdin)
                    code, flags = await process.pump(gather)
        self.explain(flags)
        return RunResult(
            exit_code=code,
            stdout=captures["stdout"].text(),
            stderr=captures["stderr"].text(),
            killed=bool(flags & frames.KILLED),
            timed_out=bool(flags & frames.TIMED_OUT),
            truncated=captures["stdout"].truncated or captures["stderr"].truncated,
            out_of_memory=bool(flags & frames.OUT_OF_MEMORY),
            duration=time.monotonic() - began,
            notices=self._journal.notices_since(told),
        )

    def explain(self, flags: int) -> None:
        for notice in limit_notices(flags):
            self._journal.notify(notice)

    async def converse(
        self, request: Request, stdin: Input, on_output: OnOutput, resizes: AsyncIterable[tuple[int, int]] | None
    ) -> int:
        async def follow(sizes: AsyncIterable[tuple[int, int]]) -> None:
            async for size in sizes:
                process.resize(*size)

        keys = checked_input(stdin) or b""
        given = request.env or {}
        if mark := stop_mark.mark_in(given):
            env = {name: value for name, value in given.items() if name != stop_mark.VARIABLE}
            request = request._replace(env=env)
            on_output = self._pausing_at(mark, on_output)
        process = await (await self.prepare(request, math.inf, has_input=True, mark=mark))()
        async with owned_tasks() as tasks:
            tasks.start_soon(_feed, process, keys)
            if resizes:
                tasks.start_soon(follow, resizes)
            ended = await process.pump(on_output)
        return ended.code

    def _pausing_at(self, mark: str, on_output: OnOutput) -> OnOutput:
        """At the mark the caller suspends this process. So first all commands stop, and their work is checked."""
        finder = stop_mark.MarkFinder(mark)

        async def pass_on(stream: Stream, data: bytes) -> None:
            if finder.ends_in(data) and (link := self._enclosure.current_link):
                async with link.paused():
                    await self._enclosure.settle(link)
                    await on_output(stream, data)
            else:
                await on_output(stream, data)

        return pass_on

    async def prepare(
        self, request: Request, default_seconds: float, *, has_input: bool, mark: str = ""
    ) -> Callable[[], Awaitable[Process]]:
        """Check and authorise a command. Returns what starts it; pump that at once."""
        command, cwd, env, seconds, terminal_size = request
        seconds = default_seconds if seconds is None else seconds
        if not runs_commands(self._policy):
            setting = "read_only = true" if self._policy.allow_bash is None else "allow_bash = false"
            raise DeniedError(f"The policy runs no commands ({setting}). Use the file tools.", code="commands_disabled")
        if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds > 0:
            raise RequestError("A timeout must be a number of seconds above 0, or math.inf for none.")
        deadline = None if seconds == math.inf else float(seconds)
        encoded, variables = _encode(command, {**self.env, **env} if self.env and env else env or self.env)
        below = "" if cwd is None else await self._directory(cwd)
        directory = os.fsencode(f"{self._enclosure.workdir}/{below}" if below else self._enclosure.workdir)
        spawn = (encoded, directory, variables, deadline, has_input, terminal_size, mark.encode())
        if self._rules:
            await self._authorise(["bash", "-i"] if command is None else command)

        async def start() -> Process:
            if self._enclosure.current_link is None:
                require_spare()
            channel = (await self._enclosure.link()).open(frames.SPAWN, spawn, deadline)
            return Process(channel, self._enclosure, self._journal.redactor, terminal=terminal_size is not None)

        return start

    async def _authorise(self, command: Command) -> None:
        assert self._rules is not None
        command = command if isinstance(command, str) else [os.fspath(word) for word in command]
        verdict = self._rules.judge_at_once(command)
        if verdict is None:
            verdict = await anyio.to_thread.run_sync(self._rules.judge, command, limiter=self._one_parser)
        shown = command if isinstance(command, str) else shlex.join(command)
        redact = self._journal.redactor.text
        answer = (
            {"approved": await self._approve(redact(shown), redact(verdict.reason))} if verdict.action == "ask" else {}
        )
        await self._journal.record_before("verdict", command=shown, action=verdict.action, rule=verdict.rule, **answer)
        if verdict.action == "deny":
            raise DeniedError(redact(verdict.reason), code="command_denied")
        if answer and not answer["approved"]:
            raise DeniedError(f"{redact(verdict.reason)} Nobody approved it, so it was not run.", code="not_approved")


async def _feed(process: Process, stdin: bytes | AsyncIterable[bytes]) -> None:
    with suppress(BackendError):  # whoever pumps the output reports it
        if isinstance(stdin, bytes):
            await process.write(stdin)
        else:
            async for data in stdin:
                if not await process.write(data):
                    break
        process.end_input()


def checked_input(stdin: Input) -> bytes | AsyncIterable[bytes] | None:
    if stdin is None or isinstance(stdin, AsyncIterable):
        return stdin
    if not isinstance(stdin, str | bytes | bytearray | memoryview):
        raise RequestError(f"stdin must be bytes, text or an async iterable of bytes, not {type(stdin).__name__}.")
    data = stdin.encode(errors="replace") if isinstance(stdin, str) else bytes(stdin)
    if len(data) > MAX_INPUT_BYTES:
        raise RequestError("stdin is over the limit of 50 MiB. Put the data in a workspace file instead.")
    return data


def _encode(command: Command | None, env: Mapping[str, str]) -> tuple[bytes | list[bytes] | None, dict[bytes, bytes]]:
    try:
        words = [os.fsencode(word) for word in ([command] if isinstance(command, str) else command or ())]
        variables = encode_variables(env)
    except (TypeError, UnicodeError, AttributeError):
        raise RequestError("A command, its arguments and its environment must all be valid text.") from None
    everything = b"".join((*words, *variables, *variables.values()))
    if command is not None and not words:
        raise RequestError("The command is an empty list. Name a program, or pass a string for the shell.")
    if len(everything) > MAX_COMMAND_BYTES:
        raise RequestError("The command and its environment are over the limit of 1 MiB. Use stdin or a file.")
    if b"\0" in everything or any(not name or b"=" in name for name in variables):
        raise RequestError("A command cannot hold a NUL character, nor a variable's name '='. Pass such data on stdin.")
    return None if command is None else words[0] if isinstance(command, str) else words, variables
