"""Where the engine is: the one that the `docker` command would use, or else a rootless one or Podman."""

import os
from typing import Any

import docker.utils
from docker.context import ContextAPI
from docker.context.config import get_current_context_name

from ..._base.errors import BackendError
from .ssh import tunnel

VARIABLES = ("DOCKER_HOST", "DOCKER_CONTEXT", "DOCKER_CONFIG", "HOME", "XDG_RUNTIME_DIR")
DOCKER_SOCKET, PODMAN_SOCKET = "/var/run/docker.sock", "/run/podman/podman.sock"


def client_arguments() -> dict[str, Any]:
    """`base_url` and, if it applies, `tls`."""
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
    except Exception:  # docker-py raises the bare class for a damaged context
        arguments = {}
    if not arguments:
        raise BackendError(
            f"The Docker context {name!r} does not exist or cannot be read. Correct DOCKER_CONTEXT, or pick one from "
            "`docker context ls` with `docker context use`.",
            code="engine_unavailable",
        )
    return arguments


def _usual_socket() -> str:
    own = os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}"
    sockets = (DOCKER_SOCKET, f"{own}/docker.sock", f"{own}/podman/podman.sock", PODMAN_SOCKET)
    return next((path for path in sockets if os.access(path, os.W_OK)), DOCKER_SOCKET)
