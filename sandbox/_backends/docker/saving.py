"""A running container's own files as an image."""

from contextlib import suppress
from typing import Any

import docker.errors

from ..._base.errors import PolicyError
from ..._base.places import is_within
from ..._supervisor import FLAGS, pack
from .. import kit
from .engine import CALL_SECONDS, Engine, connect, engine_errors, remove_container, retried
from .images import Image
from .owners import owner_labels, prune_containers

REPOSITORY = "workspace-sandbox-snapshot"
COMMIT_SECONDS = 1800
_EMPTY = """import os, shutil
for entry in os.scandir():
    shutil.rmtree(entry) if entry.is_dir(follow_symlinks=False) else os.unlink(entry)"""


def commit(engine: Engine, container: str, config: dict[str, Any], image: Image, in_image: bool, tag: str) -> str:
    """`config` is what the container was made with."""
    workdir = config["WorkingDir"]
    if in_image and any(
        is_within(workdir, path) or is_within(path, workdir) for path in image.config.get("Volumes") or ()
    ):
        raise PolicyError(f"{workdir} is, or holds, a VOLUME of the image, which no snapshot can save. Use another.")
    with engine_errors("save the container"):
        if config["HostConfig"]["ReadonlyRootfs"]:
            _commit_workdir(engine, container, config, image, tag)
        else:
            _commit(engine, container, image, tag)
    return f"{REPOSITORY}:{tag}"


def _commit(engine: Engine, container: str, image: Image, tag: str) -> None:
    """With the image's own settings in place of ours."""
    settings = {name: image.config.get(name) for name in ("Env", "Cmd", "Entrypoint")}
    settings["Labels"] = dict.fromkeys(owner_labels(""), "")
    query = {"container": container, "repo": REPOSITORY, "tag": tag}
    api: Any = engine.api
    api._raise_for_status(api.post(api._url("/commit"), params=query, json=settings, timeout=COMMIT_SECONDS))


def _commit_workdir(engine: Engine, container: str, config: dict[str, Any], image: Image, tag: str) -> None:
    """Under a read-only root it is a volume, which a commit leaves out. So its content goes into a second container."""
    api, workdir, host = engine.api, config["WorkingDir"], config["HostConfig"]
    host = host | {
        "AutoRemove": False,
        "ReadonlyRootfs": False,
        "NetworkMode": "none",
        "Sysctls": {},
        "Tmpfs": {path: options for path, options in host["Tmpfs"].items() if not is_within(path, workdir)},  # masks
        "Mounts": [mount for mount in host["Mounts"] if mount["Target"] == kit.DIRECTORY],
    }
    emptying = config | {"Entrypoint": pack.command(kit.DIRECTORY, _EMPTY, FLAGS), "HostConfig": host}
    second = api.create_container_from_config(emptying)["Id"]
    try:
        api.start(second)
        if api.wait(second, timeout=10 * CALL_SECONDS)["StatusCode"]:
            raise PolicyError(f"The container's user cannot replace the image's {workdir}, so no snapshot was taken.")
        api.put_archive(second, workdir, api.get_archive(container, f"{workdir}/.")[0])
        _commit(engine, second, image, tag)
    finally:
        remove_container(api, second)


def remove_image(name: str) -> bool:
    """Returns whether there was one."""
    api = connect().api
    with engine_errors(f"remove the image {name}"), suppress(docker.errors.NotFound):
        retried(lambda: api.remove_image(name))
        return True
    return False


def remove_unfinished(tag: str) -> bool:
    """Remove what a `commit` that was cut short has left. Returns whether that included the image."""
    prune_containers()  # The second container of `_commit_workdir` does not go by itself.
    return remove_image(f"{REPOSITORY}:{tag}")
