"""Keeps one tree's protected paths the person's: the order in which its parts are asked at each look."""

import math
import os
import stat
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from .._base.errors import PolicyError
from .._git.layout import Repository
from .._workspace.operations import ancestors, join
from .._workspace.resolver import Root
from .._workspace.rules import PathRules
from .authorship import scope_of
from .copies import MAX_COPY_BYTES, is_below, is_larger, parent_of, status_of, statuses
from .cover import Cover
from .git_shadow import SPARE_PREFIX, GitShadow
from .judge import Judge, Place
from .ledger import Kind
from .look import Finding, Look
from .mounts import Mount
from .originals import PROTECTED, Originals
from .placement import TOO_MUCH, Means, Placement, ignores_case
from .repositories import Repositories
from .session import Record, Session
from .set_aside import Shelf
from .shadow import Shadow
from .survey import Survey
from .tree import Tree
from .watch import Watch, is_local

_MAX_COPIES = 10_000


class Guard:
    def __init__(
        self, root: Root, rules: PathRules, top: str, depth: int | None, judge: Judge, means: Means, own_code: set[str]
    ) -> None:
        """Guards what lies below `top`. `own_code` is too large to keep copies of."""
        self.root, self.rules, self._judge, self._own_code = root, rules, judge, own_code
        self.top = os.path.normpath(f"{root.path}/{top}")
        self.ignores_case = ignores_case(root, top)
        self.means = means._replace(mounts=False, shadows=False) if self.ignores_case else means
        self._has_our_clock = is_local(root.fd)
        self.tree = Tree(root, rules, top, depth=depth, use_kernel=not self.ignores_case)
        self._bulky = set(own_code)  # protected, but only a mount can do so
        self.survey = Survey(root, rules, self.tree, self._bulky)
        self.shelf, self.cover = Shelf(root, judge.workspace), Cover(root)
        self.originals = Originals(root, rules, judge, self.shelf, use_kernel=not self.ignores_case)
        self.repositories = Repositories(root, rules, judge, self.originals, self.shelf, self.cover)
        judge.places.append(Place(root.path, self.top, rules, self.originals.copies))
        self.session = Session(self.top, os.stat(self.top).st_ino)
        self._followed: set[str] = set()
        self._git_inodes: dict[int, str] = {}
        self._grown: dict[str, bool] = {}  # newly protected, and whether by a repository that was known
        self._unmasked: dict[str, int] = {}  # hidden paths that commands have made, with a fingerprint
        self._waiting: set[str] = set()
        self._opened_at = time.time_ns()
        self.needs_survey = self.needs_saving = True
        self.needs_new_mounts = False
        self.masks_later = False  # `LaterMasks` renews a mask that the host has lifted
        self.exposed: str | None = None  # a path that only a mount could protect, and that has lost it

    @property
    def watches(self) -> list[Watch]:
        sides = [side.watch for each in self.cover.shadows.values() for side in (each.host, each.private)]
        return [self.tree.watch, self.originals.tracker.watch, *sides, *self.repositories.watches]

    def has_unfinished_business(self, *, is_boundary: bool) -> bool:
        if self.originals.changes or self.needs_survey or any(each.is_overdue for each in self.cover.shadows.values()):
            return True
        is_waiting = any(shadow.is_waiting for shadow in self.cover.shadows.values())
        return is_boundary and bool(is_waiting or self._waiting or self._unmasked or self.tree.too_deep)

    def read(self, look: Look, *, poll: bool) -> None:
        """First all is read, so that the processes can then be asked about it."""
        self.shelf.begin()
        if look.is_final:
            self.originals.tracker.distrust()
            for shadow in self.cover.shadows.values():
                shadow.private.distrust()
        if self.tree.update(poll=poll):
            self._follow_renames(look)
            self._notice_lost_mounts(look)
        touched, self.tree.touched = self.tree.touched, set()
        self._notice_hidden(touched, look)
        if self.means.read_only:
            return
        self.needs_survey |= any(self.rules.inside_git(path) == "" for path in touched)
        for path in touched:
            self._follow(path, look)
        self.originals.gather(poll=poll)
        self.repositories.read(poll=poll)
        for shadow in self.cover.shadows.values():
            shadow.read(poll=poll)

    def _follow_renames(self, look: Look) -> None:
        for path in self.tree.touched & self.tree.dot_gits:
            if (status := status_of(self.root, path)) and stat.S_ISDIR(status.st_mode):
                old = self._git_inodes.get(status.st_ino)
                if old and old != path and old not in self.tree.dot_gits:
                    for part in (self.originals, self.cover, self.repositories):
                        part.move(old, path)
                    self.needs_saving = True
                elif old != path and look.doubts(None, is_new=True):
                    self._judge.ledger.add(*self._made(path))
                self._git_inodes[status.st_ino] = path

    def _made(self, git_directory: str) -> tuple[str, Kind, bytes]:
        """The ledger's fact that a sandbox made this repository."""
        path = f"{self.root.path}/{git_directory}"
        return scope_of(path), "made", os.fsencode(path)

    def _notice_lost_mounts(self, look: Look) -> None:
        for mount in self.cover.lost():
            if shadow := self.cover.shadows.pop(mount.path, None):
                shadow.read(poll=True)
                shadow.abandon(look)
                shadow.close()
                self.repositories.drop_spares(mount.path)
            if mount.kind.startswith("masked"):
                if not self.masks_later or self.rules.must_hide(mount.path, mount.kind == "masked_directory"):
                    self.exposed = mount.path
            elif mount.path in self._bulky or self.means.prevent:
                self.exposed = mount.path
            self.needs_survey = self.needs_saving = True
            self.needs_new_mounts |= status_of(self.root, mount.path) is not None

    def _notice_hidden(self, touched: set[str], look: Look) -> None:
        """What a command made needs no mask until the person puts something of their own into it."""
        for path in touched | (self._unmasked.keys() if look.is_boundary else set()):
            before = self._unmasked.pop(path, None)
            if path in self.tree.hidden and path not in self.cover.mounts and self.means.mounts:
                now = hash(tuple((status.st_ino, status.st_ctime_ns) for _, status in statuses(self.root, path)))
                self._unmasked[path] = now
                self.needs_new_mounts |= before != now and not look.doubts(None, is_new=True)

    def _follow(self, top: str, look: Look) -> None:
        if top in self.tree.protected and top not in self._followed and top not in self._bulky:
            if not is_larger(self.root, top, _MAX_COPIES // (5 if self.means.mounts else 1), MAX_COPY_BYTES):
                self._followed.add(top)
                self.originals.tracker.follow(top)
            elif self.is_doubted(top, look):
                kept = self.shelf.take(top, "made while a command ran")
                look.findings.append(Finding(top, "removed", f"{PROTECTED}, so it was removed", kept))
            else:
                self._bulky.add(top)
                self.exposed = None if look.is_idle else top
                self.needs_new_mounts = True
        elif top in self._followed and top not in self.tree.protected:
            if any(above in self.tree.protected for above in ancestors(top)):
                return
            self._followed.discard(top)
            self.originals.tracker.unfollow(top)
            if status_of(self.root, top):  # a directory in the place of a file
                self.originals.tracker.follow(top)
                self._followed.add(top)
        elif top in self._followed:
            self.originals.tracker.follow(top)  # its directory may be another by now

    def is_doubted(self, path: str, look: Look) -> bool:
        for above in ancestors(f"{path}/"):
            if (is_trusted := self._grown.get(above)) is not None and path not in self.originals.copies:
                return not is_trusted and (self.originals.changed_at(path) or 0) >= self._opened_at
        if self.cover.covers(path):
            return False
        changed_at = self.originals.changed_at(path) if self._has_our_clock else None
        return look.doubts(changed_at, is_new=path not in self.originals.copies)

    def accept_the_persons(self, look: Look, *, is_opening: bool) -> None:
        self.originals.assign(partial(self.is_doubted, look=look))
        self._grown.clear()
        if any(change.is_doubted is False for change in self.originals.changes.values()):
            known = set(self.originals.copies)
            self.originals.accept_the_persons(self.session.busy_since() or math.inf, is_opening=is_opening)
            fresh = (path for path in self.originals.copies if path not in known and not self.cover.covers(path))
            self.needs_new_mounts |= self.means.mounts and any(self._wants_mount(path) for path in fresh)

    def _wants_mount(self, path: str) -> bool:
        copy = self.originals.copies[path]
        is_tracked = copy.text is not None and "/" not in path and self._is_tracked(path)
        return not (stat.S_ISLNK(copy.mode) or self._is_free([], path) or (is_tracked and not self.means.prevent))

    def reconcile_git(self, look: Look, *, poll: bool) -> None:
        self.repositories.tell(look)
        self._waiting = self.repositories.mend(look, poll=poll)
        for shadow in self.cover.shadows.values():
            if shadow.is_git and shadow.path not in self._waiting and not shadow.is_wrecked:
                shadow.reconcile(look)

    def reconcile_the_rest(self, look: Look) -> None:
        self._judge.forget_indexes()
        for shadow in self.cover.shadows.values():
            if not shadow.is_git:
                shadow.reconcile(look)
        if any(change.is_doubted for change in self.originals.changes.values()):
            with self.session.alone():
                self.originals.settle_the_doubted(look)
        for head in [] if self.means.read_only else list(self.tree.heads):
            self._meet_bare_repository(head, look)
        for top in self.tree.too_deep if look.may_have_run and look.is_boundary else ():
            self.repositories.disarm_below(top, self._opened_at, look)
        if self.originals.has_accepted:  # any of them may be a link, or be included by git's configuration
            self.needs_saving = self.needs_survey = True
            self.originals.has_accepted = False

    def _meet_bare_repository(self, head: str, look: Look) -> None:
        """git obeys one when it is run there or pushes to it, and a remote that names it is harmless otherwise."""
        directory = parent_of(head)
        if f"/{SPARE_PREFIX}" in head and self.cover.covers(head):
            return
        is_doubted = look.may_have_run and (self.cover.covers(head) or look.doubts(None, is_new=True))
        if not is_doubted or self.repositories.is_inert(directory):
            if self.survey.register(directory):
                self._grown[directory] = not is_doubted
                self.needs_survey = True
                if is_doubted:
                    self._judge.ledger.add(*self._made(directory))
        elif status_of(self.root, head):
            kept = self.shelf.take(head, "made while a command ran")
            message = f"{PROTECTED}, since it made a repository whose hooks or settings git would obey; it was removed"
            look.findings.append(Finding(head, "removed", message, kept))
        self.tree.heads.discard(head)

    def grow(self, repositories: list[Repository], trusted: set[Repository]) -> bool:
        grown = self.survey.grow(repositories, trusted)
        self._grown |= {path: is_trusted for path, is_trusted in grown.items() if path}
        self.needs_saving |= bool(grown)
        self.needs_survey = bool(grown)
        return bool(grown or self._grown)

    def lay_mounts(self, is_in_reach: Callable[[str], bool], *, shadows: bool) -> list[Mount]:
        """While no command runs, and just after a look."""
        means = self.means._replace(shadows=self.means.shadows and shadows)
        self._require_room()
        placement = Placement(self.root, self.rules, self.tree, means)
        gits = [path for path in (*self.tree.dot_gits, *self.survey.bare) if self._is_directory(path)]
        gits += [self.tree.top] if self.rules.inside_git(self.tree.top) == "" and self.tree.top not in gits else []
        gits.sort(key=lambda path: (path.count("/"), path))
        if means.mounts:
            made = [path for path in gits if not means.prevent and self._was_made_by_a_sandbox(path)]
            placement.choose(gits, self._bulky, partial(self._is_free, made), self._is_tracked)
            placement.require_few()

        def make(path: str, directory: Path, mounted: dict[str, bool]) -> Shadow:
            parts = self.rules, self._judge, self.originals, self.shelf
            kind = GitShadow if self.rules.inside_git(path) == "" else Shadow
            return kind(self.root, path, directory, mounted, *parts, is_in_reach)

        mounts = self.cover.lay(placement, self.session.directory, make, pin=not means.read_only)
        for path in gits if not means.read_only else ():
            if path in self.cover.shadows or path == join(self.tree.top, ".git"):
                self.repositories.keep_spare(path, self.session.directory)
        self._unmasked = {path: each for path, each in self._unmasked.items() if path not in self.cover.mounts}
        self.needs_new_mounts, self.exposed, self.needs_saving = False, None, True
        return [
            mount for mount in mounts if len(mount.path) >= len(self.top) and (mount.shadow or mount.path != self.top)
        ]

    def _require_room(self) -> None:
        copies = self.originals.copies
        unreadable = [path for path, copy in copies.items() if copy.content is None and copy.mode & stat.S_IRUSR]
        if not self.means.mounts and (large := [*self._bulky - self._own_code, *unreadable]):
            raise PolicyError(
                f"{large[0]!r} is too large to keep a copy of, or unreadable. Install bubblewrap. {TOO_MUCH}"
            )
        if (
            len(copies) > 10 * _MAX_COPIES
            or sum(len(each.content or b"") for each in copies.values()) > 4 * MAX_COPY_BYTES
        ):
            raise PolicyError(f"The protected paths are too large to keep copies of. {TOO_MUCH}")
        if self.ignores_case and (self.rules.hides or self.means.prevent):
            rule = "filesystem.hidden" if self.rules.hides else 'filesystem.protection = "prevent"'
            raise PolicyError(
                f"{self.top} ignores letter case, so another spelling of a name gets past a mount, and {rule} "
                "cannot be enforced. Move the workspace to a file system that minds case, or relax that rule.",
                code="unenforceable_policy",
            )

    def _is_directory(self, path: str) -> bool:
        return bool((status := status_of(self.root, path)) and stat.S_ISDIR(status.st_mode))

    def _was_made_by_a_sandbox(self, git_directory: str) -> bool:
        """And holds nothing that a command could not put there again."""
        if git_directory == join(self.tree.top, ".git"):
            return False
        if not self._judge.ledger.has(*self._made(git_directory)):
            return False
        inside = ((path, copy) for path, copy in self.originals.copies.items() if is_below(path, git_directory))
        return all(self._judge.is_inert(f"{self.root.path}/{path}", copy) for path, copy in inside)

    def _is_free(self, made: list[str], path: str) -> bool:
        """git must be able to remove a linked worktree or a submodule, as it must a clone that a sandbox made."""
        work_tree = self.rules.sole_work_tree(path)
        entry = path if work_tree is None else f"{work_tree}/.git"
        is_nested = entry.endswith("/.git") and entry != join(self.tree.top, ".git")
        if is_nested and not self._is_directory(entry):
            return True
        return any(is_below(entry, each) for each in made)

    def _is_tracked(self, path: str) -> bool:
        return self._judge.is_gits(f"{self.root.path}/{path}", self.originals.copies.get(path))

    def lift_mounts(self, look: Look) -> None:
        for shadow in self.cover.shadows.values():
            if shadow.path not in self._waiting:
                shadow.abandon(look)
        self.repositories.drop_spares()
        self.cover.lift()

    def save(self, tips: dict[str, list[bytes]]) -> None:
        """What another sandbox needs to finish the check, should this one be killed."""
        exposed = {path: copy for path, copy in self.originals.copies.items() if not self.cover.covers(path)}
        covered = sorted(self.originals.copies.keys() - exposed.keys() | self.cover.shadows.keys() | self._bulky)
        self.session.save(Record(sorted(self.rules.exact), sorted(self.survey.bare), exposed, covered, tips))
        self.needs_saving = False

    def close(self, *, is_finished: bool) -> None:
        self.repositories.close()
        self.cover.lift()
        self.tree.watch.close()
        self.originals.tracker.watch.close()
        self.session.close(is_finished=is_finished)
