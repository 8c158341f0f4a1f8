"""The supervisor confined by Landlock and seccomp, which need no install, no root and no user namespace."""

import os
import re
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from ..._base.errors import PolicyError
from ..._base.places import is_within
from ..._policy.model import SandboxPolicy
from ..._supervisor import landlock, seccomp
from ..environment import encode_variables
from ..plan import MEMORY_SHARE, Boundary, Plan, must_act_as_owner
from . import host_paths
from .process import UNLIMITED, launch

_DEVICES = [f"/dev/{name}" for name in ("null", "zero", "full", "random", "urandom", "tty")]


def abi() -> int:
    """The kernel's version of Landlock. SANDBOX_LANDLOCK_ABI lowers it, to try a policy as on an older kernel."""
    cap = os.environ.get("SANDBOX_LANDLOCK_ABI", "")
    return min(landlock.kernel_abi(), int(cap)) if cap.isdecimal() else landlock.kernel_abi()


def obstacle() -> str | None:
    if sys.platform != "linux" or os.uname().machine not in seccomp.ARCHITECTURES:
        return "it needs Linux on x86-64 or ARM64"
    return None if abi() else "the kernel has no Landlock (it came with Linux 5.13), or a container blocks it"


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
    if abi() < landlock.ABI_SCOPES:
        found.append("commands can signal your other processes, and outlive the sandbox by killing its watchdog")
    if abi() < landlock.ABI_RENAME:
        found.append("moving or linking a file to another directory fails with EXDEV (mv copies instead)")
    return found


def _what_fails(policy: SandboxPolicy) -> str:
    closed = ["/tmp, /var/tmp and /dev/shm (tmpfile(), multiprocessing)"]
    closed += ["loopback"] * (policy.network == "none") + ["Unix sockets"] * (abi() < landlock.ABI_SOCKETS)
    return (
        f"Programs that need {' or '.join(closed)} fail. For those, run `sudo apt install bubblewrap` (or dnf, or "
        "pacman -S), and on Ubuntu 24.04 and later allow it user namespaces, as docs/backends.md shows. "
        'mechanism = "landlock" in the policy accepts this.'
    )


def _system_git_configuration() -> list[str]:
    """libgit2, and so cargo, gives up on a file that it cannot read. One that may hold a token stays closed."""
    with suppress(OSError):
        if not re.search(rb"(?i)://\S*@|extraheader|password|token", Path("/etc/gitconfig").read_bytes()):
            return ["/etc/gitconfig"]
    return []


def start(plan: Plan) -> Boundary:
    private = os.path.join(os.path.realpath(tempfile.gettempdir()), f"sandbox-{os.urandom(8).hex()}")
    home, scratch = plan.home or f"{private}/home", f"{private}/tmp"
    readable = [
        *host_paths.readable_paths(plan),
        "/proc",
        *_system_git_configuration(),
        *(mount.path for mount in plan.mounts),
    ]
    granted = [mount.path for mount in plan.mounts if mount.kind == "writable"]
    writable = [home, scratch, *_DEVICES, *granted]
    if plan.policy.read_only and (above := [path for path in writable if is_within(plan.workspace, path)]):
        raise PolicyError(
            f"Landlock cannot keep the workspace read-only inside the writable {above[0]}. "
            "Narrow filesystem.writable, or install bubblewrap."
        )
    # git gives up on a system configuration that exists and cannot be read.
    own = {"HOME": home, "TMPDIR": scratch, "GIT_CONFIG_NOSYSTEM": "1", **host_paths.toolchain_variables(plan)}
    own["JAVA_TOOL_OPTIONS"] = f"-Djava.io.tmpdir='{scratch}' -Duser.home='{home}'"  # it reads neither variable
    boundary = launch(
        {
            "environment": encode_variables(own),
            "watchdog": True,
            "private_directory": private,
            "directories": [home, scratch],
            "seccomp": True,
            "memory_share": MEMORY_SHARE,
            "network": plan.policy.network == "open",
            "connectable": [path for path in granted if path != plan.workspace],
            "landlock": (abi(), readable, writable if plan.policy.filesystem.confine else ["/"]),
        },
        home=home,
    )
    boundary.scratch = scratch
    if plan.policy.mechanism == "auto":
        boundary.warning = (
            f"Commands run under Landlock, since bubblewrap does not work here. {_what_fails(plan.policy)}"
        )
    if must_act_as_owner(plan.policy, plan.owner[0]):
        boundary.settings["user"] = plan.owner
    return boundary
