"""A workspace on a ReadWriteOnce claim of its own, which outlasts its pod and the program that started it."""

from ..._base.errors import BackendError, PolicyError
from ..._policy.kubernetes import Kubernetes
from .cluster import CALL_SECONDS, Cluster, connect

_DEFAULT_SIZE = 4 << 30
_MANAGER_LABEL = "app.kubernetes.io/managed-by"
_MANAGER = "workspace-sandbox"


def _claims_path(cluster: Cluster) -> str:
    return f"/api/v1/namespaces/{cluster.namespace}/persistentvolumeclaims"


def _exists(cluster: Cluster, name: str) -> bool:
    """A claim without our label is refused, so that a policy can neither mount nor delete somebody else's data."""
    listing = cluster.call("list volume claims", "GET", _claims_path(cluster), fieldSelector=f"metadata.name={name}")
    if not listing["items"]:
        return False
    labels = listing["items"][0]["metadata"].get("labels", {})
    if labels.get(_MANAGER_LABEL) != _MANAGER:
        raise PolicyError(f"kubernetes.own_claim: {name} is a claim that no sandbox made. Name another.")
    return True


def acquire(cluster: Cluster, settings: Kubernetes, name: str) -> bool:
    """Create the claim, or else remove the pod that last had it. Returns whether it existed."""
    if _exists(cluster, name):
        remove_earlier_pod(cluster, name)
        return True
    _create(cluster, settings, name)
    return False


def _create(cluster: Cluster, settings: Kubernetes, name: str) -> None:
    size = settings.own_claim_size or _DEFAULT_SIZE
    claim = {
        "metadata": {"name": name, "labels": {_MANAGER_LABEL: _MANAGER}},
        "spec": {
            "accessModes": ["ReadWriteOnce"],
            "storageClassName": settings.storage_class,
            "resources": {"requests": {"storage": str(size)}},
        },
    }
    cluster.call("create the volume claim", "POST", _claims_path(cluster), claim)


def remove_earlier_pod(cluster: Cluster, name: str) -> None:
    """A new pod of that name cannot be created until this has gone."""
    deleted = cluster.call("delete the pod", "DELETE", f"{cluster.pods}/{name}")
    if not deleted:
        return
    for pod in cluster.follow(name, CALL_SECONDS):
        if not pod:
            return
    raise BackendError(f"The earlier pod {name} has not gone within {CALL_SECONDS} s. Check its node.")


def remove(settings: Kubernetes) -> None:
    """Delete the policy's claim with all that it holds, and its pod."""
    name = settings.own_claim
    if name is None:
        raise PolicyError("The policy names no claim. Set kubernetes.own_claim.")
    cluster = connect(settings.namespace)
    if _exists(cluster, name):
        cluster.call("delete the pod", "DELETE", f"{cluster.pods}/{name}")
        cluster.call("delete the volume claim", "DELETE", f"{_claims_path(cluster)}/{name}")
