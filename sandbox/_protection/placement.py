"""Chooses, for each protected or hidden path that exists, a shadow, a read-only mount, a mask, or no mount at all."""

import os
import stat
from collections.abc import Callable
from typing import NamedTuple

from .._base.errors import PolicyError
from .._trees.index import PathIndex
from .._trees.read import opened_directory, status_at, unless_absent
from .._trees.walk import is_larger
from .._workspace.mounts import Mount
from .._workspace.paths import ancestors, join, name_of
from .._workspace.resolver import Root
from .._workspace.rules import BUILT_IN, PathRules
from .mount_table import is_mask

# Each shadow and each mount makes a sandbox's start slower.
_MAX_SHADOWS = 200  # Of folders, and again of repositories.
_MAX_MOUNTS = 1500
# A folder such as `.vscode` is shadowed whole, so that new files in it are covered. These hold mostly ordinary files.
_MOSTLY_ORDINARY = {".hg", ".jj", ".sl", ".config", ".github", "mise"}
SETTINGS_FOLDERS = {path.partition("/")[0] for path in BUILT_IN if "/" in path} - _MOSTLY_ORDINARY
# An unprotected subfolder that is larger than this is shared with the host, and not copied into the shadow.
_MAX_COPIED_ENTRIES = 200
_MAX_COPIED_BYTES = 8 << 20
TOO_MUCH = "Protect or hide a few whole directories, or lift some with filesystem.unprotect."


class ProtectionOptions(NamedTuple):
    """What the backend and the policy allow."""

    mounts: bool
    shadows: bool
    prevent: bool = False  # A write to a protected file must fail, and not be undone afterwards.
    read_only: bool = False
    git: str | None = None  # The host's git, if it has one that is new enough.


class Placement:
    def __init__(self, root: Root, rules: PathRules, index: PathIndex, options: ProtectionOptions) -> None:
        self._root = root
        self._rules = rules
        self._index = index
        self._options = options
        self.repositories: list[str] = []  # These git directories get an inner repository.
        self.folders: list[str] = []  # These get a shadow.
        self.files: list[str] = []  # These get a shadow of their own.
        self.mounts: dict[str, Mount] = {}  # All other mounts.
        self.directories: set[str] = set()  # Which of the paths that may get one of those are directories.
        self._links: set[str] = set()

    def choose(
        self,
        git_directories: list[str],
        too_large: set[str],
        must_stay_removable: Callable[[str], bool],
        may_shadow_file: Callable[[str], bool],
    ) -> None:
        """Masks come first, then repositories, folders and single paths. What an earlier mount covers needs no more."""
        existing = self._read_kinds()
        # A mount would follow a link, and so let the workspace choose what is mounted.
        for path in (self._index.hidden & existing) - self._links:
            self.mounts[path] = Mount(path, "masked_directory" if path in self.directories else "masked_file")
        if self._options.read_only:
            return
        protected = sorted(path for path in self._index.protected & existing if not self._is_masked(path))
        # These never get a shadow, because the operator has named them or they are too large to copy.
        fixed = {path for path in protected if self._rules.is_protected_by_operator(path, path in self.directories)}
        fixed |= too_large.intersection(protected)

        for path in git_directories:
            if not (self._is_covered(path) or must_stay_removable(path)) and self._is_repository(path):
                self._place_repository(path)
        if self._options.shadows:
            protected_folders = [path for path in protected if path in self.directories and path not in fixed]
            for path in (*self._settings_folders(), *protected_folders):
                if self._may_shadow_folder(path) and not must_stay_removable(path):
                    self._place_folder(path)
        for path in protected:
            is_strict = path in fixed or self._options.prevent
            if not self._can_have_own_mount(path, is_protected_by_operator=path in fixed):
                continue
            if is_strict:
                self.mounts[path] = Mount(path, "read_only")
            elif self._is_in_surplus_repository(path) or must_stay_removable(path):
                continue  # It is only watched.
            elif self._options.shadows and may_shadow_file(path):
                self.files.append(path)
            else:
                self.mounts[path] = Mount(path, "read_only")

    def require_few(self) -> None:
        if len(self.mounts) + len(self.files) > _MAX_MOUNTS:
            raise PolicyError(f"Protected and hidden paths need over {_MAX_MOUNTS:,} mounts. {TOO_MUCH}")

    def _read_kinds(self) -> set[str]:
        """Note which protected and hidden paths are directories, and which are links. Returns all that exist."""
        existing = set()
        for path in self._index.protected | self._index.hidden:
            if status := status_at(self._root, path):
                existing.add(path)
                if stat.S_ISDIR(status.st_mode):
                    self.directories.add(path)
                elif stat.S_ISLNK(status.st_mode):
                    self._links.add(path)
        return existing

    def _is_repository(self, path: str) -> bool:
        has_folders = {"objects", "refs"}.issubset(self._subfolders(path))
        return has_folders and status_at(self._root, f"{path}/HEAD") is not None

    def _place_repository(self, path: str) -> None:
        if self._options.git is None:  # Without git on the host, no commit could be checked.
            self.mounts[path] = Mount(path, "read_only")
        elif self._options.shadows and len(self.repositories) < _MAX_SHADOWS:
            self.repositories.append(path)

    def _is_in_surplus_repository(self, path: str) -> bool:
        """Past the limit, mounts for the hooks and settings of every further repository would be too many."""
        return len(self.repositories) >= _MAX_SHADOWS and self._rules.inside_git(path) is not None

    def _settings_folders(self) -> list[str]:
        top = self._index.top
        paths = [top, *(join(top, name) for name in self._subfolders(top))]
        return [path for path in paths if name_of(path).lower() in SETTINGS_FOLDERS]

    def _may_shadow_folder(self, path: str) -> bool:
        return len(self.folders) < _MAX_SHADOWS and not self._is_covered(path) and self._rules.inside_git(path) is None

    def _place_folder(self, path: str) -> None:
        self.folders.append(path)
        for name in self._subfolders(path):
            subfolder = f"{path}/{name}"
            if self._is_shared_with_host(subfolder):
                self.directories.add(subfolder)
                if not self._is_masked(subfolder):
                    self.mounts[subfolder] = Mount(subfolder, "writable")

    def _is_shared_with_host(self, folder: str) -> bool:
        if self._rules.is_protected(folder, True) or self._rules.leads_to_protected_path(folder):
            return False
        # An agent may keep whole checkouts in a folder such as `.claude/worktrees`, even if that is empty now.
        return folder.endswith("/worktrees") or is_larger(self._root, folder, _MAX_COPIED_ENTRIES, _MAX_COPIED_BYTES)

    def _can_have_own_mount(self, path: str, *, is_protected_by_operator: bool) -> bool:
        """Not if it is a link, or is covered already. But a fixed path is read-only even inside a folder's shadow."""
        is_link = path in self._links
        if above := self._shadow_above(path):
            return is_protected_by_operator and not is_link and above not in self.repositories
        if is_link and self._options.prevent:
            raise PolicyError(
                f'{path!r} is a link, which can only be restored, but filesystem.protection is "prevent". '
                'Replace the link, list it in filesystem.unprotect, or set protection = "restore".'
            )
        return not is_link

    def _subfolders(self, directory: str) -> list[str]:
        with unless_absent(), opened_directory(self._root, directory) as fd, os.scandir(fd) as entries:
            return sorted(entry.name for entry in entries if entry.is_dir(follow_symlinks=False))
        return []

    def _is_covered(self, path: str) -> bool:
        return self._is_masked(path) or bool(self._shadow_above(path))

    def _shadow_above(self, path: str) -> str | None:
        """The shadow or inner repository in which commands see this path, unless another mount lies in between."""
        for top in (path, *reversed(ancestors(path))):
            if top in self.folders or top in self.repositories:
                return top
            if top in self.mounts:
                return None
        return None

    def _is_masked(self, path: str) -> bool:
        return any(is_mask(self.mounts[top]) for top in (*ancestors(path), path) if top in self.mounts)


def ignores_case(root: Root, top: str) -> bool:
    """A mount holds for one spelling of a name, and such a file system answers to all."""
    with unless_absent(), opened_directory(root, top) as fd:
        names = set(os.listdir(fd))
        for name in names:
            if name.isascii() and name.swapcase() not in names:
                return _exists(fd, name.swapcase())
    return False


def _exists(parent: int, name: str) -> bool:
    try:
        os.stat(name, dir_fd=parent, follow_symlinks=False)
    except OSError:
        return False
    return True
