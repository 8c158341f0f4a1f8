"""The supervisor as the first process of new namespaces, made by bubblewrap or, if that is missing, by `launcher`."""

import ctypes
import errno
import functools
import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

from ..._base.errors import BackendError
from ..._base.places import PACKAGE, PRIVATE_HOME
from ..._policy.model import SandboxPolicy
from ..._supervisor import FLAGS, landlock, seccomp
from .. import pnpm, sockets
from ..environment import encode_variables
from ..mounter import NamespaceMounter, only_child
from ..plan import MEMORY_SHARE, Boundary, Plan
from . import host_paths, root, scope
from .process import INTERPRETER, UNLIMITED, launch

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
# PATH is not searched for bwrap, since it may lead into the workspace.
_SYSTEM_PATH = "/usr/bin:/usr/local/bin:/bin:/run/current-system/sw/bin"
# bwrap remounts all that lies below a bound path. It fails with these words if the host removes one of those
# mounts meanwhile.
_MOUNT_RACE_MESSAGE = "Can't bind mount"
# These say nothing about bubblewrap. An obstacle is remembered, and a weaker mechanism is picked from then on.
_TEMPORARY_ERRORS = (errno.EMFILE, errno.ENFILE, errno.EAGAIN, errno.ENOMEM)
_HELPER_SECONDS = 20  # For programs that take milliseconds, unless the machine is overloaded.
_MFD_CLOEXEC = 1

# What `obstacle` has found missing: "bwrap" itself, or "--size", which came with its version 0.7.
_lacking: set[str] = set()


def _program() -> str | None:
    return shutil.which("bwrap", path=_SYSTEM_PATH)


def _command() -> list[str]:
    """bwrap or our launcher, which take the same options."""
    if program := _program():
        return [program]
    return [INTERPRETER, *FLAGS, str(PACKAGE / "_backends/local/launcher.py")]


@functools.cache
def obstacle() -> str | None:
    if sys.platform != "linux" or os.uname().machine not in seccomp.ARCHITECTURES:
        return "it needs Linux on x86-64 or ARM64"
    if _program() is None:
        _lacking.add("bwrap")
    try:
        trial = _run_trial("--size", "4096", "--tmpfs", "/tmp")
        if b"Unknown option --size" in trial.stderr:
            _lacking.add("--size")
            trial = _run_trial()
    except (OSError, subprocess.TimeoutExpired) as error:
        if isinstance(error, OSError) and error.errno in _TEMPORARY_ERRORS:
            raise BackendError(f"bwrap could not be tried ({error}). Try again.", code="out_of_resources") from None
        return f"bwrap cannot be run ({error})"
    if trial.returncode == 0:
        return None
    message = trial.stderr.decode(errors="replace").strip()[:200]
    if "bwrap" in _lacking:
        return f"bwrap is not installed (the package is `bubblewrap`), and Python may not make namespaces ({message})"
    return (
        f"{message} (it needs unprivileged user namespaces; "
        "on Ubuntu 24.04 and later, an AppArmor profile that allows them for bwrap)"
    )


def _run_trial(*further_options: str) -> "subprocess.CompletedProcess[bytes]":
    """Run a shell that does nothing, in all the namespaces that a sandbox can need."""
    command = [*_command(), *_ISOLATION, "--unshare-net", "--proc", "/proc", "--dev", "/dev"]
    # Binding all of / could fail by chance, since the mounts of other containers come and go below it.
    for path in ("/usr", "/etc", "/nix/store", *host_paths.TOP_LEVEL):
        command += ("--ro-bind-try", path, path)
    command += (*further_options, "--", "/bin/sh", "-c", ":")
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_HELPER_SECONDS)


def gaps(policy: SandboxPolicy) -> list[str]:
    if any(policy.limits.of_cgroups.values()):
        found = [f"limits.{name} is not set" for name, limit in policy.limits.of_cgroups.items() if not limit]
    else:
        found = [UNLIMITED]
    if "bwrap" in _lacking:
        found.append("(not a gap in safety) bwrap is not installed, so this package's own launcher takes its steps")
    if "--size" in _lacking and not policy.limits.memory:
        found.append("/tmp and the home may each take half of the machine's memory (bubblewrap 0.7 can bound them)")
    if not policy.filesystem.confine:
        found.append("commands can read and change all that you can, and reach the host's Unix sockets")
    if policy.network == "open" and landlock.kernel_abi() < landlock.ABI_SCOPES:
        found.append("commands can reach the host's abstract Unix sockets (closed from Linux 6.12, with Landlock)")
    return found


class _Inherited(ExitStack):
    """The descriptors that bwrap inherits. Our copies of those that are made here close with the block."""

    def __init__(self) -> None:
        super().__init__()
        self.fds: list[int] = []

    def pass_content(self, content: bytes) -> str:
        """Returns the number of a descriptor from which bwrap can read it."""
        fd = _memory_file()
        self.callback(os.close, fd)
        self.fds.append(fd)
        os.pwrite(fd, content, 0)
        return str(fd)

    def pass_socket(self) -> tuple[socket.socket, socket.socket]:
        """Returns our end and bwrap's."""
        ours, theirs = socket.socketpair()
        self.enter_context(ours)
        self.enter_context(theirs)
        self.fds.append(theirs.fileno())
        return ours, theirs


def start(plan: Plan) -> Boundary:
    """The command line nests: systemd-run for limits, the overlay's namespaces, bwrap, and the supervisor."""
    policy = plan.policy
    settings = _settings(plan)
    home = None
    if policy.filesystem.confine:
        home = PRIVATE_HOME
        plan = sockets.with_sockets_masked(plan)
        settings["bounded"] = root.tmpfs_directories(plan)

    wrapper: list[str] = []
    options = list(_ISOLATION)
    if policy.network != "open":
        options.append("--unshare-net")
    if limit_names := [name for name, limit in policy.limits.of_cgroups.items() if limit]:
        wrapper, cgroup = scope.new_scope(policy.limits)
        # The supervisor reads its limits there. If it were writable, a command could raise them.
        options += ("--ro-bind", cgroup, "/sys/fs/cgroup")
        settings["cgroup"] = True
        settings["expected"] = {"limits": limit_names}

    pnpm_store = pnpm.store_for(plan)
    has_allow_list = isinstance(policy.network, tuple)
    with _Inherited() as inherited:
        options += root.options(plan, inherited.pass_content, pnpm_store, can_set_sizes="--size" not in _lacking)
        if has_allow_list:
            info, their_info = inherited.pass_socket()
            options += ("--info-fd", str(their_info.fileno()))
        if plan.overlay:
            wrapper += plan.overlay.entrance
            inherited.fds += plan.overlay.namespaces
        # The options go in a file, since systemd-run would expand a `$` in a path.
        options_fd = inherited.pass_content(os.fsencode("\0".join(options) + "\0"))
        wrapper += (*_command(), "--args", options_fd, "--")
        boundary = launch(settings, home=home, wrapper=wrapper, package=root.PACKAGE_INSIDE, fds=inherited.fds)
        if has_allow_list:
            their_info.close()  # Otherwise bwrap's answer would never end.
            _open_low_ports(info)

    boundary.retry_on_message = _MOUNT_RACE_MESSAGE
    boundary.pnpm_store = pnpm_store
    if boundary.pid:
        find_supervisor = functools.partial(only_child, boundary.pid)
        boundary.mounter = NamespaceMounter(plan, find_supervisor, lambda path: [path])
    return boundary


def _settings(plan: Plan) -> "Settings":
    shares_network = plan.policy.network == "open"
    settings: Settings = {
        "environment": {},
        "seccomp": True,
        "die_with_parent": True,
        "memory_share": MEMORY_SHARE,
        "close_abstract_sockets": shares_network and landlock.kernel_abi() >= landlock.ABI_SCOPES,
    }
    if plan.policy.filesystem.confine:
        variables = {"HOME": PRIVATE_HOME, "TMPDIR": "/tmp", **host_paths.toolchain_variables(plan)}
        settings["environment"] = encode_variables(variables)
        if sockets.has_read_only_grants(plan):
            settings["connectable"] = [mount.path for mount in plan.mounts if mount.kind == "writable"]
    return settings


def _open_low_ports(info: socket.socket) -> None:
    """Let the supervisor listen on ports such as 53 and 443. If this fails, programs still have the proxy variables."""
    info.settimeout(_HELPER_SECONDS)
    with suppress(OSError, ValueError, KeyError, subprocess.TimeoutExpired), info.makefile("rb") as answer:
        sandbox = json.load(answer)
        with open(f"/proc/{sandbox['child-pid']}/ns/net", "rb") as namespace:
            # If the sandbox has ended already, its process ID may be another process's.
            if os.fstat(namespace.fileno()).st_ino != sandbox["net-namespace"]:
                return
            program = [INTERPRETER, *FLAGS, str(PACKAGE / "_backends/local/low_ports.py")]
            subprocess.run(program, stdin=namespace, capture_output=True, cwd="/", timeout=_HELPER_SECONDS)


def _memory_file() -> int:
    """Some builds of Python, such as conda's, lack `os.memfd_create`."""
    libc = ctypes.CDLL(None, use_errno=True)
    fd = int(libc.memfd_create(b"sandbox", _MFD_CLOEXEC))
    if fd < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return fd
