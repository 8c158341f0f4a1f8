"""The stateful shells of a sandbox on this machine.

Each command passes the pipeline, the rules and protection's checks as one of `run` does. When a shell ends, the next
command gets another, which is given the state that the last whole command reported.
"""

import math
import os
import shlex
import time
from collections.abc import Sequence
from contextlib import suppress

import anyio
import anyio.abc

from .._base.errors import BackendError, RequestError, SandboxError
from .._base.results import Notice, RunResult, result_with_output
from .._commands import shell_process
from .._commands.journal import Journal
from .._commands.lifecycle import Lifecycle
from .._commands.output import Capture, OnUpdate, Stream, Updates
from .._commands.process import Exit, OnOutput
from .._commands.runner import Command, Request, Runner
from .._commands.shell_process import Report, ShellProcess
from .._guardrails.redaction import Redactor
from .._supervisor import frames
from .._tools.pipeline import Pipeline
from .shell import StatefulShell

_MAX_SHELLS = 32
_START_SECONDS = 60
_STREAMS: tuple[Stream, ...] = ("stdout", "stderr")
_KILLED = Exit(137, frames.KILLED)
_WHAT_IS_LOST = (
    "The next command gets a new shell, with the directory, the exported variables and, in bash, the functions and "
    "aliases from before that command. Other variables, options and traps are lost."
)


class Shells:
    def __init__(
        self, runner: Runner, lifecycle: Lifecycle, pipeline: Pipeline, journal: Journal, tasks: anyio.abc.TaskGroup
    ) -> None:
        self.runner = runner
        self.lifecycle = lifecycle
        self.pipeline = pipeline
        self.journal = journal
        self.tasks = tasks
        self.open_ones: list[StatefulShell] = []

    async def open(self, request: Request) -> StatefulShell:
        shell = LocalShell(self, request)
        arguments = request.audit_fields() | {"shell": shell.id}
        del arguments["command"]
        async with self.pipeline.operation("open_shell", arguments):
            if len(self.open_ones) >= _MAX_SHELLS:
                raise RequestError(f"{_MAX_SHELLS} shells are open already. Close one first.", code="too_many_shells")
            self.open_ones.append(shell)
            try:
                await shell.start()
            except BaseException:
                await shell.aclose()
                raise
        return shell


class _Output:
    """What the next command's result will have. Background processes add to it before that command comes."""

    def __init__(self, limit: int, redactor: Redactor) -> None:
        self.captures = {stream: Capture(limit) for stream in _STREAMS}
        self.failure: Exception | None = None  # That of `on_output`.
        self._filters = {stream: redactor.stream() for stream in _STREAMS} if redactor else {}
        self._updates: Updates | None = None
        self._on_output: OnOutput | None = None
        self._command = anyio.CancelScope()
        self._telling = anyio.CancelScope()
        self._turn = anyio.Lock(fast_acquire=True)

    async def listen(self, updates: Updates | None, on_output: OnOutput | None, command: anyio.CancelScope) -> None:
        async with self._turn:
            self._updates = updates
            self._on_output = on_output
            self._command = command
            for stream, capture in self.captures.items():
                await self._tell(stream, capture.data())

    def stop_listening(self) -> None:
        """A listener that never returns must not hold up the end of a shell."""
        self._updates = self._on_output = None
        self._telling.cancel()

    async def add(self, stream: Stream, data: bytes) -> None:
        await self._keep(stream, self._filters[stream].feed(data) if self._filters else data)

    async def finish(self) -> None:
        for stream, stream_filter in self._filters.items():
            await self._keep(stream, stream_filter.flush())

    async def _keep(self, stream: Stream, data: bytes) -> None:
        async with self._turn:
            self.captures[stream].add(data)
            await self._tell(stream, data)

    async def _tell(self, stream: Stream, data: bytes) -> None:
        """It runs in the shell's task, so a listener's failure is handed to the command's."""
        if data and self._updates:
            self._updates.add_output(stream, data)
        if data and self._on_output:
            try:
                with anyio.CancelScope() as self._telling:
                    await self._on_output(stream, data)
            except Exception as error:
                self.failure = error
                self._on_output = None
                self._command.cancel()


class LocalShell(StatefulShell):
    def __init__(self, shells: Shells, request: Request) -> None:
        self.id = os.urandom(8).hex()
        self._marker = shell_process.new_marker()  # It is in a function, which each shell passes on to the next.
        self._shells = shells
        self._request = request
        self._policy = shells.lifecycle.plan.policy
        self._turn = anyio.Lock()
        self._processes: list[ShellProcess] = []  # The last is the shell. Earlier ones have left something running.
        self._report: Report | None = None
        self._is_ready = False
        self._output = self._new_output()

    def _new_output(self) -> _Output:
        return _Output(self._policy.max_output_bytes, self._shells.journal.redactor)

    async def _add_output(self, stream: Stream, data: bytes) -> None:
        if self._is_ready:  # What a shell says of the state that it is given may quote that state.
            await self._output.add(stream, data)

    async def start(self) -> None:
        request = self._request._replace(command=shell_process.program(self._marker))
        if self._report:  # The first directory may have gone since.
            request = request._replace(cwd=None)
        start = await self._shells.runner.prepare(request, math.inf, has_input=True, is_ours=True)
        shell = ShellProcess(await start(), self._marker, self._add_output)
        self._processes = [*(each for each in self._processes if each.process.has_processes), shell]
        self._shells.tasks.start_soon(shell.pump)

        report = None
        try:
            with anyio.move_on_after(_START_SECONDS):
                first = await shell.next_report()
                if first and self._report:
                    await shell.send(self._report.restoring + b"\n:")
                report = await shell.next_report()
        finally:
            self._report = report  # A state that stops a shell from starting is not tried again.
            if report is None:
                await shell.process.kill()
        if isinstance(shell.ending, SandboxError):
            raise shell.ending
        if report is None:
            raise BackendError("The shell did not start. The sandbox needs `bash` or `sh`.")
        self._is_ready = True

    async def run(
        self,
        command: Command,
        *,
        timeout: float | None = None,
        on_update: OnUpdate | None = None,
        on_output: OnOutput | None = None,
    ) -> RunResult:
        if not isinstance(command, str | Sequence):
            raise RequestError("A command is a string for the shell, or a list of arguments.")
        shells = self._shells
        request = Request(command, timeout=timeout)
        arguments = self._request._replace(command=command, cwd=None, env=None).audit_fields() | {"shell": self.id}
        async with shells.pipeline.operation("run", arguments, on_update=on_update) as operation, self._turn:
            self._require_open()
            told = shells.journal.told
            # Only its checks and the rules' verdict are wanted, so what it prepares is never started.
            await shells.runner.prepare(request, math.inf, has_input=False)
            text = command if isinstance(command, str) else shlex.join(map(os.fsdecode, command))
            done = await self._run(text, timeout or self._policy.bash_timeout, operation.updates, on_output)
            operation.ending.update(exit_code=done.exit_code, outcome="timeout" if done.timed_out else "ok")
            return done.model_copy(update={"notices": shells.journal.notices_since(told)})

    async def _run(self, text: str, seconds: float, updates: Updates | None, on_output: OnOutput | None) -> RunResult:
        lifecycle = self._shells.lifecycle
        link = await lifecycle.link()
        lifecycle.require_awake()
        if self._is_ready and (self._processes[-1].ending or not self._processes[-1].process.has_processes):
            self._lose("The shell ended after its last command.")
        if not self._is_ready:
            await self.start()
        shell, output, before = self._processes[-1], self._output, self._report
        assert before is not None
        began = time.monotonic()
        report = None
        try:
            with anyio.move_on_after(seconds) as deadline:
                await output.listen(updates, on_output, deadline)
                await shell.send(os.fsencode(text))
                report = await shell.next_report()
                self._output = self._new_output()
                await output.finish()
        finally:
            output.stop_listening()
            if report is None:
                await self._clear_up(shell)
            else:
                self._report = report
            await lifecycle.settle(link)
        if output.failure:
            raise output.failure
        if isinstance(shell.ending, SandboxError) and report is None:
            raise shell.ending

        ending = _KILLED
        if report:
            ending = Exit(report.code, 0)
        elif isinstance(shell.ending, Exit):
            ending = shell.ending
        await output.finish()
        self._shells.runner.explain(ending.flags)
        return result_with_output(
            stdout=output.captures["stdout"].data(),
            stderr=output.captures["stderr"].data(),
            exit_code=ending.code,
            killed=bool(ending.flags & frames.KILLED),
            timed_out=report is None and deadline.cancelled_caught,
            truncated=any(capture.truncated for capture in output.captures.values()),
            out_of_memory=bool(ending.flags & frames.OUT_OF_MEMORY),
            duration=time.monotonic() - began,
            cpu_time=max(report.cpu_time - before.cpu_time, 0.0) if report else 0.0,
        )

    async def _clear_up(self, shell: ShellProcess) -> None:
        """After a command that made no report."""
        if shell.ending is None:
            await shell.process.kill()
            with anyio.move_on_after(_START_SECONDS, shield=True):
                await shell.wait()  # Its last output belongs to this command.
            self._lose("The command was killed, with its shell and all that the shell had started.")
        else:
            self._lose("The command ended its shell, as `exit`, `exec` or a failure under `set -e` does.")
        self._output = self._new_output()

    def _lose(self, cause: str) -> None:
        self._is_ready = False
        if self in self._shells.open_ones and not self._shells.lifecycle.is_closed:
            self._shells.journal.notify(Notice(f"{cause} {_WHAT_IS_LOST}", "shell_replaced"))

    def _require_open(self) -> None:
        if self not in self._shells.open_ones:
            raise RequestError("The shell is closed. Open another with `shell()`.", code="closed")

    async def aclose(self) -> None:
        with suppress(ValueError):
            self._shells.open_ones.remove(self)
        for shell in self._processes:
            await shell.process.kill()
