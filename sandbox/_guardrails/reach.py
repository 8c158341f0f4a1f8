"""What an allow-list lets a sandbox reach, and which secrets go there. Nothing here does I/O."""

import json
from collections.abc import Sequence
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import NamedTuple

from .._policy.destinations import DEFAULT_PORTS, Destination, parse_destination
from .._policy.model import SandboxPolicy
from .secrets import plain_gateway

Address = IPv4Address | IPv6Address
Headers = list[tuple[bytes, bytes]]
LOOPBACK = (ip_address("127.0.0.1"), ip_address("::1"))
_GLOBAL_UNICAST = ip_network("2000::/3")  # leaves out the mapped and NAT64 spellings of IPv4 addresses
# What some Python releases call global: protocol assignments, relays, tunnels, examples and Azure's host services.
_NOT_PUBLIC = [
    ip_network(each)
    for each in ("192.0.0.0/24", "192.88.99.0/24", "168.63.129.16/32", "2001::/23", "2002::/16", "3fff::/20")
]


class Refusal(Exception):
    """The proxy will not carry something. The text says why, and what would help."""

    def __init__(self, reason: str, status: int = 403) -> None:
        super().__init__(reason)
        self.status = status


class Target(NamedTuple):
    host: str | Address
    port: int

    @property
    def is_loopback(self) -> bool:
        return self.host == "localhost" if isinstance(self.host, str) else self.host.is_loopback

    def authority(self, *implied_ports: int) -> str:
        host = f"[{self.host}]" if isinstance(self.host, IPv6Address) else str(self.host)
        return host if self.port in implied_ports else f"{host}:{self.port}"


def parse_target(untrusted: str, default_port: int) -> Target:
    """One spelling for each host: lower case, no final dot, and addresses in none of their octal or integer forms."""
    try:
        if len(untrusted) > 260 or set(untrusted) & set("*/%"):
            raise ValueError
        host, ports = parse_destination(untrusted)
    except ValueError:
        raise Refusal(f"{untrusted[:80]!a} is not a host name or an address.", 400) from None
    return Target(
        host if isinstance(host, str) else host.network_address, ports[0] if len(ports) == 1 else default_port
    )


def is_public(address: Address) -> bool:
    unicast = address in _GLOBAL_UNICAST if address.version == 6 else not address.is_multicast
    return unicast and address.is_global and not any(address in network for network in _NOT_PUBLIC)


def _covers(destination: Destination, host: str | Address) -> bool:
    if isinstance(host, str):
        return destination.names(host)
    return (
        destination.host == "*" and is_public(host) if isinstance(destination.host, str) else host in destination.host
    )


def _vouches(destination: Destination, target: Target) -> bool:
    """An entry without a port speaks for its host on whichever port the allow-list opens."""
    return _covers(destination, target.host) and (
        destination.ports == DEFAULT_PORTS or target.port in destination.ports
    )


class Reach:
    def __init__(self, policy: SandboxPolicy) -> None:
        self._entries = policy.network if isinstance(policy.network, tuple) else ()
        self._allowed = [parse_destination(entry) for entry in self._entries]
        self._secrets = policy.secrets
        self._secret_hosts = {name: list(map(parse_destination, each.hosts)) for name, each in policy.secrets.items()}
        urls = (policy.env.get(each.url_from_env, "") for each in policy.secrets.values() if each.url_from_env)
        self._plain_gateways = {parse_target(entry, 80) for entry in map(plain_gateway, urls) if entry}

    def require(self, target: Target) -> None:
        if not self.allows(target):
            raise Refusal(f"it is not on the allow-list. {self._remedy(target)}")

    def usable(self, target: Target, addresses: Sequence[Address]) -> list[Address]:
        """Those of a permitted target's addresses that may be dialled."""
        usable = [
            address
            for address in addresses
            if is_public(address)
            or any(_vouches(each, Target(address, target.port)) for each in self._allowed)
            or (address.is_loopback and target.host == "localhost" and self._names_localhost(target.port))
        ]
        if addresses and not usable:
            remedy = self._remedy(Target(addresses[0], target.port))
            raise Refusal(f"it resolves to {addresses[0]}, which is not a public address. {remedy}")
        return usable

    def secrets_for(self, target: Target) -> list[str]:
        return [name for name, hosts in self._secret_hosts.items() if any(_vouches(each, target) for each in hosts)]

    def ends_tls_for(self, target: Target) -> list[str]:
        return [name for name in self.secrets_for(target) if self._secrets[name].https]

    def is_plain_gateway(self, target: Target) -> bool:
        """Whether the operator has given this target as an http:// address on loopback, for its secrets to go to."""
        return target in self._plain_gateways

    def secret_targets(self) -> list[Target]:
        """The targets that get a secret by http:// alone, as far as the policy spells their names out."""
        entries = [*self._allowed, *(each for hosts in self._secret_hosts.values() for each in hosts)]
        hosts = {each.host if isinstance(each.host, str) else each.host.network_address for each in entries}
        ports = {port for each in self._allowed for port in each.ports} - {80}
        targets = (Target(host, port) for host in hosts for port in ports if "*" not in str(host))
        return sorted(
            (each for each in targets if self.secrets_for(each) != self.ends_tls_for(each) and self.allows(each)),
            key=str,
        )

    def by_name(self) -> list[tuple[str, tuple[int, ...]]]:
        """The names, patterns and loopback addresses that a program may dial by itself, with their ports."""
        found: list[tuple[str, tuple[int, ...]]] = []
        for host, ports in self._allowed:
            if isinstance(host, str):
                found.append((host, ports))
            elif host.num_addresses == 1 and host.is_loopback:
                found.append((str(host.network_address), ports))
            elif ports != DEFAULT_PORTS:
                # A range without a port is there to let names lead into it. It takes no port from the sandbox.
                found += [(str(address), ports) for address in LOOPBACK if address in host]
        # Two spellings of loopback share a port inside. The first gets it, and that must be the one with a secret.
        with_secrets = {str(each.host).partition("/")[0] for hosts in self._secret_hosts.values() for each in hosts}
        return sorted(found, key=lambda entry: entry[0] not in with_secrets)

    def allows(self, target: Target) -> bool:
        return any(_covers(each, target.host) and target.port in each.ports for each in self._allowed)

    def _names_localhost(self, port: int) -> bool:
        return any(each.host == "localhost" and port in each.ports for each in self._allowed)

    def _remedy(self, target: Target) -> str:
        entry = target.authority(*DEFAULT_PORTS)
        line = f"this line in the policy: network = {json.dumps([*self._entries, entry])}"
        how = f'"{entry}" added to network in the policy' if len(self._entries) > 20 else line
        return f"The operator can allow it with --allow-host {entry} or with {how}"


def proxy_environment(policy: SandboxPolicy, port: int) -> dict[str, str]:
    """The variables that point a sandbox's programs at the proxy on its loopback."""
    reach = Reach(policy)
    variables = dict.fromkeys(("http_proxy", "https_proxy", "all_proxy"), f"http://127.0.0.1:{port}")
    # Loopback means the sandbox. The host's ports that the list allows are opened there by the supervisor.
    variables["no_proxy"] = "localhost,127.0.0.1,::1,0.0.0.0"
    variables |= {name.upper(): value for name, value in variables.items()} | {"NODE_USE_ENV_PROXY": "1"}
    # A secret is added only to requests that the proxy can read, so git is made to ask for http:// instead.
    own_settings = policy.env.get("GIT_CONFIG_COUNT", "")
    for index, target in enumerate(reach.secret_targets(), int(own_settings) if own_settings.isdecimal() else 0):
        variables[f"GIT_CONFIG_KEY_{index}"] = f"url.http://{target.authority(443)}/.insteadOf"
        variables[f"GIT_CONFIG_VALUE_{index}"] = f"https://{target.authority(443)}/"
        variables["GIT_CONFIG_COUNT"] = str(index + 1)
    return variables
