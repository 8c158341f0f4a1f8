"""`sandbox home`."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from ... import manage
from ..._base.text import printable
from ..options import JsonOption, WorkspaceOption, mebibytes, print_table

app = typer.Typer(
    help="Show and clear the persistent homes of workspaces.", no_args_is_help=True, rich_markup_mode=None
)


@app.command("list")
def list_(as_json: JsonOption = False) -> None:
    """Show each workspace's home, and its size."""
    homes = manage.list_homes()
    if as_json:
        print(json.dumps([asdict(each) for each in homes]))
    elif homes:
        rows = [(mebibytes(each.bytes), _marked_if_gone(each.workspace), each.path) for each in homes]
        print_table(("SIZE", "WORKSPACE", "HOME"), rows)
    else:
        print("No workspace has a persistent home.")


def _marked_if_gone(workspace: str) -> str:
    return workspace if os.path.isdir(workspace) else f"{workspace} (gone)"


@app.command()
def clear(
    workspace: WorkspaceOption = Path(),
    everywhere: Annotated[bool, typer.Option("--all", help="Those of all workspaces.")] = False,
) -> None:
    """Delete a workspace's home, with its caches and logins."""
    homes = manage.list_homes(None if everywhere else workspace)
    if not homes and not everywhere:
        print(printable(f"{os.path.realpath(workspace.expanduser())} has no persistent home."))
    for home in homes:
        manage.clear_home(home)
        print(printable(f"Cleared the home of {home.workspace}."))
