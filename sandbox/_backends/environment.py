"""The variables and the git configuration that commands start with."""

import os
import re
from collections.abc import Mapping

from .._base.places import is_within
from .._git import config
from .._git.config import Setting
from .._git.layout import Configuration, Layout
from .._policy.model import SandboxPolicy
from .plan import Plan, crosses_link_in

# The host's values for these name places that do not exist in a container.
_HOST_ONLY = {"PATH", "HOME", "TMPDIR", "USER", "LOGNAME", "SHELL", "HOSTNAME"}
_NEVER = {"BASH_ENV", "ENV", "PWD", "OLDPWD"}
_GIT_SETTINGS = (
    Setting("user", None, "name", "Sandbox"),
    Setting("user", None, "email", "sandbox@localhost"),
    Setting("safe", None, "directory", "*"),
    Setting("core", None, "excludesfile", "~/.gitignore"),
    Setting("core", None, "attributesfile", "~/.gitattributes"),
)
# A program, and then only subcommands, switches without values, and the file's name.
_PLAIN_FILTER = re.compile(r"|[\w./~+-]+( (clean|smudge|filter-process|filter|lfs|--|--skip|--stdin|%f))*")
_MAX_USERS_FILE = 1 << 20


def command_environment(
    policy: SandboxPolicy, own: Mapping[bytes, bytes], added: Mapping[str, str], *, container: bool
) -> dict[bytes, bytes]:
    """From the weakest: the host's, the backend's `own`, the policy's, the guardrails' `added`."""
    withheld = _NEVER | {secret.from_env for secret in policy.secrets.values()} | (_HOST_ONLY if container else set())
    names = os.environ if policy.inherit_env else policy.env_allowlist
    host = {name: os.environ[name] for name in names if name in os.environ and name not in withheld}
    return encode_variables(host) | dict(own) | encode_variables({**policy.env, **added})


def git_variables(plan: Plan) -> dict[str, str]:
    """A granted repository above the workspace is on another mount, where git would not look."""
    tops = (os.path.dirname(mount.path) for mount in plan.mounts if mount.path.endswith("/.git"))
    is_above = any(is_within(os.path.dirname(plan.workspace), top) for top in tops)
    return {"GIT_DISCOVERY_ACROSS_FILESYSTEM": "1"} if is_above else {}


def encode_variables(variables: Mapping[str, str]) -> dict[bytes, bytes]:
    return {os.fsencode(name): os.fsencode(value) for name, value in variables.items()}


def home_files(home: str, plan: Plan) -> dict[str, str]:
    """The weakest level of git's configuration, so that a repository's or the environment's identity wins. Blocks."""
    layout = Layout()
    repository = layout.around(plan.workspace)
    users = layout.configuration(git_directory=repository.git_directory if repository else "")
    ignores, attributes = (_users_file(layout, users, name, plan) for name in ("ignore", "attributes"))
    # `git add -A` would stop at a masked file.
    masked = (os.path.relpath(mount.path, plan.workspace) for mount in plan.mounts if mount.kind.startswith("masked"))
    ignores += "".join("/" + re.sub(r"([\[*?\\ ])", r"\\\1", path) + "\n" for path in masked)
    settings = [*_GIT_SETTINGS, *filter(_shapes_commits, users.settings)]
    return {
        f"{home}/.gitconfig": os.fsdecode(config.render(settings)),
        f"{home}/.gitignore": ignores,
        f"{home}/.gitattributes": attributes,
    }


def _users_file(layout: Layout, users: Configuration, name: str, plan: Plan) -> str:
    path = layout.user_file(users, name)
    # Where commands write, they could make it a link to any file.
    changeable = [plan.workspace, *(mount.path for mount in plan.mounts if mount.kind == "writable")]
    if not os.path.isabs(path) or crosses_link_in(path, changeable) or is_within(path, plan.workspace):
        return ""
    return os.fsdecode(layout.disk.read(path, _MAX_USERS_FILE) or b"") + "\n"


def _shapes_commits(setting: Setting) -> bool:
    """A filter's command line could hold a token, so only plain words pass. A required one then fails, as it should."""
    if setting.section == "filter":
        return bool(_PLAIN_FILTER.fullmatch(setting.value or ""))
    return setting.kind in ("core.autocrlf", "core.eol")
