"""Merging a file by line when both the person and a command have changed it.

A merge needs the version that both started from, its base. An overlay does not keep that, since the person writes the
very file that lies under it. For most files git has it: the index names a blob. So only the others are saved, soon
after the view is opened. Once a change has been applied, the view's version of that file is the next base.
"""

import stat
import tempfile
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path

from .._git.index import IndexEntry
from .._git.program import Git, GitError, find_git
from .._trees.entry import Entry
from .._trees.patch import MAX_TEXT_BYTES
from .._trees.read import load, status_at
from .._trees.store import NamedRoot, Store
from .._workspace.rules import PathRules, is_inside_git
from .baseline import matches
from .ignoring import HostIgnores
from .view import View

_KIND = "bases"
# Past these, a file that both sides have changed is a conflict.
_MAX_SAVED_FILES = 10_000
_MAX_SAVED_BYTES = 64 << 20


class Merger:
    def __init__(self, view: View, store: Store) -> None:
        """It saves the bases if that has not been done. The caller commits."""
        self._view = view
        self._store = store
        self._root = store.find(_KIND, "") or self._save_bases()

    @cached_property
    def _ignores(self) -> HostIgnores:
        return HostIgnores(self._view.source, PathRules(self._view.filesystem))

    @cached_property
    def _saved(self) -> dict[str, Entry]:
        return self._store.entries(self._root.tree)

    @cached_property
    def _blobs(self) -> dict[str, tuple[str, int]]:
        """The object id and git's mode of each file in the index."""
        blobs: dict[str, tuple[str, int]] = self._store.get_json(self._root.record["blobs"])
        return blobs

    @cached_property
    def _git(self) -> Git | None:
        program = find_git([self._view.source.path])
        checkout = self._ignores.checkout
        # Merging reads no repository, so any directory that is none will do.
        directory = checkout.git_directory if checkout else str(self._view.folder)
        return Git(program, directory) if program else None

    def _save_bases(self) -> NamedRoot:
        index = {entry.path: entry for entry in self._index_at_the_opening()}
        saved: dict[str, Entry] = {}
        room = _MAX_SAVED_BYTES
        for path, entry in self._files_that_git_lacks(index):
            room -= entry.size
            if room < 0 or len(saved) == _MAX_SAVED_FILES:
                break
            self._store.put_content(entry)
            saved[path] = entry
        blobs = self._store.put_json({path: (entry.id.hex(), entry.mode) for path, entry in index.items()})
        root = NamedRoot(_KIND, "", {"blobs": blobs}, self._store.put_entries(saved), [blobs])
        self._store.add(root)
        return root

    def _index_at_the_opening(self) -> Iterator[IndexEntry]:
        """What the person has written and staged since then is no base. A merge from it would undo their change."""
        if self._ignores.checkout and self._view.record.is_checkout:
            for entry in self._ignores.checkout.index_entries():
                is_from_before = 0 < entry.changed <= self._view.record.opened
                if entry.stage == 0 and stat.S_ISREG(entry.mode) and is_from_before:
                    yield entry

    def _files_that_git_lacks(self, index: Mapping[str, IndexEntry]) -> Iterator[tuple[str, Entry]]:
        """The text files that were untracked or modified at the opening, and are still as they were then."""
        view = self._view
        if not view.record.is_checkout:  # A fork is never applied.
            return
        rules = PathRules(view.filesystem)
        for path, (on_host, _) in view.baseline().items():
            view.stop_if_abandoned()
            if not on_host or not stat.S_ISREG(on_host[0]) or is_inside_git(path):
                continue
            _, _, size, modified = on_host[:4]
            staged = index.get(path)
            if size > MAX_TEXT_BYTES or (staged and (staged.size, staged.modified) == (size, modified)):
                continue
            if staged is None and (self._ignores.leaves_out(path, False) or rules.is_hidden(path, False)):
                continue
            entry = load(view.source, path)
            # The stamp is checked after the reading, so that a write in between is noticed.
            if entry and _is_text(entry.text) and matches(on_host, status_at(view.source, path)):
                yield path, entry

    def base(self, path: str, on_host: Entry | None, in_view: Entry | None) -> Entry | None:
        """The file that both sides started from, with its content in the store. None if that is unknown."""
        if path in self._saved:
            return self._saved[path]
        files = [side for side in (in_view, on_host) if side and side.is_file]
        if path not in self._blobs or self._git is None or not files:
            return None
        blob, git_mode = self._blobs[path]
        try:
            if int(self._git.read("cat-file", "-s", blob)) > MAX_TEXT_BYTES:
                return None
            content = self._git.read("cat-file", "blob", blob)
        except GitError:  # It was only staged, and has been pruned since.
            return None
        # git stores line feeds for a file that it checks out with carriage returns.
        if b"\r" not in content and all(b"\r\n" in (self.text(side) or b"") for side in files):
            content = content.replace(b"\n", b"\r\n")
        # git knows only whether a file is executable. In doubt, a mode counts as changed by the person.
        modes = [side.mode for side in files if _is_executable(side.mode) == _is_executable(git_mode)]
        # If a command has changed that, the base gets git's own mode, so a further change of the person's conflicts.
        entry = Entry.of(in_view.mode if in_view and in_view.mode in modes else git_mode, content)
        self._store.put_content(entry)
        return entry

    def merge(self, base: Entry, on_host: Entry, in_view: Entry) -> Entry | None:
        """Both sides' changes in one file, with its content in the store. None if they conflict."""
        texts = [self.text(side) for side in (on_host, base, in_view)]
        modes_conflict = len({base.mode, on_host.mode, in_view.mode}) == 3
        if self._git is None or None in texts or modes_conflict:
            return None
        with tempfile.TemporaryDirectory(dir=self._view.folder) as folder:
            files = [Path(folder, name) for name in ("host", "base", "view")]
            for file, text in zip(files, texts, strict=True):
                file.write_bytes(text or b"")
            try:
                content = self._git.read("merge-file", "--stdout", "--quiet", *map(str, files))
            except GitError:
                return None
        mode = on_host.mode if in_view.mode == base.mode else in_view.mode
        merged = Entry.of(mode, content)
        self._store.put_content(merged)
        return merged

    def text(self, entry: Entry) -> bytes | None:
        """The content of a file that can be merged."""
        if not entry.is_file or entry.unsaved or entry.size > MAX_TEXT_BYTES:
            return None
        text = self._store.load(entry).text if entry.content is None else entry.text
        return text if _is_text(text) else None

    def set_bases(self, bases: Mapping[str, Entry | None]) -> None:
        """Their content is in the store, whose transaction has been committed. None is for no base."""
        for path, entry in bases.items():
            self._blobs.pop(path, None)
            self._saved.pop(path, None)
            if entry and entry.is_file:
                self._saved[path] = entry
        with self._store.transaction():
            blobs = self._store.put_json(self._blobs)
            self._root = NamedRoot(_KIND, "", {"blobs": blobs}, self._store.put_entries(self._saved), [blobs])
            self._store.add(self._root)


def _is_executable(mode: int) -> bool:
    return bool(mode & stat.S_IXUSR)


def _is_text(content: bytes | None) -> bool:
    return content is not None and b"\0" not in content
