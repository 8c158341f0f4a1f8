"""The mounts that protect and hide paths. Each backend turns this one list into its own flags. No I/O."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from .._workspace.operations import ancestors

MountKind = Literal["writable", "read_only", "masked_file", "masked_directory"]


class Mount(NamedTuple):
    """A host path, shown at the same path inside or covered there."""

    path: str
    kind: MountKind
    shadow: str | None = None  # the directory that is shown in its place

    @property
    def source(self) -> str:
        return self.shadow or self.path


def pinned(mounts: Mapping[str, Mount]) -> list[Mount]:
    """These mounts of workspace paths, with one for each directory above them; parents first.

    A mount moves with a parent that is renamed, and leaves its name free. A mount point cannot be renamed.
    """
    result = dict(mounts)
    for path in mounts:
        is_hosts = True
        for parent in ancestors(path):
            if parent in mounts:
                is_hosts = mounts[parent] == Mount(parent, "writable")
            elif is_hosts:
                result[parent] = Mount(parent, "writable")
    return [result[path] for path in sorted(result)]
