"""Who made a change to a protected path on the host. The kernel does not say, so it follows from who could have."""

import time

from .._workspace.paths import ancestors
from .check import Check
from .originals import Author
from .protected_tree import ProtectedTree


class Authorship:
    def __init__(self, tree: ProtectedTree) -> None:
        self._tree = tree
        self.opened_at = time.time_ns()
        # The paths that have just become protected, and whether a repository that was already known asked for each.
        self.newly_protected: dict[str, bool] = {}

    def author_of(self, path: str, check: Check) -> Author:
        """Whatever a command could have written counts as a command's."""
        tree = self._tree
        if author := self._author_of_newly_protected(path):
            return author
        if not check.may_have_run:
            return Author.PERSON
        # Only the person can replace a file that has a mount. But commands can reach it until it has a new one.
        was_written_once = tree.saves.was_written_once(path)
        if was_written_once is False:
            return Author.COMMAND
        if tree.saves.is_undecided(path):
            return Author.UNKNOWN
        if was_written_once or tree.mounts.covers(path):
            return Author.PERSON
        return Author.COMMAND

    def _author_of_newly_protected(self, path: str) -> Author | None:
        """Such a file only looks new because it is read for the first time. None if this is no such file."""
        originals = self._tree.originals
        if path in originals.entries:
            return None
        for top in (*ancestors(path), path):
            if top in self.newly_protected:
                is_trusted = self.newly_protected[top]
                # No command can set a change time, so a file from before the opening is the person's.
                if is_trusted or (originals.changed_at(path) or 0) < self.opened_at:
                    return Author.PERSON
                return Author.COMMAND
        return None
