"""Extends the path rules by what a tree holds: what git obeys there, links' targets, tracked and linked files."""

import os
import stat
from collections.abc import Container
from contextlib import suppress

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

_MAX_ROUNDS = 8  # each round follows one more link or include


def survey_alone(root: Root, rules: PathRules, unopened: Container[str] = (), *, everywhere: bool = False) -> list[str]:
    """Once, where only file tools need the rules. Returns warnings."""
    tree = PathIndex(root, rules, "", depth=None if rules.hides or everywhere else 0, use_kernel=False)
    survey = Survey(root, rules, tree, unopened)
    for _ in range(_MAX_ROUNDS):
        tree.update(poll=False)
        repositories = survey.repositories()
        if not survey.grow(repositories, repositories):
            return survey.warnings
    raise PolicyError("Protected paths refer to each other through too many links. Replace the links by files.")


class Survey:
    def __init__(self, root: Root, rules: PathRules, tree: PathIndex, unopened: Container[str] = ()) -> None:
        """`unopened` are protected directories too large to look into."""
        self._root, self._rules, self._tree, self._unopened = root, rules, tree, unopened
        self.bare: set[str] = set()  # the git directories that are not named .git
        self.granted: list[str] = []  # further places that commands see
        self.warnings: list[str] = []

    def register(self, git_directory: str) -> bool:
        if is_new := self._rules.add_git_directory(git_directory):
            self.bare.add(git_directory)
            self._tree.reconsider(everywhere=False)
        return is_new

    def repositories(self) -> list[Repository]:
        layout, top = Layout(), self._root.path
        found = [layout.at(os.path.normpath(f"{top}/{parent_of(path)}")) for path in sorted(self._tree.dot_gits)]
        found += [layout.around(top), *(layout.of(f"{top}/{path}") for path in self.bare)]
        found += [
            layout.at(top) or layout.of(f"{top}/.git", top)
        ]  # the user's own settings apply to one that is yet to be made
        return layout.family(filter(None, found))

    def grow(self, repositories: list[Repository], trusted: Container[Repository]) -> dict[str, bool]:
        """Returns the paths that are now protected and were not, and whether a trusted repository asked for each."""
        layout, rules = Layout(), self._rules
        before = len(rules.exact), len(rules.git_directories), len(rules.hidden_aliases) + len(rules.tracked)
        grown: dict[str, bool] = {}
        for repository in sorted(repositories, key=lambda each: each not in trusted):
            for directory in (repository.common_directory, repository.git_directory):
                if is_within(directory, self._root.path) and layout.is_git_directory(directory):
                    self.register(directory[len(self._root.path) + 1 :])
            for pointer in repository.pointers:
                grown |= dict.fromkeys(self._extend(pointer, links_only=True), repository in trusted)
            is_nested = (repository.work_tree or "").startswith(f"{self._root.path}/")
            work_tree = os.path.relpath(repository.work_tree or "/", self._root.path) if is_nested else ""
            for path in obeyed_paths(layout, repository):
                grown |= dict.fromkeys(self._extend(path, work_tree=work_tree), repository in trusted)
        for script in hook_scripts(os.path.join(self._root.path, self._tree.top)):
            grown |= dict.fromkeys(self._extend(script), True)
        grown |= dict.fromkeys(self._follow_links(), True)
        self._spare_tracked(layout, repositories)
        after = len(rules.exact), len(rules.git_directories), len(rules.hidden_aliases) + len(rules.tracked)
        if after != before:
            self._tree.reconsider(everywhere=after[2] != before[2])
            grown[""] = True
        return grown

    def _follow_links(self) -> list[str]:
        shared: dict[int, bool] = {}  # the inodes with further names, and whether each is hidden
        grown = []
        for top in self._tree.protected | self._tree.hidden:
            hide = top in self._tree.hidden
            for path, status in statuses(self._root, top) if hide or top not in self._unopened else ():
                if stat.S_ISLNK(status.st_mode):
                    grown += self._extend(path, hide=hide)
                elif stat.S_ISREG(status.st_mode) and status.st_nlink > 1 and not path.endswith(".sample"):
                    shared[status.st_ino] = hide or shared.get(status.st_ino, False)
        for path, status in statuses(self._root, self._tree.top) if shared else ():
            if status.st_ino in shared and stat.S_ISREG(status.st_mode):
                grown += self._extend(path, hide=shared[status.st_ino])
        return grown

    def _extend(self, path: str, *, hide: bool = False, links_only: bool = False, work_tree: str = "") -> list[str]:
        """Treat what `path` leads to as its source is treated. What lies outside is out of reach already."""
        rules, found = self._rules, []
        for spelling in {path, os.path.realpath(path)} if path.startswith("/") and "\0" not in path else [path]:
            with suppress(SandboxError), self._root.locate(spelling) as location:
                if hide and location.path:
                    rules.hidden_aliases.add(location.path)
                for each in [] if hide else [*location.links, *([] if links_only else [location.path])]:
                    is_known = rules.is_git_control(each) or rules.inside_git(each) == ""
                    if not is_known and rules.protect(each, work_tree=work_tree):
                        found.append(each)
        return found

    def _spare_tracked(self, layout: Layout, repositories: list[Repository]) -> None:
        """Hiding a tracked file does not work: history still shows it, and a commit would record it as emptied."""
        rules, top = self._rules, self._root.path
        for repository in repositories if self._tree.hidden else ():
            git_directory = os.path.relpath(repository.git_directory, top)
            is_shown = any(is_within(repository.git_directory, place) for place in (top, *self.granted))
            if not (is_shown and repository.work_tree and self._tree.hidden.isdisjoint(ancestors(f"{git_directory}/"))):
                continue
            try:
                names = [f"{repository.work_tree}/{entry.path}" for entry in layout.tracked(repository)]
            except ValueError as error:
                raise PolicyError(
                    f"Cannot tell whether git tracks the hidden files: {git_directory}/index is unreadable "
                    f"({error}). Repair the index (git reset), or hide '.git' as well."
                ) from None
            for path in (name[len(top) + 1 :] for name in names if name.startswith(f"{top}/")):
                hidden = self._tree.hidden.intersection([path, *ancestors(path)])
                if hidden and rules.must_hide(path, False):
                    raise PolicyError(
                        f"{path!r} is hidden by filesystem.hidden, but git tracks it, so its history would show it. "
                        "Remove it from the repository (git rm --cached, and change any secret it held), "
                        "hide '.git' as well, or take it out of filesystem.hidden."
                    )
                for each in {path, *hidden} - rules.tracked if hidden else ():
                    rules.tracked.add(each)
                    self.warnings.append(f"{each!r} is not hidden, because git tracks it.")
