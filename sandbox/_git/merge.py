"""What a merge of two edits to one text gives when they do not touch. No I/O."""

from .._base import lines as line_diff

MAX_LINES = 2000
_Edit = tuple[int, int, tuple[bytes, ...]]  # the base's lines that go, and what takes their place


def edits(base: bytes, changed: bytes) -> frozenset[_Edit]:
    before, after = line_diff.split(base), line_diff.split(changed)
    return frozenset((start, end, tuple(after[low:high])) for start, end, low, high in line_diff.edits(before, after))


def merged(base: bytes, ours: frozenset[_Edit], theirs: frozenset[_Edit]) -> bytes | None:
    """None where git would report a conflict."""
    lines, result, position = line_diff.split(base), list[bytes](), -1
    for start, end, replacement in sorted(ours | theirs):
        if start <= position:
            return None
        result += (*lines[max(position, 0) : start], *replacement)
        position = end
    return b"".join((*result, *lines[max(position, 0) :]))
