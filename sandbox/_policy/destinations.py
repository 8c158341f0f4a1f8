"""The entries of a network allow-list."""

import re
from contextlib import suppress
from ipaddress import IPv4Network, IPv6Network, ip_network
from typing import NamedTuple

DEFAULT_PORTS = (80, 443)
_HIGHEST_PORT = 65535
_HOST_AND_PORT = re.compile(
    r"(?:\[(?P<bracketed>[^\]]+)\]|(?P<plain>[^:]+))"  # An IPv6 address needs brackets before a port.
    r"(?::(?P<port>[0-9]{1,5}))?"
)
# The last label must start with a letter. The C library takes `0x7f.1` and `2130706433` for
# addresses, so a command could otherwise pass an address off as a name.
_NAME_OR_WILDCARD = re.compile(r"\*|(\*\.)?([a-z0-9_][a-z0-9_-]{0,62}\.)*[a-z][a-z0-9_-]{0,62}")


class Destination(NamedTuple):
    """A host name, `*.suffix`, `*`, an address or a range, with the ports it is allowed on."""

    host: str | IPv4Network | IPv6Network
    ports: tuple[int, ...]

    def names(self, name: str) -> bool:
        """Whether a well-formed, lower-case host name matches."""
        if not isinstance(self.host, str):
            return False
        if self.host.startswith("*"):
            # The suffix keeps its dot, so `*.example.com` matches neither `example.com` nor
            # `notexample.com`.
            return name.endswith(self.host.removeprefix("*"))
        return name == self.host


def parse_destination(entry: str) -> Destination:
    """Raises ValueError. An entry that names no port gets `DEFAULT_PORTS`."""
    host, port = _split_port(entry)
    # Some letters outside ASCII, such as the Kelvin sign, turn into ASCII ones in lower case.
    if not host.isascii():
        raise _not_a_destination(entry)

    ports: tuple[int, ...]
    if port is None:
        ports = DEFAULT_PORTS
    elif 1 <= port <= _HIGHEST_PORT:
        ports = (port,)
    else:
        raise _not_a_destination(entry)

    with suppress(ValueError):
        return Destination(ip_network(host), ports)
    name = host.lower().removesuffix(".")
    if not _NAME_OR_WILDCARD.fullmatch(name):
        raise _not_a_destination(entry)
    return Destination(name, ports)


def _split_port(entry: str) -> tuple[str, int | None]:
    found = _HOST_AND_PORT.fullmatch(entry)
    if found is None:
        return entry, None  # It may still be an IPv6 address without brackets.
    host = found["bracketed"] or found["plain"]
    if found["port"] is None:
        return host, None
    return host, int(found["port"])


def _not_a_destination(entry: str) -> ValueError:
    return ValueError(
        f"{entry!r} is not a destination; "
        'write "api.example.com", "*.example.org:8443" or "10.1.0.0/16:5432", '
        "in ASCII and with no scheme or path"
    )
