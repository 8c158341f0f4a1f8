"""The files of a git directory that only go in: hooks, `info/exclude`, `info/attributes` and `shallow`.

A command's change to a hook works inside, and is held for review. Its change to the others stays inside.
"""

import hashlib
import stat

from ..._git.program import lines
from ..._trees.entry import Entry
from ..._trees.write import write_path
from ..._workspace.operations import KEEP_FILE
from ..._workspace.paths import parent_of
from ..check import WAITS, Check
from .base import Base
from .directory import GitDirectory
from .held import HeldWork

_OTHER_FILES = ("info/exclude", "info/attributes", "shallow")
_MAX_HOOKS = 500  # Each is read in every round, and a command can make any number.


class HookExchange:
    def __init__(self, host: GitDirectory, inner: GitDirectory, base: Base, held: HeldWork) -> None:
        self._host = host
        self._inner = inner
        self._base = base
        self._held = held

    def exchange(self, attributes: list[str], check: Check, *, may_hold: bool) -> None:
        """`attributes` are lines that the inner repository's `info/attributes` has after the person's."""
        our_lines = {"info/exclude": [KEEP_FILE], "info/attributes": attributes}
        self._host.watch_folder("info")
        names = {*_OTHER_FILES, *_list_hooks(self._host), *_list_hooks(self._inner), *self._base.files}
        names.update(key for key in self._base.held if _is_hook(key))
        for name in sorted(names):
            wanted = self._hosts_version(name, our_lines.get(name, []))
            self._exchange_file(name, wanted, check, may_hold=may_hold)

    def _hosts_version(self, name: str, our_lines: list[str]) -> Entry | None:
        entry = _load_file(self._host, name)
        if not our_lines:
            return entry
        persons_text = b""
        if entry and entry.text:
            persons_text = entry.text
        return Entry.of(0o100644, persons_text + b"\n" + lines(our_lines))

    def _exchange_file(self, name: str, wanted: Entry | None, check: Check, *, may_hold: bool) -> None:
        inside = _load_file(self._inner, name) if _is_hook(name) else None
        wanted_digest = _digest(wanted)
        inner_digest = _digest(inside)
        value = str(inner_digest)
        changed_on_host = wanted_digest != self._base.files.get(name)
        if changed_on_host or self._held.was_dropped(name, value):
            self._bring_in(name, wanted, wanted_digest)
        elif inner_digest == wanted_digest:
            self._held.release(name)
        elif may_hold and _is_hook(name):
            message = WAITS.format("the change" if inside else "its removal")
            self._held.hold_file(name, inside, value, message, check, None)

    def _bring_in(self, name: str, entry: Entry | None, digest: str | None) -> None:
        _write(self._inner, name, entry)
        if digest:
            self._base.files[name] = digest
        else:
            self._base.files.pop(name, None)
        # It is not released: if the person has replaced a held hook, the command's version stays on their list.
        self._base.held.pop(name, None)


def _is_hook(name: str) -> bool:
    return name.partition("/")[0] == "hooks"


def _list_hooks(directory: GitDirectory) -> list[str]:
    top = directory.entries()
    if "hooks" not in top:
        return []
    if not top["hooks"]:  # It may be a link to a folder of the work tree.
        return ["hooks"]
    files: list[str] = []
    folders = ["hooks"]
    for folder in folders:  # The list grows while it is read.
        for name, is_directory in directory.entries(folder).items():
            if name.endswith(".sample") or len(files) + len(folders) >= _MAX_HOOKS:
                continue
            if is_directory:
                folders.append(f"{folder}/{name}")
            else:
                files.append(f"{folder}/{name}")
    return files


def _load_file(directory: GitDirectory, name: str) -> Entry | None:
    """A folder counts as absent, since its files are compared one by one."""
    entry = directory.load(name)
    if entry and entry.is_directory:
        return None
    return entry


def _digest(entry: Entry | None) -> str | None:
    """It covers the kind of file, whether it may be run, and its content."""
    if entry is None:
        return None
    mode = stat.S_IFMT(entry.mode) | (entry.mode & stat.S_IXUSR)
    return f"{mode:o} {hashlib.sha256(entry.content or b'').hexdigest()}"


def _write(inner: GitDirectory, name: str, entry: Entry | None) -> None:
    if entry and entry.text is not None:
        if parent_of(name):
            inner.make_folder(parent_of(name))
        inner.write(name, entry.text, stat.S_IMODE(entry.mode))
        return
    inner.remove(name)
    if entry and stat.S_ISLNK(entry.mode):
        write_path(inner.root, inner.at(name), entry)
