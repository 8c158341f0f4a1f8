"""Linked worktrees and submodules that either side adds or removes. The host makes its own folder for each."""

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
from .. import inert
from .base import Base
from .directory import SYMBOLIC, GitDirectory, References
from .host import HostRepository
from .references import is_id

UNBORN = f"{SYMBOLIC}refs/heads/sandbox-unborn"
_NAME = re.compile(r"(?!\.)(?:(?!\.\.|@\{)[^\x00-\x20\x7f~^:?*\[\\/])+(?<!\.lock)")
_MAX_WORKTREES = 1000
_NOT_TAKEN = ("refstorage", "bare")  # The host decides these for a submodule that it makes.


def work_tree_of(directory: GitDirectory, checkout: str, seen_at: str) -> str | None:
    """Where a linked worktree's files are. git sees the repository at `seen_at`, from which a path may start."""
    pointer = os.fsdecode(directory.read(f"{checkout}/gitdir", 4096) or b"").rstrip("\n")
    if not pointer.endswith("/.git") or not pointer.isprintable():
        return None
    return os.path.dirname(os.path.normpath(os.path.join(seen_at, checkout, pointer)))


def _checkouts(directory: GitDirectory) -> set[str]:
    names = directory.folders("worktrees")[:_MAX_WORKTREES]
    found = (f"worktrees/{name}" for name in names if _NAME.fullmatch(name))
    return {each for each in found if {"HEAD", "gitdir", "commondir"} <= directory.entries(each).keys()}


def _points_to(work_tree: str, git_directory: str) -> bool:
    text = os.fsdecode(Disk().read(f"{work_tree}/.git", 4096) or b"").rstrip("\n")
    return os.path.normpath(os.path.join(work_tree, text.removeprefix("gitdir: "))) == git_directory


class Worktrees:
    def __init__(self, host: HostRepository, inner: GitDirectory, base: Base, shares: Callable[[str], bool]) -> None:
        """`shares` says whether commands work in a directory of the host."""
        self._host, self._inner, self._base, self._shares = host, inner, base, shares

    def exchange(self, *, sends: bool, is_still: bool) -> dict[str, str | None]:
        """Returns the linked checkouts that both sides now have, with their work trees.

        git adds, moves and removes one in several steps, so that comes out only when the inner repository `is_still`.
        """
        on_host, inside, path = _checkouts(self._host.files), _checkouts(self._inner), self._host.files.path
        found = {}
        for checkout in sorted(on_host | inside):
            theirs, ours = work_tree_of(self._host.files, checkout, path), work_tree_of(self._inner, checkout, path)
            was_known = checkout in self._base.worktrees
            is_shared = sends and is_still and ours is not None and self._shares(ours)
            is_commands = is_shared and _points_to(str(ours), f"{path}/{checkout}")
            is_gone = not (theirs and os.path.lexists(f"{theirs}/.git"))
            may_change = sends and was_known and is_gone and theirs is not None and self._shares(theirs)
            if checkout not in on_host:
                if was_known:
                    self._inner.remove(checkout)
                if was_known or not is_commands or self._inner.status(f"{checkout}/locked") or not self._add(checkout):
                    continue
                theirs = self._point(checkout, ours)
            elif may_change and not self._host.files.status(f"{checkout}/locked"):
                if checkout not in inside and is_still:
                    self._remove(checkout)
                else:  # A command may be removing or moving it, and must not find its files written again.
                    found[checkout] = self._point(checkout, ours) if is_commands else theirs
                continue
            self._show(checkout, theirs, is_new=checkout not in inside)
            found[checkout] = theirs
        for checkout in set(self._base.worktrees) - found.keys():
            self._forget(checkout)
        self._base.worktrees = sorted(found)
        return found

    def _forget(self, checkout: str) -> None:
        for name in [name for name in self._base.references if parent_of(name) == checkout]:
            del self._base.references[name]
        self._base.unfinished.pop(checkout, None)

    def _show(self, checkout: str, work_tree: str | None, *, is_new: bool) -> None:
        files = {"commondir": b"../..\n", "gitdir": os.fsencode(f"{work_tree}/.git\n")}
        if work_tree and not self._shares(work_tree) and os.path.lexists(work_tree):
            files["locked"] = b"outside the sandbox\n"  # Or git would prune it as missing.
        if is_new:
            self._forget(checkout)
            self._inner.make_folder(checkout)
            files["HEAD"] = f"{UNBORN}\n".encode()
            self._base.references[f"{checkout}/HEAD"] = UNBORN
        for name, content in files.items():
            if self._inner.read(f"{checkout}/{name}") != content:
                self._inner.write(f"{checkout}/{name}", content)

    def _add(self, checkout: str) -> bool:
        """It is made under another name and then renamed, so that git never sees a part of it."""
        scratch = f"{TEMPORARY_PREFIX}{os.urandom(8).hex()}"
        files = self._host.files
        draft = files.below(f"{scratch}/worktree")
        try:
            draft.write("commondir", b"../..\n")
            draft.write("gitdir", os.fsencode(f"{work_tree_of(self._inner, checkout, files.path)}/.git\n"))
            if self._host.has_reftable:
                draft.write("HEAD", b"ref: refs/heads/.invalid\n")
                draft.write("reftable/tables.list", b"")
                Git(self._host.program, draft.path).write("symbolic-ref", "HEAD", UNBORN.removeprefix(SYMBOLIC))
            else:
                draft.write("HEAD", f"{UNBORN}\n".encode())
            files.rename(f"{scratch}/worktree", checkout)
        except GitError:
            return False
        finally:
            files.remove(scratch)
        self._base.references[f"{checkout}/HEAD"] = UNBORN
        return True

    def _point(self, checkout: str, work_tree: str | None) -> str | None:
        self._host.files.write(f"{checkout}/gitdir", os.fsencode(f"{work_tree}/.git\n"))
        return work_tree

    def _remove(self, checkout: str) -> None:
        heads: References = self._host.references(["", checkout])
        if is_id(head := heads.get(f"{checkout}/HEAD", "")):
            with suppress(GitError):
                self._host.remember({checkout: head})
        scratch = f"{TEMPORARY_PREFIX}{os.urandom(8).hex()}"
        self._host.files.rename(checkout, scratch)
        self._host.files.remove(scratch)


def add_submodule(host: GitDirectory, inner: GitDirectory, name: str, is_safe: inert.IsSafePlace) -> bool:
    """Make an empty repository on the host for one that a command has cloned, with the settings that run nothing."""
    settings = config.parse_leniently(inner.read(f"{name}/config") or b"")
    inert_ones = [each for each in settings if inert.is_inert(each, True, is_safe) and each.name not in _NOT_TAKEN]
    # git names the work tree when the clone is complete.
    if not any(each.key == "core.worktree" for each in inert_ones) or host.status(name):
        return False
    if not all(_NAME.fullmatch(part) for part in name.split("/")) or any(map(host.status, _heads_above(name))):
        return False
    scratch = f"{TEMPORARY_PREFIX}{os.urandom(8).hex()}"
    draft = host.below(scratch)
    try:
        for folder in ("objects/pack", "refs/heads", "refs/tags"):
            draft.make_folder(folder)
        draft.write("config", config.render([*inert_ones, Setting("core", None, "bare", "false")]))
        draft.write("HEAD", f"{UNBORN}\n".encode())
        host.rename(scratch, name)
    finally:
        host.remove(scratch)
    return True


def _heads_above(name: str) -> list[str]:
    """A name such as `lib/hooks` would put it among the files of the submodule `lib`."""
    top, _, rest = name.partition("modules/")
    parts = rest.split("/")
    return [f"{top}modules/{'/'.join(parts[:count])}/HEAD" for count in range(1, len(parts))]
