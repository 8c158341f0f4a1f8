"""Files that a merge would take for an earlier name of a protected one.

git follows renames by content. If a commit lacks a protected file and has a similar one, a merge with a branch that has
the protected file can carry changes from the one to the other. So such a commit is held too.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

from .changes import SUBMODULE, Change, changes_between, entries_of_tips
from .host import HostRepository

_SIMILAR = 0.4  # git's own threshold is a half.
_PIECE = re.compile(rb"[^\n]{1,64}")  # git compares lines, and cuts up the long ones.
_MAX_BYTES = 1 << 20
_READ_AT_ONCE = 64


class Lookalikes:
    def __init__(self, host: HostRepository, protects: Callable[[str], bool]) -> None:
        self._host, self._protects = host, protects
        self._read_tips: set[str] = set()
        self._versions: dict[str, set[str]] = {}  # the blobs that each protected path has at those tips

    def learn(self, tips: Collection[str], names: Collection[str]) -> None:
        """Which protected files the person's branches have. All of them lie at or below the names."""
        for entry in entries_of_tips(self._host, set(tips) - self._read_tips, names):
            if entry.after and entry.after.mode != SUBMODULE and self._protects(entry.path):
                self._versions.setdefault(entry.path, set()).add(entry.after.id)
        self._read_tips.update(tips)

    def among(self, parents: Mapping[str, list[str]], changes: list[Change]) -> Iterator[Change]:
        """Of new commits, with their parents and what they change."""
        lacking = self._lacking({*parents, *(parent for each in parents.values() for parent in each)})
        by_commit: dict[str, list[Change]] = {}
        for change in changes:
            by_commit.setdefault(change.commit, []).append(change)
        suspects: dict[frozenset[str], list[Change]] = {}
        for commit, its_parents in parents.items():
            if not (missing := lacking[commit]):
                continue
            # Only what is new since a parent that lacks the same files. With no such parent, that is the whole tree.
            alike = next((parent for parent in its_parents if missing <= lacking[parent]), None)
            found = by_commit.get(commit, []) if [alike] == its_parents else changes_between(self._host, alike, commit)
            suspects.setdefault(missing, []).extend(change._replace(commit=commit) for change in found)
        for missing, found in suspects.items():
            unprotected = [change for change in found if not self._protects(change.path)]
            similar = self._similar({name for change in unprotected for name in _blobs(change)}, missing)
            yield from (change for change in unprotected if change.after and similar.intersection(_blobs(change)))

    def _lacking(self, commits: Collection[str]) -> dict[str, frozenset[str]]:
        paths = [path for path in self._versions if "\n" not in path]
        found = self._host.resolve(f"{commit}:{path}" for commit in commits for path in paths)
        return {commit: frozenset(path for path in paths if f"{commit}:{path}" not in found) for commit in commits}

    def _similar(self, blobs: set[str], paths: Collection[str]) -> set[str]:
        """Those of the blobs that are like a version of one of the paths."""
        versions = {name for path in paths for name in self._versions[path]}
        sizes = self._host.sizes(blobs | versions) if blobs else {}
        versions = {name for name in versions if 0 < sizes.get(name, 0) <= _MAX_BYTES}
        lengths = {sizes[name] for name in versions}
        near = {name for name in blobs if any(_are_close(sizes.get(name, 0), length) for length in lengths)}
        originals = [pieces for _, pieces in self._pieces(versions if near else ())]
        return {name for name, pieces in self._pieces(near) if any(_are_alike(pieces, each) for each in originals)}

    def _pieces(self, blobs: Iterable[str]) -> Iterator[tuple[str, Counter[bytes]]]:
        names = sorted(blobs)
        for start in range(0, len(names), _READ_AT_ONCE):
            for name, content in self._host.contents(names[start : start + _READ_AT_ONCE]).items():
                yield name, Counter(_PIECE.findall(content.replace(b"\r\n", b"\n")))


def _blobs(change: Change) -> list[str]:
    return [blob.id for blob in (change.before, change.after) if blob and blob.mode != SUBMODULE]


def _are_close(size: int, other: int) -> bool:
    return min(size, other) >= _SIMILAR * max(size, other)


def _are_alike(one: Counter[bytes], other: Counter[bytes]) -> bool:
    return _weight(one & other) >= _SIMILAR * max(_weight(one), _weight(other), 1)


def _weight(pieces: Counter[bytes]) -> int:
    return sum((len(piece) + 1) * count for piece, count in pieces.items())
