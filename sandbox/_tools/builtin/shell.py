"""The `bash` and `job` tools."""

import re
from collections.abc import Callable
from typing import Literal

from pydantic import BaseModel, Field

from ..._base.errors import RequestError
from ..._base.results import RunResult, ToolResult
from ..._base.text import shorten
from ..._commands.jobs import Job, Jobs
from ..._commands.journal import Journal
from ..._commands.runner import Request, Runner
from ..._policy.model import SandboxPolicy
from ..context import ToolContext
from ..tool import Parameters

_OUTPUT_BUDGET = 26_000
_TO_SEE_ALL = "Send the output to a file, and read or search that."
_SETTLE_SECONDS = 0.3
_COLOURS = re.compile(r"\x1b\[[0-9;:]*[mK]|\x1b\(B")  # they cost a model tokens, and tell it nothing


class Bash(Parameters):
    command: str = Field(min_length=1, description="The shell command")
    timeout_secs: float | None = Field(None, gt=0, description="Kill the command after this many seconds")


class BashWithJobs(Bash):
    background: bool = Field(False, description="Return at once with a job to follow with the job tool")


class JobAction(Parameters):
    action: Literal["list", "read", "send", "stop"]
    id: str | int | None = Field(None, description="The job; needed for all but list")
    input: str | None = Field(None, description="For send: the text to type. End it with a newline to submit it")
    wait_secs: float | None = Field(None, ge=0, description="For read and send: how long to wait for new output")


def shell_tools(policy: SandboxPolicy, has_services: bool) -> list[tuple[str, str, type[Parameters], str]]:
    """The name, description, parameters and label of each."""
    network = {"none": "There is no network.", "open": ""}.get(str(policy.network), "Only some hosts are reachable.")
    if has_services and policy.network == "none":
        network = "There is no network beyond the sandbox's own services."
    description = (
        "Run a shell command in the workspace root, with no terminal and empty stdin. Each call is a new shell. "
        f"It is killed after {policy.bash_timeout:g} s, or timeout_secs (at most {policy.max_timeout:g}). {network}"
    ).strip()
    following = "List background jobs, read a job's new output, send it input, or stop it and all it started."
    return [
        ("bash", description, BashWithJobs if policy.allow_jobs else Bash, "Bash"),
        ("job", following, JobAction, "Job"),
    ]


class Shell:
    def __init__(
        self,
        policy: SandboxPolicy,
        hints: Callable[[RunResult], list[str]],
        runner: Runner,
        jobs: Jobs,
        journal: Journal,
    ) -> None:
        self._policy, self._hints = policy, hints
        self._runner, self._jobs, self._journal = runner, jobs, journal
        self._cursors: dict[str, int] = {}

    async def use(self, name: str, params: BaseModel, context: ToolContext) -> ToolResult:
        if isinstance(params, Bash):
            return await self._bash(params, context)
        assert isinstance(params, JobAction)
        return await self._job(params, context)

    async def _bash(self, params: Bash, context: ToolContext) -> ToolResult:
        asked = params.timeout_secs and min(params.timeout_secs, self._policy.max_timeout)
        if isinstance(params, BashWithJobs) and params.background:
            job = await self._jobs.start(Request(params.command, timeout=asked))
            return await self._news(job, _SETTLE_SECONDS)
        done = await self._runner.run(Request(params.command, timeout=asked), None, context._updates, None)
        details = done.model_dump(mode="json")
        if error := "timeout" if done.timed_out else "out_of_memory" if done.out_of_memory else None:
            details["error"] = error
        return ToolResult.of(self._describe(done, asked), details=details, is_error=error is not None)

    def _describe(self, done: RunResult, asked: float | None) -> str:
        # Each stream may use what the other leaves.
        stdout, stderr = _COLOURS.sub("", done.stdout), _COLOURS.sub("", done.stderr)
        stderr = shorten(stderr, max(_OUTPUT_BUDGET - len(stdout), _OUTPUT_BUDGET // 2), _TO_SEE_ALL)
        stdout = shorten(stdout, _OUTPUT_BUDGET - min(len(stderr), _OUTPUT_BUDGET - 1000), _TO_SEE_ALL)
        parts = [stdout, stderr and f"[stderr]\n{stderr}"]
        if done.timed_out:
            parts.append(
                f"[Timed out after {asked or self._policy.bash_timeout:g} s, and was killed with all it started. "
                f"timeout_secs may be up to {self._policy.max_timeout:g} (max_timeout).]"
            )
        elif done.exit_code or not (stdout or stderr):
            parts.append(f"[exit code {done.exit_code}]")
        parts += [f"[sandbox: {note}]" for note in (*done.notices, *self._hints(done))]
        *leading, last = filter(None, parts)
        return "".join(part if part.endswith("\n") else part + "\n" for part in leading) + last

    async def _job(self, params: JobAction, context: ToolContext) -> ToolResult:
        jobs = self._jobs.by_id
        if params.action == "list":
            listed = [{**_state(job), "command": shorten(str(job.command), 200)} for job in jobs.values()]
            rows = [
                f"{job.id}\t{_in_words(job)}\t{row['command']}" for job, row in zip(jobs.values(), listed, strict=True)
            ]
            return ToolResult.of("\n".join(rows) or "There are no jobs.", details={"jobs": listed})
        if (job := jobs.get(str(params.id))) is None:
            raise RequestError("`id` names no job. Pass one from action='list'.", code="unknown_job")
        if params.action == "stop":
            await job.stop()
        elif params.action == "send":
            if params.input is None:
                raise RequestError("send needs `input`. End it with a newline to submit it.")
            await job.write(params.input)
        wait = _SETTLE_SECONDS if params.wait_secs is None else min(params.wait_secs, self._policy.max_timeout)
        return await self._news(job, wait)

    async def _news(self, job: Job, wait: float) -> ToolResult:
        told = self._journal.told
        output = await job.read(self._cursors.get(job.id, 0), wait=wait, limit=_OUTPUT_BUDGET)
        self._cursors = {id: at for id, at in self._cursors.items() if id in self._jobs.by_id} | {job.id: output.cursor}
        parts = [f"[{output.dropped:,} earlier bytes were dropped.]"] * bool(output.dropped)
        parts += [
            _COLOURS.sub("", output.text).removesuffix("\n") or "[No new output.]",
            f"[Job {job.id} {_in_words(job)}.]",
        ]
        if (await job.read(output.cursor, limit=1)).text:
            parts.append("[There is more output: read again.]")
        parts += [f"[sandbox: {note}]" for note in self._journal.notices_since(told)]
        return ToolResult.of(
            "\n".join(parts), details={**_state(job), "output": output.text, "dropped": output.dropped}
        )


def _state(job: Job) -> dict[str, object]:
    return {"id": job.id, "running": job.running, "exit_code": job.exit_code}


def _in_words(job: Job) -> str:
    return (
        "is running"
        if job.running
        else "was lost"
        if job.exit_code is None
        else f"ended with exit code {job.exit_code}"
    )
