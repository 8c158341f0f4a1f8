"""The supervisor as a pod's first process, reached through an exec stream."""

import os
import sys
import time
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING

from ..._base.errors import BackendError, PolicyError
from ..._policy.model import SandboxPolicy
from .. import kit, runtime
from ..environment import encode_variables
from ..plan import PRIVATE_HOME, Boundary, Ending, Plan
from . import network, own_claim, seeding, status
from .claim import claim_mounts
from .cluster import CALL_SECONDS, Cluster, Object, connect
from .manifest import NETWORK_LABEL, courier, pod_manifest
from .stream import execute

if TYPE_CHECKING:
    from ..._supervisor.main import Settings

_OWN_USER = (10001, 10001)  # where no directory's owner says who
_EXPLAIN_SECONDS = 10
_SWEEP_SECONDS = 600
_ABANDONED_SECONDS = 3600 + _SWEEP_SECONDS  # longer than any owner waits for a start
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
        found.append("commands can change the container's own files")
    return found


def engine_in_use() -> None:
    return None


def hides_cgroup(policy: SandboxPolicy) -> bool:
    return (policy.container.runtime or "").startswith(("runsc", "gvisor"))


def start(plan: Plan) -> Boundary:
    policy = plan.policy
    user = _OWN_USER if plan.in_image and policy.container.user is None else plan.container_user()
    _require_possible(policy, user)
    claim = policy.kubernetes.own_claim
    if claim and not plan.in_image:
        raise PolicyError("kubernetes.own_claim takes the place of a host directory. Open it as Sandbox(None, policy).")
    name = claim or f"sandbox-{os.urandom(8).hex()}"
    cluster = connect(policy.kubernetes.namespace)
    programs = kit.DIRECTORY if plan.in_image else runtime.DIRECTORY
    manifest = pod_manifest(name, policy, user, [] if plan.in_image else claim_mounts(plan, user), programs)
    if plan.in_image:
        seeding.add_seeding(manifest["spec"], plan.inside(plan.workspace), user, policy.read_only, claim)
        seeding.add_masks(manifest["spec"], plan)
    if claim:
        own_claim.take(cluster, policy.kubernetes, claim)
    complaints, verify = bytearray(), None
    if time.monotonic() >= _next_sweep.get(cluster, 0):
        _next_sweep[cluster] = time.monotonic() + _SWEEP_SECONDS
        sweep(cluster, time.time())
    try:
        cluster.call("create the pod", "POST", cluster.pods, manifest)
        if plan.in_image:
            _wait_until_running(cluster, name, plan, seeding.SEEDER)
            seeding.send_kit(cluster, name)
        pod = _wait_until_running(cluster, name, plan)
        if policy.network != "open":
            path = f"/apis/networking.k8s.io/v1/namespaces/{cluster.namespace}/networkpolicies"
            policies = cluster.call("list network policies", "GET", path)["items"]
            network.require_deny_all(policies, pod["metadata"]["labels"])
            verify = partial(network.prove_closed, address=network.listening_address(cluster, pod))
        stream = execute(cluster, name, courier(programs), complaints)
    except BaseException:
        with suppress(BackendError):
            _delete(cluster, name)
        raise

    def stop() -> None:
        if _delete(cluster, name) and not any(map(status.is_dead, cluster.follow(name, CALL_SECONDS))):
            raise BackendError(f"The pod {name} has not stopped within {CALL_SECONDS} s. Check its node.")

    def explain() -> Ending:
        try:
            ending = next(filter(None, map(status.ending, cluster.follow(name, _EXPLAIN_SECONDS))), None)
        except BackendError:
            return Ending("the API server does not answer")
        reason, out_of_memory = ending or Ending("the connection to the pod broke")
        return Ending("; ".join(filter(None, (reason, complaints.decode(errors="replace").strip()))), out_of_memory)

    own = encode_variables({"HOME": PRIVATE_HOME, "TMPDIR": "/tmp"})
    settings: Settings = {"environment": own, "container": True, "seccomp": True}
    settings["bounded"] = ["/tmp", "/dev/shm", PRIVATE_HOME]
    return Boundary(
        stream,
        settings,
        PRIVATE_HOME,
        stop,
        explain,
        other_filesystem=status.OTHER_FILESYSTEM,
        verify=verify,
        image=policy.container.image,
    )


def _require_possible(policy: SandboxPolicy, user: tuple[int, int]) -> None:
    if sys.platform != "linux":
        raise PolicyError("Pods borrow this program's interpreter, so it must run on Linux. Run it in the cluster.")
    if policy.container.image is None:
        raise PolicyError("Kubernetes cannot build the default image. Set container.image to one that nodes can pull.")
    if user[0] == 0:
        raise PolicyError(
            "A pod never runs as root. Give the workspace another owner, or set container.user to a user who can "
            "write it."
        )


def _wait_until_running(cluster: Cluster, name: str, plan: Plan, container: str = "sandbox") -> Object:
    seconds, began, why = plan.policy.kubernetes.start_timeout, time.monotonic(), ""
    for pod in cluster.follow(name, seconds):
        if failure := status.start_failure(pod):
            raise failure
        if status.is_running(pod, container):
            return pod
        why = status.delay(pod)
        if time.monotonic() - began > 5:
            plan.report(f"Waiting for the pod {name}: {why}")
    raise BackendError(
        f"The pod did not start within {seconds:g} s: {why}. Make room in the cluster, lower the limits, check "
        "kubernetes.node_selector and kubernetes.tolerations, or raise kubernetes.start_timeout; "
        f"`kubectl events -n {cluster.namespace} --for pod/{name}` may say more."
    )


def _delete(cluster: Cluster, name: str) -> Object:
    return cluster.call("delete the pod", "DELETE", f"{cluster.pods}/{name}")


def sweep(cluster: Cluster, now: float) -> None:
    """A pod whose owner was killed stops by itself, but its record stays until somebody deletes it."""
    selectors = {"labelSelector": NETWORK_LABEL, "fieldSelector": "status.phase!=Running", "limit": "100"}
    for pod in cluster.call("list pods", "GET", cluster.pods, None, **selectors)["items"]:
        changes = [each.get("lastTransitionTime") or "" for each in pod["status"].get("conditions", ())]
        last = datetime.fromisoformat(max([pod["metadata"]["creationTimestamp"], *changes])).timestamp()
        # A living owner may still be waiting for it, or reading why it ended.
        if now - last > (_ABANDONED_SECONDS if pod["status"]["phase"] == "Pending" else _SWEEP_SECONDS):
            _delete(cluster, pod["metadata"]["name"])
