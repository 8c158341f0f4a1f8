"""The values of a policy's secrets, read from the host's environment."""

import re
from collections.abc import Mapping

from .._base.errors import PolicyError
from .._policy.destinations import DEFAULT_PORTS, parse_destination
from .._policy.model import SandboxPolicy

MAX_SECRET_CHARACTERS = 64 << 10  # a private key with its certificates is a tenth of this


def placeholder(name: str) -> str:
    """The same at every start, since an agent remembers which key its user has approved."""
    return f"sandbox-placeholder-for-{name.lower()}-key"


def settled(policy: SandboxPolicy, environ: Mapping[str, str]) -> SandboxPolicy:
    """The policy without the optional secrets that are unset, and with the addresses that the host's variables name."""
    secrets, env, network = {}, dict(policy.env), policy.network
    for name, secret in policy.secrets.items():
        is_set = bool(environ.get(secret.from_env, "").strip())
        if secret.url_from_env and (url := environ.get(secret.url_from_env, "").strip()):
            entry = _destination(secret.url_from_env, url, needs_tls=is_set)
            env.setdefault(secret.url_from_env, url)
            network = tuple(dict.fromkeys((*network, entry)))
            secret = secret.model_copy(update={"hosts": (entry,)})
        if is_set or not secret.optional:
            secrets[name] = secret
    return policy.model_copy(update={"secrets": secrets, "env": env, "network": network})


def _destination(variable: str, url: str, *, needs_tls: bool) -> str:
    if gateway := plain_gateway(url):
        return gateway
    address = _scheme_and_host(url)
    if address is None or (needs_tls and address[0] != "https"):
        raise PolicyError(
            f"{variable} must be an https:// address, or an http:// one on this machine's loopback, with no password "
            "or query, since a secret is sent there. Correct it, or unset it."
        )
    return address[1]


def plain_gateway(url: str) -> str | None:
    """The allow-list entry for an http:// address on loopback, where a secret crosses no network and needs no TLS."""
    address = _scheme_and_host(url)
    if address is None or address[0] != "http":
        return None
    entry = address[1]
    host, ports = parse_destination(entry)
    if not (host == "localhost" if isinstance(host, str) else host.is_loopback):
        return None
    return f"{entry}:80" if ports == DEFAULT_PORTS else entry


def _scheme_and_host(url: str) -> tuple[str, str] | None:
    found = re.fullmatch(r"(https?)://([^/?#@*]+)(/[^?#]*)?", url)
    if found is None:
        return None
    try:
        parse_destination(found[2])
    except ValueError:
        return None
    return found[1], found[2]


def load_secrets(policy: SandboxPolicy, environ: Mapping[str, str]) -> dict[str, str]:
    """Each secret's name and value. No error quotes a value."""
    values = {}
    for name, secret in policy.secrets.items():
        value = environ.get(secret.from_env, "")
        if secret.hosts:
            value = value.strip()  # a token read from a file brings its line ending along
        if fault := _fault(value, in_header=bool(secret.hosts)):
            raise PolicyError(f"secrets.{name} comes from the variable {secret.from_env}, which {fault}.")
        values[name] = value
    return values


def held_by_commands(policy: SandboxPolicy, values: Mapping[str, str]) -> dict[str, str]:
    return {name: values[name] for name, secret in policy.secrets.items() if not (secret.hosts or secret.tools_only)}


def _fault(value: str, *, in_header: bool) -> str | None:
    if not value.strip():
        return "is unset or empty; export it, or remove the secret from the policy"
    if len(value) > MAX_SECRET_CHARACTERS:
        return f"is longer than {MAX_SECRET_CHARACTERS:,} characters; check that it holds only the secret"
    if re.search("[\0\ud800-\udfff]", value):
        return "is not UTF-8 text; store it in base64"
    if in_header and not (value.isascii() and value.isprintable()):
        return "cannot go in an HTTP header; set it to one line of printable ASCII"
    return None
