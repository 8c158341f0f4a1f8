"""`History`: the checkpoints of one workspace. Every call blocks."""

import builtins
import errno
import hashlib
import os
import stat
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import fields, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import BinaryIO

from .._base.errors import DeniedError, FileError, PolicyError, RequestError
from .._base.places import is_within, state_root
from .._workspace.files import Access
from .._workspace.operations import ancestors
from .._workspace.resolver import Location
from .compare import compare
from .flags import Flagger, names_in_tree
from .patch import Diff
from .recall import Recall
from .restore import obstacles, restore
from .scan import Snapshot, scan
from .scope import Scope
from .small import small_files, tracked_files
from .store import Saved, Store, opened
from .types import Change, Checkpoint

MAX_LABEL = 200
_MAX_LEFT_OUT = 10_000
Reference = Checkpoint | str | None  # a checkpoint, the start of its id, or the latest that is not automatic


def store_of(workspace: str, store: Path | None = None) -> Path:
    directory = (state_root() / "checkpoints" if store is None else store).resolve()
    if is_within(str(directory), workspace):
        raise PolicyError(
            f"Checkpoints would be kept in {directory}, inside the workspace, where commands could change them. "
            "Set SANDBOX_STATE_DIR to a directory outside it."
        )
    return directory / f"{hashlib.sha256(os.fsencode(workspace)).hexdigest()[:32]}.sqlite"


class History:
    def __init__(self, access: Access, store: Path | None = None, recall: Recall | None = None) -> None:
        """`store` is a directory, which several workspaces may share."""
        self._access, self._recall = access, recall
        self.path = store_of(access.root.path, store)

    def checkpoint(self, label: str = "", *, include_ignored: bool = False) -> Checkpoint:
        if len(label) > MAX_LABEL or not label.isprintable():
            raise RequestError(f"A label is one line of at most {MAX_LABEL} printable characters.")
        scope = self._new_scope(include_ignored)
        with opened(self.path) as store:
            if recall := self._recall:  # the store's lock keeps other threads out
                recall.begin(afresh=not store.has(recall.checkpoint))
            taken = _save(store, scope, scan(self._access.root, store, scope, learn=True, recall=recall), label)
            if recall:
                recall.checkpoint = taken.id
            store.commit()
        return taken

    def checkpoint_for_policy(self, keep: int, *, is_opening: bool) -> None:
        """With small ignored files. Of the policy's own checkpoints, the newest `keep` of this kind are kept.

        Only one of an opening is a rollback's default. A later one may already hold the damage.
        """
        with opened(self.path) as store:
            earlier = [saved for saved in store.checkpoints() if saved.checkpoint.by_policy]
            latest = earlier[-1] if earlier else None
            scope, snapshot = self._scan_with_small_files(store, latest)
            tree = store.put_json(snapshot.tree)
            if latest and latest.tree == tree and not is_opening:
                store.commit()
                return
            alike = [saved for saved in earlier if saved.checkpoint.automatic != is_opening]
            # Runs that change nothing must not push out the checkpoint that holds what an earlier one destroyed.
            if alike and alike[-1].tree == tree:
                store.forget(alike.pop().checkpoint)
            label = "at the start of a run" if is_opening else "during a run"
            _save(store, scope, snapshot, label, automatic=not is_opening, by_policy=True)
            surplus = max(len(alike) + 1 - keep, 0)
            if dropped := alike[:surplus]:
                _retain(store, [saved for saved in store.checkpoints() if saved not in dropped])
            else:
                store.commit()

    def _scan_with_small_files(self, store: Store, latest: Saved | None) -> tuple[Scope, Snapshot]:
        """Only a scan tells what is ignored. It starts with the last choice, so that a second is seldom needed."""
        root = self._access.root
        guess = Scope(**store.get_json(latest.scope)).small_ignored if latest else []
        scope = replace(self._new_scope(False), small_ignored=guess)
        snapshot = scan(root, store, scope, learn=True)
        outermost = {*snapshot.left_out}
        outermost |= {path for path in guess if not any(f"{above}/" in outermost for above in ancestors(path))}
        small = small_files(root, outermost)
        rest = [path for path in outermost - small.whole if path != ".git"]
        chosen = sorted({*small.files, *tracked_files(self._access, rest)})
        if chosen != guess:
            scope = replace(self._new_scope(False), small_ignored=chosen)
            snapshot = scan(root, store, scope, learn=True)
        left_out = {path: stamp for path, stamp in snapshot.left_out.items() if path not in small.whole}
        return scope, snapshot._replace(left_out=left_out)

    def _new_scope(self, include_ignored: bool) -> Scope:
        rules = self._access.rules
        return Scope(include_ignored, sorted(rules.exact), [*rules.protected_patterns])

    def list(self) -> list[Checkpoint]:
        """Oldest first."""
        if not self.path.exists():
            return []
        with opened(self.path) as store:
            return [saved.checkpoint for saved in store.checkpoints()]

    def changes(self, since: Reference = None) -> builtins.list[Change]:
        return [diff.change for diff in self.diffs(since)]

    def changes_not_covered(self, since: Reference = None) -> tuple[str, ...]:
        """What the checkpoint left out, and has since changed or gone."""
        with opened(self.path) as store:
            scope = Scope(**store.get_json(self._find(store, since).scope))
            return _not_covered(scope, scan(self._access.root, store, scope)) if scope.left_out else ()

    def patch(self, since: Reference = None) -> Generator[bytes, None, None]:
        """What `git apply` takes. A change that git cannot express is named in a comment line."""
        for diff in self.diffs(since):
            yield from diff.patch()

    def write_patch(self, output: BinaryIO, since: Reference = None) -> None:
        with closing(self.patch(since)) as pieces:  # in this thread, which its database connection belongs to
            output.writelines(pieces)

    def diffs(self, since: Reference = None) -> Iterator[Diff]:
        """Each is good until the iteration ends."""
        with opened(self.path) as store:
            saved = self._find(store, since)
            now = scan(self._access.root, store, Scope(**store.get_json(saved.scope))).tree
            store.commit()  # a slow reader must not hold the lock
            flagger = Flagger(self._access, store, names_in_tree(store, now))
            differences = compare(store, store.entries(saved.tree), now)
            implied = {directory for each in differences for directory in ancestors(each.path)}
            for each in differences:
                path, is_directory = each.path, each.entry.is_directory
                if is_directory and path in implied and not (each.old and each.new) and Path(path).name != ".git":
                    continue
                flags = flagger.flags(each)
                # A new repository's objects and refs would only bury its hooks and configuration.
                if flags or "/.git/" not in f"/{path}":
                    yield Diff(store, each, hidden=self._access.rules.is_hidden(path, is_directory), flags=flags)

    def rollback(self, to: Reference = None) -> Checkpoint:
        """Put the workspace back. Returns a checkpoint of what that replaced."""
        if self._access.read_only:
            raise DeniedError("The policy has read_only = true, so nothing can be rolled back.", code="read_only")
        root = self._access.root
        with self._access.editing, opened(self.path) as store:
            saved = self._find(store, to)
            scope, target = Scope(**store.get_json(saved.scope)), store.entries(saved.tree)
            began = time.time_ns()
            now = scan(root, store, scope)
            not_restored = _not_covered(scope, now)
            differences = compare(store, target, now.tree)
            if in_the_way := obstacles(root, differences):
                scope = replace(scope, obstacles=[*scope.obstacles, *in_the_way])
                now = scan(root, store, scope)
                differences = compare(store, target, now.tree)
            replaced = _save(store, scope, now, f"before the rollback to {saved.checkpoint.id}", automatic=True)
            store.commit(keep_lock=True)
            failed = restore(root, store, differences, partial(_is_unwritten_since, began))
        if failed:
            reasons = "".join(f"\n  {path[:300]!r}: {failed[path]}" for path in sorted(failed)[:10])
            never_saved = f"\nNever saved, so not brought back: {list(not_restored[:10])}" if not_restored else ""
            raise FileError(
                f"Rolled back to {saved.checkpoint.id}, except for {len(failed):,} of the paths:{reasons}\n"
                f"Move or repair them and roll back again. What was replaced is in checkpoint {replaced.id}."
                + never_saved,
                errno.EIO,
            )
        return replaced.model_copy(update={"not_restored": not_restored})

    def prune(self, keep: int = 10) -> builtins.list[Checkpoint]:
        """Drop all but the newest `keep` and, unless that is 0, the latest that a user made. Returns the dropped."""
        if keep < 0:
            raise RequestError(f"Cannot keep {keep} checkpoints. Name 0 or more.")
        if not self.path.exists():
            return []
        with opened(self.path) as store:
            every = store.checkpoints()
            spared = [*every[-keep:], *_defaults(every)[-1:], *_by_users(every)[-1:]] if keep else []
            ids = {saved.checkpoint.id for saved in spared}
            _retain(store, [saved for saved in every if saved.checkpoint.id in ids])
        return [saved.checkpoint for saved in every if saved.checkpoint.id not in ids]

    def _find(self, store: Store, reference: Reference) -> Saved:
        every = store.checkpoints()
        if reference is None:
            if found := _defaults(every):
                return found[-1]
            raise RequestError(
                f"{self._access.root.path} has no checkpoint yet. Take one first, with `sandbox checkpoint`.",
                code="no_checkpoint",
            )
        start = reference.id if isinstance(reference, Checkpoint) else reference.strip().lower()
        found = [saved for saved in every if start and saved.checkpoint.id.startswith(start)]
        if len(found) != 1:
            raise RequestError(
                f"{'More than one' if found else 'No'} checkpoint of {self._access.root.path} has an id that starts "
                f"with {start[:40]!r}. `sandbox checkpoint --list` shows them.",
                code="no_checkpoint",
            )
        return found[0]


def _is_unwritten_since(began: int, location: Location) -> bool:
    """What a job or an editor writes during a rollback is in no checkpoint, and must not be replaced."""
    status = location.status()
    return not (status and stat.S_ISREG(status.st_mode) and began < status.st_mtime_ns <= time.time_ns())


def _defaults(every: list[Saved]) -> list[Saved]:
    return [saved for saved in every if not saved.checkpoint.automatic]


def _by_users(every: list[Saved]) -> list[Saved]:
    return [saved for saved in _defaults(every) if not saved.checkpoint.by_policy]


def _retain(store: Store, kept: list[Saved]) -> None:
    scopes = (Scope(**store.get_json(saved.scope)) for saved in kept)
    store.retain(kept, [digest for scope in scopes for digest in scope.ignore_files.values()])


def _not_covered(scope: Scope, now: Snapshot) -> tuple[str, ...]:
    return tuple(sorted(path for path, stamp in scope.left_out.items() if now.left_out.get(path) != stamp))


def _save(
    store: Store, scope: Scope, snapshot: Snapshot, label: str, *, automatic: bool = False, by_policy: bool = False
) -> Checkpoint:
    taken = Checkpoint(
        id=os.urandom(6).hex(),
        created=datetime.now(UTC),
        label=label,
        automatic=automatic,
        by_policy=by_policy,
        include_ignored=scope.include_ignored,
        files=snapshot.files,
        unsaved=tuple(snapshot.unsaved),
    )
    nearest_the_root = sorted(snapshot.left_out, key=lambda path: path.rstrip("/").count("/"))[:_MAX_LEFT_OUT]
    scope = replace(scope, left_out={path: snapshot.left_out[path] for path in nearest_the_root})
    store.add(
        Saved(
            taken,
            store.put_json({each.name: getattr(scope, each.name) for each in fields(scope)}),
            store.put_json(snapshot.tree),
        )
    )
    return taken
