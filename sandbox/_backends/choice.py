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


def _demands(policy: SandboxPolicy, can: Capabilities) -> Iterator[tuple[str, bool]]:
    """Each rule of the policy that narrows the choice, and whether this mechanism enforces it."""
    filesystem = policy.filesystem
    if policy.mechanism != "auto":
        is_overruled = can.container and policy.backend != "auto"
        yield f'mechanism = "{policy.mechanism}"', can.mechanism == policy.mechanism or is_overruled
    if filesystem.confine:
        yield "filesystem.confine", can.confines
    # Without mounts, the workspace cannot be taken out of an unconfined file system.
    if policy.read_only:
        yield "read_only", can.confines if filesystem.confine else can.mounts
    if policy.network == "none":
        yield 'network = "none"', can.confines
    elif policy.network != "open":
        yield "a network allow-list", can.mounts
    if filesystem.protected:
        yield "filesystem.protected", can.confines
    if filesystem.protection == "prevent" and filesystem.workspace == "shared":
        yield 'filesystem.protection = "prevent"', can.mounts
    if filesystem.hidden or filesystem.hidden_if_untracked:  # a private copy simply lacks them
        yield "filesystem.hidden", can.mounts or filesystem.workspace == "private"
    if filesystem.workspace == "private":
        yield 'filesystem.workspace = "private"', can.confines and can.host_paths
    if filesystem.home == "persistent":
        yield 'filesystem.home = "persistent"', can.host_paths
    for name in ("readable", "writable"):
        if getattr(filesystem, name):
            yield f"filesystem.{name}", can.host_paths
    for name, limit in policy.limits:
        if limit is not None:
            yield f"limits.{name}", can.container or (can.scopes and filesystem.confine)
    for name, value in policy.container:
        if value != Container.model_fields[name].default:
            yield f"container.{name}", can.adds_capabilities if name == "capabilities" else can.container
    most, declared = policy.limits.processes, policy.kubernetes.pod_pids_limit
    if most is not None and can.container and not can.limits_processes:
        rule = f"limits.processes unless kubernetes.pod_pids_limit declares a kubelet limit of at most {most}"
        yield rule, declared is not None and declared <= most


def obstacle_to(policy: SandboxPolicy, mechanism: str) -> str | None:
    problem = backend_for(mechanism).obstacle()
    if not problem and MECHANISMS[mechanism].scopes and any(limit for _, limit in policy.limits):
        from .local import scope

        return scope.obstacle(policy.limits)
    return problem


def choose_here(policy: SandboxPolicy, workspace_owner: int | None) -> Choice:
    """With no owner there is no host directory."""
    uses_state = policy.filesystem.home == "persistent" or policy.filesystem.workspace == "private"

    def obstacle(mechanism: str) -> str | None:
        if must_act_as_owner(policy, workspace_owner or 0):
            if mechanism == "bubblewrap":
                return f"as root it cannot write a workspace of user {workspace_owner} (run as that user)"
            if mechanism == "landlock" and uses_state:
                return f"user {workspace_owner} cannot reach root's state directory (run as that user)"
        return obstacle_to(policy, mechanism)

    if workspace_owner is None:  # even file tools may then need a container, and nothing of the host's is shared
        workspace = "private" if policy.filesystem.confine and policy.backend != "kubernetes" else "shared"
        filesystem = policy.filesystem.model_copy(update={"workspace": workspace})
        return choose(policy.model_copy(update={"allow_bash": True, "filesystem": filesystem}), obstacle)
    return choose(policy, obstacle)


def choose(policy: SandboxPolicy, obstacle: Callable[[str], str | None]) -> Choice:
    """No I/O. `obstacle` says why a mechanism does not work here, and is asked only about those that would do."""
    if not runs_commands(policy):
        return Choice(NO_COMMANDS, "the policy allows no commands, and file tools need no backend")
    passed_over = []
    for mechanism, can in MECHANISMS.items():
        if not (can.is_automatic if policy.backend == "auto" else can.backend == policy.backend):
            continue
        is_named = policy.backend == mechanism
        if unmet := [rule for rule, is_enforced in _demands(policy, can) if not is_enforced]:
            passed_over.append(f"{mechanism} cannot enforce {', '.join(unmet)}")
        elif not is_named and (problem := obstacle(mechanism)):
            passed_over.append(f"{mechanism} does not work here: {problem}")
        else:
            reason = "the policy names it" if is_named else "the lightest that enforces the policy"
            return Choice(can, "; ".join([reason, *passed_over]))
    raise PolicyError(
        f'No mechanism of backend = "{policy.backend}" can enforce this policy here, so nothing was run:\n'
        + "".join(f"  - {why}\n" for why in passed_over)
        + ("Start" if policy.backend == "kubernetes" else "Install bubblewrap, start")
        + ' and use Docker (backend = "docker"), or relax the rule named above.',
        code="unenforceable_policy",
    )
