"""Puts what may not come out on the person's list of held changes, and notices what they decide about it.

The list is shared with `sandbox set-aside`, which runs in another process. So a decision shows only in that an item
has left the list. The base records what this repository has put there.
"""

import os
from contextlib import suppress

from ..._git.program import GitError
from ..._trees.entry import Entry
from ..check import Check, Finding
from ..pending import REMOVED, WRITTEN
from ..set_aside import Held, HeldChanges, drop, find
from .base import Base
from .host import OURS, HostRepository


def held_reference(held: Held) -> str:
    """The reference that keeps a held commit's objects in the host's repository."""
    return f"{OURS}held/{held.label}/{held.path.removeprefix('refs/')}"


def short_name(name: str) -> str:
    """A reference's name as people write it."""
    return name.removeprefix("refs/").removeprefix("heads/")


def held_commits_finding(held: Held, consequence: str) -> Finding:
    message = f"has {held.reason}, which the policy protects. {consequence}"
    return Finding(short_name(held.path), "held", message, held)


class HeldWork:
    """What is held for one repository.

    A `key` names one thing that can be held: a reference, an entry of the stash, or a file of the git directory.
    A `value` tells its versions apart.
    """

    def __init__(self, host: HostRepository, held_changes: HeldChanges, base: Base) -> None:
        self._host = host
        self._held_changes = held_changes
        self._base = base
        self._reported: set[tuple[str, str]] = set()

    @property
    def git_directory(self) -> str:
        """The path by which findings name the repository."""
        return os.path.relpath(self._host.files.path, self._held_changes.root.path)

    def is_held(self, key: str, value: str) -> bool:
        if key not in self._base.held:
            return False
        _label, _path, held_value = self._base.held[key]
        return held_value == value

    def was_dropped(self, key: str, value: str) -> bool:
        """Ask this only of what still may not come out, since to accept something takes it off the list too."""
        return self.is_held(key, value) and self._find(key) is None

    def has_decisions(self) -> bool:
        """Whether the person has accepted or dropped something."""
        return any(self._find(key) is None for key in self._base.held)

    def _find(self, key: str) -> Held | None:
        label, path, _value = self._base.held[key]
        return find(label, path)

    def hold_commit(self, key: str, name: str, old: str | None, new: str, paths: set[str], check: Check) -> None:
        """Hold the move of the reference `name` from `old` to `new`, which the gate refused for these paths."""
        if self.is_held(key, new):
            return
        held = self._held_changes.keep_commit(self._host.files.path, name, old, new, paths)
        self._host.set(held_reference(held), new, "held")
        self._record(key, held, new)
        consequence = "They wait for review, and until then the branch moves only for commands"
        self.report_once(held_commits_finding(held, consequence), check)

    def hold_file(
        self, name: str, entry: Entry | None, value: str, message: str, check: Check, original: bytes | None
    ) -> None:
        """Hold a file of the git directory, or with no `entry` its removal. `name` is also the key.

        `original` is the text that a configuration was changed from.
        """
        if self.is_held(name, value):
            return
        path = f"{self.git_directory}/{name}"
        reason = WRITTEN if entry else REMOVED
        try:
            held = self._held_changes.keep(path, entry, reason, original)
        except OSError as error:
            self.report_once(Finding(path, "held", f"{message}. No copy could be kept ({error.strerror})"), check)
            return
        self._record(name, held, value)
        check.findings.append(Finding(path, "held", message, held))

    def _record(self, key: str, held: Held, value: str) -> None:
        self.release(key)  # The new version replaces the one before.
        self._base.held[key] = [held.label, held.path, value]

    def release(self, key: str) -> None:
        """Take something off the list, because it has come out or the command has taken it back."""
        if key not in self._base.held:
            return
        if held := self._find(key):
            if held.commit:
                with suppress(GitError):  # A reference that stays only keeps some objects for longer.
                    self._host.set(held_reference(held), None, "")
            drop(held)
        del self._base.held[key]

    def report_once(self, finding: Finding, check: Check) -> None:
        """Each round finds the same things again, and the person should hear of them only the first time."""
        if not self.was_reported(finding):
            self._reported.add((finding.path, finding.message))
            check.findings.append(finding)

    def was_reported(self, finding: Finding) -> bool:
        return (finding.path, finding.message) in self._reported
