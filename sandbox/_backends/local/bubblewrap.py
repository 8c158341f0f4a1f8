"""The supervisor as the first process of new namespaces, which are described by bubblewrap's options.

Our `launcher` takes the steps, since a fork of the warm interpreter can do that and then be the supervisor. bwrap
takes them where the launcher may not: AppArmor often grants user namespaces to bwrap alone.
"""

import errno
import functools
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

from ..._base.errors import BackendError
from ..._base.places import PRIVATE_HOME
from ..._policy.model import SandboxPolicy
from ..._programs import forking, kernel, starting
from ..._programs.interpreter import INTERPRETER
from ..._programs.starting import Child, Descriptors
from ..._supervisor import BOOT, FLAGS, landlock, seccomp
from .. import pnpm, sockets
from ..environment import encode_variables
from ..mounter import Handle, NamespaceMounter, open_mount_namespace
from ..plan import MEMORY_SHARE, Boundary, Plan
from . import bwrap, host_paths, root, scope
from .process import UNLIMITED, launch, start_program

if TYPE_CHECKING:
    from ..._supervisor.main import Settings

_ISOLATION = (
    "--unshare-user",
    "--unshare-pid",
    "--unshare-ipc",
    "--unshare-uts",
    "--unshare-cgroup-try",
    "--as-pid-1",  # When the supervisor ends, the kernel then kills all that is inside.
    "--new-session",
    "--cap-drop",
    "ALL",
)
_SUPERVISOR = (INTERPRETER, *FLAGS, "-c", BOOT, root.PACKAGE_INSIDE)
# These say nothing about the mechanism. An obstacle is remembered, and a weaker mechanism is picked from then on.
_TEMPORARY_ERRORS = (errno.EMFILE, errno.ENFILE, errno.EAGAIN, errno.ENOMEM)
_SECONDS = 20  # For what takes milliseconds, unless the machine is overloaded.

# What `obstacle` has found missing: a "launcher" that works, or bwrap's "--size", which came with its version 0.7.
_lacking: set[str] = set()


def _uses_bwrap() -> bool:
    if forking.is_wanted() and "launcher" not in _lacking:
        return False
    return bwrap.program() is not None


@functools.cache
def obstacle() -> str | None:
    if sys.platform != "linux" or os.uname().machine not in seccomp.ARCHITECTURES:
        return "it needs Linux on x86-64 or ARM64"
    try:
        return _try_launcher_then_bwrap()
    except (OSError, subprocess.TimeoutExpired) as error:
        if isinstance(error, OSError) and error.errno in _TEMPORARY_ERRORS:
            raise BackendError(f"No sandbox could be tried ({error}). Try again.", code="out_of_resources") from None
        return f"no trial could be run ({error})"


def _try_launcher_then_bwrap() -> str | None:
    """Each builds a root in all the namespaces that a sandbox can need."""
    options = [*_ISOLATION, "--unshare-net", "--proc", "/proc", "--dev", "/dev"]
    # Binding all of / could fail by chance, since the mounts of other containers come and go below it.
    for path in ("/usr", "/etc", "/nix/store", *host_paths.TOP_LEVEL):
        options += ("--ro-bind-try", path, path)
    with_size = [*options, "--size", "4096", "--tmpfs", "/tmp"]

    if not _uses_bwrap():
        with kernel.memory_file(_encoded(with_size)) as file:
            trial = starting.run(["launcher", "try", file.fileno()], _SECONDS, further=[file.fileno()])
        if trial.status == 0:
            return None
        _lacking.add("launcher")
        if bwrap.program() is None:
            message = trial.stderr.decode(errors="replace").strip()[:200]
            return (
                f"Python may not make namespaces ({message}), and bwrap is not installed (the package is `bubblewrap`)"
            )

    failure = bwrap.failure_of(with_size)
    if failure and "Unknown option --size" in failure:
        _lacking.add("--size")
        failure = bwrap.failure_of(options)
    if failure is None:
        return None
    return (
        f"{failure} (it needs unprivileged user namespaces; "
        "on Ubuntu 24.04 and later, an AppArmor profile that allows them for bwrap)"
    )


def _encoded(options: list[str]) -> bytes:
    """The options go in a file, since systemd-run would expand a `$` in a path."""
    return os.fsencode("\0".join(options) + "\0")


def gaps(policy: SandboxPolicy) -> list[str]:
    if any(policy.limits.of_cgroups.values()):
        found = [f"limits.{name} is not set" for name, limit in policy.limits.of_cgroups.items() if not limit]
    else:
        found = [UNLIMITED]
    if "--size" in _lacking and not policy.limits.memory:
        found.append("/tmp and the home may each take half of the machine's memory (bubblewrap 0.7 can bound them)")
    if not policy.filesystem.confine:
        found.append("commands can read and change all that you can, and reach the host's Unix sockets")
    if policy.network == "open" and landlock.kernel_abi() < landlock.ABI_SCOPES:
        found.append("commands can reach the host's abstract Unix sockets (closed from Linux 6.12, with Landlock)")
    return found


class _Files(ExitStack):
    """The files that the launcher or bwrap inherits. Our copies close with the block."""

    def __init__(self) -> None:
        super().__init__()
        self.fds: list[int] = []

    def pass_content(self, content: bytes) -> str:
        """Returns the number of a descriptor from which it can be read."""
        fd = self.enter_context(kernel.memory_file(content)).fileno()
        self.fds.append(fd)
        return str(fd)


def start(plan: Plan) -> Boundary:
    policy = plan.policy
    settings = _settings(plan)
    home = None
    if policy.filesystem.confine:
        home = PRIVATE_HOME
        plan = sockets.with_sockets_masked(plan)
        settings["bounded"] = root.tmpfs_directories(plan)

    scope_command: list[str] = []
    options = list(_ISOLATION)
    if policy.network != "open":
        options.append("--unshare-net")
    if limit_names := [name for name, limit in policy.limits.of_cgroups.items() if limit]:
        scope_command, cgroup = scope.new_scope(policy.limits)
        # The supervisor reads its limits there. If it were writable, a command could raise them.
        options += ("--ro-bind", cgroup, "/sys/fs/cgroup")
        settings["cgroup"] = True
        settings["expected"] = {"limits": limit_names}

    pnpm_store = pnpm.store_for(plan)
    with _Files() as files:
        options += root.options(plan, files.pass_content, pnpm_store, can_set_sizes="--size" not in _lacking)
        start_with = _start_with_bwrap if _uses_bwrap() else _start_with_launcher
        boundary = start_with(plan, settings, options, files, scope_command)
    return replace(boundary, home=home, pnpm_store=pnpm_store)


def _start_with_bwrap(
    plan: Plan, settings: "Settings", options: list[str], files: _Files, scope_command: Sequence[str]
) -> Boundary:
    def start_bwrap(streams: Descriptors) -> Child:
        return bwrap.start(plan, options_fd, _SUPERVISOR, streams._replace(further=files.fds), scope_command)

    options_fd = files.pass_content(_encoded(options))
    settings["die_with_parent"] = True  # The host knows only bwrap, and kills that if the sandbox does not end.
    boundary = launch(settings, home=None, starter=start_bwrap)
    assert boundary.pid is not None
    boundary.retry_on_message = bwrap.MOUNT_RACE_MESSAGE
    find_supervisor = functools.partial(bwrap.supervisor_of, boundary.pid)
    boundary.mounter = _mounter(plan, functools.partial(open_mount_namespace, find_supervisor))
    return boundary


def _start_with_launcher(
    plan: Plan, settings: "Settings", options: list[str], files: _Files, scope_command: Sequence[str]
) -> Boundary:
    mount_namespace: Handle | None = None

    def start_launcher(streams: Descriptors) -> Child:
        nonlocal mount_namespace
        report, their_report = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with report:
            with their_report:
                words = ["launcher", "start", options_fd, ",".join(map(str, overlay)), their_report.fileno()]
                fds = streams._replace(further=[*files.fds, *overlay, their_report.fileno()])
                launcher = start_program([*words, *_SUPERVISOR], fds, scope_command)
            child, mount_namespace = _read_report(report, launcher)
        return child

    if isinstance(plan.policy.network, tuple):
        options = [*options, "--open-low-ports"]
    options_fd = files.pass_content(_encoded(options))
    overlay = plan.overlay.namespaces if plan.overlay else ()
    boundary = launch(settings, home=None, starter=start_launcher)
    if mount_namespace is None:
        return boundary  # The launcher has failed. Its stream ends, and its standard error says why.

    ending = ExitStack()
    ending.callback(boundary.stop)
    ending.callback(mount_namespace.close)
    return replace(boundary, stop=ending.close, mounter=_mounter(plan, mount_namespace.open))


def _read_report(report: socket.socket, launcher: Child) -> tuple[Child, Handle | None]:
    """Returns the process whose end is the sandbox's, and the mount namespace.

    The host could not open that later, since the supervisor is closed to every process of its user.
    """
    report.settimeout(_SECONDS)
    try:
        pid, fds = forking.receive(report, 2)
    except OSError:
        starting.kill(launcher)
        raise
    if not fds:
        return launcher, None
    supervisor, mount_namespace = fds
    if isinstance(launcher, forking.Fork):  # It has ended, and left the supervisor to the warm interpreter.
        launcher.forget()
        return forking.Fork(int(pid), supervisor), Handle(mount_namespace)
    os.close(supervisor)
    return launcher, Handle(mount_namespace)


def _mounter(plan: Plan, open_namespace: Callable[[], int]) -> NamespaceMounter:
    return NamespaceMounter(plan, open_namespace, lambda path: [path])


def _settings(plan: Plan) -> "Settings":
    shares_network = plan.policy.network == "open"
    settings: Settings = {
        "environment": {},
        "seccomp": True,
        "memory_share": MEMORY_SHARE,
        "close_abstract_sockets": shares_network and landlock.kernel_abi() >= landlock.ABI_SCOPES,
    }
    if plan.policy.filesystem.confine:
        variables = {"HOME": PRIVATE_HOME, "TMPDIR": "/tmp", **host_paths.toolchain_variables(plan)}
        settings["environment"] = encode_variables(variables)
        if sockets.has_read_only_grants(plan):
            settings["connectable"] = [mount.path for mount in plan.mounts if mount.kind == "writable"]
    return settings
