"""What is asked of the engine for a plan, and what the supervisor must find true once inside. No I/O."""

import os
from typing import TYPE_CHECKING, Any, NamedTuple

from ..._base.errors import PolicyError
from ..._base.places import PRIVATE_HOME, is_within
from ..._policy.model import SandboxPolicy
from ..._supervisor.limits import FULL
from ..._workspace.mounts import Mount
from .. import kit, machine, runtime
from ..plan import DEFAULT_WORKDIR, Plan
from ..pnpm_store import Store
from . import gpus
from .engine import DockerEngine
from .images import Image, User
from .volumes import Volume

if TYPE_CHECKING:
    from ..._supervisor.checks import Expected

_LOADER_VARIABLES = ("LD_PRELOAD", "LD_AUDIT")
# For each limit of the policy, the key of `docker info` that says whether the engine can enforce it.
_LIMIT_SUPPORT = {"memory": "MemoryLimit", "cpus": "CpuCfsQuota", "processes": "PidsLimit"}
_HOST_KERNEL_RUNTIMES = ("runc", "crun", "nvidia", "io.containerd.runc.v2")
_DOCKERS_SHM_BYTES = 64 << 20
# Docker's defaults, by name, since Podman's are fewer.
_DOCKERS_CAPABILITIES = (
    *machine.CAPABILITIES_BESIDE_THE_HOST,
    *("AUDIT_WRITE", "FSETID", "MKNOD", "NET_BIND_SERVICE", "NET_RAW", "SETFCAP", "SETPCAP", "SYS_CHROOT"),
)
_MASK_VOLUME_TARGET = f"{runtime.DIRECTORY}/blanks"
_HOSTS = "/etc/hosts"
_LAST_DOCKER_WITH_SLOW_NETWORK_SETUP = 26  # Docker 28 gains nothing, and would write no /etc/hostname.


class _Tmpfs(NamedTuple):
    size: int
    mode: int


# The runtime.


def is_gvisor(runtime_name: str | None) -> bool:
    return os.path.basename(runtime_name or "").startswith(("runsc", "gvisor"))


def _runtime_of(engine: DockerEngine, policy: SandboxPolicy) -> str:
    default = str(engine.info.get("DefaultRuntime") or "runc")
    wanted = policy.container.runtime
    if engine.is_podman and wanted not in (None, default):
        raise PolicyError(
            f"container.runtime: Podman ignores it, and would use {default}, not {wanted}. "
            f"Start Podman's service with `--runtime {wanted}`, or use Docker.",
            code="unenforceable_policy",
        )
    return wanted or default


def uses_gvisor(engine: DockerEngine, policy: SandboxPolicy) -> bool:
    return is_gvisor(_runtime_of(engine, policy))


def has_own_kernel(engine: DockerEngine, policy: SandboxPolicy) -> bool:
    """Such a runtime serves files itself, and hides the host's cgroup. An unknown one is taken to be such."""
    return os.path.basename(_runtime_of(engine, policy)) not in _HOST_KERNEL_RUNTIMES


# The request.


def configuration(
    engine: DockerEngine,
    plan: Plan,
    image: Image,
    user: User | None,
    mask_volume: Volume | None,
    kit_volume: Volume | None,
) -> dict[str, Any]:
    """The body of the request that creates the container. With no `user`, the image's own applies."""
    host_config = _host_config(engine, plan)
    host_config["Mounts"] = _mounts(engine, plan, image, mask_volume, kit_volume)
    host_config["Tmpfs"] = _tmpfs_mounts(engine, plan, image, user)

    if plan.is_whole_machine:
        user_name = "0"  # The supervisor starts commands as any user, and must be able to kill those of all.
    elif user is None:
        user_name = plan.policy.container.user or image.config.get("User") or ""
    else:
        uid, gid = user
        user_name = f"{uid}:{gid}"
    if plan.in_image:
        entrypoint = kit.SUPERVISOR
        workdir = workdir_of(plan, image)
    else:
        entrypoint = runtime.COMMAND
        workdir = "/"

    config = {
        "Image": image.name,
        "Entrypoint": entrypoint,
        "Env": [f"{name}=" for name in loader_variables(image)],
        "User": user_name,
        "WorkingDir": workdir,
        "Healthcheck": {"Test": ["NONE"]},  # It would run the image's command outside the supervisor.
        "OpenStdin": True,
        # When our end closes, however we die, the supervisor sees the end of its input and exits.
        "StdinOnce": True,
        "AttachStdin": True,
        "AttachStdout": True,
        "AttachStderr": True,
        "NetworkDisabled": _skips_network_setup(engine, plan),
        "HostConfig": host_config,
    }
    if plan.policy.container.machine and plan.policy.network != "open" and not plan.membership:
        # Docker puts a container's name in /etc/hosts only if it has a network. sudo, Java and others look it up.
        hostname = os.urandom(6).hex()
        config["Hostname"] = hostname
        host_config["ExtraHosts"] = [f"{hostname}:127.0.1.1"]
    return config


def _host_config(engine: DockerEngine, plan: Plan) -> dict[str, Any]:
    """All of it but the mounts."""
    policy = plan.policy
    sysctls = {}
    if _uses_proxy(policy):
        # The supervisor has no capabilities, and listens for the proxy on ports below 1024.
        sysctls["net.ipv4.ip_unprivileged_port_start"] = "0"
    security_options = []
    if not (plan.is_whole_machine and policy.container.set_id):
        security_options.append("no-new-privileges")
    if _disables_selinux_labels(engine, plan):
        security_options.append("label=disable")

    return {
        "Sysctls": sysctls,
        "AutoRemove": plan.keep is None,
        "Init": False,  # The supervisor must be process 1, which commands cannot kill.
        "CapDrop": ["ALL"],
        "CapAdd": list(capabilities(plan)),
        "SecurityOpt": security_options,
        "UsernsMode": "host" if _disables_user_remapping(engine, plan) else "",
        "ReadonlyRootfs": not _has_writable_root(plan),
        "NetworkMode": "bridge" if policy.network == "open" else "none",
        "IpcMode": "private",
        "LogConfig": {"Type": "none"},  # A log would copy the attach stream to the engine's disk.
        "Runtime": policy.container.runtime or "",
        "ShmSize": _DOCKERS_SHM_BYTES if policy.container.machine else policy.container_limits.memory // 16,
        **_limits(engine, policy),
        **gpus.host_config(policy, is_podman=engine.is_podman),
    }


def capabilities(plan: Plan) -> tuple[str, ...]:
    """Those that root has in the container. Other users have none."""
    if plan.is_whole_machine:
        return _DOCKERS_CAPABILITIES
    if plan.policy.container.machine:
        return machine.CAPABILITIES_BESIDE_THE_HOST
    return plan.policy.container.capabilities


def loader_variables(image: Image) -> dict[str, str]:
    """The image's variables that load libraries into every program.

    They are emptied for the supervisor, whose libraries are not the image's. Commands get them back.
    """
    variables = image.variables
    return {name: variables[name] for name in _LOADER_VARIABLES if name in variables}


def workdir_of(plan: Plan, image: Image) -> str:
    """Where a workspace in the image is."""
    if plan.policy.container.workdir:
        return plan.policy.container.workdir
    image_workdir = os.path.normpath(image.config.get("WorkingDir") or "/")
    if image_workdir == "/" and not plan.policy.container.machine:
        return DEFAULT_WORKDIR
    return image_workdir


def _uses_proxy(policy: SandboxPolicy) -> bool:
    """Whether the network is an allow-list."""
    return isinstance(policy.network, tuple)


def _skips_network_setup(engine: DockerEngine, plan: Plan) -> bool:
    """Whether the engine is told to leave the container's network as the runtime makes it, with only a loopback.

    Even for a container with no network, an older Docker has the runtime start a second dockerd, which takes almost
    half of the time to start. All that we need of its work is /etc/hosts, and `_mounts` brings one.
    """
    policy = plan.policy
    if policy.network == "open" or plan.membership:
        return False
    if policy.container.machine or _has_writable_root(plan) or _HOSTS in _mounts_by_target(plan):
        return False  # Our /etc/hosts is the same for all containers, and so is read-only.
    if engine.is_podman or has_own_kernel(engine, policy):
        return False
    major, _, _ = str(engine.info.get("ServerVersion")).partition(".")
    return major.isdecimal() and int(major) <= _LAST_DOCKER_WITH_SLOW_NETWORK_SETUP


def _has_writable_root(plan: Plan) -> bool:
    if plan.in_image and plan.policy.read_only:
        return False  # The workspace is part of the root.
    return plan.policy.container.writable_root


def _has_own_scratch(plan: Plan) -> bool:
    """Whether /tmp and /var/tmp are the image's, with the files that it has there."""
    return plan.policy.container.machine and _has_writable_root(plan)


def _disables_selinux_labels(engine: DockerEngine, plan: Plan) -> bool:
    """The other way to share files under SELinux is to relabel them on the host, for good."""
    return engine.has("selinux") and not plan.in_image


def _disables_user_remapping(engine: DockerEngine, plan: Plan) -> bool:
    """A remapped user would not own the workspace's files."""
    return engine.has("userns") and not plan.in_image


# Mounts.


def needs_mask_volume(engine: DockerEngine, plan: Plan) -> bool:
    if any(mount.kind == "masked_file" for mount in plan.mounts):
        return True
    return _uses_proxy(plan.policy) or has_own_kernel(engine, plan.policy) or _skips_network_setup(engine, plan)


def _mounts_by_target(plan: Plan) -> dict[str, Mount]:
    """The plan's mounts and the persistent home, by their paths inside the container."""
    mounts = {}
    if plan.home:
        mounts[PRIVATE_HOME] = Mount(PRIVATE_HOME, "writable", plan.home)
    for mount in plan.mounts:
        mounts[plan.inside(mount.path)] = mount

    # The workspace may have been named through a link. If no mount shows that link, it cannot be made
    # on a read-only root either. So the workspace's mounts, masks included, are repeated at that name.
    alias = plan.alias
    if alias and not any(is_within(alias, target) for target in mounts):
        for mount in plan.mounts:
            if is_within(mount.path, plan.workspace):
                mounts[alias + mount.path.removeprefix(plan.workspace)] = mount
    return mounts


def paths_inside(plan: Plan, path: str) -> list[str]:
    """Where commands see a path of the host. The workspace may have a second name."""
    paths = [plan.inside(path)]
    if plan.alias in _mounts_by_target(plan) and is_within(path, plan.workspace):
        paths.append(f"{plan.alias}{path.removeprefix(plan.workspace)}")
    return paths


def writable_targets(plan: Plan) -> list[str]:
    return [target for target, mount in _mounts_by_target(plan).items() if mount.kind == "writable"]


def _mounts(
    engine: DockerEngine, plan: Plan, image: Image, mask_volume: Volume | None, kit_volume: Volume | None
) -> list[dict[str, Any]]:
    """The bind mounts and the volumes."""
    policy = plan.policy
    mounts = []

    def bind(target: str, mount: Mount) -> None:
        mounts.append({**_mount(mount, mask_volume), "Target": target})

    for target, mount in _mounts_by_target(plan).items():
        if mount.kind != "masked_directory":  # That kind is a tmpfs.
            bind(target, mount)
    if mask_volume and has_own_kernel(engine, policy):
        bind(_MASK_VOLUME_TARGET, Mount(mask_volume.directory, "read_only"))  # See `expected`.
    if _uses_proxy(policy):
        # When this file is empty, programs send their DNS queries to the loopback address.
        bind("/etc/resolv.conf", Mount("", "masked_file"))
    if mask_volume and _skips_network_setup(engine, plan):
        bind(_HOSTS, Mount(f"{mask_volume.directory}/hosts", "read_only"))
    if kit_volume:
        mounts.append({"Type": "volume", "Source": kit_volume.name, "Target": kit.DIRECTORY, "ReadOnly": True})
    if plan.in_image and not policy.container.writable_root and not policy.read_only:
        # The engine fills a volume with no name from the image, and removes it with the container.
        mounts.append({"Type": "volume", "Target": workdir_of(plan, image)})
    return mounts


def _mount(mount: Mount, mask_volume: Volume | None) -> dict[str, Any]:
    """A bind mount, without its target."""
    source: str | None = mount.source
    if mount.kind == "masked_file":
        assert mask_volume is not None
        source = f"{mask_volume.directory}/mask"
    read_only = mount.kind != "writable"
    return {
        "Type": "bind",
        "Source": source,
        "ReadOnly": read_only,
        # Before Docker 25, what is mounted below a read-only bind stays writable. So it is left out.
        "BindOptions": {"NonRecursive": read_only},
    }


def _tmpfs_mounts(engine: DockerEngine, plan: Plan, image: Image, user: User | None) -> dict[str, str]:
    """The options of each tmpfs, by its path: the scratch directories, and the masks over directories."""
    owner = _tmpfs_owner_option(engine, user)
    start_empty = _tmpfs_empty_option(engine)
    mounts = {}
    for target, (size, mode) in _scratch_directories(plan, image).items():
        mounts[target] = f"rw,exec,nosuid,nodev,size={size},mode={mode:o}{owner}{start_empty}"
    for target, mount in _mounts_by_target(plan).items():
        if mount.kind == "masked_directory":
            mounts[target] = f"ro{start_empty}"
    return mounts


def _tmpfs_owner_option(engine: DockerEngine, user: User | None) -> str:
    if user is None:
        return ""
    if engine.is_podman:
        return ",U"  # This is Podman's way to give a mount to the container's user.
    uid, gid = user
    return f",uid={uid},gid={gid}"


def _tmpfs_empty_option(engine: DockerEngine) -> str:
    """Podman would copy what a tmpfs covers into it, and so show a hidden directory's files."""
    return ",notmpcopyup" if engine.is_podman else ""


def _scratch_directories(plan: Plan, image: Image) -> dict[str, _Tmpfs]:
    """What these hold counts as memory, so the sizes leave room to run when all of them are full."""
    memory = plan.policy.container_limits.memory
    scratch = {}
    if not _has_own_scratch(plan):
        scratch["/tmp"] = _Tmpfs(memory // 4, 0o1777)
        scratch["/var/tmp"] = _Tmpfs(memory // 16, 0o1777)
    if not plan.in_image:  # With a workspace in the image, the user keeps the image's home.
        scratch[PRIVATE_HOME] = _Tmpfs(memory // 8, 0o700)
    # Left to the engine, each VOLUME of the image would let commands fill the engine's disk.
    for path in image.volumes:
        scratch.setdefault(path, _Tmpfs(memory // 8 // len(image.volumes), 0o755))
    mounted = _mounts_by_target(plan)
    return {path: tmpfs for path, tmpfs in scratch.items() if path not in mounted}


def add_pnpm_store(engine: DockerEngine, config: dict[str, Any], store: Store | None) -> None:
    """A private store can be small: it holds only links, unless pnpm has a format that is new to us."""
    if store and store.is_private:
        options = "rw,exec,nosuid,nodev,size=256m,mode=1777" + _tmpfs_empty_option(engine)
        config["HostConfig"]["Tmpfs"][store.path] = options


def size_limited_paths(plan: Plan) -> list[str]:
    """The directories that the supervisor names in a command's result if they are full."""
    not_tmpfs = set(_mounts_by_target(plan))
    if plan.in_image:
        not_tmpfs.add(PRIVATE_HOME)
    if _has_own_scratch(plan):
        not_tmpfs |= {"/tmp", "/var/tmp", "/dev/shm"}  # The last has a fixed size, so the notice's advice is wrong.
    return [path for path in FULL if path not in not_tmpfs]


def volume_copies(plan: Plan, image: Image) -> dict[str, str]:
    """For each VOLUME of the image that is a tmpfs, the directory from which the supervisor fills it."""
    mounted = _mounts_by_target(plan)
    return {path: copy for path, copy in image.volumes.items() if path not in mounted}


# Limits.


def _unsupported_limits(engine: DockerEngine) -> list[str]:
    return [name for name, key in _LIMIT_SUPPORT.items() if not engine.info.get(key)]


def _limits(engine: DockerEngine, policy: SandboxPolicy) -> dict[str, int]:
    for name in _unsupported_limits(engine):
        # The engine would only warn, and run the container without the limit.
        if getattr(policy.limits, name) is not None:
            raise PolicyError(
                f"This Docker engine cannot enforce limits.{name}. Delegate that cgroup controller to it "
                "(a rootless engine needs cgroup v2), or remove the limit.",
                code="unenforceable_policy",
            )
    processes = policy.container_limits.processes
    if uses_gvisor(engine, policy):
        # gVisor's own threads count on the host, and it dies when they run out. So the cgroup
        # gets plenty of room, and the supervisor enforces the policy's number.
        processes = 16 * processes + 256

    memory = policy.container_limits.memory
    # MemorySwap is memory and swap together, so this allows no swap.
    limits = {"Memory": memory, "MemorySwap": memory, "PidsLimit": processes}
    if engine.info.get("CpuCfsQuota"):
        cpus = min(policy.container_limits.cpus, engine.info["NCPU"])
        limits["NanoCpus"] = int(cpus * 1e9)
    return limits


# What is checked, and what the caller is told.


def expected(engine: DockerEngine, plan: Plan) -> "Expected":
    """What the supervisor verifies before it runs a command, since an engine may ignore a setting."""
    policy = plan.policy
    mounts = _mounts_by_target(plan)
    masks = [target for target, mount in mounts.items() if mount.kind.startswith("masked")]
    checks: Expected = {"empty": masks, "offline": policy.network != "open", "gpu": bool(policy.gpus)}
    if plan.membership and plan.membership.has_network:
        checks["offline"] = False
    if has_own_kernel(engine, policy):
        # Such a runtime may not report a mount's flags, so the supervisor tries to write a file instead.
        checks["canary"] = f"{_MASK_VOLUME_TARGET}/canary"
        return checks

    read_only = [target for target, mount in mounts.items() if mount.kind != "writable"]
    if not _has_writable_root(plan):
        read_only.append("/")
    checks["read_only"] = read_only
    checks["limits"] = [name for name in _LIMIT_SUPPORT if getattr(policy.limits, name) is not None]
    return checks


def warning(engine: DockerEngine, plan: Plan, image: Image) -> str | None:
    """In which ways this container is weaker than the caller might expect, or does less."""
    parts = []
    if skipped := machine.skipped_entrypoint(plan.policy, image.config):
        parts.append(skipped)
    if unsupported := _unsupported_limits(engine):
        parts.append(f"This Docker engine cannot limit {', '.join(unsupported)}, so the defaults do not apply.")
    if _disables_user_remapping(engine, plan):
        parts.append("The engine's userns-remap is off for this container, which could not use the workspace under it.")
    if _disables_selinux_labels(engine, plan):
        parts.append("SELinux labels are off for this container, so that the workspace need not be relabelled.")
    return " ".join(parts) or None
