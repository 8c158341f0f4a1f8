"""`sandbox run`."""

import json
import os
import re
import shlex
import signal
from contextlib import nullcontext
from enum import StrEnum
from typing import Annotated

import anyio
import typer

from .. import DeniedError, FileError, RequestError, RunResult, Sandbox
from .._base.results import notices_with
from .github import workflow_guard
from .held import told_and_asked
from .links import watching_links
from .options import (
    SANDBOX,
    SANDBOX_FAILED,
    Choices,
    JsonOption,
    complain,
    opened,
    option,
    run_interruptibly,
    takes,
)
from .output import command_output
from .shell import converse, require_terminal
from .terminal import TerminalUI, read_input

_TIMED_OUT = 124
_MAX_NAMED = 10


class OutwardLinks(StrEnum):
    IGNORE = "ignore"
    REPORT = "report"
    FAIL = "fail"


_LINKS_HELP = "What to do about new links that lead out of the workspace. The default is report in CI, else ignore."


@takes(*SANDBOX, "timeout")
def run(
    chosen: Choices,
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="One for the shell, or an argv.")],
    tty: Annotated[
        bool, typer.Option("--tty", "-t", help="Give it a terminal. Only --timeout then sets a deadline.")
    ] = False,
    publish: Annotated[
        list[str] | None,
        option("--publish", "[HOST_PORT:]PORT", "Reach a server inside from this machine's loopback. Repeats."),
    ] = None,
    review: Annotated[
        bool, typer.Option("--review", help="Afterwards, show the changes and ask to keep them.")
    ] = False,
    ignored: Annotated[bool, typer.Option("--include-ignored", help="Let --review cover ignored files too.")] = False,
    outward_links: Annotated[OutwardLinks | None, typer.Option(case_sensitive=False, help=_LINKS_HELP)] = None,
    as_json: JsonOption = False,
) -> None:
    """Run one command in the sandbox, and exit with its code.

    The exit code is 124 when the deadline passes, and 125 when the sandbox itself fails or refuses.

    \b
    sandbox run -- pytest -q
    sandbox run --policy ci -- 'make && make test'
    sandbox run --policy claude --tty -- claude
    """
    if review:
        from .. import manage
        from .upkeep import checkpoints
    denials: list[str] = []
    links: list[str] = []
    reviews = []
    boxes: list[Sandbox] = []

    async def work() -> int:
        box = chosen.sandbox(is_for_one_command=True)
        box.set_ui(TerminalUI.if_present())
        ports = [_ports(each) for each in publish or ()]
        if tty:
            require_terminal("--tty needs a terminal on stdin and stdout. In a script, leave it out.")
        if tty and as_json:
            raise RequestError("Give --tty or --json, not both.")
        if review and (chosen.server or box.policy.filesystem.workspace == "private"):
            raise RequestError("A private or remote run is reviewed with `sandbox diff`. Leave --review out.")
        if review:
            checkpoints.require_reviewer()
        async with opened(box):
            boxes.append(box)
            if review:
                reviews.append(
                    (box.policy, await box.checkpoint("before sandbox run --review", include_ignored=ignored))
                )
            for host_port, port in ports:
                await _publish(box, host_port, port)
            words, seconds = command[0] if len(command) == 1 else command, chosen.seconds
            try:
                done = await (_on_a_terminal(box, words, seconds) if tty else _stream(box, words, seconds, as_json))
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
        if summary := _summary(denials):
            complain(summary)
        if done.timed_out:
            complain(
                f"Killed after {seconds or box.policy.bash_timeout:g} s. Allow more with --timeout; 0 sets no deadline."
            )
        return _TIMED_OUT if done.timed_out else done.exit_code

    async def watched_work() -> int:
        watches = _checks_links(outward_links) and not chosen.server
        with watching_links(chosen.workspace, links) if watches else nullcontext():
            return await work()

    with workflow_guard({"Denied by the sandbox": denials, "Links that lead out of the workspace": links}):
        with told_and_asked(chosen, boxes, is_screen_lent=tty) as telling:
            code = run_interruptibly(watched_work)
        for finding in links:
            complain(finding)
    if links and outward_links is OutwardLinks.FAIL:
        code = SANDBOX_FAILED
    for used_policy, since in reviews:
        with manage.open_checkpoints(chosen.workspace, used_policy) as history:
            checkpoints.review(history, since)
    raise typer.Exit(code)


def _checks_links(choice: OutwardLinks | None) -> bool:
    """It takes two walks of the whole tree, so by default only where the next step runs unattended."""
    if choice is not None:
        return choice is not OutwardLinks.IGNORE
    return any(os.environ.get(name, "").lower() not in ("", "0", "false") for name in ("CI", "GITHUB_ACTIONS"))


def _ports(given: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"(?:([0-9]{1,5}):)?([0-9]{1,5})", given)):
        raise RequestError(f"--publish: {given!r} is no port. Write 3000, or 8080:3000 for port 8080 of this machine.")
    return int(found[1] or found[2]), int(found[2])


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


def _summary(notices: list[str]) -> str | None:
    """Comes last, where a long output cannot push it off the screen."""
    denials = notices_with("host_denied", notices)
    hosts = list(dict.fromkeys(denial.details["destination"] for denial in denials))
    if not hosts:
        return None
    flags = " ".join(f"--allow-host {shlex.quote(host)}" for host in hosts[:_MAX_NAMED])
    if len(hosts) > _MAX_NAMED:
        flags += f" (and {len(hosts) - _MAX_NAMED} more)"
    noun = "destination" if len(hosts) == 1 else "destinations"
    return f"Denied: {len(hosts)} {noun}. For one run, allow with: {flags}"


async def _on_a_terminal(box: Sandbox, command: str | list[str], seconds: float | None) -> RunResult:
    with anyio.move_on_after(seconds):
        return RunResult(exit_code=await converse(box, command, {}))
    return RunResult(exit_code=128 + signal.SIGKILL, killed=True, timed_out=True)


async def _stream(box: Sandbox, command: str | list[str], seconds: float | None, quiet: bool) -> RunResult | None:
    """None if the reader of our output has gone."""
    outputs = {"stdout": command_output(1), "stderr": command_output(2)}

    async def pass_on(stream: str, data: bytes) -> None:
        try:
            await outputs[stream].write(data)
        except BrokenPipeError:
            raise
        except OSError as error:
            raise FileError(
                f"The command was stopped, since its {stream} cannot be written: {error.strerror}."
            ) from None

    try:
        done = await box.run(command, stdin=read_input(), timeout=seconds, on_output=None if quiet else pass_on)
        for notice in {await output.finish() for output in outputs.values()}:
            if notice:
                complain(notice)
        return done
    except BrokenPipeError:
        return None
    finally:
        for output in outputs.values():
            output.reset()
