"""The exchange for one repository: when a round is due, and the order of its steps.

A round reads references before indexes, and writes indexes before references. That is git's own order, and it means
that neither side ever has a branch that is ahead of its index, which would make its next commit undo the other's.

git does some things in several steps, and so does `rm -rf .git`. What must not be acted on halfway waits until the
inner repository is *quiet*: no command is running, or its files have not changed for half a second.
"""

import hashlib
import os
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..._git.config import Setting
from ..._git.program import GitError
from ..._trees.watch import Watch
from ..._workspace.paths import join
from ..check import Check, Finding
from ..set_aside import HeldChanges, name_a_few
from . import skeleton
from .base import Base
from .checkout import Checkout
from .directory import DamagedError, GitDirectory, LockedError, References, Stashed
from .gate import Verdict
from .held import HeldWork, short_name
from .hooks import HookExchange
from .host import STASH, HostRepository, Move, checkouts_of, heads_of
from .objects import Receiver, copy_missing, copy_missing_lfs
from .references import ReferenceExchange, checked_out, holds_work, is_id
from .settings import SettingsExchange
from .skeleton import BORROWED
from .stash import StashExchange, ids_of
from .surroundings import Surroundings
from .unfinished import commits_in
from .worktrees import UNBORN, Worktrees, add_submodule

_MAX_ROUNDS = 4  # One round can cause another, but a busy command must not keep the caller here.
_QUIET_SECONDS = 0.5
# When a command has ended, this is how long it waits for a git that is at work on the host.
_LOCK_SECONDS = 2.0
_LOCK_PAUSE = 0.02
# Each submodule takes two watches and a folder, and a command can make any number.
_MAX_SUBMODULES = 2000
_MAX_SUBMODULE_DEPTH = 8


class _Side(NamedTuple):
    """What a round has read of one repository."""

    references: References
    stash: list[Stashed]


class _Received(NamedTuple):
    arrived: set[str]  # the objects that were asked for, and that the host now has
    rejected: set[str]  # the others
    commits: dict[str, str]  # the commit behind each id, tag or abbreviation that the host has
    verdict: Verdict


class Exchange:
    def __init__(
        self,
        program: str,
        host: GitDirectory,
        inner: GitDirectory,
        notes: Path,
        held_changes: HeldChanges,
        surroundings: Surroundings,
    ) -> None:
        """`notes` is a folder for all of one inner repository and its submodules, which commands cannot see."""
        self._notes = notes
        self._held_changes = held_changes
        self._surroundings = surroundings
        self._host_watch = Watch(host.root, content=True, use_kernel=True)
        self._inner_watch = Watch(inner.root, content=True, use_kernel=True)
        self.watches = [self._host_watch, self._inner_watch]
        self.host = HostRepository(program, GitDirectory(host.root, host.prefix, self._host_watch))
        self.inner = GitDirectory(inner.root, inner.prefix, self._inner_watch)
        self._folder = notes / _folder_name(inner.prefix)
        self._folder.mkdir(parents=True, exist_ok=True)
        stored = Base.read(self._folder / "base.json")
        self._base = stored or Base()
        self._saved_base = stored.encoded() if stored else b""  # empty while the inner repository is new

        self.gate = surroundings.gate_for(self.host, self.host.files.path, lambda: self.work_trees.values())
        self.gate.submodule_has = self._submodule_has
        self.held = HeldWork(self.host, held_changes, self._base)
        self._receiver = Receiver(self.host, self.inner, self._folder / "quarantine")
        self._references = ReferenceExchange(self.host, self.inner, self._base, self.gate, self.held)
        self._stash = StashExchange(self.host, self.inner, self._base, self.held)
        self._settings = SettingsExchange(self.host, self.inner, self._base, self.held, self._is_safe_place)
        self._hooks = HookExchange(self.host.files, self.inner, self._base, self.held)
        self._worktrees = Worktrees(self.host, self.inner, self._base, surroundings.shares)
        self._checkouts: dict[str, Checkout] = {}  # those that commands work in
        self.work_trees: dict[str, str] = {}  # of every checkout, also of those that commands cannot see
        self.submodules: dict[str, Exchange] = {}
        self.borrowed: list[str] = []  # the stores that are mounted

        self._needs_round = True
        self._is_behind = False  # A change of the host's has yet to go in.
        self._was_idle = False  # No command was running during the last exchange.
        self._waiting_since: float | None = None  # Something waits for the inner repository to be quiet.
        self._inner_changed_at = 0.0
        self._blocked: dict[str, str] = {}  # what git on the host refused in the last round, and why

    def family(self) -> Iterator["Exchange"]:
        """This exchange, and those of its submodules at any depth."""
        yield self
        for submodule in self.submodules.values():
            yield from submodule.family()

    @property
    def has_work(self) -> bool:
        """Whether something that may come out could still be inside."""
        return not self._was_idle or any(each._blocked or each._needs_round for each in self.family())

    @property
    def has_skipped_files(self) -> bool:
        """Whether a round may write a file of a work tree, which it does only for those that git inside skips."""
        return any(files for each in self.family() for files in each._base.skip_worktree.values())

    def is_due(self, *, between_commands: bool) -> bool:
        """Whether a round is needed even if no file has changed."""
        if self._needs_round or self._is_behind:
            return True
        if self._waiting_since is None:
            return False
        return between_commands or time.monotonic() - self._waiting_since > _QUIET_SECONDS

    def recheck(self) -> None:
        """Call this when the person has decided about something held, or a file has got or lost its mount."""
        for each in self.family():
            checkouts = each._checkouts.values()
            if each._base.held or any(one.has_new_mounts or not one.index.is_in_sync for one in checkouts):
                each._needs_round = True

    def start(self) -> None:
        """Prepare the inner repository before a sandbox starts, when no command can be at work in it."""
        self.borrowed = ["objects"]
        if self.host.files.entries("lfs").get("objects"):
            self.borrowed.append("lfs/objects")
        for store in self.borrowed:
            self.inner.make_folder(f"{BORROWED}/{store}")
        self.inner.remove_locks()
        if self._saved_base and self.inner.entries("objects"):
            skeleton.write_alternates(self.inner, self._surroundings.seen_at(self.host.files.path))

    def resume(self, check: Check) -> None:
        """Prepare this repository and its submodules as `start` does, and let nothing cross."""
        self.start()
        self._find_submodules()
        for submodule in self.submodules.values():
            submodule.resume(check)

    def exchange(self, check: Check, *, poll: bool, is_starting: bool = False) -> None:
        """Run rounds until nothing more has changed. Without a change, this starts no git."""
        if is_starting:
            self.start()
        deadline = time.monotonic() + _LOCK_SECONDS
        self._was_idle = False
        for _ in range(_MAX_ROUNDS):
            is_needed = self._take_events(poll=poll) or self.is_due(between_commands=check.between_commands)
            if is_needed:
                self._find_submodules()
            # Submodules come first, so that the commits which this repository names in them are there.
            for submodule in list(self.submodules.values()):
                submodule.exchange(check, poll=check.between_commands, is_starting=is_starting)
            if not is_needed:
                break
            findings_before = len(check.findings)
            self._round(check)
            # No command runs yet, so the inner events are our own writes. But a conflict's new branch must come out.
            if is_starting and len(check.findings) == findings_before:
                self._inner_watch.take(poll=False)
            poll = False
            is_starting = False
            if check.between_commands:
                self._retry_while_blocked(check, deadline)
        if check.between_commands:
            for finding in self._blocked_findings():
                self.held.report_once(finding, check)
        self._was_idle = check.is_idle

    def _take_events(self, *, poll: bool) -> bool:
        """Returns whether they call for a round. git takes locks even when it only reads, so those seldom do."""
        on_host = self._host_watch.take(poll=poll)
        inside = self._inner_watch.take(poll=poll)
        if _has_more_than_locks(inside):
            self._inner_changed_at = time.monotonic()
            return True
        if self._blocked and on_host:  # The lock that was in the way may have gone.
            return True
        return _has_more_than_locks(on_host)

    def _retry_while_blocked(self, check: Check, deadline: float) -> None:
        """The person's git usually gives up its lock at once. One that was reported before is not waited for."""
        seconds_left = deadline - time.monotonic()
        if not self._is_newly_blocked() or seconds_left <= 0:
            return
        import tenacity  # It takes longer to import than a commit takes to cross.

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_result(lambda _: self._is_newly_blocked()),
            wait=tenacity.wait_fixed(_LOCK_PAUSE),
            stop=tenacity.stop_after_delay(seconds_left),
            retry_error_callback=lambda _: None,  # The caller reports what is still blocked.
        )
        retrying(self._round, check)

    def _blocked_findings(self) -> list[Finding]:
        message = "cannot reach the host yet ({}). It is kept, and comes out when the cause has gone"
        return [Finding(name, "held", message.format(why)) for name, why in self._blocked.items()]

    def _is_newly_blocked(self) -> bool:
        return not all(self.held.was_reported(finding) for finding in self._blocked_findings())

    def _round(self, check: Check) -> None:
        self._needs_round = False
        self._is_behind = False
        self._waiting_since = None
        self._blocked = {}
        is_quiet = check.between_commands or time.monotonic() - self._inner_changed_at >= _QUIET_SECONDS
        if "HEAD" not in self.host.files.entries():
            return  # The person has removed the repository, and the sandbox is about to lose its mount.
        try:
            self._repair_and_sync(check, is_quiet=is_quiet)
        except (LockedError, DamagedError):  # If a command is at work there, a later round can succeed.
            self._is_behind = check.may_have_run and not check.is_idle
        except GitError as error:
            self._blocked[self.held.git_directory] = str(error)
        finally:
            self._save_base()

    def _save_base(self) -> None:
        content = self._base.encoded()
        if content != self._saved_base:
            # It is not flushed, which would slow each commit. After a power cut an older base, or none, loses nothing.
            (self._folder / "base.new").write_bytes(content)
            (self._folder / "base.new").replace(self._folder / "base.json")
            self._saved_base = content

    def _repair_and_sync(self, check: Check, *, is_quiet: bool) -> None:
        """A new inner repository is empty, and is built by the same repair as a damaged one."""
        try:
            self._require_whole()
            self._sync(check, is_quiet=is_quiet)
        except DamagedError as error:
            # `rm -rf .git` may not have ended, and would take what is put back too.
            if self._saved_base and not is_quiet:
                self._waiting_since = time.monotonic()
                return
            self._repair(str(error), check)
            self._sync(check, is_quiet=True)

    def _require_whole(self) -> None:
        is_whole = skeleton.is_whole(self.inner, borrows=bool(self.borrowed))
        if not is_whole or not self._base.references:
            raise DamagedError("a part of it was deleted")

    def _repair(self, why: str, check: Check) -> None:
        """Without a base, all that the host has goes in again, and nothing that is missing counts as deleted."""
        if self._saved_base:
            message = f"was damaged inside the sandbox ({why}), and its history was brought back from the host"
            check.findings.append(Finding(self.held.git_directory, "restored", message))
        self._base.reset()
        self._settings.forget()
        for checkout in self._checkouts.values():
            checkout.index.forget_base()
        self._checkouts.clear()
        skeleton.make_folders(self.inner)
        if self.host.files.reference("HEAD") == UNBORN:  # The host has only just made it, for a command's clone.
            self._settings.take_hosts_as_base()
        else:
            self.inner.remove("reftable")
            self.inner.write("config", b"")
            self.inner.write("HEAD", f"{UNBORN}\n".encode())
        self._base.references["HEAD"] = UNBORN
        if self.borrowed:
            skeleton.write_alternates(self.inner, self._surroundings.seen_at(self.host.files.path))
        skeleton.make_packed_refs(self.inner)

    def _sync(self, check: Check, *, is_quiet: bool) -> None:
        """Read both sides, send what commands have changed, and bring in what the person has."""
        sends = self._surroundings.sends
        self.host.read_configuration()
        self._find_checkouts(is_quiet=is_quiet)
        self._sync_settings_and_hooks(check, is_quiet=is_quiet)

        checkout_names = ["", *self._base.worktrees]
        inner = _Side(self.inner.references() | heads_of(self.inner, checkout_names), self.inner.stash())
        self._require_whole()  # `rm -rf .git` may have begun during the reading.
        host = self._host_side(self.host.references(checkout_names))
        for checkout in self._checkouts.values():
            checkout.index.quarantine = self._receiver.variables
            checkout.read(sends=sends)

        if sends:
            stash_was_changed = ids_of(inner.stash) != self._base.stash
            self._send(host, inner, check, is_quiet=is_quiet)
            # Sending has kept the host's references up to date, except for the stash's.
            references = self.host.references(checkout_names) if stash_was_changed else host.references
            host = self._host_side(references)
        self._bring_in(host, inner, check, is_quiet=is_quiet)
        if not is_quiet or self._references.has_waiting_deletions:
            self._waiting_since = time.monotonic()

    def _sync_settings_and_hooks(self, check: Check, *, is_quiet: bool) -> None:
        sends = self._surroundings.sends
        for file in ("config", *(join(name, "config.worktree") for name in self._checkouts)):
            self._settings.exchange(file, check, sends=sends, is_quiet=is_quiet)
        attributes = [line for checkout in self._checkouts.values() for line in checkout.attributes]
        self._hooks.exchange(attributes, check, may_hold=sends and is_quiet)

    def _host_side(self, references: References) -> _Side:
        """Read the host's stash to go with its references, and tell the gate of both."""
        stash = self.host.stash(references)
        moved = [name for name, value in self._references.moved.items() if references.get(name) == value]
        self.gate.set_references(references, ids_of(stash), moved)
        return _Side(references, stash)

    def _send(self, host: _Side, inner: _Side, check: Check, *, is_quiet: bool) -> None:
        unshared = [name for name in self.work_trees if name not in self._checkouts]
        moves = self._references.outgoing(host.references, inner.references, unshared)
        stashed = self._stash.added_by_commands(host.stash, inner.stash)
        received = self._receive(moves, stashed)

        postponed: set[str] = set()  # A branch waits for the index of its checkout.
        for checkout in self._checkouts.values():
            checkout.send(received.arrived, self.gate, check)
            if checkout.blocked:
                self._blocked[join(self.held.git_directory, join(checkout.name, "index"))] = checkout.blocked
                postponed |= _checked_out_on_either_side(host, inner, checkout)
        ready = [move for move in moves if move.name not in postponed]
        self._references.send(ready, host.references, received.commits, received.verdict, check)
        unstashed = self._stash.removed_by_commands(inner.stash) if is_quiet else []
        self._stash.send(stashed, unstashed, received.commits, received.verdict, check)
        for checkout in self._checkouts.values():
            if not checkout.blocked:
                checkout.unfinished.send(received.commits, received.verdict, check)

        blocked = self._references.blocked | {STASH: self._stash.blocked, "config": self._settings.blocked}
        self._blocked |= {short_name(name): why for name, why in blocked.items() if why}
        if not self._blocked and not self._references.is_overruling:
            self._receiver.clean_up()
        self._report(moves, received, check, is_quiet=is_quiet)

    def _receive(self, moves: list[Move], stashed: list[Stashed]) -> _Received:
        """Bring the objects of all that is outgoing to the host in one pack, and put its commits to the gate."""
        named = {move.new for move in moves if move.new and is_id(move.new)}
        named.update(ids_of(stashed))
        blobs: set[str] = set()
        for checkout in self._checkouts.values():
            named |= commits_in(checkout.unfinished.outgoing or {})
            blobs |= checkout.outgoing_blobs
        abbreviated = {name for name in named if not is_id(name)}
        wanted = (named - abbreviated) | blobs

        arrived = self._receiver.receive(wanted, self.gate.tips)
        tips = named & arrived
        commits = self.host.resolve(abbreviated, "^{commit}")
        verdict = self.gate.check({*commits.values(), *tips})
        # Most are new commits, and then git need not be asked what they are.
        commits |= {name: name for name in tips if name in verdict.parents}
        commits |= self.host.resolve(tips - commits.keys(), "^{commit}")
        return _Received(arrived, wanted - arrived, commits, verdict)

    def _report(self, moves: list[Move], received: _Received, check: Check, *, is_quiet: bool) -> None:
        for move in moves:
            # A quiet round may be the last, also while a command still runs.
            if is_quiet and holds_work(move.name) and move.new in received.rejected:
                message = f"stays inside, since git on the host refuses its objects ({self._receiver.refusal})"
                self.held.report_once(Finding(short_name(move.name), "held", message), check)
        verdict = received.verdict
        if verdict.reverted_paths:
            self._warn(
                f"has a commit that brings back an earlier version of {name_a_few(verdict.reverted_paths)}", check
            )
        sent_tips = verdict.parents.keys() & self._references.moved.values()
        should_be_signed = self.host.configuration.last("commit.gpgsign") in ("true", "1", "yes", "on")
        if sent_tips and should_be_signed and not self.host.are_signed(sent_tips):
            reason = "since no key enters the sandbox (`ssh_agent` lends one for signing)"
            self._warn(f"is set to sign commits, but those that commands make are unsigned, {reason}", check)

    def _warn(self, message: str, check: Check) -> None:
        self.held.report_once(Finding(self.held.git_directory, "warned", message), check)

    def _bring_in(self, host: _Side, inner: _Side, check: Check, *, is_quiet: bool) -> None:
        indexes_in_sync = all(checkout.index.is_in_sync for checkout in self._checkouts.values())
        if host.references != self._base.references or not indexes_in_sync:
            if "objects" not in self.borrowed:
                copy_missing(self.host.files, self.inner)
            if "lfs/objects" not in self.borrowed:
                copy_missing_lfs(self.host.files, self.inner)

        postponed: set[str] = set()
        for checkout in self._checkouts.values():
            if checkout.bring_in(drops_held=self._references.drops_held_commits, may_repair=is_quiet):
                checkout.unfinished.bring_in()
            else:
                postponed |= _checked_out_on_either_side(host, inner, checkout)
        has_references = self._references.bring_in(host.references, inner.references, postponed, check)
        has_stash = self._stash.bring_in(host.stash, inner.stash)
        if postponed or not has_references or not has_stash:
            if check.is_idle and self.inner.remove_locks():  # No command is left that could own one.
                self._needs_round = True
            self._is_behind = not check.is_idle

    def _find_checkouts(self, *, is_quiet: bool) -> None:
        linked = self._worktrees.exchange(sends=self._surroundings.sends, is_quiet=is_quiet)
        found = {"": self._surroundings.work_tree_of(self.host.files.path), **linked}
        self.work_trees = {name: work_tree for name, work_tree in found.items() if work_tree}
        shared = {
            name: work_tree
            for name, work_tree in self.work_trees.items()
            if self._surroundings.shares(work_tree) and os.path.isdir(work_tree)
        }
        for name in self._checkouts.keys() - shared.keys():
            del self._checkouts[name]
        for name, work_tree in shared.items():
            if name not in self._checkouts:
                self._checkouts[name] = self._open_checkout(name, work_tree)
            self._checkouts[name].work_tree = work_tree

    def _open_checkout(self, name: str, work_tree: str) -> Checkout:
        folder = self._folder / f"index-{_folder_name(name)}"
        checkout = Checkout(name, work_tree, self.host, self.inner, folder, self._base, self.held, self._surroundings)
        # A new checkout must not inherit the base of an earlier one with the same name.
        if self._base.references.get(join(name, "HEAD")) == UNBORN:
            checkout.index.forget_base()
        return checkout

    def _find_submodules(self) -> None:
        if self.inner.prefix.count("modules/") >= _MAX_SUBMODULE_DEPTH:
            return
        checkouts = checkouts_of(self.host)
        names = self.host.files.submodules(checkouts)
        if self._surroundings.sends:
            for name in self.inner.submodules(checkouts):
                is_new = name not in names and name not in self.submodules
                if is_new and len(names) < _MAX_SUBMODULES and self._add_submodule_on_host(name):
                    names.append(name)
        for name in self.submodules.keys() - set(names):  # The person has removed these.
            self.submodules.pop(name).close()
            self.inner.remove(name)
        for name in names[:_MAX_SUBMODULES]:
            if name not in self.submodules:
                self.inner.make_folder(name)
                host = self.host.files.below(name)
                inner = self.inner.below(name)
                program = self.host.program
                self.submodules[name] = Exchange(
                    program, host, inner, self._notes, self._held_changes, self._surroundings
                )

    def _add_submodule_on_host(self, name: str) -> bool:
        is_safe_place = partial(self._surroundings.is_safe_place, f"{self.host.files.path}/{name}")
        if not add_submodule(self.host.files, self.inner, name, is_safe_place):
            return False
        self._surroundings.return_borrowed(self.inner.below(name))
        return True

    def _is_safe_place(self, setting: Setting, value: str) -> bool:
        return self._surroundings.is_safe_place(self.host.files.path, setting, value)

    def _submodule_has(self, path: str, commit: str) -> bool:
        places = {f"{work_tree}/{path}" for work_tree in self.work_trees.values()}
        at_path = (each for each in self.submodules.values() if each.work_trees.get("") in places)
        return any(submodule.gate.contains(commit) for submodule in at_path)

    def close(self) -> None:
        for each in self.family():
            for watch in each.watches:
                watch.close()


def _folder_name(path: str) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:16]


def _has_more_than_locks(events: dict[str, set[str] | None]) -> bool:
    """`events` has the names that changed in each folder, or None where they are not known."""
    return any(names is None or not all(name.endswith(".lock") for name in names) for names in events.values())


def _checked_out_on_either_side(host: _Side, inner: _Side, checkout: Checkout) -> set[str]:
    return checked_out(host.references, checkout.name) | checked_out(inner.references, checkout.name)
