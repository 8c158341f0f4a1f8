"""The policy of one service: the sandbox's, narrowed by what the file says. No I/O."""

from typing import Any

from ..._base.errors import PolicyError
from ..._base.places import is_within
from ..._base.text import printable
from ..._policy.model import SandboxPolicy
from ..._policy.sections import Commands, Filesystem
from ..plan import narrower_grants
from .project import Project, Service

_FOR_THE_MAIN_SERVICE = ("user", "workdir", "entrypoint", "command")


def policy_for(service: Service, project: Project, policy: SandboxPolicy, workspace: str | None) -> SandboxPolicy:
    """It lacks only the image."""
    is_main = service.name == project.main
    try:
        if workspace:
            _require_workspace_guarded(service, policy, workspace, is_main)
        checked = SandboxPolicy().replace(
            container=_container(service, policy, workspace, is_main), limits=_limits(service, policy)
        )
        gpus = _gpus(service, policy, is_main)
    except PolicyError as error:
        problem = str(error).removeprefix("policy: ")
        raise PolicyError(printable(f"{project.path}: services.{service.name}: {problem}")) from None

    changes: dict[str, Any] = {"backend": "docker", "container": checked.container, "limits": checked.limits}
    changes["gpus"] = gpus
    if is_main:
        changes["env"] = service.environment | policy.env
        filesystem = policy.filesystem
    else:
        # What the policy lends is for the agent's commands. The other services are the task's.
        changes |= {"env": service.environment, "env_allowlist": (), "inherit_env": False, "inherit_settings": False}
        changes |= {"secrets": {}, "ssh_agent": (), "commands": Commands(), "read_only": False, "checkpoints": 0}
        filesystem = Filesystem()
    grants = [mount for source, mount in service.granted.items() if source != workspace]
    readable = tuple(mount.source for mount in grants if mount.read_only)
    writable = tuple(mount.source for mount in grants if not mount.read_only)
    # What the policy keeps read-only within a writable grant stays so, whether or not the file names it.
    readable += tuple(path for path in narrower_grants(policy) if any(is_within(path, each) for each in writable))
    changes["filesystem"] = filesystem.model_copy(update={"readable": readable, "writable": writable})
    if not may_reach_outside(service, project):
        changes["network"] = "none"
    return policy.model_copy(update=changes)


def _require_workspace_guarded(service: Service, policy: SandboxPolicy, workspace: str, is_main: bool) -> None:
    if not is_main:
        # Only the main service's sandbox knows what is hidden and protected there.
        for source in service.granted:
            if is_within(workspace, source):
                raise PolicyError(f"volumes: {source} holds the workspace. Grant a path beside that, and name it.")
        return
    # Another user, and root above all, could leave files there that the owner's checks cannot remove.
    if service.keys.user and policy.container.user is None:
        raise PolicyError("user: in a workspace, commands run as its owner. Remove that, or set container.user.")
    if workspace in service.granted and service.granted[workspace].read_only and not policy.read_only:
        raise PolicyError("volumes: only the policy can make the workspace read-only. Remove `ro`, or set read_only.")


def may_reach_outside(service: Service, project: Project) -> bool:
    """As far as the file goes. The policy's `network` then says what is reached."""
    if service.keys.network_mode:
        return service.keys.network_mode == "bridge"
    return not all(project.networks[name].internal for name in service.networks)


def _container(service: Service, policy: SandboxPolicy, workspace: str | None, is_main: bool) -> dict[str, Any]:
    keys, given = service.keys, policy.container
    if keys.runtime not in (None, "runc", given.runtime):
        raise PolicyError(f"runtime: {keys.runtime!r} is not allowed unless container.runtime names it.")
    settings: dict[str, Any] = {
        "machine": True,
        "runtime": given.runtime,
        "set_id": given.set_id and not keys.security_opt,
        "other_users": given.other_users,
        "user": keys.user or None,
        "workdir": keys.working_dir or None,
        "entrypoint": keys.entrypoint,
        "command": "image" if keys.command is None else keys.command,
    }
    if is_main:
        if workspace in service.granted:
            settings["workdir"] = service.granted[workspace].target
        settings["bashrc"] = given.bashrc
        settings |= {key: getattr(given, key) for key in _FOR_THE_MAIN_SERVICE if getattr(given, key) is not None}
    return settings


def _limits(service: Service, policy: SandboxPolicy) -> dict[str, Any]:
    """To give a service less than it asks for, and not say so, would change an eval's scores."""
    keys = service.keys
    deployed = keys.deploy.resources.limits
    asked = {
        "memory": keys.mem_limit or deployed.memory,
        "cpus": keys.cpus or deployed.cpus,
        "processes": keys.pids_limit or deployed.pids,
    }
    limits = policy.limits.model_dump()
    for name, amount in asked.items():
        if amount is None or amount <= 0:  # To Docker that means no limit, so the policy's applies.
            continue
        most = getattr(policy.container_limits, name)
        if amount > most:
            raise PolicyError(f"it asks for {amount:,} and limits.{name} is {most:,}. Raise that limit.")
        limits[name] = amount
    return limits


def _gpus(service: Service, policy: SandboxPolicy, is_main: bool) -> Any:
    asks = bool(service.keys.deploy.resources.reservations.devices)
    if asks and not policy.gpus:
        raise PolicyError("deploy.resources.reservations.devices is not allowed unless the policy sets `gpus`.")
    return policy.gpus if asks or is_main else ()
