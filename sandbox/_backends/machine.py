"""What every backend does alike for a machine: who runs commands, and what starts first. No I/O.

`config` is an image's configuration, with the keys of the OCI image format: User, Env, Entrypoint and Cmd.
"""

import os
import shlex
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from .._base.text import printable
from .._policy.model import SandboxPolicy
from .._supervisor.entrypoint import SCRIPT_NAME
from . import kit
from .plan import StartUp

if TYPE_CHECKING:
    from .._supervisor.main import Settings

ImageConfig = Mapping[str, Any]
SCRATCH = "/dev"  # For our own few files. Only root can write there, and no snapshot holds it.
# What root keeps beside a directory of the host. With FSETID, MKNOD or SETFCAP it could leave a way in there.
CAPABILITIES_BESIDE_THE_HOST = ("CHOWN", "DAC_OVERRIDE", "FOWNER", "KILL", "SETGID", "SETUID")
_MAX_SHOWN = 200


def root_supervisor_settings(policy: SandboxPolicy, config: ImageConfig) -> "Settings":
    """For a supervisor that is root, and starts each command as the policy's user or else the image's."""
    user = policy.container.user or config.get("User") or "0"
    environment = {}
    for assignment in config.get("Env") or ():
        name, _, value = assignment.partition("=")
        if name == "HOME":  # Any other HOME that the supervisor has is root's, from the engine.
            environment[b"HOME"] = os.fsencode(value)
    return {"machine": True, "command_user": os.fsencode(user), "environment": environment, "unwatched": True}


def start_up(policy: SandboxPolicy, config: ImageConfig) -> StartUp | None:
    """As under `docker run`, another entrypoint also discards the image's CMD."""
    settings = policy.container
    if not settings.machine:
        return None
    entrypoint = list(config.get("Entrypoint") or ())
    default_command = list(config.get("Cmd") or ())
    if settings.entrypoint is not None:
        entrypoint = list(settings.entrypoint)
        default_command = []

    if settings.command is None:
        if not entrypoint:
            return None
        return StartUp([*entrypoint, f"{kit.DIRECTORY}/{SCRIPT_NAME}"], is_awaited=True)
    command = default_command if settings.command == "image" else list(settings.command)
    if not entrypoint and not command:
        return None
    return StartUp([*entrypoint, *command], is_awaited=False)


def skipped_entrypoint(policy: SandboxPolicy, config: ImageConfig) -> str | None:
    """The notice for an image whose entrypoint does not run."""
    entrypoint = config.get("Entrypoint")
    if not entrypoint or policy.container.machine or policy.container.entrypoint is not None:
        return None
    return (
        f"The image's entrypoint ({printable(shlex.join(entrypoint)[:_MAX_SHOWN])}) was not run. The preset `machine` "
        "runs it, and container.entrypoint = [] skips it without this notice."
    )
