"""Sandboxes that were opened with `keep_as`. No sweep removes one, since its disk is its owner's data."""

from .._api.keeping import require_kept_id
from .._backends import KeepingBackend, keeping_backend_for
from .._backends.keeping import KeptSandbox
from .._policy.model import SandboxPolicy, policy_from


def _backend(policy: SandboxPolicy) -> KeepingBackend:
    return keeping_backend_for("kubernetes" if policy.backend == "kubernetes" else "docker")


def kept_sandboxes(policy: SandboxPolicy | str | None = None) -> list[KeptSandbox]:
    """Those on the engine, or in the cluster's namespace, that the policy uses.

    Raises:
        BackendError: That cannot be reached.
    """
    policy = policy_from(policy)
    return _backend(policy).list_kept(policy)


def remove_kept(id: str, policy: SandboxPolicy | str | None = None) -> bool:
    """End a kept sandbox, whoever owns it, and delete its disk. Returns whether there was one.

    Raises:
        BackendError: The engine or the cluster cannot be reached.
    """
    require_kept_id(id)
    policy = policy_from(policy)
    return _backend(policy).remove_kept(id, policy)
