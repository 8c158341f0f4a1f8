"""`sandbox ps`."""

import json
from dataclasses import asdict

from ... import manage
from ..options import JsonOption, print_table


def ps(as_json: JsonOption = False) -> None:
    """List the Docker containers of sandboxes, and whether each one's owner is alive."""
    listed = manage.list_containers()
    if as_json:
        print(json.dumps([asdict(each) for each in listed]))
    else:
        rows = [(each.id, each.state, f"{each.owner_pid} ({each.owner})", each.workspace) for each in listed]
        print_table(("CONTAINER", "STATE", "OWNER", "WORKSPACE"), rows)
