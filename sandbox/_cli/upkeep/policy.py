"""`sandbox policy`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from ... import PolicyError, SandboxPolicy
from ..._backends.choice import choose, choose_here
from ..._backends.enforcement import describe
from ..._base.text import printable
from ..._policy.model import file_schema, runs_commands, without_credentials
from ..options import BACKEND, Choices, JsonOption, PolicyOption, takes

app = typer.Typer(help="Show, check and explain policies.", no_args_is_help=True, rich_markup_mode=None)


@app.command()
@takes("workspace", *BACKEND, "timeout")
def show(
    chosen: Choices,
    as_json: JsonOption = False,
) -> None:
    """Print the effective policy as a policy file, with the backend that it picks here and why."""
    effective = without_credentials(chosen.effective_policy())
    try:
        enforcement = describe(effective, choose_here(effective, chosen.workspace.stat().st_uid))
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
        choose(policy, lambda mechanism: None)
    except PolicyError as error:
        raise PolicyError(f"{file}: {str(error).replace(' here, so nothing was run', ' on any machine')}") from None
    print(printable(f"{file}: no mistakes."))


@app.command()
def explain(
    command: Annotated[str, typer.Argument(help="A shell command, in quotes.")],
    policy: PolicyOption = "default",
    as_json: JsonOption = False,
) -> None:
    """Show what the command rules say of a command, without running it."""
    from ..._guardrails.rules import CommandRules, Verdict

    effective = SandboxPolicy.find(policy)
    rules = effective.commands
    if not runs_commands(effective):
        verdict = Verdict("deny", None, "The policy runs no commands (allow_bash, read_only).")
    elif rules.allow or rules.deny or rules.ask:
        verdict = CommandRules(rules).judge(command)
    else:
        verdict = Verdict("allow", None, "The policy has no command rules.")
    if as_json:
        print(json.dumps({"action": verdict.action, "rule": verdict.rule, "reason": verdict.reason}))
    else:
        print(printable(f"verdict: {verdict.action}\nrule: {verdict.rule or 'none'}\n{verdict.reason}".rstrip()))


@app.command()
def schema() -> None:
    """Print the JSON Schema of a policy file."""
    print(json.dumps(file_schema(), indent=2))
