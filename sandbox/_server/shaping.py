"""The settings of one sandbox: checked against the operator's ceiling, and laid over its policy. No I/O."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from .. import PolicyError, SandboxPolicy
from .problems import Refusal, invalid
from .settings import Settings
from .store.sandboxes import Network, Record

_MAX_RULES = 256  # The proxy reads them all for each connection.
_RULE = re.compile(r"[A-Za-z0-9_.:/*\[\]-]{1,300}")
_MAX_PUBLIC_PORTS = 64
_EVERYTHING = ("0.0.0.0/0", "*")
_INHERITED = (
    *("env", "metadata", "stays_open", "pauses_at_expiry", "expiry_keeps_memory", "resumes_on_use"),
    *("network", "cpus", "memory", "disk", "public_ports", "of_fronts"),
)
_FIXED_AT_START = ("network", "cpus", "memory", "disk")


class Size(NamedTuple):
    """None means that the policy names no limit."""

    cpus: float | None
    memory: int | None
    disk: int


def ceiling(policy: SandboxPolicy, settings: Settings) -> Size:
    """Unless the operator names a higher one, a tenant can only ask for less than the policy gives."""
    limits = settings.limits
    return Size(limits.cpus or policy.limits.cpus, limits.memory or policy.limits.memory, limits.workspace)


def size_of(record: Record, settings: Settings) -> Size:
    """What is in force. A ceiling that was lowered since the sandbox was made holds for it too."""
    details, policy = record.details, settings.policies.get(record.policy) or SandboxPolicy()
    most = ceiling(policy, settings)
    cpus, memory = policy.limits.cpus, policy.limits.memory
    if details.cpus and most.cpus:
        cpus = min(details.cpus, most.cpus)
    if details.memory and most.memory:
        memory = min(details.memory, most.memory)
    return Size(cpus, memory, min(details.disk or most.disk, most.disk))


def inherited(record: Record) -> dict[str, Any]:
    """The details that a fork takes over."""
    copy = record.details.model_copy(deep=True)
    return {name: getattr(copy, name) for name in _INHERITED}


def fits_a_pool(details: Mapping[str, Any]) -> bool:
    """Whether a sandbox that was started with its policy's settings will do."""
    return all(details.get(name) in (None, Network()) for name in _FIXED_AT_START)


def require_allowed(details: Mapping[str, Any], policy: SandboxPolicy, settings: Settings) -> None:
    if network := details.get("network"):
        _require_rules(network, policy)
    _require_size(details, policy, settings)
    if ports := details.get("public_ports"):
        settings.require("public-ports")
        if ports is not True and (len(ports) > _MAX_PUBLIC_PORTS or not all(0 < port < 1 << 16 for port in ports)):
            raise invalid(f"Name up to {_MAX_PUBLIC_PORTS} public ports, each from 1 to 65535.")


def _require_rules(network: Network, policy: SandboxPolicy) -> None:
    rules = [*network.allow, *network.deny]
    if len(rules) > _MAX_RULES:
        raise invalid(f"A sandbox may have {_MAX_RULES} network rules. Use ranges, or names such as *.example.com.")
    for rule in rules:
        if not _is_destination(rule):
            raise invalid(f"{rule[:100]!r} is no network rule. Write a name, *.example.com, an address or a range.")
    if network.allow and policy.network == "none":
        problem = "The sandbox's policy has no network, so nothing can be allowed. Ask the operator for one that has."
        raise Refusal(403, "above_the_ceiling", problem)


def _is_destination(rule: str) -> bool:
    # The zone of an IPv6 address could hold anything, and one NUL in a record fails PostgreSQL's queries for everybody.
    if not _RULE.fullmatch(rule):
        return False
    try:
        SandboxPolicy().replace(network=[rule])
    except PolicyError:
        return False
    return True


def _require_size(details: Mapping[str, Any], policy: SandboxPolicy, settings: Settings) -> None:
    for name, most in ceiling(policy, settings)._asdict().items():
        wanted = details.get(name)
        if wanted is None:
            continue
        limit = "workspace" if name == "disk" else name
        if most is None:
            problem = f"The operator has set no ceiling for {name} (--limit {limit}). Leave it out."
            raise Refusal(400, "above_the_ceiling", problem)
        if not 0 < wanted <= most:
            raise Refusal(400, "above_the_ceiling", f"Ask for {name} above 0 and of at most {most:,} ({limit}).")
        if name != "disk":
            try:
                policy.replace(limits={name: wanted})
            except PolicyError as error:
                raise invalid(str(error).removeprefix("policy: limits.")) from None


def allow_list(policy: SandboxPolicy, network: Network | None) -> list[str]:
    """The policy's list with the tenant's rules after it. Those can only deny, or exempt from their own denials."""
    if policy.network == "none":
        return []
    # A proxy dials from the server's own network, so of an open one it gives only the public part.
    entries = ["*"] if policy.network == "open" else list(policy.network)
    if network is None or not network.deny:
        return entries
    is_exempt = not any(entry.startswith("!") for entry in entries)
    entries += [f"!{_spelled(rule)}" for rule in network.deny]
    # An exemption would lift the operator's own denials too. Without it the list is only narrower.
    if is_exempt:
        entries += [f"!!{_spelled(rule)}" for rule in network.allow]
    return entries


def _spelled(rule: str) -> str:
    return "*" if rule in _EVERYTHING else rule


def shaped(policy: SandboxPolicy, record: Record, settings: Settings) -> SandboxPolicy:
    details, size = record.details, size_of(record, settings)
    changes: dict[str, Any] = {}
    if details.cpus or details.memory:
        changes["limits"] = {"cpus": size.cpus, "memory": size.memory}
    if details.disk and policy.kubernetes.own_claim_size:
        changes["kubernetes"] = {"own_claim_size": min(size.disk, policy.kubernetes.own_claim_size)}
    if details.network and details.network.deny and policy.network != "none":
        changes["network"] = allow_list(policy, details.network)
        # The Dockerfile is the operator's, so a tenant's rules must not change what it builds.
        if policy.container.dockerfile and policy.container.build_network == "auto" and policy.network == "open":
            changes["container"] = {"build_network": "open"}
    return policy.replace(**changes) if changes else policy
