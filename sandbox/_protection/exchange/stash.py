"""The stash, which is a list. Entries are added and dropped one at a time, and the host's order stands.

The same commit can be stashed twice, so every comparison here counts its ids.
"""

import os
from collections import Counter
from collections.abc import Mapping

from ..._git.program import GitError
from ..check import Check
from .base import Base
from .directory import GitDirectory, LockedError, Stashed
from .gate import Verdict
from .held import HeldWork
from .host import STASH, HostRepository, Move

_MAX_PER_ROUND = 200  # Each entry takes a git of its own.


def ids_of(stash: list[Stashed]) -> list[str]:
    return [stashed.id for stashed in stash]


def _partition(stash: list[Stashed], ids: list[str]) -> tuple[list[Stashed], list[Stashed]]:
    """The entries that the ids name, and the others. Each id names only one entry."""
    remaining = Counter(ids)
    named = []
    others = []
    for stashed in stash:
        if remaining[stashed.id]:
            remaining[stashed.id] -= 1
            named.append(stashed)
        else:
            others.append(stashed)
    return named, others


def _without(stash: list[Stashed], ids: list[str]) -> list[Stashed]:
    return _partition(stash, ids)[1]


def _held_key(stashed: Stashed) -> str:
    return f"{STASH}/{stashed.id}"


def is_stash_key(key: str) -> bool:
    """Whether a key of `Base.held` stands for an entry of the stash."""
    return key.startswith(f"{STASH}/")


class StashExchange:
    def __init__(self, host: HostRepository, inner: GitDirectory, base: Base, held: HeldWork) -> None:
        self._host = host
        self._inner = inner
        self._base = base
        self._held = held
        self._dropped_by_person: list[str] = []  # from the list of what is held
        self.blocked: str | None = None  # why git refused the last change

    def added_by_commands(self, host: list[Stashed], inner: list[Stashed]) -> list[Stashed]:
        new_inside = _without(inner, self._base.stash)
        new_on_host = _without(host, self._base.stash)
        # An owner that was killed may have sent an entry without noting that in the base.
        already_sent, added = _partition(new_inside, ids_of(new_on_host))
        self._base.stash += ids_of(already_sent)

        still_added = {_held_key(stashed) for stashed in added}
        for key in list(self._base.held):
            if is_stash_key(key) and key not in still_added:
                self._held.release(key)
        return added[:_MAX_PER_ROUND]

    def removed_by_commands(self, inner: list[Stashed]) -> list[str]:
        missing = Counter(self._base.stash) - Counter(ids_of(inner))
        return list(missing.elements())

    def send(
        self, added: list[Stashed], removed: list[str], commits: Mapping[str, str], verdict: Verdict, check: Check
    ) -> None:
        """`commits` has the commit behind each id whose objects have arrived."""
        self.blocked = None
        self._dropped_by_person = []
        try:
            for commit in removed:
                self._drop_on_host(commit)
                self._base.stash.remove(commit)
            for stashed in added:
                if commits.get(stashed.id) == stashed.id:  # It has arrived, and is a commit rather than a tag.
                    self._push_or_hold(stashed, verdict, check)
        except GitError as error:
            self.blocked = str(error)

    def _push_or_hold(self, stashed: Stashed, verdict: Verdict, check: Check) -> None:
        key = _held_key(stashed)
        if stashed.id not in verdict.refused:
            self._host.push_stash(stashed)
            self._base.stash.append(stashed.id)
            self._held.release(key)
        elif self._held.was_dropped(key, stashed.id):
            self._dropped_by_person.append(stashed.id)
        else:
            self._held.hold_commit(key, STASH, None, stashed.id, verdict.refused[stashed.id], check)

    def _read_host(self) -> list[Stashed]:
        return self._host.stash(self._host.references([""]))

    def _drop_on_host(self, commit: str) -> None:
        before = self._read_host()
        if commit not in ids_of(before):
            return
        self._host.remember({"stash": commit})
        if len(before) == 1:
            self._host.move([Move(STASH, commit, None)], "drop")
            return
        newest_first = ids_of(before)[::-1]
        position = newest_first.index(commit)
        self._host.git.write("reflog", "delete", "--updateref", "--rewrite", f"{STASH}@{{{position}}}")
        # git drops by position, which shifts if the person stashes at that moment. Their entry is then put back.
        after = ids_of(self._read_host())
        if after.count(commit) == newest_first.count(commit):
            for stashed in _without(before, after):
                self._host.push_stash(stashed)
            raise GitError("the stash changed meanwhile")

    def bring_in(self, host: list[Stashed], inner: list[Stashed]) -> bool:
        """Returns False if a command's git is at work on the stash."""
        wanted = self._merged(host, inner)
        if ids_of(wanted) != ids_of(inner):
            try:
                write_stash(self._inner, inner, wanted, self._host.no_object)
            except LockedError:
                return False
        self._base.stash = ids_of(host)
        return True

    def _merged(self, host: list[Stashed], inner: list[Stashed]) -> list[Stashed]:
        """The host's stash, with the changes of commands that have not come out."""
        from_host = _without(host, self.removed_by_commands(inner))
        unsent = _without(inner, [*self._base.stash, *self._dropped_by_person])
        if not unsent:
            return from_host
        # `git stash pop` must still take what the command stashed last, so here the inner order stands.
        gone = _without(inner, ids_of([*from_host, *unsent]))
        kept = _without(inner, ids_of(gone))
        return [*kept, *_without(from_host, ids_of(kept))]


def write_stash(directory: GitDirectory, before: list[Stashed], stash: list[Stashed], no_object: str) -> None:
    """Replace the whole stash, without git. Raises LockedError unless it is still as `before`."""
    if not stash:
        directory.delete({STASH: before[-1].id})
        return
    log = []
    previous = no_object
    for stashed in stash:
        log.append(f"{previous} {stashed.id} {stashed.signature}\t{stashed.message}\n")
        previous = stashed.id
    with directory.locked(STASH) as file:
        if directory.stash() != before:
            raise LockedError(STASH)
        directory.write(f"logs/{STASH}", os.fsencode("".join(log)))
        file.write(f"{stash[-1].id}\n".encode())
