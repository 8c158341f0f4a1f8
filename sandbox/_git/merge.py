"""What a merge of two edits to one text gives when they do not touch. No I/O."""

from .._base import lines as line_diff

MAX_LINES = 2000  # Callers compare many pairs of texts, so they leave out longer ones.
_Edit = tuple[int, int, tuple[bytes, ...]]  # the base's lines that go, and what takes their place


def edits(base: bytes, changed: bytes) -> frozenset[_Edit]:
    before = line_diff.split(base)
    after = line_diff.split(changed)
    found = set()
    for start, end, new_start, new_end in line_diff.edits(before, after):
        found.add((start, end, tuple(after[new_start:new_end])))
    return frozenset(found)


def merged(base: bytes, ours: frozenset[_Edit], theirs: frozenset[_Edit]) -> bytes | None:
    """Returns None where git would report a conflict. An edit that both sides made counts once."""
    lines = line_diff.split(base)
    result: list[bytes] = []
    position = 0
    for number, (start, end, replacement) in enumerate(sorted(ours | theirs)):
        # For git, edits conflict even if they only touch.
        if number > 0 and start <= position:
            return None
        result += lines[position:start]
        result += replacement
        position = end
    result += lines[position:]
    return b"".join(result)
