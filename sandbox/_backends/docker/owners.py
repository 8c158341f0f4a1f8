"""Which process each container belongs to, and removing those whose owner has gone."""

import os
import socket
from pathlib import Path
from typing import Literal, NamedTuple

from .. import keeping
from ..plan import Plan
from .engine import connect, engine_errors, remove_container, retried

_OWNER_LABEL = "workspace-sandbox.owner"
_MACHINE_LABEL = "workspace-sandbox.place"
_WORKSPACE_LABEL = "workspace-sandbox.workspace"

OwnerState = Literal["alive", "gone", "elsewhere"]


class ListedContainer(NamedTuple):
    id: str
    workspace: str
    state: str
    owner_pid: str
    owner: OwnerState


def owner_labels(workspace: str) -> dict[str, str]:
    """The labels that mark a container as this process's."""
    pid = os.getpid()
    return {
        _OWNER_LABEL: f"{pid} {_start_time(pid)}",
        _MACHINE_LABEL: _this_machine(),
        _WORKSPACE_LABEL: workspace,
    }


def kept_labels(plan: Plan) -> dict[str, str]:
    """A kept container has no owner whose death would make it an orphan."""
    return {_WORKSPACE_LABEL: plan.workspace, **keeping.new_labels(plan)}


def cleared_owner_labels() -> dict[str, str]:
    """The labels for a commit. Otherwise every container of that image would inherit our process as its owner."""
    return dict.fromkeys((_OWNER_LABEL, _MACHINE_LABEL, _WORKSPACE_LABEL, *keeping.LABELS), "")


def _this_machine() -> str:
    """The scope within which a process id means one process: the host name and, on Linux, the PID namespace."""
    namespace = ""
    if os.path.exists("/proc/self/ns/pid"):
        namespace = os.readlink("/proc/self/ns/pid")
    return f"{socket.gethostname()} {namespace}"


def _start_time(pid: int) -> str:
    """This tells a process from a later one with the same id. It is empty where it cannot be known."""
    try:
        status = Path(f"/proc/{pid}/stat").read_bytes()
    except OSError:
        return ""
    # The program's name comes first, in parentheses, and may itself hold spaces and parentheses.
    fields = status.rpartition(b")")[2].split()
    if fields[0] == b"Z":
        return "dead"  # A zombie matches no owner's start time.
    return fields[19].decode()


def _is_alive(pid: int, start_time: str) -> bool:
    """In doubt a process counts as alive, so that its container is left alone."""
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass  # It exists, and belongs to another user.
    return _start_time(pid) in ("", start_time)


def _owner_state(machine: str | None, pid: int, start_time: str) -> OwnerState:
    if machine != _this_machine():
        return "elsewhere"
    if _is_alive(pid, start_time):
        return "alive"
    return "gone"


def is_orphan(labels: dict[str, str]) -> bool:
    """Whether whatever has these labels was made by a process of this machine that has gone."""
    pid, _, start_time = labels.get(_OWNER_LABEL, "").partition(" ")
    return pid.isdecimal() and _owner_state(labels.get(_MACHINE_LABEL), int(pid), start_time) == "gone"


def list_containers() -> list[ListedContainer]:
    api = connect().api
    with engine_errors("list containers"):
        containers = retried(lambda: api.containers(all=True, filters={"label": _OWNER_LABEL}))
    listed = []
    for container in containers:
        labels = container["Labels"]
        pid, _, start_time = labels[_OWNER_LABEL].partition(" ")
        if not pid.isdecimal():
            continue  # Somebody else made it from one of our images, whose labels are empty.
        owner = _owner_state(labels.get(_MACHINE_LABEL), int(pid), start_time)
        workspace = labels.get(_WORKSPACE_LABEL, "")
        listed.append(ListedContainer(container["Id"][:12], workspace, container["State"], pid, owner))
    return listed


def running_by_name() -> dict[str, str]:
    """The ids of the containers that run, by the id that they are kept as, or else by their workspace."""
    running = retried(lambda: connect().api.containers(filters={"label": _WORKSPACE_LABEL}))
    return {each["Labels"].get(keeping.ID_LABEL) or each["Labels"][_WORKSPACE_LABEL]: each["Id"] for each in running}


def prune_containers() -> list[ListedContainer]:
    """Remove the containers whose owner has gone, and return them."""
    orphans = [container for container in list_containers() if container.owner == "gone"]
    with engine_errors("remove a container"):
        for orphan in orphans:
            remove_container(connect().api, orphan.id)
    return orphans


def remove_containers(directory: "str | os.PathLike[str]") -> None:
    """Remove every container that has this directory as its workspace, whichever program started it. It blocks.

    Raises:
        BackendError: The engine cannot be reached.
    """
    api = connect().api
    filters = {"label": f"{_WORKSPACE_LABEL}={os.path.realpath(directory)}"}
    with engine_errors("remove a container"):
        for container in retried(lambda: api.containers(all=True, filters=filters)):
            remove_container(api, container["Id"])
