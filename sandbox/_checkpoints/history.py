"""`History`: the checkpoints of one workspace. Every call blocks."""

import builtins
import errno
import hashlib
import os
import stat
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import BinaryIO

from .._base.errors import DeniedError, FileError, PolicyError, RequestError
from .._base.places import is_within, state_root
from .._trees import read
from .._trees.changes import Change
from .._trees.compare import Difference, compare
from .._trees.entry import Entry, digest_of
from .._trees.flags import Flagger, names_in_tree
from .._trees.patch import Diff
from .._trees.report import report
from .._trees.scan import SETTLE_NANOSECONDS, Scan, scan
from .._trees.scope import Scope
from .._trees.store import Store, opened
from .._trees.visits import VisitCache
from .._trees.write import write_differences
from .._workspace.files import Access
from .._workspace.operations import NO_DESCRIPTORS
from .._workspace.resolver import Location, Root
from .choosing import LastCheckout, scan_as_git_would, scan_with_small_files
from .saved import KIND, Saved, all_saved, save
from .types import Checkpoint

MAX_LABEL = 200
_FAILURES_NAMED = 10
Reference = Checkpoint | str | None  # a checkpoint, the start of its id, or the latest that is not automatic


def store_of(workspace: str, store: Path | None = None, unscanned: frozenset[str] = frozenset()) -> Path:
    directory = (state_root() / "checkpoints" if store is None else store).resolve()
    if is_within(str(directory), workspace) and os.path.relpath(directory, workspace) not in unscanned:
        raise PolicyError(
            f"Checkpoints would be kept in {directory}, inside the workspace, where commands could change them. "
            "Set SANDBOX_STATE_DIR to a directory outside it."
        )
    return directory / f"{hashlib.sha256(os.fsencode(workspace)).hexdigest()[:32]}.sqlite"


class History:
    def __init__(self, access: Access, store: Path | None = None, cache: VisitCache | None = None) -> None:
        """`store` is a directory, which several workspaces may share."""
        self._access = access
        self._cache = cache
        self._last_checkout = LastCheckout(access)
        self.path = store_of(access.root.path, store, access.root.foreign)

    def checkpoint(self, label: str = "", *, include_ignored: bool = False) -> Checkpoint:
        if len(label) > MAX_LABEL or not label.isprintable():
            raise RequestError(f"A label is one line of at most {MAX_LABEL} printable characters.")
        with opened(self.path) as store:  # The store's lock also keeps other threads away from the cache.
            checkout = None if include_ignored else self._last_checkout.current()
            scope, found = scan_as_git_would(self._access, store, checkout, include_ignored, self._cache)
            taken = save(store, scope, found, label)
            if self._cache:
                self._cache.checkpoint = taken.id
            store.commit()
        return taken

    def checkpoint_for_policy(self, keep: int, *, is_opening: bool) -> None:
        """Save small ignored files too. Of the policy's own checkpoints, the newest `keep` of this kind are kept.

        Only one that was taken at an opening is a rollback's default. A later one may already hold the damage.
        """
        with opened(self.path) as store:
            earlier = [saved for saved in all_saved(store) if saved.checkpoint.by_policy]
            latest = earlier[-1] if earlier else None
            scope, found = scan_with_small_files(self._access, store, latest)
            tree = store.put_entries(found.tree)
            if latest and latest.tree == tree and not is_opening:
                store.commit()
                return

            is_automatic = not is_opening
            alike = [saved for saved in earlier if saved.checkpoint.automatic == is_automatic]
            # Runs that change nothing must not push out the checkpoint that holds what an earlier one destroyed.
            if alike and alike[-1].tree == tree:
                store.remove(KIND, alike.pop().checkpoint.id)
            label = "at the start of a run" if is_opening else "during a run"
            save(store, scope, found, label, automatic=is_automatic, by_policy=True)

            surplus = len(alike) + 1 - keep
            if alike and surplus > 0:
                store.prune(KIND, {saved.checkpoint.id for saved in alike[:surplus]})
            else:
                store.commit()

    def list(self) -> list[Checkpoint]:
        """Oldest first."""
        if not self.path.exists():
            return []
        with opened(self.path) as store:
            return [saved.checkpoint for saved in all_saved(store)]

    def changes(self, since: Reference = None) -> builtins.list[Change]:
        return [diff.change for diff in self.diffs(since)]

    def changes_not_covered(self, since: Reference = None) -> tuple[str, ...]:
        """What the checkpoint left out, and has since changed or gone."""
        with opened(self.path) as store:
            scope = self._find(store, since).read_scope(store)
            if not scope.left_out:
                return ()
            return _not_covered(scope, scan(self._access.root, store, scope))

    def patch(self, since: Reference = None) -> Generator[bytes, None, None]:
        """What `git apply` takes. A change that git cannot express is named in a comment line."""
        for diff in self.diffs(since):
            yield from diff.patch()

    def write_patch(self, output: BinaryIO, since: Reference = None) -> None:
        # The generator is closed here, in the thread to which its database connection belongs.
        with closing(self.patch(since)) as pieces:
            output.writelines(pieces)

    def diffs(self, since: Reference = None) -> Iterator[Diff]:
        """Each is good until the iteration ends."""
        with opened(self.path) as store:
            saved = self._find(store, since)
            now = scan(self._access.root, store, saved.read_scope(store)).tree
            store.commit()  # A slow reader must not hold the lock.
            differences = compare(store, store.entries(saved.tree), now)
            flagger = Flagger(self._access, store, names_in_tree(store, now))
            yield from report(store, differences, self._access.rules, flagger)

    def rollback(self, to: Reference = None) -> Checkpoint:
        """Put the workspace back. Returns a checkpoint of what that replaced."""
        if self._access.read_only:
            raise DeniedError("The policy has read_only = true, so nothing can be rolled back.", code="read_only")
        root = self._access.root
        with self._access.editing, opened(self.path) as store:
            saved = self._find(store, to)
            scope = saved.read_scope(store)
            target = store.entries(saved.tree)
            began = time.time_ns()

            now = scan(root, store, scope)
            not_restored = _not_covered(scope, now)
            differences = compare(store, target, now.tree)
            if in_the_way := _obstacles(root, differences):
                scope = replace(scope, obstacles=[*scope.obstacles, *in_the_way])
                now = scan(root, store, scope)
                differences = compare(store, target, now.tree)

            replaced = save(store, scope, now, f"before the rollback to {saved.checkpoint.id}", automatic=True)
            store.commit(keep_lock=True)

            backwards = [difference.reversed() for difference in differences]
            scanned = {each.path: each.new for each in differences if each.new}
            failed = write_differences(root, store, backwards, partial(_is_as_scanned, began, scanned))
        if failed:
            raise _incomplete_rollback(saved.checkpoint, replaced, failed, not_restored)
        return replaced.model_copy(update={"not_restored": not_restored})

    def prune(self, keep: int = 10) -> builtins.list[Checkpoint]:
        """Drop all but the newest `keep`. Returns the dropped.

        Unless `keep` is 0, a rollback's default and the latest that the person took are kept too.
        """
        if keep < 0:
            raise RequestError(f"Cannot keep {keep} checkpoints. Name 0 or more.")
        if not self.path.exists():
            return []
        with opened(self.path) as store:
            every = [saved.checkpoint for saved in all_saved(store)]
            defaults = [each for each in every if not each.automatic]
            persons = [each for each in defaults if not each.by_policy]
            kept = [*every[-keep:], *defaults[-1:], *persons[-1:]] if keep else []
            kept_ids = {each.id for each in kept}
            dropped = [each for each in every if each.id not in kept_ids]
            store.prune(KIND, {each.id for each in dropped})
        return dropped

    def _find(self, store: Store, reference: Reference) -> Saved:
        every = all_saved(store)
        if reference is None:
            for saved in reversed(every):
                if not saved.checkpoint.automatic:
                    return saved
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


def _obstacles(root: Root, differences: list[Difference]) -> list[str]:
    """What the scan left out, and stands where a deleted entry must come back. It must be saved first."""
    added = {each.path for each in differences if each.old is None}
    found = []
    for path, old, new in differences:
        if old is None or new is not None or path in added:
            continue
        try:
            with root.locate_listed(path) as location:
                status = location.status()
        except FileError as error:
            if error.errno in NO_DESCRIPTORS:
                raise
            continue
        if status and not (old.is_directory and stat.S_ISDIR(status.st_mode)):
            found.append(path)
    return found


def _is_as_scanned(began: int, scanned: dict[str, Entry], location: Location) -> bool:
    """What a job or an editor puts at a path during a rollback is in no checkpoint, and must not be replaced."""
    status = location.status()
    if status is None or stat.S_ISDIR(status.st_mode):  # The writer itself removes entries and makes directories.
        return True
    # A write and a rename both move the ctime. So does replacing another hard link, hence the second reading.
    if status.st_ctime_ns < began - SETTLE_NANOSECONDS:
        return True
    return read.save(location, status, digest_of) == scanned.get(location.path)


def _not_covered(scope: Scope, now: Scan) -> tuple[str, ...]:
    return tuple(sorted(path for path, stamp in scope.left_out.items() if now.left_out.get(path) != stamp))


def _incomplete_rollback(
    target: Checkpoint, replaced: Checkpoint, failed: dict[str, str], not_restored: tuple[str, ...]
) -> FileError:
    lines = [f"Rolled back to {target.id}, except for {len(failed):,} of the paths:"]
    lines += [f"  {path[:300]!r}: {failed[path]}" for path in sorted(failed)[:_FAILURES_NAMED]]
    lines.append(f"Move or repair them and roll back again. What was replaced is in checkpoint {replaced.id}.")
    if not_restored:
        lines.append(f"Never saved, so not brought back: {list(not_restored[:_FAILURES_NAMED])}")
    return FileError("\n".join(lines), errno.EIO)
