"""Which process each container belongs to, and removing those whose owner has gone."""

import os
import socket
from pathlib import Path
from typing import Literal, NamedTuple

from .engine import connect, engine_errors, remove_container, retried

_OWNER, _PLACE, _WORKSPACE = (f"workspace-sandbox.{name}" for name in ("owner", "place", "workspace"))


class Listed(NamedTuple):
    id: str
    workspace: str
    state: str
    owner_pid: str
    owner: Literal["alive", "gone", "elsewhere"]


def _place() -> str:
    """Within one place a process id means one process: a machine and, on Linux, its process namespace."""
    namespace = os.readlink("/proc/self/ns/pid") if os.path.exists("/proc/self/ns/pid") else ""
    return f"{socket.gethostname()} {namespace}"


def _birth(pid: int) -> str:
    """Tells a process from a later one with its id. Empty where that cannot be known."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return ""
    return "dead" if fields[0] == b"Z" else fields[19].decode()


def owner_labels(workspace: str) -> dict[str, str]:
    return {_OWNER: f"{os.getpid()} {_birth(os.getpid())}", _PLACE: _place(), _WORKSPACE: workspace}


def _is_alive(pid: int, birth: str) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return _birth(pid) in ("", birth)


def list_containers() -> list[Listed]:
    api = connect().api
    with engine_errors("list containers"):
        containers = retried(lambda: api.containers(all=True, filters={"label": _OWNER}))
    listed = []
    for container in containers:
        labels = container["Labels"]
        pid, _, birth = labels[_OWNER].partition(" ")
        if pid.isdecimal():
            here = labels.get(_PLACE) == _place()
            owner: Literal["alive", "gone", "elsewhere"] = (
                "elsewhere" if not here else "alive" if _is_alive(int(pid), birth) else "gone"
            )
            listed.append(Listed(container["Id"][:12], labels.get(_WORKSPACE, ""), container["State"], pid, owner))
    return listed


def prune_containers() -> list[Listed]:
    orphans = [each for each in list_containers() if each.owner == "gone"]
    with engine_errors("remove a container"):
        for orphan in orphans:
            remove_container(connect().api, orphan.id)
    return orphans


def remove_containers(directory: "str | os.PathLike[str]") -> None:
    """Remove every container that has this directory as its workspace, whichever program started it. It blocks.

    Raises:
        BackendError: The engine cannot be reached.
    """
    api, wanted = connect().api, {"label": f"{_WORKSPACE}={os.path.realpath(directory)}"}
    with engine_errors("remove a container"):
        for container in retried(lambda: api.containers(all=True, filters=wanted)):
            remove_container(api, container["Id"])
