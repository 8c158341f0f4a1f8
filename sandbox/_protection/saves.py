"""Saves that replace a mounted file, as many editors' do.

Only the person can replace it, and the kernel then drops the mount. Until there is a new one, commands can reach the
file too. If it was written once in that gap, that was the person's save. If it was written again, nobody can tell by
whom. So the gap is kept short: a shadow is mounted again from a thread of its own, without waiting for a look, which
may be busy with git.
"""

from collections.abc import Callable, Collection
from functools import partial

from .._trees.watch import Watch
from .._workspace.mounts import Mounter
from .cover import Cover


class Saves:
    def __init__(self, root: str, cover: Cover, watch: Watch, shadowed: Callable[[], Collection[str]]) -> None:
        """`watch` hears of the folders that hold the mounted files. `shadowed` gives those that have a shadow."""
        self._root, self._cover, self._watch, self._shadowed = root, cover, watch, shadowed
        self._ended: dict[str, bool] = {}  # the gaps since the last look, and whether the file was written only once
        self._taken: dict[str, bool] = {}  # those that this look judges by

    def follow_mounts(self) -> None:
        """After mounts have come or gone."""
        self._watch.count_saves_of(self._cover.mounts)

    @property
    def wants_renewal(self) -> bool:
        return bool(self._replaced())

    def _replaced(self) -> list[str]:
        written = (path for path, count in self._watch.saves.copy().items() if count)
        return [path for path in written if path in self._shadowed()]

    def renew(self, mounter: Mounter) -> None:
        """It may be called during a look. What it cannot mount is left to the next one."""
        with self._cover.lock:
            for path in self._replaced():
                mount = self._cover.mounts.get(path)
                if mount is None or mount.shadow is None:  # A look is about to remove the shadow.
                    continue
                if self._cover.renew(path, partial(mounter.mount_over, mount.shadow, f"{self._root}/{path}")):
                    self.end_gap(path)

    def end_gap(self, path: str) -> None:
        """The file has a mount again, or will get none."""
        was_written_once = self._watch.take_saves(path) in (0, 1)
        self._ended[path] = was_written_once and self._ended.get(path, True)

    def take(self) -> list[str]:
        """At a look, before the files are read. Returns those that have had a gap."""
        with self._cover.lock:
            self._taken, self._ended = self._ended, {}
        return list(self._taken)

    def is_undecided(self, path: str) -> bool:
        """Whether it has been replaced since `take`, so that only the next look can judge it."""
        with self._cover.lock:
            return path in self._ended or self._cover.is_replaced(path)

    def was_the_persons(self, path: str) -> bool | None:
        """None if it has had no gap."""
        return self._taken.get(path)
