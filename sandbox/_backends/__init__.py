"""The ways to start the supervisor. Each is imported only when a policy picks it."""

from importlib import import_module
from typing import cast

from .docker import DOCKER
from .kubernetes import KUBERNETES
from .local import BUBBLEWRAP, LANDLOCK, PROCESS
from .plan import Backend, ContainerBackend

MECHANISMS = {each.mechanism: each for each in (PROCESS, BUBBLEWRAP, LANDLOCK, DOCKER, KUBERNETES)}  # lightest first


def backend_for(mechanism: str) -> Backend:
    return import_module(f"{__name__}.{MECHANISMS[mechanism].module}")


def container_backend_for(mechanism: str) -> ContainerBackend:
    return cast(ContainerBackend, backend_for(mechanism))
