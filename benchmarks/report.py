"""Markdown on stdout."""

from collections.abc import Iterable, Sequence

from measure import Timing

incomplete: list[str] = []


def note(problem: str) -> None:
    """Something could not be measured, which also sets the exit code."""
    incomplete.append(problem)
    print(f"\n> {' '.join(problem.split())}", flush=True)


def table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = ("| " + " | ".join(map(str, row)) + " |" for row in (columns, ["---"] * len(columns), *rows))
    print(f"\n### {title}\n", *lines, sep="\n", flush=True)


def ratio(timing: Timing | None, base: Timing | None) -> str:
    if timing is None or base is None:
        return "not measured"
    times = timing.median / base.median
    return f"{times:,.{2 if times < 10 else 0}f}x"


def mebibytes(size: int) -> str:
    return f"{size / (1 << 20):,.1f} MiB"
