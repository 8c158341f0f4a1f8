"""The values of a policy's secrets, read from the host's environment. No error quotes a value.

Those from a file or a command are added later, by `renewal.py`. Nothing here blocks.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from .._base.errors import PolicyError
from .._policy.destinations import DEFAULT_PORTS, parse_destination
from .._policy.model import SandboxPolicy
from .._policy.network import Secret, why_unusable
from .redaction import ChangingSecrets


def placeholder(name: str) -> str:
    """What commands see in place of an `https` secret.

    It is the same at every start, since an agent remembers which key its user has approved.
    """
    return f"sandbox-placeholder-for-{name.lower()}-key"


def settled(policy: SandboxPolicy, environ: Mapping[str, str]) -> SandboxPolicy:
    """The policy as the host's environment completes it.

    Optional secrets that are unset are dropped. The address in a `url_from_env` variable is
    allowed, is passed to commands, and becomes the secret's only host. A secret keeps its file or
    its command only if no variable beats it.
    """
    secrets = {}
    env = dict(policy.env)
    network = policy.network
    for name, secret in policy.secrets.items():
        has_value = _is_set(secret.from_env, environ)
        if has_value or any(_is_set(variable, environ) for variable in secret.unless_env):
            secret = _without_source(secret)
        url_variable = secret.url_from_env
        if url_variable is not None:
            url = environ.get(url_variable, "").strip()
            if url:
                entry = _entry_for_url(url_variable, url, needs_tls=has_value or not secret.optional)
                env.setdefault(url_variable, url)
                network = tuple(dict.fromkeys((*network, entry)))  # This drops repeated entries.
                secret = secret.model_copy(update={"hosts": (entry,)})
                if not url.startswith("https://") and plain_gateway(url) is None:
                    secret = _without_source(secret)  # Its value would cross the network in the clear.
        if has_value or secret.has_source or not secret.optional:
            secrets[name] = secret
    return policy.model_copy(update={"secrets": secrets, "env": env, "network": network})


def _is_set(variable: str | None, environ: Mapping[str, str]) -> bool:
    return variable is not None and bool(environ.get(variable, "").strip())


def _without_source(secret: Secret) -> Secret:
    if not secret.has_source:
        return secret
    return secret.model_copy(update={"from_file": "", "from_command": (), "lifetime": None})


class _Origin(NamedTuple):
    scheme: str
    authority: str  # This is a valid entry of an allow-list.


def _parse_origin(url: str) -> _Origin | None:
    # Commands get the URL, so it may have no password or query. A `*` would allow many hosts.
    found = re.fullmatch(r"(?P<scheme>https?)://(?P<authority>[^/?#@*]+)(/[^?#]*)?", url)
    if found is None:
        return None
    try:
        parse_destination(found["authority"])
    except ValueError:
        return None
    return _Origin(found["scheme"], found["authority"])


def _entry_for_url(variable: str, url: str, *, needs_tls: bool) -> str:
    gateway = plain_gateway(url)
    if gateway is not None:
        return gateway
    origin = _parse_origin(url)
    if origin is None or (needs_tls and origin.scheme != "https"):
        raise PolicyError(
            f"{variable} must be an https:// address, or an http:// one on this machine's loopback, "
            "with no password or query, since a secret is sent there. Correct it, or unset it."
        )
    return origin.authority


def plain_gateway(url: str) -> str | None:
    """The allow-list entry for an http:// address on loopback, or None for any other address.

    A secret that goes there crosses no network, and so needs no TLS.
    """
    origin = _parse_origin(url)
    if origin is None or origin.scheme != "http":
        return None
    host, ports = parse_destination(origin.authority)
    is_loopback = host == "localhost" if isinstance(host, str) else host.is_loopback
    if not is_loopback:
        return None
    if ports == DEFAULT_PORTS:
        return f"{origin.authority}:80"  # An entry without a port would open 443 too.
    return origin.authority


def load_secrets(policy: SandboxPolicy, environ: Mapping[str, str]) -> Mapping[str, str]:
    """Each secret's value, by its name. If any has a file or a command, these are `ChangingSecrets`."""
    values = {}
    for name, secret in policy.secrets.items():
        if secret.has_source or secret.from_env is None:
            continue
        value = environ.get(secret.from_env, "")
        goes_in_header = bool(secret.hosts)
        if goes_in_header:
            value = value.strip()  # A token that was read from a file brings its line ending along.
        fault = why_unusable(value, goes_in_header=goes_in_header)
        if fault is not None:
            raise PolicyError(f"secrets.{name} comes from the variable {secret.from_env}, which {fault}.")
        values[name] = value
    if any(secret.has_source for secret in policy.secrets.values()):
        return ChangingSecrets(values)
    return values


def secrets_for_commands(policy: SandboxPolicy, values: Mapping[str, str]) -> dict[str, str]:
    """The secrets that commands get as variables. The others are the proxy's, or for custom tools."""
    variables = {}
    for name, secret in policy.secrets.items():
        if not secret.hosts and not secret.tools_only:
            variables[name] = values[name]
    return variables
