"""The /etc/hosts of a sandbox that has an allow-list.

Programs read this file before they ask the supervisor's resolver. The host's own copy would send them to an address
that has no route from inside, so only the names that mean the sandbox itself are kept.
"""

from ipaddress import ip_address

from ..._git.disk import Disk
from ..._policy.destinations import parse_destination


def hosts_file(allow_list: tuple[str, ...]) -> bytes:
    """Blocks."""
    # A bare `*` means public hosts, and so takes no loopback name away.
    allowed = [each for each in map(parse_destination, allow_list) if each.host != "*"]
    lines = ["127.0.0.1 localhost"]
    for line in (Disk().read("/etc/hosts") or b"").decode(errors="replace").splitlines():
        fields = line.partition("#")[0].split()
        if not fields or not _is_loopback(fields[0]):
            continue
        names = [
            name for name in fields[1:] if name == "localhost" or not any(each.names(name.lower()) for each in allowed)
        ]
        if names:
            lines.append(" ".join([fields[0], *names]))
    return "".join(f"{line}\n" for line in dict.fromkeys(lines)).encode()


def _is_loopback(address: str) -> bool:
    try:
        return ip_address(address).is_loopback
    except ValueError:
        return False
