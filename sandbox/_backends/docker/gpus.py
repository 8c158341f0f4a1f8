"""How an engine is asked for GPUs, and what its refusal means. No I/O."""

import re
from typing import Any

from ..._base.errors import PolicyError
from ..._policy.model import SandboxPolicy

_CDI_KIND = "nvidia.com/gpu"
_ALL_DEVICES = -1
# What Docker, Podman and NVIDIA's hook say when they have no GPU to give.
_REFUSAL = re.compile(r"device driver|\bCDI\b|nvidia|\bGPU\b", re.IGNORECASE)


def host_config(policy: SandboxPolicy, *, is_podman: bool) -> dict[str, Any]:
    """Docker gets what `docker run --gpus` sends. Podman would ignore that, and takes names of CDI devices."""
    if not policy.gpus:
        return {}
    names = ["all"] if policy.gpus == "all" else [str(index) for index in policy.gpus]
    if is_podman:
        return {"DeviceRequests": [{"Driver": "cdi", "DeviceIDs": [f"{_CDI_KIND}={name}" for name in names]}]}
    request: dict[str, Any] = {"Driver": "", "Capabilities": [["gpu"]]}
    if policy.gpus == "all":
        request["Count"] = _ALL_DEVICES
    else:
        request["DeviceIDs"] = names
    return {"DeviceRequests": [request]}


def raise_if_refused(policy: SandboxPolicy, engines_message: str) -> None:
    if policy.gpus and _REFUSAL.search(engines_message):
        raise PolicyError(
            f"gpus: the engine cannot give the container a GPU ({engines_message}). On its machine, install the NVIDIA "
            "Container Toolkit, and for Podman run `nvidia-ctk cdi generate`. Or remove `gpus` from the policy.",
            code="unenforceable_policy",
        )
