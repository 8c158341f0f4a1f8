"""Saves that replace a mounted file, as many editors' do.

Only the person can replace such a file, and the kernel then drops the mount. Until there is a new one, commands can
reach the file too. If it was written once in that gap, that was the person's save. If it was written again, nobody can
tell by whom. So the gap is kept short: a shadow is mounted again from a thread of its own, without waiting for a check,
which may be busy with git.
"""

from collections.abc import Callable, Collection
from functools import partial

from .._trees.watch import Watch
from .._workspace.mounts import Mounter
from .mount_table import MountTable


class EditorSaves:
    def __init__(self, root: str, mounts: MountTable, watch: Watch, shadowed: Callable[[], Collection[str]]) -> None:
        """`watch` hears of the folders that hold the mounted files. `shadowed` gives the files that have a shadow."""
        self._root = root
        self._mounts = mounts
        self._watch = watch
        self._shadowed = shadowed
        # Each file that was without its mount for a moment, and whether it was written only once meanwhile.
        self._gaps_for_next_check: dict[str, bool] = {}
        self._gaps_for_this_check: dict[str, bool] = {}

    def follow_mounts(self) -> None:
        """Call this after mounts have come or gone."""
        self._watch.count_saves_of(self._mounts.by_path)

    @property
    def wants_renewal(self) -> bool:
        return bool(self._replaced_files())

    def _replaced_files(self) -> list[str]:
        counts = self._watch.saves.copy()  # Another thread may be adding to it.
        return [path for path, count in counts.items() if count and path in self._shadowed()]

    def renew(self, mounter: Mounter) -> None:
        """This may be called during a check. What it cannot mount is left to the next one."""
        with self._mounts.lock:
            for path in self._replaced_files():
                mount = self._mounts.by_path.get(path)
                if mount is None or mount.shadow is None:  # A check is about to remove the shadow.
                    continue
                mount_over = partial(mounter.mount_over, mount.shadow, f"{self._root}/{path}")
                if self._mounts.renew(path, mount_over):
                    self.end_gap(path)

    def end_gap(self, path: str) -> None:
        """The file has a mount again, or will get none."""
        was_written_once = self._watch.take_saves(path) in (0, 1)
        earlier_gaps_were_too = self._gaps_for_next_check.get(path, True)
        self._gaps_for_next_check[path] = was_written_once and earlier_gaps_were_too

    def take(self) -> list[str]:
        """Call this in a check, before the files are read. Returns those that have had a gap."""
        with self._mounts.lock:
            self._gaps_for_this_check = self._gaps_for_next_check
            self._gaps_for_next_check = {}
        return list(self._gaps_for_this_check)

    def is_undecided(self, path: str) -> bool:
        """Whether it has been replaced since `take`, so that only the next check can judge it."""
        with self._mounts.lock:
            return path in self._gaps_for_next_check or self._mounts.is_replaced(path)

    def was_written_once(self, path: str) -> bool | None:
        """None if it has had no gap."""
        return self._gaps_for_this_check.get(path)
