"""One difference as a `Change`, as lines to read, and as a patch for `git apply`."""

import base64
import hashlib
import os
import re
import stat
import string
import zlib
from collections.abc import Iterable, Iterator
from typing import Literal

from .._base import lines
from .changes import Change, EntryKind, Flag
from .compare import Difference
from .entry import Entry
from .store import Store

MAX_TEXT_BYTES = 8 << 20
MAX_TEXT_LINES = 500_000
MAX_PATCH_BYTES = 512 << 20  # for one file; git refuses a patch of twice this
_KINDS: dict[int, EntryKind] = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "link"}
_GIT_REFUSES = re.compile(r"(?:^|[/\\])(?:\.git|git~1)[. ]*(?:[/\\:]|\Z)", re.IGNORECASE)
_LENGTHS = string.ascii_uppercase + string.ascii_lowercase  # how a binary patch writes 1 to 52 bytes


class Diff:
    def __init__(self, store: Store, difference: Difference, *, hidden: bool, flags: tuple[Flag, ...]) -> None:
        self._store = store
        self._difference = difference
        path, old, new = difference
        self._same = old is not None and new is not None and (old.size, old.digest) == (new.size, new.digest)
        self._binary = False
        self._before: list[bytes] = []
        self._after: list[bytes] = []
        if not (hidden or difference.is_unsaved or difference.entry.is_directory or self._same):
            self._read_lines()
        self._edits = lines.edits(self._before, self._after)
        self.change = Change(
            path=path or ".",
            status=_status(difference),
            kind=_KINDS.get(stat.S_IFMT(difference.entry.mode), "other"),
            old_mode=f"{old.mode:06o}" if old else None,
            new_mode=f"{new.mode:06o}" if new else None,
            binary=self._binary,
            hidden=hidden,
            insertions=sum(edit.new_end - edit.new_start for edit in self._edits),
            deletions=sum(edit.old_end - edit.old_start for edit in self._edits),
            flags=flags,
        )

    def _read_lines(self) -> None:
        before = self._text(self._difference.old)
        after = self._text(self._difference.new)
        if before is None or after is None:
            self._binary = True
        else:
            self._before = before
            self._after = after

    def _text(self, entry: Entry | None) -> list[bytes] | None:
        """Its lines, or None if it counts as binary."""
        if entry and entry.size > MAX_TEXT_BYTES:
            return None
        data = b"".join(self._store.content(entry))
        return None if b"\0" in data or data.count(b"\n") > MAX_TEXT_LINES else lines.split(data)

    def hunks(self) -> Iterator[bytes]:
        return lines.hunks(self._before, self._after, self._edits)

    def patch(self) -> Iterator[bytes]:
        path, old, new = self._difference
        if self.omission:
            yield b"# Not in this patch: %s (%s)\n" % (_quoted(path or "."), self.omission.encode())
        elif old and new and not old.is_same_kind(new):
            for half in (Difference(path, old, None), Difference(path, None, new)):
                yield from Diff(self._store, half, hidden=False, flags=()).patch()
        else:
            yield from self._git_diff()

    @property
    def omission(self) -> str | None:
        """Why a patch cannot hold this change, if it cannot."""
        path, old, new = self._difference
        sides = [side for side in (old, new) if side]
        if self.change.hidden:
            return "hidden by the policy"
        if self._difference.is_unsaved or any(side.size > MAX_PATCH_BYTES for side in sides):
            return "too large or unreadable"
        if any(_KINDS.get(stat.S_IFMT(side.mode)) not in ("file", "link") for side in sides):
            return "git has no such kind of file"
        if _GIT_REFUSES.search(path) or (self.change.kind == "link" and path.lower().endswith(".gitmodules")):
            return "git apply refuses this path"
        if old and new and self._same and _git_mode(old) == _git_mode(new):
            return f"git has no such mode as {stat.S_IMODE(new.mode):o}"
        return None

    def _git_diff(self) -> Iterator[bytes]:
        path, old, new = self._difference
        old_name, new_name = _quoted(f"a/{path}"), _quoted(f"b/{path}")
        yield b"diff --git %s %s\n" % (old_name, new_name)
        mode = _git_mode(self._difference.entry)
        unchanged_mode = b""
        if not (old and new):
            yield b"%s file mode %s\n" % (b"new" if new else b"deleted", mode)
        elif _git_mode(old) != mode:
            yield b"old mode %s\nnew mode %s\n" % (_git_mode(old), mode)
        else:
            unchanged_mode = b" " + mode
        if self._same:
            return
        yield b"index %s..%s%s\n" % (self._git_name(old), self._git_name(new), unchanged_mode)
        if self._binary:
            yield b"GIT binary patch\n"
            for side in (new, old):  # the second is for `git apply --reverse`
                yield b"literal %d\n" % (side.size if side else 0)
                yield from _base85_lines(self._store.content(side))
        elif self._edits:
            yield b"--- %s\n+++ %s\n" % (old_name if old else b"/dev/null", new_name if new else b"/dev/null")
            yield b"".join(self.hunks())

    def _git_name(self, entry: Entry | None) -> bytes:
        if entry is None:
            return b"0" * 40
        name = hashlib.sha1(b"blob %d\0" % entry.size, usedforsecurity=False)
        for data in self._store.content(entry):
            name.update(data)
        return name.hexdigest().encode()


def _status(difference: Difference) -> Literal["added", "modified", "deleted"]:
    if difference.old is None:
        return "added"
    if difference.new is None:
        return "deleted"
    return "modified"


def _git_mode(entry: Entry) -> bytes:
    if entry.is_link:
        return b"120000"
    return b"100755" if entry.mode & stat.S_IXUSR else b"100644"


def _quoted(path: str) -> bytes:
    name = os.fsencode(path)
    escaped = re.sub(rb'[^ -~]|["\\]', lambda found: b"\\%03o" % found[0][0], name)
    return name if escaped == name and b" " not in name else b'"%s"' % escaped


def _base85_lines(content: Iterable[bytes]) -> Iterator[bytes]:
    def encoded(data: bytes) -> bytes:
        rows = (data[start : start + len(_LENGTHS)] for start in range(0, len(data), len(_LENGTHS)))
        return b"".join(_LENGTHS[len(row) - 1].encode() + base64.b85encode(row, pad=True) + b"\n" for row in rows)

    compressor = zlib.compressobj(1)
    for data in content:
        yield encoded(compressor.compress(data))  # a row may be short anywhere
    yield encoded(compressor.flush()) + b"\n"
