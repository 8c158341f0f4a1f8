"""A private copy of a directory that the host obeys, which commands see in its place.

Who wrote a file follows from the side on which it changed. The person's changes flow in, and a command's flow out
if they are harmless. Where both changed a file, the person's version stands and the other is set aside.
"""

import errno
import os
import stat
import time
from pathlib import Path

from .._base.errors import FileError
from .._trees.entry import Entry
from .._trees.read import load, unless_absent
from .._trees.tracker import Tracker
from .._trees.write import write_path
from .._workspace.operations import TEMPORARY_PREFIX
from .._workspace.paths import is_below, join
from .._workspace.resolver import Root
from .._workspace.rules import PathRules
from .judge import Judge
from .look import WAITS, Finding, Look
from .mirror import carry, plain
from .originals import Originals
from .pending import Pending
from .session import remove

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_IN_THE_WAY = {errno.ENOENT, errno.EEXIST, errno.EBUSY, errno.ENOTEMPTY, errno.ENOTDIR, errno.EISDIR, errno.ELOOP}
_IN_THE_WAY |= {errno.EACCES, errno.ENXIO, errno.ENAMETOOLONG, *_NO_ROOM}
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
        pending: Pending,
    ) -> None:
        """`mounted` are the paths in it that have mounts of their own, and whether each is a directory."""
        self.path, self.directory = path, directory
        self._top, self._mounted = root.path, mounted
        self._rules, self._judge, self._originals, self._held = rules, judge, originals, pending
        self._base: dict[str, Entry | None] = {}  # what both sides last had
        self._pending: set[str] = set()
        self._told: dict[str, Entry | None] = {}  # what has been held back and set aside
        self.is_waiting = False  # something is neither adopted nor told of
        self._waiting_since = 0.0
        self.has_adopted = False  # the last time
        self.host = Tracker(root.below(path), self._skips, use_kernel=True)
        try:
            os.chmod(directory, stat.S_IMODE(os.fstat(self.host.root.fd).st_mode) | 0o700)
            self.private = Tracker(Root(directory), self._skips, use_kernel=True)
        except BaseException:
            self.host.root.close()
            raise
        self.host.follow("")
        self.private.follow("")

    def fill(self) -> None:
        """With the host's files, and with what waits for review. It may already hold what commands saw there."""
        self.read(poll=True)
        self._base = {path: plain(self.host.entries.get(path)) for path in self.private.entries}
        # The host's files come in first, and must not pass for saves that replace what waits.
        names = [name for name in self._held.entries if name.startswith(f"{self.path}/")]
        waiting = {name: self._held.entries.pop(name) for name in names}
        self._reconcile(Look(is_boundary=False))
        self._held.entries |= waiting
        for name, held in waiting.items():
            if not self._skips(path := name[len(self.path) + 1 :]):
                self._show(path, held.read())
        for path, is_directory in self._mounted.items():
            if load(self.private.root, path) is None:
                write_path(
                    self.private.root, path, Entry.of(stat.S_IFDIR | 0o755 if is_directory else stat.S_IFREG | 0o644)
                )

    def _show(self, path: str, copy: Entry | None) -> None:
        with unless_absent():
            if load(self.private.root, path) != copy:
                carry(self.host, self.private, path, None)
                if copy:
                    write_path(self.private.root, path, copy)
            self._told[path] = copy
            self._pending.add(path)

    def reset(self, name: str) -> None:
        """Commands see the host's version again. `name` is from the root."""
        if is_below(name, self.path):
            path = name[len(self.path) + 1 :]
            self._base[path] = plain(self.private.entries.get(path))
            self._pending.add(path)

    def _skips(self, path: str) -> bool:
        if path in self._mounted or path.rpartition("/")[2].startswith(TEMPORARY_PREFIX):
            return True
        return self._rules.is_hidden(join(self.path, path), False)

    @property
    def is_overdue(self) -> bool:
        """What waits for a command's end is set aside before that, in case the owner is killed."""
        return self.is_waiting and time.monotonic() - self._waiting_since > _WAITING_SECONDS

    def read(self, *, poll: bool) -> bool:
        changed = self.host.refresh(poll=poll) | self.private.refresh(poll=poll)
        self._pending |= changed
        return bool(changed)

    def reconcile(self, look: Look) -> None:
        self.has_adopted = False
        self._reconcile(look)

    def _reconcile(self, look: Look) -> None:
        for _ in range(_ROUNDS):
            self._judge.forget_indexes()
            for path in sorted(self._pending, key=self._order):
                try:
                    if self._settle(path, look):
                        self._pending.discard(path)
                        self._told.pop(path, None)
                        self._held.settle(join(self.path, path))
                except (OSError, FileError) as error:
                    if error.errno not in _IN_THE_WAY:
                        raise
                    self._blocked(path, error.errno, look)
            if not self.read(poll=False):
                break
        if not self.is_waiting or self.is_overdue:
            self._waiting_since = time.monotonic()
        self.is_waiting = any(self._told.get(path, ...) != self.private.entries.get(path) for path in self._pending)

    def _order(self, path: str) -> tuple[int, int, str]:
        """What is written comes before what is removed, and a folder is removed after what it holds."""
        if (path in self.host.entries and path in self.private.entries) or self._base.get(path) is None:
            return 0, 0, path
        return 1, -path.count("/"), path

    def _settle(self, path: str, look: Look) -> bool:
        """Returns whether the two sides now agree."""
        theirs, ours = plain(self.host.entries.get(path)), plain(self.private.entries.get(path))
        if self._skips(path):
            return True
        base = self._base.get(path)
        if theirs == ours:
            self._base[path] = ours
            return True
        if theirs == base or (ours != base and theirs is None and not self._is_protected(path, ours and ours.mode)):
            return self._adopt(path, look)
        if ours != base and ours and not ours.is_directory and self._told.get(path) != self.private.entries.get(path):
            message = "was changed by the person and by a command at the same time, and the person's version stands"
            self._hold(path, load(self.private.root, path), message, look)
        self._held.leave(join(self.path, path))
        self._flow_in(path)
        return True

    def _flow_in(self, path: str) -> None:
        copy = load(self.host.root, path)
        self._base[path] = carry(self.host, self.private, path, copy if copy and _is_ordinary(copy) else None)

    def _adopt(self, path: str, look: Look) -> bool:
        now, name = load(self.private.root, path), join(self.path, path)
        known = self.host.entries.get(path)
        if not any(each and self._is_protected(path, each.mode) for each in (now, known)):
            if now is None or _is_ordinary(now):
                self._base[path] = carry(self.private, self.host, path, now)
                self.has_adopted = True
            return True
        before = load(self.host.root, path)
        if name in self._originals.changes or before != self._originals.copies.get(name, before):
            return False  # the person's change comes first
        if self._is_empty_folder_of_held_files(path, now, before):
            return False
        admitted = self._judge.admit(self._full(path), before, now)
        if admitted != before and self._judge.would_lose(self._full(path), before):
            self._flow_in(path)
            look.findings.append(
                Finding(name, "kept", "holds work of the person's that git does not have, so it stays")
            )
            return True
        if admitted != before:
            self._originals.give_way(name, admitted, look)
            self._base[path] = carry(self.private, self.host, path, admitted)
            self.has_adopted = True
            self._originals.accept(name, load(self.host.root, path) if admitted and admitted.is_directory else admitted)
            self._originals.tracker.again(name)
        is_new = not (now and now.is_directory) and self._told.get(path, ...) != self.private.entries.get(path)
        if admitted != now and is_new and (look.is_boundary or self.is_overdue):
            self._hold(path, now, WAITS.format("its removal" if now is None else "the change"), look)
        return admitted == now

    def _is_empty_folder_of_held_files(self, path: str, now: Entry | None, before: Entry | None) -> bool:
        """A new protected folder reaches the host with the first file in it that does."""
        if before or not (now and now.is_directory):
            return False
        self._told[path] = self.private.entries.get(path)
        return True

    def _blocked(self, path: str, cause: int | None, look: Look) -> None:
        if cause in _NO_ROOM and look.is_boundary and self._told.get(path) != self.private.entries.get(path):
            self._hold(path, load(self.private.root, path), "waits for room on the disk", look)
        self.host.again(path)
        self.private.again(path)

    def abandon(self, look: Look) -> None:
        """Set aside what has not reached the host, and never will."""
        for path in self._pending:
            ours = self.private.entries.get(path)
            if ours and not ours.is_directory and ours != self._base.get(path) and ours != self._told.get(path):
                message = "could not be written to the host, where it was locked or in use"
                self._hold(path, load(self.private.root, path), message, look)

    def _hold(self, path: str, copy: Entry | None, message: str, look: Look) -> None:
        self._told[path] = self.private.entries.get(path)
        self._held.hold(join(self.path, path), copy, message, look)

    def _is_protected(self, path: str, mode: int | None) -> bool:
        name, mode = join(self.path, path), mode or stat.S_IFREG
        is_protected = self._rules.is_protected(name, stat.S_ISDIR(mode), is_link=stat.S_ISLNK(mode))
        return is_protected and not self._originals.is_sample(name)

    def _full(self, path: str) -> str:
        return f"{self._top}/{self.path}/{path}"

    def close(self) -> None:
        for side in (self.host, self.private):
            side.watch.close()
            side.root.close()
        remove(self.directory)


def _is_ordinary(copy: Entry) -> bool:
    return copy.is_directory or stat.S_ISREG(copy.mode) or stat.S_ISLNK(copy.mode)
