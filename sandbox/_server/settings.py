"""What the operator decides: the policies on offer, the limits, and where workspaces live."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

import platformdirs
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, ValidationError

from .. import PolicyError, SandboxPolicy
from .._base.places import APPLICATION, is_within, state_root
from .._base.text import suggestion
from .._base.units import Duration, Size
from .problems import Refusal

_DEFAULT_USER = "10001"
# What `--allow` can turn on, and how a refusal names it.
_PERMISSIONS = {
    "root": "root inside a sandbox",
    "public-ports": "ports that need no token",
    "templates": "templates of a tenant's own",
}


class Limits(BaseModel, frozen=True):
    sandboxes: PositiveInt = 200
    tenant_sandboxes: PositiveInt = 20
    paused: PositiveInt = 1000
    tenant_paused: PositiveInt = 100
    calls: PositiveInt = 256
    tenant_calls: PositiveInt = 32
    connections: PositiveInt = 2048
    tenant_connections: PositiveInt = 256
    tenant_snapshots: PositiveInt = 20
    body: Size = 16 << 20
    body_values: PositiveInt = 20_000
    upload: Size = 256 << 20
    unpacked: Size = 1 << 30
    archive_entries: PositiveInt = 200_000
    workspace: Size = 4 << 30
    cpus: PositiveFloat | None = None  # the most that one sandbox may ask for; by default its policy's
    memory: Size | None = None
    idle: Duration = 600.0
    lifetime: Duration = 86400.0
    paused_lifetime: Duration = 30 * 86400.0
    frozen: Duration = 3600.0
    linger: Duration = 300.0
    stall: Duration = 60.0
    drain: Duration = 25.0
    check_every: Duration = 5.0
    lease: Annotated[Duration, Field(ge=1)] = 6.0


@dataclass(frozen=True)
class Settings:
    policies: dict[str, SandboxPolicy]  # the first is the default
    limits: Limits
    workspaces: Path
    owner: tuple[int, int] | None  # to whom root gives each workspace
    origins: frozenset[str]  # of the web pages that may use MCP
    pools: dict[str, int]  # how many sandboxes of a policy wait, started
    port_domain: str | None  # below which browsers reach the ports of sandboxes
    key_file: Path | None = None  # for the tenants' variables, if the operator supplies the key
    allowed: frozenset[str] = frozenset()  # what the operator has turned on by name
    read_policies: Callable[[], dict[str, SandboxPolicy]] = dict  # afresh from their files; it blocks

    def require(self, permission: str) -> None:
        if permission not in self.allowed:
            raise not_allowed(permission)


def not_allowed(permission: str) -> Refusal:
    problem = f"This server does not allow {_PERMISSIONS[permission]}. Its operator can pass --allow {permission}."
    return Refusal(403, "not_allowed", problem)


def parse_limits(entries: Iterable[str]) -> Limits:
    given = {}
    for entry in entries:
        name, _, value = entry.partition("=")
        if (name := name.strip().lower().replace("-", "_")) not in Limits.model_fields:
            raise PolicyError(f"--limit: there is no limit {name!r}; {suggestion(name, list(Limits.model_fields))}")
        given[name] = value
    try:
        return Limits.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        problem = first["msg"].removeprefix("Value error, ")
        raise PolicyError(f"--limit {first['loc'][0]}: {problem}. Write NAME=VALUE.") from None


def load_settings(
    policies: Sequence[str],
    limits: Iterable[str],
    workspaces: Path | None,
    user: str | None,
    image: str | None,
    allow_uncontained: bool,
    origins: Iterable[str] = (),
    pools: Iterable[str] = (),
    port_domain: str | None = None,
    key_file: Path | None = None,
    allow: Iterable[str] = (),
) -> Settings:
    owner = owner_of_workspaces(user)
    directory = workspaces_directory(workspaces)
    read_policies = partial(_read_policies, policies, image, allow_uncontained, directory, key_file)
    offered = read_policies()
    sizes = dict(_pool(entry, list(offered)) for entry in pools)
    return Settings(
        policies=offered,
        limits=parse_limits(limits),
        workspaces=directory,
        owner=owner,
        origins=frozenset(map(_origin, origins)),
        pools=sizes,
        port_domain=_domain(port_domain),
        key_file=key_file,
        allowed=frozenset(map(_permission, allow)),
        read_policies=read_policies,
    )


def _read_policies(
    policies: Sequence[str], image: str | None, allow_uncontained: bool, directory: Path, key_file: Path | None
) -> dict[str, SandboxPolicy]:
    offered: dict[str, SandboxPolicy] = {}
    for entry in policies:
        name, source = entry.split("=", 1) if "=" in entry else (Path(entry).stem, entry)
        if name in offered or not re.fullmatch(r"[\w.-]{1,64}", name, re.ASCII):
            raise PolicyError(f"--policy {entry}: give each a name of its own, as in --policy NAME=FILE_OR_PRESET.")
        policy = _without_personal_things(SandboxPolicy.find(source))
        if image and not (policy.container.image or policy.container.dockerfile) and policy.backend != "local":
            policy = policy.replace(container={"image": image})
        if policy.container.compose:
            raise PolicyError(f"The policy {name!r} has container.compose, which a server does not run. Name an image.")
        if policy.ssh_agent:  # No flag lifts this.
            raise PolicyError(f"The policy {name!r} would lend your ssh keys to every tenant. Remove ssh_agent.")
        if policy.kubernetes.own_claim:
            raise PolicyError(f"The policy {name!r} names one claim for all. Set kubernetes.own_claim_size instead.")
        offered[name] = policy if allow_uncontained else _contained(name, policy, directory, key_file)
    return offered


def _permission(given: str) -> str:
    name = given.strip().lower().replace("_", "-")
    if name not in _PERMISSIONS:
        raise PolicyError(f"--allow {given}: there is no such thing to allow; {suggestion(name, list(_PERMISSIONS))}")
    return name


def _pool(entry: str, offered: list[str]) -> tuple[str, int]:
    name, _, size = entry.rpartition("=")
    if not re.fullmatch(r"[0-9]{1,3}", size):
        raise PolicyError(f"--pool {entry}: write a size of up to 999, as in --pool 4 or --pool NAME=4.")
    if name and name not in offered:
        raise PolicyError(f"--pool {entry}: no policy has that name; {suggestion(name, offered)}")
    return name or offered[0], int(size)


def _domain(given: str | None) -> str | None:
    if given and not re.fullmatch(r"[a-z0-9-]+(\.[a-z0-9-]+)*(:[0-9]{1,5})?", given.lower()):
        raise PolicyError(f"--port-domain {given}: write a domain and perhaps a port, as in ports.example.com.")
    return given.lower() if given else None


def _origin(given: str) -> str:
    origin = given.lower().removesuffix("/")
    if not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
        raise PolicyError(f"--allow-origin {given}: write a scheme and a host, as in https://app.example.com.")
    return origin


def _without_personal_things(policy: SandboxPolicy) -> SandboxPolicy:
    """An agent's preset takes the login and the set-up that it finds. The operator's own must not go to tenants."""
    if "setup" in policy.filesystem.model_dump(exclude_defaults=True):
        policy = policy.replace(filesystem={"setup": {"from_host": False}})
    no_source = {"from_file": "", "from_command": (), "lifetime": None}
    secrets = {
        name: secret.model_copy(update=no_source) if secret.optional and secret.has_source else secret
        for name, secret in policy.secrets.items()
    }
    return policy.model_copy(update={"secrets": secrets})


def _contained(name: str, policy: SandboxPolicy, workspaces: Path, key_file: Path | None) -> SandboxPolicy:
    def refuse(problem: str, remedy: str) -> PolicyError:
        return PolicyError(f"The policy {name!r} {problem}. {remedy}, or pass --allow-uncontained.")

    if policy.backend == "local":
        raise refuse("runs commands outside a container", 'Set backend = "docker" or "kubernetes"')
    if policy.container.user is not None and not policy.container.machine:  # `machines.py` judges a machine's user.
        raise refuse("sets container.user", "Remove it, so that commands run as the workspace's owner (--user)")
    for path in (*policy.filesystem.readable, *policy.filesystem.writable):
        granted = os.path.realpath(os.path.expanduser(path))
        if any(is_within(granted, own) or is_within(own, granted) for own in (str(workspaces), str(state_root()))):
            raise refuse(f"grants {path}, which would show one tenant another's files", "Remove it")
        if key_file and is_within(os.path.realpath(key_file), granted):
            raise refuse(f"grants {path}, which holds the server's key", "Move the key")
    return policy.replace(backend="docker") if policy.backend == "auto" else policy


def owner_of_workspaces(user: str | None) -> tuple[int, int] | None:
    if os.geteuid() != 0:
        if user is not None:
            raise PolicyError("Only root can give workspaces to another user. Leave out --user.")
        return None
    found = re.fullmatch(r"([1-9][0-9]{0,8})(?::([1-9][0-9]{0,8}))?", user or _DEFAULT_USER)
    if not found:
        raise PolicyError(f"--user {user}: write UID or UID:GID, as numbers other than 0.")
    return int(found[1]), int(found[2] or found[1])


def workspaces_directory(given: Path | None) -> Path:
    # A workspace has the same path in its container, where a user other than root could not pass /root.
    base = Path("/var/lib", APPLICATION) if os.geteuid() == 0 else platformdirs.user_data_path(APPLICATION)
    directory = (given or base / "workspaces").expanduser().resolve()
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not os.access(directory, os.W_OK | os.X_OK):
            raise PermissionError(0, "it is not writable")
    except OSError as error:
        raise PolicyError(f"Cannot keep workspaces in {directory}: {error.strerror}. Set --workspaces.") from None
    return directory
