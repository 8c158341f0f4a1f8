"""Branches, tags, notes, remote-tracking branches and HEAD."""

import re
import time
from collections.abc import Collection, Mapping
from contextlib import suppress

from ..._git.program import GitError
from ..._workspace.paths import join
from ..look import Finding, Look
from .base import Base
from .directory import OBJECT_ID, SYMBOLIC, GitDirectory, LockedError, References
from .gate import Gate, Verdict
from .holding import Holding, short
from .host import OURS, STASH, HostRepository, Move

# The rules of `git check-ref-format`, and no name that a command line would take for an option.
_PART = r"(?!\.)(?:(?!\.\.|@\{)[^\x00-\x20\x7f~^:?*\[\\/])+(?<!\.lock)"
NAME = re.compile(rf"refs/(heads|tags|notes|remotes)/(?!-){_PART}(/{_PART})*(?<!\.)")
_ID = re.compile(OBJECT_ID)
_MAX_NAME = 1000
# `rm -rf .git` begins by deleting references, so a deletion waits until that would have shown.
DELETION_SECONDS = 0.5
_MAX_SINGLE_MOVES = 50
_MAX_LOOSE = 20  # More new references than this go into packed-refs together.


def is_head(name: str) -> bool:
    return not name.startswith("refs/") and name.rpartition("/")[2] == "HEAD"


def is_id(value: str | None) -> bool:
    return bool(value and _ID.fullmatch(value))


def holds_work(name: str) -> bool:
    """The others only say where something else is, or was."""
    return is_head(name) or name.startswith(("refs/heads/", "refs/tags/", "refs/notes/"))


def is_listed(name: str, value: str | None, remotes: Collection[str | None]) -> bool:
    """Whether a command may give this reference this value on the host. None is its deletion."""
    if len(name) > _MAX_NAME or (name.startswith("refs/") and not NAME.fullmatch(name)):
        return False
    if value is None:
        return not is_head(name)
    if name.startswith("refs/remotes/") and not any(name.startswith(f"refs/remotes/{each}/") for each in remotes):
        return False
    if not value.startswith(SYMBOLIC):
        return is_id(value)
    target = value.removeprefix(SYMBOLIC)
    if len(target) > _MAX_NAME or not NAME.fullmatch(target):
        return False
    if is_head(name):
        return target.startswith("refs/heads/")
    return name.startswith("refs/remotes/") and name.endswith("/HEAD") and target.startswith(name.removesuffix("HEAD"))


def side_name(name: str, value: str) -> str:
    """Where commits go when the name that a command gave them is the person's."""
    return f"{'refs/heads/detached' if is_head(name) else name}-sandbox-{value[:7]}"


def checked_out(references: References, checkout: str) -> set[str]:
    """A checkout's HEAD, and the branch that it is on."""
    head = join(checkout, "HEAD")
    value = references.get(head, "")
    return {head, value.removeprefix(SYMBOLIC)} if value.startswith(SYMBOLIC) else {head}


class ReferenceExchange:
    def __init__(self, host: HostRepository, inner: GitDirectory, base: Base, gate: Gate, holding: Holding) -> None:
        self._host, self._inner, self._base, self._gate, self._holding = host, inner, base, gate, holding
        self.moved: dict[str, str | None] = {}  # what commands have set on the host, and to what
        self.blocked: dict[str, str] = {}  # what git refused the last time, and why
        self._left_inside: dict[str, str] = {}  # so that the gate is not asked about them at each round
        self._deleted_at: dict[str, float] = {}
        # Where the host's value replaces a command's. The value is the command's, if that needs no other name.
        self._overruled: dict[str, str | None] = {}

    @property
    def is_waiting(self) -> bool:
        return bool(self._deleted_at)

    @property
    def is_overruling(self) -> bool:
        """Whether a command's commits may be about to get another name."""
        return any(map(holds_work, self._overruled))

    def outgoing(self, host: References, inner: References, foreign: Collection[str]) -> list[Move]:
        """What commands have changed and may bring out. The checkouts in `foreign` are not theirs."""
        base, moves = self._base.references, []
        for name in _differing(base, inner):
            new = inner.get(name)
            if new == host.get(name):
                self._agree(name, new)
            elif new and new == self._left_inside.get(name):
                continue
            elif is_listed(name, new, self._host.remotes) and name.rpartition("/")[0] not in foreign:
                moves.append(Move(name, base.get(name), new))
        names = {move.name for move in moves}
        for key in [key for key in self._base.held if holds_reference(key) and key not in names]:
            self._holding.release(key)
        deleted = (move.name for move in moves if move.new is None)
        self._deleted_at = {name: self._deleted_at.get(name, time.monotonic()) for name in deleted}
        self.blocked, self._overruled = {}, {}
        return moves

    def _agree(self, name: str, value: str | None) -> None:
        self._holding.release(name)
        if value is None:
            self._base.references.pop(name, None)
        else:
            self._base.references[name] = value

    def send(
        self, moves: list[Move], host: References, commits: Mapping[str, str], verdict: Verdict, look: Look
    ) -> None:
        """`commits` has the commit behind each value that has arrived. `host` is kept up to date."""
        ready: list[Move] = []
        for move in moves:
            present = host.get(move.name)
            if present != move.old and not self._only_adds(move, present, commits):
                self._overrule(move, commits)
            elif move.new is None or not is_id(move.new):
                ready.append(move)
            elif move.new in commits:
                ready += self._through_the_gate(move._replace(old=present), commits[move.new], verdict, look)
            elif look.is_idle and not holds_work(move.name):  # Its objects may have been the host's, and are pruned.
                self._overruled[move.name] = move.new
        # Nothing is deleted before what replaces it is there, and HEAD moves only to a branch that is there.
        self._move([move for move in ready if is_id(move.new) and not _is_symbolic(move.old)], host)
        self._point([move for move in ready if move.new and _is_symbolic(move.new, move.old)], host)
        self._delete([move for move in ready if move.new is None], host, look)

    def _only_adds(self, move: Move, present: str | None, commits: Mapping[str, str]) -> bool:
        """Both sides moved it forward along the same line, as when both fetch, and the command went further."""
        if not (
            present and is_id(present) and move.new and move.new in commits and not move.name.startswith("refs/tags/")
        ):
            return False
        went_forward = move.old is None or self._host.is_ancestor(move.old, present)
        return went_forward and self._host.is_ancestor(present, commits[move.new])

    def _overrule(self, move: Move, commits: Mapping[str, str]) -> None:
        commit = commits.get(move.new or "")
        # A commit that has not arrived may do so the next time, and needs a name until then.
        has_work = holds_work(move.name) and is_id(move.new) and not (commit and self._gate.contains(commit))
        self._overruled[move.name] = None if has_work else move.new
        self._deleted_at.pop(move.name, None)

    def _through_the_gate(self, move: Move, commit: str, verdict: Verdict, look: Look) -> list[Move]:
        assert move.new is not None
        if commit not in verdict.refused:
            return [move]
        if not holds_work(move.name):  # What a command has fetched, the person can fetch too, and need not review.
            self._left_inside[move.name] = move.new
            return []
        if self._holding.was_dropped(move.name, move.new):
            self._overruled[move.name] = move.new
            return []
        # This also makes a new branch, so that the host's HEAD can follow the command's.
        start = self._gate.passing_part(verdict, move.name, move.old, commit)
        self._holding.hold_commit(move.name, move.name, start or move.old, move.new, verdict.refused[commit], look)
        return [move._replace(new=start)] if start else []

    def _move(self, moves: list[Move], host: References) -> None:
        if not moves:
            return
        replaced = {name: old for name, old, _ in moves if old and name.startswith(("refs/tags/", "refs/notes/"))}
        deleted = {name: old for name, old, new in moves if old and new is None and holds_work(name)}
        first = min(moves, key=lambda move: not holds_work(move.name))
        message = self._inner.last_message(first.name)
        try:
            self._host.remember({name: old for name, old in (replaced | deleted).items() if is_id(old)})
            self._host.move(moves, message)
        except GitError as error:
            if len(moves) == 1:
                self.blocked[moves[0].name] = str(error)
                return
            # One that is locked must not keep the others back.
            self.blocked |= {move.name: str(error) for move in moves[_MAX_SINGLE_MOVES:]}
            for move in moves[:_MAX_SINGLE_MOVES]:
                self._move([move], host)
            return
        for move in moves:
            self._sent(move, host)

    def _point(self, moves: list[Move], host: References) -> None:
        for move in moves:
            target = (move.new or "").removeprefix(SYMBOLIC)
            if _is_symbolic(move.new) and target not in host and self._inner.reference(target):
                continue
            try:
                self._host.set(move.name, move.new, self._inner.last_message(move.name))
            except GitError as error:
                self.blocked[move.name] = str(error)
            else:
                self._sent(move, host)

    def _delete(self, moves: list[Move], host: References, look: Look) -> None:
        in_use = {value.removeprefix(SYMBOLIC) for name, value in host.items() if is_head(name)}
        due = []
        for move in moves:
            if look.is_boundary or time.monotonic() - self._deleted_at[move.name] > DELETION_SECONDS:
                del self._deleted_at[move.name]
                if move.name in in_use:
                    self._overruled[move.name] = None
                elif _is_symbolic(move.old):
                    self._point([move], host)
                else:
                    due.append(move)
        self._move(due, host)

    def _sent(self, move: Move, host: References) -> None:
        self.moved[move.name] = move.new
        if move.new is None:
            host.pop(move.name, None)
            self._base.references.pop(move.name, None)
        else:
            host[move.name] = self._base.references[move.name] = move.new
        if move.new == self._inner.reference(move.name):
            self._holding.release(move.name)

    @property
    def drops_work(self) -> bool:
        """Whether a held commit is about to be taken back, because the person has dropped it."""
        return any(name in self._base.held and value for name, value in self._overruled.items())

    def bring_in(self, host: References, inner: References, postponed: Collection[str], look: Look) -> bool:
        """Returns whether all that is not postponed has gone in."""
        base = self._base.references
        moves = []
        for name in {*_differing(base, host), *self._overruled}.difference(postponed):
            old, new = inner.get(name), host.get(name)
            if name == STASH or name.startswith(OURS) or new == "":
                continue
            if old == new:
                self._agree(name, new)
            elif name in self._overruled:
                moves.append(Move(name, self._make_way(name, look), new))
            elif old == base.get(name) or not is_listed(name, old, self._host.remotes) or not holds_work(name):
                moves.append(Move(name, old, new))
        deletions = [move for move in moves if move.new is None and move.old is not None]
        new_ones = [move for move in moves if move.old is None and move.name.startswith("refs/") and is_id(move.new)]
        together = new_ones if len(new_ones) > _MAX_LOOSE else []
        singly = set(moves).difference(deletions, together)
        groups = [deletions, together, *([move] for move in sorted(singly, key=lambda move: is_head(move.name)))]
        results = [self._write_inside(group) for group in groups if group]
        return all(results)

    def _make_way(self, name: str, look: Look) -> str | None:
        """Give a command's commits another name. Returns the value that the host's may now replace."""
        value = self._inner.reference(name)
        if value and is_id(value) and holds_work(name) and value != self._overruled[name]:
            side = side_name(name, value)
            if self._inner.reference(side) != value:
                self._inner.move(side, None, value)
                message = (
                    f"was moved by the person and by a command at once. The command's commits are on {short(side)}"
                )
                look.findings.append(Finding(short(name), "conflict", message))
        return value

    def _write_inside(self, moves: list[Move]) -> bool:
        """One move, or several that are all deletions or all new."""
        name, old, new = moves[0]
        try:
            if new is None:
                self._inner.delete({move.name: move.old for move in moves if move.old is not None})
            elif len(moves) > 1:
                self._inner.add({move.name: move.new for move in moves if move.new})
            else:
                self._inner.move(name, old, new)
                self._log_inside(name)
        except LockedError:
            return False
        for move in moves:
            self._agree(move.name, move.new)
        return True

    def _log_inside(self, name: str) -> None:
        """So that `git switch -` and `@{1}` also know of the person's moves."""
        with suppress(LockedError):
            theirs, ours = self._host.files.log(name), self._inner.log(name)
            last = theirs.splitlines(keepends=True)[-1:]
            if last and not ours.endswith(last[0]):
                self._inner.write(f"logs/{name}", ours + last[0] if ours else theirs)


def holds_reference(key: str) -> bool:
    """Whether a key of `Base.held` is the name of a reference."""
    return is_head(key) or (key.startswith("refs/") and not key.startswith(f"{STASH}/"))


def _differing(one: References, other: References) -> list[str]:
    return sorted({name for name, _ in one.items() ^ other.items()})


def _is_symbolic(*values: str | None) -> bool:
    return any(value and value.startswith(SYMBOLIC) for value in values)
