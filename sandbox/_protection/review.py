"""The person's side of a held file: what accepting it would change, and accepting it."""

import os
import stat
from contextlib import closing
from typing import NamedTuple

from .._base.errors import RequestError
from .._git import config
from .._git.layout import Layout
from .._trees.copying import copy_tree
from .._trees.entry import Entry
from .._trees.read import load, status_at
from .._trees.write import write_path
from .._workspace.operations import is_placeholder
from .._workspace.resolver import Root
from .._workspace.rules import is_inside_git
from .exchange.gate import blobs_of
from .ledger import Ledger, scope_of
from .open_sandbox import OpenSandbox
from .set_aside import Held, HeldChanges, drop

DISPLACED = "yours, replaced by a restore"


class Proposal(NamedTuple):
    """What the host has now, and what it would have if the held change were accepted."""

    held: Held
    present: Entry | None
    restored: Entry | None

    @property
    def is_in_place(self) -> bool:
        if self.restored and self.restored.is_directory:
            return False  # Two directories are equal as entries whatever they hold.
        return self.present == self.restored


def load_unless_placeholder(root: Root, path: str) -> Entry | None:
    status = status_at(root, path)
    if status and is_placeholder(status):
        return None
    return load(root, path)


def proposal(root: Root, held: Held) -> Proposal:
    present = load_unless_placeholder(root, held.path)
    restored = held.read()
    if restored and held.base is not None and present and present.text is not None:
        merged = _merge_configuration(held.base, restored.content or b"", present.text)
        if merged is not None:
            restored = Entry.of(present.mode, merged)
    return Proposal(held, present, restored)


def _merge_configuration(base: bytes, held: bytes, present: bytes) -> bytes | None:
    """Change only the keys that were held, since others may have changed by now. None if a version is malformed."""
    try:
        held_changes = config.changes(config.by_key(config.parse(base)), config.by_key(config.parse(held)))
        present_settings = config.by_key(config.parse(present))
        missing = {key: values for key, values in held_changes.items() if values != present_settings.get(key, [])}
        return config.with_values(present, missing) if missing else present
    except ValueError:
        return None


def restore(root: Root, held: Held) -> Held | str | None:
    """Accept a held file. Returns where what it replaced is kept."""
    _require_unmistakable(root, held)
    _, present, restored = proposal(root, held)
    if restored:
        if not (restored.is_file or restored.is_link or restored.is_directory):
            raise RequestError(f"{held.path!r} was a FIFO, a socket or a device, so there is nothing to restore.")
        # The approval comes first, or a running sandbox could see the write and undo it.
        approve(f"{root.path}/{held.path}", restored)
    kept = _set_aside_present(root, held, present, restored) if present else None
    if restored and restored.is_directory:
        write_path(root, held.path, Entry(stat.S_IFDIR | 0o700))
        with closing(Root(held.file)) as source, closing(root.below(held.path)) as target:
            copy_tree(source, target)
    elif restored:
        mode_without_set_id = restored.mode & ~(stat.S_ISUID | stat.S_ISGID)
        write_path(root, held.path, restored._replace(mode=mode_without_set_id))
    drop(held)
    return kept


def _set_aside_present(root: Root, held: Held, present: Entry, restored: Entry | None) -> Held | str:
    held_changes = HeldChanges(root, held.workspace or root.path)
    if present.text is not None and restored and restored.text is not None:
        return held_changes.keep(held.path, present, DISPLACED)  # A file replaces a file with no gap in between.
    return held_changes.take(held.path, DISPLACED)


def _require_unmistakable(root: Root, held: Held) -> None:
    """A running sandbox takes a change for the person's only if a mount covers it, or if the ledger approves it."""
    is_deletion = held.mode is None
    can_be_approved = not is_deletion and not is_inside_git(held.path) and Layout().around(root.path) is not None
    with closing(OpenSandbox(root.path, os.fstat(root.fd).st_ino)) as sandbox:
        if not can_be_approved and sandbox.is_in_reach_of_others(held.path):
            raise RequestError(
                f"A command is running in a sandbox on {root.path}, which could take this for its doing. "
                "Restore it when the command has ended."
            )


def approve(path: str, entry: Entry) -> None:
    """Note in the ledger that this version of the file at an absolute path is the person's."""
    repository = Layout().around(os.path.dirname(path))
    if repository is None or not repository.work_tree:
        return
    name = os.path.relpath(path, repository.work_tree)
    with closing(Ledger()) as ledger:
        for blob in blobs_of(entry, repository.object_format):
            ledger.add(scope_of(repository.common_directory), "approved", blob.key(name))
        ledger.write()
