"""Every sweep, in one table. A sweep removes what killed programs have left, and never a person's work."""

import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Literal

from .._backends.image import store
from .._base.errors import BackendError, SandboxError
from .._base.places import state_root
from .._control.listing import sweep_running
from .._protection.exchange.base import sweep_repositories
from .._protection.open_sandbox import sweep_open_sandboxes
from .._state.sweeps import Sweep
from .._views.lifetime import sweep_views
from .._views.snapshots import sweep_snapshots
from .._workspace.operations import remove_workspace

_DAY = 86400
# A temporary folder has no lock that tells whether its owner lives. None is in use for more than minutes.
_TEMPORARY_SECONDS = _DAY
# A copy of /etc stays mounted in the sandboxes that opened before a newer one was made.
_REPLACED_ETC_SECONDS = 30 * _DAY


@dataclass(frozen=True)
class Pruned:
    """The ids of what was `removed` of one kind. `state` is "done", "skipped" or "failed", with a `reason`."""

    kind: str
    removed: tuple[str, ...] = ()
    state: Literal["done", "skipped", "failed"] = "done"
    reason: str = ""


class _NoEngineError(Exception):
    """Many machines have none, so it is no failure."""


def prune(*, images: bool = False) -> list[Pruned]:
    """Remove what killed programs have left. Nothing that holds a person's work, or is in use, is removed.

    A kind that fails does not stop the others. Containers are skipped where no engine answers.

    Args:
        images: Also remove the images that were pulled with no daemon, unless a sandbox is running them.
    """
    sweeps = dict(_SWEEPS)
    if images:
        sweeps["images"] = store.remove_unused_images
    return [_run(kind, sweep) for kind, sweep in sweeps.items()]


def _run(kind: str, sweep: Sweep) -> Pruned:
    try:
        return Pruned(kind, tuple(sweep()))
    except _NoEngineError as error:
        return Pruned(kind, state="skipped", reason=str(error))
    except (SandboxError, OSError) as error:
        return Pruned(kind, state="failed", reason=str(error))


def _require_engine() -> None:
    from .._backends.docker.engine import connect

    try:
        connect()
    except BackendError as error:
        raise _NoEngineError(str(error)) from None


def _sweep_containers() -> list[str]:
    from .._backends.docker.owners import prune_containers

    _require_engine()
    return [each.id for each in prune_containers()]


def _sweep_services() -> list[str]:
    from .._backends.compose.resources import prune_resources

    _require_engine()
    return prune_resources()


def _sweep_built_images() -> list[str]:
    from .._backends.building.builder import prune_built_images

    _require_engine()
    return prune_built_images()


def _sweep_temporary(kind: str) -> list[str]:
    deadline = time.time() - _TEMPORARY_SECONDS
    return _remove([folder for changed, folder in _by_age(kind, "tmp*") if changed < deadline])


def _sweep_etc() -> list[str]:
    """The newest copy always stays. Each is named by a time, in hexadecimal."""
    deadline = time.time() - _REPLACED_ETC_SECONDS
    copies = _by_age("etc", "[0-9a-f]*")
    outdated = [folder for (_, folder), (replaced, _) in pairwise(copies) if replaced < deadline]
    return _remove(outdated) + _sweep_temporary("etc")


def _by_age(kind: str, pattern: str) -> list[tuple[float, Path]]:
    """Each folder after the time of its last change, oldest first."""
    found = []
    for folder in (state_root() / kind).glob(pattern):
        with suppress(FileNotFoundError):  # Its owner has just finished.
            found.append((folder.lstat().st_mtime, folder))
    return sorted(found)


def _remove(folders: list[Path]) -> list[str]:
    for folder in folders:
        remove_workspace(folder)
    return [folder.name for folder in folders]


# Containers come first, since one that still runs may be writing to a view, or keeping a snapshot's image in use.
_SWEEPS: dict[str, Sweep] = {
    "containers": _sweep_containers,
    "services": _sweep_services,
    "views": sweep_views,
    "snapshots": sweep_snapshots,
    "builds": _sweep_built_images,
    "layers": store.sweep,
    "sessions": sweep_open_sandboxes,
    "running": sweep_running,
    "repositories": sweep_repositories,
    "handovers": partial(_sweep_temporary, "handovers"),
    "doctor": partial(_sweep_temporary, "doctor"),
    "etc": _sweep_etc,
}
