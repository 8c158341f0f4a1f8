"""What was changed in a view and is not yet so on the host."""

import os
import stat
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache, cached_property

from .._checkpoints.compare import Difference, is_same
from .._checkpoints.flags import Flagger
from .._checkpoints.patch import Diff
from .._checkpoints.scan import read_into
from .._checkpoints.store import Entry, Store
from .._checkpoints.types import Flag
from .._protection.copies import is_below, parent_of, read_copy, unless_absent
from .._protection.survey import survey_alone
from .._workspace.checkout import Checkout
from .._workspace.files import Access
from .._workspace.ignore import Ignores
from .._workspace.operations import TEMPORARY_PREFIX, ancestors, join
from .._workspace.resolver import Root
from .._workspace.rules import PathRules, is_inside_git
from . import overlay
from .baseline import matches
from .trees import directories, entries
from .view import View

_CONFLICT = Flag(kind="conflict", reason="it was also changed on the host, so it is not applied")
_KINDS = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK, stat.S_IFIFO)


@dataclass
class Move:
    """One path, as the host has it and as the view does."""

    path: str
    before: Entry | None
    after: Entry | None
    is_conflict: bool = False

    def halves(self) -> list[Difference]:
        if self.before and self.after and self.before.is_directory != self.after.is_directory:
            return [Difference(self.path, self.before, None), Difference(self.path, None, self.after)]
        return [Difference(self.path, self.before, self.after)]

    @property
    def removes_a_directory(self) -> bool:
        return bool(self.before and self.before.is_directory and not (self.after and self.after.is_directory))


def status_at(root: Root, path: str, *, unlock: bool = False) -> os.stat_result | None:
    with unless_absent(), root.locate(path, links=False) as location:
        return location.status()
    with unless_absent(), root.reached(path) as location:
        return location.status() if unlock else None
    return None


def entry_at(root: Root, store: Store, path: str, status: os.stat_result | None) -> Entry | None:
    if status is None or stat.S_ISDIR(status.st_mode):
        return status and Entry(status.st_mode)
    with unless_absent(), root.reached(path) as location:
        return read_into(store, location, status)
    return Entry(status.st_mode, status.st_size, unsaved=f"{status.st_ino} {status.st_ctime_ns}")


def names_in(root: Root, directory: str) -> set[str]:
    with closing(directories(root, directory)) as listed:
        return {name for name, _ in next(listed, ("", 0, []))[2]}


class Comparison:
    def __init__(self, view: View, store: Store, named: Sequence[str] | None = None) -> None:
        """With `named`, only those paths and what is below them, ignored or not."""
        self._view, self._store, self._named = view, store, named
        self._ignores_in, self._is_ignored_directory = cache(self._read_ignores), cache(self._judge_directory)
        self._plain = Access(view.source, PathRules(view.filesystem), read_only=True)
        self._checkout = Checkout.at(self._plain, "")
        self.seen: dict[str, os.stat_result | None] = {}  # in the view
        self.ignored: set[str] = set()  # changed in the view, and left out since git ignores it
        self.moves = self._compare()

    @cached_property
    def access(self) -> Access:
        """To the host's directory, under the rules of a shared workspace."""
        rules = PathRules(self._view.filesystem)
        for path in self._view.record.obeyed:
            rules.protect(path)
        survey_alone(self._view.source, rules, everywhere=True)
        return Access(self._view.source, rules, read_only=False)

    @cached_property
    def flagger(self) -> Flagger:
        def names(directory: str) -> set[str]:
            return {name.lower() for root in (self._view.root, self._view.source) for name in names_in(root, directory)}

        return Flagger(Access(self._view.root, self.access.rules, read_only=True), self._store, names)

    def diffs(self, moves: Sequence[Move]) -> Iterator[Diff]:
        implied = {directory for move in moves for directory in ancestors(move.path)}
        for move in moves:
            for half in move.halves():
                is_directory = half.entry.is_directory
                if not (is_directory and half.path in implied and not (half.old and half.new)):
                    flags = (*self.flagger.flags(half), *[_CONFLICT] * move.is_conflict)
                    yield Diff(
                        self._store, half, hidden=self.access.rules.is_hidden(half.path, is_directory), flags=flags
                    )

    def _read_ignores(self, directory: str) -> Ignores:
        """The host's own, so that a command cannot keep a change out of sight."""
        top = self._checkout.ignores() if self._checkout else Ignores()
        own = read_copy(self._view.source, join(directory, ".gitignore"))
        return (self._ignores_in(parent_of(directory)) if directory else top).below(
            directory, (own and own.text) or b""
        )

    def _judge_directory(self, path: str) -> bool:
        return bool(path) and self._is_ignored(path, True)

    def _is_ignored(self, path: str, is_directory: bool) -> bool:
        parent = parent_of(path)
        return self._is_ignored_directory(parent) or self._ignores_in(parent).ignores(path, is_directory)

    def _skips(self, path: str, status: os.stat_result) -> bool:
        """`status` is the view's."""
        if not self._leaves_out(path, status.st_mode):
            return False
        is_changed = not matches(self._view.baseline().get(path, (None, None))[1], status)
        if is_changed and self._named is None and self._is_ignored(path, stat.S_ISDIR(status.st_mode)):
            self.ignored.add(path)
        return True

    def _leaves_out(self, path: str, mode: int) -> bool:
        if is_inside_git(path) or path.startswith(TEMPORARY_PREFIX) or stat.S_IFMT(mode) not in _KINDS:
            return True
        is_ignored = self._is_ignored(path, stat.S_ISDIR(mode)) and not (self._checkout and self._checkout.tracks(path))
        if self._named is None:
            return is_ignored
        if any(is_below(each, path) for each in self._named):
            return False
        above = [each for each in self._named if is_below(path, each)]
        return not above or (is_ignored and not any(each and self._is_ignored(each, True) for each in above))

    def _candidates(self) -> dict[str, os.stat_result | None]:
        view, known = self._view, sorted(self._view.baseline())
        found: dict[str, os.stat_result | None] = {}
        unread: list[str] = []

        def take_whole(top: str) -> None:
            end = bisect_left(known, f"{top}0") if top else len(known)  # "0" follows "/"
            found.update(dict.fromkeys(known[bisect_left(known, join(top, "")) : end]))
            found.update(entries(view.root, top, self._skips, unlock=True, unread=unread))

        if view.overlay is None:
            take_whole("")
        else:
            with closing(Root(view.folder / "upper")) as upper:
                whole: set[str] = set()
                for path, is_whole in overlay.written(upper):
                    if whole.isdisjoint(ancestors(path)):
                        status = found[path] = status_at(view.root, path, unlock=True)
                        if is_whole and not (status and self._skips(path, status)):
                            whole.add(path)
                            take_whole(path)
        if unread:
            view.notify(f"{unread[0]!r} is too deep or cannot be read, so what is in it is left out.")
        closed = set(unread)
        return {path: status for path, status in found.items() if not closed or closed.isdisjoint(ancestors(path))}

    def _compare(self) -> list[Move]:
        view, moves = self._view, []
        baseline, left_out = view.baseline(), set(view.record.left_out)
        for path, status in sorted(self._candidates().items()):
            if status is None and not left_out.isdisjoint(ancestors(f"{path}/")):
                continue  # It was never in the view, so no command has deleted it.
            on_host, in_view = baseline.get(path, (None, None))
            if matches(in_view, status):
                continue
            present = status_at(view.source, path, unlock=True)
            if self._skips(path, status) if status else not present or self._leaves_out(path, present.st_mode):
                continue
            if status is None and status_at(view.root, path, unlock=True):  # there, but left out as it now is
                continue
            before, after = (
                entry_at(view.source, self._store, path, present),
                entry_at(view.root, self._store, path, status),
            )
            if after and stat.S_ISREG(after.mode):
                owner = (before.uid, before.gid) if before and stat.S_ISREG(before.mode) else view.source.owner
                is_as_before = (
                    before is not None and before.mode & 0o777 == after.mode & 0o777 and is_same(before, after)
                )
                after = after._replace(
                    mode=after.mode if is_as_before else after.mode & ~0o6000, uid=owner[0], gid=owner[1]
                )
            self.seen[path] = status
            if not is_same(before, after):
                moves.append(Move(path, before, after, not matches(on_host, present)))
        return self._possible(moves)

    def _possible(self, moves: list[Move]) -> list[Move]:
        """A directory that holds more than was changed stays. Where that is in the way, there is a conflict."""
        going, kept = set(), []
        for move in reversed(moves):
            inside = names_in(self._view.source, move.path) if move.removes_a_directory else ()
            if any(join(move.path, name) not in going for name in inside):
                if move.after is None:
                    continue
                move.is_conflict = True
            if move.after is None and not move.is_conflict:
                going.add(move.path)
            kept.append(move)
        kept.reverse()
        made = {move.path for move in kept if move.after and move.after.is_directory and not move.is_conflict}
        for move in kept:
            if move.after and (parent := parent_of(move.path)) and parent not in made:
                status = status_at(self._view.source, parent, unlock=True)
                if not (status and stat.S_ISDIR(status.st_mode)):
                    move.is_conflict = True
                    made.discard(move.path)
        return kept
