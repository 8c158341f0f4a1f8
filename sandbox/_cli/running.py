"""The work of `sandbox run`, apart from the reading of its options."""

import json
import os
import shlex
import signal
from contextlib import nullcontext
from enum import StrEnum

import anyio

from .. import DeniedError, RequestError, RunResult, Sandbox
from .._base.results import notices_with
from .choices import Choices, opened
from .endings import SANDBOX_FAILED, TIMED_OUT, complain, denial_summary, timeout_message, unwritable
from .github import workflow_guard
from .held import told_and_asked
from .interrupting import run_interruptibly
from .lending import converse, require_terminal
from .links import watching_links
from .output import command_output
from .ports import parse_ports
from .terminal import TerminalUI, read_input


class OutwardLinks(StrEnum):
    IGNORE = "ignore"
    REPORT = "report"
    FAIL = "fail"


def run_command(
    chosen: Choices,
    command: list[str],
    *,
    tty: bool = False,
    publish: list[str] | None = None,
    review: bool = False,
    ignored: bool = False,
    outward_links: OutwardLinks | None = None,
    user: str | None = None,
    as_json: bool = False,
) -> int:
    """Returns the exit code."""
    if review:
        from .. import manage
        from .upkeep import checkpoints
    denials: list[str] = []
    links: list[str] = []
    reviews = []
    boxes: list[Sandbox] = []

    async def work() -> int:
        words = command[0] if len(command) == 1 else command
        label = words if isinstance(words, str) else shlex.join(words)
        if chosen.joined:
            _refuse_for_joining(publish=publish, review=review, include_ignored=ignored, outward_links=outward_links)
        box = chosen.sandbox(label, is_for_one_command=True, sets_env=True, has_terminal=tty)
        box.set_ui(TerminalUI.if_present())
        ports = [parse_ports(each, "--publish") for each in publish or ()]
        if tty:
            require_terminal("--tty needs a terminal on stdin and stdout. In a script, leave it out.")
        if tty and as_json:
            raise RequestError("Give --tty or --json, not both.")
        if review and (chosen.server or box.policy.filesystem.workspace == "private"):
            raise RequestError("A private or remote run is reviewed with `sandbox diff`. Leave --review out.")
        if review and chosen.directory_for(box.policy) is None:
            raise RequestError("A machine has no directory of yours to review. Add --workspace, or leave --review out.")
        if review:
            checkpoints.require_reviewer()
        async with opened(box, chosen):
            boxes.append(box)
            if chosen.joined:
                box.set_env(chosen.variables())
            if review:
                reviews.append(
                    (box.policy, await box.checkpoint("before sandbox run --review", include_ignored=ignored))
                )
            for host_port, port in ports:
                await _publish(box, host_port, port)
            seconds = chosen.seconds
            try:
                running = (
                    _on_a_terminal(box, words, seconds, user) if tty else _stream(box, words, seconds, user, as_json)
                )
                done = await running
            except DeniedError as error:
                denials.append(str(error))
                raise
        denials.extend(dict.fromkeys(box.notices))
        if done is None:
            return 128 + signal.SIGPIPE
        if as_json:
            print(json.dumps(done.model_dump(mode="json"), separators=(",", ":")))  # ASCII, so no control sequences
        # A program on a terminal returns no notices of its own, and the last check comes after a result.
        for note in dict.fromkeys((*done.notices, *box.notices, *box.hints(done))):
            if note not in telling.printed:
                complain(note)
        if denied := [each.details["destination"] for each in notices_with("host_denied", denials)]:
            complain(denial_summary(denied, joined=chosen.joined))
        if done.timed_out:
            complain(timeout_message(seconds or box.policy.bash_timeout))
        return TIMED_OUT if done.timed_out else done.exit_code

    async def watched_work() -> int:
        watches = _checks_links(outward_links) and not (chosen.server or chosen.joined)
        directory = chosen.directory_for(chosen.effective_policy()) if watches else None
        with watching_links(directory, links) if directory else nullcontext():
            return await work()

    with workflow_guard({"Denied by the sandbox": denials, "Links that lead out of the workspace": links}):
        with told_and_asked(chosen, boxes, is_screen_lent=tty) as telling:
            code = run_interruptibly(watched_work)
        for finding in links:
            complain(finding)
    if links and outward_links is OutwardLinks.FAIL:
        code = SANDBOX_FAILED
    for used_policy, since in reviews:
        with manage.open_checkpoints(chosen.directory, used_policy) as history:
            checkpoints.review(history, since)
    return code


def _checks_links(choice: OutwardLinks | None) -> bool:
    """It takes two walks of the whole tree, so by default only where the next step runs unattended."""
    if choice is not None:
        return choice is not OutwardLinks.IGNORE
    return any(os.environ.get(name, "").lower() not in ("", "0", "false") for name in ("CI", "GITHUB_ACTIONS"))


async def _publish(box: Sandbox, host_port: int, port: int) -> None:
    if host_port == port and box.policy.network == "open" and box.enforcement.backend == "local" and not box.id:
        return  # the loopback is this machine's own
    try:
        complain(f"Port {port} is at {(await box.forward(port, host_port=host_port)).url}")
    except RequestError as error:
        if "host_port" not in error.details:
            raise
        raise RequestError(
            f"Cannot listen on port {host_port}: {error.details['reason']}. Pass --publish 0:{port} for any free one."
        ) from None


def _refuse_for_joining(**given: object) -> None:
    for name, value in given.items():
        if value:
            remedy = "Use `sandbox publish`." if name == "publish" else "Leave it out, or leave out --id."
            raise RequestError(f"--{name.replace('_', '-')} cannot apply to a sandbox that runs already. {remedy}")


async def _on_a_terminal(box: Sandbox, command: str | list[str], seconds: float | None, user: str | None) -> RunResult:
    with anyio.move_on_after(seconds):
        return RunResult(exit_code=await converse(box, command, {}, user))
    return RunResult(exit_code=128 + signal.SIGKILL, killed=True, timed_out=True)


async def _stream(
    box: Sandbox, command: str | list[str], seconds: float | None, user: str | None, quiet: bool
) -> RunResult | None:
    """None if the reader of our output has gone."""
    outputs = {"stdout": command_output(1), "stderr": command_output(2)}

    async def pass_on(stream: str, data: bytes) -> None:
        try:
            await outputs[stream].write(data)
        except OSError as error:
            raise unwritable(stream, error) from None

    try:
        done = await box.run(
            command, stdin=read_input(), timeout=seconds, user=user, on_output=None if quiet else pass_on
        )
        for notice in {await output.finish() for output in outputs.values()}:
            if notice:
                complain(notice)
        return done
    except BrokenPipeError:
        return None
    finally:
        for output in outputs.values():
            output.reset()
