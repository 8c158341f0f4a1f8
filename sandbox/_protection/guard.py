"""Keeps one tree's protected paths the person's: the order in which its parts are asked at each look."""

import math
import os
import stat
import time
from functools import partial

from .._base.errors import PolicyError
from .._base.places import is_within
from .._git.layout import Repository
from .._trees.entry import Entry
from .._trees.index import PathIndex
from .._trees.read import MAX_LOADED_BYTES, status_at
from .._trees.walk import is_larger, statuses
from .._trees.watch import Watch
from .._trees.write import overwrite, write_path
from .._workspace.mounts import Mount, pinned
from .._workspace.operations import is_placeholder
from .._workspace.paths import ancestors, is_below, join, parent_of
from .._workspace.resolver import Root
from .._workspace.rules import RELOADED, PathRules
from .cover import Cover
from .exchange.repository import ALTERNATES
from .judge import Judge, Place
from .look import PROTECTED, Finding, Look
from .originals import Originals
from .pending import Pending
from .placement import TOO_MUCH, Means, Placement, ignores_case
from .recovery_record import RecoveryRecord
from .repositories import Repositories
from .saves import Saves
from .session import Session
from .set_aside import Shelf
from .shadows import Shadows
from .surroundings import HostSurroundings
from .survey import Survey

_MAX_COPIES = 10_000
_SAVING_SECONDS = 0.02  # between an editor's removing a file and its making the new one
_SETTLING_SECONDS = 1.0  # before a file that git has brought gets a mount, which git could not replace in its next step


class Guard:
    def __init__(
        self,
        root: Root,
        rules: PathRules,
        top: str,
        depth: int | None,
        judge: Judge,
        surroundings: HostSurroundings,
        means: Means,
        own_code: set[str],
    ) -> None:
        """Guards what lies below `top`. `own_code` is too large to keep copies of."""
        self.root, self.rules, self._judge, self._own_code = root, rules, judge, own_code
        self.top = os.path.normpath(f"{root.path}/{top}")
        self.ignores_case = ignores_case(root, top)
        self.means = means._replace(mounts=False, shadows=False) if self.ignores_case else means
        self.tree = PathIndex(root, rules, top, depth=depth, use_kernel=not self.ignores_case)
        self._bulky = set(own_code)  # protected, but only a mount can do so
        self.survey = Survey(root, rules, self.tree, self._bulky)
        self.shelf, self.cover = Shelf(root, judge.workspace), Cover(root)
        self.originals = Originals(root, rules, judge, self.shelf, use_kernel=not self.ignores_case)
        self.repositories = Repositories(root, rules, judge, self.shelf, surroundings, means.git)
        self.session = Session(self.top, os.stat(self.top).st_ino)
        self._pending = Pending(self.shelf)
        parts = self.cover, judge, self.originals, self._pending
        self.shadows = Shadows(root, top, rules, self.session.directory, *parts)
        place = Place(root.path, self.top, rules, self.originals.copies, self._mounted_files, self._write)
        judge.places.append(place)
        self._is_armed = False
        self._placement = Placement(root, rules, self.tree, self.means)
        self._unshadowed: dict[str, float] = {}  # protected paths that exist, with the time since which they want one
        self.saves = Saves(root.path, self.cover, self.originals.tracker.watch, lambda: self.shadows.files.paths)
        self._followed: set[str] = set()
        self._git_inodes: dict[int, str] = {}
        self._grown: dict[str, bool] = {}  # newly protected, and whether by a repository that was known
        self._unmasked: dict[str, int] = {}  # hidden paths that commands have made, with a fingerprint
        self._opened_at = time.time_ns()
        self.needs_survey = self.needs_saving = True
        self.needs_new_mounts = False
        self.masks_later = False  # `LaterMasks` renews a mask that the host has lifted
        self.exposed: str | None = None  # a path that only a mount could protect, and that has lost it

    def _mounted_files(self) -> set[str]:
        return self.shadows.files.paths | (self.tree.hidden if self.means.mounts else set())

    @property
    def watches(self) -> list[Watch]:
        sides = [side.watch for each in self.cover.shadows.values() for side in (each.host, each.private)]
        return [
            self.tree.watch,
            self.originals.tracker.watch,
            self.shadows.files.watch,
            self._pending.watch,
            *sides,
            *self.repositories.watches,
        ]

    def has_unfinished_business(self, *, is_boundary: bool) -> bool:
        if self.originals.changes or self.needs_survey or self._unshadowed:
            return True
        if self.repositories.is_due(is_boundary=is_boundary) or self.shadows.files.is_due(is_boundary=is_boundary):
            return True
        if any(shadow.is_overdue or (is_boundary and shadow.is_waiting) for shadow in self.cover.shadows.values()):
            return True
        return is_boundary and bool(self._unmasked or self.tree.too_deep)

    def distrust_events(self) -> None:
        """Have the next look read everything that commands could write."""
        self.originals.tracker.distrust()
        for shadow in self.cover.shadows.values():
            shadow.private.distrust()

    def read(self, look: Look, *, poll: bool) -> None:
        self.shelf.begin()
        if self.tree.update(poll=poll):
            self._follow_renames(look)
            with self.cover.lock:
                self._notice_lost_mounts(look)
        for path in self.saves.take():
            self.originals.tracker.again(path)
        touched, self.tree.touched = self.tree.touched, set()
        self._notice_hidden(touched, look)
        if self.means.read_only:
            return
        self.needs_survey |= any(self.rules.inside_git(path) == "" for path in touched)
        for path in touched:
            self._follow(path, look)
        self.originals.gather(poll=poll)
        self._return_borrowed(look)
        for shadow in self.cover.shadows.values():
            shadow.read(poll=poll)

    def _follow_renames(self, look: Look) -> None:
        for path in self.tree.touched & self.tree.dot_gits:
            if (status := status_at(self.root, path)) and stat.S_ISDIR(status.st_mode):
                old = self._git_inodes.get(status.st_ino)
                if old and old != path and old not in self.tree.dot_gits:
                    for part in (self.originals, self.cover, self.repositories):
                        part.move(old, path)
                    self.needs_saving = True
                elif old != path and look.may_have_run and not self.cover.covers(path):
                    self._judge.ledger.note_made(f"{self.root.path}/{path}")
                self._git_inodes[status.st_ino] = path

    def _notice_lost_mounts(self, look: Look) -> None:
        for mount in self.cover.lost():
            was_file = (original := self.originals.copies.get(mount.path)) and original.text is not None
            self.shadows.remove(mount.path, look)
            self.repositories.drop(mount.path)
            self.needs_survey = self.needs_saving = True
            if mount.kind.startswith("masked"):
                if not self.masks_later or self.rules.must_hide(mount.path, mount.kind == "masked_directory"):
                    self.exposed = mount.path
            elif mount.path in self._bulky or self.means.prevent:
                self.exposed = mount.path
            elif was_file and self.rules.inside_git(mount.path) is None and self._renew(mount, look):
                continue
            elif mount.shadow and self.shadows.mounter and self.rules.inside_git(mount.path) is None:
                self._unshadowed[mount.path] = time.monotonic()
                continue
            self.needs_new_mounts |= status_at(self.root, mount.path) is not None

    def _renew(self, mount: Mount, look: Look) -> bool:
        """The person has replaced or removed a file. Returns whether it has a mount again."""
        path = mount.path
        if status_at(self.root, path) is None:
            time.sleep(_SAVING_SECONDS)
        status = status_at(self.root, path)
        is_renewed = bool(status and stat.S_ISREG(status.st_mode)) and self.shadows.mount_over(path)
        self.saves.end_gap(path)
        if status and not is_renewed and not look.is_idle and mount.shadow:
            self.exposed = path  # The person's next save could not be told from a command's.
        self.repositories.again()
        return is_renewed

    def _return_borrowed(self, look: Look) -> None:
        """A local clone of an inner repository names the place where that borrows objects, which only commands see."""
        stores = [path for path in self.originals.changes if path.endswith(f"/{ALTERNATES}")]
        for path in stores if look.may_have_run else ():
            if not self.cover.covers(path):
                self.repositories.return_borrowed(path.removesuffix(f"/{ALTERNATES}"))
        if stores:
            self.originals.gather(poll=False)

    def _notice_hidden(self, touched: set[str], look: Look) -> None:
        """What a command made needs no mask until the person puts something of their own into it."""
        for path in touched | (self._unmasked.keys() if look.is_boundary else set()):
            before = self._unmasked.pop(path, None)
            if path in self.tree.hidden and path not in self.cover.mounts and self.means.mounts:
                now = hash(tuple((status.st_ino, status.st_ctime_ns) for _, status in statuses(self.root, path)))
                self._unmasked[path] = now
                self.needs_new_mounts |= before != now and not look.may_have_run

    def _follow(self, top: str, look: Look) -> None:
        if top in self.tree.protected and top not in self._followed and top not in self._bulky:
            if not is_larger(self.root, top, _MAX_COPIES // (5 if self.means.mounts else 1), MAX_LOADED_BYTES):
                self._followed.add(top)
                self.originals.tracker.follow(top)
            elif self.is_doubted(top, look) is not False:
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
            if status_at(self.root, top):  # a directory in the place of a file
                self.originals.tracker.follow(top)
                self._followed.add(top)
        elif top in self._followed:
            self.originals.tracker.follow(top)  # its directory may be another by now

    def is_doubted(self, path: str, look: Look) -> bool | None:
        """None if that cannot be told yet."""
        for above in ancestors(f"{path}/"):
            if (is_trusted := self._grown.get(above)) is not None and path not in self.originals.copies:
                return not is_trusted and (self.originals.changed_at(path) or 0) >= self._opened_at
        if not look.may_have_run:
            return False
        if (was_the_persons := self.saves.was_the_persons(path)) is False:
            return True
        if self.saves.is_undecided(path):
            return None
        return not (was_the_persons or self.cover.covers(path))

    def accept_the_persons(self, look: Look, *, is_opening: bool) -> None:
        self.originals.assign(partial(self.is_doubted, look=look))
        self._grown.clear()
        if any(change.is_doubted is False for change in self.originals.changes.values()):
            known = set(self.originals.copies)
            self.originals.accept_the_persons(self.session.busy_since() or math.inf, is_opening=is_opening)
            fresh = (path for path in self.originals.copies if path not in known and not self.cover.covers(path))
            self.needs_new_mounts |= self.means.mounts and any(self._needs_restart(path) for path in fresh)
            self.repositories.again()

    def _needs_restart(self, path: str) -> bool:
        """Whether a new path of the person's wants a mount that a running sandbox cannot get."""
        if stat.S_ISLNK(self.originals.copies[path].mode) or self._is_free([], path):
            return False
        return self._place_for(path) is None

    def _place_for(self, path: str) -> str | None:
        top = next((each for each in ancestors(f"{path}/") if each in self.tree.protected), None)
        if top is None or not self.means.shadows or self.means.prevent or self._is_free([], top):
            return None
        return self.shadows.place_for(top)

    def reconcile_git(self, look: Look, *, poll: bool) -> None:
        if self._pending.take_news(poll=poll):
            decided = self._pending.decided()
            for path in decided:
                self.shadows.files.reset(path)
                if (
                    path in self.shadows.files.paths
                    and (status := status_at(self.root, path))
                    and is_placeholder(status)
                ):
                    self._write(path, None, look)
                for shadow in self.cover.shadows.values():
                    shadow.reset(path)
            if decided or self.repositories.has_decisions():
                self.repositories.again()
        self.repositories.exchange(look, poll=poll)

    def _write(self, path: str, copy: Entry | None, look: Look) -> None:
        """A protected file as git would have written it, had it no mount."""
        if path in self.originals.changes:
            return
        if self._judge.is_old(f"{self.root.path}/{path}", copy):
            look.findings.append(Finding(path, "warned", "is protected, and a command brought back an earlier version"))
        if copy and copy.text is not None and path in self.shadows.files.paths:
            overwrite(self.root, path, copy)
        else:
            self.shadows.remove(path, look)
            write_path(self.root, path, copy)
        self.originals.accept(path, copy)
        self.originals.tracker.wrote(path, copy)

    def reconcile_the_rest(self, look: Look, *, poll: bool) -> None:
        self._judge.forget_indexes()
        for shadow in self.cover.shadows.values():
            shadow.reconcile(look)
        if any(change.is_doubted for change in self.originals.changes.values()):
            with self.session.alone():
                self.originals.settle_the_doubted(look, partial(self._shadow_now, look))
        self.shadows.files.reconcile(look, poll=poll)
        for head in [] if self.means.read_only else list(self.tree.heads):
            self._meet_bare_repository(head, look)
        for top in self.tree.too_deep if look.may_have_run and look.is_boundary else ():
            self.repositories.disarm_below(top, self._opened_at, look)
        if self.originals.has_accepted:  # any of them may be a link, or be included by git's configuration
            self.needs_saving = self.needs_survey = True
            self.originals.has_accepted = False
            self._notice_unshadowed()
        self._shadow_the_unshadowed(look)
        self.saves.follow_mounts()

    def _shadow_now(self, look: Look, path: str) -> bool:
        """For a change that may not stay on the host. Commands go on seeing it, and cannot make it again."""
        place = None if look.is_final or self.cover.covers(path) else self._place_for(path)
        if place is None or not self.shadows.replace(place, look):
            return False
        self.needs_saving = True
        self.repositories.again()
        return True

    def _notice_unshadowed(self) -> None:
        """A file that exists has a shadow, so that the person's next save of it is theirs for certain."""
        for path, copy in self.originals.copies.items() if self.shadows.mounter else ():
            if copy.text is not None and not self.cover.covers(path) and (place := self._place_for(path)):
                status = status_at(self.root, place)
                if status and not is_placeholder(status):
                    self._unshadowed.setdefault(place, time.monotonic())

    def _shadow_the_unshadowed(self, look: Look) -> None:
        for place, since in list(self._unshadowed.items()):
            is_changing = any(is_below(path, place) for path in self.originals.changes)
            if is_changing or not (look.is_boundary or time.monotonic() - since > _SETTLING_SECONDS):
                continue
            del self._unshadowed[place]
            is_missing = status_at(self.root, place) is None
            if look.is_final or not self.shadows.mounter or self.cover.covers(place):
                continue
            if is_missing and place.rpartition("/")[2] not in RELOADED:
                continue
            if look.is_idle and not is_missing:
                self.needs_new_mounts |= not self.shadows.mount_over(place)
            else:
                self.needs_new_mounts |= not self.shadows.replace(place, look) and not is_missing
            self.needs_saving = True
            self.repositories.again()

    def _meet_bare_repository(self, head: str, look: Look) -> None:
        """git obeys one when it is run there or pushes to it, and a remote that names it is harmless otherwise."""
        directory = parent_of(head)
        is_doubted = look.may_have_run
        if is_doubted:
            self.repositories.return_borrowed(directory)
        if not is_doubted or self.repositories.is_inert(directory):
            if self.survey.register(directory):
                self._grown[directory] = not is_doubted
                self.needs_survey = True
                if is_doubted:
                    self._judge.ledger.note_made(f"{self.root.path}/{directory}")
        elif status_at(self.root, head):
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

    def git_directories(self) -> list[str]:
        found = [path for path in (*self.tree.dot_gits, *self.survey.bare) if self._is_directory(path)]
        if self.rules.inside_git(self.tree.top) == "" and self.tree.top not in found:
            found.append(self.tree.top)
        return sorted(found, key=lambda path: (path.count("/"), path))

    def prepare(self, *, shadows: bool) -> None:
        """Before the look that comes before `lay_shadows`."""
        self.means = self.means._replace(shadows=self.means.shadows and shadows)
        if self.means.shadows and not self.means.read_only:
            self.shadows.make_placeholders()

    def lay_shadows(self) -> None:
        """While no command runs, and just after a look."""
        self._require_room()
        self._placement = placement = Placement(self.root, self.rules, self.tree, self.means)
        if self.means.mounts:
            gits = self.git_directories()
            made = [path for path in gits if not self.means.prevent and self._was_made_by_a_sandbox(path)]
            placement.choose(gits, self._bulky, partial(self._is_free, made), self._may_shadow_file)
            placement.require_few()
        for mount in placement.mounts.values():
            self.cover.add(mount)
        self.shadows.lay(placement)

    def _may_shadow_file(self, path: str) -> bool:
        original = self.originals.copies.get(path)
        return bool(original and original.text is not None) and self.shadows.may_shadow(path, False)

    def lay_mounts(self, look: Look) -> list[Mount]:
        """After every guard's `lay_shadows`, since an inner repository must know which of its files have a mount."""
        stores = []
        for path in self._placement.repositories:
            inner, *borrowed = self.repositories.mount(path, look)
            self.cover.add(inner)
            stores += borrowed
        mounts = sorted(self.cover.mounts.values()) if self.means.read_only else pinned(self.cover.mounts)
        for mount in mounts:
            if mount.path not in self.cover.mounts:
                self.cover.add(mount)
        self.saves.follow_mounts()
        self._is_armed = True
        self.watch_repositories(Look())
        self._unmasked = {path: each for path, each in self._unmasked.items() if path not in self.cover.mounts}
        self.needs_new_mounts, self.exposed, self.needs_saving = False, None, True
        mounts = [mount._replace(path=f"{self.root.path}/{mount.path}") for mount in (*mounts, *stores)]
        return [each for each in mounts if is_within(each.path, self.top) and (each.shadow or each.path != self.top)]

    def watch_repositories(self, look: Look) -> None:
        """Those that commands can write, and whose commits could bring a protected file."""
        for directory in self._judge.obeyed if self._is_armed and not self.means.read_only else ():
            path = os.path.relpath(directory, self.root.path)
            if is_within(directory, self.top) and not self.cover.covers(path):
                is_new = look.may_have_run and self._judge.ledger.was_made(directory)
                self.repositories.watch_in_place(path, is_new=is_new)

    def _require_room(self) -> None:
        copies = self.originals.copies
        unreadable = [path for path, copy in copies.items() if copy.content is None and copy.mode & stat.S_IRUSR]
        if not self.means.mounts and (large := [*self._bulky - self._own_code, *unreadable]):
            raise PolicyError(
                f"{large[0]!r} is too large to keep a copy of, or unreadable. Install bubblewrap. {TOO_MUCH}"
            )
        if (
            len(copies) > 10 * _MAX_COPIES
            or sum(len(each.content or b"") for each in copies.values()) > 4 * MAX_LOADED_BYTES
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
        return bool((status := status_at(self.root, path)) and stat.S_ISDIR(status.st_mode))

    def _was_made_by_a_sandbox(self, git_directory: str) -> bool:
        """And holds nothing that a command could not put there again."""
        if git_directory == join(self.tree.top, ".git"):
            return False
        if not self._judge.ledger.was_made(f"{self.root.path}/{git_directory}"):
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

    def lift_mounts(self, look: Look) -> None:
        self._is_armed = False
        self._unshadowed.clear()
        self.originals.replanted = None
        self.shadows.lift(look)
        self.repositories.drop()
        self.cover.lift()
        self.saves.follow_mounts()

    def save(self) -> None:
        """What another sandbox needs to finish the check, should this one be killed."""
        exposed = {path: copy for path, copy in self.originals.copies.items() if not self.cover.covers(path)}
        covered = {path for path in self.cover.mounts if self.cover.covers(path)} | self._bulky
        self.session.save(RecoveryRecord(sorted(self.rules.exact), sorted(self.survey.bare), exposed, sorted(covered)))
        self.needs_saving = False

    def close(self, *, is_finished: bool) -> None:
        self.repositories.drop()
        self.cover.lift()
        self.shadows.close()
        self._pending.close()
        if self.means.shadows and not self.means.read_only and self.session.is_alone:
            self.shadows.remove_placeholders(self.tree.protected)
        self.tree.watch.close()
        self.originals.tracker.watch.close()
        self.session.close(is_finished=is_finished)
