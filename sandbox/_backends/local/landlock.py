"""The supervisor confined by Landlock and seccomp, which need no install, no root and no user namespace."""

import os
import re
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ..._base.errors import PolicyError
from ..._base.places import is_within
from ..._policy.model import SandboxPolicy
from ..._supervisor import landlock, seccomp
from ..environment import encode_variables
from ..plan import MEMORY_SHARE, Boundary, Plan, must_act_as_owner
from . import gpus, host_paths
from .process import UNLIMITED, launch

if TYPE_CHECKING:
    from ..._supervisor.main import Settings

_DEVICES = [f"/dev/{name}" for name in ("null", "zero", "full", "random", "urandom", "tty")]
# Landlock cannot grant a part of /proc to each process, nor a listing of /dev/dri without the display's nodes in it.
_WHAT_GPUS_LACK = (
    "GPU libraries that name their threads in /proc (CUDA, from driver 570) or list /dev/dri fail; use bubblewrap"
)
_MAY_HOLD_A_TOKEN = rb"(?i)://\S*@|extraheader|password|token"


def abi() -> int:
    """The kernel's version of Landlock. SANDBOX_LANDLOCK_ABI lowers it, to try a policy as on an older kernel."""
    version = landlock.kernel_abi()
    cap = os.environ.get("SANDBOX_LANDLOCK_ABI", "")
    if cap.isdecimal():
        return min(version, int(cap))
    return version


def obstacle() -> str | None:
    if sys.platform != "linux" or os.uname().machine not in seccomp.ARCHITECTURES:
        return "it needs Linux on x86-64 or ARM64"
    if not abi():
        return "the kernel has no Landlock (it came with Linux 5.13), or a container blocks it"
    return None


def gaps(policy: SandboxPolicy) -> list[str]:
    found = [
        UNLIMITED,
        "commands can see that a file exists, with its size and times",
        "commands can list the host's processes with their arguments",
    ]
    if policy.mechanism == "auto":
        found.append(f"(not a gap in safety) {_what_fails(policy)}")
    if not policy.filesystem.confine:
        found.append("commands can read and change all files that you can, and your processes' priority and limits")
    if policy.gpus and policy.filesystem.confine:
        found.append(f"(not a gap in safety) {_WHAT_GPUS_LACK}")
    if abi() < landlock.ABI_SCOPES:
        found.append("commands can signal your other processes, and outlive the sandbox by killing its watchdog")
    if abi() < landlock.ABI_RENAME:
        found.append("moving or linking a file to another directory fails with EXDEV (mv copies instead)")
    return found


def _what_fails(policy: SandboxPolicy) -> str:
    closed = ["/tmp, /var/tmp and /dev/shm (tmpfile(), multiprocessing)"]
    if policy.network == "none":
        closed.append("loopback")
    if abi() < landlock.ABI_SOCKETS:
        closed.append("Unix sockets")
    return (
        f"Programs that need {' or '.join(closed)} fail. For those, run `sudo apt install bubblewrap` (or dnf, or "
        "pacman -S), and on Ubuntu 24.04 and later allow it user namespaces, as docs/backends.md shows. "
        'mechanism = "landlock" in the policy accepts this.'
    )


def _system_git_configuration() -> list[str]:
    """libgit2, and so cargo, gives up on a file that it cannot read. One that may hold a token stays closed."""
    with suppress(OSError):
        if not re.search(_MAY_HOLD_A_TOKEN, Path("/etc/gitconfig").read_bytes()):
            return ["/etc/gitconfig"]
    return []


def start(plan: Plan) -> Boundary:
    policy = plan.policy
    # Other users share the temporary directory, so the name cannot be guessed, and the supervisor fails if
    # it exists.
    private = os.path.join(os.path.realpath(tempfile.gettempdir()), f"sandbox-{os.urandom(8).hex()}")
    home = plan.home or f"{private}/home"
    scratch = f"{private}/tmp"

    gpu_grant = gpus.grant_for(policy)
    readable = [*host_paths.readable_paths(plan, host_paths.own_python()), "/proc", *_system_git_configuration()]
    readable += gpu_grant.readable
    readable += [mount.path for mount in plan.mounts]
    granted_writable = [mount.path for mount in plan.mounts if mount.kind == "writable"]
    writable = [home, scratch, *_DEVICES, *granted_writable]
    writable += [f"{gpus.DEV}/{name}" for name in gpu_grant.devices]
    if policy.read_only:
        _require_workspace_outside(plan.workspace, writable)
    if not policy.filesystem.confine:
        writable = ["/"]

    settings: Settings = {
        "environment": encode_variables(_variables(plan, home, scratch)),
        "watchdog": True,
        "private_directory": private,
        "directories": [home, scratch],
        "seccomp": True,
        "memory_share": MEMORY_SHARE,
        "network": policy.network == "open",
        "connectable": [path for path in granted_writable if path != plan.workspace],
        "landlock": (abi(), readable, writable),
    }
    if must_act_as_owner(policy, plan.owner[0]):
        settings["user"] = plan.owner
    boundary = launch(settings, home=home)
    boundary.scratch = scratch
    if policy.mechanism == "auto":
        boundary.warning = f"Commands run under Landlock, since bubblewrap does not work here. {_what_fails(policy)}"
    return boundary


def _require_workspace_outside(workspace: str, writable: list[str]) -> None:
    """Landlock's rules only add up: one for a directory cannot be narrowed for a path below it."""
    for path in writable:
        if is_within(workspace, path):
            raise PolicyError(
                f"Landlock cannot keep the workspace read-only inside the writable {path}. "
                "Narrow filesystem.writable, or install bubblewrap."
            )


def _variables(plan: Plan, home: str, scratch: str) -> dict[str, str]:
    return {
        "HOME": home,
        "TMPDIR": scratch,
        # git gives up on a system configuration that exists and cannot be read.
        "GIT_CONFIG_NOSYSTEM": "1",
        **host_paths.toolchain_variables(plan),
        # Java reads neither HOME nor TMPDIR.
        "JAVA_TOOL_OPTIONS": f"-Djava.io.tmpdir='{scratch}' -Duser.home='{home}'",
    }
