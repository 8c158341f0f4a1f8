"""What the launcher is told to set up for a plan, and what the supervisor is told. No I/O.

A sandbox is laid out as the same plan's container is, so that a policy means the same with and without a daemon.
"""

import os
import stat
from typing import TYPE_CHECKING, NamedTuple

from ..._base.errors import PolicyError
from ..._base.places import PRIVATE_HOME, is_within
from ..._supervisor.limits import FULL
from ..._workspace.mounts import Mount
from .. import kit, machine, runtime
from ..environment import encode_variables
from ..plan import DEFAULT_WORKDIR, MEMORY_SHARE, Plan
from . import filters, store
from .store import Image

if TYPE_CHECKING:
    from ..._programs.image.spec import Spec
    from ..._supervisor.main import Settings

_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_LOADER_VARIABLES = ("LD_PRELOAD", "LD_AUDIT")  # The supervisor's libraries are not the image's.
_DOCKERS_SHM_BYTES = 64 << 20
# Docker's defaults, with their numbers.
_CAPABILITIES = {
    "CHOWN": 0,
    "DAC_OVERRIDE": 1,
    "FOWNER": 3,
    "FSETID": 4,
    "KILL": 5,
    "SETGID": 6,
    "SETUID": 7,
    "SETPCAP": 8,
    "NET_BIND_SERVICE": 10,
    "NET_RAW": 13,
    "SYS_CHROOT": 18,
    "MKNOD": 27,
    "AUDIT_WRITE": 29,
    "SETFCAP": 31,
}
_APT_SETTINGS = "/etc/apt/apt.conf.d/99-sandbox-one-user"


class Host(NamedTuple):
    """What `backend` has found out about this machine."""

    is_root: bool
    has_only_root: bool  # There are no subordinate ids.
    hostname: str
    shares_network: bool
    name_servers: bytes  # The content of /etc/resolv.conf, for an open network.
    closes_abstract_sockets: bool
    own_mounts: dict[str, str]


def spec(plan: Plan, image: Image, host: Host) -> "Spec":
    user = _user(plan, image, host)
    granted = capabilities(plan)
    pretended = granted if host.has_only_root else ()
    if host.has_only_root:
        # Without these, the supervisor refuses a command for another user, and does not only seem to become one.
        granted = tuple(name for name in granted if name not in ("SETUID", "SETGID"))
    variables = {"PATH": _DEFAULT_PATH, "HOSTNAME": host.hostname} | _variables(image)
    return {
        "layers": [str(store.files_of(name)) for name in _mounted_layers(image)],
        "own_mounts": host.own_mounts,
        "mounts": _mounts(plan, image),
        "links": {plan.alias: plan.workspace} if plan.alias else {},
        "files": _network_files(host),
        # apt checks that it has become its own user, which it cannot.
        "optional_files": {_APT_SETTINGS: b'APT::Sandbox::User "root";\n'} if host.has_only_root else {},
        "has_writable_root": _has_writable_root(plan),
        "has_own_network": not host.shares_network,
        "closes_abstract_sockets": host.closes_abstract_sockets,
        "hostname": host.hostname,
        "user": user,
        "stays_root": plan.is_whole_machine,
        "home": None if plan.in_image else PRIVATE_HOME,
        "capabilities": sum(1 << _CAPABILITIES[name] for name in set(granted)),
        "gains_privileges": plan.is_whole_machine and plan.policy.container.set_id,
        "filter": filters.program(refused_modes=_refused_modes(plan), pretended_capabilities=pretended),
        "workdir": _workdir(plan, image) if plan.in_image else "/",
        "environment": {name: value for name, value in variables.items() if name not in _LOADER_VARIABLES},
        "command": kit.SUPERVISOR if plan.in_image else runtime.COMMAND,
    }


def supervisor_settings(plan: Plan, image: Image) -> "Settings":
    policy = plan.policy
    settings: Settings = {
        "environment": {},
        "container": True,
        "seccomp": not plan.is_whole_machine,
        "memory_share": MEMORY_SHARE,
        "bounded": [path for path in _scratch_directories(plan) if path in FULL],
        "expected": {"limits": [name for name, limit in policy.limits.of_cgroups.items() if limit]},
    }
    if plan.is_whole_machine:
        settings |= machine.root_supervisor_settings(policy, image.config)
    elif policy.container.machine:
        settings["machine"] = True

    variables = {name: value for name, value in _variables(image).items() if name in _LOADER_VARIABLES}
    if not policy.container.machine:
        variables["TMPDIR"] = "/tmp"
    if plan.in_image:
        settings["workdir"] = _workdir(plan, image)
    else:
        variables["HOME"] = PRIVATE_HOME
    settings["environment"] |= encode_variables(variables)
    return settings


def capabilities(plan: Plan) -> tuple[str, ...]:
    """Those that root has inside."""
    if plan.is_whole_machine:
        return tuple(_CAPABILITIES)
    if plan.policy.container.machine:
        return machine.CAPABILITIES_BESIDE_THE_HOST
    return plan.policy.container.capabilities


def writable_targets(plan: Plan) -> list[str]:
    return [target for target, mount in _host_mounts(plan).items() if mount.kind == "writable"]


def _refused_modes(plan: Plan) -> int:
    """In a directory of the host, a set-id program would be a way in for every user of the machine."""
    if plan.is_whole_machine:
        return 0
    if plan.policy.container.machine:
        return stat.S_ISUID | stat.S_ISGID  # Root can join any group, and an image can name any.
    return stat.S_ISUID


def _mounted_layers(image: Image) -> list[str]:
    """The uppermost first. An overlay refuses a layer twice, and only the upper of the two has any effect."""
    return list(dict.fromkeys(reversed(image.layers)))


def _variables(image: Image) -> dict[str, str]:
    assignments = (each.partition("=") for each in image.config.get("Env", ()))
    return {name: value for name, _, value in assignments if name}


def _user(plan: Plan, image: Image, host: Host) -> str:
    user = plan.policy.container.user
    if plan.in_image:
        return user or image.config.get("User") or "0"
    if host.is_root:
        uid, gid = plan.container_user()
        return f"{uid}:{gid}"
    if user is not None and plan.container_user()[0] != 0:
        raise PolicyError(
            f"container.user: with no daemon your files are root's inside, so {user!r} could not write the workspace. "
            "Leave it unset, or use Sandbox(None, …)."
        )
    return "0:0"


def _workdir(plan: Plan, image: Image) -> str:
    """Where a workspace in the image is."""
    if plan.policy.container.workdir:
        return plan.policy.container.workdir
    own = _absolute(image.config.get("WorkingDir", "/"))
    if own == "/" and not plan.policy.container.machine:
        return DEFAULT_WORKDIR
    return own


def _absolute(path: str) -> str:
    return os.path.normpath("/" + path.lstrip("/"))


def _has_writable_root(plan: Plan) -> bool:
    if plan.in_image and plan.policy.read_only:
        return False  # The workspace is part of the root.
    return plan.policy.container.writable_root


def _network_files(host: Host) -> dict[str, bytes]:
    hosts = f"127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n127.0.1.1\t{host.hostname}\n"
    return {
        "/etc/hostname": f"{host.hostname}\n".encode(),
        "/etc/hosts": hosts.encode(),
        # When this is empty, programs ask the loopback, where the supervisor answers for an allow-list.
        "/etc/resolv.conf": host.name_servers,
    }


def _host_mounts(plan: Plan) -> dict[str, Mount]:
    """The plan's mounts and the persistent home, by their paths inside."""
    mounts = {}
    if plan.home:
        mounts[PRIVATE_HOME] = Mount(PRIVATE_HOME, "writable", plan.home)
    for mount in plan.mounts:
        mounts[plan.inside(mount.path)] = mount
    return mounts


def _scratch_directories(plan: Plan) -> dict[str, str]:
    """The options of each tmpfs. They take memory, so the sizes leave room to run when all of them are full."""
    policy = plan.policy
    memory = policy.container_limits.memory
    shared_memory = _DOCKERS_SHM_BYTES if policy.container.machine else memory // 16
    scratch = {"/dev/shm": f"size={shared_memory},mode=1777"}
    if not (policy.container.machine and _has_writable_root(plan)):
        scratch["/tmp"] = f"size={memory // 4},mode=1777"
        scratch["/var/tmp"] = f"size={memory // 16},mode=1777"
    if not plan.in_image:
        scratch[PRIVATE_HOME] = f"size={memory // 8},mode=700"
    from_host = _host_mounts(plan)
    return {path: options for path, options in scratch.items() if path not in from_host}


def _writable_in_image(plan: Plan, image: Image) -> list[str]:
    """What stays writable in a read-only root: a workspace in the image, and the image's volumes."""
    if _has_writable_root(plan):
        return []
    paths = {_absolute(path) for path in image.config.get("Volumes", ())} - {"/"}
    if not plan.in_image:
        # The image must not cover a part of the workspace with a mount of its own.
        return [path for path in paths if not any(is_within(path, target) for target in _host_mounts(plan))]
    workdir = _workdir(plan, image)
    if plan.policy.read_only:
        return [path for path in paths if not is_within(path, workdir) and not is_within(workdir, path)]
    return [*paths, workdir]


def _mounts(plan: Plan, image: Image) -> list[tuple[str, str, str]]:
    """Parents come first, or they would cover what is mounted inside them."""
    by_target = dict.fromkeys(_writable_in_image(plan, image), ("image", ""))
    if plan.in_image and plan.policy.read_only and (workdir := _workdir(plan, image)) != "/":
        by_target[workdir] = ("image", "read_only")  # Scratch space may cover it, as /tmp does /tmp/app.
    by_target |= {path: ("scratch", options) for path, options in _scratch_directories(plan).items()}
    by_target |= {target: (mount.kind, mount.source) for target, mount in _host_mounts(plan).items()}
    return [(kind, target, detail) for target, (kind, detail) in sorted(by_target.items())]
