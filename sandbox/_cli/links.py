"""Links that lead out of the workspace. They give a command nothing, but a later step on the host may follow them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from .. import SandboxError, Workspace, open_workspace

_MAX_ENTRIES, _MAX_LINKS = 2_000_000, 100_000  # resolving a link costs far more than listing a name
_MAX_FINDINGS, _MAX_SHOWN = 50, 300


class _Survey(NamedTuple):
    outward: set[tuple[str, str]]  # each link's path, and its target as written
    unchecked: set[str]  # directories
    is_whole: bool


@contextmanager
def watching_links(workspace: Path, findings: list[str]) -> Iterator[None]:
    """Add to `findings` a sentence for each link that leads outside after the block and did not before it."""
    with open_workspace(workspace) as files:
        before = _survey(files)
        try:
            yield
        finally:
            findings += _compare(before, _survey(files))


def _compare(before: _Survey, after: _Survey) -> list[str]:
    found = [
        f"The link {path[:_MAX_SHOWN]!r} now leads outside the workspace, to {target[:_MAX_SHOWN]!r}. "
        "Remove it before a program on the host follows it."
        for path, target in sorted(after.outward - before.outward)
    ]
    found += [
        f"The directory {path[:_MAX_SHOWN]!r} cannot be listed, so its links were not checked. Inspect or remove it."
        for path in sorted(after.unchecked - before.unchecked)
    ]
    if len(found) > _MAX_FINDINGS:
        found[_MAX_FINDINGS:] = [f"There are {len(found) - _MAX_FINDINGS:,} more. `find . -type l` lists all links."]
    if not after.is_whole:
        found.append(
            f"Not all links were checked: the workspace has over {_MAX_ENTRIES:,} entries or {_MAX_LINKS:,} links. "
            "Use a smaller one, or pass --outward-links ignore."
        )
    return found


def _survey(files: Workspace) -> _Survey:
    outward, unchecked = set[tuple[str, str]](), set[str]()
    pending, entries, links = [""], 0, 0
    while pending:
        directory = pending.pop()
        try:
            with os.scandir(os.path.join(files.root, directory)) as listing:
                for entry in listing:
                    entries += 1
                    if entry.is_symlink():
                        links += 1
                        if not _stays_inside(files, directory + entry.name):
                            outward.add((directory + entry.name, os.readlink(entry)))
                    elif entry.is_dir():
                        pending.append(f"{directory}{entry.name}/")
                    if entries > _MAX_ENTRIES or links > _MAX_LINKS:
                        return _Survey(outward, unchecked, is_whole=False)
        except OSError:
            unchecked.add(directory or ".")
    return _Survey(outward, unchecked, is_whole=True)


def _stays_inside(files: Workspace, path: str) -> bool:
    """A link that cannot be resolved now may lead anywhere later."""
    try:
        return bool(files.resolve(f"./{path}"))
    except SandboxError:
        return False
