"""Files that git's rename detection could take for an earlier name of a protected file.

git follows renames by content. Suppose that a commit lacks a protected file and has a similar one. Merging it with a
branch that has the protected file can then carry changes from the one to the other, although the commit touches no
protected path. So the gate holds such a commit too.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

from .changes import SUBMODULE, FileDiff, changes_between, files_of
from .host import HostRepository

_MIN_SIMILARITY = 0.4  # git's own threshold is a half, and our measure only approximates git's.
_CHUNK = re.compile(rb"[^\n]{1,64}")  # git compares lines, and cuts up the long ones.
# Together these bound the memory that one comparison takes.
_MAX_BYTES = 1 << 20
_BLOBS_PER_READ = 64

_Chunks = Counter[bytes]


class RenameDetector:
    def __init__(self, host: HostRepository, protects: Callable[[str], bool]) -> None:
        self._host = host
        self._protects = protects
        self._known_tips: set[str] = set()
        self._versions: dict[str, set[str]] = {}  # the blobs that each protected path has at those tips

    def add_tips(self, tips: Collection[str], names: Collection[str]) -> None:
        """Note the protected files that the person's branches have. All of them lie at or below the names."""
        for file in files_of(self._host, set(tips) - self._known_tips, names):
            if file.after and file.after.mode != SUBMODULE and self._protects(file.path):
                self._versions.setdefault(file.path, set()).add(file.after.id)
        self._known_tips.update(tips)

    def possible_renames(self, parents: Mapping[str, list[str]], diffs: list[FileDiff]) -> Iterator[FileDiff]:
        """The files that new commits add or change, and that resemble a protected file which the commit lacks.

        `parents` has the parents of each new commit, and `diffs` is what those commits change.
        """
        for missing_paths, candidates in self._candidates(parents, diffs).items():
            unprotected = [diff for diff in candidates if not self._protects(diff.path)]
            blobs = {blob for diff in unprotected for blob in _blob_ids(diff)}
            similar = self._similar_blobs(blobs, missing_paths)
            for diff in unprotected:
                if diff.after and similar.intersection(_blob_ids(diff)):
                    yield diff

    def _candidates(
        self, parents: Mapping[str, list[str]], diffs: list[FileDiff]
    ) -> dict[frozenset[str], list[FileDiff]]:
        """The files to compare, grouped by the protected paths that their commit lacks."""
        missing_from = self._missing_paths(set(parents).union(*parents.values()))
        diffs_of: dict[str, list[FileDiff]] = {}
        for diff in diffs:
            diffs_of.setdefault(diff.commit, []).append(diff)

        candidates: dict[frozenset[str], list[FileDiff]] = {}
        for commit, its_parents in parents.items():
            missing = missing_from[commit]
            if not missing:
                continue
            # A parent that lacks the same files is checked itself, or is the person's. So only what is new since
            # then matters. With no such parent, the whole tree does.
            start = next((parent for parent in its_parents if missing <= missing_from[parent]), None)
            group = candidates.setdefault(missing, [])
            if its_parents == [start]:
                group.extend(diffs_of.get(commit, []))
            else:
                group.extend(diff._replace(commit=commit) for diff in changes_between(self._host, start, commit))
        return candidates

    def _missing_paths(self, commits: Collection[str]) -> dict[str, frozenset[str]]:
        """For each commit, the person's protected files that it does not have."""
        paths = [path for path in self._versions if "\n" not in path]  # git reads one name a line.
        found = self._host.resolve(f"{commit}:{path}" for commit in commits for path in paths)
        missing = {}
        for commit in commits:
            missing[commit] = frozenset(path for path in paths if f"{commit}:{path}" not in found)
        return missing

    def _similar_blobs(self, blobs: set[str], paths: Collection[str]) -> set[str]:
        """Those of the blobs that resemble a version of one of the paths."""
        if not blobs:
            return set()
        versions = {blob for path in paths for blob in self._versions[path]}
        sizes = self._host.sizes(blobs | versions)
        versions = {blob for blob in versions if 0 < sizes.get(blob, 0) <= _MAX_BYTES}

        # Sizes rule out most files, which then need not be read.
        version_sizes = {sizes[blob] for blob in versions}
        close_in_size = set()
        for blob in blobs:
            if any(_are_close(sizes.get(blob, 0), size) for size in version_sizes):
                close_in_size.add(blob)
        if not close_in_size:
            return set()

        originals = [chunks for _, chunks in self._read_chunks(versions)]
        similar = set()
        for blob, chunks in self._read_chunks(close_in_size):
            if any(_are_similar(chunks, original) for original in originals):
                similar.add(blob)
        return similar

    def _read_chunks(self, blobs: Iterable[str]) -> Iterator[tuple[str, _Chunks]]:
        ids = sorted(blobs)
        for start in range(0, len(ids), _BLOBS_PER_READ):
            contents = self._host.contents(ids[start : start + _BLOBS_PER_READ])
            for blob, content in contents.items():
                yield blob, Counter(_CHUNK.findall(content.replace(b"\r\n", b"\n")))


def _blob_ids(diff: FileDiff) -> list[str]:
    return [blob.id for blob in (diff.before, diff.after) if blob and blob.mode != SUBMODULE]


def _are_close(size: int, other_size: int) -> bool:
    return min(size, other_size) >= _MIN_SIMILARITY * max(size, other_size)


def _are_similar(one: _Chunks, other: _Chunks) -> bool:
    shared = _size(one & other)
    return shared >= _MIN_SIMILARITY * max(_size(one), _size(other), 1)


def _size(chunks: _Chunks) -> int:
    """In bytes, with one for the end of each line."""
    return sum((len(chunk) + 1) * count for chunk, count in chunks.items())
