"""The person's version of every protected path. Where no mount keeps commands out, it is put back from here."""

import errno
import os
import stat
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from .._base.errors import BackendError, SandboxError
from .._trees.entry import Entry
from .._trees.read import load, status_at
from .._trees.tracker import Tracker
from .._trees.write import write_path
from .._workspace.operations import is_placeholder
from .._workspace.paths import ancestors, is_below, parent_of
from .._workspace.resolver import Root
from .._workspace.rules import PathRules
from .judge import Judge
from .look import PROTECTED, Finding, Look
from .set_aside import Held, Shelf

# git writes a file some time before the index and the references that explain it.
_STILL_SECONDS, _PATIENCE_SECONDS = 0.1, 1.0


@dataclass
class Change:
    version: Entry | None
    seen_at: int  # in nanoseconds, by the clock of file times
    first_seen: float
    last_seen: float
    is_doubted: bool | None = None  # None until it is known whether a command could have made it


class Originals:
    def __init__(self, root: Root, rules: PathRules, judge: Judge, shelf: Shelf, *, use_kernel: bool) -> None:
        self._root, self._rules, self._judge, self._shelf = root, rules, judge, shelf
        self.tracker = Tracker(root, self.is_sample, use_kernel=use_kernel, by_inode=True)
        self.copies: dict[str, Entry] = {}
        self.changes: dict[str, Change] = {}
        self.has_accepted = False  # for the caller to clear
        self._undone: set[tuple[str, bytes | None]] = set()  # since the last time that no process was alive
        self.replanted: str | None = None  # a path that a command has written again after it was undone

    def is_sample(self, path: str) -> bool:
        """git never runs these."""
        rules = self._rules
        return path.endswith(".sample") and rules.is_git_control(path) and path.lower() not in rules.exact

    def gather(self, *, poll: bool) -> None:
        for path in self.tracker.refresh(poll=poll):
            self.note(path)

    def note(self, path: str) -> None:
        version, original, now = self.tracker.entries.get(path), self.copies.get(path), time.monotonic()
        earlier = self.changes.pop(path, None)
        if version != original:
            self.changes[path] = Change(version, time.time_ns(), earlier.first_seen if earlier else now, now)
            if earlier and earlier.is_doubted:
                self.changes[path].is_doubted = True

    def assign(self, is_doubted: Callable[[str], bool | None]) -> None:
        for path, change in self.changes.items():
            if change.is_doubted is None:
                change.is_doubted = is_doubted(path)

    def accept(self, path: str, copy: Entry | None) -> None:
        self.changes.pop(path, None)
        self.has_accepted = True
        if copy:
            self.copies[path] = copy
        else:
            self.copies.pop(path, None)

    def forget_changes(self, top: str) -> None:
        """The person's versions are back in place below `top`."""
        for path in [path for path in self.changes if is_below(path, top)]:
            del self.changes[path]
            self.tracker.again(path)

    def move(self, old: str, new: str) -> None:
        for path in [path for path in self.copies if is_below(path, old)]:
            self.copies[new + path[len(old) :]] = self.copies.pop(path)

    def _read(self, path: str, change: Change) -> tuple[bool, Entry | None]:
        """What is there, and whether it is still the version that was noted."""
        now = load(self._root, path)
        if now and now.content is None:
            return change.version is not None, now
        if now != change.version:
            self.tracker.again(path)
            return False, now
        return True, now

    def accept_the_persons(self, seen_before: float, *, is_opening: bool) -> None:
        """`seen_before`: other sandboxes have answered for their commands up to then."""
        for path, change in list(self.changes.items()):
            if change.is_doubted is False and change.seen_at <= seen_before:
                is_same, now = self._read(path, change)
                # The person's `git switch` can bring out what a sandbox committed.
                if is_same and now and not is_opening and self._judge.is_tainted(self._full(path), now):
                    change.is_doubted = True
                elif is_same:
                    self.accept(path, now)

    def settle_the_doubted(self, look: Look, shadow: Callable[[str], bool] = lambda path: False) -> None:
        """`shadow` is first asked to take a refused change into a new shadow, and returns whether it did."""
        failures = []
        is_busy = self._judge.git_is_at_work()
        refused: list[tuple[str, Entry | None, Entry | None]] = []
        steps: list[tuple[str, Callable[[], None]]] = [
            (path, partial(self._admit, path, change, look, is_busy, refused))
            for path, change in sorted(self.changes.items(), key=lambda each: each[0])
            if change.is_doubted
        ]
        for path, step in steps:
            failures += self._attempt(path, step)
        for path, now, admitted in refused:
            if path in self.changes and not shadow(path):
                failures += self._attempt(path, partial(self._undo, path, self.copies.get(path), now, admitted, look))
        if look.is_idle:
            self._undone.clear()
            self.replanted = None
        if failures:
            raise BackendError(
                f"{len(failures)} protected paths could not be put right ({failures[0]}). Mend the cause; "
                "the originals are kept, and the next sandbox on this workspace finishes the check."
            )

    def _attempt(self, path: str, step: Callable[[], None]) -> list[str]:
        """Returns the failure, if there is one, since it must not shield the other paths."""
        try:
            step()
        except (OSError, SandboxError) as error:
            if getattr(error, "errno", None) != errno.ENOENT:
                return [f"{path!r}: {getattr(error, 'strerror', None) or error}"]
            self.tracker.again(path)
        return []

    def _admit(
        self,
        path: str,
        change: Change,
        look: Look,
        git_is_busy: bool,
        refused: list[tuple[str, Entry | None, Entry | None]],
    ) -> None:
        is_same, now = self._read(path, change)
        before, clock = self.copies.get(path), time.monotonic()
        is_overdue = clock - change.first_seen > _PATIENCE_SECONDS
        is_new_file = before is None and self._rules.inside_git(path) is None
        if not (is_same or is_overdue or is_new_file):
            return
        if now == before or (is_new_file and self._is_placeholder(path)):  # Another sandbox has made that.
            self.accept(path, now)
            return
        admitted = self._judge.admit(self._full(path), before, now)
        if admitted == now:
            self.give_way(path, now, look)
            self.accept(path, now)
            return
        is_still = clock - change.last_seen > _STILL_SECONDS * (1 if now else 5)
        # An empty file may be one that git has yet to fill.
        is_due = (is_still or (is_new_file and bool(now and now.content))) and not git_is_busy
        # git reads its list of steps again after each, so that stays whole for as long as the rebase may be running.
        if look.is_boundary or ((is_due or is_overdue) and not path.endswith("/git-rebase-todo")):
            refused.append((path, now, admitted))

    def _is_placeholder(self, path: str) -> bool:
        status = status_at(self._root, path)
        return bool(status and is_placeholder(status) and path != "HEAD" and not self._rules.is_fixed(path, False))

    def give_way(self, path: str, now: Entry | None, look: Look) -> None:
        if self._judge.is_old(self._full(path), now):
            look.findings.append(Finding(path, "warned", "is protected, and a command brought back an earlier version"))
        if self._judge.give_way(self._full(path), before := self.copies.get(path), now):
            kept = self._shelf.keep(path, before, "yours, replaced by a command")
            look.findings.append(Finding(path, "kept", "held uncommitted work of the person's, which is kept", kept))
        self._judge.ledger.write()

    def _undo(self, path: str, before: Entry | None, now: Entry | None, admitted: Entry | None, look: Look) -> None:
        reason = "changed while a command ran"
        kept: Held | str | None = None
        is_configuration = bool(now and now.text is not None and self._rules.is_git_configuration(path))
        # Ordinary work sets one key after another, so a configuration counts as planted again only if it is the same.
        planting = (path, now.content if now and is_configuration else None)
        if planting in self._undone:
            self.replanted = path
        self._undone.add(planting)
        if now and not (now.is_directory and admitted and admitted.is_directory):
            kept = self._shelf.take(path, reason, (admitted.content if admitted else b"") if is_configuration else None)
        elif now is None:
            kept = self._keep_deletion(path, reason)
        if admitted:
            for above in ancestors(path):
                if (obstacle := status_at(self._root, above)) and not stat.S_ISDIR(obstacle.st_mode):
                    kept = self._shelf.take(above, reason)
            write_path(self._root, path, admitted)
        self.accept(path, admitted)
        self.tracker.wrote(path, admitted)
        action = "restored" if before or admitted else "removed"
        cause = "a command may have changed it" if look.may_have_run else "it came from a sandbox's commit"
        result = "restored to its earlier version" if action == "restored" else action
        look.findings.append(Finding(path, action, f"{PROTECTED} and {cause}, so it was {result}", kept))

    def _keep_deletion(self, path: str, reason: str) -> Held | None:
        try:
            return self._shelf.keep(path, None, reason)
        except OSError:
            return None

    def changed_at(self, path: str) -> int | None:
        status = status_at(self._root, path)
        return status and status.st_ctime_ns

    def last_trace(self, path: str) -> int:
        """When the entry changed, or else the nearest directory that is left above it."""
        while path and (status_at(self._root, path)) is None:
            path = parent_of(path)
        return self.changed_at(path) or os.fstat(self._root.fd).st_ctime_ns

    def _full(self, path: str) -> str:
        return f"{self._root.path}/{path}"
