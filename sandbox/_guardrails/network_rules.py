"""What an allow-list lets a sandbox reach, and which secrets go there. Nothing here does I/O.

A connection passes two checks. `require` judges the host and port as the client spelled them.
It comes before any lookup, since a DNS query would itself carry data out. `dialable_addresses`
then judges what the name resolved to, since whoever owns an allowed name can point it anywhere.
"""

import json
import shlex
from collections.abc import Sequence

from .._policy.denials import Denials, allowing
from .._policy.destinations import DEFAULT_PORTS, Destination, parse_destination
from .._policy.model import SandboxPolicy
from .secrets import plain_gateway
from .targets import HTTP_PORT, HTTPS_PORT, LOOPBACK, SSH_PORT, Address, Refusal, Target, is_public, parse_target

_MAX_QUOTED_ENTRIES = 20  # A longer list would bury the remedy in a notice.
_DENIED = "a rule of this sandbox denies it. Whoever set its network can take that rule out."


def _matches_host(entry: Destination, host: str | Address) -> bool:
    if isinstance(host, str):
        return entry.names(host)
    if isinstance(entry.host, str):
        # `*` means the internet. It must not open the host's own network.
        return entry.host == "*" and is_public(host)
    return host in entry.host


def _applies_to(entry: Destination, target: Target) -> bool:
    """Match an entry that qualifies an allowed target: a secret's host, or a private range.

    The target's port has its own check, so here an entry without a port matches every port.
    """
    if not _matches_host(entry, target.host):
        return False
    return entry.ports == DEFAULT_PORTS or target.port in entry.ports


def _name_or_first_address(entry: Destination) -> str | Address:
    if isinstance(entry.host, str):
        return entry.host
    return entry.host.network_address


def _plain_gateways(policy: SandboxPolicy) -> set[Target]:
    gateways = set()
    for secret in policy.secrets.values():
        if secret.url_from_env is None:
            continue
        entry = plain_gateway(policy.env.get(secret.url_from_env, ""))
        if entry is not None:
            gateways.add(parse_target(entry, HTTP_PORT))
    return gateways


class NetworkRules:
    """The decisions for one sandbox. They follow its policy's list until `set_entries` gives another."""

    def __init__(self, policy: SandboxPolicy, *, is_joinable: bool = True) -> None:
        self._is_joinable = is_joinable
        # "none" and "open" have no proxy. If one is asked all the same, it allows nothing.
        self.set_entries(policy.network if isinstance(policy.network, tuple) else ())
        self._secrets = policy.secrets
        self._hosts_by_secret = {
            name: [parse_destination(entry) for entry in secret.hosts] for name, secret in policy.secrets.items()
        }
        self._plain_gateways = _plain_gateways(policy)

    def set_entries(self, entries: tuple[str, ...]) -> None:
        self._written_entries = entries
        self._entries = allowing(entries)
        self._denials = Denials(entries)

    def allows(self, target: Target) -> bool:
        return self.lists(target) and not self._denials.deny(target.port, target.host)

    def lists(self, target: Target) -> bool:
        """Whether a plain entry names it. A denial may still take it away."""
        on_port = (entry for entry in self._entries if target.port in entry.ports)
        return any(_matches_host(entry, target.host) for entry in on_port)

    def require(self, target: Target) -> None:
        """Raise `Refusal` unless the target is on the list."""
        if self._denials.deny(target.port, target.host):
            raise Refusal(_DENIED)
        if not self.allows(target):
            raise self._denial("it is not on the allow-list.", target)

    def still_allows(self, target: Target, addresses: Sequence[Address]) -> bool:
        """Whether a connection that was made to one of these addresses would pass both checks now."""
        return self.allows(target) and all(self._may_resolve_to(target, address) for address in addresses)

    def dialable_addresses(self, target: Target, addresses: Sequence[Address]) -> list[Address]:
        """Those of an allowed target's addresses that may be dialled. Refuses if it has only others."""
        dialable = [address for address in addresses if self._may_resolve_to(target, address)]
        if addresses and not dialable:
            first = addresses[0]
            if self._denials.deny(target.port, target.host, first):
                raise Refusal(_DENIED)
            reason = f"it resolves to {first}, which is not a public address."
            raise self._denial(reason, Target(first, target.port))
        return dialable

    def _may_resolve_to(self, target: Target, address: Address) -> bool:
        if self._denials.deny(target.port, target.host, address):
            return False
        if is_public(address):
            return True
        resolved = Target(address, target.port)
        if any(_applies_to(entry, resolved) for entry in self._entries):
            return True
        # `*` matches the name `localhost` too, but only an entry that spells it out opens the
        # host's loopback.
        if target.host == "localhost" and address.is_loopback:
            return any(entry.host == "localhost" and target.port in entry.ports for entry in self._entries)
        return False

    def _denial(self, reason: str, missing: Target) -> Refusal:
        entry = missing.authority(*DEFAULT_PORTS)
        sentences = [reason]
        if missing.port == SSH_PORT:
            sentences.append(f"A push over ssh needs {entry} allowed, and a key lent by `ssh_agent` in the policy.")
        sentences.append(self._remedy(entry))
        return Refusal(" ".join(sentences), entry=entry)

    def _remedy(self, entry: str) -> str:
        if not self._is_joinable:
            return f'It needs "{entry}" in the policy\'s `network`, which the operator can change.'
        if len(self._written_entries) > _MAX_QUOTED_ENTRIES:
            edit = f'"{entry}" added to network in the policy'
        else:
            edit = f"this line in the policy: network = {json.dumps([*self._written_entries, entry])}"
        return (
            f"The operator can allow it now with `sandbox allow {shlex.quote(entry)}`, "
            f"and from the start with --allow-host {entry} or with {edit}"
        )

    def secrets_for(self, target: Target) -> list[str]:
        """The names of the secrets that go to this target. It may still be denied."""
        names = []
        for name, hosts in self._hosts_by_secret.items():
            if any(_applies_to(entry, target) for entry in hosts):
                names.append(name)
        return names

    def https_secrets_for(self, target: Target) -> list[str]:
        """Those for which the proxy ends the client's TLS."""
        return [name for name in self.secrets_for(target) if self._secrets[name].https]

    def http_secrets_for(self, target: Target) -> list[str]:
        """Those that are added only when the client asks for http://."""
        return [name for name in self.secrets_for(target) if not self._secrets[name].https]

    def is_plain_gateway(self, target: Target) -> bool:
        """Whether the operator gave this target as an http:// address on loopback.

        It is the only kind of target that gets a secret without TLS.
        """
        return target in self._plain_gateways

    def targets_with_http_secrets(self) -> list[Target]:
        """The allowed targets of `http_secrets_for`, as far as the policy spells their names out."""
        hosts = {_name_or_first_address(entry) for entry in [*self._entries, *self._secret_hosts()]}
        # A request for port 80 that gets a secret goes to port 443.
        ports = {port for entry in self._entries for port in entry.ports} - {HTTP_PORT}
        targets = []
        for host in hosts:
            if "*" in str(host):
                continue
            for port in ports:
                target = Target(host, port)
                if self.http_secrets_for(target) and self.allows(target):
                    targets.append(target)
        return sorted(targets, key=str)

    def by_name(self) -> list[tuple[str, tuple[int, ...]]]:
        """The names, wildcards and loopback addresses that a program may dial, with their ports.

        The supervisor listens for these inside, for programs that know of no proxy.
        """
        direct: list[tuple[str, tuple[int, ...]]] = []
        for host, ports in self._entries:
            if isinstance(host, str):
                direct.append((host, ports))
            elif host.num_addresses == 1 and host.is_loopback:
                direct.append((str(host.network_address), ports))
            elif ports != DEFAULT_PORTS:
                # A range without a port is only there to let names resolve into it, so it must
                # not take ports 80 and 443 from the sandbox's own servers.
                direct += [(str(address), ports) for address in LOOPBACK if address in host]

        # `localhost` and 127.0.0.1 are one listener inside, which goes to whichever comes first.
        # That must be the one with a secret, or the secret would never be sent.
        has_secret = {str(_name_or_first_address(entry)) for entry in self._secret_hosts()}
        with_secret = [(host, ports) for host, ports in direct if host in has_secret]
        without_secret = [(host, ports) for host, ports in direct if host not in has_secret]
        return with_secret + without_secret

    def _secret_hosts(self) -> list[Destination]:
        return [entry for hosts in self._hosts_by_secret.values() for entry in hosts]


def proxy_environment(policy: SandboxPolicy, port: int) -> dict[str, str]:
    """The variables that point a sandbox's programs at the proxy on its loopback."""
    url = f"http://127.0.0.1:{port}"
    lower_case = {
        "http_proxy": url,
        "https_proxy": url,
        "all_proxy": url,
        # Loopback means the sandbox. The supervisor opens the host's allowed ports there.
        "no_proxy": "localhost,127.0.0.1,::1,0.0.0.0",
    }
    upper_case = {name.upper(): value for name, value in lower_case.items()}
    return {**lower_case, **upper_case, "NODE_USE_ENV_PROXY": "1", **_git_url_rewrites(policy)}


def _git_url_rewrites(policy: SandboxPolicy) -> dict[str, str]:
    """Make git ask for http://, since a secret is added only to requests that the proxy can read."""
    # The policy may configure git by these variables too. Ours are numbered after its own.
    policys_count = policy.env.get("GIT_CONFIG_COUNT", "")
    first_index = int(policys_count) if policys_count.isdecimal() else 0
    variables = {}
    for index, target in enumerate(NetworkRules(policy).targets_with_http_secrets(), first_index):
        authority = target.authority(HTTPS_PORT)
        variables[f"GIT_CONFIG_KEY_{index}"] = f"url.http://{authority}/.insteadOf"
        variables[f"GIT_CONFIG_VALUE_{index}"] = f"https://{authority}/"
        variables["GIT_CONFIG_COUNT"] = str(index + 1)
    return variables
