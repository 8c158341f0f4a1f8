"""A sandbox as a pod that meets the "restricted" Pod Security Standard. No I/O."""

import math
import platform

from ..._policy.model import SandboxPolicy
from ..._supervisor import BOOT, FLAGS, pack
from .. import runtime
from ..plan import DEFAULT_CPUS, DEFAULT_MEMORY, PRIVATE_HOME
from .claim import VOLUME
from .cluster import Object

NETWORK_LABEL = "workspace-sandbox/network"  # on every sandbox pod; the NetworkPolicy selects "closed"
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}  # where Kubernetes has a name of its own
_HANDOVER = "import sys;sys.path.append(sys.argv[1]);import handover;"


def _first_process(directory: str) -> list[str]:
    return pack.command(directory, f"{_HANDOVER}import _supervisor.main;handover.receive();{BOOT}", FLAGS)


def courier(directory: str) -> list[str]:
    return pack.command(directory, f"{_HANDOVER}from _supervisor import kernel;kernel.shield();handover.send()", FLAGS)


def _compatible_nodes() -> dict[str, str]:
    """A pod runs a copy of this program's interpreter."""
    machine = platform.machine()
    return {"kubernetes.io/os": "linux", "kubernetes.io/arch": _ARCHITECTURES.get(machine, machine)}


def pod_manifest(
    name: str,
    policy: SandboxPolicy,
    user: tuple[int, int],
    claim_mounts: list[Object],
    programs: str = runtime.DIRECTORY,
) -> Object:
    settings = policy.kubernetes
    memory, cpus = policy.limits.memory or DEFAULT_MEMORY, policy.limits.cpus or DEFAULT_CPUS
    # What these hold counts as memory. They come to half of it, so filling them leaves room to run.
    scratch = {"tmp": ("/tmp", memory // 4), "home": (PRIVATE_HOME, memory // 8), "shm": ("/dev/shm", memory // 8)}

    def resources(share: float) -> Object:
        return {"memory": str(math.ceil(memory * share)), "cpu": f"{math.ceil(cpus * share * 1000)}m"}

    container = {
        "name": "sandbox",
        "image": policy.container.image,
        "imagePullPolicy": "IfNotPresent",
        "command": _first_process(programs),
        "workingDir": "/",
        "resources": {"limits": resources(1), "requests": resources(settings.reserved_share)},
        "volumeMounts": [*({"name": key, "mountPath": path} for key, (path, _) in scratch.items()), *claim_mounts],
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": not policy.container.writable_root,
        },
    }
    spec: Object = {
        "containers": [container],
        "restartPolicy": "Never",
        "activeDeadlineSeconds": math.ceil(settings.pod_lifetime),
        "terminationGracePeriodSeconds": 1,  # with 0, the pod would vanish from the API before its processes had died
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "runtimeClassName": policy.container.runtime,
        "nodeSelector": {**_compatible_nodes(), **settings.node_selector},
        "tolerations": [each.model_dump(exclude_none=True) for each in settings.tolerations],
        # No fsGroup: the kubelet would change the group of every workspace on the claim.
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": user[0],
            "runAsGroup": user[1],
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "volumes": [
            {"name": VOLUME, "persistentVolumeClaim": {"claimName": settings.claim}},
            *({"name": key, "emptyDir": {"medium": "Memory", "sizeLimit": size}} for key, (_, size) in scratch.items()),
        ],
    }
    if policy.network != "open":  # look-ups fail at once, rather than wait for a name server that is cut off
        spec |= {"dnsPolicy": "None", "dnsConfig": {"nameservers": ["127.0.0.1"]}}
    labels = {NETWORK_LABEL: "open" if policy.network == "open" else "closed"}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": labels}, "spec": spec}
