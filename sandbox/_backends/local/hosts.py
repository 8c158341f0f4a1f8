"""The /etc/hosts of a sandbox that has an allow-list.

Programs read this file before they ask the supervisor's resolver. The host's own copy would send them to an address
that has no route from inside, so only the names that mean the sandbox itself are kept.
"""

from ipaddress import ip_address

from ..._git.disk import Disk
from ..._policy.denials import allowing


def hosts_file(allow_list: tuple[str, ...]) -> bytes:
    """The file's content. It blocks."""
    destinations = allowing(allow_list)
    # A bare `*` means public hosts, and so takes no loopback name away.
    allowed = [each for each in destinations if each.host != "*"]

    def is_left_to_resolver(name: str) -> bool:
        return name != "localhost" and any(each.names(name.lower()) for each in allowed)

    lines = ["127.0.0.1 localhost"]
    content = Disk().read("/etc/hosts") or b""
    for line in content.decode(errors="replace").splitlines():
        fields = line.partition("#")[0].split()
        if not fields or not _is_loopback(fields[0]):
            continue
        names = [name for name in fields[1:] if not is_left_to_resolver(name)]
        if names:
            lines.append(" ".join([fields[0], *names]))
    return "".join(f"{line}\n" for line in dict.fromkeys(lines)).encode()


def _is_loopback(address: str) -> bool:
    try:
        return ip_address(address).is_loopback
    except ValueError:
        return False
