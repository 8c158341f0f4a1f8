"""The person's side of what was set aside: what restoring it would change, and doing so."""

import os
import shutil
import stat
from contextlib import closing, suppress
from typing import NamedTuple

from .._base.errors import RequestError
from .._git import config
from .._git.layout import Layout
from .._policy.sections import Filesystem
from .._workspace.resolver import Root
from .._workspace.rules import PathRules
from .authorship import Authorship
from .copies import Copy, put, read_copy
from .ledger import Ledger
from .session import Session
from .set_aside import Held, Shelf


class Proposal(NamedTuple):
    held: Held
    present: Copy | None
    restored: Copy | None

    @property
    def is_in_place(self) -> bool:
        return self.present == self.restored and not (self.restored and self.restored.is_directory)


def proposal(root: Root, held: Held) -> Proposal:
    present, restored = read_copy(root, held.path), held.read()
    if restored and held.base is not None and present and present.text is not None:
        with suppress(ValueError):  # only the keys that were held, since others may have changed by now
            old, new = (config.by_key(config.parse(each)) for each in (held.base, restored.content or b""))
            now = config.by_key(config.parse(present.text))
            changes = {key: each for key, each in config.changes(old, new).items() if each != now.get(key, [])}
            restored = present._replace(content=config.with_values(present.text, changes) if changes else present.text)
    return Proposal(held, present, restored)


def restore(root: Root, held: Held) -> Held | str | None:
    """Returns where what it replaced is kept."""
    with closing(Session(root.path, os.fstat(root.fd).st_ino)) as session:
        if session.busy_since() is not None and not _is_approvable(root, held):
            raise RequestError(
                f"A command is running in a sandbox on {root.path}, which could take this for its doing. "
                "Restore it when the command has ended."
            )
    _, present, restored = proposal(root, held)
    if restored and stat.S_IFMT(restored.mode) not in (stat.S_IFREG, stat.S_IFLNK, stat.S_IFDIR):
        raise RequestError(f"{held.path!r} was a FIFO, a socket or a device, so there is nothing to restore.")
    if restored:
        _approve(root, held.path, restored)
    shelf = Shelf(root, held.workspace or root.path)
    kept: Held | str | None = None
    if present and present.text is not None and restored and restored.text is not None:
        kept = shelf.keep(held.path, present, "yours, replaced by a restore")
    elif present:
        kept = shelf.take(held.path, "yours, replaced by a restore")
    if restored and restored.is_directory:
        with root.reached(held.path) as location:
            root.make_parents(location)
        shutil.copytree(held.file, f"{root.path}/{held.path}", symlinks=True)
    elif restored:
        put(root, held.path, restored._replace(mode=restored.mode & ~(stat.S_ISUID | stat.S_ISGID)))
    return kept


def _is_approvable(root: Root, held: Held) -> bool:
    """An approval is on record only for a file of a work tree."""
    is_in_git = PathRules(Filesystem()).inside_git(held.path) is not None
    return held.mode is not None and not is_in_git and Layout().around(root.path) is not None


def _approve(root: Root, path: str, copy: Copy) -> None:
    layout, full = Layout(), f"{root.path}/{path}"
    repository = layout.around(os.path.dirname(full))
    if repository and repository.work_tree and not copy.is_directory:
        with closing(Ledger()) as ledger:
            authorship = Authorship(layout, repository, ledger, PathRules(Filesystem()), lambda path: iter(()))
            authorship.approve(os.path.relpath(full, repository.work_tree), copy)
            ledger.write()
