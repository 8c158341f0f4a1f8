"""The ways to start the supervisor. Each is imported only when a policy picks it."""

from importlib import import_module

from .._policy.choice import Choice, Mechanism, choose
from .._policy.model import SandboxPolicy
from .plan import Backend

_MODULES = {
    "process": "local.process",
    "bubblewrap": "local.bubblewrap",
    "landlock": "local.landlock",
    "docker": "docker.backend",
    "kubernetes": "kubernetes.backend",
}


def backend_for(mechanism: Mechanism) -> Backend:
    return import_module(f"{__name__}.{_MODULES[mechanism]}")


def choose_here(policy: SandboxPolicy) -> Choice:
    return choose(policy, lambda mechanism: backend_for(mechanism).obstacle())
