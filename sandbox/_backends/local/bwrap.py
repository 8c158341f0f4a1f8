"""The program bwrap, which builds a sandbox where our own launcher may not. It blocks."""

import json
import os
import shutil
import socket
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ..._programs import interpreter, starting
from ..._programs.starting import Child, Descriptors
from ..plan import Plan
from . import scope

# bwrap remounts all that lies below a bound path. It fails with these words if the host removes one of those
# mounts meanwhile.
MOUNT_RACE_MESSAGE = "Can't bind mount"
# PATH is not searched, since it may lead into the workspace.
_SYSTEM_PATH = "/usr/bin:/usr/local/bin:/bin:/run/current-system/sw/bin"
_SECONDS = 20  # For programs that take milliseconds, unless the machine is overloaded.


def program() -> str | None:
    return shutil.which("bwrap", path=_SYSTEM_PATH)


def failure_of(options: list[str]) -> str | None:
    """Run a shell that does nothing. Returns bwrap's message if that fails."""
    command = [str(program()), *options, "--", "/bin/sh", "-c", ":"]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS)
    if done.returncode == 0:
        return None
    return done.stderr.decode(errors="replace").strip()[:200]


def start(
    plan: Plan, options_fd: str, supervisor: Sequence[str], fds: Descriptors, scope_command: Sequence[str]
) -> Child:
    """The command line nests: systemd-run for limits, the overlay's namespaces, bwrap, and the supervisor."""
    command = list(scope_command)
    inherited = list(fds.further)
    if plan.overlay:
        command += interpreter.command("overlay", "enter", ",".join(map(str, plan.overlay.namespaces)))
        inherited += plan.overlay.namespaces
    command += (str(program()), "--args", options_fd)
    variables = scope.VARIABLES if scope_command else ()

    has_allow_list = isinstance(plan.policy.network, tuple)
    info, their_info = socket.socketpair()
    with info:
        with their_info:  # While this is open, bwrap's answer does not end.
            if has_allow_list:
                command += ("--info-fd", str(their_info.fileno()))
                inherited.append(their_info.fileno())
            child = starting.execute([*command, "--", *supervisor], fds._replace(further=inherited), *variables)
        if has_allow_list:
            _open_low_ports(info)
    return child


def supervisor_of(bwrap: int) -> int | None:
    """bwrap itself stays outside the namespaces, and its only child is the supervisor."""
    children = Path(f"/proc/{bwrap}/task/{bwrap}/children").read_text().split()
    return int(children[0]) if len(children) == 1 else None


def _open_low_ports(info: socket.socket) -> None:
    """Let the supervisor listen on ports such as 53 and 443. If this fails, programs still have the proxy variables."""
    info.settimeout(_SECONDS)
    with suppress(OSError, ValueError, KeyError), info.makefile("rb") as answer:
        sandbox = json.load(answer)
        with open(f"/proc/{sandbox['child-pid']}/ns/net", "rb") as namespace:
            # If the sandbox has ended already, its process ID may be another process's.
            if os.fstat(namespace.fileno()).st_ino == sandbox["net-namespace"]:
                starting.run(["low_ports"], _SECONDS, namespace.fileno())
