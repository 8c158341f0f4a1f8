"""`sandbox set-aside`: see what protection held back, and put it in place."""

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

app = typer.Typer(help="See and restore the changes to protected paths that were held back.", no_args_is_help=True)

_Names = Annotated[list[str] | None, typer.Argument(metavar="[ID_OR_PATH]...", help="An id, a file or a folder.")]
_MAX_SHOWN_BYTES = 1 << 20


@app.command("list")
def list_(
    names: _Names = None,
    workspace: WorkspaceOption = Path(),
    diff: Annotated[bool, typer.Option("--diff/--no-diff", help="Show what restoring each would change.")] = True,
    as_json: JsonOption = False,
) -> None:
    """List what is held for this workspace and differs from what is there, oldest first."""
    found = [each for each in _proposals(workspace, names or []) if not each.is_in_place]
    if as_json:
        print(json.dumps([_described(each) for each in found]))
    elif not found:
        print("Nothing is set aside for this workspace.")
    else:
        print_table(
            ("ID", "PATH", "WHY"), [(each.held.label, _name(each, workspace), each.held.reason) for each in found]
        )
        for each in found if diff else ():
            print(printable(f"\n{each.held.label}\n{_diff(each)}"), end="")
        print("\nPut one in place with: sandbox set-aside restore ID_OR_PATH")


@app.command()
def restore(names: _Names = None, workspace: WorkspaceOption = Path()) -> None:
    """Put what was held in place, and count it as reviewed. Of several versions of a path, the latest is taken.

    What it replaces is set aside in turn.
    """
    from ..._protection import review

    if not names or not all(name.strip() for name in names):
        raise RequestError("Name what to restore, by id or path. `sandbox set-aside list` shows both.")
    chosen = [each for each in _proposals(workspace, names) if each.held.label in names or not _is_displaced(each)]
    for each in {(each.held.root, each.held.path): each for each in chosen}.values():
        name = printable(_name(each, workspace))
        if each.is_in_place:
            print(f"{name} is in place already.")
            continue
        with closing(Root(each.held.root or workspace)) as root:
            kept = review.restore(root, each.held)
        print(printable(_diff(each)), end="")
        earlier = f" What was there is set aside as {kept if isinstance(kept, str) else kept.label}." if kept else ""
        print(f"Restored {name}.{earlier}")


def _is_displaced(found: "Proposal") -> bool:
    return found.held.reason.endswith("by a restore")


def _proposals(workspace: Path, names: list[str]) -> Iterator["Proposal"]:
    from ..._protection.review import proposal
    from ..._protection.set_aside import everything_held

    with closing(Root(workspace)) as root:
        top = root.path
    unmatched = set(names)
    for held in everything_held():
        full = f"{held.root or top}/{held.path}"
        asked = {each for each in names if each == held.label or f"{full}/".startswith(_folder(top, each))}
        # What an earlier release kept does not say where it belongs.
        is_here = is_within(top, held.workspace or "\0") or (held.root is None and (held.label in names or not names))
        if is_here and (asked or not names) and os.path.isdir(held.root or top):
            unmatched -= asked
            with closing(Root(held.root or top)) as root:
                if held.mode is None or held.file.exists():
                    yield proposal(root, held)
    if unmatched:
        raise RequestError(f"Nothing is set aside as {min(unmatched)!r} for {top}. Run `sandbox set-aside list`.")


def _folder(top: str, name: str) -> str:
    return os.path.normpath(os.path.join(top, name)) + "/"


def _name(found: "Proposal", workspace: Path) -> str:
    held = found.held
    return held.path if held.root in (None, os.path.realpath(workspace)) else f"{held.root}/{held.path}"


def _described(found: "Proposal") -> dict[str, str | None]:
    held = found.held
    file = None if held.mode is None else str(held.file)
    return {
        "id": held.label,
        "root": held.root,
        "path": held.path,
        "reason": held.reason,
        "file": file,
        "diff": _diff(found),
    }


def _diff(found: "Proposal") -> str:
    path, sides = found.held.path.replace("\n", "\\n"), (found.present, found.restored)
    names = [f"{prefix}/{path}" if side else "/dev/null" for prefix, side in zip("ab", sides, strict=True)]
    modes = [stat.filemode(side.mode) if side else None for side in sides]
    heading = f"--- {names[0]}\n+++ {names[1]}\n" + (f"mode {modes[1]}\n" if modes[1] not in (None, modes[0]) else "")
    contents = [side.content if side else b"" for side in sides]
    if any(side and side.is_directory for side in sides):
        return f"{heading}A directory; look at {found.held.file}\n"
    if any(each is None or len(each) > _MAX_SHOWN_BYTES for each in contents):
        return f"{heading}Too large to show; look at {found.held.file}\n"
    before, after = (line_diff.split(each or b"") for each in contents)
    return heading + b"".join(line_diff.hunks(before, after, line_diff.edits(before, after))).decode(
        errors="backslashreplace"
    )
