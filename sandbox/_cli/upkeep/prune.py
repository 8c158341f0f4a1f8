"""`sandbox prune`."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from ... import manage
from ..._base.places import state_root
from ..._base.text import printable
from ..endings import complain
from ..options import JsonOption, mebibytes, print_table


def prune(
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Remove nothing, and only show what the state directory holds.")
    ] = False,
    images: Annotated[
        bool,
        typer.Option("--images", help="Also remove the images that were pulled with no daemon and are not in use."),
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Remove what killed programs have left, and show what the state directory holds. Your work is never removed.

    Containers whose owner has gone go too, but not those of another machine or container. --json prints the ids of the
    removed containers, or with --dry-run what the state directory holds.
    """
    if dry_run:
        if as_json:
            print(json.dumps([asdict(each) for each in manage.state_usage()]))
        else:
            _print_usage()
        return
    results = {each.kind: each for each in manage.prune(images=images)}
    if as_json:
        print(json.dumps(results["containers"].removed))
    else:
        removals = [_described(each) for each in results.values() if each.removed]
        print(printable("\n".join(removals) or "Removed nothing."), end="\n\n")
        _print_usage()
    for each in results.values():
        if each.state != "done":
            complain(f"Pruning of {each.kind} {'was skipped' if each.state == 'skipped' else 'failed'}: {each.reason}")
    if any(each.state == "failed" for each in results.values()):
        raise typer.Exit(1)


def _described(pruned: "manage.Pruned") -> str:
    what = pruned.kind
    if what == "running":  # The kind's own name would read as if a live sandbox had been ended.
        what = "the `sandbox ps` entries of programs that had been killed"
    return f"Removed {what}: {', '.join(pruned.removed)}."


def _print_usage() -> None:
    found = manage.state_usage()
    total = mebibytes(sum(each.bytes for each in found))
    print(printable(f"The state directory, {state_root()}, holds {total}."))
    if found:
        rows = [(each.kind, f"{each.count:,}", mebibytes(each.bytes), each.command or "-") for each in found]
        print_table(("KIND", "COUNT", "SIZE", "TO LIST OR FREE"), rows)
