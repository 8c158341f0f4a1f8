"""The repositories of one tree: which have an inner one mounted over them, and which commands use in place."""

import hashlib
import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING

from .._trees.read import load, unless_absent
from .._trees.walk import statuses
from .._trees.watch import Watch
from .._workspace import operations
from .._workspace.mounts import VIEW_FOLDER, Mount
from .._workspace.paths import is_below
from .._workspace.resolver import Root
from .._workspace.rules import PathRules
from .change_filter import ChangeFilter
from .check import Check, Finding
from .exchange.base import LockedFolder, take_folders_with_work, take_free_folder
from .exchange.directory import GitDirectory
from .exchange.repository import Exchange
from .exchange.skeleton import BORROWED
from .host_directories import HostDirectories
from .set_aside import HARMLESS_PREFIX, HeldChanges, harmless_name

if TYPE_CHECKING:
    from .exchange.in_place import InPlace

# The two kinds of folder that the state directory has for a repository.
_INNER = "inner"  # The repository that is mounted over it.
_MIRROR = "mirror"  # A copy from which it is mended, if commands use it in place.


class Repositories:
    """A repository goes by the path of its git directory from the root."""

    def __init__(
        self,
        root: Root,
        rules: PathRules,
        change_filter: ChangeFilter,
        held: HeldChanges,
        host: HostDirectories,
        git: str | None,
    ) -> None:
        self._root = root
        self._rules = rules
        self._filter = change_filter
        self._registry = change_filter.registry
        self._held = held
        self._host = host
        self._git = git
        self._exchanges: dict[str, Exchange] = {}
        self._in_place: dict[str, InPlace] = {}
        self._closers: dict[str, ExitStack] = {}  # There is one for each of both kinds.

    def all_exchanges(self) -> Iterator[Exchange]:
        """With those of submodules."""
        for exchange in self._exchanges.values():
            yield from exchange.family()

    def _followed(self) -> "list[Exchange | InPlace]":
        """A private view's commits come out only when they are applied, so its exchanges are left alone till then."""
        if self._host.sends:
            return [*self.all_exchanges(), *self._in_place.values()]
        return [*self._in_place.values()]

    @property
    def watches(self) -> list[Watch]:
        return [watch for repository in self._followed() for watch in repository.watches]

    def is_due(self, *, between_commands: bool) -> bool:
        return any(repository.is_due(between_commands=between_commands) for repository in self._followed())

    def finish_exchanges(self, paths: list[str], check: Check) -> None:
        """Bring out what earlier sandboxes could not, since their owner was killed or a lock was in the way."""
        if not (self._git and self._host.sends):
            return
        for path in paths:
            for slot in take_folders_with_work(self._registry.workspace, self._absolute(path), _INNER):
                self._open_exchange(path, slot).exchange(check, poll=True, is_starting=True)
                self.drop(path)

    def mount(self, path: str, check: Check) -> list[Mount]:
        """Returns the mount of the inner repository, and then those of the host's object stores in it."""
        if self._host.view:
            exchange = self._prepare_in_view(self._host.view, path, check)
        else:
            exchange = self._prepare_shared(path, check)
        mounts = [Mount(path, "writable", exchange.inner.path)]
        for member in exchange.family():
            for store in member.borrowed:
                inside = os.path.normpath(f"{path}/{member.inner.prefix}/{BORROWED}/{store}")
                mounts.append(Mount(inside, "read_only", f"{member.host.files.path}/{store}"))
        return mounts

    def _prepare_shared(self, path: str, check: Check) -> Exchange:
        """The first round is left to the next check, unless it could remove a file that is about to get a mount."""
        slot = take_free_folder(self._registry.workspace, self._absolute(path), _INNER)
        exchange = self._open_exchange(path, slot)
        exchange.resume(check)
        if exchange.has_skipped_files:
            exchange.exchange(check, poll=True)
        return exchange

    def _prepare_in_view(self, view: Path, path: str, check: Check) -> Exchange:
        slot, is_new = self._slot_in_view(view, path)
        exchange = self._open_exchange(path, slot)
        if is_new:
            exchange.exchange(check, poll=True, is_starting=True)
        else:  # A view's files are as they were at its opening, and so its repository must be.
            exchange.resume(check)
        return exchange

    def _slot_in_view(self, view: Path, path: str) -> tuple[LockedFolder, bool]:
        """A view keeps its inner repositories with it. Returns the folder for this one, and whether it is new."""
        git_directory = os.fsencode(self._absolute(path))
        (view / VIEW_FOLDER).mkdir(exist_ok=True)
        slot = LockedFolder.take(view / VIEW_FOLDER / hashlib.sha256(git_directory).hexdigest()[:16])
        assert slot is not None  # A view has one sandbox.
        is_new = not (slot.folder / "path").exists()
        (slot.folder / "path").write_bytes(git_directory)
        return slot, is_new

    def _open_exchange(self, path: str, slot: LockedFolder) -> Exchange:
        assert self._git is not None
        self.drop(path)
        closer = self._closers[path] = ExitStack()
        closer.callback(slot.close)
        host = closer.enter_context(closing(self._root.below(path)))
        inner = closer.enter_context(closing(_inner_root(slot.folder / "git", host.owner)))
        slot.note_work(True)  # If the owner is killed, this stays, and the next sandbox looks here.
        notes = slot.folder / "notes"
        exchange = Exchange(self._git, GitDirectory(host), GitDirectory(inner), notes, self._held, self._host)
        closer.callback(exchange.close)
        closer.callback(lambda: slot.note_work(exchange.has_work))
        self._exchanges[path] = exchange
        return exchange

    def watch_in_place(self, path: str, *, is_new: bool) -> None:
        """With `is_new`, a command may have made it just now, so nothing in it counts as the person's."""
        if self._git and path not in self._closers:
            slot = take_free_folder(self._registry.workspace, self._absolute(path), _MIRROR)
            self._open_in_place(path, slot).begin(is_new=is_new)

    def _open_in_place(self, path: str, slot: LockedFolder) -> "InPlace":
        from .exchange.in_place import InPlace  # A sandbox that can mount seldom needs it.

        assert self._git is not None
        closer = self._closers[path] = ExitStack()
        closer.callback(slot.close)
        (slot.folder / "git").mkdir(exist_ok=True)
        mirror = closer.enter_context(closing(Root(slot.folder / "git")))
        slot.note_work(True)
        made_by_command = self._registry.ledger.was_made(self._absolute(path))
        files = GitDirectory(self._root, path)
        in_place = InPlace(self._git, files, mirror, self._held, self._host, made_by_command=made_by_command)
        closer.callback(in_place.close)
        closer.callback(lambda: slot.note_work(in_place.is_unchecked))
        self._in_place[path] = in_place
        return in_place

    def finish_check(self, until: int, check: Check) -> None:
        """Check the repositories that a killed sandbox used in place. What changed after `until` is the person's."""
        if not self._git:
            return
        for git_directory in self._registry.repositories_with_protected_files:
            path = os.path.relpath(git_directory, self._root.path)
            if ".." in path.split("/"):
                continue  # It belongs to another tree.
            for slot in take_folders_with_work(self._registry.workspace, git_directory, _MIRROR):
                self.drop(path)
                self._open_in_place(path, slot).finish(until, check)

    def exchange(self, check: Check, *, poll: bool) -> None:
        if self._host.sends:
            for exchange in self._exchanges.values():
                exchange.exchange(check, poll=poll)
        for path, in_place in list(self._in_place.items()):
            if not in_place.check(check, poll=poll):
                self.drop(path)

    def recheck(self) -> None:
        """Have the next exchange run even if no file of git's has changed, since its verdicts may have."""
        for exchange in self._exchanges.values():
            exchange.recheck()

    def has_decisions(self) -> bool:
        """Whether the person has accepted or dropped a held commit or setting."""
        return any(exchange.held.has_decisions() for exchange in self.all_exchanges())

    def return_borrowed(self, path: str) -> None:
        self._host.return_borrowed(GitDirectory(self._root, path))

    def move(self, old: str, new: str) -> None:
        """The host has renamed a git directory."""
        if exchange := self._exchanges.pop(old, None):
            exchange.host.files.root.set_paths(self._absolute(new), None)
            self._exchanges[new] = exchange
            self._closers[new] = self._closers.pop(old)
            self._registry.gates[self._absolute(new)] = exchange.gate
        self.drop(old)

    def drop(self, top: str = "") -> None:
        """Stop following the repositories below `top`."""
        gates = self._registry.gates
        for path in [path for path in self._closers if is_below(path, top)]:
            self._closers.pop(path).close()
            self._exchanges.pop(path, None)
            self._in_place.pop(path, None)
            for git_directory in [each for each in gates if is_below(each, self._absolute(path))]:
                del gates[git_directory]

    def is_harmless(self, path: str) -> bool:
        """Whether a git directory that the rules do not know yet holds nothing that git would run or follow."""
        for name in ("config", "config.worktree"):
            entry = load(self._root, f"{path}/{name}")
            content = entry.text if entry else b""
            if content is None or not self._filter.is_harmless_configuration(self._absolute(path), content):
                return False
        for name in ("hooks", "commondir", "objects/info/alternates", "rebase-merge"):
            for found, status in statuses(self._root, f"{path}/{name}"):
                if not (found.endswith(".sample") or stat.S_ISDIR(status.st_mode)):
                    return False
        return self._rules.inside_git(path) is None

    def disable_new_below(self, top: str, since: int, check: Check) -> None:
        """Where a tree is too deep to follow, a new repository gets a name that git does not look for."""
        with unless_absent(), self._root.locate_listed(top) as location:
            for parent, name, _, status in operations.tree(location.require_parent(), location.name, "", unlock=True):
                if name.lower() in (".git", "head") and status.st_ctime_ns >= since:
                    os.rename(name, harmless_name(), src_dir_fd=parent, dst_dir_fd=parent)
                    message = f"is too deep to be checked, so a {name} below it is now named {HARMLESS_PREFIX}…"
                    check.findings.append(Finding(f"{top[:100]}…", "removed", message))

    def _absolute(self, path: str) -> str:
        return f"{self._root.path}/{path}"


def _inner_root(directory: Path, owner: tuple[int, int]) -> Root:
    directory.mkdir(exist_ok=True)
    if os.geteuid() == 0:
        os.chown(directory, *owner)
    directory.chmod(0o755)  # A command may have closed it.
    return Root(directory)
