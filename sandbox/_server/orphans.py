"""Workspaces, containers and images that no record names.

A record is stored before anything is made for it, and forgotten only when all that has gone. So a crash leaves no
orphan, and what has no record is newer than a restored back-up, or is another server's. It may be somebody's only
copy, and is removed only on the operator's word.
"""

import os
import re
from collections import defaultdict
from typing import NamedTuple

from anyio.to_thread import run_sync

from .. import SandboxPolicy, manage
from .fleet import Fleet
from .problems import Refusal, log
from .settings import Settings
from .storage import DISK_SUFFIX, remove_directory, remove_saved_disks

_ID = re.compile(r"[0-9a-f]{24}")


class Orphan(NamedTuple):
    id: str
    parts: list[str]  # of "workspace", "container" and "image"
    is_ours: bool  # This server's directory of workspaces knows it. If not, another server on the engine may.


def _backends(settings: Settings) -> list[SandboxPolicy]:
    """One policy for each engine or namespace."""
    contained = (each for each in settings.policies.values() if each.backend in ("docker", "kubernetes"))
    return list({(each.backend, each.kubernetes.namespace): each for each in contained}.values())


def _find(fleet: Fleet) -> list[Orphan]:
    settings, parts = fleet.settings, defaultdict[str, list[str]](list)
    ours = set()
    for name in os.listdir(settings.workspaces):
        ours.add(name.removesuffix(DISK_SUFFIX))
        parts[name.removesuffix(DISK_SUFFIX)] += [] if name.endswith(DISK_SUFFIX) else ["workspace"]
    for policy in _backends(settings):
        for kept in manage.kept_sandboxes(policy):
            parts[kept.id].append("container")
        if policy.backend == "docker":
            for owner in {name.partition("-")[0] for name in manage.Disks().names()}:
                parts[owner].append("image")
    # The records are read last, so that they have whatever was made while the lists were read.
    known = fleet.records.sandboxes.ids() | fleet.records.snapshots.ids()
    return [Orphan(each, parts[each], each in ours) for each in sorted(parts.keys() - known) if _ID.fullmatch(each)]


async def find(fleet: Fleet) -> list[Orphan]:
    return await run_sync(_find, fleet)


async def remove(fleet: Fleet, orphan_id: str, *, even_if_not_ours: bool = False) -> None:
    orphan = next((each for each in await find(fleet) if each.id == orphan_id), None)
    if orphan is None:
        raise Refusal(404, "no_such_orphan", "There is no such orphan. GET /v1/admin/orphans lists them.")
    if not (orphan.is_ours or even_if_not_ours):
        problem = "It may belong to another server on the same engine. If it does not, add ?force=true."
        raise Refusal(409, "not_ours", problem)
    await run_sync(_remove, fleet.settings, orphan)
    log.info("orphan removed", extra={"sandbox": orphan.id})


def _remove(settings: Settings, orphan: Orphan) -> None:
    for policy in _backends(settings):
        manage.remove_kept(orphan.id, policy)
        if policy.backend == "docker":
            remove_saved_disks(settings, orphan.id)
    if "workspace" in orphan.parts:
        remove_directory(settings.workspaces / orphan.id)
