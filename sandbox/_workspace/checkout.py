"""What a search needs to know of a git work tree: the rules beside its .gitignore files, and what it tracks."""

import functools
import os
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import BinaryIO

from .._base.errors import FileError, SandboxError
from .._git.disk import Disk
from .._git.layout import Layout, Repository
from .files import Access, Workspace
from .ignore import MAX_IGNORE_BYTES, Ignores
from .operations import NO_DESCRIPTORS
from .paths import join

_MAX_TRACKED_BYTES = 64 << 20  # an index can be made to expand sixty-fold
_BYTES_OF_A_STRING = 60


class WorkspaceDisk(Disk):
    """A command can aim a `.git` at any file, and which names a search skips would then tell of its content."""

    def __init__(self, access: Access) -> None:
        self._workspace = Workspace(access)

    def open(self, untrusted_path: str) -> BinaryIO | None:
        try:
            return self._workspace.open_read(untrusted_path)
        except SandboxError as error:
            if isinstance(error, FileError) and error.errno in NO_DESCRIPTORS:
                raise
            return None

    def names(self, untrusted_path: str) -> list[str]:
        with suppress(SandboxError):
            return [each.name for each in self._workspace.list(untrusted_path)]
        return []

    def is_directory(self, untrusted_path: str) -> bool:
        with suppress(SandboxError):
            return self._workspace.stat(untrusted_path).kind == "directory"
        return False

    def real(self, untrusted_path: str) -> str:
        with suppress(SandboxError):
            return os.path.normpath(self._workspace.root / self._workspace.resolve(untrusted_path))
        return super().real(untrusted_path)


@dataclass(frozen=True)
class _Index:
    stamp: tuple[int, ...]
    repository: Repository
    layout: Layout = field(compare=False)


class Checkout:
    def __init__(self, directory: str, layout: Layout, repository: Repository) -> None:
        self._directory, self._layout, self._repository = directory, layout, repository

    @classmethod
    def at(cls, access: Access, directory: str) -> "Checkout | None":
        """The work tree whose `.git` is in this directory of the workspace."""
        work_tree = os.path.normpath(os.path.join(access.root.path, directory))
        layout = Layout(WorkspaceDisk(access))
        if (repository := layout.at(work_tree)) is None:
            return None
        if not directory and _is_linked_from_outside(repository, work_tree):
            layout = Layout()
            repository = layout.of(repository.git_directory, work_tree)
        return cls(directory, layout, repository)

    def exclude_files(self) -> list[bytes]:
        """The user's global ignores, then `info/exclude`. Only the user's own configuration may name the former."""
        host = Layout()
        users_file = host.user_file(host.configuration(git_directory=self._repository.git_directory), "ignore")
        users = host.disk.read(users_file, MAX_IGNORE_BYTES)
        own = self._layout.disk.read(f"{self._repository.common_directory}/info/exclude", MAX_IGNORE_BYTES)
        return [users or b"", own or b""]

    def ignores(self) -> Ignores:
        ignores = Ignores()
        for content in self.exclude_files():
            ignores = ignores.below(self._directory, content)
        return ignores

    def tracks(self, path: str) -> bool:
        """Whether git tracks this path of the workspace, or anything below it."""
        return next(self.tracked_at(path), None) is not None

    def tracked_at(self, path: str) -> Iterator[str]:
        """The paths of the workspace that git tracks at or below this one."""
        paths = self._paths
        wanted = path.removeprefix(self._directory).lstrip("/") + "/"
        position = bisect_left(paths, wanted)
        while position < len(paths) and paths[position].startswith(wanted):
            yield join(self._directory, paths[position].removesuffix("/"))
            position += 1

    @functools.cached_property
    def _paths(self) -> list[str]:
        if (file := self._layout.disk.open(f"{self._repository.git_directory}/index")) is None:
            return []
        with file:
            status = os.fstat(file.fileno())
        stamp = (status.st_ino, status.st_size, status.st_ctime_ns)
        return _tracked_paths(_Index(stamp, self._repository, self._layout))


def _is_linked_from_outside(repository: Repository, work_tree: str) -> bool:
    """A linked worktree's git directory points back at it, which a command cannot arrange outside the workspace."""
    if f"{repository.git_directory}/".startswith(f"{work_tree}/"):
        return False
    back = os.fsdecode(Disk().read(f"{repository.git_directory}/gitdir") or b"").rstrip("\n")
    return os.path.normpath(os.path.join(repository.git_directory, back)) == f"{work_tree}/.git"


@functools.lru_cache(maxsize=4)
def _tracked_paths(index: _Index) -> list[str]:
    """Sorted, each ending in a slash. None are known of an index that is damaged or too large."""
    paths, size = [], 0
    try:
        for entry in index.layout.tracked(index.repository):
            size += len(entry.path) + _BYTES_OF_A_STRING
            if size > _MAX_TRACKED_BYTES:
                return []
            paths.append(f"{entry.path}/")
    except ValueError:
        return []
    return sorted(paths)
