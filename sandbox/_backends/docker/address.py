"""Where the engine is: the one that the `docker` command would use, or else a rootless one or Podman."""

import os
from typing import Any

import docker.utils
from docker.context import ContextAPI
from docker.context.config import get_current_context_name

from ..._base.errors import BackendError
from .ssh import tunnel

VARIABLES = ("DOCKER_HOST", "DOCKER_CONTEXT", "DOCKER_CONFIG", "HOME", "XDG_RUNTIME_DIR")
DOCKER_SOCKET = "/var/run/docker.sock"
PODMAN_SOCKET = "/run/podman/podman.sock"


def client_arguments() -> dict[str, Any]:
    """The arguments of `docker.APIClient`: `base_url` and, if it applies, `tls`."""
    arguments: dict[str, Any] = dict(docker.utils.kwargs_from_env())
    if "base_url" not in arguments:
        arguments = _from_context() | arguments
    if arguments["base_url"].startswith("ssh://"):
        arguments = {"base_url": f"unix://{tunnel(arguments['base_url'])}"}
    return arguments


def _from_context() -> dict[str, Any]:
    name = os.environ.get("DOCKER_CONTEXT") or get_current_context_name() or "default"
    if name == "default":
        return {"base_url": f"unix://{_usual_socket()}"}
    try:
        arguments: dict[str, Any] = dict(ContextAPI.kwargs_from_context(name))
    except Exception:  # docker-py raises a plain `Exception` for a damaged context.
        arguments = {}
    if not arguments:
        raise BackendError(
            f"The Docker context {name!r} does not exist or cannot be read. Correct DOCKER_CONTEXT, or pick one from "
            "`docker context ls` with `docker context use`.",
            code="engine_unavailable",
        )
    return arguments


def _usual_socket() -> str:
    """The first socket that this user may use. If there is none, errors will name Docker's."""
    runtime_directory = os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}"
    rootless_docker = f"{runtime_directory}/docker.sock"
    rootless_podman = f"{runtime_directory}/podman/podman.sock"
    for path in (DOCKER_SOCKET, rootless_docker, rootless_podman, PODMAN_SOCKET):
        if os.access(path, os.W_OK):
            return path
    return DOCKER_SOCKET
