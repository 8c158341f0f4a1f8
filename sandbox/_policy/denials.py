"""The entries of an allow-list that take something away from it.

`!ENTRY` denies what the plain entries allow, and `!!ENTRY` exempts from those denials. Neither allows anything, so
whoever may add only these two kinds can narrow a list and never widen it. Their order does not matter.
"""

from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address

from .destinations import DEFAULT_PORTS, Destination, parse_destination

Host = str | IPv4Address | IPv6Address


def parse_entry(entry: str) -> Destination:
    """The destination that an entry of any kind names. Raises ValueError."""
    return parse_destination(entry.removeprefix("!").removeprefix("!"))


def allowing(entries: Iterable[str]) -> list[Destination]:
    """The plain entries."""
    return [parse_destination(entry) for entry in entries if not entry.startswith("!")]


class Denials:
    def __init__(self, entries: Iterable[str]) -> None:
        self._denied: list[Destination] = []
        self._exempt: list[Destination] = []
        for entry in entries:
            if entry.startswith("!!"):
                self._exempt.append(parse_entry(entry))
            elif entry.startswith("!"):
                self._denied.append(parse_entry(entry))

    def deny(self, port: int, *hosts: Host) -> bool:
        """`hosts` are the spellings of one destination: what was asked for, and perhaps what that resolved to."""

        def is_among(entries: list[Destination]) -> bool:
            return any(_covers(entry, host, port) for entry in entries for host in hosts)

        return is_among(self._denied) and not is_among(self._exempt)


def _covers(entry: Destination, host: Host, port: int) -> bool:
    """Here an entry without a port means every port, and `*` means private addresses too."""
    if entry.ports != DEFAULT_PORTS and port not in entry.ports:
        return False
    if isinstance(host, str):
        return entry.names(host)
    if isinstance(entry.host, str):
        return entry.host == "*"
    if isinstance(host, IPv6Address) and host.ipv4_mapped:
        host = host.ipv4_mapped
    return host in entry.host
