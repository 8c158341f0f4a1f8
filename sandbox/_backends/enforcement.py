"""What a mechanism makes true of commands under a policy, in words."""

import os
from collections.abc import Iterable
from functools import partial
from typing import Literal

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
    """`plan` is given for an open sandbox."""
    can = choice.can
    is_private = _is_workspace_private(policy, plan)
    commands_write_host = not policy.read_only and not is_private
    is_guarded = can.confines and commands_write_host and "*" not in policy.filesystem.unprotect

    claims = _confinement_claims(policy, can, is_private=is_private, is_guarded=is_guarded)
    claims |= _limit_claims(policy, can)
    gaps = []
    if can.runs_commands:
        gaps += backend_for(can.mechanism).gaps(policy)
        gaps += _lending_gaps(policy)
        gaps += _machine_gaps(policy, plan)
        gaps += further_gaps
        if watches_execs(policy):
            obstacle = why_execs_are_unseen(policy, can, plan)
            claims["command rules and the audit log reach the programs that a command starts"] = obstacle is None
            gaps += _exec_gaps(policy, obstacle)
    if is_guarded:
        gaps += _protection_gaps(can, prevents=policy.filesystem.protection == "prevent")
    # The values are our own, and building a validator would cost a short run a twelfth of its time.
    return Enforcement.model_construct(
        backend=can.backend,
        mechanism=can.mechanism,
        reason=choice.reason,
        enforced=tuple(claim for claim, holds in claims.items() if holds),
        not_enforced=tuple(gaps),
        protection=_protection_level(can, commands_write_host),
    )


def watches_execs(policy: SandboxPolicy) -> bool:
    """Whether the policy has a use for the programs that commands go on to start."""
    commands = policy.commands
    return bool(commands.allow or commands.deny or commands.ask or policy.audit_log)


def why_execs_are_unseen(policy: SandboxPolicy, can: Capabilities, plan: Plan | None) -> str | None:
    """As far as the policy tells. Only the supervisor finds out what its kernel refuses."""
    if not can.filters:
        return "nothing confines commands"
    if plan and plan.is_whole_machine:
        return "a machine has no filter of ours, since that would rule out set-id programs"
    runtime = os.path.basename(policy.container.runtime or "")
    if can.container and runtime.startswith(("runsc", "gvisor")):
        return "gVisor has no seccomp notifications"
    return None


def _exec_gaps(policy: SandboxPolicy, obstacle: str | None) -> list[str]:
    if obstacle:
        return [f"command rules and the audit log do not reach the programs that a command starts: {obstacle}"]
    gaps = [
        "a command can disguise a program from command rules and the audit log, as by copying it under another name "
        "or naming it in a script's #! line",
        "if the kernel does not show the programs that a command starts, they run unjudged and unrecorded, "
        "with a notice",
    ]
    if "SETUID" in policy.container.capabilities or policy.container.machine:
        gaps.append("command rules do not judge what a process starts once it has become another user")
    return gaps


def _is_workspace_private(policy: SandboxPolicy, plan: Plan | None) -> bool:
    if policy.filesystem.workspace == "private":
        return True
    # Protection adds the mounts of a shared workspace only at each start. A plan that has some already is
    # for a directory of the sandbox's own.
    return plan is not None and (plan.in_image or bool(plan.mounts))


def _protection_level(can: Capabilities, commands_write_host: bool) -> Literal["none", "restored", "prevented"]:
    if can.runs_commands and not can.confines:
        return "none"
    if can.shares_hosts_view and commands_write_host:
        return "restored"  # With no mounts, a write to a protected path can only be undone.
    return "prevented"


def _confinement_claims(
    policy: SandboxPolicy, can: Capabilities, *, is_private: bool, is_guarded: bool
) -> dict[str, bool]:
    """Each claim, and whether it holds."""
    filesystem = policy.filesystem
    confines_files = can.confines and filesystem.confine
    has_hidden_paths = bool(filesystem.hidden or filesystem.hidden_if_untracked)
    return {
        "file tools stay inside the workspace, and off protected and hidden paths": not policy.container.machine,
        "file tools stay inside the machine, and off protected and hidden paths": policy.container.machine,
        "no command runs": not can.runs_commands,
        "a deadline or a cancellation kills all that a command started": can.runs_commands,
        "the environment is scrubbed": can.runs_commands and not policy.inherit_env,
        "commands see only the workspace, programs and the policy's paths": can.container or confines_files,
        "no write passes through a hard link from the workspace to outside": confines_files,
        "commands cannot trace the host's processes or read their environment": can.confines,
        "no directory of the host is changed as the workspace, but by `apply`": is_private and can.confines,
        "commands cannot write a repository of yours, and only checked commits reach it": is_guarded and can.shadows,
        "the workspace is read-only": policy.read_only,
        "there is no network": can.confines and policy.network == "none",
        "only the allowed destinations are reachable": can.confines and isinstance(policy.network, tuple),
        "lent ssh keys only sign for git, and log in to allowed hosts": can.carries_ssh and bool(policy.ssh_agent),
        "commands cannot read hidden paths": can.confines and has_hidden_paths,
    }


def _limit_claims(policy: SandboxPolicy, can: Capabilities) -> dict[str, bool]:
    limits = policy.limits
    kubelet_limits_processes = can.has_engine and policy.kubernetes.pod_pids_limit is not None
    scope_limits_processes = can.scopes and bool(limits.processes)
    limits_processes = can.limits_processes or kubelet_limits_processes or scope_limits_processes
    return {
        "memory and processor time are limited": can.has_engine,
        "memory is limited": can.scopes and bool(limits.memory),
        "processor time is limited": can.scopes and bool(limits.cpus),
        "the number of processes is limited": limits_processes,
        "a sandbox that writes more than limits.disk is stopped": can.limits_disk and bool(limits.disk),
    }


def _lending_gaps(policy: SandboxPolicy) -> list[str]:
    gaps = []
    if policy.ssh_agent:
        gaps.append("commands can sign any commit with a lent ssh key, and have all its rights on the allowed hosts")
    if policy.gpus:
        gaps.append("commands can call the GPU's kernel driver, which widens the attack surface of the host's kernel")
        gaps.append("a GPU's memory and time are not limited, and are shared with its other users")
    return gaps


def _machine_gaps(policy: SandboxPolicy, plan: Plan | None) -> list[str]:
    if not policy.container.machine:
        return []
    gaps = ["root inside can disturb the supervisor, and so end the sandbox, or falsify what a command reports"]
    if plan and not plan.is_whole_machine:
        gaps.append(
            "a directory of the host is mounted, so unlike under `docker run`, sudo does not work, no file can be made "
            "set-id, and root has only the capabilities that package managers need"
        )
    return gaps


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
    if not can.runs_commands:
        return
    # `choose` does not try a backend that the policy names.
    problem = backend_for(can.mechanism).obstacle()
    if problem:
        raise BackendError(problem, code="engine_unavailable")


def remove_claim(policy: SandboxPolicy | str) -> None:
    """Delete the volume claim that `kubernetes.own_claim` names, with its workspace and any pod on it. It blocks.

    Raises:
        BackendError: The cluster refuses, or cannot be reached.
    """
    from .kubernetes.own_claim import remove

    remove(policy_from(policy).kubernetes)
