"""The mounts that protect and hide paths. Each backend turns this one list into its own flags. No I/O."""

from collections.abc import Mapping
from typing import Literal, NamedTuple, Protocol

from .paths import ancestors

VIEW_FOLDER = "repositories"  # in a private view's own, for those that are mounted outside its workspace

MountKind = Literal["writable", "read_only", "masked_file", "masked_directory"]


class Mount(NamedTuple):
    """A host path, shown at the same path inside or covered there."""

    path: str
    kind: MountKind
    shadow: str | None = None  # what is shown in its place

    @property
    def source(self) -> str:
        return self.shadow or self.path


class Mounter(Protocol):
    """Adds mounts to a running sandbox. Each method blocks, and returns whether it worked."""

    def mask(self, paths: list[str]) -> bool: ...

    def mount_over(self, source: str, file: str, inode: int) -> bool:
        """It fails unless the file still has this inode, and nobody has it open for writing."""

    def mount_inside(self, source: str, folder: str, inode: int) -> bool:
        """On a new entry of the source's kind, named `entry`, in a folder that commands cannot enter."""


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
