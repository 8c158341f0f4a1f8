"""`sandbox set-aside`: see what protection held back, and accept or drop it."""

import json
import os
import stat
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ... import RequestError
from ..._base import lines as line_diff
from ..._base.places import is_within
from ..._base.text import printable
from ..._workspace.resolver import Root
from ..options import JsonOption, WorkspaceOption, print_table

if TYPE_CHECKING:
    from ..._protection.review import Proposal
    from ..._protection.set_aside import Held

app = typer.Typer(help="Review the files and commits that were held back from protected paths.", no_args_is_help=True)

_Names = Annotated[
    list[str] | None, typer.Argument(metavar="[ID_OR_PATH]...", help="An id, a branch, a file or a folder.")
]
_MAX_SHOWN_BYTES = 1 << 20


@app.command("list")
def list_(
    names: _Names = None,
    workspace: WorkspaceOption = Path(),
    diff: Annotated[bool, typer.Option("--diff/--no-diff", help="Show what restoring each would change.")] = True,
    as_json: JsonOption = False,
) -> None:
    """List what is held for this workspace and differs from what is there, oldest first."""
    found = waiting(workspace, names or [])
    if as_json:
        print(json.dumps([_described(each, workspace) for each in found]))
    elif not found:
        print("Nothing is set aside for this workspace.")
    else:
        print_table(("ID", "PATH", "WHY"), [(held.label, name_of(held, workspace), held.reason) for held in found])
        for held in found if diff else ():
            print(printable(f"\n{held.label}\n{diff_of(held, workspace)}"), end="")
        print("\nAccept one with: sandbox set-aside restore ID_OR_PATH. Or: sandbox set-aside drop ID_OR_PATH")


@app.command()
def restore(names: _Names = None, workspace: WorkspaceOption = Path()) -> None:
    """Put what was held in place, and count it as reviewed. Of several versions of a path, the latest is taken.

    What it replaces is set aside in turn.
    """
    from ..._protection.review import DISPLACED

    chosen = [
        each for each in _named(workspace, names, "restore") if each.label in (names or ()) or each.reason != DISPLACED
    ]
    latest = {(held.root, held.path, held.commit if held.path == "refs/stash" else None): held for held in chosen}
    for held in latest.values():
        accept(held, workspace, shows_diff=True)


@app.command("drop")
def drop_(names: _Names = None, workspace: WorkspaceOption = Path()) -> None:
    """Delete what was held, in all its versions. Commands then see your version again."""
    for held in _named(workspace, names, "drop"):
        discard(held, workspace)


def _named(workspace: Path, names: list[str] | None, action: str) -> list["Held"]:
    if not names or not all(name.strip() for name in names):
        raise RequestError(f"Name what to {action}, by id, branch or path. `sandbox set-aside list` shows them.")
    return list(_entries(workspace, names))


def accept(held: "Held", workspace: Path, *, shows_diff: bool) -> None:
    from ..._protection import review, review_commits

    name = printable(name_of(held, workspace))
    if _is_in_place(held, workspace):
        print(f"{name} is in place already.")
        return
    if shows_diff:
        print(printable(diff_of(held, workspace)), end="")
    if held.commit:
        print(printable(f"Accepted the commits: {review_commits.accept(held)}."))
        return
    with closing(Root(held.root or workspace)) as root:
        kept = review.restore(root, held)
    earlier = f" What was there is set aside as {kept if isinstance(kept, str) else kept.label}." if kept else ""
    print(f"Restored {name}.{earlier}")


def discard(held: "Held", workspace: Path) -> None:
    from ..._protection import review_commits, set_aside

    if held.commit:
        review_commits.discard(held)
    else:
        set_aside.drop(held)
    print(printable(f"Dropped {name_of(held, workspace)}."))


def waiting(workspace: Path, names: list[str]) -> list["Held"]:
    return [held for held in _entries(workspace, names) if not _is_in_place(held, workspace)]


def _entries(workspace: Path, names: list[str]) -> Iterator["Held"]:
    from ..._protection.set_aside import everything_held

    with closing(Root(workspace)) as root:
        top = root.path
    unmatched = set(names)
    for held in everything_held():
        asked = {name for name in names if _is_meant(held, name, top)}
        # What an earlier release kept does not say where it belongs.
        is_here = is_within(top, held.workspace or "\0") or (held.root is None and (held.label in names or not names))
        if is_here and (asked or not names) and os.path.isdir(held.root or top):
            unmatched -= asked
            if held.mode is None or held.file.exists():
                yield held
    if unmatched:
        raise RequestError(f"Nothing is set aside as {min(unmatched)!r} for {top}. Run `sandbox set-aside list`.")


def _is_meant(held: "Held", name: str, top: str) -> bool:
    if name == held.label:
        return True
    if held.commit:
        return name in (held.path, _branch(held))
    return is_within(f"{held.root or top}/{held.path}", os.path.normpath(os.path.join(top, name)))


def _branch(held: "Held") -> str:
    return held.path.removeprefix("refs/").removeprefix("heads/")


def _proposal(held: "Held", workspace: Path) -> "Proposal":
    from ..._protection.review import proposal

    with closing(Root(held.root or workspace)) as root:
        return proposal(root, held)


def _is_in_place(held: "Held", workspace: Path) -> bool:
    from ..._protection.review_commits import is_in_history

    return is_in_history(held) if held.commit else _proposal(held, workspace).is_in_place


def name_of(held: "Held", workspace: Path) -> str:
    top = os.path.realpath(workspace)
    if held.commit:
        return _branch(held) if held.root == f"{top}/.git" else f"{_branch(held)} in {held.root}"
    return held.path if held.root in (None, top) else f"{held.root}/{held.path}"


def _described(held: "Held", workspace: Path) -> dict[str, str | None]:
    return {
        "id": held.label,
        "root": held.root,
        "path": held.path,
        "reason": held.reason,
        "file": None if held.mode is None else str(held.file),
        "commit": held.commit,
        "diff": diff_of(held, workspace),
    }


def diff_of(held: "Held", workspace: Path) -> str:
    from ..._protection.review_commits import describe

    if held.commit:
        return describe(held)
    found = _proposal(held, workspace)
    path, sides = held.path.replace("\n", "\\n"), (found.present, found.restored)
    names = [f"{prefix}/{path}" if side else "/dev/null" for prefix, side in zip("ab", sides, strict=True)]
    modes = [stat.filemode(side.mode) if side else None for side in sides]
    heading = f"--- {names[0]}\n+++ {names[1]}\n" + (f"mode {modes[1]}\n" if modes[1] not in (None, modes[0]) else "")
    contents = [side.content if side else b"" for side in sides]
    if any(side and side.is_directory for side in sides):
        return f"{heading}A directory; look at {held.file}\n"
    if any(each is None or len(each) > _MAX_SHOWN_BYTES for each in contents):
        return f"{heading}Too large to show; look at {held.file}\n"
    before, after = (line_diff.split(each or b"") for each in contents)
    hunks = b"".join(line_diff.hunks(before, after, line_diff.edits(before, after)))
    return heading + hunks.decode(errors="backslashreplace")
