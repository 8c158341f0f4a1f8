"""The supervisor as a pod's first process, reached through an exec stream."""

import os
import socket
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING

from ..._base.errors import BackendError, PolicyError
from ..._base.places import PRIVATE_HOME
from ..._policy.model import SandboxPolicy
from .. import keeping, kit, runtime
from ..environment import encode_variables
from ..link import Ending
from ..plan import Boundary, Found, Plan
from . import kept, machine_pod, network, own_claim, seeding, status
from .claim import claim_mounts
from .cluster import CALL_SECONDS, Cluster, Object, connect
from .manifest import MAIN_CONTAINER, NETWORK_LABEL, handover_command, pod_manifest
from .stream import execute

if TYPE_CHECKING:
    from ..._supervisor.main import Settings
    from ..link import Link

_DEFAULT_USER = (10001, 10001)  # For a workspace in the image, which has no owner here to take the ids from.
_SILENT_START_SECONDS = 5  # A start that takes longer is reported to the caller.
_EXPLAIN_SECONDS = 10
_SWEEP_SECONDS = 600
_ABANDONED_SECONDS = 3600 + _SWEEP_SECONDS  # This is longer than any owner waits for a start.
_next_sweep: dict[Cluster, float] = {}


def obstacle() -> str | None:
    try:
        cluster = connect()
        cluster.call("list pods", "GET", cluster.pods, limit="1")
    except BackendError as error:
        return str(error)
    return None


def gaps(policy: SandboxPolicy) -> list[str]:
    found = [
        "running out of memory may end the whole pod, which is then replaced",
        "commands can fill the node's disk, through /dev/termination-log",
    ]
    if policy.network == "open":
        found.append("commands can reach whatever a pod can, the cluster's services and cloud metadata included")
    else:
        found.append("some network plug-ins let a pod reach its own node, whatever the NetworkPolicy says")
        found.append("a cluster-wide allow rule, such as an AdminNetworkPolicy, can open the network unnoticed")
    if policy.kubernetes.pod_pids_limit is None:
        found.append("the number of processes is limited only if the kubelet has a podPidsLimit")
    if policy.container.writable_root:
        found.append("commands can change the container's own files, and so fill the node's disk")
    if policy.container.machine:
        found.append("a pod cannot learn its image's entrypoint, and has no raw sockets")
        found.append("with a shared workspace, a pod has no root and not the image's accounts")
        if not policy.kubernetes.user_namespace:
            found.append("root in a machine is the node's root with few capabilities; see kubernetes.user_namespace")
    return found


def engine_in_use() -> None:
    return None


def hides_cgroup(policy: SandboxPolicy) -> bool:
    return (policy.container.runtime or "").startswith(("runsc", "gvisor"))


def start(plan: Plan) -> Boundary:
    policy = plan.policy
    user = _pod_user(plan)
    _require_possible(plan, user)
    own_claim_name = policy.kubernetes.own_claim
    # The pod of an own claim has the claim's name, so the cluster never runs two on it at once.
    name = own_claim_name or _new_name(plan)
    cluster = connect(policy.kubernetes.namespace)
    manifest = _manifest(name, plan, user)
    _sweep_if_due(cluster)

    stderr = bytearray()
    found: Found = "new"
    if plan.keep and (pod := kept.running_pod(cluster, name, plan)):
        found = "running"
        verify = _check_network_policies(cluster, pod, policy)
        stream = execute(cluster, name, MAIN_CONTAINER, keeping.takeover_command(_programs_directory(plan)), stderr)
        stream.sendall(kept.key_of(pod))
    else:
        if own_claim_name and own_claim.acquire(cluster, policy.kubernetes, own_claim_name):
            found = "stopped"
        if plan.keep:
            kept.prepare(cluster, manifest, plan)
        pod, stream, verify = _start_new(cluster, name, plan, manifest, stderr)

    settings: Settings = {
        "environment": encode_variables({"HOME": PRIVATE_HOME, "TMPDIR": "/tmp"}),
        "container": True,
        "seccomp": True,
        "bounded": ["/tmp", "/dev/shm", PRIVATE_HOME],
    }
    if plan.keep:
        settings["kept"] = (kept.key_of(pod), plan.keep.linger)
        settings["unwatched"] = True
    boundary = Boundary(
        stream,
        settings,
        found=found,
        home=PRIVATE_HOME,
        stop=partial(_stop, cluster, name),
        explain=partial(_explain_ending, cluster, name, stderr),
        other_filesystem=status.OTHER_FILESYSTEM,
        verify=verify,
        image=policy.container.image,
    )
    if policy.container.machine:
        machine_pod.adapt(boundary, plan, pod)
    return boundary


def _new_name(plan: Plan) -> str:
    return keeping.container_name(plan.keep.id) if plan.keep else f"sandbox-{os.urandom(8).hex()}"


def _start_new(
    cluster: Cluster, name: str, plan: Plan, manifest: Object, stderr: bytearray
) -> tuple[Object, socket.socket, Callable[["Link"], Awaitable[None]] | None]:
    """Returns the pod, the supervisor's stream, and `Boundary.verify`. On failure the pod is deleted."""
    try:
        pod = _create_and_wait(cluster, name, plan, manifest)
        verify = _check_network_policies(cluster, pod, plan.policy)
        command = handover_command(_programs_directory(plan), plan.policy.kubernetes.user_namespace)
        return pod, execute(cluster, name, MAIN_CONTAINER, command, stderr), verify
    except BaseException:
        with suppress(BackendError):
            _delete(cluster, name)
        raise


def _pod_user(plan: Plan) -> tuple[int, int]:
    if plan.is_whole_machine or (plan.in_image and plan.policy.container.user is None):
        return _DEFAULT_USER
    return plan.container_user()


def _require_possible(plan: Plan, user: tuple[int, int]) -> None:
    policy = plan.policy
    uid, _ = user
    if sys.platform != "linux":
        raise PolicyError("Pods borrow this program's interpreter, so it must run on Linux. Run it in the cluster.")
    if policy.container.image is None:
        raise PolicyError("Kubernetes cannot build the default image. Set container.image to one that nodes can pull.")
    if uid == 0:
        raise PolicyError(
            "A pod never runs as root, unless it is a machine with no directory of the host. Give the workspace "
            "another owner, or set container.user to a user who can write it."
        )
    if policy.kubernetes.own_claim and not plan.in_image:
        raise PolicyError("kubernetes.own_claim takes the place of a host directory. Open it as Sandbox(None, policy).")
    machine_pod.require_possible(plan)


def _programs_directory(plan: Plan) -> str:
    """Where the pod has the supervisor and its interpreter."""
    return kit.DIRECTORY if plan.in_image else runtime.DIRECTORY


def _manifest(name: str, plan: Plan, user: tuple[int, int]) -> Object:
    programs = _programs_directory(plan)
    if not plan.in_image:
        return pod_manifest(name, plan.policy, user, claim_mounts(plan, user), programs)
    manifest = pod_manifest(name, plan.policy, user, [], programs)
    seeding.add_seeding(manifest["spec"], plan, user)
    if plan.is_whole_machine:
        machine_pod.loosen(manifest["spec"], plan)
    return manifest


def _create_and_wait(cluster: Cluster, name: str, plan: Plan, manifest: Object) -> Object:
    """Returns the pod once its main container runs."""
    cluster.call("create the pod", "POST", cluster.pods, manifest)
    if plan.in_image:
        _wait_until_running(cluster, name, plan, seeding.SEED_CONTAINER)
        seeding.send_kit(cluster, name)
    return _wait_until_running(cluster, name, plan, MAIN_CONTAINER)


def _wait_until_running(cluster: Cluster, name: str, plan: Plan, container: str) -> Object:
    seconds = plan.policy.kubernetes.start_timeout
    began = time.monotonic()
    why = ""
    for pod in cluster.follow(name, seconds):
        if failure := status.start_failure(pod):
            raise failure
        if status.is_running(pod, container):
            return pod
        why = status.why_pending(pod)
        if time.monotonic() - began > _SILENT_START_SECONDS:
            plan.report(f"Waiting for the pod {name}: {why}")
    if plan.policy.kubernetes.user_namespace:
        why += ", as it stays on a node whose runtime cannot give it kubernetes.user_namespace"
    raise BackendError(
        f"The pod did not start within {seconds:g} s: {why}. Make room in the cluster, lower the limits, check "
        "kubernetes.node_selector and kubernetes.tolerations, or raise kubernetes.start_timeout; "
        f"`kubectl events -n {cluster.namespace} --for pod/{name}` may say more."
    )


def _check_network_policies(
    cluster: Cluster, pod: Object, policy: SandboxPolicy
) -> Callable[["Link"], Awaitable[None]] | None:
    """Returns the second check of a closed network, which needs a running supervisor."""
    if policy.network == "open":
        return None
    path = f"/apis/networking.k8s.io/v1/namespaces/{cluster.namespace}/networkpolicies"
    policies = cluster.call("list network policies", "GET", path)["items"]
    network.require_deny_all(policies, pod["metadata"]["labels"])
    return partial(network.prove_closed, address=network.listening_address(cluster, pod))


def _delete(cluster: Cluster, name: str) -> Object:
    """Returns the pod, which is empty if it had gone already."""
    return cluster.call("delete the pod", "DELETE", f"{cluster.pods}/{name}")


def _stop(cluster: Cluster, name: str) -> None:
    """Deleting only asks for the end. Commands can write the workspace until the container is dead."""
    if not _delete(cluster, name):
        return
    for pod in cluster.follow(name, CALL_SECONDS):
        if status.is_dead(pod):
            return
    raise BackendError(f"The pod {name} has not stopped within {CALL_SECONDS} s. Check its node.")


def _explain_ending(cluster: Cluster, name: str, stderr: bytearray) -> Ending:
    try:
        ending = _wait_for_ending(cluster, name)
    except BackendError:
        return Ending("the API server does not answer")
    last_output = stderr.decode(errors="replace").strip()
    if last_output:
        return Ending(f"{ending.reason}; {last_output}", ending.out_of_memory)
    return ending


def _wait_for_ending(cluster: Cluster, name: str) -> Ending:
    """The pod's status changes some time after its stream has ended."""
    for pod in cluster.follow(name, _EXPLAIN_SECONDS):
        ending = status.ending(pod)
        if ending is not None:
            return ending
    return Ending("the connection to the pod broke")


def _sweep_if_due(cluster: Cluster) -> None:
    if time.monotonic() >= _next_sweep.get(cluster, 0):
        _next_sweep[cluster] = time.monotonic() + _SWEEP_SECONDS
        sweep(cluster, time.time())


def sweep(cluster: Cluster, now: float) -> None:
    """A pod whose owner was killed stops by itself, but stays listed until somebody deletes it."""
    selectors = {"labelSelector": NETWORK_LABEL, "fieldSelector": "status.phase!=Running", "limit": "100"}
    pods = cluster.call("list pods", "GET", cluster.pods, None, **selectors)["items"]
    for pod in pods:
        # A living owner may still be waiting for the pod to start, or reading why it ended.
        is_pending = pod["status"]["phase"] == "Pending"
        grace_seconds = _ABANDONED_SECONDS if is_pending else _SWEEP_SECONDS
        if now - _time_of_last_change(pod) > grace_seconds:
            _delete(cluster, pod["metadata"]["name"])


def _time_of_last_change(pod: Object) -> float:
    times = [pod["metadata"]["creationTimestamp"]]
    for condition in pod["status"].get("conditions", ()):
        times.append(condition.get("lastTransitionTime") or "")
    # They are all in UTC and in one format, so the latest is also the greatest as text.
    return datetime.fromisoformat(max(times)).timestamp()
