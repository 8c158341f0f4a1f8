"""Chooses, for each protected or hidden path that exists, a shadow, a read-only mount, a mask, or no mount at all."""

import os
import stat
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from .._base.errors import PolicyError
from .._workspace.operations import ancestors, join
from .._workspace.resolver import Root
from .._workspace.rules import BUILT_IN, PathRules
from .copies import is_larger, opened_directory, status_of, unless_absent
from .mounts import Mount
from .tree import Tree

MAX_SHADOWS = 200
_MAX_MOUNTS = 1500
_MOSTLY_ORDINARY = {".hg", ".jj", ".sl", ".config", ".github", "mise"}
_SETTINGS_FOLDERS = {path.partition("/")[0] for path in BUILT_IN if "/" in path} - _MOSTLY_ORDINARY
_BULK = (200, 8 << 20)  # entries and bytes of a folder that is not protected, past which it is shared and not copied
_GIT_BULK = (20_000, 256 << 20)
_STORES = ("objects", "lfs", "annex")
TOO_MUCH = "Protect or hide a few whole directories, or lift some with filesystem.unprotect."


class Means(NamedTuple):
    """What the backend and the policy allow."""

    mounts: bool
    shadows: bool
    prevent: bool = False
    read_only: bool = False


class Placement:
    def __init__(self, root: Root, rules: PathRules, tree: Tree, means: Means) -> None:
        self._root, self._rules, self._tree, self._means = root, rules, tree, means
        self.mounts: dict[str, Mount] = {}  # without the shadows
        self.shadows: list[str] = []
        self.directories: set[str] = set()

    def choose(
        self,
        git_directories: list[str],
        bulky: set[str],
        is_free: Callable[[str], bool],
        is_tracked: Callable[[str], bool],
    ) -> None:
        """`is_free`: commands may remove it. `is_tracked`: git must be able to replace it, which a mount refuses."""
        tree, means = self._tree, self._means
        modes = {path: status.st_mode for path in tree.protected | tree.hidden if (status := self._status(path))}
        self.directories = {path for path, mode in modes.items() if stat.S_ISDIR(mode)}
        # A mount would follow a link, and so let the workspace choose what is mounted.
        links = {path for path, mode in modes.items() if stat.S_ISLNK(mode)}
        for path in (tree.hidden & modes.keys()) - links:
            self.mounts[path] = Mount(path, "masked_directory" if path in self.directories else "masked_file")
        if means.read_only:
            return
        protected = sorted(path for path in tree.protected & modes.keys() if not self._is_masked(path))
        fixed = {path for path in protected if path in bulky or self._rules.is_fixed(path, path in self.directories)}
        wanted = [*git_directories, *self._settings_folders(), *(set(protected) & self.directories) - fixed]
        for path in wanted if means.shadows else ():
            if len(self.shadows) < MAX_SHADOWS and not (
                self._is_masked(path) or self._shadow_of(path) or is_free(path)
            ):
                self._shadow(path, path in git_directories)
        for path in protected:
            if self._shadow_of(path) and (path not in fixed or path in links):
                continue
            if path in links and means.prevent:
                raise PolicyError(
                    f'{path!r} is a link, which can only be restored, but filesystem.protection is "prevent". '
                    'Replace the link, list it in filesystem.unprotect, or set protection = "restore".'
                )
            is_crowded = len(self.shadows) >= MAX_SHADOWS and self._rules.inside_git(path) is not None
            is_watched = is_crowded or is_free(path) or (means.shadows and is_tracked(path))
            if path not in links and (path in fixed or means.prevent or not is_watched):
                self.mounts[path] = Mount(path, "read_only")

    def require_few(self) -> None:
        if len(self.mounts) > _MAX_MOUNTS:
            raise PolicyError(f"Protected and hidden paths need over {_MAX_MOUNTS:,} mounts. {TOO_MUCH}")

    def _settings_folders(self) -> list[str]:
        top = self._tree.top
        paths = [top, *(join(top, name) for name in self._subfolders(top))]
        return [path for path in paths if path.lower().rpartition("/")[2] in _SETTINGS_FOLDERS]

    def _shadow(self, path: str, is_git: bool) -> None:
        shared = self._stores(path) if is_git else self._bulk(path)
        names = self._subfolders(path) if is_git else []
        if any(is_larger(self._root, f"{path}/{name}", *_GIT_BULK) for name in {"refs", "logs"}.intersection(names)):
            return
        self.shadows.append(path)
        self.directories.update(shared)
        self.mounts.update({each: Mount(each, "writable") for each in shared if not self._is_masked(each)})

    def _stores(self, git_directory: str) -> list[str]:
        """What holds the data of a repository and of its submodules."""
        found, folders = [], [git_directory]
        for folder in folders:  # it grows as it is read
            names = self._subfolders(folder)
            if folder == git_directory or self._status(f"{folder}/HEAD"):
                usual = ("refs", "logs", "hooks", "worktrees", "modules", "info")
                found += [f"{folder}/{name}" for name in names if name in _STORES]
                others = (f"{folder}/{name}" for name in names if name not in (*usual, *_STORES))
                found += [each for each in others if is_larger(self._root, each, *_BULK)]
                names = [name for name in names if name == "modules"]
            folders += [f"{folder}/{name}" for name in names if len(folders) < 2000]
        return found

    def _bulk(self, top: str) -> list[str]:
        paths = (f"{top}/{name}" for name in self._subfolders(top))
        free = (path for path in paths if not (self._rules.is_protected(path, True) or self._rules.is_on_the_way(path)))
        return [path for path in free if path.endswith("/worktrees") or is_larger(self._root, path, *_BULK)]

    def _subfolders(self, directory: str) -> list[str]:
        with unless_absent(), opened_directory(self._root, directory) as fd, os.scandir(fd) as entries:
            return sorted(entry.name for entry in entries if entry.is_dir(follow_symlinks=False))
        return []

    def _shadow_of(self, path: str) -> str | None:
        for above in reversed(ancestors(f"{path}/")):
            if above in self.shadows or above in self.mounts:
                return above if above in self.shadows else None
        return None

    def _is_masked(self, path: str) -> bool:
        return any(self.mounts[each].kind.startswith("masked") for each in ancestors(f"{path}/") if each in self.mounts)

    def _status(self, path: str) -> os.stat_result | None:
        return status_of(self._root, path)


def ignores_case(root: Root, top: str) -> bool:
    """A mount holds for one spelling of a name, and such a file system answers to all."""
    with unless_absent(), opened_directory(root, top) as fd:
        names = set(os.listdir(fd))
        for name in names:
            if name.isascii() and name.swapcase() not in names:
                with suppress(OSError):
                    return bool(os.stat(name.swapcase(), dir_fd=fd, follow_symlinks=False))
                return False
    return False
