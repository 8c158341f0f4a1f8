"""What a scan found in each directory, and a cache of that for as long as the kernel reports no change there."""

import os
import stat
from contextlib import suppress
from dataclasses import dataclass, field

from .._workspace.paths import ancestors, join
from .._workspace.resolver import LIST, Root, opened
from .entry import Entry
from .watch import Watch


@dataclass(slots=True)
class Visit:
    """All that one directory adds to a scan."""

    path: str
    key: object  # It differs whenever the same entries could be judged differently.
    entry: Entry | None = None  # None if nothing in the directory is covered
    names: int = 0  # how many entries it has
    files: int = 0  # how many of its files are recorded
    ignore_file: str | None = None  # the digest of its .gitignore
    repository: int | None = None  # the inode of its .git directory
    unsaved: list[str] = field(default_factory=list)
    left_out: dict[str, int] = field(default_factory=dict)
    below: list["Visit"] = field(default_factory=list)
    is_reliable: bool = True  # False if it can change without the kernel reporting that


class VisitCache:
    """For an open sandbox that takes one checkpoint after another."""

    def __init__(self, root: Root) -> None:
        self._root = root
        self._watch = Watch(root, content=True, use_kernel=True)
        self._visits: dict[str, Visit] = {}
        self._unreliable: list[str] = []
        self._changed: set[str] = set()  # with the directories above them
        self.checkpoint: str | None = None  # the one that keeps the visits' objects in the store

    def begin(self, *, afresh: bool) -> None:
        """Call it before each scan."""
        self.checkpoint = None
        changes = self._watch.take()
        self._changed = set()
        for path in (*changes, *self._unreliable):
            self._changed.update(("", path, *ancestors(path)))
        if afresh or any(self._may_hold_hard_links(path, names) for path, names in changes.items()):
            self._changed.update(self._visits)

    def _may_hold_hard_links(self, directory: str, names: set[str] | None) -> bool:
        """A write through a hard link is reported under that name alone, and not under the file's others."""
        if names is None:
            return True
        for name in names:
            with suppress(OSError):  # This is only a hint, so it may follow links.
                status = os.stat(join(directory, name) or ".", dir_fd=self._root.fd, follow_symlinks=False)
                if status.st_nlink > 1 or stat.S_ISDIR(status.st_mode):
                    return True
        return False

    def unchanged(self, path: str, key: object) -> Visit | None:
        visit = self._visits.get(path)
        if visit and visit.key == key and path not in self._changed:
            return visit
        return None

    def watch(self, parent: int, name: str, visit: Visit) -> None:
        """Call it before the directory is read, so that no change falls between the two."""
        self._visits[visit.path] = visit
        try:
            with opened(name, LIST, parent) as fd:
                self._watch.add(fd, os.fstat(fd), visit.path)
        except OSError:
            visit.is_reliable = False

    def finish(self, visits: list[Visit]) -> None:
        """Call it after the scan, with all its visits."""
        self._unreliable = [visit.path for visit in visits if not visit.is_reliable]
        for path in self._visits.keys() - {visit.path for visit in visits}:
            del self._visits[path]
            self._watch.forget(path)

    def close(self) -> None:
        self._watch.close()
