"""Judges and records the programs that commands go on to start, as the supervisor reports them.

Under command rules each exec waits for the answer. With only an audit log it does not, and the channel's
window bounds how far the log can fall behind. What arrives is untrusted, like all on the link.
"""

import contextvars
import itertools
import os
import shlex
import struct
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import anyio
import anyio.abc

from .._backends.link import Channel
from .._base.errors import BackendError, SandboxError
from .._base.results import Notice
from .._base.text import printable
from .._policy.model import SandboxPolicy
from .._supervisor import frames
from .journal import Journal

if TYPE_CHECKING:
    from .._guardrails.exec_rules import ExecRules, ExecVerdict, Lineage

ANSWER_SECONDS = 300  # Long enough to reach another terminal. An unattended run still comes to an end.
_MAX_QUESTIONS = 16  # More at once is a flood, which no person could answer.
_MAX_PAYLOAD = frames.MAX_EXEC_BYTES + (64 << 10)  # There is room for the heading and two paths.
_MAX_KEPT_WORDS = 200
_MAX_KEPT_CHARACTERS = 16_000
# A line of up to 4 KiB reaches a pipe in one piece.
_MAX_SHOWN_CHARACTERS = 200
_MAX_LINE_CHARACTERS = 900
# A tag is a command's serial number times this, plus the number of a lineage.
_MAX_LINEAGES = 1 << 16
_MAX_CONTEXTS = 256  # Twice as many commands as run at once.


class _Exec(NamedTuple):
    number: int
    pid: int
    tag: int
    flags: int
    cwd: str
    program: str
    argv: tuple[str, ...]


def unseen_notice(reason: str) -> str:
    return f"Command rules and the audit log see each command, but not the programs that it starts: {reason}."


class ExecWatch:
    """One for each sandbox. It outlives a supervisor that is replaced."""

    def __init__(self, policy: SandboxPolicy, journal: Journal, approve: Callable[[str, str], Awaitable[bool]]) -> None:
        self._commands = commands = policy.commands
        self._may_change_user = "SETUID" in policy.container.capabilities or policy.container.machine
        self._journal = journal
        self._approve = approve
        self._rules: ExecRules | None = None
        if commands.allow or commands.deny or commands.ask:
            from .._guardrails import exec_rules

            self._rules = exec_rules.ExecRules(commands)
        self._serials = itertools.count()
        self._lineages: list[Lineage] = []
        # A question goes to whoever started the command, such as one MCP client among several.
        self._contexts: dict[int, contextvars.Context] = {}

    @property
    def decides(self) -> bool:
        return self._rules is not None

    def tag_for(self, command: str | Sequence[str] | None, approved: Collection[str]) -> int:
        """For a command that is about to start. A person has said yes to it, for the `approved` rules."""
        if self._rules is None:
            return 0
        from .._guardrails.exec_rules import Lineage

        serial = next(self._serials)
        if self._commands.ask:
            self._contexts[serial] = contextvars.copy_context()
            self._contexts.pop(serial - _MAX_CONTEXTS, None)
        # In shell text, an agent is recognised at its own exec.
        is_agent = False
        if command is not None and not isinstance(command, str):
            is_agent = self._rules.is_agent(tuple(map(os.fsdecode, command)))
        return self._tag(serial, Lineage(is_agent, frozenset(approved)))

    def _tag(self, serial: int, lineage: "Lineage") -> int:
        if lineage not in self._lineages:
            if len(self._lineages) == _MAX_LINEAGES:
                raise BackendError("Too many different sets of `ask` rules were approved. Open a new sandbox.")
            self._lineages.append(lineage)
        return serial * _MAX_LINEAGES + self._lineages.index(lineage)

    async def serve(self, channel: Channel) -> None:
        """Runs for as long as the link does. Any failure here ends the sandbox, so nothing runs unwatched."""
        messages = _Messages(channel)
        questions: dict[int, anyio.CancelScope] = {}
        async with anyio.create_task_group() as tasks:
            try:
                while True:
                    await self._handle(await messages.receive(), channel, questions, tasks)
            except (ValueError, struct.error) as error:
                channel.link.fail(BackendError(f"The supervisor broke the protocol ({error})."))
            except SandboxError as error:
                channel.link.fail(BackendError(str(error), code=error.code))
            finally:
                self._record_the_rest(messages)

    async def _handle(
        self,
        message: tuple[int, int, bytes],
        channel: Channel,
        questions: dict[int, anyio.CancelScope],
        tasks: anyio.abc.TaskGroup,
    ) -> None:
        kind, number, payload = message
        if kind == frames.EXEC_UNAVAILABLE:
            self._journal.notify(unseen_notice(payload[:_MAX_SHOWN_CHARACTERS].decode(errors="replace")))
        elif kind == frames.EXEC_WITHDRAWN:
            if number in questions:
                questions[number].cancel()
        elif self._rules is None:
            # Most programs run already. Waiting for the log is what holds up later ones when it is slow.
            attempt = _decode(message)
            await self._journal.record_before("exec", **_fields(attempt, "allow", None))
            if number:  # One with long arguments waits for its record.
                channel.send(frames.DATA, frames.encode(frames.EXEC_ALLOWED, number, frames.NUMBER.pack(attempt.tag)))
        else:
            attempt = _decode(message)
            verdict = self._judge(self._rules, attempt)
            if verdict.action != "ask" or len(questions) >= _MAX_QUESTIONS or number in questions:
                await self._answer(channel, attempt, verdict, is_approved=False)
                return
            questions[number] = anyio.CancelScope()
            context = self._contexts.get(attempt.tag // _MAX_LINEAGES) or contextvars.copy_context()
            context.copy().run(tasks.start_soon, self._ask, channel, attempt, verdict, questions)

    def _judge(self, rules: "ExecRules", attempt: _Exec) -> "ExecVerdict":
        from .._guardrails.exec_rules import ExecVerdict, Lineage

        number = attempt.tag % _MAX_LINEAGES
        # A process that has changed its tag to one that we never gave is held to the most.
        caller = self._lineages[number] if number < len(self._lineages) else Lineage(speaks_for_agent=True)
        # Another user's memory is closed to the supervisor. The operator has granted that change, as apt needs it.
        if attempt.flags == frames.EXEC_UNREADABLE and self._may_change_user:
            return ExecVerdict("allow", None, caller)
        if attempt.flags:  # A denied word could be among those that we have not got.
            return ExecVerdict("deny", None, caller)
        return rules.judge(attempt.program, attempt.argv, caller)

    async def _ask(
        self, channel: Channel, attempt: _Exec, verdict: "ExecVerdict", questions: dict[int, anyio.CancelScope]
    ) -> None:
        command = self._redacted(attempt)
        reason = self._journal.redactor.text(self._reason(attempt, verdict))
        is_approved = False
        try:
            with questions[attempt.number], anyio.move_on_after(ANSWER_SECONDS):
                is_approved = await self._approve(command, reason)
        except BaseException:  # The sandbox is ending.
            self._journal.record_after("exec", **_fields(attempt, "ask", verdict.rule), approved=False)
            raise
        finally:
            del questions[attempt.number]
        try:
            await self._answer(channel, attempt, verdict, is_approved=is_approved)
        except SandboxError as error:
            channel.link.fail(BackendError(str(error), code=error.code))

    async def _answer(self, channel: Channel, attempt: _Exec, verdict: "ExecVerdict", *, is_approved: bool) -> None:
        """The record comes first, so that nothing runs unrecorded."""
        fields = _fields(attempt, verdict.action, verdict.rule)
        if verdict.action == "ask":
            fields["approved"] = is_approved
        try:
            await self._journal.record_before("exec", **fields)
        except BackendError as error:
            self._refuse(channel, attempt, Notice(str(error), error.code))
            return

        if verdict.action == "allow" or is_approved:
            tag = self._tag(attempt.tag // _MAX_LINEAGES, verdict.lineage)
            channel.send(frames.DATA, frames.encode(frames.EXEC_ALLOWED, attempt.number, frames.NUMBER.pack(tag)))
        elif verdict.action == "ask":
            text = f"{self._reason(attempt, verdict)} Nobody approved it, so it was not run."
            self._refuse(channel, attempt, Notice(text, "not_approved"))
        else:
            self._refuse(channel, attempt, Notice(self._reason(attempt, verdict), "command_denied"))

    def _refuse(self, channel: Channel, attempt: _Exec, notice: Notice) -> None:
        self._journal.notify(notice)
        text = _start_of(printable(self._journal.redactor.text(notice)), _MAX_LINE_CHARACTERS)
        line = f"sandbox: {text}\n".encode(errors="replace")
        channel.send(frames.DATA, frames.encode(frames.EXEC_REFUSED, attempt.number, line))

    def _reason(self, attempt: _Exec, verdict: "ExecVerdict") -> str:
        if attempt.flags & frames.EXEC_CUT_SHORT:
            return "A program was not run, since its arguments are too long to check. Put long text in a file."
        if attempt.flags:
            return (
                "A program was not run, since the command rules cannot read its arguments: the process that "
                "starts it has become another user, or its own file is not readable."
            )
        shown = f"`{_start_of(self._redacted(attempt), _MAX_SHOWN_CHARACTERS)}`"
        if verdict.action == "ask":
            return f"{shown} needs approval, by the rule {verdict.rule!r}."
        if verdict.rule is not None:
            return f"The policy denies {shown} by the rule {verdict.rule!r}. Do without it."
        allowed = ", ".join(map(repr, self._commands.allow))
        return f"{shown} is not on the policy's allow-list. Use only: {allowed}."

    def _redacted(self, attempt: _Exec) -> str:
        """Each word is redacted first, since quoting or a cut could make a secret unrecognisable."""
        argv = list(attempt.argv or [attempt.program])
        if os.path.basename(argv[0]) != os.path.basename(attempt.program):
            argv[0] = attempt.program  # The person must not be shown one program, and approve another.
        return shlex.join(map(self._journal.redactor.text, _bounded(argv)))

    def _record_the_rest(self, messages: "_Messages") -> None:
        """What was reported just before the link ended has run, unless it was waiting for our answer."""
        if self._rules is not None:
            return
        with suppress(ValueError, struct.error, BackendError):
            while message := messages.receive_now():
                self._journal.record_after("exec", **_fields(_decode(message), "allow", None))


class _Messages:
    """The frames that travel inside the channel's data."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._decoder = frames.Decoder(_MAX_PAYLOAD)
        self._decoded: Iterator[tuple[int, int, bytes]] = iter(())

    async def receive(self) -> tuple[int, int, bytes]:
        while (message := next(self._decoded, None)) is None:
            self._take(*await self._channel.receive())
        return message

    def receive_now(self) -> tuple[int, int, bytes] | None:
        while (message := next(self._decoded, None)) is None:
            frame = self._channel.receive_now()
            if frame is None:
                return None
            self._take(*frame)
        return message

    def _take(self, kind: int, data: bytes) -> None:
        if kind != frames.DATA:
            raise BackendError("The supervisor can no longer watch the programs that commands start.")
        self._decoded = iter(self._decoder.feed(data))


def _decode(message: tuple[int, int, bytes]) -> _Exec:
    """Raises ValueError or struct.error if it is no well-formed report."""
    kind, number, payload = message
    if kind != frames.EXEC:
        raise ValueError("a frame that was not asked for")
    pid, tag, flags = frames.EXEC_HEADING.unpack_from(payload)
    cwd, program, *argv = os.fsdecode(payload[frames.EXEC_HEADING.size :]).split("\0")
    if not 0 <= tag <= frames.MAX_TAG:
        raise ValueError("a tag that no process can have")
    return _Exec(number, pid, tag, flags, cwd, program, tuple(argv))


def _start_of(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    return f"{text[:limit]}…"


def _bounded(argv: Sequence[str]) -> list[str]:
    """Only whole words are left out. The audit log shortens a long one, after it has been redacted."""
    kept: list[str] = []
    size = 0
    for word in argv[:_MAX_KEPT_WORDS]:
        if size > _MAX_KEPT_CHARACTERS:
            break
        kept.append(word)
        size += len(word)
    if len(kept) < len(argv):
        kept.append(f"[{len(argv) - len(kept)} more arguments]")
    return kept


def _fields(attempt: _Exec, action: str, rule: str | None) -> dict[str, Any]:
    fields = {
        "command": _bounded(attempt.argv),
        "program": attempt.program,
        "cwd": attempt.cwd,
        "pid": attempt.pid,
        "action": action,
        "rule": rule,
    }
    if attempt.flags:
        fields["incomplete"] = True
    return fields
