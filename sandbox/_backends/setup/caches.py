"""Caches that are too large to copy, such as browsers.

Each matching folder is mounted read-only by itself, and the home gets a link to it. So the cache around the links is
the sandbox's own, where a program can add a version, and the profiles and patches beside the host's folders stay out.
"""

import os
import re
import stat
from collections.abc import Iterator, Sequence

from ..._base.places import is_within
from ..._git.disk import Disk
from ..._workspace.mounts import Mount
from ..plan import Plan
from .host import Host, Source

_MAX_FOLDERS = 200  # Each mount slows the start.
_ADDRESS_WITH_USER = re.compile(rb"https?://[^/\s\0]{1,1000}@")


def cache_mounts(plan: Plan, *, in_container: bool) -> list[Mount]:
    """The mounts that a plan needs beside its own."""
    if plan.home is None:  # The sandbox may be on another machine.
        return []
    setup = plan.policy.filesystem.setup
    host = Host(plan)
    folders = set()
    for _, source in _matches(host, setup.caches if in_container else setup.all_caches):
        holds_too_much = any(is_within(place, source.path) for place in (*plan.changeable, host.home))
        if _is_folder(source) and not holds_too_much and not _is_mounted(plan, source) and _is_public(host, source):
            folders.add(source.path)
    return [Mount(folder, "read_only") for folder in sorted(folders)[:_MAX_FOLDERS]]


def shown_caches(host: Host, plan: Plan) -> dict[str, Source]:
    """The mounted folders and the files that go with them, by their paths from the home."""
    found = dict(_matches(host, plan.policy.filesystem.setup.all_caches))
    found = {path: source for path, source in found.items() if _is_folder(source) or _is_public(host, source)}
    missing = {path for path, source in found.items() if _is_folder(source) and not _is_mounted(plan, source)}
    # A file is an index of the folders beside it, and its program would fail on one that is not there.
    incomplete = {os.path.dirname(path) for path in missing}
    return {
        path: source
        for path, source in found.items()
        if path not in missing and (_is_folder(source) or os.path.dirname(path) not in incomplete)
    }


def _matches(host: Host, patterns: Sequence[str]) -> Iterator[tuple[str, Source]]:
    for pattern in patterns:
        for path in host.matches(pattern):
            if source := host.find(path):
                yield path, source


def _is_public(host: Host, source: Source) -> bool:
    """A clone, and an index of clones, remember the addresses that they came from."""
    addresses = Disk().read(f"{source.path}/.git/config" if _is_folder(source) else source.path)
    if addresses is None:
        return _is_folder(source)
    if _ADDRESS_WITH_USER.search(addresses):
        host.leave_out(source.path, "it holds an address with a credential")
        return False
    return True


def _is_folder(source: Source) -> bool:
    return stat.S_ISDIR(source.status.st_mode)


def _is_mounted(plan: Plan, source: Source) -> bool:
    return any(is_within(source.path, mount.path) for mount in plan.mounts)
