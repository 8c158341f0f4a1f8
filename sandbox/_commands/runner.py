"""From a request to a result: checks the arguments and the rules, starts the command, and gathers what it says."""

import math
import os
import re
import shlex
import time
from collections.abc import AsyncIterable, Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import anyio
import anyio.to_thread

from .._backends.enforcement import watches_execs, why_execs_are_unseen
from .._backends.environment import encode_variables
from .._backends.link import Channel
from .._base import stop_mark
from .._base.concurrency import owned_tasks
from .._base.errors import BackendError, DeniedError, RequestError
from .._base.results import RunResult, result_with_output
from .._guardrails.redaction import Redactor
from .._policy.model import SandboxPolicy, runs_commands
from .._policy.users import require_user_allowed
from .._supervisor import frames
from .._workspace.files import AnyPath
from .descriptors import require_spare
from .journal import Journal
from .lifecycle import Lifecycle
from .limits import limit_notices
from .output import Capture, Stream, Updates
from .process import OnOutput, Process

Command = str | Sequence[str]
Input = bytes | str | AsyncIterable[bytes] | None
MAX_COMMAND_BYTES = (1 << 20) + 4096  # 1 MiB of arguments, and room for a program's name.
MAX_INPUT_BYTES = 50 << 20
_USER = re.compile(r"[\w.$-]{1,64}(:[\w.$-]{1,64})?")
_MAX_AT_ONCE = 128  # Further commands wait their turn, and their deadlines start when they do.
_PROCESSES_PER_COMMAND = 8  # An allowance for its reaper, its shell and a pipeline.


class Request(NamedTuple):
    command: Command | None  # None is an interactive shell.
    cwd: AnyPath | None = None
    env: Mapping[str, str] | None = None
    timeout: float | None = None
    terminal_size: tuple[int, int] | None = None
    user: str | int | None = None
    note: str = ""  # A job's.

    def audit_fields(self) -> dict[str, Any]:
        """For the audit log. Variables go by name only: their values may be secrets that the policy does not know."""
        record: dict[str, Any] = {"command": self.command}
        if self.cwd:
            record["cwd"] = str(self.cwd)
        if self.env:
            record["env"] = list(self.env)
        if self.user is not None:
            record["user"] = str(self.user)
        return record


class Runner:
    def __init__(
        self,
        policy: SandboxPolicy,
        directory: Callable[[AnyPath], Awaitable[str]],
        lifecycle: Lifecycle,
        journal: Journal,
        approve: Callable[[str, str], Awaitable[bool]],
        *,
        report_execs: bool = False,
    ) -> None:
        """`directory` checks a `cwd`, and makes it relative to the workspace. `approve` asks the user.

        With `report_execs`, the journal hears of each exec even if the policy has no rules and no audit log.
        """
        self._policy = policy
        self._resolve_directory = directory
        self._lifecycle = lifecycle
        self._journal = journal
        self._approve = approve
        self.env: dict[str, str] = {}  # For every command.
        self._slots = anyio.Semaphore(_commands_at_once(policy), fast_acquire=True)
        # Parsing holds Python's global lock, so more threads would only take turns with the event loop.
        self._one_parser = anyio.CapacityLimiter(1)
        self._rules = None
        if policy.commands.allow or policy.commands.deny or policy.commands.ask:
            from .._guardrails.rules import CommandRules

            self._rules = CommandRules(policy.commands)
        if report_execs or watches_execs(policy):
            self._watch_execs()

    def _watch_execs(self) -> None:
        from .execs import ExecWatch

        obstacle = why_execs_are_unseen(self._policy, self._lifecycle.can, self._lifecycle.plan)
        if obstacle is None:
            self._lifecycle.execs = ExecWatch(self._policy, self._journal, self._approve)

    async def run(
        self, request: Request, stdin: Input, updates: Updates | None, on_output: OnOutput | None
    ) -> RunResult:
        """Run a command to its end, and return its output up to the policy's size."""
        if not isinstance(request.command, str | Sequence):
            raise RequestError("A command is a string for the shell, or a list of arguments.")
        notices_before = self._journal.told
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
        return result_with_output(
            exit_code=code,
            stdout=captures["stdout"].data(),
            stderr=captures["stderr"].data(),
            killed=bool(flags & frames.KILLED),
            timed_out=bool(flags & frames.TIMED_OUT),
            truncated=captures["stdout"].truncated or captures["stderr"].truncated,
            out_of_memory=bool(flags & frames.OUT_OF_MEMORY),
            duration=time.monotonic() - began,
            cpu_time=process.cpu_time,
            peak_memory=process.peak_memory,
            notices=self._journal.notices_since(notices_before),
        )

    def explain(self, flags: int) -> None:
        """Tell the caller of each limit that an exit's flags show was hit."""
        for notice in limit_notices(flags):
            self._journal.notify(notice)

    async def converse(
        self, request: Request, stdin: Input, on_output: OnOutput, resizes: AsyncIterable[tuple[int, int]] | None
    ) -> int:
        """Run an interactive command, by default with no deadline. Returns its exit code, and keeps no output."""

        async def follow_resizes(sizes: AsyncIterable[tuple[int, int]]) -> None:
            async for rows, columns in sizes:
                process.resize(rows, columns)

        keys = checked_input(stdin) or b""
        variables = request.env or {}
        mark = stop_mark.mark_in(variables)
        if mark:
            # The marker is meant for the supervisor's job control, and not for the command.
            others = {name: value for name, value in variables.items() if name != stop_mark.VARIABLE}
            request = request._replace(env=others)
            on_output = self._pausing_at(mark, on_output)
        start = await self.prepare(request, math.inf, has_input=True, mark=mark)
        process = await start()
        async with owned_tasks() as tasks:
            tasks.start_soon(_feed, process, keys)
            if resizes:
                tasks.start_soon(follow_resizes, resizes)
            ended = await process.pump(on_output)
        return ended.code

    def _pausing_at(self, mark: str, on_output: OnOutput) -> OnOutput:
        """The caller suspends this process when it sees the marker, and the user gets their shell back.

        Nothing watches protected paths from then on. So all commands are stopped first, and their work is checked.
        """
        finder = stop_mark.MarkFinder(mark)

        async def pass_on(stream: Stream, data: bytes) -> None:
            link = self._lifecycle.current_link
            if finder.ends_in(data) and link:
                async with link.paused():
                    await self._lifecycle.settle(link)
                    await on_output(stream, data)
            else:
                await on_output(stream, data)

        return pass_on

    async def prepare(
        self, request: Request, default_seconds: float, *, has_input: bool, mark: str = "", is_ours: bool = False
    ) -> Callable[[], Awaitable[Process]]:
        """Check and authorise a command. Returns a function that starts it, whose result must be pumped at once.

        The two are apart so that a command which awaits approval holds none of the slots for running.
        A command that `is_ours` is a stateful shell. Its caller has each line judged, and redacts the output.
        """
        self._require_commands_enabled()
        timeout = _checked_timeout(default_seconds if request.timeout is None else request.timeout)
        variables = self._variables_for(request)
        encoded_command, encoded_variables = _encode(request.command, variables)
        user = self._checked_user(request.user)
        cwd = await self._directory_inside(request.cwd)
        approved: set[str] = set()
        if self._rules and not is_ours:
            approved = await self._authorise(["bash", "-i"] if request.command is None else request.command)
        tag = None
        if self._lifecycle.execs:
            tag = self._lifecycle.execs.tag_for(request.command, approved)

        async def start() -> Process:
            if self._lifecycle.current_link is None:
                require_spare()  # A start takes descriptors, and a lack of them is best told before it begins.
            link = await self._lifecycle.link()
            self._lifecycle.require_awake()
            all_variables = self._lifecycle.variables | encoded_variables
            # These are the arguments of the supervisor's `starter.Request`.
            size = request.terminal_size
            spawn = (encoded_command, cwd, all_variables, timeout, has_input, size, mark.encode(), tag, user)
            channel = link.open(frames.SPAWN, spawn, timeout)
            has_terminal = request.terminal_size is not None
            redactor = Redactor({}) if is_ours else self._journal.redactor
            return Process(channel, self._lifecycle, redactor, terminal=has_terminal)

        return start

    def adopt(self, channel: Channel, *, has_terminal: bool) -> Process:
        """A command that an earlier owner started."""
        return Process(channel, self._lifecycle, self._journal.redactor, terminal=has_terminal)

    def _require_commands_enabled(self) -> None:
        if not runs_commands(self._policy):
            setting = "read_only = true" if self._policy.allow_bash is None else "allow_bash = false"
            raise DeniedError(f"The policy runs no commands ({setting}). Use the file tools.", code="commands_disabled")

    def _checked_user(self, user: str | int | None) -> bytes | None:
        if user is None:
            return None
        if type(user) not in (str, int) or not _USER.fullmatch(str(user)):
            raise RequestError("A user is a name or a number, or USER:GROUP.")
        if not self._lifecycle.can.container:
            # An unconfined supervisor may be the host's root.
            raise DeniedError(
                "`user` needs an image. Use the preset `machine`, or leave `user` out.", code="cannot_change_user"
            )
        require_user_allowed(self._lifecycle.plan.policy.container, str(user))
        return str(user).encode()

    def _variables_for(self, request: Request) -> Mapping[str, str]:
        if not request.env:
            return self.env
        if not self.env:
            return request.env  # It is passed as it is, so that `_encode` can refuse what is no mapping.
        return {**self.env, **request.env}

    async def _directory_inside(self, cwd: AnyPath | None) -> bytes:
        relative = "" if cwd is None else await self._resolve_directory(cwd)
        workdir = self._lifecycle.workdir
        return os.fsencode(os.path.join(workdir, relative) if relative else workdir)

    async def _authorise(self, command: Command) -> set[str]:
        """Apply the policy's command rules. The verdict is in the audit log before anything runs.

        Returns the `ask` rules to which the person has said yes, so that no exec asks about them again.
        """
        assert self._rules is not None
        if isinstance(command, str):
            shown = command
        else:
            command = [os.fspath(word) for word in command]
            shown = shlex.join(command)
        verdict = self._rules.judge_at_once(command)
        if verdict is None:
            verdict = await anyio.to_thread.run_sync(self._rules.judge, command, limiter=self._one_parser)

        redact = self._journal.redactor.text
        answer = {}
        if verdict.action == "ask":
            answer["approved"] = await self._approve(redact(shown), redact(verdict.reason))
        await self._journal.record_before("verdict", command=shown, action=verdict.action, rule=verdict.rule, **answer)
        if verdict.action == "deny":
            raise DeniedError(redact(verdict.reason), code="command_denied")
        if verdict.action == "ask" and not answer["approved"]:
            raise DeniedError(f"{redact(verdict.reason)} Nobody approved it, so it was not run.", code="not_approved")
        if verdict.action == "allow":
            return set()
        return await anyio.to_thread.run_sync(self._rules.rules_asking_about, command, limiter=self._one_parser)


def _commands_at_once(policy: SandboxPolicy) -> int:
    """Few enough that ordinary commands do not reach the limit on processes together."""
    processes = policy.container_limits.processes
    return min(_MAX_AT_ONCE, max(processes // _PROCESSES_PER_COMMAND, 1))


def _checked_timeout(seconds: object) -> float | None:
    """None means no deadline."""
    # A bool is an int to Python. `not seconds > 0` also refuses NaN.
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds > 0:
        raise RequestError("A timeout must be a number of seconds above 0, or math.inf for none.")
    return None if seconds == math.inf else float(seconds)


async def _feed(process: Process, stdin: bytes | AsyncIterable[bytes]) -> None:
    with suppress(BackendError):  # Whoever pumps the output reports it.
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
    """As the supervisor takes them. Whatever it could not pass to `execve` is refused here, where the caller hears."""
    given = [command] if isinstance(command, str) else command
    try:
        words = [os.fsencode(word) for word in given or ()]
        variables = encode_variables(env)
    except (TypeError, UnicodeError, AttributeError):
        raise RequestError("A command, its arguments and its environment must all be valid text.") from None
    if command is not None and not words:
        raise RequestError("The command is an empty list. Name a program, or pass a string for the shell.")
    everything = b"".join((*words, *variables, *variables.values()))
    if len(everything) > MAX_COMMAND_BYTES:
        raise RequestError("The command and its environment are over the limit of 1 MiB. Use stdin or a file.")
    has_bad_name = any(not name or b"=" in name for name in variables)
    if b"\0" in everything or has_bad_name:
        raise RequestError("A command cannot hold a NUL character, nor a variable's name '='. Pass such data on stdin.")

    if command is None:
        return None, variables
    if isinstance(command, str):
        return words[0], variables
    return words, variables
