"""Keeps the bases of an overlay's files true while the person goes on editing the host's.

The person's later edit shows through an overlay. If a command then changes that file, the view's version has the
person's lines too. Merged from the old base, they would count as the command's, and come back after the person had
taken them out again. So the edits that both sides have are moved into the base, while the host still has them.

Only content decides. Times would mislead, since an overlay may go on showing a file that the person has replaced.
"""

import os
import stat
from contextlib import closing

from .._git import merge
from .._trees.entry import Entry
from .._trees.patch import MAX_TEXT_BYTES
from .._trees.read import load, status_at
from .._trees.store import opened
from .._trees.walk import entries
from .._workspace.resolver import Root
from .._workspace.rules import is_inside_git
from .baseline import Stamp, matches, stamp
from .merging import Merger
from .view import STORE, View


class Rebaser:
    def __init__(self, view: View) -> None:
        self._view = view
        self._done: dict[str, tuple[Stamp, Stamp]] = {}  # how each file stood on both sides when it was last read

    def update(self) -> None:
        """It blocks. Unless both sides have changed one file, it reads none."""
        due = {path: stamps for path, stamps in self._changed_on_both_sides().items() if self._done.get(path) != stamps}
        if not due:
            return
        with opened(self._view.folder / STORE) as store:
            merger = Merger(self._view, store)
            bases = {path: base for path in due if (base := self._with_common_edits(merger, path))}
            for base in bases.values():
                store.put_content(base)
            store.commit()
            if bases:
                merger.set_bases(bases)
        self._done |= due

    def _changed_on_both_sides(self) -> dict[str, tuple[Stamp, Stamp]]:
        view = self._view
        baseline = view.baseline()

        def is_new(path: str, status: os.stat_result) -> bool:
            """What a command has made, such as a folder of packages, has no base and is not walked."""
            view.stop_if_abandoned()
            return path not in baseline or is_inside_git(path)

        found = {}
        with closing(Root(view.folder / "upper")) as upper:
            for path, in_view in entries(upper, "", is_new):
                if not _may_be_merged(in_view):
                    continue
                on_host = status_at(view.source, path)
                was_on_host, _ = baseline[path]
                if on_host and _may_be_merged(on_host) and not matches(was_on_host, on_host):
                    found[path] = stamp(on_host), stamp(in_view)
        return found

    def _with_common_edits(self, merger: Merger, path: str) -> Entry | None:
        on_host = load(self._view.source, path)
        in_view = load(self._view.root, path)
        base = merger.base(path, on_host, in_view)
        if base is None or on_host is None or in_view is None:
            return None
        base_text, host_text, view_text = map(merger.text, (base, on_host, in_view))
        if base_text is None or host_text is None or view_text is None:
            return None
        common = merge.edits(base_text, host_text) & merge.edits(base_text, view_text)
        text = merge.merged(base_text, common, frozenset())
        return Entry.of(base.mode, text) if common and text is not None else None


def _may_be_merged(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) and status.st_size <= MAX_TEXT_BYTES
