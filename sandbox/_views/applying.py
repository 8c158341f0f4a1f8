"""Bringing a view's changes to the host. Both versions are saved first, so an apply can be finished or undone."""

import errno
import stat
import time
from collections.abc import Generator, Sequence
from typing import NamedTuple

from .._base.errors import DeniedError, RequestError
from .._checkpoints.compare import Difference, is_same
from .._checkpoints.patch import Diff
from .._checkpoints.restore import restore
from .._checkpoints.store import Entry, Store, opened
from .._checkpoints.types import Change
from .._protection.copies import MAX_COPY_BYTES, Copy, parent_of, unless_absent
from .._protection.set_aside import Shelf
from .._workspace.operations import TEMPORARY_PREFIX, ancestors, join
from .._workspace.resolver import Location, Root
from . import folders
from .baseline import UNKNOWN, matches, stamp
from .differences import Comparison, Move, entry_at, names_in, status_at
from .view import View

STORE, _JOURNAL = "changes.sqlite", "apply.json"
_CHANGED_MEANWHILE = "It was changed on the host meanwhile."


class Outcome(NamedTuple):
    made: list[Change]
    held: list[str]
    refused: dict[str, str]  # with the reason
    ignored: Sequence[str] = ()
    is_undo: bool = False

    def notices(self, view: View) -> list[str]:
        held = [f"{path!r} is protected or hidden, so it was held. See `sandbox set-aside list`." for path in self.held]
        refusal = "taken back" if self.is_undo else "applied"
        remedy = "" if self.is_undo else f" The view's version is kept: sandbox diff {view.id}"
        refused = [f"{path!r} was not {refusal}. {why}{remedy}" for path, why in self.refused.items()]
        ignored = [
            f"{path!r} was left in the view, since git ignores it. Name it to apply it." for path in self.ignored
        ]
        return held + refused + ignored


def require_checkout(view: View) -> None:
    if not view.record.is_checkout:
        raise RequestError(
            "This workspace is no view of a directory, so there is nowhere to apply it. Use write_patch."
        )


def diffs(view: View) -> Generator[Diff, None, None]:
    """Each is good until the iteration ends."""
    with opened(view.folder / STORE) as store:
        comparison = Comparison(view, store)
        store.commit()  # a slow reader must not hold the lock
        yield from comparison.diffs(comparison.moves)


def apply(view: View, paths: Sequence[str] | None) -> Outcome:
    require_checkout(view)
    was_kept = view.is_kept
    view.keep()
    view.detach_renamed_directories()
    with opened(view.folder / STORE) as store:
        journal = _read_journal(view)
        earlier = [] if journal.is_finished else journal.moves
        _carry_out(view, store, earlier, journal.began)
        comparison = Comparison(view, store, paths)
        if paths and (unchanged := _unchanged(paths, [*earlier, *comparison.moves])):
            view.keep(was_kept)
            raise RequestError(f"Nothing has changed at {unchanged!r}. Name paths that are among the changes.")
        allowed, held, refused = _sorted_out(view, comparison, store)
        changes = [diff.change for diff in comparison.diffs([*earlier, *allowed])]
        store.commit(keep_lock=True)
        if allowed or earlier:
            _write_journal(view, [*earlier, *allowed], began := time.time_ns(), is_finished=False)
            refused |= _carry_out(view, store, allowed, began)
        baseline = view.baseline()
        for path in {*(move.path for move in (*earlier, *allowed)), *held} - refused.keys():
            sides = status_at(view.source, path, unlock=True), comparison.seen.get(path)
            on_host, in_view = (status and stamp(status) for status in sides)
            baseline[path] = on_host, in_view if path in comparison.seen else UNKNOWN
        view.save_baseline()
        if allowed or earlier:
            _write_journal(view, [*earlier, *allowed], began, is_finished=True)
    view.keep(was_kept or bool(refused))
    ignored = sorted(path for path in comparison.ignored if comparison.ignored.isdisjoint(ancestors(path)))
    return Outcome([change for change in changes if change.path not in refused], held, refused, ignored)


def undo(view: View) -> Outcome:
    """Of the last apply, finished or not. Its changes are then the view's again."""
    journal = _read_journal(view)
    if not journal.moves:
        raise RequestError(f"{view.id} has no apply to undo. Only the last one can be taken back, and no branch.")
    with opened(view.folder / STORE) as store:
        back = [Move(move.path, move.after, move.before) for move in journal.moves]
        refused = _carry_out(view, store, back, journal.began)
        for path in {move.path for move in back} - refused.keys():
            status = status_at(view.source, path, unlock=True)
            view.baseline()[path] = status and stamp(status), UNKNOWN
        view.save_baseline()
        if staying := [move for move in journal.moves if move.path in refused]:  # so that they can be tried again
            _write_journal(view, staying, journal.began, is_finished=True)
        else:
            (view.folder / _JOURNAL).unlink()
        changes = [diff.change for diff in Comparison(view, store, []).diffs(back)]
    return Outcome([change for change in changes if change.path not in refused], [], refused, is_undo=True)


def _unchanged(paths: Sequence[str], moves: list[Move]) -> str | None:
    changed = {"", *(each for move in moves for each in ancestors(f"{move.path}/"))}
    return next((path for path in paths if path not in changed), None)


def _sorted_out(view: View, comparison: Comparison, store: Store) -> tuple[list[Move], list[str], dict[str, str]]:
    """What may be done, what was held, and what cannot be done."""
    shelf = Shelf(view.source, view.source.path)
    allowed, held, refused = [], [], {}
    unmade: set[str] = set()
    for move in comparison.moves:
        if not unmade.isdisjoint(ancestors(move.path)) or _is_protected(comparison, move):
            if move.after and not (move.before and move.before.is_directory):
                unmade.add(move.path)
            try:
                held += [move.path] * _hold(shelf, store, move)
            except OSError as error:
                refused[move.path] = f"It is protected, and cannot be held for review: {error.strerror}."
        elif move.is_conflict:
            refused[move.path] = _CHANGED_MEANWHILE
        elif any(half.unsaved for half in move.halves()):
            refused[move.path] = "It is too large or cannot be read."
        else:
            allowed.append(move)
    staying = {directory for path in (*held, *refused) for directory in ancestors(path)}
    for move in allowed:
        if move.removes_a_directory and move.path in staying and move.after:
            refused[move.path] = "A directory that cannot be emptied is in its way."
    allowed = [move for move in allowed if not (move.removes_a_directory and move.path in staying)]
    needed = {directory for move in allowed if move.path not in staying for directory in ancestors(move.path)}
    # Nor is a directory made only for what does not come.
    return [move for move in allowed if move.before or move.path in needed or move.path not in staying], held, refused


def _is_protected(comparison: Comparison, move: Move) -> bool:
    for half in move.halves():
        try:
            comparison.access.refuse_change(half.path, half.entry.is_directory, is_link=stat.S_ISLNK(half.entry.mode))
        except DeniedError:
            return True
        if any(flag.kind == "bare_repository" for flag in comparison.flagger.flags(half)):
            return True
    return False


def _hold(shelf: Shelf, store: Store, move: Move) -> bool:
    """A directory is held by way of what is in it."""
    if (move.after or move.before or Entry(0)).is_directory:
        return False
    after = move.after
    if after and (after.unsaved or after.size > MAX_COPY_BYTES):
        raise OSError(errno.EFBIG, "it is too large")
    shelf.keep(move.path, after and Copy(after.mode, b"".join(store.content(after))), "changed in a private view")
    return True


def _carry_out(view: View, store: Store, moves: list[Move], began: int) -> dict[str, str]:
    """Safe to repeat. Returns the paths that are not as they should be, each with the reason."""
    root, differences, refused, seen = view.source, [], {}, {}
    _remove_leftovers(root, moves, began)
    for move in moves:
        status = seen[move.path] = status_at(root, move.path, unlock=True)
        present = entry_at(root, store, move.path, status)
        if is_same(present, move.after):
            continue
        if is_same(present, move.before) or _is_halfway(move, present):
            wanted = Move(move.path, present, move.after).halves()
            differences += [Difference(half.path, half.new, half.old) for half in reversed(wanted)]
        else:
            refused[move.path] = _CHANGED_MEANWHILE

    def is_as_seen(location: Location) -> bool:
        """An editor takes no lock, so look once more at the last moment."""
        status, before = location.status(), seen[location.path]
        return status is None or stat.S_ISDIR(status.st_mode) or matches(before and stamp(before), status)

    differences.sort(key=lambda each: each.path)
    return refused | restore(root, store, differences, is_as_seen)


def _is_halfway(move: Move, present: Entry | None) -> bool:
    """Only a regular file is replaced in one step, and a new directory or FIFO gets its mode afterwards."""
    sides = [side for side in (move.before, move.after) if side]
    if present is None:
        return len(sides) == 2 and not all(stat.S_ISREG(side.mode) for side in sides)
    kind = stat.S_IFMT(present.mode)
    return kind in (stat.S_IFDIR, stat.S_IFIFO) and any(stat.S_IFMT(side.mode) == kind for side in sides)


def _remove_leftovers(root: Root, moves: list[Move], began: int) -> None:
    """The file that a killed apply was writing."""
    for directory in {parent_of(move.path) for move in moves}:
        for name in names_in(root, directory):
            if name.startswith(TEMPORARY_PREFIX):
                with unless_absent(), root.reached(join(directory, name)) as location:
                    if (status := location.status()) and status.st_ctime_ns >= began - 1_000_000_000:
                        location.unlink()


class _Journal(NamedTuple):
    moves: list[Move]
    began: int = 0
    is_finished: bool = True


def _write_journal(view: View, moves: list[Move], began: int, *, is_finished: bool) -> None:
    rows = sorted({move.path: (move.path, move.before, move.after) for move in moves}.values(), key=lambda row: row[0])
    folders.write_json(view.folder / _JOURNAL, {"moves": rows, "began": began, "is_finished": is_finished})


def _read_journal(view: View) -> _Journal:
    if not (view.folder / _JOURNAL).exists():
        return _Journal([])
    content = folders.read_json(view.folder / _JOURNAL)
    moves = [Move(path, old and Entry(*old), new and Entry(*new)) for path, old, new in content["moves"]]
    return _Journal(moves, content["began"], content["is_finished"])
