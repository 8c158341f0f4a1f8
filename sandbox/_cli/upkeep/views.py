"""`sandbox views`, `apply`, `discard` and `snapshot`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from ... import RequestError, manage
from ..._base.text import printable
from ..endings import complain
from ..options import JsonOption, WorkspaceOption, option, print_table

_Id = Annotated[
    str | None,
    typer.Argument(metavar="ID", help="A view's name, or the start of its id. Default: this workspace's latest."),
]
_MAX_NOTICES = 50
snapshots = typer.Typer(help="List and remove snapshots.", no_args_is_help=True, rich_markup_mode=None)


def _chosen(given: str | None, workspace: Path) -> str:
    if given is not None:
        return given
    found = manage.list_views(workspace)
    if not found:
        raise RequestError(
            f"{workspace.absolute()} has no private view. `sandbox views` lists those of every directory, "
            "and `sandbox run --private` makes one."
        )
    return found[-1].id


def views(as_json: JsonOption = False) -> None:
    """List the private views that wait for `apply` or `discard`."""
    found = manage.list_views()
    if as_json:
        listed = [
            {"id": each.id, "name": each.name, "created": each.created.isoformat(), "workspace": each.workspace}
            for each in found
        ]
        print(json.dumps(listed))
    else:
        rows = [
            (each.id, each.name or "-", f"{each.created.astimezone():%Y-%m-%d %H:%M:%S}", each.workspace)
            for each in found
        ]
        print_table(("VIEW", "NAME", "CREATED", "WORKSPACE"), rows)


def apply(
    view_id: _Id = None,
    paths: Annotated[list[str] | None, option("--path", "PATH", "Only this, from the workspace root. Repeats.")] = None,
    branch: Annotated[str | None, option("--branch", "NAME", "Bring its commits instead, as this new branch.")] = None,
    undo: Annotated[bool, typer.Option("--undo", help="Take back the last apply, finished or not.")] = False,
    workspace: WorkspaceOption = Path(),
    as_json: JsonOption = False,
) -> None:
    """Bring the changes of `sandbox run --private` into the workspace. Exits 1 if one is a conflict."""
    if [bool(paths), branch is not None, undo].count(True) > 1:
        raise RequestError("Give one of --path, --branch and --undo.")
    with manage.open_view(_chosen(view_id, workspace), on_notice=complain) as view:
        if branch is not None:
            _print_branch(branch, view.apply_commits(branch), as_json)
            return
        outcome = view.undo() if undo else view.apply(paths or None)
    if as_json:
        print(json.dumps([change.model_dump(mode="json") for change in outcome.changes]))
    else:
        for change in outcome.changes:
            print(printable(f"{change.status:<8}  {change.path}".replace("\n", "\\n")))
        then = "" if undo else f" To undo that: sandbox apply --undo {view.id}. When done: sandbox discard {view.id}"
        print(f"Changes {'taken back' if undo else 'applied'}: {len(outcome.changes):,}.{then}")
    for notice in outcome.notices[:_MAX_NOTICES]:
        complain(notice)
    if len(outcome.notices) > _MAX_NOTICES:
        complain(f"And {len(outcome.notices) - _MAX_NOTICES:,} more.")
    raise typer.Exit(1 if outcome.conflicts else 0)


def _print_branch(branch: str, commit: str, as_json: bool) -> None:
    if as_json:
        print(json.dumps({"branch": branch, "commit": commit}))
    else:
        print(printable(f"{branch} is at {commit}."))
    complain("That is the view's HEAD. What was not committed there stays in the view.")


def discard(
    view_id: _Id = None,
    everything: Annotated[bool, typer.Option("--all", help="All of this workspace's views.")] = False,
    workspace: WorkspaceOption = Path(),
) -> None:
    """Delete a private view, with the changes that were not applied."""
    if everything and view_id is not None:
        raise RequestError("Give an id or --all, not both.")
    ids = [each.id for each in manage.list_views(workspace)] if everything else [_chosen(view_id, workspace)]
    for each in ids:
        discarded = manage.discard_view(each)
        print(f"Discarded {discarded.id}.")
        if discarded.lost:
            lost = ", ".join(discarded.lost[:_MAX_NOTICES])
            complain(f"With it went git's work that no other repository has: {lost}.")


@snapshots.command("list")
def list_(as_json: JsonOption = False) -> None:
    """List this machine's snapshots, oldest first."""
    from ... import list_snapshots

    found = list_snapshots()
    if as_json:
        print(json.dumps([each.model_dump(mode="json", exclude={"policy"}) for each in found]))
    else:
        rows = [
            (each.id, f"{each.created.astimezone():%Y-%m-%d %H:%M:%S}", each.workspace, each.image or "-", each.label)
            for each in found
        ]
        print_table(("SNAPSHOT", "CREATED", "WORKSPACE", "IMAGE", "LABEL"), rows)


@snapshots.command()
def remove(ids: Annotated[list[str], typer.Argument(metavar="ID...", help="Each id, or its start.")]) -> None:
    """Remove snapshots, with their files and images."""
    from ... import remove_snapshot

    for each in ids:
        print(f"Removed {remove_snapshot(each).id}.")
