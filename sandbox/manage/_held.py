"""The files and commits that protection has held back, until a person accepts or drops them."""

import os
import stat
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from datetime import UTC, datetime

from .._base import lines
from .._base.errors import RequestError
from .._base.places import is_within
from .._protection import review, review_commits, set_aside
from .._protection.set_aside import Held
from .._trees.entry import Entry
from .._workspace.resolver import Root

_MAX_SHOWN_BYTES = 1 << 20


@dataclass(frozen=True)
class HeldChange:
    """One version of a protected file, or the commits of one branch. `name` says which, for a person.

    For a file, `path` starts at the directory `root`, and `file` holds the content, unless this is a deletion.
    For commits, `root` is a git directory, and `path` the reference that is to name `commit`.
    What was held together shares an `id`. A `displaced` version is one that an earlier acceptance replaced.
    """

    id: str
    name: str
    root: str | None
    path: str
    reason: str
    created: datetime = field(compare=False)  # It moves when something else with this id is dropped.
    file: str | None
    commit: str | None
    displaced: bool
    _held: Held = field(repr=False, compare=False)
    _workspace: str = field(repr=False, compare=False)


@dataclass(frozen=True)
class Accepted:
    """For commits, `summary` says what became of the branch. For a file, `replaced` is where the old version is."""

    summary: str | None = None
    replaced: str | None = None


def list_held(
    workspace: str | os.PathLike[str], names: Sequence[str] = (), *, include_in_place: bool = False
) -> list[HeldChange]:
    """What is held for a workspace and differs from what is there, oldest first.

    Args:
        names: Only these. Each is an id, a branch, a file or a folder.
        include_in_place: Also what no longer differs.

    Raises:
        RequestError: Nothing is held under one of the names.
    """
    if isinstance(names, str) or not all(name.strip() for name in names):
        raise RequestError("`names` is a list of ids, branches and paths, none of which is empty.")
    with closing(Root(workspace)) as root:
        top = root.path
    found = []
    unmatched = set(names)
    for held in set_aside.everything_held():
        matching = {name for name in names if _is_meant(held, name, top)}
        if (names and not matching) or not _belongs_here(held, names, top):
            continue
        unmatched -= matching
        if change := _described(held, top):
            found.append(change)
    if unmatched:
        raise RequestError(f"Nothing is set aside as {min(unmatched)!r} for {top}. Run `sandbox set-aside list`.")
    return [change for change in found if include_in_place or not is_in_place(change)]


def is_in_place(change: HeldChange) -> bool:
    """Whether the host has it by now. Accepting commits, for one, also puts their files in place."""
    if change.commit:
        return review_commits.is_in_history(change._held)
    with _root_of(change) as root:
        return review.proposal(root, change._held).is_in_place


def diff_held(change: HeldChange) -> str:
    """What accepting it would change. The text is untrusted, and may hold control characters."""
    if change.commit:
        return review_commits.describe(change._held)
    with _root_of(change) as root:
        proposal = review.proposal(root, change._held)
    heading = _heading(change.path, proposal.present, proposal.restored)
    sides = (proposal.present, proposal.restored)
    if any(side and side.is_directory for side in sides):
        return f"{heading}A directory; look at {change._held.file}\n"
    contents = [side.content if side else b"" for side in sides]
    if any(each is None or len(each) > _MAX_SHOWN_BYTES for each in contents):
        return f"{heading}Too large to show; look at {change._held.file}\n"
    before, after = (lines.split(each or b"") for each in contents)
    hunks = b"".join(lines.hunks(before, after, lines.edits(before, after)))
    return heading + hunks.decode(errors="backslashreplace")


def accept_held(change: HeldChange) -> Accepted:
    """Put it in place, and count it as reviewed. Programs on the host will obey it. What it replaces is set aside."""
    if change.commit:
        return Accepted(summary=review_commits.accept(change._held))
    with _root_of(change) as root:
        kept = review.restore(root, change._held)
    if kept is None or isinstance(kept, str):
        return Accepted(replaced=kept)
    return Accepted(replaced=kept.label)


def drop_held(change: HeldChange) -> None:
    """Delete it. Commands then see the host's version again."""
    if change.commit:
        review_commits.discard(change._held)
    else:
        set_aside.drop(change._held)


def _root_of(change: HeldChange) -> closing[Root]:
    return closing(Root(change.root or change._workspace))


def _belongs_here(held: Held, names: Sequence[str], top: str) -> bool:
    if held.root is None:  # What an earlier release kept does not say where it belongs.
        return not names or held.label in names
    return bool(held.workspace) and is_within(top, str(held.workspace)) and os.path.isdir(held.root)


def _is_meant(held: Held, name: str, top: str) -> bool:
    if name == held.label:
        return True
    if held.commit:
        return name in (held.path, _branch(held))
    return is_within(f"{held.root or top}/{held.path}", os.path.normpath(os.path.join(top, name)))


def _branch(held: Held) -> str:
    return held.path.removeprefix("refs/").removeprefix("heads/")


def _name(held: Held, top: str) -> str:
    if held.commit:
        return _branch(held) if held.root == f"{top}/.git" else f"{_branch(held)} in {held.root}"
    return held.path if held.root in (None, top) else f"{held.root}/{held.path}"


def _described(held: Held, top: str) -> HeldChange | None:
    """None if it has gone: a running sandbox replaces a version by a newer one."""
    has_content = held.mode is not None
    if has_content and not held.file.exists():
        return None
    try:
        created = datetime.fromtimestamp(held.time, UTC)
    except FileNotFoundError:
        return None
    return HeldChange(
        id=held.label,
        name=_name(held, top),
        root=held.root,
        path=held.path,
        reason=held.reason,
        created=created,
        file=str(held.file) if has_content else None,
        commit=held.commit,
        displaced=held.reason == review.DISPLACED,
        _held=held,
        _workspace=top,
    )


def _heading(path: str, before: Entry | None, after: Entry | None) -> str:
    path = path.replace("\n", "\\n")
    old_name = f"a/{path}" if before else "/dev/null"
    new_name = f"b/{path}" if after else "/dev/null"
    heading = f"--- {old_name}\n+++ {new_name}\n"
    if after and (before is None or before.mode != after.mode):
        heading += f"mode {stat.filemode(after.mode)}\n"
    return heading
