"""The variables and the git configuration that commands start with."""

import os
import re
from collections.abc import Mapping

from .._base.places import is_within
from .._git import config
from .._git.config import Setting
from .._git.disk import Disk
from .._git.layout import Configuration, Layout
from .._git.program import Git, GitError, find_git
from .._policy.model import SandboxPolicy
from .plan import Plan

# The host's values for these name places that do not exist in a container.
_HOST_ONLY = {"PATH", "HOME", "TMPDIR", "USER", "LOGNAME", "SHELL", "HOSTNAME"}
# The first two would run a start-up file before each command. The others describe the host's own shell.
_NEVER_PASSED = {"BASH_ENV", "ENV", "PWD", "OLDPWD"}

_GIT_DEFAULTS = (
    Setting("user", None, "name", "Sandbox"),
    Setting("user", None, "email", "sandbox@localhost"),
    Setting("safe", None, "directory", "*"),
)
_GIT_FILES_IN_HOME = (
    Setting("core", None, "excludesfile", "~/.gitignore"),
    Setting("core", None, "attributesfile", "~/.gitattributes"),
)
# These of the user's settings pass with `inherit_settings`. Any other could hold a token or name a program.
_INHERITED_GIT_SETTINGS = ("user.name", "user.email", "init.defaultbranch", "pull.rebase", "pull.ff", "push.default")
# Nothing, or a program followed only by known subcommands, switches without values, and the file's name.
_PLAIN_FILTER = re.compile(r"|[\w./~+-]+( (clean|smudge|filter-process|filter|lfs|--|--skip|--stdin|%f))*")
_MAX_USERS_FILE = 1 << 20  # The user's ignore and attributes files travel in the supervisor's settings.


def command_environment(
    policy: SandboxPolicy, own: Mapping[bytes, bytes], added: Mapping[str, str], *, container: bool
) -> dict[bytes, bytes]:
    """Each source overrides those before it: the host, the backend's `own`, the policy, the guardrails' `added`."""
    # A secret's variable is withheld even if the policy passes the whole environment.
    withheld = _NEVER_PASSED | {secret.from_env for secret in policy.secrets.values()}
    if container:
        withheld |= _HOST_ONLY
    names = os.environ if policy.inherit_env else policy.env_allowlist
    host = {name: os.environ[name] for name in names if name in os.environ and name not in withheld}
    return encode_variables(host) | dict(own) | encode_variables({**policy.env, **added})


def hosts_locale(policy: SandboxPolicy, environment: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
    """The locale's variables that come from the host. What the policy sets is meant as it stands."""
    set_by_policy = encode_variables(policy.env)
    names = (name for name in environment if name == b"LANG" or name.startswith(b"LC_"))
    return {name: environment[name] for name in names if name not in set_by_policy}


def git_variables(plan: Plan) -> dict[str, str]:
    """A granted repository above the workspace is on another mount, where git would not look by itself."""
    above_workspace = os.path.dirname(plan.workspace)
    for mount in plan.mounts:
        if mount.path.endswith("/.git") and is_within(above_workspace, os.path.dirname(mount.path)):
            return {"GIT_DISCOVERY_ACROSS_FILESYSTEM": "1"}
    return {}


def encode_variables(variables: Mapping[str, str]) -> dict[bytes, bytes]:
    return {os.fsencode(name): os.fsencode(value) for name, value in variables.items()}


def host_zone() -> tuple[str, str] | None:
    """The host's time zone by name and as a POSIX rule, unless it is UTC or unknown. It blocks."""
    name = os.environ.get("TZ", "").lstrip(":")
    if not name:
        _, _, name = os.path.realpath("/etc/localtime").partition("/zoneinfo/")
    zone_file = Disk().read(f"/usr/share/zoneinfo/{name}") or b""
    _, _, rule = zone_file.rstrip(b"\n").rpartition(b"\n")  # The rule is its last line; see tzfile(5).
    if not rule.isascii() or rule in (b"", b"UTC0"):
        return None
    return name, rule.decode()


def granted_links(plan: Plan) -> dict[str, str]:
    """Links for the sandbox's home, so that a granted `~/x` is `~/x` inside too. Each maps to its target."""
    home = os.path.expanduser("~")
    filesystem = plan.policy.filesystem
    links = {}
    for entry in (*filesystem.readable, *filesystem.writable):
        path = os.path.abspath(os.path.expanduser(entry))
        if path.startswith(f"{home}/"):
            links[os.path.relpath(path, home)] = os.path.realpath(path)
    return links


def git_system_file() -> bytes:
    """For a container that keeps the image's home. The image's own settings come later, and so win."""
    return config.render([*_GIT_DEFAULTS, Setting("include", None, "path", "/etc/gitconfig")])


def users_git_configuration(plan: Plan) -> Configuration:
    """The system's and the user's settings, as they apply in the workspace. It blocks."""
    layout = Layout()
    repository = layout.around(plan.workspace)
    users = layout.configuration(git_directory=repository.git_directory if repository else "")
    if repository and any(each.section == "includeif" for each in users.possible):
        users.settings = _as_git_reads_them(repository.git_directory, plan) or users.settings
    return users


def git_files(plan: Plan, users: Configuration) -> dict[str, str]:
    """git's files for the sandbox's home, by name. It blocks.

    They are git's global level, so that a repository's or the environment's identity wins.
    """
    layout = Layout()

    def read_users_file(name: str) -> str:
        path = layout.user_file(users, name)
        # If a command could have made this a link, it could have any file of the host copied in.
        if not plan.is_trusted_path(path):
            return ""
        content = layout.disk.read(path, _MAX_USERS_FILE)
        return os.fsdecode(content) + "\n" if content else ""

    settings = [*_GIT_DEFAULTS, *_GIT_FILES_IN_HOME]
    for setting in users.settings:
        is_inherited = plan.policy.inherit_settings and setting.kind in _INHERITED_GIT_SETTINGS
        if is_inherited or _decides_committed_content(setting):
            settings.append(setting)
    masked = [mount.path for mount in plan.mounts if mount.kind.startswith("masked")]
    return {
        ".gitconfig": os.fsdecode(config.render(settings)),
        ".gitignore": read_users_file("ignore") + ignore_lines(masked, plan.workspace),
        ".gitattributes": read_users_file("attributes"),
    }


def ignore_lines(masked_paths: list[str], workspace: str) -> str:
    """gitignore patterns for exactly these paths. Without them, `git add -A` would stop at a masked file."""
    lines = []
    for path in masked_paths:
        escaped = re.sub(r"([\[*?\\ ])", r"\\\1", os.path.relpath(path, workspace))
        lines.append(f"/{escaped}\n")
    return "".join(lines)


def _as_git_reads_them(git_directory: str, plan: Plan) -> list[Setting] | None:
    """The user's settings in this repository, or None if git cannot say.

    The condition of an `includeIf` may be on a branch or a remote, which only git works out.
    """
    program = find_git(plan.changeable)
    if program is None:
        return None
    names = ("HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM")
    variables = {name: os.environ[name] for name in names if name in os.environ}
    variables["GIT_CONFIG_NOSYSTEM"] = os.environ.get("GIT_CONFIG_NOSYSTEM", "0")
    try:
        listing = Git(program, git_directory).read("config", "--list", "--show-scope", "-z", env=variables)
    except GitError:
        return None
    # Scopes and entries alternate.
    fields = os.fsdecode(listing).split("\0")
    rows = zip(fields[::2], fields[1::2], strict=False)
    return [config.from_listing(entry) for scope, entry in rows if scope in ("system", "global")]


def _decides_committed_content(setting: Setting) -> bool:
    """Such settings always pass, so that a commit made inside stores what one made outside would."""
    if setting.section == "filter":
        # A filter's command line could hold a token, so only plain words pass. A required filter that is
        # left out makes git fail, as it should.
        return bool(_PLAIN_FILTER.fullmatch(setting.value or ""))
    return setting.kind in ("core.autocrlf", "core.eol")
