"""The choice of mechanism: the lightest one whose capabilities cover the whole policy."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from .._base.errors import PolicyError
from .._policy.model import SandboxPolicy, runs_commands
from .._policy.sections import Container
from . import MECHANISMS, backend_for
from .capabilities import NO_COMMANDS, Capabilities
from .plan import must_act_as_owner


class Choice(NamedTuple):
    can: Capabilities
    reason: str

    @property
    def mechanism(self) -> str:
        return self.can.mechanism


# A rule of the policy, as an error message names it, and whether a given mechanism enforces it.
_Demand = tuple[str, bool]


def _demands(policy: SandboxPolicy, can: Capabilities) -> Iterator[_Demand]:
    """Each rule of the policy that narrows the choice."""
    if policy.mechanism != "auto":
        # `mechanism` chooses among the local ones, and so gives way to a container backend that is named.
        is_overruled = can.container and policy.backend != "auto"
        yield f'mechanism = "{policy.mechanism}"', can.mechanism == policy.mechanism or is_overruled
    yield from _confinement_demands(policy, can)
    yield from _filesystem_demands(policy, can)
    yield from _resource_demands(policy, can)


def _confinement_demands(policy: SandboxPolicy, can: Capabilities) -> Iterator[_Demand]:
    if policy.filesystem.confine:
        yield "filesystem.confine", can.confines
        if policy.read_only:
            yield "read_only", can.confines
    elif policy.read_only:
        # Only a mount can make one directory read-only in a file system that is otherwise writable.
        yield "read_only", can.mounts
    if policy.network == "none":
        yield 'network = "none"', can.confines
    elif policy.network != "open":
        yield "a network allow-list", can.mounts
    if policy.ssh_agent:
        yield "ssh_agent", can.carries_ssh
        if can.carries_ssh and not policy.filesystem.confine:
            # Commands that see all of the host's files could ask the person's agent for any of its keys.
            yield "ssh_agent without filesystem.confine", can.container
    if policy.gpus and policy.gpus != "all":
        yield "a list of gpus", can.confines


def _filesystem_demands(policy: SandboxPolicy, can: Capabilities) -> Iterator[_Demand]:
    filesystem = policy.filesystem
    is_private = filesystem.workspace == "private"
    if filesystem.protected:
        yield "filesystem.protected", can.confines
    if filesystem.protection == "prevent" and filesystem.workspace == "shared":
        yield 'filesystem.protection = "prevent"', can.mounts
    if filesystem.hidden or filesystem.hidden_if_untracked:
        yield "filesystem.hidden", can.mounts or is_private  # A private copy simply lacks those files.
    if is_private:
        yield 'filesystem.workspace = "private"', can.confines and can.host_paths
    if filesystem.home == "persistent":
        yield 'filesystem.home = "persistent"', can.host_paths
    if filesystem.readable:
        yield "filesystem.readable", can.host_paths
    if filesystem.writable:
        yield "filesystem.writable", can.host_paths


def _resource_demands(policy: SandboxPolicy, can: Capabilities) -> Iterator[_Demand]:
    # An unconfined command could write to the cgroup's files, and so lift a scope's limits.
    applies_limits = can.container or (can.scopes and policy.filesystem.confine)
    for name, limit in policy.limits.of_cgroups.items():
        if limit is not None:
            yield f"limits.{name}", applies_limits
    if policy.limits.disk is not None:
        yield "limits.disk", can.limits_disk
    for name, value in policy.container:
        if value == Container.model_fields[name].default:
            continue
        if name == "capabilities":
            yield "container.capabilities", can.adds_capabilities
        elif name in ("dockerfile", "compose"):
            yield f"container.{name}", can.builds
        else:
            has_key = can.container_keys is None or name in can.container_keys
            yield f"container.{name}", can.container and has_key
    # A pod cannot ask for a limit on processes. Only its node's kubelet can have one.
    wanted = policy.limits.processes
    if wanted is not None and can.has_engine and not can.limits_processes:
        declared = policy.kubernetes.pod_pids_limit
        rule = f"limits.processes unless kubernetes.pod_pids_limit declares a kubelet limit of at most {wanted}"
        yield rule, declared is not None and declared <= wanted


def obstacle_to(policy: SandboxPolicy, mechanism: str) -> str | None:
    """Why the mechanism does not work on this machine, or cannot apply this policy's limits here. It blocks."""
    problem = backend_for(mechanism).obstacle()
    if not problem and MECHANISMS[mechanism].scopes and any(policy.limits.of_cgroups.values()):
        from .local import scope

        return scope.obstacle(policy.limits)
    return problem


def choose_here(policy: SandboxPolicy, workspace_owner: int | None) -> Choice:
    """Choose for this machine and this workspace. An owner of None means that there is no host directory."""
    uses_state = policy.filesystem.home == "persistent" or policy.filesystem.workspace == "private"

    def obstacle(mechanism: str) -> str | None:
        if must_act_as_owner(policy, workspace_owner or 0):
            if mechanism == "bubblewrap":
                return f"as root it cannot write a workspace of user {workspace_owner} (run as that user)"
            if mechanism == "landlock" and uses_state:
                return f"user {workspace_owner} cannot reach root's state directory (run as that user)"
        return obstacle_to(policy, mechanism)

    if workspace_owner is None:
        return choose(_without_host_directory(policy), obstacle)
    return choose(policy, obstacle)


def _without_host_directory(policy: SandboxPolicy) -> SandboxPolicy:
    """The policy to choose by. Nothing of the host's is shared, and even file tools may need a container."""
    is_private = policy.filesystem.confine and policy.backend != "kubernetes"
    filesystem = policy.filesystem.model_copy(update={"workspace": "private" if is_private else "shared"})
    return policy.model_copy(update={"allow_bash": True, "filesystem": filesystem})


def choose(policy: SandboxPolicy, obstacle: Callable[[str], str | None]) -> Choice:
    """No I/O. `obstacle` says why a mechanism does not work here, and is asked only about those that would do."""
    if not runs_commands(policy):
        return Choice(NO_COMMANDS, "the policy allows no commands, and file tools need no backend")
    passed_over = []
    for can in _candidates(policy):
        unmet = [rule for rule, is_enforced in _demands(policy, can) if not is_enforced]
        if unmet:
            passed_over.append(f"{can.mechanism} cannot enforce {', '.join(unmet)}")
            continue
        if policy.backend == can.mechanism:
            # There is no other to fall back on, so a trial would only delay the same error.
            return Choice(can, "; ".join(["the policy names it", *passed_over]))
        problem = obstacle(can.mechanism)
        if not problem:
            return Choice(can, "; ".join(["the lightest that enforces the policy", *passed_over]))
        passed_over.append(f"{can.mechanism} does not work here: {problem}")
    raise _unenforceable(policy, passed_over)


def _candidates(policy: SandboxPolicy) -> list[Capabilities]:
    if policy.backend == "auto":
        return [can for can in MECHANISMS.values() if can.is_automatic]
    named = [can for can in MECHANISMS.values() if can.backend == policy.backend]
    if policy.backend == "local":
        # Either the host's programs run or an image's, and neither can stand in for the other.
        return [can for can in named if can.container == (policy.container.image is not None)]
    return named


def _unenforceable(policy: SandboxPolicy, passed_over: list[str]) -> PolicyError:
    backend, container = policy.backend, policy.container
    reasons = "".join(f"  - {reason}\n" for reason in passed_over)
    is_for_an_image = container.machine or container.image or container.dockerfile
    if backend == "local" and is_for_an_image and not container.image:
        remedy = "With no daemon, name a ready image in container.image. Or start"
    elif backend == "auto" and container.image:
        remedy = 'To run the image with no daemon, set backend = "local". Or start'
    elif backend == "kubernetes" or is_for_an_image:
        remedy = "Start"
    else:
        remedy = "Install bubblewrap, start"
    return PolicyError(
        f'No mechanism of backend = "{backend}" can enforce this policy here, so nothing was run:\n'
        f'{reasons}{remedy} and use Docker (backend = "docker"), or relax the rule named above.',
        code="unenforceable_policy",
        details={"reasons": passed_over},
    )
