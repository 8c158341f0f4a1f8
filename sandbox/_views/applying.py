"""Bringing a view's changes to the host. Both versions are saved first, so an apply can be finished or undone."""

import errno
import stat
import time
from collections.abc import Collection, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .._base.errors import DeniedError, RequestError
from .._protection.set_aside import HeldChanges
from .._trees.changes import Change
from .._trees.compare import Difference
from .._trees.entry import Entry, digest_of
from .._trees.patch import Diff
from .._trees.read import MAX_LOADED_BYTES, status_at, unless_absent
from .._trees.store import Store, opened
from .._trees.walk import names_in
from .._trees.write import CHANGED_MEANWHILE, write_differences
from .._workspace.operations import TEMPORARY_PREFIX
from .._workspace.paths import ancestors, join, parent_of
from .._workspace.resolver import Location, Root
from .baseline import UNKNOWN, Stamp, matches, stamp_or_none
from .differences import Comparison, entry_at
from .last_apply import LastApply
from .view import STORE, View

_CLOCK_SLACK_NANOSECONDS = 1_000_000_000  # File times lag behind the clock.


class Outcome(NamedTuple):
    made: list[Change]
    held: list[str]
    refused: dict[str, str]  # with the reason
    ignored: Sequence[str] = ()
    is_undo: bool = False

    def notices(self, view: View) -> list[str]:
        notices = []
        for path in self.held:
            notices.append(f"{path!r} is protected or hidden, so it was held. See `sandbox set-aside list`.")
        for path, reason in self.refused.items():
            if self.is_undo:
                notices.append(f"{path!r} was not taken back. {reason}")
            else:
                notices.append(f"{path!r} was not applied. {reason} The view's version is kept: sandbox diff {view.id}")
        for path in self.ignored:
            notices.append(f"{path!r} was left in the view, since git ignores it. Name it to apply it.")
        return notices


def require_checkout(view: View) -> None:
    if not view.record.is_checkout:
        raise RequestError(
            "This workspace is no view of a directory, so there is nowhere to apply it. Use write_patch."
        )


def diffs(view: View) -> Generator[Diff, None, None]:
    """Each is good until the iteration ends."""
    with opened(view.folder / STORE) as store:
        comparison = Comparison(view, store)
        store.commit()  # A slow reader must not hold the lock.
        yield from comparison.diffs(comparison.differences)


def apply(view: View, paths: Sequence[str] | None) -> Outcome:
    require_checkout(view)
    # If we are killed from here on, the view must outlive us: it has the means to finish or to undo.
    was_kept = view.is_kept
    view.keep()
    view.detach_renamed_directories()
    with opened(view.folder / STORE) as store:
        resumed = _finish_killed_apply(view, store)
        comparison = Comparison(view, store, paths)
        unchanged = _first_unchanged(paths or (), [*resumed.differences, *comparison.differences])
        if unchanged is not None:
            view.keep(was_kept)
            raise RequestError(f"Nothing has changed at {unchanged!r}. Name paths that are among the changes.")

        decisions = _decide(view, comparison, store)
        refused = decisions.refused
        this_apply = LastApply(
            [*resumed.differences, *decisions.allowed],
            time.time_ns(),
            is_finished=False,
            bases={**comparison.bases, **resumed.bases},
        )
        changes = [diff.change for diff in comparison.diffs(this_apply.differences)]
        store.commit(keep_lock=True)

        if this_apply.differences:
            this_apply.write(store)
            refused |= _carry_out(view.source, store, decisions.allowed, this_apply.began)
        applied = {each.path: each.new for each in this_apply.differences if each.path not in refused}
        held = set(decisions.held)
        untouched = {each.path: each.old for each in comparison.differences if each.path in held}
        _update_baseline(view, applied | untouched, comparison, this_apply.bases)
        if this_apply.differences:
            entries = comparison.view_entries
            comparison.merger.set_bases({path: entries[path] for path in applied if path in entries})
            this_apply._replace(is_finished=True).write(store)

    view.keep(was_kept or bool(refused))
    made = [change for change in changes if change.path not in refused]
    outermost_ignored = sorted(path for path in comparison.ignored if comparison.ignored.isdisjoint(ancestors(path)))
    return Outcome(made, decisions.held, refused, outermost_ignored)


def undo(view: View) -> Outcome:
    """Take back the last apply, finished or not. Its changes are then the view's again."""
    with opened(view.folder / STORE) as store:
        last = LastApply.read(store, view.folder)
        if not last.differences:
            raise RequestError(f"{view.id} has no apply to undo. Only the files of the last one can be taken back.")
        nothing_compared = Comparison(view, store, [])
        store.commit(keep_lock=True)
        backwards = [each.reversed() for each in last.differences]
        refused = _carry_out(view.source, store, backwards, last.began)

        undone = {each.path: each.new for each in backwards if each.path not in refused}
        _update_baseline(view, undone, nothing_compared, last.bases)
        nothing_compared.merger.set_bases({path: last.bases.get(path, entry) for path, entry in undone.items()})
        # What was refused stays on record, so that it can be tried again.
        staying = [each for each in last.differences if each.path in refused]
        last._replace(differences=staying, is_finished=True).write(store)
        changes = [diff.change for diff in nothing_compared.diffs(backwards)]
    return Outcome([change for change in changes if change.path not in refused], [], refused, is_undo=True)


def _finish_killed_apply(view: View, store: Store) -> LastApply:
    """Returns what is now done of it. That becomes part of the present apply, so one undo takes back both."""
    last = LastApply.read(store, view.folder)
    if last.is_finished:
        return LastApply([])
    refused = _carry_out(view.source, store, last.differences, last.began)
    return last._replace(differences=[each for each in last.differences if each.path not in refused])


def _first_unchanged(paths: Sequence[str], differences: list[Difference]) -> str | None:
    changed = {""}
    for difference in differences:
        changed.update((difference.path, *ancestors(difference.path)))
    return next((path for path in paths if path not in changed), None)


def _update_baseline(
    view: View, expected: Mapping[str, Entry | None], comparison: Comparison, merged: Collection[str]
) -> None:
    """Note how these paths stand now, given what the host should have. One that is unknown counts as changed."""
    baseline = view.baseline()
    for path, entry in expected.items():
        status = status_at(view.source, path)
        # A merged file has lines of the person's that the view lacks, and so has one that they saved just now.
        has_persons_lines = path in merged or entry_at(view.source, path, status, digest_of) != entry
        on_host = UNKNOWN if has_persons_lines else stamp_or_none(status)
        in_view: Stamp | None = UNKNOWN
        if path in comparison.view_statuses:
            in_view = stamp_or_none(comparison.view_statuses[path])
        baseline[path] = on_host, in_view
    view.save_baseline()


@dataclass
class _Decisions:
    allowed: list[Difference] = field(default_factory=list)
    held: list[str] = field(default_factory=list)
    refused: dict[str, str] = field(default_factory=dict)  # with the reason


def _decide(view: View, comparison: Comparison, store: Store) -> _Decisions:
    """Hold what is protected, refuse what cannot be done, and allow the rest."""
    held_changes = HeldChanges(view.source, view.source.path)
    decisions = _Decisions()
    held_back: set[str] = set()  # If a new directory is held, so is all that is in it.
    for difference in comparison.differences:
        path, old, new = difference
        if not held_back.isdisjoint(ancestors(path)) or _is_protected(comparison, difference):
            if new and not (old and old.is_directory):
                held_back.add(path)
            if difference.entry.is_directory:  # It is held by way of the files in it.
                continue
            try:
                _hold(held_changes, store, difference)
                decisions.held.append(path)
            except OSError as error:
                decisions.refused[path] = f"It is protected, and cannot be held for review: {error.strerror}."
        elif path in comparison.conflicts:
            decisions.refused[path] = CHANGED_MEANWHILE
        elif difference.is_unsaved:
            decisions.refused[path] = "It is too large or cannot be read."
        else:
            decisions.allowed.append(difference)
    _leave_directories_of_what_stays(decisions)
    return decisions


def _leave_directories_of_what_stays(decisions: _Decisions) -> None:
    """Keep a directory that has a held or refused entry in it. Do not make one that would then be empty."""
    above_what_stays = {directory for path in (*decisions.held, *decisions.refused) for directory in ancestors(path)}
    possible = []
    for difference in decisions.allowed:
        if not (difference.removes_a_directory and difference.path in above_what_stays):
            possible.append(difference)
        elif difference.new:
            decisions.refused[difference.path] = "A directory that cannot be emptied is in its way."
    needed = {directory for each in possible if each.path not in above_what_stays for directory in ancestors(each.path)}
    would_be_empty = above_what_stays - needed
    decisions.allowed = [each for each in possible if not (each.old is None and each.path in would_be_empty)]


def _is_protected(comparison: Comparison, difference: Difference) -> bool:
    for step in difference.steps():
        try:
            comparison.access.refuse_change(step.path, step.entry.is_directory, is_link=step.entry.is_link)
        except DeniedError:
            return True
        if any(flag.kind == "bare_repository" for flag in comparison.flagger.flags(step)):
            return True
    return False


def _hold(held_changes: HeldChanges, store: Store, difference: Difference) -> None:
    new = difference.new
    if new and (new.unsaved or new.size > MAX_LOADED_BYTES):
        raise OSError(errno.EFBIG, "it is too large")
    held_changes.keep(difference.path, store.load(new) if new else None, "changed in a private view")


def _carry_out(host: Root, store: Store, differences: list[Difference], began: int) -> dict[str, str]:
    """Write what is not yet so. Returns the paths that are not as they should be, each with the reason.

    Each path is read again first, so this is safe to repeat, and never replaces what the person has written since.
    """
    _remove_leftovers(host, differences, began)
    to_write = []
    refused = {}
    stamps = {}
    for difference in differences:
        status = status_at(host, difference.path)
        stamps[difference.path] = stamp_or_none(status)
        present = entry_at(host, difference.path, status, digest_of)
        if present == difference.new:
            continue
        if present == difference.old or _is_halfway(difference, present):
            to_write.append(difference._replace(old=present))
        else:
            refused[difference.path] = CHANGED_MEANWHILE

    def is_as_seen(location: Location) -> bool:
        status = location.status()
        # The writer itself removes entries and makes directories.
        return status is None or stat.S_ISDIR(status.st_mode) or matches(stamps[location.path], status)

    return refused | write_differences(host, store, to_write, is_as_seen)


def _is_halfway(difference: Difference, present: Entry | None) -> bool:
    """Whether a killed apply can have left this.

    Only a file replaces a file in one step; anything else is removed first. A directory or a FIFO gets its mode later.
    """
    sides = [side for side in (difference.old, difference.new) if side]
    if present is None:
        return len(sides) == 2 and not all(side.is_file for side in sides)
    gets_its_mode_later = present.is_directory or stat.S_ISFIFO(present.mode)
    return gets_its_mode_later and any(present.is_same_kind(side) for side in sides)


def _remove_leftovers(host: Root, differences: list[Difference], began: int) -> None:
    """Remove the temporary file that a killed apply was writing."""
    earliest = began - _CLOCK_SLACK_NANOSECONDS
    for directory in {parent_of(each.path) for each in differences}:
        for name in names_in(host, directory):
            if not name.startswith(TEMPORARY_PREFIX):
                continue
            with unless_absent(), host.locate_listed(join(directory, name)) as location:
                status = location.status()
                if status and stat.S_ISREG(status.st_mode) and status.st_ctime_ns >= earliest:
                    location.unlink()
