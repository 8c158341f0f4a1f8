"""Versions of files, and what commits change, as `git diff-tree` on the host lists them."""

import os
from collections.abc import Collection, Iterator
from typing import NamedTuple

from ..._git.program import lines
from .host import HostRepository

SUBMODULE = 0o160000
# git would read the whole index although it has no use for it here, so it is given a path that cannot exist.
_NO_INDEX = {"GIT_INDEX_FILE": "/proc/no-index"}
_DIFF_OPTIONS = ("-r", "--raw", "-z", "--no-abbrev", "--no-renames", "--ignore-submodules=none")


class Blob(NamedTuple):
    """One version of a file, as a tree or the index names it. For a submodule, `id` is a commit."""

    mode: int  # as git stores it
    id: str

    def key(self, path: str) -> bytes:
        """How the ledger names this version of a path."""
        return b"%o %s %s" % (self.mode, self.id.encode(), os.fsencode(path))


class FileDiff(NamedTuple):
    """One row of a raw diff. A version is None on the side where the file does not exist."""

    commit: str  # empty where two trees were compared
    path: str
    before: Blob | None
    after: Blob | None


def changes_between(host: HostRepository, old: str | None, new: str) -> Iterator[FileDiff]:
    """Compare two commits. Without `old`, every file of `new` is listed."""
    return _diff_tree(host, old or host.empty_tree, new, "--")


def changes_in(host: HostRepository, commits: Collection[str], paths: Collection[str]) -> Iterator[FileDiff]:
    """What each commit has that none of its parents has. Without `paths`, all paths are compared."""
    if commits:
        yield from _diff_tree(host, "--stdin", "-c", "--root", "--", *paths, stdin=lines(commits))


def files_of(host: HostRepository, commits: Collection[str], names: Collection[str]) -> Iterator[FileDiff]:
    """The files that the commits have at or below the names. One git lists them all, as additions to an empty tree."""
    trees = set(host.resolve(commits, "^{tree}").values())
    if trees:
        pairs = lines(f"{host.empty_tree} {tree}" for tree in trees)
        yield from _diff_tree(host, "--stdin", "--no-commit-id", "--", *names, stdin=pairs)


def _diff_tree(host: HostRepository, *arguments: str, stdin: bytes = b"") -> Iterator[FileDiff]:
    listing = host.git.read("diff-tree", *_DIFF_OPTIONS, *arguments, stdin=stdin, env=_NO_INDEX)
    fields = iter(os.fsdecode(listing).split("\0"))
    commit = ""
    for field in fields:
        field = field.rpartition("\n")[2]  # git repeats each pair of trees on a line of its own.
        if not field.startswith(":"):
            commit = field
            continue
        # A row has a mode for each parent and one for the result, then as many ids, and then a status letter.
        words = field.lstrip(":").split()[:-1]
        sides = len(words) // 2
        modes = words[:sides]
        ids = words[sides:]
        path = next(fields)
        yield FileDiff(commit, path, _blob(modes[0], ids[0]), _blob(modes[-1], ids[-1]))


def _blob(octal_mode: str, object_id: str) -> Blob | None:
    mode = int(octal_mode, 8)
    return Blob(mode, object_id) if mode else None
