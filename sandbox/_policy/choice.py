"""The choice of backend: the lightest one that enforces the whole policy. No I/O."""

from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from .._errors import PolicyError
from .model import SandboxPolicy, runs_commands
from .sections import Container

Mechanism = Literal["none", "process", "bubblewrap", "landlock", "docker", "kubernetes"]

_LOCAL: tuple[Mechanism, ...] = ("process", "bubblewrap", "landlock")
_CONTAINERS: tuple[Mechanism, ...] = ("docker", "kubernetes")
_MOUNTING: tuple[Mechanism, ...] = ("bubblewrap", *_CONTAINERS)
_CONFINING: tuple[Mechanism, ...] = ("landlock", *_MOUNTING)
_CANDIDATES: dict[str, tuple[Mechanism, ...]] = {
    "auto": (*_LOCAL, "docker"),
    "local": _LOCAL,
    "docker": ("docker",),
    "kubernetes": ("kubernetes",),
}


class Choice(NamedTuple):
    backend: str
    mechanism: Mechanism
    reason: str


def _demands(policy: SandboxPolicy) -> Iterator[tuple[str, tuple[Mechanism, ...]]]:
    """Each rule of the policy that narrows the choice, with the mechanisms that enforce it."""
    filesystem = policy.filesystem
    if policy.mechanism != "auto":
        yield (
            f'mechanism = "{policy.mechanism}"',
            (policy.mechanism, *(() if policy.backend == "auto" else _CONTAINERS)),
        )
    if filesystem.confine:
        yield "filesystem.confine", _CONFINING
    # Landlock only grants: it cannot take the workspace out of an unconfined file system.
    if policy.read_only:
        yield "read_only", _CONFINING if filesystem.confine else _MOUNTING
    if policy.network == "none":
        yield 'network = "none"', _CONFINING
    elif policy.network != "open":
        yield "a network allow-list", _MOUNTING
    if filesystem.protected:
        yield "filesystem.protected", _CONFINING
    if filesystem.protection == "prevent":
        yield 'filesystem.protection = "prevent"', _MOUNTING
    if filesystem.hidden or filesystem.hidden_if_untracked:
        yield "filesystem.hidden", _MOUNTING
    for name in ("readable", "writable"):
        if getattr(filesystem, name):
            yield f"filesystem.{name}", (*_LOCAL, "docker")
    for name, limit in policy.limits:
        if limit is not None:
            yield f"limits.{name}", _CONTAINERS
    for name, value in policy.container:
        if value != Container.model_fields[name].default:
            yield f"container.{name}", ("docker",) if name == "capabilities" else _CONTAINERS
    # A pod has no process limit of its own.
    most, declared = policy.limits.processes, policy.kubernetes.pod_pids_limit
    if policy.backend == "kubernetes" and most is not None and (declared is None or declared > most):
        yield f"limits.processes unless kubernetes.pod_pids_limit declares a kubelet limit of at most {most}", ()


def choose(policy: SandboxPolicy, obstacle: Callable[[Mechanism], str | None]) -> Choice:
    """`obstacle` says why a mechanism does not work on this machine. It is asked only about those that would do."""
    if not runs_commands(policy):
        return Choice("none", "none", "the policy allows no commands, and file tools need no backend")
    demands = list(_demands(policy))
    passed_over = []
    for mechanism in _CANDIDATES[policy.backend]:
        if unmet := [rule for rule, enforcers in demands if mechanism not in enforcers]:
            passed_over.append(f"{mechanism} cannot enforce {', '.join(unmet)}")
        elif policy.backend != mechanism and (problem := obstacle(mechanism)):
            passed_over.append(f"{mechanism} does not work here: {problem}")
        else:
            reason = "the policy names it" if policy.backend == mechanism else "the lightest that enforces the policy"
            return Choice("local" if mechanism in _LOCAL else mechanism, mechanism, "; ".join([reason, *passed_over]))
    raise PolicyError(
        f'No mechanism of backend = "{policy.backend}" can enforce this policy here, so nothing was run:\n'
        + "".join(f"  - {why}\n" for why in passed_over)
        + ("Start" if policy.backend == "kubernetes" else "Install bubblewrap, start")
        + ' and use Docker (backend = "docker"), or relax the rule named above.',
        code="unenforceable_policy",
    )
