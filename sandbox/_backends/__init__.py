"""The backends: the ways to start the supervisor inside a sandbox, and the host's end of its stream.

What they promise
    A mechanism is used only if it enforces the whole policy. If none on this machine does, nothing runs.
    What the chosen one enforces, and what it leaves open, is reported in words.

How they work
    1. Each mechanism declares its `capabilities` as data. `choice` picks the lightest one that meets every
       rule of the policy and works here, and `enforcement` describes the result.
    2. Its module is given a `Plan`: the policy, the workspace and a list of mounts. It turns that into
       options for bubblewrap, Landlock, an image, Docker or Kubernetes, and starts the supervisor. It returns a
       `Boundary`: a socket to the supervisor, the supervisor's settings, and a function that ends it all.
    3. `link` speaks the supervisor's protocol on that socket, and bounds all that arrives.

    Containers get the supervisor from the host, with an interpreter (`runtime`), or with this whole package
    if file tools must run inside (`kit`). `environment` decides which variables and git settings commands
    get. `sockets` masks sockets in read-only paths, and `mounter` adds mounts to a running sandbox.

Why
    A backend only starts the supervisor, and never runs a command itself. So deadlines, kills, terminals and
    connections behave alike everywhere, and one suite of tests covers every backend. A backend's module is
    imported only when a policy picks it, since the clients of Docker and Kubernetes are slow to load.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Protocol, cast

from .docker import DOCKER
from .image import IMAGE
from .kubernetes import KUBERNETES
from .local import BUBBLEWRAP, LANDLOCK, PROCESS
from .plan import Backend, ContainerBackend

if TYPE_CHECKING:
    from .._policy.model import SandboxPolicy
    from .keeping import KeptSandbox

# The lightest comes first, since `choice` takes the first that will do.
MECHANISMS = {each.mechanism: each for each in (PROCESS, BUBBLEWRAP, LANDLOCK, IMAGE, DOCKER, KUBERNETES)}


def backend_for(mechanism: str) -> Backend:
    return import_module(f"{__name__}.{MECHANISMS[mechanism].module}")


def container_backend_for(mechanism: str) -> ContainerBackend:
    return cast(ContainerBackend, backend_for(mechanism))


class KeepingBackend(Protocol):
    """The module `kept` beside a backend that can keep sandboxes."""

    def list_kept(self, policy: "SandboxPolicy") -> "list[KeptSandbox]": ...

    def remove_kept(self, id: str, policy: "SandboxPolicy") -> bool: ...


def keeping_backend_for(mechanism: str) -> KeepingBackend:
    return import_module(f"{__name__}.{mechanism}.kept")
