"""A private copy of a directory that the host obeys, which commands see in its place.

Who wrote a file follows from the side on which it changed. The person's changes flow in, and a command's flow out
if they are harmless. Where both changed a file, the person's version stands and the other is set aside.
"""

import errno
import os
import re
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from .._base.errors import FileError
from .._git import config, index
from .._workspace.operations import TEMPORARY_PREFIX, ancestors, join
from .._workspace.resolver import Root
from .._workspace.rules import PathRules
from .copies import Copy, put, reached, read_copy, unless_absent
from .judge import Judge
from .look import Finding, Look
from .mirror import carry, plain
from .originals import PROTECTED, Originals
from .session import remove
from .set_aside import Held, Shelf
from .tracker import Tracker, Version

SPARE_PREFIX = "sandbox-spare-"
_GITS_OWN_AFFAIR = re.compile(rf".*\.lock|(.*/)?objects/(.*/)?(tmp_|\.tmp-).*|gc\.pid|{SPARE_PREFIX}.*", re.DOTALL)
_NOT_WORTH_A_WORD = re.compile(r"(.*/)?(logs/.*|ORIG_HEAD|FETCH_HEAD|AUTO_MERGE|COMMIT_EDITMSG|info/refs)")
_CONFIGURATION = re.compile(r"((modules|worktrees)/(?!.*/(refs|logs|hooks)/).*/)?config(\.worktree)?")
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_IN_THE_WAY = {errno.ENOENT, errno.EEXIST, errno.EBUSY, errno.ENOTEMPTY, errno.ENOTDIR, errno.EISDIR, errno.ELOOP}
_IN_THE_WAY |= {errno.EACCES, errno.ENXIO, errno.ENAMETOOLONG, *_NO_ROOM}
_INDEX_LOCK = re.compile(r"((modules|worktrees)/.*/)?index\.lock")
_ROUNDS, _WAITING_SECONDS = 4, 1.0


class Shadow:
    def __init__(
        self,
        root: Root,
        path: str,
        directory: Path,
        mounted: dict[str, bool],
        rules: PathRules,
        judge: Judge,
        originals: Originals,
        shelf: Shelf,
        is_in_reach: Callable[[str], bool],
    ) -> None:
        """`mounted` are the paths in it that have mounts of their own, and whether each is a directory."""
        self.path, self.directory = path, directory
        self._top, self._mounted, self._is_in_reach = root.path, mounted, is_in_reach
        self._rules, self._judge, self._originals, self._shelf = rules, judge, originals, shelf
        self.is_git = rules.inside_git(path) == ""
        self._base: dict[str, Version | None] = {}  # what both sides last had
        self._configurations: dict[str, bytes] = {}  # the host's, as the private ones last heard
        self._held_keys: dict[str, object] = {}
        self._pending: set[str] = set()
        self._told: dict[str, Version | None] = {}  # what has been held back and set aside
        self._foreign: set[str] = set()  # the entries of work trees that commands cannot see
        self._indexes: dict[str, Copy] = {}  # as both sides last had them
        self.is_waiting = False  # something is neither adopted nor told of
        self._waiting_since = 0.0
        self._lent_locks: set[str] = set()
        self.is_locked_out = False  # a git was at work on a file, the last time
        self.has_adopted = False  # the last time
        self.host = Tracker(root.below(path), self._skips_on_the_host, use_kernel=True)
        try:
            directory.mkdir()
            status = os.fstat(self.host.root.fd)
            if os.geteuid() == 0:
                os.chown(directory, status.st_uid, status.st_gid)
            os.chmod(directory, stat.S_IMODE(status.st_mode) | 0o700)
            self.private = Tracker(Root(directory), self._skips, use_kernel=True)
        except BaseException:
            self.host.root.close()
            raise
        self.inode = status.st_ino
        self.host.follow("")
        self.private.follow("")

    def fill(self) -> None:
        self.read(poll=True)
        self.reconcile(Look())
        for path, is_directory in self._mounted.items():
            if read_copy(self.private.root, path) is None:
                put(self.private.root, path, Copy(stat.S_IFDIR | 0o755 if is_directory else stat.S_IFREG | 0o644))

    def _skips(self, path: str) -> bool:
        if path in self._mounted or path.rpartition("/")[2].startswith(TEMPORARY_PREFIX):
            return True
        if self.is_git and (_GITS_OWN_AFFAIR.fullmatch(path) or path.removesuffix("/locked") in self._foreign - {path}):
            return not self._rules.is_git_control(join(self.path, path)) or path.endswith(".lock")
        return self._rules.is_hidden(join(self.path, path), False)

    def _skips_on_the_host(self, path: str) -> bool:
        return self._skips(path) and not (self.is_git and _INDEX_LOCK.fullmatch(path))

    @property
    def is_overdue(self) -> bool:
        """What waits for a command's end is set aside before that, in case the owner is killed."""
        return self.is_waiting and time.monotonic() - self._waiting_since > _WAITING_SECONDS

    @property
    def is_wrecked(self) -> bool:
        return self.is_git and "HEAD" in self.host.versions and "HEAD" not in self.private.versions

    def read(self, *, poll: bool) -> bool:
        changed = self.host.refresh(poll=poll) | self.private.refresh(poll=poll)
        if any(path not in self.host.versions or path not in self.private.versions for path in changed):
            # A reference that has gone may have been packed a moment before.
            changed |= self.host.refresh(poll=False) | self.private.refresh(poll=False)
        self._pending |= changed
        return bool(changed)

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

    def reconcile(self, look: Look) -> None:
        self.has_adopted = False
        for _ in range(_ROUNDS):
            self.is_locked_out = False
            self._tell_of_history()
            for path in sorted(self._pending, key=self._order):
                try:
                    if self._settle(path, look):
                        self._pending.discard(path)
                        self._told.pop(path, None)
                except (OSError, FileError) as error:
                    if error.errno not in _IN_THE_WAY:
                        raise
                    self._blocked(path, error.errno, look)
            if not self.read(poll=False) or self.is_wrecked:
                break
        if not self.is_waiting or self.is_overdue:
            self._waiting_since = time.monotonic()
        self.is_waiting = any(self._told.get(path, ...) != self.private.versions.get(path) for path in self._pending)

    def _order(self, path: str) -> tuple[int, int, str]:
        """Objects before what names them, and what is written before what is removed."""
        if path.endswith(".lock"):
            return (2 if path in self.host.versions else -1), 0, path
        if (path in self.host.versions and path in self.private.versions) or self._base.get(path) is None:
            return 0, "objects/" not in path, path
        return 1, -path.count("/"), path

    def _tell_of_history(self) -> None:
        """The person's first, since a commit that they have is not the sandbox's."""
        for side in (self.host, self.private) if self.is_git else ():
            for path in self._pending:
                if plain(side.versions.get(path)) != self._base.get(path) and self._judge.listener(self._full(path)):
                    self._read(side, path)
        self._judge.ledger.write()
        self._judge.forget_indexes()

    def _read(self, side: Tracker, path: str) -> Copy | None:
        copy = read_copy(side.root, path)
        if copy and copy.text and (listener := self._judge.listener(self._full(path))):
            listener(copy.text, by_sandbox=side is self.private)
        return copy

    def _settle(self, path: str, look: Look) -> bool:
        """Returns whether the two sides now agree."""
        theirs, ours = plain(self.host.versions.get(path)), plain(self.private.versions.get(path))
        if self.is_git and _INDEX_LOCK.fullmatch(path):
            self._lend_lock(path, is_held=theirs is not None)
        if self._skips(path):
            return True
        if self._is_configuration(path) and all(each and stat.S_ISREG(each.mode) for each in (theirs, ours)):
            return self._settle_configuration(path, look)
        base = self._base.get(path)
        if theirs == ours:
            self._base[path] = ours
            return True
        if theirs == base or (ours != base and self._ours_prevails(path, theirs)):
            return (self._foreign.isdisjoint(ancestors(f"{path}/")) and self._adopt(path, look)) or self._disown(path)
        if ours != base and ours and not ours.is_directory and self._told.get(path) != self.private.versions.get(path):
            self._give_way(path, look)
        self._flow_in(path)
        return True

    def _lend_lock(self, path: str, *, is_held: bool) -> None:
        """While the person's git holds the index, as it does with an editor open, a command's git is refused too."""
        with reached(self.private.root, path) as location, suppress(FileNotFoundError):
            if is_held and path not in self._lent_locks:
                os.close(location.open(os.O_WRONLY | os.O_CREAT | os.O_EXCL))
                self._lent_locks.add(path)
            elif not is_held and path in self._lent_locks:
                self._lent_locks.discard(path)
                os.unlink(location.name, dir_fd=location.require_parent())

    def _disown(self, path: str) -> bool:
        if is_foreign := not self._foreign.isdisjoint(ancestors(f"{path}/")):
            self._flow_in(path)
        return is_foreign

    def _ours_prevails(self, path: str, theirs: Version | None) -> bool:
        """Both sides have changed it, but the host's change says nothing: a packed reference, a refreshed index."""
        if theirs is None:
            return not self._is_protected(path, self.private.versions[path].mode)
        return self.is_git and self._is_refreshed(self.host, path)

    def _is_refreshed(self, side: Tracker, path: str) -> bool:
        return path.endswith("index") and _entries(read_copy(side.root, path)) == _entries(self._indexes.get(path))

    def _give_way(self, path: str, look: Look) -> None:
        if self.is_git and "refs/heads/" in path and not _NOT_WORTH_A_WORD.fullmatch(path):
            self._keep_branch(path, look)
        elif not (self.is_git and (_NOT_WORTH_A_WORD.fullmatch(path) or self._is_refreshed(self.private, path))):
            message = "was changed by the person and by a command at the same time, and the person's version stands"
            self._hold(path, read_copy(self.private.root, path), "conflict", message, look)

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

    def _flow_in(self, path: str) -> None:
        copy = self._read(self.host, path)
        if copy and not (copy.is_directory or stat.S_ISREG(copy.mode) or stat.S_ISLNK(copy.mode)):
            copy = None
        self._carried(path, copy, carry(self.host, self.private, path, copy, lock=self.is_git))
        if self.is_git and copy and copy.text and re.fullmatch(r"(.*/)?worktrees/[^/]+/gitdir", path):
            work_tree = os.path.normpath(os.path.join(self._full(path), "..", os.fsdecode(copy.text).rstrip("\n")))
            if not self._is_in_reach(work_tree) and os.path.lexists(work_tree):  # git would prune it as missing
                self._foreign.add(entry := path.removesuffix("/gitdir"))
                put(self.private.root, f"{entry}/locked", Copy(stat.S_IFREG | 0o644, b"outside the sandbox\n"))
        elif copy is None and (entry := path.removesuffix("/gitdir")) in self._foreign:
            self._foreign.discard(entry)
            with unless_absent(), reached(self.private.root, f"{entry}/locked") as location:
                os.unlink(location.name, dir_fd=location.require_parent())

    def _carried(self, path: str, copy: Copy | None, version: Version | None) -> None:
        self._base[path] = version
        if copy and self._is_configuration(path):
            self._configurations[path] = copy.content or b""
        elif copy and self.is_git and path.endswith("index"):
            self._indexes[path] = copy

    def _adopt(self, path: str, look: Look) -> bool:
        now, name = self._read(self.private, path), join(self.path, path)
        known = self.host.versions.get(path)
        if not any(each and self._is_protected(path, each.mode) for each in (now, known)):
            if now is None or now.is_directory or stat.S_ISREG(now.mode) or stat.S_ISLNK(now.mode):
                self._judge.ledger.write()
                self._carried(path, now, carry(self.private, self.host, path, now, lock=self.is_git))
                self.has_adopted = True
            return True
        if now is None and self.is_git and not look.is_boundary:
            return False  # it may be the start of `rm -rf .git`
        before = read_copy(self.host.root, path)
        if name in self._originals.changes or before != self._originals.copies.get(name, before):
            return False  # the person's change comes first
        admitted = self._judge.admit(self._full(path), before, now)
        if admitted != before:
            self._originals.give_way(name, admitted, look)
            version = carry(self.private, self.host, path, admitted, lock=self.is_git)
            self._carried(path, admitted, version)
            self.has_adopted = True
            self._originals.accept(
                name, read_copy(self.host.root, path) if admitted and admitted.is_directory else admitted
            )
            self._originals.tracker.again(name)
        if admitted != now and (look.is_boundary or self.is_overdue):
            self._hold_for_review(path, now, admitted, look)
        return admitted == now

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
        return self.private.versions.get(path) == self._base[path] or self._adopt(path, look)

    def _hold_for_review(self, path: str, now: Copy | None, admitted: Copy | None, look: Look) -> None:
        if (now and now.is_directory) or self._told.get(path, ...) == self.private.versions.get(path):
            return
        what = "its removal" if now is None else "the change"
        base = None
        if now and now.text is not None and self._is_configuration(path):
            base = (admitted and admitted.content) or b""
            old, new = (config.by_key(config.parse_leniently(each)) for each in (base, now.text))
            keys = config.changes(old, new)
            what = f"the change to {', '.join(list(keys)[:5])}" if keys else what
            held_before, self._held_keys[path] = self._held_keys.get(path), keys
            if keys and held_before == self._held_keys[path]:
                self._told[path] = self.private.versions.get(path)
                return
        message = f"{PROTECTED}, so {what} waits for review. Until then only this sandbox's commands see it"
        self._hold(path, now, "held", message, look, base)

    def _blocked(self, path: str, cause: int | None, look: Look) -> None:
        self.is_locked_out |= cause in (errno.EEXIST, errno.EBUSY)
        if cause in _NO_ROOM and look.is_boundary and self._told.get(path) != self.private.versions.get(path):
            self._hold(path, read_copy(self.private.root, path), "held", "waits for room on the disk", look)
        self.host.again(path)
        self.private.again(path)
        if look.is_idle and self.is_git and f"{path}.lock" not in self._lent_locks:  # no command is left to own a lock
            with unless_absent(), reached(self.private.root, f"{path}.lock") as location:
                os.unlink(location.name, dir_fd=location.require_parent())

    def abandon(self, look: Look) -> None:
        """Set aside what has not reached the host, and never will."""
        for path in self._pending:
            ours = self.private.versions.get(path)
            is_news = ours and not ours.is_directory and ours != self._base.get(path) and ours != self._told.get(path)
            if is_news and not (self.is_git and _NOT_WORTH_A_WORD.fullmatch(path)):
                message = "could not be written to the host, where it was locked or in use"
                self._hold(path, read_copy(self.private.root, path), "held", message, look)

    def _hold(
        self, path: str, copy: Copy | None, action: str, message: str, look: Look, base: bytes | None = None
    ) -> None:
        self._told[path] = self.private.versions.get(path)
        kept: Held | None = None
        try:
            kept = self._shelf.keep(
                join(self.path, path), copy, f"{'written' if copy else 'removed'} by a command", base
            )
        except OSError as error:
            message += f". No copy could be kept ({error.strerror})"
        look.findings.append(Finding(join(self.path, path), action, message, kept))

    def _is_configuration(self, path: str) -> bool:
        return self.is_git and bool(_CONFIGURATION.fullmatch(path)) and self._is_protected(path, stat.S_IFREG)

    def _is_protected(self, path: str, mode: int) -> bool:
        name = join(self.path, path)
        is_protected = self._rules.is_protected(name, stat.S_ISDIR(mode), is_link=stat.S_ISLNK(mode))
        return is_protected and not self._originals.is_sample(name)

    def _full(self, path: str) -> str:
        return f"{self._top}/{self.path}/{path}"

    def close(self) -> None:
        for side in (self.host, self.private):
            side.watch.close()
            side.root.close()
        remove(self.directory)


def _entries(copy: Copy | None) -> list[index.Entry] | None:
    for hash_size in (20, 32):
        with suppress(ValueError):
            return list(index.entries((copy and copy.text) or b"", hash_size))
    return None
