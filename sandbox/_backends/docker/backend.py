"""The supervisor as a container's first process, reached through the engine's attach stream."""

import os
import re
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..._base.errors import BackendError, PolicyError
from ..._base.places import PRIVATE_HOME
from ..._policy.model import SandboxPolicy, builds_with_network
from .. import machine, pnpm, sockets
from ..environment import encode_variables
from ..link import Ending
from ..mounter import NamespaceMounter, open_mount_namespace
from ..plan import Boundary, Plan
from ..pnpm_store import Store
from . import container, disk, gpus, kept, starting
from .engine import ENGINE_ERRORS, DockerEngine, connect, require_answer
from .images import Image, User, base_image, prepared_image
from .owners import kept_labels, owner_labels
from .saving import commit
from .volumes import kit_volume, mask_volume

if TYPE_CHECKING:
    from ..._supervisor.main import Settings

BUILD_GAP = "a build runs as under `docker build`, with no limits, and may reach whatever the engine can"
# Running out of memory is taken for the cause of a container's end if it came at most this long before.
_OOM_TO_EXIT_SECONDS = 5
# The engine may record a container's last events a moment after its stream has ended.
_LATE_EVENT_SECONDS = 0.2


def obstacle() -> str | None:
    try:
        require_answer(connect())
    except BackendError as error:
        return str(error)
    return None


def gaps(policy: SandboxPolicy) -> list[str]:
    found = []
    if None in policy.limits.of_cgroups.values():
        found.append("a limit that the policy does not name is dropped, with a notice, if the engine lacks its cgroup")
    if policy.network == "open":
        found.append("commands can reach whatever the engine's bridge network can, the host's services included")
    if policy.container.dockerfile and builds_with_network(policy):
        found.append(BUILD_GAP)
    if policy.limits.disk:
        found += disk.gaps()
    elif policy.container.writable_root:
        found.append("commands can change the container's own files, and fill the engine's disk")
    if container.is_gvisor(policy.container.runtime):
        found.append("under gVisor, running out of memory or a fork bomb may end the container, which is replaced")
        found.append("under gVisor before 2023, commands can stop or pose as the supervisor, and outlive a deadline")
    return found


def engine_in_use() -> str:
    return connect().describe()


def hides_cgroup(policy: SandboxPolicy) -> bool:
    return container.uses_gvisor(connect(), policy)


def start(plan: Plan) -> Boundary:
    engine = connect()
    # This comes first since it refuses a runtime that the engine would ignore, and a pull takes long.
    uses_gvisor = container.uses_gvisor(engine, plan.policy)
    require_answer(engine)
    disk.require_measurable(engine, plan)
    earlier = None
    if plan.keep:
        earlier = kept.find(engine, plan.keep.id)
        plan = starting.with_kept_image(engine, plan, earlier)
    user, image = _user_and_image(engine, plan)
    began = int(time.time())
    plan = sockets.with_sockets_masked(plan)

    config = _configuration(engine, plan, image, user)
    pnpm_store = _pnpm_store(plan, user)
    container.add_pnpm_store(engine, config, pnpm_store)
    if plan.membership:
        plan.membership.adjust(config)
    try:
        if plan.keep:
            started = starting.start_kept(engine, plan, config, image, earlier)
        else:
            started = starting.start_new(engine, plan, config, f"sandbox-{os.urandom(6).hex()}")
    except BackendError as error:
        gpus.raise_if_refused(plan.policy, str(error))
        raise

    container_id = started.container_id
    # A runtime with its own kernel may keep changes where the engine does not see them.
    commit_container = None
    if not container.has_own_kernel(engine, plan.policy):
        commit_container = partial(commit, engine, container_id, config, image, plan.in_image)
    own_files = plan.membership.own_files if plan.membership else []
    meter = disk.Meter(engine, container_id, partial(_supervisor_pid, engine, container_id), own_files)
    return Boundary(
        started.stream,
        _supervisor_settings(engine, plan, image, started.key),
        found=started.found,
        home=None if plan.in_image else PRIVATE_HOME,
        stop=partial(kept.stop if plan.keep and plan.in_image else starting.remove, engine, container_id),
        explain=partial(_explain_ending, engine, container_id, began, uses_gvisor),
        multiplexed=True,
        pnpm_store=pnpm_store,
        other_filesystem=starting.NOT_OUR_FILES,
        warning=container.warning(engine, plan, image),
        scratch=machine.SCRATCH if plan.is_whole_machine else Boundary.scratch,
        start_up=machine.start_up(plan.policy, image.config),
        image=image.name,
        mounter=_mounter(engine, plan, container_id),
        commit=commit_container,
        disk_usage=meter.usage,
    )


def _user_and_image(engine: DockerEngine, plan: Plan) -> tuple[User | None, Image]:
    """Who runs commands, and in which image. A user of None is one that the engine looks up in the image."""
    settings = plan.policy.container
    if plan.in_image:
        details = base_image(engine.api, settings, plan.report)
        image = Image(details["Id"], details.get("Config") or {}, {})
        has_known_ids = settings.user is not None and re.fullmatch(r"root|[0-9:]+", settings.user)
        if has_known_ids and not settings.machine:  # A machine's user has the groups that the image gives it.
            return plan.container_user(), image
        return None, image

    if settings.workdir == "/":
        raise PolicyError("container.workdir: a directory of the host cannot be mounted at '/'. Name another.")
    user = plan.container_user()
    if engine.has("rootless"):
        if settings.user is None:
            user = (0, 0)  # A rootless engine shows the files of its own user as root's.
    elif plan.home:
        _chown_home(plan.home, user)
    return user, prepared_image(engine.api, settings, user, plan.report)


def _chown_home(home: str, user: User) -> None:
    uid, gid = user
    try:
        if os.stat(home).st_uid != uid:
            os.chown(home, uid, gid)
    except PermissionError:
        raise PolicyError(
            f"User {uid} of the container cannot write a persistent home of yours. Unset container.user, "
            'run as the workspace\'s owner, or set filesystem.home = "temporary".'
        ) from None


def _configuration(engine: DockerEngine, plan: Plan, image: Image, user: User | None) -> dict[str, Any]:
    """The request that creates the container. The volumes that it names are made here."""
    masks = None
    if container.needs_mask_volume(engine, plan):
        masks = mask_volume(engine, image.name)
    programs = None
    if plan.needs_kit:
        programs = kit_volume(engine, image.name)
    config = container.configuration(engine, plan, image, user, masks, programs)
    config["HostConfig"] |= disk.quota(engine, plan)
    config["Labels"] = kept_labels(plan) if plan.keep else owner_labels(plan.workspace)
    return config


def _pnpm_store(plan: Plan, user: User | None) -> Store | None:
    if user is None:
        return None
    uid, _ = user
    if uid not in (0, os.getuid()):
        # Another user might not be allowed through the folders above the store, such as the image's /root.
        return None
    return pnpm.store_for(plan)


def _supervisor_settings(engine: DockerEngine, plan: Plan, image: Image, key: bytes) -> "Settings":
    """`key` is what a later owner of a kept sandbox must show."""
    variables = {}
    if not plan.policy.container.machine:
        variables["TMPDIR"] = "/tmp"
    if not plan.in_image:
        variables["HOME"] = PRIVATE_HOME
    variables |= container.loader_variables(image)

    settings: Settings = {
        "environment": encode_variables(variables),
        "container": True,
        "seccomp": not plan.is_whole_machine,  # Our filter would rule out set-id programs. The engine's stays.
        "expected": container.expected(engine, plan),
        "bounded": container.size_limited_paths(plan),
        "copies": container.volume_copies(plan, image),
    }
    if plan.is_whole_machine:
        settings |= machine.root_supervisor_settings(plan.policy, image.config)
        settings["environment"] |= encode_variables(variables)
    elif plan.policy.container.machine:
        settings["machine"] = True
    if plan.in_image:
        settings["workdir"] = container.workdir_of(plan, image)
    if sockets.has_read_only_grants(plan):
        settings["connectable"] = container.writable_targets(plan)
    if container.uses_gvisor(engine, plan.policy):
        settings["max_processes"] = plan.policy.container_limits.processes
    if plan.keep:
        settings["kept"] = (key, plan.keep.linger)
        settings["unwatched"] = True
        if plan.in_image and container.has_own_kernel(engine, plan.policy):
            settings["directories"] = [kept.MARK]
    return settings


def _mounter(engine: DockerEngine, plan: Plan, container_id: str) -> NamespaceMounter | None:
    """What adds mounts to the running container, where that is both possible and safe."""
    # Root may enter a container's namespaces, and so may the user of a rootless engine.
    if os.geteuid() != 0 and not engine.has("rootless"):
        return None
    # With either capability, a command could reach a mount point while it is being made.
    capabilities = container.capabilities(plan)
    if "DAC_OVERRIDE" in capabilities or "FOWNER" in capabilities:
        return None
    if plan.in_image or container.has_own_kernel(engine, plan.policy):
        return None
    find_pid = partial(_supervisor_pid, engine, container_id)
    return NamespaceMounter(plan, partial(open_mount_namespace, find_pid), partial(container.paths_inside, plan))


def _supervisor_pid(engine: DockerEngine, container_id: str) -> int | None:
    try:
        pid = int(engine.api.inspect_container(container_id)["State"]["Pid"])
    except ENGINE_ERRORS:
        return None
    # If this program is in a container or on another machine, that number means another process here,
    # whose namespaces we must not enter. Only the right one has /etc/hostname mounted from a path
    # with the container's id in it.
    for line in Path(f"/proc/{pid}/mountinfo").read_bytes().splitlines():
        if container_id.encode() in line and b" /etc/hostname " in line:
            return pid
    return None


def _explain_ending(engine: DockerEngine, container_id: str, began: int, uses_gvisor: bool) -> Ending:
    """The container has removed itself, so only the engine's events can say what happened."""
    now = time.time()
    until = f"{now + _LATE_EVENT_SECONDS:.3f}"
    api: Any = engine.api  # The client's annotations do not allow a fraction of a second.
    try:
        engine.ping_api.ping()
        events = api.events(since=began, until=until, filters={"container": container_id}, decode=True)
        last_times = {event.get("Action"): event["time"] for event in events}
    except ENGINE_ERRORS:
        return Ending("the Docker engine has stopped or is restarting")

    # An old event proves nothing: a command may have run out of memory while the container lived on.
    ended = last_times.get("die", now)
    has_recent_oom = last_times.get("oom", 0) >= ended - _OOM_TO_EXIT_SECONDS
    if has_recent_oom and "kill" not in last_times:
        return Ending("the container ran out of memory", out_of_memory=True)
    if uses_gvisor:
        return Ending("the container stopped, as gVisor does past limits.processes")
    return Ending("the container stopped")
