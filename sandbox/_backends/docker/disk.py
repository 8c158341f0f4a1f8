"""`limits.disk` on an engine: a quota where its storage has them, and a way to measure the container anywhere."""

import os
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import docker.errors

from ..._base.errors import BackendError, PolicyError
from .. import disk_usage
from ..plan import Plan
from .engine import DockerEngine, engine_errors

_QUOTA = "StorageOpt"


def quota(engine: DockerEngine, plan: Plan) -> dict[str, Any]:
    """For the host's configuration. Only on XFS does a size mean the changed layer alone, without the image."""
    storage = dict(engine.info.get("DriverStatus") or ())
    if plan.policy.limits.disk is None or storage.get("Backing Filesystem") != "xfs":
        return {}
    return {_QUOTA: {"size": str(plan.policy.limits.disk)}}


def drop_refused_quota(config: dict[str, Any], explanation: str) -> bool:
    """Only a refusal shows that XFS is mounted without quotas. The watch is then left. Returns whether to try again."""
    return bool(re.search("storage.opt|quota", explanation, re.I) and config["HostConfig"].pop(_QUOTA, None))


def require_measurable(engine: DockerEngine, plan: Plan) -> None:
    """An engine tells the size of a container, but not that of one volume."""
    policy = plan.policy
    has_volume = plan.in_image and not policy.container.writable_root and not policy.read_only
    if policy.limits.disk and has_volume and not _is_readable(engine.info.get("DockerRootDir")):
        raise PolicyError(
            "limits.disk cannot hold for a workspace in a volume, whose files only root on the engine's machine can "
            "measure. Set container.writable_root = true, or take the limit out.",
            code="unenforceable_policy",
        )


def gaps() -> list[str]:
    if os.geteuid() == 0:
        return [disk_usage.GAP, "limits.disk does not count volumes if the engine is on another machine"]
    return [disk_usage.GAP, "limits.disk does not count volumes, which only root on the engine's machine can measure"]


def _is_readable(directory: str | None) -> bool:
    """Anyone but root could be kept out of a folder by its mode, and would then count too little."""
    return os.geteuid() == 0 and directory is not None and os.path.isdir(directory)


class Meter:
    """`find_pid` gives the container's first process, if that is on this machine.

    `own_files` are mounted from the engine's disk, and count as volumes do.
    """

    def __init__(
        self, engine: DockerEngine, container_id: str, find_pid: Callable[[], int | None], own_files: Sequence[str] = ()
    ) -> None:
        self._own_files = own_files
        self._engine = engine
        self._id = container_id
        self._find_pid = find_pid

    @cached_property
    def _places(self) -> tuple[str | None, list[str]]:
        """The changed layer, and the volumes that commands can write, as far as we can read them."""
        with engine_errors("inspect the container"):
            details = self._engine.api.inspect_container(self._id)
        layer = ((details.get("GraphDriver") or {}).get("Data") or {}).get("UpperDir")
        volumes = [each["Source"] for each in details["Mounts"] if each["Type"] == "volume" and each["RW"]]
        volumes += map(os.path.dirname, self._own_files)
        volumes = list(filter(_is_readable, dict.fromkeys(volumes)))  # `du` would list a repeated one only once.
        return layer if _is_readable(layer) else None, volumes

    def usage(self) -> int:
        layer, volumes = self._places
        used = disk_usage.of_directories([layer]) if layer else self._as_the_engine_tells()
        if volumes:
            used += disk_usage.of_directories(volumes)
        if os.geteuid() == 0 and (pid := self._pid()):
            used += disk_usage.of_deleted_files(f"/proc/{pid}/root/proc")
        return used

    def _pid(self) -> int | None:
        try:
            return self._find_pid()
        except OSError:  # The engine is on another machine.
            return None

    def _as_the_engine_tells(self) -> int:
        with engine_errors("measure the container"):
            size = changed_bytes(self._engine, self._id)
        if size is None:
            raise BackendError("the engine cannot count its files, as when a path is over 4,000 bytes long.")
        return size


def changed_bytes(engine: DockerEngine, container: str) -> int | None:
    """The size of a container's changed layer. None if the engine cannot count it, which each says in its own way."""
    api: Any = engine.api  # The client's own method cannot ask for the size.
    try:
        details = api._result(api._get(api._url("/containers/{0}/json", container), params={"size": 1}), True)
    except docker.errors.APIError as error:
        if "file name too long" in str(error.explanation):  # Docker with containerd's store.
            return None
        raise
    size = int(details.get("SizeRw") or 0)
    # Podman counts its own files about a container too, so one that has started is never empty.
    has_started = not details["State"]["StartedAt"].startswith("0001")
    if size < 0 or (size == 0 and engine.is_podman and has_started):
        return None
    return size
