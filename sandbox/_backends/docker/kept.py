"""The containers of kept sandboxes. They stay when they stop, and with them their disks."""

from contextlib import suppress
from http import HTTPStatus
from typing import Any

import docker.errors

from ..._policy.model import SandboxPolicy
from ..keeping import ID_LABEL, SHAPE_LABEL, KeptSandbox, container_name
from .engine import CALL_SECONDS, DockerEngine, connect, engine_errors, remove_container, retried

Details = dict[str, Any]  # As `docker inspect` shows them.
DISKS = "workspace-sandbox-kept"  # The repository of disks that were carried over to a container of another shape.
# The supervisor makes this, so that we can tell whether a runtime with its own kernel lets the engine see the disk.
MARK = "/.sandbox-kept"
_LIMITS = ("Memory", "MemorySwap", "PidsLimit", "NanoCpus")


def find(engine: DockerEngine, id: str) -> Details | None:
    with engine_errors("look for the kept sandbox"):
        try:
            details: Details = retried(lambda: engine.api.inspect_container(container_name(id)))
        except docker.errors.NotFound:
            return None
    if (details["Config"].get("Labels") or {}).get(ID_LABEL) != id:
        return None  # It is somebody else's, and creating ours will fail on the name.
    return details


def fits(engine: DockerEngine, details: Details, config: dict[str, Any]) -> bool:
    """Whether it can serve in place of a new container of `config`. It is given the limits of that."""
    if details["Config"]["Labels"].get(SHAPE_LABEL) != config["Labels"][SHAPE_LABEL]:
        return False
    limits = {name: value for name, value in config["HostConfig"].items() if name in _LIMITS}
    if all(details["HostConfig"].get(name) == value for name, value in limits.items()):
        return True
    # The client's own `update_container` knows neither of the last two limits.
    api: Any = engine.api
    with engine_errors("change the limits"):
        return bool(api.post(api._url("/containers/{0}/update", details["Id"]), json=limits, timeout=CALL_SECONDS).ok)


def has_mark(engine: DockerEngine, details: Details) -> bool:
    with engine_errors("read the kept sandbox's disk"):
        return any(change["Path"] == MARK for change in engine.api.diff(details["Id"]) or ())


def stop(engine: DockerEngine, container_id: str) -> None:
    """Returns once its processes have ended. It is no error if they had."""
    api = engine.api
    with engine_errors("stop the container"), suppress(docker.errors.NotFound):
        try:
            retried(lambda: api.kill(container_id))
        except docker.errors.APIError as error:
            if error.status_code != HTTPStatus.CONFLICT and api.inspect_container(container_id)["State"]["Running"]:
                raise
        api.wait(container_id, timeout=CALL_SECONDS)


def list_kept(policy: SandboxPolicy) -> list[KeptSandbox]:
    api = connect().api
    with engine_errors("list containers"):
        containers = retried(lambda: api.containers(all=True, filters={"label": ID_LABEL}))
    listed = []
    for each in containers:
        # A container of a snapshot's image inherits the label, empty.
        if id := each["Labels"][ID_LABEL]:
            is_running = each["State"] in ("running", "paused")  # The engine pauses one while it saves its disk.
            listed.append(KeptSandbox(id, "running" if is_running else "stopped", each["Created"]))
    return listed


def remove_kept(id: str, policy: SandboxPolicy) -> bool:
    engine = connect()
    details = find(engine, id)
    with engine_errors("remove the kept sandbox"):
        if details:
            remove_container(engine.api, details["Id"])
        with suppress(docker.errors.NotFound):
            # By force only the name goes, if a snapshot's image is built on it.
            retried(lambda: engine.api.remove_image(f"{DISKS}:{id}", force=True))
    return details is not None


def carried_disk(engine: DockerEngine, id: str) -> str | None:
    """The image of a disk that was saved for a new container, if its owner died before it had made that."""
    with engine_errors("look for the kept sandbox"), suppress(docker.errors.NotFound):
        return str(retried(lambda: engine.api.inspect_image(f"{DISKS}:{id}"))["Id"])
    return None
