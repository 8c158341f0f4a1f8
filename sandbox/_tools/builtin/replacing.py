"""Replacing text whatever its line endings, and showing the change. No I/O."""

import bisect
import difflib
import heapq
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..._base import lines as line_diff
from ..._base.errors import RequestError
from ..._base.text import line_ends, shared_length, unix_lines

_CONTEXT = 3
_MAX_HUNKS = 100
_MAX_DIFF_LINES = 400  # of each side of a hunk
_MAX_SHOWN_LINE = 500
_MAX_RESULT = 50 << 20
_COMPARED_LINES = 200

Clip = Callable[[str, int], str]


class Edit(NamedTuple):
    text: str
    replacements: int
    hunks: str


def replace(original: str, old: str, new: str, every: bool, clip: Clip) -> Edit:
    """`old` and `new` have Unix line endings, as a read shows them. All outside the change keeps its own."""
    if not old:
        raise RequestError("old_string is empty. Give the text to replace, or use write_file for a whole file.")
    if old == new:
        raise RequestError("old_string and new_string are the same, so nothing would change.")
    text = unix_lines(original)
    if line_ends(original) == "cr":
        edit = replace(text, old, new, every, clip)
        return edit._replace(text=edit.text.replace("\n", "\r"))
    starts = list(_occurrences(text, old, len(old)))
    if not starts:
        raise RequestError(f"old_string was not found. {_nearest(text, old, clip)}", code="no_match")
    if not every and text.find(old, starts[0] + 1) >= 0:
        some = [start for start, _ in zip(_occurrences(text, old, 1), range(10), strict=False)]
        lines = ", ".join(dict.fromkeys(str(text.count("\n", 0, start) + 1) for start in some))
        raise RequestError(
            f"old_string matches {max(len(starts), len(some))} times, at lines {lines}{', …' * (len(starts) > 10)}. "
            "Add the text around it to pick one, or set replace_all.",
            code="ambiguous_match",
        )
    if len(original) + len(starts) * (len(new) - len(old)) > _MAX_RESULT:
        raise RequestError("The file would grow past 50 MiB. Make this change with a command.")
    # Only what differs is replaced, so lines that were given for context keep their endings.
    same_start = shared_length(old, new)
    same_end = shared_length(old[same_start:][::-1], new[same_start:][::-1])
    inserted = new[same_start : len(new) - same_end]
    removed_returns = [found.start() - index for index, found in enumerate(re.finditer("\r\n", original))]
    pieces, position, line_end = [], 0, -1
    for start in starts:
        first, last = (
            at + bisect.bisect_left(removed_returns, at) for at in (start + same_start, start + len(old) - same_end)
        )
        if line_end < first:
            line_end = original.find("\n", first) % (len(original) + 1)
            nearest = line_end if line_end < len(original) else original.rfind("\n")
            fitted = inserted.replace("\n", "\r\n") if nearest > 0 and original[nearest - 1] == "\r" else inserted
        pieces += [original[position:first], fitted]
        position = last
    return Edit("".join([*pieces, original[position:]]), len(starts), _hunks(text, starts, old, new, clip))


def _occurrences(text: str, wanted: str, step: int) -> Iterator[int]:
    start = text.find(wanted)
    while start >= 0:
        yield start
        start = text.find(wanted, start + step)


def _hunks(text: str, starts: list[int], old: str, new: str, clip: Clip) -> str:
    """A unified diff, built around the known places: comparing whole files can take quadratic time."""
    spans: list[list[int]] = []
    for start in starts[: _MAX_HUNKS * 10]:
        first, last = start, start + len(old) - old.endswith("\n") * new.endswith("\n")
        for _ in range(_CONTEXT + 1):
            first = max(text.rfind("\n", 0, first), 0) if first else 0
            last = text.find("\n", last) + 1 or len(text)
        first += first > 0 or (text[0] == "\n" and text.count("\n", 0, start) > _CONTEXT)
        if spans and first <= spans[-1][1]:
            spans[-1][1] = last
        else:
            spans.append([first, last])
    rows, line, counted, shift = [], 1, 0, 0
    for first, last in spans[:_MAX_HUNKS]:
        line, counted = line + text.count("\n", counted, first), first
        before, after = _lines(text[first:last]), _lines(text[first:last].replace(old, new))
        rows.append(f"@@ -{line},{len(before)} +{line + shift - (not after)},{len(after)} @@\n")
        shift += len(after) - len(before)
        old_lines, new_lines = before[:_MAX_DIFF_LINES], after[:_MAX_DIFF_LINES]
        for sign, each in line_diff.marked(
            old_lines, new_lines, line_diff.edits(old_lines, new_lines), 0, len(old_lines)
        ):
            rows.append(sign + clip(each.removesuffix("\n"), _MAX_SHOWN_LINE) + "\n")
            rows += [] if each.endswith("\n") else ["\\ No newline at end of file\n"]
        if max(len(before), len(after)) > _MAX_DIFF_LINES:
            rows.append("[The rest of this change is left out.]\n")
    if len(spans) > _MAX_HUNKS or len(starts) > _MAX_HUNKS * 10:
        rows.append("[Further changes are left out.]\n")
    return "".join(rows)


def _lines(text: str) -> list[str]:
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def _nearest(text: str, old: str, clip: Clip) -> str:
    """Find the line most like the longest line of `old`, and show what stands around it."""
    if re.match(r" *\d+\t", old):
        return "It starts with a line number; leave out the numbers and the tab that read_file adds."
    lines, wanted = text.split("\n"), old.split("\n")
    anchor = max(range(len(wanted)), key=lambda index: len(wanted[index].strip()))
    target = wanted[anchor].strip()[:200]
    words = set(re.findall(r"\w+", target))
    # A cheap count picks the few lines that are worth a real comparison.
    likely = heapq.nlargest(_COMPARED_LINES, range(len(lines)), lambda at: sum(word in lines[at] for word in words))
    score, index = max((difflib.SequenceMatcher(None, lines[at].strip()[:200], target).ratio(), -at) for at in likely)
    if score < 0.4:
        return "Nothing in the file is like it. Read the file again and copy the text exactly."
    first = max(-index - anchor, 0)
    shown = enumerate(lines[first : first + min(len(wanted), 30)], first + 1)
    rows = "\n".join(f"{number:6}\t{clip(line, _MAX_SHOWN_LINE)}" for number, line in shown)
    return (
        f"The nearest text is at line {first + 1}; copy it exactly, with its white space and without numbers:\n{rows}"
    )
