"""`sandbox home`."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer

from ..._base.text import printable
from ..options import JsonOption, WorkspaceOption, print_table

app = typer.Typer(
    help="Show and clear the persistent homes of workspaces.", no_args_is_help=True, rich_markup_mode=None
)


@app.command("list")
def list_(as_json: JsonOption = False) -> None:
    """Show each workspace's home, and its size."""
    from ..._backends.homes import list_homes

    homes = list_homes()
    if as_json:
        print(json.dumps([each._asdict() for each in homes]))
    elif homes:
        rows = [
            (
                f"{each.bytes / (1 << 20):,.1f} MiB",
                each.workspace + " (gone)" * (not os.path.isdir(each.workspace)),
                each.path,
            )
            for each in homes
        ]
        print_table(("SIZE", "WORKSPACE", "HOME"), rows)
    else:
        print("No workspace has a persistent home.")


@app.command()
def clear(
    workspace: WorkspaceOption = Path(),
    everywhere: Annotated[bool, typer.Option("--all", help="Those of all workspaces.")] = False,
) -> None:
    """Delete a workspace's home, with its caches and logins."""
    from ..._backends.homes import clear_home, homes_of, list_homes

    if everywhere:
        chosen = {home.path: home.workspace for home in list_homes()}
    else:
        path = os.path.realpath(workspace.expanduser())
        chosen = dict.fromkeys(homes_of(path), path)
        if not chosen:
            print(printable(f"{path} has no persistent home."))
    for home, owner in chosen.items():
        clear_home(home)
        print(printable(f"Cleared the home of {owner}."))
