"""A container on Docker, or on Podman through its Docker socket."""

from ..capabilities import Capabilities

DOCKER = Capabilities(
    "docker",
    "docker",
    "docker.backend",
    confines=True,
    mounts=True,
    shadows=True,
    container=True,
    limits_processes=True,
    adds_capabilities=True,
)
