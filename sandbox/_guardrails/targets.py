"""The host and port that a client asks for, and the refusal that it may get. Nothing here does I/O."""

from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import NamedTuple

from .._policy.destinations import DEFAULT_PORTS, parse_destination

Address = IPv4Address | IPv6Address
Headers = list[tuple[bytes, bytes]]

SSH_PORT = 22
HTTP_PORT = 80
HTTPS_PORT = 443
LOOPBACK = (ip_address("127.0.0.1"), ip_address("::1"))

_MAX_AUTHORITY_CHARACTERS = 260  # DNS allows 253, and then come a final dot, a colon and a port.
# An allow-list entry may have a wildcard, a prefix length or an IPv6 zone. A target may not.
_ONLY_IN_ENTRIES = frozenset("*/%")
# The mapped and NAT64 spellings of IPv4 addresses lie outside this range. With one of them, a
# command could reach a private IPv4 address by way of IPv6.
_IPV6_GLOBAL_UNICAST = ip_network("2000::/3")
# Some releases of Python call these global.
_NOT_PUBLIC = (
    ip_network("192.0.0.0/24"),  # protocol assignments
    ip_network("192.88.99.0/24"),  # 6to4 relays
    ip_network("168.63.129.16/32"),  # Azure's services for the host
    ip_network("2001::/23"),  # protocol assignments, with Teredo tunnels
    ip_network("2002::/16"),  # 6to4 tunnels
    ip_network("3fff::/20"),  # documentation
)


class Refusal(Exception):
    """The proxy will not carry something. The text says why, and what would help.

    `status` is the HTTP status that the client gets. 502 means that the policy allowed the
    connection and it failed. Any other status is a denial. `entry` is what the allow-list lacks, if
    that is the reason.
    """

    def __init__(self, reason: str, status: int = 403, *, entry: str | None = None) -> None:
        super().__init__(reason)
        self.status = status
        self.entry = entry


class Target(NamedTuple):
    """One host and one port."""

    host: str | Address
    port: int

    @property
    def is_loopback(self) -> bool:
        if isinstance(self.host, str):
            return self.host == "localhost"
        return self.host.is_loopback

    def authority(self, *implied_ports: int) -> str:
        """`host:port` as a URL has it. A port among `implied_ports` is left out."""
        host = str(self.host)
        if isinstance(self.host, IPv6Address):
            host = f"[{host}]"
        if self.port in implied_ports:
            return host
        return f"{host}:{self.port}"


def parse_target(untrusted: str, default_port: int) -> Target:
    """Read `host` or `host:port` from a client.

    Each host gets one spelling, so that what is checked is what is dialled. A name is in lower
    case with no final dot. The octal and integer forms of addresses are refused.
    """
    if len(untrusted) > _MAX_AUTHORITY_CHARACTERS or not _ONLY_IN_ENTRIES.isdisjoint(untrusted):
        raise _not_a_target(untrusted)
    try:
        host, ports = parse_destination(untrusted)
    except ValueError:
        raise _not_a_target(untrusted) from None

    port = default_port if ports == DEFAULT_PORTS else ports[0]
    if isinstance(host, str):
        return Target(host, port)
    return Target(host.network_address, port)


def _not_a_target(untrusted: str) -> Refusal:
    return Refusal(f"{untrusted[:80]!a} is not a host name or an address.", 400)


def is_public(address: Address) -> bool:
    """Whether the address is one machine on the internet, rather than the host or its neighbours."""
    if address.is_multicast or not address.is_global:
        return False
    if isinstance(address, IPv6Address) and address not in _IPV6_GLOBAL_UNICAST:
        return False
    return not any(address in network for network in _NOT_PUBLIC)
