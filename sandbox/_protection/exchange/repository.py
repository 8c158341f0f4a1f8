"""The exchange for one repository: the order of its steps, and what makes the inner repository whole.

A round reads references before indexes, and writes indexes before references. That is git's own order, and it means
that neither side ever has a branch that is ahead of its index, which would make its next commit undo the other's.
"""

import hashlib
import os
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Protocol

from ..._git.config import Setting
from ..._git.program import GitError, lines
from ..._trees.watch import Watch
from ..._workspace.paths import join
from ..look import Finding, Look
from ..set_aside import Shelf, some
from .base import Base
from .checkout import Checkout, WorkTrees
from .directory import PACKED_HEADER, SYMBOLIC, DamagedError, GitDirectory, LockedError, References, Stashed
from .gate import Gate, Verdict
from .holding import Holding, short
from .hooks import exchange_hooks
from .host import STASH, HostRepository, heads_of
from .objects import Receiver, copy_missing, copy_missing_lfs
from .references import ReferenceExchange, checked_out, holds_work, is_id
from .settings import SettingsExchange
from .stash import StashExchange, ids_of
from .unfinished import commits_in
from .worktrees import UNBORN, Worktrees, add_submodule

# Where the host's stores are mounted in the inner repository. git-lfs looks for its own beside an alternate.
BORROWED = "borrowed"
ALTERNATES = "objects/info/alternates"
_ALTERNATE = f"../{BORROWED}/objects\n".encode()
_ROUNDS = 4
_STILL_SECONDS = 0.5
_LOCK_SECONDS, _LOCK_PAUSE = 2.0, 0.02  # for a git that is at work on the host, when a command has ended
_MAX_SUBMODULES, _MAX_DEPTH = 2000, 8


class Surroundings(WorkTrees, Protocol):
    @property
    def sends(self) -> bool:
        """False for a private view, whose commits come out only when they are applied."""

    def gate_for(self, host: HostRepository, git_directory: str, work_trees: Callable[[], Iterable[str]]) -> Gate: ...

    def shares(self, work_tree: str) -> bool:
        """Whether commands work in this directory of the host."""

    def seen_at(self, path: str) -> str:
        """Where commands see this path of the host."""

    def work_tree_of(self, git_directory: str) -> str | None: ...

    def is_safe_place(self, git_directory: str, setting: Setting, value: str) -> bool: ...

    def return_borrowed(self, repository: GitDirectory) -> None:
        """Give a clone its own copy of the objects that the repository it came from had only borrowed."""


class Exchange:
    def __init__(
        self,
        program: str,
        host: GitDirectory,
        inner: GitDirectory,
        notes: Path,
        shelf: Shelf,
        surroundings: Surroundings,
    ) -> None:
        """`notes` is a folder for all of one inner repository and its submodules, which commands cannot see."""
        self._program, self._notes, self._shelf, self._surroundings = program, notes, shelf, surroundings
        self.watches = [Watch(side.root, content=True, use_kernel=True) for side in (host, inner)]
        self.host = HostRepository(program, GitDirectory(host.root, host.prefix, self.watches[0]))
        self.inner = GitDirectory(inner.root, inner.prefix, self.watches[1])
        self._folder = notes / hashlib.sha256(os.fsencode(inner.prefix)).hexdigest()[:16]
        self._folder.mkdir(parents=True, exist_ok=True)
        stored = Base.read(self._folder / "base.json")
        self._base = stored or Base()
        self._saved = self._base.encoded() if stored else b""
        self.gate = surroundings.gate_for(self.host, self.host.files.path, lambda: self.work_trees.values())
        self.gate.submodule_has = self._submodule_has
        self.holding = holding = Holding(self.host, shelf, self._base)
        self._receiver = Receiver(self.host, self.inner, self._folder / "quarantine")
        self._references = ReferenceExchange(self.host, self.inner, self._base, self.gate, holding)
        self._stash = StashExchange(self.host, self.inner, self._base, holding)
        self._settings = SettingsExchange(self.host, self.inner, self._base, holding, self._is_safe_place)
        self._worktrees = Worktrees(self.host, self.inner, self._base, surroundings.shares)
        self._checkouts: dict[str, Checkout] = {}
        self.work_trees: dict[str, str] = {}  # of every checkout, also of those that commands cannot see
        self.submodules: dict[str, Exchange] = {}
        self.borrowed: list[str] = []  # the stores that are mounted
        self._is_due = True
        self._is_idle = False
        self._waiting_since: float | None = None  # Something is done once the inner repository has been still.
        self._blocked: dict[str, str] = {}
        self._is_behind = False  # A change of the host's has yet to go in.
        self._changed_at = 0.0
        self._host_stash: list[Stashed] = []

    def family(self) -> Iterator["Exchange"]:
        yield self
        for submodule in self.submodules.values():
            yield from submodule.family()

    @property
    def has_work(self) -> bool:
        """Whether something that may come out has not."""
        return not self._is_idle or any(each._blocked or each._is_due for each in self.family())

    def is_due(self, *, is_boundary: bool) -> bool:
        """Apart from what the watches say."""
        if self._waiting_since is not None and (is_boundary or time.monotonic() - self._waiting_since > _STILL_SECONDS):
            return True
        return self._is_due or self._is_behind

    def again(self) -> None:
        """The person has decided about something that was held, or a file has got or lost its mount."""
        for each in self.family():
            each._is_due |= bool(each._base.held) or any(
                checkout.has_new_mounts or not checkout.index.is_settled for checkout in each._checkouts.values()
            )

    def start(self) -> None:
        """Before a sandbox starts, when no command can be at work in the inner repository."""
        self.borrowed = ["objects", *(["lfs/objects"] if self.host.files.entries("lfs").get("objects") else [])]
        for store in self.borrowed:
            self.inner.make_folder(f"{BORROWED}/{store}")
        self.inner.remove_locks()
        if self._saved and self.inner.entries("objects"):
            self._lend()

    def _lend(self) -> None:
        """git-lfs understands only the absolute path, and only the relative one lasts if the folder is moved."""
        absolute = f"{self._surroundings.seen_at(self.host.files.path)}/{BORROWED}/objects"
        present = self.inner.read(ALTERNATES) or b""
        others = [line for line in os.fsdecode(present).splitlines() if not line.endswith(f"/{BORROWED}/objects")]
        content = _ALTERNATE + lines([absolute, *others] if absolute.isprintable() else others)
        if content != present:
            self.inner.write(ALTERNATES, content)

    def resume(self, look: Look) -> None:
        """As `start`, with the submodules, where nothing crosses."""
        self.start()
        self._find_submodules(look)
        for submodule in self.submodules.values():
            submodule.resume(look)

    def exchange(self, look: Look, *, poll: bool, is_starting: bool = False) -> None:
        if is_starting:
            self.start()
        began, self._is_idle = time.monotonic(), False
        for _ in range(_ROUNDS):
            has_news = self._take_news(poll=poll) or self.is_due(is_boundary=look.is_boundary)
            poll = False
            if has_news:
                self._find_submodules(look)
            for submodule in list(self.submodules.values()):
                submodule.exchange(look, poll=look.is_boundary, is_starting=is_starting)
            if not has_news:
                break
            told = len(look.findings)
            self._round(look)
            # No command runs yet, so the news from inside is of our own writes. A conflict's new branch must come out.
            if is_starting and len(look.findings) == told:
                self.watches[1].take(poll=False)
            is_starting = False
            while look.is_boundary and self._is_newly_blocked() and time.monotonic() - began < _LOCK_SECONDS:
                time.sleep(_LOCK_PAUSE)
                self._round(look)
        if look.is_boundary:
            for finding in self._blockages():
                self.holding.tell(finding, look)
        self._is_idle = look.is_idle

    def _take_news(self, *, poll: bool) -> bool:
        """git takes and gives up locks even when it only reads, which is news only to something that waits for one."""
        sides = [watch.take(poll=poll).values() for watch in self.watches]
        news = [
            any(names is None or not all(name.endswith(".lock") for name in names) for names in side) for side in sides
        ]
        if news[1]:
            self._changed_at = time.monotonic()
        return any(news) or (bool(self._blocked) and bool(sides[0]))

    def _blockages(self) -> list[Finding]:
        message = "cannot reach the host yet ({}). It is kept, and comes out when the cause has gone"
        return [Finding(name, "held", message.format(why)) for name, why in self._blocked.items()]

    def _is_newly_blocked(self) -> bool:
        return not all(map(self.holding.has_told, self._blockages()))

    def _round(self, look: Look) -> None:
        self._is_due, self._is_behind, self._waiting_since, self._blocked = False, False, None, {}
        is_still = look.is_boundary or time.monotonic() - self._changed_at >= _STILL_SECONDS
        if "HEAD" not in self.host.files.entries():
            return  # The person has removed the repository, and the sandbox is about to lose its mount.
        try:
            try:
                self._require_whole()
                self._cross(look, is_still=is_still)
            except DamagedError as error:
                # `rm -rf .git` may not have ended, and would take what is put back too.
                if self._saved and not is_still:
                    self._waiting_since = time.monotonic()
                    return
                self._repair(str(error), look)
                self._cross(look, is_still=True)
        except (LockedError, DamagedError):
            self._is_behind = look.may_have_run and not look.is_idle
        except GitError as error:
            self._blocked[self.holding.name] = str(error)
        finally:
            if (content := self._base.encoded()) != self._saved:
                # It need not be flushed. After a power cut an older base, or none, loses nothing.
                (self._folder / "base.new").write_bytes(content)
                (self._folder / "base.new").replace(self._folder / "base.json")
                self._saved = content

    def _require_whole(self) -> None:
        """git never removes any of these. While they are there, a reference that is missing was deleted on purpose."""
        entries = self.inner.entries()
        self.inner.entries("objects/info")
        head = self.inner.reference("HEAD") or ""
        has_parts = self.inner.entries("refs").get("heads") and entries.get("objects") and "reftable" not in entries
        has_files = entries.get("config") is False and entries.get("packed-refs") is False
        borrows = not self.borrowed or _ALTERNATE in (self.inner.read(ALTERNATES) or b"")
        if not (
            self._base.references and has_parts and has_files and borrows and (is_id(head) or head.startswith(SYMBOLIC))
        ):
            raise DamagedError("a part of it was deleted")

    def _repair(self, why: str, look: Look) -> None:
        """Without a base, all that the host has goes in again, and nothing that is missing counts as deleted."""
        if self._saved:
            message = f"was damaged inside the sandbox ({why}), and its history was brought back from the host"
            look.findings.append(Finding(self.holding.name, "restored", message))
        for name, value in vars(Base(held=self._base.held)).items():
            setattr(self._base, name, value)
        self._settings.forget()
        for checkout in self._checkouts.values():
            checkout.index.forget_base()
        self._checkouts.clear()
        for folder in ("refs/heads", "refs/tags", "objects/pack", "objects/info", "info", "hooks"):
            self.inner.make_folder(folder)
        if self.host.files.reference("HEAD") == UNBORN:  # The host has only just made it, for a command's clone.
            self._settings.start_from_the_hosts()
        else:
            self.inner.remove("reftable")
            self.inner.write("config", b"")
            self.inner.write("HEAD", f"{UNBORN}\n".encode())
        self._base.references["HEAD"] = UNBORN
        if self.borrowed:
            self._lend()
        try:
            self.inner.add({})
        except DamagedError:
            self.inner.write("packed-refs", PACKED_HEADER)

    def _cross(self, look: Look, *, is_still: bool) -> None:
        sends = self._surroundings.sends
        self.host.read_configuration()
        self._find_checkouts(is_still=is_still)
        names = ["", *self._base.worktrees]
        for file in ("config", *(join(name, "config.worktree") for name in self._checkouts)):
            self._settings.exchange(file, look, sends=sends, is_still=is_still)
        attributes = [line for checkout in self._checkouts.values() for line in checkout.attributes]
        parts = self.host.files, self.inner, self._base, self.holding
        exchange_hooks(*parts, attributes, look, holds=sends and is_still)

        inner, inner_stash = self.inner.references() | heads_of(self.inner, names), self.inner.stash()
        self._require_whole()  # `rm -rf .git` may have begun during the reading.
        host = self.host.references(names)
        self._hear(host)
        for checkout in self._checkouts.values():
            checkout.index.quarantine = self._receiver.variables
            checkout.read(sends=sends)
        if sends:
            stash_differs = ids_of(inner_stash) != self._base.stash
            self._send(host, inner, inner_stash, look, is_still=is_still)
            if stash_differs:  # `host` has been kept up to date, but for the stash.
                host = self.host.references(names)
            self._hear(host)
        self._bring_in(host, inner, inner_stash, look, is_still=is_still)
        if not is_still or self._references.is_waiting:
            self._waiting_since = time.monotonic()

    def _hear(self, host: References) -> None:
        self._host_stash = self.host.stash(host)
        moved = [name for name, value in self._references.moved.items() if host.get(name) == value]
        self.gate.hear(host, ids_of(self._host_stash), moved)

    def _send(
        self, host: References, inner: References, inner_stash: list[Stashed], look: Look, *, is_still: bool
    ) -> None:
        foreign = [name for name in self.work_trees if name not in self._checkouts]
        moves = self._references.outgoing(host, inner, foreign)
        stashed = self._stash.added(self._host_stash, inner_stash)
        checkouts = self._checkouts.values()
        named = {move.new for move in moves if move.new and is_id(move.new)} | set(ids_of(stashed))
        named |= {name for checkout in checkouts for name in commits_in(checkout.unfinished.outgoing or {})}
        wanted = {name for name in named if is_id(name)}.union(*(checkout.blobs for checkout in checkouts))
        arrived = self._receiver.receive(wanted, self.gate.tips)
        commits = self.host.resolve(named - wanted, "^{commit}")  # These are abbreviated.
        verdict = self.gate.judge({*commits.values(), *(named & arrived)})
        # Most are new commits, and then git need not be asked what they are.
        commits |= {name: name for name in named & arrived if name in verdict.parents}
        commits |= self.host.resolve((named & arrived) - commits.keys(), "^{commit}")

        postponed: set[str] = set()
        for checkout in checkouts:
            checkout.send(arrived, self.gate, look)
            if checkout.blocked:
                self._blocked[join(self.holding.name, join(checkout.name, "index"))] = checkout.blocked
                postponed |= checked_out(host, checkout.name) | checked_out(inner, checkout.name)
        self._references.send([move for move in moves if move.name not in postponed], host, commits, verdict, look)
        self._stash.send(stashed, self._stash.removed(inner_stash) if is_still else [], commits, verdict, look)
        for checkout in checkouts:
            if not checkout.blocked:
                checkout.unfinished.send(commits, verdict, look)

        blocked = self._references.blocked | {STASH: self._stash.blocked, "config": self._settings.blocked}
        self._blocked |= {short(name): why for name, why in blocked.items() if why}
        if not self._blocked and not self._references.is_overruling:
            self._receiver.tidy()
        for move in moves:
            if look.is_boundary and holds_work(move.name) and move.new in wanted - arrived:
                message = f"stays inside, since git on the host refuses its objects ({self._receiver.refusal})"
                self.holding.tell(Finding(short(move.name), "held", message), look)
        self._report(verdict, look)

    def _report(self, verdict: Verdict, look: Look) -> None:
        if verdict.old:
            message = f"has a commit that brings back an earlier version of {some(verdict.old)}"
            self.holding.tell(Finding(self.holding.name, "warned", message), look)
        made = verdict.parents.keys() & self._references.moved.values()
        if made and self.host.configuration.last("commit.gpgsign") in ("true", "1", "yes", "on"):
            message = (
                "is set to sign commits, but those that commands make are unsigned, since no key enters the sandbox"
            )
            self.holding.tell(Finding(self.holding.name, "warned", message), look)

    def _bring_in(
        self, host: References, inner: References, inner_stash: list[Stashed], look: Look, *, is_still: bool
    ) -> None:
        is_news = host != self._base.references or not all(each.index.is_settled for each in self._checkouts.values())
        if is_news and "objects" not in self.borrowed:
            copy_missing(self.host.files, self.inner)
        if is_news and "lfs/objects" not in self.borrowed:
            copy_missing_lfs(self.host.files, self.inner)
        postponed: set[str] = set()
        for checkout in self._checkouts.values():
            if checkout.bring_in(drops_held=self._references.drops_work, may_repair=is_still):
                checkout.unfinished.bring_in()
            else:
                postponed |= checked_out(host, checkout.name) | checked_out(inner, checkout.name)
        has_references = self._references.bring_in(host, inner, postponed, look)
        has_stash = self._stash.bring_in(self._host_stash, inner_stash)
        if postponed or not has_references or not has_stash:
            if look.is_idle and self.inner.remove_locks():  # No command is left that could own one.
                self._is_due = True
            self._is_behind = not look.is_idle

    def _find_checkouts(self, *, is_still: bool) -> None:
        linked = self._worktrees.exchange(sends=self._surroundings.sends, is_still=is_still)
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
                folder = self._folder / f"index-{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}"
                parts = self.host, self.inner, folder, self._base, self.holding, self._surroundings
                self._checkouts[name] = checkout = Checkout(name, work_tree, *parts)
                if self._base.references.get(join(name, "HEAD")) == UNBORN:
                    checkout.index.forget_base()
            self._checkouts[name].work_tree = work_tree

    def _find_submodules(self, look: Look) -> None:
        if self.inner.prefix.count("modules/") >= _MAX_DEPTH:
            return
        checkouts = ["", *(f"worktrees/{name}" for name in self.host.files.folders("worktrees"))]
        names = self.host.files.submodules(checkouts)
        for name in self.inner.submodules(checkouts) if self._surroundings.sends else ():
            if name not in names and name not in self.submodules and len(names) < _MAX_SUBMODULES:
                is_safe = partial(self._surroundings.is_safe_place, f"{self.host.files.path}/{name}")
                if add_submodule(self.host.files, self.inner, name, is_safe):
                    self._surroundings.return_borrowed(self.inner.below(name))
                    names.append(name)
        for name in self.submodules.keys() - set(names):
            self.submodules.pop(name).close()
            self.inner.remove(name)
        for name in names[:_MAX_SUBMODULES]:
            if name not in self.submodules:
                self.inner.make_folder(name)
                sides = self.host.files.below(name), self.inner.below(name)
                self.submodules[name] = Exchange(self._program, *sides, self._notes, self._shelf, self._surroundings)

    def _is_safe_place(self, setting: Setting, value: str) -> bool:
        return self._surroundings.is_safe_place(self.host.files.path, setting, value)

    def _submodule_has(self, path: str, commit: str) -> bool:
        places = {f"{work_tree}/{path}" for work_tree in self.work_trees.values()}
        return any(
            each.work_trees.get("") in places and each.gate.contains(commit) for each in self.submodules.values()
        )

    def close(self) -> None:
        for each in self.family():
            for watch in each.watches:
                watch.close()
