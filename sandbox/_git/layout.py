"""Where a repository's parts lie, and what its configuration says in every scope. No I/O but through `Disk`."""

import os
import posixpath
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from . import config, index
from .config import Setting
from .disk import Disk

_MAX_INCLUDE_DEPTH = 10  # git's own bound
_MAX_CONFIG_FILES = 200
_MAX_MODULE_DIRECTORIES = 20_000
MAX_INDEX_BYTES = 512 << 20


@dataclass
class Configuration:
    files: list[str] = field(default_factory=list)  # each that git would read, whether or not it exists
    settings: list[Setting] = field(default_factory=list)  # those in force, weakest first
    possible: list[Setting] = field(default_factory=list)  # also those behind a condition that may hold later

    def last(self, key: str) -> str | None:
        return next((each.value for each in reversed(self.settings) if each.key == key), None)


@dataclass(frozen=True)
class Repository:
    """One work tree of a repository, or a git directory that has none. Paths hold no link."""

    work_tree: str | None
    git_directory: str
    common_directory: str
    pointers: tuple[str, ...]  # the paths, as written, by which git gets from the work tree to those two
    configuration: Configuration = field(compare=False)

    @property
    def object_format(self) -> str:
        return "sha256" if self.configuration.last("extensions.objectformat") == "sha256" else "sha1"

    @property
    def hash_size(self) -> int:
        return 32 if self.object_format == "sha256" else 20


class Layout:
    """git's view of the disk, for a user with these environment variables."""

    def __init__(self, disk: Disk | None = None, environment: Mapping[str, str] = os.environ) -> None:
        self.disk, self._environment = disk or Disk(), environment
        self.home = environment.get("HOME") or os.path.expanduser("~")
        self._own_folder = posixpath.join(environment.get("XDG_CONFIG_HOME") or f"{self.home}/.config", "git")
        self._parsed: dict[str, list[Setting]] = {}

    def at(self, work_tree: str) -> Repository | None:
        """The repository that the `.git` in this very directory leads to, or would once its target exists."""
        entry = posixpath.join(work_tree, ".git")
        if self.disk.is_directory(entry):
            return self.of(entry, work_tree)
        target = self._pointer(entry, "gitdir: ")
        return None if target is None else self.of(posixpath.join(work_tree, target), work_tree)

    def around(self, directory: str) -> Repository | None:
        """The repository that git uses when it is run in `directory`."""
        while (found := self.at(directory)) is None and directory != "/":
            directory = posixpath.dirname(directory)
        return found

    def of(self, git_directory: str, work_tree: str | None = None) -> Repository:
        real = self.disk.real(git_directory)
        common = posixpath.join(real, self._pointer(f"{real}/commondir") or ".")
        pointers = (git_directory, common)
        common = self.disk.real(common)
        configuration = self.configuration([f"{common}/config", f"{real}/config.worktree"], real)
        if common == real and (moved := configuration.last("core.worktree")):
            work_tree = self.disk.real(posixpath.join(real, moved))
        return Repository(work_tree, real, common, pointers, configuration)

    def family(self, repositories: Iterable[Repository]) -> list[Repository]:
        """These, with their other work trees and their submodules at any depth."""
        found = list(dict.fromkeys(repositories))
        seen = {each.git_directory for each in found}
        for repository in found:  # it grows as it is read
            for git_directory, work_tree in self._relatives(repository):
                if (real := self.disk.real(git_directory)) not in seen:
                    seen.add(real)
                    found.append(self.of(git_directory, work_tree))
        return found

    def is_git_directory(self, path: str) -> bool:
        names = set(self.disk.names(path))
        return "HEAD" in names and not names.isdisjoint(("commondir", "objects", "config"))

    def configuration(self, own_files: Iterable[str] = (), git_directory: str = "") -> Configuration:
        """The system's and the user's scopes, and then `own_files`."""
        system = self._environment.get("GIT_CONFIG_SYSTEM") or "/etc/gitconfig"
        chosen = self._environment.get("GIT_CONFIG_GLOBAL")
        user = [chosen] if chosen else [f"{self._own_folder}/config", f"{self.home}/.gitconfig"]
        result = Configuration()
        for path in (system, *user, *own_files):
            self._include(result, path, git_directory, True, 0)
        return result

    def user_file(self, configuration: Configuration, name: str) -> str:
        """The user's global `ignore` or `attributes` file."""
        named = configuration.last("core.excludesfile" if name == "ignore" else "core.attributesfile")
        return self.expand(named) if named else f"{self._own_folder}/{name}"

    def expand(self, path: str) -> str:
        path = path.removeprefix(":(optional)")  # Since git 2.52, such a path is used if it exists.
        return self.home + path[1:] if path == "~" or path.startswith("~/") else os.path.expanduser(path)

    def tracked(self, repository: Repository) -> Iterator[index.Entry]:
        """Raises ValueError if the index cannot be read. A split index gives more entries than it has."""
        for name in self.disk.names(repository.git_directory):
            if name == "index" or name.startswith("sharedindex."):
                content = self.disk.read(f"{repository.git_directory}/{name}", MAX_INDEX_BYTES)
                yield from index.entries(content or b"", repository.hash_size)

    def _pointer(self, path: str, prefix: str = "") -> str | None:
        text = os.fsdecode(self.disk.read(path, 1 << 20) or b"").partition("\0")[0].rstrip("\r\n")
        return text.removeprefix(prefix) if text and text.startswith(prefix) else None

    def _relatives(self, repository: Repository) -> Iterator[tuple[str, str | None]]:
        common = repository.common_directory
        yield common, posixpath.dirname(common) if common.endswith("/.git") else None
        for name in self.disk.names(f"{common}/worktrees") if common == repository.git_directory else ():
            linked = f"{common}/worktrees/{name}"
            entry = self._pointer(f"{linked}/gitdir")
            yield linked, entry and posixpath.dirname(self.disk.real(posixpath.join(linked, entry)))
        # A submodule's name may hold slashes, and any word.
        folders = [f"{repository.git_directory}/modules"]
        for folder in folders:
            if len(folders) > _MAX_MODULE_DIRECTORIES:
                return
            if folder is not folders[0] and self.is_git_directory(folder):
                yield folder, None
            elif self.disk.real(folder) == folder:
                folders += [f"{folder}/{name}" for name in self.disk.names(folder)]

    def _include(self, result: Configuration, path: str, git_directory: str, applies: bool, depth: int) -> None:
        if depth > _MAX_INCLUDE_DEPTH or len(result.files) > _MAX_CONFIG_FILES:
            return
        result.files.append(path)
        if path not in self._parsed:
            self._parsed[path] = config.parse_leniently(self.disk.read(path) or b"")
        folder = posixpath.dirname(path)
        for setting in self._parsed[path]:
            result.possible.append(setting)
            if applies:
                result.settings.append(setting)
            if setting.kind in ("include.path", "includeif.*.path") and setting.value:
                holds = setting.subsection is None or self._holds(setting.subsection, folder, git_directory)
                included = posixpath.join(folder, self.expand(setting.value))
                self._include(result, included, git_directory, applies and holds, depth + 1)

    def _holds(self, condition: str, folder: str, git_directory: str) -> bool:
        """Only conditions on the git directory are worked out. The others count as possible."""
        kind, _, pattern = condition.partition(":")
        pattern = folder + pattern[1:] if pattern.startswith("./") else self.expand(pattern)
        pattern = (pattern if pattern.startswith("/") else f"*/{pattern}") + ("*" if pattern.endswith("/") else "")
        if kind == "gitdir/i":
            return fnmatchcase(git_directory.lower(), pattern.lower())
        return kind == "gitdir" and fnmatchcase(git_directory, pattern)
