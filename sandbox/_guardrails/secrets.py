"""The values of a policy's secrets, read from the host's environment."""

import re
from collections.abc import Mapping

from .._base.errors import PolicyError
from .._policy.model import SandboxPolicy

MAX_SECRET_CHARACTERS = 64 << 10  # a private key with its certificates is a tenth of this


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
