"""`sandbox set-aside`: see what protection held back, and accept or drop it."""

import json
from pathlib import Path
from typing import Annotated

import typer

from ... import RequestError, manage
from ..._base.text import printable
from ..options import JsonOption, WorkspaceOption, print_table

app = typer.Typer(help="Review the files and commits that were held back from protected paths.", no_args_is_help=True)

_Names = Annotated[
    list[str] | None, typer.Argument(metavar="[ID_OR_PATH]...", help="An id, a branch, a file or a folder.")
]


@app.command("list")
def list_(
    names: _Names = None,
    workspace: WorkspaceOption = Path(),
    diff: Annotated[bool, typer.Option("--diff/--no-diff", help="Show what restoring each would change.")] = True,
    as_json: JsonOption = False,
) -> None:
    """List what is held for this workspace and differs from what is there, oldest first."""
    found = manage.list_held(workspace, names or ())
    if as_json:
        print(json.dumps([_described(each) for each in found]))
    elif not found:
        print("Nothing is set aside for this workspace.")
    else:
        print_table(("ID", "PATH", "WHY"), [(held.id, held.name, held.reason) for held in found])
        for held in found if diff else ():
            print(printable(f"\n{held.id}\n{manage.diff_held(held)}"), end="")
        print("\nAccept one with: sandbox set-aside restore ID_OR_PATH. Or: sandbox set-aside drop ID_OR_PATH")


@app.command()
def restore(names: _Names = None, workspace: WorkspaceOption = Path()) -> None:
    """Put what was held in place, and count it as reviewed. Of several versions of a path, the latest is taken.

    What it replaces is set aside in turn.
    """
    latest = {}
    for held in _named(workspace, names, "restore"):
        if held.displaced and held.id not in (names or ()):
            continue
        # Each entry of the stash is work of its own, and no version of another.
        stash_entry = held.commit if held.path == "refs/stash" else None
        latest[held.root, held.path, stash_entry] = held
    for held in latest.values():
        accept_and_tell(held, shows_diff=True)


@app.command("drop")
def drop_(names: _Names = None, workspace: WorkspaceOption = Path()) -> None:
    """Delete what was held, in all its versions. Commands then see your version again."""
    for held in _named(workspace, names, "drop"):
        drop_and_tell(held)


def _named(workspace: Path, names: list[str] | None, action: str) -> list["manage.HeldChange"]:
    if not names or not all(name.strip() for name in names):
        raise RequestError(f"Name what to {action}, by id, branch or path. `sandbox set-aside list` shows them.")
    return manage.list_held(workspace, names, include_in_place=True)


def accept_and_tell(held: "manage.HeldChange", *, shows_diff: bool) -> None:
    if manage.is_in_place(held):
        print(printable(f"{held.name} is in place already."))
        return
    if shows_diff:
        print(printable(manage.diff_held(held)), end="")
    accepted = manage.accept_held(held)
    if held.commit:
        print(printable(f"Accepted the commits: {accepted.summary}."))
    elif accepted.replaced:
        print(printable(f"Restored {held.name}. What was there is set aside as {accepted.replaced}."))
    else:
        print(printable(f"Restored {held.name}."))


def drop_and_tell(held: "manage.HeldChange") -> None:
    manage.drop_held(held)
    print(printable(f"Dropped {held.name}."))


def _described(held: "manage.HeldChange") -> dict[str, str | None]:
    return {
        "id": held.id,
        "root": held.root,
        "path": held.path,
        "reason": held.reason,
        "file": held.file,
        "commit": held.commit,
        "diff": manage.diff_held(held),
    }
