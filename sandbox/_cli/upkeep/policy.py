"""`sandbox policy`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from ... import PolicyError, SandboxPolicy, manage
from ..._base.text import printable
from ..choices import BACKEND, Choices
from ..options import JsonOption, PolicyOption, takes

app = typer.Typer(help="Show, check and explain policies.", no_args_is_help=True, rich_markup_mode=None)


@app.command()
@takes("workspace", *BACKEND, "timeout")
def show(
    chosen: Choices,
    as_json: JsonOption = False,
) -> None:
    """Print the effective policy as a policy file, with the backend that it picks here and why."""
    effective = manage.without_credentials(chosen.effective_policy())
    try:
        enforcement = manage.explain_policy(effective, chosen.directory_for(effective))
    except PolicyError:
        if not as_json:
            print(printable(effective.to_toml()))
        raise
    if as_json:
        print(json.dumps({"policy": effective.model_dump(mode="json"), **enforcement.model_dump()}, indent=2))
        return
    notes = [f"backend: {enforcement.backend} ({enforcement.mechanism})", f"why: {enforcement.reason}"]
    notes += [f"enforced: {claim}" for claim in enforcement.enforced]
    notes += [f"not enforced: {gap}" for gap in enforcement.not_enforced]
    print(printable("".join(f"# {' '.join(note.split())}\n" for note in notes) + "\n" + effective.to_toml()), end="")


@app.command()
def check(file: Annotated[str, typer.Argument(help="A TOML or JSON policy file.")]) -> None:
    """Name the file, the key and the remedy for each mistake. Exits 1 if there is any."""
    policy = SandboxPolicy.find(f"./{file}" if "/" not in file and Path(file).exists() else file)
    try:
        manage.check_policy(policy)
    except PolicyError as error:
        raise PolicyError(f"{file}: {error}") from None
    print(printable(f"{file}: no mistakes."))


@app.command()
def explain(
    command: Annotated[str, typer.Argument(help="A shell command, in quotes.")],
    policy: PolicyOption = "default",
    as_json: JsonOption = False,
) -> None:
    """Show what the command rules say of a command, without running it."""
    verdict = manage.explain_command(SandboxPolicy.find(policy), command)
    if as_json:
        print(json.dumps(asdict(verdict)))
    else:
        print(printable(f"verdict: {verdict.action}\nrule: {verdict.rule or 'none'}\n{verdict.reason}".rstrip()))


@app.command()
def schema() -> None:
    """Print the JSON Schema of a policy file."""
    print(json.dumps(manage.policy_schema(), indent=2))
