"""The repositories of one tree: which have an inner one mounted over them, and which commands use in place."""

import hashlib
import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path

from .._trees.read import load, unless_absent
from .._trees.walk import statuses
from .._trees.watch import Watch
from .._workspace.mounts import VIEW_FOLDER, Mount
from .._workspace.operations import tree as walk
from .._workspace.paths import is_below
from .._workspace.resolver import Root
from .._workspace.rules import PathRules
from .exchange.base import Slot, free_slot, slots_with_work
from .exchange.directory import GitDirectory
from .exchange.in_place import InPlace
from .exchange.repository import BORROWED, Exchange
from .judge import Judge
from .look import Finding, Look
from .set_aside import HARMLESS_PREFIX, Shelf
from .surroundings import HostSurroundings

_INNER, _MIRROR = "inner", "mirror"


class Repositories:
    def __init__(
        self, root: Root, rules: PathRules, judge: Judge, shelf: Shelf, surroundings: HostSurroundings, git: str | None
    ) -> None:
        self._root, self._rules, self._judge, self._shelf = root, rules, judge, shelf
        self._surroundings, self.git = surroundings, git
        self.exchanges: dict[str, Exchange] = {}
        self._in_place: dict[str, InPlace] = {}
        self._closers: dict[str, ExitStack] = {}

    def all_exchanges(self) -> Iterator[Exchange]:
        for exchange in self.exchanges.values():
            yield from exchange.family()

    @property
    def watches(self) -> list[Watch]:
        exchanges = self.all_exchanges() if self._surroundings.sends else ()
        return [watch for each in (*exchanges, *self._in_place.values()) for watch in each.watches]

    def is_due(self, *, is_boundary: bool) -> bool:
        exchanges = self.all_exchanges() if self._surroundings.sends else ()
        return any(each.is_due(is_boundary=is_boundary) for each in (*exchanges, *self._in_place.values()))

    def finish_exchanges(self, paths: list[str], look: Look) -> None:
        """Bring out what earlier sandboxes could not, since their owner was killed or a lock was in the way."""
        for path in paths if self.git and self._surroundings.sends else ():
            for slot in slots_with_work(self._judge.workspace, f"{self._root.path}/{path}", _INNER):
                self._open_exchange(path, slot).exchange(look, poll=True, is_starting=True)
                self.drop(path)

    def mount(self, path: str, look: Look) -> list[Mount]:
        """The inner repository, and then the host's stores in it. Paths are from the root."""
        full = f"{self._root.path}/{path}"
        if view := self._surroundings.view:
            (view / VIEW_FOLDER).mkdir(exist_ok=True)
            slot = Slot.take(view / VIEW_FOLDER / hashlib.sha256(os.fsencode(full)).hexdigest()[:16])
            assert slot is not None  # A view has one sandbox.
            is_new = not (slot.folder / "path").exists()
            (slot.folder / "path").write_bytes(os.fsencode(full))
        else:
            slot, is_new = free_slot(self._judge.workspace, full, _INNER), True
        exchange = self._open_exchange(path, slot)
        if is_new:
            exchange.exchange(look, poll=True, is_starting=True)
        else:  # A view's files are as they were at its opening, and so its repository must be.
            exchange.resume(look)
        mounts = [Mount(path, "writable", exchange.inner.path)]
        for each in exchange.family():
            for store in each.borrowed:
                inside = os.path.normpath(f"{path}/{each.inner.prefix}/{BORROWED}/{store}")
                mounts.append(Mount(inside, "read_only", f"{each.host.files.path}/{store}"))
        return mounts

    def _open_exchange(self, path: str, slot: Slot) -> Exchange:
        assert self.git is not None
        self.drop(path)
        self._closers[path] = closer = ExitStack()
        closer.callback(slot.close)
        host = closer.enter_context(closing(self._root.below(path)))
        inner = closer.enter_context(closing(_own_root(slot.folder / "git", host.owner)))
        slot.note_work(True)
        sides = GitDirectory(host), GitDirectory(inner)
        exchange = Exchange(self.git, *sides, slot.folder / "notes", self._shelf, self._surroundings)
        closer.callback(exchange.close)
        closer.callback(lambda: slot.note_work(exchange.has_work))
        self.exchanges[path] = exchange
        return exchange

    def watch_in_place(self, path: str, *, is_new: bool) -> None:
        """`is_new`: a command may have made it just now, so nothing in it counts as the person's."""
        if self.git and path not in self._closers:
            slot = free_slot(self._judge.workspace, f"{self._root.path}/{path}", _MIRROR)
            self._open_in_place(path, slot).begin(is_new=is_new)

    def _open_in_place(self, path: str, slot: Slot) -> InPlace:
        assert self.git is not None
        self._closers[path] = closer = ExitStack()
        closer.callback(slot.close)
        (slot.folder / "git").mkdir(exist_ok=True)
        mirror = closer.enter_context(closing(Root(slot.folder / "git")))
        slot.note_work(True)
        is_sandboxs = self._judge.ledger.was_made(f"{self._root.path}/{path}")
        files = GitDirectory(self._root, path)
        in_place = InPlace(self.git, files, mirror, self._shelf, self._surroundings, is_sandboxs=is_sandboxs)
        closer.callback(in_place.close)
        closer.callback(lambda: slot.note_work(in_place.is_unchecked))
        self._in_place[path] = in_place
        return in_place

    def finish_check(self, until: int, look: Look) -> None:
        """Of the repositories that a killed sandbox used in place. What changed after `until` is the person's."""
        for git_directory in self._judge.obeyed if self.git else ():
            path = os.path.relpath(git_directory, self._root.path)
            for slot in slots_with_work(self._judge.workspace, git_directory, _MIRROR) if ".." not in path else ():
                self.drop(path)
                self._open_in_place(path, slot).finish(until, look)

    def exchange(self, look: Look, *, poll: bool) -> None:
        for exchange in self.exchanges.values() if self._surroundings.sends else ():
            exchange.exchange(look, poll=poll)
        for path, in_place in list(self._in_place.items()):
            if not in_place.check(look, poll=poll):
                self.drop(path)

    def again(self) -> None:
        for exchange in self.exchanges.values():
            exchange.again()

    def has_decisions(self) -> bool:
        return any(exchange.holding.has_decisions() for exchange in self.all_exchanges())

    def return_borrowed(self, git_directory: str) -> None:
        self._surroundings.return_borrowed(GitDirectory(self._root, git_directory))

    def move(self, old: str, new: str) -> None:
        if exchange := self.exchanges.pop(old, None):
            exchange.host.files.root.go_by(f"{self._root.path}/{new}", None)
            self.exchanges[new], self._closers[new] = exchange, self._closers.pop(old)
            self._judge.gates[f"{self._root.path}/{new}"] = exchange.gate
        self.drop(old)

    def drop(self, top: str = "") -> None:
        for path in [path for path in self._closers if is_below(path, top)]:
            self._closers.pop(path).close()
            self.exchanges.pop(path, None)
            self._in_place.pop(path, None)
            for git_directory in [each for each in self._judge.gates if is_below(each, f"{self._root.path}/{path}")]:
                del self._judge.gates[git_directory]

    def is_inert(self, git_directory: str) -> bool:
        """Whether nothing that git would run is in a directory that the rules do not know yet."""
        for name in ("config", "config.worktree"):
            copy = load(self._root, f"{git_directory}/{name}")
            content = copy.text if copy else b""
            if content is None or not self._judge.is_inert_configuration(f"{self._root.path}/{git_directory}", content):
                return False
        names = ("hooks", "commondir", "objects/info/alternates", "rebase-merge")
        others = [each for name in names for each in statuses(self._root, f"{git_directory}/{name}")]
        is_empty = all(path.endswith(".sample") or stat.S_ISDIR(status.st_mode) for path, status in others)
        return is_empty and self._rules.inside_git(git_directory) is None

    def disarm_below(self, top: str, since: int, look: Look) -> None:
        """Where it is too deep to follow, a new repository gets a name that git does not look for."""
        with unless_absent(), self._root.reached(top) as location:
            for parent, name, _, status in walk(location.require_parent(), location.name, "", unlock=True):
                if name.lower() in (".git", "head") and status.st_ctime_ns >= since:
                    os.rename(name, HARMLESS_PREFIX + os.urandom(6).hex(), src_dir_fd=parent, dst_dir_fd=parent)
                    message = f"is too deep to be checked, so a {name} below it is now named {HARMLESS_PREFIX}…"
                    look.findings.append(Finding(f"{top[:100]}…", "removed", message))


def _own_root(directory: Path, owner: tuple[int, int]) -> Root:
    directory.mkdir(exist_ok=True)
    if os.geteuid() == 0:
        os.chown(directory, *owner)
    directory.chmod(0o755)  # A command may have closed it.
    return Root(directory)
