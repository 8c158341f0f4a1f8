"""The entries of a network allow-list."""

import re
from contextlib import suppress
from ipaddress import IPv4Network, IPv6Network, ip_network
from typing import NamedTuple

DEFAULT_PORTS = (80, 443)
_ENTRY = re.compile(r"(?:\[(?P<bracketed>[^\]]+)\]|(?P<plain>[^:]+))(?::(?P<port>[0-9]{1,5}))?")
_NAME = re.compile(r"\*|(\*\.)?([a-z0-9_][a-z0-9_-]{0,62}\.)*[a-z][a-z0-9_-]{0,62}")


class Destination(NamedTuple):
    """A host name, `*.suffix`, `*`, an address or a range, with the ports it is allowed on."""

    host: str | IPv4Network | IPv6Network
    ports: tuple[int, ...]

    def names(self, host: str) -> bool:
        """Whether a well-formed, lower-case host name matches. `*.example.com` leaves out `example.com` itself."""
        if not isinstance(self.host, str):
            return False
        return host.endswith(self.host[1:]) if self.host.startswith("*") else host == self.host


def parse_destination(entry: str) -> Destination:
    found = _ENTRY.fullmatch(entry)
    host, port = (found["bracketed"] or found["plain"], found["port"]) if found else (entry, None)
    ports = (int(port),) if port else DEFAULT_PORTS
    if 0 < ports[0] < 65536 and host.isascii():
        with suppress(ValueError):
            return Destination(ip_network(host), ports)
        if _NAME.fullmatch(name := host.lower().removesuffix(".")):
            return Destination(name, ports)
    raise ValueError(
        f'{entry!r} is not a destination; write "api.example.com", "*.example.org:8443" or "10.1.0.0/16:5432", '
        "in ASCII and with no scheme or path"
    )
