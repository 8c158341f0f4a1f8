"""Branches, tags, notes, remote-tracking branches and HEAD.

A round calls `outgoing`, `send` and `bring_in`, in that order. A command's move is *overruled* if the host's value must
replace it: the person has moved the same reference, or has dropped the held commit. Commits that would be lost in that
way get a branch of their own, which comes out in the next round.
"""

import re
import time
from collections.abc import Collection, Mapping
from contextlib import suppress

from ..._git.program import GitError
from ..._workspace.paths import join, parent_of
from ..check import Check, Finding
from .base import Base
from .directory import OBJECT_ID, SYMBOLIC, GitDirectory, LockedError, References
from .gate import Gate, Verdict
from .held import HeldWork, short_name
from .host import OURS, STASH, HostRepository, Move
from .stash import is_stash_key

# The rules of `git check-ref-format`, and no name that a command line would take for an option.
NAME_PART = r"(?!\.)(?:(?!\.\.|@\{)[^\x00-\x20\x7f~^:?*\[\\/])+(?<!\.lock)"
NAME = re.compile(rf"refs/(heads|tags|notes|remotes)/(?!-){NAME_PART}(/{NAME_PART})*(?<!\.)")
_ID = re.compile(OBJECT_ID)
_MAX_NAME = 1000  # A name is also a path, which must fit below the git directory.
# `rm -rf .git` begins by deleting references, so a deletion waits until that would have shown.
DELETION_SECONDS = 0.5
_MAX_SINGLE_MOVES = 50  # Each takes a git of its own.
_MAX_LOOSE = 20  # More new references than this go into packed-refs together.


def is_head(name: str) -> bool:
    """Whether this is the HEAD of a checkout."""
    return not name.startswith("refs/") and name.rpartition("/")[2] == "HEAD"


def is_id(value: str | None) -> bool:
    return bool(value and _ID.fullmatch(value))


def _is_symbolic(value: str | None) -> bool:
    return value is not None and value.startswith(SYMBOLIC)


def holds_work(name: str) -> bool:
    """Whether a reference may be the only name of someone's commits. The others say where something else is, or was."""
    return is_head(name) or name.startswith(("refs/heads/", "refs/tags/", "refs/notes/"))


def may_come_out(name: str, value: str | None, remotes: Collection[str | None]) -> bool:
    """Whether a command may give this reference this value on the host. None is its deletion.

    Only listed kinds may. With one in `refs/replace`, for example, a command could change what a commit contains.
    """
    if len(name) > _MAX_NAME:
        return False
    if name.startswith("refs/") and not NAME.fullmatch(name):
        return False
    if value is None:
        return not is_head(name)
    is_remote = name.startswith("refs/remotes/")
    if is_remote and not any(name.startswith(f"refs/remotes/{remote}/") for remote in remotes):
        return False
    if _is_symbolic(value):
        return _may_point_to(name, value.removeprefix(SYMBOLIC))
    return is_id(value)


def _may_point_to(name: str, target: str) -> bool:
    """HEAD may name a branch, and a remote's HEAD one of that remote's. Any other could lead to a held commit."""
    if len(target) > _MAX_NAME or not NAME.fullmatch(target):
        return False
    if is_head(name):
        return target.startswith("refs/heads/")
    is_head_of_remote = name.startswith("refs/remotes/") and name.endswith("/HEAD")
    return is_head_of_remote and target.startswith(name.removesuffix("HEAD"))


def side_name(name: str, value: str) -> str:
    """Where commits go when the name that a command gave them is the person's."""
    stem = "refs/heads/detached" if is_head(name) else name
    return f"{stem}-sandbox-{value[:7]}"


def checked_out(references: References, checkout: str) -> set[str]:
    """A checkout's HEAD, and the branch that it is on."""
    head = join(checkout, "HEAD")
    value = references.get(head, "")
    if _is_symbolic(value):
        return {head, value.removeprefix(SYMBOLIC)}
    return {head}


class ReferenceExchange:
    def __init__(self, host: HostRepository, inner: GitDirectory, base: Base, gate: Gate, held: HeldWork) -> None:
        self._host = host
        self._inner = inner
        self._base = base
        self._gate = gate
        self._held = held
        self.moved: dict[str, str | None] = {}  # what commands have set on the host, and to what
        self.blocked: dict[str, str] = {}  # what git refused the last time, and why
        self._left_inside: dict[str, str] = {}  # refused but not held, so that the gate is not asked in each round
        self._deleted_at: dict[str, float] = {}  # when each deletion that has yet to come out was first seen
        # For each overruled reference, the command's value if that may be lost, or None if it needs another name.
        self._overruled: dict[str, str | None] = {}

    @property
    def has_waiting_deletions(self) -> bool:
        return bool(self._deleted_at)

    @property
    def is_overruling(self) -> bool:
        """Whether a command's commits may be about to get another name."""
        return any(holds_work(name) for name in self._overruled)

    @property
    def drops_held_commits(self) -> bool:
        """Whether a held commit is about to be taken back, because the person has dropped it."""
        return any(name in self._base.held and value for name, value in self._overruled.items())

    def outgoing(self, host: References, inner: References, unshared: Collection[str]) -> list[Move]:
        """What commands have changed and may bring out. They may not move the HEAD of an `unshared` checkout."""
        moves = []
        for name in _differing(self._base.references, inner):
            new = inner.get(name)
            if new == host.get(name):
                self._agree(name, new)
            elif new and new == self._left_inside.get(name):
                continue
            elif may_come_out(name, new, self._host.remotes) and parent_of(name) not in unshared:
                moves.append(Move(name, self._base.references.get(name), new))

        still_moved = {move.name for move in moves}
        for key in list(self._base.held):
            if _is_reference_key(key) and key not in still_moved:
                self._held.release(key)
        now = time.monotonic()
        self._deleted_at = {move.name: self._deleted_at.get(move.name, now) for move in moves if move.new is None}
        self.blocked = {}
        self._overruled = {}
        return moves

    def _agree(self, name: str, value: str | None) -> None:
        """Note that both sides have this value."""
        self._held.release(name)
        _store(self._base.references, name, value)

    def send(
        self, moves: list[Move], host: References, commits: Mapping[str, str], verdict: Verdict, check: Check
    ) -> None:
        """Make the moves that pass on the host, and in `host`.

        `commits` has the commit behind each value whose objects have arrived.
        """
        direct = []
        symbolic = []
        deletions = []
        for wanted in moves:
            move = self._decide(wanted, host.get(wanted.name), commits, verdict, check)
            if move is None:
                continue
            if move.new is None:
                deletions.append(move)
            elif _is_symbolic(move.new) or _is_symbolic(move.old):
                symbolic.append(move)
            else:
                direct.append(move)
        # HEAD moves only to a branch that is there, and nothing is deleted before what replaces it is there.
        self._send_together(direct, host)
        for move in symbolic:
            self._send_symbolic(move, host)
        self._send_deletions(deletions, host, check)

    def _decide(
        self, move: Move, on_host: str | None, commits: Mapping[str, str], verdict: Verdict, check: Check
    ) -> Move | None:
        """The move to make on the host in this round, if any."""
        if on_host != move.old and not self._is_fast_forward(move, on_host, commits):
            self._overrule(move, commits)
            return None
        if move.new is None or not is_id(move.new):  # It brings no commit.
            return move
        if move.new in commits:
            return self._pass_gate(move._replace(old=on_host), commits[move.new], verdict, check)
        if check.is_idle and not holds_work(move.name):  # Its objects may have been the host's, and are pruned.
            self._overruled[move.name] = move.new
        return None

    def _is_fast_forward(self, move: Move, on_host: str | None, commits: Mapping[str, str]) -> bool:
        """Whether both sides moved it forward along one line, as when both fetch, and the command went further."""
        if on_host is None or not is_id(on_host) or move.name.startswith("refs/tags/"):
            return False
        if move.new is None or move.new not in commits:
            return False
        host_went_forward = move.old is None or self._host.is_ancestor(move.old, on_host)
        return host_went_forward and self._host.is_ancestor(on_host, commits[move.new])

    def _overrule(self, move: Move, commits: Mapping[str, str]) -> None:
        self._overruled[move.name] = None if self._would_lose_work(move, commits) else move.new
        self._deleted_at.pop(move.name, None)

    def _would_lose_work(self, move: Move, commits: Mapping[str, str]) -> bool:
        if move.new is None or not is_id(move.new) or not holds_work(move.name):
            return False
        # A commit that has not arrived may do so the next time, and needs a name until then.
        return move.new not in commits or not self._gate.contains(commits[move.new])

    def _pass_gate(self, move: Move, commit: str, verdict: Verdict, check: Check) -> Move | None:
        """As much of the move as the gate passes. The rest is held."""
        assert move.new is not None
        if commit not in verdict.refused:
            return move
        if not holds_work(move.name):  # What a command has fetched, the person can fetch too, and need not review.
            self._left_inside[move.name] = move.new
            return None
        if self._held.was_dropped(move.name, move.new):
            self._overruled[move.name] = move.new
            return None
        # This also makes a new branch, so that the host's HEAD can follow the command's.
        passing = self._gate.last_passing_commit(verdict, move.name, move.old, commit)
        self._held.hold_commit(move.name, move.name, passing or move.old, move.new, verdict.refused[commit], check)
        return move._replace(new=passing) if passing else None

    def _send_together(self, moves: list[Move], host: References) -> None:
        """In one transaction if git accepts that, and else one by one, so that a locked one keeps no other back."""
        if not moves:
            return
        described = next((move for move in moves if holds_work(move.name)), moves[0])
        message = self._inner.last_message(described.name)
        try:
            self._host.remember(_losing_their_name(moves))
            self._host.move(moves, message)
        except GitError as error:
            if len(moves) == 1:
                self.blocked[moves[0].name] = str(error)
                return
            for move in moves[_MAX_SINGLE_MOVES:]:
                self.blocked[move.name] = str(error)
            for move in moves[:_MAX_SINGLE_MOVES]:
                self._send_together([move], host)
            return
        for move in moves:
            self._note_sent(move, host)

    def _send_symbolic(self, move: Move, host: References) -> None:
        """A move whose old or new value is symbolic."""
        if move.new is not None and _is_symbolic(move.new):
            target = move.new.removeprefix(SYMBOLIC)
            if target not in host and self._inner.reference(target):  # The branch has yet to come out.
                return
        try:
            self._host.set(move.name, move.new, self._inner.last_message(move.name))
        except GitError as error:
            self.blocked[move.name] = str(error)
        else:
            self._note_sent(move, host)

    def _send_deletions(self, moves: list[Move], host: References, check: Check) -> None:
        checked_out_on_host = {value.removeprefix(SYMBOLIC) for name, value in host.items() if is_head(name)}
        direct = []
        for move in moves:
            if not check.between_commands and time.monotonic() - self._deleted_at[move.name] <= DELETION_SECONDS:
                continue
            del self._deleted_at[move.name]
            if move.name in checked_out_on_host:
                self._overruled[move.name] = None
            elif _is_symbolic(move.old):
                self._send_symbolic(move, host)
            else:
                direct.append(move)
        self._send_together(direct, host)

    def _note_sent(self, move: Move, host: References) -> None:
        self.moved[move.name] = move.new
        _store(host, move.name, move.new)
        _store(self._base.references, move.name, move.new)
        # A branch that came only part of the way stays held.
        if move.new == self._inner.reference(move.name):
            self._held.release(move.name)

    def bring_in(self, host: References, inner: References, postponed: Collection[str], check: Check) -> bool:
        """Returns whether all that is not postponed has gone in."""
        is_complete = True
        for batch in _batches(self._incoming(host, inner, postponed, check)):
            if not self._write_inside(batch):
                is_complete = False
        return is_complete

    def _incoming(self, host: References, inner: References, postponed: Collection[str], check: Check) -> list[Move]:
        """The moves that give the inner repository the host's values."""
        names = {*_differing(self._base.references, host), *self._overruled}
        moves = []
        for name in names.difference(postponed):
            inside = inner.get(name)
            on_host = host.get(name)
            is_unreadable = on_host == ""
            if name == STASH or name.startswith(OURS) or is_unreadable:
                continue
            if inside == on_host:
                self._agree(name, on_host)
            elif name in self._overruled:
                moves.append(Move(name, self._save_on_side_branch(name, check), on_host))
            elif not self._has_unsent_work(name, inside):
                moves.append(Move(name, inside, on_host))
        return moves

    def _has_unsent_work(self, name: str, inside: str | None) -> bool:
        if inside == self._base.references.get(name):
            return False
        return holds_work(name) and may_come_out(name, inside, self._host.remotes)

    def _save_on_side_branch(self, name: str, check: Check) -> str | None:
        """Give a command's commits another name if they need one. Returns the value that the host's may now replace."""
        value = self._inner.reference(name)  # A command may have committed again since the round began.
        if value is None or not is_id(value) or not holds_work(name) or value == self._overruled[name]:
            return value
        side = side_name(name, value)
        if self._inner.reference(side) != value:
            self._inner.move(side, None, value)
            message = (
                f"was moved by the person and by a command at once. The command's commits are on {short_name(side)}"
            )
            check.findings.append(Finding(short_name(name), "conflict", message))
        return value

    def _write_inside(self, moves: list[Move]) -> bool:
        """Write one of the `_batches`. Returns False if a command's git is in the way."""
        first = moves[0]
        try:
            if first.new is None:
                self._inner.delete({move.name: move.old for move in moves if move.old is not None})
            elif len(moves) > 1:
                self._inner.add({move.name: move.new for move in moves if move.new})
            else:
                self._inner.move(first.name, first.old, first.new)
                self._copy_log_inside(first.name)
        except LockedError:
            return False
        for move in moves:
            self._agree(move.name, move.new)
        return True

    def _copy_log_inside(self, name: str) -> None:
        """With this, `git switch -` and `@{1}` also know of the person's moves."""
        host_log = self._host.files.log(name)
        if not host_log:
            return
        inner_log = self._inner.log(name)
        last_line = host_log.splitlines(keepends=True)[-1]
        if inner_log.endswith(last_line):
            return
        log = inner_log + last_line if inner_log else host_log
        with suppress(LockedError):
            self._inner.write(f"logs/{name}", log)


def _batches(moves: list[Move]) -> list[list[Move]]:
    """Group moves that can be written in one step: all deletions, then many new references, then each other move."""
    deletions = [move for move in moves if move.new is None and move.old is not None]
    packed = [move for move in moves if move.old is None and move.name.startswith("refs/") and is_id(move.new)]
    if len(packed) <= _MAX_LOOSE:
        packed = []
    others = set(moves).difference(deletions, packed)
    heads_last = sorted(others, key=lambda move: is_head(move.name))  # HEAD's branch must be there first.
    batches = [deletions, packed, *([move] for move in heads_last)]
    return [batch for batch in batches if batch]


def _losing_their_name(moves: list[Move]) -> dict[str, str]:
    """The old values that no reflog would keep. git logs no tag, and deletes a log with its reference."""
    lost = {}
    for name, old, new in moves:
        is_unlogged = name.startswith(("refs/tags/", "refs/notes/"))
        is_deleted = new is None and holds_work(name)
        if old and is_id(old) and (is_unlogged or is_deleted):
            lost[name] = old
    return lost


def _is_reference_key(key: str) -> bool:
    """Whether a key of `Base.held` is the name of a reference."""
    return is_head(key) or (key.startswith("refs/") and not is_stash_key(key))


def _differing(one: References, other: References) -> list[str]:
    return sorted({name for name, _ in one.items() ^ other.items()})


def _store(references: References, name: str, value: str | None) -> None:
    if value is None:
        references.pop(name, None)
    else:
        references[name] = value
