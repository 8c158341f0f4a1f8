"""The host's GPUs: their device nodes, and what their drivers' libraries read. It blocks.

Only nodes for computing and rendering are granted. Those that drive a display (`card0`, `nvidia-modeset`) would
show the person's screen, and those in `nvidia-caps` can repartition a GPU.
"""

import glob
import os
import re
import stat
from typing import NamedTuple

from ..._base.errors import PolicyError
from ..._git.disk import Disk
from ..._policy.model import SandboxPolicy

DEV = "/dev"
SYS = "/sys"
_NVIDIA_INFORMATION = "/proc/driver/nvidia/gpus/*/information"
# A driver's nodes that serve all of its GPUs.
_NVIDIA_SHARED = ("nvidiactl", "nvidia-uvm", "nvidia-uvm-tools")
_AMD_SHARED = ("kfd",)
# Patterns below /sys. The folders `dev/char` and `class` hold only links, which lead to the GPUs' own folders.
_DRIVER_STATE = (
    "module/nvidia*",
    "module/amdgpu",
    "bus/pci",
    "class/drm",
    "class/kfd",
    "dev/char",
    "devices/virtual/kfd",
    "devices/system/node",
    "devices/system/memory",
)
_GPU_FOLDERS = ("class/drm/renderD*/device", "bus/pci/drivers/nvidia/*:*")
_LOADER_SETTINGS = ("/etc/OpenCL", "/etc/vulkan", "/etc/glvnd")  # These name each vendor's library.


class Grant(NamedTuple):
    devices: list[str]  # Relative to `DEV`.
    readable: list[str]


def grant_for(policy: SandboxPolicy) -> Grant:
    """Raises `PolicyError` if the machine lacks a GPU that the policy asks for."""
    if not policy.gpus:
        return Grant([], [])
    nvidia = _nvidia_nodes()
    render = _numbered_nodes("dri/renderD")
    if not nvidia and not render:
        raise PolicyError(
            f"gpus: this machine has no GPU (no {DEV}/nvidia0 or {DEV}/dri/renderD128). "
            "Load its driver, or remove `gpus` from the policy.",
            code="unenforceable_policy",
        )
    if policy.gpus == "all":
        names = [*nvidia, *_NVIDIA_SHARED, *render, *_AMD_SHARED]
    elif nvidia:
        names = [*_pick(policy.gpus, nvidia), *_NVIDIA_SHARED]
    else:
        names = [*_pick(policy.gpus, render), *_AMD_SHARED]
    return Grant([name for name in names if _is_device(name)], _readable_paths())


def _pick(indexes: tuple[int, ...], nodes: list[str]) -> list[str]:
    if max(indexes) >= len(nodes):
        raise PolicyError(
            f"gpus: this machine has no GPU {max(indexes)}. Choose from {list(range(len(nodes)))}.",
            code="unenforceable_policy",
        )
    return [nodes[index] for index in indexes]


def _nvidia_nodes() -> list[str]:
    """In the order of nvidia-smi, which counts by address on the bus. A node's own number may differ."""
    nodes = _numbered_nodes("nvidia")
    by_address = []
    for path in sorted(glob.glob(_NVIDIA_INFORMATION)):
        file = Disk().open(path)
        if file is None:
            continue
        with file:
            found = re.search(rb"Device Minor:\s*([0-9]+)", file.read(4096))
        if found:
            by_address.append(f"nvidia{int(found[1])}")
    # In a container, the driver lists GPUs that have no node there.
    return [name for name in dict.fromkeys([*by_address, *nodes]) if name in nodes]


def _numbered_nodes(prefix: str) -> list[str]:
    suffixes = [name.removeprefix(prefix) for name in glob.glob(f"{prefix}*", root_dir=DEV)]
    numbers = sorted(int(suffix) for suffix in suffixes if suffix.isdecimal())
    return [f"{prefix}{number}" for number in numbers if _is_device(f"{prefix}{number}")]


def _is_device(name: str) -> bool:
    try:
        return stat.S_ISCHR(os.lstat(f"{DEV}/{name}").st_mode)
    except OSError:
        return False


def _readable_paths() -> list[str]:
    """/proc/driver needs no grant, since every mechanism shows a /proc."""
    paths = {path for path in _LOADER_SETTINGS if os.path.isdir(path)}
    for pattern in (*_DRIVER_STATE, *_GPU_FOLDERS):
        for name in glob.glob(pattern, root_dir=SYS):
            paths.add(os.path.realpath(f"{SYS}/{name}"))
    return sorted(paths)
