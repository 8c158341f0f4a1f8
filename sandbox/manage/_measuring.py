"""What running sandboxes use of the machine."""

from collections.abc import Collection

from .._backends.consumption import Consumption
from .._policy.model import SandboxPolicy


def measure_containers(names: Collection[str], policy: SandboxPolicy) -> dict[str, Consumption]:
    """Ask the policy's engine or cluster about sandboxes, whichever program runs them.

    Args:
        names: Each is a sandbox's `keep_as` if it has one, and else its workspace's real path or its own claim.

    Returns:
        An entry for each name that has a running container. A local sandbox has none.

    Raises:
        BackendError: The engine cannot be reached, or the cluster has no metrics server.
    """
    if policy.backend == "kubernetes":
        from .._backends.kubernetes import stats as of_pods

        return of_pods.measure(names, policy.kubernetes)
    if policy.backend == "docker":
        from .._backends.docker import stats as of_containers

        return of_containers.measure(names)
    return {}
