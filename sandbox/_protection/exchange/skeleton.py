"""The files and folders that an inner repository always has, and how it borrows the host's objects."""

import os

from ..._git.program import lines
from .directory import PACKED_HEADER, SYMBOLIC, DamagedError, GitDirectory
from .references import is_id

# Where the host's stores are mounted in the inner repository. git-lfs looks for its own beside an alternate.
BORROWED = "borrowed"
ALTERNATES = "objects/info/alternates"
_RELATIVE_ALTERNATE = f"../{BORROWED}/objects\n".encode()


def is_whole(inner: GitDirectory, *, borrows: bool) -> bool:
    """git never removes any of these. While they are there, a reference that is missing was deleted on purpose."""
    top = inner.entries()
    inner.watch_folder("objects/info")
    folders = {name for name, is_directory in top.items() if is_directory}
    files = top.keys() - folders
    if not inner.entries("refs").get("heads") or "objects" not in folders:
        return False
    if "config" not in files or "packed-refs" not in files:
        return False
    if "reftable" in top:  # We could not read its references, and all would look deleted.
        return False
    if borrows and _RELATIVE_ALTERNATE not in (inner.read(ALTERNATES) or b""):
        return False
    head = inner.reference("HEAD") or ""
    return is_id(head) or head.startswith(SYMBOLIC)


def make_folders(inner: GitDirectory) -> None:
    for folder in ("refs/heads", "refs/tags", "objects/pack", "objects/info", "info", "hooks"):
        inner.make_folder(folder)


def make_packed_refs(inner: GitDirectory) -> None:
    """If the file is there and can be read, it keeps its references."""
    try:
        inner.add({})
    except DamagedError:
        inner.write("packed-refs", PACKED_HEADER)


def write_alternates(inner: GitDirectory, seen_at: str) -> None:
    """Name the borrowed objects twice, and keep a command's own alternates. Commands see the repository at `seen_at`.

    git-lfs understands only the absolute path, and only the relative one lasts if the folder is moved.
    """
    present = inner.read(ALTERNATES) or b""
    paths = [line for line in os.fsdecode(present).splitlines() if not line.endswith(f"/{BORROWED}/objects")]
    if seen_at.isprintable():
        paths.insert(0, f"{seen_at}/{BORROWED}/objects")
    content = _RELATIVE_ALTERNATE + lines(paths)
    if content != present:
        inner.write(ALTERNATES, content)
