"""What a mechanism makes true of commands under a policy, in words."""

from collections.abc import Iterable
from functools import partial

from .._base.errors import BackendError
from .._base.results import Enforcement
from .._policy.model import SandboxPolicy, policy_from
from . import backend_for
from .capabilities import Capabilities
from .choice import Choice, choose, obstacle_to
from .plan import Plan


def describe(
    policy: SandboxPolicy, choice: Choice, plan: Plan | None = None, further_gaps: Iterable[str] = ()
) -> Enforcement:
    can, filesystem = choice.can, policy.filesystem
    is_private = filesystem.workspace == "private" or bool(plan and (plan.in_image or plan.mounts))
    restores = can.shares_hosts_view and not (policy.read_only or is_private)
    is_guarded = can.confines and not (policy.read_only or is_private or "*" in filesystem.unprotect)
    has_pod_limit = can.container and policy.kubernetes.pod_pids_limit is not None
    claims = {
        "file tools stay inside the workspace, and off protected and hidden paths": True,
        "no command runs": not can.runs_commands,
        "a deadline or a cancellation kills all that a command started": can.runs_commands,
        "the environment is scrubbed": can.runs_commands and not policy.inherit_env,
        "commands see only the workspace, programs and the policy's paths": can.container
        or (can.confines and filesystem.confine),
        "no write passes through a hard link from the workspace to outside": can.confines and filesystem.confine,
        "commands cannot trace the host's processes or read their environment": can.confines,
        "no directory of the host is changed as the workspace, but by `apply`": is_private and can.confines,
        "commands cannot write a repository of yours, and only checked commits reach it": is_guarded and can.shadows,
        "the workspace is read-only": policy.read_only,
        "there is no network": can.confines and policy.network == "none",
        "only the allowed destinations are reachable": can.confines and isinstance(policy.network, tuple),
        "commands cannot read hidden paths": can.confines and bool(filesystem.hidden or filesystem.hidden_if_untracked),
        "memory and processor time are limited": can.container,
        "memory is limited": can.scopes and bool(policy.limits.memory),
        "processor time is limited": can.scopes and bool(policy.limits.cpus),
        "the number of processes is limited": can.limits_processes
        or has_pod_limit
        or (can.scopes and bool(policy.limits.processes)),
    }
    gaps = [*backend_for(can.mechanism).gaps(policy), *further_gaps] if can.runs_commands else []
    if is_guarded:
        gaps += _protection_gaps(can, prevents=filesystem.protection == "prevent")
    return Enforcement(
        backend=can.backend,
        mechanism=can.mechanism,
        reason=choice.reason,
        enforced=tuple(claim for claim, holds in claims.items() if holds),
        not_enforced=tuple(gaps),
        protection="none" if can.runs_commands and not can.confines else "restored" if restores else "prevented",
    )


def _protection_gaps(can: Capabilities, *, prevents: bool) -> list[str]:
    which = "creates" if can.mounts else "changes or creates"
    gaps = [f"a protected path that a command {which} is put right only after the write"]
    if can.shadows and not prevents:
        gaps.append(
            "when you replace or delete a protected file, commands can reach its name until it is covered again"
        )
    if can.shadows and can.container:
        gaps.append("unless you may enter the container's namespaces, it gets no new mounts, and is restarted instead")
    if not can.shadows:
        gaps.append("commands write your repository itself: refused commits and lost objects are put right afterwards")
        gaps.append("in a repository with a reftable, commits are not checked")
    if not can.mounts:
        gaps.append("your own save of a protected file while a command runs is set aside, as the command's would be")
    return gaps


def check_backend(policy: SandboxPolicy | str | None = None) -> None:
    """Check that the backend which the policy picks answers, without starting a sandbox. It blocks.

    Raises:
        PolicyError: Nothing on this machine can enforce the policy.
        BackendError: The engine or cluster cannot be reached.
    """
    policy = policy_from(policy)
    can = choose(policy, partial(obstacle_to, policy)).can
    if can.runs_commands and (problem := backend_for(can.mechanism).obstacle()):
        raise BackendError(problem, code="engine_unavailable")


def remove_claim(policy: SandboxPolicy | str) -> None:
    """Delete the volume claim that `kubernetes.own_claim` names, with its workspace and any pod on it. It blocks.

    Raises:
        BackendError: The cluster refuses, or cannot be reached.
    """
    from .kubernetes.own_claim import remove

    remove(policy_from(policy).kubernetes)
