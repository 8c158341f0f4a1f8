"""The shadow of a git directory: git's locks and history, and a configuration that is merged key by key."""

import os
import re
import stat
from contextlib import suppress
from typing import Any

from .._git import config, index
from .._workspace.operations import ancestors, join
from .copies import Copy, put, read_copy, unless_absent
from .look import Finding, Look
from .mirror import carry, plain
from .shadow import WAITS, Shadow
from .tracker import Tracker, Version

SPARE_PREFIX = "sandbox-spare-"
_GITS_OWN_AFFAIR = re.compile(rf".*\.lock|(.*/)?objects/(.*/)?(tmp_|\.tmp-).*|gc\.pid|{SPARE_PREFIX}.*", re.DOTALL)
_NOT_WORTH_A_WORD = re.compile(r"(.*/)?(logs/.*|ORIG_HEAD|FETCH_HEAD|AUTO_MERGE|COMMIT_EDITMSG|info/refs)")
_CONFIGURATION = re.compile(r"((modules|worktrees)/(?!.*/(refs|logs|hooks)/).*/)?config(\.worktree)?")
_INDEX_LOCK = re.compile(r"((modules|worktrees)/.*/)?index\.lock")


class GitShadow(Shadow):
    is_git = True

    def __init__(self, *arguments: Any) -> None:
        self._configurations: dict[str, bytes] = {}  # the host's, as the private ones last heard
        self._held_keys: dict[str, object] = {}
        self._foreign: set[str] = set()  # the entries of work trees that commands cannot see
        self._indexes: dict[str, Copy] = {}  # as both sides last had them
        self._lent_locks: set[str] = set()
        self._heard: dict[tuple[bool, str], bytes] = {}  # what the history was told in this round, by side and path
        super().__init__(*arguments)

    @property
    def is_wrecked(self) -> bool:
        return "HEAD" in self.host.versions and "HEAD" not in self.private.versions

    def start_over(self) -> None:
        """Make the private side the host's again."""
        self.read(poll=True)
        self._pending = {*self.host.versions, *self.private.versions}
        self._base = {path: plain(self.private.versions.get(path)) for path in self._pending}
        for path in self._pending:
            if self._is_configuration(path):
                self._configurations[path] = (read_copy(self.private.root, path) or Copy(0)).content or b""
        self._foreign.clear()
        self._lent_locks.clear()
        self.reconcile(Look())

    def _skips(self, path: str) -> bool:
        if _GITS_OWN_AFFAIR.fullmatch(path) or path.removesuffix("/locked") in self._foreign - {path}:
            is_control = self._rules.is_git_control(join(self.path, path)) and not path.endswith(".lock")
            return not is_control or super()._skips(path)
        return super()._skips(path)

    def _skips_on_the_host(self, path: str) -> bool:
        return self._skips(path) and not _INDEX_LOCK.fullmatch(path)

    def _is_worth_a_word(self, path: str) -> bool:
        return not _NOT_WORTH_A_WORD.fullmatch(path)

    def _begin_round(self) -> None:
        """The history hears of the person's changes first, since a commit that they have is not the sandbox's."""
        self._heard.clear()
        for side in (self.host, self.private):
            for path in self._pending:
                if plain(side.versions.get(path)) != self._base.get(path) and self._judge.listener(self._full(path)):
                    self._read(side, path)
        self._judge.ledger.write()
        super()._begin_round()

    def _read(self, side: Tracker, path: str) -> Copy | None:
        copy, by_sandbox = super()._read(side, path), side is self.private
        listener = self._judge.listener(self._full(path))
        if listener and copy and copy.text and self._heard.get((by_sandbox, path)) != copy.text:
            listener(copy.text, by_sandbox=by_sandbox)
            self._heard[by_sandbox, path] = copy.text
        return copy

    def _settle(self, path: str, look: Look) -> bool:
        sides = self.host.versions.get(path), self.private.versions.get(path)
        if _INDEX_LOCK.fullmatch(path):
            self._lend_lock(path, is_held=sides[0] is not None)
        is_pair = all(each and stat.S_ISREG(each.mode) for each in sides)
        if is_pair and self._is_configuration(path) and not self._skips(path):
            return self._settle_configuration(path, look)
        return super()._settle(path, look)

    def _lend_lock(self, path: str, *, is_held: bool) -> None:
        """While the person's git holds the index, as it does with an editor open, a command's git is refused too."""
        with self.private.root.reached(path) as location, suppress(FileNotFoundError):
            if is_held and path not in self._lent_locks:
                os.close(location.open(os.O_WRONLY | os.O_CREAT | os.O_EXCL))
                self._lent_locks.add(path)
            elif not is_held and path in self._lent_locks:
                self._lent_locks.discard(path)
                location.unlink()

    def _ours_prevails(self, path: str, theirs: Version | None) -> bool:
        return super()._ours_prevails(path, theirs) or (theirs is not None and self._is_refreshed(self.host, path))

    def _is_refreshed(self, side: Tracker, path: str) -> bool:
        return path.endswith("index") and _entries(read_copy(side.root, path)) == _entries(self._indexes.get(path))

    def _give_way(self, path: str, look: Look) -> None:
        if self._is_worth_a_word(path) and "refs/heads/" in path:
            self._keep_branch(path, look)
        elif self._is_worth_a_word(path) and not self._is_refreshed(self.private, path):
            super()._give_way(path, look)

    def _keep_branch(self, path: str, look: Look) -> None:
        """Both have moved it. What a command committed stays within reach, on a branch of its own."""
        tip = self._read(self.private, path)
        if tip and re.fullmatch(rb"[0-9a-f]{40,64}\n", tip.text or b"") and not self._is_protected(path, tip.mode):
            other = f"{path}-sandbox-{(tip.content or b'')[:7].decode()}"
            self._judge.ledger.write()
            put(self.host.root, other, tip)
            name = other.partition("refs/heads/")[2]
            message = (
                f"was moved by the person at the same time, so the command's commits are now on {name!r}. Merge it"
            )
            look.findings.append(Finding(join(self.path, path), "conflict", message))

    def _flow_in(self, path: str) -> Copy | None:
        copy = super()._flow_in(path)
        if copy and copy.text and re.fullmatch(r"(.*/)?worktrees/[^/]+/gitdir", path):
            work_tree = os.path.normpath(os.path.join(self._full(path), "..", os.fsdecode(copy.text).rstrip("\n")))
            if not self._is_in_reach(work_tree) and os.path.lexists(work_tree):  # git would prune it as missing
                self._foreign.add(entry := path.removesuffix("/gitdir"))
                put(self.private.root, f"{entry}/locked", Copy(stat.S_IFREG | 0o644, b"outside the sandbox\n"))
        elif copy is None and (entry := path.removesuffix("/gitdir")) in self._foreign:
            self._foreign.discard(entry)
            with unless_absent(), self.private.root.reached(f"{entry}/locked") as location:
                location.unlink()
        return copy

    def _adopt(self, path: str, look: Look) -> bool:
        if self._foreign.isdisjoint(ancestors(f"{path}/")):
            return super()._adopt(path, look)
        self._flow_in(path)
        return True

    def _carried(self, path: str, copy: Copy | None, version: Version | None) -> None:
        super()._carried(path, copy, version)
        if copy and self._is_configuration(path):
            self._configurations[path] = copy.content or b""
        elif copy and path.endswith("index"):
            self._indexes[path] = copy

    def _is_configuration(self, path: str) -> bool:
        return bool(_CONFIGURATION.fullmatch(path)) and self._is_protected(path, stat.S_IFREG)

    def _settle_configuration(self, path: str, look: Look) -> bool:
        """Key by key, so that neither side's change undoes the other's."""
        theirs, ours = read_copy(self.host.root, path), read_copy(self.private.root, path)
        if not (theirs and ours) or theirs.text is None:
            return False
        if (base := self._configurations.get(path, b"")) != theirs.text:
            with suppress(ValueError):
                old, new = config.by_key(config.parse(base)), config.by_key(config.parse(theirs.text))
                changes = config.changes(old, new)
                merged = theirs.text if ours.text == base else config.with_values(ours.text or b"", changes)
                theirs = theirs._replace(content=merged)
            carry(self.host, self.private, path, theirs, lock=True)
            host_now = read_copy(self.host.root, path)
            self._configurations[path] = base = (host_now and host_now.text) or b""
        self._base[path] = self.host.versions.get(path)
        return self.private.versions.get(path) == self._base[path] or super()._adopt(path, look)

    def _hold_for_review(self, path: str, now: Copy | None, admitted: Copy | None, look: Look) -> None:
        if now is None or now.text is None or not self._is_configuration(path):
            super()._hold_for_review(path, now, admitted, look)
            return
        base = (admitted and admitted.content) or b""
        keys = config.changes(*(config.by_key(config.parse_leniently(each)) for each in (base, now.text)))
        if keys and self._held_keys.get(path) == keys:
            self._told[path] = self.private.versions.get(path)
        else:
            what = f"the change to {', '.join(list(keys)[:5])}" if keys else "the change"
            self._hold(path, now, "held", WAITS.format(what), look, base)
        self._held_keys[path] = keys

    def _blocked(self, path: str, cause: int | None, look: Look) -> None:
        super()._blocked(path, cause, look)
        if look.is_idle and f"{path}.lock" not in self._lent_locks:  # no command is left to own a lock
            with unless_absent(), self.private.root.reached(f"{path}.lock") as location:
                location.unlink()


def _entries(copy: Copy | None) -> list[index.Entry] | None:
    for hash_size in (20, 32):
        with suppress(ValueError):
            return list(index.entries((copy and copy.text) or b"", hash_size))
    return None
