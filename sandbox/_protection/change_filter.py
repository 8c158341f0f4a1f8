"""Decides how much of a command's change to a protected path may reach the host. Paths are absolute here.

In each function, `old` is the person's version and `new` is the command's. None stands for nothing at that path.
"""

import os
import posixpath
import re
import stat
from functools import partial

from .._base.places import is_within
from .._git.config import Setting
from .._git.program import GitError
from .._trees.entry import Entry
from . import harmless_settings as inert
from .exchange.gate import Provenance
from .exchange.unfinished import without_programs
from .registry import Registry

# A branch of a submodule may be named `config` or `hooks/x`. With an id or a reflog in it, that file does nothing.
_REFERENCE = re.compile(rb"[0-9a-f]{40,64}\n|(?:[0-9a-f]{40,64} [0-9a-f]{40,64} [^\n]*\n)*+")
# A `.git` file. It may have `..` only at the start, since after a link that would lead somewhere else than it seems to.
_GIT_FILE = re.compile(rb"gitdir: ((?:\.\./)*|/)((?:(?!\.\./)[^\0\r\n/]+/)*[^\0\r\n/]+)\n?")
_EXECUTABLE = 0o111


class ChangeFilter:
    def __init__(self, registry: Registry, writable: list[str]) -> None:
        """`writable` are the directories in which commands can make a repository."""
        self.registry = registry
        self._writable = writable
        self._new_configurations: set[str] = set()  # These belong to repositories that commands are making.
        self._last_allowed: dict[str, Entry | None] = {}  # The last version that a command has brought to each path.

    def allowed_version(self, path: str, old: Entry | None, new: Entry | None) -> Entry | None:
        """What may stand at `path`: `new`, or `old`, or a file of git's with only the harmless changes."""
        found = self.registry.locate(path)
        if found is None:
            return old
        tree, name = found
        rules = tree.rules
        if old is None or old.is_directory:
            # A directory does nothing by itself, and what it holds is judged in turn.
            if new is None:
                return None
            if new.is_directory:
                return old or new
        for entry in (old, new):
            if entry and (entry.content is None or rules.is_protected_by_operator(name, entry.is_directory)):
                return old
        if rules.is_git_control(name):
            return self._allowed_git_file(path, old, new)
        if rules.inside_git(name) == "":
            return new if self._is_harmless_dot_git_file(path, old, new) else old
        work_tree = rules.sole_work_tree(name)
        if new is None and work_tree and not os.path.lexists(f"{tree.root}/{work_tree}/.git"):
            return None  # It has gone with its whole work tree.
        if rules.inside_git(name) is None and self._is_from_persons_history(path, old, new):
            return new
        return old

    def _allowed_git_file(self, path: str, old: Entry | None, new: Entry | None) -> Entry | None:
        """For a file that tells git which programs to run, or where else to look."""
        directory, _, name = path.rpartition("/")
        if name in ("git-rebase-todo", "alternates"):
            if new is None:
                return None
            if new.text is None:
                return old
            if name == "git-rebase-todo":
                return _without_new_programs(old, new)
            return new if self._are_harmless_alternates(path, old, new) else old
        git_directory = directory.partition("/hooks/")[0].removesuffix("/hooks")
        if new is None and not os.path.lexists(f"{git_directory}/HEAD"):
            return None  # It has gone with the whole repository. The caller keeps a copy.
        if old and old.text is None:
            return old
        if re.search("/(refs|logs)/", path) and all(_is_reference(entry) for entry in (old, new) if entry):
            return new
        if new is None or new.text is None or _became_world_writable(old, new):
            return old
        if name == "commondir":
            return new if old is None and self._is_usual_commondir(directory, new) else old
        if name in ("config", "config.worktree") and not _became_executable(old, new):
            return self._allowed_configuration(path, old, new)
        return old

    def _is_usual_commondir(self, directory: str, entry: Entry) -> bool:
        """Whether it is what `git worktree add` writes. Any other would lend git the settings of another directory."""
        is_usual = entry.text == b"../..\n" and posixpath.dirname(directory).endswith("/worktrees")
        return is_usual and self.registry.protects_repository(posixpath.normpath(f"{directory}/../.."))

    def _allowed_configuration(self, path: str, old: Entry | None, new: Entry) -> Entry | None:
        directory, _, name = path.rpartition("/")
        if old is None and name == "config":
            self._new_configurations.add(path)
        superproject = directory.partition("/modules/")[0]
        made_by_command = path in self._new_configurations or self.registry.ledger.was_made(superproject)
        old_content = old.content if old else None
        content = inert.harmless_part(
            old_content, new.text or b"", made_by_command, partial(self.is_safe_place, directory)
        )
        if content == new.text:
            return new
        if content is None:
            return old
        return Entry.of((old or new).mode, content)

    def _are_harmless_alternates(self, path: str, old: Entry | None, new: Entry) -> bool:
        """The file names further places in which git looks for objects. The host's other repositories stay closed."""
        known = _decoded(old).splitlines()
        for line in _decoded(new).split("\n"):
            if not line or line in known:
                continue
            if not line.isprintable() or line.startswith('"'):  # git would unquote it, and so read another path.
                return False
            store = os.path.realpath(posixpath.join(posixpath.dirname(path), "..", line))
            if not (store.endswith("/objects") and self.registry.protects_repository(store.removesuffix("/objects"))):
                return False
        return True

    def is_harmless(self, path: str, entry: Entry) -> bool:
        """Whether a command would be allowed to make this file of a git directory."""
        if entry.is_directory:
            return True
        was_new = path in self._new_configurations
        is_allowed = self.allowed_version(path, None, entry) == entry
        if not was_new:
            self._new_configurations.discard(path)  # Asking must not make the repository count as a sandbox's.
        return is_allowed

    def is_harmless_configuration(self, git_directory: str, content: bytes) -> bool:
        return inert.harmless_part(None, content, True, partial(self.is_safe_place, git_directory)) == content

    def is_safe_place(self, git_directory: str, setting: Setting, value: str) -> bool:
        """Whether a setting may name this path, where git would write files or obey a repository."""
        if setting.kind == "core.worktree":
            return self._is_safe_work_tree(git_directory, value)
        target = os.path.realpath(posixpath.join(posixpath.dirname(git_directory), value))
        # Every repository in the workspace is protected, but not every one in a granted path.
        is_writable = any(is_within(target, directory) for directory in self._writable)
        if is_within(target, self.registry.workspace) or not is_writable:
            return True
        return os.path.isdir(target) and (self.registry.protects_repository(target) or os.path.isdir(f"{target}/.git"))

    def _is_safe_work_tree(self, git_directory: str, value: str) -> bool:
        """Only a submodule may name its work tree, and only an ordinary folder, since git will write files there."""
        found = self.registry.locate(os.path.realpath(posixpath.join(git_directory, value)))
        if found is None or "/modules/" not in git_directory:
            return False
        tree, name = found
        if not name or name.startswith("."):
            return False
        return not tree.rules.is_protected(name, True) and tree.rules.inside_git(name) is None

    def _is_harmless_dot_git_file(self, path: str, old: Entry | None, new: Entry | None) -> bool:
        """A `.git` file must name a directory whose own settings are protected."""
        if any(entry and entry.text is None for entry in (old, new)):
            return False
        directory = posixpath.dirname(path)
        if old and directory == self.registry.workspace:
            return False
        if new is None or not new.text:
            return True
        match = _GIT_FILE.fullmatch(new.text)
        if match is None:
            return False
        target = posixpath.join(directory, os.fsdecode(match[1] + match[2]))
        # Both spellings count, since a command could redirect a link on the way afterwards.
        spellings = posixpath.normpath(target), os.path.realpath(target)
        return all(self.registry.protects_repository(spelling) for spelling in spellings)

    def _is_from_persons_history(self, path: str, old: Entry | None, new: Entry | None) -> bool:
        """Whether git could have made this change by moving between the person's own commits."""
        found = self.registry.gate_of(path)
        if found is None:
            return False
        gate, name = found
        try:
            if new and not new.is_directory:
                return (
                    self._is_file_or_safe_link(path, new) and gate.provenance_of_file(name, new) is not Provenance.NEW
                )
            # The file has been removed. That may stand only if git can bring it back.
            if old is None or not gate.is_stored(old):
                return False
            if self.registry.is_tracked(path) is False and gate.provenance(name, None) is not Provenance.NEW:
                return True
            return gate.was_brought(name, old)
        except GitError:
            return False

    def _is_file_or_safe_link(self, path: str, entry: Entry) -> bool:
        """A link must lead to something that a command cannot have written."""
        if not entry.is_link:
            return entry.is_file
        target = os.path.realpath(posixpath.join(posixpath.dirname(path), os.fsdecode(entry.content or b"")))
        found = self.registry.locate(target)
        if found is None:
            return True
        tree, name = found
        return tree.rules.is_protected(name, os.path.isdir(target))

    def note_replacement(self, path: str, old: Entry | None, new: Entry | None) -> bool:
        """An allowed change replaces the person's version. Returns whether that needs a copy, being nowhere else."""
        try:
            needs_copy = self._record_replacement(path, old, new)
        except GitError:
            needs_copy = True
        self._last_allowed[path] = new
        return needs_copy

    def _record_replacement(self, path: str, old: Entry | None, new: Entry | None) -> bool:
        if self._is_inside_git(path):
            # A hook or setting of the person's may have gone with its whole repository.
            return old is not None and not os.path.lexists(path) and not self.is_harmless(path, old)
        found = self.registry.gate_of(path)
        if found is None:
            return old is not None and not old.is_directory
        gate, name = found
        if old is None and new:
            gate.note_brought(name, new)
        if old is None or old.is_directory:
            return False
        # An object alone is no copy: `git add` makes one, and nothing leads to it once the index has moved on.
        is_committed = any(gate.is_committed(name, blob) for blob in gate.blobs_of(old))
        if not self.registry.is_tainted(path, old):
            for blob in gate.blobs_of(old):
                gate.approve(name, blob)  # `git stash pop` may bring it back.
        return not is_committed and old != self._last_allowed.get(path)

    def _is_inside_git(self, path: str) -> bool:
        found = self.registry.locate(path)
        if found is None:
            return False
        tree, name = found
        return tree.rules.inside_git(name) is not None


def _decoded(entry: Entry | None) -> str:
    """A regular file's content, and otherwise nothing."""
    if entry is None or entry.text is None:
        return ""
    return os.fsdecode(entry.text)


def _without_new_programs(old: Entry | None, new: Entry) -> Entry:
    """For the steps of a stopped rebase. The person's `git rebase --continue` would run its `exec` lines."""
    return Entry.of(new.mode, os.fsencode(without_programs(_decoded(new), _decoded(old))))


def _is_reference(entry: Entry) -> bool:
    if entry.text is None or entry.mode & _EXECUTABLE:
        return False
    return _REFERENCE.fullmatch(entry.text) is not None


def _gained_permissions(old: Entry | None, new: Entry) -> int:
    if old is None:
        return new.mode
    return new.mode & ~old.mode


def _became_world_writable(old: Entry | None, new: Entry) -> bool:
    return bool(_gained_permissions(old, new) & stat.S_IWOTH)


def _became_executable(old: Entry | None, new: Entry) -> bool:
    return bool(_gained_permissions(old, new) & _EXECUTABLE)
