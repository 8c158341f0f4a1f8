"""How two trees differ."""

import stat
from typing import NamedTuple

from .._workspace.operations import ancestors, join
from .store import Entry, Store, Tree


class Difference(NamedTuple):
    """One path. A file that became a directory, or the reverse, gives two: one goes and one comes."""

    path: str
    old: Entry | None
    new: Entry | None

    @property
    def entry(self) -> Entry:
        entry = self.new or self.old
        assert entry is not None
        return entry

    @property
    def unsaved(self) -> bool:
        return any(side and side.unsaved for side in (self.old, self.new))


def _identity(entry: Entry | None) -> tuple[object, ...] | None:
    if entry is None:
        return None
    return (entry.mode, entry.unsaved) if entry.is_directory else (entry.mode, entry.unsaved, entry.size, entry.digest)


def is_same(one: Entry | None, other: Entry | None) -> bool:
    return _identity(one) == _identity(other)


def compare(store: Store, old: Tree, new: Tree) -> list[Difference]:
    """By path, so that a directory comes before what it holds."""
    found = []
    unknown = {path for tree in (old, new) for path, entry in tree.items() if entry.unsaved}
    for path in old.keys() | new.keys():
        if unknown and not unknown.isdisjoint(ancestors(path)):
            continue
        before, after = old.get(path), new.get(path)
        # A new directory that holds ignored files is as little a change as they are.
        if _identity(before) != _identity(after) and not (before is None and after and after.partial):
            found.append(Difference(path, before, after))
        digests = before.digest if before else "", after.digest if after else ""
        if digests[0] != digests[1] and path not in unknown:
            were, are = map(store.entries, digests)
            found += [
                Difference(join(path, name), were.get(name), are.get(name))
                for name in were.keys() | are.keys()
                if _identity(were.get(name)) != _identity(are.get(name))
            ]
    return sorted(found, key=lambda each: (each.path, each.new is not None))


def same_type(old: Entry, new: Entry) -> bool:
    return stat.S_IFMT(old.mode) == stat.S_IFMT(new.mode)
