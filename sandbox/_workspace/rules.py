"""Which workspace paths are protected or hidden. No I/O.

Names are compared without regard to case, since the host's file system may do the same.
"""

import re

from .._base import host_programs
from .._policy.folding import folded
from .._policy.sections import Filesystem
from .paths import ancestors, ancestors_and_self, name_of
from .patterns import Patterns

# What the host's agents, editors, shells and hook managers run or obey, from the workspace root.
BUILT_IN = host_programs.PROTECTED
# The folders among their parents that a running program reads again by itself.
RELOADED = host_programs.RELOADED
# The entries by which git recognises a git directory, by their names in lower case.
REPOSITORY_NAMES = {name.lower(): name for name in ("HEAD", "objects", "refs", "commondir")}

# The paths in a git directory that tell git which programs to run, or where else to look.
_CONTROL_FILES = r"config|config\.worktree|commondir|objects/info/alternates|rebase-merge/git-rebase-todo"
# Each submodule and linked worktree has its own. A submodule's name may hold slashes, so any depth counts there.
_NESTED_GIT_DIRECTORY = r"(?:modules|worktrees)/(?:[^/]+/)+"
_CONTROL = rf"(?:{_NESTED_GIT_DIRECTORY})?(?:(?:{_CONTROL_FILES})\Z|hooks(?:/|\Z))"
_CONTROL_FOLDERS = ("", "objects", "objects/info", "rebase-merge")  # those that hold the control files
_GIT_CONTROL = re.compile(rf"(?:^|/)\.git/{_CONTROL}")
_INSIDE_GIT = re.compile(r"(?:^|/)\.git(?:/|\Z)")

_EVERYTHING = ("*",)
# No pattern is written for these names, so one that matches both is taken to match any name.
_ARBITRARY_NAMES = ("\1", "\2" * 99)


def is_git_control(path: str) -> bool:
    """Whether this path in a `.git` tells git which programs to run, or where else to look."""
    return bool(_GIT_CONTROL.search(path.lower()))


def is_inside_git(path: str) -> bool:
    return bool(_INSIDE_GIT.search(path.lower()))


def is_repository(folded_names: set[str]) -> bool:
    """Whether git would take a directory with these entries for a git directory."""
    if "head" not in folded_names:
        return False
    return "commondir" in folded_names or {"objects", "refs"} <= folded_names


def unprotected(filesystem: Filesystem) -> Filesystem:
    """The same section with nothing protected, for a copy of the files that no program of the host obeys."""
    return filesystem.model_copy(update={"protected": (), "unprotect": _EVERYTHING})


class PathRules:
    """The policy's patterns, with the exact paths that protection adds as it finds them.

    A path is protected if a `protected` pattern covers it. It is also protected if it is an exact path or one of
    git's control files, unless an `unprotect` pattern covers it.
    """

    def __init__(self, filesystem: Filesystem) -> None:
        self.protected_patterns = filesystem.protected
        self.unprotect_patterns = filesystem.unprotect
        self._protected = Patterns(filesystem.protected, fold=True)
        self._hidden = Patterns(filesystem.hidden, fold=True)
        self._hidden_if_untracked = Patterns(filesystem.hidden_if_untracked, fold=True)
        # Every private view unprotects everything, and should not have to load the matcher for that.
        self._unprotects_everything = filesystem.unprotect == _EVERYTHING
        self._unprotected = Patterns(() if self._unprotects_everything else filesystem.unprotect, fold=True)

        self._hidden_has_exceptions = any(pattern.startswith("!") for pattern in filesystem.hidden)
        self.hides = bool(self._hidden or self._hidden_if_untracked)
        self.has_patterns = self.hides or bool(self._protected)
        self.tracked: set[str] = set()  # the paths that git tracks, to which hidden_if_untracked does not apply
        self.hidden_aliases: set[str] = set()  # other names, by link, of what is hidden

        # The paths in all of these are folded.
        self.exact: set[str] = set()  # protected, each with all that is below it
        self._fixed: set[str] = set()  # the exact paths that not even a commit of the user's may change
        self._work_tree_of: dict[str, str] = {}  # the work tree that needs each exact path; "" if several do
        self._parents: set[str] = set()  # the directories that lead to an exact path, or into a git directory
        self.git_directories: set[str] = set()  # those that are not named .git
        for path in BUILT_IN:
            self.protect(path)

    def protect(self, path: str, *, fixed: bool = False, work_tree: str = "") -> bool:
        """Protect one more exact path, for a nested `work_tree` or for the root. Returns whether it is new."""
        path = folded(path)
        if not path or self._is_unprotected(path, True):
            return False
        is_new = path not in self.exact
        self.exact.add(path)
        if self._work_tree_of.setdefault(path, work_tree) != work_tree:
            self._work_tree_of[path] = ""
        self._parents.update(ancestors(path))
        if fixed:
            self._fixed.add(path)
        return is_new

    def add_git_directory(self, path: str) -> bool:
        """Treat this directory as a `.git` from now on. Returns whether it is new."""
        if not path or self.inside_git(path) is not None:
            return False
        path = folded(path)
        self.git_directories.add(path)
        self._parents.update(ancestors_and_self(path))
        return True

    def inside_git(self, path: str) -> str | None:
        """The folded rest of the path after the innermost git directory that holds it. None if there is none."""
        path = folded(path)
        if not self.git_directories:  # Nearly every tree has none, and a scan asks this of each directory.
            _, dot_git, rest = f"/{path}/".rpartition("/.git/")
            return rest.removesuffix("/") if dot_git else None
        for directory in reversed(ancestors_and_self(path)):
            if directory in self.git_directories or name_of(directory) == ".git":
                return path[len(directory) + 1 :]
        return None

    def is_git_control(self, path: str) -> bool:
        """As the function of this name, but also in the git directories that are not named `.git`."""
        rest = self.inside_git(path)
        if rest is None:
            return False
        return is_git_control(path) or is_git_control(f".git/{rest}")

    def is_git_configuration(self, path: str) -> bool:
        return path.lower().endswith(("/config", "/config.worktree")) and self.is_git_control(path)

    def may_hold_git_control(self, directory: str) -> bool:
        rest = self.inside_git(directory)
        if rest is None:
            return False
        first_name = rest.partition("/")[0]
        return rest in _CONTROL_FOLDERS or first_name in ("modules", "worktrees")

    def leads_to_protected_path(self, directory: str) -> bool:
        """Whether this directory leads to an exact path, or into a git directory that is not named `.git`."""
        return folded(directory) in self._parents

    def sole_work_tree(self, path: str) -> str | None:
        """The nested work tree that holds this path, if no other work tree needs the path to be protected."""
        exact_paths = self._work_tree_of.keys() & ancestors_and_self(folded(path))
        work_trees = {self._work_tree_of[each] for each in exact_paths}
        if len(work_trees) != 1:
            return None
        work_tree = work_trees.pop()
        if work_tree and path.startswith(f"{work_tree}/"):
            return work_tree
        return None

    def is_protected_by_operator(self, path: str, is_directory: bool) -> bool:
        """Whether the operator asked for its protection, as opposed to a host program being known to obey it."""
        if self._protected.covers(path, is_directory):
            return True
        return not self._fixed.isdisjoint(ancestors_and_self(folded(path)))

    def is_protected(self, path: str, is_directory: bool, *, is_link: bool = False) -> bool:
        if self._protected.covers(path, is_directory):
            return True
        if not self._is_protected_by_default(path, is_directory, is_link):
            return False
        return not self._is_unprotected(path, is_directory)

    def _is_protected_by_default(self, path: str, is_directory: bool, is_link: bool) -> bool:
        folded_path = folded(path)
        if not self.exact.isdisjoint(ancestors_and_self(folded_path)):
            return True
        if self.is_git_control(folded_path):
            return True
        # With a HEAD of its own the root would pass for a bare repository, whose configuration is ./config.
        if path == "HEAD":
            return True
        # A link in the place of such a directory could lead the host anywhere, and so could a file named .git.
        if not is_directory and (folded_path in self._parents or name_of(folded_path) == ".git"):
            return True
        # git on the host would read and write through a link in its directory.
        return is_link and self.inside_git(folded_path) is not None

    def _is_unprotected(self, path: str, is_directory: bool) -> bool:
        return self._unprotects_everything or self._unprotected.covers(path, is_directory)

    def is_in_protected_git_directory(self, path: str) -> bool:
        """Whether the path is in a git directory whose protection the policy has not lifted.

        File tools may change nothing there. They act while no command runs, and protection would take their changes
        for the user's.
        """
        return self.inside_git(path) is not None and not self._is_unprotected(path, False)

    def is_hidden(self, path: str, is_directory: bool) -> bool:
        if not self.hides:
            return False
        if self.must_hide(path, is_directory):
            return True
        if path not in self.tracked and self._hidden_if_untracked.covers(path, is_directory):
            return True
        return not self.hidden_aliases.isdisjoint(ancestors_and_self(path))

    def must_hide(self, path: str, is_directory: bool) -> bool:
        """Whether a `hidden` pattern covers it. Those apply even to a file that git tracks."""
        return self._hidden.covers(path, is_directory)

    def hides_whole(self, path: str, is_directory: bool) -> bool:
        """Whether it is hidden, or is a directory in which any name would be, as under `vault/**`."""
        if self.is_hidden(path, is_directory):
            return True
        if not is_directory or self._hidden_has_exceptions:
            return False
        return all(self.must_hide(f"{path}/{name}", False) for name in _ARBITRARY_NAMES)

    def patterns_may_match(self, lines: str) -> bool:
        """Whether the operator's patterns could match any of these paths; see `Patterns.may_match`."""
        all_patterns = (self._protected, self._hidden, self._hidden_if_untracked)
        return any(patterns.may_match(lines) for patterns in all_patterns)
