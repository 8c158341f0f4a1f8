"""`sandbox backup` and `sandbox restore`, for a server's data."""

from pathlib import Path
from typing import Annotated

import typer

from .endings import complain
from .serve import Database, KeyFile, User, Workspaces, require_extra


def backup(
    file: Annotated[Path, typer.Argument(help="The new file.")],
    workspaces: Workspaces = None,
    database: Database = None,
) -> None:
    """Save a server's records, files, checkpoints and snapshots in one file. The server may be running."""
    require_extra()
    from .._server.backup.saving import back_up
    from .._server.settings import workspaces_directory

    saved = back_up(file, database, workspaces_directory(workspaces))
    for note in saved.notes:
        complain(note)
    print(f"Saved {_count(saved.sandboxes)} in {file}. The key to the tenants' variables is not in it.")


def restore(
    file: Annotated[Path, typer.Argument(help="A file of `sandbox backup`.")],
    workspaces: Workspaces = None,
    user: User = None,
    database: Database = None,
    key_file: KeyFile = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Give up the sandboxes, snapshots and templates that the server has now.")
    ] = False,
    without_variables: Annotated[
        bool, typer.Option("--without-variables", help="Leave out the tenants' variables, whose key is lost.")
    ] = False,
) -> None:
    """Put a server's back-up in place, here or on another machine. No server may be running."""
    require_extra()
    from .._server.backup import restoring
    from .._server.settings import owner_of_workspaces, workspaces_directory

    place = (database, workspaces_directory(workspaces), owner_of_workspaces(user), key_file)
    count = restoring.restore(file, restoring.Destination(*place, replace, without_variables))
    print(f"Restored {_count(count)}. Start the server with the same options.")


def _count(sandboxes: int) -> str:
    return "1 sandbox" if sandboxes == 1 else f"{sandboxes} sandboxes"
