"""The person's version of every protected path. Where no mount keeps commands out, it is put back from here."""

import errno
import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from .._base.errors import BackendError, SandboxError
from .._trees.entry import Entry
from .._trees.read import load, status_at
from .._trees.tracker import Tracker
from .._trees.write import write_path
from .._workspace.operations import is_placeholder
from .._workspace.paths import ancestors, is_below, parent_of
from .._workspace.resolver import Root
from .._workspace.rules import PathRules
from .change_filter import ChangeFilter
from .check import PROTECTED, Check, Finding
from .set_aside import Held, HeldChanges

# git writes a file some time before the index and the references that explain it. So while a command runs, a change is
# undone only once the path has been still for a moment. A command that keeps on writing gains no more than the last.
_STILL_SECONDS = 0.1
_STILL_SECONDS_IF_DELETED = 0.5
_MAX_WAIT_SECONDS = 1.0
_REASON = "changed while a command ran"


class Author(Enum):
    UNKNOWN = "not yet known"
    PERSON = "the person"
    COMMAND = "possibly a command"


@dataclass
class UncheckedChange:
    """A path on the host that differs from the person's version, and has been neither accepted nor undone."""

    entry: Entry | None
    seen_at: int  # This is in nanoseconds, by the clock of file times. The next two are monotonic.
    first_seen: float
    last_seen: float
    author: Author = Author.UNKNOWN


class _Refusal(NamedTuple):
    path: str
    present: Entry | None
    allowed: Entry | None


class Originals:
    def __init__(
        self, root: Root, rules: PathRules, change_filter: ChangeFilter, held: HeldChanges, *, use_kernel: bool
    ) -> None:
        self._root = root
        self._rules = rules
        self._filter = change_filter
        self._registry = change_filter.registry
        self._held = held
        self.tracker = Tracker(root, self.is_sample_hook, use_kernel=use_kernel, by_inode=True)
        self.entries: dict[str, Entry] = {}
        self.changes: dict[str, UncheckedChange] = {}
        self.has_accepted = False  # `entries` has changed. The caller clears this.
        self._undone: set[tuple[str, bytes | None]] = set()  # It is emptied whenever no process is alive.
        self.replanted: str | None = None  # A command has written this path again after it was undone.

    def is_sample_hook(self, path: str) -> bool:
        """git never runs these."""
        return path.endswith(".sample") and self._rules.is_git_control(path) and path.lower() not in self._rules.exact

    @property
    def has_command_changes(self) -> bool:
        return any(change.author is Author.COMMAND for change in self.changes.values())

    def read_changes(self, *, poll: bool) -> None:
        for path in self.tracker.refresh(poll=poll):
            self.compare(path)

    def compare(self, path: str) -> None:
        """Note whether what the tracker last saw at this path differs from the person's version."""
        entry = self.tracker.entries.get(path)
        earlier = self.changes.pop(path, None)
        if entry == self.entries.get(path):
            return
        now = time.monotonic()
        change = UncheckedChange(entry, seen_at=time.time_ns(), first_seen=now, last_seen=now)
        if earlier:
            change.first_seen = earlier.first_seen
            if earlier.author is Author.COMMAND:  # A later save may still hold what the command wrote.
                change.author = Author.COMMAND
        self.changes[path] = change

    def assign_authors(self, author_of: Callable[[str], Author]) -> None:
        for path, change in self.changes.items():
            if change.author is Author.UNKNOWN:
                change.author = author_of(path)

    def accept(self, path: str, entry: Entry | None) -> None:
        """This counts as the person's version from now on."""
        self.changes.pop(path, None)
        self.has_accepted = True
        if entry:
            self.entries[path] = entry
        else:
            self.entries.pop(path, None)

    def forget_changes(self, top: str) -> None:
        """The person's versions are back in place below `top`."""
        for path in [path for path in self.changes if is_below(path, top)]:
            del self.changes[path]
            self.tracker.recheck(path)

    def move(self, old_top: str, new_top: str) -> None:
        for path in [path for path in self.entries if is_below(path, old_top)]:
            self.entries[new_top + path.removeprefix(old_top)] = self.entries.pop(path)

    def _load(self, path: str, change: UncheckedChange) -> tuple[Entry | None, bool]:
        """Returns what is there, and whether that is still the version that was noted."""
        present = load(self._root, path)
        if present and present.content is None:
            return present, change.entry is not None
        if present != change.entry:
            self.tracker.recheck(path)
            return present, False
        return present, True

    def accept_persons_changes(self, others_checked_until: float, *, is_opening: bool) -> None:
        """A change that is newer than another sandbox's last check may be its command's, and so has to wait."""
        for path, change in list(self.changes.items()):
            if change.author is not Author.PERSON or change.seen_at > others_checked_until:
                continue
            present, is_as_noted = self._load(path, change)
            if not is_as_noted:
                continue
            if present and not is_opening and self._registry.is_tainted(self._absolute(path), present):
                change.author = Author.COMMAND  # The person's `git switch` has brought out what a sandbox committed.
            else:
                self.accept(path, present)

    def judge_command_changes(self, check: Check, move_into_shadow: Callable[[str], bool] | None = None) -> None:
        """Accept what is allowed, and undo the rest unless `move_into_shadow` returns that it has taken it."""
        failures: list[str] = []
        refusals = []
        is_git_running = self._registry.is_git_running()
        # All are judged before any is undone, since a verdict can depend on what else the command has left.
        for path, change in sorted(self.changes.items(), key=lambda item: item[0]):
            if change.author is Author.COMMAND:
                with self._collecting_failure(path, failures):
                    if refusal := self._judge(path, change, check, is_git_running=is_git_running):
                        refusals.append(refusal)
        for refusal in refusals:
            if refusal.path not in self.changes:
                continue  # It has gone into the new shadow of its folder.
            if move_into_shadow and move_into_shadow(refusal.path):
                continue
            with self._collecting_failure(refusal.path, failures):
                self._undo(refusal, check)
        if check.is_idle:
            self._undone.clear()
            self.replanted = None
        if failures:
            raise BackendError(
                f"{len(failures)} protected paths could not be put right ({failures[0]}). Mend the cause; "
                "the originals are kept, and the next sandbox on this workspace finishes the check."
            )

    @contextmanager
    def _collecting_failure(self, path: str, failures: list[str]) -> Iterator[None]:
        """A command must not be able to shield other paths by making one fail."""
        try:
            yield
        except (OSError, SandboxError) as error:
            if getattr(error, "errno", None) == errno.ENOENT:
                self.tracker.recheck(path)
            else:
                failures.append(f"{path!r}: {getattr(error, 'strerror', None) or error}")

    def _judge(self, path: str, change: UncheckedChange, check: Check, *, is_git_running: bool) -> _Refusal | None:
        """Returns None if the change is accepted, or is left for a later check."""
        present, is_as_noted = self._load(path, change)
        original = self.entries.get(path)
        now = time.monotonic()
        is_overdue = now - change.first_seen > _MAX_WAIT_SECONDS
        is_new_file = original is None and self._rules.inside_git(path) is None
        if not (is_as_noted or is_overdue or is_new_file):
            return None  # It is still being written.
        if present == original or (is_new_file and self._is_another_sandboxs_placeholder(path)):
            self.accept(path, present)
            return None
        allowed = self._filter.allowed_version(self._absolute(path), original, present)
        if allowed == present:
            self.prepare_replacement(path, present, check)
            self.accept(path, present)
            return None

        refusal = _Refusal(path, present, allowed)
        if check.between_commands:
            return refusal
        if path.endswith("/git-rebase-todo"):
            return None  # git reads this again after each step, so it stays whole while the rebase may be running.
        if is_overdue:
            return refusal
        if is_git_running:
            return None
        if is_new_file and present and present.content:  # An empty file may be one that git has yet to fill.
            return refusal
        still_seconds = _STILL_SECONDS if present else _STILL_SECONDS_IF_DELETED
        return refusal if now - change.last_seen > still_seconds else None

    def _is_another_sandboxs_placeholder(self, path: str) -> bool:
        """A command can make one too. It is empty, so that matters only where no sandbox would make one."""
        status = status_at(self._root, path)
        if status is None or not is_placeholder(status):
            return False
        return path != "HEAD" and not self._rules.is_protected_by_operator(path, False)

    def warn_if_old(self, path: str, entry: Entry | None, check: Check) -> None:
        if self._registry.is_old_version(self._absolute(path), entry):
            message = "is protected, and a command brought back an earlier version"
            check.findings.append(Finding(path, "warned", message))

    def prepare_replacement(self, path: str, entry: Entry | None, check: Check) -> None:
        """A command's allowed change replaces the person's version, which is set aside if git does not have it."""
        self.warn_if_old(path, entry, check)
        original = self.entries.get(path)
        if self._filter.note_replacement(self._absolute(path), original, entry):
            kept = self._held.keep(path, original, "yours, replaced by a command")
            check.findings.append(Finding(path, "kept", "held uncommitted work of the person's, which is kept", kept))
        self._registry.ledger.write()

    def _undo(self, refusal: _Refusal, check: Check) -> None:
        path, _, allowed = refusal
        had_original = path in self.entries
        self._notice_replanting(refusal)
        kept = self._set_aside(refusal)
        if allowed:
            for parent in ancestors(path):
                status = status_at(self._root, parent)
                if status and not stat.S_ISDIR(status.st_mode):  # A command has put a link or a file in the way.
                    kept = self._held.take(parent, _REASON)
            write_path(self._root, path, allowed)
        self.accept(path, allowed)
        self.tracker.wrote(path, allowed)

        cause = "a command may have changed it" if check.may_have_run else "it came from a sandbox's commit"
        message = f"{PROTECTED} and {cause}, so it was"
        if had_original or allowed:
            check.findings.append(Finding(path, "restored", f"{message} restored to its earlier version", kept))
        else:
            check.findings.append(Finding(path, "removed", f"{message} removed", kept))

    def _configuration_in(self, refusal: _Refusal) -> bytes | None:
        """The refused content, if the file is one of git's configuration."""
        if refusal.present and self._rules.is_git_configuration(refusal.path):
            return refusal.present.text
        return None

    def _notice_replanting(self, refusal: _Refusal) -> None:
        # Ordinary work sets one key after another, so a configuration counts as planted again only if it is the same.
        planted = refusal.path, self._configuration_in(refusal)
        if planted in self._undone:
            self.replanted = refusal.path
        self._undone.add(planted)

    def _set_aside(self, refusal: _Refusal) -> Held | str | None:
        path, present, allowed = refusal
        if present is None:
            try:
                return self._held.keep(path, None, _REASON)
            except OSError:
                return None  # A deletion has no content to lose, and the file must be put back all the same.
        if present.is_directory and allowed and allowed.is_directory:
            return None
        if self._configuration_in(refusal) is None:
            return self._held.take(path, _REASON)
        # With the base, accepting it later changes only the keys that were held.
        base = allowed.content if allowed else b""
        return self._held.take(path, _REASON, base)

    def changed_at(self, path: str) -> int | None:
        status = status_at(self._root, path)
        return status.st_ctime_ns if status else None

    def latest_possible_change(self, path: str) -> int:
        """When the entry changed. If it has gone, when the nearest directory that is left above it did."""
        while path and status_at(self._root, path) is None:
            path = parent_of(path)
        return self.changed_at(path) or os.fstat(self._root.fd).st_ctime_ns

    def _absolute(self, path: str) -> str:
        return f"{self._root.path}/{path}"
