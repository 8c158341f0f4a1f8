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
from .._git.index import IndexEntry
from .._git.layout import Layout, Repository
from .files import Access, Workspace
from .ignore import MAX_IGNORE_BYTES, Ignores
from .operations import NO_DESCRIPTORS
from .paths import join

# An index shares the prefixes of its paths, so a command can write one that expands sixty-fold in memory.
_MAX_TRACKED_BYTES = 64 << 20
_STRING_OVERHEAD_BYTES = 60  # what Python needs for a string, beside its characters


class WorkspaceDisk(Disk):
    """Reads git's files through the resolver and the path rules.

    A command can point a `.git` at any file of the host. If we read that file as ignore rules, the names that a search
    skips would reveal its content.
    """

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
class _IndexVersion:
    """One state of a repository's index file, as the key of a cache."""

    stamp: tuple[int, ...]
    repository: Repository
    layout: Layout = field(compare=False)


class Checkout:
    """A git work tree at `directory` in the workspace."""

    def __init__(self, directory: str, layout: Layout, repository: Repository) -> None:
        self._directory = directory
        self._layout = layout
        self._repository = repository

    @classmethod
    def at(cls, access: Access, directory: str) -> "Checkout | None":
        """The work tree whose `.git` is in this directory of the workspace."""
        work_tree = os.path.normpath(os.path.join(access.root.path, directory))
        layout = Layout(WorkspaceDisk(access))
        repository = layout.at(work_tree)
        if repository is None:
            return None
        if not directory and _is_linked_from_outside(repository, work_tree):
            # The workspace itself is a linked worktree, so its git directory has to be read from the host.
            layout = Layout()
            repository = layout.of(repository.git_directory, work_tree)
        return cls(directory, layout, repository)

    def exclude_files(self) -> list[bytes]:
        """The content of the user's global ignore file, and then of `info/exclude`."""
        # Only the user's own configuration may name the global file. A command could have written the repository's.
        host = Layout()
        configuration = host.configuration(git_directory=self._repository.git_directory)
        global_ignores = host.disk.read(host.user_file(configuration, "ignore"), MAX_IGNORE_BYTES)
        exclude_path = f"{self._repository.common_directory}/info/exclude"
        excludes = self._layout.disk.read(exclude_path, MAX_IGNORE_BYTES)
        return [global_ignores or b"", excludes or b""]

    def ignores(self) -> Ignores:
        ignores = Ignores()
        for content in self.exclude_files():
            ignores = ignores.below(self._directory, content)
        return ignores

    @property
    def git_directory(self) -> str:
        return self._repository.git_directory

    def index_entries(self) -> Iterator[IndexEntry]:
        """They stop where the index turns out to be damaged or too large."""
        size = 0
        with suppress(ValueError):
            for entry in self._layout.tracked(self._repository):
                size += len(entry.path) + _STRING_OVERHEAD_BYTES
                if size > _MAX_TRACKED_BYTES:
                    return
                yield entry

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
        file = self._layout.disk.open(f"{self._repository.git_directory}/index")
        if file is None:
            return []
        with file:
            status = os.fstat(file.fileno())
        stamp = (status.st_ino, status.st_size, status.st_ctime_ns)
        return _tracked_paths(_IndexVersion(stamp, self._repository, self._layout))


def _is_linked_from_outside(repository: Repository, work_tree: str) -> bool:
    """Whether the git directory is outside the work tree, and its `gitdir` file points back at it.

    A command can point `.git` at any repository of the host, but it cannot write the pointer back.
    """
    if f"{repository.git_directory}/".startswith(f"{work_tree}/"):
        return False
    content = Disk().read(f"{repository.git_directory}/gitdir") or b""
    pointer = os.fsdecode(content).rstrip("\n")
    target = os.path.normpath(os.path.join(repository.git_directory, pointer))
    return target == f"{work_tree}/.git"


@functools.lru_cache(maxsize=4)
def _tracked_paths(index: _IndexVersion) -> list[str]:
    """The paths in an index, sorted. The list is empty if the index is damaged or too large.

    Each ends in a slash, so that one search for a prefix finds both a file and all that is below a directory.
    """
    paths = []
    size = 0
    try:
        for entry in index.layout.tracked(index.repository):
            size += len(entry.path) + _STRING_OVERHEAD_BYTES
            if size > _MAX_TRACKED_BYTES:
                return []
            paths.append(f"{entry.path}/")
    except ValueError:
        return []
    return sorted(paths)
