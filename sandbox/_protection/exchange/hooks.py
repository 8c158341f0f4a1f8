"""The files of a git directory that only go in. A command's change to a hook works inside, and waits for review."""

import hashlib
import stat

from ..._git.program import lines
from ..._trees.entry import Entry
from ..._trees.write import write_path
from ..._workspace.operations import KEEP_FILE
from ..._workspace.paths import parent_of
from ..look import WAITS, Look
from .base import Base
from .directory import GitDirectory
from .holding import Holding

_OTHERS = ("info/exclude", "info/attributes", "shallow")
_MAX_HOOKS = 500


def _hooks(directory: GitDirectory) -> list[str]:
    is_folder = directory.entries().get("hooks")
    found = ["hooks"] if is_folder is False else []
    folders = ["hooks"] if is_folder else []
    for folder in folders:  # It grows as it is read.
        for name, is_directory in directory.entries(folder).items():
            if len(found) + len(folders) < _MAX_HOOKS and not name.endswith(".sample"):
                (folders if is_directory else found).append(f"{folder}/{name}")
    return found


def _digest(copy: Entry | None) -> str | None:
    if copy is None:
        return None
    return f"{stat.S_IFMT(copy.mode) | copy.mode & 0o100:o} {hashlib.sha256(copy.content or b'').hexdigest()}"


def exchange_hooks(
    host: GitDirectory,
    inner: GitDirectory,
    base: Base,
    holding: Holding,
    attributes: list[str],
    look: Look,
    *,
    holds: bool,
) -> None:
    """`attributes` are lines that the inner repository has after the person's."""
    our_lines = {"info/exclude": [KEEP_FILE], "info/attributes": attributes}
    host.entries("info")
    for name in sorted({*_OTHERS, *_hooks(host), *_hooks(inner), *base.files, *filter(_is_hook, base.held)}):
        theirs = host.copy(name)
        if our_lines.get(name):
            persons = (theirs and theirs.text) or b""
            theirs = Entry.of(0o100644, persons + b"\n" + lines(our_lines[name]))
        if theirs and theirs.is_directory:
            theirs = None
        digest = _digest(theirs)
        ours = inner.copy(name) if _is_hook(name) else None
        value = _digest(None if ours and ours.is_directory else ours)
        if digest != base.files.get(name) or holding.was_dropped(name, str(value)):
            _write(inner, name, theirs)
            base.files.pop(name, None)
            base.files |= {name: digest} if digest else {}
            base.held.pop(name, None)  # If the person has replaced a held hook, the command's stays on the list.
        elif value == digest:
            holding.release(name)
        elif holds and _is_hook(name):
            message = WAITS.format("the change" if value else "its removal")
            holding.hold_file(name, ours if value else None, str(value), message, look, None)


def _is_hook(name: str) -> bool:
    return name.partition("/")[0] == "hooks"


def _write(inner: GitDirectory, name: str, copy: Entry | None) -> None:
    if copy and copy.text is not None:
        if parent_of(name):
            inner.make_folder(parent_of(name))
        inner.write(name, copy.text, stat.S_IMODE(copy.mode))
        return
    inner.remove(name)
    if copy and stat.S_ISLNK(copy.mode):
        write_path(inner.root, inner.at(name), copy)
