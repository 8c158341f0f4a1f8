"""A checkpoint as a named root of the store."""

import os
from dataclasses import replace
from datetime import UTC, datetime
from typing import NamedTuple

from .._trees.scan import Scan
from .._trees.scope import Scope
from .._trees.store import NamedRoot, Store
from .types import Checkpoint

KIND = "checkpoint"
_MAX_LEFT_OUT = 10_000  # Each checkpoint has its own list of them, so that must stay small.


class Saved(NamedTuple):
    checkpoint: Checkpoint
    scope: str  # the digest of its `Scope`
    tree: str  # the digest of its `Tree`

    @classmethod
    def of(cls, root: NamedRoot) -> "Saved":
        return cls(Checkpoint.model_validate(root.record["checkpoint"]), root.record["scope"], root.tree)

    def read_scope(self, store: Store) -> Scope:
        return Scope(**store.get_json(self.scope))


def all_saved(store: Store) -> list[Saved]:
    """Oldest first."""
    return [Saved.of(root) for root in store.roots(KIND)]


def save(
    store: Store, scope: Scope, found: Scan, label: str, *, automatic: bool = False, by_policy: bool = False
) -> Checkpoint:
    """Make a checkpoint of a scan. The caller commits."""
    taken = Checkpoint(
        id=os.urandom(6).hex(),
        created=datetime.now(UTC),
        label=label,
        automatic=automatic,
        by_policy=by_policy,
        include_ignored=scope.include_ignored,
        files=found.files,
        unsaved=tuple(found.unsaved),
    )
    nearest_the_root = sorted(found.left_out, key=lambda path: path.rstrip("/").count("/"))[:_MAX_LEFT_OUT]
    scope = replace(scope, left_out={path: found.left_out[path] for path in nearest_the_root})
    scope_digest = store.put_json(scope.stored())
    record = {"checkpoint": taken.model_dump(mode="json", exclude={"not_restored"}), "scope": scope_digest}
    keeps = [scope_digest, *scope.excludes, *scope.ignore_files.values()]
    store.add(NamedRoot(KIND, taken.id, record, store.put_entries(found.tree), keeps))
    return taken
