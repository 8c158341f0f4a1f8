"""What the last checkpoint found in each directory, for as long as the kernel reports no change there."""

import os
import stat
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from .._protection.watch import Watch
from .._workspace.operations import ancestors, join
from .._workspace.resolver import LIST, Root, opened


@dataclass(slots=True)
class Visit:
    key: object  # differs if the same entries could be judged differently
    effects: list[tuple[Callable[..., None], tuple[Any, ...]]] = field(default_factory=list)  # on the scanner


class Recall:
    def __init__(self, root: Root) -> None:
        self._root, self._watch = root, Watch(root, content=True, use_kernel=True)
        self._visits: dict[str, Visit] = {}
        self._distrusted: set[str] = set()
        self._changed: set[str] = set()  # with the directories above
        self.checkpoint: str | None = None  # which keeps what they name in the store

    def begin(self, *, afresh: bool) -> None:
        changes, self.checkpoint = self._watch.take(), None
        self._changed = {each for path in (*changes, *self._distrusted) for each in ("", path, *ancestors(path))}
        self._distrusted.clear()
        if afresh or any(names is None or self._may_hold_links(path, names) for path, names in changes.items()):
            self._changed.update(self._visits)

    def _may_hold_links(self, directory: str, names: set[str]) -> bool:
        """A write through a hard link is reported under that name alone, and not under the file's others."""
        for name in names:
            with suppress(OSError):  # only a hint, so it may follow links
                status = os.stat(join(directory, name) or ".", dir_fd=self._root.fd, follow_symlinks=False)
                if status.st_nlink > 1 or stat.S_ISDIR(status.st_mode):
                    return True
        return False

    def known(self, path: str, key: object) -> Visit | None:
        visit = self._visits.get(path)
        return visit if visit and visit.key == key and path not in self._changed else None

    def watch(self, parent: int, name: str, path: str, visit: Visit) -> None:
        """Before the directory is read."""
        self._visits[path] = visit
        try:
            with opened(name, LIST, parent) as fd:
                self._watch.add(fd, os.fstat(fd), path)
        except OSError:
            self.distrust(path)

    def distrust(self, path: str) -> None:
        self._distrusted.add(path)

    def keep_only(self, paths: set[str]) -> None:
        for path in self._visits.keys() - paths:
            del self._visits[path]
            self._watch.forget(path)

    def close(self) -> None:
        self._watch.close()
