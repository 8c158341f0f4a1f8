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
# A command can write any number of includes and folders. These bounds are far above what real repositories have.
_MAX_CONFIG_FILES = 200
_MAX_MODULE_DIRECTORIES = 20_000
_MAX_POINTER_BYTES = 1 << 20  # git's own bound for a `.git` file
MAX_INDEX_BYTES = 512 << 20


@dataclass
class Configuration:
    files: list[str] = field(default_factory=list)  # each that git would read, whether or not it exists
    settings: list[Setting] = field(default_factory=list)  # those in force, weakest first
    possible: list[Setting] = field(default_factory=list)  # also those behind a condition that may hold later

    def last(self, key: str) -> str | None:
        """The value that git would use."""
        for setting in reversed(self.settings):
            if setting.key == key:
                return setting.value
        return None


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
        self.disk = disk or Disk()
        self._environment = environment
        self.home = environment.get("HOME") or os.path.expanduser("~")
        config_home = environment.get("XDG_CONFIG_HOME") or f"{self.home}/.config"
        self._user_folder = posixpath.join(config_home, "git")
        self._parsed: dict[str, list[Setting]] = {}  # by the path of each configuration file

    def at(self, work_tree: str) -> Repository | None:
        """The repository that the `.git` in this very directory leads to, or would once its target exists."""
        dot_git = posixpath.join(work_tree, ".git")
        if self.disk.is_directory(dot_git):
            return self.of(dot_git, work_tree)
        target = self._read_pointer(dot_git, "gitdir: ")
        if target is None:
            return None
        return self.of(posixpath.join(work_tree, target), work_tree)

    def around(self, directory: str) -> Repository | None:
        """The repository that git uses when it is run in `directory`."""
        found = self.at(directory)
        while found is None and directory != "/":
            directory = posixpath.dirname(directory)
            found = self.at(directory)
        return found

    def of(self, git_directory: str, work_tree: str | None = None) -> Repository:
        """The repository with this git directory. Its `core.worktree` overrides `work_tree`."""
        real = self.disk.real(git_directory)
        common_as_written = posixpath.join(real, self._read_pointer(f"{real}/commondir") or ".")
        common = self.disk.real(common_as_written)
        configuration = self.configuration([f"{common}/config", f"{real}/config.worktree"], real)
        if common == real and (configured := configuration.last("core.worktree")):
            work_tree = self.disk.real(posixpath.join(real, configured))
        return Repository(work_tree, real, common, (git_directory, common_as_written), configuration)

    def family(self, repositories: Iterable[Repository]) -> list[Repository]:
        """These, with their other work trees and their submodules at any depth."""
        found = list(dict.fromkeys(repositories))
        seen = {repository.git_directory for repository in found}
        for repository in found:  # The list grows while it is read.
            for git_directory, work_tree in self._related(repository):
                real = self.disk.real(git_directory)
                if real not in seen:
                    seen.add(real)
                    found.append(self.of(git_directory, work_tree))
        return found

    def is_git_directory(self, path: str) -> bool:
        names = set(self.disk.names(path))
        return "HEAD" in names and not names.isdisjoint(("commondir", "objects", "config"))

    def configuration(self, own_files: Iterable[str] = (), git_directory: str = "") -> Configuration:
        """The system's and the user's scopes, and then `own_files`."""
        system_file = self._environment.get("GIT_CONFIG_SYSTEM") or "/etc/gitconfig"
        user_files = [f"{self._user_folder}/config", f"{self.home}/.gitconfig"]
        if chosen := self._environment.get("GIT_CONFIG_GLOBAL"):
            user_files = [chosen]
        result = Configuration()
        for path in (system_file, *user_files, *own_files):
            self._include(result, path, git_directory, applies=True, depth=0)
        return result

    def user_file(self, configuration: Configuration, name: str) -> str:
        """The user's global `ignore` or `attributes` file."""
        key = "core.excludesfile" if name == "ignore" else "core.attributesfile"
        if configured := configuration.last(key):
            return self.expand(configured)
        return f"{self._user_folder}/{name}"

    def expand(self, path: str) -> str:
        """A path as git understands it in a setting."""
        path = path.removeprefix(":(optional)")  # Since git 2.52, such a path is used if it exists.
        if path == "~" or path.startswith("~/"):
            return self.home + path.removeprefix("~")
        return os.path.expanduser(path)

    def tracked(self, repository: Repository) -> Iterator[index.IndexEntry]:
        """Raises ValueError if the index cannot be read. A split index gives more entries than it has."""
        for name in self.disk.names(repository.git_directory):
            if name == "index" or name.startswith("sharedindex."):
                content = self.disk.read(f"{repository.git_directory}/{name}", MAX_INDEX_BYTES)
                yield from index.entries(content or b"", repository.hash_size)

    def _read_pointer(self, path: str, prefix: str = "") -> str | None:
        """The path in a file such as `.git` or `commondir`. git reads up to the first NUL."""
        content = os.fsdecode(self.disk.read(path, _MAX_POINTER_BYTES) or b"")
        text = content.partition("\0")[0].rstrip("\r\n")
        if not text or not text.startswith(prefix):
            return None
        return text.removeprefix(prefix)

    def _related(self, repository: Repository) -> Iterator[tuple[str, str | None]]:
        """The git directories of its main checkout, linked worktrees and submodules, with the work trees if known."""
        common = repository.common_directory
        main_work_tree = posixpath.dirname(common) if common.endswith("/.git") else None
        yield common, main_work_tree
        if common == repository.git_directory:
            for name in self.disk.names(f"{common}/worktrees"):
                linked = f"{common}/worktrees/{name}"
                yield linked, self._linked_work_tree(linked)
        for submodule in self._submodules(repository.git_directory):
            yield submodule, None

    def _linked_work_tree(self, git_directory: str) -> str | None:
        dot_git = self._read_pointer(f"{git_directory}/gitdir")
        if not dot_git:
            return None
        return posixpath.dirname(self.disk.real(posixpath.join(git_directory, dot_git)))

    def _submodules(self, git_directory: str) -> Iterator[str]:
        """A submodule's name may hold slashes and any word, so only a folder's content shows that it is one."""
        top = f"{git_directory}/modules"
        folders = [top]
        for folder in folders:  # The list grows while it is read.
            if len(folders) > _MAX_MODULE_DIRECTORIES:
                return
            if folder != top and self.is_git_directory(folder):
                yield folder
            elif self.disk.real(folder) == folder:  # A link could lead the search over the whole disk.
                folders += [f"{folder}/{name}" for name in self.disk.names(folder)]

    def _include(self, result: Configuration, path: str, git_directory: str, *, applies: bool, depth: int) -> None:
        """Add a file and all that it includes to `result`. `applies` is False behind a condition that does not hold."""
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
                condition = setting.subsection
                holds = condition is None or self._condition_holds(condition, folder, git_directory)
                included = posixpath.join(folder, self.expand(setting.value))
                self._include(result, included, git_directory, applies=applies and holds, depth=depth + 1)

    def _condition_holds(self, condition: str, folder: str, git_directory: str) -> bool:
        """Only conditions on the git directory are worked out. Settings behind the others count as possible."""
        kind, _, pattern = condition.partition(":")
        pattern = self.expand(pattern)
        if pattern.startswith("./"):
            pattern = folder + pattern.removeprefix(".")
        if pattern.endswith("/"):
            pattern += "*"
        if not pattern.startswith("/"):
            pattern = f"*/{pattern}"
        if kind == "gitdir/i":
            return fnmatchcase(git_directory.lower(), pattern.lower())
        return kind == "gitdir" and fnmatchcase(git_directory, pattern)
