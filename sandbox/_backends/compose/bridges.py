"""Keeps the engine's host from taking packets off a bridge between services. It blocks.

The host has no address there, but Linux takes a packet for any of its addresses on any interface, and broadcasts too.
With `rp_filter` on, an interface that has no address takes none. What it passes between containers is not affected.

The bridge of a rootless engine, or of one on another machine, is in a network namespace that is not ours. A short-lived
container there sets and reads the value for us. It holds only our own files, since a task's image could lie, or
make use of that network.
"""

import hashlib
import io
import posixpath
import tarfile
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import Any

from ..._base.errors import PolicyError
from ..._supervisor import FLAGS, pack
from .. import kit
from ..docker.engine import CALL_SECONDS, DockerEngine, engine_errors, remove_container
from ..docker.images import find_image
from ..docker.owners import owner_labels
from ..docker.volumes import kit_volume

_SETTINGS = Path("/proc/sys/net/ipv4/conf")
_EMPTY_IMAGE = "workspace-sandbox-empty"


class _Filter(IntEnum):
    """As the exit status of `_PROGRAM`. No failure of an interpreter or of an engine has one of these."""

    ON = 70
    OFF = 71
    UNSEEN = 72


# It does what `_turn_on_here` does. Its last argument is the bridge.
_PROGRAM = f"""
import sys
paths = ["{_SETTINGS}/" + name + "/rp_filter" for name in (sys.argv[-1], "all")]
def filters():
    return max([int(open(path).read()) for path in paths]) > 0
try:
    if not filters():
        try:
            with open(paths[0], "w") as setting:
                setting.write("1")
        except OSError:
            pass
    sys.exit({_Filter.ON} if filters() else {_Filter.OFF})
except FileNotFoundError:
    sys.exit({_Filter.UNSEEN})
"""


def close_to_host(engine: DockerEngine, bridge: str, runtime: str) -> None:
    """Raises `PolicyError` unless the bridge is seen to be closed. `runtime` is that of the services."""
    found: int = _turn_on_here(bridge)
    if found == _Filter.UNSEEN:
        found = _turn_on_beside_engine(engine, bridge, runtime)
    if found == _Filter.ON:
        return
    if found == _Filter.OFF:
        problem = (
            "rp_filter is off for their bridge. Run `sudo sysctl net.ipv4.conf.default.rp_filter=2` there, "
            "which most distributions do at boot, and restart the engine if it is rootless."
        )
    else:
        cause = "cannot be found" if found == _Filter.UNSEEN else f"could not be checked (exit status {found})"
        problem = f'their bridge {cause}. Use an engine that runs as root on this machine, or set network = "open".'
    raise PolicyError(
        f"The services of container.compose could send packets to the engine's host, since {problem}",
        code="unenforceable_policy",
    )


def _turn_on_here(bridge: str) -> _Filter:
    try:
        if not _filters(bridge):
            with suppress(OSError):  # Only root may.
                (_SETTINGS / bridge / "rp_filter").write_text("1")
        return _Filter.ON if _filters(bridge) else _Filter.OFF
    except FileNotFoundError:
        return _Filter.UNSEEN


def _filters(bridge: str) -> bool:
    """The kernel goes by the greater of the two values."""
    values = [int((_SETTINGS / name / "rp_filter").read_text()) for name in (bridge, "all")]
    return max(values) > 0


def _turn_on_beside_engine(engine: DockerEngine, bridge: str, runtime: str) -> int:
    """Returns the exit status of `_PROGRAM`."""
    api = engine.api
    with engine_errors("check that the services' bridge is closed to the engine's host"):
        image = _empty_image(engine)
        programs = kit_volume(engine, image)
        host_config = {
            "NetworkMode": _network_of_bridges(engine),
            "UsernsMode": "host" if engine.has("userns") else "",  # An engine that remaps users demands this.
            "CapDrop": ["ALL"],
            "CapAdd": ["NET_ADMIN"],
            # An engine otherwise makes /proc/sys read-only. Docker and Podman are each told in their own way.
            "ReadonlyPaths": [],
            "SecurityOpt": ["no-new-privileges", *(["unmask=/proc/sys"] if engine.is_podman else [])],
            "Runtime": runtime,
            "LogConfig": {"Type": "none"},
            "Mounts": [{"Type": "volume", "Source": programs.name, "Target": kit.DIRECTORY, "ReadOnly": True}],
        }
        config = {
            "Image": image,
            "Entrypoint": [*pack.command(kit.DIRECTORY, _PROGRAM, FLAGS), bridge],
            "Labels": owner_labels(""),
            "HostConfig": host_config,
        }
        container_id = api.create_container_from_config(config)["Id"]
        try:
            api.start(container_id)
            return int(api.wait(container_id, timeout=CALL_SECONDS)["StatusCode"])
        finally:
            remove_container(api, container_id)


def _network_of_bridges(engine: DockerEngine) -> str:
    """Rootless Podman keeps its bridges in a namespace of their own. Other engines keep them in the one they run in."""
    if not engine.is_podman:
        return "host"
    api: Any = engine.api
    response = api.get(f"{api.base_url}/v4.0.0/libpod/info", timeout=CALL_SECONDS)
    api._raise_for_status(response)
    info = response.json()
    if not info["host"]["security"]["rootless"]:  # Podman 4 does not say so through Docker's API.
        return "host"
    store = info["store"]
    # Podman's API does not name that namespace's file. If it is elsewhere, the check fails, and nothing runs.
    if not str(engine.info.get("ServerVersion")).startswith("4."):
        return f"ns:{store['runRoot']}/networks/rootless-netns/rootless-netns"
    digest = hashlib.sha256(f"{store['graphRoot']}/libpod".encode()).hexdigest()
    return f"ns:{posixpath.dirname(store['runRoot'])}/netns/rootless-netns-{digest[:20]}"


def _empty_image(engine: DockerEngine) -> str:
    if find_image(engine.api, _EMPTY_IMAGE) is None:
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as files:
            files.addfile(tarfile.TarInfo("empty"))  # Not every engine takes an archive with no entry.
        engine.api.import_image_from_data(archive.getvalue(), _EMPTY_IMAGE, "latest")
    return _EMPTY_IMAGE
