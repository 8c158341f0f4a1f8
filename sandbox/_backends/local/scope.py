"""Limits with no daemon of ours: a scope of the user's own systemd, which is a cgroup that the user may configure."""

import functools
import os
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from ..._policy.sections import Limits

VARIABLES = ("XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS")  # By these, systemd-run finds the user's manager.
_CONTROLLERS = {"memory": "memory", "cpus": "cpu", "processes": "pids"}  # For each limit of the policy.
_REMEDY = "limits need a systemd session on cgroup v2"
_SYSTEM_PATH = "/usr/bin:/bin:/run/current-system/sw/bin"  # PATH is not used, since it may lead into the workspace.


class Scope(NamedTuple):
    command: list[str]  # It goes before the command that is to be limited.
    cgroup: str


def _command(unit: str, *properties: str) -> list[str]:
    program = shutil.which("systemd-run", path=_SYSTEM_PATH) or "/usr/bin/systemd-run"
    manager = "--system" if os.geteuid() == 0 else "--user"
    options = [manager, "--scope", "--quiet", "--collect", f"--unit={unit}"]
    options += [f"-p{each}" for each in properties]
    return [program, *options, "--"]


def _new_unit() -> str:
    return f"sandbox-{os.urandom(8).hex()}.scope"


@functools.cache
def _slice() -> Path | str:
    """The cgroup in which systemd puts our scopes, or why there is none."""
    if not os.path.exists("/sys/fs/cgroup/cgroup.controllers"):
        return "this machine has no cgroup v2"
    trial = [*_command(_new_unit(), "OOMPolicy=continue"), "/bin/cat", "/proc/self/cgroup"]
    try:
        done = subprocess.run(trial, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"systemd-run cannot be run ({error})"
    if done.returncode:
        return f"systemd-run failed ({done.stderr.strip()[:200]})"
    _, _, cgroup_of_trial = done.stdout.strip().rpartition("::")
    return Path(f"/sys/fs/cgroup{cgroup_of_trial}").parent


def _delegated_controllers(slice_cgroup: Path) -> list[str]:
    """Those of the user's manager, or of the machine for root."""
    manager = Path("/sys/fs/cgroup")
    for parent in slice_cgroup.parents:
        if parent.name.startswith("user@"):
            manager = parent
            break
    return (manager / "cgroup.controllers").read_text().split()


def obstacle(limits: Limits) -> str | None:
    """Why these limits cannot be applied here. systemd ignores a limit whose controller it lacks."""
    slice_or_problem = _slice()
    if isinstance(slice_or_problem, str):
        return f"{slice_or_problem}; {_REMEDY}"
    delegated = _delegated_controllers(slice_or_problem)
    needed = [_CONTROLLERS[name] for name, limit in limits.of_cgroups.items() if limit]
    missing = [controller for controller in needed if controller not in delegated]
    if missing:
        return f"systemd does not delegate {' or '.join(missing)} to this user (set Delegate= for user@.service)"
    return None


def new_scope(limits: Limits) -> Scope:
    # By default, systemd would end the whole sandbox when one process runs out of memory.
    properties = ["OOMPolicy=continue"]
    if limits.memory:
        properties += [f"MemoryMax={limits.memory}", "MemorySwapMax=0"]
    if limits.cpus:
        properties.append(f"CPUQuota={round(limits.cpus * 100)}%")
    if limits.processes:
        properties.append(f"TasksMax={limits.processes}")
    unit = _new_unit()
    return Scope(_command(unit, *properties), f"{_slice()}/{unit}")
