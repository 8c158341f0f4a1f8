"""Keeps a directory's hidden files out of an overlay of it, also those that the person makes later.

A hidden file is deleted from the view, which leaves the host's as it is. The view's record names each, so that a diff
does not take the deletion for a command's. What a command makes under such a name lies in the view, and is its own.
"""

import os
import stat
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from .._trees.index import PathIndex
from .._trees.read import status_at
from .._trees.watch import deliver_events
from .._workspace.operations import remove_tree
from .._workspace.paths import ancestors
from .._workspace.resolver import Root
from .._workspace.rules import PathRules
from . import overlay


class HiddenFiles:
    def __init__(
        self, source: Root, view: Root, upper: Path, rules: PathRules, record: Callable[[list[str]], None]
    ) -> None:
        """`upper` holds the overlay's changes. `record` is given the paths before they are deleted."""
        self._view, self._upper, self._record = view, upper, record
        self._tree = PathIndex(source, rules, "", depth=None, use_kernel=True)
        self._lock = threading.Lock()

    def may_have_news(self, *, poll: bool) -> bool:
        """It never blocks. With `poll`, directories of which the kernel tells nothing count too."""
        if not deliver_events():
            return True
        watch = self._tree.watch
        # `hide` takes the news before it acts, so a call that is under way counts.
        return watch.has_changes or self._lock.locked() or bool(self._tree.touched) or (poll and watch.polls)

    def hide(self) -> None:
        """Delete from the view each hidden path that has appeared on the host since the last call."""
        with self._lock, closing(Root(self._upper)) as upper:
            self._tree.update()
            appeared = self._tree.touched & self._tree.hidden
            showing = sorted(path for path in appeared if _shows_through(upper, path))
            if showing:
                self._record(showing)
            for path in showing:
                self._delete(upper, path)
            self._tree.touched.clear()

    def _delete(self, upper: Root, path: str) -> None:
        own = status_at(upper, path)
        if own and stat.S_ISDIR(own.st_mode):
            # A command has made a directory of this name, which would be merged with the host's.
            overlay.make_opaque(upper, path)
            return
        with self._view.locate_listed(path) as location:
            if location.status() is None:
                # The overlay remembers that the name was missing, but may forget that at any time.
                self._view.make_parents(location)
                os.mknod(location.name, stat.S_IFREG | 0o600, dir_fd=location.parent)
            remove_tree(location, unlock=True)
        # The overlay records no deletion in a directory that it takes for the view's alone.
        with upper.locate_listed(path) as location, suppress(FileExistsError):
            overlay.make_whiteout(location)

    def close(self) -> None:
        with self._lock:
            self._tree.watch.close()


def _shows_through(upper: Root, path: str) -> bool:
    """Whether the host's entry can be seen, because the view has neither replaced it nor a directory above it."""
    for each in (*ancestors(path), path):
        status = status_at(upper, each)
        if status is None:
            return True
        if not stat.S_ISDIR(status.st_mode) or overlay.is_opaque(upper, each):
            return False
    return True
