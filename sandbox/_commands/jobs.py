"""Commands that go on in the background."""

import math
import os
import signal as signals
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import anyio
import anyio.abc

from .._backends.link import Link
from .._backends.plan import Plan
from .._base.concurrency import Signal
from .._base.errors import RequestError, SandboxError
from .._base.text import whole_characters
from .descriptors import ShortageExplained
from .journal import Journal
from .output import Stream
from .process import Process
from .runner import MAX_INPUT_BYTES, Command, Request, Runner

_WRITE_SECONDS = 30
_MAX_PIECE = 64 << 10
_MAX_NOTE_CHARACTERS = 8192  # A kept job's note must fit into one frame with its command.


@dataclass(frozen=True, slots=True)
class JobOutput:
    """A piece of a job's output, and the job's state when it was read."""

    text: str  # stdout and stderr, in the order they came
    cursor: int  # pass it to the next read
    dropped: int  # bytes before `text` that the buffer no longer had
    running: bool
    exit_code: int | None


@dataclass(frozen=True, slots=True)
class JobPiece:
    """Bytes that a job wrote to one stream, from `Job.follow`."""

    stream: Stream
    data: bytes
    cursor: int  # just after them
    dropped: int  # bytes before them that the buffer no longer had


class Job:
    """A handle on a background command, from `Sandbox.start`."""

    note = ""  # As it was given to `start`.

    def __init__(self, id: str, command: Command, process: Process, buffer_bytes: int, journal: Journal) -> None:
        self.id, self.command = id, command
        self.exit_code: int | None = None
        self._process, self._limit, self._journal = process, buffer_bytes, journal
        self._buffer = bytearray()
        self._is_stderr = bytearray()  # for each byte of the buffer
        self._followers: dict[object, int] = {}  # the cursor of each
        self._end = 0
        self._failure: SandboxError | None = None
        self._is_stopping = False
        self._changed = Signal()
        self._writing = anyio.Lock()

    @property
    def running(self) -> bool:
        """Whether the command has yet to exit."""
        return self.exit_code is None and self._failure is None

    async def read(self, cursor: int = 0, *, wait: float = 0, limit: int | None = None) -> JobOutput:
        """Up to `limit` bytes of output from `cursor` on, waiting up to `wait` seconds for there to be any."""
        self._require_cursor(cursor)
        with anyio.move_on_after(wait):
            while self.running and not self._slice(cursor, limit).text:
                await self._changed.wait()
        if self._failure and cursor == self._end:
            raise self._failure
        return self._slice(cursor, limit)

    @contextmanager
    def follow(self, cursor: int = 0) -> Iterator[AsyncIterator[JobPiece]]:
        """The output from `cursor` on as bytes, until the job ends. During the block the job waits, and none is lost.

        Example:
            with job.follow() as pieces:
                async for piece in pieces:
                    print(piece.stream, piece.data)
        """
        self._require_cursor(cursor)
        self._followers[follower := object()] = cursor
        try:
            yield self._pieces(follower)
        finally:
            del self._followers[follower]
            self._changed.notify()

    def _require_cursor(self, cursor: int) -> None:
        if not 0 <= cursor <= self._end:
            raise RequestError(f"The cursor must be from 0 to {self._end}. Pass the one that the last read gave.")

    async def _pieces(self, follower: object) -> AsyncIterator[JobPiece]:
        while (cursor := self._followers[follower]) < self._end or self.running:
            if cursor == self._end:
                await self._changed.wait()
                continue
            first = self._end - len(self._buffer)
            start = max(cursor - first, 0)
            is_stderr = self._is_stderr[start]
            other = self._is_stderr.find(1 - is_stderr, start, start + _MAX_PIECE)
            data = bytes(self._buffer[start : start + _MAX_PIECE if other < 0 else other])
            self._followers[follower] = end = first + start + len(data)
            self._changed.notify()
            yield JobPiece("stderr" if is_stderr else "stdout", data, end, first + start - cursor)
        if self._failure:
            raise self._failure

    async def write(self, data: str | bytes) -> None:
        """Send text or bytes to the job's input.

        Raises:
            RequestError: The job has ended, or has not read it within 30 seconds.
        """
        data = data.encode(errors="replace") if isinstance(data, str) else data
        if len(data) > MAX_INPUT_BYTES:
            raise RequestError("The input is over the limit of 50 MiB. Put it in a workspace file instead.")
        await self._journal.record_before("job", job=self.id, action="write", bytes=len(data))
        with anyio.move_on_after(_WRITE_SECONDS):
            async with self._writing:
                if await self._process.write(data):
                    return
        state = "is not reading its input" if self.running else "has ended"
        raise RequestError(f"Job {self.id} {state}, so not all of the input was delivered.", code="input_refused")

    async def close_input(self) -> None:
        """End the job's stdin. On a terminal, write Ctrl-D instead."""
        self._process.end_input()

    async def resize(self, rows: int, columns: int) -> None:
        """Change the size of the job's terminal.

        Raises:
            RequestError: It has none.
        """
        if not self._process.terminal:
            raise RequestError(f"Job {self.id} has no terminal. Start it with pty=True.")
        self._process.resize(rows, columns)

    async def signal(self, number: int) -> None:
        """Signal the job's process group, or its terminal's foreground one."""
        if number not in signals.valid_signals():
            raise RequestError(f"{number!r} is not a signal. Pass one such as signal.SIGINT.")
        await self._journal.record_before("job", job=self.id, action="signal", signal=int(number))
        self._process.signal(number)

    async def wait(self, timeout: float | None = None) -> int | None:
        """The exit code, or None if the job still runs after `timeout` seconds."""
        with anyio.move_on_after(timeout):
            while self.running:
                await self._changed.wait()
        if self._failure:
            raise self._failure
        return self.exit_code

    async def stop(self) -> None:
        """Kill the job and all that it started."""
        self._is_stopping = True
        self._changed.notify()
        await self._process.kill()
        while self.running:
            await self._changed.wait()

    def _slice(self, cursor: int, limit: int | None) -> JobOutput:
        start = max(cursor, self._end - len(self._buffer))
        data = self._buffer[len(self._buffer) - (self._end - start) :][: limit and max(limit, 4)]
        is_last = not self.running and start + len(data) == self._end
        text, used = (data.decode(errors="replace"), len(data)) if is_last else whole_characters(data)
        return JobOutput(text, start + used, start - cursor, self.running, self.exit_code)

    async def _follow(self, explain: Callable[[int], None]) -> None:
        async def keep(stream: Stream, data: bytes) -> None:
            for start in range(0, len(data), self._limit):
                piece = data[start : start + self._limit]
                while (
                    not self._is_stopping
                    and self._end + len(piece) - min(self._followers.values(), default=math.inf) > self._limit
                ):
                    await self._changed.wait()
                self._buffer += piece
                self._is_stderr += bytes([stream == "stderr"]) * len(piece)
                self._end += len(piece)
                del self._buffer[: -self._limit], self._is_stderr[: -self._limit]
                self._changed.notify()

        began = time.monotonic()
        try:
            with ShortageExplained():
                self.exit_code, flags = await self._process.pump(keep)
            explain(flags)
        except SandboxError as error:
            if error.code == "closed":
                self.exit_code = 128 + signals.SIGKILL
            else:
                self._failure = error
        finally:
            self._changed.notify()
        outcome = self._failure.code if self._failure else "ok"
        self._journal.record_ending(
            "job", began, job=self.id, action="ended", outcome=outcome, exit_code=self.exit_code
        )


class Jobs:
    """The jobs of one sandbox."""

    MAX_RUNNING, _MAX_KEPT = 32, 100

    def __init__(self, runner: Runner, tasks: anyio.abc.TaskGroup, plan: Plan, journal: Journal) -> None:
        self._runner = runner
        self._tasks = tasks
        self._plan = plan
        self._journal = journal
        self.by_id: dict[str, Job] = {}
        self._count = self._starting = 0

    async def start(self, request: Request) -> Job:
        if not isinstance(request.note, str) or len(request.note) > _MAX_NOTE_CHARACTERS:
            raise RequestError(f"A job's note is text of at most {_MAX_NOTE_CHARACTERS:,} characters.")
        ended = [job.id for job in self.by_id.values() if not job.running and not job._process.has_processes]
        if len(self.by_id) - len(ended) + self._starting >= self.MAX_RUNNING:
            raise RequestError(f"{self.MAX_RUNNING} jobs are running already. Stop one first.", code="too_many_jobs")
        for id in ended[: -self._MAX_KEPT]:
            del self.by_id[id]
        self._starting += 1
        try:
            process = await (await self._runner.prepare(request, math.inf, has_input=True))()
        finally:
            self._starting -= 1
        self._count += 1
        command = request.command or ""
        if self._plan.keep:
            from . import keeping

            words = command if isinstance(command, str) else [os.fsdecode(word) for word in command]
            label = keeping.JobLabel(id=self._count, command=words, note=request.note, has_terminal=process.terminal)
            keeping.remember_job(process.channel.link, process.channel.number, label)
        return self._add(self._count, command, request.note, process)

    def take_over(self, link: Link) -> None:
        """Go on with the jobs that the supervisor has kept."""
        from . import keeping

        self._count = max(self._count, keeping.kept_job_count(link))
        for number, label in keeping.kept_jobs(link).items():
            process = self._runner.adopt(link.channels[number], has_terminal=label.has_terminal)
            self._add(label.id, label.command, label.note, process)

    def _add(self, number: int, command: Command, note: str, process: Process) -> Job:
        id = str(number)
        job = self.by_id[id] = Job(id, command, process, self._plan.policy.max_output_bytes, self._journal)
        job.note = note
        self._tasks.start_soon(job._follow, self._runner.explain)
        return job

    async def stop_all(self) -> None:
        for job in list(self.by_id.values()):
            await job.stop()
