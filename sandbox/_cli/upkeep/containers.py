"""`sandbox ps` and `sandbox prune`."""

import json

from ..options import JsonOption, print_table


def ps(as_json: JsonOption = False) -> None:
    """List the Docker containers of sandboxes, and whether each one's owner is alive."""
    from ..._backends.docker.owners import list_containers

    listed = list_containers()
    if as_json:
        print(json.dumps([each._asdict() for each in listed]))
    else:
        rows = [(each.id, each.state, f"{each.owner_pid} ({each.owner})", each.workspace) for each in listed]
        print_table(("CONTAINER", "STATE", "OWNER", "WORKSPACE"), rows)


def prune(as_json: JsonOption = False) -> None:
    """Remove the Docker containers whose owner has gone. Those of another machine or container are left.

    What killed programs have left goes too: unfinished snapshots, and private views in which nothing was changed.
    """
    from ..._backends.docker.owners import prune_containers
    from ..._views.lifetime import sweep_views
    from ..._views.snapshots import sweep_snapshots

    sweep_views()
    try:
        removed = [each.id for each in prune_containers()]
    finally:  # Unfinished snapshots also exist where there is no engine.
        sweep_snapshots()
    print(json.dumps(removed) if as_json else f"Removed {', '.join(removed) or 'nothing'}.")
