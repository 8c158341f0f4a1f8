"""What every backend is given, and what it gives back."""

import os
import socket
import stat
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from .._base.errors import PolicyError
from .._base.places import is_within, state_root
from .._policy.allow_list import AllowList
from .._policy.model import SandboxPolicy
from .._workspace.mounts import Mount, Mounter
from .link import Ending, Link

if TYPE_CHECKING:
    from .._supervisor.main import Settings
    from .pnpm_store import Store
    from .secret_sources import SecretSource

OTHER_FILESYSTEM = "other_filesystem"  # The code of an error: the engine does not see what it was to mount.
DEFAULT_WORKDIR = "/workspace"  # With no host directory, unless the image or the policy names one.
# For local commands: their part of the memory that the machine would have available without them.
MEMORY_SHARE = 7 / 8
_MAX_LINK_DEPTH = 40  # The kernel follows no more either.


class Overlay(Protocol):
    """What a backend needs in order to show a private view that is an overlay."""

    @property
    def namespaces(self) -> tuple[int, ...]: ...
    @property
    def home_fd(self) -> int | None: ...


Found = Literal["new", "stopped", "running"]


class Keep(NamedTuple):
    """The sandbox outlives its owner. See `keeping`."""

    id: str
    linger: float  # How many seconds it runs on with no owner.


class Membership(Protocol):
    """What makes a container one of the services of a Compose file."""

    allow_list: AllowList | None  # All services have the same one.
    obeyed: list[str]  # The host's files that say what the services are.
    targets: dict[str, str]  # Where the service sees each path of the host that it is granted.
    hosts: dict[str, str]  # The addresses of its neighbours, by name.
    own_files: list[str]  # Where the engine keeps the single files of the task that it has copies of.
    has_network: bool  # It has an interface that leads to those.

    def adjust(self, config: dict[str, Any]) -> None:
        """Change the request that creates the container."""

    def complete(self, container_id: str, config: dict[str, Any]) -> None:
        """Between the container's creation and its start. It blocks."""

    def confirm(self) -> None:
        """Between the container's start and that of its first command. It blocks."""


@dataclass(frozen=True)
class Plan:
    """All that a backend needs to know to start a sandbox. Paths are the host's."""

    policy: SandboxPolicy
    workspace: str
    owner: tuple[int, int]  # The workspace's user and group.
    # The workspace, the policy's further paths, and what protects and hides paths inside those; parents first.
    mounts: list[Mount]
    report: Callable[[str], None] = field(default=lambda message: None)  # Shows the progress of a slow start.
    alias: str | None = None  # The workspace's path as it was given, if that goes through a link.
    home: str | None = None  # The persistent home, if there is one.
    in_image: bool = False  # The workspace is the image's own directory, and `owner` means nothing.
    origin: str | None = None  # The directory of which the workspace is a private view.
    overlay: Overlay | None = None
    lends_python: bool = False  # Tools run inside, and need this interpreter, this package and its libraries.
    keep: Keep | None = None
    is_joinable: bool = True  # A server's sandbox is not, and advice must then name no command of the terminal's.
    # What is allowed now, if `policy.network` is a list. Every copy of a plan has the same one.
    allow_list: AllowList | None = None
    # The secrets that come from a file or a command. Every copy of a plan has the same ones.
    secret_sources: "Mapping[str, SecretSource]" = field(default_factory=dict)
    membership: Membership | None = None

    def __post_init__(self) -> None:
        """It blocks if there are sources of secrets to open, and so never for a copy."""
        if self.allow_list is None and isinstance(self.policy.network, tuple):
            object.__setattr__(self, "allow_list", AllowList(self.policy.network))
        if not self.secret_sources and any(secret.has_source for secret in self.policy.secrets.values()):
            self._open_secret_sources()

    def _open_secret_sources(self) -> None:
        """Only the plan knows which paths commands reach. Its policy then has the secrets that there are."""
        from .host_command import Exposure
        from .secret_sources import as_opened, open_sources

        filesystem = self.policy.filesystem
        # The state directory has the persistent homes and the views.
        writable = [*self.changeable, *map(resolve_user_path, filesystem.writable), str(state_root())]
        if not filesystem.confine:
            writable.append("/")
        readable = [*writable, *map(resolve_user_path, filesystem.readable)]
        exposure = Exposure(
            to_reading=lambda path: _place_leading_to(path, readable, writable),
            to_writing=lambda path: _place_leading_to(path, writable, writable),
        )
        sources = open_sources(self.policy, exposure, os.environ)
        object.__setattr__(self, "secret_sources", sources)
        object.__setattr__(self, "policy", as_opened(self.policy, sources))

    def require_secret_files_outside(self, shown: list[str]) -> None:
        """For what a backend shows of the host by itself, such as the directories on PATH. It blocks."""
        if not self.secret_sources:
            return
        from .secret_sources import FileSource, require_unreadable

        places = [os.path.realpath(path) for path in shown]
        for name, source in self.secret_sources.items():
            if isinstance(source, FileSource):
                require_unreadable(name, source.path, lambda path: _place_leading_to(path, places, []))

    def inside(self, path: str) -> str:
        """Where commands see a path of `mounts`."""
        workdir = self.policy.container.workdir
        if workdir and is_within(path, self.workspace):
            return workdir + path.removeprefix(self.workspace)
        for source, target in self.membership.targets.items() if self.membership else ():
            if is_within(path, source):
                return target + path.removeprefix(source)
        return path

    @property
    def changeable(self) -> list[str]:
        """The directories whose content is untrusted, since commands or the repository's authors decide it."""
        directories = [self.workspace]
        if self.origin:
            directories.append(self.origin)
        directories += [mount.path for mount in self.mounts if mount.kind == "writable"]
        return directories

    @property
    def needs_kit(self) -> bool:
        """Whether a container needs this whole package, and not only the supervisor. See `kit`."""
        # Before such a container is saved, the file server searches it for secrets.
        may_save_secrets = self.policy.container.writable_root and bool(self.policy.secrets)
        return self.in_image or self.lends_python or may_save_secrets or self.policy.container.machine

    @property
    def is_whole_machine(self) -> bool:
        """Whether it is a machine that has nothing of the host's mounted, so that root may do as it likes there."""
        return self.in_image and is_machine_without_grants(self.policy)

    def can_write(self, path: str) -> bool:
        return any(is_within(path, directory) for directory in self.changeable)

    def is_trusted_path(self, path: str) -> bool:
        """Whether this lies outside the workspace, and no command could have made a link on the way. It blocks."""
        if not os.path.isabs(path) or is_within(path, self.origin or self.workspace):
            return False
        return not crosses_link_in(path, self.changeable)

    def container_user(self) -> tuple[int, int]:
        """The user and the group that commands have in a container."""
        user = self.policy.container.user
        if user is None:
            return self.owner
        uid, _, gid = user.partition(":")
        ids = ["0" if each == "root" else each for each in (uid, gid or uid)]
        if not all(each.isdigit() for each in ids):
            raise PolicyError(
                f"container.user: {user!r} is a name, and this sandbox needs the numbers, as any with a directory of "
                f"the host does. Write 'UID:GID', as `id {uid}` in the image shows them."
            )
        return int(ids[0]), int(ids[1])


def is_machine_without_grants(policy: SandboxPolicy) -> bool:
    return policy.container.machine and not (policy.filesystem.readable or policy.filesystem.writable)


class StartUp(NamedTuple):
    """What a machine runs before its first command."""

    argv: list[str]
    is_awaited: bool  # Its last argument is our own script, and commands wait until that runs.


@dataclass
class Boundary:
    """What a backend returns: a supervisor that has been started in its sandbox, and awaits its settings."""

    stream: socket.socket
    settings: "Settings"  # This backend's part. `environment` holds its own values for HOME and the like.
    home: str | None  # The private home directory, if there is one.
    stop: Callable[[], None]  # Blocks until all inside is dead. The stream has been closed before.
    explain: Callable[[], Ending] = Ending  # Blocks. It is asked before `stop`, if the stream ended by itself.
    multiplexed: bool = False  # The stream carries the Docker engine's own headers.
    # If this is set, the host checks that the sandbox sees the same files, and this is the message if not.
    other_filesystem: str | None = None
    verify: Callable[[Link], Awaitable[None]] | None = None  # A last check, before anything untrusted runs.
    scratch: str = "/dev/shm"  # A private directory that starts empty.
    pnpm_store: "Store | None" = None  # Set if the backend has made room for it.
    warning: str | None = None  # A notice for the caller.
    retry_on_message: str | None = None  # A start that fails with these words is worth another try.
    image: str | None = None  # By a name that always means the same image, unlike a tag.
    commit: Callable[[str], str] | None = None  # Blocks. Saves its files under a tag, and returns the image's name.
    mounter: Mounter | None = None  # Set if mounts can be added while it runs.
    start_up: StartUp | None = None
    found: Found = "new"  # Of a kept sandbox. One that is running has been set up by an earlier owner.
    disk_usage: Callable[[], int] | None = None  # Blocks. The bytes that it has written beyond its image.
    pid: int | None = None  # Of the process that was started, if that is on this machine.


class Backend(Protocol):
    """A module with these functions. All of them may block."""

    def obstacle(self) -> str | None:
        """Why the mechanism does not work on this machine, found by trying it."""

    def gaps(self, policy: SandboxPolicy) -> list[str]:
        """What the mechanism leaves open under this policy."""

    def start(self, plan: Plan) -> Boundary: ...


class ContainerBackend(Backend, Protocol):
    """What `doctor` also asks of a backend that runs containers."""

    def engine_in_use(self) -> str | None: ...

    def hides_cgroup(self, policy: SandboxPolicy) -> bool: ...


def must_act_as_owner(policy: SandboxPolicy, owner: int) -> bool:
    """Without its capabilities, root cannot write another user's workspace. Jobs in CI containers often have one."""
    return os.geteuid() == 0 and owner != 0 and not policy.read_only


def granted_paths(policy: SandboxPolicy, workspace: str) -> list[Mount]:
    """The workspace and the policy's further paths, resolved."""
    filesystem = policy.filesystem
    changeable = [workspace, *map(resolve_user_path, filesystem.writable)]
    grants = {workspace: Mount(workspace, "read_only" if policy.read_only else "writable")}
    # The writable paths come last, so that they win over the same path among the readable.
    for key, paths in (("readable", filesystem.readable), ("writable", filesystem.writable)):
        for path in paths:
            real = _checked_grant(key, path, changeable)
            if not is_within(real, workspace):
                grants[real] = Mount(real, "writable" if key == "writable" else "read_only")

    def is_needed(path: str) -> bool:
        # Below a writable directory no grant is needed, and a command could redirect a mount there.
        parent = os.path.dirname(path)
        return path == workspace or not any(is_within(parent, other) for other in changeable if other != path)

    return sorted(mount for path, mount in grants.items() if is_needed(path))


def _checked_grant(key: str, path: str, changeable: list[str]) -> str:
    """The real path of an entry of `filesystem.readable` or `filesystem.writable`, if it is safe to grant."""
    given = os.path.abspath(os.path.expanduser(path))
    real = os.path.realpath(given)
    if not os.path.exists(real):
        raise PolicyError(f"filesystem.{key}: {given} does not exist. Create it, or take it off the list.")
    # A command could aim such a link at any path of the host, and have that granted at the next start.
    if crosses_link_in(given, changeable):
        raise PolicyError(
            f"filesystem.{key}: {given} goes through a link that commands could change. Name {real} instead, "
            "if that is what you mean."
        )
    if key == "readable" and is_socket_or_fifo(real) and real not in changeable:
        raise PolicyError(
            f"filesystem.readable: {given} is a socket or a FIFO, and whatever listens there acts on what a "
            "command sends. Pass it to --writable, or list it in filesystem.writable, if that is what you mean."
        )
    return real


def _place_leading_to(path: str, places: list[str], writable: list[str]) -> str | None:
    """One of `places` that holds the path, or one of `writable` with a link on the way to it."""
    real = os.path.realpath(path)
    for place in places:
        if is_within(real, place):
            return place
    for place in writable:
        if crosses_link_in(path, [place]):
            return place
    return None


def resolve_user_path(path: str) -> str:
    """The real path of one that the policy names, which may start with `~`."""
    return os.path.realpath(os.path.expanduser(path))


def is_socket_or_fifo(path: str) -> bool:
    """A read-only mount does not keep a command from writing to these."""
    try:
        mode = os.lstat(path).st_mode
    except OSError:
        return False
    return stat.S_ISSOCK(mode) or stat.S_ISFIFO(mode)


def narrower_grants(policy: SandboxPolicy) -> list[str]:
    """The paths that are granted only for reading, but lie inside a writable grant. They must be protected there."""
    writable = set(map(resolve_user_path, policy.filesystem.writable))
    only_readable = set(map(resolve_user_path, policy.filesystem.readable)) - writable
    return sorted(path for path in only_readable if any(is_within(path, directory) for directory in writable))


def crosses_link_in(path: str, places: list[str], depth: int = 0) -> bool:
    """Whether resolving `path` follows a symbolic link that lies in one of `places`. It blocks."""
    while True:
        parent = os.path.dirname(path)
        if parent == path:
            return False
        if os.path.islink(path):
            if depth > _MAX_LINK_DEPTH:
                return True  # Fail closed: it may be a circle.
            real_parent = os.path.realpath(parent)
            if any(is_within(real_parent, place) for place in places):
                return True
            target = os.path.normpath(os.path.join(real_parent, os.readlink(path)))
            if crosses_link_in(target, places, depth + 1):
                return True
        path = parent
