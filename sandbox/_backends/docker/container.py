"""What is asked of the engine for a plan, and what the supervisor must find true once inside. No I/O."""

import os
from typing import TYPE_CHECKING, Any

from ..._base.errors import PolicyError
from ..._base.places import is_within
from ..._policy.model import SandboxPolicy
from ..._supervisor.limits import FULL
from ..._workspace.mounts import Mount
from .. import kit, pnpm, runtime
from ..plan import DEFAULT_CPUS, DEFAULT_MEMORY, DEFAULT_PROCESSES, DEFAULT_WORKDIR, PRIVATE_HOME, Plan
from .engine import Engine
from .images import Image
from .volumes import Volume

if TYPE_CHECKING:
    from ..._supervisor.checks import Expected

# They would be applied to the supervisor, whose libraries are not the image's. Commands get them back.
LOADER_VARIABLES = ("LD_PRELOAD", "LD_AUDIT")
_LIMIT_SUPPORT = {"memory": "MemoryLimit", "cpus": "CpuCfsQuota", "processes": "PidsLimit"}
_BLANKS = f"{runtime.DIRECTORY}/blanks"


def is_gvisor(runtime_name: str | None) -> bool:
    return os.path.basename(runtime_name or "").startswith(("runsc", "gvisor"))


def runtime_of(engine: Engine, policy: SandboxPolicy) -> str:
    default, wanted = str(engine.info.get("DefaultRuntime") or "runc"), policy.container.runtime
    if engine.podman and wanted not in (None, default):
        raise PolicyError(
            f"container.runtime: Podman ignores it, and would use {default}, not {wanted}. "
            f"Start Podman's service with `--runtime {wanted}`, or use Docker.",
            code="unenforceable_policy",
        )
    return wanted or default


def has_own_kernel(engine: Engine, policy: SandboxPolicy) -> bool:
    """Such a runtime serves files itself, and keeps the host's cgroup out of sight."""
    return os.path.basename(runtime_of(engine, policy)) not in ("runc", "crun", "nvidia", "io.containerd.runc.v2")


def needs_blanks(engine: Engine, plan: Plan) -> bool:
    masks = isinstance(plan.policy.network, tuple) or any(mount.kind == "masked_file" for mount in plan.mounts)
    return masks or has_own_kernel(engine, plan.policy)


def workdir_of(plan: Plan, image: Image) -> str:
    """Of a workspace in the image."""
    images = os.path.normpath(image.config.get("WorkingDir") or "/")
    return plan.policy.container.workdir or (DEFAULT_WORKDIR if images == "/" else images)


def _has_writable_root(plan: Plan) -> bool:
    return plan.policy.container.writable_root and not (plan.in_image and plan.policy.read_only)


def configuration(
    engine: Engine, plan: Plan, image: Image, user: tuple[int, int] | None, blanks: Volume | None, lent: Volume | None
) -> dict[str, Any]:
    """With no `user` it is the image's. `lent` holds the kit."""
    policy = plan.policy
    memory = policy.limits.memory or DEFAULT_MEMORY
    # Podman would copy what lies below into a tmpfs, a hidden directory included. `U` is its way to say `uid=`.
    empty = ",notmpcopyup" if engine.podman else ""
    owned = "" if user is None else ",U" if engine.podman else f",uid={user[0]},gid={user[1]}"
    tmpfs = {
        path: f"rw,exec,nosuid,nodev,size={size},mode={mode:o}{owned}{empty}"
        for path, (size, mode) in _scratch(plan, image, memory).items()
    }
    binds = []
    for target, mount in _targets(plan).items():
        if mount.kind == "masked_directory":
            tmpfs[target] = f"ro{empty}"
        else:
            binds.append({**_mount(mount, blanks), "Target": target})
    if blanks and has_own_kernel(engine, policy):
        binds.append({**_mount(Mount(blanks.directory, "read_only"), blanks), "Target": _BLANKS})
    if has_doors := isinstance(policy.network, tuple):  # with an empty one, programs ask the loopback
        binds.append({**_mount(Mount("", "masked_file"), blanks), "Target": "/etc/resolv.conf"})
    if lent:
        binds.append({"Type": "volume", "Source": lent.name, "Target": kit.DIRECTORY, "ReadOnly": True})
    if plan.in_image and not (policy.container.writable_root or policy.read_only):
        binds.append({"Type": "volume", "Target": workdir_of(plan, image)})  # the engine fills it, and removes it
    host = {
        "Sysctls": {"net.ipv4.ip_unprivileged_port_start": "0"} if has_doors else {},
        "AutoRemove": True,
        "Init": False,
        "CapDrop": ["ALL"],
        "CapAdd": list(policy.container.capabilities),
        # The other way to share files under SELinux is to relabel them on the host, for good.
        "SecurityOpt": [
            "no-new-privileges",
            *(["label=disable"] if engine.has("selinux") and not plan.in_image else []),
        ],
        "UsernsMode": "host" if engine.has("userns") and not plan.in_image else "",
        "ReadonlyRootfs": not _has_writable_root(plan),
        "NetworkMode": "bridge" if policy.network == "open" else "none",
        "IpcMode": "private",
        "LogConfig": {"Type": "none"},  # the attach stream would be copied to the engine's disk
        "Runtime": policy.container.runtime or "",
        "Mounts": binds,
        "Tmpfs": tmpfs,
        "ShmSize": memory // 16,
        **_limits(engine, policy),
    }
    return {
        "Image": image.name,
        "Entrypoint": kit.SUPERVISOR if plan.in_image else runtime.COMMAND,
        "Env": [f"{name}=" for name in LOADER_VARIABLES if name in image.variables],
        "User": f"{user[0]}:{user[1]}" if user else image.config.get("User") or "",
        "WorkingDir": workdir_of(plan, image) if plan.in_image else "/",
        "Healthcheck": {"Test": ["NONE"]},
        # StdinOnce: when our end closes, however we die, the supervisor sees the end of its input and exits.
        **dict.fromkeys(("OpenStdin", "StdinOnce", "AttachStdin", "AttachStdout", "AttachStderr"), True),
        "HostConfig": host,
    }


def _mount(mount: Mount, blanks: Volume | None) -> dict[str, Any]:
    source, read_only = {
        "writable": (mount.source, False),
        "read_only": (mount.source, True),
        "masked_file": (blanks and f"{blanks.directory}/mask", True),
    }[mount.kind]
    # Before Docker 25, what is mounted below a read-only bind stays writable; leaving it out is safe.
    return {"Type": "bind", "Source": source, "ReadOnly": read_only, "BindOptions": {"NonRecursive": read_only}}


def names_inside(plan: Plan, path: str) -> list[str]:
    """Where commands see a path of the host. The workspace may have a second name."""
    names = [plan.inside(path)]
    if plan.alias in _targets(plan) and is_within(path, plan.workspace):
        names.append(f"{plan.alias}{path.removeprefix(plan.workspace)}")
    return names


def _targets(plan: Plan) -> dict[str, Mount]:
    """By path inside. A read-only root has no room for a link, so the workspace's other name repeats its mounts."""
    targets = {plan.inside(mount.path): mount for mount in plan.mounts}
    if plan.home:
        targets = {PRIVATE_HOME: Mount(PRIVATE_HOME, "writable", plan.home)} | targets
    alias = plan.alias
    if alias and not any(is_within(alias, path) for path in targets):  # or else the link itself is in sight
        for mount in plan.mounts:
            if is_within(mount.path, plan.workspace):
                targets[alias + mount.path.removeprefix(plan.workspace)] = mount
    return targets


def writable_targets(plan: Plan) -> list[str]:
    return [path for path, mount in _targets(plan).items() if mount.kind == "writable"]


def add_pnpm_store(engine: Engine, configuration: dict[str, Any], store: pnpm.Store | None) -> None:
    """It holds only links, unless pnpm has a format that is new to us."""
    if store and store.is_private:
        tmpfs = configuration["HostConfig"]["Tmpfs"]
        tmpfs[store.path] = "rw,exec,nosuid,nodev,size=256m,mode=1777" + (",notmpcopyup" if engine.podman else "")


def _scratch(plan: Plan, image: Image, memory: int) -> dict[str, tuple[int, int]]:
    """Sizes and modes. What these hold counts as memory, so filling them all must leave room to run."""
    scratch = {"/tmp": (memory // 4, 0o1777), "/var/tmp": (memory // 16, 0o1777), PRIVATE_HOME: (memory // 8, 0o700)}
    if plan.in_image:  # the image's user keeps the image's home
        del scratch[PRIVATE_HOME]
    for path in image.volumes:  # or the engine would give each the whole of its disk
        scratch.setdefault(path, (memory // 8 // len(image.volumes), 0o755))
    targets = _targets(plan)
    return {path: options for path, options in scratch.items() if path not in targets}


def bounded_places(plan: Plan) -> list[str]:
    targets = _targets(plan)
    return [path for path in FULL if path not in targets and not (plan.in_image and path == PRIVATE_HOME)]


def volume_contents(plan: Plan, image: Image) -> dict[str, str]:
    """For each of the image's volumes that is in memory, where the supervisor finds what the image has there."""
    targets = _targets(plan)
    return {path: copy for path, copy in image.volumes.items() if path not in targets}


def _limits(engine: Engine, policy: SandboxPolicy) -> dict[str, int]:
    for name in _unlimited(engine):
        if getattr(policy.limits, name) is not None:  # the engine would only warn
            raise PolicyError(
                f"This Docker engine cannot enforce limits.{name}. Delegate that cgroup controller to it "
                "(a rootless engine needs cgroup v2), or remove the limit.",
                code="unenforceable_policy",
            )
    memory = policy.limits.memory or DEFAULT_MEMORY
    processes = policy.limits.processes or DEFAULT_PROCESSES
    limits = {"Memory": memory, "MemorySwap": memory}
    # gVisor's own threads count on the host, and it dies when they run out. There the supervisor counts.
    limits["PidsLimit"] = 16 * processes + 256 if is_gvisor(runtime_of(engine, policy)) else processes
    if engine.info.get("CpuCfsQuota"):
        limits["NanoCpus"] = int(min(policy.limits.cpus or DEFAULT_CPUS, engine.info["NCPU"]) * 1e9)
    return limits


def _unlimited(engine: Engine) -> list[str]:
    return [name for name, support in _LIMIT_SUPPORT.items() if not engine.info.get(support)]


def expected(engine: Engine, plan: Plan) -> "Expected":
    policy, targets = plan.policy, _targets(plan)
    masks = [path for path, mount in targets.items() if mount.kind.startswith("masked")]
    found: Expected = {"empty": masks, "offline": policy.network != "open"}
    if has_own_kernel(engine, policy):  # it need not report a mount's flags, so a write is tried
        found["canary"] = f"{_BLANKS}/canary"
        return found
    found["read_only"] = [path for path, mount in targets.items() if mount.kind != "writable"]
    found["limits"] = [name for name in _LIMIT_SUPPORT if getattr(policy.limits, name) is not None]
    if not _has_writable_root(plan):
        found["read_only"].append("/")
    return found


def warning(engine: Engine, plan: Plan) -> str | None:
    said = []
    if unlimited := _unlimited(engine):
        said.append(f"This Docker engine cannot limit {', '.join(unlimited)}, so the defaults do not apply.")
    if engine.has("userns") and not plan.in_image:
        said.append("The engine's userns-remap is off for this container, which could not use the workspace under it.")
    if engine.has("selinux") and not plan.in_image:
        said.append("SELinux labels are off for this container, so that the workspace need not be relabelled.")
    return " ".join(said) or None
