"""The last apply of a view, as named roots in its store: what the host had, and what it was to get."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from .._state.formats import VIEW
from .._trees.compare import Difference
from .._trees.entry import Entry
from .._trees.store import NamedRoot, Store

_KIND = "apply"
_EARLIER_RECORD = "apply.json"  # Earlier releases kept the list in this file, beside the store.


class LastApply(NamedTuple):
    differences: list[Difference]
    began: int = 0  # in nanoseconds
    is_finished: bool = True
    bases: Mapping[str, Entry] = {}  # of the files that were merged, for an undo

    def write(self, store: Store) -> None:
        """It is called after the store's commit, and is on disk when it returns."""
        by_path = {each.path: each for each in self.differences}
        old = {path: each.old for path, each in by_path.items() if each.old}
        new = {path: each.new for path, each in by_path.items() if each.new}
        record = {"began": self.began, "is_finished": self.is_finished}
        with store.transaction():
            store.add(NamedRoot(_KIND, "old", record, store.put_entries(old)))
            store.add(NamedRoot(_KIND, "new", record, store.put_entries(new)))
            store.add(NamedRoot(_KIND, "bases", record, store.put_entries(self.bases)))

    @classmethod
    def read(cls, store: Store, folder: Path) -> "LastApply":
        old_root = store.find(_KIND, "old")
        new_root = store.find(_KIND, "new")
        if old_root is None or new_root is None:
            return cls._read_earlier(folder / _EARLIER_RECORD)
        old = store.entries(old_root.tree)
        new = store.entries(new_root.tree)
        differences = [Difference(path, old.get(path), new.get(path)) for path in sorted(old.keys() | new.keys())]
        bases_root = store.find(_KIND, "bases")
        bases = store.entries(bases_root.tree) if bases_root else {}
        return cls(differences, bases=bases, **new_root.record)

    @classmethod
    def _read_earlier(cls, file: Path) -> "LastApply":
        if not file.exists():
            return cls([])
        record = VIEW.read(file)
        differences = [Difference(path, _entry(old), _entry(new)) for path, old, new in record["moves"]]
        return cls(differences, record["began"], record["is_finished"])


def _entry(fields: list[object] | None) -> Entry | None:
    return None if fields is None else Entry._make([*fields, None])
