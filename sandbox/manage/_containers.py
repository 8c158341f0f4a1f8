"""The containers that sandboxes have started."""

from dataclasses import dataclass
from typing import Literal

from .._backends.docker import owners


@dataclass(frozen=True)
class Container:
    """A sandbox's container. `owner` is "alive", "gone", or "elsewhere": in another machine or container."""

    id: str
    workspace: str
    state: str
    owner_pid: str
    owner: Literal["alive", "gone", "elsewhere"]


def list_containers() -> list[Container]:
    """Those on the Docker or Podman engine, whichever program started them.

    Raises:
        BackendError: The engine cannot be reached.
    """
    return [
        Container(each.id, each.workspace, each.state, each.owner_pid, each.owner) for each in owners.list_containers()
    ]
