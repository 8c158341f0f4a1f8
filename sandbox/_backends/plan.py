"""What every backend is given, and what it gives back."""

import os
import socket
import stat
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol

from .._base.errors import PolicyError
from .._base.places import is_within
from .._policy.model import SandboxPolicy
from .._workspace.mounts import Mount, Mounter

if TYPE_CHECKING:
    from .._supervisor.main import Settings
    from .._views.overlay import Overlay
    from .link import Link
    from .pnpm import Store

OTHER_FILESYSTEM = "other_filesystem"  # the code of an error: the engine does not see what it was to mount
PRIVATE_HOME = "/home/sandbox"
DEFAULT_WORKDIR = "/workspace"  # with no host directory, unless the image or the policy names one
# For containers, when the policy names none.
DEFAULT_MEMORY, DEFAULT_CPUS, DEFAULT_PROCESSES = 2 << 30, 2.0, 1024
# For local commands: their part of the memory that the machine would have available without them.
MEMORY_SHARE = 7 / 8


@dataclass(frozen=True)
class Plan:
    policy: SandboxPolicy
    workspace: str
    owner: tuple[int, int]
    # The workspace, the policy's further paths, and what protects and hides paths inside those; parents first.
    mounts: list[Mount]
    report: Callable[[str], None] = field(default=lambda message: None)  # progress, for slow first starts
    alias: str | None = None  # the workspace's path as it was given, if that goes through a link
    home: str | None = None  # the persistent one, on the host
    in_image: bool = False  # the workspace is the image's own directory, and `owner` means nothing
    origin: str | None = None  # the directory of which the workspace is a view
    overlay: "Overlay | None" = None
    lends_python: bool = False  # this interpreter, package and libraries, for tools that run inside

    def inside(self, path: str) -> str:
        """Where commands see a path of `mounts`."""
        workdir = self.policy.container.workdir
        return workdir + path.removeprefix(self.workspace) if workdir and is_within(path, self.workspace) else path

    @property
    def changeable(self) -> list[str]:
        """Where commands, or the repository's authors, decide what is there."""
        writable = (mount.path for mount in self.mounts if mount.kind == "writable")
        return [self.workspace, *filter(None, [self.origin]), *writable]

    @property
    def needs_kit(self) -> bool:
        """The file server also searches a container for secrets, before it is saved."""
        return self.in_image or self.lends_python or bool(self.policy.container.writable_root and self.policy.secrets)

    def can_write(self, path: str) -> bool:
        return any(is_within(path, place) for place in self.changeable)

    def is_users_own(self, path: str) -> bool:
        """Whether this lies outside the workspace, and no command could have made a link on the way to it. Blocks."""
        is_inside = is_within(path, self.origin or self.workspace)
        return os.path.isabs(path) and not is_inside and not crosses_link_in(path, self.changeable)

    def container_user(self) -> tuple[int, int]:
        if (user := self.policy.container.user) is None:
            return self.owner
        uid, _, gid = user.replace("root", "0").partition(":")
        return int(uid), int(gid or uid)


class Ending(NamedTuple):
    """What a backend can tell of why its sandbox has gone."""

    reason: str = ""
    out_of_memory: bool = False


@dataclass
class Boundary:
    """A started supervisor that has yet to be spoken to."""

    stream: socket.socket
    settings: "Settings"  # this backend's part; `environment` holds its own values for HOME and the like
    home: str | None  # the private home directory, if there is one
    stop: Callable[[], None]  # blocks until all inside is dead; the stream has been closed before
    explain: Callable[[], Ending] = Ending  # blocking; asked before `stop` when the stream ends by itself
    multiplexed: bool = False  # the stream carries the Docker engine's own headers
    other_filesystem: str | None = None  # if set, check that both sides see the same files; this is the remedy
    verify: Callable[["Link"], Awaitable[None]] | None = None  # a last check, before anything untrusted runs
    scratch: str = "/dev/shm"  # a private directory that starts empty
    pnpm_store: "Store | None" = None  # if the backend has made room for it
    warning: str | None = None  # for the caller
    passing_fault: str | None = None  # a start that fails with these words is worth another try
    image: str | None = None  # by a name that always means the same one
    commit: Callable[[str], str] | None = None  # saves its files under a tag, and returns the image's name; blocks
    mounter: Mounter | None = None  # if mounts can be added while it runs
    pid: int | None = None  # of the process that was started, if that is on this machine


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
    grants = {workspace: Mount(workspace, "read_only" if policy.read_only else "writable")}
    changeable = [workspace, *(os.path.realpath(os.path.expanduser(path)) for path in filesystem.writable)]
    for key, paths in (("readable", filesystem.readable), ("writable", filesystem.writable)):
        for path in paths:
            given = os.path.abspath(os.path.expanduser(path))
            real = os.path.realpath(given)
            if not os.path.exists(real):
                raise PolicyError(f"filesystem.{key}: {given} does not exist. Create it, or take it off the list.")
            if crosses_link_in(given, changeable):
                raise PolicyError(
                    f"filesystem.{key}: {given} goes through a link that commands could change. Name {real} instead, "
                    "if that is what you mean."
                )
            if not is_within(real, workspace):
                grants[real] = Mount(real, "writable" if key == "writable" else "read_only")
            if key == "readable" and is_channel(real) and real not in changeable:
                raise PolicyError(
                    f"filesystem.readable: {given} is a socket or a FIFO, and whatever listens there acts on what a "
                    "command sends. Pass it to --writable, or list it in filesystem.writable, if that is what you mean."
                )
    # Inside a writable place nothing more is needed, and a mount there could be redirected.
    return sorted(
        grant
        for grant in grants.values()
        if grant.path == workspace
        or not any(is_within(os.path.dirname(grant.path), place) for place in changeable if place != grant.path)
    )


def is_channel(path: str) -> bool:
    """Whether this is a socket or a FIFO, which a read-only mount does not keep from being written."""
    try:
        mode = os.lstat(path).st_mode
    except OSError:
        return False
    return stat.S_ISSOCK(mode) or stat.S_ISFIFO(mode)


def narrower_grants(policy: SandboxPolicy) -> list[str]:
    """What is granted for reading only. Inside a writable grant, it is protected there."""
    writable = {os.path.realpath(os.path.expanduser(path)) for path in policy.filesystem.writable}
    readable = {os.path.realpath(os.path.expanduser(path)) for path in policy.filesystem.readable} - writable
    return sorted(path for path in readable if any(is_within(path, place) for place in writable))


def crosses_link_in(path: str, places: list[str], depth: int = 0) -> bool:
    """Whether resolving `path` follows a link that lies in one of `places`."""
    while path != "/":
        parent = os.path.dirname(path)
        if os.path.islink(path):
            real_parent = os.path.realpath(parent)
            target = os.path.normpath(os.path.join(real_parent, os.readlink(path)))
            if (
                depth > 40
                or any(is_within(real_parent, each) for each in places)
                or crosses_link_in(target, places, depth + 1)
            ):
                return True
        path = parent if parent != path else "/"
    return False
