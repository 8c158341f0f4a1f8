"""Prints docs/performance.svg: a bar for each ratio in the first table of docs/performance.md."""

import itertools
import math
from html import escape
from pathlib import Path
from typing import NamedTuple

PAGE = Path(__file__).resolve().parent.parent / "docs/performance.md"
HEADING = "| Work | This | Beside | That | Ratio |"
WIDTH = 980
TOP = 52
ROW_HEIGHT = 34
LABELS_END = 430  # where the labels end, and the bars may begin
EQUAL = 775  # where a ratio of 1 lies
TENFOLD = 170  # the length of a bar for a ratio of 10, or of a tenth
TICKS = (0.02, 0.1, 0.25, 0.5, 1, 2, 4, 10)
FASTER = "#1a7f64"
SLOWER = "#b4532a"


class Row(NamedTuple):
    work: str
    peer: str
    ratio: str


def rows() -> list[Row]:
    lines = PAGE.read_text().partition(HEADING)[2].splitlines()[2:]
    found: list[Row] = []
    for line in itertools.takewhile(bool, lines):
        work, _, peer, _, ratio = (cell.strip().replace("`", "") for cell in line.strip("|").split("|"))
        found.append(Row(work or found[-1].work, peer, ratio))
    return found


def position(ratio: float) -> int:
    return round(EQUAL + TENFOLD * math.log10(ratio))


def text(x: int, y: int, anchor: str, words: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" {style}>{escape(words)}</text>'


def bar(row: Row, y: int) -> list[str]:
    end = position(float(row.ratio))
    if end <= EQUAL:
        colour = FASTER
        figure = text(end - 6, y + 20, "end", row.ratio)
    else:
        colour = SLOWER
        figure = text(end + 6, y + 20, "start", row.ratio)
    return [
        text(LABELS_END, y + 14, "end", row.work),
        text(LABELS_END, y + 28, "end", f"beside {row.peer}", 'fill="#667" font-size="11"'),
        f'<rect x="{min(end, EQUAL)}" y="{y + 7}" width="{max(abs(end - EQUAL), 1)}" height="18" fill="{colour}"/>',
        figure,
    ]


def main() -> None:
    found = rows()
    bottom = TOP + ROW_HEIGHT * len(found)
    parts = [
        f'<rect width="{WIDTH}" height="{bottom + 10}" fill="white"/>',
        text(EQUAL - 10, 20, "end", "this takes less time", f'fill="{FASTER}"'),
        text(EQUAL + 10, 20, "start", "this takes more", f'fill="{SLOWER}"'),
    ]
    for tick in TICKS:
        x = position(tick)
        colour = "#445" if tick == 1 else "#e2e2e8"
        parts.append(f'<path d="M{x} {TOP - 4}V{bottom}" stroke="{colour}"/>')
        parts.append(text(x, TOP - 10, "middle", f"{tick:g}", 'fill="#667" font-size="11"'))
    for number, row in enumerate(found):
        parts += bar(row, TOP + ROW_HEIGHT * number)
    size = f'viewBox="0 0 {WIDTH} {bottom + 10}" width="{WIDTH}"'
    print(f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">')
    print(*parts, "</svg>", sep="\n")


if __name__ == "__main__":
    main()
