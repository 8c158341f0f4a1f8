"""The supervisor as the first process of new namespaces, made by bubblewrap."""

import errno
import functools
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator

from ..._base.errors import BackendError
from ..._base.places import PACKAGE, is_within
from ..._policy.model import SandboxPolicy
from ..._protection.mounts import Mount
from ..._supervisor import landlock, seccomp
from ..environment import encode_variables
from ..plan import PRIVATE_HOME, Boundary, Plan
from . import host_paths
from .process import INTERPRETER, launch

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


def _program() -> str | None:
    return shutil.which("bwrap", path=_SYSTEM_PATH)


@functools.cache
def obstacle() -> str | None:
    if sys.platform != "linux" or os.uname().machine not in seccomp.ARCHITECTURES:
        return "it needs Linux on x86-64 or ARM64"
    if (program := _program()) is None:
        return "bwrap is not installed (the package is `bubblewrap`)"
    trial = [program, *_NAMESPACES, "--unshare-net", "--proc", "/proc", "--dev", "/dev"]
    for path in ("/usr", "/etc", "/nix/store", *host_paths.TOP_LEVEL):  # not /, where containers' mounts come and go
        trial += ("--ro-bind-try", path, path)
    try:
        done = subprocess.run([*trial, "/bin/sh", "-c", ":"], stdin=subprocess.DEVNULL, capture_output=True, timeout=20)
    except (OSError, subprocess.TimeoutExpired) as error:
        if getattr(error, "errno", None) in _PASSING:
            raise BackendError(f"bwrap could not be tried ({error}). Try again.", code="out_of_resources") from None
        return f"bwrap cannot be run ({error})"
    if done.returncode:
        return (
            f"{done.stderr.decode(errors='replace').strip()[:200]} (it needs unprivileged user namespaces; "
            "on Ubuntu 24.04 and later, an AppArmor profile that allows them for bwrap)"
        )
    return None


def gaps(policy: SandboxPolicy) -> list[str]:
    found = ["memory, processor time and the number of processes are not limited"]
    if not policy.filesystem.confine:
        found.append("commands can read and change all that you can, and reach the host's Unix sockets")
    if policy.network == "open" and landlock.kernel_abi() < landlock.ABI_SCOPES:
        found.append("commands can reach the host's abstract Unix sockets (closed from Linux 6.12, with Landlock)")
    return found


def start(plan: Plan) -> Boundary:
    confined, network = plan.policy.filesystem.confine, plan.policy.network == "open"
    arguments = [str(_program()), *_NAMESPACES, *(() if network else ("--unshare-net",))]
    scaffolds = _scaffolds(plan) if confined else []
    arguments += _system(plan, scaffolds) if confined else ("--bind", "/", "/", "--proc", "/proc", "--dev", "/dev")
    arguments += ("--ro-bind", str(PACKAGE / "_supervisor"), f"{_PACKAGE_INSIDE}/_supervisor")
    for mount in plan.mounts:
        arguments += _flags(mount)
    for path in scaffolds:
        arguments += ("--remount-ro", path)
    if confined and not plan.can_write("/"):
        arguments += ("--remount-ro", "/")
    own = {"HOME": PRIVATE_HOME, "TMPDIR": "/tmp", **host_paths.toolchain_variables(plan)} if confined else {}
    boundary = launch(
        {
            "environment": encode_variables(own),
            "seccomp": True,
            "die_with_parent": True,
            "close_abstract_sockets": network and landlock.kernel_abi() >= landlock.ABI_SCOPES,
        },
        home=PRIVATE_HOME if confined else None,
        wrapper=[*arguments, "--"],
        package=_PACKAGE_INSIDE,
    )
    boundary.passing_fault = _LOST_RACE
    return boundary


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


def _system(plan: Plan, scaffolds: list[str]) -> Iterator[str]:
    yield from ("--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp", "--tmpfs", "/var/tmp", "--tmpfs", PRIVATE_HOME)
    for path in scaffolds:
        yield from ("--tmpfs", path)
    for path in host_paths.TOP_LEVEL:
        if os.path.islink(path):
            yield from ("--symlink", os.readlink(path), path)
    prefixes = {sys.base_prefix, os.path.dirname(os.path.dirname(INTERPRETER))}
    own_python = (INTERPRETER, *(f"{prefix}/{part}" for prefix in prefixes for part in ("lib", "lib64")))
    readable = host_paths.readable_paths(plan, own_python)
    for path in readable:
        if not any(is_within(path, mount.path) for mount in plan.mounts):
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
        "read_only": ("--ro-bind", mount.path, mount.path),
        "masked_file": ("--ro-bind", os.devnull, mount.path),  # devices are off there, so opening it fails
        "masked_directory": ("--tmpfs", mount.path, "--remount-ro", mount.path),
    }[mount.kind]
