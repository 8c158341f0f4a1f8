"""Caches that are too large to copy, such as browsers.

Each matching folder is mounted read-only by itself, and the home gets a link to it. So the cache around the links is
the sandbox's own, where a program can add a version, and the profiles and patches beside the host's folders stay out.
"""

import re
import stat
from collections.abc import Iterator

from ..._base.places import is_within
from ..._git.disk import Disk
from ..._workspace.mounts import Mount
from ..plan import Plan
from .host import Host, Source

_MAX_FOLDERS = 200  # Each mount slows the start.
_ADDRESS_WITH_USER = re.compile(rb"https?://[^/\s\0]{1,1000}@")


def cached(host: Host, plan: Plan) -> Iterator[tuple[str, Source]]:
    """The folders and files that pass, by their paths from the home."""
    paths = [path for pattern in plan.policy.filesystem.setup.caches for path in host.matches(pattern)]
    if len(paths) > _MAX_FOLDERS:
        host.leave_out(host.locate(paths[_MAX_FOLDERS]), f"only {_MAX_FOLDERS} folders of caches are shown. Prune them")
    for path in paths[:_MAX_FOLDERS]:
        source = host.find(path)
        if source is None or any(is_within(place, source.path) for place in (*plan.changeable, host.home)):
            continue
        # A clone, and an index of clones, remember the address that they came from.
        is_folder = stat.S_ISDIR(source.status.st_mode)
        addresses = Disk().read(f"{source.path}/.git/config" if is_folder else source.path)
        if addresses is None and not is_folder:
            host.leave_out(source.path, "it is too large to copy")
        elif _ADDRESS_WITH_USER.search(addresses or b""):
            host.leave_out(source.path, "it holds an address with a credential")
        else:
            yield path, source


def cache_mounts(plan: Plan) -> list[Mount]:
    """The mounts that a plan needs beside its own."""
    if not plan.policy.filesystem.confine or plan.in_image:
        return []
    folders = {source.path for _, source in cached(Host(plan), plan) if stat.S_ISDIR(source.status.st_mode)}
    return [Mount(folder, "read_only") for folder in sorted(folders) if not is_mounted(plan, folder)]


def is_mounted(plan: Plan, folder: str) -> bool:
    return any(is_within(folder, mount.path) for mount in plan.mounts)
