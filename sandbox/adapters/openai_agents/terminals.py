"""The commands that may outlast one tool call, as jobs. The model knows each by a number."""

from contextlib import suppress
from dataclasses import dataclass

from agents.sandbox.errors import PtySessionNotFoundError
from agents.sandbox.session import pty_types
from agents.sandbox.session.pty_types import PtyExecUpdate

from ... import Job, RunResult, Sandbox, SandboxError
from .._commands import with_remarks

_FIRST_WAIT_SECONDS = 10.0  # The SDK's own clients wait as long, if the call does not say.
_LATER_WAIT_SECONDS = 0.25
# The SDK's tool knows this error by its exact words.
_NO_INPUT = "stdin is not available for this process"


@dataclass
class _Command:
    job: Job
    has_terminal: bool
    cursor: int = 0


class Terminals:
    def __init__(self) -> None:
        self._commands: dict[int, _Command] = {}
        self._told: list[str] = []

    async def begin(
        self, box: Sandbox, job: Job, has_terminal: bool, seconds: float | None, max_tokens: int | None
    ) -> PtyExecUpdate:
        number = pty_types.allocate_pty_process_id(set(self._commands))
        self._commands[number] = _Command(job, has_terminal)
        self._forget_the_oldest_ended()
        if not has_terminal:
            await job.close_input()
        asked = _FIRST_WAIT_SECONDS if seconds is None else seconds
        return await self._update(box, number, pty_types.clamp_pty_yield_time_ms(int(asked * 1000)), max_tokens)

    async def write(
        self, box: Sandbox, number: int, text: str, seconds: float | None, max_tokens: int | None
    ) -> PtyExecUpdate:
        command = self._commands.get(number)
        if command is None:
            raise PtySessionNotFoundError(session_id=number)
        if text and not command.has_terminal:
            raise RuntimeError(_NO_INPUT)
        if text and command.job.running:
            await command.job.write(text)
        asked = _LATER_WAIT_SECONDS if seconds is None else seconds
        wait = pty_types.resolve_pty_write_yield_time_ms(yield_time_ms=int(asked * 1000), input_empty=not text)
        return await self._update(box, number, wait, max_tokens)

    async def stop_all(self) -> None:
        commands, self._commands = self._commands, {}
        for command in commands.values():
            with suppress(SandboxError):  # A job of a sandbox that broke has ended with it.
                await command.job.stop()

    def _forget_the_oldest_ended(self) -> None:
        """The model need never ask how a command ended. The sandbox itself bounds those that run."""
        ended = [number for number, command in self._commands.items() if not command.job.running]
        for number in ended[: -pty_types.PTY_PROCESSES_MAX]:
            del self._commands[number]

    async def _update(self, box: Sandbox, number: int, milliseconds: int, max_tokens: int | None) -> PtyExecUpdate:
        command = self._commands[number]
        exit_code = await command.job.wait(milliseconds / 1000)
        output = await command.job.read(command.cursor)
        command.cursor = output.cursor
        remarks = [notice for notice in box.notices if notice not in self._told]
        self._told = list(box.notices)
        if output.dropped:
            remarks.append(f"The first {output.dropped} bytes of this output were dropped. Send it to a file.")
        if exit_code is not None:
            self._commands.pop(number, None)
            remarks += box.hints(RunResult(exit_code=exit_code, stderr=output.text))
        text, tokens = pty_types.truncate_text_by_tokens(output.text, max_tokens)
        content = with_remarks(text, remarks).encode(errors="replace")
        return PtyExecUpdate(number if exit_code is None else None, content, exit_code, tokens)
