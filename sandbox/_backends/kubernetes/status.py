"""What a pod's status means for its sandbox. No I/O."""

from ..._base.errors import BackendError
from ..._base.text import printable
from ..link import Ending
from .cluster import Object
from .manifest import MAIN_CONTAINER

OTHER_FILESYSTEM = (
    "The pod does not see this program's files. kubernetes.mount_path must be where the whole of the volume claim "
    "kubernetes.claim is mounted, and with several nodes the claim must be ReadWriteMany."
)
_MAX_DESCRIPTION = 400


def _container_state(pod: Object, kind: str) -> Object | None:
    """The details of a state such as "waiting" or "terminated", if the pod's current container is in it.

    That is the init container until it has done its work, and the main container afterwards.
    """
    status = pod.get("status", {})
    containers = [each for each in status.get("initContainerStatuses", ()) if not each.get("ready")]
    containers += [each for each in status.get("containerStatuses", ()) if each["name"] == MAIN_CONTAINER]
    if not containers:
        return None
    details: Object | None = containers[0]["state"].get(kind)
    return details


def _condition(pod: Object, kind: str, value: str) -> Object | None:
    conditions: list[Object] = pod.get("status", {}).get("conditions", [])
    for condition in conditions:
        if condition["type"] == kind and condition["status"] == value:
            return condition
    return None


def _describe(details: Object) -> str:
    """The reason and the message of a state or a condition, made safe to show."""
    parts = [details[key] for key in ("reason", "message") if details.get(key)]
    text = ": ".join(parts)[:_MAX_DESCRIPTION]
    return printable(text.rstrip(". "))


def is_running(pod: Object, container: str) -> bool:
    status = pod.get("status", {})
    containers = [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]
    return any(each["name"] == container and "running" in each["state"] for each in containers)


def is_dead(pod: Object) -> bool:
    """A pod that has gone is empty."""
    return not pod or _container_state(pod, "terminated") is not None


def ending(pod: Object) -> Ending | None:
    """Why the pod has ended, or None while nothing says that it has.

    A container's last message is left out, since commands can write it.
    """
    status = pod.get("status", {})
    if status.get("reason") == "DeadlineExceeded":
        return Ending("the pod reached kubernetes.pod_lifetime")
    if disruption := _condition(pod, "DisruptionTarget", "True"):
        return Ending(f"the cluster evicted the pod: {_describe(disruption)}")
    if status.get("reason"):  # An eviction may show only here.
        return Ending(f"the cluster evicted the pod: {_describe(status)}")
    if not pod or "deletionTimestamp" in pod["metadata"]:
        return Ending("the pod was deleted")

    terminated = _container_state(pod, "terminated")
    if terminated is None:
        return None
    if terminated.get("reason") == "OOMKilled":
        return Ending("the pod ran out of memory, which ended all of it", out_of_memory=True)
    return Ending("the pod stopped")


def why_pending(pod: Object) -> str:
    if unscheduled := _condition(pod, "PodScheduled", "False"):
        return f"no node takes it ({_describe(unscheduled)})"
    waiting = _container_state(pod, "waiting") or {}
    why = _describe(waiting) or "no node has reported on it"
    return f"it is pending ({why})"


def start_failure(pod: Object) -> BackendError | None:
    """The error for a start that waiting will not mend. A lack of room is not one: the cluster may add a node."""
    waiting = _container_state(pod, "waiting") or {}
    terminated = _container_state(pod, "terminated") or {}
    waiting_reason = waiting.get("reason", "")
    if "Image" in waiting_reason:  # Such as ErrImagePull, ImagePullBackOff and InvalidImageName.
        image = pod["spec"]["containers"][0]["image"]
        return BackendError(
            f"Kubernetes could not pull the image {image} ({_describe(waiting)}). "
            "Check container.image, and the imagePullSecrets of the namespace's default service account.",
            code="image_unavailable",
        )

    why = why_pending(pod)
    if "persistentvolumeclaim" in why and "not found" in why:
        return BackendError(f"The pod cannot start: {why}. Create the claim, or correct kubernetes.claim.")

    last_message = terminated.get("message", "")
    if "no such file" in last_message and "/bin/sandbox" in last_message:
        # The pod lacks the interpreter that we wrote to the claim.
        return BackendError(OTHER_FILESYSTEM)
    if waiting_reason.endswith("Error") or terminated:
        return BackendError(
            f"The pod's container could not start ({_describe(waiting or terminated)}). Check that the volume claim "
            "allows programs to run, and that the node has this machine's kind of processor."
        )
    if ended := ending(pod):
        return BackendError(f"The pod did not start: {ended.reason}. Try again.")
    return None
