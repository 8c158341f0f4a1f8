"""Keeps the sockets and FIFOs in what is granted only for reading out of commands' reach. It blocks.

A read-only mount stops neither a connection nor a write to a FIFO, and whoever listens there acts on what arrives. So
those that exist at the start are masked. Where the kernel's Landlock governs connections, it closes later sockets too.
"""

import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from .._base.places import is_within
from .._workspace.mounts import Mount
from .plan import Plan, is_socket_or_fifo, resolve_user_path

# A grant may hold millions of files. Past this many, only the sockets that the kernel lists are found.
_MAX_ENTRIES = 20_000


def has_read_only_grants(plan: Plan) -> bool:
    return bool(_read_only_grants(plan))


def with_sockets_masked(plan: Plan) -> Plan:
    """The plan, with a mask over each socket and FIFO in a read-only grant."""
    grants = _read_only_grants(plan)
    if not grants:
        return plan
    found = {path for grant in grants for path in _special_files(grant)}
    for path in _bound_sockets():
        if any(is_within(path, grant) for grant in grants):
            found.add(path)
    masks = [
        Mount(path, "masked_file") for path in found if is_socket_or_fifo(path) and _is_shown_read_only(plan, path)
    ]
    return replace(plan, mounts=sorted([*plan.mounts, *masks]))


def _is_plain_read_only(mount: Mount) -> bool:
    """Whether it shows the host's own path for reading, rather than a copy from elsewhere."""
    return mount == Mount(mount.path, "read_only")


def _read_only_grants(plan: Plan) -> list[str]:
    named = {plan.workspace, *map(resolve_user_path, plan.policy.filesystem.readable)}
    return [mount.path for mount in plan.mounts if mount.path in named and _is_plain_read_only(mount)]


def _is_shown_read_only(plan: Plan, path: str) -> bool:
    """The innermost mount decides. Below a writable one a socket is granted, and below a mask it is hidden."""
    above = [mount for mount in plan.mounts if is_within(path, mount.path)]
    return _is_plain_read_only(max(above, key=lambda mount: mount.path))


def _special_files(top: str) -> Iterator[str]:
    """The shallowest first. A listing tells each entry's kind, so no file is asked for its status."""
    pending = deque([top])
    entries_seen = 0
    while pending and entries_seen < _MAX_ENTRIES:
        with suppress(OSError), os.scandir(pending.popleft()) as entries:
            for entry in entries:
                entries_seen += 1
                if entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)
                elif not (entry.is_file(follow_symlinks=False) or entry.is_symlink()):
                    yield entry.path


def _bound_sockets() -> set[str]:
    """The Unix sockets of this network namespace that were bound by an absolute path."""
    try:
        rows = Path("/proc/net/unix").read_bytes().splitlines()
    except OSError:
        return set()
    paths = set()
    for row in rows:
        # The path is the last column. Any program chooses it, and a NUL in it would make `realpath` raise.
        _, separator, rest = row.partition(b" /")
        if separator and b"\0" not in row:
            paths.add(os.fsdecode(b"/" + rest))
    return {os.path.realpath(path) for path in paths}
