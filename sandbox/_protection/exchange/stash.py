"""The stash, which is a list: entries are added and dropped one at a time, and the host's order stands."""

import os
from collections import Counter
from collections.abc import Mapping

from ..._git.program import GitError
from ..look import Look
from .base import Base
from .directory import GitDirectory, LockedError, Stashed
from .gate import Verdict
from .holding import Holding
from .host import STASH, HostRepository, Move

_MAX_AT_ONCE = 200


def _without(entries: list[Stashed], ids: list[str]) -> list[Stashed]:
    """The same commit can be stashed twice, so each id takes away one entry."""
    left, kept = Counter(ids), []
    for entry in entries:
        if left[entry.id]:
            left[entry.id] -= 1
        else:
            kept.append(entry)
    return kept


def ids_of(entries: list[Stashed]) -> list[str]:
    return [entry.id for entry in entries]


class StashExchange:
    def __init__(self, host: HostRepository, inner: GitDirectory, base: Base, holding: Holding) -> None:
        self._host, self._inner, self._base, self._holding = host, inner, base, holding
        self._dropped: list[str] = []  # by the person, from the list of what is held
        self.blocked: str | None = None

    def added(self, host: list[Stashed], inner: list[Stashed]) -> list[Stashed]:
        """By commands."""
        added = _without(inner, self._base.stash)
        # An owner that was killed may have sent one, and not have noted it.
        unnoted = _without(added, ids_of(_without(added, ids_of(_without(host, self._base.stash)))))
        self._base.stash += ids_of(unnoted)
        added = _without(added, ids_of(unnoted))
        keys = {f"{STASH}/{entry.id}" for entry in added}
        for key in [key for key in self._base.held if key.startswith(f"{STASH}/") and key not in keys]:
            self._holding.release(key)
        return added[:_MAX_AT_ONCE]

    def removed(self, inner: list[Stashed]) -> list[str]:
        """By commands."""
        return list((Counter(self._base.stash) - Counter(ids_of(inner))).elements())

    def send(
        self, added: list[Stashed], removed: list[str], commits: Mapping[str, str], verdict: Verdict, look: Look
    ) -> None:
        self.blocked, self._dropped = None, []
        try:
            for name in removed:
                self._drop(name)
                self._base.stash.remove(name)
            for entry in added:
                key = f"{STASH}/{entry.id}"
                if commits.get(entry.id) != entry.id:
                    continue
                if entry.id not in verdict.refused:
                    self._host.push_stash(entry)
                    self._base.stash.append(entry.id)
                    self._holding.release(key)
                elif self._holding.was_dropped(key, entry.id):
                    self._dropped.append(entry.id)
                else:
                    self._holding.hold_commit(key, STASH, None, entry.id, verdict.refused[entry.id], look)
        except GitError as error:
            self.blocked = str(error)

    def _drop(self, name: str) -> None:
        before = self._host.stash(self._host.references([""]))
        if name not in ids_of(before):
            return
        self._host.remember({"stash": name})
        if len(before) == 1:
            self._host.move([Move(STASH, name, None)], "drop")
            return
        position = ids_of(before)[::-1].index(name)
        self._host.git.write("reflog", "delete", "--updateref", "--rewrite", f"{STASH}@{{{position}}}")
        # git drops by position, which shifts if the person stashes at that moment. Their entry is then put back.
        after = self._host.stash(self._host.references([""]))
        if ids_of(after).count(name) == ids_of(before).count(name):
            for entry in _without(before, ids_of(after)):
                self._host.push_stash(entry)
            raise GitError("the stash changed meanwhile")

    def bring_in(self, host: list[Stashed], inner: list[Stashed]) -> bool:
        """Returns whether it could."""
        unsent = _without(inner, [*self._base.stash, *self._dropped])
        wanted = _without(host, self.removed(inner))
        if unsent:  # `git stash pop` must still take what the command stashed last, so the inner order stands.
            gone = ids_of(_without(inner, ids_of([*wanted, *unsent])))
            kept = _without(inner, gone)
            wanted = [*kept, *_without(wanted, ids_of(kept))]
        if ids_of(wanted) != ids_of(inner):
            try:
                write_stash(self._inner, inner, wanted, self._host.no_object)
            except LockedError:
                return False
        self._base.stash = ids_of(host)
        return True


def write_stash(directory: GitDirectory, before: list[Stashed], entries: list[Stashed], no_object: str) -> None:
    """Raises LockedError unless it is still as `before`."""
    if not entries:
        directory.delete({STASH: before[-1].id})
        return
    previous, log = no_object, []
    for entry in entries:
        log.append(f"{previous} {entry.id} {entry.signature}\t{entry.message}\n")
        previous = entry.id
    with directory.locked(STASH) as file:
        if directory.stash() != before:
            raise LockedError(STASH)
        directory.write(f"logs/{STASH}", os.fsencode("".join(log)))
        file.write(f"{previous}\n".encode())
