"""The mounts that protect and hide paths. Each backend turns this one list into its own flags. No I/O."""

from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from .._workspace.operations import ancestors

MountKind = Literal["writable", "read_only", "masked_file", "masked_directory"]


class Mount(NamedTuple):
    """A host path, shown at the same path inside or covered there."""

    path: str
    kind: MountKind


def plan_mounts(protected: Iterable[str], hidden: Mapping[str, bool], *, read_only: bool) -> list[Mount]:
    """Mounts for workspace paths, parents first. `hidden` says of each path whether it is a directory."""
    kinds: dict[str, MountKind] = {} if read_only else dict.fromkeys(protected, "read_only")
    for path, is_directory in hidden.items():
        kinds[path] = "masked_directory" if is_directory else "masked_file"
    for path in [] if read_only else list(kinds):
        # A mount moves with a parent that is renamed, and leaves its name free. A mount point cannot be renamed.
        for parent in ancestors(path):
            if kinds.setdefault(parent, "writable") != "writable":
                break
    return [Mount(path, kind) for path, kind in sorted(kinds.items())]
