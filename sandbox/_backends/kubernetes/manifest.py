"""A pod that meets the "restricted" Pod Security Standard, until `machine_pod` changes it. No I/O."""

import math
import platform
from typing import NamedTuple

from ..._base.errors import PolicyError
from ..._base.places import PRIVATE_HOME
from ..._policy.model import SandboxPolicy
from ..._supervisor import BOOT, FLAGS, pack
from .. import runtime
from .claim import VOLUME
from .cluster import Object

MAIN_CONTAINER = "sandbox"
NETWORK_LABEL = "workspace-sandbox/network"  # Every sandbox pod has it. The NetworkPolicy selects "closed".
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}  # For these, Kubernetes has a name of its own.
_IMPORT_HANDOVER = "import sys;sys.path.append(sys.argv[1]);from _supervisor import handover;"


class _ScratchVolume(NamedTuple):
    name: str
    path: str
    size: int


def _first_process_command(programs: str) -> list[str]:
    """It waits to be handed a stream, and becomes the supervisor. The imports come first, to use that wait."""
    code = f"{_IMPORT_HANDOVER}import _supervisor.main;handover.receive();{BOOT}"
    return pack.command(programs, code, FLAGS)


def handover_command(programs: str, needs_user_namespace: bool = False) -> list[str]:
    """What is run by exec. It lives on beside the commands, so it first shields itself from being traced."""
    check = "handover.require_user_namespace();" if needs_user_namespace else ""
    code = f"{_IMPORT_HANDOVER}{check}from _supervisor import kernel;kernel.shield();handover.send()"
    return pack.command(programs, code, FLAGS)


def pod_manifest(
    name: str,
    policy: SandboxPolicy,
    user: tuple[int, int],
    claim_mounts: list[Object],
    programs: str = runtime.DIRECTORY,
) -> Object:
    """`programs` is the directory in the pod that holds the supervisor."""
    settings = policy.kubernetes
    uid, gid = user
    spec: Object = {
        "containers": [_main_container(policy, claim_mounts, programs)],
        "restartPolicy": "Never",
        "activeDeadlineSeconds": math.ceil(settings.pod_lifetime),
        # With 0, the pod would vanish from the API before its processes had died.
        "terminationGracePeriodSeconds": 1,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "runtimeClassName": policy.container.runtime,
        "nodeSelector": {**_compatible_nodes(), **settings.node_selector},
        "tolerations": [toleration.model_dump(exclude_none=True) for toleration in settings.tolerations],
        # There is no fsGroup, since the kubelet would change the group of every workspace on the claim.
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": uid,
            "runAsGroup": gid,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "volumes": _volumes(policy),
    }
    if settings.user_namespace:
        spec["hostUsers"] = False
    is_open = policy.network == "open"
    if not is_open:
        # Look-ups then fail at once, rather than wait for a name server that is cut off.
        spec["dnsPolicy"] = "None"
        spec["dnsConfig"] = {"nameservers": ["127.0.0.1"]}
    labels = {NETWORK_LABEL: "open" if is_open else "closed"}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": labels}, "spec": spec}


def _main_container(policy: SandboxPolicy, claim_mounts: list[Object], programs: str) -> Object:
    scratch_mounts = [{"name": volume.name, "mountPath": volume.path} for volume in _scratch_volumes(policy)]
    return {
        "name": MAIN_CONTAINER,
        "image": policy.container.image,
        "imagePullPolicy": "IfNotPresent",
        "command": _first_process_command(programs),
        "workingDir": "/",
        "resources": {
            "limits": _resources(policy, share=1) | _gpu_limit(policy),
            "requests": _resources(policy, share=policy.kubernetes.reserved_share),
        },
        "volumeMounts": [*scratch_mounts, *claim_mounts],
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": not policy.container.writable_root,
        },
    }


def _resources(policy: SandboxPolicy, share: float) -> Object:
    """A share of the policy's limits."""
    memory = policy.container_limits.memory
    cpus = policy.container_limits.cpus
    millicores = math.ceil(cpus * share * 1000)
    resources = {"memory": str(math.ceil(memory * share)), "cpu": f"{millicores}m"}
    if policy.limits.disk:
        resources["ephemeral-storage"] = str(math.ceil(policy.limits.disk * share))
    return resources


def _gpu_limit(policy: SandboxPolicy) -> Object:
    """A pod asks for a number of GPUs. The cluster picks them, and inside they count from 0."""
    if not policy.gpus:
        return {}
    if policy.gpus == "all" or max(policy.gpus) >= len(policy.gpus):
        raise PolicyError(
            "gpus: a pod can ask only for a number of GPUs, which the cluster picks. "
            "Write gpus = [0] for one, gpus = [0, 1] for two, and so on.",
            code="unenforceable_policy",
        )
    return {"nvidia.com/gpu": str(len(policy.gpus))}


def _volumes(policy: SandboxPolicy) -> list[Object]:
    volumes: list[Object] = [{"name": VOLUME, "persistentVolumeClaim": {"claimName": policy.kubernetes.claim}}]
    for volume in _scratch_volumes(policy):
        volumes.append({"name": volume.name, "emptyDir": {"medium": "Memory", "sizeLimit": volume.size}})
    return volumes


def _scratch_volumes(policy: SandboxPolicy) -> list[_ScratchVolume]:
    """What these hold counts as memory. They come to half of it, so filling them leaves room to run."""
    memory = policy.container_limits.memory
    volumes = [
        _ScratchVolume("home", PRIVATE_HOME, memory // 8),
        _ScratchVolume("shm", "/dev/shm", memory // 8),
    ]
    has_the_images_tmp = policy.container.machine and not policy.read_only
    if not has_the_images_tmp:
        volumes.insert(0, _ScratchVolume("tmp", "/tmp", memory // 4))
    return volumes


def _compatible_nodes() -> dict[str, str]:
    """A pod runs a copy of this program's interpreter, so its node must be of the same kind as this machine."""
    machine = platform.machine()
    return {"kubernetes.io/os": "linux", "kubernetes.io/arch": _ARCHITECTURES.get(machine, machine)}
