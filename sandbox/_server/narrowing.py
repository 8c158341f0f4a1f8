"""A tenant's `set_network`, as rules that narrow the operator's list. No I/O.

The rules can only deny, so it is the proxy that keeps a tenant within that list. The checks here are there so that a
list which would not work as it reads is refused.
"""

import re
from ipaddress import ip_network

from .. import SandboxPolicy
from .problems import Refusal
from .store.sandboxes import Network

_EVERYTHING = ["*"]
_DEFAULT_PORTS = ("80", "443")
_WITH_PORT = re.compile(r"(?:\[(.+)\]|([^:]+))(?::([0-9]+))?")


def rules_for(destinations: list[str], policy: SandboxPolicy) -> Network:
    if policy.network == "none" and not destinations:
        return Network()  # Nothing can be reached already.
    if isinstance(policy.network, str):
        problem = (
            f'The policy has network = "{policy.network}", so there is no list to change. Ask for one with a list.'
        )
        raise Refusal(409, "no_allow_list", problem)
    if set(destinations) == set(policy.network):
        return Network()
    for destination in destinations:
        if not any(_covers(entry, destination) for entry in policy.network):
            problem = f"{destination[:100]!r} is not within the policy's network. Ask the operator to add it."
            raise Refusal(403, "above_the_ceiling", problem)
    if destinations and any(entry.startswith("!") for entry in policy.network):
        problem = "The policy's list has denials of its own, so only all of it or none can be chosen."
        raise Refusal(403, "above_the_ceiling", problem)
    return Network(allow=destinations, deny=_EVERYTHING)


def chosen_list(network: Network | None) -> list[str] | None:
    """The list from which `rules_for` has made these rules, if it has."""
    return network.allow if network and network.deny == _EVERYTHING else None


def _covers(entry: str, destination: str) -> bool:
    (pattern, ports), (host, wanted_ports) = _parts(entry), _parts(destination)
    if not wanted_ports <= ports:
        return False
    if pattern.startswith("*"):
        return host.endswith(pattern.removeprefix("*"))
    try:
        return ip_network(host).subnet_of(ip_network(pattern))  # type: ignore[arg-type]
    except (ValueError, TypeError):
        return host == pattern


def _parts(entry: str) -> tuple[str, set[str]]:
    found = _WITH_PORT.fullmatch(entry)
    host, port = (found[1] or found[2], found[3]) if found else (entry, None)
    return host.lower().removesuffix("."), {port} if port else set(_DEFAULT_PORTS)
