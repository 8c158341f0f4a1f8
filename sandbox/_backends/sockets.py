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
from .plan import Plan, is_channel

# A grant may hold millions of files. Past this many, only the sockets that the kernel lists are found.
_MAX_ENTRIES = 20_000


def has_read_only_grants(plan: Plan) -> bool:
    return bool(_read_only_grants(plan))


def with_channels_masked(plan: Plan) -> Plan:
    grants = _read_only_grants(plan)
    if not grants:
        return plan
    found = {path for grant in grants for path in _special_files(grant)}
    found.update(path for path in _bound_sockets() if any(is_within(path, grant) for grant in grants))
    masks = [Mount(path, "masked_file") for path in found if is_channel(path) and _is_shown_read_only(plan, path)]
    return replace(plan, mounts=sorted([*plan.mounts, *masks]))


def _read_only_grants(plan: Plan) -> list[str]:
    named = {os.path.realpath(os.path.expanduser(path)) for path in plan.policy.filesystem.readable}
    named.add(plan.workspace)
    return [mount.path for mount in plan.mounts if mount.path in named and mount == Mount(mount.path, "read_only")]


def _is_shown_read_only(plan: Plan, path: str) -> bool:
    innermost = max((mount for mount in plan.mounts if is_within(path, mount.path)), key=lambda mount: mount.path)
    return innermost == Mount(innermost.path, "read_only")


def _special_files(top: str) -> Iterator[str]:
    """The nearest first. A listing tells each entry's kind, so no file is asked for its status."""
    pending, left = deque([top]), _MAX_ENTRIES
    while pending and left > 0:
        with suppress(OSError), os.scandir(pending.popleft()) as entries:
            for entry in entries:
                left -= 1
                if entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)
                elif not (entry.is_file(follow_symlinks=False) or entry.is_symlink()):
                    yield entry.path


def _bound_sockets() -> set[str]:
    """Of this network namespace, where they were bound by an absolute path."""
    try:
        rows = Path("/proc/net/unix").read_bytes().splitlines()
    except OSError:
        return set()
    names = {os.fsdecode(b"/" + row.partition(b" /")[2]) for row in rows if b" /" in row and b"\0" not in row}
    return {os.path.realpath(name) for name in names}
