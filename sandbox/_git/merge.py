"""What a merge of two edits to one text gives when they do not touch. No I/O."""

from difflib import SequenceMatcher

MAX_LINES = 2000
_Edit = tuple[int, int, tuple[bytes, ...]]  # the base's lines that go, and what takes their place


def edits(base: bytes, changed: bytes) -> frozenset[_Edit]:
    before, after = base.splitlines(keepends=True), changed.splitlines(keepends=True)
    steps = SequenceMatcher(None, before, after).get_opcodes()
    return frozenset((start, end, tuple(after[low:high])) for kind, start, end, low, high in steps if kind != "equal")


def merged(base: bytes, ours: frozenset[_Edit], theirs: frozenset[_Edit]) -> bytes | None:
    """None where git would report a conflict."""
    lines, result, position = base.splitlines(keepends=True), list[bytes](), -1
    for start, end, replacement in sorted(ours | theirs):
        if start <= position:
            return None
        result += (*lines[max(position, 0) : start], *replacement)
        position = end
    return b"".join((*result, *lines[max(position, 0) :]))
