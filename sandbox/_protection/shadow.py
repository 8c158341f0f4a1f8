"""A private copy of a directory that the host obeys, which commands see in its place.

Who wrote a file follows from the side on which it changed. The person's changes flow in, and a command's flow out
if they are harmless. Where both changed a file, the person's version stands and the other is set aside.
"""

import errno
import os
import stat
import time
from collections.abc import Callable
from pathlib import Path

from .._base.errors import FileError
from .._workspace.operations import TEMPORARY_PREFIX, join
from .._workspace.resolver import Root
from .._workspace.rules import PathRules
from .copies import Copy, put, read_copy
from .judge import Judge
from .look import Finding, Look
from .mirror import carry, plain
from .originals import PROTECTED, Originals
from .session import remove
from .set_aside import Held, Shelf
from .tracker import Tracker, Version

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_IN_THE_WAY = {errno.ENOENT, errno.EEXIST, errno.EBUSY, errno.ENOTEMPTY, errno.ENOTDIR, errno.EISDIR, errno.ELOOP}
_IN_THE_WAY |= {errno.EACCES, errno.ENXIO, errno.ENAMETOOLONG, *_NO_ROOM}
WAITS = PROTECTED + ", so {} waits for review. Until then only this sandbox's commands see it"
_ROUNDS, _WAITING_SECONDS = 4, 1.0


class Shadow:
    is_git = False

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
        self._base: dict[str, Version | None] = {}  # what both sides last had
        self._pending: set[str] = set()
        self._told: dict[str, Version | None] = {}  # what has been held back and set aside
        self.is_waiting = False  # something is neither adopted nor told of
        self._waiting_since = 0.0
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
        return self._rules.is_hidden(join(self.path, path), False)

    def _skips_on_the_host(self, path: str) -> bool:
        return self._skips(path)

    @property
    def is_overdue(self) -> bool:
        """What waits for a command's end is set aside before that, in case the owner is killed."""
        return self.is_waiting and time.monotonic() - self._waiting_since > _WAITING_SECONDS

    @property
    def is_wrecked(self) -> bool:
        return False

    def read(self, *, poll: bool) -> bool:
        changed = self.host.refresh(poll=poll) | self.private.refresh(poll=poll)
        if any(path not in self.host.versions or path not in self.private.versions for path in changed):
            # A reference that has gone may have been packed a moment before.
            changed |= self.host.refresh(poll=False) | self.private.refresh(poll=False)
        self._pending |= changed
        return bool(changed)

    def reconcile(self, look: Look) -> None:
        self.has_adopted = False
        for _ in range(_ROUNDS):
            self.is_locked_out = False
            self._begin_round()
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

    def _begin_round(self) -> None:
        self._judge.forget_indexes()

    def _order(self, path: str) -> tuple[int, int, str]:
        """Objects before what names them, and what is written before what is removed."""
        if path.endswith(".lock"):
            return (2 if path in self.host.versions else -1), 0, path
        if (path in self.host.versions and path in self.private.versions) or self._base.get(path) is None:
            return 0, "objects/" not in path, path
        return 1, -path.count("/"), path

    def _settle(self, path: str, look: Look) -> bool:
        """Returns whether the two sides now agree."""
        theirs, ours = plain(self.host.versions.get(path)), plain(self.private.versions.get(path))
        if self._skips(path):
            return True
        base = self._base.get(path)
        if theirs == ours:
            self._base[path] = ours
            return True
        if theirs == base or (ours != base and self._ours_prevails(path, theirs)):
            return self._adopt(path, look)
        if ours != base and ours and not ours.is_directory and self._told.get(path) != self.private.versions.get(path):
            self._give_way(path, look)
        self._flow_in(path)
        return True

    def _ours_prevails(self, path: str, theirs: Version | None) -> bool:
        """Both sides have changed it, but the host's change says nothing, as when it packs a reference."""
        return theirs is None and not self._is_protected(path, self.private.versions[path].mode)

    def _give_way(self, path: str, look: Look) -> None:
        message = "was changed by the person and by a command at the same time, and the person's version stands"
        self._hold(path, read_copy(self.private.root, path), "conflict", message, look)

    def _read(self, side: Tracker, path: str) -> Copy | None:
        return read_copy(side.root, path)

    def _flow_in(self, path: str) -> Copy | None:
        copy = self._read(self.host, path)
        if copy and not (copy.is_directory or stat.S_ISREG(copy.mode) or stat.S_ISLNK(copy.mode)):
            copy = None
        self._carried(path, copy, carry(self.host, self.private, path, copy, lock=self.is_git))
        return copy

    def _carried(self, path: str, copy: Copy | None, version: Version | None) -> None:
        self._base[path] = version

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
        is_new = not (now and now.is_directory) and self._told.get(path, ...) != self.private.versions.get(path)
        if admitted != now and is_new and (look.is_boundary or self.is_overdue):
            self._hold_for_review(path, now, admitted, look)
        return admitted == now

    def _hold_for_review(self, path: str, now: Copy | None, admitted: Copy | None, look: Look) -> None:
        self._hold(path, now, "held", WAITS.format("its removal" if now is None else "the change"), look)

    def _blocked(self, path: str, cause: int | None, look: Look) -> None:
        self.is_locked_out |= cause in (errno.EEXIST, errno.EBUSY)
        if cause in _NO_ROOM and look.is_boundary and self._told.get(path) != self.private.versions.get(path):
            self._hold(path, read_copy(self.private.root, path), "held", "waits for room on the disk", look)
        self.host.again(path)
        self.private.again(path)

    def abandon(self, look: Look) -> None:
        """Set aside what has not reached the host, and never will."""
        for path in self._pending:
            ours = self.private.versions.get(path)
            is_news = ours and not ours.is_directory and ours != self._base.get(path) and ours != self._told.get(path)
            if is_news and self._is_worth_a_word(path):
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

    def _is_worth_a_word(self, path: str) -> bool:
        return True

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
