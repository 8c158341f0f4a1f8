"""`sandbox checkpoint`, `sandbox diff`, `sandbox rollback`, and the question that `sandbox run --review` asks."""

import json
import os
import select
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

import typer

from ... import RequestError, SandboxPolicy, SyncSandbox, manage
from ..._base.text import printable
from ..choices import remote
from ..endings import complain
from ..options import IdOption, JsonOption, PolicyOption, ServerOption, WorkspaceOption
from ..patch_output import patch_output

if TYPE_CHECKING:
    from ... import Change, Checkpoint
    from ...manage import Checkpoints, Diff

_Id = Annotated[
    str | None, typer.Argument(metavar="ID", help="A checkpoint's id, or its start. Default: your latest, or a run's.")
]
_BOLD, _RED, _GREEN, _YELLOW, _CYAN = "1", "31", "32", "1;33", "36"
_LINE_COLOURS = {b"-": _RED, b"+": _GREEN, b"@": _CYAN}
_MAX_ANSWERS = 5
_MAX_NAMED = 20
_Line = tuple[str, str]  # untrusted text, and its colour


def checkpoint(
    label: Annotated[str, typer.Argument(metavar="LABEL", help="A note to know it by.", show_default=False)] = "",
    include_ignored: Annotated[bool, typer.Option("--include-ignored", help="Also what .gitignore names.")] = False,
    show: Annotated[bool, typer.Option("--list", help="List the checkpoints instead.")] = False,
    prune: Annotated[bool, typer.Option("--prune", help="Drop old checkpoints instead.")] = False,
    keep: Annotated[int | None, typer.Option(metavar="N", help="How many --prune keeps (10).")] = None,
    workspace: WorkspaceOption = Path(),
    policy: PolicyOption = "default",
    as_json: JsonOption = False,
    server: ServerOption = None,
    id: IdOption = None,
) -> None:
    """Save the workspace as it is now, and print the checkpoint's id."""
    if [bool(label or include_ignored), show, prune].count(True) > 1 or (keep is not None and not prune):
        raise RequestError("Give one of: a label and --include-ignored; --list; --prune and --keep.")
    with _on_a_server(server, id) or manage.open_checkpoints(workspace, SandboxPolicy.find(policy)) as history:
        if show:
            found = history.checkpoints()
            print(_as_json(found) if as_json else "\n".join(map(_listed, found)) or "No checkpoints yet.")
            return
        if prune:
            dropped = history.prune_checkpoints() if keep is None else history.prune_checkpoints(keep)
            if as_json:
                print(_as_json(dropped))
            else:
                print(f"Checkpoints dropped: {len(dropped)}. Kept: {len(history.checkpoints())}.")
            return
        taken = history.checkpoint(label, include_ignored=include_ignored)
    print(taken.model_dump_json() if as_json else taken.id)
    _write(sys.stderr, ((f"Not saved (too large, too deep or unreadable): {path}", _YELLOW) for path in taken.unsaved))


def diff(
    since: _Id = None,
    stat: Annotated[bool, typer.Option("--stat", help="One line for each path.")] = False,
    workspace: WorkspaceOption = Path(),
    policy: PolicyOption = "default",
    as_json: JsonOption = False,
    server: ServerOption = None,
    id: IdOption = None,
) -> None:
    """Show what has changed since a checkpoint, or in a private view: by default the latest of either.

    Into a file or a pipe, this writes a patch for `git apply`.
    """
    if stat and as_json:
        raise RequestError("Give --stat or --json, not both.")
    if id and not server:
        raise RequestError(
            f"--id names a sandbox on a server. Give --server too, or for a view or a checkpoint: sandbox diff {id}"
        )
    if box := _on_a_server(server, id):
        with box:
            if stat or as_json:
                _print_changes(box.changes(since), as_json)
            else:
                _print_patch(box, since)
        return
    with manage.open_checkpoints(workspace, SandboxPolicy.find(policy)) as history:
        if view_id := _view_meant(history, since, workspace):
            with manage.open_view(view_id, on_notice=complain) as view:
                _print_diffs(view.diffs(), stat=stat, as_json=as_json)
                if work := view.unapplied_commits():
                    line = printable(f"Commits that only the view has: {', '.join(work)}")
                    print(line, file=sys.stdout if stat else sys.stderr)
        elif not _print_diffs(history.diffs(since), stat=stat, as_json=as_json) and not as_json:
            _write(sys.stderr, _never_saved("Changed, but not in the checkpoint", history.changes_not_covered(since)))


def _on_a_server(server: str | None, id: str | None) -> SyncSandbox | None:
    if server and not id:
        raise RequestError("Checkpoints belong to one sandbox of the server. Name it with --id, or unset SANDBOX_URL.")
    return SyncSandbox.remote(**found) if (found := remote(server, id)) else None


def _print_patch(box: SyncSandbox, since: str | None) -> None:
    if not sys.stdout.isatty():
        with patch_output() as output:
            box.write_patch(output, since)
        return
    import tempfile

    with tempfile.TemporaryFile() as patch:
        box.write_patch(patch, since)
        patch.seek(0)
        _write(sys.stdout, _coloured(patch))
    _write(sys.stdout, _summary(box.changes(since)))


def _coloured(lines: Iterable[bytes]) -> Iterator[_Line]:
    return (
        (line.removesuffix(b"\n").decode(errors="backslashreplace"), _LINE_COLOURS.get(line[:1], "")) for line in lines
    )


def _view_meant(history: "Checkpoints", start: str | None, workspace: Path) -> str | None:
    """The view that `start` names. Without one, the workspace's latest view, unless a checkpoint is later."""
    if start is not None:
        prefix = start.strip().lower()
        if prefix and any(view.id.startswith(prefix) or view.name == start for view in manage.list_views()):
            return start
        return None
    taken = [each.created for each in history.checkpoints() if not each.automatic]
    views = manage.list_views(workspace)
    if views and all(views[-1].created > created for created in taken):
        return views[-1].id
    return None


def _print_diffs(diffs: Iterable["Diff"], *, stat: bool, as_json: bool) -> bool:
    """Returns whether anything has changed."""
    if not (stat or as_json):
        return _show(sys.stdout, diffs) if sys.stdout.isatty() else _write_patch(diffs)
    return _print_changes([each.change for each in diffs], as_json)


def _print_changes(changes: list["Change"], as_json: bool) -> bool:
    if as_json:
        print(json.dumps([change.model_dump(mode="json") for change in changes]))
    else:
        _write(sys.stdout, [*map(_heading, changes), *_summary(changes)])
    return bool(changes)


def rollback(
    to: _Id = None,
    workspace: WorkspaceOption = Path(),
    policy: PolicyOption = "default",
    as_json: JsonOption = False,
    server: ServerOption = None,
    id: IdOption = None,
) -> None:
    """Put the workspace back as it was at a checkpoint. What that replaces is saved first."""
    with _on_a_server(server, id) or manage.open_checkpoints(workspace, SandboxPolicy.find(policy)) as history:
        earlier = history.checkpoints()
        replaced = history.rollback(to)
    print(replaced.model_dump_json() if as_json else _rolled_back(replaced, earlier))


def require_reviewer() -> None:
    with _terminal():
        pass


def review(history: "Checkpoints", since: "Checkpoint") -> None:
    """Show the changes on the controlling terminal, and roll them back unless the user keeps them."""
    with _terminal() as (keyboard, screen):
        left_out = "git's history is" if since.include_ignored else "Ignored files and git's history are"
        _write(screen, [(f"{left_out} neither shown nor rolled back.", _YELLOW)])
        try:
            if not _show(screen, history.diffs(since)) or _wants_to_keep(keyboard, screen):
                return
        except (KeyboardInterrupt, OSError):  # nobody has approved them
            pass
    print(f"\n{_rolled_back(history.rollback(since), [since])}", file=sys.stderr)


@contextmanager
def _terminal() -> Iterator[tuple[TextIO, TextIO]]:
    """Not stdin and stdout: those belong to the command."""
    try:
        fd = os.open("/dev/tty", os.O_RDWR)
    except OSError:
        raise RequestError(
            "--review needs a terminal to ask on. Use `sandbox checkpoint`, `sandbox diff` and `sandbox rollback`."
        ) from None
    with open(fd, errors="replace") as keyboard, open(fd, "w", errors="backslashreplace", closefd=False) as screen:
        yield keyboard, screen


def _wants_to_keep(keyboard: TextIO, screen: TextIO) -> bool:
    import termios

    termios.tcflush(keyboard, termios.TCIFLUSH)  # what was typed for the command is no answer
    for _ in range(_MAX_ANSWERS):
        print("Keep these changes? [y/n] ", end="", file=screen, flush=True)
        while not select.select([keyboard], [], [], 0.2)[0]:
            pass  # Python would not act on a Ctrl-C that came just before a blocking read
        line = keyboard.readline()
        if not line or line.strip().lower() in ("y", "yes", "n", "no"):
            return line.strip().lower().startswith("y")
    return False


def _as_json(found: list["Checkpoint"]) -> str:
    return json.dumps([each.model_dump(mode="json") for each in found])


def _listed(each: "Checkpoint") -> str:
    return f"{each.id}  {each.created.astimezone():%Y-%m-%d %H:%M:%S}  {each.files:>7,} files  {each.label}".rstrip()


def _rolled_back(replaced: "Checkpoint", earlier: list["Checkpoint"]) -> str:
    """The latest checkpoint may be days old, so the person is told which one it was."""
    lines = [text for text, _ in _never_saved("Not brought back", replaced.not_restored)]
    for each in earlier:
        if replaced.label.endswith(each.id):  # A rollback names its target there.
            lines.append(
                f"The checkpoint is from {each.created.astimezone():%Y-%m-%d %H:%M:%S}: {each.label or each.id}"
            )
    lines.append(f"Rolled back. To undo that: sandbox rollback {replaced.id}")
    return "\n".join(printable(line.replace("\n", "\\n")) for line in lines)


def _never_saved(heading: str, paths: tuple[str, ...]) -> list[_Line]:
    lines = []
    for path in paths[:_MAX_NAMED]:
        is_history = path.rpartition("/")[2] == ".git"
        why = (
            "checkpoints hold only files, so commits are left as they are"
            if is_history
            else "ignored; `checkpoint --include-ignored` saves it"
        )
        lines.append((f"{heading}: {path} ({why})", _YELLOW))
    if len(paths) > _MAX_NAMED:
        lines.append((f"{heading}: {len(paths) - _MAX_NAMED:,} more", _YELLOW))
    return lines


def _write(stream: TextIO, lines: Iterable[_Line]) -> None:
    coloured = stream.isatty() and not os.environ.get("NO_COLOR")
    for untrusted, colour in lines:
        text = printable(untrusted.replace("\n", "\\n"))
        stream.write(f"\x1b[{colour}m{text}\x1b[0m\n" if coloured and colour else f"{text}\n")
    stream.flush()


def _show(stream: TextIO, diffs: Iterable["Diff"]) -> bool:
    """Returns whether anything has changed."""
    changes = []
    for each in diffs:
        changes.append(each.change)
        _write(stream, [(_heading(each.change)[0], _BOLD)])
        _write(stream, _coloured(each.hunks()))
    _write(stream, _summary(changes))
    return bool(changes)


def _write_patch(diffs: Iterable["Diff"]) -> bool:
    """Returns whether anything has changed."""
    changed = False
    with patch_output() as output:
        for each in diffs:
            changed = True
            output.writelines(each.patch())
            omitted = [(f"Not in the patch: {each.change.path} ({each.omission})", _YELLOW)] if each.omission else []
            _write(sys.stderr, [*omitted, *_warnings(each.change)])
    return changed


def _heading(change: "Change") -> _Line:
    notes: list[str] = [change.kind] if change.kind != "file" else []
    if change.hidden:
        notes.append("hidden by the policy")
    if change.binary:
        notes.append("binary")
    if change.old_mode and change.new_mode and change.old_mode != change.new_mode:
        notes.append(f"mode {change.old_mode} to {change.new_mode}")
    elif change.status == "added" and change.kind == "file" and int(change.new_mode or "0", 8) & 0o111:
        notes.append("executable")
    if change.insertions or change.deletions:
        notes.append(f"+{change.insertions} -{change.deletions}")
    return f"{change.status:<8}  {change.path}" + (f"  ({', '.join(notes)})" if notes else ""), ""


def _warnings(change: "Change") -> list[_Line]:
    return [(f"! {change.path}: {flag.reason}", _YELLOW) for flag in change.flags]


def _summary(changes: list["Change"]) -> list[_Line]:
    """The flags come last, where a long diff cannot push them off the screen."""
    if not changes:
        return [("No changes.", "")]
    insertions, deletions = sum(each.insertions for each in changes), sum(each.deletions for each in changes)
    total = f"{len(changes):,} {'change' if len(changes) == 1 else 'changes'}, +{insertions:,} -{deletions:,}"
    return [("", ""), (total, _BOLD), *(line for change in changes for line in _warnings(change))]
