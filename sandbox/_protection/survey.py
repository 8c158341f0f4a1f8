"""Extends the path rules by what the workspace holds: links' targets, git's references, tracked and linked files."""

import posixpath
import stat
from collections.abc import Iterator
from contextlib import suppress

from .._errors import PolicyError, SandboxError
from .._workspace import operations
from .._workspace.resolver import Root
from .._workspace.rules import PathRules, is_git_control
from . import git
from .copies import names_in, read_copy, statuses
from .finder import Finder, Found

_MAX_ROUNDS = 8  # each round follows one more link or include


class Survey:
    def __init__(self, root: Root, rules: PathRules, finder: Finder, unopened: frozenset[str]) -> None:
        """`unopened` are protected directories too large to look into."""
        self._root, self._rules, self._finder, self._unopened = root, rules, finder, unopened
        self._included: set[str] = set()
        self.warnings: list[str] = []

    def run(self, *, everywhere: bool) -> Found:
        for _ in range(_MAX_ROUNDS):
            found = self._finder.find(everywhere=everywhere, new_directories=everywhere)
            before = self._size()
            self._follow(found)
            self._spare_tracked(found)
            if self._size() == before:
                return found
            self._finder.forget(everything=self._rules.hides)
        raise PolicyError("Protected paths refer to each other through too many links. Replace the links by files.")

    def _size(self) -> int:
        return len(self._rules.exact) + len(self._rules.hidden_aliases) + len(self._rules.tracked)

    def _follow(self, found: Found) -> None:
        shared: dict[int, bool] = {}  # the inodes with further names, and whether each is hidden
        for top in (found.protected - self._unopened) | found.hidden:
            hide = top in found.hidden
            for path, status in statuses(self._root, top):
                if stat.S_ISLNK(status.st_mode):
                    self._extend(path, hide)
                elif stat.S_ISREG(status.st_mode):
                    if status.st_nlink > 1:
                        shared[status.st_ino] = hide or shared.get(status.st_ino, False)
                    if path in self._included or (path.endswith("/config") and is_git_control(path)):
                        for reference in git.referenced_paths(path, self._content(path)):
                            self._included.add(posixpath.normpath(reference))
                            self._extend(reference, False)
        for path, status in statuses(self._root, "") if shared else ():
            if status.st_ino in shared and stat.S_ISREG(status.st_mode):
                self._extend(path, shared[status.st_ino])

    def _extend(self, path: str, hide: bool) -> None:
        """Treat what `path` leads to as its source is treated. What lies outside is out of reach already."""
        with suppress(SandboxError), self._root.locate(path) as location:
            if hide and location.path:
                self._rules.hidden_aliases.add(location.path)
            for each in [] if hide else [*location.links, location.path]:
                self._rules.protect(each)

    def _spare_tracked(self, found: Found) -> None:
        """Hiding a tracked file does not work: history still shows it, and a commit would record it as emptied."""
        repositories = [path for path in found.near if posixpath.basename(path) == ".git"] if found.hidden else []
        for repository in repositories:
            for name in self._tracked(repository):
                path = operations.join(posixpath.dirname(repository), name)
                hidden = found.hidden.intersection([path, *operations.ancestors(path)])
                if hidden and self._rules.must_hide(path, False):
                    raise PolicyError(
                        f"{path!r} is hidden by filesystem.hidden, but git tracks it, so its history would show it. "
                        "Remove it from the repository (git rm --cached, and change any secret it held), "
                        "hide '.git' as well, or take it out of filesystem.hidden."
                    )
                for each in {path, *hidden} - self._rules.tracked if hidden else ():
                    self._rules.tracked.add(each)
                    self.warnings.append(f"{each!r} is not hidden, because git tracks it.")

    def _tracked(self, repository: str) -> Iterator[str]:
        hash_size = 32 if b"sha256" in self._content(f"{repository}/config") else 20
        for name in names_in(self._root, repository):
            if name == "index" or name.startswith("sharedindex."):
                try:
                    yield from git.tracked_paths(self._content(f"{repository}/{name}"), hash_size)
                except ValueError as error:
                    raise PolicyError(
                        f"Cannot tell whether git tracks the hidden files: {repository}/{name} is unreadable "
                        f"({error}). Repair the index (git reset), or hide '.git' as well."
                    ) from None

    def _content(self, path: str) -> bytes:
        copy = read_copy(self._root, path)
        return copy.content or b"" if copy else b""
