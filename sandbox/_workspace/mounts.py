"""The mounts that protect and hide paths. Each backend turns this one list into its own flags. No I/O."""

from collections.abc import Mapping
from typing import Literal, NamedTuple, Protocol

from .paths import ancestors

# The folder, in a private view's own, for the repositories that are mounted outside its workspace.
VIEW_FOLDER = "repositories"

MountKind = Literal["writable", "read_only", "masked_file", "masked_directory"]


class Mount(NamedTuple):
    """A host path, which is either shown at the same path inside the sandbox or masked there."""

    path: str
    kind: MountKind
    shadow: str | None = None  # the host path to show there instead, if any

    @property
    def source(self) -> str:
        return self.shadow or self.path


class Mounter(Protocol):
    """Adds mounts to a running sandbox. Each method blocks, and returns whether it worked."""

    def mask(self, paths: list[str]) -> bool: ...

    def mount_over(self, source: str, file: str, inode: int) -> bool:
        """Mount `source` on `file`. It fails if the file has another inode by now, or is open for writing."""

    def mount_inside(self, source: str, folder: str, inode: int) -> bool:
        """Mount `source` on a new file or directory named `entry`, in a `folder` that commands cannot enter."""


def pinned(mounts: Mapping[str, Mount]) -> list[Mount]:
    """These mounts of workspace paths, with one more for each directory above them. Parents come first.

    If a command could rename the parent of a protected path, the mount would move with it, and the command could make
    a new file at the old path. The kernel refuses to rename a mount point, so each parent is made one.
    """
    result = dict(mounts)
    for path in mounts:
        # Below a read-only mount, a mask or a shadow, a writable mount would expose the host's directory again.
        shows_writable_host_directory = True
        for parent in ancestors(path):
            pin = Mount(parent, "writable")
            if parent in mounts:
                shows_writable_host_directory = mounts[parent] == pin
            elif shows_writable_host_directory:
                result[parent] = pin
    return [result[path] for path in sorted(result)]
