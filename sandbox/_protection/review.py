"""The person's side of what is held: what accepting it would change, and accepting or dropping it."""

import os
import shutil
import stat
from contextlib import closing, suppress
from typing import NamedTuple

from .._base.errors import RequestError
from .._git import config
from .._git.layout import Layout
from .._trees.entry import Entry
from .._trees.read import load, status_at
from .._trees.write import write_path
from .._workspace.operations import is_placeholder
from .._workspace.resolver import Root
from .._workspace.rules import is_inside_git
from .exchange.gate import blobs_of
from .ledger import Ledger, scope_of
from .session import Session
from .set_aside import Held, Shelf, drop

DISPLACED = "yours, replaced by a restore"


class Proposal(NamedTuple):
    held: Held
    present: Entry | None
    restored: Entry | None

    @property
    def is_in_place(self) -> bool:
        return self.present == self.restored and not (self.restored and self.restored.is_directory)


def proposal(root: Root, held: Held) -> Proposal:
    status = status_at(root, held.path)
    present = None if status and is_placeholder(status) else load(root, held.path)
    restored = held.read()
    if restored and held.base is not None and present and present.text is not None:
        with suppress(ValueError):  # only the keys that were held, since others may have changed by now
            old, new = (config.by_key(config.parse(each)) for each in (held.base, restored.content or b""))
            now = config.by_key(config.parse(present.text))
            changes = {key: each for key, each in config.changes(old, new).items() if each != now.get(key, [])}
            restored = Entry.of(present.mode, config.with_values(present.text, changes) if changes else present.text)
    return Proposal(held, present, restored)


def restore(root: Root, held: Held) -> Held | str | None:
    """Returns where what it replaced is kept."""
    require_unmistakable(root, held)
    _, present, restored = proposal(root, held)
    if restored and stat.S_IFMT(restored.mode) not in (stat.S_IFREG, stat.S_IFLNK, stat.S_IFDIR):
        raise RequestError(f"{held.path!r} was a FIFO, a socket or a device, so there is nothing to restore.")
    if restored:
        approve(f"{root.path}/{held.path}", restored)
    shelf = Shelf(root, held.workspace or root.path)
    kept: Held | str | None = None
    if present and present.text is not None and restored and restored.text is not None:
        kept = shelf.keep(held.path, present, DISPLACED)
    elif present:
        kept = shelf.take(held.path, DISPLACED)
    if restored and restored.is_directory:
        with root.reached(held.path) as location:
            root.make_parents(location)
        shutil.copytree(held.file, f"{root.path}/{held.path}", symlinks=True, dirs_exist_ok=True)
    elif restored:
        write_path(root, held.path, restored._replace(mode=restored.mode & ~(stat.S_ISUID | stat.S_ISGID)))
    drop(held)
    return kept


def require_unmistakable(root: Root, held: Held) -> None:
    """A running sandbox takes a change for the person's if a mount covers it, or if the ledger approves it."""
    is_approvable = held.mode is not None and not is_inside_git(held.path) and Layout().around(root.path) is not None
    with closing(Session(root.path, os.fstat(root.fd).st_ino)) as session:
        if not is_approvable and session.is_in_reach_of_others(held.path):
            raise RequestError(
                f"A command is running in a sandbox on {root.path}, which could take this for its doing. "
                "Restore it when the command has ended."
            )


def approve(path: str, copy: Entry) -> None:
    repository = Layout().around(os.path.dirname(path))
    if repository and repository.work_tree:
        name = os.path.relpath(path, repository.work_tree)
        with closing(Ledger()) as ledger:
            for blob in blobs_of(copy, repository.object_format):
                ledger.add(scope_of(repository.common_directory), "approved", blob.key(name))
            ledger.write()
