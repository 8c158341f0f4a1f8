"""How two trees differ."""

from typing import TYPE_CHECKING, NamedTuple

from .._workspace.paths import ancestors, join
from .entry import Entry, Tree

if TYPE_CHECKING:
    from .store import Store


class Difference(NamedTuple):
    """One path, with what it held and what it holds. None is for nothing there."""

    path: str
    old: Entry | None
    new: Entry | None

    @property
    def entry(self) -> Entry:
        """What the path holds, or what it held if it was deleted."""
        entry = self.new or self.old
        assert entry is not None
        return entry

    @property
    def is_unsaved(self) -> bool:
        """Whether the content of either side is unknown."""
        return any(side.unsaved for side in (self.old, self.new) if side)

    @property
    def removes_a_directory(self) -> bool:
        was_directory = self.old is not None and self.old.is_directory
        is_directory = self.new is not None and self.new.is_directory
        return was_directory and not is_directory

    def reversed(self) -> "Difference":
        return Difference(self.path, self.new, self.old)

    def steps(self) -> list["Difference"]:
        """A file that became a directory, or the reverse, is a deletion and an addition, as it is to git."""
        if self.old and self.new and self.old.is_directory != self.new.is_directory:
            return [Difference(self.path, self.old, None), Difference(self.path, None, self.new)]
        return [self]


def compare(store: "Store", old: Tree, new: Tree) -> list[Difference]:
    """Two results of `scan`. The list is sorted by path, so a directory comes before what it holds."""
    # Nothing is known of what lies in a directory that could not be read, so none of it counts as added or deleted.
    unread = {path for tree in (old, new) for path, entry in tree.items() if entry.unsaved}
    found = []
    for path in old.keys() | new.keys():
        if unread and not unread.isdisjoint(ancestors(path)):
            continue
        before = old.get(path)
        after = new.get(path)
        # A new directory that holds ignored files is as little a change as they are.
        is_new_with_ignored_files = before is None and after is not None and after.partial
        if before != after and not is_new_with_ignored_files:
            found.append(Difference(path, before, after))
        if path not in unread:
            found += _compare_files(store, path, before, after)
    return sorted(found, key=_deletions_first)


def _compare_files(store: "Store", directory: str, before: Entry | None, after: Entry | None) -> list[Difference]:
    old_listing = before.digest if before else ""
    new_listing = after.digest if after else ""
    if old_listing == new_listing:
        return []
    old_files = store.entries(old_listing)
    new_files = store.entries(new_listing)
    return [
        Difference(join(directory, name), old_files.get(name), new_files.get(name))
        for name in old_files.keys() | new_files.keys()
        if old_files.get(name) != new_files.get(name)
    ]


def _deletions_first(difference: Difference) -> tuple[str, bool]:
    return difference.path, difference.new is not None
