"""The supervisor as a container's first process, reached through the engine's attach stream."""

import os
import socket
import ssl
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import docker
import docker.errors

from ..._base.errors import BackendError, PolicyError
from ..._policy.model import SandboxPolicy
from .. import pnpm, sockets
from ..bridge import bridge
from ..environment import encode_variables
from ..mounter import NamespaceMounter
from ..plan import DEFAULT_PROCESSES, OTHER_FILESYSTEM, PRIVATE_HOME, Boundary, Ending, Plan
from . import container as wanted
from .engine import ENGINE_ERRORS, Engine, check_answers, connect, engine_errors, remove_container
from .images import Image, base_image, prepared_image
from .owners import owner_labels
from .saving import commit
from .volumes import blanks, kit_volume

if TYPE_CHECKING:
    from ..._supervisor.main import Settings

_OTHER_FILESYSTEM = (
    "The Docker engine does not see this machine's workspace. Point DOCKER_HOST (or the Docker context) at an engine "
    "on this machine; if this program runs in a container, mount the workspace there at the same path as on the host."
)
_DYING_SECONDS = 5  # between running out of memory and the container's end, if one caused the other


def obstacle() -> str | None:
    try:
        check_answers(connect())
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
    if wanted.is_gvisor(policy.container.runtime):
        found.append("under gVisor, running out of memory or a fork bomb may end the container, which is replaced")
        found.append("under gVisor before 2023, commands can stop or pose as the supervisor, and outlive a deadline")
    return found


def engine_in_use() -> str:
    return connect().describe()


def hides_cgroup(policy: SandboxPolicy) -> bool:
    return wanted.is_gvisor(wanted.runtime_of(connect(), policy))


def start(plan: Plan) -> Boundary:
    engine, policy = connect(), plan.policy
    api, gvisor = engine.api, wanted.is_gvisor(wanted.runtime_of(engine, policy))
    check_answers(engine)
    user, image = _user_and_image(engine, plan)
    began = int(time.time())
    plan = sockets.with_channels_masked(plan)
    files = blanks(engine, image.name) if wanted.needs_blanks(engine, plan) else None
    lent = kit_volume(engine, image.name) if plan.needs_kit else None
    config = wanted.configuration(engine, plan, image, user, files, lent) | {"Labels": owner_labels(plan.workspace)}
    # Another user might not get through the folders above it, such as the image's /root.
    pnpm_store = pnpm.store_for(plan) if user and user[0] in (0, os.getuid()) else None
    wanted.add_pnpm_store(engine, config, pnpm_store)
    with engine_errors("create the container"):
        container = _create(engine, config)
    stream = None
    try:
        with engine_errors("start the container"):
            # Attached before the start, and silent until spoken to: nothing can arrive together with the HTTP headers.
            stream = _attach(api, container)
            api.start(container)
    except BaseException:
        if stream:
            stream.close()
        with suppress(BackendError):
            _remove(engine, container)
        raise

    own = {"TMPDIR": "/tmp"} | ({} if plan.in_image else {"HOME": PRIVATE_HOME})
    own |= {name: image.variables[name] for name in wanted.LOADER_VARIABLES if name in image.variables}
    settings: Settings = {
        "environment": encode_variables(own),
        "container": True,
        "seccomp": True,
        "expected": wanted.expected(engine, plan),
        "bounded": wanted.bounded_places(plan),
        "copies": wanted.volume_contents(plan, image),
    }
    if plan.in_image:
        settings["workdir"] = wanted.workdir_of(plan, image)
    if sockets.has_read_only_grants(plan):
        settings["connectable"] = wanted.writable_targets(plan)
    if gvisor:
        settings["max_processes"] = policy.limits.processes or DEFAULT_PROCESSES
    return Boundary(
        stream,
        settings,
        None if plan.in_image else PRIVATE_HOME,
        stop=lambda: _remove(engine, container),
        explain=lambda: _explain(engine, container, began, gvisor),
        multiplexed=True,
        pnpm_store=pnpm_store,
        other_filesystem=_OTHER_FILESYSTEM,
        warning=wanted.warning(engine, plan),
        image=image.name,
        mounter=_mounter(engine, plan, container),
        # A runtime with its own kernel may keep changes where the engine does not see them.
        commit=None
        if wanted.has_own_kernel(engine, policy)
        else partial(commit, engine, container, config, image, plan.in_image),
    )


def _mounter(engine: Engine, plan: Plan, container: str) -> NamespaceMounter | None:
    """Root may enter a container's namespaces, and so may the user of a rootless engine."""
    may_enter = os.geteuid() == 0 or engine.has("rootless")
    # With these, a command could reach a mount point while it is being made.
    has_powers = not {"DAC_OVERRIDE", "FOWNER"}.isdisjoint(plan.policy.container.capabilities)
    if not may_enter or has_powers or plan.in_image or wanted.has_own_kernel(engine, plan.policy):
        return None
    return NamespaceMounter(plan, partial(_first_process, engine, container), partial(wanted.names_inside, plan))


def _first_process(engine: Engine, container: str) -> int | None:
    try:
        process = int(engine.api.inspect_container(container)["State"]["Pid"])
    except ENGINE_ERRORS:
        return None
    # If this program is in a container or on another machine, the number means another process here. Only in the
    # container itself is one of the engine's files for it mounted as /etc/hostname.
    mounts = Path(f"/proc/{process}/mountinfo").read_bytes().splitlines()
    return process if any(container.encode() in line and b" /etc/hostname " in line for line in mounts) else None


def _user_and_image(engine: Engine, plan: Plan) -> tuple[tuple[int, int] | None, Image]:
    named, user = plan.policy.container.user, plan.container_user()
    if plan.in_image:
        found = base_image(engine.api, plan.policy.container, plan.report)
        return None if named is None else user, Image(found["Id"], found.get("Config") or {}, {})
    if engine.has("rootless") and named is None:
        user = (0, 0)  # a rootless engine shows its own user's files as root's
    if plan.home and not engine.has("rootless"):
        _hand_over(plan.home, user)
    return user, prepared_image(engine.api, plan.policy.container, user, plan.report)


def _hand_over(home: str, user: tuple[int, int]) -> None:
    try:
        if os.stat(home).st_uid != user[0]:
            os.chown(home, *user)
    except PermissionError:
        raise PolicyError(
            f"User {user[0]} of the container cannot write a persistent home of yours. Unset container.user, "
            'run as the workspace\'s owner, or set filesystem.home = "temporary".'
        ) from None


def _create(engine: Engine, config: dict[str, Any]) -> str:
    try:
        return str(engine.api.create_container_from_config(config, f"sandbox-{os.urandom(6).hex()}")["Id"])
    except docker.errors.APIError as error:
        if "bind source path does not exist" in str(error.explanation):
            raise BackendError(_OTHER_FILESYSTEM, code=OTHER_FILESYSTEM) from None
        if "runtime" in str(error.explanation).lower():
            known = ", ".join(engine.info.get("Runtimes", ()))
            raise PolicyError(f"container.runtime: {error.explanation}. This engine has: {known}.") from None
        raise


def _remove(engine: Engine, container: str) -> None:
    check_answers(engine)
    with engine_errors("remove the container"):
        remove_container(engine.api, container)


def _explain(engine: Engine, container: str, began: int, gvisor: bool) -> Ending:
    now = time.time()
    try:
        engine.hasty.ping()
        events = engine.api.events(since=began, until=f"{now + 0.2:.3f}", filters={"container": container}, decode=True)  # type: ignore[call-overload]
        latest = {event.get("Action"): event["time"] for event in events}
    except ENGINE_ERRORS:
        return Ending("the Docker engine has stopped or is restarting")
    # An earlier command may have run out of memory, and the container lived on.
    if "kill" not in latest and latest.get("oom", 0) >= latest.get("die", now) - _DYING_SECONDS:
        return Ending("the container ran out of memory", out_of_memory=True)
    return Ending("the container stopped" + (", as gVisor does past limits.processes" if gvisor else ""))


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
