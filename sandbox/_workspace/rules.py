"""Which workspace paths are protected or hidden. No I/O.

Names are compared without regard to case, since the host's file system may do the same.
"""

import re

from .._base import host_programs
from .._policy.gitignore import folded
from .._policy.sections import Filesystem
from .paths import ancestors
from .patterns import Patterns

# What the host's agents, editors, shells and hook managers run or obey, from the workspace root.
BUILT_IN = host_programs.PROTECTED
# The folders among their parents that a running program reads again by itself.
RELOADED = host_programs.RELOADED
REPOSITORY_NAMES = {name.lower(): name for name in ("HEAD", "objects", "refs", "commondir")}
# From a git directory. A submodule's name may hold slashes and any word, so every depth counts there.
_CONTROL_FILES = r"config|config\.worktree|commondir|objects/info/alternates|rebase-merge/git-rebase-todo"
_CONTROL = rf"(?:(?:modules|worktrees)/(?:[^/]+/)+)?(?:(?:{_CONTROL_FILES})\Z|hooks(?:/|\Z))"
_CONTROL_FOLDERS = ("", "objects", "objects/info", "rebase-merge")
_GIT_CONTROL = re.compile(rf"(?:^|/)\.git/{_CONTROL}")
_INSIDE_GIT = re.compile(r"(?:^|/)\.git(?:/|\Z)")


def is_git_control(path: str) -> bool:
    """What tells git which programs to run, or where else to look, in a repository."""
    return bool(_GIT_CONTROL.search(path.lower()))


def is_inside_git(path: str) -> bool:
    return bool(_INSIDE_GIT.search(path.lower()))


def is_repository(folded_names: set[str]) -> bool:
    """Whether git would take a directory with these entries for a repository's own."""
    return "head" in folded_names and ("commondir" in folded_names or {"objects", "refs"} <= folded_names)


def unprotected(filesystem: Filesystem) -> Filesystem:
    """For files that no program of the host obeys."""
    return filesystem.model_copy(update={"protected": (), "unprotect": ("*",)})


class PathRules:
    def __init__(self, filesystem: Filesystem) -> None:
        self._protected = Patterns(filesystem.protected, fold=True)
        self.protected_patterns = filesystem.protected
        self._unprotected = Patterns(filesystem.unprotect, fold=True)
        self.unprotect_patterns = filesystem.unprotect
        self._hidden = Patterns(filesystem.hidden, fold=True)
        self._hidden_if_untracked = Patterns(filesystem.hidden_if_untracked, fold=True)
        self._has_exceptions = any(pattern.startswith("!") for pattern in filesystem.hidden)
        self.hides = bool(self._hidden or self._hidden_if_untracked)
        self.has_patterns = self.hides or bool(self._protected)
        self.tracked: set[str] = set()  # exempt from hidden_if_untracked
        self.hidden_aliases: set[str] = set()  # other names, by link, of what is hidden
        self.exact: set[str] = set()
        self._fixed: set[str] = set()  # of those, the ones that not even a commit of the person's may change
        self._asked_by: dict[str, str] = {}
        self._on_the_way: set[str] = set()  # the directories above the exact paths
        self.git_directories: set[str] = set()  # those that are not named .git
        for path in BUILT_IN:
            self.protect(path)

    def protect(self, path: str, *, fixed: bool = False, work_tree: str = "") -> bool:
        """Protect one more exact path, for a nested `work_tree` or for the root. Returns whether it is new."""
        path = folded(path)
        if not path or self._unprotected.covers(path, True):
            return False
        is_new = path not in self.exact
        self.exact.add(path)
        self._asked_by[path] = work_tree if self._asked_by.get(path, work_tree) == work_tree else ""
        self._on_the_way.update(ancestors(path))
        if fixed:
            self._fixed.add(path)
        return is_new

    def add_git_directory(self, path: str) -> bool:
        """Returns whether it is new."""
        if not path or self.inside_git(path) is not None:
            return False
        self.git_directories.add(folded(path))
        self._on_the_way.update(ancestors(f"{folded(path)}/"))
        return True

    def inside_git(self, path: str) -> str | None:
        """The rest of the path after the innermost git directory that holds it, in small letters."""
        path = folded(path)
        for top in reversed(ancestors(f"{path}/")) if self.git_directories or ".git" in path else ():
            if top in self.git_directories or top.rpartition("/")[2] == ".git":
                return path[len(top) + 1 :]
        return None

    def is_git_control(self, path: str) -> bool:
        return is_git_control(path) or is_git_control(f".git/{self.inside_git(path) or ''}")

    def is_git_configuration(self, path: str) -> bool:
        return path.lower().endswith(("/config", "/config.worktree")) and self.is_git_control(path)

    def may_hold_git_control(self, directory: str) -> bool:
        rest = self.inside_git(directory)
        return rest is not None and (rest in _CONTROL_FOLDERS or rest.partition("/")[0] in ("modules", "worktrees"))

    def is_on_the_way(self, directory: str) -> bool:
        return folded(directory) in self._on_the_way

    def sole_work_tree(self, path: str) -> str | None:
        """The nested work tree that holds this path, if it is protected for that one's sake alone."""
        asking = {self._asked_by[each] for each in ancestors(f"{folded(path)}/") if each in self._asked_by}
        top = asking.pop() if len(asking) == 1 else ""
        return top if top and path.startswith(f"{top}/") else None

    def is_fixed(self, path: str, is_directory: bool) -> bool:
        """Named by the operator, rather than known to be obeyed."""
        return self._protected.covers(path, is_directory) or not self._fixed.isdisjoint(ancestors(f"{folded(path)}/"))

    def is_protected(self, path: str, is_directory: bool, *, is_link: bool = False) -> bool:
        if self._protected.covers(path, is_directory):
            return True
        name = folded(path)
        built_in = (
            not self.exact.isdisjoint(ancestors(f"{name}/"))
            or self.is_git_control(name)
            # With a HEAD of its own the root would pass for a bare repository, whose configuration is ./config.
            or path == "HEAD"
            # A file or link in the place of such a directory could lead the host anywhere.
            or (not is_directory and (name in self._on_the_way or name.rpartition("/")[2] == ".git"))
            or (is_link and self.inside_git(name) is not None)
        )
        return built_in and not self._unprotected.covers(path, is_directory)

    def is_gits_own(self, path: str) -> bool:
        """Whether it lies in a git directory, where what changes from outside a command is taken for the person's."""
        return self.inside_git(path) is not None and not self._unprotected.covers(path, False)

    def is_hidden(self, path: str, is_directory: bool) -> bool:
        if not self.hides:
            return False
        return (
            self.must_hide(path, is_directory)
            or (path not in self.tracked and self._hidden_if_untracked.covers(path, is_directory))
            or not self.hidden_aliases.isdisjoint([path, *ancestors(path)])
        )

    def hides_whole(self, path: str, is_directory: bool) -> bool:
        """Whether it is hidden, or is a directory in which any name would be, as under `vault/**`."""
        if self.is_hidden(path, is_directory):
            return True
        any_names = (f"{path}/\1", f"{path}/" + "\2" * 99)
        return is_directory and not self._has_exceptions and all(self.must_hide(each, False) for each in any_names)

    def patterns_may_match(self, lines: str) -> bool:
        """Whether the operator's patterns could match any of these paths; see `Patterns.may_match`."""
        return any(each.may_match(lines) for each in (self._protected, self._hidden, self._hidden_if_untracked))

    def must_hide(self, path: str, is_directory: bool) -> bool:
        return self._hidden.covers(path, is_directory)
