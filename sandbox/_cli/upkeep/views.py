"""`sandbox views`, `apply`, `discard` and `snapshot`."""

import json
import os
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer

from ... import RequestError, SandboxError
from ..._base.text import printable
from ..options import JsonOption, WorkspaceOption, complain, option, print_table

_Id = Annotated[
    str | None, typer.Argument(metavar="ID", help="A view's id, or its start. Default: this workspace's latest.")
]
_MAX_NOTICES = 50
snapshots = typer.Typer(help="List and remove snapshots.", no_args_is_help=True, rich_markup_mode=None)


def views_of(workspace: Path) -> dict[str, datetime]:
    """Oldest first."""
    from ..._views.lifetime import kept_views

    path = os.path.realpath(workspace.expanduser())
    return {id: _time(each.opened) for id, each in kept_views().items() if each.source == path}


def _time(nanoseconds: int) -> datetime:
    return datetime.fromtimestamp(nanoseconds / 1e9, UTC)


def _chosen(given: str | None, workspace: Path) -> str:
    if given is not None:
        return given
    if not (ids := list(views_of(workspace))):
        raise RequestError(
            f"{workspace.absolute()} has no private view. `sandbox views` lists those of every directory, "
            "and `sandbox run --private` makes one."
        )
    return ids[-1]


def views(as_json: JsonOption = False) -> None:
    """List the private views that wait for `apply` or `discard`."""
    from ..._views.lifetime import kept_views

    kept = [(id, _time(each.opened), each.source) for id, each in kept_views().items()]
    if as_json:
        print(json.dumps([{"id": id, "created": time.isoformat(), "workspace": path} for id, time, path in kept]))
    else:
        rows = [(id, f"{time.astimezone():%Y-%m-%d %H:%M:%S}", path) for id, time, path in kept]
        print_table(("VIEW", "CREATED", "WORKSPACE"), rows)


def apply(
    view_id: _Id = None,
    paths: Annotated[list[str] | None, option("--path", "PATH", "Only this, from the workspace root. Repeats.")] = None,
    branch: Annotated[str | None, option("--branch", "NAME", "Bring its commits instead, as this new branch.")] = None,
    undo: Annotated[bool, typer.Option("--undo", help="Take back the last apply, finished or not.")] = False,
    workspace: WorkspaceOption = Path(),
    as_json: JsonOption = False,
) -> None:
    """Bring the changes of `sandbox run --private` into the workspace. Exits 1 if one is a conflict."""
    from ..._engine.private import named_paths
    from ..._views import applying
    from ..._views.commits import apply_branches, apply_commits
    from ..._views.lifetime import kept_view

    if bool(paths) + (branch is not None) + undo > 1:
        raise RequestError("Give one of --path, --branch and --undo.")
    with kept_view(_chosen(view_id, workspace)) as view:
        view.notify = complain
        if branch is not None:
            commit = apply_commits(view, branch)
            print(
                json.dumps({"branch": branch, "commit": commit}) if as_json else printable(f"{branch} is at {commit}.")
            )
            complain("That is the view's HEAD. What was not committed there stays in the view.")
            return
        named = list(named_paths(view.source.path, paths)) if paths else None
        outcome = applying.undo(view) if undo else applying.apply(view, named)
        if not (undo or named):
            apply_branches(view)
    if as_json:
        print(json.dumps([change.model_dump(mode="json") for change in outcome.made]))
    else:
        for change in outcome.made:
            print(printable(f"{change.status:<8}  {change.path}".replace("\n", "\\n")))
        then = "" if undo else f" To undo that: sandbox apply --undo {view.id}. When done: sandbox discard {view.id}"
        print(f"Changes {'taken back' if undo else 'applied'}: {len(outcome.made):,}.{then}")
    notices = outcome.notices(view)
    for notice in notices[:_MAX_NOTICES] + [f"And {len(notices) - _MAX_NOTICES:,} more."] * bool(
        notices[_MAX_NOTICES:]
    ):
        complain(notice)
    raise typer.Exit(int(bool(outcome.refused)))


def discard(
    view_id: _Id = None,
    everything: Annotated[bool, typer.Option("--all", help="All of this workspace's views.")] = False,
    workspace: WorkspaceOption = Path(),
) -> None:
    """Delete a private view, with the changes that were not applied."""
    from ..._views.lifetime import discard_view

    if everything and view_id is not None:
        raise RequestError("Give an id or --all, not both.")
    for each in views_of(workspace) if everything else [_chosen(view_id, workspace)]:
        lost = _only_in(each)
        print(f"Discarded {discard_view(each)}.")
        if lost:
            complain(f"With it went git's work that no other repository has: {', '.join(lost[:_MAX_NOTICES])}.")


def _only_in(view_id: str) -> list[str]:
    """A view that can no longer be opened must still be discarded."""
    from ..._views.commits import only_in_the_view
    from ..._views.lifetime import kept_view

    with suppress(SandboxError), kept_view(view_id) as view:
        return only_in_the_view(view)
    return []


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
