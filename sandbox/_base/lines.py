"""A line diff in n log n time. difflib is quadratic or worse, on input that a command chooses."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

_Line = TypeVar("_Line", bound=str | bytes)
_CONTEXT = 3
_MAX_PASSES = 6  # over any one line; what is still unmatched then counts as replaced


class Edit(NamedTuple):
    """old[old_start:old_end] becomes new[new_start:new_end]."""

    old_start: int
    old_end: int
    new_start: int
    new_end: int


def split(data: bytes) -> list[bytes]:
    """Lines with their ends. As for git, only LF ends one."""
    *whole, last = data.split(b"\n")
    return [line + b"\n" for line in whole] + ([last] if last else [])


def edits(old: list[_Line], new: list[_Line]) -> list[Edit]:
    return list(_refine(old, new, Edit(0, len(old), 0, len(new)), _MAX_PASSES))


def _refine(old: list[_Line], new: list[_Line], edit: Edit, passes: int) -> Iterator[Edit]:
    old_start, old_end, new_start, new_end = edit
    while old_start < old_end and new_start < new_end and old[old_start] == new[new_start]:
        old_start, new_start = old_start + 1, new_start + 1
    while old_start < old_end and new_start < new_end and old[old_end - 1] == new[new_end - 1]:
        old_end, new_end = old_end - 1, new_end - 1
    if old_start == old_end and new_start == new_end:
        return
    anchors = _anchors(old[old_start:old_end], new[new_start:new_end]) if passes else []
    if not anchors:
        yield Edit(old_start, old_end, new_start, new_end)
        return
    old_next, new_next = old_start, new_start
    places = [(old_start + i, new_start + j) for i, j in anchors]
    for old_at, new_at in [*places, (old_end, new_end)]:
        if old_next < old_at or new_next < new_at:
            yield from _refine(old, new, Edit(old_next, old_at, new_next, new_at), passes - 1)
        old_next, new_next = old_at + 1, new_at + 1


def _anchors(old: list[_Line], new: list[_Line]) -> list[tuple[int, int]]:
    """Patience diff: the longest run, in order on both sides, of the lines that are unique, or else of any."""
    in_old, in_new = Counter(old), Counter(new)
    shared = in_old.keys() & in_new.keys()
    chosen = {line for line in shared if in_old[line] == in_new[line] == 1} or shared
    places: dict[_Line, list[int]] = {}
    for j in reversed(range(len(new))):
        if new[j] in chosen:
            places.setdefault(new[j], []).append(j)
    pairs = [(i, places[line].pop()) for i, line in enumerate(old) if places.get(line)]
    tails: list[int] = []  # for each length, the pair that ends a run of that length earliest
    previous = []
    for index, (_, j) in enumerate(pairs):
        length = bisect_left(tails, j, key=lambda tail: pairs[tail][1])
        previous.append(tails[length - 1] if length else -1)
        tails[length : length + 1] = [index]
    run, index = [], tails[-1] if tails else -1
    while index >= 0:
        run.append(pairs[index])
        index = previous[index]
    return run[::-1]


def hunks(old: list[bytes], new: list[bytes], found: list[Edit]) -> Iterator[bytes]:
    """The lines of a unified diff, without the names."""
    groups: list[list[Edit]] = []
    for edit in found:
        if groups and edit.old_start - groups[-1][-1].old_end <= 2 * _CONTEXT:
            groups[-1].append(edit)
        else:
            groups.append([edit])
    for group in groups:
        first, last = group[0], group[-1]
        before, after = min(_CONTEXT, first.old_start), min(_CONTEXT, len(old) - last.old_end)
        at = first.old_start - before
        yield b"@@ -%s +%s @@\n" % (
            _span(at, last.old_end + after),
            _span(first.new_start - before, last.new_end + after),
        )
        for sign, line in marked(old, new, group, at, last.old_end + after):
            yield sign.encode() + line + (b"" if line.endswith(b"\n") else b"\n")
            if not line.endswith(b"\n"):
                yield b"\\ No newline at end of file\n"


def marked(old: list[_Line], new: list[_Line], found: list[Edit], start: int, end: int) -> Iterator[tuple[str, _Line]]:
    """Each line of one hunk, which spans `old[start:end]`, with its sign."""
    for edit in found:
        yield from ((" ", line) for line in old[start : edit.old_start])
        yield from (("-", line) for line in old[edit.old_start : edit.old_end])
        yield from (("+", line) for line in new[edit.new_start : edit.new_end])
        start = edit.old_end
    yield from ((" ", line) for line in old[start:end])


def _span(start: int, end: int) -> bytes:
    return b"%d,%d" % (start + (end > start), end - start)
