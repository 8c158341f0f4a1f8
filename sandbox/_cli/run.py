"""The options and the help of `sandbox run`. `running.py` does the work."""

from typing import Annotated

import typer

from .choices import SANDBOX, Choices
from .options import JsonOption, UserOption, option, takes
from .running import OutwardLinks, run_command

_LINKS_HELP = "What to do about new links that lead out of the workspace. The default is report in CI, else ignore."


@takes(*SANDBOX, "name", "timeout")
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
    user: UserOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run one command in the sandbox, and exit with its code.

    The exit code is 124 when the deadline passes, and 125 when the sandbox itself fails or refuses.

    \b
    sandbox run -- pytest -q
    sandbox run --policy ci -- 'make && make test'
    sandbox run --policy claude --tty -- claude
    sandbox run --policy machine --image debian:12 -- whoami
    sandbox run --id NAME -- git status
    """
    code = run_command(
        chosen,
        command,
        tty=tty,
        publish=publish,
        review=review,
        ignored=ignored,
        outward_links=outward_links,
        user=user,
        as_json=as_json,
    )
    raise typer.Exit(code)
