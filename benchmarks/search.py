"""`grep` and `glob` beside ripgrep, on real source files: copies of Python's standard library."""

import asyncio
import shutil
import subprocess
import sysconfig
import tempfile
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import peers
from measure import interleaved
from report import note, ratio, table
from workers import repository

from sandbox import Sandbox

FILES, ROUNDS = 12_000, 11
PATTERNS = {
    "literal": "frobnicate_widget",
    "regex": r"frob\w+_(widget|gadget)\(\d+\)",
    "regex, no literal": r"[a-z]{6}_\w+\(\d{7}\)",
}
NAMES = "*.needle"


def _plant(tree: Path) -> int:
    library = Path(sysconfig.get_path("stdlib"))
    sources = sorted(path for path in library.rglob("*.py") if "site-packages" not in path.parts)
    (repository(tree) / ".gitignore").write_text("__pycache__/\n*.pyc\n*.log\n/coverage/\n")
    for index, source in enumerate(islice(cycle(sources), FILES)):
        copy = tree / f"copy{index // len(sources)}" / source.relative_to(library)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, copy)
        if index % 600 == 0:
            for suffix in (".needle", ".log"):  # the second is ignored, and must not be found
                copy.with_suffix(suffix).write_text(f"first\nfrobnicate_widget({10**6 + index})\n")
    return sum(path.stat().st_size for path in tree.rglob("*.py"))


async def _compare(tree: Path) -> list[list]:
    def ripgrep(*arguments: str) -> list[str]:
        command = ["rg", "--no-config", *arguments]
        return subprocess.check_output(command, cwd=tree, stdin=subprocess.DEVNULL, text=True).splitlines()

    async def row(label: str, ours, theirs, found: list[str], expected: list[str]) -> list:
        if not (same := sorted(found) == sorted(expected)):
            note(f"{label}: the matches differ from ripgrep's: {sorted(set(found) ^ set(expected))[:3]}")
        contenders = {"ours": ours, "ripgrep": theirs, "on one thread": partial(theirs, "--threads=1")}
        mine, peer, alone = (await interleaved(contenders, ROUNDS, 1)).values()
        matches = f"{len(found)}, {'the same' if same else 'different'}"
        return [label, mine, peer, ratio(mine, peer), ratio(mine, alone), matches]

    rows = []
    async with Sandbox(tree) as box:
        for kind, pattern in PATTERNS.items():
            ours, theirs = partial(box.call, "grep", {"pattern": pattern}), partial(ripgrep, "-n", pattern)
            found = ["{path}:{line}:{text}".format(**match) for match in (await ours()).details["matches"]]
            rows.append(await row(f"grep, {kind}", ours, theirs, found, theirs()))
        ours, theirs = partial(box.call, "glob", {"pattern": NAMES}), partial(ripgrep, "--files")
        expected = [path for path in theirs() if Path(path).match(NAMES)]
        rows.append(await row("glob, beside `rg --files`", ours, theirs, (await ours()).details["matches"], expected))
    return rows


def search(image: str) -> None:
    version = peers.output_of("rg", "--version").splitlines()[0]
    with tempfile.TemporaryDirectory() as tree:
        size = _plant(Path(tree))
        rows = asyncio.run(_compare(Path(tree)))
    table(
        f"Searching {FILES:,} files ({size / 1e6:.0f} MB)",
        ["", "Ours", version, "Time over ripgrep's", "Over ripgrep's on one thread", "Matches"],
        rows,
    )
