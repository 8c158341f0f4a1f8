"""Chooses the ignored files that are worth saving: notes, local settings and scratch work, but no dependencies.

Size tells them apart. The choice is a list of files, saved with the checkpoint, so a rollback brings those back and
leaves alone every ignored file that was made later.
"""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from .._base.errors import FileError
from .._workspace.operations import NO_DESCRIPTORS, tree
from .._workspace.resolver import Root

MAX_FILE_BYTES = 1 << 20
MAX_DIRECTORY_ENTRIES = 100
MAX_DIRECTORY_BYTES = 4 << 20
MAX_FILES = 5_000
MAX_BYTES = 64 << 20
_MAX_EXAMINED = 10_000
# Programs refill these by themselves, and change them at every run, which would clutter each diff.
_CACHE_NAMES = {"__pycache__", "node_modules"}
_CACHE_TAG = "CACHEDIR.TAG"


class Small(NamedTuple):
    files: list[str]
    whole: set[str]  # the ignored paths of which nothing is left out, spelled as they were given


def small_files(root: Root, ignored: Iterable[str]) -> Small:
    """`ignored` are the outermost ignored paths. Those nearest the root are taken first."""
    files: dict[str, int] = {}
    whole = set()
    size = 0
    for top in sorted(ignored, key=lambda path: (path.rstrip("/").count("/"), path))[:_MAX_EXAMINED]:
        found = _sizes_if_small(root, top.rstrip("/"))
        if not found:
            continue
        small = {path: each for path, each in found.items() if each <= MAX_FILE_BYTES}
        added = sum(small.values())
        if added > MAX_DIRECTORY_BYTES or size + added > MAX_BYTES or len(files) + len(small) > MAX_FILES:
            continue
        files |= small
        size += added
        if len(small) == len(found):
            whole.add(top)
    return Small(sorted(files), whole)


def _sizes_if_small(root: Root, top: str) -> dict[str, int]:
    """Of the files and links at and below `top`. It is empty for a cache, a repository, or too many entries."""
    if os.path.basename(top) in {".git", *_CACHE_NAMES}:
        return {}
    found: list[tuple[str, os.stat_result]] = []
    try:
        with root.locate(top, links=False) as location, suppress(FileNotFoundError):
            walk = tree(location.require_parent(), location.name, top, without="__pycache__")
            found = [(path, status) for _, _, path, status in islice(walk, MAX_DIRECTORY_ENTRIES + 1)]
    except FileError as error:
        if error.errno in NO_DESCRIPTORS:
            raise
    names = {os.path.basename(path) for path, _ in found}
    if len(found) > MAX_DIRECTORY_ENTRIES or not names.isdisjoint((_CACHE_TAG, ".git")):
        return {}
    return {path: each.st_size for path, each in found if stat.S_ISREG(each.st_mode) or stat.S_ISLNK(each.st_mode)}
