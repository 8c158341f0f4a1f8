"""What a pod's status means for its sandbox. No I/O."""

from ..._base.errors import BackendError
from ..._base.text import printable
from ..plan import Ending
from .cluster import Object

OTHER_FILESYSTEM = (
    "The pod does not see this program's files. kubernetes.mount_path must be where the whole of the volume claim "
    "kubernetes.claim is mounted, and with several nodes the claim must be ReadWriteMany."
)


def _state(pod: Object, name: str) -> Object | None:
    """Of the container that seeds the pod, until that has done its work."""
    status = pod.get("status", {})
    containers = [each for each in status.get("initContainerStatuses", ()) if not each.get("ready")]
    containers += [each for each in status.get("containerStatuses", ()) if each["name"] == "sandbox"]
    return next((each["state"].get(name) for each in containers), None)


def _condition(pod: Object, kind: str, value: str) -> Object | None:
    conditions = pod.get("status", {}).get("conditions", ())
    return next((each for each in conditions if (each["type"], each["status"]) == (kind, value)), None)


def _words(status: Object) -> str:
    return printable(": ".join(filter(None, (status.get("reason"), status.get("message"))))[:400].rstrip(". "))


def is_running(pod: Object, container: str = "sandbox") -> bool:
    status = pod.get("status", {})
    containers = (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ()))
    return any(each["name"] == container and "running" in each["state"] for each in containers)


def is_dead(pod: Object) -> bool:
    return not pod or _state(pod, "terminated") is not None


def ending(pod: Object) -> Ending | None:
    """None while nothing says that the pod has ended. A container's last message is left out: commands can write it."""
    status, terminated = pod.get("status", {}), _state(pod, "terminated")
    if status.get("reason") == "DeadlineExceeded":
        return Ending("the pod reached kubernetes.pod_lifetime")
    if disruption := _condition(pod, "DisruptionTarget", "True") or (status.get("reason") and status):
        return Ending(f"the cluster evicted the pod: {_words(disruption)}")
    if not pod or "deletionTimestamp" in pod["metadata"]:
        return Ending("the pod was deleted")
    if terminated and terminated.get("reason") == "OOMKilled":
        return Ending("the pod ran out of memory, which ended all of it", out_of_memory=True)
    return None if terminated is None else Ending("the pod stopped")


def delay(pod: Object) -> str:
    """Why a pod has not started yet."""
    if unscheduled := _condition(pod, "PodScheduled", "False"):
        return f"no node takes it ({_words(unscheduled)})"
    return f"it is pending ({_words(_state(pod, 'waiting') or {}) or 'no node has reported on it'})"


def start_failure(pod: Object) -> BackendError | None:
    """What waiting will not mend. A lack of room is not among it, since the cluster may add a node."""
    waiting, terminated = _state(pod, "waiting") or {}, _state(pod, "terminated") or {}
    if "Image" in waiting.get("reason", ""):
        return BackendError(
            f"Kubernetes could not pull the image {pod['spec']['containers'][0]['image']} ({_words(waiting)}). "
            "Check container.image, and the imagePullSecrets of the namespace's default service account.",
            code="image_unavailable",
        )
    if "persistentvolumeclaim" in (why := delay(pod)) and "not found" in why:
        return BackendError(f"The pod cannot start: {why}. Create the claim, or correct kubernetes.claim.")
    if "no such file" in terminated.get("message", "") and "/bin/sandbox" in terminated["message"]:
        return BackendError(OTHER_FILESYSTEM)
    if waiting.get("reason", "").endswith("Error") or terminated:
        return BackendError(
            f"The pod's container could not start ({_words(waiting or terminated)}). Check that the volume claim "
            "allows programs to run, and that the node has this machine's kind of processor."
        )
    if ended := ending(pod):
        return BackendError(f"The pod did not start: {ended.reason}. Try again.")
    return None
