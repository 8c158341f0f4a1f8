"""A workspace on a ReadWriteOnce claim of its own, which outlasts its pod and the program that started it."""

from ..._base.errors import BackendError, PolicyError
from ..._policy.kubernetes import Kubernetes
from .cluster import CALL_SECONDS, Cluster, connect

_DEFAULT_SIZE = 4 << 30
_LABELS = {"app.kubernetes.io/managed-by": "workspace-sandbox"}


def _claims(cluster: Cluster) -> str:
    return f"/api/v1/namespaces/{cluster.namespace}/persistentvolumeclaims"


def _exists(cluster: Cluster, name: str) -> bool:
    found = cluster.call("list volume claims", "GET", _claims(cluster), fieldSelector=f"metadata.name={name}")["items"]
    if found and not _LABELS.items() <= found[0]["metadata"].get("labels", {}).items():
        raise PolicyError(f"kubernetes.own_claim: {name} is a claim that no sandbox made. Name another.")
    return bool(found)


def take(cluster: Cluster, settings: Kubernetes, name: str) -> None:
    """Its pod has its name, so no two run on it at once."""
    if not _exists(cluster, name):
        spec = {"accessModes": ["ReadWriteOnce"], "storageClassName": settings.storage_class}
        size = {"resources": {"requests": {"storage": str(settings.own_claim_size or _DEFAULT_SIZE)}}}
        claim = {"metadata": {"name": name, "labels": _LABELS}, "spec": spec | size}
        cluster.call("create the volume claim", "POST", _claims(cluster), claim)
    elif cluster.call("delete the pod", "DELETE", f"{cluster.pods}/{name}") and all(cluster.follow(name, CALL_SECONDS)):
        raise BackendError(f"The earlier pod {name} has not gone within {CALL_SECONDS} s. Check its node.")


def remove(settings: Kubernetes) -> None:
    if (name := settings.own_claim) is None:
        raise PolicyError("The policy names no claim. Set kubernetes.own_claim.")
    cluster = connect(settings.namespace)
    if _exists(cluster, name):
        cluster.call("delete the pod", "DELETE", f"{cluster.pods}/{name}")
        cluster.call("delete the volume claim", "DELETE", f"{_claims(cluster)}/{name}")
