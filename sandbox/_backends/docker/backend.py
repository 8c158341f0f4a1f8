"""The supervisor as a container's first process, reached through the engine's attach stream."""

import os
import socket
import ssl
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import docker
import docker.errors

from ..._errors import BackendError, PolicyError
from ..._policy.model import SandboxPolicy
from ..._protection.mounts import Mount
from .. import runtime
from ..bridge import bridge
from ..environment import encode_variables
from ..plan import DEFAULT_CPUS, DEFAULT_MEMORY, DEFAULT_PROCESSES, PRIVATE_HOME, Boundary, Ending, Plan
from .engine import ENGINE_ERRORS, Engine, connect, engine_errors, remove_container
from .images import prepared_image
from .owners import owner_labels

if TYPE_CHECKING:
    from ..._supervisor.main import Settings

_OTHER_FILESYSTEM = (
    "The Docker engine does not see this machine's workspace. Point DOCKER_HOST (or the Docker context) at an engine "
    "on this machine; if this program runs in a container, mount the workspace there at the same path as on the host."
)
_LIMIT_SUPPORT = {"memory": "MemoryLimit", "cpus": "CpuCfsQuota", "processes": "PidsLimit"}


def obstacle() -> str | None:
    try:
        connect()
    except BackendError as error:
        return str(error)
    return None


def gaps(policy: SandboxPolicy) -> list[str]:
    found = []
    if any(limit is None for _, limit in policy.limits):
        found.append("a limit that the policy does not name is dropped, with a notice, if the engine lacks its cgroup")
    if policy.network == "open":
        found.append("commands can reach whatever the engine's bridge network can, the host's services included")
    if policy.container.writable_root:
        found.append("commands can change the container's own files, and fill the engine's disk")
    if _is_gvisor(policy):
        found.append("under gVisor, running out of memory or a fork bomb may end the container, which is replaced")
        found.append("under gVisor before 2023, commands can stop or pose as the supervisor, and outlive a deadline")
    return found


def _is_gvisor(policy: SandboxPolicy) -> bool:
    return (policy.container.runtime or "").startswith(("runsc", "gvisor"))


def start(plan: Plan) -> Boundary:
    engine, policy = connect(), plan.policy
    api, user = engine.api, plan.container_user()
    if engine.rootless and policy.container.user is None:
        user = (0, 0)  # a rootless engine shows its own user's files as root's
    image = prepared_image(api, policy.container.image, user, plan.report)
    began = int(time.time())
    with engine_errors("create the container"):
        container = _create(engine, plan, image, user)
    stream = None
    try:
        with engine_errors("start the container"):
            # Attached before the start, and silent until spoken to: nothing can arrive together with the HTTP headers.
            stream = _attach(api, container)
            api.start(container)
    except BaseException:
        if stream:
            stream.close()
        with suppress(*ENGINE_ERRORS):
            remove_container(api, container)
        raise

    def stop() -> None:
        with engine_errors("remove the container"):
            remove_container(api, container)

    def explain() -> Ending:
        try:
            events = api.events(
                since=began, until=f"{time.time() + 0.2:.3f}", filters={"container": container}, decode=True
            )  # type: ignore[call-overload]
            out_of_memory = "oom" in [event.get("Action") for event in events]
        except ENGINE_ERRORS:
            return Ending("the Docker engine has stopped or is restarting")
        if out_of_memory:
            return Ending("the container ran out of memory", out_of_memory=True)
        return Ending("the container stopped" + ", as gVisor does past limits.processes" * _is_gvisor(policy))

    own = {"HOME": PRIVATE_HOME, "TMPDIR": "/tmp"}
    settings: Settings = {"environment": encode_variables(own), "container": True, "seccomp": True}
    if _is_gvisor(policy):
        settings["max_processes"] = policy.limits.processes or DEFAULT_PROCESSES
    boundary = Boundary(stream, settings, PRIVATE_HOME, stop, explain, True, _OTHER_FILESYSTEM)
    if unlimited := [name for name, support in _LIMIT_SUPPORT.items() if not engine.info.get(support)]:
        boundary.warning = f"This Docker engine cannot limit {', '.join(unlimited)}, so the defaults do not apply."
    return boundary


def _create(engine: Engine, plan: Plan, image: str, user: tuple[int, int]) -> str:
    policy = plan.policy
    memory = policy.limits.memory or DEFAULT_MEMORY
    # What these hold counts as memory. With /dev/shm they come to half of it, so filling them leaves room to run.
    scratch = {"/tmp": (memory // 4, 0o1777), "/var/tmp": (memory // 16, 0o1777), PRIVATE_HOME: (memory // 8, 0o700)}
    tmpfs = {
        path: f"rw,exec,nosuid,nodev,size={size},mode={mode:o},uid={user[0]},gid={user[1]}"
        for path, (size, mode) in scratch.items()
        if path not in [mount.path for mount in plan.mounts]
    }
    host = {
        "AutoRemove": True,
        "Init": False,
        "CapDrop": ["ALL"],
        "CapAdd": list(policy.container.capabilities),
        "SecurityOpt": ["no-new-privileges"],
        "ReadonlyRootfs": not policy.container.writable_root,
        "NetworkMode": "bridge" if policy.network == "open" else "none",
        "IpcMode": "private",
        "LogConfig": {"Type": "none"},  # the attach stream would be copied to the engine's disk
        "Runtime": policy.container.runtime or "",
        "Mounts": [_mount(mount) for mount in plan.mounts],
        "Tmpfs": tmpfs,
        "ShmSize": memory // 16,
        **_limits(engine, policy),
    }
    config = {
        "Image": image,
        "Entrypoint": runtime.COMMAND,
        "User": f"{user[0]}:{user[1]}",
        "WorkingDir": "/",
        "Labels": owner_labels(plan.workspace),
        "Healthcheck": {"Test": ["NONE"]},
        # StdinOnce: when our end closes, however we die, the supervisor sees the end of its input and exits.
        **dict.fromkeys(("OpenStdin", "StdinOnce", "AttachStdin", "AttachStdout", "AttachStderr"), True),
        "HostConfig": host,
    }
    try:
        return str(engine.api.create_container_from_config(config, f"sandbox-{os.urandom(6).hex()}")["Id"])
    except docker.errors.APIError as error:
        if "bind source path does not exist" in str(error.explanation):
            raise BackendError(_OTHER_FILESYSTEM) from None
        if "runtime" in str(error.explanation).lower():
            known = ", ".join(engine.info.get("Runtimes", ()))
            raise PolicyError(f"container.runtime: {error.explanation}. This engine has: {known}.") from None
        raise


def _limits(engine: Engine, policy: SandboxPolicy) -> dict[str, int]:
    for name, support in _LIMIT_SUPPORT.items():
        if getattr(policy.limits, name) is not None and not engine.info.get(support):  # the engine would only warn
            raise PolicyError(
                f"This Docker engine cannot enforce limits.{name}. Delegate that cgroup controller to it "
                "(a rootless engine needs cgroup v2), or remove the limit.",
                code="unenforceable_policy",
            )
    memory = policy.limits.memory or DEFAULT_MEMORY
    processes = policy.limits.processes or DEFAULT_PROCESSES
    limits = {"Memory": memory, "MemorySwap": memory}
    # gVisor's own threads count on the host, and it dies when they run out. There the supervisor counts.
    limits["PidsLimit"] = 16 * processes + 256 if _is_gvisor(policy) else processes
    if engine.info.get("CpuCfsQuota"):
        limits["NanoCpus"] = int(min(policy.limits.cpus or DEFAULT_CPUS, engine.info["NCPU"]) * 1e9)
    return limits


def _mount(mount: Mount) -> dict[str, Any]:
    if mount.kind == "masked_directory":
        return {"Type": "tmpfs", "Target": mount.path, "ReadOnly": True}
    source = os.devnull if mount.kind == "masked_file" else mount.path
    read_only = mount.kind != "writable"
    # Before Docker 25, what is mounted below a read-only bind stays writable; leaving it out is safe.
    options = {"NonRecursive": read_only}
    return {"Type": "bind", "Source": source, "Target": mount.path, "ReadOnly": read_only, "BindOptions": options}


def _attach(api: docker.APIClient, container: str) -> socket.socket:
    attached: Any = api.attach_socket(container, {"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1})
    response = attached._response
    raw = getattr(attached, "_sock", attached)
    if isinstance(raw, ssl.SSLSocket) or not isinstance(raw, socket.socket):

        def close() -> None:
            raw.shutdown(socket.SHUT_RDWR)
            response.close()

        raw.settimeout(None)
        return bridge(lambda: raw.recv(1 << 16), raw.sendall, close)
    stream = socket.socket(fileno=os.dup(raw.fileno()))
    response.close()
    return stream
