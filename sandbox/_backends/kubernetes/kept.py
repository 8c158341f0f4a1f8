"""The pods of kept sandboxes. A pod that has stopped cannot start again, so only an own claim outlasts it."""

from datetime import datetime

from ..._policy.model import SandboxPolicy
from .. import keeping
from ..keeping import ID_LABEL, KEY_LABEL, SHAPE_LABEL, KeptSandbox
from ..plan import Plan
from . import own_claim, status
from .cluster import Cluster, Object, connect
from .manifest import MAIN_CONTAINER


def running_pod(cluster: Cluster, name: str, plan: Plan) -> Object | None:
    """The pod of this name, if it can be taken over. It keeps the limits that it started with."""
    assert plan.keep is not None
    pod = cluster.call("look for the kept sandbox", "GET", f"{cluster.pods}/{name}")
    if not pod or not _is_running(pod):
        return None
    labels = pod["metadata"].get("labels", {})
    if labels.get(ID_LABEL) != plan.keep.id or labels.get(SHAPE_LABEL) != keeping.shape(plan):
        return None
    return pod


def _is_running(pod: Object) -> bool:
    return status.is_running(pod, MAIN_CONTAINER) and "deletionTimestamp" not in pod["metadata"]


def prepare(cluster: Cluster, manifest: Object, plan: Plan) -> None:
    """Label a new pod, and remove any earlier one of its id."""
    assert plan.keep is not None
    manifest["metadata"]["labels"] |= keeping.new_labels(plan)
    _remove(cluster, plan.keep.id)


def key_of(pod: Object) -> bytes:
    return str(pod["metadata"]["labels"][KEY_LABEL]).encode()


def _pods(cluster: Cluster, selector: str) -> list[Object]:
    return list(cluster.call("list pods", "GET", cluster.pods, labelSelector=selector)["items"])


def _remove(cluster: Cluster, id: str) -> bool:
    pods = _pods(cluster, f"{ID_LABEL}={id}")
    for pod in pods:
        own_claim.remove_earlier_pod(cluster, pod["metadata"]["name"])
    return bool(pods)


def list_kept(policy: SandboxPolicy) -> list[KeptSandbox]:
    listed = []
    for pod in _pods(connect(policy.kubernetes.namespace), ID_LABEL):
        metadata = pod["metadata"]
        created = datetime.fromisoformat(metadata["creationTimestamp"]).timestamp()
        listed.append(KeptSandbox(metadata["labels"][ID_LABEL], "running" if _is_running(pod) else "stopped", created))
    return listed


def remove_kept(id: str, policy: SandboxPolicy) -> bool:
    return _remove(connect(policy.kubernetes.namespace), id)
