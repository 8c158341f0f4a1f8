"""Chooses, for each protected or hidden path that exists, a shadow, a read-only mount, a mask, or no mount at all."""

import os
import stat
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from .._base.errors import PolicyError
from .._trees.index import PathIndex
from .._trees.read import opened_directory, status_at, unless_absent
from .._trees.walk import is_larger
from .._workspace.mounts import Mount
from .._workspace.paths import ancestors, join
from .._workspace.resolver import Root
from .._workspace.rules import BUILT_IN, PathRules

MAX_SHADOWS = 200
_MAX_MOUNTS = 1500
_MOSTLY_ORDINARY = {".hg", ".jj", ".sl", ".config", ".github", "mise"}
SETTINGS_FOLDERS = {path.partition("/")[0] for path in BUILT_IN if "/" in path} - _MOSTLY_ORDINARY
_BULK = (200, 8 << 20)  # entries and bytes of a folder that is not protected, past which it is shared and not copied
TOO_MUCH = "Protect or hide a few whole directories, or lift some with filesystem.unprotect."


class Means(NamedTuple):
    """What the backend and the policy allow."""

    mounts: bool
    shadows: bool
    prevent: bool = False
    read_only: bool = False
    git: str | None = None  # the host's program


class Placement:
    def __init__(self, root: Root, rules: PathRules, tree: PathIndex, means: Means) -> None:
        self._root, self._rules, self._tree, self._means = root, rules, tree, means
        self.mounts: dict[str, Mount] = {}  # without the shadows
        self.repositories: list[str] = []  # the git directories that get an inner repository
        self.shadows: list[str] = []  # of folders
        self.files: list[str] = []  # those that get a shadow of their own
        self.directories: set[str] = set()

    def choose(
        self,
        git_directories: list[str],
        bulky: set[str],
        is_free: Callable[[str], bool],
        may_shadow: Callable[[str], bool],
    ) -> None:
        """`is_free`: commands may remove it. `may_shadow`: it is a file of which a private copy will do."""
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
        for path in git_directories:
            if self._is_masked(path) or self._shadow_of(path) or is_free(path) or not self._is_repository(path):
                continue
            if means.git is None:
                self.mounts[path] = Mount(path, "read_only")
            elif means.shadows and len(self.repositories) < MAX_SHADOWS:
                self.repositories.append(path)
        wanted = [*self._settings_folders(), *sorted(set(protected) & self.directories - fixed)]
        for path in wanted if means.shadows else ():
            is_taken = self._is_masked(path) or self._shadow_of(path) or self._rules.inside_git(path) is not None
            if len(self.shadows) < MAX_SHADOWS and not (is_taken or is_free(path)):
                self._shadow(path)
        for path in protected:
            above = self._shadow_of(path)
            if above and (path not in fixed or path in links or above in self.repositories):
                continue
            if path in links and means.prevent:
                raise PolicyError(
                    f'{path!r} is a link, which can only be restored, but filesystem.protection is "prevent". '
                    'Replace the link, list it in filesystem.unprotect, or set protection = "restore".'
                )
            is_crowded = len(self.repositories) >= MAX_SHADOWS and self._rules.inside_git(path) is not None
            is_strict = path in fixed or means.prevent
            if path in links or ((is_crowded or is_free(path)) and not is_strict):
                continue
            if means.shadows and not is_strict and may_shadow(path):
                self.files.append(path)
            else:
                self.mounts[path] = Mount(path, "read_only")

    def require_few(self) -> None:
        if len(self.mounts) + len(self.files) > _MAX_MOUNTS:
            raise PolicyError(f"Protected and hidden paths need over {_MAX_MOUNTS:,} mounts. {TOO_MUCH}")

    def _settings_folders(self) -> list[str]:
        top = self._tree.top
        paths = [top, *(join(top, name) for name in self._subfolders(top))]
        return [path for path in paths if path.lower().rpartition("/")[2] in SETTINGS_FOLDERS]

    def _shadow(self, path: str) -> None:
        shared = self._bulk(path)
        self.shadows.append(path)
        self.directories.update(shared)
        self.mounts.update({each: Mount(each, "writable") for each in shared if not self._is_masked(each)})

    def _is_repository(self, path: str) -> bool:
        return {"objects", "refs"}.issubset(self._subfolders(path)) and bool(self._status(f"{path}/HEAD"))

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
            if above in self.shadows or above in self.repositories:
                return above
            if above in self.mounts:
                return None
        return None

    def _is_masked(self, path: str) -> bool:
        return any(self.mounts[each].kind.startswith("masked") for each in ancestors(f"{path}/") if each in self.mounts)

    def _status(self, path: str) -> os.stat_result | None:
        return status_at(self._root, path)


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
