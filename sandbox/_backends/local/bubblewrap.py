"""The supervisor as the first process of new namespaces, made by bubblewrap or, if that is missing, by `launcher`."""

import ctypes
import errno
import functools
import json
import os
import pwd
import shutil
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

from ..._base.errors import BackendError
from ..._base.places import PACKAGE, is_within
from ..._git.disk import Disk
from ..._policy.model import SandboxPolicy
from ..._supervisor import FLAGS, landlock, seccomp
from ..._workspace.mounts import Mount
from .. import pnpm, sockets
from ..environment import encode_variables
from ..mounter import NamespaceMounter, only_child
from ..plan import MEMORY_SHARE, PRIVATE_HOME, Boundary, Plan
from . import host_paths, scope
from .etc import shipped_etc
from .hosts import hosts_file
from .process import INTERPRETER, UNLIMITED, launch

if TYPE_CHECKING:
    from ..._supervisor.main import Settings

_CLOSE_ON_EXEC = 1
_NAMESPACES = (
    *("--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"),
    *("--as-pid-1", "--new-session", "--cap-drop", "ALL"),
)
# Not PATH, which may lead into the workspace.
_SYSTEM_PATH = "/usr/bin:/usr/local/bin:/bin:/run/current-system/sw/bin"
_PACKAGE_INSIDE = "/dev/.sandbox"  # /dev is ours even when the rest of the host is shown
# bwrap remounts all that lies below a bound path, and fails so if the host removes one of those mounts meanwhile.
_LOST_RACE = "Can't bind mount"
# No verdict on bubblewrap: one would be remembered, and a weaker mechanism picked from then on.
_PASSING = (errno.EMFILE, errno.ENFILE, errno.EAGAIN, errno.ENOMEM)
_SCRATCH = ("/tmp", "/var/tmp", "/dev/shm")  # private, and writable
# What these hold is memory that no kill frees, so each gets one part in so many of it.
_PARTS = {"/tmp": 4, PRIVATE_HOME: 4, "/var/tmp": 16, "/dev/shm": 16}
_lacking: set[str] = set()  # as the trial has found: "bwrap" itself, or "--size", which came with its version 0.7


def _program() -> str | None:
    return shutil.which("bwrap", path=_SYSTEM_PATH)


def _command() -> list[str]:
    """Both take the same options."""
    if program := _program():
        return [program]
    return [INTERPRETER, *FLAGS, str(PACKAGE / "_backends/local/launcher.py")]


@functools.cache
def obstacle() -> str | None:
    if sys.platform != "linux" or os.uname().machine not in seccomp.ARCHITECTURES:
        return "it needs Linux on x86-64 or ARM64"
    if _program() is None:
        _lacking.add("bwrap")
    trial = [*_command(), *_NAMESPACES, "--unshare-net", "--proc", "/proc", "--dev", "/dev"]
    for path in ("/usr", "/etc", "/nix/store", *host_paths.TOP_LEVEL):  # not /, where containers' mounts come and go
        trial += ("--ro-bind-try", path, path)
    try:
        done = _try([*trial, "--size", "4096", "--tmpfs", "/tmp"])
        if b"Unknown option --size" in done.stderr:
            _lacking.add("--size")
            done = _try(trial)
    except (OSError, subprocess.TimeoutExpired) as error:
        if getattr(error, "errno", None) in _PASSING:
            raise BackendError(f"bwrap could not be tried ({error}). Try again.", code="out_of_resources") from None
        return f"bwrap cannot be run ({error})"
    if not done.returncode:
        return None
    said = done.stderr.decode(errors="replace").strip()[:200]
    if "bwrap" in _lacking:
        return f"bwrap is not installed (the package is `bubblewrap`), and Python may not make namespaces ({said})"
    return (
        f"{said} (it needs unprivileged user namespaces; "
        "on Ubuntu 24.04 and later, an AppArmor profile that allows them for bwrap)"
    )


def _try(command: list[str]) -> "subprocess.CompletedProcess[bytes]":
    whole = [*command, "--", "/bin/sh", "-c", ":"]
    return subprocess.run(whole, stdin=subprocess.DEVNULL, capture_output=True, timeout=20)


def gaps(policy: SandboxPolicy) -> list[str]:
    found = [UNLIMITED]
    if any(limit for _, limit in policy.limits):
        found = [f"limits.{name} is not set" for name, limit in policy.limits if not limit]
    if "bwrap" in _lacking:
        found.append("(not a gap in safety) bwrap is not installed, so this package's own launcher takes its steps")
    if "--size" in _lacking and not policy.limits.memory:
        found.append("/tmp and the home may each take half of the machine's memory (bubblewrap 0.7 can bound them)")
    if not policy.filesystem.confine:
        found.append("commands can read and change all that you can, and reach the host's Unix sockets")
    if policy.network == "open" and landlock.kernel_abi() < landlock.ABI_SCOPES:
        found.append("commands can reach the host's abstract Unix sockets (closed from Linux 6.12, with Landlock)")
    return found


def start(plan: Plan) -> Boundary:
    policy = plan.policy
    confined, network = policy.filesystem.confine, policy.network == "open"
    own = {"HOME": PRIVATE_HOME, "TMPDIR": "/tmp", **host_paths.toolchain_variables(plan)} if confined else {}
    settings: Settings = {
        "environment": encode_variables(own),
        "seccomp": True,
        "die_with_parent": True,
        "memory_share": MEMORY_SHARE,
        "close_abstract_sockets": network and landlock.kernel_abi() >= landlock.ABI_SCOPES,
    }
    if confined:
        if sockets.has_read_only_grants(plan):
            settings["connectable"] = [mount.path for mount in plan.mounts if mount.kind == "writable"]
        plan = sockets.with_channels_masked(plan)
        settings["bounded"] = _bounded_places(plan)
    with ExitStack() as held:
        passed: list[int] = []

        def in_memory(content: bytes) -> str:
            passed.append(fd := _memory_file())
            held.callback(os.close, fd)
            os.pwrite(fd, content, 0)
            return str(fd)

        wrapper: list[str] = []
        arguments = [*_NAMESPACES, *(() if network else ("--unshare-net",))]
        if limited := [name for name, limit in policy.limits if limit]:
            wrapper, cgroup = scope.new_scope(policy.limits)
            arguments += ("--ro-bind", cgroup, "/sys/fs/cgroup")
            settings |= {"cgroup": True, "expected": {"limits": limited}}
        pnpm_store = pnpm.store_for(plan)
        arguments += _files(plan, in_memory, pnpm_store)
        if has_doors := isinstance(policy.network, tuple):
            info, their_info = (held.enter_context(end) for end in socket.socketpair())
            passed.append(their_info.fileno())
            arguments += ("--info-fd", str(their_info.fileno()))
        if plan.overlay:
            wrapper += plan.overlay.entrance
            passed += plan.overlay.namespaces
        # In a file, since systemd-run would expand a `$` in a path.
        wrapper += (*_command(), "--args", in_memory(os.fsencode("\0".join(arguments) + "\0")), "--")
        boundary = launch(
            settings, home=PRIVATE_HOME if confined else None, wrapper=wrapper, package=_PACKAGE_INSIDE, fds=passed
        )
        if has_doors:
            their_info.close()
            _open_low_ports(info)
    boundary.passing_fault = _LOST_RACE
    boundary.pnpm_store = pnpm_store
    if boundary.pid:
        boundary.mounter = NamespaceMounter(plan, functools.partial(only_child, boundary.pid), lambda path: [path])
    return boundary


def _open_low_ports(info: socket.socket) -> None:
    """If this fails, programs still have the proxy's variables."""
    info.settimeout(20)
    with suppress(OSError, ValueError, KeyError, subprocess.TimeoutExpired), info.makefile("rb") as answer:
        told = json.load(answer)
        with open(f"/proc/{told['child-pid']}/ns/net", "rb") as namespace:
            if os.fstat(namespace.fileno()).st_ino == told["net-namespace"]:  # the number may be another process's
                program = [INTERPRETER, *FLAGS, str(PACKAGE / "_backends/local/low_ports.py")]
                subprocess.run(program, stdin=namespace, capture_output=True, cwd="/", timeout=20)


def _files(plan: Plan, in_memory: Callable[[bytes], str], pnpm_store: pnpm.Store | None) -> Iterator[str]:
    confined = plan.policy.filesystem.confine
    scaffolds = _scaffolds(plan) if confined else []
    if confined:
        yield from _system(plan, scaffolds, pnpm_store)
        yield from ("--file", in_memory(_accounts()), "/etc/passwd")
        if isinstance(plan.policy.network, tuple):
            yield from ("--ro-bind-data", in_memory(hosts_file(plan.policy.network)), "/etc/hosts")
    else:
        yield from ("--bind", "/", "/", "--proc", "/proc", "--dev", "/dev")
    if os.geteuid() == 0:  # the kernel lets user 0 change its settings, even with no capabilities
        yield from ("--ro-bind", "/proc/sys", "/proc/sys")
    yield from ("--ro-bind", str(PACKAGE / "_supervisor"), f"{_PACKAGE_INSIDE}/_supervisor")
    for mount in plan.mounts:
        yield from _flags(mount)
    for path in scaffolds:
        yield from ("--remount-ro", path)
    if confined and not any(is_within("/dev", mount.path) for mount in plan.mounts):
        yield from ("--remount-ro", "/dev")  # it is in memory too, with no bound; its devices are mounts of their own
    if confined and not plan.can_write("/"):
        yield from ("--remount-ro", "/")


def _accounts() -> bytes:
    """ssh and Java take the home from here, whatever HOME says."""
    rows = [
        row
        for row in (Disk().read("/etc/passwd") or b"").splitlines(keepends=True)
        if row.split(b":")[2:3] != [b"%d" % os.getuid()]
    ]
    name, shell = "sandbox", "/bin/sh"
    with suppress(KeyError):
        name, *_, shell = pwd.getpwuid(os.getuid())
    return b"".join([os.fsencode(f"{name}:x:{os.getuid()}:{os.getgid()}::{PRIVATE_HOME}:{shell}\n"), *rows])


def _scaffolds(plan: Plan) -> list[str]:
    """The directories in scratch space that only lead to the host's paths. A file moved into one would be lost."""
    paths = [mount.path for mount in plan.mounts]
    found = set()
    for path in filter(None, (*paths, plan.alias)):
        for scratch in _SCRATCH:
            above = path.removeprefix(f"{scratch}/").split("/")[:-1]
            if path.startswith(f"{scratch}/") and above:
                # Two levels of them: further up, programs share such directories as /tmp/pytest-of-me.
                found.add("/".join([scratch, *(above[:-1] or above)]))
    outermost = (top for top in found if not any(is_within(os.path.dirname(top), other) for other in found))
    return sorted(top for top in outermost if not any(is_within(top, path) for path in paths))


def _bounded_places(plan: Plan) -> list[str]:
    """The scratch places for which no directory of the host is shown."""
    shown = {mount.path for mount in plan.mounts}
    if plan.home:
        shown.add(PRIVATE_HOME)
    return [path for path in _PARTS if path not in shown]


def _system(plan: Plan, scaffolds: list[str], pnpm_store: pnpm.Store | None) -> Iterator[str]:
    yield from ("--proc", "/proc", "--dev", "/dev")
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    memory = min(plan.policy.limits.memory or machine, machine)
    for path in _bounded_places(plan):
        if "--size" not in _lacking:
            yield from ("--size", str(memory // _PARTS[path]))
        yield from ("--tmpfs", path)
    if plan.home:
        yield from ("--bind", plan.home, PRIVATE_HOME)
    for path in scaffolds:
        yield from ("--tmpfs", path)
    for path in host_paths.TOP_LEVEL:
        if os.path.islink(path):
            yield from ("--symlink", os.readlink(path), path)
    # With no resolv.conf, programs ask the loopback, where the supervisor answers for an allow-list.
    replaced = ("/etc/passwd", "" if plan.policy.network == "open" else "/etc/resolv.conf")
    readable = [path for path in host_paths.readable_paths(plan, host_paths.own_python()) if path not in replaced]
    if etc := shipped_etc():
        yield from ("--ro-bind", str(etc), f"{_PACKAGE_INSIDE}/etc")
        taken = {
            path.split("/")[2]
            for path in (*readable, *replaced, *(each.path for each in plan.mounts))
            if path.startswith("/etc/")
        }
        for name in set(os.listdir(etc)) - taken:
            yield from ("--symlink", f"{_PACKAGE_INSIDE}/etc/{name}", f"/etc/{name}")
    for path in readable:
        if not any(is_within(path, mount.path) for mount in plan.mounts):
            yield from ("--ro-bind-try", path, path)
    if pnpm_store and pnpm_store.is_private:
        place, packages = pnpm_store.prepare_mount(readable)
        yield from ("--tmpfs", place)
        for path in packages:
            yield from ("--ro-bind-try", path, path)
    if alias := plan.alias:
        # Where the host's own directory is shown, so is its link.
        shown = [*readable, *host_paths.TOP_LEVEL, "/proc", "/dev/fd", *(mount.path for mount in plan.mounts)]
        is_shown = any(is_within(alias, path) for path in shown)
        is_taken = any(is_within(path, alias) for path in (*shown, *_SCRATCH, PRIVATE_HOME))
        if not (is_shown or is_taken):
            yield from ("--symlink", plan.workspace, alias)


def _flags(mount: Mount) -> tuple[str, ...]:
    return {
        "writable": ("--bind", mount.source, mount.path),
        "read_only": ("--ro-bind", mount.source, mount.path),
        "masked_file": ("--ro-bind", os.devnull, mount.path),  # devices are off there, so opening it fails
        "masked_directory": ("--tmpfs", mount.path, "--remount-ro", mount.path),
    }[mount.kind]


def _memory_file() -> int:
    """Some builds of Python, such as conda's, lack `os.memfd_create`."""
    if (fd := int(ctypes.CDLL(None, use_errno=True).memfd_create(b"sandbox", _CLOSE_ON_EXEC))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd
