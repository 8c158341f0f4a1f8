"""A running container's own files as an image."""

from contextlib import suppress
from typing import Any

import docker.errors

from ..._base.errors import PolicyError
from ..._base.places import is_within
from ..._supervisor import FLAGS, pack
from .. import kit
from .engine import CALL_SECONDS, DockerEngine, connect, engine_errors, remove_container, retried
from .images import Image
from .owners import cleared_owner_labels, prune_containers

REPOSITORY = "workspace-sandbox-snapshot"
COMMIT_SECONDS = 1800
_EMPTY_WORKDIR_PROGRAM = """import os, shutil
for entry in os.scandir():
    if entry.is_dir(follow_symlinks=False):
        shutil.rmtree(entry)
    else:
        os.unlink(entry)"""


def commit(
    engine: DockerEngine, container_id: str, config: dict[str, Any], image: Image, in_image: bool, tag: str
) -> str:
    """Save the container under `tag`, and return the image's name. `config` is what it was created with."""
    workdir = config["WorkingDir"]
    if in_image and _overlaps_a_volume(workdir, image):
        raise PolicyError(f"{workdir} is, or holds, a VOLUME of the image, which no snapshot can save. Use another.")
    with engine_errors("save the container"):
        if config["HostConfig"]["ReadonlyRootfs"]:
            _commit_workdir(engine, container_id, config, image, tag)
        else:
            commit_as(engine, container_id, image, REPOSITORY, tag)
    return f"{REPOSITORY}:{tag}"


def _overlaps_a_volume(workdir: str, image: Image) -> bool:
    volumes = image.config.get("Volumes") or ()
    return any(is_within(workdir, volume) or is_within(volume, workdir) for volume in volumes)


def commit_as(engine: DockerEngine, container_id: str, image: Image, repository: str, tag: str) -> None:
    # The new image gets the settings of the original, in place of those that start the supervisor.
    settings = {name: image.config.get(name) for name in ("Env", "Cmd", "Entrypoint")}
    # The engine fills an empty setting from the container, whose user may be the supervisor's root.
    settings["User"] = image.config.get("User")
    settings["Entrypoint"] = settings["Entrypoint"] or []
    settings["Labels"] = cleared_owner_labels()
    query = {"container": container_id, "repo": repository, "tag": tag}
    # The client's own `commit` takes no timeout, and its usual one is too short for a large container.
    api: Any = engine.api
    response = api.post(api._url("/commit"), params=query, json=settings, timeout=COMMIT_SECONDS)
    api._raise_for_status(response)


def _commit_workdir(engine: DockerEngine, container_id: str, config: dict[str, Any], image: Image, tag: str) -> None:
    """Save a container with a read-only root. Its working directory is a volume, which a commit leaves out.

    So a second container of the same image empties that directory, receives the volume's files, and is committed.
    """
    api = engine.api
    workdir = config["WorkingDir"]
    second_id = api.create_container_from_config(_emptying_config(config))["Id"]
    try:
        api.start(second_id)
        exit_code = api.wait(second_id, timeout=10 * CALL_SECONDS)["StatusCode"]
        if exit_code:
            raise PolicyError(f"The container's user cannot replace the image's {workdir}, so no snapshot was taken.")
        archive, _ = api.get_archive(container_id, f"{workdir}/.")
        api.put_archive(second_id, workdir, archive)
        commit_as(engine, second_id, image, REPOSITORY, tag)
    finally:
        remove_container(api, second_id)


def _emptying_config(config: dict[str, Any]) -> dict[str, Any]:
    """A container like that of `config`, which deletes what is in its working directory and exits."""
    workdir = config["WorkingDir"]
    original = config["HostConfig"]
    # A tmpfs inside the working directory is a mask, which could not be deleted.
    tmpfs = {path: options for path, options in original["Tmpfs"].items() if not is_within(path, workdir)}
    # Only the kit is mounted, so the program can delete nothing of the host's.
    mounts = [mount for mount in original["Mounts"] if mount["Target"] == kit.DIRECTORY]
    host_config = original | {
        "AutoRemove": False,
        "ReadonlyRootfs": False,
        "NetworkMode": "none",
        "Sysctls": {},
        "Tmpfs": tmpfs,
        "Mounts": mounts,
    }
    entrypoint = pack.command(kit.DIRECTORY, _EMPTY_WORKDIR_PROGRAM, FLAGS)
    return config | {"Entrypoint": entrypoint, "HostConfig": host_config}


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
