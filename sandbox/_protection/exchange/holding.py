"""Puts what may not come out before the person, once, and learns what they have decided."""

import os
from contextlib import suppress

from ..._git.program import GitError
from ..._trees.entry import Entry
from ..look import Finding, Look
from ..pending import REMOVED, WRITTEN
from ..set_aside import Held, Shelf, drop, find
from .base import Base
from .host import OURS, HostRepository


def keeper(held: Held) -> str:
    """The reference that keeps a held commit's objects in the host's repository."""
    return f"{OURS}held/{held.label}/{held.path.removeprefix('refs/')}"


def short(name: str) -> str:
    return name.removeprefix("refs/").removeprefix("heads/")


def held_commits(held: Held, consequence: str) -> Finding:
    return Finding(short(held.path), "held", f"has {held.reason}, which the policy protects. {consequence}", held)


class Holding:
    """A `key` names one thing that can be held, and a `value` tells its versions apart."""

    def __init__(self, host: HostRepository, shelf: Shelf, base: Base) -> None:
        self._host, self._shelf, self._base = host, shelf, base
        self._told: set[tuple[str, str]] = set()

    @property
    def name(self) -> str:
        """Of the git directory, from the root of its tree."""
        return os.path.relpath(self._host.files.path, self._shelf.root.path)

    def is_held(self, key: str, value: str) -> bool:
        return key in self._base.held and self._base.held[key][2] == value

    def was_dropped(self, key: str, value: str) -> bool:
        """Ask only of what still may not come out, since accepting something takes it off the list too."""
        return self.is_held(key, value) and self._entry(key) is None

    def has_decisions(self) -> bool:
        return any(self._entry(key) is None for key in self._base.held)

    def _entry(self, key: str) -> Held | None:
        label, path, _ = self._base.held[key]
        return find(label, path)

    def hold_commit(self, key: str, name: str, old: str | None, new: str, paths: set[str], look: Look) -> None:
        if self.is_held(key, new):
            return
        held = self._shelf.keep_commit(self._host.files.path, name, old, new, paths)
        self._host.set(keeper(held), new, "held")
        self._replace(key, held, new)
        self.tell(held_commits(held, "They wait for review, and until then the branch moves only for commands"), look)

    def hold_file(
        self, name: str, copy: Entry | None, value: str, message: str, look: Look, base: bytes | None
    ) -> None:
        """`name` is a path in the git directory, and the key. `base` is what a configuration was changed from."""
        if self.is_held(name, value):
            return
        path = f"{self.name}/{name}"
        try:
            held = self._shelf.keep(path, copy, WRITTEN if copy else REMOVED, base)
        except OSError as error:
            self.tell(Finding(path, "held", f"{message}. No copy could be kept ({error.strerror})"), look)
            return
        self._replace(name, held, value)
        look.findings.append(Finding(path, "held", message, held))

    def _replace(self, key: str, held: Held, value: str) -> None:
        self.release(key)
        self._base.held[key] = [held.label, held.path, value]

    def release(self, key: str) -> None:
        """It has come out, or the command has taken it back."""
        if key not in self._base.held:
            return
        if held := self._entry(key):
            if held.commit:
                with suppress(GitError):  # A keeper that stays does no harm.
                    self._host.set(keeper(held), None, "")
            drop(held)
        del self._base.held[key]

    def tell(self, finding: Finding, look: Look) -> None:
        """Only the first time."""
        if not self.has_told(finding):
            self._told.add((finding.path, finding.message))
            look.findings.append(finding)

    def has_told(self, finding: Finding) -> bool:
        return (finding.path, finding.message) in self._told
