"""The variables and the git configuration that commands start with."""

import os
import re
from collections.abc import Mapping

from .._base.places import is_within
from .._git import config
from .._git.config import Setting
from .._git.disk import Disk
from .._git.layout import Layout
from .._git.program import Git, GitError, find_git
from .._policy.model import SandboxPolicy
from .plan import Plan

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
_IDENTITY = ("user.name", "user.email", "init.defaultbranch", "pull.rebase", "pull.ff", "push.default")
_MAX_USERS_FILE = 1 << 20


def command_environment(
    policy: SandboxPolicy, own: Mapping[bytes, bytes], added: Mapping[str, str], *, container: bool
) -> dict[bytes, bytes]:
    """From the weakest: the host's, the backend's `own`, the policy's, the guardrails' `added`."""
    withheld = _NEVER | {secret.from_env for secret in policy.secrets.values()} | (_HOST_ONLY if container else set())
    names = os.environ if policy.inherit_env else policy.env_allowlist
    host = {name: os.environ[name] for name in names if name in os.environ and name not in withheld}
    return encode_variables(host) | dict(own) | encode_variables({**policy.env, **added})


def hosts_locale(policy: SandboxPolicy, environment: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
    """The locale's variables that come from the host. What the policy sets is meant as it stands."""
    chosen = encode_variables(policy.env)
    names = (name for name in environment if name == b"LANG" or name.startswith(b"LC_"))
    return {name: environment[name] for name in names if name not in chosen}


def git_variables(plan: Plan) -> dict[str, str]:
    """A granted repository above the workspace is on another mount, where git would not look."""
    tops = (os.path.dirname(mount.path) for mount in plan.mounts if mount.path.endswith("/.git"))
    is_above = any(is_within(os.path.dirname(plan.workspace), top) for top in tops)
    return {"GIT_DISCOVERY_ACROSS_FILESYSTEM": "1"} if is_above else {}


def encode_variables(variables: Mapping[str, str]) -> dict[bytes, bytes]:
    return {os.fsencode(name): os.fsencode(value) for name, value in variables.items()}


def host_zone() -> tuple[str, str] | None:
    """The host's time zone by name and as a POSIX rule, unless it is UTC. Blocks."""
    name = os.environ.get("TZ", "").lstrip(":") or os.path.realpath("/etc/localtime").partition("/zoneinfo/")[2]
    rule = (Disk().read(f"/usr/share/zoneinfo/{name}") or b"").rstrip(b"\n").rpartition(b"\n")[2]
    return (name, rule.decode()) if rule.isascii() and rule not in (b"", b"UTC0") else None


def granted_links(plan: Plan) -> dict[str, str]:
    """What is granted under the user's home appears under the sandbox's, by the path from it."""
    home, filesystem = os.path.expanduser("~"), plan.policy.filesystem
    given = (os.path.abspath(os.path.expanduser(path)) for path in (*filesystem.readable, *filesystem.writable))
    return {os.path.relpath(path, home): os.path.realpath(path) for path in given if path.startswith(f"{home}/")}


def git_system_file() -> bytes:
    return config.render([*_GIT_SETTINGS[:3], Setting("include", None, "path", "/etc/gitconfig")])


def git_files(plan: Plan) -> dict[str, str]:
    """The weakest level of git's configuration, so that a repository's or the environment's identity wins. Blocks."""
    layout = Layout()
    repository = layout.around(plan.workspace)
    users = layout.configuration(git_directory=repository.git_directory if repository else "")
    if repository and any(each.section == "includeif" for each in users.possible):
        users.settings = _as_git_reads_them(repository.git_directory, plan) or users.settings
    paths = (layout.user_file(users, name) for name in ("ignore", "attributes"))
    contents = (layout.disk.read(path, _MAX_USERS_FILE) if plan.is_users_own(path) else None for path in paths)
    ignores, attributes = (os.fsdecode(each) + "\n" if each else "" for each in contents)
    # `git add -A` would stop at a masked file.
    masked = (os.path.relpath(mount.path, plan.workspace) for mount in plan.mounts if mount.kind.startswith("masked"))
    ignores += "".join("/" + re.sub(r"([\[*?\\ ])", r"\\\1", path) + "\n" for path in masked)
    inherited = _IDENTITY if plan.policy.inherit_settings else ()
    settings = [*_GIT_SETTINGS, *(each for each in users.settings if _shapes_commits(each) or each.kind in inherited)]
    return {".gitconfig": os.fsdecode(config.render(settings)), ".gitignore": ignores, ".gitattributes": attributes}


def _as_git_reads_them(git_directory: str, plan: Plan) -> list[Setting] | None:
    """The user's settings in this repository. A condition may be on a branch or a remote, which only git works out."""
    if (program := find_git(plan.changeable)) is None:
        return None
    names = ("HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM")
    variables = {name: os.environ[name] for name in names if name in os.environ}
    variables["GIT_CONFIG_NOSYSTEM"] = os.environ.get("GIT_CONFIG_NOSYSTEM", "0")
    try:
        listing = Git(program, git_directory).read("config", "--list", "--show-scope", "-z", env=variables)
    except GitError:
        return None
    fields = os.fsdecode(listing).split("\0")
    rows = zip(fields[::2], fields[1::2], strict=False)
    return [config.from_listing(row) for scope, row in rows if scope in ("system", "global")]


def _shapes_commits(setting: Setting) -> bool:
    """A filter's command line could hold a token, so only plain words pass. A required one then fails, as it should."""
    if setting.section == "filter":
        return bool(_PLAIN_FILTER.fullmatch(setting.value or ""))
    return setting.kind in ("core.autocrlf", "core.eol")
