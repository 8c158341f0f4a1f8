"""`sandbox tools` and `sandbox tools trust`."""

import json
import logging
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from ... import RequestError, SandboxPolicy, ToolStatus, manage
from ..._base.text import printable
from ..choices import BACKEND, TOOLS, Choices
from ..endings import complain
from ..options import JsonOption, PolicyOption, WorkspaceOption, print_table, run_and_exit, takes
from ..terminal import claim_stdout

app = typer.Typer(rich_markup_mode=None)

_HEADINGS = {"approved": "Approved", "revoked": "Withdrew the approval of", "not_approved": "Not approved:"}


@app.callback(invoke_without_command=True)
@takes("workspace", *BACKEND, *TOOLS, "server", "id")
def tools(
    chosen: Choices,
    context: typer.Context,
    as_json: JsonOption = False,
) -> None:
    """List each tool's source and state, and the modules that were not loaded."""
    if context.invoked_subcommand:
        if any(getattr(context.get_parameter_source(name), "name", "") == "COMMANDLINE" for name in context.params):
            raise RequestError(f"Put the options after `{context.invoked_subcommand}`.")
        return

    async def work() -> int:
        box = chosen.sandbox()
        logging.getLogger("sandbox.loading").disabled = True  # the listing says it all
        with open(claim_stdout(), "w", encoding="utf-8") as output:
            async with box:
                inventory = box.inventory
            listed = [_described(status) for status in inventory.tools.values()]
            modules = [
                {"path": each.path, "origin": each.origin, "state": each.state, "reason": each.reason}
                for each in inventory.modules
            ]
            with redirect_stdout(output):
                if as_json:
                    print(json.dumps({"tools": listed, "modules": modules}, indent=2))
                else:
                    _print(listed, modules)
        return 0

    run_and_exit(work)


def _described(status: ToolStatus) -> dict[str, Any]:
    facts = {
        "read_only": status.tool.read_only,
        "source": status.source,
        "state": status.state,
        "reason": status.reason,
        "runs": status.runs,
    }
    return status.tool.to_anthropic() | facts


def _print(listed: list[dict[str, Any]], modules: list[dict[str, str]]) -> None:
    rows = [[each["name"], each["state"], _place(each), each["source"], each["reason"]] for each in listed]
    print_table(["TOOL", "STATE", "RUNS", "SOURCE", "WHY"], rows)
    for module in modules:
        if module["state"] != "loaded" or module["reason"]:
            heading = f"{module['state'].replace('_', ' ')}: {module['path']} ({module['origin']})"
            print(f"\n{_one_line(heading)}\n  {_one_line(module['reason'])}")


def _place(tool: dict[str, Any]) -> str:
    return "" if tool["source"] == "built-in" else str(tool["runs"])


def _one_line(untrusted: str) -> str:
    return printable(untrusted).replace("\n", "\\n")


@app.command()
def trust(
    paths: Annotated[
        list[Path] | None, typer.Argument(metavar="[PATH]...", help="Modules or folders; by default, all discovered.")
    ] = None,
    workspace: WorkspaceOption = Path(),
    policy: PolicyOption = "default",
    revoke: Annotated[bool, typer.Option("--revoke", help="Withdraw the approval instead.")] = False,
) -> None:
    """Approve tool modules in the workspace, with the files beside them, as they are now.

    Read them first: Python ones will run on the host, outside the sandbox, and TypeScript ones are not held to command
    rules. This command runs none of them.
    """
    change = manage.revoke_tools if revoke else manage.approve_tools
    results = change(workspace, SandboxPolicy.find(policy), paths or ())
    for each in results:
        if each.state == "failed":
            complain(f"{each.path}: {each.reason}")
            continue
        print(f"{_HEADINGS[each.state]} {_one_line(each.path)}")
        for name in each.files:
            note = f" (left out: {each.left_out[name]})" if name in each.left_out else ""
            print(f"  {_one_line(name + note)}")
    if not results:
        print("No tool module here needs approval under this workspace and policy.")
    if any(each.state == "failed" for each in results):
        raise typer.Exit(1)
