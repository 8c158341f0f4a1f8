"""The variables and the git configuration that commands start with."""

import os
import re
from collections.abc import Iterable, Mapping

from .._policy.model import SandboxPolicy

# The host's values for these name places that do not exist in a container.
_HOST_ONLY = {"PATH", "HOME", "TMPDIR", "USER", "LOGNAME", "SHELL", "HOSTNAME"}
_NEVER = {"BASH_ENV", "ENV", "PWD", "OLDPWD"}


def command_environment(
    policy: SandboxPolicy, own: Mapping[bytes, bytes], added: Mapping[str, str], *, container: bool
) -> dict[bytes, bytes]:
    """From the weakest: the host's, the backend's `own`, the policy's, the guardrails' `added`."""
    withheld = _NEVER | {secret.from_env for secret in policy.secrets.values()} | (_HOST_ONLY if container else set())
    names = os.environ if policy.inherit_env else policy.env_allowlist
    host = {name: os.environ[name] for name in names if name in os.environ and name not in withheld}
    return encode_variables(host) | dict(own) | encode_variables({**policy.env, **added})


def encode_variables(variables: Mapping[str, str]) -> dict[bytes, bytes]:
    return {os.fsencode(name): os.fsencode(value) for name, value in variables.items()}


def home_files(home: str, hidden: Iterable[str]) -> dict[str, str]:
    """The weakest level of git's configuration, so that a repository's or the environment's identity wins."""
    return {
        f"{home}/.gitconfig": "[user]\n\tname = Sandbox\n\temail = sandbox@localhost\n[safe]\n\tdirectory = *\n"
        "[core]\n\texcludesFile = ~/.gitignore\n",
        # `git add -A` would stop at a masked file.
        f"{home}/.gitignore": "".join("/" + re.sub(r"([\[*?\\ ])", r"\\\1", path) + "\n" for path in hidden),
    }
