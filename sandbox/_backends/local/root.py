"""The root file system of a bubblewrap sandbox, as a list of bwrap's options.

bwrap starts from an empty root and takes the steps in order, so a later mount covers an earlier one. Each
function below yields the options of one step, and `options` says why they come in their order.
"""

import os
import pwd
from collections.abc import Callable, Iterator
from contextlib import suppress

from ..._base.places import PACKAGE, PRIVATE_HOME, is_within
from ..._git.disk import Disk
from ..._workspace.mounts import Mount
from ..plan import Plan
from ..pnpm_store import Store
from . import gpus, host_paths
from .etc import shipped_etc
from .hosts import hosts_file

PACKAGE_INSIDE = "/dev/.sandbox"  # /dev is the sandbox's own, even when the rest of the host is shown.
_SCRATCH = ("/tmp", "/var/tmp", "/dev/shm")  # These are private and writable.
# Files in a tmpfs take memory that no kill frees. So the size of each is the memory divided by this.
_MEMORY_DIVISORS = {"/tmp": 4, PRIVATE_HOME: 4, "/var/tmp": 16, "/dev/shm": 16}

PassContent = Callable[[bytes], str]  # Returns the number of a descriptor from which bwrap can read the bytes.


def options(plan: Plan, pass_content: PassContent, pnpm_store: Store | None, *, can_set_sizes: bool) -> Iterator[str]:
    if not plan.policy.filesystem.confine:
        yield from ("--bind", "/", "/", "--proc", "/proc", "--dev", "/dev")
        yield from _gpus(plan)
        yield from _mounts_of_every_sandbox(plan)
        return

    # Scratch space is mounted first, since the workspace or a program may lie below /tmp.
    yield from ("--proc", "/proc", "--dev", "/dev")
    yield from _scratch_space(plan, can_set_sizes)
    parents = _parents_in_scratch_space(plan)
    for path in parents:
        yield from ("--tmpfs", path)
    yield from _gpus(plan)
    yield from _host_programs(plan, pnpm_store)
    yield from ("--file", pass_content(_passwd_file()), "/etc/passwd")
    if plan.allow_list is not None:
        yield from ("--ro-bind-data", pass_content(hosts_file(plan.allow_list.entries)), "/etc/hosts")

    # The plan's mounts come after the host's programs, so that nothing uncovers what they protect or hide.
    yield from _mounts_of_every_sandbox(plan)

    # Only now that all mount points have been made can the directories that hold them become read-only.
    for path in parents:
        yield from ("--remount-ro", path)
    if not any(is_within("/dev", mount.path) for mount in plan.mounts):
        # It is a tmpfs with no bound. Its devices are mounts of their own, and stay writable.
        yield from ("--remount-ro", "/dev")
    if not plan.can_write("/"):
        yield from ("--remount-ro", "/")


def tmpfs_directories(plan: Plan) -> list[str]:
    """The scratch directories that are in memory, since no directory of the host is mounted there."""
    from_host = {mount.path for mount in plan.mounts}
    if plan.home:
        from_host.add(PRIVATE_HOME)
    return [path for path in _MEMORY_DIVISORS if path not in from_host]


def _mounts_of_every_sandbox(plan: Plan) -> Iterator[str]:
    if os.geteuid() == 0:
        # The kernel lets user 0 change its settings, even with no capabilities.
        yield from ("--ro-bind", "/proc/sys", "/proc/sys")
    yield from ("--ro-bind", str(PACKAGE / "_supervisor"), f"{PACKAGE_INSIDE}/_supervisor")
    for mount in plan.mounts:
        yield from _mount_options(mount)


def _gpus(plan: Plan) -> Iterator[str]:
    grant = gpus.grant_for(plan.policy)
    for name in grant.devices:
        yield from ("--dev-bind", f"{gpus.DEV}/{name}", f"/dev/{name}")
    for path in grant.readable:
        yield from ("--ro-bind-try", path, path)


def _mount_options(mount: Mount) -> tuple[str, ...]:
    by_kind = {
        "writable": ("--bind", mount.source, mount.path),
        "read_only": ("--ro-bind", mount.source, mount.path),
        # Such a mount allows no devices, so opening this one fails.
        "masked_file": ("--ro-bind", os.devnull, mount.path),
        "masked_directory": ("--tmpfs", mount.path, "--remount-ro", mount.path),
    }
    return by_kind[mount.kind]


def _scratch_space(plan: Plan, can_set_sizes: bool) -> Iterator[str]:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if plan.policy.limits.memory:
        memory = min(memory, plan.policy.limits.memory)
    for path in tmpfs_directories(plan):
        if can_set_sizes:
            yield from ("--size", str(memory // _MEMORY_DIVISORS[path]))
        yield from ("--tmpfs", path)
    if plan.home:
        yield from ("--bind", plan.home, PRIVATE_HOME)


def _parents_in_scratch_space(plan: Plan) -> list[str]:
    """The directories in scratch space that exist only to lead to a path of the host.

    They are made read-only. With a workspace in /tmp/a/b, `mv file ..` would otherwise seem to work, and the
    file would be lost with the sandbox.
    """
    mounted = [mount.path for mount in plan.mounts]
    leading_to = [*mounted, plan.alias] if plan.alias else mounted
    candidates = set()
    for path in leading_to:
        if parent := _parent_in_scratch_space(path):
            candidates.add(parent)

    parents = []
    for candidate in sorted(candidates):
        is_nested = any(is_within(os.path.dirname(candidate), other) for other in candidates)
        is_hosts_own = any(is_within(candidate, path) for path in mounted)
        if not is_nested and not is_hosts_own:
            parents.append(candidate)
    return parents


def _parent_in_scratch_space(path: str) -> str | None:
    """The path's grandparent, or else its parent, if that lies strictly below a scratch directory.

    It goes no further up, where programs share such directories as /tmp/pytest-of-me.
    """
    parent = os.path.dirname(path)
    for candidate in (os.path.dirname(parent), parent):
        if any(candidate.startswith(f"{scratch}/") for scratch in _SCRATCH):
            return candidate
    return None


def _host_programs(plan: Plan, pnpm_store: Store | None) -> Iterator[str]:
    for path in host_paths.TOP_LEVEL:
        if os.path.islink(path):
            yield from ("--symlink", os.readlink(path), path)

    withheld = ["/etc/passwd"]  # The sandbox gets one of its own.
    if plan.policy.network != "open":
        # Without this file, programs ask the loopback, where the supervisor answers for an allow-list.
        withheld.append("/etc/resolv.conf")
    readable = [path for path in host_paths.readable_paths(plan, host_paths.own_python()) if path not in withheld]
    mounted = [mount.path for mount in plan.mounts]

    yield from _shipped_etc([*readable, *withheld, *mounted, *gpus.grant_for(plan.policy).readable])
    for path in readable:
        if not any(is_within(path, other) for other in mounted):
            yield from ("--ro-bind-try", path, path)
    if pnpm_store and pnpm_store.is_private:
        directory, packages = pnpm_store.prepare_mount(readable)
        yield from ("--tmpfs", directory)
        for path in packages:
            yield from ("--ro-bind-try", path, path)
    if plan.alias and _has_room_for_link(plan.alias, [*readable, *mounted]):
        yield from ("--symlink", plan.workspace, plan.alias)


def _shipped_etc(paths_in_use: list[str]) -> Iterator[str]:
    """Fill the names in /etc that nothing else uses with links to the copies that `etc` keeps."""
    copies = shipped_etc()
    if copies is None:
        return
    yield from ("--ro-bind", str(copies), f"{PACKAGE_INSIDE}/etc")
    names_in_use = {path.split("/")[2] for path in paths_in_use if path.startswith("/etc/")}
    for name in set(os.listdir(copies)) - names_in_use:
        yield from ("--symlink", f"{PACKAGE_INSIDE}/etc/{name}", f"/etc/{name}")


def _has_room_for_link(link: str, host_paths_shown: list[str]) -> bool:
    """Whether the link by which the user named the workspace can be made inside."""
    shown = [*host_paths_shown, *host_paths.TOP_LEVEL, "/proc", "/dev/fd"]
    if any(is_within(link, path) for path in shown):
        return False  # The host's own link is visible there.
    return not any(is_within(path, link) for path in (*shown, *_SCRATCH, PRIVATE_HOME))


def _passwd_file() -> bytes:
    """The host's, with the private home for this user. ssh and Java take the home from here, whatever HOME says."""
    uid = os.getuid()
    name = "sandbox"
    shell = "/bin/sh"
    with suppress(KeyError):
        account = pwd.getpwuid(uid)
        name = account.pw_name
        shell = account.pw_shell
    rows = [os.fsencode(f"{name}:x:{uid}:{os.getgid()}::{PRIVATE_HOME}:{shell}\n")]
    for row in (Disk().read("/etc/passwd") or b"").splitlines(keepends=True):
        fields = row.split(b":")
        is_own_row = len(fields) > 2 and fields[2] == b"%d" % uid
        if not is_own_row:
            rows.append(row)
    return b"".join(rows)
