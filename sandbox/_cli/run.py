"""`sandbox run`."""

import os
import signal
from contextlib import nullcontext
from enum import StrEnum
from typing import Annotated

import typer

from .. import DeniedError, FileError, RunResult, Sandbox
from .github import workflow_guard
from .links import watching_links
from .options import (
    SANDBOX,
    SANDBOX_FAILED,
    Choices,
    JsonOption,
    complain,
    run_interruptibly,
    takes,
)
from .terminal import COLOUR_ONLY, Output, TerminalUI, read_input
from .upkeep import checkpoints

_TIMED_OUT = 124


class OutwardLinks(StrEnum):
    IGNORE = "ignore"
    REPORT = "report"
    FAIL = "fail"


_LINKS_HELP = "What to do about new links that lead out of the workspace. The default is report in CI, else ignore."


@takes(*SANDBOX, "timeout")
def run(
    chosen: Choices,
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="One for the shell, or an argv.")],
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
    """
    denials: list[str] = []
    links: list[str] = []
    reviews = []

    async def work() -> int:
        box = chosen.sandbox()
        box.set_ui(TerminalUI.if_present())
        if review:
            checkpoints.require_reviewer()
        async with box:
            if review:
                reviews.append(
                    (box.policy, await box.checkpoint("before sandbox run --review", include_ignored=ignored))
                )
            try:
                done = await _stream(box, command[0] if len(command) == 1 else command, quiet=as_json)
            except DeniedError as error:
                denials.append(str(error))
                raise
        denials.extend(dict.fromkeys(box.notices))
        if done is None:
            return 128 + signal.SIGPIPE
        if as_json:
            print(done.model_dump_json())
        for note in (*done.notices, *box.hints(done)):
            complain(note)
        if done.timed_out:
            complain(f"Killed after {box.policy.bash_timeout:g} s. Allow more with --timeout; 0 sets no deadline.")
        return _TIMED_OUT if done.timed_out else done.exit_code

    async def watched_work() -> int:
        with watching_links(chosen.workspace, links) if _checks_links(outward_links) else nullcontext():
            return await work()

    with workflow_guard({"Denied by the sandbox": denials, "Links that lead out of the workspace": links}):
        code = run_interruptibly(watched_work)
        for finding in links:
            complain(finding)
    if links and outward_links is OutwardLinks.FAIL:
        code = SANDBOX_FAILED
    for used_policy, since in reviews:
        with checkpoints.opened_history(chosen.workspace, used_policy) as history:
            checkpoints.review(history, since)
    raise typer.Exit(code)


def _checks_links(choice: OutwardLinks | None) -> bool:
    """It takes two walks of the whole tree, so by default only where the next step runs unattended."""
    if choice is not None:
        return choice is not OutwardLinks.IGNORE
    return any(os.environ.get(name, "").lower() not in ("", "0", "false") for name in ("CI", "GITHUB_ACTIONS"))


async def _stream(box: Sandbox, command: str | list[str], *, quiet: bool) -> RunResult | None:
    """None if the reader of our output has gone."""
    outputs = {"stdout": Output(1, COLOUR_ONLY), "stderr": Output(2, COLOUR_ONLY)}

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
        return await box.run(command, stdin=read_input(), on_output=None if quiet else pass_on)
    except BrokenPipeError:
        return None
    finally:
        for output in outputs.values():
            output.reset()
