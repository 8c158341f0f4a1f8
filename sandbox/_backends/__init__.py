"""The ways to start the supervisor. Each is imported only when a policy picks it."""

from importlib import import_module

from .._policy.choice import Choice, Mechanism, choose
from .._policy.model import SandboxPolicy
from .plan import Backend, must_act_as_owner

_MODULES = {
    "process": "local.process",
    "bubblewrap": "local.bubblewrap",
    "landlock": "local.landlock",
    "docker": "docker.backend",
    "kubernetes": "kubernetes.backend",
}


def backend_for(mechanism: Mechanism) -> Backend:
    return import_module(f"{__name__}.{_MODULES[mechanism]}")


def choose_here(policy: SandboxPolicy, workspace_owner: int) -> Choice:
    def obstacle(mechanism: Mechanism) -> str | None:
        if mechanism == "bubblewrap" and must_act_as_owner(policy, workspace_owner):
            return f"as root it cannot write a workspace of user {workspace_owner} (run as that user)"
        return backend_for(mechanism).obstacle()

    return choose(policy, obstacle)
