"""What was changed in a view and is not yet so on the host."""

import os
import stat
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import cached_property

from .._base.errors import FileError
from .._protection.discovery import discover_paths_once
from .._trees.compare import Difference
from .._trees.entry import Entry
from .._trees.flags import Flagger
from .._trees.patch import Diff
from .._trees.read import save, status_at, unsaved_entry
from .._trees.report import report
from .._trees.store import Store
from .._trees.walk import entries, names_in
from .._workspace.files import Access
from .._workspace.operations import NO_DESCRIPTORS, TEMPORARY_PREFIX
from .._workspace.paths import ancestors, is_below, join, parent_of
from .._workspace.resolver import Root
from .._workspace.rules import PathRules, is_inside_git
from . import overlay
from .baseline import Stamp, matches
from .ignoring import HostIgnores
from .merging import Merger
from .view import View

_KINDS_THAT_ARE_APPLIED = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK, stat.S_IFIFO)
_SET_ID = stat.S_ISUID | stat.S_ISGID

_Statuses = dict[str, os.stat_result | None]  # None is for nothing there


def entry_at(root: Root, path: str, status: os.stat_result | None, put: Callable[[bytes], str]) -> Entry | None:
    if status is None:
        return None
    if stat.S_ISDIR(status.st_mode):
        return Entry(status.st_mode)
    try:
        with root.locate_listed(path) as location:
            return save(location, status, put)
    except FileError as error:
        if error.errno in NO_DESCRIPTORS:
            raise
        return unsaved_entry(status)


class Comparison:
    """In each of `differences`, the old entry is the host's and the new one what the host is to get."""

    def __init__(self, view: View, store: Store, named: Sequence[str] | None = None) -> None:
        """With `named`, only those paths and what is below them are compared, ignored or not."""
        self._view = view
        self._store = store
        self._named = named
        self._git = HostIgnores(view.source, PathRules(view.filesystem))
        self.merger = Merger(view, store)
        self.view_statuses: _Statuses = {}  # of the paths that were compared
        self.view_entries: dict[str, Entry | None] = {}
        self.bases: dict[str, Entry] = {}  # of the files that both sides have changed, where it is known
        self.ignored: set[str] = set()  # changed in the view, and left out since git ignores it
        self.conflicts: set[str] = set()
        self.differences = self._without_impossible_removals(self._compare())
        self._find_missing_parents()

    @cached_property
    def access(self) -> Access:
        """To the host's directory, under the rules of a shared workspace."""
        rules = PathRules(self._view.filesystem)
        for path in self._view.record.obeyed:
            rules.protect(path)
        discover_paths_once(self._view.source, rules, everywhere=True)
        return Access(self._view.source, rules, read_only=False)

    @cached_property
    def flagger(self) -> Flagger:
        def names_after_an_apply(directory: str) -> set[str]:
            names = names_in(self._view.root, directory) | names_in(self._view.source, directory)
            return {name.lower() for name in names}

        return Flagger(Access(self._view.root, self.access.rules, read_only=True), self._store, names_after_an_apply)

    def diffs(self, differences: Sequence[Difference]) -> Iterator[Diff]:
        if differences:  # The rules and the flagger cost a walk of the host's directory.
            shown = [self._as_shown(each) for each in differences]
            yield from report(self._store, shown, self.access.rules, self.flagger, self.conflicts)

    def _as_shown(self, difference: Difference) -> Difference:
        """A conflict is shown from its base, or the person's own change would look as if a command had undone it."""
        if difference.path in self.conflicts and difference.path in self.bases:
            return difference._replace(old=self.bases[difference.path])
        return difference

    def _leaves_out(self, path: str, mode: int) -> bool:
        is_temporary = f"/{TEMPORARY_PREFIX}" in f"/{path}"
        if is_inside_git(path) or is_temporary or stat.S_IFMT(mode) not in _KINDS_THAT_ARE_APPLIED:
            return True
        is_ignored = self._git.leaves_out(path, stat.S_ISDIR(mode))
        if self._named is None:
            return is_ignored
        if any(is_below(each, path) for each in self._named):  # It is named, or on the way to what is.
            return False
        named_above = [each for each in self._named if is_below(path, each)]
        if not named_above:
            return True
        # Naming an ignored directory asks for all of it. Naming another does not ask for its ignored files.
        names_an_ignored_directory = any(each and self._git.ignores(each, True) for each in named_above)
        return is_ignored and not names_an_ignored_directory

    def _skips(self, path: str, in_view: os.stat_result) -> bool:
        """As `_leaves_out`, and it notes the changes that are left out only since git ignores them."""
        if not self._leaves_out(path, in_view.st_mode):
            return False
        _, was_in_view = self._view.baseline().get(path, (None, None))
        is_changed = not matches(was_in_view, in_view)
        if is_changed and self._named is None and self._git.ignores(path, stat.S_ISDIR(in_view.st_mode)):
            self.ignored.add(path)
        return True

    def _candidates(self) -> _Statuses:
        """The paths that may have changed in the view, with their status there."""
        view = self._view
        known = sorted(view.baseline())
        found: _Statuses = {}
        unread: list[str] = []

        def take_whole(top: str) -> None:
            # What the baseline has below `top` counts as deleted, unless the walk finds it.
            found.update(dict.fromkeys(_paths_in(known, top)))
            found.update(entries(view.root, top, self._skips, unlock=True, unread=unread))

        if view.overlay is None:
            take_whole("")
        else:
            with closing(Root(view.folder / "upper")) as upper:
                taken_whole: set[str] = set()
                for path, replaces_all_below in overlay.written(upper):
                    if not taken_whole.isdisjoint(ancestors(path)):
                        continue
                    status = status_at(view.root, path)
                    found[path] = status
                    if replaces_all_below and not (status and self._skips(path, status)):
                        taken_whole.add(path)
                        take_whole(path)
        if not unread:
            return found
        view.notify(f"{unread[0]!r} is too deep or cannot be read, so what is in it is left out.")
        closed = set(unread)
        return {path: status for path, status in found.items() if closed.isdisjoint(ancestors(path))}

    def _compare(self) -> list[Difference]:
        view = self._view
        baseline = view.baseline()
        left_out = set(view.record.left_out)
        differences = []
        for path, in_view in sorted(self._candidates().items()):
            if in_view is None and not left_out.isdisjoint((path, *ancestors(path))):
                continue  # It was never in the view, so no command has deleted it.
            was_on_host, was_in_view = baseline.get(path, (None, None))
            if matches(was_in_view, in_view):
                continue
            on_host = status_at(view.source, path)
            if not self._counts(path, on_host, in_view):
                continue
            old = entry_at(view.source, path, on_host, self._store.put)
            new = entry_at(view.root, path, in_view, self._store.put)
            self.view_statuses[path] = in_view
            self.view_entries[path] = new
            if old != new and not matches(was_on_host, on_host):
                if self._was_moved_here(was_on_host, on_host):
                    self.conflicts.add(path)
                else:
                    new = self._merged(path, old, new)
            if new and new.is_file:
                new = self._as_the_host_gets_it(old, new)
            if old != new:
                differences.append(Difference(path, old, new))
        return differences

    def _was_moved_here(self, was_on_host: Stamp | None, on_host: os.stat_result | None) -> bool:
        """Whether the person has moved another, older file to this path. That is not an edit to merge with."""
        if not was_on_host or on_host is None or not stat.S_ISREG(was_on_host[0]):
            return False
        return on_host.st_ino != was_on_host[1] and on_host.st_mtime_ns < self._view.record.opened

    def _merged(self, path: str, on_host: Entry | None, in_view: Entry | None) -> Entry | None:
        """What the host is to get where both sides have changed. For a conflict, that is the view's own entry."""
        base = self.merger.base(path, on_host, in_view)
        if base:
            self.bases[path] = base
            if in_view == base:  # A command has only touched the file.
                return on_host
            if on_host == base:  # The person has only touched it.
                return in_view
            if on_host and in_view and (merged := self.merger.merge(base, on_host, in_view)):
                return merged
        self.conflicts.add(path)
        return in_view

    def _counts(self, path: str, on_host: os.stat_result | None, in_view: os.stat_result | None) -> bool:
        if in_view:
            return not self._skips(path, in_view)
        if on_host is None or self._leaves_out(path, on_host.st_mode):
            return False
        # The walk also misses what is there but is left out as it now is, such as a file that became a socket.
        return status_at(self._view.root, path) is None

    def _as_the_host_gets_it(self, old: Entry | None, new: Entry) -> Entry:
        """A file keeps the host's owner, and a changed one never has a set-id bit."""
        uid, gid = (old.uid, old.gid) if old and old.is_file else self._view.source.owner
        mode = new.mode if new == old else new.mode & ~_SET_ID
        return new._replace(mode=mode, uid=uid, gid=gid)

    def _without_impossible_removals(self, differences: list[Difference]) -> list[Difference]:
        """A directory stays if it holds more than was deleted. If a file was to take its place, that is a conflict."""
        going: set[str] = set()
        possible = []
        for difference in reversed(differences):  # What a directory holds is then judged before it.
            path = difference.path
            inside = names_in(self._view.source, path) if difference.removes_a_directory else ()
            if any(join(path, name) not in going for name in inside):
                if difference.new is None:
                    self.conflicts.discard(path)
                    continue
                self.conflicts.add(path)
            if difference.new is None and path not in self.conflicts:
                going.add(path)
            possible.append(difference)
        possible.reverse()
        return possible

    def _find_missing_parents(self) -> None:
        """It is a conflict if the person has removed or replaced the directory that an entry belongs in."""
        made: set[str] = set()
        for path, _, new in self.differences:
            if new is None:
                continue
            parent = parent_of(path)
            if parent and parent not in made:
                status = status_at(self._view.source, parent)
                if status is None or not stat.S_ISDIR(status.st_mode):
                    self.conflicts.add(path)
            if new.is_directory and path not in self.conflicts:
                made.add(path)


def _paths_in(sorted_paths: list[str], directory: str) -> list[str]:
    if not directory:
        return sorted_paths
    # "0" is the character after "/".
    return sorted_paths[bisect_left(sorted_paths, f"{directory}/") : bisect_left(sorted_paths, f"{directory}0")]
