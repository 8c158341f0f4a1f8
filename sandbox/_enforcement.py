"""What a mechanism makes true of commands under a policy, in words."""

from collections.abc import Iterable

from ._backends import backend_for
from ._policy.choice import Choice
from ._policy.model import SandboxPolicy
from ._results import Enforcement


def describe(policy: SandboxPolicy, choice: Choice, further_gaps: Iterable[str] = ()) -> Enforcement:
    mechanism = choice.mechanism
    confined = mechanism not in ("none", "process")
    container = choice.backend in ("docker", "kubernetes")
    restores = mechanism == "landlock" and not policy.read_only
    claims = {
        "file tools stay inside the workspace, and off protected and hidden paths": True,
        "no command runs": mechanism == "none",
        "a deadline or a cancellation kills all that a command started": mechanism != "none",
        "the environment is scrubbed": mechanism != "none" and not policy.inherit_env,
        "commands see only the workspace, programs and the policy's paths": container
        or (confined and policy.filesystem.confine),
        "commands cannot trace the host's processes or read their environment": confined,
        "the workspace is read-only": policy.read_only,
        "there is no network": confined and policy.network == "none",
        "only the allowed destinations are reachable": confined and isinstance(policy.network, tuple),
        "commands cannot read hidden paths": confined
        and bool(policy.filesystem.hidden or policy.filesystem.hidden_if_untracked),
        "memory and processor time are limited": container,
        "the number of processes is limited": mechanism == "docker"
        or (mechanism == "kubernetes" and policy.kubernetes.pod_pids_limit is not None),
    }
    gaps = [] if mechanism == "none" else [*backend_for(mechanism).gaps(policy), *further_gaps]
    if confined and not policy.read_only:
        which = "changes or creates" if restores else "creates"
        gaps.append(f"a protected path that a command {which} is put right only after the write")
        if mechanism in ("bubblewrap", "docker") and policy.filesystem.protection != "prevent":
            gaps.append("so is a change to a tracked one outside a shadow, such as .pre-commit-config.yaml")
    return Enforcement(
        **choice._asdict(),
        enforced=tuple(claim for claim, holds in claims.items() if holds),
        not_enforced=tuple(gaps),
        protection="none" if mechanism == "process" else "restored" if restores else "prevented",
    )
