"""Versions of files, and what commits change, as git on the host lists them."""

import os
from collections.abc import Collection, Iterator
from typing import NamedTuple

from ..._git.program import lines
from .host import HostRepository

SUBMODULE = 0o160000
_NO_INDEX = {"GIT_INDEX_FILE": "/proc/no-index"}  # git would read all of it, and has no use for it here.


class Blob(NamedTuple):
    mode: int  # as git stores it
    id: str

    def key(self, path: str) -> bytes:
        return b"%o %s %s" % (self.mode, self.id.encode(), os.fsencode(path))


class Change(NamedTuple):
    commit: str
    path: str
    before: Blob | None
    after: Blob | None


def changes_between(host: HostRepository, old: str | None, new: str) -> Iterator[Change]:
    return _diff_tree(host, old or host.empty_tree, new, "--")


def changes_in(host: HostRepository, commits: Collection[str], paths: Collection[str]) -> Iterator[Change]:
    """What each commit has that none of its parents has."""
    if commits:
        yield from _diff_tree(host, "--stdin", "-c", "--root", "--", *paths, stdin=lines(commits))


def entries_of_tips(host: HostRepository, tips: Collection[str], names: Collection[str]) -> Iterator[Change]:
    """The files that these commits have at or below the names."""
    trees = set(host.resolve(tips, "^{tree}").values())
    if trees:
        pairs = lines(f"{host.empty_tree} {tree}" for tree in trees)
        yield from _diff_tree(host, "--stdin", "--no-commit-id", "--", *names, stdin=pairs)


def _diff_tree(host: HostRepository, *arguments: str, stdin: bytes = b"") -> Iterator[Change]:
    options = ("-r", "--raw", "-z", "--no-abbrev", "--no-renames", "--ignore-submodules=none")
    listing = host.git.read("diff-tree", *options, *arguments, stdin=stdin, env=_NO_INDEX)
    fields = iter(os.fsdecode(listing).split("\0"))
    commit = ""
    for field in fields:
        field = field.rpartition("\n")[2]  # git repeats each pair of trees on a line of its own.
        if not field.startswith(":"):
            commit = field
            continue
        words = field.lstrip(":").split()[:-1]
        modes, ids = words[: len(words) // 2], words[len(words) // 2 :]
        yield Change(commit, next(fields), _blob(modes[0], ids[0]), _blob(modes[-1], ids[-1]))


def _blob(mode: str, name: str) -> Blob | None:
    return Blob(int(mode, 8), name) if int(mode, 8) else None
