"""Finds the paths that are protected or hidden because of what a tree holds, and adds them to its rules.

These are what git's settings and agents' hooks name, and whatever a protected or hidden path links to. A hidden file
that git tracks goes the other way, and is taken out.
"""

import os
import stat
from collections.abc import Container
from contextlib import suppress
from typing import NamedTuple

from .._base.errors import PolicyError, SandboxError
from .._base.places import is_within
from .._git.layout import Layout, Repository
from .._git.obeyed import obeyed_paths
from .._trees.index import PathIndex
from .._trees.walk import statuses
from .._workspace.paths import ancestors, parent_of
from .._workspace.resolver import Root
from .._workspace.rules import PathRules
from .agent_hooks import hook_scripts

_MAX_ROUNDS = 8  # Each round follows one more link or include.


def discover_paths_once(
    root: Root, rules: PathRules, unopened: Container[str] = (), *, everywhere: bool = False
) -> list[str]:
    """Complete the rules once, for a tree that is not watched. Returns warnings."""
    depth = None if rules.hides or everywhere else 0
    index = PathIndex(root, rules, "", depth=depth, use_kernel=False)
    discovery = PathDiscovery(root, rules, index, unopened)
    for _ in range(_MAX_ROUNDS):
        index.update(poll=False)
        repositories = discovery.repositories()
        if not discovery.extend_rules(repositories, trusted=repositories).has_grown:
            return discovery.warnings
    raise PolicyError("Protected paths refer to each other through too many links. Replace the links by files.")


class Discovered(NamedTuple):
    newly_protected: dict[str, bool]  # Each path, and whether something trusted asked for it.
    has_grown: bool  # The rules have changed in any way, so the tree must be read again.


class PathDiscovery:
    def __init__(self, root: Root, rules: PathRules, index: PathIndex, unopened: Container[str] = ()) -> None:
        """`unopened` are protected directories that are too large to look into."""
        self._root = root
        self._rules = rules
        self._index = index
        self._unopened = unopened
        self.bare_repositories: set[str] = set()  # These git directories are not named `.git`.
        self.granted: list[str] = []  # Further directories that commands see.
        self.warnings: list[str] = []

    def add_git_directory(self, path: str) -> bool:
        """Returns whether it is new."""
        is_new = self._rules.add_git_directory(path)
        if is_new:
            self.bare_repositories.add(path)
            self._index.reconsider(everywhere=False)
        return is_new

    def repositories(self) -> list[Repository]:
        """Those in the tree and around it, with their worktrees and submodules."""
        layout = Layout()
        top = self._root.path
        found = [layout.at(os.path.normpath(f"{top}/{parent_of(path)}")) for path in sorted(self._index.dot_gits)]
        found.append(layout.around(top))
        found += [layout.of(f"{top}/{path}") for path in self.bare_repositories]
        # The person's global settings also apply to a repository that has yet to be made.
        found.append(layout.at(top) or layout.of(f"{top}/.git", top))
        return layout.family(filter(None, found))

    def extend_rules(self, repositories: list[Repository], trusted: Container[Repository]) -> Discovered:
        """Follow each name and link one step."""
        layout = Layout()
        protecting_before = self._count_protecting_rules()
        hiding_before = self._count_hiding_rules()
        newly_protected: dict[str, bool] = {}
        # Trusted repositories come first, so that a path which both kinds name counts as trusted.
        for repository in sorted(repositories, key=lambda repository: repository not in trusted):
            for path in self._protect_what_git_obeys(layout, repository):
                newly_protected[path] = repository in trusted
        for script in hook_scripts(os.path.join(self._root.path, self._index.top)):
            newly_protected |= dict.fromkeys(self._protect_target(script), True)
        newly_protected |= dict.fromkeys(self._follow_links(), True)
        if self._index.hidden:
            for repository in repositories:
                self._unhide_tracked_files(layout, repository)

        hiding_has_changed = self._count_hiding_rules() != hiding_before
        rules_have_changed = hiding_has_changed or self._count_protecting_rules() != protecting_before
        if rules_have_changed:
            self._index.reconsider(everywhere=hiding_has_changed)
        return Discovered(newly_protected, has_grown=rules_have_changed or bool(newly_protected))

    def _count_protecting_rules(self) -> int:
        return len(self._rules.exact) + len(self._rules.git_directories)

    def _count_hiding_rules(self) -> int:
        return len(self._rules.hidden_aliases) + len(self._rules.tracked)

    def _protect_what_git_obeys(self, layout: Layout, repository: Repository) -> list[str]:
        """Returns the paths that were not protected before."""
        top = self._root.path
        for directory in (repository.common_directory, repository.git_directory):
            if is_within(directory, top) and layout.is_git_directory(directory):
                self.add_git_directory(directory[len(top) + 1 :])
        found = []
        for pointer in repository.pointers:
            found += self._protect_target(pointer, links_only=True)
        nested_work_tree = ""
        if repository.work_tree and repository.work_tree.startswith(f"{top}/"):
            nested_work_tree = os.path.relpath(repository.work_tree, top)
        for path in obeyed_paths(layout, repository):
            found += self._protect_target(path, work_tree=nested_work_tree)
        return found

    def _follow_links(self) -> list[str]:
        """Treat what a link leads to as the link is treated, and all names of a file alike. Returns the new paths."""
        found = []
        is_hidden_by_inode: dict[int, bool] = {}  # These files have further names.
        for top in self._index.protected | self._index.hidden:
            is_hidden = top in self._index.hidden
            if top in self._unopened and not is_hidden:
                continue
            for path, status in statuses(self._root, top):
                if stat.S_ISLNK(status.st_mode):
                    found += self._protect_or_hide_target(path, hide=is_hidden)
                elif stat.S_ISREG(status.st_mode) and status.st_nlink > 1 and not path.endswith(".sample"):
                    is_hidden_by_inode[status.st_ino] = is_hidden or is_hidden_by_inode.get(status.st_ino, False)
        if is_hidden_by_inode:  # Only a walk of the whole tree finds a file's other names.
            for path, status in statuses(self._root, self._index.top):
                if status.st_ino in is_hidden_by_inode and stat.S_ISREG(status.st_mode):
                    found += self._protect_or_hide_target(path, hide=is_hidden_by_inode[status.st_ino])
        return found

    def _protect_or_hide_target(self, path: str, *, hide: bool) -> list[str]:
        if not hide:
            return self._protect_target(path)
        for target, _ in self._resolve(path):
            if target:
                self._rules.hidden_aliases.add(target)
        return []

    def _protect_target(self, path: str, *, links_only: bool = False, work_tree: str = "") -> list[str]:
        """Protect what `path` leads to, and each link on the way, which a command could otherwise redirect.

        Returns the paths that were not protected before.
        """
        rules = self._rules
        found = []
        for target, links in self._resolve(path):
            candidates = links if links_only else [*links, target]
            for candidate in candidates:
                is_in_protected_git_directory = rules.is_git_control(candidate) or rules.inside_git(candidate) == ""
                if not is_in_protected_git_directory and rules.protect(candidate, work_tree=work_tree):
                    found.append(candidate)
        return found

    def _resolve(self, path: str) -> list[tuple[str, list[str]]]:
        """Where in the tree a path leads, with the links on the way. What lies outside is out of reach already."""
        spellings = {path}
        if path.startswith("/") and "\0" not in path:
            spellings.add(os.path.realpath(path))  # A link outside the tree may lead into it.
        found = []
        for spelling in spellings:
            with suppress(SandboxError), self._root.locate(spelling) as location:
                found.append((location.path, list(location.links)))
        return found

    def _unhide_tracked_files(self, layout: Layout, repository: Repository) -> None:
        """Hiding a tracked file does not work: history still shows it, and a commit would record it as emptied."""
        for path in self._tracked_paths_in_view(layout, repository):
            hidden = self._index.hidden.intersection([path, *ancestors(path)])
            if not hidden:
                continue
            if self._rules.must_hide(path, False):
                raise PolicyError(
                    f"{path!r} is hidden by filesystem.hidden, but git tracks it, so its history would show it. "
                    "Remove it from the repository (git rm --cached, and change any secret it held), "
                    "hide '.git' as well, or take it out of filesystem.hidden."
                )
            for unhidden in {path, *hidden} - self._rules.tracked:
                self._rules.tracked.add(unhidden)
                self.warnings.append(f"{unhidden!r} is not hidden, because git tracks it.")

    def _tracked_paths_in_view(self, layout: Layout, repository: Repository) -> list[str]:
        """The tree's files that this repository tracks, if commands can read its history."""
        top = self._root.path
        git_directory = os.path.relpath(repository.git_directory, top)
        is_granted = any(is_within(repository.git_directory, directory) for directory in (top, *self.granted))
        is_hidden = not self._index.hidden.isdisjoint((*ancestors(git_directory), git_directory))
        if not is_granted or is_hidden or not repository.work_tree:
            return []
        try:
            paths = [f"{repository.work_tree}/{entry.path}" for entry in layout.tracked(repository)]
        except ValueError as error:
            raise PolicyError(
                f"Cannot tell whether git tracks the hidden files: {git_directory}/index is unreadable "
                f"({error}). Repair the index (git reset), or hide '.git' as well."
            ) from None
        prefix = f"{top}/"
        return [path.removeprefix(prefix) for path in paths if path.startswith(prefix)]
