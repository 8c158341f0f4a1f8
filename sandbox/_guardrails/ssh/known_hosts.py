"""Which keys the person's known_hosts gives for the hosts of an allow-list; see sshd(8). Nothing here does I/O."""

import base64
import hmac
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from ..._policy.denials import allowing
from ..._policy.model import SandboxPolicy
from ..network_rules import NetworkRules
from ..targets import SSH_PORT, Refusal, Target, parse_target
from . import keys

_HASHED = "|1|"
_NAME_AND_PORT = re.compile(r"\[(.+)\]:([0-9]{1,5})")


class HostKey(NamedTuple):
    target: Target
    key: bytes

    def line(self) -> bytes:
        return _known_as(self.target).encode() + b" " + keys.to_text(self.key) + b"\n"


class _Line(NamedTuple):
    hosts: str  # One hashed name, or patterns with commas between them.
    key: bytes


class KnownHosts:
    def __init__(self, content: bytes) -> None:
        """A line that is malformed, or that names a certificate authority, vouches for nothing."""
        lines = []
        revoked = set()
        for row in content.splitlines():
            fields = row.split()
            if not fields or fields[0].startswith(b"#"):
                continue
            if fields[0] == b"@revoked":
                revoked.add(keys.from_text(b" ".join(fields[2:])))
            elif key := keys.from_text(b" ".join(fields[1:])):
                lines.append(_Line(fields[0].decode(errors="replace"), key))
        self._lines = [line for line in lines if line.key not in revoked]

    def allowed(self, entries: Sequence[str]) -> list[HostKey]:
        """The keys of the hosts that this allow-list allows, each on its own port.

        A name must be spelled out in the list or in the file. A hash cannot be compared with a wildcard.
        """
        reach = NetworkRules(SandboxPolicy())
        reach.set_entries(tuple(entries))
        listed = list(_targets_spelled_out(entries))
        found = []
        for line in self._lines:
            for target in (*listed, *_targets_of(line)):
                if _matches(line.hosts, _known_as(target)) and reach.allows(target):
                    found.append(HostKey(target, line.key))
        return list(dict.fromkeys(found))


def _known_as(target: Target) -> str:
    if target.port == SSH_PORT:
        return str(target.host)
    return f"[{target.host}]:{target.port}"


def _targets_spelled_out(entries: Sequence[str]) -> Iterator[Target]:
    for host, ports in allowing(entries):
        for port in ports:
            if isinstance(host, str):
                if not host.startswith("*"):
                    yield Target(host, port)
            elif host.num_addresses == 1:
                yield Target(host.network_address, port)


def _targets_of(line: _Line) -> Iterator[Target]:
    if line.hosts.startswith(_HASHED):
        return
    for pattern in line.hosts.split(","):
        name = pattern
        port = SSH_PORT
        if found := _NAME_AND_PORT.fullmatch(pattern):
            name = found[1]
            port = int(found[2])
        with suppress(Refusal):  # A wildcard or a negation spells no name out.
            yield parse_target(name, port)


def _matches(hosts: str, name: str) -> bool:
    if hosts.startswith(_HASHED):
        return _matches_hash(hosts, name)
    patterns = hosts.lower().split(",")
    if any(pattern.startswith("!") and _matches_pattern(pattern[1:], name) for pattern in patterns):
        return False
    return any(_matches_pattern(pattern, name) for pattern in patterns)


def _matches_hash(hashed: str, name: str) -> bool:
    try:
        salt, digest = map(base64.b64decode, hashed.removeprefix(_HASHED).split("|"))
    except ValueError:
        return False
    return hmac.digest(salt, name.encode(), "sha1") == digest


def _matches_pattern(pattern: str, name: str) -> bool:
    """Only `*` and `?` are special. Brackets are part of a name with a port."""
    if "*" not in pattern and "?" not in pattern:
        return pattern == name
    expression = re.escape(pattern).replace(r"\*", ".*").replace(r"\?", ".")
    return re.fullmatch(expression, name) is not None
