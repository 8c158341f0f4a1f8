"""Index entries as `git ls-files --stage -z` prints them and `git update-index --index-info` reads them. No I/O."""

import os
from collections.abc import Collection, Iterable

from ..._git.index import IndexEntry
from .changes import Blob

_BLOCK = 1 << 16

Stages = dict[int, Blob]  # Empty for a path that is not in the index. A conflict has the stages 1 to 3, and else 0.
Entries = dict[str, Stages]


def has_conflict(stages: Stages) -> bool:
    return any(stage != 0 for stage in stages)


def listing_of(entries: Iterable[IndexEntry]) -> bytes:
    return nul_terminated(f"{entry.mode:06o} {entry.id.hex()} {entry.stage}\t{entry.path}" for entry in entries)


def changed_entries(old: bytes, new: bytes) -> Entries:
    """The new entries of each path that differs between two listings."""
    if old == new:
        return {}
    old, new = _without_common_ends(old, new)
    new_rows = new.split(b"\0")
    differing_rows = set(old.split(b"\0")).symmetric_difference(new_rows)
    paths = {os.fsdecode(row.partition(b"\t")[2]) for row in differing_rows if row}
    return entries_of(new_rows, paths)


def _without_common_ends(old: bytes, new: bytes) -> tuple[bytes, bytes]:
    """Most commits change a few neighbouring files, and comparing blocks is far quicker than comparing rows."""
    shorter = min(len(old), len(new))
    head = 0
    while head + _BLOCK <= shorter and old[head : head + _BLOCK] == new[head : head + _BLOCK]:
        head += _BLOCK
    tail = 0
    while head + tail + _BLOCK <= shorter and _block_before(old, tail) == _block_before(new, tail):
        tail += _BLOCK

    # One block more is kept at each end, so that all the stages of a conflict stay together.
    head = max(head - _BLOCK, 0)
    tail = max(tail - _BLOCK, 0)
    # Both cuts move to the end of a row.
    head = old.rfind(b"\0", 0, head) + 1
    if tail:
        row_end = old.find(b"\0", len(old) - tail) + 1
        tail = len(old) - row_end
    return old[head : len(old) - tail], new[head : len(new) - tail]


def _block_before(listing: bytes, tail: int) -> bytes:
    end = len(listing) - tail
    return listing[end - _BLOCK : end]


def entries_of(rows: list[bytes], paths: Collection[str]) -> Entries:
    """The entries that the rows of a listing have for each of the paths."""
    wanted = {os.fsencode(path): path for path in paths}
    found: Entries = {path: {} for path in paths}
    for row in rows:
        fields, _, path = row.partition(b"\t")
        if path in wanted:
            mode, object_id, stage = fields.split()
            found[wanted[path]][int(stage)] = Blob(int(mode, 8), object_id.decode())
    return found


def index_info(entries: Entries, no_object: str) -> bytes:
    """The input with which git gives each path exactly these stages."""
    rows = []
    for path, stages in entries.items():
        # Mode 0 removes all stages of a path. An entry of stage 0 does that by itself.
        if 0 not in stages:
            rows.append(f"0 {no_object}\t{path}")
        rows += [f"{blob.mode:o} {blob.id} {stage}\t{path}" for stage, blob in stages.items()]
    return nul_terminated(rows)


def nul_terminated(items: Iterable[str]) -> bytes:
    """Input for a command with the option `-z`."""
    return os.fsencode("".join(f"{item}\0" for item in items))
