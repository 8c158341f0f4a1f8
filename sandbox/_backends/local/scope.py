"""Limits with no daemon of ours: a scope of the user's own systemd, which is a cgroup that the user may configure."""

import functools
import os
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from ..._policy.sections import Limits

VARIABLES = ("XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS")  # by which systemd-run finds the user's manager
_CONTROLLERS = {"memory": "memory", "cpus": "cpu", "processes": "pids"}
_REMEDY = "limits need a systemd session on cgroup v2"


class Scope(NamedTuple):
    command: list[str]  # goes before the one to limit
    cgroup: str


def _command(unit: str, *properties: str) -> list[str]:
    program = shutil.which("systemd-run", path="/usr/bin:/bin:/run/current-system/sw/bin") or "/usr/bin/systemd-run"
    manager = "--user" if os.geteuid() else "--system"
    return [
        program,
        manager,
        "--scope",
        "--quiet",
        "--collect",
        f"--unit={unit}",
        *(f"-p{each}" for each in properties),
        "--",
    ]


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
    return Path(f"/sys/fs/cgroup{done.stdout.strip().rpartition('::')[2]}").parent


def obstacle(limits: Limits) -> str | None:
    if isinstance(parent := _slice(), str):
        return f"{parent}; {_REMEDY}"
    manager = next((each for each in parent.parents if each.name.startswith("user@")), Path("/sys/fs/cgroup"))
    delegated = (manager / "cgroup.controllers").read_text().split()
    if missing := [_CONTROLLERS[name] for name, limit in limits if limit and _CONTROLLERS[name] not in delegated]:
        return f"systemd does not delegate {' or '.join(missing)} to this user (set Delegate= for user@.service)"
    return None


def new_scope(limits: Limits) -> Scope:
    properties = ["OOMPolicy=continue"]  # or systemd would end the whole sandbox
    if limits.memory:
        properties += [f"MemoryMax={limits.memory}", "MemorySwapMax=0"]
    if limits.cpus:
        properties.append(f"CPUQuota={round(limits.cpus * 100)}%")
    if limits.processes:
        properties.append(f"TasksMax={limits.processes}")
    unit = _new_unit()
    return Scope(_command(unit, *properties), f"{_slice()}/{unit}")
