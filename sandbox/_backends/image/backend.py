"""The supervisor as the first process of new namespaces, whose root is an overlay of an image's layers."""

import errno
import marshal
import os
import socket
import sys
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from ..._base.errors import BackendError, PolicyError, RequestError, SandboxError
from ..._base.places import NO_SPACE, PRIVATE_HOME, state_is_full, writing_state
from ..._base.text import printable
from ..._git.disk import Disk
from ..._policy.model import SandboxPolicy
from ..._policy.sections import Limits
from ..._programs import forking, interpreter
from ..._programs.starting import Child, Descriptors
from ..._state.sweeps import sweep_now_and_then
from ..._supervisor import kernel, landlock, seccomp
from .. import disk_usage, machine, sockets
from ..local import scope
from ..local.process import UNLIMITED, launch, start_program
from ..mounter import Handle, NamespaceMounter
from ..plan import Boundary, Plan
from . import ids, layout, network, store
from .bundles import bundles_for
from .pulling import image_for
from .store import Image, WorkFolder

_START_SECONDS = 120  # For what takes milliseconds, unless the machine is overloaded.
_TEMPORARY_ERRORS = (errno.EMFILE, errno.ENFILE, errno.EAGAIN, errno.ENOMEM)
_PROCESSORS = "/sys/devices/system/cpu"


class _Handles(NamedTuple):
    """What the launcher has sent from inside."""

    mount_namespace: Handle
    proc: Handle


def obstacle() -> str | None:
    if sys.platform != "linux" or os.uname().machine not in seccomp.ARCHITECTURES or not kernel.is_at_least(5, 12):
        return "it needs Linux 5.12 or later, on x86-64 or ARM64"
    # `gaps` must not block, so what it asks is found out here, and remembered.
    network.obstacle()
    _can_apply_all_limits()
    try:
        ids.own_ids()
    except ids.ProgramError as error:
        return (
            f"{error} (it needs unprivileged user namespaces; "
            "on Ubuntu 24.04 and later, an AppArmor profile that allows them for this Python)"
        )
    except OSError as error:
        if error.errno in _TEMPORARY_ERRORS:
            raise BackendError(f"No namespace could be made ({error}). Try again.", code="out_of_resources") from None
        return f"no user namespace can be set up ({error})"
    return None


@cache
def _can_apply_all_limits() -> bool:
    return scope.obstacle(Limits(memory=1 << 30, cpus=1, processes=1024)) is None  # The amounts do not matter.


def _with_default_limits(policy: SandboxPolicy) -> SandboxPolicy:
    """A machine has the limits that an engine would give it, where systemd can apply them."""
    if not (policy.container.machine and _can_apply_all_limits()):
        return policy
    limits = policy.limits.model_copy(update=policy.container_limits._asdict())
    return policy.model_copy(update={"limits": limits})


def gaps(policy: SandboxPolicy) -> list[str]:
    policy = _with_default_limits(policy)
    if any(policy.limits.of_cgroups.values()):
        found = [f"limits.{name} is not set" for name, limit in policy.limits.of_cgroups.items() if not limit]
    else:
        found = [UNLIMITED]
    if policy.limits.disk:
        found.append(disk_usage.GAP)
    else:
        found.append("what commands write among the image's own files can fill the disk of the state directory")
    if policy.network == "open":
        found += _gaps_of_open_network()
    if reason := ids.own_ids().why_only_root:
        found.append(
            f"owners and users are not real, since {reason}: root owns every file, and where root may use `chown` or "
            "`su`, they report success and change nothing"
        )
    return found


def _gaps_of_open_network() -> list[str]:
    reason = network.obstacle()
    if reason is None:
        return ["commands can reach whatever the host can, and its services, but for those on its loopback"]
    found = [f"commands share the host's loopback and ports, and cannot listen below 1024, since {reason}"]
    if landlock.kernel_abi() < landlock.ABI_SCOPES:
        found.append("commands can reach the host's abstract Unix sockets (closed from Linux 6.12, with Landlock)")
    return found


def engine_in_use() -> str | None:
    return None


def hides_cgroup(policy: SandboxPolicy) -> bool:
    return not _with_default_limits(policy).limits.cpus  # There is no quota by default.


def start(plan: Plan) -> Boundary:
    if plan.policy.gpus:
        raise PolicyError("gpus: an image with no daemon lacks the host's driver libraries. Use Docker, or no image.")
    if plan.policy.container.workdir == "/" and not plan.in_image:
        raise PolicyError("container.workdir: a directory of the host cannot be mounted at '/'. Name another.")
    plan = sockets.with_sockets_masked(replace(plan, policy=_with_default_limits(plan.policy)))
    shares_network = plan.policy.network == "open" and network.obstacle() is not None
    with writing_state(), ExitStack() as ending:
        sweep_now_and_then(_sweep_quietly)
        folder = ending.enter_context(WorkFolder.new())
        image = image_for(plan, folder)
        boundary, handles = _launch(plan, image, folder, shares_network)
        ending.callback(boundary.stop)
        for handle in handles:
            ending.callback(handle.close)
        ending.callback(boundary.stream.close)
        assert boundary.pid is not None
        if plan.policy.network == "open" and not shares_network:
            ending.callback(network.connect(boundary.pid))
        stop = ending.pop_all().close

    return replace(
        boundary,
        stop=stop,
        scratch=machine.SCRATCH if plan.is_whole_machine else Boundary.scratch,
        start_up=machine.start_up(plan.policy, image.config),
        warning=_warning(plan, image),
        image=store.STORED + image.key,
        commit=partial(_save, folder, boundary.pid, image),
        mounter=_mounter(plan, handles.mount_namespace),
        disk_usage=partial(_disk_usage, folder, handles.proc),
    )


def _warning(plan: Plan, image: Image) -> str | None:
    notices = [machine.skipped_entrypoint(plan.policy, image.config)]
    reason = ids.own_ids().why_only_root
    if reason and {"CHOWN", "SETUID", "SETGID"} & set(layout.capabilities(plan)):
        notices.append(f"Root is the only user here, so `chown` and `su` only seem to work: {reason}.")
    return " ".join(filter(None, notices)) or None


def _sweep_quietly() -> list[str]:
    with suppress(SandboxError, OSError):  # `sandbox prune` reports it.
        return store.sweep_work()
    return []


def _launch(plan: Plan, image: Image, folder: WorkFolder, shares_network: bool) -> tuple[Boundary, _Handles]:
    policy = plan.policy
    own_ids = ids.own_ids()
    settings = layout.supervisor_settings(plan, image)
    if sockets.has_read_only_grants(plan):
        settings["connectable"] = layout.writable_targets(plan)
    own_mounts = bundles_for(plan, folder)
    name_servers = network.NAME_SERVERS if policy.network == "open" else b""
    if shares_network:
        name_servers = Disk().read("/etc/resolv.conf") or b""
        own_mounts[_PROCESSORS] = _PROCESSORS  # Only a network's owner can mount a /sys.
    scope_command: list[str] = []
    if any(policy.limits.of_cgroups.values()):
        scope_command, own_mounts["/sys/fs/cgroup"] = scope.new_scope(policy.limits)
        settings["cgroup"] = True

    host = layout.Host(
        is_root=os.geteuid() == 0,
        has_only_root=own_ids.why_only_root is not None,
        hostname=folder.path.name,
        shares_network=shares_network,
        name_servers=name_servers,
        closes_abstract_sockets=shares_network and landlock.kernel_abi() >= landlock.ABI_SCOPES,
        own_mounts=own_mounts,
    )
    (folder.path / "spec").write_bytes(marshal.dumps(dict(layout.spec(plan, image, host))))
    status, their_status = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)

    def start_launcher(streams: Descriptors) -> Child:
        fds = [own_ids.namespace, folder.lock, their_status.fileno()]
        return start_program(["image.start", *fds], streams._replace(further=fds), scope_command)

    with status:
        with their_status:
            boundary = launch(settings, home=None if plan.in_image else PRIVATE_HOME, starter=start_launcher)
        handles, failure = _read_status(status)
    if failure:
        for handle in handles:
            handle.close()
        boundary.stream.close()
        boundary.stop()
        raise _start_error(image, failure)
    return boundary, _Handles(*handles)


def _read_status(status: socket.socket) -> tuple[list[Handle], bytes]:
    """The handles, and the launcher's failure if it has one. The socket closes when it has become the supervisor."""
    status.settimeout(_START_SECONDS)
    fds: list[int] = []
    try:
        message, fds = forking.receive(status, len(_Handles._fields))
        if fds:
            message = status.recv(4096)
        elif not message:
            message = b"%d its launcher has ended" % errno.ESRCH
    except OSError as error:
        message = f"{error.errno or errno.ETIMEDOUT} its launcher does not answer ({error})".encode()
    return [Handle(fd) for fd in fds], message


def _start_error(image: Image, failure: bytes) -> SandboxError:
    number, _, reason = failure.decode(errors="replace").partition(" ")
    if int(number) in NO_SPACE:
        return state_is_full()
    message = f"The image {image.name} cannot be started: {printable(reason[:500])}."
    return BackendError(message) if int(number) else PolicyError(message, code="unenforceable_policy")


def _mounter(plan: Plan, mount_namespace: Handle) -> NamespaceMounter | None:
    """What adds mounts to the running sandbox, where that is both possible and safe."""
    if plan.in_image or os.geteuid() == 0:  # Root's later mounts would lack the mapping of ids.
        return None
    # With either capability, a command could reach a mount point while it is being made.
    if {"DAC_OVERRIDE", "FOWNER"} & set(layout.capabilities(plan)):
        return None
    return NamespaceMounter(plan, mount_namespace.open, lambda path: [plan.inside(path)])


def _disk_usage(folder: WorkFolder, proc: Handle) -> int:
    changes = [str(folder.path / "upper")]
    if os.geteuid() == 0:
        used = disk_usage.of_directories(changes)
    else:  # Outside the namespace, a folder's mode or owner could keep us out.
        namespace = ids.own_ids().namespace
        used = disk_usage.of_directories(
            changes, ids.command("execute", namespace), [namespace], interpreter.variables()
        )
    try:
        fd = proc.open()
    except ProcessLookupError:
        return used
    try:
        return used + disk_usage.of_deleted_files(f"/proc/self/fd/{fd}")
    finally:
        os.close(fd)


def _save(folder: WorkFolder, launcher: int, image: Image, tag: str) -> str:
    """Add the sandbox's changes to its image as one more layer, and return the name of the result."""
    if len(image.layers) >= store.MAX_LAYERS:
        raise RequestError(
            f"This sandbox has {store.MAX_LAYERS} layers, and each snapshot of a fork adds one. Go on from an earlier "
            "snapshot, or from an image that has the changes."
        )
    key = store.snapshot_key(tag)
    files = folder.begin_layer(key)
    try:
        ids.run("save", folder.path, launcher, files.relative_to(folder.path), holding=folder.lock)
    except (ids.ProgramError, OSError, SandboxError) as error:
        _discard(files.parent)
        if isinstance(error, ids.ProgramError):
            raise BackendError(f"The sandbox's files could not be saved: {error}. No snapshot was taken.") from None
        raise
    folder.finish_layer(key)
    folder.add(replace(image, key=key, layers=[*image.layers, key]))
    return store.STORED + key


def _discard(partial_copy: Path) -> None:
    """It would go with the sandbox's folder, but it may be what has filled the disk."""
    with suppress(ids.ProgramError):
        ids.run("trees", "remove", partial_copy)
