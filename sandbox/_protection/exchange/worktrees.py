"""Linked worktrees and submodules that either side adds or removes.

A command's folder is never copied to the host, where git would obey its files. The host makes an empty one of its own,
and the rest of the exchange fills that as it does any other.
"""

import os
import re
from collections.abc import Callable
from contextlib import suppress

from ..._git import config
from ..._git.config import Setting
from ..._git.disk import Disk
from ..._git.program import Git, GitError
from ..._workspace.operations import TEMPORARY_PREFIX
from ..._workspace.paths import parent_of
from .. import harmless_settings as inert
from .base import Base
from .directory import SYMBOLIC, GitDirectory
from .host import HostRepository
from .references import NAME_PART, is_id

# The HEAD of a checkout that we have just made. It is also the base's, so the other side's HEAD counts as the change.
UNBORN = f"{SYMBOLIC}refs/heads/sandbox-unborn"
_NAME = re.compile(NAME_PART)
_MAX_WORKTREES = 1000  # Each is read in every round, and a command can make any number.
_MAX_PATH_BYTES = 4096
_DECIDED_BY_HOST = ("refstorage", "bare")  # These settings of a new submodule are not taken from the command's.


def work_tree_of(directory: GitDirectory, checkout: str, seen_at: str) -> str | None:
    """Where a linked worktree's files are. git sees the repository at `seen_at`, from which a path may start."""
    pointer = os.fsdecode(directory.read(f"{checkout}/gitdir", _MAX_PATH_BYTES) or b"").rstrip("\n")
    if not pointer.endswith("/.git") or not pointer.isprintable():
        return None
    return os.path.dirname(os.path.normpath(os.path.join(seen_at, checkout, pointer)))


def _complete_checkouts(directory: GitDirectory) -> set[str]:
    """The linked worktrees that have an allowed name, and all the files that git needs."""
    names = directory.folders("worktrees")[:_MAX_WORKTREES]
    checkouts = (f"worktrees/{name}" for name in names if _NAME.fullmatch(name))
    return {each for each in checkouts if {"HEAD", "gitdir", "commondir"} <= directory.entries(each).keys()}


def _points_to(work_tree: str, git_directory: str) -> bool:
    """Whether the work tree's `.git` file names this git directory."""
    text = os.fsdecode(Disk().read(f"{work_tree}/.git", _MAX_PATH_BYTES) or b"").rstrip("\n")
    return os.path.normpath(os.path.join(work_tree, text.removeprefix("gitdir: "))) == git_directory


def _gitdir_content(work_tree: str | None) -> bytes:
    return os.fsencode(f"{work_tree}/.git\n")


def _temporary_name() -> str:
    return f"{TEMPORARY_PREFIX}{os.urandom(8).hex()}"


class Worktrees:
    def __init__(self, host: HostRepository, inner: GitDirectory, base: Base, shares: Callable[[str], bool]) -> None:
        """`shares` says whether commands work in a directory of the host."""
        self._host = host
        self._inner = inner
        self._base = base
        self._shares = shares

    def exchange(self, *, sends: bool, is_quiet: bool) -> dict[str, str | None]:
        """Returns the linked checkouts that both sides now have, with their work trees.

        git adds, moves and removes one in several steps, so that comes out only when the inner repository `is_quiet`.
        """
        on_host = _complete_checkouts(self._host.files)
        inside = _complete_checkouts(self._inner)
        found: dict[str, str | None] = {}
        for checkout in sorted(on_host | inside):
            work_tree = work_tree_of(self._host.files, checkout, self._host.files.path)
            inner_work_tree = self._checked_inner_work_tree(checkout) if sends and is_quiet else None
            if checkout not in on_host:
                if checkout in self._base.worktrees:  # The person has removed it.
                    self._inner.remove(checkout)
                elif inner_work_tree and self._add_on_host(checkout, inner_work_tree):
                    self._write_inside(checkout, inner_work_tree, is_new=False)
                    found[checkout] = inner_work_tree
            elif not sends or not self._may_be_moved_or_removed(checkout, work_tree):
                self._write_inside(checkout, work_tree, is_new=checkout not in inside)
                found[checkout] = work_tree
            elif checkout not in inside and is_quiet:
                self._remove_on_host(checkout)
            elif inner_work_tree:  # A command has moved it.
                self._host.files.write(f"{checkout}/gitdir", _gitdir_content(inner_work_tree))
                found[checkout] = inner_work_tree
            else:  # A command may be halfway through, and must not find its files written again.
                found[checkout] = work_tree
        for checkout in set(self._base.worktrees) - found.keys():
            self._forget(checkout)
        self._base.worktrees = sorted(found)
        return found

    def _checked_inner_work_tree(self, checkout: str) -> str | None:
        """The work tree that the inner repository names, if commands work there and it points back.

        Without that check, a command could make git on the host treat any folder as a work tree.
        """
        git_directory = self._host.files.path
        work_tree = work_tree_of(self._inner, checkout, git_directory)
        if work_tree and self._shares(work_tree) and _points_to(work_tree, f"{git_directory}/{checkout}"):
            return work_tree
        return None

    def _may_be_moved_or_removed(self, checkout: str, work_tree: str | None) -> bool:
        """Whether a command may do that on the host. The old work tree must be gone, from a place that it can write."""
        if checkout not in self._base.worktrees or work_tree is None:
            return False
        if os.path.lexists(f"{work_tree}/.git") or not self._shares(work_tree):
            return False
        return not self._host.files.status(f"{checkout}/locked")

    def _forget(self, checkout: str) -> None:
        for name in list(self._base.references):
            if parent_of(name) == checkout:
                del self._base.references[name]
        self._base.unfinished.pop(checkout, None)

    def _write_inside(self, checkout: str, work_tree: str | None, *, is_new: bool) -> None:
        files = {"commondir": b"../..\n", "gitdir": _gitdir_content(work_tree)}
        if work_tree and not self._shares(work_tree) and os.path.lexists(work_tree):
            files["locked"] = b"outside the sandbox\n"  # git inside cannot see it, and would prune it as missing.
        if is_new:
            self._forget(checkout)
            self._inner.make_folder(checkout)
            files["HEAD"] = f"{UNBORN}\n".encode()
            self._base.references[f"{checkout}/HEAD"] = UNBORN
        for name, content in files.items():
            if self._inner.read(f"{checkout}/{name}") != content:
                self._inner.write(f"{checkout}/{name}", content)

    def _add_on_host(self, checkout: str, work_tree: str) -> bool:
        """Returns whether it was added. It is made under another name, so that git never sees a part of it."""
        if self._inner.status(f"{checkout}/locked"):  # git keeps a worktree locked while it makes it.
            return False
        scratch = _temporary_name()
        draft = self._host.files.below(f"{scratch}/worktree")
        try:
            draft.write("commondir", b"../..\n")
            draft.write("gitdir", _gitdir_content(work_tree))
            if self._host.has_reftable:
                draft.write("HEAD", b"ref: refs/heads/.invalid\n")
                draft.write("reftable/tables.list", b"")
                Git(self._host.program, draft.path).write("symbolic-ref", "HEAD", UNBORN.removeprefix(SYMBOLIC))
            else:
                draft.write("HEAD", f"{UNBORN}\n".encode())
            self._host.files.rename(f"{scratch}/worktree", checkout)
        except GitError:
            return False
        finally:
            self._host.files.remove(scratch)
        self._base.references[f"{checkout}/HEAD"] = UNBORN
        return True

    def _remove_on_host(self, checkout: str) -> None:
        head = self._host.references(["", checkout]).get(f"{checkout}/HEAD", "")
        if is_id(head):  # A detached HEAD may be the only name of its commits.
            with suppress(GitError):
                self._host.remember({checkout: head})
        scratch = _temporary_name()
        self._host.files.rename(checkout, scratch)
        self._host.files.remove(scratch)


def add_submodule(host: GitDirectory, inner: GitDirectory, name: str, is_safe: inert.IsSafePlace) -> bool:
    """Make an empty repository on the host for one that a command has cloned, with the settings that run nothing.

    Returns whether it was made.
    """
    settings = config.parse_leniently(inner.read(f"{name}/config") or b"")
    taken = [
        each
        for each in settings
        if inert.is_harmless_setting(each, True, is_safe) and each.name not in _DECIDED_BY_HOST
    ]
    is_cloned = any(setting.key == "core.worktree" for setting in taken)  # git sets that last.
    if not is_cloned or host.status(name):
        return False
    if not all(_NAME.fullmatch(part) for part in name.split("/")) or _is_inside_a_submodule(host, name):
        return False
    scratch = _temporary_name()
    draft = host.below(scratch)
    try:
        for folder in ("objects/pack", "refs/heads", "refs/tags"):
            draft.make_folder(folder)
        draft.write("config", config.render([*taken, Setting("core", None, "bare", "false")]))
        draft.write("HEAD", f"{UNBORN}\n".encode())
        host.rename(scratch, name)
    finally:
        host.remove(scratch)
    return True


def _is_inside_a_submodule(host: GitDirectory, name: str) -> bool:
    """With a name such as `lib/hooks`, a command could put files into the git directory of the submodule `lib`."""
    checkout, _, submodule_name = name.partition("modules/")
    folder = f"{checkout}modules"
    for part in submodule_name.split("/")[:-1]:
        folder = f"{folder}/{part}"
        if host.status(f"{folder}/HEAD"):
            return True
    return False
